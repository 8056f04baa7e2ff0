"""The progress of the current turn, recorded in case the turn never returns a reply."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar

import attrs

from evalkit._utils.text import truncate_text
from evalkit.core.capture import Gap
from evalkit.core.ledger import Entry
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import CallStatus, ToolCall

MAX_REPLY_CHARACTERS = 10_000_000

_TRUNCATED_STEP_CHARACTERS = 10_000
_UNFINISHED_CALL = "The call was still running when the turn ended. It may have taken effect."
_UNFINISHED_TURN = tuple(
    Gap(kind, "the turn did not finish") for kind in ("text", "tool_calls", "usage")
)

# A turn starts with a `Sent`, has calls and model steps, and ends with a `Replied` or `None`.
type TurnUpdate = Entry | ToolCall | Reply | None
# Takes the turn's index, the key of a call or else `None`, and the update.
type TurnListener = Callable[[int, Hashable, TurnUpdate], None]


class TurnProgress:
    """The calls and model steps of one turn. A target may write to it from any thread.

    If the turn ends without a reply, the driver puts `build_reply()` into the ledger, ungraded.
    """

    __slots__ = ("_calls", "_listener", "_steps", "_turn_index", "on_amend")

    def __init__(self, listener: TurnListener | None = None, turn_index: int = 0) -> None:
        self._listener, self._turn_index = listener, turn_index
        self._calls: dict[Hashable, ToolCall] = {}
        self._steps: list[Reply] = []
        self.on_amend: Callable[[Reply], None] | None = None

    def start_call(self, key: Hashable, call: ToolCall) -> None:
        """Record `call` just before its tool runs. It is `failed` until `record_call(key, ...)`."""
        running = attrs.evolve(
            call, status=CallStatus.FAILED, result=_UNFINISHED_CALL, may_have_run=False
        )
        self.record_call(key, running)

    def record_call(self, key: Hashable, call: ToolCall) -> None:
        """Record the latest state of the call that `key` identifies within the turn."""
        self._calls[key] = call
        if self._listener is not None:
            self._listener(self._turn_index, key, call)

    def record_step(self, step: Reply) -> None:
        """Record the text, reasoning and usage of one model response. Its calls are ignored."""
        if len(step.text) > MAX_REPLY_CHARACTERS:  # A refused reply must not be stored in full.
            step = attrs.evolve(step, text=truncate_text(step.text, _TRUNCATED_STEP_CHARACTERS))
        self._steps.append(step)
        if self._listener is not None:
            self._listener(self._turn_index, None, step)

    def amend_reply(self, events: Reply) -> None:
        """Add the calls, delegations, usage and gaps of `events` to the turn's finished reply.

        A target calls this before its teardown ends, for what happened after its last reply.
        """
        if self.on_amend is not None:
            self.on_amend(events)

    def build_reply(self) -> Reply | None:
        """Return everything recorded as one partial reply, or `None` if nothing was."""
        calls, steps = list(self._calls.values()), list(self._steps)
        if not calls and not steps:
            return None
        usages = [step.usage for step in steps]
        return Reply(
            tool_calls=calls,
            usage=Usage.total(usages) if any(usages) else None,
            interim=[text for step in steps for text in (*step.interim, step.text) if text.strip()],
            reasoning="\n\n".join(step.reasoning for step in steps if step.reasoning),
            gaps=_UNFINISHED_TURN,
            attachments=[item for step in steps for item in step.attachments],
        )


turn_progress: ContextVar[TurnProgress | None] = ContextVar("turn_progress", default=None)


def get_turn_progress() -> TurnProgress:
    """Return the current turn's record. Outside an episode it is one that nothing reads."""
    return turn_progress.get() or TurnProgress()
