"""The protocol-independent request to a model."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import attrs

from evalkit._utils.records import frozen
from evalkit.core.attachments import Attachment, parse_attachments
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ADDED_FIELD, ToolCall, ToolSpec


@frozen
class ModelMessage:
    """One message of a request.

    Attributes:
        role: The author's role.
        content: The text.
        tool_calls: An assistant's tool calls, with their results once they have any.
        native: The message as its server sent it, including the signed reasoning that the server
            requires in later requests.
        attachments: The message's files. A model function must read those of a user's message.
    """

    role: Literal["system", "user", "assistant"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    native: Any = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    attachments: tuple[Attachment, ...] = attrs.field(
        default=(), converter=parse_attachments, kw_only=True, metadata=ADDED_FIELD
    )


@frozen
class ModelRequest:
    """The input of one model call.

    Attributes:
        messages: The conversation, including any system prompt.
        tools: The tools that the model may call.
        schema: The JSON Schema that the answer should match, if any.
    """

    messages: tuple[ModelMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    schema: Mapping[str, Any] | None = None

    @property
    def text(self) -> str:
        """The content of all messages, for a model function that takes one prompt."""
        return "\n\n".join(message.content for message in self.messages)


Model = Callable[[ModelRequest], Awaitable[Reply | str]]
