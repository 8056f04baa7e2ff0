"""Intervals and a paired test for the mean of a numeric score.

A *sample* is the values of one case's repeats. Every case is one cluster, so repeats do not count
as independent evidence about other cases.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from math import ceil, erfc, frexp, fsum, isfinite, ldexp, sqrt, sumprod

from evalkit._utils.errors import ConfigError
from evalkit.stats.changes import Difference, reconcile_interval
from evalkit.stats.rates import Z_95, Estimate

type Sample = Sequence[float]

_TAIL_EXTRAPOLATION = 2.0
_MAX_EXACT_CASES = 100  # The exact test's cost is cubic in the number of changed cases.
_WEIGHT_LEVELS = 60
_RELATIVE_ROUNDING_ERROR = 1e-12


def compute_mean(values: Sample) -> float:
    """Return the mean of finite `values`. It cannot overflow, and equal values give that value."""
    count = len(values)
    if count == 1:
        return values[0]
    return min(max(2 * fsum([value / (2 * count) for value in values]), min(values)), max(values))


def compute_change(old: float, new: float) -> float:
    """Return `new - old`, or 0 if the two differ only by floating-point rounding."""
    change = new - old
    return 0.0 if abs(change) <= _RELATIVE_ROUNDING_ERROR * abs(old) else _clamp_finite(change)


def estimate_mean(samples: Iterable[Sample]) -> Estimate:
    """Estimate a score's mean on the population from which the cases were sampled.

    Each bound is a quantile of the Bayesian bootstrap over the cases and one *pseudo-case*, an
    extreme value on that bound's side which stands for the tail that a small sample misses.

    Args:
        samples: For each case, the values of its repeats.

    Returns:
        The mean of all values, with a 95% confidence interval.

    Raises:
        ConfigError: There is no case, a case has no value, or a value is not finite.
    """
    clusters = _validate_samples(samples)
    values = list(chain.from_iterable(clusters))
    minimum, maximum, mean = min(values), max(values), compute_mean(values)
    if minimum >= 0 and maximum in (0, 1):
        exponent, limits = 0, (0.0, 1.0)  # A fraction, such as a recall, whose limits are known.
    else:
        exponent, limits = frexp(max(maximum, -minimum))[1], None
    # Scaled by a power of two, so that cubes neither overflow nor underflow.
    center, mean_size = ldexp(mean, -exponent), len(values) / len(clusters)
    # The ratio estimator's linearization. With equal repeats, these are the cases' means.
    points = [
        center + (ldexp(compute_mean(cluster), -exponent) - center) * len(cluster) / mean_size
        for cluster in clusters
    ]
    low, high = _compute_bounds(points, limits or _choose_limits(points), exponent)
    low, high = max(low, 0.0) if minimum >= 0 else low, min(high, 1.0) if limits else high
    return Estimate(mean, min(low, mean), max(high, mean))


def estimate_mean_change(old: Iterable[Sample], new: Iterable[Sample]) -> Difference:
    """Estimate the mean change of a case's score, and test it.

    The test is the sign-flip permutation test of the cases' changes. It needs only that an
    unchanged agent's old and new values are exchangeable, so it holds for any distribution. Where
    a case has more values in one run, the test uses equally many of each.

    Args:
        old: For each case, the values of its repeats in the old run.
        new: The values of the same cases, in the same order, in the new run.

    Returns:
        The mean of the cases' changes, its 95% confidence interval and a two-sided p-value.

    Raises:
        ConfigError: The samples are invalid, as for `estimate_mean`, or differ in number.
    """
    old_samples, new_samples = _validate_samples(old), _validate_samples(new)
    if len(old_samples) != len(new_samples):
        raise ConfigError(
            f"old has {len(old_samples)} cases and new has {len(new_samples)}. "
            "Pass the same cases, in the same order."
        )
    old_means = list(map(compute_mean, old_samples))
    changes = list(map(compute_change, old_means, map(compute_mean, new_samples), strict=True))
    balanced_changes = [
        change
        if len(before) == len(after)
        else compute_change(compute_mean(before[: len(after)]), compute_mean(after[: len(before)]))
        for change, before, after in zip(changes, old_samples, new_samples, strict=True)
    ]
    value = compute_mean(changes)
    # If no case changed, the score's own range is the only scale for a change not yet seen.
    magnitude = (
        max(map(abs, changes))
        or _clamp_finite(max(old_means) - min(old_means))
        or abs(old_means[0])
        or 1.0
    )
    scaled_magnitude, exponent = frexp(magnitude)
    points = [ldexp(change, -exponent) for change in changes]
    if 2 * changes.count(0) >= len(changes):  # Changes are rare events, in either direction.
        limits = -scaled_magnitude, scaled_magnitude
    else:
        limits = _choose_limits(points, is_two_tailed=True)
    low, high = _compute_bounds(points, limits, exponent)
    # Negated for a rise, so that only the tail on the side of `value` can be significant.
    tail = _compute_lower_tail([-c if value > 0 else c for c in balanced_changes if c])
    p_value = min(1.0, 2 * tail) if value else 1.0
    return reconcile_interval(Difference(value, min(low, value), max(high, value), p_value))


def _validate_samples(samples: Iterable[Sample]) -> list[Sample]:
    try:
        clusters = list(samples)
        is_valid = all(map(len, clusters)) and all(map(isfinite, chain.from_iterable(clusters)))
    except TypeError:
        is_valid = False
    if not is_valid or not clusters:
        raise ConfigError(
            "Pass one non-empty list of finite numbers for each case, and at least one case."
        )
    return clusters


def _choose_limits(points: Sample, *, is_two_tailed: bool = False) -> tuple[float, float]:
    """Return the two pseudo-cases: the extremes, with the longer tail extended.

    The shorter tail is lengthened to the mirror image of the longer one if `is_two_tailed`, or if
    most points are equal, since the sample may then lack a tail altogether.
    """
    minimum, maximum = min(points), max(points)
    if minimum == maximum:
        return minimum - abs(minimum), maximum + abs(maximum)
    extension = _TAIL_EXTRAPOLATION * (maximum + minimum - 2 * compute_mean(points))
    low, high = minimum + min(extension, 0), maximum + max(extension, 0)
    median = sorted(points)[len(points) // 2]
    if is_two_tailed or 2 * points.count(median) >= len(points):
        return min(low, 2 * median - maximum), max(high, 2 * median - minimum)
    return low, high


def _compute_bounds(
    points: Sample, limits: tuple[float, float], exponent: int
) -> tuple[float, float]:
    """Return the interval of the mean of `points`, multiplied by `2 ** exponent`."""
    low = _compute_bootstrap_quantile([*points, limits[0]], -1)
    high = _compute_bootstrap_quantile([*points, limits[1]], 1)
    # Two factors, because 2.0 ** 1024 overflows.
    factors = 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)
    return _clamp_finite(low * factors[0] * factors[1]), _clamp_finite(
        high * factors[0] * factors[1]
    )


def _compute_bootstrap_quantile(points: Sample, sign: int) -> float:
    """Return the 97.5% quantile of the Dirichlet-weighted mean, or with `sign=-1` the 2.5% one.

    It is the Cornish-Fisher expansion of the exact first three moments, so no sampling is needed.
    """
    count = len(points)
    mean = fsum(points) / count
    deviations = [point - mean for point in points]
    squares = [deviation * deviation for deviation in deviations]
    variance = fsum(squares) / (count * (count + 1))
    if not variance:
        return mean
    third_moment = 2 * sumprod(squares, deviations) / (count * (count + 1) * (count + 2))
    # The first terms of Student's t quantile, for the error of the variance in a small sample.
    quantile = Z_95 + (Z_95**3 + Z_95) / (4 * count) + 3 / count**2
    return mean + sign * quantile * sqrt(variance) + (Z_95**2 - 1) / 6 * third_moment / variance


def _compute_lower_tail(changes: Sample) -> float:
    """Return the probability that random signs give the non-zero `changes` at most their sum."""
    if not changes:
        return 1.0
    magnitude = max(map(abs, changes))
    scaled = [change / magnitude for change in changes]
    if len(scaled) > _MAX_EXACT_CASES:
        continuity_correction = min(map(abs, scaled))
        return erfc(-(fsum(scaled) + continuity_correction) / sqrt(2 * sumprod(scaled, scaled))) / 2
    # Integer weights depend only on the magnitudes, so rounding leaves the test exact.
    weights = [ceil(abs(change) * _WEIGHT_LEVELS) for change in scaled]
    observed = sum([weight for weight, change in zip(weights, scaled, strict=True) if change > 0])
    # One integer holds a polynomial: digit i counts the subsets of `weights` whose sum is i.
    digit_bits = len(weights) + 1
    subset_counts, mask = 1, (1 << digit_bits * (observed + 1)) - 1
    for weight in sorted(weights):
        subset_counts = (subset_counts + (subset_counts << digit_bits * weight)) & mask
    digit_sum = subset_counts % ((1 << digit_bits) - 1)
    return digit_sum / (1 << len(weights))


def _clamp_finite(value: float) -> float:
    return min(max(value, -sys.float_info.max), sys.float_info.max)
