import json
import random
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite
from helpers.judges import pass_all_criteria
from helpers.scripted import create_scripted_case, repeat_results, run_scripted


def list_keys(pairs):
    return [pair.key for pair in pairs]


def list_names(results):
    return [(result.case.id.key, result.target) for result in results]


def test_regressions_and_fixes_are_listed_although_the_rates_are_equal(cli):
    run_scripted({"a": "p", "b": "f"}, store=".evalkit")
    run_scripted({"a": "f", "b": "p"}, store=".evalkit")
    comparison = ek.compare("previous", "latest")
    assert (list_keys(comparison.regressions), list_keys(comparison.fixes)) == (["a"], ["b"])
    assert (comparison.matchups[0].difference.value, comparison.exit_code) == (0, 0)
    code, output = cli("compare")
    words = " ".join(output.split())
    assert "Got worse Old New Why a passed failed contains('ok') failed" in words
    assert "Got better Old New b failed passed" in words
    assert (code, "too few" in output, "TOO FEW CASES TO TELL" in output) == (0, True, True)
    code, output = cli("compare", "--strict")
    assert (code, "1 case got worse: a (1 of 1 -> 0 of 1)" in output) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "code", "conclusion"),
    [
        (repeat_results("p", 8), repeat_results("f", 8), 1, "The drop is more than noise."),
        (repeat_results("f", 8), repeat_results("p", 8), 0, "The rise is more than noise."),
        (repeat_results("p", 8), repeat_results("p", 8), 0, "The pass rate is unchanged."),
        (
            repeat_results("p", 8),
            repeat_results("p", 8) | {"c0": "f"},
            3,
            "The difference could be noise.",
        ),
        (repeat_results("p", 8), repeat_results("e", 8), 1, "The drop is more than noise."),
    ],
)
def test_the_comparison_reports_significance(old, new, code, conclusion):
    comparison = ek.compare(run_scripted(old), run_scripted(new))
    assert (comparison.exit_code, comparison.matchups[0].conclusion) == (code, conclusion)


def test_a_drop_in_one_case_fails_despite_an_offsetting_gain():
    comparison = ek.compare(
        run_scripted({"a": "p" * 6, "b": "f" * 6}), run_scripted({"a": "f" * 6, "b": "p" * 6})
    )
    assert (comparison.exit_code, comparison.regressions[0].significant) == (1, True)
    with pytest.raises(AssertionError, match=r"a \(6 of 6 -> 0 of 6\)"):
        comparison.assert_passed()


def test_one_targets_rise_does_not_hide_anothers_drop():
    good, bad = repeat_results("p", 8), repeat_results("f", 8)
    old = run_scripted(targets={"x": good, "y": bad, "gone": good})
    comparison = ek.compare(
        old, run_scripted(targets={"y": good, "x": bad, "come": good}), allow_removed=True
    )
    assert comparison.reasons == ("x dropped from 100.0% to 0.0%, which is more than noise",)
    assert {target for _, target in list_names(comparison.added)} == {"come"}
    assert {target for _, target in list_names(comparison.removed)} == {"gone"}


def test_targets_share_the_significance_level():
    good, bad = repeat_results("p", 6), repeat_results("f", 6)  # Six of six is p = 0.031.
    assert ek.compare(run_scripted(good), run_scripted(bad)).exit_code == 1
    old, new = (
        run_scripted(targets={"x": good, "y": good}),
        run_scripted(targets={"x": bad, "y": good}),
    )
    assert ek.compare(old, new).exit_code == 3


def test_cases_pair_by_name_whatever_their_order():
    comparison = ek.compare(
        run_scripted({"a": "p", "b": "f", "c": "p"}),
        run_scripted({"d": "f", "b": "f", "a": "p"}),
        allow_removed=True,
    )
    assert comparison.summary == "2 cases compared: 0 worse, 0 better, 1 added, 1 removed"
    assert list_names(comparison.added + comparison.removed) == [("d", "agent"), ("c", "agent")]
    comparison.assert_passed()


@pytest.mark.parametrize(
    ("old", "new", "options", "code", "reason"),
    [
        ("pp", "pe", {}, 3, "1 errored trial"),
        ("pp", "pu", {}, 3, "1 undecided trial"),
        ("ee", "ee", {}, 3, "2 errored trials"),
        ("pp", "p-", {}, 3, "1 trial never reached"),
        ("pp", "--", {}, 3, "could not be compared"),
        ("--", "pp", {}, 3, "could not be compared"),
        ("pp", "ss", {}, 3, "2 skipped trials"),
        ("ss", "ss", {}, 3, "2 skipped trials"),
        ("ee", "ff", {}, 3, "could not be compared"),
        ("ee", "pp", {}, 0, ""),
        ("ss", "pp", {}, 0, ""),
        ("pp", "ss", {"allow_skipped": True}, 0, ""),
        ("pp", "pe", {"min_passes": 1}, 3, "beyond the tolerance"),
        ("pf", "pe", {"min_passes": 1}, 0, ""),
    ],
)
def test_an_unmeasured_trial_does_not_pass(old, new, options, code, reason):
    comparison = ek.compare(
        run_scripted({"a": old, "b": "pp"}), run_scripted({"a": new, "b": "pp"}, **options)
    )
    assert comparison.exit_code == code
    assert reason in "\n".join(comparison.reasons)


def test_runs_with_no_case_in_common_or_that_stopped_do_not_pass():
    assert ek.compare(run_scripted({"a": "p"}), run_scripted({"b": "p"})).exit_code == 3
    stopped = ek.compare(run_scripted({"a": "ff"}), run_scripted({"a": "ff"}, fail_fast=True))
    assert (stopped.exit_code, stopped.reasons[0]) == (3, "the new run stopped early (fail fast)")


def test_an_outage_in_the_old_run_cannot_hide_a_drop():
    old, new = (
        repeat_results("p", 8) | repeat_results("e", 8, "d"),
        repeat_results("f", 8) | repeat_results("p", 8, "d"),
    )
    comparison = ek.compare(run_scripted(old), run_scripted(new))
    assert (comparison.exit_code, "hide" in comparison.reasons[0]) == (3, True)


def test_a_failure_shows_where_the_judge_is_waived():
    cases = make_suite(
        make_case("c", ek.contains("ok"), ek.requires_judgment("kind", "It is kind."))
    )
    old = ek.run(cases, lambda turn: "ok", allow_unjudged=True, store=None)
    new = ek.run(cases, lambda turn: "no", allow_unjudged=True, store=None)
    assert list_keys(ek.compare(old, new).regressions) == ["c"]


@pytest.mark.parametrize(
    ("today", "obstacle", "advice"),
    [
        (make_case("a", ek.contains("k"), prompt="a"), "grader differs", "evalkit regrade 20"),
        (create_scripted_case("a", version=2), "episode differs", "cannot be regraded"),
        (create_scripted_case("a", world={"vip": True}), "episode differs", "cannot be regraded"),
    ],
)
def test_changed_cases_are_excluded(today, obstacle, advice):
    script = {"a": "p", "b": "p"}
    comparison = ek.compare(
        run_scripted(script), run_scripted(script, cases=[today, create_scripted_case("b")])
    )
    assert [c.obstacle for c in comparison.excluded_pairs] == [obstacle]
    assert (comparison.exit_code, comparison.matchups[0].cases) == (3, 1)
    assert advice in comparison.advice[0]


def test_an_edited_row_is_excluded_and_a_moved_one_is_not():
    def run_of(*rows):
        table = ek.CaseTable(
            ek.CaseId("t", version=1),
            ABOUT,
            rows,
            episode=lambda row: ek.direct_episode(row),
            grader=lambda row: make_case().grader,
            key=lambda row: row[0],
        )
        return ek.run(make_suite(table), lambda turn: "ok", store=None)

    comparison = ek.compare(run_of("a one", "b two"), run_of("c new", "b two", "a edited"))
    assert comparison.summary == "1 case compared: 0 worse, 0 better, 1 added, 1 set apart"


def test_another_judge_excludes_only_the_judged_cases_until_a_regrade():
    async def model(request):
        return pass_all_criteria(request)

    cases = make_suite(
        make_case("plain"), make_case("judged", ek.requires_judgment("kind", "It is kind."))
    )
    old = ek.run(cases, lambda turn: "ok", store="kept")
    new = ek.run(cases, lambda turn: "ok", judge=ek.Judge(model), store="kept")
    comparison = ek.compare(old.id, new.id, store="kept")
    assert [(c.new.case.id.key, c.obstacle) for c in comparison.excluded_pairs] == [
        ("judged", "judge differs")
    ]
    assert comparison.advice[0].endswith(f"evalkit regrade {old.id} --store kept")
    regraded = ek.regrade(old, cases, judge=ek.Judge(model), store=None)
    assert ek.compare(regraded, new).exit_code == 0
    ek.write_report(old, "my run.json")
    assert ek.compare(Path("my run.json"), new).advice[0].endswith("regrade 'my run.json'")
    ek.write_report(old, "bare.json", transcripts=False)
    assert "no transcripts" in ek.compare("bare.json", new).advice[0]


def test_two_targets_of_one_run(cli):
    good, bad = repeat_results("p", 8), repeat_results("f", 8)
    assert ek.compare(run_scripted(targets={"x": good, "y": bad})).matchups[0].name == "x -> y"
    run_scripted(targets={"x": good, "y": bad, "z": good}, store=".evalkit")
    assert cli("compare", "--old-target", "x", "--new-target", "y")[0] == 1
    assert cli("compare", "latest", "--old-target", "y", "--new-target", "z")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["latest"], "Choose two"),
        (["previous"], "with itself"),
        ([], "share no name"),
        (["latest", "--old-target", "xx"], "Did you mean 'x'"),
        (["gone.json", "latest"], "Cannot read gone.json"),
        (["nonsense", "latest"], "There is no run 'nonsense'"),
        (["--json", "old.json", "latest"], "would overwrite the run"),
    ],
)
def test_an_invalid_argument_exits_2(cli, arguments, message):
    ek.write_report(run_scripted({"a": "p"}, store=".evalkit"), "old.json")
    run_scripted(targets={name: {"a": "p"} for name in "xyz"}, store=".evalkit")
    code, output = cli("compare", *arguments)
    assert (code, message in output) == (2, True), output
    with pytest.raises(ek.ConfigError, match="not 7"):
        ek.compare(7)


def test_the_command_writes_json_and_markdown_with_the_change_in_cost(cli):
    def run_with(text, usage):
        run = ek.run(make_suite(), lambda turn: ek.Reply(text, usage=usage), store=None)
        slower = {0: attrs.evolve(run.trials[0], seconds=usage.cost * 100)}
        return attrs.evolve(run, trials_by_index=slower)

    ek.write_report(run_with("ok", ek.Usage(cost=0.02)), "old.json")
    ek.write_report(run_with("a private word", ek.Usage(80, 20, 0.03)), "new.json")
    output = cli("compare", "old.json", "new.json", "--json", "c.json", "--markdown", "c.md")[1]
    assert "Cost a trial from $0.0200 to $0.0300 (+50%)" in output
    assert "Median latency from 2.0 s to 3.0 s (+50%)" in output
    assert "Tokens a trial from unknown to 100" in output
    data, markdown = json.loads(Path("c.json").read_text()), Path("c.md").read_text()
    assert (data["regressions"][0]["case"], data["matchups"][0]["difference"]["value"]) == ("c", -1)
    assert "| c | passed | failed |" in markdown
    assert "private" not in output + markdown + str(data)


@pytest.mark.parametrize(("new_rate", "least", "most"), [(0.9, 0, 10), (0.7, 190, 200)])
def test_false_positive_rate_and_power_on_50_cases_of_5_repeats(new_rate, least, most):
    passing, failing, dice = (
        run_scripted(repeat_results("ppppp", 50)),
        run_scripted(repeat_results("fffff", 50)),
        random.Random(1),
    )

    def noisy(like, rate):
        draws = [passing if dice.random() < rate else failing for _ in range(250)]
        return attrs.evolve(
            like, trials_by_index={n: r.trials_by_index[n] for n, r in enumerate(draws)}
        )

    codes = [
        ek.compare(noisy(passing, 0.9), noisy(failing, new_rate)).exit_code for _ in range(200)
    ]
    assert least <= codes.count(1) <= most
