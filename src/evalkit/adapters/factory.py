"""Making a framework's agent, and its context, afresh for each trial."""

import importlib
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol, SupportsIndex

from evalkit._utils.errors import ConfigError
from evalkit._utils.threads import ThreadAffinityExecutor
from evalkit._utils.validation import format_short_repr, format_suggestion
from evalkit.adapters.attribution import TrialMonitor
from evalkit.adapters.session import FrameworkAgent, Session
from evalkit.adapters.tool_set import FrameworkToolSet
from evalkit.core.tool_set import ToolError, ToolSet
from evalkit.targets.target import Target, bind_factory

# Keyed by a module that is loaded once the framework is in use.
_HOOK_MODULES = {
    "pydantic_ai.agent": "evalkit.adapters.pydantic_hooks",
    "agents.run_internal": "evalkit.adapters.openai_hooks",
    "langgraph.pregel": "evalkit.adapters.langgraph_callbacks",
}


class Framework(Protocol):
    """`context` is what the framework calls the value that it passes to tools."""

    label: ClassVar[str]
    context: ClassVar[str]
    kinds: ClassVar[tuple[type, ...]]

    def describe(self, agent: Any) -> tuple[str | None, str | None]:
        """Check an agent that all trials will share, and give its name and its model's."""

    def convert_tool_error(self, error: ToolError) -> Exception:
        """Return the exception that the framework passes to the model as a failed call."""

    def create_session_factory(
        self, agent: Any, context: object, *, shared: bool
    ) -> Callable[[], Session]:
        """Set up one trial, and give the function that starts each of its conversations."""


def validate_options(
    options: Mapping[str, object], run: Callable[..., object], reserved: str
) -> dict[str, Any]:
    """Options for the framework's `run`, none of which may carry state between trials."""
    known = inspect.signature(run).parameters.keys() - {"self", "kwargs", *reserved.split()}
    for key in options:
        if key in reserved.split():
            raise ConfigError(
                f"options may not hold {key!r}: each trial and conversation gets its own, so that "
                "nothing leaks between them. Remove it."
            )
        if key not in known:
            raise ConfigError(
                f"{run.__qualname__} has no option {key!r}. {format_suggestion(key, known)}"
            )
    return dict(options)


def create_framework_target(
    framework: Framework,
    agent: Any,
    context: Callable[..., object] | None,
    name: str | None,
    tools: Iterable[str] | None,
) -> Target:
    if context is not None and not callable(context):
        raise ConfigError(
            f"{framework.context} must be a function that makes a fresh value for each trial, not "
            f"{format_short_repr(context)}. Write {framework.context}=lambda: ..."
        )
    if isinstance(agent, framework.kinds):
        own_name, model = framework.describe(agent)
    elif callable(agent):
        own_name, model = getattr(agent, "__name__", "").replace("<lambda>", ""), None
    else:
        raise _create_type_error(framework, agent)
    name = name or own_name or "agent"
    return Target(name, _Factory(framework, agent, context, name), tools=tools, model=model)


def _create_type_error(framework: Framework, value: object) -> ConfigError:
    return ConfigError(
        f"Give {framework.label}, or a function that makes one, not {format_short_repr(value)}."
    )


class _Factory:
    """Asks for the case's world if a user's factory does, so that it is checked before the run."""

    def __init__(self, framework: Framework, agent: Any, context: Any, name: str) -> None:
        self._framework = framework
        self._shared = agent if isinstance(agent, framework.kinds) else None
        self._factories = [
            None if factory is None else Target(name, factory)
            for factory in (agent if self._shared is None else None, context)
        ]
        worlds = [
            _get_world_parameter(factory)
            for factory in self._factories
            if factory and factory.world_parameter
        ]
        kinds = [world.annotation for world in worlds if world.annotation is not world.empty]
        if kinds[1:] and kinds[0] != kinds[1]:
            raise ConfigError(
                f"The factories share one world, but annotate it as "
                f"{format_short_repr(kinds[0])} and as {format_short_repr(kinds[1])}. Use one type."
            )
        worlds.sort(key=lambda world: world.default is not world.empty)
        kind = kinds[0] if kinds else inspect.Parameter.empty
        parameters = [
            world.replace(annotation=kind, kind=world.POSITIONAL_ONLY) for world in worlds[:1]
        ]
        parameters.append(inspect.Parameter("tools", inspect.Parameter.KEYWORD_ONLY))
        self.__signature__ = inspect.Signature(parameters)

    def describe_agent(self) -> dict[str, object]:
        """Return the settings that a run stores. The objects under `code` are fingerprinted."""
        factories = [factory.factory for factory in self._factories if factory]
        return {"code": [self._shared, *factories, self._framework]}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Agents hold locks and clients, so a worker imports the target where it can."""
        for module_name, module in list(sys.modules.items()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if type(value) is Target and value.factory is self and not _is_script(module_name):
                    return resolve_name, (f"{module_name}:{name}.factory",)
        return super().__reduce_ex__(protocol)

    @asynccontextmanager
    async def __call__(self, *world: object, tools: ToolSet) -> AsyncIterator[FrameworkAgent]:
        executor, framework = ThreadAffinityExecutor(), self._framework
        tools = FrameworkToolSet(tools, framework.convert_tool_error)
        async with TrialMonitor() as trial, AsyncExitStack() as stack:
            stack.callback(executor.release)
            with trial.enter_scope():
                agent, context = [
                    await _call_factory(f, world, tools, executor, stack) for f in self._factories
                ]
            shared = self._shared is not None
            if not shared and not isinstance(agent, framework.kinds):
                raise _create_type_error(framework, agent)
            agent = self._shared if shared else agent
            _install_hooks()
            create_session = framework.create_session_factory(agent, context, shared=shared)
            try:
                yield FrameworkAgent(create_session, trial)
            finally:
                with trial.enter_scope():
                    await stack.aclose()


def _install_hooks() -> None:
    """Hook every framework in use, since a tool may run an agent of another framework."""
    for framework_module, hook_module in _HOOK_MODULES.items():
        if framework_module in sys.modules:
            importlib.import_module(hook_module).install_hooks()


def _is_script(module_name: str) -> bool:
    return module_name in ("__main__", "__mp_main__")


def _get_world_parameter(factory: Target) -> inspect.Parameter:
    try:
        signature = inspect.signature(factory.factory, eval_str=True)
    except NameError as error:
        raise ConfigError(
            f"The annotations of target {factory.name!r}'s factory cannot be read: {error}. "
            "Define or import that name at the top level of the factory's module."
        ) from error
    assert factory.world_parameter is not None
    return signature.parameters[factory.world_parameter.name]


async def _call_factory(
    factory: Target | None,
    world: tuple[object, ...],
    tools: ToolSet,
    executor: ThreadAffinityExecutor,
    stack: AsyncExitStack,
) -> Any:
    if factory is None:
        return None
    resource = await executor.call(bind_factory(factory, world, tools))
    if hasattr(resource, "__aenter__"):
        return await stack.enter_async_context(resource)
    if not hasattr(resource, "__enter__"):
        return resource
    entered = await executor.call_blocking(resource.__enter__)
    stack.push_async_callback(executor.call_blocking, resource.__exit__, None, None, None)
    return entered
