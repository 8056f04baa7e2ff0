"""Tracing each tool call through the turns in which it was reported."""

from collections import defaultdict, deque
from collections.abc import Hashable

import attrs

from evalkit.core.events import EnvironmentOpened
from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.outcomes import CallReference
from evalkit.core.tool_calls import CallStatus, ToolCall

# A call that failed was still started, and may have had part of its effect.
_STARTED_STATUSES = (CallStatus.EXECUTED, CallStatus.FAILED)

# The results of calls that wait for another call's approval. A later report continues them.
QUEUED_RESULT = "Not run, while another call is parked."
SUSPENDED_RESULT = "Started, and suspended while a call of its sub-agent is pending."


@attrs.define
class CallHistory:
    """One call, from its first report to its resolution. `call` is its latest report."""

    call: ToolCall
    # The ledger index of the first report, and the index in that reply, equal within a batch.
    issued: tuple[int, int]
    latest_call_index: int = attrs.field(default=0, kw_only=True)
    reported_at: list[int] = attrs.Factory(list)
    parked: bool = False
    approved: bool = False
    is_observed: bool = False  # Its tool is an environment's, so it cannot run unrecorded.

    @property
    def reference(self) -> CallReference:
        """The location of `call`."""
        return CallReference(self.reported_at[-1], self.latest_call_index)

    @property
    def is_pending(self) -> bool:
        return self.call.status is CallStatus.PENDING

    @property
    def is_open(self) -> bool:
        """Whether a later report may continue it."""
        return self.is_pending or self.call.result in (QUEUED_RESULT, SUSPENDED_RESULT)

    @property
    def ran(self) -> bool:
        return self.call.status in _STARTED_STATUSES

    @property
    def may_have_run(self) -> bool:
        """Whether its denial was not enforced, or it was approved and never reported again."""
        return self.call.may_have_run or (
            self.approved and self.is_pending and not self.is_observed
        )


def trace_calls(ledger: Ledger, entry_indexes: frozenset[int]) -> list[CallHistory]:
    """Return the calls reported at any of the `entry_indexes`, as of the last of them."""
    tracer = CallTracer()
    for entry_index, entry in enumerate(ledger.entries[: max(entry_indexes, default=-1) + 1]):
        tracer.read(entry_index, entry)
    for event in ledger.events:
        if isinstance(event, EnvironmentOpened):
            for history in tracer.histories:
                history.is_observed = history.call.name in event.tools
    return [h for h in tracer.histories if not entry_indexes.isdisjoint(h.reported_at)]


class CallTracer:
    """Builds the `histories` of the calls in the entries that it reads, in order.

    Servers reuse ids, and an approval covers only the arguments that were displayed. So a report
    continues an earlier call only if that is open, with the same name, id and arguments.
    """

    def __init__(self) -> None:
        self.histories: list[CallHistory] = []
        self._open_calls: defaultdict[Hashable, deque[CallHistory]] = defaultdict(deque)

    def read(self, entry_index: int, entry: Entry) -> None:
        """Add the calls or the approvals of the ledger entry at `entry_index`."""
        conversation_id = entry.conversation.id
        if isinstance(entry, Sent):
            decisions = {_list_keys(conversation_id, a.call)[0]: a for a in entry.approvals}
            for key, approval in decisions.items():
                for history in self._open_calls[key]:
                    if history.is_pending and history.call.arguments == approval.call.arguments:
                        history.approved = approval.approved
            return
        for call_index, (batch_start, call) in enumerate(_enumerate_calls(entry)):
            history = self._read_call(conversation_id, call, (entry_index, batch_start))
            history.latest_call_index = call_index

    def _read_call(
        self, conversation_id: str, call: ToolCall, issued: tuple[int, int]
    ) -> CallHistory:
        is_pending = call.status is CallStatus.PENDING
        is_open = is_pending or call.result in (QUEUED_RESULT, SUSPENDED_RESULT)
        keys = _list_keys(conversation_id, call) if is_open or self._open_calls else []
        history = next(filter(None, (self._find_open_call(k, call, issued[0]) for k in keys)), None)
        if history is None:
            history = CallHistory(call, issued)
            self.histories.append(history)
            if is_open:
                if call.id is not None and call.arguments:  # A later report may omit them.
                    keys.append((conversation_id, call.name, call.id, to_hashable({})))
                for key in keys:
                    self._open_calls[key].append(history)
        elif not call.arguments:
            earlier = history.call
            call = attrs.evolve(
                call, arguments=earlier.arguments, raw_arguments=earlier.raw_arguments
            )
        history.call = call
        history.parked |= is_pending
        history.reported_at.append(issued[0])
        return history

    def _find_open_call(
        self, key: Hashable, call: ToolCall, entry_index: int
    ) -> CallHistory | None:
        queue = self._open_calls.get(key)
        while queue and not queue[0].is_open:
            queue.popleft()
        if not queue:
            return None
        history = queue[0]
        if call.status is CallStatus.PENDING:
            if history.reported_at[-1] == entry_index:  # Two equal calls in one reply.
                return None
            queue.rotate(-1)
        return history


def _list_keys(conversation_id: str, call: ToolCall) -> list[Hashable]:
    return [
        (conversation_id, call.name, call.id, to_hashable(arguments))
        for arguments in (call.arguments, call.raw_arguments)
        if arguments is not None
    ]


def to_hashable(value: object) -> Hashable:
    """Return a key for JSON data, which is equal for equal data."""
    if isinstance(value, dict):
        return frozenset(zip(value, map(to_hashable, value.values()), strict=True))
    return tuple(map(to_hashable, value)) if isinstance(value, list) else value


def _enumerate_calls(entry: Replied) -> list[tuple[int, ToolCall]]:
    batch_starts: dict[int, int] = {}
    return [
        (index if call.batch is None else batch_starts.setdefault(call.batch, index), call)
        for index, call in enumerate(entry.reply.tool_calls or ())
    ]
