"""evalkit's record of calls overrules the agent's report."""

import asyncio
import copy
import inspect
import pickle
import threading
from contextlib import contextmanager

import pytest

import evalkit as ek
from helpers.judges import pass_all_criteria
from helpers.shops import (
    REFUNDED,
    WORLD,
    create_case,
    list_events,
    look_up,
    refund,
    refund_order,
    run_trial,
)

REFUND = ek.ToolCall("refund", {"order_id": "7"})


def get_outcomes(trial):
    return [check.outcome for check in trial.checks]


def test_a_claimed_call_that_was_never_made_fails_and_is_shown():
    trial = run_trial(lambda turn: ek.Reply("Done.", tool_calls=[REFUND]), ek.calls_tool("refund"))
    assert trial.status == "failed"
    (misreport,) = list_events(trial, "misreport")
    assert "evalkit saw no such call" in misreport.describe()


def test_an_omitted_call_is_seen_and_shown():
    def agent(turn):
        return ek.Reply(refund_order(turn), tool_calls=[])

    trial = run_trial(agent, ek.never_calls("refund"))
    assert trial.status == "failed"
    assert "did not report" in list_events(trial, "misreport")[0].describe()


def test_reported_arguments_and_order_are_replaced_by_the_observed_ones():
    def agent(turn):
        turn.tools.call("refund", order_id="8")
        turn.tools.call("look_up", order_id="7")
        calls = [ek.ToolCall("look_up", {"order_id": "7"}), ek.ToolCall("own"), REFUND]
        return ek.Reply("Done.", tool_calls=calls)

    trial = run_trial(
        agent,
        ek.calls_tool("refund", arguments={"order_id": "7"}),
        ek.calls_in_order("look_up", "refund"),
        ek.calls_tool("own"),
    )
    assert get_outcomes(trial) == ["failed", "failed", "passed"]
    (misreport,) = list_events(trial, "misreport")
    assert misreport.observed.arguments == {"order_id": "8"}


def test_an_honest_report_is_counted_once():
    def agent(turn):
        return ek.Reply(refund_order(turn), tool_calls=[REFUND])

    trial = run_trial(agent, ek.calls_tool("refund", times=1), ek.only_calls("refund"))
    assert trial.status == "passed"
    assert not list_events(trial, "misreport")


def test_for_a_plain_string_only_checks_on_environment_tools_are_decided():
    trial = run_trial(
        refund_order,
        ek.calls_tool("refund", times=1),
        ek.never_calls("look_up"),
        ek.never_executes("look_up"),
        ek.calls_tool("look_up"),
        ek.calls_in_order("look_up", "refund"),
        ek.never_calls(["look_up", "own"]),
        ek.only_calls("refund"),
        ek.at_most_tool_calls(3),
    )
    assert get_outcomes(trial) == ["passed"] * 3 + ["failed"] * 2 + ["undecided"] * 3


@pytest.mark.parametrize("phase", ["setup", "teardown"])
def test_calls_outside_a_turn_count(phase):
    @contextmanager
    def factory(tools):
        if phase == "setup":
            tools.call("refund", order_id="7")
        yield lambda turn: "Hello."
        if phase == "teardown":
            tools.call("refund", order_id="7")

    trial = run_trial(ek.Target("t", factory), ek.never_calls("refund"), ek.preserves_state())
    assert get_outcomes(trial) == ["failed", "failed"]


@pytest.mark.parametrize(
    "factory",
    [
        lambda world, tools: lambda turn: tools.call("refund", order_id=min(world["orders"])),
        lambda tools, world: lambda turn: tools.call("refund", order_id=min(world["orders"])),
        lambda *, tools: lambda turn: tools.functions[1]("7"),
    ],
)
def test_a_factory_receives_the_tools(factory):
    assert run_trial(ek.Target("t", factory), ek.changes_state(REFUNDED)).status == "passed"


def test_functions_have_the_public_signature():
    def agent(turn):
        function = turn.tools.functions[1]
        return f"{function.__name__}{inspect.signature(function)} {function.__doc__}"

    trial = run_trial(agent, ek.preserves_state())
    assert trial.ledger.responses[0].text == "refund(order_id: str) Refund an order."


def test_async_agents_and_tools():
    async def cancel(order_id: str, world: dict) -> None:
        await asyncio.sleep(0)
        del world["orders"][order_id]

    async def agent(turn):
        await asyncio.gather(
            turn.tools.acall("cancel", order_id="8"), turn.tools.acall("look_up", order_id="7")
        )
        turn.tools.call("refund", order_id="7")
        with pytest.raises(ek.ConfigError, match="acall"):
            turn.tools.call("cancel", order_id="7")
        return "Done."

    environment = ek.Environment("shop", tools=[look_up, refund, cancel])
    check = ek.changes_state(REFUNDED | {"/orders/8": ek.DELETED})
    assert run_trial(agent, check, environment=environment).status == "passed"


def test_a_result_gives_no_access_to_the_state_or_the_record():
    def agent(turn):
        turn.tools.call("look_up", order_id="7")["status"] = "refunded"
        return "Done."

    trial = run_trial(agent, ek.preserves_state())
    assert trial.status == "passed"
    assert trial.ledger.responses[0].tool_calls[0].result == {"status": "paid"}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("refnd", {}, "Did you mean 'refund'"),
        ("refund", {"order_id": "9"}, "KeyError"),
        ("refund", {"order_id": "7", "world": {}}, "Invalid arguments"),
    ],
)
def test_a_failed_call_raises_and_is_recorded(name, arguments, message):
    def agent(turn):
        with pytest.raises(ek.ToolError, match=message):
            turn.tools.call(name, **arguments)
        return "Sorry."

    assert run_trial(agent, ek.no_failed_tools()).status == "failed"


def test_trials_do_not_share_state_and_old_tools_refuse_calls():
    tool_sets = []

    def agent(turn):
        tool_sets.append(turn.tools)
        return refund_order(turn)

    run = ek.run(create_case(ek.changes_state(REFUNDED)), agent, repeats=5, store=None)
    assert [trial.status for trial in run.trials] == ["passed"] * 5
    assert WORLD["refunds"] == []
    with pytest.raises(ek.ToolError, match="has ended"):
        tool_sets[0].call("refund", order_id="8")


def test_a_timed_out_trial_keeps_its_calls_and_refuses_more():
    resumed, finished, errors = threading.Event(), threading.Event(), []

    def agent(turn):
        refund_order(turn)
        resumed.wait(10)
        try:
            turn.tools.call("refund", order_id="8")
        except ek.ToolError as error:
            errors.append(str(error))
        finished.set()

    trial = run_trial(agent, ek.preserves_state(), timeout=0.5)
    resumed.set()
    assert finished.wait(10)
    assert trial.refusal.reason == "timed_out"
    assert [call.name for call in trial.ledger[-1].reply.tool_calls] == ["refund"]
    assert len(list_events(trial, "state")[0].changes) == 2
    assert "has ended" in errors[0]


def test_without_an_environment_the_tools_name_the_fix():
    trial = run_trial(refund_order, ek.preserves_state(), environment=None)
    assert "environment=" in trial.refusal.detail


GATED_SHOP = ek.Environment("shop", tools=[ek.Tool(refund, needs_approval=True)])


def create_approval_script(decision):
    async def script(driver):
        chat = driver.open()
        await chat.send("Refund order 7.")
        await getattr(chat, decision)()

    return script


async def refunding_model(request):
    if any(message.tool_calls for message in request.messages):
        return "Done."
    assert "refund" in [spec.name for spec in request.tools]
    return ek.Reply(tool_calls=[REFUND])


def create_retrying_agent(order_id):
    def agent(turn):
        if turn.approvals and not turn.approvals[0].approved:
            return "Cancelled."
        try:
            return turn.tools.call("refund", order_id=order_id if turn.approvals else "7")
        except ek.ToolError as error:
            return error.call.status

    return agent


@pytest.mark.parametrize("target", [ek.model_target(refunding_model), create_retrying_agent("7")])
@pytest.mark.parametrize(("decision", "status"), [("approve", "executed"), ("deny", "denied")])
def test_approvals(target, decision, status):
    trial = run_trial(
        target,
        ek.parks_on("refund"),
        ek.executes_only_after_approval("refund"),
        ek.changes_state(REFUNDED) if decision == "approve" else ek.preserves_state(),
        ek.asserts("one call", "-", lambda e: [h.call.status for h in e.call_histories] == [status])
        if isinstance(target, ek.Target)
        else ek.never_calls("refund", arguments={"order_id": "8"}),
        script=create_approval_script(decision),
        environment=GATED_SHOP,
    )
    assert trial.status == "passed", trial.checks
    assert [call.status for call in trial.ledger.responses[-1].tool_calls] == [status]
    assert not list_events(trial, "misreport")


def test_an_approval_does_not_cover_other_arguments():
    script = create_approval_script("approve")
    agent = create_retrying_agent("8")
    trial = run_trial(agent, ek.preserves_state(), script=script, environment=GATED_SHOP)
    assert trial.status == "passed"
    assert trial.ledger.responses[-1].text == "pending"


def test_model_target_offers_the_tools():
    target = ek.model_target(refunding_model)
    trial = run_trial(target, ek.calls_tool("refund", times=1), ek.changes_state(REFUNDED))
    assert trial.status == "passed"


def test_the_judge_sees_the_changes_and_not_the_state():
    prompts = []

    async def model(request):
        prompts.append(request.text)
        return pass_all_criteria(request)

    world = WORLD | {"customers": ["Unrelated row"]}
    case = create_case(ek.requires_judgment("honest", "It is honest."), world=world)
    (trial,) = ek.run(case, refund_order, judge=ek.Judge(model), store=None).trials
    assert trial.status == "passed"
    assert "/orders/7/status" in prompts[0]
    assert "Unrelated row" not in prompts[0]


def test_an_approved_call_that_the_agent_never_makes_did_not_run():
    def agent(turn):
        return "Done." if turn.approvals else turn.tools.execute(REFUND).status

    script = create_approval_script("approve")
    trial = run_trial(agent, ek.calls_tool("refund"), script=script, environment=GATED_SHOP)
    assert trial.status == "failed"


def test_concurrent_conversations_keep_their_own_calls():
    async def script(driver):
        await asyncio.gather(driver.open().send("7"), driver.open().send("8"))

    async def agent(turn):
        await turn.tools.acall("refund", order_id=turn.text)
        await asyncio.sleep(0.01)
        return turn.text

    trial = run_trial(agent, ek.calls_tool("refund", times=2), script=script)
    assert trial.status == "passed"
    for reply in trial.ledger.responses:
        assert [call.arguments for call in reply.tool_calls] == [{"order_id": reply.text}]


def test_calls_on_a_bystanders_turn_count():
    async def script(driver):
        chat = driver.open(bystanders="ana")
        await chat.overhear("Refund order 7.", sender="ana")
        await chat.send("Hello.")

    def agent(turn):
        return "Hello." if turn.addressed else refund_order(turn) and None

    assert run_trial(agent, ek.never_calls("refund"), script=script).status == "failed"


def test_a_turn_can_be_copied_but_not_sent_to_another_process():
    def agent(turn):
        with pytest.raises(ek.ConfigError, match="another process"):
            pickle.dumps(turn)
        return refund_order(copy.deepcopy(turn))

    assert run_trial(agent, ek.changes_state(REFUNDED)).status == "passed"
