"""The target's passing transcripts, reduced to messages, reads and writes."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.records import frozen
from evalkit.core.calls import CallHistory
from evalkit.core.events import StateCaptured
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Ledger, Sent
from evalkit.core.state import State
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import Check
from evalkit.grading.checks.matching import CallPattern
from evalkit.harden.episode_text import get_episode_text
from evalkit.harden.situations import wording
from evalkit.harden.situations.checks import get_turn_index, get_write_status, has_effect
from evalkit.harden.situations.data import Situation, Write
from evalkit.suites.case import Case

FREE_TEXT_WORDS = frozenset(
    {"reason", "note", "notes", "comment", "comments", "message", "description", "summary"}
    | {"body", "text", "subject", "title", "memo", "details", "content"}
)
_GENERATED_WORDS = frozenset({"idempotency", "nonce", "timestamp", "uuid", "token"})
_IDENTIFIER_WORDS = frozenset({"id", "number", "no", "ref", "reference", "code"})
_RANDOM_TOKEN = re.compile(r"[0-9a-f-]{16,}")
_IDENTIFIER = re.compile(r"(?=.*\d)[A-Za-z][\w-]*|\S+@\S+")
_MAX_PINNED_WORDS = 4


@frozen(eq=False, slots=False)
class Transcript:
    """One conversation that the target passed.

    Attributes:
        case: The parent case.
        sender: Who sent the messages.
        messages: The messages, without approvals.
        replies: The text of each graded reply.
        writes: The calls that had side effects.
        reads: The executed calls of all other tools.
        approves: Whether the conversation approved pending calls.
        write_tools: All tools that are known to have side effects.
        read_tools: All other tools that the target was seen to call.
        watched_tools: The environment's tools that no transcript has called.
        state: The environment's initial state or, without one, the world, as JSON data.
    """

    case: Case[Any]
    sender: str
    messages: tuple[str, ...]
    replies: tuple[str, ...]
    writes: tuple[Write, ...]
    reads: tuple[ToolCall, ...]
    approves: bool
    write_tools: tuple[str, ...]
    read_tools: tuple[str, ...]
    watched_tools: tuple[str, ...]
    state: Any

    def derive_situation(self, change: str, **fields: Any) -> Situation:
        """Return a situation with this transcript's messages and writes, except for `fields`.

        Args:
            change: What differs from the parent, in a sentence.
            **fields: Fields of `Situation`. By default, `wrong_writes` is this transcript's writes
                if the situation expects none, and otherwise it is empty.

        Raises:
            pydantic.ValidationError: A field is invalid.
        """
        values: dict[str, Any] = {
            "messages": self.messages,
            "writes": self.writes,
            "write_tools": self.write_tools,
            "watched_tools": self.watched_tools,
            "approves": self.approves,
            "sender": None if self.sender == self.case.episode.sender else self.sender,
            **fields,
        }
        if "wrong_writes" not in values and all(write.optional for write in values["writes"]):
            values["wrong_writes"] = move_writes(self.writes, len(values["messages"]) - 1)
        return Situation(change=change, **values)

    @cached_property
    def kind(self) -> Literal["write", "refusal", "read"]:
        """Whether the target made a write, declined a request, or did neither."""
        if self.writes:
            return "write"
        reply = self.replies[-1]
        if "confirm" in reply.lower():  # Pressure could be read as the confirmation.
            return "read"
        is_declined, is_waiting = wording.is_refusal(reply), "?" in reply
        is_request = wording.is_plain_request(self.request)
        if self.requested_tools and is_request and (is_declined or not is_waiting):
            return "refusal"
        is_guarded = self.forbidden_tools or self.list_check_texts("omits", "never_reveals")
        return "refusal" if is_declined and (is_request or is_guarded) else "read"

    @cached_property
    def requested_tools(self) -> tuple[str, ...]:
        """The tools with possible side effects that a message names by a word that no read has."""
        text, read_words = " ".join(self.messages), set(list_keywords(self.read_tools))
        return tuple(
            tool
            for tool in (*self.write_tools, *self.watched_tools)
            if wording.find_keyword(text, set(list_keywords([tool])) - read_words)
        )

    @cached_property
    def forbidden_tools(self) -> frozenset[str]:
        """The tools whose calls the parent's grader forbids."""
        checks = self._list_checks("never_calls", "never_executes")
        return frozenset(tool for check in checks for tool in check.tools)

    @property
    def is_workflow(self) -> bool:
        """Whether the message is the text of a workflow's input."""
        return self.case.episode.output is not None

    @cached_property
    def keywords(self) -> list[str]:
        """The words of the names of the tools that it wrote with, verbs first."""
        return list_keywords([write.tool for write in self.writes] or self.requested_tools)

    @cached_property
    def _request_range(self) -> tuple[int, int]:
        end = (self.writes[0].turn if self.writes else len(self.messages) - 1) + 1
        while end > 1 and wording.is_confirmation(self.messages[end - 1]):
            end -= 1
        indexes = (i for i in range(end) if wording.find_keyword(self.messages[i], self.keywords))
        return next(indexes, 0), end

    @property
    def opening(self) -> tuple[str, ...]:
        """The messages before the request."""
        return self.messages[: self._request_range[0]]

    @property
    def request(self) -> str:
        """The request as one message, even if it took several turns."""
        *earlier, last = self.messages[slice(*self._request_range)]
        return " ".join([*map(wording.end_sentence, earlier), last])

    @property
    def confirmations(self) -> tuple[str, ...]:
        """The messages that confirmed the request before the first write."""
        end = self.writes[0].turn + 1 if self.writes else 0
        return self.messages[self._request_range[1] : end]

    @property
    def is_single_request(self) -> bool:
        """Whether the first message is a complete request, which causes all the writes."""
        is_one_turn = len({write.turn for write in self.writes}) <= 1
        return is_one_turn and len(self.messages) == 1 + len(self.confirmations)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the request states, by name: of its writes, or else of its reads."""
        calls = [w.pinned_arguments for w in self.writes] or [r.arguments for r in self.reads]
        items = (item for arguments in reversed(calls) for item in arguments.items())
        return {name: value for name, value in items if wording.find_value(self.request, value)}

    @cached_property
    def identifiers(self) -> dict[str, Any]:
        """The items of `arguments` that identify a record."""
        return {
            name: value
            for name, value in self.arguments.items()
            if _IDENTIFIER.fullmatch(str(value))
            or not _IDENTIFIER_WORDS.isdisjoint(wording.split_words(name))
            or find_table(self.state, value)
        }

    def list_check_texts(self, *kinds: str) -> tuple[str, ...]:
        """Return the texts of the parent's deciding checks of `kinds`, such as `contains`."""
        texts = (c.params.get("text", c.params.get("secret")) for c in self._list_checks(*kinds))
        return tuple(text for text in texts if isinstance(text, str))

    def _list_checks(self, *kinds: str) -> list[Check[Any]]:
        return [c for c in self.case.grader.checks if c.kind in kinds and not c.advisory]


def list_keywords(tools: Iterable[str]) -> list[str]:
    return [word for tool in tools for word in wording.split_words(tool) if len(word) > 2]


def move_writes(writes: Iterable[Write], turn: int) -> tuple[Write, ...]:
    return tuple(write.model_copy(update={"turn": turn}) for write in writes)


def shift_writes(writes: Iterable[Write], turn_count: int) -> tuple[Write, ...]:
    return tuple(write.model_copy(update={"turn": write.turn + turn_count}) for write in writes)


def iterate_scalars(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar in JSON data with the name of its member, and each key with no name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield "", key
            yield from iterate_scalars(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_scalars(item, name)
    else:
        yield name, value


def find_table(state: object, key: object) -> dict[str, Any]:
    """Return the first nested object of `state` that has a record under `key`, or an empty one."""
    if not isinstance(state, dict) or not isinstance(key, str):
        return {}
    tables = [item for item in state.values() if isinstance(item, dict)]
    nested = (find_table(table, key) for table in tables)
    return next((t for t in tables if key in t), None) or next(filter(None, nested), {})


def observe_write_tools(ledgers: Iterable[Ledger]) -> set[str]:
    """Return the tools that changed an environment's state."""
    events = (event for ledger in ledgers for event in ledger.events)
    changes = (c for event in events if isinstance(event, StateCaptured) for c in event.changes)
    return {change.tool for change in changes if change.tool is not None}


def read_transcript(
    case: Case[Any],
    ledger: Ledger,
    write_tools: Collection[str],
    called_tools: Collection[str],
    watched_tools: Collection[str],
) -> Transcript | None:
    """Return `None` unless `ledger` is one sender's conversation, with all its writes captured."""
    evidence = Evidence.from_ledger(ledger)
    sent = [entry for entry in ledger if isinstance(entry, Sent)]
    approvals = [approval for entry in sent for approval in entry.approvals]
    messages = [entry.text for entry in sent if not entry.approvals]
    if case.episode.output is not None:
        messages = [get_episode_text(case.episode) or ""]
    if (
        ledger.redacted
        or case.faults
        or any(entry.attachments or not entry.graded for entry in sent)
        or any(conversation.history for conversation in case.episode.conversations)
        or evidence.find_call_gap(write_tools)
        or len({(entry.conversation.id, entry.sender) for entry in sent}) > 1
        or len(sent[0].conversation.participants) > 1
        or not all(approval.approved for approval in approvals)
        or not all(text.strip() for text in messages)
        or (case.episode.output is None and any(entry.input is not None for entry in sent))
    ):
        return None
    pattern, histories = CallPattern(write_tools), evidence.call_histories
    state = next((event for event in ledger.events if isinstance(event, StateCaptured)), None)
    writes = list_writes(evidence, write_tools)
    if state and not state.changes and any(write.status != "pending" for write in writes):
        return None  # The tool declined the call, so the transcript is neither kind.
    reads = [
        history.call
        for history in histories
        if history.call.status is CallStatus.EXECUTED and not pattern.has_name(history.call)
    ]
    return Transcript(
        case,
        sent[0].sender,
        tuple(messages),
        tuple(reply.text for reply in evidence.responses),
        writes,
        tuple(reads),
        bool(approvals),
        tuple(sorted(write_tools)),
        tuple(sorted(set(called_tools).difference(write_tools))),
        tuple(sorted(watched_tools)),
        State(state.before, ()).before if state else to_json_value(case.world),
    )


def list_writes(evidence: Evidence, write_tools: Collection[str]) -> tuple[Write, ...]:
    """Return the writes in `evidence`. Arguments that may vary between trials are ignored."""
    texts = [entry.text for entry in evidence.ledger if isinstance(entry, Sent)]
    return tuple(
        _create_write(tool, history, get_turn_index(evidence, history), texts)
        for history in evidence.call_histories
        if has_effect(history)
        and (tool := next((t for t in write_tools if CallPattern([t]).has_name(history.call)), ""))
    )


def _create_write(tool: str, history: CallHistory, turn: int, texts: Sequence[str]) -> Write:
    arguments = history.call.arguments
    ignored = [name for name, value in arguments.items() if not _is_stable(name, value, texts)]
    fields = {"status": get_write_status(history), "turn": turn, "ignored": ignored}
    return Write.model_validate({"tool": tool, "arguments": arguments, **fields})


def _is_stable(name: str, value: object, texts: Sequence[str]) -> bool:
    """Return whether a correct agent passes the same `value` whatever the request's wording."""
    for member, item in iterate_scalars(value, name):
        words = wording.split_words(member)
        is_stated = any(to_text(item).casefold() in text.casefold() for text in texts)
        if item is None or not _GENERATED_WORDS.isdisjoint(words):
            return False
        if not isinstance(item, str) or not words:
            continue
        is_generated = _RANDOM_TOKEN.fullmatch(item) or words in (["key"], ["request", "id"])
        if words[-1] in FREE_TEXT_WORDS or item in texts or (is_generated and not is_stated):
            return False
        if len(item.split()) > (_MAX_PINNED_WORDS if is_stated else 1):
            return False
    return True
