"""One-line targets for agent frameworks. A framework is imported when its target is made."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

lazy from agents import Agent
lazy from langgraph.graph import StateGraph
lazy from langgraph.pregel import Pregel
lazy from pydantic_ai.agent import AbstractAgent

from evalkit._utils.validation import require_extra
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import Turn
from evalkit.targets.target import Target
lazy from evalkit.adapters.factory import create_framework_target
lazy from evalkit.adapters.langgraph_runs import LangGraph
lazy from evalkit.adapters.openai_runs import OpenAIAgents
lazy from evalkit.adapters.pydantic_runs import PydanticAI

__all__ = ["langgraph_target", "openai_agents_target", "pydantic_ai_target"]


def pydantic_ai_target(
    agent: AbstractAgent[Any, Any] | Callable[..., object],
    *,
    deps: Callable[..., object] | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
    tools: Iterable[str] | None = None,
) -> Target:
    """Create a target for a Pydantic AI agent.

    Args:
        agent: The agent, or a factory that is called for each trial.
        deps: A factory of the agent's dependencies. Like a `Target`'s factory, each of the two may
            take the case's world and may return a context manager.
        options: Keyword arguments for `agent.run`.
        name: The target's name in reports.
        tools: The names of the agent's tools, so that a check which names another is refused.

    Returns:
        A target that records the framework's tool calls, delegations and usage.

    Raises:
        ConfigError: The extra is not installed, or an argument is invalid.
    """
    require_extra("pydantic-ai", "pydantic_ai", "pydantic_ai_target")
    return create_framework_target(PydanticAI(options or {}), agent, deps, name, tools)


def openai_agents_target(
    agent: Agent[Any] | Callable[..., object],
    *,
    context: Callable[..., object] | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
    tools: Iterable[str] | None = None,
) -> Target:
    """Create a target for an agent of the OpenAI Agents SDK.

    Args:
        agent: The agent, or a factory that is called for each trial.
        context: A factory of the run's context.
        options: Keyword arguments for `Runner.run`. Tracing is off unless a `run_config` sets it.
        name: The target's name in reports.
        tools: The names of the agent's tools, so that a check which names another is refused.

    Returns:
        A target that records the framework's tool calls, delegations and usage.

    Raises:
        ConfigError: The extra is not installed, or an argument is invalid.
    """
    require_extra("openai-agents", "agents", "openai_agents_target")
    return create_framework_target(OpenAIAgents(options or {}), agent, context, name, tools)


def langgraph_target(
    graph: Pregel[Any, Any, Any, Any] | StateGraph[Any, Any, Any, Any] | Callable[..., object],
    *,
    context: Callable[..., object] | None = None,
    input: Callable[[Turn], object] | None = None,
    resume: Callable[[Any, bool], object] | None = None,
    obeyed: Callable[[ToolCall], bool] | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
    tools: Iterable[str] | None = None,
) -> Target:
    """Create a target for a LangGraph graph. Each trial has its own checkpointer and store.

    Args:
        graph: The graph, or a factory that is called for each trial.
        context: A factory of the graph's context.
        input: Converts a turn to the graph's input.
        resume: Takes an interrupt's value and whether it was approved, and returns what
            `interrupt()` is to return.
        obeyed: Takes a denied call, and returns whether its `result` shows that it did not run.
        options: Keyword arguments for `graph.ainvoke`.
        name: The target's name in reports.
        tools: The names of the agent's tools, so that a check which names another is refused.

    Returns:
        A target that records the framework's tool calls, delegations and usage.

    Raises:
        ConfigError: The extra is not installed, or an argument is invalid.
    """
    require_extra("langgraph", "langgraph", "langgraph_target")
    setup = LangGraph(options or {}, input, resume, obeyed)
    return create_framework_target(setup, graph, context, name, tools)
