"""From trials to pytest's results: the outcome of each test, and the verdict of each run."""

import re
import time
from contextlib import ExitStack, closing
from typing import TypedDict

import attrs
import pytest

from evalkit._utils.errors import EvalkitError
from evalkit._utils.redaction import Secrets
from evalkit.core.outcomes import Status
from evalkit.reports.styles import format_single_line, strip_styles
from evalkit.reports.transcript import render_trial_lines
from evalkit.results.exit_status import CaseResult, decide_verdict, is_accepted
from evalkit.results.run import STATUSES_BY_SEVERITY, Run
from evalkit.results.run_info import RunInfo, Stop, StopKind
from evalkit.runner.scheduler import INTERRUPTED, get_effective_stop
from evalkit.storage.store import Store

# By id, the runs that this process recorded alone. Loading them again would double their memory.
COMPLETE_RUNS = pytest.StashKey[dict[str, Run]]()

_FLAG_PREFIX = re.compile(r"--(?=allow-|judge\b)")


class RunStatusMessage(TypedDict):
    """The state of a run, attached to a test report. It is JSON data, so that xdist can send it."""

    name: str
    store: str
    id: str
    stop: tuple[str, str] | None


def report_test_outcome(
    info: RunInfo, result: CaseResult, stop: Stop | None, *, is_verbose: bool
) -> None:
    """Return if the test has passed, or else raise pytest's failure, skip or expected failure."""
    policy = info.policy
    if result.passes == info.repeats:
        return
    if result.missing and stop is not None and result.passes == len(result.trials):
        pytest.fail(f"never reached: {format_single_line(stop.message, 1000)}", pytrace=False)
    if policy.allow_skipped and result.count_trials(Status.SKIPPED) == info.repeats:
        pytest.skip(format_single_line(f"{result.case.id.key} {result.trials[0].reason}"))
    verdict = decide_verdict(_replace_min_pass_rate(info, None), [result])
    if not verdict.exit_code:
        return
    problems = [trial for trial in result.trials if not is_accepted(policy, trial)]
    problems.sort(key=lambda trial: STATUSES_BY_SEVERITY.index(trial.status))
    headline = (
        f"{problems[0].status}: {format_single_line(problems[0].reason)}"
        if problems
        else "incomplete"
    )
    if (
        policy.min_pass_rate is not None
        and not decide_verdict(_replace_min_pass_rate(info, 0), [result]).exit_code
    ):
        pytest.xfail(f"left to min_pass_rate; {headline}")
    lines = [headline]
    for trial in {trial.status: trial for trial in problems}.values():
        lines += [
            "",
            *map(strip_styles, render_trial_lines(trial, verbose=is_verbose, repeats=info.repeats)),
        ]
    if result.count_trials(Status.SKIPPED):
        reasons = ["Set it, or add --evalkit-allow-skipped."]
    else:
        reasons = [_format_reason(reason) for reason in verdict.reasons]
    pytest.fail("\n".join([*lines, "", *reasons]).rstrip(), pytrace=False)


def _replace_min_pass_rate(info: RunInfo, rate: float | None) -> RunInfo:
    return attrs.evolve(info, policy=attrs.evolve(info.policy, min_pass_rate=rate))


def _format_reason(reason: str) -> str:
    """Format a verdict's reason on one line, with its flags renamed to the plugin's."""
    return _FLAG_PREFIX.sub("--evalkit-", format_single_line(reason, 1000))


class RunFinisher:
    """Finishes the runs, in the one process that receives every test report.

    pytest does not exit 0 unless each run does. Some verdicts belong to no single test: a pass
    rate, or a run in which everything was skipped.
    """

    def __init__(self) -> None:
        self._statuses: dict[str, RunStatusMessage] = {}
        self._stores: dict[str, Store] = {}
        self._writers = ExitStack()
        self._summaries: list[tuple[str, bool]] = []

    def receive_status(self, status: RunStatusMessage) -> None:
        run_id = status["id"]
        if run_id not in self._statuses:
            self._statuses[run_id] = status
            # While a writer is open, the run cannot be resumed or pruned by another process.
            store = self._stores[run_id] = Store(status["store"])
            self._writers.enter_context(closing(store.open_writer(run_id)))
        elif status["stop"] and not self._statuses[run_id]["stop"]:
            self._statuses[run_id] = status

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        with self._writers:
            for status in self._statuses.values():
                store = self._stores[status["id"]]
                try:
                    writer = store.open_writer(status["id"])
                    run = _load_finished_run(store, status, session)
                    writer.commit(run.info)
                except EvalkitError as error:
                    message = Secrets.from_environment().redact(str(error))
                    self._summaries.append((f"{status['name']}: {message}", False))
                    continue
                passed = run.exit_code == 0
                headline = f"{'PASSED' if passed else 'NOT PASSED'} {status['name']}: {run.summary}"
                reasons = [f"  {_format_reason(reason)}" for reason in run.verdict.reasons]
                lines = [headline, *reasons, f"  Stored as run {run.id} in {status['store']}"]
                if writer.was_restored:
                    lines.append(f"  {writer.describe_deletion()}")
                self._summaries.append(("\n".join(lines), passed))
        if session.exitstatus == pytest.ExitCode.OK and not all(
            passed for _, passed in self._summaries
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("evalkit")
        for text, passed in self._summaries:
            terminalreporter.write_line(text, green=passed, red=not passed)


def _load_finished_run(store: Store, status: RunStatusMessage, session: pytest.Session) -> Run:
    run = session.config.stash.get(COMPLETE_RUNS, {}).get(status["id"]) or store.load(status["id"])
    stop = Stop(StopKind(status["stop"][0]), status["stop"][1]) if status["stop"] else None
    stop = get_effective_stop(stop, is_complete=not run.missing)
    if run.missing and stop is None:
        stop = _get_session_stop(session)
    info = attrs.evolve(run.info, finished=time.time(), stop=stop)
    return attrs.evolve(run, info=info)


def _get_session_stop(session: pytest.Session) -> Stop | None:
    # First, since xdist also reports reaching the limit as an interruption.
    if 0 < (session.config.getoption("maxfail") or 0) <= session.testsfailed:
        return Stop(StopKind.FAIL_FAST, "pytest stopped at its limit of failures")
    if session.exitstatus == pytest.ExitCode.INTERRUPTED:
        return INTERRUPTED
    return None
