"""Recording a run durably: to a journal while it is live, and into SQLite at its end."""

import os
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
lazy import logging

from evalkit._utils.errors import ConfigError, StoreError
from evalkit.results.run_info import RunInfo
from evalkit.storage import schema
from evalkit.storage.database import Database
from evalkit.storage.journal import JournalWriter, list_journals
from evalkit.storage.schema import Row

_DELETION_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 0.01
_SLOW_RESTORE_SECONDS = 0.1


class RunWriter:
    """One process's part of a run, which is live until every writer of it is closed.

    The journal holds all that is needed to store the run, so the run survives the deletion of the
    store. `was_restored` says whether that happened.

    Raises:
        ConfigError: If `exclusive` is true and the run has another writer.
    """

    def __init__(self, database: Database, run_id: str, *, exclusive: bool) -> None:
        self._database, self._run_id, self._pid = database, run_id, os.getpid()
        self._thread_lock = threading.RLock()
        self._offsets: defaultdict[int, dict[object, int]] = defaultdict(dict)  # By kind and key.
        self._next_restore_time = 0.0
        self.is_open, self.was_restored = True, False
        self._retry_during_deletion(lambda: self._create_journal(exclusive))

    def add_run(self, row: Row) -> None:
        """Record the `RUN` row. Inserting it at once orders the runs by their start."""

        def insert_run() -> None:
            with self._database.write() as connection, connection:
                schema.insert_run(connection, row)

        self._append(schema.RUN, [row])
        self._retry_during_deletion(insert_run)

    def add_rows(self, kind: int, rows: Sequence[Row]) -> None:
        """Record `TRIAL`, `VERDICT` or `BLOB` rows with one write. A row starts with its key."""
        if rows:
            offsets = self._append(kind, rows)
            self._offsets[kind].update(zip([row[0] for row in rows], offsets, strict=True))

    def copy_stored_rows(self) -> None:
        """Copy the run's blobs and trials to the journal, so that they too survive a deletion."""
        with self._thread_lock, self._database.read() as connection:
            for kind, rows in (
                (schema.BLOB, schema.select_blobs(connection, self._run_id)),
                (
                    schema.TRIAL,
                    schema.select_trials(connection, self._run_id, schema.TRIAL_COLUMNS),
                ),
            ):
                for row in rows:
                    [self._offsets[kind][row[0]]] = self._journal.append(kind, [row])

    def read_row(self, kind: int, key: object) -> Row | None:
        """Return the row with `key`, or None if this writer is closed or does not have it."""
        with self._thread_lock, self._database.translate_errors():
            offset = self._offsets[kind].get(key)
            return None if offset is None else self._journal.read_row(offset)

    def commit(self, info: RunInfo | None = None) -> None:
        """Move the journal into SQLite, store `info` if it is given, and close."""

        def import_journal() -> None:
            with self._database.write() as connection:
                database_stat = self._database.path.stat()
                _import_abandoned_journals(self._database, connection)
                with _begin_durable_transaction(connection):
                    self._import_own_journal(connection)
                    if info is not None:
                        schema.update_info(connection, info)
                if not os.path.samestat(database_stat, self._database.path.stat()):
                    raise FileNotFoundError(self._database.path)
                self.was_restored |= not self._journal.is_linked()
                if self.was_restored:  # The deletion may have reached it after the restore.
                    self._database.create_gitignore()
                self._release()
                with suppress(OSError):  # The next writer would import it again, harmlessly.
                    self._journal.path.unlink()

        with self._thread_lock:
            try:
                self._retry_during_deletion(import_journal)
            except BaseException:
                with suppress(StoreError):
                    if self.is_open and not self._journal.is_linked():
                        self._restore_journal()
                self._release()
                raise

    def close(self) -> None:
        """Commit if possible. If not, the journal stays for readers and for the next writer."""
        if self.is_open:
            with suppress(StoreError):
                self.commit()

    def discard(self) -> None:
        """Close, and delete the journal."""
        self._release()
        with suppress(OSError):
            self._journal.path.unlink()

    def describe_deletion(self) -> str:
        return (
            f"The store {self._database.directory} was deleted during run {self._run_id}. Other "
            "runs in it may be lost. To keep them, give a --store that the agent does not modify."
        )

    def _create_journal(self, exclusive: bool) -> None:
        with self._database.write() as connection:
            live_run_ids = _import_abandoned_journals(self._database, connection)
            if exclusive and self._run_id in live_run_ids:
                raise ConfigError(f"Run {self._run_id} is still going on in another process.")
            self._journal = JournalWriter(self._database.directory, self._run_id)

    def _append(self, kind: int, rows: Sequence[Row]) -> list[int]:
        with self._thread_lock:
            try:
                offsets = self._journal.append(kind, rows)
                if not self._journal.is_linked() and time.monotonic() >= self._next_restore_time:
                    self._restore_journal()
            except OSError as error:
                self._require_owner_process()
                raise self._database.translate_error(error) from error
            return offsets

    def _restore_journal(self) -> None:
        def restore() -> None:
            with self._database.lock():
                started = time.monotonic()
                self._journal.restore()
            # Copying a large journal after every trial would take quadratic time.
            if (seconds := time.monotonic() - started) > _SLOW_RESTORE_SECONDS:
                self._next_restore_time = started + 10 * seconds

        self.was_restored = True
        self._retry_during_deletion(restore)

    def _import_own_journal(self, connection: sqlite3.Connection) -> None:
        record_count = schema.import_records(connection, self._run_id, self._journal.read_records())
        if record_count < self._journal.record_count:
            raise StoreError(
                f"Run {self._run_id} is not stored completely: another program, such as the agent, "
                f"overwrote {self._journal.path}. Give a --store that the agent does not modify."
            )

    def _retry_during_deletion(self, operation: Callable[[], None]) -> None:
        """Repeat `operation` while it fails because the store's files vanish under it."""
        self._require_owner_process()
        deadline = time.monotonic() + _DELETION_TIMEOUT_SECONDS
        while True:
            identity = self._get_database_identity()
            try:
                return operation()
            except StoreError as error:
                # SQLite reports a vanished file as one of many I/O errors.
                is_deletion = isinstance(error.__cause__, FileNotFoundError) or (
                    isinstance(error.__cause__, sqlite3.Error)
                    and (identity is None or identity != self._get_database_identity())
                )
                if not is_deletion or time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    def _get_database_identity(self) -> int | None:
        with suppress(OSError):
            return self._database.path.stat().st_ino
        return None

    def _require_owner_process(self) -> None:
        if os.getpid() != self._pid:
            raise StoreError(
                f"A forked child of process {self._pid} cannot record run {self._run_id}. "
                "End the child with os._exit()."
            )

    def _release(self) -> None:
        self.is_open = False
        self._offsets.clear()
        self._journal.close()


def _begin_durable_transaction(connection: sqlite3.Connection) -> sqlite3.Connection:
    """An import must reach the disk before its journal is deleted."""
    connection.execute("PRAGMA synchronous = FULL")
    return connection


def _import_abandoned_journals(database: Database, connection: sqlite3.Connection) -> set[str]:
    """Move the journals of dead writers into SQLite, and return the ids of the live runs."""
    live_run_ids = set()
    for journal in list_journals(database.directory):
        if journal.is_locked():
            live_run_ids.add(journal.run_id)
        else:
            logging.getLogger(__name__).info("Importing the abandoned journal %s", journal.path)
            with _begin_durable_transaction(connection):
                schema.import_records(connection, journal.run_id, journal.read_records())
            journal.path.unlink(missing_ok=True)
    return live_run_ids
