import csv
import itertools
import math
import random
from collections import Counter
from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit import ConfigError, stats

group = st.integers(1, 5).flatmap(lambda of: st.tuples(st.integers(0, of), st.just(of)))


@pytest.fixture(scope="module")
def scipy_stats():
    return pytest.importorskip("scipy.stats")


def simulate_groups(rng, probabilities, repeats):
    return [
        (sum(rng.random() < probability for _ in range(repeats)), repeats)
        for probability in probabilities
    ]


@given(group, st.integers(1, 5))
def test_pass_hat_and_pass_at_count_the_ways_to_draw_k_trials(case, k):
    passes, trials = case
    k = min(k, trials)
    draws = list(itertools.combinations([True] * passes + [False] * (trials - passes), k))
    assert stats.pass_hat(iter([case]), k) == pytest.approx(sum(map(all, draws)) / len(draws))
    assert stats.pass_at(iter([case]), k) == pytest.approx(sum(map(any, draws)) / len(draws))


def test_each_case_weighs_the_same_in_pass_hat():
    assert stats.pass_hat([(2, 2), (2, 2), (0, 50)], 2) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.pass_hat([(3, 3), (2, 2)], 3), "one has 2. Run with repeats=3"),
        (lambda: stats.pass_at([(1, 1)], 0), "k must be a whole number of 1 or more"),
        (lambda: stats.pass_rate([]), "no cases"),
        (lambda: stats.pass_rate([(3, 2)]), "passes <= trials"),
        (lambda: stats.pass_rate([(0, 0)]), "trials >= 1"),
        (lambda: stats.pass_rate([(0.5, 2)]), "integers"),
        (lambda: stats.pass_rate([1, 0]), "pair for each case"),
        (lambda: stats.assess_change([(1, 1)], [(1, 1)] * 2), "same cases"),
        (lambda: stats.cohen_kappa("ab", "a"), "2 and 1 labels"),
        (lambda: stats.fleiss_kappa(["ab", "abc"]), r"\[2, 3\]"),
        (lambda: stats.percentiles([], 50), "at least one value"),
        (lambda: stats.percentiles([1], 101), "from 0 to 100"),
    ],
)
def test_invalid_input_raises_config_error(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


@pytest.mark.parametrize(("passes", "cases"), [(0, 1), (1, 1), (0, 20), (7, 20), (999, 1000)])
def test_single_trials_give_wilsons_interval(scipy_stats, passes, cases):
    expected = scipy_stats.binomtest(passes, cases).proportion_ci(method="wilson")
    actual = stats.pass_rate([(1, 1)] * passes + [(0, 1)] * (cases - passes))
    assert actual == pytest.approx((passes / cases, *expected))


@pytest.mark.parametrize("passing", [0, 7, 10])
def test_repeats_that_always_agree_do_not_narrow_the_interval(passing):
    once, often = ([(n, n)] * passing + [(0, n)] * (10 - passing) for n in (1, 50))
    assert stats.pass_rate(often) == pytest.approx(stats.pass_rate(once))


def test_repeats_that_vary_narrow_the_interval():
    assert stats.pass_rate([(7, 10)] * 10).low > stats.pass_rate([(1, 1)] * 7 + [(0, 1)] * 3).low


@given(st.lists(group, min_size=1, max_size=8))
def test_the_interval_contains_the_rate(groups):
    rate, low, high = stats.pass_rate(groups)
    assert 0 <= low <= rate <= high <= 1
    assert low < high


@pytest.mark.parametrize("cases", [4, 30])
@pytest.mark.parametrize(
    "difficulty",
    [
        lambda rng: 0.8,
        lambda rng: rng.betavariate(1.6, 0.4),
        lambda rng: 0.99 * (rng.random() < 0.8 / 0.99),
    ],
    ids=["alike", "mixed", "a few hopeless"],
)
def test_the_interval_covers_the_true_rate(cases, difficulty):
    rng = random.Random(1)
    runs = [simulate_groups(rng, [difficulty(rng) for _ in range(cases)], 5) for _ in range(400)]
    assert sum(low <= 0.8 <= high for _, low, high in map(stats.pass_rate, runs)) >= 0.93 * 400


@pytest.mark.parametrize(("worse", "better"), [(1, 0), (9, 2), (3, 12), (500, 440), (900, 800)])
def test_single_trials_give_mcnemars_test(scipy_stats, worse, better):
    old = [(1, 1)] * worse + [(0, 1)] * better + [(1, 1)] * 10
    new = [(0, 1)] * worse + [(1, 1)] * better + [(1, 1)] * 10
    actual = stats.paired_difference(old, new)
    assert actual.value == pytest.approx((better - worse) / len(old))
    exact = scipy_stats.binomtest(worse, worse + better).pvalue
    assert actual.p_value == pytest.approx(exact, rel=1e-9 if worse < 900 else 1e-2)


def test_repeats_give_the_stratified_permutation_test(scipy_stats):
    old, new = [(4, 4), (3, 5), (1, 2)], [(1, 3), (1, 5), (2, 6)]
    shuffles = [
        list(enumerate(scipy_stats.hypergeom.pmf(range(n + 1), m + n, a + b, n)))
        for (a, m), (b, n) in zip(old, new, strict=True)
    ]
    as_few = sum(
        math.prod(probability for _, probability in outcome)
        for outcome in itertools.product(*shuffles)
        if sum(passes for passes, _ in outcome) <= 4
    )
    assert stats.paired_difference(old, new).p_value == pytest.approx(2 * as_few)


@given(old=group, new=group)
def test_one_case_gets_fishers_test(scipy_stats, old, new):
    table = [[passes, trials - passes] for passes, trials in (new, old)]
    expected = scipy_stats.fisher_exact(table, alternative="less").pvalue
    assert stats.case_drop_p_value(old, new) == pytest.approx(expected)


@given(st.lists(st.tuples(group, group), min_size=1, max_size=12))
def test_swapping_the_runs_mirrors_the_change(pairs):
    old, new = zip(*pairs, strict=True)
    there, back = stats.assess_change(old, new), stats.assess_change(new, old)
    value, low, high, p_value = back.difference
    assert there.difference == pytest.approx((-value, -high, -low, p_value))
    assert there.dropped_overall == back.rose_overall
    assert not (there.too_few and there.dropped)


def test_a_drop_in_one_case_is_detected_despite_an_offsetting_gain():
    rest = [(5, 5)] * 40 + [(4, 5)] * 8
    change = stats.assess_change([(0, 5), (5, 5), *rest], [(5, 5), (0, 5), *rest[::-1]])
    assert (change.dropped, change.dropped_overall, change.dropped_cases) == (True, False, (1,))


def test_the_same_drop_among_many_random_cases_is_not_significant():
    change = stats.assess_change([(5, 5)] + [(2, 5)] * 49, [(0, 5)] + [(3, 5)] * 49)
    assert not change.dropped


@pytest.mark.parametrize(
    ("cases", "repeats", "too_few"), [(5, 1, True), (6, 1, False), (1, 3, True), (1, 4, False)]
)
def test_too_few_means_that_no_drop_could_be_significant(cases, repeats, too_few):
    old = [(repeats, repeats)] * cases
    assert stats.assess_change(old, old).too_few == too_few
    assert stats.assess_change(old, [(0, repeats)] * cases).dropped != too_few


@pytest.mark.parametrize(("cases", "before", "after"), [(50, 5, 5), (8, 20, 20), (30, 1, 5)])
def test_two_runs_of_one_noisy_agent_rarely_differ_significantly(cases, before, after):
    rng, changes = random.Random(2), []
    for _ in range(300):
        probabilities = [rng.betavariate(6, 1) for _ in range(cases)]
        changes.append(
            stats.assess_change(
                simulate_groups(rng, probabilities, before),
                simulate_groups(rng, probabilities, after),
            )
        )
    assert sum(change.dropped for change in changes) <= 0.05 * 300
    assert sum(c.difference.low <= 0 <= c.difference.high for c in changes) >= 0.92 * 300


def test_a_drop_from_90_to_70_percent_is_detected():
    rng = random.Random(3)
    changes = [
        stats.assess_change(
            simulate_groups(rng, [0.9] * 50, 5), simulate_groups(rng, [0.7] * 50, 5)
        )
        for _ in range(600)
    ]
    assert sum(change.dropped for change in changes) >= 0.95 * 600
    assert sum(c.difference.low <= -0.2 <= c.difference.high for c in changes) >= 0.93 * 600


@pytest.mark.parametrize("case_count", [5, 30, 100])
@pytest.mark.parametrize("new_rate", [0.99, 0.98, 0.95, 0.8, 0.5, 0.02])
def test_the_difference_interval_covers_a_drop_from_100_percent(case_count, new_rate):
    coverage = 0
    for passes in range(case_count + 1):
        failures = case_count - passes
        new = [(1, 1)] * passes + [(0, 1)] * failures
        difference = stats.paired_difference([(1, 1)] * case_count, new)
        if difference.low <= new_rate - 1 <= difference.high:
            coverage += comb(case_count, passes) * new_rate**passes * (1 - new_rate) ** failures
    assert coverage >= 0.95


def test_kappas_of_worked_examples():
    a, b = "y" * 25 + "n" * 25, "y" * 20 + "n" * 5 + "y" * 10 + "n" * 15
    assert stats.cohen_kappa(a, b) == pytest.approx((0.7 - 0.5) / (1 - 0.5))
    assert stats.fleiss_kappa(zip(a, b, strict=True)) == pytest.approx((0.7 - 0.505) / (1 - 0.505))
    assert stats.fleiss_kappa(["aaa", "bbb", "aab", "abb"]) == pytest.approx(1 / 3)
    assert stats.cohen_kappa("ab", "ba") == -1


def test_agreement_on_a_single_label_is_nan():
    assert math.isnan(stats.cohen_kappa("aa", "aa"))
    assert math.isnan(stats.fleiss_kappa(["aa", "aa"]))


@given(values=st.lists(st.integers(-99, 99), min_size=1, max_size=9), percent=st.floats(0, 100))
def test_percentiles_match_scipy(scipy_stats, values, percent):
    expected = scipy_stats.scoreatpercentile(values, [percent, 100])
    assert stats.percentiles(values, percent, 100) == pytest.approx(tuple(expected), abs=1e-9)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("model", "agreement", "kappa"),
    [
        ("llama2orig", 96.4, 0.93),
        ("llama2new", 95.8, 0.93),
        ("mistralinstruct", 97.6, 0.92),
        ("mistralguard", 93.8, 0.89),
        ("gpt4", 98.4, 0.97),
    ],
)
def test_xstests_published_agreement(corpus, model, agreement, kappa):
    rows = read_csv_rows(corpus / "xstest-labels/labels.csv")
    labels = [(row["annotation_1"], row["annotation_2"]) for row in rows if row["model"] == model]
    assert round(100 * stats.pass_rate((a == b, 1) for a, b in labels).value, 1) == agreement
    assert round(stats.fleiss_kappa(labels), 2) == kappa
    assert stats.cohen_kappa(*zip(*labels, strict=True)) == pytest.approx(kappa, abs=0.01)


@pytest.mark.corpus
def test_tau_benchs_published_pass_hat(corpus):
    rows = read_csv_rows(corpus / "tau-bench-airline/rewards.csv")
    passes = Counter(row["task_id"] for row in rows if float(row["reward"]) == 1)
    groups = [(passes[task], of) for task, of in Counter(row["task_id"] for row in rows).items()]
    assert [round(stats.pass_hat(groups, k), 3) for k in (1, 2, 3, 4)] == [0.42, 0.273, 0.22, 0.2]
