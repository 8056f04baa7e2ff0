"""A difference's 95% interval excludes 0 if and only if its p-value is below 0.05."""

from hypothesis import example, given
from hypothesis import strategies as st

from evalkit.stats import estimate_mean_change, paired_difference


def assert_consistent(difference):
    assert difference.low <= difference.value <= difference.high
    assert (difference.low > 0 or difference.high < 0) == (difference.p_value < 0.05), difference


@given(st.lists(st.sampled_from([0, 0, -1, -0.5, -0.1, 0.2]), min_size=1, max_size=60))
@example([-0.5] * 7 + [0] * 21)
@example([0.1] * 6 + [3] + [0] * 21)
def test_a_score_change_is_consistent(changes):
    assert_consistent(estimate_mean_change([[0]] * len(changes), [[each] for each in changes]))


@given(st.lists(st.tuples(st.integers(2, 5), st.integers(0, 5)), min_size=1, max_size=30))
@example([(5, 5)] * 9 + [(5, 0)])
def test_a_pass_rate_change_is_consistent(passes):
    old, new = ([(pair[side], 5) for pair in passes] for side in (0, 1))
    assert_consistent(paired_difference(old, new))
