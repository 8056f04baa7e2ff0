"""Pass rate estimates and percentiles."""

from collections import Counter
from collections.abc import Iterable
from math import ceil, comb, floor, fsum, isfinite, sqrt
from numbers import Integral
from typing import NamedTuple, cast

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_count

Group = tuple[int, int]
"""One case's `(passes, trials)`."""

Z_95 = 1.959963984540054  # 95% of a normal distribution lies within this many deviations.


def validate_groups(groups: Iterable[Group]) -> list[Group]:
    """Return `groups` as a list, or raise `ConfigError` if it is empty or a pair is invalid."""
    try:
        pairs = cast(list[Group], list(map(tuple, groups)))  # A tuple is not copied.
        distinct = [(passes, trials) for passes, trials in set(pairs)]
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Give one (passes, trials) pair for each case, not {format_short_repr(groups)}."
        ) from error
    if not pairs:
        raise ConfigError("There are no cases to measure. Give at least one (passes, trials) pair.")
    for passes, trials in distinct:
        is_integral = all(issubclass(type(number), Integral) for number in (passes, trials))
        if not (is_integral and 0 <= passes <= trials and trials >= 1):
            raise ConfigError(
                f"{format_short_repr((passes, trials))} cannot be a case's (passes, trials). "
                "Pass integers with trials >= 1 and 0 <= passes <= trials."
            )
    return pairs


class Estimate(NamedTuple):
    """A point estimate, `value`, with its 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


def pass_hat(groups: Iterable[Group], k: int) -> float:
    """Estimate pass^k: the probability that all `k` trials of a case pass.

    Args:
        groups: One `(passes, trials)` pair per case.
        k: The number of trials.

    Returns:
        The mean over cases of the unbiased estimate C(passes, k) / C(trials, k).

    Raises:
        ConfigError: `groups` is empty or invalid, or a case has fewer than `k` trials.
    """
    return _estimate_all_pass(validate_groups(groups), k)


def pass_at(groups: Iterable[Group], k: int) -> float:
    """Estimate pass@k: the probability that at least one of `k` trials of a case passes.

    Args:
        groups: One `(passes, trials)` pair per case.
        k: The number of trials.

    Returns:
        The mean over cases of the unbiased estimate 1 - C(trials - passes, k) / C(trials, k).

    Raises:
        ConfigError: `groups` is empty or invalid, or a case has fewer than `k` trials.
    """
    return 1 - _estimate_all_pass(
        [(trials - passes, trials) for passes, trials in validate_groups(groups)], k
    )


def pass_rate(groups: Iterable[Group]) -> Estimate:
    """Estimate the pass rate on the population from which the cases were sampled.

    The interval is Wilson's, on an effective sample size that treats a case's repeats as one
    cluster: about the number of cases if repeats agree, and up to the number of trials if they
    vary as much as cases do. With one trial per case, it is the plain Wilson interval.

    Args:
        groups: One `(passes, trials)` pair per case.

    Returns:
        Total passes divided by total trials, with a 95% confidence interval.

    Raises:
        ConfigError: `groups` is empty or invalid.
    """
    group_counts = Counter(validate_groups(groups))
    passes = sum(group[0] * case_count for group, case_count in group_counts.items())
    trials = sum(group[1] * case_count for group, case_count in group_counts.items())
    size = _compute_effective_size(group_counts, passes, trials)
    return compute_wilson_interval(passes / trials, size)


def compute_wilson_interval(rate: float, size: float) -> Estimate:
    """Return `rate` with its 95% Wilson interval for `size` independent observations."""
    shrinkage = Z_95**2 / size
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return Estimate(
        rate, center - half_width if rate > 0 else 0.0, center + half_width if rate < 1 else 1.0
    )


def _compute_effective_size(group_counts: Counter[Group], passes: int, trials: int) -> float:
    """Return the number of independent trials that has the same variance as these clusters.

    Two pseudo-observations, a case that always passes and one that never does, regularize the
    estimate: a small sample may lack such cases, and at 0% or 100% its variance is zero.
    """
    case_count = group_counts.total()
    mean_trials = trials / case_count
    padded = [*group_counts.items(), ((mean_trials, mean_trials), 1), ((0, mean_trials), 1)]
    total = trials + 2 * mean_trials
    rate = (passes + mean_trials) / total
    variance = (
        fsum(
            count * (case_passes - rate * case_trials) ** 2
            for (case_passes, case_trials), count in padded
        )
        / total**2
    )
    return min(trials, rate * (1 - rate) / variance * case_count / (case_count + 2))


def _estimate_all_pass(groups: list[Group], k: int) -> float:
    require_count("k", k)
    group_counts = Counter(groups)
    min_trials = min(trials for _, trials in group_counts)
    if k > min_trials:
        raise ConfigError(
            f"k={k} needs {k} trials of every case, but one has {min_trials}. "
            f"Run with repeats={k}, or lower k."
        )
    probabilities = (
        comb(case_passes, k) / comb(case_trials, k) * case_count
        for (case_passes, case_trials), case_count in group_counts.items()
    )
    return fsum(probabilities) / len(groups)


def percentiles(values: Iterable[float], *percents: float) -> tuple[float, ...]:
    """Compute percentiles with linear interpolation, as NumPy does by default.

    Args:
        values: At least one finite number.
        *percents: The percentiles to compute, from 0 to 100.

    Returns:
        One value for each of `percents`.

    Raises:
        ConfigError: An argument is empty, a value is not finite, or a percent is out of range.
    """
    sorted_values = sorted(values)
    if not sorted_values or not all(map(isfinite, sorted_values)):
        raise ConfigError("percentiles needs at least one value, and no nan or infinity.")
    if not percents or not all(0 <= percent <= 100 for percent in percents):
        raise ConfigError(f"Name percentiles from 0 to 100, as in 50, 95, not {percents}.")
    results = []
    for percent in percents:
        index = (len(sorted_values) - 1) * percent / 100
        below, above = sorted_values[floor(index)], sorted_values[ceil(index)]
        results.append(below + (above - below) * (index % 1))
    return tuple(results)
