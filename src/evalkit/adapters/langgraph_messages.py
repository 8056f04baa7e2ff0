"""Reading LangChain's messages: their calls, text and stop reasons."""

import re
import uuid
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.types import Command

from evalkit.adapters.recorder import CallRecord, CallRequest, ToolCallRecorder
from evalkit.core.attachments import Attachment
from evalkit.core.tool_calls import CallStatus
from evalkit.models.protocol import format_tool_result
from evalkit.models.request import ModelMessage

# Blocks that are no call, or whose call is also in `AIMessage.tool_calls`.
_CONTENT_BLOCKS = frozenset(
    {
        *("text", "text-plain", "refusal", "audio", "file", "image", "image_url", "video"),
        *("reasoning", "reasoning_content", "thinking", "redacted_thinking", "compaction"),
        *("container_upload", "guard_content", "cache_point"),
        *("tool_call", "tool_call_chunk", "invalid_tool_call", "input_json_delta"),
    }
)
_STOP_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
# Merging streamed chunks can repeat a reason.
_COMPLETE = re.compile(
    r"(stop(_sequence)?|end_turn|completed?|eos(_token)?|tool_(calls?|use)|function_call)+"
)
_REFUSAL = re.compile(
    r"refusal|content_filter.*|guardrail_intervened|(image_)?safety|recitation|blocklist"
    r"|prohibited_content|spii"
)


def write_messages(messages: Iterable[ModelMessage]) -> Iterator[BaseMessage]:
    """Yield LangChain's messages. Each has an id, by which it is recognized in the state."""
    for message in messages:
        content, message_id = write_content(message.content, message.attachments), uuid.uuid4().hex
        if message.role == "user":
            yield HumanMessage(content, id=message_id)
            continue
        calls = [{"name": c.name, "args": c.arguments, "id": c.id} for c in message.tool_calls]
        yield AIMessage(content, tool_calls=calls, id=message_id)
        for call in message.tool_calls:
            status = "success" if call.status is CallStatus.EXECUTED else "error"
            yield ToolMessage(
                format_tool_result(call),
                tool_call_id=call.id,
                name=call.name,
                status=status,
                id=uuid.uuid4().hex,
            )


def write_content(text: str, attachments: tuple[Attachment, ...]) -> Any:
    """Return `text` alone, or with `attachments` as LangChain's standard content blocks."""
    if not attachments:
        return text
    blocks = [{"type": "text", "text": text}] if text else []
    for item in attachments:
        category = item.media_type.partition("/")[0]
        block_type = category if category in ("image", "audio", "video") else "file"
        blocks.append(
            {"type": block_type, "base64": item.to_base64(), "mime_type": item.media_type}
        )
    return blocks


def find_messages(value: object, depth: int = 4) -> Iterator[BaseMessage]:
    """Yield the messages in a state or an update, under any key."""
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Command):
        yield from find_messages(value.update, depth)
    elif depth and isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_messages(item, depth - 1)


def list_requests(message: AIMessage) -> list[CallRequest]:
    """Return the calls that the graph is asked to execute."""
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    return [(call.get("id"), call.get("name") or "unnamed", call.get("args")) for call in calls]


def record_server_calls(recorder: ToolCallRecorder, message: AIMessage) -> None:
    """Record the calls that the provider executed, and a gap for each unknown block."""
    request_ids = {native_id for native_id, _, _ in list_requests(message)} - {None}
    for block in _list_blocks(message):
        match block.get("type"):
            case "server_tool_call" | "server_tool_call_chunk":
                _record_server_call(recorder, block)
            case "server_tool_result":
                for record in recorder.find_calls(block.get("tool_call_id"))[:1]:
                    _record_server_result(recorder, record, block)
            case block_type if block_type not in _CONTENT_BLOCKS:
                if request_ids.isdisjoint([block.get("id"), block.get("call_id")]):
                    recorder.add_unknown_item(block_type)
    if message.additional_kwargs.get("function_call") and not message.tool_calls:
        recorder.add_unknown_item("function_call")


def _record_server_call(recorder: ToolCallRecorder, block: dict[str, Any]) -> None:
    extras = block.get("extras") or {}
    name = extras.get("tool_name") or block.get("name") or "unnamed"  # MCP calls are `remote_mcp`.
    arguments = block.get("args") or extras.get("arguments")
    [record] = recorder.add_calls([(block.get("id"), name, arguments)])
    recorder.add_aliases(record, [block.get("name")])
    recorder.finish_call(record, CallStatus.EXECUTED)


def _record_server_result(
    recorder: ToolCallRecorder, record: CallRecord, block: dict[str, Any]
) -> None:
    status = CallStatus.FAILED if block.get("status") == "error" else CallStatus.EXECUTED
    error = (block.get("extras") or {}).get("error")
    recorder.finish_call(record, status, block.get("output", error))


def _list_blocks(message: AIMessage) -> list[dict[str, Any]]:
    blocks: list[Any] = message.content_blocks
    return [block["value"] if block["type"] == "non_standard" else block for block in blocks]


def list_texts(message: AIMessage) -> list[str]:
    """Return the message's text, split where Responses' commentary ends."""
    blocks = [block for block in _list_blocks(message) if block.get("type") in ("text", "refusal")]
    phases = groupby(blocks, lambda b: b.get("phase") or (b.get("extras") or {}).get("phase"))
    texts = ["".join(b.get("text") or b.get("refusal") or "" for b in run) for _, run in phases]
    return texts or [message.additional_kwargs.get("refusal") or ""]


def list_reasoning(message: AIMessage) -> list[str]:
    return [b.get("reasoning", "") for b in _list_blocks(message) if b.get("type") == "reasoning"]


def is_refusal(message: AIMessage) -> bool:
    return (
        any(map(_REFUSAL.fullmatch, _list_stop_reasons(message)))
        or bool(message.additional_kwargs.get("refusal"))
        or any(block.get("type") == "refusal" for block in _list_blocks(message))
    )


def is_truncated(message: AIMessage) -> bool:
    """Whether the model stopped for any reason but a complete answer, a call or a refusal."""
    reasons = _list_stop_reasons(message)
    return not all(_COMPLETE.fullmatch(reason) or _REFUSAL.fullmatch(reason) for reason in reasons)


def _list_stop_reasons(message: AIMessage) -> list[str]:
    metadata = message.response_metadata
    reasons = [metadata.get(key) for key in _STOP_REASON_KEYS]
    if metadata.get("status") in ("incomplete", "failed", "cancelled", "in_progress"):
        reasons.append((metadata.get("incomplete_details") or {}).get("reason") or "incomplete")
    return [reason.lower() for reason in reasons if reason and isinstance(reason, str)]
