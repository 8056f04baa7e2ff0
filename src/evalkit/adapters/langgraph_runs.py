"""LangGraph."""

import copy
import uuid
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any, ClassVar

import attrs
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import StateGraph
from langgraph.prebuilt.tool_node import ToolInvocationError
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from evalkit._utils.errors import ConfigError, ServiceError
from evalkit._utils.json_value import list_strings, to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.validation import require_callable, require_type
from evalkit.adapters.factory import validate_options
from evalkit.adapters.langgraph_callbacks import get_handler
from evalkit.adapters.langgraph_messages import (
    is_refusal,
    is_truncated,
    list_reasoning,
    list_texts,
    write_content,
    write_messages,
)
from evalkit.adapters.langgraph_pauses import Pause, Resume, find_pauses
from evalkit.adapters.recorder import CallRecord
from evalkit.adapters.session import Session, add_media_blocks, build_reply, format_denial
from evalkit.core.capture import Gap
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.tool_set import ToolError
from evalkit.core.turns import Approval, Turn
from evalkit.targets.delivery import DeliveryCheck

_RESERVED = "input context stream_mode output_keys version"


@frozen
class LangGraph:
    label: ClassVar[str] = "a LangGraph graph"
    context: ClassVar[str] = "context"
    kinds: ClassVar[tuple[type, ...]] = (Pregel, StateGraph)

    options: Mapping[str, Any]
    input: Callable[[Turn], object] | None
    resume: Resume | None
    obeyed: Callable[[ToolCall], bool] | None

    def __attrs_post_init__(self) -> None:
        validate_options(self.options, Pregel.ainvoke, _RESERVED)
        for argument in ("input", "resume", "obeyed"):
            if (function := getattr(self, argument)) is not None:
                require_callable(argument, function)

    def describe(self, agent: Any) -> tuple[str | None, str | None]:
        store = getattr(agent, "store", None)
        if store is not None and not isinstance(store, InMemoryStore):
            raise ConfigError(
                f"The graph's {type(store).__name__} would carry one trial's memories into the "
                "next. Give a function that compiles the graph with a fresh store."
            )
        return getattr(agent, "name", "graph").replace("LangGraph", "graph"), None

    def convert_tool_error(self, error: ToolError) -> Exception:
        return _FailedCallError(str(error), error.call)

    def create_session_factory(
        self, agent: Any, context: object, *, shared: bool
    ) -> Callable[[], Session]:
        graph = agent.compile() if isinstance(agent, StateGraph) else agent
        store: Any = graph.store
        if shared and store is not None:
            clients = (store.embeddings, store.index_config)
            store = copy.deepcopy(store, {id(client): client for client in clients})
        saver = InMemorySaver(serde=getattr(graph.checkpointer, "serde", None) or _CopySerializer())
        own = graph.copy({"checkpointer": saver, "store": store, "cache": None})
        return partial(_Session, self, own, context)


class _FailedCallError(ToolInvocationError, ToolError):
    """By default, a `ToolNode` passes only this class of errors to the model."""

    def __init__(self, message: str, call: ToolCall | None) -> None:
        Exception.__init__(self, message)
        self.message, self.call = message, call


class _CopySerializer:
    """A serializer for a graph with no checkpointer of its own, whose state may hold anything."""

    def __init__(self) -> None:
        self._values: dict[bytes, object] = {}

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        key = uuid.uuid4().bytes
        self._values[key] = _copy_value(obj)
        return "copy", key

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return _copy_value(self._values[data[1]])


def _copy_value(value: object) -> object:
    try:
        return copy.deepcopy(value)
    except TypeError:  # It holds a connection or a lock.
        return value


class _Session(Session):
    framework_errors = (GraphRecursionError,)

    def __init__(self, setup: LangGraph, graph: Any, context: object) -> None:
        super().__init__()
        self._setup, self._graph = setup, graph
        self._options = {**setup.options, "context": context}
        self._config = dict(self._options.pop("config", {}))
        self._handler = get_handler(self.recorder)
        self._handler.tools = _find_tools(graph)
        self._pauses: list[Pause] = []
        self._next: tuple[str, ...] = ()
        self._reported: set[object] = set()
        self._nested = False
        self._is_workflow = False

    def accepts_message(self) -> bool:
        return not self.pending or [pause.is_question for pause in self._pauses] == [True]

    async def send(self, turn: Turn) -> Reply:
        if self.pending:
            _require_text_only(turn.attachments, "the answer to an interrupt")
            self.recorder.finish_call(self.pending.pop(), CallStatus.EXECUTED, turn.text)
            return await self._execute(Command(resume={self._pauses[0].id: turn.text}))
        thread = {**self._config.get("configurable", {}), "thread_id": turn.conversation.id}
        self._config["configurable"] = thread
        self._is_workflow = turn.input is not None
        self._handler.has_model_run, self._handler.output = False, None
        return await self._execute(self._build_input(turn))

    def _build_input(self, turn: Turn) -> object:
        history = [*write_messages(self.take_recorded_history())]
        if self._setup.input is not None:
            delivery = DeliveryCheck(turn, bool(history), "input=")
            graph_input = self._setup.input(delivery.turn)
            delivery.verify(graph_input)
            return self._mark_reported(graph_input) if history else graph_input
        channels = self._graph.channels
        if self._is_workflow and (
            "messages" not in channels or set(_as_state(turn.input) or [""]) <= channels.keys()
        ):
            _require_text_only([*turn.attachments, *history], "a workflow's state")
            return _as_state(turn.input) or turn.input
        if "messages" not in channels:
            raise ServiceError(
                "The graph's state has no `messages`. Say how a turn becomes its input, as in "
                'input=lambda turn: {"question": turn.text}.',
                fatal=True,
            )
        message = HumanMessage(write_content(turn.text, turn.attachments))
        graph_input = {"messages": [*history, message]}
        return self._mark_reported(graph_input) if history else graph_input

    def _mark_reported(self, graph_input: object) -> object:
        """Give the input's messages ids, so that recorded history is not read as the reply."""
        if not isinstance(graph_input, dict) or not isinstance(graph_input.get("messages"), list):
            return graph_input
        messages = [
            message.model_copy(update={"id": message.id or uuid.uuid4().hex})
            for message in convert_to_messages(graph_input["messages"])
        ]
        self._reported.update((message.id, message.text) for message in messages)
        return graph_input | {"messages": messages}

    async def resume(self, decisions: dict[CallRecord, Approval]) -> Reply:
        answers = {}
        for pause in self._pauses:
            own = [decisions[record] for record in pause.records]
            if pause.id is None:
                return await self._pass_breakpoint(pause.records, own)
            answers[pause.id] = pause.build_answer(own, self._setup.resume)
            if pause.is_question and own[0].approved:
                self.recorder.finish_call(pause.records[0], CallStatus.EXECUTED)
        denied = [record for record, decision in decisions.items() if not decision.approved]
        self._handler.denied = denied
        try:
            reply = await self._execute(Command(resume=answers))
        finally:
            self._handler.denied = []
        self._verify_denials(denied)
        return reply

    def _verify_denials(self, denied: list[CallRecord]) -> None:
        for record in denied:
            if record.call.may_have_run and (obeyed := self._setup.obeyed) is not None:
                was_obeyed = require_type("What obeyed= returns", obeyed(record.call), bool)
                status = CallStatus.DENIED if was_obeyed else CallStatus.EXECUTED
                self.recorder.finish_call(record, status, record.call.result)

    async def _pass_breakpoint(self, records: list[CallRecord], decisions: list[Approval]) -> Reply:
        """`interrupt_before` stops a whole node. To deny is to answer in the node's index."""
        approved = {decision.approved for decision in decisions}
        has_calls = all(record.native_id for record in records)
        if approved == {True}:
            for record in () if has_calls else records:
                self.recorder.finish_call(record, CallStatus.EXECUTED)
            return await self._execute(None)
        if approved != {False} or (has_calls and self._nested):
            raise ServiceError(
                "A graph that stops with interrupt_before cannot have only some of its calls "
                "denied, or those of a nested graph. Pause with interrupt() instead."
            )
        if not has_calls:
            return Reply()
        results = [
            ToolMessage(format_denial(decision), tool_call_id=record.native_id, status="error")
            for record, decision in zip(records, decisions, strict=True)
        ]
        await self._graph.aupdate_state(self._config, {"messages": results}, as_node=self._next[0])
        return await self._execute(None)

    async def _execute(self, input: object) -> Reply:
        self._handler.last_response = None
        values = await self._graph.ainvoke(input, self._config, **self._options)
        state = await self._graph.aget_state(self._config, subgraphs=True)
        self._next, self._nested = state.next, any(task.state for task in state.tasks)
        self._pauses = find_pauses(state, self._handler)
        self.pending = [record for pause in self._pauses for record in pause.records]
        for record in () if self.pending else self.recorder.open_records:
            if not record.is_background:
                self.recorder.start_call(record)  # A node may have run it as a plain function.
        return self._build_reply(values)

    def _build_reply(self, values: Any) -> Reply:
        is_state = isinstance(values, dict)
        state = {k: v for k, v in values.items() if k != "__interrupt__"} if is_state else {}
        messages = convert_to_messages(state.pop("messages", ()))
        keyed = {
            (message.id or index, message.text): message for index, message in enumerate(messages)
        }
        new = [message for key, message in keyed.items() if key not in self._reported]
        self._reported.update(keyed)
        responses = [message for message in new if isinstance(message, AIMessage)]
        texts = [text for message in responses for text in list_texts(message)]
        output = None
        if self.pending:
            texts += [p.value for p in self._pauses if p.is_question and isinstance(p.value, str)]
        elif "structured_response" in state and self._handler.output is not None:
            output = state["structured_response"]
        elif "messages" not in self._graph.channels or (self._is_workflow and state):
            output = state if is_state else values
        elif new and isinstance(new[-1], ToolMessage):  # A tool with `return_direct`.
            texts.append(str(new[-1].text))
        reasoning = [text for message in responses for text in list_reasoning(message)]
        blocks: list[Any] = [block for message in responses for block in message.content_blocks]
        reply = add_media_blocks(build_reply(texts, output, reasoning), blocks)
        sources = responses[-1:]
        # A node may copy the model's text into its own message, or into the state.
        last = self._handler.last_response
        if last and any(
            last.text.strip() in t for t in (*texts[-1:], *list_strings(to_json_value(output)))
        ):
            sources.append(last)
        return attrs.evolve(
            reply, cut_off=any(map(is_truncated, sources)), refused=any(map(is_refusal, sources))
        )

    def build_report(self, reply: Reply) -> Reply:
        """A node may call a model, and its tools, with a client that LangChain never sees."""
        reply = super().build_report(reply)
        if self._handler.has_model_run:
            return reply
        if not reply.tool_calls:
            return attrs.evolve(reply, tool_calls=None, usage=None)
        gap = Gap("tool_calls", "no LangChain model ran, so another client may have called tools")
        return attrs.evolve(reply, usage=None, gaps=(*reply.gaps, gap))


def _require_text_only(extras: Sized, destination: str) -> None:
    if len(extras):
        raise ServiceError(
            f"The turn has attachments or recorded history, which {destination} cannot hold. "
            "Send them in a message, or place them in the graph's input with input=."
        )


def _find_tools(graph: Any) -> dict[str, Any]:
    """Return the tools of the graph's `ToolNode`s, including its subgraphs', by name."""
    graphs = [*(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)), graph]
    nodes = [node.bound for each in graphs for node in getattr(each, "nodes", {}).values()]
    return {name: t for node in nodes for name, t in getattr(node, "tools_by_name", {}).items()}


def _as_state(value: object) -> dict[str, Any]:
    plain = to_json_value(value)
    return plain if isinstance(plain, dict) else {}
