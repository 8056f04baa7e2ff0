"""Figures of a classifier, from its confusion matrix."""

from collections import Counter
from collections.abc import Mapping
from math import fsum

from evalkit._utils.records import frozen


@frozen
class ClassFigures:
    """The figures of one class. A ratio whose denominator is 0 is 0, as in scikit-learn.

    Attributes:
        precision: The fraction of the class's predictions that were correct.
        recall: The fraction of the class's trials that were predicted correctly.
        f1: The harmonic mean of `precision` and `recall`.
        support: The number of trials whose expected label is the class.
        predicted_count: The number of trials whose predicted label is the class.
    """

    precision: float
    recall: float
    f1: float
    support: int
    predicted_count: int


def compute_class_figures(
    pair_counts: Mapping[tuple[str, str | None], int],
) -> dict[str, ClassFigures]:
    """Return the figures of every label that is expected or predicted, in order of label.

    `pair_counts` maps `(expected, predicted)` to a count. A prediction of `None` lowers the recall
    of the expected class, and is not a class itself.
    """
    supports: Counter[str] = Counter()
    predicted_counts: Counter[str] = Counter()
    for (expected, predicted), count in pair_counts.items():
        supports[expected] += count
        if predicted is not None:
            predicted_counts[predicted] += count
    figures = {}
    for label in sorted(supports.keys() | predicted_counts.keys()):
        correct_count = pair_counts.get((label, label), 0)
        support, predicted_count = supports[label], predicted_counts[label]
        figures[label] = ClassFigures(
            correct_count / (predicted_count or 1),
            correct_count / (support or 1),
            2 * correct_count / (support + predicted_count),
            support,
            predicted_count,
        )
    return figures


def compute_macro_f1(figures: Mapping[str, ClassFigures]) -> float:
    return fsum([each.f1 for each in figures.values()]) / len(figures)


def compute_weighted_f1(figures: Mapping[str, ClassFigures]) -> float:
    total_support = sum([each.support for each in figures.values()])
    return fsum([each.f1 * each.support for each in figures.values()]) / total_support
