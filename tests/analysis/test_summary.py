import csv

import pytest

import evalkit as ek
from evalkit import stats
from helpers.cases import make_case, make_suite
from helpers.judges import pass_all_criteria
from helpers.scripted import repeat_results, run_scripted


def list_keys(results):
    return [result.case.id.key for result in results]


def test_only_skipped_trials_leave_the_denominator():
    tally = ek.summarize(run_scripted({"a": "pf", "b": "eu", "c": "ss", "d": "p-"})).overall.tally
    assert (tally.passed, tally.attempts, tally.rate.value) == (2, 6, 2 / 6)
    assert str(tally).endswith("1 errored, 1 undecided, 2 skipped, 1 never reached")


def test_a_run_that_skipped_everything_has_no_rate():
    figures = ek.summarize(run_scripted({"a": "ss"})).overall
    assert (figures.tally.rate, figures.pass_hat, figures.costs.latency) == (None, {}, None)


def test_flaky_is_distinct_from_always_failing():
    summary = ek.summarize(
        run_scripted(
            {"a": "ppf", "b": "fff", "c": "ppp", "d": "eee", "e": "pp-", "f": "pep", "g": "fef"}
        )
    )
    assert (list_keys(summary.flaky), list_keys(summary.always_failing)) == (["a", "f"], ["b", "g"])


def test_pass_hat_and_pass_at_for_each_k():
    figures = ek.summarize(run_scripted({"a": "ppf", "b": "fff"})).overall
    assert figures.pass_hat == pytest.approx({1: 1 / 3, 2: 1 / 6, 3: 0})
    assert figures.pass_at == pytest.approx({1: 1 / 3, 2: 0.5, 3: 0.5})
    assert list(ek.summarize(run_scripted({"a": "p" * 13})).overall.pass_hat) == [*range(1, 11), 13]


def test_a_case_is_one_cluster_across_repeats_and_targets():
    script = repeat_results("ppp", 6) | repeat_results("fff", 4, "d")
    summary = ek.summarize(run_scripted(targets={"x": script, "y": script}))
    single = stats.pass_rate([(1, 1)] * 6 + [(0, 1)] * 4)
    assert summary.overall.tally.rate == pytest.approx(single)
    assert summary.by_target["x"].tally.rate == pytest.approx(single)


def test_breakdowns_by_target_tag_and_check():
    run = run_scripted(
        targets={"x": {"a": "p", "b": "f"}, "y": {"a": "u", "b": "f"}},
        tags={"a": {"fast", "all"}, "b": {"all"}},
    )
    summary = ek.summarize(run)
    assert {name: f.tally.passed for name, f in summary.by_target.items()} == {"x": 1, "y": 0}
    assert {tag: str(tally) for tag, tally in summary.by_target["x"].by_tag.items()} == {
        "all": "1 of 2 passed, 1 failed",
        "fast": "1 of 1 passed",
    }
    assert [(c.name, c.passed, c.failed, c.undecided) for c in summary.overall.by_check] == [
        ("contains('ok')", 2, 2, 0),
        ("never_calls('refund')", 3, 0, 1),
    ]


def test_unknown_usage_is_not_zero_and_the_judge_is_separate():
    usages = iter([ek.Usage(10, 5, 0.25), ek.Usage(30, 15), None])

    async def agent(turn):
        return ek.Reply(f"ok {turn.conversation.id}", usage=next(usages))

    async def model(request):
        return ek.Reply(pass_all_criteria(request), usage=ek.Usage(5000, 7, 1.0))

    judged = make_suite(make_case("c", ek.requires_judgment("kind", "It is kind.")))
    run = ek.run(judged, agent, judge=ek.Judge(model), repeats=3, store=None)
    costs = ek.summarize(run).overall.costs
    assert (costs.agent.input_tokens, costs.agent.cost, costs.agent.trials) == (40, 0.25, 3)
    assert (costs.agent.tokens_per_trial, costs.agent.cost_per_trial) == (30, 0.25)
    assert (costs.judge.output_tokens, costs.judge.cost) == (21, 3.0)
    assert costs.latency.longest == max(trial.seconds for trial in run.trials)
    silent = ek.summarize(run_scripted({"a": "p"})).overall.costs.agent
    assert (silent.input_tokens, silent.cost, silent.cost_per_trial) == (None, None, None)


def test_only_a_run_is_summarized():
    with pytest.raises(ek.ConfigError, match="load_run"):
        ek.summarize("latest")


@pytest.mark.corpus
def test_tau_bench_replayed_gives_the_published_statistics(corpus, cli):
    script = {}
    with (corpus / "tau-bench-airline/rewards.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            key = f"task-{row['task_id']}"
            script[key] = script.get(key, "") + "fp"[float(row["reward"]) == 1]
    figures = ek.summarize(run_scripted(script, store=".evalkit")).overall
    assert [round(share, 3) for share in figures.pass_hat.values()] == [0.42, 0.273, 0.22, 0.2]
    assert "pass^k for k = 1, 2, 3, 4: 42.0%, 27.3%, 22.0%, 20.0%" in cli("report")[1]
