"""The store's tables, and the rows that go into them, directly or through a journal."""

import sqlite3
import struct
import zlib
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from evalkit.results.run_info import RunInfo
from evalkit.results.trial import Trial
from evalkit.storage.codec import encode_record, to_json

type Row = tuple[Any, ...]

FORMAT_VERSION = 2
TABLES = {
    "runs": """(
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        info TEXT NOT NULL, plan TEXT NOT NULL)""",
    # The ledger is the last column and has its own checksum, so reading results never loads it.
    "trials": """(
        key INTEGER PRIMARY KEY, -- the run's number * 2^32 + the trial's index in the plan
        case_id TEXT NOT NULL, grader_id TEXT NOT NULL,
        episode_fingerprint TEXT NOT NULL, grader_fingerprint TEXT NOT NULL,
        target TEXT NOT NULL, repeat INTEGER NOT NULL, status TEXT NOT NULL,
        started REAL NOT NULL, seconds REAL, checks TEXT NOT NULL, details TEXT,
        checksum INTEGER NOT NULL, ledger_checksum INTEGER NOT NULL, ledger TEXT NOT NULL)""",
    "verdicts": "(key TEXT PRIMARY KEY, verdict TEXT NOT NULL) WITHOUT ROWID",
    "blobs": "(sha256 TEXT PRIMARY KEY, content BLOB NOT NULL)",
    "run_blobs": "(run_id TEXT, sha256 TEXT, PRIMARY KEY (run_id, sha256)) WITHOUT ROWID",
    "labels": """(
        number INTEGER PRIMARY KEY, transcript_digest TEXT NOT NULL, label TEXT NOT NULL)""",
}

# The kinds of journal record, and their rows.
RUN = 1  # (id, info, plan)
TRIAL = 2  # (index, *TRIAL_COLUMNS)
VERDICT = 3  # (key, verdict)
BLOB = 4  # (sha256, content)

RESULT_COLUMNS = "status, started, seconds, checks, details, checksum"
LEDGER_COLUMNS = "ledger_checksum, ledger"
TRIAL_COLUMNS = (
    "case_id, grader_id, episode_fingerprint, grader_fingerprint, target, repeat, "
    f"{RESULT_COLUMNS}, {LEDGER_COLUMNS}"
)
get_status_column = itemgetter(7)
get_result_columns = itemgetter(slice(7, 13))
get_ledger_columns = itemgetter(slice(13, 15))

INDEX_BITS = 32
_pack_numbers = struct.Struct("<qdd").pack


def encode_info(info: RunInfo) -> str:
    return to_json(encode_record(info))


def compute_result_checksum(
    index: int, status: str, started: float, seconds: float | None, checks: str, details: str | None
) -> int:
    """Return the CRC-32 of a trial's results. It covers `index`, which determines the case."""
    numbers = _pack_numbers(index, started or 0, seconds or 0)
    return zlib.crc32(numbers + f"{status}{checks}{details}".encode())


def compute_ledger_checksum(index: int, ledger: str) -> int:
    return zlib.crc32(ledger.encode(), index)


def encode_trial_row(index: int, trial: Trial, checks: str, details: str, ledger: str) -> Row:
    """Return the `TRIAL` row, given the JSON of the trial's parts. `details` may be empty."""
    case = trial.case
    results = str(trial.status), trial.started, trial.seconds, checks, details or None
    return (
        index,
        _escape_surrogates(str(case.id)),
        str(case.grader_id),
        case.episode_fingerprint,
        case.grader_fingerprint,
        _escape_surrogates(trial.target),
        trial.repeat,
        *results,
        compute_result_checksum(index, *results),
        compute_ledger_checksum(index, ledger),
        ledger,
    )


def _escape_surrogates(text: str) -> str:
    """SQLite rejects lone surrogates, and one rejected row would block a journal's import."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def find_key_range(connection: sqlite3.Connection, run_id: str) -> tuple[int, int] | None:
    """Return the first and last key that the run's trials can have, or None if it has no row."""
    row = connection.execute("SELECT number FROM runs WHERE id = ?", (run_id,)).fetchone()
    return row and (row[0] << INDEX_BITS, ((row[0] + 1) << INDEX_BITS) - 1)


def select_trials(
    connection: sqlite3.Connection, run_id: str, columns: str, first_index: int = 0
) -> Iterable[Any]:
    """Return `(index, *columns)` of the run's trials, in order from `first_index`."""
    if (keys := find_key_range(connection, run_id)) is None:
        return ()
    return connection.execute(
        f"SELECT key - ?, {columns} FROM trials WHERE key BETWEEN ? AND ? ORDER BY key",
        (keys[0], keys[0] + first_index, keys[1]),
    )


def select_blobs(connection: sqlite3.Connection, run_id: str) -> Iterable[Any]:
    """Return the `BLOB` rows that the run refers to."""
    query = "SELECT sha256, content FROM run_blobs JOIN blobs USING (sha256) WHERE run_id = ?"
    return connection.execute(query, (run_id,))


def count_statuses(connection: sqlite3.Connection, run_id: str) -> dict[str, int]:
    if (keys := find_key_range(connection, run_id)) is None:
        return {}
    query = "SELECT status, count(*) FROM trials WHERE key BETWEEN ? AND ? GROUP BY status"
    return dict(connection.execute(query, keys))


def insert_run(connection: sqlite3.Connection, row: Row) -> None:
    """Insert a `RUN` row, unless a run with its id exists."""
    connection.execute("INSERT OR IGNORE INTO runs (id, info, plan) VALUES (?, ?, ?)", row)


def update_info(connection: sqlite3.Connection, info: RunInfo) -> None:
    connection.execute("UPDATE runs SET info = ? WHERE id = ?", (encode_info(info), info.id))


def delete_run(connection: sqlite3.Connection, run_id: str) -> None:
    """Delete the run, and the blobs that no other run refers to."""
    if keys := find_key_range(connection, run_id):
        connection.execute("DELETE FROM trials WHERE key BETWEEN ? AND ?", keys)
        connection.execute("DELETE FROM runs WHERE id = ?", (run_id,))
    connection.execute("DELETE FROM run_blobs WHERE run_id NOT IN (SELECT id FROM runs)")
    connection.execute("DELETE FROM blobs WHERE sha256 NOT IN (SELECT sha256 FROM run_blobs)")


def import_records(
    connection: sqlite3.Connection, run_id: str, journal_records: Iterable[tuple[int, int, Row]]
) -> int:
    """Insert a journal's records, and return their number. Importing twice changes nothing.

    A trial replaces any earlier one at its index. Trials of a run with no row are dropped.
    """
    record_count = 0

    def iterate_trial_rows() -> Iterator[Row]:
        nonlocal record_count
        for _, kind, row in journal_records:
            record_count += 1
            if kind == TRIAL:
                yield row
            elif kind == RUN:
                insert_run(connection, row)
            elif kind == VERDICT:
                connection.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", row)
            elif kind == BLOB:
                _insert_blob(connection, run_id, row)

    rows = iterate_trial_rows()
    first_row = next(rows, None)  # This inserts the run, whose record precedes its trials.
    if first_row and (keys := find_key_range(connection, run_id)):
        statement = f"INSERT OR REPLACE INTO trials VALUES ({keys[0]} + ?{', ?' * 14})"
        connection.execute(statement, first_row)
        connection.executemany(statement, rows)
    return record_count


def _insert_blob(connection: sqlite3.Connection, run_id: str, row: Row) -> None:
    # The update repairs a damaged copy, which would otherwise damage every later run too.
    connection.execute(
        "INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO UPDATE "
        "SET content = excluded.content WHERE content != excluded.content",
        row,
    )
    connection.execute("INSERT OR IGNORE INTO run_blobs VALUES (?, ?)", (run_id, row[0]))
