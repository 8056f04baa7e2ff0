"""A model, a system prompt and tools, as a target."""

import asyncio
import copy
import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from itertools import chain, count
from typing import Any, NamedTuple, Self

import attrs

from evalkit._utils.errors import ModelError, ServiceError
from evalkit._utils.records import frozen
from evalkit._utils.threads import ThreadAffinityExecutor
from evalkit._utils.validation import format_suggestion, require_count, require_type
from evalkit.core.capture import Gap
from evalkit.core.progress import get_turn_progress
from evalkit.core.reasoning import split_reasoning
from evalkit.core.replies import Reply, Usage
from evalkit.core.text_calls import has_unparsed_call
from evalkit.core.tool_calls import CallStatus, ToolCall, is_pending_call, mark_failed
from evalkit.core.tool_set import NO_TOOLS
from evalkit.core.turns import Approval, Conversation, ConversationKind, Turn
from evalkit.environments.tool_scope import ToolScope, tool_scope
from evalkit.environments.tools import (
    BoundCall,
    CompiledTool,
    ToolLike,
    compile_tools,
    format_timeout,
    format_tool_error,
    merge_world_parameters,
)
from evalkit.models.conversion import ModelLike, to_model
from evalkit.models.history import append_user_message, convert_history
from evalkit.models.invoke import (
    DescribedModel,
    get_model_name,
    get_model_settings,
    invoke_model,
)
from evalkit.models.protocol import format_tool_result
from evalkit.models.request import Model, ModelMessage, ModelRequest
from evalkit.targets.target import Target

_NO_MODEL_CALL = Usage(0, 0, 0.0)
_NOT_STARTED = "Not run: the turn ended before this call started."
_TRUNCATED = "Not run: the request was cut off by the token limit."
_UNPARSED_CALL = "the model function did not parse a tool call, and returned it as text"
_REFUSED = "Not run: the request was part of a refusal."
_REMEMBERED_FILES = "[The first attachments are from the conversations that you remember.]"
_PROVIDER_TOOL_OPTIONS = frozenset({"tools", "mcp_servers", "web_search_options"})


def model_target(
    model: ModelLike,
    *,
    system: str | None = None,
    tools: Iterable[ToolLike] = (),
    shared_memory: bool = False,
    name: str | None = None,
    max_steps: int = 20,
) -> Target:
    """Create a target that calls `model`, and runs its tool calls, until it has an answer.

    Args:
        model: A `ChatModel`, a Pydantic AI model or a model function.
        system: The system prompt.
        tools: The functions or `Tool`s that the model may call. The tools of the case's
            environment are offered too, and replace those of the same name.
        shared_memory: Whether the model also sees the trial's other conversations.
        name: The target's name. The default is the model's name.
        max_steps: The maximum number of model calls in a turn. Exceeding it errors the trial.

    Returns:
        The target.

    Raises:
        ConfigError: If an argument or a tool's signature is invalid.
    """
    model = to_model("model", model)
    if system is not None:
        require_type("system", system, str)
    config = _AgentConfig(
        model,
        system or "",
        compile_tools(tools),
        require_type("shared_memory", shared_memory, bool),
        require_count("max_steps", max_steps),
    )
    model_name = get_model_name(model)
    default_name = getattr(model, "__name__", model_name).replace("<lambda>", "model")
    # The tools that a provider runs, such as those of an MCP server, cannot be listed here.
    options = get_model_settings(model).get("options") or {}
    tool_names = tuple(config.tools) if _PROVIDER_TOOL_OPTIONS.isdisjoint(options) else None
    return Target(
        name or default_name, _ModelAgentFactory(config), tools=tool_names, model=model_name
    )


class _ModelAgentFactory:
    """Declares a `world` parameter if a tool does, so that worlds are validated before the run."""

    def __init__(self, config: _AgentConfig) -> None:
        self._config = config
        self.model = config.model  # A judge compares it with its own.
        world = merge_world_parameters(config.tools.values())
        self.__signature__ = inspect.Signature([world] if world else [])
        self._default_world = world.default if world else None

    def describe_agent(self) -> dict[str, object]:
        """Return the settings that a run stores. The objects under `code` are fingerprinted."""
        config = self._config
        model: object = config.model
        is_described = isinstance(model, DescribedModel)
        tools = [(compiled.tool, compiled.spec) for compiled in config.tools.values()]
        return {
            **get_model_settings(config.model),
            "model": get_model_name(config.model) if is_described else None,
            "system": config.system,
            "shared_memory": config.shared_memory,
            "max_steps": config.max_steps,
            "credentials": {name: getattr(model, name, None) for name in ("api_key", "headers")},
            "code": tools if is_described else [config.model, *tools],
        }

    async def __call__(self, *world: object) -> _ModelAgent:
        return _ModelAgent(self._config, world[0] if world else copy.deepcopy(self._default_world))


@frozen
class _AgentConfig:
    model: Model
    system: str
    tools: dict[str, CompiledTool]
    shared_memory: bool
    max_steps: int


class _EnvironmentCall(NamedTuple):
    """A call of an environment's tool, which validates and records the call itself."""

    call: ToolCall


class _InvalidCall(NamedTuple):
    """A call that cannot run. `reason` is sent to the model."""

    call: ToolCall
    reason: str


type _PreparedCall = BoundCall | _EnvironmentCall | _InvalidCall


@attrs.define
class _ConversationState:
    """The model's history of one conversation.

    `pending_calls` maps the id of a call that awaits approval to its message's index and the call.
    """

    conversation: Conversation
    messages: list[ModelMessage] = attrs.Factory(list)
    pending_calls: dict[str | None, tuple[int, _PreparedCall]] = attrs.Factory(dict)
    call_ids: set[str] = attrs.Factory(set)
    last_batch: int = 0

    @property
    def is_group(self) -> bool:
        return self.conversation.kind is ConversationKind.GROUP

    @property
    def participant_names(self) -> str:
        return ", ".join(self.conversation.participants)

    def assign_call_id(self, call: ToolCall, batch: int) -> ToolCall:
        """Return `call` with a unique id, because servers omit and reuse ids."""
        call_id = call.id
        # Mistral takes only ids of nine letters and digits.
        generated_ids = (f"call{number:05}" for number in count(len(self.call_ids)))
        while not call_id or call_id in self.call_ids:
            call_id = next(generated_ids)
        self.call_ids.add(call_id)
        self.last_batch = max(self.last_batch, batch)
        return attrs.evolve(call, id=call_id, batch=batch)


class _ModelAgent:
    """The agent for one trial. Its sync tools share a thread, for thread-bound resources."""

    def __init__(self, config: _AgentConfig, world: object) -> None:
        self._config, self._world = config, world
        self._conversations: dict[str, _ConversationState] = {}
        self._executor, self._exit_stack = ThreadAffinityExecutor(), AsyncExitStack()
        self._environment_tools = NO_TOOLS
        self._environment_names: set[str] = set()
        self._specs = {name: tool.spec for name, tool in config.tools.items()}

    async def __aenter__(self) -> Self:
        tool_scope.set(ToolScope(self._exit_stack))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._conversations.clear()  # The runner keeps a failed trial's agent for a while.
        self._executor.release()
        await self._exit_stack.aclose()

    async def __call__(self, turn: Turn) -> Reply | None:
        self._environment_tools = turn.tools
        self._environment_names = {spec.name for spec in turn.tools.specs}
        self._specs |= {spec.name: spec for spec in turn.tools.specs}
        if (state := self._conversations.get(turn.conversation.id)) is None:
            state = _ConversationState(turn.conversation, convert_history(turn))
            self._conversations[turn.conversation.id] = state
        state.conversation = turn.conversation  # The participants may have changed.
        decided_calls = [
            _record_call(await self._apply_approval(state, approval)) for approval in turn.approvals
        ]
        if turn.text or not decided_calls:
            text = f"{turn.sender}: {turn.text}" if state.is_group else turn.text
            append_user_message(state.messages, text, turn.attachments)
        elif any(
            message_index == len(state.messages) - 1
            for message_index, _ in state.pending_calls.values()
        ):
            # The model continues once every call of its last step has been decided.
            return Reply(tool_calls=decided_calls, usage=_NO_MODEL_CALL)
        return await self._generate_reply(state, decided_calls) if turn.addressed else None

    async def _generate_reply(self, state: _ConversationState, calls: list[ToolCall]) -> Reply:
        steps: list[Reply] = []
        await self._run_tool_loop(state, steps, calls)
        return _merge_steps(steps, calls)

    async def _run_tool_loop(
        self, state: _ConversationState, steps: list[Reply], calls: list[ToolCall]
    ) -> None:
        """Call the model and its tools until the turn ends, appending to `steps` and `calls`."""
        progress = get_turn_progress()
        for _ in range(self._config.max_steps):
            reply, native = await self._call_model(state)
            steps.append(reply)
            progress.record_step(reply)
            new_calls = _resolve_provider_calls(calls, reply.tool_calls or ())
            first_batch = max(len(state.messages), state.last_batch + 1)
            requested_calls = [
                state.assign_call_id(call, first_batch + (call.batch or 0)) for call in new_calls
            ]
            for call in requested_calls:
                _record_call(_mark_denied(call, _NOT_STARTED) if is_pending_call(call) else call)
            resolved_calls = [
                _record_call(await self._dispatch_call(state, call, reply))
                for call in requested_calls
            ]
            calls += resolved_calls
            # A provider's own calls are in `native`, and take no result from the client.
            is_described = isinstance(self._config.model, DescribedModel)
            client_calls = tuple(
                _restore_raw_arguments(call)
                for request, call in zip(requested_calls, resolved_calls, strict=True)
                if is_pending_call(request) or not is_described
            )
            state.messages.append(
                ModelMessage(
                    "assistant",
                    reply.text,
                    client_calls,
                    native=native,
                    attachments=() if is_described else reply.attachments,
                )
            )
            is_stopped = reply.cut_off or reply.refused or any(map(is_pending_call, resolved_calls))
            if is_stopped or not any(map(is_pending_call, requested_calls)):
                return
        names = ", ".join(dict.fromkeys(call.name for call in calls))
        raise ModelError(
            f"The model was still calling tools ({names}) after {len(steps)} steps. "
            "If the task needs more, raise max_steps=."
        )

    async def _call_model(self, state: _ConversationState) -> tuple[Reply, Any]:
        config = self._config
        system = self._build_system_prompt(state)
        system_messages = [ModelMessage("system", system)] if system else []
        specs = tuple(self._specs.values())
        request = ModelRequest((*system_messages, *self._list_messages(state)), specs)
        model: object = config.model
        if isinstance(model, DescribedModel):
            return await model.answer(request)
        return self._normalize_reply(await invoke_model(config.model, request)), None

    def _list_messages(self, state: _ConversationState) -> list[ModelMessage]:
        """Return the history. A system prompt is only text, so remembered files precede it."""
        others = self._conversations.values() if self._config.shared_memory else ()
        remembered = [m for other in others if other is not state for m in other.messages]
        if not (files := tuple(item for message in remembered for item in message.attachments)):
            return state.messages
        messages = [ModelMessage("user", _REMEMBERED_FILES, attachments=files)]
        first, *rest = state.messages
        if first.role != "user":
            return [*messages, *state.messages]
        append_user_message(messages, first.content, first.attachments)
        return [*messages, *rest]

    def _normalize_reply(self, reply: Reply) -> Reply:
        """Read a model function's reply as a `ChatModel` reads a server's."""
        text, reasoning = split_reasoning(reply.text)
        gaps, tools = list(reply.gaps), self._specs
        # A model may write its call before it closes its reasoning block.
        content = text if text.strip() or reply.tool_calls else reasoning
        if tools and has_unparsed_call(content, tools):
            gaps.append(Gap("tool_calls", _UNPARSED_CALL))
        return attrs.evolve(
            reply,
            text=text,
            gaps=gaps,
            reasoning="\n\n".join(filter(None, [reply.reasoning, reasoning])),
            tool_calls=[
                attrs.evolve(self._mark_requested(c), batch=0) for c in reply.tool_calls or ()
            ],
        )

    def _build_system_prompt(self, state: _ConversationState) -> str:
        """Include the participants, since privacy checks assume that the model knows them."""
        parts = [self._config.system]
        if self._config.shared_memory:
            parts += [
                _format_memory(other)
                for other in self._conversations.values()
                if other is not state
            ]
        if state.is_group:
            parts.append(
                f"This is a group conversation with {state.participant_names}, "
                "who all read your replies. Each message starts with its speaker's name."
            )
        elif len(parts) > 1:
            parts.append(f"The present conversation is with {state.participant_names}.")
        return "\n\n".join(filter(None, parts))

    def _mark_requested(self, call: ToolCall) -> ToolCall:
        """Treat a model function's `ToolCall(name, arguments)` as a request to run the tool."""
        has_defaults = call.status is CallStatus.EXECUTED and call.result is None
        if has_defaults and call.name in self._specs:
            return attrs.evolve(call, status=CallStatus.PENDING)
        return call

    async def _dispatch_call(
        self, state: _ConversationState, call: ToolCall, reply: Reply
    ) -> ToolCall:
        """Execute a pending call, or store it for approval. Return any other call unchanged."""
        if not is_pending_call(call):
            return call
        if reply.cut_off or reply.refused:
            return _mark_denied(call, _TRUNCATED if reply.cut_off else _REFUSED)
        if call.name in self._environment_names:
            call = await self._execute_call(_EnvironmentCall(call))
            if is_pending_call(call):
                state.pending_calls[call.id] = (len(state.messages), _EnvironmentCall(call))
            return call
        compiled_tool = self._config.tools.get(call.name)
        bound = self._bind_call(call)
        if compiled_tool and compiled_tool.tool.needs_approval:
            state.pending_calls[call.id] = (len(state.messages), bound)
            return bound.call
        return await self._execute_call(bound)

    def _bind_call(self, call: ToolCall) -> BoundCall | _InvalidCall:
        tools = self._config.tools
        if call.name not in tools:
            hint = format_suggestion(call.name, self._specs)
            return _InvalidCall(call, f"There is no tool {call.name!r}. {hint}")
        bound = tools[call.name].bind_or_fail(call, self._world)
        return bound if isinstance(bound, BoundCall) else _InvalidCall(call, bound.result)

    async def _execute_call(self, bound: _PreparedCall) -> ToolCall:
        call = bound.call
        if isinstance(bound, _InvalidCall):
            return mark_failed(call, bound.reason)
        get_turn_progress().start_call(call.id, call)
        if isinstance(bound, _EnvironmentCall):
            return await self._environment_tools.aexecute(_restore_raw_arguments(call))
        timeout = self._config.tools[call.name].tool.timeout
        try:
            async with (deadline := asyncio.timeout(timeout)):
                result = await self._executor.call(bound.execute)
            return attrs.evolve(call, status=CallStatus.EXECUTED, result=result)
        except Exception as error:
            reason = format_timeout(timeout) if deadline.expired() else format_tool_error(error)
            call = _record_call(mark_failed(call, reason))
            if isinstance(error, ServiceError) and error.fatal:
                raise
            return call

    async def _apply_approval(self, state: _ConversationState, approval: Approval) -> ToolCall:
        if approval.call.id not in state.pending_calls:
            raise ModelError(f"A call of {approval.call.name} was decided, but none is pending.")
        message_index, bound = state.pending_calls.pop(approval.call.id)
        if approval.approved:
            call = await self._execute_call(bound)
        else:
            result = f"This call was denied, and did not run. {approval.reason}".strip()
            call = _mark_denied(bound.call, result)
        history_call = _restore_raw_arguments(call)
        if message_index == len(state.messages) - 1:
            message = state.messages[message_index]
            calls = tuple(history_call if old.id == call.id else old for old in message.tool_calls)
            state.messages[message_index] = attrs.evolve(message, tool_calls=calls)
        else:
            # The model has already replied to the pending status, so a new message is added.
            append_user_message(
                state.messages,
                f"[The call that was waiting has been decided. {_format_call(history_call)}]",
            )
        return call


def _resolve_provider_calls(earlier: list[ToolCall], calls: Iterable[ToolCall]) -> list[ToolCall]:
    """Update the calls in `earlier` that the provider has since finished, and return the rest."""
    indexes = {call.id: index for index, call in enumerate(earlier) if call.may_have_run}
    new_calls = []
    for call in calls:
        if is_pending_call(call) or (index := indexes.pop(call.id, None)) is None:
            new_calls.append(call)
        else:
            earlier[index] = _record_call(attrs.evolve(call, batch=earlier[index].batch))
    return new_calls


def _record_call(call: ToolCall) -> ToolCall:
    get_turn_progress().record_call(call.id, call)
    return call


def _mark_denied(call: ToolCall, reason: str) -> ToolCall:
    return attrs.evolve(call, status=CallStatus.DENIED, result=reason)


def _restore_raw_arguments(call: ToolCall) -> ToolCall:
    """Return `call` with the arguments that the model sent, for the model's history."""
    if call.raw_arguments is None:
        return call
    return attrs.evolve(call, arguments=call.raw_arguments, raw_arguments=None)


def _merge_steps(steps: list[Reply], calls: list[ToolCall]) -> Reply:
    last = steps[-1]
    if len(steps) == 1 and not calls and last.tool_calls is not None:
        return last
    earlier = [text for step in steps[:-1] for text in (*step.interim, step.text) if text.strip()]
    usages = [step.usage for step in steps]
    gaps = [gap for step in steps for gap in step.gaps]
    delegations = [step.delegations for step in steps if step.delegations is not None]
    if 0 < len(delegations) < len(steps):
        gaps.append(Gap("delegations", "a step of the model did not report its delegations"))
    return attrs.evolve(
        last,
        tool_calls=calls,
        delegations=chain.from_iterable(delegations) if delegations else None,
        usage=Usage.total(usages) if any(usages) else None,
        interim=(*earlier, *last.interim),
        reasoning="\n\n".join(step.reasoning for step in steps if step.reasoning),
        gaps=gaps,
        attachments=[item for step in steps for item in step.attachments],
    )


def _format_call(call: ToolCall) -> str:
    return (
        f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)}): {format_tool_result(call)}"
    )


def _format_memory(state: _ConversationState) -> str:
    def generate_lines() -> Iterator[str]:
        yield f"You remember another conversation, with {state.participant_names}:"
        for message in state.messages:
            if message.content:
                yield f"[{message.role}] {message.content}"
            yield from (f"[tool] {_format_call(call)}" for call in message.tool_calls)

    return "\n".join(generate_lines())
