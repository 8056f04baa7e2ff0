"""OpenAI's chat completions, and the dialects of the compatible servers."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from evalkit._utils.json_value import to_text
from evalkit.core.tool_calls import ToolCall
from evalkit.http.responses import RequestFailure, parse_json
from evalkit.models.content import write_chat_content
from evalkit.models.protocol import (
    DONE,
    KEEPALIVE_EVENTS,
    Completion,
    Json,
    build_openai_format,
    create_incomplete_stream_error,
    format_tool_result,
    get_native_items,
    raise_for_error,
    serialize_arguments,
)
from evalkit.models.request import ModelMessage, ModelRequest
from evalkit.models.usage import read_chat_usage

PATH = "/chat/completions"
HEADERS: dict[str, str] = {}

# DeepSeek, OpenRouter and Gemini reject a tool result whose call lacks its reasoning.
_REASONING_FIELDS = ("reasoning_content", "reasoning_details", "extra_content")
_FAILURE_REASONS = ("error", "insufficient_system_resource", "abort")


def build_body(request: ModelRequest) -> Json:
    body: Json = {
        "messages": [item for message in request.messages for item in _write_message(message)]
    }
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool.to_dict()} for tool in request.tools]
    if request.schema is not None:
        schema = build_openai_format(request.schema)
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def _write_message(message: ModelMessage) -> Iterator[Json]:
    # The native items are the message itself, and then its calls.
    items = get_native_items(message)
    reasoning_fields = _get_reasoning_fields(items[0][0]) if items else {}
    calls = message.tool_calls
    if not calls:
        yield {"role": message.role, "content": write_chat_content(message), **reasoning_fields}
        return
    originals = {call.id: item for item, call in items if call}
    tool_calls = [_write_call(call, originals.get(call.id, {})) for call in calls]
    content = message.content or None
    yield {"role": "assistant", "content": content, "tool_calls": tool_calls, **reasoning_fields}
    for call in calls:
        yield {"role": "tool", "tool_call_id": call.id, "content": format_tool_result(call)}


def _write_call(call: ToolCall, original: Json) -> Json:
    if original.get("custom"):
        return {"id": call.id, "type": "custom", "custom": original["custom"]}
    function = {"name": call.name, "arguments": serialize_arguments(call)}
    return {
        "id": call.id,
        "type": "function",
        "function": function,
        **_get_reasoning_fields(original),
    }


def _get_reasoning_fields(original: Json) -> Json:
    return {key: original[key] for key in _REASONING_FIELDS if original.get(key)}


def parse_body(body: Json) -> Completion:
    choice = raise_for_error(body["choices"][0])
    finish_reason = choice.get("finish_reason")
    if finish_reason in _FAILURE_REASONS:
        raise RequestFailure("aborted its answer", finish_reason, is_transient=True)
    message = {**choice["message"], "role": "assistant", "type": "message"}
    native = [message, *(message.get("tool_calls") or ())]
    return Completion([message], native, finish_reason, read_chat_usage(body))


def assemble_stream(events: Iterable[Json], unknown_types: list[object]) -> Json:
    streamed_message = _StreamedMessage()
    finish_reason = usage = tier = None
    is_done = False
    for event in events:
        is_done = event is DONE
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or usage
        tier = event.get("service_tier") or tier
        kind = event.get("type") or event.get("object")
        is_chunk = event.keys() & {"choices", "usage"} or kind == "chat.completion.chunk"
        if event and not (is_chunk or is_done or kind in KEEPALIVE_EVENTS):
            unknown_types.append(kind)
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                streamed_message.add_delta(
                    raise_for_error(choice).get("delta", choice.get("message")) or {}
                )
                finish_reason = choice.get("finish_reason") or finish_reason
    message = streamed_message.build()
    if not finish_reason and not (is_done and (message["content"] or message["tool_calls"])):
        raise create_incomplete_stream_error()
    choices = [{"message": message, "finish_reason": finish_reason}]
    return {"choices": choices, "usage": usage, "service_tier": tier}


@attrs.define
class _StreamedCall:
    """`repeats_name` is set once the server has named the tool in the middle of its arguments."""

    fields: Json = attrs.Factory(dict)
    name: str | None = None
    arguments: list[str] = attrs.Factory(list)
    repeats_name: bool = False
    # The call before this one, if it was empty and may have been only this one's header.
    header: _StreamedCall | None = None
    is_header: bool = False

    def build(self) -> Json:
        text = "".join(self.arguments)
        if "custom" in self.fields:
            return self.fields | {"custom": {"name": self.name, "input": text}}
        if self.name is None:
            return self.fields
        return self.fields | {"function": {"name": self.name, "arguments": text}}

    def is_ended_by(self, name: str, arguments: str, call_id: str | None) -> bool:
        """Return whether a delta with `name`, and with no new index or id, starts another call."""
        if name != self.name:
            return True
        if not self.arguments:
            return not (call_id or self.fields.get("id"))
        if not arguments and (call_id or self.repeats_name):
            return False
        return _is_complete_json(self.arguments)


class _StreamedMessage:
    def __init__(self) -> None:
        self._content: list[Json] = []
        self._audio: list[bytes] = []
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._other_fields: Json = {}
        self._executed_tools: dict[object, Json] = {}
        self._details: list[Json] = []
        self._calls: list[_StreamedCall] = []
        self._by_index: dict[object, _StreamedCall] = {}
        self._by_id: dict[tuple[object, object], _StreamedCall] = {}

    def add_delta(self, delta: Json) -> None:
        for key, value in delta.items():
            if not value:
                continue
            if key == "content":
                self._content += [{"text": value}] if isinstance(value, str) else value
            elif key in ("reasoning", "reasoning_content", "refusal"):
                self._texts[key].append(value)
            elif key == "audio":
                self._content.append({"text": value.get("transcript") or ""})
                self._audio.append(b64decode(value.get("data") or ""))
            elif key == "reasoning_details":
                for detail in value:
                    self._add_detail(detail)
            elif key in ("tool_calls", "function_call"):
                for call_delta in value if key == "tool_calls" else [{"function": value}]:
                    self._add_call_delta(call_delta)
            elif key == "executed_tools":  # Groq sends each twice: without its output, then with.
                self._executed_tools |= {tool.get("index", id(tool)): tool for tool in value}
            else:
                earlier = self._other_fields.get(key, []) if key == "images" else None
                self._other_fields[key] = value if earlier is None else earlier + value

    def _add_call_delta(self, delta: Json) -> None:
        function = delta.get("function") or delta.get("custom") or {}
        name = function.get("name")
        arguments = to_text(function.get("arguments") or function.get("input") or "")
        call = self._select_call(delta, name, arguments)
        if name and call.arguments:
            call.repeats_name = True
            if call.header:
                call.header.is_header = True
        call.name = call.name or name
        if arguments:
            call.arguments.append(arguments)
        call.fields = {key: value for key, value in delta.items() if value} | call.fields

    def _select_call(self, delta: Json, name: str | None, arguments: str) -> _StreamedCall:
        # Some servers give every call index 0, or none, so a new id or name starts a new call.
        index, call_id = delta.get("index"), delta.get("id")
        call, header = self._by_index.get(index), None
        if call and call_id and call.fields.get("id"):
            call = self._by_id.get((index, call_id))
        if call and name and call.name and call.is_ended_by(name, arguments, call_id):
            header = call if name == call.name and not call.arguments else None
            call = None
        if call is None:
            call = _StreamedCall(header=header)
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = self._by_id[index, call_id] = call
        return call

    def _add_detail(self, detail: Json) -> None:
        last: Any = self._details[-1] if self._details else {}
        if not last.get("type") == detail.get("type") == "reasoning.text" or last.get("signature"):
            self._details.append(last := {"text": []} if "text" in detail else {})
        last.update({key: value for key, value in detail.items() if key != "text"})
        if detail.get("text"):
            last.setdefault("text", []).append(detail["text"])

    def build(self) -> Json:
        return {
            **self._other_fields,
            **{key: "".join(fragments) for key, fragments in self._texts.items()},
            "content": self._content,
            "audio": {"data": b64encode(b"".join(self._audio)).decode()},
            "executed_tools": list(self._executed_tools.values()),
            "reasoning_details": [
                {**detail, "text": "".join(detail["text"])} if "text" in detail else detail
                for detail in self._details
            ],
            "tool_calls": [call.build() for call in self._calls if not call.is_header],
        }


def _is_complete_json(arguments: list[str]) -> bool:
    if not arguments or not arguments[-1].rstrip().endswith("}"):
        return False
    try:
        parse_json("".join(arguments))
    except RequestFailure:
        return False
    return True
