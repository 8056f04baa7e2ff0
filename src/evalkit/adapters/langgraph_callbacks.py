"""Recording the models, tools and nodes that a trial runs, in nested graphs too."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command

from evalkit._utils.json_value import to_json_value
from evalkit.adapters.attribution import get_recorder, is_in_background
from evalkit.adapters.langgraph_messages import find_messages, list_requests, record_server_calls
from evalkit.adapters.recorder import CallRecord, CallRequest, ToolCallRecorder, apply_schema
from evalkit.core.tool_calls import CallStatus

# The nodes of the prebuilt agents' own loop, and the default name of a graph.
_INTERNAL_NODE = re.compile(
    r"__start__|agent|model|tools|(pre|post)_model_hook|generate_structured_response|LangGraph"
    r"|.*\.(before|after)_(agent|model)"
)

_running_call: ContextVar[tuple[ToolCallRecorder, CallRecord] | None] = ContextVar(
    "evalkit_langchain_call", default=None
)


@cache
def install_hooks() -> None:
    """Add a global callback handler and wrap `BaseTool`. Outside a trial neither does anything.

    A callback in the config would be lost wherever a nested graph is given its own callbacks.
    Callbacks receive neither the tool object nor its validated arguments.
    """
    dispatcher: Any = ContextVar("evalkit_langgraph", default=_Dispatcher())  # noqa: B039
    register_configure_hook(dispatcher, inheritable=True)
    tool_class: Any = BaseTool
    run, arun, convert = tool_class.run, tool_class.arun, tool_class._to_args_and_kwargs

    @wraps(run)
    def run_recorded(tool: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        with _track_tool(tool, tool_input, options.get("tool_call_id")) as finish:
            return finish(run(tool, tool_input, *args, **options))

    @wraps(arun)
    async def arun_recorded(tool: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        with _track_tool(tool, tool_input, options.get("tool_call_id")) as finish:
            return finish(await arun(tool, tool_input, *args, **options))

    @wraps(convert)
    def convert_recorded(tool: Any, *args: Any, **options: Any) -> Any:
        positional, keywords = convert(tool, *args, **options)
        if (running := _running_call.get()) and keywords and not isinstance(tool.args_schema, dict):
            recorder, record = running
            recorder.set_arguments(record, tool._filter_injected_args(keywords))
        return positional, keywords

    tool_class.run, tool_class.arun = run_recorded, arun_recorded
    tool_class._to_args_and_kwargs = convert_recorded


@contextmanager
def _track_tool(tool: Any, tool_input: Any, call_id: str | None) -> Iterator[Callable[[Any], Any]]:
    """Yield a function that records the tool's output and returns it."""
    handler = _get_current_handler()
    if handler is None:
        yield lambda output: output
        return
    is_mapping = isinstance(tool_input, dict)
    arguments = tool._filter_injected_args(tool_input) if is_mapping else {"input": tool_input}
    record = handler.start_tool(tool, (call_id, tool.name, to_json_value(arguments)))
    token = _running_call.set((handler.recorder, record))
    try:
        yield lambda output: handler.finish_tool(record, output)
    except BaseException as error:
        handler.fail_tool(record, error)
        raise
    finally:
        _running_call.reset(token)


def get_handler(recorder: ToolCallRecorder) -> GraphHandler:
    handler: GraphHandler = recorder.callback_handler or GraphHandler(recorder)
    recorder.callback_handler = handler
    return handler


def _get_current_handler() -> GraphHandler | None:
    recorder = get_recorder()
    return None if recorder is None else get_handler(recorder)


def _forward_event(name: str) -> Any:
    def forward(_: object, *args: Any, **kwargs: Any) -> None:
        if handler := _get_current_handler():
            getattr(handler, name)(*args, **kwargs)

    return forward


class _Dispatcher(BaseCallbackHandler):
    """Forwards each event to the handler of the conversation that it belongs to."""

    run_inline = True
    raise_error = True  # An unrecorded call would pass every check that forbids it.

    on_chat_model_start = _forward_event("on_chat_model_start")
    on_llm_end = _forward_event("on_llm_end")
    on_llm_error = _forward_event("on_llm_error")
    on_chain_start = _forward_event("on_chain_start")
    on_chain_end = _forward_event("on_chain_end")
    on_chain_error = _forward_event("on_chain_error")


class GraphHandler:
    """One conversation's callbacks.

    `interrupt_sources` maps an interrupt's id to the call or node that raised it. `denied` are
    the calls whose denial the graph is receiving. `tools` are those of the graph's `ToolNode`s.
    """

    def __init__(self, recorder: ToolCallRecorder) -> None:
        self.recorder = recorder
        self.tools: Mapping[str, BaseTool] = {}
        self.has_model_run = False
        self.last_response: AIMessage | None = None
        self.output: object = None
        self.interrupt_sources: dict[str, CallRecord | str] = {}
        self.denied: list[CallRecord] = []
        self._chain_names: dict[UUID, str] = {}
        # For each running node: its input messages, and the number of calls before it.
        self._nodes: dict[UUID, tuple[list[BaseMessage], int]] = {}
        self._graphs: set[UUID] = set()
        self._running: set[CallRecord] = set()
        self._entered: set[object] = set()
        self._structured_runs: set[UUID] = set()
        self._seen: dict[int, BaseMessage] = {}

    def on_chat_model_start(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        if "ls_structured_output_format" in (kwargs.get("options") or {}):
            self._structured_runs.add(run_id)

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        self.has_model_run = True
        for choices in response.generations:
            message = getattr(choices[0], "message", None)
            self._record_usage(getattr(message, "usage_metadata", None) or {})
            if isinstance(message, AIMessage):
                self.last_response = self._seen[id(message)] = message
                record_server_calls(self.recorder, message)
                # `with_structured_output` has the model answer in the form of a call.
                if run_id not in self._structured_runs:
                    self._add_calls(list_requests(message))

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        self.recorder.add_failed_request(error)

    def _record_usage(self, usage: Mapping[str, Any]) -> None:
        self.recorder.add_usage(
            *(usage.get(f"{k}_tokens", 0) for k in ("input", "output", "total"))
        )

    def _add_calls(self, requests: list[CallRequest]) -> list[CallRecord]:
        records = self.recorder.add_calls(requests, is_background=is_in_background())
        for record in records:
            if tool := self.tools.get(record.call.name):
                self._describe_call(record, tool)
        return records

    def _describe_call(self, record: CallRecord, tool: Any) -> None:
        functions = [getattr(tool, attribute, None) for attribute in ("func", "coroutine")]
        self.recorder.add_aliases(record, [getattr(f, "__name__", None) for f in functions])
        schema = tool.args_schema if isinstance(tool.args_schema, dict) else None
        apply_schema(self.recorder, record, schema or {"properties": tool.args})

    def start_tool(self, tool: BaseTool, request: CallRequest) -> CallRecord:
        call_id, name, arguments = request
        # A tool that paused is started again even when it is denied, to receive the denial.
        paused = [s for s in self.interrupt_sources.values() if isinstance(s, CallRecord)]
        # A node that runs tools itself may not pass the call's id on.
        candidates = [
            record
            for record in (*self.recorder.open_records, *paused)
            if record.call.name == name and record not in self._running
            if call_id in (None, record.native_id)
        ]
        matches = [r for r in candidates if arguments in (r.requested_arguments, r.call.arguments)]
        record = (matches or (candidates if call_id else []) or self._add_calls([request]))[0]
        if arguments == record.requested_arguments:
            self._describe_call(record, tool)
        else:  # The graph edited them.
            self.recorder.set_arguments(record, arguments)
        self.recorder.start_call(record)
        self._running.add(record)
        return record

    def finish_tool[T](self, record: CallRecord, output: T) -> T:
        self._running.discard(record)
        self._forget_interrupts(record)
        messages = [m for m in find_messages(output) if isinstance(m, ToolMessage)]
        value = None if isinstance(output, Command) else output
        result = messages[-1].content if messages else value
        if not record.is_open:
            self.recorder.finish_unverified_denial(record, result)
        elif messages:
            self._read_result(record, messages[-1])
        else:
            self.recorder.finish_call(record, CallStatus.EXECUTED, result)
        return output

    def fail_tool(self, record: CallRecord, error: BaseException) -> None:
        self._running.discard(record)
        if isinstance(error, GraphInterrupt):
            self._record_interrupts(error, record)
            return
        self._forget_interrupts(record)
        result = None if isinstance(error, ParentCommand) else f"{type(error).__name__}: {error}"
        if record.is_open:
            status = CallStatus.FAILED if result else CallStatus.EXECUTED
            self.recorder.finish_call(record, status, result)
        else:
            self.recorder.finish_unverified_denial(record, result)

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        name, parent = kwargs.get("name") or "", kwargs.get("parent_run_id")
        self._chain_names[run_id] = name
        metadata = kwargs.get("metadata") or {}
        is_step = any(tag.startswith("graph:step:") for tag in kwargs.get("tags") or ())
        if not is_step or metadata.get("langgraph_node") != name:
            return
        self._nodes[run_id] = [*find_messages(inputs)], self.recorder.call_count
        task = metadata.get("langgraph_checkpoint_ns", "")
        if parent is not None and parent not in self._graphs:
            self._graphs.add(parent)
            graph = self._chain_names.get(parent, "")
            outer = task.rpartition("|")[0]
            if outer and not outer.rpartition("|")[2].startswith(f"{graph}:"):
                self._record_delegation(graph, outer)
        self._record_delegation(name, task)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        """Read what a node wrote itself, such as the result of a function that it called."""
        name = self._chain_names.pop(run_id, None)
        if run_id not in self._nodes:
            return
        inputs, earlier_call_count = self._nodes.pop(run_id)
        self._read_structured_output(outputs)
        for record in self.denied:
            is_node = (record.native_id, record.call.name) == (None, name)
            if is_node and not record.call.may_have_run:
                self.recorder.finish_unverified_denial(record, _format_update(outputs))
        # A checkpointer copies messages, and a reducer assigns their ids in place.
        known = {m.id or id(m) for m in (*inputs, *self._seen.values())}
        for message in find_messages(outputs):
            if (message.id or id(message)) in known:
                continue
            self._seen[id(message)] = message
            if isinstance(message, AIMessage):
                self._read_node_message(message, earlier_call_count)
            elif isinstance(message, ToolMessage):
                for record in self.recorder.find_calls(message.tool_call_id)[:1]:
                    self._read_result(record, message)

    def _read_node_message(self, message: AIMessage, earlier_call_count: int) -> None:
        """The node may have rebuilt a model's message. A finished call's id may be reused."""

        def is_recorded(native_id: str | None, name: str | None = None) -> bool:
            records = self.recorder.find_calls(native_id, name)
            return any(r.is_open or r.index > earlier_call_count for r in records)

        self._add_calls([r for r in list_requests(message) if not is_recorded(*r[:2])])
        if self.last_response is None or message.content != self.last_response.content:
            record_server_calls(self.recorder, message)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        name = self._chain_names.pop(run_id, "")
        if self._nodes.pop(run_id, None) is not None and isinstance(error, GraphInterrupt):
            self._record_interrupts(error, name)

    def _read_structured_output(self, update: object) -> None:
        if isinstance(update, Command):
            self._read_structured_output(update.update)
        elif isinstance(update, list):
            for part in update:
                self._read_structured_output(part)
        elif isinstance(update, dict) and update.get("structured_response") is not None:
            self.output = update["structured_response"]

    def _record_delegation(self, name: str, task: str) -> None:
        """A resumed task starts again, and is not a second delegation."""
        if name and (name, task) not in self._entered and not _INTERNAL_NODE.fullmatch(name):
            self._entered.add((name, task))
            self.recorder.add_delegation(name)

    def _read_result(self, record: CallRecord, message: ToolMessage) -> None:
        self._seen[id(message)] = message
        if record in self.denied and message.status != "error":
            self.recorder.finish_unverified_denial(record, message.content)
        if not record.is_open:
            return
        is_output = record.call.name == type(self.output).__name__ or message.text.startswith(
            "Returning structured response:"
        )
        if is_output and self.output is not None and not record.is_started:
            self.recorder.discard_call(record)  # `create_agent` requests its output as a call.
            return
        status = CallStatus.FAILED if message.status == "error" else CallStatus.EXECUTED
        self.recorder.finish_call(record, status, message.content)

    def _record_interrupts(self, error: GraphInterrupt, source: CallRecord | str) -> None:
        """The error passes through every enclosing run. The first is where it was raised."""
        for interrupt in error.args[0]:
            self.interrupt_sources.setdefault(interrupt.id, source)

    def _forget_interrupts(self, record: CallRecord) -> None:
        for interrupt_id, source in list(self.interrupt_sources.items()):
            if source is record:
                del self.interrupt_sources[interrupt_id]


def _format_update(update: object) -> object:
    """Return a node's update with each message as its text."""
    if isinstance(update, Command):
        return {"goto": update.goto, "update": _format_update(update.update)}
    if isinstance(update, dict) and (messages := [*find_messages(update.get("messages"))]):
        return {**update, "messages": [str(message.text) for message in messages]}
    return update
