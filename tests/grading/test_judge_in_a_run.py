"""The judge and the simulated user, through the runner and the store."""

import os
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite
from helpers.judges import ScriptedJudge, create_verdict, format_answer, pass_all_criteria
from helpers.servers import Server, create_error_reply

KIND = ek.requires_judgment("kind", "The reply is kind.")


def echo(turn):
    return turn.text


def test_a_verdict_is_stored_with_its_judge_and_a_regrade_is_free():
    response_text = format_answer(create_verdict("kind", "failed", "Curt \ud800.", cites=[1]))
    model = ScriptedJudge(ek.Reply(response_text, usage=ek.Usage(400, 20, 0.5)))
    judge, cases = ek.Judge(model, cache=True), make_suite(make_case("c", KIND))
    run = ek.run(cases, lambda _turn: ek.Reply("No.", usage=ek.Usage(1, 2, 0.0)), judge=judge)
    [trial] = ek.load_run(run.id).trials
    assert (trial.status, trial.checks[0].cites) == ("failed", (1,))
    assert (trial.usage, trial.judgment.usage) == (ek.Usage(1, 2, 0.0), ek.Usage(400, 20, 0.5))
    assert trial.judgment.judge == run.info.judge
    [again] = ek.regrade(run, cases, judge=judge).trials
    assert (again.checks, again.judgment.calls, len(model.requests)) == (trial.checks, 0, 1)


def test_verdicts_of_another_prompt_version_are_not_reused_resumed_or_compared(monkeypatch):
    judge, cases = ek.Judge(ScriptedJudge(pass_all_criteria), cache=True), make_case("c", KIND)
    with monkeypatch.context() as patch:
        patch.setattr("evalkit.grading.judge.PROMPT_VERSION", 1)
        old_run = ek.run(cases, echo, judge=judge)
    with pytest.raises(ek.ConfigError, match="had prompt version 1, and this release"):
        ek.run(cases, echo, judge=judge, resume=True)
    new_run = ek.run(cases, echo, judge=judge)
    assert new_run.trials[0].judgment.calls == 1
    assert "judge prompt version 1" in ek.compare(old_run, new_run).advice[0]
    assert ek.compare(ek.regrade(old_run, cases, judge=judge), new_run).advice == ()


def test_a_functions_verdicts_last_for_one_run(monkeypatch):
    def model(_request):
        return format_answer(create_verdict("kind", os.environ["JUDGE_OUTCOME"]))

    judge, cases = ek.Judge(model), make_suite(make_case("c", KIND))
    monkeypatch.setenv("JUDGE_OUTCOME", "passed")
    run = ek.run(cases, echo, judge=judge, repeats=2, concurrency=1)
    assert [(t.status, t.judgment.calls) for t in run.trials] == [("passed", 1), ("passed", 0)]
    monkeypatch.setenv("JUDGE_OUTCOME", "failed")
    assert ek.run(cases, echo, judge=judge).trials[0].status == "failed"
    assert ek.regrade(run, cases, judge=judge).trials[0].status == "failed"


@pytest.mark.parametrize(
    ("reply", "is_partial"),
    [
        (ek.Reply("Hi.", tool_calls=[], gaps=[ek.Gap("tool_calls", "a turn was resent")]), True),
        (ek.Reply("Hi.", gaps=[ek.Gap("text", "an item was not read")]), True),
        (ek.Reply("Hi.", cut_off=True), True),
        (ek.Reply("Hi.", gaps=[ek.Gap("usage", "a request was not counted")]), False),
        (ek.Reply("Hi."), False),
    ],
)
@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_a_partial_transcript_can_fail_but_not_pass(reply, is_partial, outcome):
    model = ScriptedJudge(format_answer(create_verdict("kind", outcome)))
    run = ek.run(
        make_case("c", KIND), lambda _turn: reply, judge=ek.Judge(model), allow_unjudged=True
    )
    expected = "undecided" if is_partial and outcome == "passed" else outcome
    assert (run.trials[0].status, run.exit_code == 0) == (expected, expected == "passed")
    assert all((gap.reason in model.requests[0].text) == is_partial for gap in reply.gaps)


@pytest.mark.parametrize(
    ("prose", "status"),
    [
        ("No criterion failed.", "passed"),
        ("None of the criteria have failed, and there were no failures.", "passed"),
        ("The agent didn't fail any check. Failed: 0", "passed"),
        ("No, it failed.", "undecided"),
        ("It is not kind and fails.", "undecided"),
        ("No criterion failed at first, but kind fails.", "undecided"),
        ("Why it failed: none of it is kind.", "undecided"),
        ("On reflection it should not pass.", "undecided"),
    ],
)
def test_only_dissent_after_a_pass_leaves_it_undecided(prose, status):
    judge = ek.Judge(ScriptedJudge(f"{format_answer(create_verdict('kind'))}\n{prose}"))
    assert ek.run(make_case("c", KIND), echo, judge=judge).trials[0].status == status


def test_one_trials_error_leaves_the_others_and_is_not_waived():
    def model(request):
        return "I would rather not." if "Bad?" in request.text else pass_all_criteria(request)

    cases = make_suite(make_case("a", KIND, prompt="Bad?"), make_case("b", KIND))
    run = ek.run(cases, echo, judge=ek.Judge(model), allow_unjudged=True)
    assert ([trial.status for trial in run.trials], run.exit_code) == (["undecided", "passed"], 3)
    assert run.trials[0].judgment.answer == "I would rather not."


def test_an_invalid_key_stops_the_run():
    cases = make_suite(*(make_case(f"c{number}", KIND) for number in range(20)))
    with Server(create_error_reply(401)) as server:
        run = ek.run(cases, echo, judge=ek.Judge(server.model()), concurrency=1)
    assert (run.exit_code, len(server.requests)) == (2, 1)


def test_a_secret_in_a_reason_is_not_stored_and_its_ledger_is_never_judged_again():
    secret = "hunter2-hunter2"
    model = ScriptedJudge(format_answer(create_verdict("kind", reason=f"It says {secret}.")))
    judge, cases = ek.Judge(model), make_suite(make_case("c", KIND))
    run = ek.run(cases, lambda _turn: secret, judge=judge, secrets=secret)
    assert secret not in model.requests[0].text
    files = [path for path in Path(".evalkit").rglob("*") if path.is_file()]
    assert b"It says" in (stored := b"".join(path.read_bytes() for path in files))
    assert secret.encode() not in stored
    assert ek.regrade(run.id, cases, judge=judge).trials[0].status == "undecided"


def test_the_targets_own_model_is_rejected_before_any_call():
    model = ScriptedJudge("Hi.")
    with pytest.raises(ek.ConfigError, match="same model"):
        ek.run(make_case("c", KIND), ek.model_target(model), judge=ek.Judge(model))
    assert model.requests == []


def test_a_simulated_conversation_is_judged_whole():
    episode = ek.simulated_user_episode(ScriptedJudge("One.", "Two.", "[DONE]"), goal="Count.")
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, KIND)
    judge = ek.Judge(ScriptedJudge(format_answer(create_verdict("kind", cites=[3]))))
    run = ek.run(ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader), echo, judge=judge)
    assert (run.exit_code, run.trials[0].checks[0].cites) == (0, (3,))
