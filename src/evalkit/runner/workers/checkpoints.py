"""A file to which a local worker appends its trial, so that a crash loses no recorded call."""

import os
import pickle
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import IO

import attrs

from evalkit._utils.redaction import Secrets
from evalkit.core.events import CallObserved, Event
from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.progress import TurnProgress, TurnUpdate
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ToolCall
from evalkit.episodes.driver import build_partial_entries
from evalkit.storage import codec
lazy from evalkit.environments.observer import merge_calls


class CheckpointWriter:
    """The worker's side. The file holds unredacted text, so it is unlinked once it is open."""

    def __init__(self, path: str) -> None:
        # On Windows the reader's temporary file can be opened only with O_TEMPORARY.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_TEMPORARY", 0))
        self._file = os.fdopen(descriptor, "ab")
        with suppress(PermissionError):
            os.unlink(path)  # noqa: PTH108
        self._call_numbers: dict[Hashable, int] = {}
        self._written_secrets: frozenset[str] = frozenset()
        self._lock = threading.Lock()

    def clear(self) -> None:
        """Discard the finished trial."""
        with self._lock:
            self._file.truncate(0)
            self._call_numbers, self._written_secrets = {}, frozenset()

    def write_update(
        self, secrets: Secrets, turn_index: int, key: Hashable, update: TurnUpdate | Event
    ) -> None:
        """Append `update`, with the secrets that the reader needs to redact it."""
        data: object = update
        if isinstance(update, (Sent, Replied)):
            data = codec.encode_record(Ledger((update,)))
        elif isinstance(update, Reply):
            data = attrs.evolve(update, output=None)
        with self._lock:
            values = secrets.values
            new_secrets, self._written_secrets = values - self._written_secrets, values
            number = self._call_numbers.setdefault(key, len(self._call_numbers))
            self._file.write(pickle.dumps((new_secrets, turn_index, number, data)))
            self._file.flush()

    def write_event(self, secrets: Secrets, key: Hashable, event: Event) -> None:
        """Append an environment's `event`, which replaces an earlier one with the same `key`."""
        self.write_update(secrets, -1, key, event)


def read_checkpoints(file: IO[bytes]) -> tuple[Ledger, frozenset[str]]:
    """Return the ledger that a dead worker left in `file`, and its secrets."""
    entries: list[Entry] = []
    events: dict[int, Event] = {}
    replied_event_count = 0  # The calls among these events are in a reply.
    secrets: set[str] = set()
    in_progress: dict[int, tuple[Sent, TurnProgress]] = {}
    for new_secrets, turn_index, number, data in _iterate_records(file):
        secrets |= new_secrets
        if isinstance(data, dict):
            entries.append(data := codec.decode_ledger(data)[0])
        if isinstance(data, Event):
            events[number] = data
        elif isinstance(data, Sent):
            in_progress[turn_index] = data, TurnProgress()
        elif not isinstance(data, (ToolCall, Reply)):
            in_progress.pop(turn_index, None)
            replied_event_count = len(events)
        elif turn_index in in_progress:
            progress = in_progress[turn_index][1]
            if isinstance(data, ToolCall):
                progress.record_call(number, data)
            else:
                progress.record_step(data)
    for sent, progress in in_progress.values():
        entries += build_partial_entries(sent, progress)
    late_events = [*events.values()][replied_event_count:]
    if in_progress:
        _add_observed_calls(entries, [e.call for e in late_events if isinstance(e, CallObserved)])
    last_index = max(len(entries) - 1, 0)  # The file lacks a conversation's recorded history.
    anchored = [
        attrs.evolve(e, entry_index=min(e.entry_index, last_index)) for e in events.values()
    ]
    return Ledger(tuple(entries), events=tuple(anchored)), frozenset(secrets)


def _iterate_records(file: IO[bytes]) -> Iterator[tuple[frozenset[str], int, int, object]]:
    file.seek(0)
    with suppress(EOFError, pickle.UnpicklingError):  # The last record may be incomplete.
        while True:
            yield pickle.load(file)


def _add_observed_calls(entries: list[Entry], observed: list[ToolCall]) -> None:
    """Merge an environment's calls into the ungraded reply of the unfinished turn."""
    if not observed:
        return
    last = entries[-1]
    if isinstance(last, Replied) and not last.graded:
        entries.pop()
    else:
        last = Replied(last.conversation, Reply(), graded=False)
    calls, _ = merge_calls(last.reply.tool_calls or (), observed, {call.name for call in observed})
    entries.append(attrs.evolve(last, reply=attrs.evolve(last.reply, tool_calls=calls)))
