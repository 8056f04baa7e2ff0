"""Loading of the objects that users name as `module:attribute`."""

import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, format_suggestion
from evalkit.core.ids import Origin
from evalkit.grading.grader import Grader
from evalkit.models.invoke import DescribedModel
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import Suite, to_suite
from evalkit.targets.target import Target, to_target, to_targets
lazy from evalkit.grading.judge import Judge
lazy from evalkit.models.chat import parse_model
lazy from evalkit.models.conversion import to_model
lazy from evalkit.models.providers import PROVIDERS
lazy from evalkit.models.request import Model
lazy from evalkit.targets.http import http_target
lazy from evalkit.targets.model import model_target

DEFAULT_SUITE = "evals:suite"


def load_object(spec: str, role: str) -> Any:
    """Import the object named `module:attribute`. `role` describes it in error messages."""
    module_name, _, path = spec.strip().rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or not path or module_name.startswith("."):
        raise ConfigError(f"Name the {role} as module:attribute, like evals:{role}, not {spec!r}.")
    value: object = import_user_module(module_name, f"the {role} {spec}")
    for name in path.split("."):
        if not hasattr(value, name):
            public_names = [candidate for candidate in dir(value) if not candidate.startswith("_")]
            raise ConfigError(
                f"Cannot load the {role} {spec}: there is no {name!r}. "
                f"{format_suggestion(name, public_names)}"
            )
        value = getattr(value, name)
    return value


def import_user_module(name: str, purpose: str) -> ModuleType:
    """Import a user's module, with the working directory on `sys.path`.

    Raises:
        ConfigError: The import failed. The message has the user's file and line.
    """
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    try:
        return import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"Cannot load {purpose}: "
                f"there is no module {error.name!r} in {working_directory}. Run from "
                "your project's directory, correct the name, or start with `evalkit init`."
            ) from error
        origin, message = find_user_frame(error)
        cause = f"{origin}: {message}" if origin else message
        raise ConfigError(f"Cannot load {purpose}: {cause}") from error


def find_user_frame(error: BaseException) -> tuple[Origin | None, str]:
    """Return the innermost traceback frame in user code, and the formatted error."""
    if isinstance(error, SyntaxError) and error.filename:
        return Origin(error.filename, error.lineno or 1), f"SyntaxError: {error.msg}"
    package_directory = str(Path(__file__).parents[1])
    user_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package_directory, "<", sys.base_prefix, sys.prefix))
    ]
    origin = Origin(user_frames[-1].filename, user_frames[-1].lineno or 1) if user_frames else None
    prefix = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
    return origin, f"{prefix}{error}"


def load_suite(specs: Iterable[str]) -> Suite:
    """Load the named suite. Several names are joined into one suite."""
    suites = []
    for spec in dict.fromkeys(specs):
        member = load_object(spec, "suite")
        if not isinstance(member, Member):
            raise ConfigError(f"{spec} is {format_short_repr(member)}, not an ek.Suite.")
        suites.append(to_suite(member))
    return join_suites(suites)


def join_suites(suites: list[Suite]) -> Suite:
    """Return one suite that contains each case and table of `suites` once."""
    if len(suites) == 1:
        return suites[0]
    parts = (part for suite in suites for part in suite.walk() if not isinstance(part, Suite))
    return Suite("+".join(suite.name for suite in suites), dict.fromkeys(parts))


def load_targets(specs: Iterable[str]) -> tuple[Target, ...]:
    """Load targets. A spec names a target, agent, model, list, URL or `PROVIDER:NAME`."""
    targets: list[Target] = []
    for spec in specs:
        if spec.startswith(("http://", "https://")):
            targets.append(http_target(spec))
            continue
        loaded = _load_model_or_object(spec, "target")
        if isinstance(loaded, (list, tuple)):
            targets += to_targets(loaded)
        elif isinstance(loaded, DescribedModel):
            targets.append(model_target(loaded))  # type: ignore[arg-type]
        else:
            # Agents in two modules often have the same name, so a collision uses the full spec.
            name = spec.rpartition(":")[2]
            targets.append(to_target(loaded, spec if name in (t.name for t in targets) else name))
    return to_targets(targets)


def load_grader(spec: str) -> Grader[Any]:
    """Load the grader named `module:attribute`."""
    grader = load_object(spec, "grader")
    if not isinstance(grader, Grader):
        hint = f" For its grader, write {spec}.grader." if isinstance(grader, Case) else ""
        raise ConfigError(f"{spec} is {format_short_repr(grader)}, not an ek.Grader.{hint}")
    return grader


def load_model(spec: str, role: str = "model") -> Model:
    """Load the model named `PROVIDER:NAME` or `module:attribute`."""
    model = _load_model_or_object(spec, role)
    try:
        return to_model(spec, model)
    except ConfigError:
        raise ConfigError(
            f"{spec} is {format_short_repr(model)}, not an ek.ChatModel or a model function."
        ) from None


def load_judge(spec: str) -> Judge:
    """Load the named judge, or create a judge for the named model."""
    value = _load_model_or_object(spec, "judge")
    return value if isinstance(value, Judge) else Judge(load_model(spec, "judge"))


def _load_model_or_object(spec: str, role: str) -> Any:
    if spec.partition(":")[0] in PROVIDERS:
        return parse_model(spec)
    if ":" not in spec:
        raise ConfigError(
            f"Name the {role} as module:attribute, like evals:{role}, or as PROVIDER:MODEL, "
            f"like openai:gpt-6.2-sol, not {spec!r}."
        )
    return load_object(spec, role)
