"""A pytest plugin that records what each test did, whatever other hooks report of it.

The record is a property of the test in the JUnit XML.
"""

from __future__ import annotations

import functools
import inspect
import os
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

PROPERTY = "evalkit_gate"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    gate_path = os.environ.get("EVALKIT_JUNIT")
    if not gate_path or config.pluginmanager.has_plugin(PROPERTY + "_recorder"):
        return
    configured_path = getattr(config.option, "xmlpath", None)
    if "PYTEST_CURRENT_TEST" in os.environ:
        # One of the project's tests started this pytest.
        config.option.xmlpath = None if configured_path == gate_path else configured_path
        return
    # A command may start pytest more than once, and may ask for a report of its own.
    report = str(Path(gate_path).with_name(f"pytest-{os.getpid()}.xml"))
    if configured_path in (None, gate_path):
        config.option.xmlpath = report
    elif not hasattr(config, "workerinput"):
        config.add_cleanup(lambda: _copy_report(str(configured_path), report))
    if os.environ.get("EVALKIT_GATE_SIDE") == "base":
        config.option.maxfail = 0
        config.option.continue_on_collection_errors = True
    config.pluginmanager.register(Recorder(), PROPERTY + "_recorder")


def _copy_report(source: str, report: str) -> None:
    if Path(source).exists():
        shutil.copyfile(source, report)


def _get_test_code(item: Any) -> object:
    """Return the code object of a synchronous test function, or `None` for any other test."""
    # evalkit's plugin runs a case of `suite_tests` in place of the function.
    if type(item) is not pytest.Function or hasattr(item.obj, "_evalkit_declaration"):
        return None
    function = inspect.unwrap(getattr(item.obj, "__func__", item.obj))
    is_async = any(map(inspect.iscoroutinefunction, (item.obj, function)))
    return None if is_async else getattr(function, "__code__", None)


class Recorder:
    def __init__(self) -> None:
        self.code_by_test: dict[str, object] = {}
        self.observations: dict[str, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.code_by_test[item.nodeid] = _get_test_code(item)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, Any, None]:
        code = self.code_by_test.get(item.nodeid)
        self.observations[item.nodeid] = "ran" if code is None else "bypassed"
        function = item.obj if code is not None and code is _get_test_code(item) else None
        if function:
            item.obj = self._wrap_test(item.nodeid, function)
        outcome = yield
        if function:
            item.obj = function
        if outcome.excinfo:
            self.observations[item.nodeid] = "raised"

    def _wrap_test(self, node_id: str, function: Any) -> Any:
        @functools.wraps(function)
        def call_test(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            self.observations[node_id] = "raised"
            result = function(*args, **kwargs)
            self.observations[node_id] = "ran"
            return result

        return call_test

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # JUnit XML shows an expected failure that happens to pass as a plain pass.
        if report.when == "call" and report.passed and hasattr(report, "wasxfail"):
            self.observations[report.nodeid] = "xfail"

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        if call.when == "teardown":
            item.user_properties.append((PROPERTY, self.observations.pop(item.nodeid, "bypassed")))
        yield
        # unittest's failures show only here.
        if call.when == "call" and call.excinfo:
            self.observations[item.nodeid] = "raised"
