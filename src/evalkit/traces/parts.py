"""The messages inside spans, in one form for all conventions.

Emitters copy their provider's content blocks into the conventions' fields, so a block is recognized
by its own shape, whichever attribute contains it.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from evalkit._utils.json_value import to_text
from evalkit._utils.validation import format_short_repr
from evalkit.core import message_types
from evalkit.core.media_blocks import MEDIA_BLOCKS
from evalkit.core.messages import UNPARSED_ARGUMENTS, Json, parse_arguments
from evalkit.traces.tool_results import is_text_block, unwrap_text_blocks

# OpenInference's placeholder for content that is switched off.
REDACTED = "__REDACTED__"

_ROLES = {"model": "assistant", "ai": "assistant", "human": "user", "developer": "system"}
_REASONING_TYPES = frozenset({"reasoning", "thinking", "redacted_thinking", "reasoningContent"})
_CALL_TYPES = frozenset({"tool_call", "function_call", "function", *message_types.CALL_BLOCKS})
_RESULT_TYPES = frozenset({"tool_call_response", "tool_result", "function_call_output"})
# Bedrock and Gemini name a block's type by the key that contains its fields.
_WRAPPER_TYPES = {
    "toolUse": "tool_call",
    "function_call": "tool_call",
    "functionCall": "tool_call",
    "toolResult": "tool_result",
    "function_response": "tool_result",
    "functionResponse": "tool_result",
    "reasoningContent": "reasoning",
}
_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")


class Text(NamedTuple):
    """Text for the user or from the user. `content` is `None` if it was not recorded."""

    content: str | None


class Reasoning(NamedTuple):
    content: str


class CallRequest(NamedTuple):
    """A model's request for a tool. `arguments` is `None` if they were not recorded."""

    id: str | None
    name: str
    arguments: Json | None


class CallResult(NamedTuple):
    """A tool's result. `value` and `is_error` are `None` if they were not recorded."""

    id: str | None
    name: str | None
    value: Any
    is_error: bool | None = None


class Unreadable(NamedTuple):
    """A part that is neither text nor a known form of call. It may be either."""

    description: str


class Media(NamedTuple):
    type_name: str


type Part = Text | Reasoning | CallRequest | CallResult | Media | Unreadable


class SpanMessage(NamedTuple):
    role: str
    parts: list[Part]
    finish_reason: str | None = None

    def select_parts[P](self, part_type: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, part_type)]

    def join_text(self) -> str:
        return "".join(part.content or "" for part in self.select_parts(Text))

    @property
    def is_user_input(self) -> bool:
        """Whether the user wrote it. Several APIs also give tool results the role `user`."""
        return self.role == "user" and not self.select_parts(CallResult)


def parse_json(value: Any) -> Any:
    """Return the object or array in JSON text, and any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def get_first(fields: Json, *keys: str) -> Any:
    """Return the value of the first of `keys` that was recorded, or `None`."""
    for key in keys:
        if (value := fields.get(key)) is not None and value != REDACTED:
            return value
    return None


def parse_messages(value: object, default_role: str) -> list[SpanMessage] | None:
    """Parse a list of messages or its JSON text. Return `None` if there is none."""
    messages = parse_json(value)
    if not messages or messages == REDACTED:
        return None
    items = messages if isinstance(messages, list) else [messages]
    return [parse_message(parse_json(item), default_role) for item in items]


def parse_message(message: object, default_role: str) -> SpanMessage:
    if not isinstance(message, dict):
        description = f"messages that are truncated or not JSON: {format_short_repr(message)}"
        return SpanMessage(default_role, [Unreadable(description)])
    role = str(get_first(message, "role") or default_role).lower()
    role = _ROLES.get(role, role)
    content = get_first(message, "parts", "contents", "content")
    if role in _REASONING_TYPES:
        return SpanMessage("assistant", [Reasoning(to_text(content or ""))])
    parts = parse_content(content)
    is_result = role in ("tool", "function") or (role == "user" and message.get("tool_call_id"))
    if is_result and not any(isinstance(part, CallResult) for part in parts):
        is_text = parts and all(isinstance(part, Text) and part.content for part in parts)
        value = SpanMessage(role, parts).join_text() if is_text else content
        parts = [_parse_result(message | {"response": value})]
    calls = parse_json(message.get("tool_calls")) or []
    # Some emitters list a call both among the content blocks and under `tool_calls`.
    block_keys = {part[:2] for part in parts if isinstance(part, CallRequest)}
    requests = map(_parse_call, calls if isinstance(calls, list) else [calls])
    parts += [request for request in requests if request[:2] not in block_keys]
    if legacy_call := message.get("function_call"):
        parts.append(_parse_call(parse_json(legacy_call)))
    elif name := message.get("function_call_name"):
        arguments = message.get("function_call_arguments_json")
        parts.append(_parse_call({"name": name, "arguments": arguments}))
    if refusal := get_first(message, "refusal"):
        parts.append(Text(to_text(refusal)))
    finish_reason = message.get("finish_reason")
    return SpanMessage(role, parts or [Text(None)], str(finish_reason) if finish_reason else None)


def parse_content(content: object) -> list[Part]:
    """Parse text, a list of blocks, or the JSON text of such a list."""
    if isinstance(content, str):
        blocks = parse_json(content)
        if not (isinstance(blocks, list) and any(map(_is_known_block, blocks))):
            return [Text(content)]  # It may be an answer in JSON.
        content = blocks
    if content is None:
        return []
    blocks = content if isinstance(content, list) else [content]
    return [part for block in blocks if (part := _parse_block(block)) is not None]


def _is_known_block(block: object) -> bool:
    if not isinstance(block, dict):
        return False
    if str(block.get("type")) in message_types.TEXT_BLOCKS or "text" in block:
        return is_text_block(block) or block.keys() == {"type", "content"}
    return isinstance(_parse_block(block), (CallRequest, CallResult))


def _parse_block(block: object) -> Part | None:
    if not isinstance(block, dict):
        return Text(block) if isinstance(block, str) else Unreadable("an empty content block")
    kind, block = _get_block_type(block)
    if kind in _REASONING_TYPES or block.get("thought") is True:
        return Reasoning(to_text(get_first(block, "content", "thinking", "text") or ""))
    if kind in message_types.TEXT_BLOCKS or kind == "refusal":
        text = get_first(block, "content", "text", "refusal")
        return Text(None if text is None else to_text(text))
    if kind in _CALL_TYPES or kind == "server_tool_call":
        return _parse_call(block)
    if kind in _RESULT_TYPES or kind.endswith(("_tool_result", "_tool_call_response")):
        return _parse_result(block)
    if kind in MEDIA_BLOCKS:
        return Media(kind)
    if kind in message_types.METADATA_TYPES or kind == "cachePoint":
        return None
    return Unreadable(f"a content block of type {format_short_repr(kind)}")


def _get_block_type(block: Json) -> tuple[str, Json]:
    if kind := block.get("type"):
        return str(kind), block
    for key, kind in _WRAPPER_TYPES.items():
        if isinstance(block.get(key), dict):
            return kind, block[key]
    keys = [key for key, value in block.items() if value is not None]
    return ("text" if "text" in keys else next(iter(keys), "")), block


def _get_id(block: Json) -> str | None:
    return str(get_first(block, *_ID_KEYS) or "") or None


def _parse_call(block: object) -> CallRequest | Unreadable:
    if isinstance(block, dict):
        function = block.get("function")
        fields = block | function if isinstance(function, dict) else block
        if isinstance(name := get_first(fields, "name"), str) and name.strip():
            arguments = get_first(fields, "arguments", "input", "args", "server_tool_call")
            return CallRequest(_get_id(block), name, parse_call_arguments(arguments))
    return Unreadable("a tool call with no name")


def parse_call_arguments(arguments: object) -> Json | None:
    if arguments is None:
        return None
    parsed = parse_arguments(arguments)
    if UNPARSED_ARGUMENTS in parsed and isinstance(arguments, str) and arguments.startswith('"{'):
        with suppress(ValueError):  # The emitter serialized the provider's JSON text again.
            return parse_arguments(json.loads(arguments))
    return parsed


def _parse_result(block: Json) -> CallResult:
    value = get_first(block, "response", "result", "content", "output", "server_tool_call_response")
    is_error = block.get("is_error")
    if block.get("status") in ("success", "error"):
        is_error = block["status"] == "error"
    elif is_error is None and "tool_use_id" in block:  # Anthropic omits the flag on success.
        is_error = False
    name = block.get("name")
    return CallResult(
        _get_id(block),
        name if isinstance(name, str) else None,
        unwrap_text_blocks(value),
        None if is_error is None else bool(is_error),
    )
