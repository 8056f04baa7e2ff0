"""The spans of one trace id, reduced to one step for each model call and tool execution."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from evalkit._utils.text import format_count
from evalkit._utils.validation import format_short_repr
from evalkit.traces.conventions import SpanKind, Step, classify_span, read_step
from evalkit.traces.otlp import LogRecord, Span
from evalkit.traces.parts import CallRequest, Text, Unreadable

_STEP_KINDS = (SpanKind.MODEL, SpanKind.TOOL)


class _Ancestry(NamedTuple):
    """A span's nearest ancestors: a model or tool step, a tool, and an agent."""

    step: Step | None = None
    tool: Step | None = None
    agent: Step | None = None


class SpanTree:
    """Indexes the spans and log records of one trace id, which may be in any order.

    Attributes:
        steps: The model calls and tool executions in start order, each once.
        agents: The agent spans that are not inside a tool, outermost first.
        gap_reasons: Why the steps may be incomplete.
        missing_parent_reason: Set if a span's parent is absent, so that others may be too.
    """

    def __init__(self, records: Iterable[Span | LogRecord]) -> None:
        self.gap_reasons: list[str] = []
        self.missing_parent_reason: str | None = None
        self.steps: list[Step] = []
        self.agents: list[Step] = []
        self._spans = _attach_log_records(list(records))
        self._ancestries: dict[Span, _Ancestry] = {}
        self._parents: dict[Span, Span] = {}
        kinds = {span: classify_span(span) for span in self._spans.values()}
        self._read_spans(kinds)
        self._find_opaque_spans(kinds)
        self._merge_duplicates()

    @property
    def is_relevant(self) -> bool:
        """Whether the trace concerns a model or a tool."""
        return bool(self.steps or self.agents or self.gap_reasons)

    @property
    def spans(self) -> Iterable[Span]:
        return self._spans.values()

    def is_inside_tool(self, step: Step) -> bool:
        return self._ancestries[step.span].tool is not None

    def get_agent(self, step: Step) -> Step | None:
        return self._ancestries[step.span].agent

    def collect_ancestors(self, spans: Iterable[Span]) -> set[Span]:
        """Return `spans` and all their ancestors."""
        collected: set[Span] = set()
        for first in spans:
            span: Span | None = first
            while span is not None and span not in collected:
                collected.add(span)
                span = self._parents.get(span)
        return collected

    def is_root(self, span: Span) -> bool:
        return span not in self._parents

    def _read_spans(self, kinds: dict[Span, SpanKind]) -> None:
        inherited: dict[Span | None, _Ancestry] = {None: _Ancestry()}
        for span in self._iterate_parents_first():
            ancestry = self._ancestries[span] = inherited[self._parents.get(span)]
            if (kind := kinds[span]) is SpanKind.AGENT:
                ancestry = ancestry._replace(agent=(step := read_step(span, kind)))
                self.agents += [step] if ancestry.tool is None else []
            elif kind in _STEP_KINDS:
                self.steps.append(step := read_step(span, kind))
                tool = step if kind is SpanKind.TOOL else ancestry.tool
                ancestry = ancestry._replace(step=step, tool=tool)
            inherited[span] = ancestry
            if span.dropped_count and kind is not SpanKind.OTHER:
                self.gap_reasons.append(
                    f"the span {format_short_repr(span.name)} dropped "
                    f"{format_count(span.dropped_count, 'attribute')} or events; raise "
                    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT and OTEL_SPAN_EVENT_COUNT_LIMIT"
                )

    def _iterate_parents_first(self) -> Iterator[Span]:
        spans = sorted(self._spans.values(), key=lambda span: (span.start, span.end))
        children = defaultdict(list)
        for span in spans:
            children[span.parent_id].append(span)
        visited: set[Span] = set()
        # Spans whose parent ids form a cycle have no root, and are reached last.
        for root in sorted(spans, key=lambda span: span.parent_id in self._spans):
            if root in visited:
                continue
            if root.parent_id:
                self.missing_parent_reason = (
                    f"the parent of the span {format_short_repr(root.name)} is missing, so the "
                    "trace is incomplete"
                )
            visited.add(root)
            queue = [root]
            for span in queue:
                yield span
                unvisited = [child for child in children[span.span_id] if child not in visited]
                visited.update(unvisited)
                self._parents.update(dict.fromkeys(unvisited, span))
                queue += unvisited

    def _find_opaque_spans(self, kinds: dict[Span, SpanKind]) -> None:
        """Record the spans in which a model or tool may have run unrecorded."""
        containers = self.collect_ancestors(step.span for step in self.steps)
        # A callback may attach an agent's steps to a sibling of its span.
        agent_parent_ids = {
            span.parent_id
            for span in containers
            if span.parent_id and kinds[span] is SpanKind.OTHER
        } & {step.span.span_id for step in self.steps}
        for span, kind in kinds.items():
            if span in containers or (
                kind is SpanKind.AGENT and span.parent_id in agent_parent_ids
            ):
                continue
            name = format_short_repr(span.name)
            if kind is SpanKind.AGENT:
                self.gap_reasons.append(f"the agent span {name} contains no model span")
            elif kind is SpanKind.UNKNOWN and self._ancestries[span].step is None:
                self.gap_reasons.append(f"the span {name} follows an unknown convention")

    def _merge_duplicates(self) -> None:
        """Merge the spans that several instrumented layers emitted for one operation."""
        inner_steps: defaultdict[Step, list[Step]] = defaultdict(list)
        for step in self.steps:
            if (outer := self._ancestries[step.span].step) and _is_wrapper(outer, step):
                inner_steps[outer].append(step)
        duplicates: set[Step] = set()
        for outer, steps in inner_steps.items():
            if outer.kind is SpanKind.MODEL:  # Several inner calls are retries, or a loop.
                outer.usage = outer.usage if len(steps) == 1 else None
                _fill_missing_fields(steps[-1], outer)
                duplicates.add(outer)
        for outer, steps in reversed(inner_steps.items()):
            if outer.kind is SpanKind.TOOL and len(steps) == 1:
                _fill_missing_fields(outer, steps[0])
                duplicates.add(steps[0])
        self.steps = [step for step in self.steps if step not in duplicates]
        self.steps.sort(key=lambda step: (step.span.start, step.span.end))
        self._merge_sibling_model_calls()

    def _merge_sibling_model_calls(self) -> None:
        """A callback's span is not the parent of the client's, but they overlap and share ids."""
        latest_steps: dict[str, Step] = {}
        unique_steps = []
        for step in self.steps:
            requests = step.list_output_parts(CallRequest)
            ids = list(filter(None, [step.response_id, *(request.id for request in requests)]))
            first = next(filter(None, map(latest_steps.get, ids)), None)
            if first and step.span.end <= first.span.end and _is_same_response(first, step):
                _fill_missing_fields(first, step)
            else:
                latest_steps.update(dict.fromkeys(ids, step))
                unique_steps.append(step)
        self.steps = unique_steps


def _is_same_response(first: Step, second: Step) -> bool:
    """Some servers give every response and call the same id, so the content must also agree."""
    requests = [step.list_output_parts(CallRequest) for step in (first, second) if step.outputs]
    is_same_usage = first.usage == second.usage or None in (first.usage, second.usage)
    return first.span.start < first.span.end and is_same_usage and requests[:1] == requests[-1:]


def _is_wrapper(outer: Step, inner: Step) -> bool:
    if outer.kind is not inner.kind:
        return False
    if outer.request is None or inner.request is None:
        return outer.kind is SpanKind.MODEL
    if outer.request.id and inner.request.id:
        return outer.request.id == inner.request.id
    arguments = (outer.request.arguments, inner.request.arguments)
    is_same_input = None in arguments or arguments[0] == arguments[1]
    return outer.request.name == inner.request.name and is_same_input


def _fill_missing_fields(step: Step, duplicate: Step) -> None:
    if _count_content_parts(duplicate) > _count_content_parts(step):
        step.outputs = duplicate.outputs
    for field in attrs.fields(Step):
        if getattr(step, field.name) is None:
            setattr(step, field.name, getattr(duplicate, field.name))
    if step.request and duplicate.request and step.request.arguments is None:
        step.request = step.request._replace(arguments=duplicate.request.arguments)
    if step.result and duplicate.result and duplicate.result.is_error:
        step.result = step.result._replace(is_error=True)


def _count_content_parts(step: Step) -> tuple[int, int, int]:
    """Rank two records of one response: by their calls, then by their recorded content."""
    requests = step.list_output_parts(CallRequest)
    contents = [each.arguments for each in requests]
    texts = [each.content for each in step.list_output_parts(Text)]
    recorded_count = sum(each is not None for each in contents) + any(texts)
    return len(requests), recorded_count, len(step.list_output_parts(Unreadable))


def _attach_log_records(records: list[Span | LogRecord]) -> dict[str, Span]:
    """Return the spans by id, with log records as events. An exporter may send either twice."""
    spans = {record.span_id: record for record in records if isinstance(record, Span)}
    seen: defaultdict[tuple[str, int], list[LogRecord]] = defaultdict(list)
    logs = (record for record in records if isinstance(record, LogRecord))
    for log in sorted(logs, key=lambda log: log.time):
        if log in (simultaneous := seen[log.span_id, log.time]):
            continue
        simultaneous.append(log)
        if (span := spans.get(log.span_id)) is None:
            span = Span(log.trace_id, log.span_id, "?", log.event.name, log.time, log.time, {}, [])
            spans[log.span_id] = span
        span.events.append(log.event)
        span.dropped_count += log.dropped_count
    return spans
