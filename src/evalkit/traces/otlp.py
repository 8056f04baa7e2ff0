"""Spans and log records, decoded from OTLP JSON or from the Python SDK's console format."""

import base64
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import attrs

from evalkit.core.messages import Json

_SPAN_KEYS = ("resourceSpans", "resource_spans", "batches")
_SCOPE_KEYS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_LOG_KEYS = ("resourceLogs", "resource_logs")
_EXPORT_KEYS = frozenset({*_SPAN_KEYS, *_LOG_KEYS, "resourceMetrics", "resource_metrics"})
_ERROR_CODES = (2, "2", "STATUS_CODE_ERROR", "ERROR")
_REMOTE_PARENT_FLAG = 0x200
_MAX_NANOSECONDS = 2**63


class SpanEvent(NamedTuple):
    """A span event, or a log record with its body merged into `fields`."""

    name: str
    fields: Json


@attrs.define(eq=False)
class Span:
    """One span. Times are Unix nanoseconds, and 0 if they were not recorded.

    Attributes:
        parent_id: Empty for a root, and if the parent belongs to the calling service.
        error: The status message if the status is an error, or else `None`.
        dropped_count: The number of attributes and events that the SDK discarded at its limits.
        scope: The name of the instrumentation that emitted the span.
    """

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start: int
    end: int
    attributes: Json
    events: list[SpanEvent]
    error: str | None = None
    dropped_count: int = 0
    scope: str = ""


class LogRecord(NamedTuple):
    """A GenAI event that was emitted as a log record."""

    trace_id: str
    span_id: str
    time: int
    event: SpanEvent
    dropped_count: int


def decode_telemetry(value: object) -> list[Span | LogRecord] | None:
    """Return the spans and GenAI log records in `value`, or `None` if it is not telemetry."""
    match value:
        case {"context": {"trace_id": _, "span_id": _}}:
            return [_decode_console_span(value)]
        case {"trace": dict(export)} | {"result": dict(export)} if _EXPORT_KEYS & export.keys():
            return decode_telemetry(export)  # The query APIs of Tempo and Jaeger.
        case dict() if _EXPORT_KEYS & value.keys():
            spans = [
                _decode_span(span, str((group.get("scope") or {}).get("name", "")))
                for group in _iterate_items(value, _SPAN_KEYS, _SCOPE_KEYS)
                for span in group.get("spans") or ()
            ]
            logs = _iterate_items(
                value, _LOG_KEYS, ("scopeLogs", "scope_logs"), ("logRecords", "log_records")
            )
            return [*spans, *filter(None, map(_decode_log_record, logs))]
    return None


def _iterate_items(
    container: Json, keys: tuple[str, ...], *inner: tuple[str, ...]
) -> Iterator[Json]:
    for key in keys:
        for item in container.get(key) or ():
            yield from _iterate_items(item, *inner) if inner else (item,)


def _convert_field_names(message: Json) -> Json:
    """Protobuf's JSON mapping allows `trace_id` as well as `traceId`."""
    return {key.replace("_", "").lower(): value for key, value in message.items()}


def _decode_span(message: Json, scope: str) -> Span:
    fields = _convert_field_names(message)
    status, events = fields.get("status") or {}, fields.get("events") or ()
    is_parent_remote = int(fields.get("flags") or 0) & _REMOTE_PARENT_FLAG
    span = Span(
        _decode_id(fields.get("traceid")),
        _decode_id(fields.get("spanid")),
        "" if is_parent_remote else _decode_id(fields.get("parentspanid")),
        str(fields.get("name", "")),
        _decode_time(fields.get("starttimeunixnano")),
        _decode_time(fields.get("endtimeunixnano")),
        _decode_attributes(fields.get("attributes")),
        [SpanEvent(str(e.get("name")), _decode_attributes(e.get("attributes"))) for e in events],
        str(status.get("message") or "") if status.get("code") in _ERROR_CODES else None,
        _count_dropped(fields) + sum(_count_dropped(_convert_field_names(e)) for e in events),
        scope,
    )
    if not (span.trace_id and span.span_id):
        raise ValueError(f"the span {span.name!r} has no traceId or no spanId")
    return span


def _count_dropped(fields: Json) -> int:
    return int(fields.get("droppedattributescount") or 0) + int(
        fields.get("droppedeventscount") or 0
    )


def _decode_log_record(message: Json) -> LogRecord | None:
    fields = _convert_field_names(message)
    attributes = _decode_attributes(fields.get("attributes"))
    name = str(fields.get("eventname") or attributes.get("event.name"))
    if not name.startswith("gen_ai."):
        return None
    return LogRecord(
        _decode_id(fields.get("traceid")),
        _decode_id(fields.get("spanid")),
        _decode_time(fields.get("timeunixnano") or fields.get("observedtimeunixnano")),
        create_log_event(name, attributes, _decode_value(fields.get("body"))),
        _count_dropped(fields),
    )


def create_log_event(name: str, attributes: Json, body: object) -> SpanEvent:
    return SpanEvent(name, attributes | (body if isinstance(body, dict) else {"body": body}))


def _decode_console_span(message: Any) -> Span:
    def parse_time(text: str | None) -> int:
        return _decode_time(text and round(datetime.fromisoformat(text).timestamp() * 1e6) * 1000)

    status = message.get("status") or {}
    return Span(
        _decode_id(message["context"]["trace_id"]),
        _decode_id(message["context"]["span_id"]),
        _decode_id(message.get("parent_id")),
        str(message.get("name", "")),
        parse_time(message.get("start_time")),
        parse_time(message.get("end_time")),
        dict(message.get("attributes") or {}),
        [SpanEvent(str(e["name"]), dict(e["attributes"])) for e in message.get("events") or ()],
        str(status.get("description") or "") if status.get("status_code") == "ERROR" else None,
    )


def _decode_id(text: str | None) -> str:
    """Return an id in hex. OTLP specifies hex, but generic protobuf encoders write base64."""
    if not text:
        return ""
    if text.endswith("="):
        text = base64.b64decode(text, altchars="-_").hex()
    text = text.lower().removeprefix("0x")
    return text if text.strip("0") else ""


def _decode_time(value: Any) -> int:
    nanoseconds = int(value or 0)
    if not 0 <= nanoseconds < _MAX_NANOSECONDS:
        raise ValueError(f"the time {nanoseconds} is out of range")
    return nanoseconds


def _decode_attributes(pairs: list[Json] | None) -> Json:
    return {str(pair["key"]): _decode_value(pair.get("value")) for pair in pairs or ()}


def _decode_value(any_value: Json | None) -> Any:
    for kind, value in (any_value or {}).items():
        if kind.startswith("array"):
            return [_decode_value(item) for item in value.get("values") or ()]
        if kind.startswith("kvlist"):
            return _decode_attributes(value.get("values"))
        return int(value) if kind.startswith("int") else value
    return None
