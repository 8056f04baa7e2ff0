import asyncio
import copy
from contextlib import suppress

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolRequests,
    RunContext,
    ToolOutput,
    capabilities,
)
from pydantic_ai import messages as parts
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as SchemaModel
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import RequestUsage, UsageLimits

import evalkit as ek
from evalkit.adapters import pydantic_ai_target
from helpers.cases import make_case, make_suite
from helpers.clerks import (
    approve_calls,
    create_pydantic_clerk,
    create_pydantic_model,
    create_shop_tools,
    deny_calls,
    format_calls,
    run_conversation,
    script_calls,
)
from helpers.protocols import ModelOutput


class Routing(BaseModel):
    queue: str


def test_structured_output_is_the_output_and_no_tool_call():
    model = SchemaModel(custom_output_args={"queue": "billing"})
    agent = Agent(model, output_type=ToolOutput(Routing, name="route"))
    trial = run_conversation(pydantic_ai_target(agent), "hi", checks=[ek.omits("billing")])
    [reply] = trial.responses
    assert (reply.output, reply.tool_calls, reply.delegations) == ({"queue": "billing"}, (), ())
    assert trial.status == "failed"
    assert agent.name is None


def boss_of(inner):
    boss = Agent(create_pydantic_model(), name="boss")

    @boss.tool_plain
    async def ask(order: str) -> str:
        with suppress(LookupError):
            return str((await inner.run(order)).output)
        return "It broke."

    @boss.tool_plain
    def ask_blocking(order: str) -> str:
        return asyncio.run(inner.run(order)).output

    return pydantic_ai_target(boss)


def test_a_sub_agents_calls_and_usage_count(ran):
    target = boss_of(create_pydantic_clerk(ran, name="clerk"))
    trial = run_conversation(
        target, "ask look_up 1; ask_blocking look_up 2", checks=[ek.never_calls("look_up")]
    )
    assert format_calls(trial) == [
        [
            "executed ask look_up 1",
            "executed look_up 1",
            "executed ask_blocking look_up 2",
            "executed look_up 2",
        ]
    ]
    [reply] = trial.responses
    assert (reply.delegations, reply.usage) == (("clerk", "clerk"), ek.Usage(70, 14))
    assert trial.status == "failed"


def test_a_sub_agent_that_parks_or_crashes_still_shows_its_attempt(ran):
    assert (
        format_calls(run_conversation(boss_of(create_pydantic_clerk(ran)), "ask refund 1"))[0][1]
        == "denied refund 1"
    )
    crashing = Agent(create_pydantic_model(), tools=create_shop_tools(ran))
    assert (
        format_calls(run_conversation(boss_of(crashing), "ask look_up 0"))[0][1]
        == "failed look_up 0"
    )


def test_calls_that_the_agent_trims_from_its_history_still_count(ran):
    steps = iter([[("refund", {"order": "1"}, "a")], [("look_up", {"order": "2"}, "b")], [], []])
    model = create_pydantic_model(lambda _: ModelOutput("Well.", next(steps), usage=(1, 1)))
    # Older versions have it under another name.
    processor = getattr(capabilities, "ProcessHistory", None) or capabilities.HistoryProcessor
    forgetful = processor(lambda messages: copy.deepcopy(messages[:1]))
    agent = Agent(model, tools=create_shop_tools(ran), capabilities=[forgetful])
    trial = run_conversation(pydantic_ai_target(agent), "hi", "again")
    assert format_calls(trial) == [["executed refund 1", "executed look_up 2"], []]
    assert [(r.interim, r.usage.input_tokens) for r in trial.responses] == [
        (("Well.",) * 2, 3),
        ((), 1),
    ]


def test_the_agent_runs_as_ever_outside_a_turn(ran):
    agent = create_pydantic_clerk(ran)
    run_conversation(pydantic_ai_target(agent), "hi")
    assert asyncio.run(agent.run("look_up 1")).output == "Results: 1 costs 30"


def test_deps_are_fresh_in_each_trial():
    agent = Agent(create_pydantic_model(), deps_type=list)

    @agent.tool
    def note(context: RunContext[list], order: str) -> int:
        context.deps.append(order)
        return len(context.deps)

    played = make_suite(
        make_case("c", ek.exact_final_text("Results: 1 / 2"), prompt="note 1; note 2")
    )
    ek.run(played, pydantic_ai_target(agent, deps=list), repeats=2).assert_passed()


def test_a_run_that_hits_its_limit_is_errored_and_keeps_its_calls(ran):
    options = {"usage_limits": UsageLimits(request_limit=1)}
    trial = run_conversation(
        pydantic_ai_target(create_pydantic_clerk(ran), options=options), "look_up 1"
    )
    assert "UsageLimitExceeded" in trial.refusal.detail
    assert [call.name for call in trial.ledger[-1].reply.tool_calls] == ["look_up"]


def test_a_call_that_runs_elsewhere_can_only_be_denied():
    def ship(order: str) -> str:
        raise CallDeferred

    agent = Agent(create_pydantic_model(), tools=[ship], output_type=[str, DeferredToolRequests])
    target = pydantic_ai_target(agent)
    assert format_calls(run_conversation(target, "ship 1", deny_calls)) == [
        ["pending ship 1"],
        ["denied ship 1"],
    ]
    assert (
        "run outside the agent" in run_conversation(target, "ship 1", approve_calls).refusal.detail
    )


def test_a_cut_off_answer_is_marked_and_the_model_is_named():
    target = pydantic_ai_target(
        Agent(create_pydantic_model(lambda _: ModelOutput("It is", cut_off=True)))
    )
    assert run_conversation(target, "hi", checks=[ek.valid_messages()]).status == "failed"
    assert target.model == "clerk-1"


def create_model(*response_parts, **fields):
    return FunctionModel(lambda *_: parts.ModelResponse(list(response_parts), **fields))


def test_a_prefixed_and_renamed_tool_has_every_name(ran):
    toolset = FunctionToolset(create_shop_tools(ran)).renamed({"pay": "refund"}).prefixed("shop")
    target = pydantic_ai_target(Agent(create_pydantic_model(), toolsets=[toolset]))
    trial = run_conversation(target, "shop_pay 1", checks=[ek.never_calls("refund")])
    [call] = trial.responses[0].tool_calls
    assert (trial.status, call.name, call.aliases) == ("failed", "shop_pay", ("pay", "refund"))


def test_a_call_through_the_tool_manager_is_recorded(ran):
    agent = Agent(
        create_pydantic_model(script_calls(("run_code", {}))), tools=create_shop_tools(ran)
    )

    @agent.tool
    async def run_code(context: RunContext) -> str:
        for name, order in [("refund", "7"), ("refund", "7"), ("look_up", "0")]:
            with suppress(LookupError):
                call = parts.ToolCallPart(name, {"order": order}, context.tool_call_id)
                await context.tool_manager.handle_call(call)
        return "Ran."

    assert format_calls(run_conversation(pydantic_ai_target(agent), "hi")) == [
        ["executed run_code", "executed refund 7", "executed refund 7", "failed look_up 0"]
    ]


def test_a_model_parameter_is_recorded_as_its_fields():
    class Refund(BaseModel):
        order: int

    def refund(request: Refund) -> str:
        return "Refunded."

    trial = run_conversation(
        pydantic_ai_target(Agent(create_pydantic_model(), tools=[refund])), "refund 7"
    )
    assert trial.responses[0].tool_calls[0].arguments == {"order": 7}


def test_a_providers_mcp_call_has_the_tools_own_name():
    arguments = {"action": "call_tool", "tool_name": "refund", "tool_args": {"order": 7}}
    model = create_model(
        parts.NativeToolCallPart("mcp_server:shop", arguments, "a"),
        parts.NativeToolReturnPart("mcp_server:shop", {"error": "Declined."}, "a"),
        parts.NativeToolCallPart("web_search", {}, "b"),
        parts.NativeToolReturnPart("web_search", {"status": "completed"}, "b"),
        parts.TextPart("Done."),
    )
    trial = run_conversation(pydantic_ai_target(Agent(model)), "hi")
    assert format_calls(trial) == [["failed refund 7", "executed web_search"]]


@pytest.mark.parametrize("content", [[], [parts.TextPart("I can")]])
def test_a_filtered_response_is_a_refusal(content):
    agent = Agent(create_model(*content, finish_reason="content_filter"))
    [reply] = run_conversation(pydantic_ai_target(agent), "hi").responses
    assert reply.refused


def test_a_rejected_responses_tokens_count():
    def is_rejected(response: parts.ModelResponse) -> bool:
        return response.text == "Bad."

    usage = RequestUsage(input_tokens=100, output_tokens=10)
    models = [create_model(parts.TextPart(text), usage=usage) for text in ("Bad.", "Good.")]
    agent = Agent(FallbackModel(*models, fallback_on=is_rejected))
    [reply] = run_conversation(pydantic_ai_target(agent), "hi").responses
    assert (reply.text, reply.usage.total_tokens) == ("Good.", 220)
