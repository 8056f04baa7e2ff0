"""A run: the trials of a suite, with their counts and exit code."""

# attrs would evaluate the annotations, which imports the labels and the statistics.
from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any
lazy from html import escape

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.text import escape_unprintable, format_count, truncate_text
from evalkit.core.outcomes import Status
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.results.exit_status import CaseResult, ExitCode, Verdict, decide_verdict
from evalkit.results.run_info import Plan, RunInfo
from evalkit.results.trial import Trial
lazy from evalkit.results.labels import JudgedCheckRate, LabelLookup
lazy from evalkit.results.measures import build_measure_columns
lazy from evalkit.results.threshold_verdicts import (
    ThresholdResult,
    decide_thresholds,
    list_threshold_problems,
)
lazy from evalkit.stats.rates import pass_at, pass_hat

_MAX_DISPLAYED_TRIALS = 20
STATUSES_BY_SEVERITY = (
    Status.FAILED,
    Status.ERRORED,
    Status.UNDECIDED,
    Status.SKIPPED,
    Status.PASSED,
)


@frozen(repr=False, slots=False)
class Run:
    """The result of running a suite.

    Attributes:
        info: The run's metadata.
        plan: The planned cases, targets and repeats.
        trials_by_index: The recorded trials, by their index in `plan`.
        load_labels: Reads the current labels from the run's store, if it has a store and a judge.
        reported_rates: The corrected rates in the JSON report that the run was read from.
    """

    info: RunInfo
    plan: Plan
    trials_by_index: Mapping[int, Trial] = attrs.field(hash=False)
    load_labels: Callable[[], LabelLookup] | None = attrs.field(
        default=None, eq=False, kw_only=True, metadata=ADDED_FIELD
    )
    reported_rates: tuple[JudgedCheckRate, ...] = attrs.field(
        default=(), eq=False, kw_only=True, metadata=ADDED_FIELD
    )

    @property
    def id(self) -> str:
        return self.info.id

    @cached_property
    def trials(self) -> tuple[Trial, ...]:
        """The trials in the suite's order, then by target and repeat."""
        return tuple(map(self.trials_by_index.__getitem__, sorted(self.trials_by_index)))

    @cached_property
    def results(self) -> tuple[CaseResult, ...]:
        """Each planned case on each target, with its repeats."""
        repeats, get_trial, results = self.plan.repeats, self.trials_by_index.get, []
        for pair in self.plan.pairs:
            first_index = pair * repeats
            trials = tuple(filter(None, map(get_trial, range(first_index, first_index + repeats))))
            case, target, _ = self.plan.get_coordinates(first_index)
            results.append(CaseResult(case, target, trials, repeats - len(trials)))
        return tuple(results)

    @cached_property
    def counts(self) -> Mapping[Status, int]:
        """The number of trials of each status. Every status is a key."""
        counter = Counter([trial.status for trial in self.trials_by_index.values()])
        return {status: counter[status] for status in Status}

    @property
    def missing(self) -> int:
        """How many planned trials were never reached."""
        return len(self.plan) - len(self.trials_by_index)

    @property
    def attempts(self) -> int:
        """The denominator of the pass rate: every planned trial that was not skipped."""
        return len(self.plan) - self.counts[Status.SKIPPED]

    @property
    def pass_rate(self) -> float:
        """Passed over `attempts`, from 0 to 1. It is 0 where everything was skipped."""
        return self.counts[Status.PASSED] / (self.attempts or 1)

    @property
    def groups(self) -> list[tuple[int, int]]:
        """`(passes, trials)` of each case that was not skipped, for `evalkit.stats`."""
        return [(result.passes, result.attempts) for result in self.results if result.attempts]

    def pass_hat(self, k: int) -> float:
        """Return pass^k: the probability that a case passes all of `k` trials."""
        return pass_hat(self.groups, k)

    def pass_at(self, k: int) -> float:
        """Return pass@k: the probability that a case passes at least one of `k` trials."""
        return pass_at(self.groups, k)

    @cached_property
    def threshold_results(self) -> tuple[ThresholdResult, ...]:
        """The outcome of each `Threshold` on each target."""
        if not self.info.policy.thresholds:
            return ()
        return tuple(decide_thresholds(self.info, self.results))

    @cached_property
    def verdict(self) -> Verdict:
        if self.threshold_results:
            problems = list_threshold_problems(self.threshold_results)
            return decide_verdict(self.info, self.results, problems)
        if self.info.stop is None and 0 < self.counts[Status.PASSED] == len(self.plan):
            return Verdict(int(ExitCode.PASSED), ())
        return decide_verdict(self.info, self.results)

    @property
    def exit_code(self) -> int:
        """0 passed, 1 failed, 2 misconfigured, 3 not fully measured, 130 interrupted."""
        return self.verdict.exit_code

    @property
    def summary(self) -> str:
        """The counts as text, such as `1 of 4 passed, 3 errored`."""
        return format_tally(self.counts, self.missing)

    @property
    def problems(self) -> list[Trial]:
        """The trials that did not pass, failures first."""
        trials = [trial for trial in self.trials if trial.status is not Status.PASSED]
        return sorted(trials, key=lambda trial: STATUSES_BY_SEVERITY.index(trial.status))

    def assert_passed(self) -> None:
        """Raise `AssertionError`, with the reasons, unless the exit code is 0."""
        __tracebackhide__ = True
        if self.exit_code != ExitCode.PASSED:
            lines = [f"{self.summary} (run {self.id})", *self.verdict.reasons]
            lines += [
                f"  {t.status} {t.case_id} on {t.target}: {truncate_text(t.reason, 400)}"
                for t in self.problems[:_MAX_DISPLAYED_TRIALS]
            ]
            raise AssertionError(escape_unprintable("\n".join(lines)))

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one flat dict for each trial, as `pandas.DataFrame` and `csv.DictWriter` take.

        A score is in the column `score.NAME`, and a classification in `expected.NAME` and
        `predicted.NAME`. A missing value is `None`.
        """
        measure_columns = build_measure_columns(self.plan.cases)
        return [
            {
                "run": self.id,
                "case": trial.case_id.key,
                "case_version": trial.case_id.version,
                "grader": str(trial.grader_id),
                "scenario": trial.case.description.scenario,
                "tags": " ".join(sorted(trial.case.tags)),
                "target": trial.target,
                "repeat": trial.repeat,
                "status": trial.status.value,
                "passed": trial.status is Status.PASSED,
                "reason": escape_unprintable(trial.reason),
                "seconds": trial.seconds,
                **attrs.asdict(trial.usage),
                **{name: get_cell(trial) for name, get_cell in measure_columns.items()},
            }
            for trial in self.trials
        ]

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.summary}>"

    def _repr_html_(self) -> str:
        trials = [*self.problems, *(t for t in self.trials if t.status is Status.PASSED)]
        rows = [_format_html_row("th", "Status", "Case", "Target", "Why")]
        rows += [
            _format_html_row("td", t.status, str(t.case_id), t.target, truncate_text(t.reason, 300))
            for t in trials[:_MAX_DISPLAYED_TRIALS]
        ]
        notes = list(self.verdict.reasons)
        if (omitted_count := len(trials) - _MAX_DISPLAYED_TRIALS) > 0:
            notes.append(f"{format_count(omitted_count, 'more trial')} in run.to_rows()")
        return (
            f"<p><strong>{_escape_html(self.info.suite)}: {self.summary}</strong> "
            f"(run {_escape_html(self.id)}, exit code {self.exit_code})</p>"
            f"<table>{''.join(rows)}</table>"
            + "".join(f"<p>{_escape_html(note)}</p>" for note in notes)
        )


def _format_html_row(tag: str, *cells: str) -> str:
    elements = [f'<{tag} style="text-align:left">{_escape_html(cell)}</{tag}>' for cell in cells]
    return f"<tr>{''.join(elements)}</tr>"


def _escape_html(text: str) -> str:
    # Notebooks typeset the text between two dollar signs, unless a tag separates them.
    return escape(escape_unprintable(text)).replace("$", "<span>$</span>")


def format_tally(counts: Mapping[Status, int], missing: int = 0) -> str:
    """Format the counts with their denominator, which excludes skipped trials."""
    total = sum(counts.values()) + missing - counts.get(Status.SKIPPED, 0)
    others: Iterable[tuple[int, str]] = [
        *((counts.get(status, 0), status) for status in STATUSES_BY_SEVERITY[:-1]),
        (missing, "never reached"),
    ]
    parts = [f"{count:,} {label}" for count, label in others if count]
    return ", ".join([f"{counts.get(Status.PASSED, 0):,} of {total:,} passed", *parts])
