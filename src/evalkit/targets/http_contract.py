"""The JSON that an HTTP target sends and expects by default."""

import re
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.validation import format_short_repr, require_count, require_type
from evalkit.core.attachments import Attachment
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.messages import parse_arguments
from evalkit.core.progress import get_turn_progress
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import Message, Turn
from evalkit.http.responses import (
    SHAPE_ERRORS,
    HttpResponse,
    InvalidJson,
    RequestFailure,
    extract_error_text,
)

_ANSWER_KEYS = ("text", "tool_calls", "delegations", "output", "attachments")
# The contract's keys are the constructor arguments of Reply and ToolCall, and a few synonyms.
_REPLY_FIELDS = frozenset(field.alias for field in attrs.fields(Reply))
_CALL_FIELDS = frozenset(field.alias for field in attrs.fields(ToolCall))
_CALL_ERROR_KEYS = ("error", "is_error", "isError")
_REPLY_KEYS = _REPLY_FIELDS | {"error"}
_CALL_KEYS = _CALL_FIELDS | {"type", *_CALL_ERROR_KEYS}
# The constructors accept more types than the contract does, such as a str for a list.
_JSON_TYPES: Mapping[str, type] = frozendict(
    dict.fromkeys(("tool_calls", "delegations", "interim", "gaps", "attachments"), list),
    usage=dict,
    refused=bool,
    cut_off=bool,
)
_SENT_CALL_FIELDS = ("id", "name", "arguments", "status", "result")
_FIX = "Follow the default contract, or pass a response= function that reads this shape."


def write_turn(turn: Turn, world: object) -> dict[str, Any]:
    conversation = turn.conversation
    return {
        "text": turn.text,
        "sender": turn.sender,
        "addressed": turn.addressed,
        "conversation": {
            "id": conversation.id,
            "kind": conversation.kind.value,
            "participants": conversation.participants,
        },
        "history": [_write_message(message) for message in turn.history],
        "input": turn.input,
        "approvals": [
            {"call": _write_call(item.call), "approved": item.approved, "reason": item.reason}
            for item in turn.approvals
        ],
        "world": world,
        **_write_attachments(turn.attachments),
        **({"mcp_url": turn.tools.mcp_url} if turn.tools.specs else {}),
    }


def _write_message(message: Message) -> dict[str, Any]:
    data: dict[str, Any] = {"role": message.role, "sender": message.sender, "text": message.text}
    if message.reply is not None and message.reply.tool_calls:
        data["tool_calls"] = [_write_call(call) for call in message.reply.tool_calls]
    return data | _write_attachments(message.attachments)


def _write_attachments(attachments: tuple[Attachment, ...]) -> dict[str, Any]:
    items = [{"media_type": item.media_type, "data": item.to_base64()} for item in attachments]
    return {"attachments": items} if items else {}


def _write_call(call: ToolCall) -> dict[str, Any]:
    return {name: getattr(call, name) for name in _SENT_CALL_FIELDS}


def read_reply(response: HttpResponse) -> Reply | None:
    """Parse the default contract. A missing or null field is uncaptured; 204 is no reply."""
    if response.status_code == 204:
        return None
    if response.is_stream:
        raise RequestFailure(
            "sent an event stream", fix="Pass a response= function that reads .events()."
        )
    try:
        body = response.json()
    except InvalidJson as failure:
        failure.fix = _FIX
        raise
    if body is None:
        return None
    if isinstance(body, dict) and body.get("error"):
        _record_calls(body)
        raise RequestFailure("reported an error", extract_error_text(body))
    try:
        return _parse_reply(body)
    except SHAPE_ERRORS as error:
        _record_calls(body)
        detail = f"{error} Got {response.text}"
        raise RequestFailure(
            "sent a reply that does not match the contract", detail, _FIX
        ) from None


def _record_calls(body: object) -> None:
    """Record the valid calls in a body that makes the trial errored."""
    calls = body.get("tool_calls") if isinstance(body, dict) else None
    for index, call in enumerate(calls if isinstance(calls, list) else ()):
        with suppress(*SHAPE_ERRORS):
            get_turn_progress().record_call(index, _parse_call(call))


def _parse_reply(body: Any) -> Reply | None:
    if not isinstance(body, dict) or body.keys().isdisjoint(_ANSWER_KEYS):
        raise ConfigError(f"It must be an object with one of {', '.join(_ANSWER_KEYS)}.")
    fields = {key: value for key, value in body.items() if value is not None}
    for key in fields.keys() & _JSON_TYPES:
        require_type(key, fields[key], _JSON_TYPES[key])
    gaps = [*map(_read_gap, fields.get("gaps", ())), *_find_reply_gaps(fields, _REPLY_KEYS)]
    if not gaps and fields.keys().isdisjoint((*_ANSWER_KEYS, "interim")):
        return None
    arguments = {key: fields[key] for key in fields.keys() & _REPLY_FIELDS}
    if "tool_calls" in fields:
        arguments["tool_calls"] = [*map(_parse_call, fields["tool_calls"])]
        gaps += [gap for call in fields["tool_calls"] for gap in _find_call_gaps(call, _CALL_KEYS)]
    arguments["attachments"], attachment_gaps = _read_attachments(fields.get("attachments", ()))
    gaps += attachment_gaps
    if "usage" in fields:
        arguments["usage"], usage_gaps = _read_usage(fields["usage"])
        gaps += usage_gaps
    if not isinstance(fields.get("reasoning", ""), str):
        del arguments["reasoning"]
    if _is_truncated(fields):
        arguments["cut_off"] = True
    arguments |= {"gaps": gaps, "output": to_json_value(fields.get("output"))}
    return Reply(**arguments)


def _read_gap(data: object) -> Gap:
    gap: Any = require_type("Each of gaps", data, dict, 'Send {"kind": ..., "reason": ...}.')
    return Gap(gap.get("kind"), gap.get("reason"))


def _read_attachments(items: list[Any]) -> tuple[list[Attachment], list[Gap]]:
    """An item without `data`, such as a link or a card, is not fetched, and is a gap."""
    attachments = [
        Attachment.from_base64(
            item["data"], media_type=item.get("media_type"), name=item.get("name")
        )
        for item in items
        if isinstance(item, dict) and isinstance(item.get("data"), str)
    ]
    is_complete = len(attachments) == len(items)
    return attachments, [] if is_complete else [_create_gap(EvidenceKind.TEXT, "attachments")]


def _read_usage(counts: dict[str, Any]) -> tuple[Usage, list[Gap]]:
    usage = Usage(counts.get("input_tokens"), counts.get("output_tokens"), counts.get("cost"))
    if usage.total_tokens is None:
        return usage, []
    if counts.get("total_tokens") is not None:
        total = require_count("usage.total_tokens", counts["total_tokens"], minimum=0)
        output_tokens = counts["output_tokens"] + max(0, total - usage.total_tokens)
        return attrs.evolve(usage, output_tokens=output_tokens), []
    return usage, [
        Gap(
            "usage",
            f"the service sent usage[{format_short_repr(key)}], "
            "and no total_tokens that includes it",
        )
        for key, value in counts.items()
        if value and key.lower().endswith("tokens") and key not in ("input_tokens", "output_tokens")
    ]


def _parse_call(data: object) -> ToolCall:
    call: Any = require_type("Each of tool_calls", data, dict)
    unread_keys = [key for key in call.keys() - _CALL_KEYS if call[key] is not None]
    if call.get("arguments") is None and unread_keys:
        # They would be read as empty, and pass any check that forbids an argument.
        raise ConfigError(
            f"There is no 'arguments', but there is {format_short_repr(min(unread_keys))}."
        )
    fields = {key: call[key] for key in call.keys() & _CALL_FIELDS if call[key] is not None}
    for key in fields.keys() & {"arguments", "raw_arguments"}:
        fields[key] = parse_arguments(fields[key])
    if "batch" in fields:
        require_count("A call's batch", fields["batch"], minimum=0)
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    has_failed = any(map(call.get, _CALL_ERROR_KEYS))
    fields["status"] = call.get("status") or ("failed" if has_failed else "executed")
    fields.setdefault("result", call.get("error"))
    return ToolCall(fields.pop("name", None), **fields)


_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONTENT_WORDS = {
    EvidenceKind.TEXT: re.compile(
        r"(text|message|msg|content|response|answer|completion|choice|output|result|part|block"
        r"|chunk|card|attachment|refusal|error)s?|reply|replies|body|html|markdown|speech"
    ),
    EvidenceKind.TOOL_CALLS: re.compile(r"(call|action|step|event|invocation|use|item)s?|children"),
    EvidenceKind.DELEGATIONS: re.compile(r"(delegation|handoff|transfer)s?"),
}
# Keys, in snake case, whose scalar values identify or time the response.
_ENVELOPE_KEY = re.compile(
    r"((request|response|message|trace|span|run|session|thread|conversation|correlation)_)?id"
    r"|model|role|version|timestamp|created|latency|duration|\w+_(at|ms|seconds)"
    r"|ok|success|done|truncated|finish_reason|stop_reason"
)
_SUCCESS_STATUSES = ("ok", "success", "completed", "done", 200)
_METADATA_KEYS = ("metadata", "meta")
_STOP_KEYS = ("finish_reason", "stop_reason")
_TRUNCATION_REASONS = ("length", "max_tokens", "max_output_tokens")


def _find_reply_gaps(body: dict[str, Any], known_keys: Set[str]) -> list[Gap]:
    """Return a gap for each unread key of `body` that may hold evidence.

    Raises:
        ConfigError: `body` has no text, and another key holds what may be the answer.
    """
    text = body.get("text")
    is_blank = text is None or (isinstance(text, str) and not text.strip())
    gaps = []
    for key, value in _find_unread_fields(body, known_keys).items():
        kind = _classify_key(key, value)
        if (text is None and key not in _METADATA_KEYS) or (is_blank and kind is EvidenceKind.TEXT):
            raise ConfigError(f"There is no 'text', but there is {format_short_repr(key)}.")
        if is_blank:
            gaps.append(_create_gap(EvidenceKind.TEXT, key))
        if kind is not None and value != text:
            gaps.append(_create_gap(kind, key))
    return gaps


def _find_call_gaps(call: dict[str, Any], known_keys: Set[str]) -> list[Gap]:
    """Return a gap for each unread key of `call` that may hold nested calls."""
    return [
        _create_gap(EvidenceKind.TOOL_CALLS, key)
        for key, value in _find_unread_fields(call, known_keys).items()
        if _classify_key(key, value) is EvidenceKind.TOOL_CALLS
    ]


def _is_truncated(body: dict[str, Any]) -> bool:
    """Return whether `body` passes on a provider's signal for the token limit."""
    reasons = (str(body.get(key)).lower() for key in _STOP_KEYS)
    return body.get("truncated") is True or any(r in _TRUNCATION_REASONS for r in reasons)


def _find_unread_fields(data: dict[str, Any], known_keys: Set[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in data.items()
        if key not in known_keys
        and value not in (None, "", [], {})
        and not _is_envelope(key, value)
    }


def _is_envelope(key: str, value: object) -> bool:
    if key == "status":
        return value in _SUCCESS_STATUSES
    is_scalar = not isinstance(value, (list, dict))
    return is_scalar and bool(_ENVELOPE_KEY.fullmatch("_".join(_WORD.findall(key)).lower()))


def _classify_key(key: str, value: object) -> EvidenceKind | None:
    word = _get_last_word(key)
    kind = next((kind for kind, words in _CONTENT_WORDS.items() if words.fullmatch(word)), None)
    is_counter = kind is not EvidenceKind.TEXT and isinstance(value, (int, float))
    return None if is_counter else kind


def _get_last_word(key: str) -> str:
    words: list[str] = _WORD.findall(key)
    return words[-1].lower() if words else ""


def _create_gap(kind: EvidenceKind, key: str) -> Gap:
    reason = f"the service sent {format_short_repr(key)}, which the default contract does not read"
    return Gap(kind, f"{reason}; pass a response= function")
