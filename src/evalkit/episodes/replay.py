"""Execution of an episode with recorded replies in place of an agent."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit._utils.text import format_count
from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.outcomes import Refusal
from evalkit.core.replies import Reply
from evalkit.core.turns import DEFAULT_SENDER, Answer, Conversation, ConversationKind, Turn
from evalkit.episodes.driver import Driver
from evalkit.episodes.episode import Episode
lazy from evalkit._utils.event_loop import run_blocking

_SETUP_REPLY = Reply("Noted.", tool_calls=(), delegations=())


def replay_episode(
    episode: Episode[Any],
    replies: Sequence[Reply] | Callable[[Turn], Answer],
    *,
    seconds: float = 0.0,
) -> Ledger:
    """Return the ledger of `episode`, executed offline.

    Args:
        episode: The episode to execute.
        replies: The graded responses, in order. Set-up messages are then acknowledged, and
            bystanders get no reply. Alternatively, a function that answers every turn.
        seconds: The duration to record for each reply.
    """
    replay = Replay(episode, replies)
    _execute_blocking(episode, replay.driver)
    return replay.finish(seconds)


class Replay:
    """A driver whose agent gives recorded replies.

    Attributes:
        driver: The driver on which to execute the episode.
        answer: Answers each turn. Replace it to wrap `get_recorded_answer`.
    """

    def __init__(
        self, episode: Episode[Any], replies: Sequence[Reply] | Callable[[Turn], Answer]
    ) -> None:
        self._replies = replies
        self._remaining = [] if callable(replies) else list(reversed(replies))
        self.answer: Callable[[Turn], Awaitable[Answer]] = self.get_recorded_answer
        self.driver = Driver(
            lambda turn: self.answer(turn), lambda: 0.0, sender=episode.sender, rehearsing=True
        )
        self.driver.count_remaining_replies = None if callable(replies) else self._remaining.__len__

    async def get_recorded_answer(self, turn: Turn) -> Answer:
        if callable(self._replies):
            return self._replies(turn)
        if not turn.addressed:
            return None
        if not self.driver.graded:
            return _SETUP_REPLY
        if not self._remaining:
            detail = f"the episode needs more than {format_count(len(self._replies), 'reply')}"
            raise GradingRefused(RefusalReason.RESPONSE_COUNT, detail)
        return self._remaining.pop()

    def finish(self, seconds: float) -> Ledger:
        """Return the ledger, with `seconds` as the duration of each reply."""
        if self._remaining:
            detail = f"the episode ended with {format_count(len(self._remaining), 'reply')} unused"
            self.driver.fail(Refusal(RefusalReason.RESPONSE_COUNT, detail))
        ledger = self.driver.ledger
        if not seconds:
            return ledger
        timed = [attrs.evolve(e, seconds=seconds) if isinstance(e, Replied) else e for e in ledger]
        return attrs.evolve(ledger, entries=tuple(timed))


def _execute_blocking(episode: Episode[Any], driver: Driver) -> None:
    if episode.script is None:
        # It never suspends, so it needs no event loop.
        next(episode.execute(driver).__await__(), None)
    else:
        run_blocking(episode.execute(driver))


def build_ledger(replies: Sequence[Reply]) -> Ledger:
    """Return a ledger of untimed `replies` to empty messages, for grading without an episode."""
    conversation = Conversation("c1", ConversationKind.DIRECT, (DEFAULT_SENDER,))
    entries: list[Entry] = []
    for reply in replies:
        entries += [Sent(conversation, DEFAULT_SENDER, ""), Replied(conversation, reply)]
    return Ledger(tuple(entries))
