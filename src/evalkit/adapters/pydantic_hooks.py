"""Recording every run of Pydantic AI that a trial starts, including sub-agents' runs."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from pydantic_ai import Agent, ApprovalRequired, CallDeferred, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.toolsets import PrefixedToolset, RenamedToolset, WrapperToolset

from evalkit._utils.json_value import to_json_value
from evalkit.adapters.attribution import get_recorder, is_in_background
from evalkit.adapters.recorder import CallRecord, CallRequest, ToolCallRecorder, apply_schema
from evalkit.core.calls import QUEUED_RESULT
from evalkit.core.capture import EvidenceKind
from evalkit.core.messages import parse_arguments
from evalkit.core.tool_calls import CallStatus

_CALL_PARTS = ("tool-call", "builtin-tool-call")
_RESULT_PARTS = ("tool-return", "builtin-tool-return", "retry-prompt")
_CONTENT_PARTS = ("text", "thinking", "compaction", "file", "speech")
_STATUS_BY_OUTCOME = {
    "success": CallStatus.EXECUTED,
    "denied": CallStatus.DENIED,
    "skipped": CallStatus.DENIED,
}

_enclosing_reader: ContextVar[_RunReader | None] = ContextVar("evalkit_pydantic_run", default=None)
_root_readers: ContextVar[list[_RunReader] | None] = ContextVar("evalkit_root_run", default=None)


@contextmanager
def capture_root_runs() -> Iterator[list[_RunReader]]:
    """Collect the readers of the runs that no other run encloses."""
    readers: list[_RunReader] = []
    token = _root_readers.set(readers)
    try:
        yield readers
    finally:
        _root_readers.reset(token)


@cache
def install_hooks() -> None:
    """Wrap `Agent.iter`, which every run goes through. Outside a trial the wrapper does nothing.

    A sub-agent is an agent that a tool runs. Its messages reach neither its caller nor any hook.
    """
    original: Any = Agent.iter

    @wraps(original)
    def iter_recorded(agent: Any, *args: Any, **options: Any) -> Any:
        recorder = get_recorder()
        if recorder is None:
            return original(agent, *args, **options)
        reader = _RunReader(recorder)
        options["capabilities"] = [*(options.get("capabilities") or ()), _Capability(reader)]
        return reader.track_run(agent, original(agent, *args, **options))

    Agent.iter = iter_recorded  # type: ignore[method-assign, assignment]


class _Capability(AbstractCapability[Any]):
    """Sees the calls that are in no message, such as those made through `ctx.tool_manager`."""

    def __init__(self, reader: _RunReader) -> None:
        super().__init__()
        self._reader = reader

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: Any) -> Any:
        return _RecordingToolset(toolset, self._reader)

    async def before_node_run(self, ctx: Any, *, node: Any) -> Any:
        # A history processor may drop messages in this step.
        self._reader.read_messages(*[node.request] if Agent.is_model_request_node(node) else [])
        return node

    async def wrap_tool_validate(
        self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        recorder = self._reader.recorder
        record = self._reader.resolve_call((call.tool_call_id, call.tool_name, call.args))
        recorder.add_aliases(record, _list_tool_names(ctx.tool_manager.tools.get(call.tool_name)))
        apply_schema(recorder, record, tool_def.parameters_json_schema)
        validated = await handler(args)
        _record_arguments(recorder, record, tool_def, validated)
        return validated


@dataclass
class _RecordingToolset(WrapperToolset[Any]):
    reader: _RunReader

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: Any, tool: Any) -> Any:
        recorder = self.reader.recorder
        record = self.reader.resolve_call((ctx.tool_call_id, name, tool_args))
        recorder.add_aliases(record, _list_tool_names(tool))
        _record_arguments(recorder, record, tool.tool_def, tool_args)
        recorder.start_call(record)
        try:
            result = await super().call_tool(name, tool_args, ctx, tool)
        except ApprovalRequired, CallDeferred:
            record.is_started = False
            raise
        except Exception as error:
            recorder.finish_call(record, CallStatus.FAILED, f"{type(error).__name__}: {error}")
            raise
        value = result.return_value if isinstance(result, ToolReturn) else result
        recorder.finish_call(record, CallStatus.EXECUTED, value)
        return result


def _record_arguments(
    recorder: ToolCallRecorder, record: CallRecord, tool_def: Any, validated: dict[str, Any]
) -> None:
    arguments = to_json_value(validated)
    # A function whose one parameter is a model is offered with that model's fields.
    if len(arguments) == 1:
        [(name, value)] = arguments.items()
        properties = tool_def.parameters_json_schema.get("properties", {})
        if isinstance(value, dict) and name not in (*properties, *record.requested_arguments):
            arguments = value
    # An MCP toolset validates nothing, and leaves the coercion to its server.
    if arguments != record.requested_arguments:
        recorder.set_arguments(record, arguments)


def _list_tool_names(tool: Any) -> Iterator[str | None]:
    """Yield the tool's name in each toolset that it passes through, and its function's name."""
    while tool is not None:
        name, toolset = tool.tool_def.name, tool.toolset
        yield name
        while isinstance(toolset, WrapperToolset):
            if isinstance(toolset, PrefixedToolset):
                yield (name := name.removeprefix(f"{toolset.prefix}_"))
            elif isinstance(toolset, RenamedToolset):
                yield (name := toolset.name_map.get(name, name))
            toolset = toolset.wrapped
        yield getattr(tool, "original_name", None)
        schema = getattr(getattr(tool, "call_func", None), "__self__", None)
        yield getattr(getattr(schema, "function", None), "__name__", None)
        tool = getattr(tool, "source_tool", None)


class _RunReader:
    """Copies one run's messages to the recorder, each once.

    `responses` includes those that the agent trims from its history.
    """

    def __init__(self, recorder: ToolCallRecorder) -> None:
        self.recorder = recorder
        self.responses: list[Any] = []
        self._run: Any = None
        self._is_background = is_in_background()
        self._records: dict[CallRecord, None] = {}
        self._unanswered: dict[str | None, CallRecord] = {}
        self._seen: set[object] = set()

    @asynccontextmanager
    async def track_run(self, agent: Any, manager: Any) -> AsyncIterator[Any]:
        caller, roots = _enclosing_reader.get(), _root_readers.get()
        if caller is None and roots is not None:
            roots.append(self)
        else:
            self.recorder.add_delegation(agent.name or "agent")
        _enclosing_reader.set(self)
        try:
            async with manager as self._run:
                self._take_unread_items()
                yield self._run
        finally:
            _enclosing_reader.set(caller)
            self.read_messages()

    def resolve_call(self, request: CallRequest) -> CallRecord:
        """Return the record of a call that is about to run, and add it if it is new."""
        native_id, name, arguments = request
        if native_id not in self._unanswered:
            self.read_messages()
        # Parallel sub-agents may use the same id, and a resumed call is from an earlier run.
        records = [
            record
            for record in self.recorder.find_calls(native_id, name)
            if record.is_open and not record.is_started
            if record in self._records
            or record.call.status is CallStatus.PENDING
            or record.call.result == QUEUED_RESULT
        ]
        parsed = to_json_value(parse_arguments(arguments))
        records.sort(key=lambda r: parsed not in (r.call.arguments, r.requested_arguments))
        return (records or self._add_calls([request]))[0]

    def _add_calls(self, requests: list[CallRequest]) -> list[CallRecord]:
        records = self.recorder.add_calls(requests, is_background=self._is_background)
        self._records |= dict.fromkeys(records)
        return records

    def read_messages(self, *unsent: Any) -> None:
        for item in self._take_unread_items(*unsent):
            if hasattr(item, "parts"):
                self._read_response(item)
            else:
                self._read_result(item)

    def _take_unread_items(self, *unsent: Any) -> list[Any]:
        """Return new responses and tool results, identified by content: processors copy them."""
        unread = []
        counts: Counter[object] = Counter()  # A coarse clock gives two items one timestamp.
        for message in (*self._run.ctx.state.message_history, *unsent) if self._run else ():
            results = [part for part in message.parts if part.part_kind in _RESULT_PARTS]
            for item in [message] * (message.kind == "response") + results:
                parts = getattr(item, "parts", [item])
                key = item.timestamp, *(getattr(part, "tool_call_id", None) for part in parts[-1:])
                counts[key] += 1
                if (key, counts[key]) not in self._seen:
                    self._seen.add((key, counts[key]))
                    unread.append(item)
        return unread

    def _read_response(self, response: Any) -> None:
        self.responses.append(response)
        attempts = [attempt.usage for attempt in response.failed_attempts or () if attempt.usage]
        for usage in (*attempts, response.usage):
            self.recorder.add_usage(usage.input_tokens, usage.output_tokens, cost=usage.cost)
            if usage.unmeasured_requests:
                self.recorder.add_gap("a model request reported no usage", EvidenceKind.USAGE)
        for part in response.parts:
            if part.part_kind not in (*_CALL_PARTS, *_RESULT_PARTS, *_CONTENT_PARTS):
                self.recorder.add_unknown_item(part.part_kind)
        tools = self._run.ctx.deps.tool_manager.tools or {}
        outputs = {name for name, tool in tools.items() if tool.tool_def.kind == "output"}
        parts = [
            p for p in response.parts if p.part_kind in _CALL_PARTS and p.tool_name not in outputs
        ]
        for part, record in zip(parts, self._add_calls([*map(_parse_call, parts)]), strict=True):
            self._unanswered[record.native_id] = record
            names = _list_tool_names(tools.get(part.tool_name))
            self.recorder.add_aliases(record, [part.tool_name, *names])
            if part.part_kind == "builtin-tool-call":
                self.recorder.start_call(record)

    def _read_result(self, part: Any) -> None:
        # A call that was pending in an earlier run is in the recorder, and not among this run's.
        own = self._unanswered.pop(part.tool_call_id, None)
        records = (
            [own] if own else self.recorder.find_calls(part.tool_call_id, part.tool_name or "")
        )
        if own and not own.is_open:  # The toolset saw it end. This is the result that was sent.
            self.recorder.finish_call(own, own.call.status, part.content)
        elif records and records[0].is_open:
            self.recorder.finish_call(records[0], _get_status(part), part.content)


def _parse_call(part: Any) -> CallRequest:
    """A provider's MCP call is named for its server, and has the tool's name in its arguments."""
    if part.part_kind == "builtin-tool-call":
        match parse_arguments(part.args):
            case {"action": "call_tool", "tool_name": str(name), **rest}:
                return part.tool_call_id, name, rest.get("tool_args")
    return part.tool_call_id, part.tool_name, part.args


def _get_status(part: Any) -> CallStatus:
    if part.part_kind == "retry-prompt":
        return CallStatus.FAILED
    if part.part_kind == "builtin-tool-return" and isinstance(content := part.content, dict):
        errors = [content.get(key) for key in ("error", "is_error", "error_code")]
        if any(errors) or content.get("status") == "failed":
            return CallStatus.FAILED
    return _STATUS_BY_OUTCOME.get(part.outcome, CallStatus.FAILED)
