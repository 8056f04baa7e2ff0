"""The store: runs, trials, blobs and judges' verdicts.

Finished runs are in SQLite. Live and killed runs have journals, whose trials override SQLite's.
"""

import json
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, StoreError
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_short_repr
from evalkit.core.outcomes import CheckResult, Status
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo
from evalkit.results.trial import Trial
from evalkit.storage import schema
from evalkit.storage.codec import DETAILS_FORM, decode_plan, decode_record
from evalkit.storage.database import FILE_NAME, Database
from evalkit.storage.journal import JournalFile, list_journals, read_journal_rows
from evalkit.storage.ledger_reader import LedgerReader
from evalkit.storage.run_writer import RunWriter
from evalkit.storage.schema import Row
from evalkit.storage.validation import BlobOpener
lazy from evalkit.storage.label_index import LabelIndex

type StorePath = str | os.PathLike[str]

DEFAULT_STORE = ".evalkit"
LATEST = "latest"

_RELATIVE_REFERENCE = re.compile(r"latest(?:~(\d{1,9}))?")
_LOOKUPS_PER_SIZE_CHECK, _ROWS_PER_LOOKUP = 200, 50


def resolve_store_directory(store: StorePath) -> Path:
    """Return the absolute path of `store`, which stays valid if the working directory changes."""
    if not isinstance(store, (str, os.PathLike)):
        raise ConfigError(
            f"store must be a directory's path or None, not {format_short_repr(store)}."
        )
    return Path(store).expanduser().absolute()


class Store:
    """With `directory=None`, a temporary store that lasts as long as its trials are in use."""

    def __init__(self, directory: StorePath | None = DEFAULT_STORE, *, create: bool = True) -> None:
        path = None if directory is None else resolve_store_directory(directory)
        if not create and not (path and ((path / FILE_NAME).exists() or list_journals(path))):
            raise ConfigError(f"No runs are stored in {directory}. Run first, or give --store DIR.")
        self.database = Database(path)
        self._writers: dict[str, RunWriter] = {}
        self._all_verdicts: dict[str, str] | None = None
        self._verdict_lookup_count = 0

    def open_writer(self, run_id: str, *, exclusive: bool = False) -> RunWriter:
        """Return this object's open writer for the run, or else a new one."""
        writer = self._writers.get(run_id)
        if writer is None or not writer.is_open:
            writer = self._writers[run_id] = RunWriter(self.database, run_id, exclusive=exclusive)
        return writer

    def lock_run(self, run_id: str) -> closing[RunWriter]:
        """Keep other commands from resuming or pruning the run, until the context exits."""
        return closing(self.open_writer(run_id, exclusive=True))

    def update_run(self, info: RunInfo) -> None:
        with self.database.write() as connection, connection:
            schema.update_info(connection, info)

    def list_live_run_ids(self) -> set[str]:
        """Return the ids of the runs that a process is recording."""
        with self.database.read():  # Probing locks a journal, so no writer may be opening it.
            return _select_live_ids(list_journals(self.database.directory))

    def delete_runs(self, select: Callable[[list[RunInfo]], list[RunInfo]]) -> list[str]:
        """Delete the runs that `select` picks from all, except live ones, and return their ids."""
        with self.database.write() as connection:
            journals = list_journals(self.database.directory)
            live_ids = _select_live_ids(journals)
            selected = select(self._read_infos(connection))
            run_ids = [info.id for info in selected if info.id not in live_ids]
            for journal in journals:
                if journal.run_id in run_ids:
                    journal.path.unlink(missing_ok=True)
            for run_id in run_ids:
                with connection:
                    schema.delete_run(connection, run_id)
            if run_ids:  # Verdicts may quote the deleted transcripts, and so may free pages.
                connection.executescript(
                    "DELETE FROM verdicts; VACUUM; PRAGMA wal_checkpoint(TRUNCATE);"
                )
        return run_ids

    def get_verdict(self, key: str) -> str | None:
        with self.database.detect_damage("a judge's verdict"):
            text = self._read_verdict_json(key)
            return None if text is None else str(json.loads(text))

    def _read_verdict_json(self, key: str) -> str | None:
        """A session costs far more than a row, so many lookups load the whole table instead."""
        if self._all_verdicts is not None:
            return self._all_verdicts.get(key)
        self._verdict_lookup_count += 1
        with self.database.read() as connection:
            if self._verdict_lookup_count % _LOOKUPS_PER_SIZE_CHECK == 0:
                [(row_count,)] = connection.execute("SELECT count(*) FROM verdicts")
                if row_count <= self._verdict_lookup_count * _ROWS_PER_LOOKUP:
                    self._all_verdicts = dict(connection.execute("SELECT * FROM verdicts"))
            rows = connection.execute("SELECT verdict FROM verdicts WHERE key = ?", (key,))
            return next((text for (text,) in rows), None)

    def list_run_infos(self) -> list[RunInfo]:
        """Return every run's info, the newest first."""
        with self.database.read() as connection:
            return self._read_infos(connection)

    def count_statuses(self, run_id: str) -> dict[Status, int]:
        """Count a run's trials by status, without loading them."""
        with self.database.read() as connection:
            rows = read_journal_rows(self.database.directory, run_id, schema.TRIAL)
            if overrides := {row[0]: schema.get_status_column(row) for _, _, row in rows}:
                statuses = dict(schema.select_trials(connection, run_id, "status")) | overrides
                status_counts = dict(Counter(statuses.values()))
            else:
                status_counts = schema.count_statuses(connection, run_id)
        return {status: status_counts.get(status, 0) for status in Status}

    def resolve(self, reference: str) -> str:
        """Return the id for an id, its unique start or end, `latest`, `previous` or `latest~N`."""
        with self.database.read() as connection:
            ids = list(self._read_info_json(connection))
        reference_text = "latest~1" if reference == "previous" else reference
        if relative := _RELATIVE_REFERENCE.fullmatch(reference_text):
            if (index := int(relative[1] or 0)) < len(ids):
                return ids[index]
            raise ConfigError(
                f"There is no {reference} run: {format_count(len(ids), 'run')} stored."
            )
        matches = [
            run_id
            for run_id in ids
            if reference and (run_id.startswith(reference) or run_id.endswith(reference))
        ]
        if len(matches) > 1:
            raise ConfigError(f"{reference!r} fits {len(matches)} runs. Give more of the id.")
        if not matches:
            raise ConfigError(
                f"There is no run {reference!r} in {self.database.directory}. "
                "Give latest, previous or an id, which `evalkit runs` lists."
            )
        return matches[0]

    def load(self, reference: str = LATEST) -> Run:
        with self.database.read() as connection:
            run_id = self.resolve(reference)
            with self.database.detect_damage(f"run {run_id}"):
                return self._load_run(connection, run_id)

    def _load_run(self, connection: sqlite3.Connection, run_id: str) -> Run:
        query = "SELECT id, info, plan FROM runs WHERE id = ?"
        run_row = connection.execute(query, (run_id,)).fetchone() or self._find_journal_run(run_id)
        if run_row is None:
            raise StoreError(f"Run {run_id} is no longer in {self.database.path}.")
        info = _decode_info(run_row[1])
        plan = decode_plan(json.loads(run_row[2]), info)
        ledgers = LedgerReader(self.database, run_id, self._writers.get(run_id))
        open_blob = ledgers.open_blob
        decode_checks = lru_cache(maxsize=1024)(_decode_checks)  # Most trials have equal checks.

        def decode_trial(index: int, *columns: Any) -> Trial:
            status, started, seconds, checks, details_json, checksum = columns
            if checksum != schema.compute_result_checksum(index, *columns[:-1]):
                raise ValueError(f"the checksum of trial {index} does not match")
            details = details_json and decode_record(
                DETAILS_FORM, json.loads(details_json), strict=False, open_blob=open_blob
            )
            return Trial(
                *plan.get_coordinates(index),
                Status(status),
                decode_checks(checks, open_blob),
                started,
                seconds,
                ledger=ledgers,
                key=index,
                **(details or {}),
            )

        rows = schema.select_trials(connection, run_id, schema.RESULT_COLUMNS)
        trials = {row[0]: decode_trial(*row) for row in rows}
        for journal, offset, row in read_journal_rows(
            self.database.directory, run_id, schema.TRIAL
        ):
            trials[row[0]] = decode_trial(row[0], *schema.get_result_columns(row))
            ledgers.trial_offsets[row[0]] = journal, offset
        trials = dict(sorted(trials.items())) if ledgers.trial_offsets else trials
        return self.attach_labels(Run(info, plan, trials))

    def attach_labels(self, run: Run) -> Run:
        """Return `run`, with access to this store's labels if it has a judge."""
        if run.info.judge is None:
            return run
        load_labels = partial(LabelIndex, self.database, run.trials_by_index)
        return attrs.evolve(run, load_labels=load_labels)

    def _read_infos(self, connection: sqlite3.Connection) -> list[RunInfo]:
        with self.database.detect_damage("the list of runs"):
            texts = self._read_info_json(connection).values()
            return [_decode_info(text) for text in texts]

    def _read_info_json(self, connection: sqlite3.Connection) -> dict[str, str]:
        """Map each run's id to its info, the newest first."""
        texts = dict(connection.execute("SELECT id, info FROM runs ORDER BY number"))
        for journal in list_journals(self.database.directory):
            # A run has no row if the database was deleted after it started.
            if journal.run_id not in texts and (row := self._find_journal_run(journal.run_id)):
                texts[journal.run_id] = row[1]
        return dict(reversed(texts.items()))

    def _find_journal_run(self, run_id: str) -> Row | None:
        return next(
            (row for _, _, row in read_journal_rows(self.database.directory, run_id, schema.RUN)),
            None,
        )


def _decode_checks(text: str, open_blob: BlobOpener) -> Any:
    data = json.loads(text)
    return decode_record(tuple[CheckResult, ...], data, strict=False, open_blob=open_blob)


def _decode_info(text: str) -> RunInfo:
    return decode_record(RunInfo, json.loads(text), strict=False)


def _select_live_ids(journals: list[JournalFile]) -> set[str]:
    return {journal.run_id for journal in journals if journal.is_locked()}
