"""Opening a store of an older format.

A migration is a query for each table that changed: it selects the next format's rows from the
previous format's. A reader sees the queries as temporary views, and so never modifies the store.
A writer copies their rows into new tables, in one transaction.
"""

import json
import sqlite3
import struct
from collections.abc import Callable
lazy import logging

from evalkit.storage import schema
from evalkit.storage.codec import to_json
from evalkit.storage.schema import FORMAT_VERSION, TABLES

_INDEX = f"key & {(1 << schema.INDEX_BITS) - 1}"
# By the format that they read. `{source}` is the table in that format. A new table starts empty.
_MIGRATIONS = {
    1: {
        "trials": f"""
            SELECT key, case_id, grader_id, episode_fingerprint, grader_fingerprint, target, repeat,
                status, started, seconds, checks, details,
                compute_result_checksum({_INDEX}, CAST(status AS BLOB), started, seconds,
                    CAST(checks AS BLOB), CAST(details AS BLOB)) AS checksum,
                compute_ledger_checksum({_INDEX}, CAST(ledger AS BLOB)) AS ledger_checksum,
                convert_ledger(CAST(ledger AS BLOB)) AS ledger
            FROM {{source}}""",
    },
}


def create_views(connection: sqlite3.Connection, version: int) -> None:
    """Make a database of format `version` read as the current format, for this connection."""
    connection.execute("PRAGMA temp_store = MEMORY")
    for table in _list_missing_tables(connection):
        connection.execute(f"CREATE TEMP TABLE {table} {TABLES[table]}")
    for table, query in _prepare_queries(connection, version, "main.").items():
        connection.execute(f"CREATE TEMP VIEW {table} AS {query}")


def migrate_database(connection: sqlite3.Connection, version: int) -> None:
    """Convert a database of format `version` atomically. An empty database has format 0."""
    statements = [f"CREATE TABLE {t} {TABLES[t]}" for t in _list_missing_tables(connection)]
    if version:
        logging.getLogger(__name__).info(
            "Migrating the store from format %d to format %d", version, FORMAT_VERSION
        )
        connection.execute("PRAGMA synchronous = FULL")
        for table, query in _prepare_queries(connection, version, "old_").items():
            statements += [
                f"ALTER TABLE {table} RENAME TO old_{table}",
                f"CREATE TABLE {table} {TABLES[table]}",
                f"INSERT INTO {table} {query}",
                f"DROP TABLE old_{table}",
            ]
    statements.append(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.executescript(f"BEGIN; {'; '.join(statements)}; COMMIT;")


def _list_missing_tables(connection: sqlite3.Connection) -> list[str]:
    existing = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    return [table for table in TABLES if table not in existing]


def _prepare_queries(connection: sqlite3.Connection, version: int, prefix: str) -> dict[str, str]:
    """Chain the migrations from `version`, for tables whose names start with `prefix`."""
    functions: dict[str, Callable[..., int | str]] = {
        "compute_result_checksum": _compute_result_checksum,
        "compute_ledger_checksum": lambda index, ledger: schema.compute_ledger_checksum(
            index, _convert_ledger(ledger)
        ),
        "convert_ledger": _convert_ledger,
    }
    for name, function in functions.items():
        connection.create_function(name, -1, function, deterministic=True)
    queries: dict[str, str] = {}
    for step in range(version, FORMAT_VERSION):
        for table, query in _MIGRATIONS[step].items():
            source = f"({queries[table]})" if table in queries else f"{prefix}{table}"
            queries[table] = query.format(source=source)
    return queries


# These never raise: one damaged trial must not prevent the migration of all the others.


def _compute_result_checksum(*columns: object) -> int:
    values = [c.decode(errors="replace") if isinstance(c, bytes) else c for c in columns]
    try:
        return schema.compute_result_checksum(*values)  # type: ignore[arg-type]
    except struct.error:
        return -1


def _convert_ledger(ledger: bytes) -> str:
    """Format 1 has each conversation as a list, and format 2 as an object."""
    try:
        data = json.loads(ledger)
        data["conversations"] = [
            dict(zip(("id", "kind", "participants"), fields, strict=True))
            for fields in data["conversations"]
        ]
        return to_json(data)
    except ValueError, TypeError, LookupError:
        return (ledger or b"").decode(errors="replace")
