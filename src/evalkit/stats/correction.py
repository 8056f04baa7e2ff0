"""A judge's pass rate, corrected with people's labels of a random sample."""

from collections import Counter
from collections.abc import Iterable

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr
from evalkit.stats.rates import Estimate, compute_wilson_interval

# Added to the passes and to the failures of each stratum, for the variance only. Without it, a
# small sample in which the judge made no error would imply a perfect judge.
_PSEUDO_COUNT = 1.5
_MAX_WIDTH_RATIO = 1.1


def estimate_corrected_rate(
    labels: Iterable[bool], labelled_verdicts: Iterable[bool], unlabelled_verdicts: Iterable[bool]
) -> Estimate:
    """Estimate the pass rate that people would give, from a judge's verdicts and some labels.

    The labels are post-stratified by verdict: the pass rate among the items that the judge passed,
    and among the others, is weighted by that verdict's frequency in all items. The interval is
    Wilson's on the effective sample size, and at most 10% wider than that of the labels alone.

    Args:
        labels: People's labels of a random sample of the items. Use 30 or more.
        labelled_verdicts: The judge's verdicts on that sample, in the same order.
        unlabelled_verdicts: The judge's verdicts on the other items.

    Returns:
        The corrected rate, with a 95% confidence interval.

    Raises:
        ConfigError: A value is not a bool, `labels` is empty, or `labels` and `labelled_verdicts`
            differ in length.
    """
    labels = _parse_bools("labels", labels)
    verdicts = _parse_bools("labelled_verdicts", labelled_verdicts)
    verdict_counts = Counter(verdicts + _parse_bools("unlabelled_verdicts", unlabelled_verdicts))
    if len(labels) != len(verdicts) or not labels:
        raise ConfigError(
            "labels and labelled_verdicts must have the same length, at least 1, but their "
            f"lengths are {len(labels)} and {len(verdicts)}."
        )
    return _estimate_from_counts(Counter(zip(verdicts, labels, strict=True)), verdict_counts)


def _estimate_from_counts(
    cells: Counter[tuple[bool, bool]], verdict_counts: Counter[bool]
) -> Estimate:
    """Estimate the rate. `cells` counts the labelled items by (verdict, label)."""
    label_count, item_count = cells.total(), verdict_counts.total()
    label_rate = (cells[True, True] + cells[False, True]) / label_count
    labels_only = compute_wilson_interval(label_rate, label_count)
    strata = [
        (count / item_count, cells[verdict, True], cells[verdict, True] + cells[verdict, False])
        for verdict, count in sorted(verdict_counts.items())
    ]
    if label_rate in (0, 1) or not all(size for _, _, size in strata):
        return labels_only
    rate = sum(weight * passes / size for weight, passes, size in strata)
    smoothed = [
        (weight, (passes + _PSEUDO_COUNT) / (size + 2 * _PSEUDO_COUNT), size)
        for weight, passes, size in strata
    ]
    mean = sum(weight * p for weight, p, _ in smoothed)
    variance = sum(
        weight**2 * p * (1 - p) / size + weight * (p - mean) ** 2 / item_count
        for weight, p, size in smoothed
    )
    effective_size = max(label_count, mean * (1 - mean) / variance)
    # A rate nearer to 50% has a wider interval, so limit the correction in that direction.
    max_width = _MAX_WIDTH_RATIO * (labels_only.high - labels_only.low)
    estimate = compute_wilson_interval(rate, effective_size)
    while estimate.high - estimate.low > max_width:
        rate += (label_rate - rate) / 10
        estimate = compute_wilson_interval(rate, effective_size)
    return estimate


def _parse_bools(argument: str, values: Iterable[bool]) -> list[bool]:
    if not isinstance(values, Iterable):
        raise ConfigError(f"{argument} must be a list of bools, not {format_short_repr(values)}.")
    items = list(values)
    for item in items:
        if item not in (True, False):
            raise ConfigError(f"{argument} must contain only bools, not {format_short_repr(item)}.")
    return list(map(bool, items))
