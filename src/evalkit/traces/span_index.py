"""Grouping spans by trace and conversation, across records and files, outside memory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import attrs

from evalkit.traces.conventions import get_conversation_id
from evalkit.traces.otlp import LogRecord, Span
from evalkit.traces.span_replies import build_trace
from evalkit.traces.span_tree import SpanTree
from evalkit.traces.spool import Spool
from evalkit.traces.tool_results import MALFORMED_ERRORS, ErrorPredicate, PredicateError
from evalkit.traces.trace import Trace

_find_trace_ids = re.compile(r"\b[0-9a-fA-F]{32}\b").findall


@attrs.define
class _TraceEntry:
    """The spool offsets of one trace id. `conversation` is the id on its earliest span."""

    trace_id: str
    source: str
    offsets: list[int] = attrs.Factory(list)
    start: float = math.inf
    conversation: tuple[int, str] | None = None


class SpanIndex:
    """Writes spans to `spool` as they are read, and then builds one conversation at a time."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._entries: dict[str, _TraceEntry] = {}
        self._damaged_ids: dict[str, str] = {}

    def add_records(self, records: list[Span | LogRecord], source: str) -> None:
        records_by_id = defaultdict(list)
        for record in records:
            records_by_id[record.trace_id].append(record)
        for trace_id, group in records_by_id.items():
            if (entry := self._entries.get(trace_id)) is None:
                entry = self._entries[trace_id] = _TraceEntry(trace_id, source)
            entry.offsets.append(self._spool.append(group))
            for span in group:
                if isinstance(span, Span):
                    entry.start = min(entry.start, span.start or math.inf)
                    if conversation_id := get_conversation_id(span):
                        candidate = (span.start, conversation_id)
                        entry.conversation = min(entry.conversation or candidate, candidate)

    def add_unreadable(self, text: str, location: str) -> None:
        """Mark as incomplete each trace whose id occurs in a record that cannot be read."""
        self._damaged_ids.update(dict.fromkeys(map(str.lower, _find_trace_ids(text)), location))

    def iterate_traces(self, is_error: ErrorPredicate | None) -> Iterator[Trace]:
        """Yield each conversation that concerns a model or a tool, or all if none does."""
        conversations = defaultdict(list)
        for entry in sorted(self._entries.values(), key=lambda entry: entry.start):
            conversations[entry.conversation[1] if entry.conversation else entry.trace_id].append(
                entry
            )
        for is_filtered in (True, False):
            is_empty = True
            for trace_id, entries in conversations.items():
                if trace := self._build_trace(trace_id, entries, is_error, is_filtered=is_filtered):
                    is_empty = False
                    yield trace
            if not is_empty:
                return

    def _build_trace(
        self,
        trace_id: str,
        entries: list[_TraceEntry],
        is_error: ErrorPredicate | None,
        *,
        is_filtered: bool,
    ) -> Trace | None:
        source = entries[0].source
        if not trace_id:
            detail = f"{source} has log records with no traceId, so they belong to no trace."
            return Trace.from_error("no-trace-id", source, detail)
        try:
            trees = [self._read_tree(entry) for entry in entries]
            trees = [tree for tree in trees if tree.is_relevant or not is_filtered]
            return build_trace(trace_id, source, trees, is_error) if trees else None
        except PredicateError:
            raise
        except MALFORMED_ERRORS as error:
            detail = f"{source}: trace {trace_id} is malformed ({type(error).__name__}: {error})."
            return Trace.from_error(trace_id, source, detail)

    def _read_tree(self, entry: _TraceEntry) -> SpanTree:
        tree = SpanTree(chain.from_iterable(map(self._spool.read, entry.offsets)))
        if location := self._damaged_ids.get(entry.trace_id):
            tree.gap_reasons.append(f"part of the trace is in {location}, which cannot be read")
        return tree
