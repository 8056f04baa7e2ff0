"""Telling which calls a paused graph is waiting on, and what answer it expects."""

from collections.abc import Callable
from typing import Any, Literal

from evalkit._utils.errors import ServiceError
from evalkit._utils.json_value import list_strings, to_json_value
from evalkit._utils.records import frozen
from evalkit.adapters.langgraph_callbacks import GraphHandler
from evalkit.adapters.recorder import CallRecord, ToolCallRecorder
from evalkit.adapters.session import format_denial
from evalkit.core.turns import Approval

type Resume = Callable[[Any, bool], object]


@frozen
class Pause:
    """One interrupt, or with no `id`, a breakpoint. A question is about no tool's call."""

    id: str | None
    value: Any
    records: list[CallRecord]
    form: Literal["decisions", "decision", "flag", "question"]

    @property
    def is_question(self) -> bool:
        return self.form == "question"

    def build_answer(self, decisions: list[Approval], resume: Resume | None) -> object:
        """What `interrupt()` is to return."""
        answers = [
            {"type": "approve"} if d.approved else {"type": "reject", "message": format_denial(d)}
            for d in decisions
        ]
        if self.form == "decisions":
            return {"decisions": answers}
        if self.form == "decision":
            return answers[0]
        if len({decision.approved for decision in decisions}) > 1:
            names = ", ".join(record.call.name for record in self.records)
            raise ServiceError(f"One interrupt covers {names}. Approve or deny them together.")
        return resume(self.value, decisions[0].approved) if resume else decisions[0].approved


def find_pauses(state: Any, handler: GraphHandler) -> list[Pause]:
    recorder = handler.recorder
    # A task that has finished since keeps its interrupt in the snapshot.
    interrupts = {i.id: i for t in state.tasks if t.name in state.next for i in t.interrupts}
    unstarted = [record for record in recorder.open_records if not record.is_started]
    if not interrupts and state.next:
        records = unstarted or recorder.add_calls((None, node, {}) for node in state.next)
        return [Pause(None, None, records, "flag")]
    pauses = []
    for interrupt in interrupts.values():
        source = handler.interrupt_sources.get(interrupt.id, "interrupt")
        pauses.append(_create_pause(interrupt.id, interrupt.value, source, unstarted, recorder))
        unstarted = [record for record in unstarted if record not in pauses[-1].records]
    return pauses


def _create_pause(
    id: str,
    value: Any,
    source: CallRecord | str,
    unstarted: list[CallRecord],
    recorder: ToolCallRecorder,
) -> Pause:
    # These two are the forms of LangChain's HumanInTheLoopMiddleware.
    match value:
        case {"action_requests": list(requests)}:
            remaining = list(unstarted)
            return Pause(
                id, value, [_take_record(remaining, r, recorder) for r in requests], "decisions"
            )
        case {"type": "tool_approval", "name": str(), "args": dict()}:
            return Pause(id, value, [_take_record(list(unstarted), value, recorder)], "decision")
    if isinstance(source, CallRecord):
        return Pause(id, value, [source], "flag")
    plain = to_json_value(value)
    if unstarted:
        words = set(list_strings(plain))
        named = [record for record in unstarted if words & {record.call.name, record.native_id}]
        return Pause(id, value, named or unstarted, "flag")
    arguments = plain if isinstance(plain, dict) else {"value": plain}
    return Pause(id, value, recorder.add_calls([(None, source, arguments)]), "question")


def _take_record(
    unstarted: list[CallRecord], request: dict[str, Any], recorder: ToolCallRecorder
) -> CallRecord:
    name, arguments = request["name"], to_json_value(request["args"])
    for record in unstarted:
        if (record.call.name, record.requested_arguments) == (name, arguments):
            unstarted.remove(record)
            return record
    return recorder.add_calls([(None, name, arguments)])[0]
