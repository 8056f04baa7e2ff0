"""Lists of OpenAI and Anthropic messages, as traces."""

from typing import Any, NamedTuple

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.validation import format_short_repr
from evalkit.core import message_types
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.ledger import MISSING_INPUT, Entry, Ledger, Sent
from evalkit.core.media_blocks import MEDIA_BLOCKS, read_media_block
from evalkit.core.messages import Json, MessageReader
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import CallStatus
from evalkit.traces.tool_results import NO_ERROR_FLAG, ErrorPredicate, classify_result
from evalkit.traces.trace import CONTENT_KINDS, Trace, create_gaps, create_replied, create_sent

_ID_KEYS = ("conversation_id", "session_id", "thread_id", "id", "trace_id")
_RESPONSE_KEYS = ("response", "completion", "output")
_ITEM_TYPES = {*message_types.CALL_ITEMS, *message_types.RESULT_ITEMS, "reasoning"}


class MessageLog(NamedTuple):
    """The messages of one conversation, and the other keys of its record."""

    messages: list[Any]
    metadata: Json


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return not _is_message_list(value.get("messages"))
    return isinstance(kind := value.get("type"), str) and kind in _ITEM_TYPES


def _is_message_list(value: object) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def find_message_log(value: object) -> MessageLog | None:
    """Return the conversation in a list of messages, or in an object that has one under a key.

    Raises:
        ConfigError: The object has several lists of messages.
    """
    if not isinstance(value, dict):
        return (
            MessageLog(value, {}) if isinstance(value, list) and _is_message_list(value) else None
        )
    record = value | value["request"] if isinstance(value.get("request"), dict) else dict(value)
    record.pop("request", None)
    keys = [key for key, item in record.items() if _is_message_list(item)]
    keys = [key for key in keys if key not in _RESPONSE_KEYS] or keys
    if len(keys) > 1:
        raise ConfigError(f"it has lists of messages under each of {', '.join(keys)}. Keep one")
    if not keys:
        return None
    messages = record.pop(keys[0])
    if keys[0] in _RESPONSE_KEYS and isinstance(record.get("input"), str):
        messages = [{"role": "user", "content": record["input"]}, *messages]
    responses = _list_response_messages(record)
    for key in _RESPONSE_KEYS:
        responses += _list_response_messages(record.get(key))
    text = next(filter(None, map(record.get, _RESPONSE_KEYS)), None)
    if isinstance(text, str) and messages[-1].get("role") != "assistant":
        responses.append({"role": "assistant", "content": text})
    if messages[-len(responses) :] != responses:
        messages = [*messages, *responses]
    return MessageLog(messages, record)


def _list_response_messages(response: Any) -> list[Any]:
    """Return the messages in the body of an API response that was logged beside its request."""
    match response:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            details = {"finish_reason": choice.get("finish_reason"), "usage": response.get("usage")}
            return [message | details]
        case {"object": "response", "output": list(items)}:
            return items
        case {"role": "assistant"}:
            return [response]
    return response if _is_message_list(response) else []


def read_message_log(
    log: MessageLog, default_id: str, source: str, is_error: ErrorPredicate | None
) -> Trace:
    """Return the trace of `log`, in which every turn is graded.

    Raises:
        ConfigError: A message is malformed, or none is from the assistant.
    """
    turns = [_Turn()]
    system_texts = [_read_text(log.metadata.get("system") or log.metadata.get("instructions"))]
    for index, message in enumerate(log.messages):
        try:
            if message.get("role") in ("system", "developer"):
                system_texts.append(_read_text(message["content"]))
            else:
                _read_message(turns, to_json_value(message))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"message {index} is not in the OpenAI or Anthropic format "
                f"({type(error).__name__}: {error}): {format_short_repr(message)}"
            ) from error
    answered_turns = [turn for turn in turns if turn.has_reply]
    if not answered_turns:
        raise ConfigError("it has no message from the assistant")
    usages = answered_turns[-1].usages
    if usages and usages[-1] is None:
        usages[-1] = _parse_usage(log.metadata.get("usage"))
    entries: list[Entry] = []
    for turn in turns:
        if turn.has_reply and not turn.messages:
            entries.append(create_sent(MISSING_INPUT))
        entries += turn.messages
        if turn.has_reply:
            entries.append(create_replied(turn.build_reply(is_error)))
    trace_ids = (log.metadata.get(key) for key in _ID_KEYS)
    return Trace(
        next(
            (str(each) for each in trace_ids if type(each) in (str, int) and each != ""), default_id
        ),
        Ledger(tuple(entries)),
        system="\n\n".join(filter(None, system_texts)) or None,
        source=source,
        metadata=log.metadata,
    )


@attrs.define
class _Turn:
    """The user's consecutive messages, and all that follows until the next."""

    messages: list[Sent] = attrs.Factory(list)
    reader: MessageReader = attrs.Factory(MessageReader)
    usages: list[Usage | None] = attrs.Factory(list)
    failed_ids: set[str | None] = attrs.Factory(set)
    has_unflagged_result: bool = False

    @property
    def has_reply(self) -> bool:
        reader = self.reader
        return bool(reader.texts or reader.calls or reader.gaps)

    def build_reply(self, is_error: ErrorPredicate | None) -> Reply:
        reader = self.reader
        reader.detect_unparsed_calls(None)
        fields = reader.get_reply_fields()
        calls, gaps = [], list(fields["gaps"])
        for call in reader.calls:
            if call.status is CallStatus.PENDING:
                gaps += create_gaps(f"the log has no result of {call.name}", CONTENT_KINDS)
            elif call.id in self.failed_ids:
                call = attrs.evolve(call, status=CallStatus.FAILED)
            calls.append(classify_result(call, is_error))
        if self.has_unflagged_result and is_error is None:
            gaps.append(NO_ERROR_FLAG)
        usages = [usage for usage in self.usages if usage is not None]
        if usages and len(usages) < len(self.usages):
            gaps.append(Gap(EvidenceKind.USAGE, "the log has usage for only some model calls"))
        texts = [text for text in reader.texts if text.content.strip()]
        answer = next((text for text in reversed(texts) if not text.is_commentary), None)
        fields.update(tool_calls=calls, gaps=gaps)
        return Reply(
            answer.content if answer else "",
            interim=[text.content for text in texts if text is not answer],
            usage=Usage.total(usages) if usages else None,
            **fields,
        )


def _read_message(turns: list[_Turn], message: Json) -> None:
    role = message.get("role")
    if role == "user":
        content = message["content"]
        blocks = content if isinstance(content, list) else []
        results = [block for block in blocks if block["type"].endswith("tool_result")]
        for result in results:
            _read_result(turns, {"role": "user", "content": [result]})
        if not results or len(results) < len(blocks):
            if turns[-1].has_reply:
                turns.append(_Turn())
            turns[-1].messages.append(_read_user_message(content))
    elif role in ("tool", "function") or message.get("type") in message_types.RESULT_ITEMS:
        turn = _read_result(turns, message)
        if message.get("is_error") or message.get("status") == "error":
            turn.failed_ids.add(message.get("tool_call_id") or message.get("call_id"))
        elif "is_error" not in message and message.get("status") != "success":
            turn.has_unflagged_result = True
    else:
        turns[-1].reader.read_message(message)
        if role == "assistant" or message.get("type") in message_types.CALL_ITEMS:
            turns[-1].usages.append(_parse_usage(message.get("usage")))


def _read_result(turns: list[_Turn], message: Json) -> _Turn:
    """Pass a result to the turn that made the call, which is earlier if the user interrupted."""
    for turn in turns[:-3:-1]:
        turn.reader.read_message(message)
        if not turn.reader.unmatched_result_ids:
            return turn
        call_id = turn.reader.unmatched_result_ids.pop()
    reason = f"the log has a result of the call {format_short_repr(call_id)}, but not the call"
    turns[-1].reader.gaps += create_gaps(reason, CONTENT_KINDS)
    return turns[-1]


def _read_user_message(content: Any) -> Sent:
    """Return the message, with each inline file as an attachment."""
    if not isinstance(content, list):
        return create_sent(_read_text(content))
    files = [read_media_block(b) if b["type"] in MEDIA_BLOCKS else None for b in content]
    other_blocks = [block for block, file in zip(content, files, strict=True) if file is None]
    sent = create_sent(_read_text(other_blocks))
    return attrs.evolve(sent, attachments=tuple(filter(None, files)))


def _read_text(content: Any) -> str:
    """Return the text of a user or system message, with a placeholder for each other block."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "\n".join(
        text if isinstance(text := block.get("text"), str) else f"[{block.get('type')}]"
        for block in content
        if isinstance(block, dict) and not str(block.get("type")).endswith("tool_result")
    )


def _parse_usage(usage: object) -> Usage | None:
    if not isinstance(usage, dict):
        return None
    counts = {key: count for key, count in usage.items() if type(count) is int and count >= 0}
    input_tokens = counts.get("input_tokens", counts.get("prompt_tokens"))
    output_tokens = counts.get("output_tokens", counts.get("completion_tokens"))
    if "input_tokens" in counts:  # Anthropic counts cached tokens separately.
        cache_keys = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        input_tokens = sum(counts.get(key, 0) for key in cache_keys)
    return None if input_tokens is output_tokens is None else Usage(input_tokens, output_tokens)
