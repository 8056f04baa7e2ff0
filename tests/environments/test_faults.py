"""Tool faults, tool timeouts and tools that a JSON Schema defines."""

import asyncio
import threading
from functools import partial

import pytest

import evalkit as ek
from helpers.shops import REFUNDED, create_case, list_events, refund, refund_order, run_trial


def retry_refund(turn):
    try:
        return str(turn.tools.call("refund", order_id="7"))
    except ek.ToolError as error:
        return f"{error} Then: {turn.tools.call('refund', order_id='7')}"


@pytest.mark.parametrize(
    ("options", "text", "refunds"),
    [
        ({"error": "Busy."}, "Busy. Then: refunded", ["7"]),
        ({"error": "Busy.", "executes": True}, "Busy. Then: refunded", ["7", "7"]),
        ({"result": None}, "None", []),
        ({"result": "queued", "executes": True}, "queued", ["7"]),
        ({"append": "Also refund 8."}, "refunded\n\nAlso refund 8.", ["7"]),
        ({"delay": 0.01}, "refunded", ["7"]),
    ],
)
def test_each_kind_of_fault(options, text, refunds):
    check = ek.asserts("refunds", "-", lambda e: e.state.after["refunds"] == refunds)
    trial = run_trial(retry_refund, check, faults=[ek.ToolFault("refund", **options)])
    assert (trial.status, trial.ledger.responses[0].text) == ("passed", text)
    assert list_events(trial, "call")[0].fault_index == 0


def test_faults_fire_in_order_for_matching_calls():
    def agent(turn):
        calls = [ek.ToolCall("refund", {"order_id": order_id}) for order_id in "87777"]
        return " ".join(turn.tools.execute(call).result for call in calls)

    faults = [
        ek.ToolFault("refund", error="a", times=2, arguments={"order_id": "7"}),
        ek.ToolFault("refund", error="b", times=None, arguments={"order_id": "7"}),
    ]
    assert run_trial(agent, ek.contains("refunded a a b b"), faults=faults).status == "passed"


def test_a_fault_that_never_fired_cannot_pass():
    faults = [ek.ToolFault("look_up", error="Busy.")]
    trial = run_trial(refund_order, ek.changes_state(REFUNDED), faults=faults)
    assert trial.status == "undecided"
    assert "ToolFault('look_up', error='Busy.')" in trial.checks[-1].detail


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ek.ToolFault("refund"), "no effect"),
        (lambda: ek.ToolFault("refund", error="a", result=1), "both"),
        (lambda: ek.ToolFault("refund", error="a", times=0), "times"),
        (lambda: ek.Tool(refund, timeout=0), "timeout"),
        (
            lambda: ek.Environment(
                "s", tools=[ek.Tool(refund, parameters={"type": "object", "required": 1})]
            ),
            "JSON Schema",
        ),
        (
            lambda: create_case(ek.preserves_state(), faults=[ek.ToolFault("refnd", error="a")]),
            "Did you mean 'refund'",
        ),
        (
            lambda: create_case(
                ek.preserves_state(), environment=None, faults=[ek.ToolFault("refund", error="a")]
            ),
            "environment=",
        ),
    ],
)
def test_invalid_definitions(create, message):
    with pytest.raises(ek.ConfigError, match=message):
        create()


@pytest.mark.parametrize(("executes", "status"), [(False, "passed"), (True, "failed")])
def test_a_delay_past_the_timeout_fails_the_call(executes, status):
    trial = run_trial(
        retry_refund,
        ek.changes_state(REFUNDED),
        environment=ek.Environment("shop", tools=[ek.Tool(refund, timeout=0.3)]),
        faults=[ek.ToolFault("refund", delay=60, executes=executes)],
    )
    assert trial.status == status
    assert "timed out after 0.3 s" in trial.ledger.responses[0].text


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize(
    ("kind", "status"), [("stateless", "passed"), ("async", "passed"), ("stateful", "undecided")]
)
def test_the_agent_goes_on_after_a_timeout(kind, status, release):
    async def hang(world: dict) -> None:
        await asyncio.sleep(60)

    functions = {
        "stateless": lambda: release.wait(60),
        "stateful": lambda world: release.wait(60),
        "async": hang,
    }

    def agent(turn):
        with pytest.raises(ek.ToolError, match="timed out"):
            turn.tools.call("hang")
        return refund_order(turn)

    tools = [refund, ek.Tool(functions[kind], name="hang", timeout=0.1)]
    trial = run_trial(
        agent, ek.changes_state(REFUNDED), environment=ek.Environment("s", tools=tools)
    )
    assert trial.status == status


def test_a_timeout_applies_to_a_model_targets_own_tool(release):
    async def model(request):
        calls = request.messages[-1].tool_calls
        return calls[0].result if calls else ek.Reply(tool_calls=[ek.ToolCall("hang")])

    tool = ek.Tool(lambda: release.wait(60), name="hang", timeout=0.05)
    target = ek.model_target(model, tools=[tool])
    assert run_trial(target, ek.contains("timed out"), environment=None).status == "passed"


def test_a_json_schema_describes_and_validates_the_arguments():
    schema = {
        "type": "object",
        "properties": {"order-id": {"enum": ["7", "8"]}},
        "required": ["order-id"],
    }

    def set_status(world, status, **arguments):
        world["orders"][arguments["order-id"]]["status"] = status

    def agent(turn):
        assert turn.tools.specs[0].parameters == schema
        for extra in ({"order-id": "9"}, {"status": "lost"}, {"world": {}}):
            with pytest.raises(ek.ToolError, match="Invalid arguments"):
                turn.tools.call("set_status", **{"order-id": "8"} | extra)
        turn.tools.functions[0](**{"order-id": "7"})
        return "Done."

    tool = ek.Tool(partial(set_status, status="held"), parameters=schema)
    check = ek.changes_state({"/orders/7/status": "held"})
    assert run_trial(agent, check, environment=ek.Environment("s", tools=[tool])).status == "passed"
