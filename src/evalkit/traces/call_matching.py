"""Joining the three records of a tool call: the request, the execution and the result.

A model span has the request, a tool span has the execution, and every later model span repeats
the request with the result. Any of them may be absent, and ids may be absent or reused.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from functools import partial
from heapq import heappop, heappush
from itertools import count, product

import attrs

from evalkit.core.calls import to_hashable
from evalkit.core.messages import UNPARSED_ARGUMENTS
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.traces.conventions import Step
from evalkit.traces.parts import CallRequest, CallResult, SpanMessage

type _Rank = tuple[int, ...]
type _Entry = tuple[_Rank, int, CallRecord]  # Equal ranks are ordered by insertion.

_ANY: Hashable = sentinel("_ANY")  # In a key, stands for any id, name or arguments.


@attrs.define(eq=False)
class CallRecord:
    """What is known of one call. `result` is what the model received."""

    request: CallRequest
    batch: int | None = None
    result: CallResult | None = None
    execution: Step | None = None

    @property
    def is_resolved(self) -> bool:
        return self.result is not None or self.execution is not None

    def list_results(self) -> list[CallResult]:
        results = (self.result, self.execution.result if self.execution else None)
        return [result for result in results if result is not None]

    def build_call(self) -> ToolCall:
        """Return the call. If it is unresolved, whether it ran is unknown."""
        requested = arguments = self.request.arguments
        execution = self.execution.request if self.execution else None
        executed = execution.arguments if execution else None
        # Arguments with no key in common are an emitter's wrapper, not a change.
        if executed is not None and (requested is None or requested.keys() & executed.keys()):
            arguments = executed
        results = self.list_results()
        status = CallStatus.EXECUTED if results else CallStatus.DENIED
        if self.execution and self.execution.is_deferred:
            status = CallStatus.DENIED if self.result else CallStatus.PENDING
        elif any(result.is_error for result in results):
            status = CallStatus.FAILED
        return ToolCall(
            self.request.name,
            {UNPARSED_ARGUMENTS: None} if arguments is None else arguments,
            status=status,
            result=next((result.value for result in results if result.value is not None), None),
            id=self.request.id,
            batch=self.batch,
            may_have_run=status is CallStatus.DENIED,
            raw_arguments=None if requested == arguments else requested,
        )


class _Queues:
    """Priority queues of records by key. A record may be in several, and leaves each lazily."""

    def __init__(self) -> None:
        self._heaps: defaultdict[Hashable, list[_Entry]] = defaultdict(list)
        self._skipped: list[tuple[Hashable, _Entry]] = []
        self._counter = count()

    def add_record(self, record: CallRecord, rank: _Rank, keys: Iterable[Hashable]) -> None:
        entry = (rank, next(self._counter), record)
        for key in keys:
            heappush(self._heaps[key], entry)

    def find_first(
        self,
        keys: Iterable[Hashable],
        is_current: Callable[[CallRecord], bool],
        skip: Container[CallRecord] = (),
    ) -> CallRecord | None:
        """Return the record of the lowest rank under any of `keys`.

        A record that is not current is dropped, and one in `skip` is until `restore_skipped`.
        """
        heads = []
        for key in keys:
            heap = self._heaps.get(key)
            while heap:
                if not is_current(record := heap[0][-1]):
                    heappop(heap)
                elif record in skip:
                    self._skipped.append((key, heappop(heap)))
                else:
                    heads.append(heap[0])
                    break
        return min(heads)[-1] if heads else None

    def restore_skipped(self) -> None:
        while self._skipped:
            key, entry = self._skipped.pop()
            heappush(self._heaps[key], entry)


def pair_calls(messages: Iterable[SpanMessage]) -> list[tuple[int, CallRecord | CallResult]]:
    """Return each call with its result, and each result with no call, by message index.

    A result answers the first unanswered call with its id or, if either has no id, its name.
    """
    items: list[tuple[int, CallRecord | CallResult]] = []
    unanswered = _Queues()
    for index, message in enumerate(messages):
        for part in message.parts:
            if isinstance(part, CallRequest):
                items.append((index, record := CallRecord(part, index)))
                keys = product((part.id or None, _ANY), (part.name, _ANY))
                unanswered.add_record(record, (), keys)
            elif isinstance(part, CallResult):
                name = _ANY if part.name is None else part.name
                lookups = [(part.id, _ANY), (None, name)] if part.id else [(_ANY, name)]
                if answered := unanswered.find_first(lookups, _is_unanswered):
                    answered.result = part
                else:
                    items.append((index, part))
    return items


class CallIndex:
    """The calls of one conversation. A lookup's time does not depend on how many share an id."""

    def __init__(self) -> None:
        self._ordinals: dict[CallRecord, int] = {}
        self._by_id: defaultdict[str, list[CallRecord]] = defaultdict(list)
        self._names: set[str] = set()
        self._claimed: set[CallRecord] = set()
        self._unanswered, self._unexecuted, self._latest = _Queues(), _Queues(), _Queues()

    def add_record(self, record: CallRecord) -> CallRecord:
        request = record.request
        self._ordinals[record] = len(self._ordinals)
        self._names.add(request.name)
        if request.id:
            self._by_id[request.id].append(record)
        self._unanswered.add_record(record, (), [(request.id, _ANY), (_ANY, request.name)])
        self._index_arguments(record)
        return record

    def _index_arguments(self, record: CallRecord) -> None:
        request, ordinal = record.request, self._ordinals[record]
        ids, arguments = (request.id or None, _ANY), to_hashable(request.arguments)
        keys = product([request.name], ids, (arguments, _ANY))
        self._unexecuted.add_record(record, (-(record.batch or 0), ordinal), keys)
        keys = product([request.name], ids, [arguments if _has_arguments(request) else _ANY])
        self._latest.add_record(record, (-ordinal,), keys)

    def start_input(self) -> None:
        """Start on another model input, which may repeat each call once."""
        self._claimed.clear()
        self._latest.restore_skipped()

    def merge_repeated(self, repeated: CallRecord) -> bool:
        """Merge a call from a model's input into the latest match that it has not yet repeated.

        Returns:
            Whether there was one.
        """
        request = repeated.request
        if (record := self._find_repeated(request)) is None:
            return False
        known = record.request
        if _has_arguments(known) and _has_arguments(request) and known != request and record.result:
            return record.result == repeated.result  # Otherwise, another call has reused the id.
        self._claimed.add(record)
        record.result = record.result or repeated.result
        if not _has_arguments(known) and request.arguments not in (None, known.arguments):
            record.request = known._replace(arguments=request.arguments)
            self._index_arguments(record)
        return True

    def _find_repeated(self, request: CallRequest) -> CallRecord | None:
        match self._by_id.get(request.id or ""):
            case [only] if only.request.name == request.name and only not in self._claimed:
                return only

        def is_current(record: CallRecord) -> bool:
            known = record.request
            return known.arguments == request.arguments or not _has_arguments(known)

        arguments = to_hashable(request.arguments)
        for call_id in (request.id, None) if request.id else (_ANY,):
            keys = [(request.name, call_id, arguments), (request.name, call_id, _ANY)]
            if record := self._latest.find_first(keys, is_current, self._claimed):
                return record
        return None

    def merge_result(self, result: CallResult) -> bool:
        """Merge a result whose call is not beside it. Return whether the call is known."""
        key = (result.id, _ANY) if result.id else (_ANY, result.name)
        if unanswered := self._unanswered.find_first([key], _is_unanswered):
            unanswered.result = result
        return result.id in self._by_id if result.id else result.name in self._names

    def merge_execution(self, step: Step, request: CallRequest) -> bool:
        """Merge a tool span into the call that requested it. Return whether there is one.

        An equal id is preferred, then equal arguments, then the latest batch.
        """

        def is_current(has_same_id: bool, has_same_arguments: bool, record: CallRecord) -> bool:
            if has_same_arguments and record.request.arguments != request.arguments:
                return False
            if has_same_id:
                return record.execution is None or record.execution.is_deferred
            return not record.is_resolved

        arguments = to_hashable(request.arguments)
        lookups: list[tuple[object, object]] = [(_ANY, arguments), (_ANY, _ANY)]
        if request.id:
            lookups = [(request.id, arguments), (request.id, _ANY), (_ANY, arguments), (None, _ANY)]
        for call_id, expected in lookups:
            is_match = partial(is_current, isinstance(call_id, str), expected is not _ANY)
            if record := self._unexecuted.find_first([(request.name, call_id, expected)], is_match):
                record.execution = step
                return True
        return False


def _is_unanswered(record: CallRecord) -> bool:
    return record.result is None


def _has_arguments(request: CallRequest) -> bool:
    return request.arguments is not None and UNPARSED_ARGUMENTS not in request.arguments
