"""A run as JUnit XML: a suite for each target, and a test for each case, with all its repeats.

The file has a failure or an error exactly when the exit code is not 0. It keeps to the attributes
of the junit-10 schema, which strict readers enforce.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from typing import TextIO

from evalkit._utils.text import escape_unprintable, truncate_text
from evalkit.analysis.exit_status import get_command_verdict, list_blocking_cases
from evalkit.analysis.measures import summarize_measures
from evalkit.core.outcomes import Outcome, Status
from evalkit.reports.formatting import format_cause, format_outcome, get_worst_trial
from evalkit.reports.styles import format_single_line, strip_styles
from evalkit.reports.transcript import render_trial_lines
from evalkit.results.exit_status import CaseResult, ExitCode, Verdict
from evalkit.results.run import Run
lazy from evalkit.analysis.comparison import Comparison

_FAILURE, _ERROR, _SKIPPED, _PASS = "failure", "error", "skipped", ""
_MAX_TEXT_LENGTH = 10_000

_Test = tuple[CaseResult, str]
"""A result, and the name of its status element."""


def write_junit(run: Run, stream: TextIO, *, baseline: Comparison | None = None) -> None:
    verdict, blocking = (
        get_command_verdict(run, baseline),
        set(map(id, list_blocking_cases(run, baseline))),
    )
    tests = [
        (result, _choose_element(result, id(result) in blocking, verdict)) for result in run.results
    ]
    element_counts = Counter([element for _, element in tests])
    overall = _FAILURE if verdict.exit_code == ExitCode.FAILED else _ERROR
    # If the cases alone do not explain the exit code, an extra test reports the verdict.
    cases_explain_verdict = (
        element_counts[overall]
        and baseline is None
        and not (run.info.stop or run.info.overruns)
        and all(result.outcome is Outcome.PASSED for result in run.threshold_results)
    )
    verdict_counts = Counter([overall] if verdict.exit_code and not cases_explain_verdict else [])
    stream.write('<?xml version="1.0" encoding="utf-8"?>\n')
    totals = _count_totals(element_counts + verdict_counts)
    stream.write(f"<testsuites{_format_attributes(name=run.info.suite, **totals)}>\n")
    for target in run.info.targets:
        _write_suite(run, stream, target, [test for test in tests if test[0].target == target])
    if verdict_counts:
        lines = verdict.reasons or (run.summary,)
        reasons = _format_element(overall, "\n".join(lines), message="; ".join(lines))
        test_attributes = _format_attributes(classname=run.info.suite, name="verdict of the run")
        stream.write(
            f"  <testsuite{_format_attributes(name='evalkit', **_count_totals(verdict_counts))}>\n"
            f"    <testcase{test_attributes}>"
            f"{reasons}</testcase>\n  </testsuite>\n"
        )
    stream.write("</testsuites>\n")


def _choose_element(result: CaseResult, is_blocking: bool, verdict: Verdict) -> str:
    if is_blocking:
        failed = result.count_trials(Status.FAILED) and verdict.exit_code != ExitCode.UNDECIDED
        return _FAILURE if failed else _ERROR
    # A case that never passed is not shown as a pass, even if a threshold or waiver allows it.
    return _PASS if result.passes else _SKIPPED


def _write_suite(run: Run, stream: TextIO, target: str, tests: Sequence[_Test]) -> None:
    element_counts, name = Counter([element for _, element in tests]), f"{run.info.suite}.{target}"
    attributes = _format_attributes(
        name=name,
        **_count_totals(element_counts),
        skipped=element_counts[_SKIPPED],
        time=f"{sum([_sum_seconds(result) for result, _ in tests]):.3f}",
        timestamp=f"{datetime.fromtimestamp(run.info.started, UTC):%Y-%m-%dT%H:%M:%S}",
    )
    stream.write(f"  <testsuite{attributes}>\n")
    properties = "".join(
        f"<property{_format_attributes(name=key, value=value)}/>"
        for key, value in [("run", run.id), *_list_measure_properties(tests)]
    )
    stream.write(f"    <properties>{properties}</properties>\n")
    start_tag = f"    <testcase{_format_attributes(classname=name)}"
    for result, element in tests:
        stream.write(
            f"{start_tag}{_format_attributes(name=result.case.id.key)}"
            f' time="{_sum_seconds(result):.3f}">'
            f"{_format_test_body(run, result, element)}</testcase>\n"
        )
    stream.write("  </testsuite>\n")


def _list_measure_properties(tests: Sequence[_Test]) -> Iterator[tuple[str, object]]:
    """List a suite's scores and classifications. The schema gives a test no properties."""
    scores, classifications = summarize_measures([result for result, _ in tests])
    for name, score in scores.items():
        for key, value in zip(("mean", "low", "high"), score.mean or (), strict=False):
            yield f"score.{name}.{key}", value
        yield f"score.{name}.count", score.count
        yield f"score.{name}.missing_count", score.missing_count
    for name, classification in classifications.items():
        for key in ("accuracy", "macro_f1", "weighted_f1", "count", "missing_count"):
            yield f"classification.{name}.{key}", getattr(classification, key)


def _format_test_body(run: Run, result: CaseResult, element: str) -> str:
    if element == _PASS and result.passes == run.info.repeats:
        return ""
    trial = get_worst_trial(result)
    reason = trial.reason if trial and run.info.transcripts else format_cause(result)
    message = format_outcome(result) + (f": {reason}" if reason else "")
    if element == _PASS:
        return _format_element("system-out", format_single_line(message))
    if trial is None:
        kind = "never reached" if result.missing else "not comparable with the baseline"
        return _format_element(element, f"{message}\n{result.case.origin}", message=kind, type=kind)
    if element == _SKIPPED:
        waived = "" if trial.unmet else "let through by a threshold or a waiver: "
        return _format_element(
            element, "", message=format_single_line(waived + message), type=trial.status
        )
    lines = render_trial_lines(trial, verbose=False, repeats=run.info.repeats)
    text = truncate_text(strip_styles("\n".join(lines)), _MAX_TEXT_LENGTH)
    return _format_element(element, text, message=format_single_line(message), type=trial.status)


def _sum_seconds(result: CaseResult) -> float:
    return sum([trial.seconds or 0.0 for trial in result.trials])


def _count_totals(element_counts: Mapping[str, int]) -> dict[str, int]:
    return {
        "tests": sum(element_counts.values()),
        "failures": element_counts[_FAILURE],
        "errors": element_counts[_ERROR],
    }


def _format_element(name: str, text: str, **attributes: object) -> str:
    content = escape(escape_unprintable(text), quote=False)
    return f"<{name}{_format_attributes(**attributes)}>{content}</{name}>"


def _format_attributes(**values: object) -> str:
    return "".join(
        [f' {name}="{escape(escape_unprintable(str(v)))}"' for name, v in values.items()]
    )
