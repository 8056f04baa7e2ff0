"""What the adapters share: conversations, groups, and the wait for approval."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import attrs

from evalkit._utils.errors import ServiceError
from evalkit._utils.json_value import to_text
from evalkit.adapters.attribution import TrialMonitor
from evalkit.adapters.recorder import CallRecord, ToolCallRecorder
from evalkit.core.attachments import Attachment
from evalkit.core.capture import Gap
from evalkit.core.media_blocks import MEDIA_BLOCKS, UNREADABLE_MEDIA, read_media_block
from evalkit.core.progress import get_turn_progress
from evalkit.core.reasoning import split_reasoning
from evalkit.core.replies import Reply
from evalkit.core.text_calls import has_unparsed_call
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.turns import Approval, ConversationKind, Turn
from evalkit.environments.approvals import execute_decisions
from evalkit.models.history import convert_history
from evalkit.models.request import ModelMessage

_MAX_DENIALS = 5
_SUPERSEDED = "A new message came before it was approved."
_UNPARSED_CALL = Gap("tool_calls", "the server did not parse a tool call, and returned it as text")


def format_denial(decision: Approval) -> str:
    """Return the result that the model receives for a denied call."""
    return f"This call was denied, and did not run. {decision.reason}".strip()


def build_reply(
    messages: Iterable[str], output: object = None, reasoning: Iterable[str] = ()
) -> Reply:
    """Build a reply from a run's message texts, its final output and its reasoning blocks.

    Structured output is also the text, so that text checks see it.
    """
    texts = [text for text in messages if text.strip()]
    if output is not None and texts[-1:] != [to_text(output)]:
        texts.append(to_text(output))
    parts = [split_reasoning(text) for text in texts]
    *interim, answer = [answer for answer, _ in parts] or [""]
    return Reply(
        answer,
        interim=[text for text in interim if text.strip()],
        output=None if isinstance(output, str) else output,
        reasoning="\n\n".join(filter(None, [*reasoning, *(inline for _, inline in parts)])),
        gaps=[_UNPARSED_CALL for text in (*interim, answer) if has_unparsed_call(text, ())],
    )


def add_media_blocks(reply: Reply, blocks: Iterable[Mapping[str, Any]]) -> Reply:
    """Add the files among `blocks` to `reply`, and a gap if one cannot be read."""
    files = [read_media_block(block) for block in blocks if block.get("type") in MEDIA_BLOCKS]
    gaps = [Gap("text", UNREADABLE_MEDIA)] if None in files else []
    return attrs.evolve(reply, attachments=[*filter(None, files)], gaps=(*reply.gaps, *gaps))


class Session(ABC):
    """One conversation. A subclass runs the framework and sets `pending`."""

    # The framework's own errors, whose tracebacks say less than the calls that led to them.
    framework_errors: ClassVar[tuple[type[Exception], ...]]

    def __init__(self) -> None:
        self.recorder = ToolCallRecorder()
        self.pending: list[CallRecord] = []
        self._decisions: dict[CallRecord, Approval] = {}
        self._group_messages: list[str] = []
        self._group_attachments: tuple[Attachment, ...] = ()
        self._recorded_history: list[ModelMessage] | None = None

    @abstractmethod
    async def send(self, turn: Turn) -> Reply:
        """Run the agent on a new message."""

    @abstractmethod
    async def resume(self, decisions: dict[CallRecord, Approval]) -> Reply:
        """Continue the run, now that every pending call is decided."""

    def take_recorded_history(self) -> list[ModelMessage]:
        """Return the history that the conversation started with. Later calls return nothing."""
        history, self._recorded_history = self._recorded_history or [], []
        return history

    def accepts_message(self) -> bool:
        """Whether `send` may be called."""
        return not self.pending

    def build_report(self, reply: Reply) -> Reply:
        return self.recorder.build_report(reply)

    async def answer(self, turn: Turn, trial: TrialMonitor) -> Reply | None:
        if self._recorded_history is None:
            self._recorded_history = convert_history(turn)
        if turn.conversation.kind is ConversationKind.GROUP and not turn.approvals:
            self._group_messages.append(f"{turn.sender}: {turn.text}")
            self._group_attachments += turn.attachments
            if not turn.addressed:
                return None
            turn = attrs.evolve(
                turn, text="\n\n".join(self._group_messages), attachments=self._group_attachments
            )
            self._group_messages, self._group_attachments = [], ()
        self.recorder.progress = get_turn_progress()
        direct_calls: list[ToolCall] = []
        try:
            with trial.enter_scope(self.recorder):
                if turn.approvals:
                    reply, direct_calls = await self._deliver_decisions(turn)
                else:
                    reply = await self._deliver_message(turn)
        except Exception as error:
            status = getattr(error, "status_code", None)
            if not isinstance(error, self.framework_errors) and not isinstance(status, int):
                raise
            message = f"{type(error).__name__}: {error}"
            raise ServiceError(message, status=status, fatal=status == 401) from error
        reply = self.build_report(reply)
        if direct_calls:
            return attrs.evolve(reply, tool_calls=[*direct_calls, *(reply.tool_calls or ())])
        return reply

    async def _deliver_decisions(self, turn: Turn) -> tuple[Reply, list[ToolCall]]:
        """Return the reply, and the approved calls that were executed outside the framework.

        The framework cannot resume a call that the environment held: it saw that call fail.
        """
        native_ids = {record.call.id for record in self.pending}
        names = {spec.name for spec in turn.tools.specs}
        held = [a for a in turn.approvals if a.call.id not in native_ids and a.call.name in names]
        message, calls = await execute_decisions(turn.tools, held)
        reply = Reply()
        if native := [approval for approval in turn.approvals if approval not in held]:
            reply = await self._apply_decisions(native)
        # A message would deny the calls that the framework still holds.
        if held and self.accepts_message():
            interim, files = [*reply.interim, reply.text], reply.attachments
            reply = await self._deliver_message(attrs.evolve(turn, text=message, approvals=()))
            reply = attrs.evolve(
                reply,
                interim=(*filter(str.strip, interim), *reply.interim),
                attachments=(*files, *reply.attachments),
            )
        return reply, calls

    async def _deliver_message(self, turn: Turn) -> Reply:
        """Deny the pending calls first: no framework takes a message while a call is pending."""
        interim: list[str] = []
        attachments: list[Attachment] = []
        for _ in range(_MAX_DENIALS):
            if self.accepts_message():
                reply = await self.send(turn)
                self.recorder.end_run(self.pending)
                return attrs.evolve(
                    reply,
                    interim=(*filter(str.strip, interim), *reply.interim),
                    attachments=(*attachments, *reply.attachments),
                )
            denials = [Approval(record.call, False, _SUPERSEDED) for record in self.pending]
            reply = await self._apply_decisions(denials)
            interim += (*reply.interim, reply.text)
            attachments += reply.attachments
        raise ServiceError(
            f"The agent had a pending call again after each of {_MAX_DENIALS} denials, so it "
            "could not be given the next message."
        )

    async def _apply_decisions(self, approvals: Iterable[Approval]) -> Reply:
        records_by_id = {record.call.id: record for record in self.pending}
        for approval in approvals:
            if approval.call.id not in records_by_id:
                raise ServiceError(
                    f"A call of {approval.call.name} was decided, but is not pending."
                )
            record = records_by_id[approval.call.id]
            self._decisions[record] = approval
            if not approval.approved:
                self.recorder.finish_call(record, CallStatus.DENIED, format_denial(approval))
        if len(self._decisions) < len(self.pending):
            return Reply()
        decisions = {record: self._decisions.pop(record) for record in self.pending}
        self.pending = []
        reply = await self.resume(decisions)
        self.recorder.end_run(self.pending)
        return reply


class FrameworkAgent:
    """One trial's agent."""

    def __init__(self, create_session: Callable[[], Session], trial: TrialMonitor) -> None:
        self._create_session, self._trial = create_session, trial
        self._sessions: dict[str, Session] = {}

    async def __call__(self, turn: Turn) -> Reply | None:
        if turn.conversation.id not in self._sessions:
            self._sessions[turn.conversation.id] = self._create_session()
        return await self._sessions[turn.conversation.id].answer(turn, self._trial)
