"""Each framework, driving an environment through the `tools` parameter of its factory."""

from contextlib import asynccontextmanager

import pytest
from agents import Agent, function_tool
from agents.mcp import MCPServerStreamableHttp
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import evalkit as ek
from evalkit.core.events import CallMisreported
from helpers.cases import ABOUT, make_suite
from helpers.clerks import (
    FRAMEWORKS,
    build_agent,
    create_langchain_model,
    create_openai_model,
    generate_output,
)

ADAPTERS = {
    "pydantic-ai": ek.adapters.pydantic_ai_target,
    "openai-agents": ek.adapters.openai_agents_target,
    "langgraph": ek.adapters.langgraph_target,
}
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def refund(order: str, world: dict) -> str:
    """Refund an order."""
    world["refunds"].append(order)
    return f"{order} refunded"


async def refund_async(order: str, world: dict) -> str:
    """Refund an order."""
    return refund(order, world)


def create_target(framework, needs_approval=False):
    def create_agent(tools):
        if framework == "pydantic-ai":
            return build_agent(framework, tools.functions, generate_output, needs_approval)
        if framework == "openai-agents":
            options = {"failure_error_function": lambda context, error: str(error)}
            wrapped = [
                function_tool(f, needs_approval=needs_approval, **options) for f in tools.functions
            ]
            return Agent("agent", model=create_openai_model(), tools=wrapped)
        model, graph = create_langchain_model(), StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(tools.functions))
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", tools_condition)
        return graph.compile(interrupt_before=["tools"] if needs_approval else None)

    return ADAPTERS[framework](create_agent)


def run_trial(target, prompt, refunds, tool=refund, decision=None, **options):
    async def script(driver):
        chat = driver.open()
        await chat.send(prompt)
        if decision is not None:
            await (chat.approve() if decision else chat.deny(reason="Too old."))

    check = ek.changes_state({"/refunds": refunds}) if refunds else ek.preserves_state()
    case = ek.Case(
        ek.CaseId("c", version=1),
        ABOUT,
        ek.scripted_episode(script),
        ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check),
        environment=ek.Environment("shop", tools=[tool]),
        world={"refunds": []},
        **options,
    )
    trial = ek.run(make_suite(case), target, store=None).trials[0]
    assert trial.status == "passed", trial.reason
    assert not [event for event in trial.ledger.events if isinstance(event, CallMisreported)]
    return trial


def list_statuses(trial):
    return [[call.status for call in reply.tool_calls] for reply in trial.responses]


@each_framework
@pytest.mark.parametrize("function", [refund, refund_async])
def test_model_receives_a_fault_and_continues(framework, function):
    fault = ek.ToolFault("refund", error="Gateway timeout", executes=True)
    tool = ek.Tool(function, name="refund")
    trial = run_trial(
        create_target(framework), "refund 7; refund 7", ["7", "7"], tool, faults=[fault]
    )
    assert list_statuses(trial) == [["failed", "executed"]]
    assert "Gateway timeout" in trial.responses[0].text


@each_framework
@pytest.mark.parametrize("is_native", [False, True], ids=["held by environment", "by framework"])
@pytest.mark.parametrize("decision", [True, False], ids=["approved", "denied"])
def test_call_runs_only_after_approval(framework, is_native, decision):
    tool = ek.Tool(refund, needs_approval=True)
    target = create_target(framework, is_native)
    trial = run_trial(target, "refund 7", ["7"] * decision, tool, decision)
    assert list_statuses(trial) == [["pending"], ["executed" if decision else "denied"]]
    assert ("7 refunded" if decision else "Too old.") in trial.responses[1].text


def test_agents_sdk_reaches_the_tools_over_mcp():
    @asynccontextmanager
    async def create_agent(world, tools):
        assert world == {"refunds": []}
        async with MCPServerStreamableHttp({"url": tools.mcp_url}) as server:
            yield Agent("agent", model=create_openai_model(), mcp_servers=[server])

    trial = run_trial(ek.adapters.openai_agents_target(create_agent), "refund 7", ["7"])
    assert list_statuses(trial) == [["executed"]]
