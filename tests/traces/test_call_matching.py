"""The indexed lookups of calls agree with a linear search."""

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.traces.call_matching import CallIndex, CallRecord, pair_calls
from evalkit.traces.conventions import SpanKind, Step
from evalkit.traces.parts import CallRequest, CallResult, SpanMessage

IDS = st.sampled_from([None, "a", "b"])
ARGUMENTS = st.sampled_from([None, {"n": 1}, {"n": [2]}, {"_unparsed": "x"}, {"_unparsed": "y"}])
REQUESTS = st.builds(CallRequest, IDS, st.sampled_from("fffg"), ARGUMENTS)
RESULTS = st.builds(CallResult, IDS, st.sampled_from([None, "f", "g"]), st.integers(0, 2))
OPERATIONS = st.one_of(
    st.tuples(st.just("request"), REQUESTS, st.integers(0, 2)),
    st.tuples(st.just("execute"), REQUESTS, st.booleans()),
    st.tuples(st.just("repeat"), REQUESTS, st.none() | RESULTS),
    st.tuples(st.just("answer"), RESULTS, st.none()),
    st.tuples(st.just("start"), st.none(), st.none()),
)


def has_arguments(request):
    return request.arguments is not None and "_unparsed" not in request.arguments


class LinearIndex:
    def __init__(self):
        self.records, self.claimed = [], set()

    def add_record(self, record):
        self.records.append(record)

    def start_input(self):
        self.claimed.clear()

    def merge_result(self, result):
        field, value = ("id", result.id) if result.id else ("name", result.name)
        records = [each for each in self.records if getattr(each.request, field) == value]
        if unanswered := [each for each in records if each.result is None]:
            unanswered[0].result = result
        return bool(records)

    def merge_execution(self, step, request):
        named = [each for each in self.records if each.request.name == request.name]
        same_id = [each for each in named if request.id and each.request.id == request.id]
        candidates = [each for each in same_id if not each.execution or each.execution.is_deferred]
        candidates = candidates or [
            each
            for each in named
            if not each.is_resolved
            and (
                each.request.arguments == request.arguments or not (each.request.id and request.id)
            )
        ]
        candidates.sort(key=lambda each: (each.request.arguments != request.arguments, -each.batch))
        if candidates:
            candidates[0].execution = step
        return bool(candidates)

    def merge_repeated(self, repeated):
        request = repeated.request
        same_id = [each for each in self.records if request.id and each.request.id == request.id]
        without_id = [each for each in self.records if not (each.request.id and request.id)]
        candidates = [
            each
            for each in [*without_id, *same_id]
            if each not in self.claimed and each.request.name == request.name
            if [each] == same_id
            or each.request.arguments == request.arguments
            or not has_arguments(each.request)
        ]
        if not candidates:
            return False
        record, known = candidates[-1], candidates[-1].request
        if has_arguments(known) and has_arguments(request) and known != request and record.result:
            return record.result == repeated.result
        self.claimed.add(record)
        record.result = record.result or repeated.result
        if not has_arguments(known) and request.arguments is not None:
            record.request = known._replace(arguments=request.arguments)
        return True


def apply_operations(index, operations):
    records, outcomes = [], []
    for ordinal, (kind, item, detail) in enumerate(operations):
        if kind == "request":
            records.append(CallRecord(item, detail))
            index.add_record(records[-1])
        elif kind == "execute":
            step = Step(ordinal, SpanKind.TOOL, is_deferred=detail)
            outcomes.append(index.merge_execution(step, item))
        elif kind == "repeat":
            outcomes.append(index.merge_repeated(CallRecord(item, result=detail)))
        elif kind == "answer":
            outcomes.append(index.merge_result(item))
        else:
            index.start_input()
    return outcomes, [attrs.asdict(record) for record in records]


@settings(max_examples=150)
@given(st.lists(OPERATIONS, min_size=15, max_size=40))
def test_index_agrees_with_linear_search(operations):
    assert apply_operations(CallIndex(), operations) == apply_operations(LinearIndex(), operations)


@given(st.lists(REQUESTS | RESULTS, min_size=4, max_size=12))
def test_result_answers_first_matching_call(parts):
    def is_answer(result, request):
        if result.id and request.id:
            return result.id == request.id
        return result.name in (None, request.name)

    expected = []
    for part in parts:
        unanswered = [pair for pair in expected if pair[1] is None]
        if isinstance(part, CallRequest):
            expected.append([part, None])
        elif answered := [pair for pair in unanswered if is_answer(part, pair[0])]:
            answered[0][1] = part
        else:
            expected.append([None, part])

    assert expected == [
        [item.request, item.result] if isinstance(item, CallRecord) else [None, item]
        for _, item in pair_calls([SpanMessage("assistant", parts)])
    ]
