"""Replacing an agent's report of its calls with a session's record of them."""

import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence

import attrs

from evalkit.core.capture import EvidenceKind
from evalkit.core.events import CallMisreported
from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.replies import Reply, to_reply
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.tool_set import ONLY_OBSERVED_CALLS
from evalkit.core.turns import Answer, Turn
from evalkit.environments.session import CallRecord, Session
from evalkit.environments.tool_set import SessionToolSet


class Observer:
    """Wraps an agent: it gives each turn its tools, and corrects the calls of each reply."""

    def __init__(self, session: Session, answer: Callable[[Turn], Awaitable[Answer]]) -> None:
        self.session, self._answer = session, answer
        self._open_turns: set[object] = set()
        self._unassigned: list[CallRecord] = []
        self._read_count = 0
        self._misreports: list[CallMisreported] = []
        self._call_counts: dict[int, int] = {}  # By the entry index of each corrected reply.

    async def answer(self, turn: Turn) -> Answer:
        session, token = self.session, object()
        self._open_turns.add(token)
        try:
            for approval in turn.approvals:
                session.apply_approval(approval, token)
            answer = await self._answer(attrs.evolve(turn, tools=SessionToolSet(session, token)))
        finally:
            self._open_turns.remove(token)
        if session.fatal_error is not None:
            raise session.fatal_error
        self._read_new_records()
        # Calls made between turns, or through the factory's tools, belong to the next reply.
        calls = [r.call for r in self._unassigned if r.turn not in self._open_turns]
        if answer is None and (turn.addressed or not calls):
            return None
        reply = Reply() if answer is None else to_reply(answer)
        self._unassigned = [r for r in self._unassigned if r.turn in self._open_turns]
        entry_index = session.get_entry_index() + 1
        reply = self._correct_reply(reply, calls, entry_index, 0, self._misreports)
        self._call_counts[entry_index] = len(reply.tool_calls or ())
        return reply

    def complete_ledger(self, ledger: Ledger) -> Ledger:
        """Return `ledger` with the session's events, and the calls that no reply has yet."""
        entries, misreports = list(ledger.entries), list(self._misreports)
        unassigned = [*self._unassigned, *self.session.records[self._read_count :]]
        late_calls = [record.call for record in unassigned]
        is_finished = ledger.failure is None and not self._open_turns
        if not is_finished and late_calls and entries and isinstance(entries[-1], Sent):
            entries.append(Replied(entries[-1].conversation, Reply(), graded=False))
        last_index = _find_last_reply(entries, is_graded=is_finished)
        for index, entry in enumerate(entries):
            # A target may add calls to a reply after returning it.
            start = self._call_counts.get(index, 0)
            calls = late_calls if index == last_index else []
            if isinstance(entry, Replied) and (calls or (entry.reply.tool_calls or ())[start:]):
                sink = misreports if is_finished else []
                reply = self._correct_reply(entry.reply, calls, index, start, sink)
                entries[index] = attrs.evolve(entry, reply=reply)
        events = (*ledger.events, *self.session.list_events(), *misreports)
        return attrs.evolve(ledger, entries=tuple(entries), events=events)

    def _read_new_records(self) -> None:
        records = self.session.records[self._read_count :]
        self._unassigned += records
        self._read_count += len(records)

    def _correct_reply(
        self,
        reply: Reply,
        observed: Sequence[ToolCall],
        entry_index: int,
        start: int,
        misreports: list[CallMisreported],
    ) -> Reply:
        """Correct the calls of `reply` from index `start` on, and append to `misreports`."""
        if reply.tool_calls is None:
            gaps = (*reply.gaps, ONLY_OBSERVED_CALLS)
            return attrs.evolve(reply, tool_calls=observed, gaps=gaps)
        names = {*self.session.environment.compiled_tools, *(call.name for call in observed)}
        calls, differences = merge_calls(reply.tool_calls[start:], observed, names)
        if not reply.find_gap(EvidenceKind.TOOL_CALLS):
            misreports += [CallMisreported(entry_index, *pair) for pair in differences]
        else:  # A partial report omits calls without misreporting them.
            misreports += [CallMisreported(entry_index, *pair) for pair in differences if pair[0]]
        return attrs.evolve(reply, tool_calls=(*reply.tool_calls[:start], *calls))


def _find_last_reply(entries: Sequence[Entry], *, is_graded: bool) -> int | None:
    indexes = [
        index
        for index, entry in enumerate(entries)
        if isinstance(entry, Replied) and (entry.graded or not is_graded)
    ]
    return max(indexes, default=None)


def merge_calls(
    reported: Sequence[ToolCall], observed: Sequence[ToolCall], tool_names: Collection[str]
) -> tuple[list[ToolCall], list[tuple[ToolCall | None, ToolCall | None]]]:
    """Return the calls that happened, and each (reported, observed) pair that differs.

    Calls of other tools than `tool_names` are kept as reported. So are attempts that did not reach
    a tool, which a framework rejected or holds for approval.
    """
    pairs = _pair_calls(reported, observed, tool_names)
    reports = {observed_index: reported[index] for index, observed_index in pairs.items()}
    differences: list[tuple[ToolCall | None, ToolCall | None]] = []
    corrected: deque[tuple[ToolCall, bool]] = deque()
    for index, call in enumerate(observed):
        if (report := reports.get(index)) is not None:
            # An agent receives a pending call as a `ToolError`.
            is_held = (report.status, call.status) == (CallStatus.FAILED, CallStatus.PENDING)
            has_other_status = report.status is not call.status and not is_held
            if has_other_status or _list_keys(report).isdisjoint(_list_keys(call)):
                differences.append((report, call))
            aliases = [name for name in (report.name, *report.aliases) if name not in tool_names]
            call = attrs.evolve(call, id=call.id or report.id, batch=report.batch, aliases=aliases)
        elif call.status in (CallStatus.EXECUTED, CallStatus.FAILED):
            differences.append((None, call))
        corrected.append((call, report is not None))
    calls = []
    for index, call in enumerate(reported):
        if index in pairs:  # The observed order is kept, whatever order was reported.
            is_reported = False
            while not is_reported:
                observed_call, is_reported = corrected.popleft()
                calls.append(observed_call)
        elif _find_tool_name(call, tool_names) is None:
            calls.append(call)
        elif call.status is CallStatus.EXECUTED:
            differences.append((call, None))
        else:
            calls.append(attrs.evolve(call, may_have_run=False, took_effect=False))
            if call.status is CallStatus.FAILED:
                differences.append((call, None))
    return [*calls, *(call for call, _ in corrected)], differences


def _pair_calls(
    reported: Sequence[ToolCall], observed: Sequence[ToolCall], tool_names: Collection[str]
) -> dict[int, int]:
    """Map indexes of `reported` to indexes of `observed`, pairing the closest matches first."""
    pairs: dict[int, int] = {}
    paired: set[int] = set()
    key_functions: list[Callable[[ToolCall], Collection[Hashable]]] = [
        lambda call: [(call.status, key) for key in _list_keys(call)],
        _list_keys,
        lambda call: [call.status],
    ]
    for list_keys in key_functions:
        queues: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, call in enumerate(observed):
            for key in list_keys(call) if index not in paired else ():
                queues[call.name, key].append(index)
        for index, call in enumerate(reported):
            name = _find_tool_name(call, tool_names)
            for key in list_keys(call) if name else ():
                queue = queues[name, key]
                while queue and index not in pairs:
                    if (candidate := queue.popleft()) not in paired:
                        pairs[index] = candidate
                        paired.add(candidate)
    return pairs


def _find_tool_name(call: ToolCall, tool_names: Collection[str]) -> str | None:
    return next((name for name in (call.name, *call.aliases) if name in tool_names), None)


def _list_keys(call: ToolCall) -> set[str]:
    candidates = (call.arguments, call.raw_arguments)
    return {json.dumps(each, sort_keys=True) for each in candidates if each is not None}
