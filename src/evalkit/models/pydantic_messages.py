"""Conversion between evalkit's messages and Pydantic AI's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic_ai import messages as native

from evalkit.core.attachments import Attachment
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.models.protocol import format_tool_result
from evalkit.models.request import ModelMessage

_OUTCOMES: dict[CallStatus, Any] = {CallStatus.FAILED: "failed", CallStatus.DENIED: "denied"}


def write_user_content(text: str, attachments: Iterable[Attachment]) -> str | list[Any]:
    files = [*map(_write_file, attachments)]
    return [*filter(None, [text]), *files] if files else text


def write_messages(messages: Iterable[ModelMessage]) -> list[native.ModelMessage]:
    """Return responses, and one request for the parts between each two of them."""
    items = [item for message in messages for item in _write_items(message)]
    converted: list[native.ModelMessage] = []
    for is_response, group in groupby(items, lambda item: isinstance(item, native.ModelResponse)):
        run = list(group)
        converted += run if is_response else [native.ModelRequest(run)]
    return converted


def list_texts(response: Any) -> list[str]:
    """Return the response's text, split where Responses' commentary ends."""
    parts = [part for part in response.parts if part.part_kind in ("text", "speech")]
    phases = groupby(parts, lambda part: (part.provider_details or {}).get("phase"))
    return [
        "".join(part.content if part.part_kind == "text" else part.transcript or "" for part in run)
        for _, run in phases
    ]


def list_attachments(response: Any) -> list[Attachment]:
    files = [part.content for part in response.parts if part.part_kind == "file"]
    files += [part.audio for part in response.parts if part.part_kind == "speech" and part.audio]
    return [Attachment(file.data, media_type=file.media_type) for file in files]


def _write_file(attachment: Attachment) -> native.BinaryContent:
    return native.BinaryContent(attachment.read_bytes(), media_type=attachment.media_type)


def _write_items(message: ModelMessage) -> Iterator[Any]:
    if message.role == "system":
        yield native.SystemPromptPart(message.content)
    elif message.role == "user":
        yield native.UserPromptPart(write_user_content(message.content, message.attachments))
    else:
        yield _write_response(message)
        for call in message.tool_calls:
            outcome = _OUTCOMES.get(call.status, "success")
            result = format_tool_result(call)
            yield native.ToolReturnPart(call.name, result, call.id or "", outcome=outcome)


def _write_response(message: ModelMessage) -> native.ModelResponse:
    if not isinstance(response := message.native, native.ModelResponse):
        parts: list[Any] = [native.TextPart(message.content)] if message.content else []
        parts += [native.FilePart(_write_file(item)) for item in message.attachments]
        parts += [native.ToolCallPart(c.name, c.arguments, c.id or "") for c in message.tool_calls]
        return native.ModelResponse(parts)
    # The original parts have the signatures that a provider requires, but may repeat an id.
    calls: Iterator[ToolCall] = iter(message.tool_calls)
    parts = [
        replace(part, tool_call_id=next(calls).id or "")
        if isinstance(part, native.ToolCallPart)
        else part
        for part in response.parts
    ]
    return replace(response, parts=parts)
