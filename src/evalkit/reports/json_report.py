"""The summary in a JSON report. `storage.json_report` writes and reads the rest of the file."""

from collections.abc import Mapping
from typing import Any, TextIO

import attrs

from evalkit._utils.constraints import Count
from evalkit._utils.records import frozen
from evalkit.analysis.measures import ClassificationSummary, ScoreSummary
from evalkit.analysis.summary import CheckCounts, Costs, Statistics, TrialCounts, summarize
from evalkit.results.exit_status import CaseResult
from evalkit.results.labels import JudgedCheckRate
from evalkit.results.run import Run
from evalkit.results.threshold_verdicts import ThresholdResult
from evalkit.stats.classification import ClassFigures
from evalkit.stats.rates import Estimate
from evalkit.storage.codec import Data, encode_record
from evalkit.storage.json_report import build_schema, write_json_report


@frozen
class Tally:
    """Trials by status. `attempts`, the denominator of `pass_rate`, excludes the skipped."""

    passed: Count
    failed: Count
    undecided: Count
    errored: Count
    skipped: Count
    never_reached: Count
    attempts: Count
    pass_rate: Estimate | None


@frozen
class ConfusionCell:
    """The number of trials with these labels. `predicted` is null if there was no prediction."""

    expected: str
    predicted: str | None
    count: Count


@frozen
class Classification:
    """The figures of a classification. A trial without a prediction counts as wrong."""

    accuracy: float
    accuracy_interval: Estimate
    macro_f1: float
    weighted_f1: float
    count: Count
    missing_count: Count
    by_class: Mapping[str, ClassFigures]
    confusion_matrix: list[ConfusionCell]

    @classmethod
    def from_summary(cls, summary: ClassificationSummary) -> Classification:
        # Cells, because `None` cannot be the key of a JSON object.
        cells = [ConfusionCell(*cell) for cell in summary.list_cells()]
        fields: Data = attrs.asdict(summary, recurse=False) | {"confusion_matrix": cells}
        return cls(**fields)


@frozen
class Figures(Tally):
    """The statistics of a run or a target. `pass_hat` and `pass_at` map k to pass^k and pass@k."""

    pass_hat: Mapping[int, float]
    pass_at: Mapping[int, float]
    by_tag: Mapping[str, Tally]
    by_check: tuple[CheckCounts, ...]
    costs: Costs
    scores: Mapping[str, ScoreSummary]
    classifications: Mapping[str, Classification]


@frozen
class CaseScore:
    """How many of its repeats a case passed on a target."""

    case: str
    target: str
    passed: Count
    attempts: Count

    @classmethod
    def from_result(cls, result: CaseResult) -> CaseScore:
        return cls(result.case.id.key, result.target, result.passes, result.attempts)


@frozen
class Summary(Figures):
    """Derived from the trials. `exit_code` and `reasons` do not include a baseline comparison."""

    exit_code: int
    reasons: tuple[str, ...]
    by_target: Mapping[str, Figures]
    flaky: list[CaseScore]
    always_failing: list[CaseScore]
    thresholds: tuple[ThresholdResult, ...]
    judged_checks: tuple[JudgedCheckRate, ...]


def write_json(run: Run, stream: TextIO, *, baseline: Data | None = None) -> None:
    """Write `run` to `stream`, with the comparison `baseline` if there is one."""
    summary = summarize(run)
    record = Summary(
        **_collect_figures(summary.overall),
        exit_code=run.exit_code,
        reasons=run.verdict.reasons,
        by_target={name: Figures(**_collect_figures(s)) for name, s in summary.by_target.items()},
        flaky=list(map(CaseScore.from_result, summary.flaky)),
        always_failing=list(map(CaseScore.from_result, summary.always_failing)),
        thresholds=summary.thresholds,
        judged_checks=summary.judged_checks,
    )
    write_json_report(run, stream, record, baseline)


def build_report_schema() -> dict[str, Any]:
    """Return the JSON Schema that is published as docs/report.schema.json."""
    return build_schema(Summary)


def encode_case_score(result: CaseResult) -> Data:
    data: Data = encode_record(CaseScore.from_result(result))
    return data


def _collect_figures(statistics: Statistics) -> Data:
    return {
        **_collect_tally(statistics.tally),
        "pass_hat": statistics.pass_hat,
        "pass_at": statistics.pass_at,
        "by_tag": {tag: Tally(**_collect_tally(c)) for tag, c in statistics.by_tag.items()},
        "by_check": statistics.by_check,
        "costs": statistics.costs,
        "scores": statistics.scores,
        "classifications": {
            name: Classification.from_summary(classification)
            for name, classification in statistics.classifications.items()
        },
    }


def _collect_tally(counts: TrialCounts) -> Data:
    return {
        **{str(status): count for status, count in counts.counts.items()},
        "never_reached": counts.missing,
        "attempts": counts.attempts,
        "pass_rate": counts.rate,
    }
