"""`suite_tests`, and the detection of calls whose result pytest would never collect."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any, NamedTuple, Unpack

import pytest

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import Secrets, SecretVariable
from evalkit.cli.settings import Settings
from evalkit.config import CommonOptions, read_config
from evalkit.core.ids import Origin, find_caller_origin
from evalkit.runner.options import OptionalJudge, SecretOptions, collect_secrets, validate_options
from evalkit.storage.store import StorePath
from evalkit.suites.case import Member
from evalkit.suites.selection import Selection
from evalkit.suites.suite import Suite, to_suite
from evalkit.targets.target import Target, TargetLike, to_targets

_DECLARATION_ATTRIBUTE = "_evalkit_declaration"
_PYTEST_EQUIVALENTS = frozendict(fail_fast="-x", workers="-n", rerun="--lf")
_FIX = "Write `test_NAME = suite_tests(...)` at the top level of a test module."

# The calls of `suite_tests` since a test module was last collected.
pending_sites: list[DeclarationSite] = []


class SuiteTestOptions(CommonOptions, SecretOptions, Selection, total=False):
    """The options of `evalkit.run` that pytest has no equivalent for."""

    judge: OptionalJudge | str
    store: StorePath


class ResolvedDeclaration(NamedTuple):
    """The suite, targets and options of a declaration, with names loaded and defaults applied."""

    suite: Suite
    targets: tuple[Target, ...]
    options: dict[str, Any]


class Declaration(NamedTuple):
    """The arguments of a call of `suite_tests`. Use its methods in the project's directory."""

    suite: Member | str | None
    targets: Any
    options: dict[str, Any]
    origin: Origin

    def resolve_arguments(self, flags: dict[str, Any]) -> ResolvedDeclaration:
        """Load the suite and targets. Flags override the arguments, which override the file."""
        values = {"suite": self.suite, "target": self.targets, **self.options, **flags}
        for name in values.keys() & {"suite", "target", "tags"}:
            values[name] = [values[name]] if isinstance(values[name], str) else values[name]
        if values.get("thresholds") == []:
            values["thresholds"] = ()  # `Settings` would read an empty list as not set.
        for name, equivalent in _PYTEST_EQUIVALENTS.items():
            if name in values:
                raise ConfigError(f"{name} has no use under pytest. Run `pytest {equivalent}`.")
        option_names = SuiteTestOptions.__optional_keys__
        validate_options(dict.fromkeys(self.options), option_names)
        if values.get("store", "") is None:
            raise ConfigError("pytest's processes share the store, so store must be a directory.")
        settings = Settings(**values)
        options = {name: value for name, value in settings.values.items() if name in option_names}
        if "judge" in values and not isinstance(values["judge"], str):
            options["judge"] = values["judge"]
        else:
            options["judge"] = settings.load_judge()
        validate_options(options, option_names)
        suite, targets = values["suite"], values["target"]
        return ResolvedDeclaration(
            settings.load_suite() if _needs_loading(suite) else to_suite(suite),
            settings.load_targets() if _needs_loading(targets) else to_targets(targets),
            options,
        )

    def collect_secrets(self) -> Secrets:
        """Return the secrets of the arguments, the configuration file and the environment."""
        secrets = Secrets.from_environment()
        # An invalid source is reported later, redacted with the secrets of the others.
        with suppress(ConfigError):
            secrets = collect_secrets(self.options.get("secrets"))
        with suppress(ConfigError):
            secrets.declare([*map(SecretVariable, read_config().get("secret_env", ()))])
        return secrets


def suite_tests(
    suite: Member | str | None = None,
    targets: TargetLike | Iterable[TargetLike] | str | list[str] | None = None,
    **options: Unpack[SuiteTestOptions],
) -> Callable[[], None]:
    """Create one pytest test for each case on each target, stored together as one run.

    Write `test_support = suite_tests(suite, agent)` at the top level of a test module.

    Args:
        suite: A suite, or its `module:attribute` name. The default is the project's setting.
        targets: One or more targets, or their names. The default is the project's setting.
        **options: Options of `evalkit.run`, which override the project's settings.

    Returns:
        A test function. If it is not assigned to a test name, collection fails.

    Raises:
        ConfigError: It is called inside a test or fixture.
    """

    def test() -> None:
        # The plugin replaces this call. Without the plugin, returning would be a false pass.
        pytest.fail("evalkit's plugin is not loaded. Add -p evalkit.", pytrace=False)

    if isinstance(secrets := options.get("secrets"), Iterator):
        options["secrets"] = list(secrets)  # They are read more than once.
    origin = find_caller_origin()
    # pytest and editors then report the caller's line as the tests' location.
    test.__code__ = test.__code__.replace(co_filename=origin.file, co_firstlineno=origin.line)
    setattr(test, _DECLARATION_ATTRIBUTE, Declaration(suite, targets, dict(options), origin))
    _register_declaration(test, origin)
    return test


def get_declaration(value: object) -> Declaration | None:
    """Return the declaration of a test function that `suite_tests` created, or else `None`."""
    return getattr(value, _DECLARATION_ATTRIBUTE, None) if type(value) is FunctionType else None


def _needs_loading(value: object) -> bool:
    """Whether `value` is left to the settings, or is a list of `module:attribute` names."""
    names = value if isinstance(value, (list, tuple)) else ()
    return value is None or (bool(names) and all(isinstance(name, str) for name in names))


class DeclarationSite(NamedTuple):
    """A call of `suite_tests`, and the globals of the module whose import made it."""

    test: weakref.ref[Callable[[], None]]
    declaration: object
    origin: Origin
    namespace: dict[str, Any]

    @property
    def error_message(self) -> str:
        return f"{self.origin}: pytest does not collect the result of this suite_tests(). {_FIX}"

    def is_uncollectable(self, collector: pytest.Module) -> bool:
        """Whether the test can never run, once the module `collector` has been imported."""
        if any(each is self.declaration for each in _find_declarations(collector, collector.obj)):
            return False
        module_name = self.namespace.get("__name__", "").rpartition(".")[2]
        # Any other module may hold the test for a test module that is collected later.
        is_final = self.namespace is vars(collector.obj) or module_name == "conftest"
        return is_final or self.test() is None


def _register_declaration(test: Callable[[], None], origin: Origin) -> None:
    """Record a result of `suite_tests`, so that collection fails if it is not assigned.

    Raises:
        ConfigError: A test or fixture is the caller, so collection is already over.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("_pytest."):
        if frame.f_code.co_name == "<module>":
            site = weakref.ref(test), get_declaration(test), origin, frame.f_globals
            pending_sites.append(DeclarationSite(*site))
            return
        frame = frame.f_back
    if "PYTEST_CURRENT_TEST" in os.environ:
        raise ConfigError(
            f"suite_tests() was called inside a test or fixture, where it runs nothing. {_FIX} "
            "To run a suite inside a test, call ek.run(suite, target).assert_passed()."
        )


def _find_declarations(collector: pytest.Module, container: object) -> Iterator[object]:
    """Yield the declarations that a module or class holds, also in its test classes."""
    for base in getattr(container, "__mro__", [container]):
        for name, value in list(vars(base).items()):
            if type(value) is staticmethod:
                value = value.__func__
            if type(value) is FunctionType:
                yield get_declaration(value)
            elif issubclass(type(value), type) and collector.istestclass(value, name):
                yield from _find_declarations(collector, value)
