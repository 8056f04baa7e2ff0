"""What one span means, under the GenAI, OpenInference and OpenLLMetry conventions."""

import math
import re
from enum import Enum, auto
from typing import Any

import attrs

from evalkit._utils.json_value import to_text
from evalkit.core.messages import UNPARSED_ARGUMENTS, Json, MessageReader
from evalkit.core.replies import Usage
from evalkit.core.tool_calls import CallStatus
from evalkit.traces.otlp import Span, SpanEvent
from evalkit.traces.parts import (
    CallRequest,
    CallResult,
    Part,
    SpanMessage,
    Text,
    Unreadable,
    get_first,
    parse_call_arguments,
    parse_content,
    parse_json,
    parse_message,
    parse_messages,
)
from evalkit.traces.tool_results import unwrap_text_blocks


class SpanKind(Enum):
    MODEL = auto()
    TOOL = auto()
    AGENT = auto()
    UNKNOWN = auto()  # It concerns a model or a tool, in a convention that is not listed here.
    OTHER = auto()


_KIND_KEYS = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "traceloop.span.kind",
    "llm.request.type",
)
_KINDS = {
    name: kind
    for kind, names in {
        SpanKind.MODEL: "chat generate_content text_completion completion llm",
        SpanKind.TOOL: "execute_tool tool",
        SpanKind.AGENT: "invoke_agent invoke_workflow agent",
        SpanKind.OTHER: "create_agent embeddings embedding retrieval retriever rerank reranker "
        "execute_task execute_event_loop_cycle task workflow chain guardrail evaluator prompt",
    }.items()
    for name in names.split()
}
_MODEL_KEYS = (
    "gen_ai.request.model",
    "gen_ai.output.messages",
    "gen_ai.usage.input_tokens",
    "llm.model_name",
    "request_data",
)
_is_model_key = re.compile(r"gen_ai\.(prompt|completion)\b|llm\.(input|output)_messages\.").match
_find_genai_term = re.compile(
    r"(?:^|[. _])(?:ai|llm|tools?|tool_?calls?|prompt|completion)(?:$|[. _])", re.IGNORECASE
).search
# Frameworks copy these to every span, including those of HTTP requests.
_CONTEXT_PREFIXES = ("gen_ai.conversation.", "gen_ai.agent.", "gen_ai.task.", "logfire.")
_CONVERSATION_KEYS = (
    "gen_ai.conversation.id",
    "session.id",
    *(
        f"traceloop.association.properties.{key}_id"
        for key in ("conversation", "session", "thread")
    ),
)
_INPUT_TOKEN_KEYS = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
    "gen_ai.aggregated_usage.input_tokens",
)
_OUTPUT_TOKEN_KEYS = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "gen_ai.aggregated_usage.output_tokens",
)
_COST_KEYS = ("gen_ai.usage.cost", "llm.cost.total", "operation.cost")
_ARGUMENT_KEYS = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "input.value",
    "traceloop.entity.input",
)
_RESULT_KEYS = (
    "gen_ai.tool.call.result",
    "tool_response",
    "output.value",
    "traceloop.entity.output",
    "gcp.vertex.agent.tool_response",
)
_match_message_event = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message").fullmatch
# OpenInference repeats the type of each list item in its keys: `0.message.tool_calls.0.tool_call`.
_ITEM_SEGMENTS = frozenset({"message", "tool_call", "message_content"})
_MAX_INDEX_DIGITS = 9


@attrs.define(eq=False)
class Step:
    """The content of a model, tool or agent span. What it does not record is `None`."""

    span: Span
    kind: SpanKind
    error: str | None = None
    inputs: list[SpanMessage] | None = None
    outputs: list[SpanMessage] | None = None
    system: str | None = None
    usage: Usage | None = None
    finish_reason: str | None = None
    response_id: str | None = None
    request: CallRequest | None = None
    result: CallResult | None = None
    is_deferred: bool = False

    def list_output_parts[P](self, part_type: type[P]) -> list[P]:
        return [part for message in self.outputs or () for part in message.select_parts(part_type)]


def get_conversation_id(span: Span) -> str | None:
    return str(get_first(span.attributes, *_CONVERSATION_KEYS) or "") or None


def classify_span(span: Span) -> SpanKind:
    attributes = span.attributes
    if names := [str(attributes[key]).lower() for key in _KIND_KEYS if key in attributes]:
        kinds = [_KINDS.get(name, SpanKind.UNKNOWN) for name in names]
        if attributes.get("gen_ai.tool.name") == "(merged tools)":  # ADK's summary of a batch.
            return SpanKind.OTHER
        return min(kinds, key=lambda kind: kind.value)
    if "gen_ai.tool.name" in attributes:
        return SpanKind.TOOL
    if "agent_name" in attributes:  # Pydantic AI, before it set an operation name.
        return SpanKind.AGENT
    if (
        any(key in attributes for key in _MODEL_KEYS)
        or any(map(_is_model_key, attributes))
        or any(event.name.startswith("gen_ai.") for event in span.events)
    ):
        return SpanKind.MODEL
    keys = (key for key in attributes if not key.startswith(_CONTEXT_PREFIXES))
    return SpanKind.UNKNOWN if any(map(_find_genai_term, keys)) else SpanKind.OTHER


def read_step(span: Span, kind: SpanKind) -> Step:
    step = Step(span, kind, get_span_error(span))
    attributes, events = _collect_fields(span)
    step.inputs, step.outputs = _read_messages(attributes, events)
    if kind is SpanKind.TOOL:
        _read_tool_span(step, attributes, events)
        return step
    instructions = SpanMessage(
        "system", parse_content(attributes.get("gen_ai.system_instructions"))
    )
    texts = [m.join_text() for m in [instructions, *(step.inputs or ())] if m.role == "system"]
    step.system = "\n\n".join(dict.fromkeys(filter(None, texts))) or None
    step.usage = _read_usage(attributes)
    step.response_id = str(attributes.get("gen_ai.response.id") or "") or None
    reasons = parse_json(
        get_first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason")
    )
    reasons = reasons if isinstance(reasons, list) else [reasons]
    reasons = [*reasons, *(message.finish_reason for message in step.outputs or ())]
    step.finish_reason = next(
        (str(each).rpartition(".")[2].lower() for each in reasons if each), None
    )
    raw_output = get_first(attributes, "output.value", "final_result")
    if kind is SpanKind.MODEL:
        _add_provider_calls(step, response := parse_json(raw_output))
        _restore_empty_arguments(step, response)
    elif step.outputs is None and isinstance(parse_json(raw_output), str):
        step.outputs = [SpanMessage("assistant", [Text(raw_output)])]
    return step


def get_span_error(span: Span) -> str | None:
    error_type = span.attributes.get("error.type")
    if span.error is None and not error_type:
        return None
    messages = (event.fields.get("exception.message") for event in span.events)
    return str(span.error or next(filter(None, messages), None) or error_type or "error")


def _collect_fields(span: Span) -> tuple[Json, list[SpanEvent]]:
    """Return the attributes, with those that were moved to events, and the message events."""
    attributes, events = dict(span.attributes), []
    embedded = parse_json(attributes.get("events"))  # Logfire and Pydantic AI's first format.
    embedded = embedded if isinstance(embedded, list) else []
    named = [SpanEvent(str(e.get("event.name")), e) for e in embedded if isinstance(e, dict)]
    for name, fields in [*span.events, *named]:
        if name == "gen_ai.choice" or _match_message_event(name):
            body = parse_json(get_first(fields, "body", "gen_ai.event.content"))
            events.append(SpanEvent(name, fields | body if isinstance(body, dict) else fields))
        elif name.startswith("gen_ai."):
            attributes = fields | attributes
    return attributes, events


def _read_messages(
    attributes: Json, events: list[SpanEvent]
) -> tuple[list[SpanMessage] | None, list[SpanMessage] | None]:
    inputs = (
        get_first(attributes, "gen_ai.input.messages", "gen_ai.prompt")
        or _unflatten_list(attributes, "llm.input_messages.")
        or _unflatten_list(attributes, "gen_ai.prompt.")
        or [
            {"role": role[1]} | fields
            for name, fields in events
            if (role := _match_message_event(name))
        ]
        or _get_json_field(attributes, "gcp.vertex.agent.llm_request", "contents")
        or _get_json_field(attributes, "request_data", "messages")
    )
    outputs = parse_messages(
        get_first(attributes, "gen_ai.output.messages", "gen_ai.completion")
        or _unflatten_list(attributes, "llm.output_messages.")
        or _unflatten_list(attributes, "gen_ai.completion.")
        or _get_json_field(attributes, "gcp.vertex.agent.llm_response", "content")
        or _get_json_field(attributes, "response_data", "message"),
        "assistant",
    )
    choices = [_parse_choice(fields) for name, fields in events if name == "gen_ai.choice"]
    return parse_messages(inputs, "user"), outputs or choices or None


def _parse_choice(fields: Json) -> SpanMessage:
    message = fields.get("message")
    parsed = parse_json(message)
    if isinstance(parsed, dict) and (parsed is message or parsed.get("role") == "assistant"):
        return parse_message(fields | parsed, "assistant")
    return parse_message(fields | {"content": message or fields.get("content")}, "assistant")


def _get_json_field(attributes: Json, key: str, field: str) -> Any:
    value = parse_json(attributes.get(key))
    return value.get(field) if isinstance(value, dict) else None


def _unflatten_list(attributes: Json, prefix: str) -> list[Any]:
    """Rebuild the list that was flattened to keys such as `PREFIX0.tool_calls.1.name`."""
    root: Json = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and key[len(prefix) :][:1].isdecimal():
            *path, leaf = [s for s in key[len(prefix) :].split(".") if s not in _ITEM_SEGMENTS]
            node = root
            for segment in path:
                if not isinstance(node.get(segment), dict):
                    node[segment] = {}
                node = node[segment]
            node.setdefault(leaf, value)
    items = _convert_indexes(root)
    return items if isinstance(items, list) else []


def _convert_indexes(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS for key in node):
        return [_convert_indexes(node[key]) for key in sorted(node, key=int)]
    return {key: _convert_indexes(value) for key, value in node.items()}


def _read_usage(attributes: Json) -> Usage | None:
    def get_amount(keys: tuple[str, ...]) -> float | None:
        try:
            amount = float(get_first(attributes, *keys))
        except TypeError, ValueError, OverflowError:
            return None
        return amount if 0 <= amount < math.inf else None

    counts = [get_amount(_INPUT_TOKEN_KEYS), get_amount(_OUTPUT_TOKEN_KEYS)]
    if not any(counts):  # Emitters write 0 if a stream had no usage.
        return None
    input_tokens, output_tokens = (None if count is None else int(count) for count in counts)
    return Usage(input_tokens, output_tokens, get_amount(_COST_KEYS))


def _add_provider_calls(step: Step, response: object) -> None:
    """Add the calls in the provider's response that the emitter omitted, such as a web search."""
    match response:
        case {"object": "response", "output": list(items)}:
            pass
        case {"type": "message", "role": "assistant", "content": list(blocks)}:
            items = [{"role": "assistant", "content": blocks}]
        case _:
            return
    reader = MessageReader()
    try:
        for item in items:
            reader.read_message(item)
    except LookupError, TypeError, AttributeError, ValueError:
        reader.add_unknown("an invalid item in", "output.value")
    requests = step.list_output_parts(CallRequest)
    known_ids, known_names = {each.id for each in requests}, {each.name for each in requests}
    parts: list[Part] = [Unreadable("a response item of an unknown type")] if reader.gaps else []
    if step.outputs is None:
        parts += [Text(text.content) for text in reader.texts]
    for call in reader.calls:
        if call.id not in known_ids and call.name not in known_names:
            parts.append(CallRequest(call.id, call.name, call.arguments))
        if call.status in (CallStatus.EXECUTED, CallStatus.FAILED):
            has_failed = call.status is CallStatus.FAILED
            parts.append(CallResult(call.id, call.name, call.result or "", has_failed))
    if parts:
        step.outputs = [*(step.outputs or ()), SpanMessage("assistant", parts)]


def _restore_empty_arguments(step: Step, response: object) -> None:
    """OpenInference omits empty arguments as it does hidden ones, but the response has them."""
    for message in step.outputs or ():
        for index, part in enumerate(message.parts):
            if not isinstance(part, CallRequest) or part.arguments is not None:
                continue
            if _has_empty_call(response, part):
                message.parts[index] = part._replace(arguments={})


def _has_empty_call(value: object, request: CallRequest) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list) and any(_has_empty_call(item, request) for item in value)
    if (value.get("id"), value.get("name")) == (request.id, request.name):
        return bool(get_first(value, "args", "input", "arguments") == {})
    return _has_empty_call(list(value.values()), request)


def _read_tool_span(step: Step, attributes: Json, events: list[SpanEvent]) -> None:
    name = get_first(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
    name = str(name or "").strip() or step.span.name.removeprefix("execute_tool").strip()
    call_id = get_first(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id")
    fields = {event.name: event.fields for event in events}
    arguments = get_first(attributes, *_ARGUMENT_KEYS)
    if arguments is None:
        arguments = get_first(fields.get("gen_ai.tool.message", {}), "content")
    if arguments is None:  # ADK writes "{}" if content is switched off.
        arguments = parse_json(attributes.get("gcp.vertex.agent.tool_call_args")) or None
    value = get_first(attributes, *_RESULT_KEYS)
    if value is None:
        value = get_first(fields.get("gen_ai.choice", {}), "message")
    # Strands records both as messages under the latest conventions.
    parts = [part for each in [*(step.inputs or ()), *(step.outputs or ())] for part in each.parts]
    for part in parts:
        if isinstance(part, CallRequest) and arguments is None:
            arguments = part.arguments
        elif isinstance(part, CallResult) and value is None:
            value = part.value
    result = _unwrap_result(value)
    call_id = str(call_id or result.id or "") or None
    has_failed = step.error is not None or attributes.get("gen_ai.tool.status") == "error"
    value = step.error if result.value is None else result.value
    step.request = CallRequest(call_id, name, _unwrap_arguments(arguments)) if name else None
    # LangChain reports a handled error as a success, so only its message's status shows it.
    is_status_reliable = "langchain" not in step.span.scope.lower()
    is_error = has_failed or (bool(result.is_error) if is_status_reliable else result.is_error)
    step.result = CallResult(call_id, name, value, is_error)
    step.is_deferred = "pydantic_ai.tool.deferral.name" in attributes
    step.inputs = step.outputs = None


def _unwrap_arguments(value: object) -> Json | None:
    """Remove the wrappers in which instrumentation records a Python call."""
    match arguments := parse_call_arguments(value):
        case {"input_str": _, "inputs": dict(inputs)} | {"args": [], "kwargs": dict(inputs)}:
            return inputs
        case {"input_str": _} | {"args": list(), "kwargs": dict()}:
            return {UNPARSED_ARGUMENTS: to_text(value)}
    return arguments


def _unwrap_result(value: object) -> CallResult:
    """Remove LangChain's and MCP's wrappers, which have the call's id and error flag."""
    match parsed := parse_json(value):
        case {"output": output, "kwargs": dict()}:
            return _unwrap_result(output)
        case (
            {"type": "tool", "data": dict(message)}
            | {"lc": 1, "kwargs": {"tool_call_id": _} as message}
            | ({"type": "tool", "tool_call_id": _} as message)
        ):
            content, has_failed = message.get("content"), message.get("status") == "error"
            return CallResult(message.get("tool_call_id"), None, content, has_failed)
        case {"content": list(blocks), "isError": is_error}:
            return CallResult(None, None, unwrap_text_blocks(blocks), bool(is_error))
    text = unwrap_text_blocks(parsed)
    return CallResult(None, None, text if isinstance(text, str) else value)
