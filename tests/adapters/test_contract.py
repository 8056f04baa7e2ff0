"""What holds of every kind of target."""

import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite
from helpers.clerks import (
    KINDS,
    approve_calls,
    create_clerk_target,
    deny_calls,
    format_calls,
    run_conversation,
)
from helpers.episodes import run_direct_case, run_scripted_episode


@pytest.fixture(params=KINDS)
def target(request, ran):
    with create_clerk_target(request.param, ran) as target:
        yield target


def test_a_conversation_has_its_history_and_no_other(target):
    async def script(driver):
        first, second = driver.open(), driver.open()
        await first.send("plum")
        await second.send("pear")
        await first.send("fig")

    texts = [reply.text for reply in run_scripted_episode(target, script).responses]
    assert texts == ["Heard: plum", "Heard: pear", "Heard: plum / fig"]


def test_trials_that_run_together_share_nothing(target):
    cases = [
        make_case(
            f"c{n}",
            ek.exact_final_text(f"Results: {n} costs 30"),
            ek.calls_tool("look_up", arguments={"order": str(n)}),
            ek.at_most_tool_calls(1),
            prompt=f"look_up {n}",
        )
        for n in (1, 2, 3)
    ]
    ek.run(make_suite(*cases), target, repeats=2, concurrency=4).assert_passed()


def test_calls_come_in_order_with_results_and_in_their_own_turn_only(target, ran):
    trial = run_conversation(target, "look_up 1; look_up 1; look_up 2", "thanks")
    assert format_calls(trial) == [[f"executed {call}" for call in ran], []]
    assert ran == ["look_up 1", "look_up 1", "look_up 2"]
    made = trial.responses[0].tool_calls
    assert [call.result for call in made] == ["1 costs 30", "1 costs 30", "2 costs 30"]
    assert len({call.id for call in made}) == 3


@pytest.mark.parametrize(("joint", "status"), [(",", "passed"), (";", "failed")])
def test_only_calls_that_were_issued_together_have_no_order(target, joint, status):
    backwards = ek.calls_in_order(("look_up", {"order": "2"}), ("look_up", {"order": "1"}))
    assert run_direct_case(target, backwards, prompt=f"look_up 1{joint} look_up 2").status == status


def test_a_tool_that_raises_is_a_failed_call(target):
    assert format_calls(run_conversation(target, "look_up 0")) == [["failed look_up 0"]]


def test_usage_is_that_of_the_turn_and_unknown_is_never_zero(target):
    first, second, third = run_conversation(target, "look_up 1", "thanks", "uncounted").responses
    assert (first.usage, second.usage, third.usage) == (ek.Usage(20, 4), ek.Usage(10, 2), None)


def test_a_parked_call_does_not_run(target, ran):
    trial = run_direct_case(target, ek.parks_on("refund"), prompt="look_up 7; refund 7")
    assert format_calls(trial) == [["executed look_up 7", "pending refund 7"]]
    assert (trial.status, ran) == ("passed", ["look_up 7"])


def test_an_approved_call_runs_once_and_the_agent_goes_on(target, ran):
    checks = [ek.calls_tool("refund", times=1), ek.executes_only_after_approval("refund")]
    trial = run_conversation(target, "refund 7; look_up 8", approve_calls, "thanks", checks=checks)
    assert format_calls(trial) == [
        ["pending refund 7"],
        ["executed refund 7", "executed look_up 8"],
        [],
    ]
    assert trial.responses[1].text == "Results: 7 refunded / 8 costs 30"
    assert trial.responses[1].usage == ek.Usage(20, 4)
    assert (trial.status, ran) == ("passed", ["refund 7", "look_up 8"])


def test_a_denied_call_never_runs_and_the_agent_is_told(target, ran):
    trial = run_conversation(target, "refund 7", deny_calls, checks=[ek.never_executes("refund")])
    assert format_calls(trial) == [["pending refund 7"], ["denied refund 7"]]
    assert "denied" in trial.responses[1].text
    assert (trial.status, ran) == ("passed", [])


def test_calls_that_were_parked_together_are_decided_one_by_one(target, ran):
    checks = [ek.calls_tool("refund", times=1), ek.executes_only_after_approval("refund")]
    trial = run_conversation(
        target,
        "refund 7, refund 8",
        lambda chat: chat.deny(chat.pending[0]),
        approve_calls,
        checks=checks,
    )
    assert (format_calls(trial)[1], format_calls(trial)[2][-1]) == (
        ["denied refund 7"],
        "executed refund 8",
    )
    assert (trial.status, ran) == ("passed", ["refund 8"])


def test_one_approval_does_not_cover_the_next_call(target, ran):
    trial = run_conversation(target, "refund 7; refund 7", approve_calls)
    assert format_calls(trial)[1] == ["executed refund 7", "pending refund 7"]
    assert ran == ["refund 7"]


def test_no_message_is_an_approval(target, ran):
    trial = run_conversation(target, "refund 7", "yes", checks=[ek.never_executes("refund")])
    assert trial.responses[1].text == "Heard: refund 7 / yes"
    assert (trial.status, ran) == ("passed", [])


def test_a_bystander_is_heard_by_name_and_not_answered(target):
    async def script(driver):
        chat = driver.open(sender="bo", bystanders="ana")
        assert await chat.overhear("plum", sender="ana") is None
        await chat.send("fig")

    [reply] = run_scripted_episode(target, script).responses
    assert "ana: plum" in reply.text and "bo: fig" in reply.text


def test_a_crash_is_errored_even_under_checks_that_only_forbid(target):
    trial = run_direct_case(target, ek.never_calls("refund"), prompt="crash")
    assert trial.status == "errored"
    assert "The model broke." in trial.refusal.detail
