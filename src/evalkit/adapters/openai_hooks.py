"""Recording every run of the OpenAI Agents SDK that a trial starts, including sub-agents' runs."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from inspect import signature
from typing import Any

from agents import FunctionTool, Handoff, RunHooks, Runner, get_current_span
from agents.function_schema import FuncSchema
from agents.mcp import MCPUtil
from agents.run_internal import tool_actions

from evalkit.adapters import openai_items as items
from evalkit.adapters.attribution import get_recorder, is_in_background
from evalkit.adapters.recorder import CallRecord, CallRequest, ToolCallRecorder, apply_schema
from evalkit.core.capture import EvidenceKind
from evalkit.core.messages import parse_arguments
from evalkit.core.tool_calls import CallStatus

# These models drop the `finish_reason` of a chat completion.
_CHAT_MODELS = (
    ("agents.models.openai_chatcompletions", "OpenAIChatCompletionsModel", "_fetch_response"),
    ("agents.extensions.models.litellm_model", "LitellmModel", "_fetch_response"),
    ("agents.extensions.models.any_llm_model", "AnyLLMModel", "_fetch_chat_response"),
)
_ACTIONS = ("ApplyPatch", "Computer", "CustomTool", "LocalShell", "Shell")

_run_hooks: ContextVar[RecordingHooks | None] = ContextVar("evalkit_openai_run", default=None)
_root_hooks: ContextVar[list[RecordingHooks] | None] = ContextVar("evalkit_root_run", default=None)
_action_record: ContextVar[CallRecord | None] = ContextVar("evalkit_openai_action", default=None)


@contextmanager
def capture_root_runs() -> Iterator[list[RecordingHooks]]:
    """Collect the hooks of the runs that no other run encloses."""
    hooks: list[RecordingHooks] = []
    token = _root_hooks.set(hooks)
    try:
        yield hooks
    finally:
        _root_hooks.reset(token)


def install_hooks() -> None:
    """Wrap the SDK's runner, and the methods whose results its hooks omit.

    A run's hooks are not passed to the runs that its tools start, but all share the runner.
    Outside a trial the wrappers do nothing.
    """
    for name in ("run", "run_sync", "run_streamed"):
        _wrap_runner_method(name)
    _wrap_method(FuncSchema, "to_call_args", _observe_arguments)
    _wrap_method(MCPUtil, "_extract_custom_data", _observe_mcp_result)
    _wrap_method(tool_actions, "format_shell_error", _observe_action_error)
    for action in _ACTIONS:
        _wrap_method(getattr(tool_actions, f"{action}Action"), "execute", _observe_action)
    for module_name, class_name, method_name in _CHAT_MODELS:
        if module := sys.modules.get(module_name):
            _wrap_method(getattr(module, class_name), method_name, _observe_completion)


@cache
def _wrap_method(owner: Hashable, name: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(hooks, original, *args, **kwargs)` for the method during a recorded run."""
    method = vars(owner)[name]
    original = getattr(method, "__func__", method)

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        hooks = _run_hooks.get()
        return wrapper(hooks, original, *args, **kwargs) if hooks else original(*args, **kwargs)

    setattr(owner, name, classmethod(dispatch) if isinstance(method, classmethod) else dispatch)


def _observe_arguments(hooks: RecordingHooks, original: Any, schema: Any, data: Any) -> Any:
    if record := hooks.records_by_span.get(get_current_span()):
        hooks.recorder.set_arguments(record, dict(data))
    return original(schema, data)


def _observe_mcp_result(hooks: RecordingHooks, original: Any, owner: Any, /, **options: Any) -> Any:
    if record := hooks.records_by_span.get(get_current_span()):
        hooks.recorder.add_aliases(record, [options["tool_name"]])
        fields = options["result"].model_dump(by_alias=True)
        if fields.get("isError"):
            hooks.failed_records.add(record)
    return original(owner, **options)


async def _observe_completion(
    hooks: RecordingHooks, original: Any, *args: Any, **options: Any
) -> Any:
    completion = await original(*args, **options)
    if choices := getattr(completion, "choices", None):
        hooks.finish_reason = choices[0].finish_reason
    return completion


async def _observe_action(
    hooks: RecordingHooks, original: Any, owner: Any, /, **options: Any
) -> Any:
    """The hooks of a tool that is not a function tell neither the call's id nor its status."""
    fields = items.get_fields((options.get("call") or options["action"]).tool_call)
    record = hooks.resolve_call(items.parse_call(fields))
    token = _action_record.set(record)
    try:
        item = await original(owner, **options)
    finally:
        _action_record.reset(token)
    if item.type == "tool_call_output_item" and record.is_open:
        if not record.is_started:
            hooks.recorder.finish_call(record, CallStatus.DENIED, item.output)
        else:
            is_failed = items.get_fields(item.raw_item).get("status") == "failed"
            hooks.finish_call(record, item.output, is_failed=is_failed)
    return item


def _observe_action_error(hooks: RecordingHooks, original: Any, error: Exception) -> Any:
    if record := _action_record.get():
        hooks.failed_records.add(record)
    return original(error)


@cache
def _wrap_runner_method(name: str) -> None:
    original = vars(Runner)[name].__func__

    async def run_async(owner: type, starting_agent: Any, input: Any, **options: Any) -> Any:
        with _track_run(starting_agent, input, options):
            return await original(owner, starting_agent, input, **options)

    def run_blocking(
        owner: type, starting_agent: Any, input: Any, *args: Any, **options: Any
    ) -> Any:
        # `run_streamed` also accepts its options by position.
        options |= zip(list(signature(original).parameters)[3:], args, strict=False)
        with _track_run(starting_agent, input, options):
            return original(owner, starting_agent, input, **options)

    wrapper: Any = run_async if name == "run" else run_blocking
    setattr(Runner, name, classmethod(wraps(original)(wrapper)))


@contextmanager
def _track_run(agent: Any, input: Any, options: dict[str, Any]) -> Iterator[None]:
    """Add recording hooks to `options`."""
    recorder = get_recorder()
    if recorder is None:
        yield
        return
    hooks = options["hooks"] = RecordingHooks(recorder, options.get("hooks") or RunHooks())
    roots = _root_hooks.get()
    if roots is not None and _run_hooks.get() is None:
        roots.append(hooks)
    elif isinstance(input, (str, list)):  # Any other input resumes a paused run.
        recorder.add_delegation(agent.name)
    token = _run_hooks.set(hooks)
    try:
        yield
    except BaseException as error:
        if hooks.is_request_open:
            recorder.add_failed_request(error)
        raise
    finally:
        _run_hooks.reset(token)


class RecordingHooks(RunHooks[Any]):
    """One run's hooks, which also call the user's. `finish_reason` is the last response's."""

    def __init__(self, recorder: ToolCallRecorder, user_hooks: RunHooks[Any]) -> None:
        self.recorder, self._user_hooks = recorder, user_hooks
        self.finish_reason: str | None = None
        self.is_request_open = False
        # The SDK gives each call a span, even with tracing disabled.
        self.records_by_span: dict[object, CallRecord] = {}
        self.failed_records: set[CallRecord] = set()
        self._is_background = is_in_background()
        for name in dir(user_hooks):
            if name.startswith("on_") and name not in vars(RecordingHooks):
                setattr(self, name, getattr(user_hooks, name))

    def resolve_call(self, request: CallRequest) -> CallRecord:
        """Return the record of a call that is about to run, and add it if it is new."""
        native_id, name, arguments = request
        parsed = parse_arguments(arguments)
        records = self.recorder.find_calls(native_id, name)
        # Parallel sub-agents may use the same id, and a denied call is passed in again.
        records = [r for r in records if r.is_open or r.call.status is CallStatus.DENIED]
        records.sort(key=lambda r: (not r.is_open, r.requested_arguments != parsed, r.is_started))
        return (records or self._add_calls([request]))[0]

    def finish_call(self, record: CallRecord, result: object, *, is_failed: bool = False) -> None:
        is_failed = is_failed or record in self.failed_records
        status = CallStatus.FAILED if is_failed else CallStatus.EXECUTED
        self.recorder.finish_call(record, status, result)

    def _add_calls(self, requests: list[CallRequest]) -> list[CallRecord]:
        return self.recorder.add_calls(requests, is_background=self._is_background)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        self.recorder.add_delegation(to_agent.name)
        await self._user_hooks.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
        await self._user_hooks.on_llm_start(*args, **kwargs)
        self.finish_reason, self.is_request_open = None, True

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        self.is_request_open, usage = False, response.usage
        self.recorder.add_usage(usage.input_tokens, usage.output_tokens, usage.total_tokens)
        output = [items.get_fields(item) for item in response.output]
        for fields in output:
            if fields.get("type") in items.HOSTED_CALLS:
                self._read_hosted_call(fields)
            elif fields.get("status") == "incomplete":
                self.finish_reason = "length"
        self._read_local_calls(agent, [f for f in output if f.get("type") in items.LOCAL_CALLS])
        for fields in output:
            if fields.get("type") in items.RESULT_ITEMS:
                self._read_result(fields)
            elif (
                fields.get("type")
                not in items.LOCAL_CALLS | items.HOSTED_CALLS | items.CONTENT_ITEMS
            ):
                self.recorder.add_unknown_item(fields.get("type"))
        await self._user_hooks.on_llm_end(context, agent, response)

    def _read_local_calls(self, agent: Any, calls: list[dict[str, Any]]) -> None:
        handoffs = {
            handoff.tool_name
            if isinstance(handoff, Handoff)
            else Handoff.default_tool_name(handoff)
            for handoff in agent.handoffs
        }
        calls = [
            fields
            for fields in calls
            if fields["type"] != "function_call"
            or fields.get("namespace")
            or fields["name"] not in handoffs
        ]
        records = self._add_calls([items.parse_call(fields) for fields in calls])
        for fields, record in zip(calls, records, strict=True):
            self.recorder.add_aliases(record, items.list_call_names(agent, fields))
            tool = items.find_tool(agent, fields)
            if isinstance(tool, FunctionTool):
                apply_schema(self.recorder, record, tool.params_json_schema)
            elif fields["type"] == "shell_call" and getattr(tool, "executor", None) is None:
                self.recorder.start_call(record)  # It runs in the provider's container.

    def _read_hosted_call(self, fields: dict[str, Any]) -> None:
        request = items.parse_call(fields)
        is_approved = "approval_request_id" in fields
        records = self.recorder.find_calls(*request[:2]) if is_approved else []
        self._finish_hosted_call((records or self._add_calls([request]))[0], fields)

    def _read_result(self, fields: dict[str, Any]) -> None:
        if records := self.recorder.find_calls(items.get_call_id(fields)):
            self._finish_hosted_call(records[0], fields)
        elif fields["type"] != "tool_search_output":  # The server's own search has no `call_id`.
            reason = f"the model returned a {fields['type']} item without its call"
            self.recorder.add_gap(reason, EvidenceKind.TOOL_CALLS)

    def _finish_hosted_call(self, record: CallRecord, fields: dict[str, Any]) -> None:
        is_failed = bool(fields.get("error")) or fields.get("status") in ("failed", "incomplete")
        self.finish_call(record, items.get_result(fields), is_failed=is_failed)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if isinstance(tool, FunctionTool):
            record = self.resolve_call((context.tool_call_id, tool.name, context.tool_arguments))
            apply_schema(self.recorder, record, tool.params_json_schema)
            self.recorder.start_call(record)
            self._track_span(record)
        elif action_record := _action_record.get():
            self.recorder.start_call(action_record)
        await self._user_hooks.on_tool_start(context, agent, tool)

    def _track_span(self, record: CallRecord) -> None:
        """The SDK turns a tool's exception into a result, and reports it only to the span."""
        span: Any = get_current_span()
        self.records_by_span[span] = record
        set_error = span.set_error

        def record_error(error: object) -> None:
            self.failed_records.add(record)
            set_error(error)

        span.set_error = record_error

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        if isinstance(tool, FunctionTool):
            request = context.tool_call_id, tool.name, context.tool_arguments
            record = self.records_by_span.pop(get_current_span(), None)
            self.finish_call(record or self.resolve_call(request), result)
        await self._user_hooks.on_tool_end(context, agent, tool, result)
