"""Loading traces from files."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_unprintable
from evalkit._utils.validation import format_short_repr, require_callable
from evalkit.traces.files import Record, iterate_records, list_files
from evalkit.traces.message_logs import MessageLog, find_message_log, is_message, read_message_log
from evalkit.traces.otlp import decode_telemetry
from evalkit.traces.span_index import SpanIndex
from evalkit.traces.spool import Spool
from evalkit.traces.tool_results import MALFORMED_ERRORS, ErrorPredicate, PredicateError
from evalkit.traces.trace import Trace


def load_traces(
    *paths: str | os.PathLike[str], is_error: ErrorPredicate | None = None
) -> list[Trace]:
    """Read recorded conversations: OpenTelemetry traces, and OpenAI or Anthropic message lists.

    Args:
        *paths: JSON or JSON Lines files, optionally gzipped, and directories of them. Pass OTLP
            log records together with their spans.
        is_error: Takes the text of a tool result, and returns whether the call failed. Without
            it, `no_failed_tools` is undecided for a format that has no error flag.

    Returns:
        One trace for each conversation, ordered by start time. Those without a time follow, in
        file order. A record that cannot be read is a trace whose `error` gives its line number.

    Raises:
        ConfigError: A file cannot be opened or has no readable record, or `is_error` raised.
    """
    return list(iterate_traces(*paths, is_error=is_error))


def iterate_traces(
    *paths: str | os.PathLike[str], is_error: ErrorPredicate | None = None
) -> Iterator[Trace]:
    """Yield the traces that `load_traces` returns, with only one in memory at a time.

    Args:
        *paths: The files and directories, as for `load_traces`.
        is_error: Takes the text of a tool result, and returns whether the call failed.

    Raises:
        ConfigError: A file cannot be opened or has no readable record, or `is_error` raised.
    """
    if is_error is not None:
        require_callable("is_error", is_error)
    with closing(Spool()) as spool:
        loader = _Loader(spool, is_error)
        for path, is_discovered in list_files(paths).items():
            loader.read_file(path, is_discovered=is_discovered)
        yield from loader.iterate_traces()


class _Loader:
    def __init__(self, spool: Spool, is_error: ErrorPredicate | None) -> None:
        self._spool, self._is_error = spool, is_error
        self._spans = SpanIndex(spool)
        self._trace_offsets: list[int] = []
        self._valid_count = 0
        self._first_error: str | None = None

    def read_file(self, path: Path, *, is_discovered: bool) -> None:
        self._reset_counts()
        records = iterate_records(path)
        for record in records:
            if is_message(record.value) and not self._valid_count:
                self._read_message_records(path, [record, *records])
            else:
                self._read_record(path, record)
        if not self._valid_count and not is_discovered:
            raise ConfigError(self._first_error or f"{escape_unprintable(str(path))} is empty.")

    def _reset_counts(self) -> None:
        self._valid_count, self._first_error = 0, None

    def iterate_traces(self) -> Iterator[Trace]:
        yield from self._spans.iterate_traces(self._is_error)
        yield from map(self._spool.read, self._trace_offsets)

    def _read_message_records(self, path: Path, records: list[Record]) -> None:
        """Read a file that is one conversation, with a message in each record."""
        # Without one of its messages, the conversation is incomplete.
        invalid = next((record for record in records if record.error is not None), None)
        if invalid is None and self._first_error is not None:
            return
        self._read_record(path, invalid or Record(1, "record", [each.value for each in records]))

    def _read_record(self, path: Path, record: Record) -> None:
        if record.error is not None:
            self._add_error(path, record, record.error)
            return
        try:
            if (telemetry := decode_telemetry(record.value)) is not None:
                self._spans.add_records(telemetry, str(path))
                self._valid_count += 1
            elif (log := find_message_log(record.value)) is not None:
                self._add_log(path, record, log)
            elif nested_records := _list_nested_records(record.value):
                for value in nested_records:
                    self._read_record(path, record._replace(value=value))
            else:
                raise ConfigError(
                    "it is neither OTLP JSON nor a list of OpenAI or Anthropic messages: "
                    f"{format_short_repr(record.value)}"
                )
        except PredicateError:
            raise
        except MALFORMED_ERRORS as error:
            cause = f"it is malformed ({type(error).__name__}: {error})"
            self._add_error(path, record, str(error) if isinstance(error, ConfigError) else cause)

    def _add_log(self, path: Path, record: Record, log: MessageLog) -> None:
        trace = read_message_log(log, f"{path.name}:{record.number}", str(path), self._is_error)
        self._trace_offsets.append(self._spool.append(trace))
        self._valid_count += 1

    def _add_error(self, path: Path, record: Record, cause: str) -> None:
        location = f"{escape_unprintable(str(path))}, {record.unit} {record.number}"
        detail = f"{location}: {cause.removesuffix('.')}."
        self._first_error = self._first_error or detail
        with suppress(RecursionError):
            self._spans.add_unreadable(str(record.value), location)
        trace = Trace.from_error(f"{path.name}:{record.number}", str(path), detail)
        self._trace_offsets.append(self._spool.append(trace))


def _list_nested_records(value: object) -> list[Any]:
    """Return the items of an array, or of the only array in `{"conversations": [...]}`."""
    if isinstance(value, dict):
        arrays = [item for item in value.values() if isinstance(item, list) and item]
        value = arrays[0] if len(arrays) == 1 else None
    is_records = isinstance(value, list) and any(
        decode_telemetry(item) or find_message_log(item) for item in value
    )
    return value if is_records and isinstance(value, list) else []
