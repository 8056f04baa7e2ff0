"""Summaries of a run's scores and classifications."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import attrs

from evalkit._utils.records import frozen
from evalkit.core.outcomes import Measure
from evalkit.results.exit_status import CaseResult
from evalkit.results.measures import (
    collect_values,
    count_predictions,
    create_score_getter,
    get_predicted_label,
    group_by_measure,
)
from evalkit.stats.classification import (
    ClassFigures,
    compute_class_figures,
    compute_macro_f1,
    compute_weighted_f1,
)
from evalkit.stats.means import estimate_mean
from evalkit.stats.rates import Estimate, Group, pass_rate, percentiles


@frozen
class ScoreSummary:
    """The statistics of one score. Each is `None` if no trial gave a value.

    Attributes:
        mean: The mean of the values. Its interval treats the trials of a case as one cluster.
        count: The number of trials that gave a value.
        missing_count: The number of planned trials that gave none, excluding skipped trials.
        higher_is_better: The score's direction.
        minimum: The lowest value.
        median: The median.
        p95: The 95th percentile.
        maximum: The highest value.
    """

    mean: Estimate | None
    count: int
    missing_count: int
    higher_is_better: bool
    minimum: float | None = None
    median: float | None = None
    p95: float | None = None
    maximum: float | None = None


@frozen
class ClassificationSummary:
    """The statistics of one classification. A trial without a prediction counts as wrong.

    Attributes:
        accuracy: The fraction of the trials that predicted the expected label.
        accuracy_interval: The accuracy with its 95% interval, in which a case is one cluster.
        macro_f1: The mean F1 of the classes in `by_class`.
        weighted_f1: The mean F1, with each class weighted by its support.
        count: The number of trials that gave a prediction.
        missing_count: The number of planned trials that gave none, excluding skipped trials.
        by_class: The figures of each label that was expected or predicted.
        confusion_matrix: The number of trials as `[expected][predicted]`, without zeros. The
            predicted label `None` counts the trials without a prediction.
    """

    accuracy: float
    accuracy_interval: Estimate
    macro_f1: float
    weighted_f1: float
    count: int
    missing_count: int
    by_class: Mapping[str, ClassFigures] = attrs.field(hash=False, repr=False)
    confusion_matrix: Mapping[str, Mapping[str | None, int]] = attrs.field(hash=False, repr=False)

    def list_cells(self) -> list[tuple[str, str | None, int]]:
        """Return the matrix as `(expected, predicted, count)`, in descending order of count."""
        cells = [
            (expected, predicted, count)
            for expected, row in self.confusion_matrix.items()
            for predicted, count in row.items()
        ]
        return sorted(cells, key=lambda cell: -cell[2])


def summarize_measures(
    results: Iterable[CaseResult],
) -> tuple[dict[str, ScoreSummary], dict[str, ClassificationSummary]]:
    """Summarize each score and each classification of `results`, by name."""
    scores, classifications = group_by_measure(results)
    return (
        {name: _summarize_score(measured) for name, measured in scores.items()},
        {name: _summarize_classification(measured) for name, measured in classifications.items()},
    )


def _summarize_score(measured: Sequence[tuple[Measure, CaseResult]]) -> ScoreSummary:
    measure = measured[0][0]
    get_score = create_score_getter(measure.name)
    # One case on several targets is one cluster too, because its results are correlated.
    clusters: dict[int, list[float]] = defaultdict(list)
    for _, result in measured:
        if case_values := collect_values(result, get_score):
            clusters[id(result.case)] += case_values
    values = [value for cluster in clusters.values() for value in cluster]
    missing_count = sum([result.attempts for _, result in measured]) - len(values)
    if not values:
        return ScoreSummary(None, 0, missing_count, measure.higher_is_better)
    return ScoreSummary(
        estimate_mean(clusters.values()),
        len(values),
        missing_count,
        measure.higher_is_better,
        *percentiles(values, 0, 50, 95, 100),
    )


def _summarize_classification(
    measured: Sequence[tuple[Measure, CaseResult]],
) -> ClassificationSummary:
    pair_counts = count_predictions(measured).pair_counts
    clusters: dict[int, Group] = {}
    for measure, result in measured:
        labels = [get_predicted_label(trial, measure.name) for trial in result.trials]
        correct_count, attempt_count = clusters.get(id(result.case), (0, 0))
        clusters[id(result.case)] = (
            correct_count + labels.count(measure.expected_label),
            attempt_count + result.attempts,
        )
    matrix: dict[str, dict[str | None, int]] = defaultdict(dict)
    for expected, predicted in sorted(pair_counts, key=lambda pair: (pair[0], pair[1] or "")):
        matrix[expected][predicted] = pair_counts[expected, predicted]
    accuracy, by_class = pass_rate(clusters.values()), compute_class_figures(pair_counts)
    missing_count = sum([row.get(None, 0) for row in matrix.values()])
    return ClassificationSummary(
        accuracy.value,
        accuracy,
        compute_macro_f1(by_class),
        compute_weighted_f1(by_class),
        pair_counts.total() - missing_count,
        missing_count,
        by_class,
        dict(matrix),
    )
