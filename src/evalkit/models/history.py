"""A conversation's earlier messages, as the messages of a model request."""

from collections.abc import Iterator
from itertools import count, groupby

import attrs

from evalkit.core.attachments import Attachment
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import ConversationKind, Turn
from evalkit.models.request import ModelMessage


def convert_history(turn: Turn) -> list[ModelMessage]:
    """Return `turn.history`, with an assistant's message for each batch of tool calls.

    A target that keeps its own state starts a conversation from it. Calls get new ids, since a
    log may omit or reuse them.
    """
    messages: list[ModelMessage] = []
    call_ids = (f"past{number:05}" for number in count())
    is_group = turn.conversation.kind is ConversationKind.GROUP
    for message in turn.history:
        if message.role == "user":
            text = f"{message.sender}: {message.text}" if is_group else message.text
            append_user_message(messages, text, message.attachments)
        else:
            messages += _convert_reply(message.reply or Reply(message.text), call_ids)
    return messages


def append_user_message(
    messages: list[ModelMessage], text: str, attachments: tuple[Attachment, ...] = ()
) -> None:
    """Merge consecutive user messages, because many chat templates require alternation."""
    if messages and messages[-1].role == "user":
        previous = messages.pop()
        text, attachments = f"{previous.content}\n\n{text}", (*previous.attachments, *attachments)
    messages.append(ModelMessage("user", text, attachments=attachments))


def _convert_reply(reply: Reply, call_ids: Iterator[str]) -> Iterator[ModelMessage]:
    calls = [attrs.evolve(call, id=next(call_ids)) for call in reply.tool_calls or ()]
    texts = list(reply.interim)
    for _, batch in groupby(calls, _get_batch_key):
        yield ModelMessage("assistant", texts.pop(0) if texts else "", tuple(batch))
    text = "\n\n".join(filter(None, [*texts, reply.text]))
    if text or reply.attachments:
        yield ModelMessage("assistant", text, attachments=reply.attachments)


def _get_batch_key(call: ToolCall) -> object:
    return call.id if call.batch is None else call.batch
