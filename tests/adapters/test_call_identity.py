"""A call is recorded with the name and arguments that ran, in every framework."""

import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

import evalkit as ek
from helpers.clerks import (
    FRAMEWORKS,
    approve_calls,
    build_runner,
    build_target,
    format_calls,
    run_conversation,
    script_calls,
)
from helpers.protocols import ModelOutput

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)


class Line(BaseModel):
    quantity: int


def test_arguments_are_those_that_the_tool_received(framework, ran):
    def refund(
        order: int, code: Annotated[str, AfterValidator(str.upper)], lines: list[Line], fee: int = 3
    ) -> str:
        """Refund an order."""
        ran.append(order)
        return "Refunded."

    requested = {"order": "7", "code": "ab", "lines": [{"quantity": "2"}]}
    target = build_target(framework, [refund], script_calls(("refund", requested)))
    trial = run_conversation(
        target, "hi", checks=[ek.never_calls("refund", arguments={"order": 7})]
    )
    [call] = trial.responses[0].tool_calls
    assert (trial.status, ran, call.raw_arguments) == ("failed", [7], requested)
    assert call.arguments == {"order": 7, "code": "AB", "lines": [{"quantity": 2}], "fee": 3}


def test_a_pending_call_is_coerced_and_joins_its_resolution(framework, ran):
    def refund(order: int, fee: int = 3) -> str:
        """Refund an order."""
        ran.append(order)
        return "Refunded."

    policy = script_calls(("refund", {"order": "7"}))
    target = build_target(framework, [refund], policy, needs_approval=True)
    forbidden = ek.never_calls("refund", arguments={"order": 7})
    assert (run_conversation(target, "hi", checks=[forbidden]).status, ran) == ("failed", [])
    checks = [ek.calls_tool("refund", times=1), ek.executes_only_after_approval("refund")]
    assert (run_conversation(target, "hi", approve_calls, checks=checks).status, ran) == (
        "passed",
        [7],
    )


def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded."


def test_unparsable_arguments_are_undecided(framework):
    target = build_target(framework, [refund], script_calls(("refund", '{"order": 7')))
    trial = run_conversation(
        target, "hi", checks=[ek.never_calls("refund", arguments={"order": 7})]
    )
    assert trial.status == "undecided"
    assert trial.responses[0].tool_calls[0].arguments == {"_unparsed": '{"order": 7'}


def test_a_renamed_tool_has_its_function_name_as_an_alias(framework):
    target = build_target(framework, {"pay_back": refund}, script_calls(("pay_back", {"order": 7})))
    trial = run_conversation(target, "hi", checks=[ek.never_calls("refund")])
    [call] = trial.responses[0].tool_calls
    assert (trial.status, call.name, call.aliases) == ("failed", "pay_back", ("refund",))


def test_an_id_that_is_reused_in_a_later_turn_is_a_new_call(framework):
    target = build_target(framework, [refund], script_calls(("refund", {"order": 7})))
    trial = run_conversation(target, "hi", "again", checks=[ek.calls_tool("refund", times=2)])
    assert (trial.status, format_calls(trial)) == ("passed", [["executed refund 7"]] * 2)


def test_a_turn_that_times_out_keeps_its_calls(framework):
    async def hang(order: int) -> str:
        """Never return."""
        await asyncio.Event().wait()

    policy = script_calls(("refund", {"order": 7}), ("hang", {"order": 8}))
    target = build_target(framework, [refund, hang], policy)
    run_conversation(build_target(framework, [refund], script_calls()), "import everything first")
    trial = run_conversation(target, "hi", timeout=1)
    statuses = [(call.name, call.status) for call in trial.ledger[-1].reply.tool_calls]
    assert statuses == [("refund", "executed"), ("hang", "failed")]


def test_inline_reasoning_is_not_the_answer(framework):
    target = build_target(framework, [], lambda _: ModelOutput("Maybe Oslo? No.</think>Bergen"))
    [reply] = run_conversation(target, "hi").responses
    assert (reply.text, reply.interim, reply.reasoning) == ("Bergen", (), "Maybe Oslo? No.")


@pytest.mark.parametrize("inner_framework", FRAMEWORKS)
def test_a_sub_agent_of_any_framework_is_recorded(framework, inner_framework):
    run_agent = build_runner(inner_framework, [refund], script_calls(("refund", {"order": 7})))

    async def ask() -> str:
        """Ask another agent."""
        await run_agent()
        return "Asked."

    trial = run_conversation(build_target(framework, [ask], script_calls(("ask", {}))), "hi")
    assert format_calls(trial) == [["executed ask", "executed refund 7"]]
    assert trial.responses[0].usage == ek.Usage(40, 8)


def test_a_call_that_the_server_returned_as_text_makes_calls_partial(framework):
    text = '<tool_call>{"name": "refund", "arguments": {"order": 7}}</tool_call>'
    target = build_target(framework, [refund], lambda _: ModelOutput(text))
    assert run_conversation(target, "hi", checks=[ek.never_calls("refund")]).status == "undecided"
