"""Collecting a suite: a test for each case and target, with its tags as marks."""

import re
from collections.abc import Generator, Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from evalkit._utils.errors import ConfigError, EvalkitError
from evalkit._utils.event_loop import create_event_loop, run_blocking
from evalkit._utils.garbage_collection import raise_collection_threshold
from evalkit._utils.redaction import Secrets
from evalkit.reports.styles import format_single_line
from evalkit.suites.case import Case
from evalkit.suites.selection import Selection, select
from evalkit.targets.target import Target
from evalkit.testing.declaration import Declaration, ResolvedDeclaration
from evalkit.testing.suite_run import SuiteRun
from evalkit.testing.verdicts import COMPLETE_RUNS, report_test_outcome

_PARAMETER_NAME = "evalkit_test"
_FLAG_NAMES = (
    "target",
    "judge",
    "repeats",
    "store",
    "allow_opt_in",
    "allow_skipped",
    "allow_unjudged",
)
_SETTINGS_FILES = ("evalkit.toml", "pyproject.toml")
_INVALID_MARK_CHARACTER = re.compile(r"[^\w+./-]")
# These mean something to pytest, as do the marks that are registered with arguments.
_RESERVED_MARKS = {
    "and",
    "or",
    "not",
    "anyio",
    "asyncio",
    "trio",
    "xdist_group",
    "no_cover",
    "forked",
}
_RESERVED_MARKS |= {"parameterize", "parametrise", "parameterise"}


class _CaseTest(NamedTuple):
    """A case on a target. An opt-in one may run only if it is named on the command line."""

    run: SuiteRun
    case: Case[Any]
    target: Target
    must_be_named: bool


class SuiteCollector:
    """The suites that this process has collected, and the one event loop that runs them."""

    def __init__(
        self, config: pytest.Config, seed: tuple[float, str], status_attribute: str
    ) -> None:
        self._config, self._seed, self._status_attribute = config, seed, status_attribute
        self._loop = create_event_loop()
        self._runs: list[SuiteRun] = []
        self._planning_errors: dict[SuiteRun, str] = {}
        self._marks: dict[str, pytest.MarkDecorator] = {}
        signatures = (re.match(r"(\w+)\(", line) for line in config.getini("markers"))
        self._reserved_marks = _RESERVED_MARKS | {match[1] for match in signatures if match}

    def parametrize_test(self, metafunc: pytest.Metafunc, declaration: Declaration) -> None:
        directory = self._find_project_directory(metafunc.definition.path)
        with chdir(directory):
            secrets = declaration.collect_secrets()
            try:
                declared = declaration.resolve_arguments(self._read_flags())
                cases = _select_cases(declared)
                run = SuiteRun(metafunc.definition.nodeid, declared, secrets, self._loop)
            except EvalkitError as error:
                message = f"{declaration.origin}: {_format_error(error, secrets)}"
                raise pytest.Collector.CollectError(message) from None
        self._runs.append(run)
        tests = [
            pytest.param(
                _CaseTest(run, case, target, must_be_named),
                id=format_single_line(f"{case.id.key}-{target.name}"),
                marks=[pytest.mark.evalkit, *map(self._get_mark, sorted(case.tags))],
            )
            for case, must_be_named in cases
            for target in declared.targets
        ]
        metafunc.fixturenames.append(_PARAMETER_NAME)
        metafunc.parametrize(_PARAMETER_NAME, tests)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        working_directory = self._config.invocation_params.dir
        parts = (argument.partition("::") for argument in self._config.args)
        named_tests = {
            ((working_directory / path).resolve(), name) for path, _, name in parts if name
        }
        deselected = dict.fromkeys(
            item
            for item in items
            if (test := _get_case_test(item))
            and test.must_be_named
            and (item.path.resolve(), item.nodeid.partition("::")[2]) not in named_tests
        )
        if deselected:
            self._config.hook.pytest_deselected(items=list(deselected))
            items[:] = [item for item in items if item not in deselected]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selected: dict[SuiteRun, list[tuple[Case[Any], Target]]] = {}
        first_items: dict[SuiteRun, pytest.Item] = {}
        for item in session.items:
            if test := _get_case_test(item):
                selected.setdefault(test.run, []).append((test.case, test.target))
                _prepare_item(item, first_items.setdefault(test.run, item))
        worker_input = getattr(self._config, "workerinput", {})
        process_count = worker_input.get("workercount", 1)
        for run, pairs in selected.items():
            try:
                if process_count > 1 and worker_input.get("evalkit_dist") == "each":
                    raise ConfigError(
                        "With --dist each, the workers would overwrite each other's trials. "
                        "Use --dist load, and repeats= to run a case several times."
                    )
                run.plan_trials(pairs, self._seed, process_count)
            except EvalkitError as error:
                message = _format_error(error, run.secrets)
                if not hasattr(self._config, "workerinput"):
                    raise pytest.UsageError(f"{run.name}: {message}") from None
                # Older xdist loses a worker's usage error, so each test reports it.
                self._planning_errors[run] = message

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # Other tests may depend on when their garbage is collected.
        has_other_tests = not all(map(_get_case_test, session.items))
        with nullcontext() if has_other_tests else raise_collection_threshold():
            return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # The run is opened here, so that the setup report identifies it if the test never ends.
        if (test := _get_case_test(item)) and not self._config.getoption("setuponly", False):
            if test.run in self._planning_errors:
                pytest.fail(self._planning_errors[test.run], pytrace=False)
            with _report_errors_as_failures(test.run):
                test.run.open_recorder()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (test := _get_case_test(pyfuncitem)) is None:
            return None
        with _report_errors_as_failures(test.run):
            result = test.run.run_case(test.case, test.target)
            report_test_outcome(
                test.run.info, result, test.run.stop, is_verbose=self._config.option.verbose > 0
            )
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (test := _get_case_test(item)) and (status := test.run.build_status()):
            setattr(report, self._status_attribute, status)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        run_blocking(self._close_runs(), loop=self._loop)
        runs = filter(None, (run.close_recorder() for run in self._runs))
        self._config.stash[COMPLETE_RUNS] = {run.id: run for run in runs if not run.missing}

    async def _close_runs(self) -> None:
        for run in self._runs:
            await run.aclose()

    def _read_flags(self) -> dict[str, Any]:
        flags = {name: self._config.getoption(f"evalkit_{name}") for name in _FLAG_NAMES}
        if flags["store"] is not None:
            flags["store"] = self._config.invocation_params.dir / Path(flags["store"]).expanduser()
        return {name: value for name, value in flags.items() if value is not None}

    def _find_project_directory(self, module: Path) -> Path:
        """Return the nearest directory with settings, regardless of where pytest starts."""
        directories = (
            parent
            for parent in module.parents
            if any((parent / name).is_file() for name in _SETTINGS_FILES)
        )
        return next(directories, self._config.rootpath)

    def _get_mark(self, tag: str) -> pytest.MarkDecorator:
        if tag not in self._marks:
            name = _INVALID_MARK_CHARACTER.sub("_", tag)
            if name in self._reserved_marks or name.startswith("_"):
                name = f"tag_{name}"  # A case that is tagged "skip" must still run.
            self._config.addinivalue_line("markers", f"{name}: a tag of evalkit cases")
            self._marks[tag] = getattr(pytest.mark, name)
        return self._marks[tag]


def _get_case_test(item: pytest.Item) -> _CaseTest | None:
    callspec = getattr(item, "callspec", None)
    parameter = callspec and callspec.params.get(_PARAMETER_NAME)
    return parameter if isinstance(parameter, _CaseTest) else None


def _prepare_item(item: pytest.Item, first_item: pytest.Item) -> None:
    """Spare pytest the work that it would repeat for each test of one `suite_tests`."""
    path, line_number, name = first_item.location
    item.location = path, line_number, name.removesuffix(first_item.name) + item.name
    # The parameter is read from `callspec`, so it needs no setup and teardown as a fixture.
    if _PARAMETER_NAME in (fixture_names := getattr(item, "fixturenames", [])):
        fixture_names.remove(_PARAMETER_NAME)


def _format_error(error: EvalkitError, secrets: Secrets) -> str:
    return secrets.redact(str(error))


@contextmanager
def _report_errors_as_failures(run: SuiteRun) -> Iterator[None]:
    """Fail the test without a traceback, since evalkit's errors name the cause and the fix."""
    try:
        yield
    except EvalkitError as error:
        raise pytest.fail.Exception(_format_error(error, run.secrets), pytrace=False) from None


def _select_cases(declared: ResolvedDeclaration) -> list[tuple[Case[Any], bool]]:
    """Return the cases to collect, each with whether it runs only if its test is named exactly."""
    selection: Any = {name: declared.options.get(name) for name in Selection.__optional_keys__}
    unsliced = {"allow_opt_in": True, "limit": None, "sample": None, "seed": None}
    candidates = select(declared.suite, **selection | unsliced)
    try:
        selected = set(select(declared.suite, **selection))
    except ConfigError:
        if selection["allow_opt_in"] or not all(case.opt_in for case in candidates):
            raise
        selected = set()
    return [(case, case not in selected) for case in candidates if case in selected or case.opt_in]
