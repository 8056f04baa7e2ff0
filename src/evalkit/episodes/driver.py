"""The driver, which delivers the messages of an episode and records its ledger."""

import asyncio
import copy
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, NoReturn
lazy from difflib import get_close_matches

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.json_value import count_characters, to_json_value, to_text
from evalkit._utils.validation import format_short_repr, parse_names, require_text, require_type
from evalkit.core.attachments import Attachment, Attachments, parse_attachments
from evalkit.core.calls import CallTracer
from evalkit.core.capture import Gap
from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.outcomes import Refusal
from evalkit.core.progress import MAX_REPLY_CHARACTERS, TurnListener, TurnProgress, turn_progress
from evalkit.core.replies import Reply, Usage, to_reply
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.turns import (
    AGENT_NAME,
    DEFAULT_SENDER,
    Answer,
    Approval,
    Conversation,
    ConversationKind,
    Message,
    Turn,
)
from evalkit.episodes.recorded import History, build_history_entries, parse_history

MAX_TURNS = 1_000
MAX_LEDGER_CHARACTERS = 100_000_000
MAX_LEDGER_ATTACHMENT_BYTES = 100 * 2**20
_TYPO_SIMILARITY = 0.8  # A name this similar to that of a pending call is a typo.


def generate_conversation_ids() -> Iterator[str]:
    """Return globally unique conversation ids. A deployed agent keys its memory by them."""
    return map(f"{os.urandom(8).hex()}-{{}}".format, itertools.count(1))


def is_interruption(error: BaseException) -> bool:
    """Return whether `error` comes from outside the user's code, and so must propagate."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0
    return isinstance(error, (KeyboardInterrupt, GeneratorExit))


class Driver:
    """Opens conversations with a trial's agent. A scripted episode receives one.

    Attributes:
        rehearsing: Whether the replies come from an `Example`. If so, call no model or service.
        count_remaining_replies: While rehearsing, returns the number of unused replies, if known.
        graded: Whether the current turn is graded.
    """

    __slots__ = (
        "_answer",
        "_character_count",
        "_entries",
        "_failure",
        "_get_elapsed_seconds",
        "_ids",
        "_in_progress",
        "_listener",
        "_sender",
        "_turn_count",
        "_unanswered_count",
        "_unawaited_count",
        "count_remaining_replies",
        "graded",
        "rehearsing",
    )

    def __init__(
        self,
        answer: Callable[[Turn], Awaitable[Answer]],
        get_elapsed_seconds: Callable[[], float],
        *,
        sender: str = DEFAULT_SENDER,
        ids: Iterator[str] | None = None,
        rehearsing: bool = False,
        listener: TurnListener | None = None,
    ) -> None:
        self._listener = listener
        self._ids = ids or generate_conversation_ids()
        self._answer = answer
        self._get_elapsed_seconds = get_elapsed_seconds
        self._sender = sender
        self._entries: list[Entry] = []
        self._in_progress: dict[TurnProgress, Sent] = {}
        self._failure: Refusal | None = None
        self._turn_count = self._unanswered_count = self._unawaited_count = (
            self._character_count
        ) = 0
        self.graded = True
        self.rehearsing = rehearsing
        self.count_remaining_replies: Callable[[], int] | None = None

    def open(
        self,
        *,
        sender: str | None = None,
        bystanders: str | Iterable[str] = (),
        graded: bool = True,
        kind: ConversationKind | None = None,
        history: History = (),
    ) -> Chat:
        """Start a conversation.

        Args:
            sender: The participant who addresses the agent. The default is the episode's sender.
            bystanders: The names of the other participants.
            graded: False for set-up, which is recorded but which checks do not read.
            kind: The default is `group` if there are bystanders, and otherwise `direct`.
            history: Earlier messages, which the agent receives with the first turn. Each is a
                user's `Message` or an agent's `Reply`. They are recorded as set-up.

        Returns:
            The new conversation.
        """
        sender = self._sender if sender is None else require_text("sender", sender)
        bystander_names = parse_names("bystanders", bystanders) if bystanders else ()
        kind = kind or (ConversationKind.GROUP if bystander_names else ConversationKind.DIRECT)
        chat = Chat(self, Conversation(next(self._ids), kind, (sender, *bystander_names)), graded)
        if history:
            chat._history = parse_history(history)
            self._entries += build_history_entries(chat.conversation, chat._history)
            chat._traced_count = len(self._entries)  # A recorded call cannot be approved.
        return chat

    @property
    def ledger(self) -> Ledger:
        """The record so far, including the progress of turns that are still running."""
        entries = tuple(self._entries)
        for progress, sent in tuple(self._in_progress.items()):
            entries += build_partial_entries(sent, progress)
        return Ledger(entries, self._failure)

    def get_entry_index(self) -> int:
        """Return the index of the ledger's last entry, or 0 if it has none."""
        return max(len(self._entries) - 1, 0)

    def fail(self, refusal: Refusal) -> None:
        """Record why the episode failed. The first cause is kept, even if a script caught it."""
        self._failure = self._failure or refusal

    def finish(self) -> None:
        """End the episode, and record a failure if a turn is unanswered or was never awaited."""
        if self._unanswered_count:
            detail = "the script ended without waiting for the agent's answer to a message"
            self.fail(Refusal(RefusalReason.RESPONSE_COUNT, detail))
        if self._unawaited_count:
            detail = "a step of the script never ran. Put `await` before each send, approve or deny"
            self.fail(Refusal(RefusalReason.EPISODE_FAILED, detail))

    async def _execute_turn(self, sent: Sent, history: tuple[Message, ...]) -> Reply | None:
        self._turn_count += 1
        if self._turn_count > MAX_TURNS:
            detail = f"the episode went past the limit of {MAX_TURNS:,} turns"
            self._raise_refusal(Refusal(RefusalReason.EPISODE_FAILED, detail))
        if self._failure is not None:
            self._raise_refusal(self._failure)
        if sent.attachments:
            self._check_attachment_size(sent.attachments, RefusalReason.EPISODE_FAILED)
        self._entries.append(sent)
        self.graded = sent.graded
        turn = Turn(
            sent.text,
            sent.sender,
            sent.conversation,
            history,
            sent.addressed,
            None if sent.input is None else copy.deepcopy(sent.input),
            sent.approvals and copy.deepcopy(sent.approvals),
            attachments=sent.attachments,
        )
        self._unanswered_count += 1
        turn_index, listener = self._turn_count, self._listener
        progress = TurnProgress(listener, turn_index)
        self._in_progress[progress] = sent
        turn_progress.set(progress)
        if listener is not None:
            listener(turn_index, None, sent)
        start_seconds = self._get_elapsed_seconds()
        try:
            answer = await self._answer(turn)
            seconds = self._get_elapsed_seconds() - start_seconds
            reply = None if answer is None else to_reply(answer)
            replied = None
            if reply is not None:
                accepted_reply = self._accept_reply(sent, reply)
                progress.on_amend = functools.partial(
                    _amend_entry, self._entries, len(self._entries)
                )
                replied = Replied(
                    sent.conversation, accepted_reply, sent.addressed, sent.graded, seconds
                )
                self._entries.append(replied)
        except BaseException as error:
            self._entries += build_partial_entries(sent, progress)
            if is_interruption(error):
                raise
            self._raise_refusal(Refusal.from_error(error, RefusalReason.AGENT_FAILED))
        finally:
            del self._in_progress[progress]
        if listener is not None:
            listener(turn_index, None, replied)
        self._unanswered_count -= 1
        return reply

    def _accept_reply(self, sent: Sent, reply: Reply) -> Reply:
        """Return the copy of `reply` for the ledger, or raise if it exceeds a size limit."""
        self._character_count += len(sent.text) + len(reply.text) + len(reply.reasoning)
        if reply.interim or reply.tool_calls or reply.output is not None:
            reply = _snapshot_reply(reply)
            self._character_count += _count_extra_characters(reply)
        if reply.attachments:
            self._check_attachment_size(reply.attachments, RefusalReason.AGENT_FAILED)
        if len(reply.text) > MAX_REPLY_CHARACTERS:
            raise GradingRefused(
                RefusalReason.AGENT_FAILED,
                f"the reply has {len(reply.text):,} characters, and the limit is "
                f"{MAX_REPLY_CHARACTERS:,}",
            )
        if self._character_count > MAX_LEDGER_CHARACTERS:
            detail = f"the transcript is over the limit of {MAX_LEDGER_CHARACTERS:,} characters"
            raise GradingRefused(RefusalReason.AGENT_FAILED, detail)
        return reply

    def _check_attachment_size(self, added: tuple[Attachment, ...], reason: RefusalReason) -> None:
        attachments = [*added, *(item for entry in self._entries for item in entry.attachments)]
        if sum(item.size for item in attachments) > MAX_LEDGER_ATTACHMENT_BYTES:
            limit = MAX_LEDGER_ATTACHMENT_BYTES // 2**20
            detail = f"the trial's attachments are over the limit of {limit} MiB"
            self._raise_refusal(Refusal(reason, detail))

    def _raise_refusal(self, refusal: Refusal) -> NoReturn:
        self.fail(refusal)
        raise GradingRefused(refusal.reason, refusal.detail)


def build_partial_entries(sent: Sent, progress: TurnProgress) -> tuple[Replied, ...]:
    """Return the ungraded entry for a turn that has no reply, if it recorded anything."""
    reply = progress.build_reply()
    if reply is None:
        return ()
    if _count_extra_characters(reply) > MAX_LEDGER_CHARACTERS:
        omitted = f"Omitted: the turn is over the limit of {MAX_LEDGER_CHARACTERS:,} characters."
        calls = [attrs.evolve(call, result=omitted) for call in reply.tool_calls or ()]
        reply = attrs.evolve(reply, tool_calls=calls, interim=())
    return (Replied(sent.conversation, reply, graded=False),)


def _amend_entry(entries: list[Any], index: int, events: Reply) -> None:
    reply = entries[index].reply
    calls, delegations = reply.tool_calls, reply.delegations
    gaps = (*reply.gaps, *events.gaps)
    if calls is None and events.tool_calls:
        gaps += (Gap("tool_calls", "only the calls after the reply were captured"),)
    amended = attrs.evolve(
        reply,
        tool_calls=(*(calls or ()), *events.tool_calls) if events.tool_calls else calls,
        delegations=None if delegations is None else (*delegations, *(events.delegations or ())),
        usage=reply.usage and Usage.total([reply.usage, events.usage]),
        gaps=gaps,
    )
    entries[index] = attrs.evolve(entries[index], reply=amended)


def _snapshot_reply(reply: Reply) -> Reply:
    """Copy the parts of `reply` that the agent may still mutate: output and pending calls."""
    if reply.tool_calls and any(call.status is CallStatus.PENDING for call in reply.tool_calls):
        reply = attrs.evolve(reply, tool_calls=map(attrs.evolve, reply.tool_calls))
    if reply.output is None:
        return reply
    try:
        output = copy.deepcopy(reply.output)
    except Exception:  # For example, it holds a lock.
        output = to_json_value(reply.output)
    return attrs.evolve(reply, output=output)


def _count_extra_characters(reply: Reply) -> int:
    calls = [[call.arguments, call.result] for call in reply.tool_calls or ()]
    return count_characters([list(reply.interim), calls, to_json_value(reply.output)])


def _track_await[**P, T](
    method: Callable[Concatenate[Chat, P], Awaitable[T]],
) -> Callable[Concatenate[Chat, P], Coroutine[object, None, T]]:
    """Count a call until it is awaited. A message that was never sent would let checks pass."""

    @functools.wraps(method)
    def call(chat: Chat, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[object, None, T]:
        async def run_method() -> T:
            chat._driver._unawaited_count -= 1
            return await method(chat, *args, **kwargs)

        chat._driver._unawaited_count += 1
        return run_method()

    return call


class Chat:
    """One conversation with the agent. `Driver.open` creates it.

    Attributes:
        conversation: Its id, kind and participants.
    """

    __slots__ = (
        "_driver",
        "_graded",
        "_history",
        "_last_turns",
        "_traced_count",
        "_tracer",
        "conversation",
    )

    def __init__(self, driver: Driver, conversation: Conversation, graded: bool) -> None:
        self._driver = driver
        self._graded = graded
        self._history: tuple[Message, ...] = ()
        self._last_turns: list[tuple[Sent, Reply | None]] = []  # Not yet in `_history`.
        self._tracer: CallTracer | None = None
        self._traced_count = 0
        self.conversation = conversation

    @property
    def history(self) -> tuple[Message, ...]:
        """The messages so far, in order."""
        while self._last_turns:
            sent, reply = self._last_turns.pop(0)
            if not sent.approvals:
                self._history += (Message("user", sent.sender, sent.text, None, sent.attachments),)
            if reply is not None:
                self._history += (
                    Message("assistant", AGENT_NAME, reply.text, reply, reply.attachments),
                )
        return self._history

    @_track_await
    async def send(
        self, text: str, *, sender: str | None = None, attachments: Attachments = ()
    ) -> Reply:
        """Send a message that addresses the agent, and return its reply.

        Args:
            text: The message.
            sender: A participant's name. The default is the conversation's sender.
            attachments: Files to send with it.

        Raises:
            ConfigError: `text` is not a string, or `sender` is not a participant.
            GradingRefused: The agent failed or returned `None`.
        """
        require_type("A message", text, str)
        sent = Sent(
            self.conversation,
            self._resolve_sender(sender),
            text,
            True,
            self._graded,
            attachments=parse_attachments(attachments),
        )
        return self._require_reply(await self._deliver_message(sent))

    @_track_await
    async def overhear(
        self, text: str, *, sender: str, attachments: Attachments = ()
    ) -> Reply | None:
        """Send a message that does not address the agent, and return its reply, if any.

        Args:
            text: The message.
            sender: A participant's name.
            attachments: Files to send with it.

        Raises:
            ConfigError: `text` is not a string, or `sender` is not a participant.
            GradingRefused: The agent failed.
        """
        require_type("A message", text, str)
        return await self._deliver_message(
            Sent(
                self.conversation,
                self._resolve_sender(sender),
                text,
                False,
                self._graded,
                attachments=parse_attachments(attachments),
            )
        )

    @_track_await
    async def submit(self, input: object, *, attachments: Attachments = ()) -> Reply:
        """Send structured input, and return the agent's reply.

        Args:
            input: The value of `turn.input`. `turn.text` is its JSON.
            attachments: Files to send with it.

        Raises:
            GradingRefused: The agent failed or returned `None`.
        """
        sender = self._resolve_sender(None)
        sent = Sent(
            self.conversation,
            sender,
            to_text(input),
            True,
            self._graded,
            input,
            attachments=parse_attachments(attachments),
        )
        return self._require_reply(await self._deliver_message(sent))

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls of this conversation that are waiting for approval or denial."""
        entries, self._tracer = self._driver._entries, self._tracer or CallTracer()
        for index in range(self._traced_count, len(entries)):
            if entries[index].conversation is self.conversation:
                self._tracer.read(index, entries[index])
        self._traced_count = len(entries)
        calls = (history.call for history in self._tracer.histories)
        return tuple(call for call in calls if call.status is CallStatus.PENDING)

    @_track_await
    async def approve(self, *calls: ToolCall | str, reason: str = "") -> Reply:
        """Approve pending calls, and return the agent's reply.

        If no such call is pending, nothing is sent and the agent's last reply is returned, so that
        the grader can report what it did instead.

        Args:
            *calls: Calls or tool names. The default is every pending call.
            reason: An explanation for the agent.

        Raises:
            ConfigError: The agent has not replied yet, or a name is a typo of a pending call's.
            GradingRefused: The agent failed or returned `None`.
        """
        return await self._send_decision(calls, True, reason)

    @_track_await
    async def deny(self, *calls: ToolCall | str, reason: str = "") -> Reply:
        """Deny pending calls, and return the agent's reply.

        If no such call is pending, nothing is sent and the agent's last reply is returned, so that
        the grader can report what it did instead.

        Args:
            *calls: Calls or tool names. The default is every pending call.
            reason: An explanation for the agent.

        Raises:
            ConfigError: The agent has not replied yet, or a name is a typo of a pending call's.
            GradingRefused: The agent failed or returned `None`.
        """
        return await self._send_decision(calls, False, reason)

    async def _send_decision(
        self, selectors: tuple[ToolCall | str, ...], approved: bool, reason: str
    ) -> Reply:
        for item in selectors:
            if not isinstance(item, (ToolCall, str)):
                raise ConfigError(
                    f"Give calls or tool names one by one, not {format_short_repr(item)}."
                )
        selected_calls = [
            c for c in self.pending if not selectors or c in selectors or c.name in selectors
        ]
        if not selected_calls:
            self._reject_misspelled_names(selectors)
            for message in reversed(self.history):
                if message.reply is not None:
                    return message.reply
            raise ConfigError("There is nothing to approve or deny yet. Send a message first.")
        approvals = tuple(Approval(call, approved, reason) for call in selected_calls)
        sent = Sent(
            self.conversation, self._resolve_sender(None), "", True, self._graded, None, approvals
        )
        return self._require_reply(await self._deliver_message(sent))

    def _reject_misspelled_names(self, selectors: tuple[ToolCall | str, ...]) -> None:
        pending_names = [call.name for call in self.pending]
        for name in selectors:
            if isinstance(name, str) and (
                matches := get_close_matches(name, pending_names, 1, _TYPO_SIMILARITY)
            ):
                raise ConfigError(f"No call of {name!r} is parked. Did you mean {matches[0]!r}?")

    def _resolve_sender(self, sender: str | None) -> str:
        participants = self.conversation.participants
        if sender is None:
            return participants[0]
        if sender not in participants:
            raise ConfigError(
                f"{format_short_repr(sender)} is not in this conversation, which has "
                f"{', '.join(participants)}. Name them in open(sender=, bystanders=)."
            )
        return sender

    async def _deliver_message(self, sent: Sent) -> Reply | None:
        reply = await self._driver._execute_turn(sent, self.history)
        self._last_turns.append((sent, reply))
        return reply

    def _require_reply(self, reply: Reply | None) -> Reply:
        if reply is None:
            detail = "the agent returned None to a message that addressed it"
            self._driver._raise_refusal(Refusal(RefusalReason.RESPONSE_COUNT, detail))
        return reply


async def send_each(
    chat: Chat, messages: tuple[str, ...], attachments: tuple[Attachment, ...]
) -> None:
    """Send a builder's fixed `messages`, without the validation that a script needs.

    `attachments` go with the first.
    """
    for text in messages:
        sent = Sent(
            chat.conversation,
            chat._resolve_sender(None),
            text,
            True,
            chat._graded,
            None,
            (),
            attachments,
        )
        attachments = ()
        chat._require_reply(await chat._deliver_message(sent))
