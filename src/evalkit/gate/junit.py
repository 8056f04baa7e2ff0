"""The tests that a command ran, read from JUnit XML."""

import re
import tempfile
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any
lazy from xml.etree import ElementTree

from evalkit._utils.process import CommandResult
from evalkit._utils.records import frozen
from evalkit.gate.syntax import is_source
from evalkit.gate.workspace import Workspace

MAX_REPORT_BYTES = 200_000_000
_NODE_TEST = re.compile(r"\b(node|tsx)\b[^\n;&|]* --test(?![\w-])")


class TestState(Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    EXPECTED_TO_FAIL = "expected to fail"


@frozen
class TestResult:
    """`group` is the module, class or suite. `observation` comes from the pytest recorder."""

    group: str
    name: str
    state: TestState
    observation: str | None
    error: str

    def __str__(self) -> str:
        return f"{self.group}::{self.name}" if self.group else self.name

    @property
    def has_run(self) -> bool:
        return self.state in (TestState.PASSED, TestState.FAILED)

    @property
    def function(self) -> str:
        """The name without its parameters."""
        return re.sub(r"(?s)(?<=\w)\[.*\]$", "", self.name)

    @property
    def is_file(self) -> bool:
        """Whether this is the result of a file that could not be loaded, or that has no tests."""
        is_module = self.state is TestState.FAILED and (
            self.error.startswith("collection") or "." in self.name
        )
        has_no_space = " " not in self.name.rpartition("/")[2]
        return not self.group and has_no_space and (is_source(self.name) or is_module)

    @property
    def aliases(self) -> list[str]:
        """Its short names, and pytest's node ids, which JUnit XML writes with dots."""
        module, _, class_name = self.group.rpartition(".")
        if not class_name[:1].isupper():
            module, class_name = self.group or self.name, ""
        path, names = f"{module.replace('.', '/')}.py", [self.name, self.function]
        return [*names, path, *("::".join(filter(None, (path, class_name, n))) for n in names)]


@frozen
class TestRun:
    """`tests` is `None` if there is no report, or if reading it failed with `report_error`."""

    result: CommandResult
    tests: tuple[TestResult, ...] | None
    report_error: str | None = None

    @property
    def run_count(self) -> int:
        return sum(test.has_run for test in self.tests or ())


def is_junit_runner(command_text: str) -> bool:
    """Return whether an expanded command is known to write a report."""
    return bool(re.search(rf"\bpytest(?![\w/.-])|EVALKIT_JUNIT|{_NODE_TEST.pattern}", command_text))


def run_tests(
    workspace: Workspace, command: str, *, command_text: str, side: str, timeout: float
) -> TestRun:
    """Run the tests, and request a report from pytest and Node through their variables."""
    with tempfile.TemporaryDirectory(dir=workspace.root.parent.parent) as name:
        directory = Path(name)
        report = directory / "report.xml"
        env = {"EVALKIT_JUNIT": str(report), "EVALKIT_GATE_SIDE": side}
        options = {
            "PYTEST_ADDOPTS": f'"--junitxml={report}"',
            "NODE_OPTIONS": _build_node_options(command_text, directory / "node.xml"),
        }
        for variable, option in options.items():
            env[variable] = f"{workspace.env.get(variable, '')} {option}".strip()
        result = workspace.run(command, timeout=timeout, env=env)
        reports = sorted(path for path in directory.rglob("*.xml") if path.is_file())
        try:
            tests = tuple(test for path in reports for test in read_report(path, workspace.root))
        except (SyntaxError, ValueError, RecursionError) as error:
            return TestRun(result, None, str(error))
        return TestRun(result, tests if reports else None)


def _build_node_options(command_text: str, report: Path) -> str:
    """Node pairs reporters with destinations by position, and refuses unequal numbers of them."""
    if len(_NODE_TEST.findall(command_text)) != 1:
        # A second run would overwrite the first one's report.
        return ""
    options = f'--test-reporter=junit "--test-reporter-destination={report}"'
    if "--test-reporter-destination" in command_text:
        return options
    options += " --test-reporter-destination=stdout"
    return options if "--test-reporter" in command_text else f"{options} --test-reporter=spec"


def read_report(path: Path, root: Path) -> Iterator[TestResult]:
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise ValueError(f"it is over {MAX_REPORT_BYTES:,} bytes")
    try:
        tree = ElementTree.parse(path)
    except LookupError as error:  # It declares an encoding that Python lacks.
        raise ValueError(error) from None
    # Node puts test cases straight under <testsuites>, where JUnit libraries do not look.
    yield from _parse_test_cases(tree.getroot(), (), str(root))


def _parse_test_cases(element: Any, suites: tuple[str, ...], root: str) -> Iterator[TestResult]:
    if element.tag == "testsuite":
        suites = (*suites, element.get("name", ""))
    if element.tag != "testcase":
        for child in element:
            yield from _parse_test_cases(child, suites, root)
        return
    group = element.get("classname", "")
    if group == "test":
        # Node's constant. Its tests are distinguished by their enclosing suites.
        group = " > ".join(suites)
    record = element.find("properties/property[@name='evalkit_gate']")
    observation = None if record is None else record.get("value")
    errors = [child for child in element if child.tag in ("failure", "error")]
    if (skipped := element.find("skipped")) is not None:
        is_expected = skipped.get("type") in ("pytest.xfail", "todo")
        state = TestState.EXPECTED_TO_FAIL if is_expected else TestState.SKIPPED
    else:
        state = TestState.FAILED if errors else TestState.PASSED
    state = TestState.EXPECTED_TO_FAIL if observation == "xfail" else state
    error = "\n".join(child.get("message") or child.text or "" for child in errors)
    group, name, error = (
        s.replace(f"{root}/", "") for s in (group, element.get("name", ""), error)
    )
    yield TestResult(group, name, state, observation, error)
