import math
import random
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.stats import estimate_mean, estimate_mean_change

FINITE = st.floats(allow_nan=False, allow_infinity=False)
SAMPLE = st.lists(FINITE, min_size=1, max_size=3)


def wrap_values(values):
    return [[value] for value in values]


@settings(derandomize=True)
@given(st.lists(st.tuples(SAMPLE, SAMPLE), min_size=1, max_size=8))
def test_any_finite_values_give_finite_ordered_intervals(pairs):
    old, new = zip(*pairs, strict=True)
    change = estimate_mean_change(old, new)
    for value, low, high in (estimate_mean(old), change[:3]):
        assert -math.inf < low <= value <= high < math.inf
    assert 0 < change.p_value <= 1


def test_identical_repeats_do_not_narrow_the_interval():
    values = [0.1, 0.4, 0.35, 0.9, 0.7]
    repeated = estimate_mean([[value] * 50 for value in values])
    assert repeated == pytest.approx(estimate_mean(wrap_values(values)))


def test_a_perfect_sample_admits_a_lower_mean():
    value, low, high = estimate_mean([[1.0]] * 20)
    assert (value, high) == (1, 1)
    assert low == pytest.approx(0.025 ** (1 / 20), abs=0.03)  # Clopper and Pearson's bound.


def test_a_large_sample_has_the_normal_interval():
    generator = random.Random(1)
    _, low, high = estimate_mean([[generator.gauss(5, 2)] for _ in range(10_000)])
    assert high - low == pytest.approx(2 * 1.96 * 2 / 100, rel=0.04)


@pytest.mark.parametrize(
    ("draw", "true_mean"),
    [
        (lambda generator: generator.lognormvariate(0, 1), math.exp(0.5)),
        (lambda generator: float(generator.random() < 0.95), 0.95),
        (lambda generator: generator.paretovariate(2.5), 2.5 / 1.5),
    ],
)
def test_the_interval_covers_the_mean_of_twenty_cases(draw, true_mean):
    generator = random.Random(2)
    estimates = [estimate_mean([[draw(generator)] for _ in range(20)]) for _ in range(1000)]
    assert sum(low <= true_mean <= high for _, low, high in estimates) >= 930


def test_the_p_value_equals_the_enumeration_of_all_signs():
    changes = [-6, -5, -4, -3, -3, 2, -1, 1, 0]
    sums = [math.sumprod(signs, changes) for signs in product((1, -1), repeat=len(changes))]
    expected = 2 * sum(total <= sum(changes) for total in sums) / len(sums)
    zeros = [[0]] * len(changes)
    assert estimate_mean_change(zeros, wrap_values(changes)).p_value == pytest.approx(expected)
    assert estimate_mean_change(wrap_values(changes), zeros).p_value == pytest.approx(expected)


def test_the_approximation_for_many_cases_agrees_with_the_sign_test():
    expected = 2 * sum(math.comb(200, k) for k in range(86)) / 2**200
    change = estimate_mean_change([[0]] * 200, [[1]] * 85 + [[-1]] * 115)
    assert change.p_value == pytest.approx(expected, rel=0.02)


def test_unequal_repeats_of_a_skewed_score_cause_no_extra_false_alarms():
    generator = random.Random(3)

    def draw_run(repeats):
        return [[generator.lognormvariate(0, 1.5) for _ in range(repeats)] for _ in range(20)]

    changes = [estimate_mean_change(draw_run(10), draw_run(1)) for _ in range(400)]
    assert sum(change.p_value <= 0.05 and change.value < 0 for change in changes) <= 16


@pytest.mark.parametrize("samples", [[], [[]], [[math.nan]], [0.5], [["1"]], None])
def test_invalid_samples_are_refused(samples):
    with pytest.raises(ek.ConfigError, match="finite numbers"):
        estimate_mean(samples)
