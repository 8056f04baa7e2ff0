"""An agent's input."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Any, Literal

import attrs

from evalkit._utils.records import frozen
from evalkit.core.attachments import Attachment
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ADDED_FIELD, ToolCall
from evalkit.core.tool_set import NO_TOOLS, ToolSet

DEFAULT_SENDER = "user"
AGENT_NAME = "agent"


class ConversationKind(StrEnum):
    """Whether a conversation has one sender, has bystanders, or runs a workflow."""

    DIRECT = "direct"
    GROUP = "group"
    WORKFLOW = "workflow"


@frozen
class Conversation:
    """The conversation that a turn belongs to.

    Attributes:
        id: Unique in every trial.
        kind: `direct`, `group` or `workflow`.
        participants: The sender and then the bystanders, without the agent.
    """

    id: str
    kind: ConversationKind
    participants: tuple[str, ...]


@frozen
class Message:
    """An earlier message of a conversation.

    Attributes:
        role: `assistant` for the agent's messages, and otherwise `user`.
        sender: The participant's name.
        text: The message's text.
        reply: The complete reply, for the agent's messages.
        attachments: The message's files.
    """

    role: Literal["user", "assistant"]
    sender: str
    text: str
    reply: Reply | None = None
    attachments: tuple[Attachment, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


@frozen
class Approval:
    """A decision on a pending tool call.

    Attributes:
        call: The call, with the arguments that the decision covers.
        approved: Whether the call may run.
        reason: An explanation for the agent.
    """

    call: ToolCall
    approved: bool
    reason: str = ""


@frozen
class Turn:
    """One message for the agent.

    Attributes:
        text: The message's text, or the JSON of `input`.
        sender: The participant's name.
        conversation: The conversation that it belongs to.
        history: The earlier messages of this conversation.
        addressed: False for a bystander's message, which the agent may answer with `None`.
        input: A workflow's input.
        approvals: Decisions on the agent's pending calls.
        tools: The tools of the case's environment.
        attachments: The message's files.
    """

    text: str
    sender: str = DEFAULT_SENDER
    conversation: Conversation = Conversation("c1", ConversationKind.DIRECT, (DEFAULT_SENDER,))
    history: tuple[Message, ...] = ()
    addressed: bool = True
    input: Any = None
    approvals: tuple[Approval, ...] = ()
    tools: ToolSet = attrs.field(default=NO_TOOLS, eq=False, repr=False)
    attachments: tuple[Attachment, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


Answer = str | Reply | None
Agent = Callable[[Turn], Answer | Awaitable[Answer]]
