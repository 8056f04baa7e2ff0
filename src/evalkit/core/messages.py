"""Reading the messages of the OpenAI and Anthropic APIs, from a server or from a user's list."""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.validation import format_short_repr
from evalkit.core import message_types as types
from evalkit.core.attachments import Attachment
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.media_blocks import UNREADABLE_MEDIA, read_media_block
from evalkit.core.reasoning import split_reasoning
from evalkit.core.text_calls import has_unparsed_call
from evalkit.core.tool_calls import CallStatus, ToolCall

Json = dict[str, Any]

UNPARSED_ARGUMENTS = "_unparsed"

_OTHER_ROLES = ("system", "developer", "user", "tool", "function")
_UNPARSED_CALL = "the server did not parse a tool call, and returned it as text"


def parse_arguments(arguments: object) -> dict[str, Any]:
    """Parse a call's arguments. Anything but a JSON object is stored under `_unparsed`."""
    if arguments is None or arguments == "":
        return {}
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments)
        except ValueError, RecursionError:
            parsed = None
    return parsed if isinstance(parsed, dict) else {UNPARSED_ARGUMENTS: arguments}


def read_reply_fields(messages: Iterable[object]) -> dict[str, Any]:
    """Return the arguments of `Reply`, other than `usage`, for the messages of one turn."""
    if isinstance(messages, (str, Mapping)) or not isinstance(messages, Iterable):
        raise ConfigError(
            f"messages must be a list of messages, not {format_short_repr(messages)}."
        )
    reader = MessageReader()
    for index, message in enumerate(messages):
        try:
            reader.read_message(to_json_value(message))
        except (KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"Message {index} is not in the OpenAI or Anthropic format "
                f"({type(error).__name__}: {error}): {format_short_repr(message)}"
            ) from error
        if reader.unmatched_result_ids:
            raise ConfigError(
                f"A tool result answers the call {reader.unmatched_result_ids[0]!r}, which is not "
                "among the messages. Include the assistant message that made it."
            )
    if not (reader.texts or reader.calls or reader.gaps):
        raise ConfigError("The messages hold none from the assistant, so there is no reply.")
    reader.detect_unparsed_calls(None)
    texts = [text for text in reader.texts if text.content.strip()]
    answer = next((text for text in reversed(texts) if not text.is_commentary), None)
    interim = [text.content for text in texts if text is not answer]
    return {
        "text": answer.content if answer else "",
        "interim": interim,
        **reader.get_reply_fields(),
    }


class AssistantText(NamedTuple):
    content: str
    is_commentary: bool


class MessageReader:
    """Collects evidence from chat messages, Responses items and Anthropic messages.

    Anything of a type that `message_types` does not list is recorded as a gap.

    Args:
        earlier_calls: By id, the items of provider calls that an earlier response left unresolved.
            Such a call is recorded again when its result is read.

    Attributes:
        call_items: For each of `calls`, the item or block that it was read from.
    """

    def __init__(self, earlier_calls: Mapping[str | None, Json] | None = None) -> None:
        self.texts: list[AssistantText] = []
        self.calls: list[ToolCall] = []
        self.call_items: list[Json] = []
        self.gaps: list[Gap] = []
        self.attachments: list[Attachment] = []
        self.unmatched_result_ids: list[str | None] = []
        self.is_refused = False
        self.is_truncated = False
        self._is_paused = False
        self._earlier_calls = earlier_calls or {}
        self._reasoning: list[str] = []
        self._batch = 0
        self._approval_indexes: dict[str, int] = {}
        # Real servers reuse ids, so a result goes to the oldest unresolved call with its id.
        self._unresolved: defaultdict[str | None, deque[int]] = defaultdict(deque)

    def get_reply_fields(self) -> dict[str, Any]:
        """Return the arguments of `Reply` other than `text`, `interim` and `usage`."""
        if self._is_paused:
            self._add_gaps("the provider paused the turn before its end")
        return {
            "tool_calls": self.calls,
            "reasoning": "".join(map(to_text, self._reasoning)),
            "refused": self.is_refused,
            "cut_off": self.is_truncated or self._is_paused,
            "gaps": self.gaps,
            "attachments": self.attachments,
        }

    def read_message(self, message: Json) -> None:
        kind = message.get("type") or "message"
        if kind in types.CALL_ITEMS:
            self._read_call_item(message, types.CALL_ITEMS[kind])
            return
        self._batch += 1
        if kind in types.RESULT_ITEMS:
            call_id = message.get("call_id", message.get("id"))
            self._resolve_call(call_id, message.get(types.RESULT_ITEMS[kind]), _has_failed(message))
        elif kind == "mcp_approval_response":
            index = self._approval_indexes.get(message["approval_request_id"])
            if index is not None and not message["approve"]:
                self._update_call(index, CallStatus.DENIED, message.get("reason"))
        elif kind == "reasoning":
            parts = message.get("content") or message.get("summary") or ()
            self._reasoning += [part["text"] for part in parts]
        elif kind == "message" or ("role" in message and "content" in message):
            self._read_chat_message(message)
        elif kind not in types.METADATA_TYPES:
            self.add_unknown("an item of type", kind)
            if kind.endswith("_call"):
                self._read_call_item(message, types.UNKNOWN_CALL)

    def read_stop_reason(self, reason: str | None) -> None:
        """Record why the model stopped. A reason that is not known to be final truncates."""
        normalized = (reason or "stop").lower()
        self._is_paused = normalized in types.PAUSE_REASONS
        if normalized in types.REFUSAL_REASONS:
            self.is_refused = True
        elif normalized in types.TOOL_USE_REASONS:
            if not self.calls:
                self.gaps.append(Gap("tool_calls", f"the stop reason is {reason}, with no call"))
        elif normalized not in types.END_REASONS and not self._is_paused:
            self.is_truncated = True
            if normalized not in types.TOKEN_LIMIT_REASONS:
                self._add_gaps(
                    f"the reply was truncated with the stop reason {format_short_repr(reason)}"
                )

    def detect_unparsed_calls(self, tool_names: Collection[str] | None) -> None:
        """Record a gap if the text holds a call of one of `tool_names` (`None`: of any tool)."""
        texts = [text.content for text in self.texts]
        if not self.calls and not any(map(str.strip, texts)):
            # A model may write its call before it closes its reasoning block.
            texts = list(map(to_text, self._reasoning))
        if any(has_unparsed_call(text, tool_names) for text in texts):
            self.gaps.append(Gap("tool_calls", _UNPARSED_CALL))

    def add_unknown(self, description: str, name: object) -> None:
        self._add_gaps(
            f"the reply has {description} {format_short_repr(name)}, which evalkit cannot read"
        )

    def _read_media(self, block: Json) -> None:
        if attachment := read_media_block(block):
            self.attachments.append(attachment)
        else:
            self.gaps.append(Gap(EvidenceKind.TEXT, UNREADABLE_MEDIA))

    def _add_gaps(self, reason: str) -> None:
        self.gaps += [Gap(kind, reason) for kind in (EvidenceKind.TEXT, EvidenceKind.TOOL_CALLS)]

    def _read_chat_message(self, message: Json) -> None:
        role = message["role"]
        if role == "assistant":
            self._read_assistant_message(message)
        elif role not in _OTHER_ROLES:
            raise KeyError(f"unknown role {role}")
        elif role in ("tool", "function"):
            self._resolve_call(message.get("tool_call_id"), message["content"])
        elif not isinstance(content := message["content"], str):
            for block in content or ():
                if block["type"].endswith("tool_result"):
                    self._read_result_block(block)

    def _read_assistant_message(self, message: Json) -> None:
        for name in sorted(message.keys() - types.MESSAGE_FIELDS):
            if message[name] and isinstance(message[name], (dict, list)):
                self.add_unknown("the field", name)
        content = message.get("content") or (message.get("audio") or {}).get("transcript") or ""
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks = [*blocks, *(message.get("incomplete_content") or ())]
        text, inline_reasoning = split_reasoning("".join(map(self._read_block, blocks)))
        for image in message.get("images") or ():  # OpenRouter's generated images.
            self._read_media(image)
        if (message.get("audio") or {}).get("data"):
            self._read_media(message["audio"])
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        self._reasoning += [inline_reasoning, reasoning]
        refusal = message.get("refusal") or ""
        self.is_refused |= bool(refusal)
        self.texts.append(AssistantText(text + refusal, message.get("phase") == "commentary"))
        for tool in message.get("executed_tools") or ():  # Groq's built-in tools.
            index = self._add_call(tool, tool.get("name") or tool["type"], tool.get("arguments"))
            self._update_call(index, CallStatus.EXECUTED, tool.get("output"))
        for call in message.get("tool_calls") or ():
            self._read_chat_call(call)
        if legacy := message.get("function_call"):
            self._expect_result(self._add_call(legacy, legacy["name"], legacy.get("arguments")))
        self.is_truncated |= message.get("status") in ("incomplete", "in_progress")
        self.read_stop_reason(message.get("stop_reason") or message.get("finish_reason"))

    def _read_chat_call(self, call: Json) -> None:
        if custom := call.get("custom"):
            name, arguments = custom["name"], _parse_free_text(custom.get("input"))
        elif call.get("function") or call.get("type") in (None, "function"):
            name, arguments = call["function"]["name"], call["function"].get("arguments")
        else:
            self.add_unknown("a tool call of type", call["type"])
            return
        self._expect_result(self._add_call(call, name, arguments, call.get("id")))

    def _read_block(self, block: Json) -> str:
        """Record the call, result or reasoning in an assistant's block, and return its text."""
        kind: str = block.get("type") or next(iter(block), "")
        if kind in types.TEXT_BLOCKS or kind == "refusal":
            self.is_refused |= kind == "refusal"
            text: str = block["refusal" if kind == "refusal" else "text"]
            return text
        if kind in ("thinking", "incomplete_thinking"):
            thinking = block["thinking"]  # Mistral gives a list of parts.
            is_text = isinstance(thinking, str)
            self._reasoning += [thinking] if is_text else [p.get("text", "") for p in thinking]
        elif kind.endswith("tool_use"):
            self._read_call_block(block)
        elif kind.endswith("tool_result"):
            self._read_result_block(block)
        elif kind not in types.METADATA_TYPES:
            self.add_unknown("a content block of type", kind)
        return ""

    def _read_call_block(self, block: Json) -> None:
        kind = block["type"]
        if kind.removeprefix("incomplete_") not in types.CALL_BLOCKS:
            self.add_unknown("a content block of type", kind)
        if kind.startswith("incomplete_"):
            arguments = {UNPARSED_ARGUMENTS: block["partial_json"]}
            index = self._add_call(block, block["name"], arguments, block["tool_use_id"])
            self._update_call(index, CallStatus.DENIED, "Not run: the call is incomplete.")
        else:
            index = self._add_call(block, block["name"], block["input"], block.get("id"))
            self._expect_result(index, is_provider_call=kind != "tool_use")

    def _read_result_block(self, block: Json) -> None:
        call_id, content = block["tool_use_id"], block.get("content")
        if not self._unresolved[call_id] and call_id in self._earlier_calls:
            self._read_call_block(self._earlier_calls[call_id])
        content_type = content.get("type", "") if isinstance(content, dict) else ""
        has_failed = bool(block.get("is_error")) or content_type.endswith("_error")
        self._resolve_call(call_id, content, has_failed)
        self._batch += 1

    def _read_call_item(self, item: Json, call_type: types.CallType) -> None:
        kind = item["type"]
        if kind == "image_generation_call" and item.get("result"):
            self._read_media(item)
        is_named = kind in ("function_call", "custom_tool_call") or kind.startswith("mcp_")
        name = item["name"] if is_named else item.get("name") or kind.removesuffix("_call")
        call_id = item.get("call_id") or (None if "call_id" in item else item.get("id"))
        index = self._add_call(item, name, _get_arguments(item, call_type), call_id)
        request_index = self._approval_indexes.pop(item.get("approval_request_id", ""), None)
        if request_index is not None:
            # The approved request and its execution are one call.
            request_id = self.calls[request_index].id
            self.calls[request_index] = attrs.evolve(self.calls.pop(), id=request_id)
            self.call_items[request_index], index = self.call_items.pop(), request_index
        if call_type.runner == types.SELF_CONTAINED:
            self._batch += 1
        if kind == "mcp_approval_request":
            self._approval_indexes[item["id"]] = index
        elif call_type.runner != types.SELF_CONTAINED:
            is_hosted = (
                call_type.runner == types.PROVIDER
                or item.get("execution") == "server"
                or (item.get("environment") or {}).get("type") == "container_reference"
            )
            self._expect_result(index, is_provider_call=is_hosted)
        elif _has_failed(item):
            self._update_call(index, CallStatus.FAILED, item.get("error") or item.get("output"))
        elif item.get("status") in (None, "completed"):
            self._update_call(index, CallStatus.EXECUTED, item.get(call_type.result_field))
        else:
            self._expect_result(index, is_provider_call=True)

    def _add_call(
        self, item: Json, name: str, arguments: object, call_id: str | None = None
    ) -> int:
        fields = ("namespace", "server_label", "server_name", "toolset_name")
        call = ToolCall(
            name,
            parse_arguments(arguments),
            status=CallStatus.PENDING,
            id=call_id or None,
            batch=self._batch,
            aliases=[f"{item[field]}.{name}" for field in fields if item.get(field)],
        )
        self.calls.append(call)
        self.call_items.append(item)
        return len(self.calls) - 1

    def _expect_result(self, index: int, *, is_provider_call: bool = False) -> None:
        call = self.calls[index]
        self._unresolved[call.id].append(index)
        if is_provider_call:
            # It is not the client's to run, and only its result shows whether it ran.
            self.calls[index] = attrs.evolve(call, status=CallStatus.DENIED, may_have_run=True)

    def _resolve_call(self, call_id: str | None, result: object, has_failed: bool = False) -> None:
        if indexes := self._unresolved[call_id or None]:
            status = CallStatus.FAILED if has_failed else CallStatus.EXECUTED
            self._update_call(indexes.popleft(), status, result)
        else:
            self.unmatched_result_ids.append(call_id)

    def _update_call(self, index: int, status: CallStatus, result: object) -> None:
        call = self.calls[index]
        self.calls[index] = attrs.evolve(call, status=status, result=result, may_have_run=False)


def _has_failed(item: Json) -> bool:
    return item.get("status") == "failed" or bool(item.get("error"))


def _get_arguments(item: Json, call_type: types.CallType) -> object:
    """Return the field that holds all arguments, or else the argument fields by name."""
    if item["type"] == "custom_tool_call":
        return _parse_free_text(item["input"])
    fields = {name: item[name] for name in call_type.argument_fields if item.get(name) is not None}
    for name, value in fields.items():
        if name == "arguments" or isinstance(value, dict):
            return value
    return fields


def _parse_free_text(text: object) -> Json:
    """Return the arguments of a custom tool, whose input need not be JSON."""
    arguments = parse_arguments(text)
    return {"input": text} if UNPARSED_ARGUMENTS in arguments else arguments
