"""Recorded history: messages that a conversation starts with, and that the agent did not write."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.core.attachments import parse_attachments
from evalkit.core.capture import EvidenceKind
from evalkit.core.ledger import MISSING_INPUT, Entry, Ledger, Replied, Sent
from evalkit.core.media_blocks import MEDIA_BLOCKS
from evalkit.core.replies import Reply, Usage
from evalkit.core.turns import AGENT_NAME, Conversation, Message

type History = Iterable[Message | Reply]

_NO_USAGE = Usage(0, 0, 0.0)
_PLACEHOLDER = r"(?m)^\[([\w-]+)\]$"


class Recording(Protocol):
    """A `Trace`, or a `Trial`."""

    @property
    def ledger(self) -> Ledger: ...


class RecordedTurn(NamedTuple):
    """A message, the messages before it, and the reply that it got, if any."""

    history: tuple[Message, ...]
    message: Sent
    reply: Reply | None


def parse_history(history: History) -> tuple[Message, ...]:
    """Return `history` as messages. A `Reply` is the agent's message."""
    if not history:
        return ()
    require_type("history", history, Iterable)  # type: ignore[type-abstract]
    return tuple(map(_parse_message, history))


def _parse_message(item: object) -> Message:
    if isinstance(item, Message) and item.role == "user":
        require_type("A message's text", item.text, str)
        return attrs.evolve(item, attachments=parse_attachments(item.attachments))
    if isinstance(item, Message) and item.role == "assistant":
        item = item.reply or Reply(item.text, attachments=item.attachments)
    fix = 'Use ek.Message("user", sender, text) for the user, and ek.Reply for the agent.'
    reply = require_type("Each of history", item, Reply, fix)
    # The trial did not spend the recorded tokens, so they must not count in its budget.
    reply = attrs.evolve(reply, usage=_NO_USAGE)
    return Message("assistant", AGENT_NAME, reply.text, reply, reply.attachments)


def build_history_entries(conversation: Conversation, history: Iterable[Message]) -> list[Entry]:
    return [
        Sent(conversation, item.sender, item.text, graded=False, attachments=item.attachments)
        if item.reply is None
        else Replied(conversation, item.reply, graded=False)
        for item in history
    ]


def select_turn(recording: Recording, turn_index: int) -> RecordedTurn:
    """Return the graded turn at `turn_index`.

    Raises:
        ConfigError: There is no such turn, or the record lacks part of what the agent received.
    """
    ledger = getattr(recording, "ledger", None)
    if not isinstance(ledger, Ledger):
        raise ConfigError(
            f"trace must be one item of ek.load_traces(...), not {format_short_repr(recording)}."
        )
    turns = _list_turns(ledger)
    if not -len(turns) <= require_type("turn_index", turn_index, int) < len(turns):
        cause = f" Its error is: {ledger.failure.detail}" if ledger.failure and not turns else ""
        raise ConfigError(f"turn_index={turn_index}, but the trace has {len(turns)} turns.{cause}")
    index, sent, reply = turns[turn_index]
    entries = [entry for entry in ledger.entries[:index] if entry.conversation == sent.conversation]
    for entry in (*entries, sent):
        if reason := _find_missing_content(entry):
            raise ConfigError(
                f"Cannot repeat turn {turn_index} of the trace: {reason}. Choose an earlier turn, "
                "or write the messages with direct_episode(prompt, history=)."
            )
    return RecordedTurn(parse_history([*map(to_history_item, entries)]), sent, reply)


def _list_turns(ledger: Ledger) -> list[tuple[int, Sent, Reply | None]]:
    """Return each graded message that the agent answered, or failed on, with its index."""
    turns: list[tuple[int, Sent, Reply | None]] = []
    for index, entry in enumerate(ledger):
        if not isinstance(entry, Sent) or not (entry.graded and entry.addressed):
            continue
        following = ledger[index + 1] if index + 1 < len(ledger) else None
        if isinstance(following, Replied):
            turns.append((index, entry, following.reply if following.graded else None))
        elif following is None and (ledger.failure or not turns):
            turns.append((index, entry, None))
    return turns


def _find_missing_content(entry: Entry) -> str | None:
    if isinstance(entry, Replied):
        kinds = (EvidenceKind.TEXT, EvidenceKind.TOOL_CALLS)
        gap = next((gap for gap in entry.reply.gaps if gap.kind in kinds), None)
        return f"an earlier reply is incomplete, because {gap.reason}" if gap else None
    if entry.text == MISSING_INPUT:
        return "a message of the user was not recorded"
    if entry.approvals or entry.input is not None or len(entry.conversation.participants) > 1:
        return "it has approvals, a workflow's input or bystanders"
    if block_types := MEDIA_BLOCKS.intersection(re.findall(_PLACEHOLDER, entry.text)):
        return f"a message has a block of type {min(block_types)!r} whose content was not recorded"
    return None


def to_history_item(entry: Entry) -> Message | Reply:
    if isinstance(entry, Sent):
        return Message("user", entry.sender, entry.text, attachments=entry.attachments)
    return strip_reply(entry.reply)


def strip_reply(reply: Reply) -> Reply:
    """Keep the parts of a recorded reply that an agent's history has."""
    return Reply(
        reply.text,
        tool_calls=reply.tool_calls,
        interim=reply.interim,
        attachments=reply.attachments,
    )
