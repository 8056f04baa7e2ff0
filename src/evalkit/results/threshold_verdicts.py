"""Deciding a run's thresholds from its trials."""

from collections.abc import Iterable, Sequence
from math import ceil, floor, inf, isfinite

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_suggestion
from evalkit.core.outcomes import Measure, Outcome
from evalkit.results.exit_status import CaseResult, ExitCode, Problem
from evalkit.results.measures import (
    BUILT_IN_VALUES,
    Predictions,
    ValueGetter,
    collect_values,
    count_predictions,
    create_score_getter,
    group_by_measure,
    list_measures,
)
from evalkit.results.run_info import RunInfo
from evalkit.results.threshold import CLASSIFICATION_STATISTICS, Threshold
from evalkit.stats.classification import (
    compute_class_figures,
    compute_macro_f1,
    compute_weighted_f1,
)
from evalkit.stats.means import compute_change, compute_mean
from evalkit.stats.rates import percentiles


@frozen
class ThresholdResult:
    """The outcome of one threshold on one target.

    Attributes:
        threshold: The threshold.
        target: The target's name.
        outcome: Passed, failed, or undecided because values are missing.
        value: The statistic of the values that exist, or `None` if there is none.
        missing_count: The number of trials whose value is unknown.
        detail: A sentence that gives the value and the bound.
    """

    threshold: Threshold
    target: str
    outcome: Outcome
    value: float | None
    missing_count: int
    detail: str


@frozen
class _Measurement:
    """A statistic, and the range in which it would lie if the missing values were known."""

    value: float | None
    missing_count: int
    lowest: float = -inf
    highest: float = inf
    can_pass_incomplete: bool = False


def validate_thresholds(thresholds: Iterable[Threshold], measures: Iterable[Measure]) -> None:
    """Raise `ConfigError` for a threshold whose name or statistic fits none of `measures`."""
    kinds = {(measure.name, measure.expected_label is None) for measure in measures}
    classifications = {name for name, is_score in kinds if not is_score}
    scores = {name for name, is_score in kinds if is_score} | BUILT_IN_VALUES.keys()
    for threshold in thresholds:
        name, statistic = threshold.name, threshold.statistic
        if name not in (names := scores | classifications):
            raise ConfigError(
                f"A threshold names {name!r}, but no check of the suite records such a score or "
                f"label. {format_suggestion(name, names)}"
            )
        if statistic in CLASSIFICATION_STATISTICS and name not in classifications:
            raise ConfigError(f"{name!r} is a score, so it has no {statistic}. Use mean or p95.")
        if statistic not in ("mean", *CLASSIFICATION_STATISTICS) and name not in scores:
            raise ConfigError(
                f"{name!r} is a classification, so it has no {statistic}. "
                f"Use {', '.join(CLASSIFICATION_STATISTICS)}."
            )


def decide_thresholds(info: RunInfo, results: Sequence[CaseResult]) -> list[ThresholdResult]:
    """Decide each threshold of `info.policy` on each target that has a result."""
    decided = []
    # A score of the suite takes precedence over a built-in name, even if it was not measured.
    declared_names = {measure.name for measure in list_measures(r.case for r in results)}
    for target in info.targets:
        if not (target_results := [result for result in results if result.target == target]):
            continue
        scores, classifications = group_by_measure(target_results)
        for threshold in info.policy.thresholds:
            name, is_categorical = threshold.name, threshold.statistic in CLASSIFICATION_STATISTICS
            if name in classifications and (
                is_categorical or (threshold.statistic == "mean" and name not in scores)
            ):
                measurement = _measure_labels(threshold, count_predictions(classifications[name]))
            elif name in scores and not is_categorical:
                scored = [result for _, result in scores[name]]
                measurement = _measure_values(threshold, scored, create_score_getter(name), -inf)
            elif name in BUILT_IN_VALUES and name not in declared_names:
                measurement = _measure_values(threshold, target_results, BUILT_IN_VALUES[name], 0)
            elif info.shard is not None and name not in declared_names:
                continue  # Other shards have its cases, and the merged run decides it.
            else:
                measurement = _Measurement(None, 0)
            decided.append(_decide_threshold(threshold, target, measurement))
    return decided


def list_threshold_problems(results: Iterable[ThresholdResult]) -> list[Problem]:
    return [
        (ExitCode.FAILED if r.outcome is Outcome.FAILED else ExitCode.UNDECIDED, r.detail)
        for r in results
        if r.outcome is not Outcome.PASSED
    ]


def _measure_values(
    threshold: Threshold, results: Sequence[CaseResult], get_value: ValueGetter, lower_limit: float
) -> _Measurement:
    """`lower_limit` is the lowest value that a trial can have."""
    values = sorted([value for result in results for value in collect_values(result, get_value)])
    missing_count = sum([result.attempts for result in results]) - len(values)
    if not values:
        return _Measurement(None, missing_count)
    value = _compute_statistic(threshold, values)
    if not missing_count:
        return _Measurement(value, 0, value, value)
    lowest = _compute_statistic(threshold, [lower_limit] * missing_count + values)
    highest = _compute_statistic(threshold, values + [inf] * missing_count)
    return _Measurement(value, missing_count, lowest, highest)


def _compute_statistic(threshold: Threshold, sorted_values: list[float]) -> float:
    """The values at one end of `sorted_values` may be infinite."""
    if (percent := threshold.percent) is not None:
        index = (len(sorted_values) - 1) * percent / 100
        neighbors = sorted_values[floor(index)], sorted_values[ceil(index)]
        is_finite = all(map(isfinite, neighbors))
        return percentiles(neighbors, index % 1 * 100)[0] if is_finite else sum(neighbors)
    if threshold.statistic == "total":
        return sum(sorted_values)
    return compute_mean(sorted_values)


def _measure_labels(threshold: Threshold, predictions: Predictions) -> _Measurement:
    pair_counts, unknown_count = predictions
    if threshold.statistic in ("mean", "accuracy"):
        # Unknown predictions count as wrong, so they cannot raise the accuracy.
        accuracy = predictions.correct_count / pair_counts.total()
        highest = (predictions.correct_count + unknown_count) / pair_counts.total()
        return _Measurement(accuracy, unknown_count, accuracy, highest, can_pass_incomplete=True)
    compute_f1 = compute_macro_f1 if threshold.statistic == "macro_f1" else compute_weighted_f1
    f1 = compute_f1(compute_class_figures(pair_counts))
    # A wrong label would also lower another class's precision, which a missing one does not.
    return _Measurement(f1, unknown_count) if unknown_count else _Measurement(f1, 0, f1, f1)


def _decide_threshold(threshold: Threshold, target: str, measured: _Measurement) -> ThresholdResult:
    minimum, maximum, value = threshold.minimum, threshold.maximum, measured.value

    def is_below(number: float) -> bool:
        return minimum is not None and compute_change(minimum, number) < 0

    def is_above(number: float) -> bool:
        return maximum is not None and compute_change(maximum, number) > 0

    # Rounding must not make the value look equal to a bound that it misses.
    bound_texts = {f"{bound:.4g}" for bound in (minimum, maximum) if bound is not None}
    value_text = "unknown" if value is None else f"{value:.4g}"
    if value is not None and (value_text in bound_texts or "e+" in value_text):
        value_text = f"{value:.12g}"
    detail = f"{threshold.statistic} of {threshold.name} on {target} is {value_text}"
    missing = f"{format_count(measured.missing_count, 'trial')} gave no value"
    if is_below(measured.highest):
        outcome, detail = Outcome.FAILED, f"{detail}, below the minimum of {minimum:.12g}"
    elif is_above(measured.lowest):
        outcome, detail = Outcome.FAILED, f"{detail}, above the maximum of {maximum:.12g}"
    elif (
        value is None
        or is_below(measured.lowest)
        or is_above(measured.highest)
        or (measured.missing_count and not measured.can_pass_incomplete)
    ):
        cause = missing if measured.missing_count else "no executed case records it"
        outcome, detail = Outcome.UNDECIDED, f"{detail}, but its threshold is undecided: {cause}"
    else:
        bounds = {"minimum": minimum, "maximum": maximum}
        met = [f"the {side} of {bound:.12g}" for side, bound in bounds.items() if bound is not None]
        outcome, detail = Outcome.PASSED, f"{detail}, which meets {' and '.join(met)}"
    if measured.missing_count and outcome is not Outcome.UNDECIDED:
        detail += f" ({missing})"
    finite_value = value if value is not None and isfinite(value) else None
    return ThresholdResult(threshold, target, outcome, finite_value, measured.missing_count, detail)
