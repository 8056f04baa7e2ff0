import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.stats import estimate_corrected_rate, pass_rate


def get_width(estimate):
    return estimate.high - estimate.low


def test_each_verdict_is_weighted_by_its_frequency_in_all_items():
    labels = [True] * 18 + [False] * 2 + [True] * 4 + [False] * 16
    verdicts = [True] * 20 + [False] * 20
    estimate = estimate_corrected_rate(labels, verdicts, [True] * 780 + [False] * 180)
    assert estimate.value == pytest.approx(0.8 * 0.9 + 0.2 * 0.2)


def test_a_verdict_without_labels_falls_back_to_the_labels_alone():
    estimate = estimate_corrected_rate([True, False] * 15, [True] * 30, [False] * 100)
    assert estimate == pytest.approx(pass_rate([(1, 1), (0, 1)] * 15))


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1), st.lists(st.booleans()))
def test_the_interval_is_at_most_a_tenth_wider_than_the_labels_alone(pairs, others):
    labels, verdicts = zip(*pairs, strict=True)
    estimate = estimate_corrected_rate(labels, verdicts, others * 50)
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert get_width(estimate) <= 1.1001 * get_width(pass_rate((x, 1) for x in labels))


@pytest.mark.parametrize(
    ("rate", "sensitivity", "specificity"), [(0.8, 0.88, 0.6), (0.7, 1, 0.75), (0.9, 0.9, 1)]
)
def test_30_labels_cover_the_true_rate(rate, sensitivity, specificity):
    generator, covered_count = random.Random(0), 0
    for _ in range(600):
        labels = [generator.random() < rate for _ in range(300)]
        verdicts = [generator.random() < (sensitivity if x else 1 - specificity) for x in labels]
        _, low, high = estimate_corrected_rate(labels[:30], verdicts[:30], verdicts[30:])
        covered_count += low <= rate <= high
    assert covered_count / 600 >= 0.93


@pytest.mark.parametrize(
    "arguments",
    [([], [], [True]), ([True], [], []), (["failed"], [True], []), ([True], [True], None)],
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ek.ConfigError, match="must"):
        estimate_corrected_rate(*arguments)
