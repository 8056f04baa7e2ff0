"""A recorded conversation."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

from evalkit._utils.errors import RefusalReason
from evalkit._utils.records import frozen
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.ledger import Ledger, Replied, Sent
from evalkit.core.outcomes import Refusal
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import DEFAULT_SENDER, Conversation, ConversationKind

CONVERSATION = Conversation("c1", ConversationKind.DIRECT, (DEFAULT_SENDER,))
CONTENT_KINDS = (EvidenceKind.TEXT, EvidenceKind.TOOL_CALLS)


@frozen
class Trace:
    """One recorded conversation. A value that the file does not contain is `None`.

    Attributes:
        id: The conversation id, or else the trace id, or else the file's name and a record number.
        ledger: The transcript. History that the trace only repeats has `graded=False`.
        started: The Unix time of the start.
        seconds: The total duration of the agent's turns.
        system: The system prompt.
        source: The path of the file that contains the first record.
        metadata: The keys that a message log has beside its messages.
    """

    id: str
    ledger: Ledger
    started: float | None = None
    seconds: float | None = None
    system: str | None = None
    source: str = ""
    metadata: Mapping[str, Any] = attrs.field(default=frozendict(), hash=False)

    @classmethod
    def from_error(cls, trace_id: str, source: str, detail: str) -> Self:
        """Return the trace of a record that cannot be read."""
        failure = Refusal(RefusalReason.EPISODE_FAILED, detail)
        return cls(trace_id, Ledger(failure=failure), source=source)

    @property
    def error(self) -> str | None:
        """Why the agent failed or the record cannot be read, or `None`."""
        return None if self.ledger.failure is None else self.ledger.failure.detail

    @property
    def responses(self) -> tuple[Reply, ...]:
        """The reply of each turn that finished, without repeated history."""
        return self.ledger.responses

    @property
    def tool_calls(self) -> tuple[ToolCall, ...] | None:
        """The recorded calls in order, including those of a failed turn. See also `gaps`."""
        captured = [reply.tool_calls for reply in self._list_replies()]
        calls = tuple(call for turn_calls in captured for call in turn_calls or ())
        return calls if calls or (captured and None not in captured) else None

    @property
    def usage(self) -> Usage | None:
        """The total usage, with each model call counted once. See also `gaps`."""
        total = Usage.total(reply.usage for reply in self._list_replies())
        return None if total == Usage() else total

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """The evidence that is only a lower bound, with the reasons."""
        return tuple(dict.fromkeys(gap for reply in self._list_replies() for gap in reply.gaps))

    def _list_replies(self) -> list[Reply]:
        """Return the replies to graded messages, including the partial reply of a failed turn."""
        replies, is_graded = [], False
        for entry in self.ledger:
            if isinstance(entry, Sent):
                is_graded = entry.graded
            elif is_graded or entry.graded:
                replies.append(entry.reply)
        return replies


def create_sent(text: str, *, graded: bool = True) -> Sent:
    return Sent(CONVERSATION, DEFAULT_SENDER, text, graded=graded)


def create_replied(reply: Reply, *, graded: bool = True, seconds: float | None = None) -> Replied:
    return Replied(CONVERSATION, reply, graded=graded, seconds=seconds)


def create_gaps(
    reason: str, kinds: Iterable[EvidenceKind] = (*CONTENT_KINDS, EvidenceKind.USAGE)
) -> list[Gap]:
    return [Gap(kind, reason) for kind in kinds]
