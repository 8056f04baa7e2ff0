"""Significance tests for the difference between two runs of the same cases.

Every test has the same null hypothesis: a case's passes are equally likely to occur on any of
its trials, old or new.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from math import erfc, exp, fsum, lgamma, prod, sqrt
from typing import NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import require_fraction
from evalkit.stats.rates import Z_95, Group, validate_groups

_MAX_EXACT_TOTALS = 1000  # The exact test's cost is quadratic in the number of possible totals.
_BISECTION_STEPS = 32
_MIN_BOUND_FRACTION = 0.01  # Of the estimate: small, but not displayed as 0.

_Pair = tuple[Group, Group]


class Difference(NamedTuple):
    """The new rate minus the old, its 95% interval, and a two-sided p-value."""

    value: float
    low: float
    high: float
    p_value: float

    def admits_drop(self, tolerance: float) -> bool:
        """Return whether the rate fell, and the interval includes a drop beyond `tolerance`."""
        return self.value < 0 and self.low < -tolerance


class Change(NamedTuple):
    """The result of `assess_change`."""

    difference: Difference
    dropped_overall: bool
    rose_overall: bool
    dropped_cases: tuple[int, ...]
    """The indexes of the cases that dropped significantly on their own."""
    too_few: bool
    """The old run has so few passes that failing every new trial would not be significant."""

    @property
    def dropped(self) -> bool:
        """Whether there is a significant drop, overall or in one case."""
        return self.dropped_overall or bool(self.dropped_cases)


def assess_change(old: Iterable[Group], new: Iterable[Group], *, level: float = 0.05) -> Change:
    """Test whether the new run is significantly worse than the old one.

    A drop is significant overall if `paired_difference` has p <= `level`. It is significant in
    one case if `case_drop_p_value` is below `level / 2` after Tarone's correction, which is
    Bonferroni's over only the cases whose results could have been significant.

    Args:
        old: One `(passes, trials)` pair per case, from the old run.
        new: The pairs of the same cases, in the same order, from the new run.
        level: The maximum probability of `dropped` for two runs of the same agent.

    Returns:
        The difference, and which changes are significant.

    Raises:
        ConfigError: The groups are invalid or differ in number, or `level` is out of range.
    """
    # `level` is split equally between the overall test and the per-case tests.
    half_level = require_fraction("level", level) / 2
    pairs = _pair_groups(old, new)
    pair_counts = Counter(pairs)
    difference = _estimate_difference(pair_counts)
    significant = difference.p_value <= level
    threshold = _compute_tarone_level(pair_counts, half_level)
    dropped = {pair for pair in pair_counts if _compute_lower_tail(pair) <= threshold}
    min_p_value = prod(
        _compute_lower_tail((old_group, (0, new_group[1]))) ** case_count
        for (old_group, new_group), case_count in pair_counts.items()
    )
    return Change(
        difference,
        dropped_overall=significant and difference.value < 0,
        rose_overall=significant and difference.value > 0,
        dropped_cases=tuple(index for index, pair in enumerate(pairs) if pair in dropped),
        too_few=min_p_value > half_level,
    )


def paired_difference(old: Iterable[Group], new: Iterable[Group]) -> Difference:
    """Estimate the mean change in a case's pass rate.

    The test is the exact Cochran-Mantel-Haenszel test with each case as a stratum, which for
    one trial per case is McNemar's exact test. Its p-value is twice the smaller tail. Above
    1,000 possible totals, it uses a normal approximation with a continuity correction.

    The interval applies to these cases only. It is Tango's score interval for paired
    proportions, with a continuity correction. With repeats, its counts are averaged over every
    pairing of a case's old trials with its new ones.

    Args:
        old: One `(passes, trials)` pair per case, from the old run.
        new: The pairs of the same cases, in the same order, from the new run.

    Returns:
        The difference, its 95% confidence interval and a two-sided p-value.

    Raises:
        ConfigError: The groups are invalid or differ in number.
    """
    return _estimate_difference(Counter(_pair_groups(old, new)))


def case_drop_p_value(old: Group, new: Group) -> float:
    """Test whether one case passes less often in the new run.

    Args:
        old: The case's `(passes, trials)` in the old run.
        new: Its `(passes, trials)` in the new run.

    Returns:
        The one-sided, uncorrected p-value of Fisher's exact test.

    Raises:
        ConfigError: A pair is invalid.
    """
    return _compute_lower_tail(_pair_groups([old], [new])[0])


def _pair_groups(old: Iterable[Group], new: Iterable[Group]) -> list[_Pair]:
    old_groups, new_groups = validate_groups(old), validate_groups(new)
    if len(old_groups) != len(new_groups):
        raise ConfigError(
            f"The old run has {len(old_groups)} cases and the new one {len(new_groups)}. "
            "Give the same cases, in the same order."
        )
    return list(zip(old_groups, new_groups, strict=True))


def _estimate_difference(pair_counts: Counter[_Pair]) -> Difference:
    case_count = pair_counts.total()
    changes, loss_rate, gain_rate, mean_squared_step = [], 0.0, 0.0, 0.0
    for pair, count in pair_counts.items():
        (old_passes, old_trials), (new_passes, new_trials) = pair
        # One division of integers, so that equal and opposite changes cancel exactly.
        gain = count * (new_passes * old_trials - old_passes * new_trials)
        changes.append(gain / (old_trials * new_trials))
        weight = count / (old_trials * new_trials * case_count)
        gain_rate += weight * new_passes * (old_trials - old_passes)
        loss_rate += weight * old_passes * (new_trials - new_passes)
        mean_squared_step += count / min(old_trials, new_trials) ** 2 / case_count
    value = round(fsum(changes), 9) / case_count + 0.0
    pair_count = case_count / sqrt(mean_squared_step)
    gains, losses = gain_rate * pair_count, loss_rate * pair_count
    low = min(value, -_find_upper_bound(losses, gains, pair_count))
    high = max(value, _find_upper_bound(gains, losses, pair_count))
    p_value = min(1.0, 2 * min(_compute_tail_probabilities(pair_counts)))
    return reconcile_interval(Difference(value, low, high, p_value))


def reconcile_interval(difference: Difference) -> Difference:
    """Return `difference` with an interval that excludes 0 if and only if its test rejects 0.

    The test is exact and the interval is approximate, so the test decides. A bound that it
    contradicts moves only just past 0, since the test shows a direction and not a size.
    """
    value, low, high, p_value = difference
    if p_value > 0.05:
        return Difference(value, min(low, 0.0), max(high, 0.0), p_value)
    if low > 0 or high < 0:
        return difference
    bound = value * _MIN_BOUND_FRACTION
    return difference._replace(low=bound) if value > 0 else difference._replace(high=bound)


def _find_upper_bound(gains: float, losses: float, pair_count: float) -> float:
    """Bisect for the largest difference that Tango's score test does not reject."""
    accepted, rejected = (gains - losses) / pair_count, 1.0
    for _ in range(_BISECTION_STEPS):
        difference = (accepted + rejected) / 2
        # The maximum-likelihood rate of losses, given `difference`, is the root of a quadratic.
        linear = (2 * pair_count - gains + losses) * difference - gains - losses
        spread = difference * (1 - difference)
        root = sqrt(max(0.0, linear**2 + 8 * pair_count * losses * spread))
        variance = max(0.0, (root - linear) / 2 + pair_count * spread)
        if pair_count * difference - (gains - losses) - 0.5 <= Z_95 * sqrt(variance):
            accepted = difference
        else:
            rejected = difference
    return rejected


def _compute_tail_probabilities(pair_counts: Counter[_Pair]) -> tuple[float, float]:
    """Return the probabilities of at most, and of at least, the observed total of new passes."""
    varying = {pair: count for pair, count in pair_counts.items() if len(_get_support(pair)) > 1}
    if (
        sum((len(_get_support(pair)) - 1) * count for pair, count in varying.items())
        > _MAX_EXACT_TOTALS
    ):
        excess = fsum(
            (pair[1][0] - _compute_moments(pair)[0]) * count for pair, count in varying.items()
        )
        scale = sqrt(2 * fsum(_compute_moments(pair)[1] * count for pair, count in varying.items()))
        return erfc(-(excess + 0.5) / scale) / 2, erfc((excess - 0.5) / scale) / 2
    probabilities, observed = [1.0], 0
    for pair in Counter(varying).elements():
        probabilities = _convolve(probabilities, _compute_probabilities(pair))
        observed += pair[1][0] - _get_support(pair).start
    return fsum(probabilities[: observed + 1]), fsum(probabilities[observed:])


def _compute_tarone_level(pair_counts: Counter[_Pair], level: float) -> float:
    """Return `level / k` for the smallest k such that at most k cases could reach it."""
    min_p_values = sorted(
        p_value
        for pair in pair_counts.elements()
        if (p_value := _compute_probabilities(pair)[0]) <= level
    )
    k = 1
    while bisect_right(min_p_values, level / k) > k:
        k += 1
    return level / k


def _compute_lower_tail(pair: _Pair) -> float:
    """Return the probability of at most the observed number of new passes."""
    return min(1.0, fsum(_compute_probabilities(pair)[: pair[1][0] - _get_support(pair).start + 1]))


def _get_support(pair: _Pair) -> range:
    """Return the possible numbers of new passes, given the case's total passes."""
    (old_passes, old_trials), (new_passes, new_trials) = pair
    passes = old_passes + new_passes
    return range(max(0, passes - old_trials), min(passes, new_trials) + 1)


@lru_cache(maxsize=4096)
def _compute_probabilities(pair: _Pair) -> tuple[float, ...]:
    """Return the hypergeometric probability of each number in `_get_support(pair)`."""
    (old_passes, old_trials), (new_passes, new_trials) = pair
    passes = old_passes + new_passes
    log_total = _compute_log_binomial(old_trials + new_trials, passes)
    return tuple(
        exp(
            _compute_log_binomial(new_trials, new)
            + _compute_log_binomial(old_trials, passes - new)
            - log_total
        )
        for new in _get_support(pair)
    )


def _compute_moments(pair: _Pair) -> tuple[float, float]:
    """Return the mean and variance of the hypergeometric distribution of new passes."""
    (old_passes, old_trials), (new_passes, new_trials) = pair
    trials = old_trials + new_trials
    rate = (old_passes + new_passes) / trials
    return new_trials * rate, old_trials * new_trials * rate * (1 - rate) / (trials - 1)


def _compute_log_binomial(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _convolve(first: list[float], second: tuple[float, ...]) -> list[float]:
    result = [0.0] * (len(first) + len(second) - 1)
    for shift, weight in enumerate(second):
        part = slice(shift, shift + len(first))
        result[part] = [
            total + weight * term for total, term in zip(result[part], first, strict=True)
        ]
    return result
