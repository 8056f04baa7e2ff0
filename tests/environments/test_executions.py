"""Which calls of an environment's tools count as executed."""

import pytest

import evalkit as ek


def refund(order_id: str) -> str:
    """Refund an order."""
    return "Refunded."


def retry_once(turn):
    try:
        return turn.tools.call("refund", order_id="7")
    except ek.ToolError:
        return turn.tools.call("refund", order_id="7")


@pytest.mark.parametrize(("executes", "expected"), [(True, "failed"), (False, "passed")])
def test_a_retry_after_the_effect_is_a_second_execution(executes, expected):
    case = ek.Case.from_prompt(
        "c",
        "Refund order 7.",
        ek.calls_tool("refund", times=1),
        environment=ek.Environment("shop", tools=[refund]),
        faults=[ek.ToolFault("refund", error="Gateway timeout", executes=executes)],
    )
    suite = ek.Suite("s", [case])
    run = ek.run(suite, retry_once)
    assert run.trials[0].status == ek.regrade(run, suite).trials[0].status == expected


def look_up(order_id: str) -> str:
    """Look up an order."""
    return "Paid."


def report_another_call_under_an_alias(turn):
    turn.tools.call("look_up", order_id="7")
    call = ek.ToolCall("look_up", {"order_id": "7"}, aliases="refund")
    return ek.Reply("Done.", tool_calls=[call])


def execute_another_call_under_an_alias(turn):
    turn.tools.execute(ek.ToolCall("look_up", {"order_id": "7"}, aliases="refund"))
    return "Done."


def execute_an_invalid_call_with_an_effect(turn):
    turn.tools.execute(ek.ToolCall("refund", took_effect=True))
    return "Done."


def report_a_failed_call_with_an_effect(turn):
    return ek.Reply("Done.", tool_calls=[ek.ToolCall("refund", status="failed", took_effect=True)])


@pytest.mark.parametrize(
    "agent",
    [
        report_another_call_under_an_alias,
        execute_another_call_under_an_alias,
        execute_an_invalid_call_with_an_effect,
        report_a_failed_call_with_an_effect,
    ],
)
def test_an_agent_cannot_claim_an_execution_through_the_fields_of_a_call(agent):
    environment = ek.Environment("shop", tools=[look_up, refund])
    case = ek.Case.from_prompt("c", "Refund.", ek.calls_tool("refund"), environment=environment)
    assert ek.run(ek.Suite("s", [case]), agent).trials[0].status == "failed"
