import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite, write_files
from helpers.measured import ERROR, build_scored_suite, create_agent, run_labels, run_scores

EVALS = """
from helpers.measured import build_scored_suite, create_agent
suite, target = build_scored_suite(2), create_agent([0.2, 0.6])
"""


@pytest.mark.parametrize(
    ("values", "statistic", "bounds", "exit_code"),
    [
        ([0.2, 0.6], "mean", {"minimum": 0.4}, 0),
        ([0.2, 0.6], "mean", {"minimum": 0.41}, 1),
        ([0.1, 0.2], "total", {"maximum": 0.3}, 0),  # The float sum is slightly above 0.3.
        ([1, 2, 9], "median", {"maximum": 2}, 0),
        ([1, 2, 9], "min", {"minimum": 2}, 1),
        ([*range(101)], "p95", {"minimum": 95, "maximum": 95}, 0),
        ([*range(101)], "p99.5", {"maximum": 99}, 1),
        ([0.9, None], "mean", {"minimum": 0.5}, 3),
        ([0.1, None], "mean", {"minimum": 0.5}, 3),
        ([0.9, ERROR], "mean", {"minimum": 0.5}, 3),
        ([None, None], "mean", {"maximum": 1}, 3),
        ([1, 1, 1, 1, None], "median", {"minimum": 1}, 3),
        ([0.1, None], "min", {"minimum": 0.5}, 1),
        ([9, None], "max", {"maximum": 5}, 1),
        ([1e308, 1e308], "total", {"maximum": 1}, 1),
    ],
)
def test_a_threshold_decides_the_run(values, statistic, bounds, exit_code):
    threshold = ek.Threshold("quality", statistic, **bounds)
    run = run_scores(values, thresholds=[threshold], min_pass_rate=0.1)
    assert run.exit_code == exit_code
    assert any(f"{statistic} of quality" in r for r in run.verdict.reasons) == bool(exit_code)


@pytest.mark.parametrize(
    ("threshold", "cost", "exit_code"),
    [
        (ek.Threshold("seconds", "p95", maximum=60), None, 0),
        (ek.Threshold("seconds", "p95", maximum=0), None, 1),
        (ek.Threshold("tokens", maximum=15), None, 0),
        (ek.Threshold("tokens", "total", maximum=29), None, 1),
        (ek.Threshold("cost", maximum=0.01), 0.02, 1),
        (ek.Threshold("cost", maximum=0.01), None, 3),
    ],
)
def test_latency_and_usage_are_built_in(threshold, cost, exit_code):
    assert run_scores([1, 1], cost=cost, thresholds=[threshold]).exit_code == exit_code


def test_a_trial_that_crashes_early_cannot_lower_the_latency():
    threshold = ek.Threshold("seconds", maximum=60)
    assert run_scores([1, ERROR], min_pass_rate=0.5, thresholds=[threshold]).exit_code == 3


@pytest.mark.parametrize(
    ("last", "statistic", "minimum", "exit_code"),
    [
        ("a", "accuracy", 0.75, 0),
        ("a", "mean", 0.8, 1),
        ("a", "macro_f1", 0.73, 0),
        ("a", "macro_f1", 0.74, 1),
        (ERROR, "accuracy", 0.75, 0),
        (ERROR, "accuracy", 0.8, 3),
        (ERROR, "macro_f1", 0.74, 3),
    ],
)
def test_a_threshold_bounds_a_classification(last, statistic, minimum, exit_code):
    pairs = [("a", "a"), ("a", "a"), ("b", "b"), ("b", last)]
    thresholds = [ek.Threshold("intent", statistic, minimum=minimum)]
    assert run_labels(pairs, min_pass_rate=0.5, thresholds=thresholds).exit_code == exit_code


def test_each_target_must_meet_the_threshold():
    targets = [
        ek.Target("high", lambda: create_agent([1.0])),
        ek.Target("low", lambda: create_agent([0.4])),
    ]
    run = ek.run(build_scored_suite(1), targets, thresholds=[ek.Threshold("quality", minimum=0.5)])
    assert run.verdict == (1, ("mean of quality on low is 0.4, below the minimum of 0.5",))


def test_a_selection_without_the_score_is_undecided():
    cases = make_suite(*build_scored_suite(1).cases, make_case("plain"))
    thresholds = [ek.Threshold("quality", minimum=0)]
    assert ek.run(cases, lambda turn: "ok", cases=["plain"], thresholds=thresholds).exit_code == 3


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [
        ([{"name": "qualty", "minimum": 1}], "'qualty'.*quality"),
        ([{"name": "quality", "statistic": "macro_f1", "minimum": 1}], "is a score"),
        ([{"name": "quality", "statistic": "p100", "minimum": 1}], "unknown statistic"),
        ([{"name": "quality"}], "needs a minimum or a maximum"),
        ([{"name": "quality", "minimum": 2, "maximum": 1}], "no run can pass"),
        ([{"name": "quality", "minimum": float("nan")}], "finite numbers"),
        ([{"name": "quality", "minimun": 1}], "unknown key 'minimun'"),
        ([{"minimum": 1}], "needs a name"),
        ("quality", "list of ek.Threshold"),
    ],
)
def test_an_invalid_threshold_is_refused(thresholds, message):
    with pytest.raises(ek.ConfigError, match=message):
        run_scores([1], thresholds=thresholds)


def test_thresholds_survive_the_store_a_report_and_a_regrade():
    run = run_scores([0.2, 0.6], store=".evalkit", thresholds=ek.Threshold("quality", minimum=0.5))
    ek.write_report(run, "run.json", transcripts=False)
    cases = build_scored_suite(2)
    for copy in (ek.load_run(), ek.load_report("run.json"), ek.regrade(run, cases)):
        assert copy.verdict == run.verdict
    assert (run.exit_code, ek.regrade(run, cases, thresholds=[]).exit_code) == (1, 0)
    with pytest.raises(ek.ConfigError, match="names 'quality'"):
        ek.regrade(run, build_scored_suite(2, ["renamed"]))


def test_a_merged_run_is_decided_on_all_shards():
    thresholds = [ek.Threshold("quality", minimum=0.4)]
    shards = [run_scores([0.2, 0.6], shard=f"{n}/2", thresholds=thresholds) for n in (1, 2)]
    merged = ek.merge(shards, allow_changed_target=True)
    assert [run.exit_code for run in (*shards, merged)] == [1, 0, 0]


def test_a_resumed_run_keeps_its_thresholds():
    cases, agent = build_scored_suite(3), create_agent([0.9, 0.1, 0.1])
    thresholds = [ek.Threshold("quality", minimum=0.5)]
    assert ek.run(cases, agent, thresholds=thresholds, max_tokens=1, concurrency=1).exit_code == 3
    assert ek.run(cases, agent, resume=True, allow_changed_target=True).exit_code == 1


def test_the_configuration_sets_thresholds(cli):
    write_files(".", {"evals.py": EVALS})
    for minimum, command, exit_code in [(0.5, "run", 1), (0.4, "regrade", 0), (0.4, "run", 0)]:
        write_files(
            ".", {"evalkit.toml": f'thresholds = [{{name = "quality", minimum = {minimum}}}]'}
        )
        code, output = cli(command)
        assert (code, "mean of quality on target is 0.4" in output) == (exit_code, True)
    write_files(".", {"evalkit.toml": '[[thresholds]]\nname = "quality"'})
    code, output = cli("run")
    assert (code, "evalkit.toml" in output, "needs a minimum" in output) == (2, True, True)
