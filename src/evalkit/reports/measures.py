"""Scores, classifications and their changes, as report blocks."""

from collections.abc import Iterator, Mapping

from evalkit._utils.number_format import format_number
from evalkit._utils.text import format_count, truncate_text
from evalkit.analysis.measures import ClassificationSummary, ScoreSummary
from evalkit.analysis.summary import Summary
from evalkit.core.outcomes import Outcome
from evalkit.reports.blocks import Block, BulletList, Styled, Table, Text, build_table
lazy from evalkit.analysis.score_changes import ScoreComparison

_MAX_MATRIX_WIDTH = 100
_MAX_LABEL_LENGTH = 50
_DEFAULT_ROW_LIMIT, _FULL_ROW_LIMIT = 5, 100
_NO_PREDICTION = "(none)"


def build_measure_blocks(summary: Summary, *, full: bool) -> Iterator[Block]:
    """Build each target's scores and classifications, and the thresholds that passed."""
    has_multiple_targets = len(summary.by_target) > 1
    yield Table(
        ["Score", *["Target"] * has_multiple_targets, "Mean", "95% interval", "Values", "Missing"],
        [
            [
                name + " (lower is better)" * (not score.higher_is_better),
                *[target] * has_multiple_targets,
                *_build_score_cells(score),
            ]
            for name in summary.overall.scores
            for target, statistics in summary.by_target.items()
            if (score := statistics.scores.get(name))
        ],
    )
    for target, statistics in summary.by_target.items():
        for name, classification in statistics.classifications.items():
            title = f"{name} on {target}" if has_multiple_targets else name
            yield from _build_classification_blocks(title, classification, full)
    # The verdict lists the thresholds that did not pass.
    yield BulletList(
        [f"Threshold: {r.detail}" for r in summary.thresholds if r.outcome is Outcome.PASSED]
    )


def _build_score_cells(score: ScoreSummary) -> list[Text]:
    missing = Styled(f"{score.missing_count:,}", "undecided" if score.missing_count else "")
    if score.mean is None:
        return ["-", "-", "0", missing]
    mean, low, high = map(format_number, score.mean)
    return [mean, f"{low} to {high}", f"{score.count:,}", missing]


def _build_classification_blocks(
    title: str, classification: ClassificationSummary, full: bool
) -> Iterator[Block]:
    accuracy, low, high = classification.accuracy_interval
    trial_count = classification.count + classification.missing_count
    yield BulletList(
        [
            f"{title}: accuracy {accuracy:.4f} (95% interval {low:.4f} to {high:.4f}), "
            f"macro F1 {classification.macro_f1:.4f}, weighted F1 {classification.weighted_f1:.4f}",
            f"{format_count(trial_count, 'trial')}, {classification.missing_count:,} without a "
            f"prediction; {len(classification.by_class):,} labels",
        ]
    )
    limit = _FULL_ROW_LIMIT if full else _DEFAULT_ROW_LIMIT
    matrix = _build_matrix(classification)
    classes = [item for item in classification.by_class.items() if full or item[1].f1 < 1]
    classes.sort(key=lambda item: (item[1].f1, -item[1].support))
    yield build_table(
        ["Class", "Precision", "Recall", "F1", "Support"],
        classes,
        lambda item: [
            _format_label(item[0]),
            *(f"{ratio:.4f}" for ratio in (item[1].precision, item[1].recall, item[1].f1)),
            f"{item[1].support:,}",
        ],
        limit,
    )
    yield matrix or build_table(
        ["Expected", "Predicted instead", "Trials"],
        [cell for cell in classification.list_cells() if cell[0] != cell[1]],
        lambda cell: [_format_label(cell[0]), _format_label(cell[1]), f"{cell[2]:,}"],
        limit,
    )


def _build_matrix(classification: ClassificationSummary) -> Table | None:
    """Build the confusion matrix, or return `None` if it is too wide to read."""
    columns = [*classification.by_class, *[None] * bool(classification.missing_count)]
    header = ["Expected \\ predicted", *map(_format_label, columns)]
    if sum([len(name) + 2 for name in header]) > _MAX_MATRIX_WIDTH:
        return None
    rows: list[list[Text]] = [
        [
            _format_label(expected),
            *(
                Styled(f"{row[label]:,}", "passed" if label == expected else "failed")
                if label in row
                else Styled("0", "dim")
                for label in columns
            ),
        ]
        for expected, row in classification.confusion_matrix.items()
    ]
    return Table(header, rows)


def _format_label(label: str | None) -> str:
    if label is None:
        return _NO_PREDICTION
    # Quotes distinguish labels that differ only in whitespace, which a table collapses.
    is_ambiguous = label in ("", _NO_PREDICTION) or label != " ".join(label.split())
    return truncate_text(repr(label) if is_ambiguous else label, _MAX_LABEL_LENGTH)


def build_score_change_blocks(
    scores: Mapping[str, ScoreComparison], limit: int | None, *, strict: bool
) -> Iterator[Block]:
    """Build the table of score changes, and the cases behind those that fail the comparison."""
    yield Table(
        ["Score", "Old", "New", "Change (95% interval)", "p", "Missing", "Result"],
        [[name, *_build_change_cells(score)] for name, score in scores.items()],
    )
    for name, score in scores.items():
        yield build_table(
            [f"Worse {name}", "Old", "New"],
            score.regressions if strict or score.worsened else (),
            lambda case: [case.case, format_number(case.old), format_number(case.new)],
            limit and _DEFAULT_ROW_LIMIT,
        )


def _build_change_cells(score: ScoreComparison) -> list[Text]:
    style = "failed" if score.worsened else "passed" if score.improved else ""
    missing = f"{score.old_missing_count:,} -> {score.new_missing_count:,}"
    if (change := score.change) is None:
        return ["-", "-", "-", "-", missing, score.conclusion]
    *estimate, p_value = change.difference
    value, low, high = ("+" * (number > 0) + format_number(number) for number in estimate)
    return [
        format_number(change.old_mean),
        format_number(change.new_mean),
        f"{value} ({low} to {high})",
        "< 0.001" if p_value < 0.001 else f"{p_value:.3f}",
        missing,
        Styled(score.conclusion, style),
    ]
