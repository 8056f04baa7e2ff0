"""How often intervals cover the true rate, and comparisons find a drop, in seeded simulation."""

import random
from functools import cache
from itertools import product
from math import comb

from evalkit import stats

TIMES = 4000
RATES = (1, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5, 0.3, 0.1, 0.02)
dice = random.Random(0)


def simulate_groups(probabilities: list[float], repeats: int) -> list[stats.Group]:
    return [
        (sum(dice.random() < probability for _ in range(repeats)), repeats)
        for probability in probabilities
    ]


def simulate_coverage(cases: int, repeats: int, alpha: float, beta: float) -> float:
    """Each case's own pass rate is drawn from Beta(alpha, beta)."""
    covered = 0
    for _ in range(TIMES):
        rate = stats.pass_rate(
            simulate_groups([dice.betavariate(alpha, beta) for _ in range(cases)], repeats)
        )
        covered += rate.low <= alpha / (alpha + beta) <= rate.high
    return covered / TIMES


@cache
def compute_difference(case_count: int, gain_count: int, loss_count: int) -> stats.Difference:
    old = [(0, 1)] * gain_count + [(1, 1)] * (case_count - gain_count)
    return stats.paired_difference(
        old, [(1, 1)] * gain_count + [(0, 1)] * loss_count + old[gain_count + loss_count :]
    )


def list_binomial(count: int, rate: float) -> list[tuple[int, float]]:
    """Each number of successes with its probability. Those under 1e-6 count as not covered."""
    terms = [(k, comb(count, k) * rate**k * (1 - rate) ** (count - k)) for k in range(count + 1)]
    return [term for term in terms if term[1] > 1e-6]


def enumerate_difference_coverage(case_count: int, old: float, new: float) -> float:
    """The exact coverage of the difference's interval, with one trial a case."""
    loss_rate, gain_rate, covered = old * (1 - new), (1 - old) * new, 0.0
    for loss_count, probability in list_binomial(case_count, loss_rate):
        for gain_count, weight in list_binomial(
            case_count - loss_count, gain_rate / (1 - loss_rate)
        ):
            difference = compute_difference(case_count, gain_count, loss_count)
            covered += probability * weight * (difference.low <= new - old <= difference.high)
    return covered


def simulate_difference_coverage(case_count: int, repeats: int, old: float, new: float) -> float:
    differences = (
        stats.paired_difference(
            simulate_groups([old] * case_count, repeats),
            simulate_groups([new] * case_count, repeats),
        )
        for _ in range(TIMES)
    )
    return sum(each.low <= new - old <= each.high for each in differences) / TIMES


def simulate_alarm_rate(cases: int, repeats: int, old: float, new: float) -> float:
    changes = (
        stats.assess_change(
            simulate_groups([old] * cases, repeats), simulate_groups([new] * cases, repeats)
        )
        for _ in range(TIMES)
    )
    return sum(change.dropped for change in changes) / TIMES


if __name__ == "__main__":
    for cases in (10, 50):
        for shape in ((18, 2), (0.9, 0.1), (1, 1)):
            coverage = simulate_coverage(cases, 5, *shape)
            print(f"coverage, {cases} cases x 5, Beta{shape}: {coverage:.1%}")
    for size in ((50, 1), (20, 5), (50, 5), (200, 5)):
        result = ", ".join(
            f"to {new:.0%}: {simulate_alarm_rate(*size, 0.9, new):.1%}" for new in (0.9, 0.8, 0.7)
        )
        print("drops found, {} cases x {}, from 90% {}".format(*size, result))
    for cases in (5, 10, 20, 50, 100, 200):
        lowest = min(enumerate_difference_coverage(cases, *pair) for pair in product(RATES, RATES))
        print(f"lowest exact coverage of the difference, {cases} cases x 1: {lowest:.1%}")
    print(f"100% to 98% on 100 cases: {enumerate_difference_coverage(100, 1, 0.98):.1%}")
    for size in ((5, 3), (20, 5), (50, 5)):
        pairs = ((1, 0.98), (0.9, 0.9), (0.9, 0.7), (0.5, 0.5), (0.9, 0.1))
        lowest = min(simulate_difference_coverage(*size, *pair) for pair in pairs)
        print("lowest coverage of the difference, {} cases x {}: {:.1%}".format(*size, lowest))
