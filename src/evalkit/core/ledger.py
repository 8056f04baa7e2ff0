"""The record of everything that happened in a trial."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import attrs

from evalkit._utils.constraints import Amount
from evalkit._utils.records import frozen
from evalkit.core.attachments import Attachment
from evalkit.core.events import Event
from evalkit.core.outcomes import Refusal
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.core.turns import AGENT_NAME, Approval, Conversation

MISSING_INPUT = "(not recorded)"
"""The text of a user's message that a trace does not contain."""


@frozen
class Sent:
    """A message to the agent.

    Attributes:
        conversation: The conversation that it belongs to.
        sender: The participant's name.
        text: The message's text.
        addressed: False for a bystander's message.
        graded: False during an episode's set-up.
        input: A workflow's input.
        approvals: Decisions on pending calls.
        attachments: The message's files.
    """

    conversation: Conversation
    sender: str
    text: str
    addressed: bool = True
    graded: bool = True
    input: Any = None
    approvals: tuple[Approval, ...] = ()
    attachments: tuple[Attachment, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


@frozen
class Replied:
    """The agent's answer to the preceding message of its conversation.

    Attributes:
        conversation: The conversation that it belongs to.
        reply: What the agent returned.
        addressed: Whether the message addressed the agent.
        graded: False during set-up, and for the partial record of a turn that did not finish.
        seconds: The agent's own time, or `None` if the reply was not timed.
    """

    conversation: Conversation
    reply: Reply
    addressed: bool = True
    graded: bool = True
    seconds: Amount | None = None

    @property
    def sender(self) -> str:
        """The agent's name in a transcript."""
        return AGENT_NAME

    @property
    def text(self) -> str:
        """The reply's text."""
        return self.reply.text

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """The reply's files."""
        return self.reply.attachments


type Entry = Sent | Replied


@frozen
class Ledger(Sequence[Entry]):
    """The record of one trial, as a sequence of its entries.

    Attributes:
        entries: Messages and replies in order. A judge cites their indexes.
        failure: Why the episode did not finish, or `None`.
        redacted: Whether a secret or part of an output was removed when it was stored.
        events: What happened besides the messages, each anchored to an entry's index.
    """

    entries: tuple[Entry, ...] = ()
    failure: Refusal | None = None
    redacted: bool = False
    events: tuple[Event, ...] = attrs.field(default=(), metadata=ADDED_FIELD)

    @property
    def responses(self) -> tuple[Reply, ...]:
        """The graded replies to messages that addressed the agent."""
        return tuple(
            [e.reply for e in self.entries if isinstance(e, Replied) and e.graded and e.addressed]
        )

    @property
    def usage(self) -> Usage:
        """The total usage of the episode, including set-up."""
        return Usage.total([e.reply.usage for e in self.entries if isinstance(e, Replied)])

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
