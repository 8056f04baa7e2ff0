"""Targets, which create a new agent for every trial, and the lifecycle of those agents."""

import copy
import inspect
import os
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, ForwardRef, Protocol

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.threads import ThreadAffinityExecutor, is_async
from evalkit._utils.validation import (
    format_short_repr,
    parse_names,
    require_callable,
    require_extra,
    require_text,
)
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.core.tool_set import NO_TOOLS, ToolSet
from evalkit.core.turns import Agent, Answer, Turn
from evalkit.environments.worlds import create_world_reader, find_world_parameter
lazy from evalkit.environments.tool_set import SessionToolSet
lazy from evalkit.targets.command import Command
lazy from evalkit.traces.capture import SpanCapture, active_capture

type FactoryResult = (
    Agent | Awaitable[Agent] | AbstractContextManager[Agent] | AbstractAsyncContextManager[Agent]
)
type Factory = (
    Callable[[], FactoryResult]
    | Callable[[Any], FactoryResult]
    | Callable[[Any, Any], FactoryResult]
    | _KeywordFactory
)


class _KeywordFactory(Protocol):
    def __call__(self, *, tools: ToolSet) -> FactoryResult: ...


_TOOLS_PARAMETER = "tools"

_ADAPTERS = {
    "pydantic_ai": "pydantic_ai_target",
    "agents": "openai_agents_target",
    "langgraph": "langgraph_target",
}


def _convert_tool_names(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else parse_names("tools", names)


@frozen
class Target:
    """An agent under test.

    Args:
        name: The name in reports.
        factory: Creates an agent for each trial. It takes no argument or the case's world, and may
            return a sync or async context manager. A parameter named `tools` receives the
            `ToolSet` of the case's environment.
        tools: The names of the agent's tools. A check that names another tool is then an error.
        model: The name of the agent's model, which is then rejected as its judge.
        settings: JSON data that distinguishes this agent from others, such as a prompt's version.
            A run stores it, and `compare` shows the differences.

    Raises:
        ConfigError: If an argument or the factory's signature is invalid.
    """

    name: str
    factory: Factory
    tools: tuple[str, ...] | None = attrs.field(
        default=None, converter=_convert_tool_names, kw_only=True
    )
    model: str | None = attrs.field(default=None, kw_only=True)
    settings: Mapping[str, object] = attrs.field(factory=dict, kw_only=True, hash=False)
    _is_instrumented: bool = attrs.field(default=False, kw_only=True, metadata=ADDED_FIELD)
    world_parameter: inspect.Parameter | None = attrs.field(init=False, repr=False, eq=False)
    _takes_tools: bool = attrs.field(init=False, repr=False, eq=False)
    _factory_is_async: bool = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        require_text("A target's name", self.name)
        require_callable("A target's factory", self.factory)
        if not isinstance(self.settings, Mapping):
            raise ConfigError(f"settings must be a dict, not a {type(self.settings).__name__}.")
        takes_tools = _has_tools_parameter(self.factory)
        world_parameter = _find_world_parameter(self.name, self.factory, takes_tools)
        object.__setattr__(self, "world_parameter", world_parameter)
        object.__setattr__(self, "_takes_tools", takes_tools)
        object.__setattr__(self, "_factory_is_async", is_async(self.factory))

    @classmethod
    def from_instrumented(cls, agent_or_target: TargetLike, *, name: str | None = None) -> Target:
        """Return a target whose tool calls and usage come from its OpenTelemetry spans.

        The agent returns its text as usual, and must emit spans to the global tracer provider.

        Args:
            agent_or_target: An agent or a target, on any instrumented framework.
            name: The name in reports. By default, that of `agent_or_target`.

        Returns:
            The target.

        Raises:
            ConfigError: `agent_or_target` is invalid, or the `otel` extra is not installed.
        """
        require_extra("otel", "opentelemetry", "Target.from_instrumented")
        require_extra("otel", "opentelemetry.sdk", "Target.from_instrumented")
        target = to_target(agent_or_target)
        return attrs.evolve(target, name=name or target.name, is_instrumented=True)

    @classmethod
    def from_command(
        cls,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
        name: str | None = None,
        model: str | None = None,
    ) -> Target:
        """Create a target that runs a program for each turn. Its standard output is the reply.

        The program runs in the directory of the case's environment, or else in an empty one. Its
        process group is killed when it exits or times out. This is no sandbox, and needs POSIX.

        Args:
            argv: The program and its arguments. No shell is used. An argument that is `{prompt}`
                or `--option={prompt}` receives the prompt, which otherwise goes to standard input.
                `{directory}` and `{mcp_url}` are replaced in any argument, and in `env`.
            env: Variables besides `PATH`, the locale, and a temporary `HOME` and `TMPDIR`.
            name: The name in reports. The default is the file name of the script or program.
            model: The name of the agent's model, which is then rejected as its judge.

        Returns:
            The target. An exit code other than 0 makes a trial errored.

        Raises:
            ConfigError: If `argv` is not a list of strings, or `env` is invalid.
        """
        command = Command.parse(argv, env)
        return cls(name or command.default_name, command, model=model)


type TargetLike = Target | Agent


def _find_world_parameter(
    name: str, factory: Factory, takes_tools: bool
) -> inspect.Parameter | None:
    owner = f"the factory of target {name!r}"
    parameter = find_world_parameter(owner, factory, [_TOOLS_PARAMETER] if takes_tools else [])
    if parameter and _get_annotation(parameter) in (Turn, "Turn", "ek.Turn"):
        raise ConfigError(
            f"Target {name!r} was given an agent, not a factory that makes one. "
            f"Write ek.Target({name!r}, lambda: agent)."
        )
    return parameter


def _has_tools_parameter(factory: Factory) -> bool:
    """`lambda tools=tools: ...` binds a value, so a default counts only with the annotation."""
    parameters = inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters
    parameter = parameters.get(_TOOLS_PARAMETER)
    if parameter is None or parameter.kind not in (
        parameter.POSITIONAL_OR_KEYWORD,
        parameter.KEYWORD_ONLY,
    ):
        return False
    return parameter.default is parameter.empty or "ToolSet" in str(_get_annotation(parameter))


def _get_annotation(parameter: inspect.Parameter) -> object:
    """Return the annotation, or its source text if it refers to an undefined name."""
    annotation = parameter.annotation
    return annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation


def to_target(value: TargetLike, name: str | None = None) -> Target:
    """Return `value` as a target. A bare agent becomes a stateless one."""
    if isinstance(value, Target):
        return value
    if isinstance(value, type):
        raise ConfigError(
            f"{value.__name__} is a class, not an agent. To make one for each trial, "
            f"write ek.Target({value.__name__.lower()!r}, {value.__name__})."
        )
    adapter = _ADAPTERS.get(type(value).__module__.partition(".")[0])
    if adapter and not callable(value):
        raise ConfigError(f"A framework's agent needs its adapter: ek.adapters.{adapter}(agent).")
    require_callable("A target that is not an ek.Target", value)
    if _has_str_parameter(value):
        raise ConfigError(
            f"{_get_agent_name(value)} takes a str, but an agent is given an ek.Turn. "
            f"Wrap it, as in lambda turn: {_get_agent_name(value)}(turn.text)."
        )

    async def get_agent() -> Agent:
        return value

    return Target(name or _get_agent_name(value), get_agent)


def _has_str_parameter(agent: Agent) -> bool:
    try:
        parameters = list(
            inspect.signature(agent, annotation_format=Format.FORWARDREF).parameters.values()
        )
    except TypeError, ValueError:  # Some built-in functions have no signature.
        return False
    return any(parameter.annotation in (str, "str") for parameter in parameters[:1])


def to_targets(value: TargetLike | Iterable[TargetLike]) -> tuple[Target, ...]:
    """Return one or more targets with distinct names, numbering bare agents that share one."""
    is_collection = (
        isinstance(value, Iterable) and not callable(value) and not isinstance(value, str)
    )
    targets: dict[str, Target] = {}
    items: list[Any] = list(value) if is_collection else [value]  # type: ignore[arg-type]
    for item in items:
        target = to_target(item)
        if target.name in targets and target is not item:
            target = attrs.evolve(target, name=f"{target.name}-{len(targets) + 1}")
        if targets.setdefault(target.name, target) is not target or items.count(item) > 1:
            raise ConfigError(f"Two targets are named {target.name!r}. Give each its own name.")
    if not targets:
        raise ConfigError("No target was given, so nothing would be tested.")
    return tuple(targets.values())


def _get_agent_name(agent: object) -> str:
    while isinstance(agent, partial):
        agent = agent.func
    name: str = getattr(agent, "__name__", type(agent).__name__)
    return "agent" if name == "<lambda>" else name


def bind_factory(target: Target, world: tuple[object, ...], tools: ToolSet) -> Callable[[], Any]:
    """Bind the factory to the arguments that it takes. `world` has the world, or is empty."""
    factory: Callable[..., Any] = target.factory
    if target._takes_tools:
        factory = partial(factory, tools=tools)
    if (parameter := target.world_parameter) is None or not world:
        return factory
    if target._takes_tools and parameter.kind is not parameter.POSITIONAL_ONLY:
        return partial(factory, **{parameter.name: world[0]})
    return partial(factory, *world)


class LiveAgent:
    """A target's agent for one trial. All of its blocking code runs on one thread."""

    __slots__ = ("_agent", "_capture", "_executor", "_exit", "is_async")

    def __init__(self) -> None:
        self._executor = ThreadAffinityExecutor()
        self._exit: Callable[..., Any] | None = None
        self._capture: SpanCapture | None = None

    async def start(self, target: Target, world: object, tools: ToolSet = NO_TOOLS) -> None:
        if target._is_instrumented and self._capture is None:
            self._capture = SpanCapture()
            with active_capture.set(self._capture):  # The factory's tasks inherit the context.
                await self.start(target, world, tools)
            self._capture.records.clear()
            return
        parameter = target.world_parameter
        needs_world = parameter is not None and (
            world is not None or parameter.default is parameter.empty
        )
        args = (copy.deepcopy(world),) if needs_world else ()
        if args and tools is not NO_TOOLS and isinstance(tools, SessionToolSet):
            tools.track_target_world(world, *args)
        factory: Callable[..., Any] = target.factory
        if target._takes_tools:
            factory, args = bind_factory(target, args, tools), ()
        result = await (
            factory(*args) if target._factory_is_async else self._executor.call(factory, *args)
        )
        if hasattr(result, "__aenter__"):
            agent, self._exit = await result.__aenter__(), result.__aexit__
        elif hasattr(result, "__enter__"):
            agent, self._exit = (
                await self._executor.call_blocking(result.__enter__),
                result.__exit__,
            )
        else:
            agent = result
        if not callable(agent):
            raise ConfigError(
                f"The factory of target {target.name!r} returned {format_short_repr(agent)}, "
                "not an agent. Return a callable that takes a Turn; a generator needs "
                "@contextmanager."
            )
        self._agent, self.is_async = agent, is_async(agent)

    def expect_one_turn(self) -> None:
        """Declare that only one turn follows. Without a teardown, any thread can then run it."""
        self._executor.is_single_use = self._exit is None

    def answer(self, turn: Turn) -> Awaitable[Answer]:
        if self._capture is not None:
            return self._capture.capture_turn(partial(self._call_agent, turn))
        return self._call_agent(turn)

    def _call_agent(self, turn: Turn) -> Awaitable[Answer]:
        awaitable: Awaitable[Answer]
        awaitable = self._agent(turn) if self.is_async else self._executor.call(self._agent, turn)
        return awaitable

    async def close(self) -> None:
        """Exit the agent's context manager with no exception, so code after a bare `yield` runs."""
        try:
            if self._exit is not None:
                await self._executor.call(self._exit, None, None, None)
        finally:
            self._executor.release()
            if self._capture is not None:
                self._capture.is_closed = True


def create_target_world_reader(target: Target) -> Callable[[str, object], object]:
    """Return a function that converts a case's name and world to the factory's argument."""
    if target.world_parameter is None:
        return lambda _case, _world: None
    owner = f"the factory of target {target.name!r}"
    return create_world_reader(owner, target.factory, target.world_parameter)
