"""The pytest plugin's entry point. Every project loads it, so its imports are lazy."""

import os
import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

lazy from evalkit.testing import declaration
lazy from evalkit.testing.collection import SuiteCollector
lazy from evalkit.testing.verdicts import RunFinisher

# The attribute of a test report that holds the `RunStatusMessage` of its run.
_STATUS_ATTRIBUTE = "evalkit_run"


def __dir__() -> list[str]:
    """List only the hooks. pytest reads every listed name, which would resolve the lazy imports."""
    return ["pytest_addoption", "pytest_configure"]


def _is_declaration_imported() -> bool:
    """Whether `suite_tests` has been imported. Until then, there is no suite to detect."""
    return "evalkit.testing.declaration" in sys.modules


def pytest_addoption(parser: pytest.Parser) -> None:
    if _is_declaration_imported():  # This is a session's first hook, and a process may run several.
        declaration.pending_sites.clear()
    add = parser.getgroup("evalkit", "evalkit suites").addoption
    add("--evalkit-target", action="append", metavar="NAME", help="Test this target instead.")
    add("--evalkit-judge", metavar="NAME", help="The judge, as module:attribute or PROVIDER:NAME.")
    add("--evalkit-repeats", type=int, metavar="N", help="Run each case N times.")
    add("--evalkit-store", metavar="DIR", help="Store the runs in this directory.")
    for name, text in (
        ("opt-in", "Also run opt-in cases that are not named exactly."),
        ("skipped", "Skip a case whose needs are unmet, rather than fail it."),
        ("unjudged", "Accept checks that are undecided only because there is no judge."),
    ):
        add(f"--evalkit-allow-{name}", action="store_true", default=None, help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "evalkit: a case of an evalkit suite")
    config.pluginmanager.register(_SuiteDetector(config), "evalkit-detector")


class _SuiteDetector:
    """Registers the other hooks once a suite is collected, or reported by an xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        controller_seed = getattr(config, "workerinput", {}).get("evalkit")
        # Each process derives the same run ids from this seed.
        self._seed: tuple[float, str] = controller_seed or (time.time(), os.urandom(8).hex())
        self._collector: SuiteCollector | None = None
        self._finisher: RunFinisher | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["evalkit"] = self._seed
        node.workerinput["evalkit_dist"] = self._config.getoption("dist")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Module | pytest.Class, name: str, obj: object
    ) -> None:
        is_suite_test = _is_declaration_imported() and declaration.get_declaration(obj)
        if is_suite_test and not collector.istestfunction(obj, name):
            raise collector.CollectError(f"pytest would not collect {name}. Name it test_{name}.")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if _is_declaration_imported() and isinstance(collector, pytest.Module):
            sites = declaration.pending_sites.copy() if report.passed else []
            declaration.pending_sites.clear()
            if errors := [site.error_message for site in sites if site.is_uncollectable(collector)]:
                report.outcome, report.longrepr, report.result = "failed", "\n".join(errors), []
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        function = getattr(metafunc.function, "__func__", metafunc.function)
        suite = _is_declaration_imported() and declaration.get_declaration(function)
        if not suite:
            return
        if self._collector is None:
            self._collector = SuiteCollector(self._config, self._seed, _STATUS_ATTRIBUTE)
            self._config.pluginmanager.register(self._collector, "evalkit-collector")
        self._collector.parametrize_test(metafunc, suite)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, _STATUS_ATTRIBUTE) or hasattr(self._config, "workerinput"):
            return
        if self._finisher is None:
            self._finisher = RunFinisher()
            self._config.pluginmanager.register(self._finisher, "evalkit-verdicts")
        self._finisher.receive_status(getattr(report, _STATUS_ATTRIBUTE))
