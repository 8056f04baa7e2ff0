"""A calibration as terminal text."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from evalkit._utils.text import format_count
from evalkit.analysis.calibration import Calibration, LabelledExample
from evalkit.core.outcomes import Outcome
from evalkit.reports.styles import apply_style, format_columns, format_single_line
from evalkit.stats.rates import pass_rate
lazy from evalkit.analysis.run_calibration import JudgeComparison

_MAX_ITEMS = 20
_JUDGE_OUTCOMES = (Outcome.PASSED, Outcome.FAILED, Outcome.UNDECIDED)
_DISAGREEMENT_LABELS = {
    Outcome.PASSED: ("false pass", "failed"),
    Outcome.FAILED: ("false failure", "failed"),
    Outcome.UNDECIDED: ("undecided", "undecided"),
    None: ("no answer", "errored"),
}


def render_calibration(calibration: Calibration, *, verbose: bool = False) -> str:
    """Render the disagreements, coverage gaps and statistics. `verbose` truncates no list."""
    reasons = [
        apply_style(format_single_line(reason, 1000), "failed") for reason in calibration.reasons
    ]
    answered = [label for label in calibration.labels if label.outcome is not None]
    if calibration.fatal is not None and not answered:
        return "\n".join(reasons)
    disagreements = [
        _render_disagreement(label)
        for label in calibration.disagreements
        if label.outcome is not None or calibration.fatal is None
    ]
    gaps = [
        format_single_line(
            f"{gap.grader_id}: {gap.check}: no example labelled {' or '.join(gap.missing)}"
        )
        for gap in calibration.gaps
    ]
    unused = [
        format_single_line(f"{_format_origin(x)}: {x.check}: {x.reason}")
        for x in calibration.unused
    ]
    limit = None if verbose else _MAX_ITEMS
    sections = [
        _render_section("Disagreements", disagreements, limit),
        _render_section("Criteria that are not tried on both sides", gaps, limit),
        _render_section(
            "Labels not counted, since code does not leave them to a judge", unused, limit
        ),
        _render_confusion_matrix(calibration),
        [
            *_format_statistics(calibration),
            *(reasons or [apply_style("The judge meets the threshold.", "passed")]),
        ],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _render_section(title: str, items: list[str], limit: int | None) -> list[str]:
    if not items:
        return []
    lines = [apply_style(title, "bold"), *(f"  {item}" for item in items[:limit])]
    if limit is not None and len(items) > limit:
        lines.append(f"  and {len(items) - limit:,} more; --verbose shows them all")
    return lines


def _render_disagreement(label: LabelledExample) -> str:
    subject = format_single_line(f"{label.case_id}: {label.check}")
    return (
        f"{apply_style(*_DISAGREEMENT_LABELS[label.outcome])}  {subject}  "
        f"{apply_style(format_single_line(_format_origin(label)), 'dim')}\n"
        f"    reply: {format_single_line(label.reply)}\n"
        f"    judge: {format_single_line(label.reason)}"
    ) + (f"\n    note: {format_single_line(label.note)}" if label.note else "")


def _format_origin(label: LabelledExample) -> str:
    return str(label.origin).removeprefix(f"{Path.cwd()}{os.sep}")


def _render_confusion_matrix(calibration: Calibration) -> list[str]:
    rows = []
    for expected in _JUDGE_OUTCOMES[:2]:
        outcomes = [
            x.outcome or Outcome.UNDECIDED for x in calibration.labels if x.expected is expected
        ]
        rows.append(
            [expected.value, *(f"{outcomes.count(answer):,}" for answer in _JUDGE_OUTCOMES)]
        )
    return format_columns(["Label", "Judged passed", "Judged failed", "Undecided"], rows)


def _format_statistics(calibration: Calibration) -> Iterator[str]:
    usage, labels, kappa = calibration.usage, calibration.labels, calibration.kappa
    tokens = (
        "tokens unknown"
        if usage.total_tokens is None
        else format_count(usage.total_tokens, "token")
    )
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:,.4f}"
    calls = format_count(calibration.calls, "call")
    yield f"Judge {format_single_line(calibration.judge.model)}: {calls}, {tokens}, {cost}"
    _, low, high = pass_rate((int(label.outcome is label.expected), 1) for label in labels)
    yield f"{apply_style(calibration.summary, 'bold')}, 95% interval {low:.0%} to {high:.0%}"
    yield f"Cohen's kappa: {_format_kappa(kappa)}"
    failing_label_count = sum(label.expected is Outcome.FAILED for label in labels)
    false_pass_count = len(calibration.false_passes)
    yield f"False passes: {false_pass_count:,} of {failing_label_count:,} that should fail"
    if calibration.label_source is not None:
        failure_count, passing_count = (
            len(calibration.false_failures),
            len(labels) - failing_label_count,
        )
        yield f"False failures: {failure_count:,} of {passing_count:,} that should pass"
        yield f"Source of the labels: {calibration.label_source}"


def _format_kappa(kappa: float) -> str:
    return "not defined" if math.isnan(kappa) else f"{kappa:.2f}"


def render_judge_comparison(comparison: JudgeComparison) -> str:
    """Render both judges' figures on their common labels, and the test of their difference."""
    rows = [
        [
            f"{number}: {format_single_line(side.judge.model)}",
            f"{side.agreement_count:,} of {len(side.labels):,}",
            f"{len(side.false_passes):,}",
            f"{len(side.false_failures):,}",
            _format_kappa(side.kappa),
        ]
        for number, side in enumerate((comparison.first, comparison.second), 1)
    ]
    lines = format_columns(["Judge", "Agrees", "False passes", "False failures", "Kappa"], rows)
    conclusion = "more than noise" if comparison.p_value < 0.05 else "may be noise"
    difference = (
        f"Only judge 1 is right on {comparison.only_first_count:,}, and only judge 2 on "
        f"{comparison.only_second_count:,}: {conclusion} (p = {comparison.p_value:.2g})."
    )
    return "\n".join([*lines, difference])
