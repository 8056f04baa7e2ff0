"""Capturing the spans that an agent emits in this process, separately for each trial."""

import threading
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import attrs
from opentelemetry import logs, trace
from opentelemetry.context import Context
from opentelemetry.sdk.logs import LogRecordProcessor, ReadWriteLogRecord
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling

from evalkit._utils.json_value import to_json_value
from evalkit._utils.validation import format_short_repr
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.replies import Reply, to_reply
from evalkit.core.scope import run_scope
from evalkit.core.turns import Answer
from evalkit.traces.conventions import SpanKind, classify_span
from evalkit.traces.otlp import LogRecord, Span, SpanEvent, create_log_event
from evalkit.traces.span_replies import build_reply
from evalkit.traces.span_tree import SpanTree
from evalkit.traces.span_turns import read_single_turn
from evalkit.traces.tool_results import NO_ERROR_FLAG

active_capture: ContextVar[SpanCapture | None] = ContextVar("active_capture", default=None)

_NO_ERROR_STATUS = Gap(
    EvidenceKind.TOOL_ERRORS, "the spans do not record whether a tool call failed"
)


@attrs.define(eq=False)
class SpanCapture:
    """The spans of one trial's agent that are not yet part of a reply."""

    records: list[Span | LogRecord] = attrs.Factory(list)
    gap_reasons: list[str] = attrs.Factory(list)
    is_closed: bool = False

    async def capture_turn(self, call_agent: Callable[[], Awaitable[Answer]]) -> Answer:
        """Return the agent's answer, with the tool calls and usage that its spans record."""
        _router.start_turn(self)
        try:
            with active_capture.set(self):
                answer = await call_agent()
        finally:
            records, gap_reasons = _router.finish_turn(self)
        tree = SpanTree(records)
        tree.gap_reasons += gap_reasons
        recorded = build_reply(read_single_turn(tree), None)
        if answer is None and not recorded.tool_calls:
            return None
        return _merge_replies(to_reply("" if answer is None else answer), recorded)


def _merge_replies(reply: Reply, recorded: Reply) -> Reply:
    """The agent's own `tool_calls` and `usage` are retained only if the spans have none."""
    changes: dict[str, Any] = {}
    kinds: list[EvidenceKind] = []
    if recorded.tool_calls is not None or reply.tool_calls is None:
        changes["tool_calls"] = recorded.tool_calls
        kinds += [EvidenceKind.TOOL_CALLS, EvidenceKind.TOOL_ERRORS]
    if recorded.usage is not None or reply.usage is None:
        changes["usage"] = recorded.usage
        kinds.append(EvidenceKind.USAGE)
    gaps = [_NO_ERROR_STATUS if gap == NO_ERROR_FLAG else gap for gap in recorded.gaps]
    return attrs.evolve(
        reply,
        gaps=[*reply.gaps, *(gap for gap in gaps if gap.kind in kinds)],
        refused=reply.refused or recorded.refused,
        cut_off=reply.cut_off or recorded.cut_off,
        **changes,
    )


class _OpenSpan(NamedTuple):
    """A span that has not ended. `owner` is `None` if it may belong to any trial."""

    span: ReadableSpan
    owner: SpanCapture | None


class _SpanRouter(SpanProcessor):
    """Passes each span to the capture of its parent, or else to that of the current context.

    It runs beside the user's processors, and neither creates nor changes a span.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._providers: WeakSet[Any] = WeakSet()
        self._open_spans: dict[int, _OpenSpan] = {}
        self._answering: set[SpanCapture] = set()

    def start_turn(self, capture: SpanCapture) -> None:
        with self._lock:
            # Not earlier: the global provider can be set only once, and the factory may set it.
            if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                trace.set_tracer_provider(TracerProvider())
            provider = trace.get_tracer_provider()
            self._register(provider, "add_span_processor", self)
            self._register(logs.get_logger_provider(), "add_log_record_processor", _log_router)
            sampler = getattr(provider, "sampler", sampling.ALWAYS_ON)
            if sampler not in (sampling.ALWAYS_ON, sampling.DEFAULT_ON):
                capture.gap_reasons.append("the tracer provider has a sampler that may drop spans")
            self._answering.add(capture)

    def finish_turn(self, capture: SpanCapture) -> tuple[list[Span | LogRecord], list[str]]:
        """Remove and return the records and gap reasons of `capture`."""
        with self._lock:
            self._answering.discard(capture)
            records, reasons = capture.records, capture.gap_reasons
            capture.records, capture.gap_reasons = [], []
            unfinished = [
                span for span, owner in self._open_spans.values() if owner in (capture, None)
            ]
        return records, reasons + [
            f"the span {format_short_repr(span.name)} had not ended when the agent returned"
            for span in unfinished
            if classify_span(_convert_span(span)) is not SpanKind.OTHER
        ]

    def on_start(self, span: ReadableSpan, parent_context: Context | None = None) -> None:
        with self._lock:
            owner = self._find_owner(span.parent.span_id if span.parent else 0)
            if owner is None and (run_scope.get() is not None or not self._answering):
                return  # It belongs to a judge, a simulated user or another target.
            if span.context is not None:
                is_live = owner is not None and not owner.is_closed
                self._open_spans[span.context.span_id] = _OpenSpan(span, owner if is_live else None)

    def on_end(self, span: ReadableSpan) -> None:
        with self._lock:
            if span.context is None or not (
                entry := self._open_spans.pop(span.context.span_id, None)
            ):
                return
            converted = _convert_span(span)
            if entry.owner is not None:
                entry.owner.records.append(converted)
            elif classify_span(converted) is not SpanKind.OTHER:
                for capture in self._answering:
                    capture.gap_reasons.append(
                        f"the span {format_short_repr(span.name)} started outside the trial's "
                        "context; run the agent's threads with contextvars.copy_context().run"
                    )

    def add_log_record(self, record: LogRecord) -> None:
        with self._lock:
            if (owner := self._find_owner(int(record.span_id, 16))) is not None:
                owner.records.append(record)

    def _find_owner(self, span_id: int) -> SpanCapture | None:
        entry = self._open_spans.get(span_id)
        return (entry.owner if entry else None) or active_capture.get()

    def _register(self, provider: object, method_name: str, processor: object) -> None:
        if provider not in self._providers and hasattr(provider, method_name):
            self._providers.add(provider)
            getattr(provider, method_name)(processor)


class _LogRouter(LogRecordProcessor):
    """Passes on the GenAI events of instrumentation that emits its messages as log records."""

    def on_emit(self, log_record: ReadWriteLogRecord) -> None:
        record = log_record.log_record
        attributes = _convert_attributes(record.attributes)
        name = str(record.event_name or attributes.get("event.name"))
        if name.startswith("gen_ai."):
            event = create_log_event(name, attributes, to_json_value(record.body))
            time = record.timestamp or record.observed_timestamp
            span_id, dropped_count = f"{record.span_id or 0:x}", log_record.dropped_attributes
            _router.add_log_record(LogRecord("", span_id, time, event, dropped_count))

    def shutdown(self, timeout_millis: float = 0, **_options: object) -> None:
        pass

    def force_flush(self, timeout_millis: int = 0) -> bool:
        return True


def _convert_span(span: ReadableSpan) -> Span:
    is_error = span.status.status_code is trace.StatusCode.ERROR
    return Span(
        "",
        f"{span.context.span_id:x}" if span.context else "",
        f"{span.parent.span_id:x}" if span.parent else "",
        span.name,
        span.start_time or 0,
        span.end_time or 0,
        _convert_attributes(span.attributes),
        [SpanEvent(event.name, _convert_attributes(event.attributes)) for event in span.events],
        (span.status.description or "") if is_error else None,
        span.dropped_attributes + span.dropped_events,
        span.instrumentation_scope.name if span.instrumentation_scope else "",
    )


def _convert_attributes(attributes: Mapping[str, object] | None) -> dict[str, Any]:
    converted: dict[str, Any] = to_json_value(attributes or {})
    return converted


_router, _log_router = _SpanRouter(), _LogRouter()
