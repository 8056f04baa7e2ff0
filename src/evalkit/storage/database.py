"""Sessions on the store's SQLite file, and error messages that name the fix.

SQLite's own locks are not relied on (see `file_lock`). A connection exists only within a session,
which holds a lock on the store's directory.
"""

import errno
import os
import sqlite3
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import shutil
lazy import tempfile

from evalkit._utils.errors import StoreError
from evalkit.storage.file_lock import open_directory_lock, process_lock
from evalkit.storage.migrations import create_views, migrate_database
from evalkit.storage.schema import FORMAT_VERSION

FILE_NAME = "runs.sqlite"

_URI_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})
_LOCK_TIMEOUT_SECONDS = 30
_LOCK_POLL_SECONDS = 0.002
_DAMAGED_ADVICE = "It is damaged. Move it aside; `sqlite3 FILE .recover` may rescue its runs."
_UNWRITABLE_ADVICE = (
    "Check that the directory and its files can be written, or give another --store."
)
_FULL_ADVICE = "The disk is full. Free some space, then add --resume. What was stored is unharmed."
_FAILING_ADVICE = "The disk may be full or failing. Fix that, then add --resume."
_LOCKED_ADVICE = "Another command has kept it locked. Try again when that one has ended."
_ADVICE_BY_ERROR_CODE = {
    "ENOSPC": _FULL_ADVICE,
    "EDQUOT": _FULL_ADVICE,
    "EFBIG": _FULL_ADVICE,
    "EIO": _FAILING_ADVICE,
    "ETIMEDOUT": _LOCKED_ADVICE,
    "SQLITE_FULL": _FULL_ADVICE,
    "SQLITE_IOERR": _FAILING_ADVICE,
    "SQLITE_BUSY": _LOCKED_ADVICE,
    "SQLITE_CORRUPT": _DAMAGED_ADVICE,
    "SQLITE_CONSTRAINT": _DAMAGED_ADVICE,
    "SQLITE_ERROR": _DAMAGED_ADVICE,  # A table or a column is missing.
    "SQLITE_NOTADB": "It is damaged or is not a store. Move it aside, or give another --store.",
}
_WRITE_ERROR_CODES = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR", "SQLITE_FULL")
# SQLite's own message cannot be decoded where it quotes a damaged name.
_ERRORS = (sqlite3.Error, OSError, UnicodeDecodeError)


class _Connection(sqlite3.Connection):
    """Closes its cursors too. An unfinished one would keep the file open after the session."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        cursor = super().execute(sql, parameters)
        self._cursors.add(cursor)
        return cursor

    def close(self) -> None:
        while self._cursors:
            self._cursors.pop().close()
        super().close()


class Database:
    """The SQLite file in `directory`, or in a temporary directory if that is None."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory or Path(tempfile.mkdtemp(prefix="evalkit-"))
        self.path = self.directory / FILE_NAME
        if directory is None:
            weakref.finalize(self, _remove_temporary_directory, self.directory, os.getpid())
        # `Path.as_uri` would import urllib.request, with its HTTP and email modules.
        self._uri = f"file:{self.path.as_posix().translate(_URI_ESCAPES)}"
        # A database that was restored from a dump has a rollback journal in place of the log.
        self._log_paths = Path(f"{self.path}-wal"), Path(f"{self.path}-journal")
        self._read_connection: sqlite3.Connection | None = None

    @contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Open a session during which neither the database nor the set of journals changes.

        It is reentrant, and works on a full or read-only disk. A missing database reads as empty.
        """
        with process_lock, self.translate_errors(), ExitStack() as stack:
            if self._read_connection is None:
                self._read_connection = self._connect_to_read(stack)
                stack.callback(setattr, self, "_read_connection", None)
            yield self._read_connection

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the store's directory if it is missing, and lock it exclusively."""
        with process_lock, self.translate_errors():
            try:
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            except FileExistsError:
                # `mkdir` also raises this if the directory is deleted before it checks the type.
                # Locking then raises `FileNotFoundError`, on which writers retry.
                if self.directory.exists(follow_symlinks=False) and not self.directory.is_dir():
                    raise
            with self._lock_directory(shared=False):
                if not self.path.exists():
                    self.create_gitignore()
                    self.path.touch(mode=0o600)
                yield

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """Open an exclusive session. `with connection:` commits a transaction in it."""
        with self.lock(), closing(self._connect("mode=rw")) as connection:
            if (version := self._read_version(connection)) == 0:
                connection.execute("PRAGMA synchronous = OFF")  # An empty file has nothing to lose.
                connection.execute("PRAGMA page_size = 16384")  # Imports faster than 4096.
                connection.execute("PRAGMA journal_mode = WAL")
            if version < FORMAT_VERSION:
                migrate_database(connection, version)
            # Waiting for the disk protects the stored runs from a power cut, if there are any.
            has_runs = connection.execute("SELECT 1 FROM runs LIMIT 1").fetchall()
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if has_runs else 'OFF'}")
            yield connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _ERRORS as error:
            raise self.translate_error(error) from error

    @contextmanager
    def detect_damage(self, subject: str) -> Iterator[None]:
        """Report a failure to decode `subject` as damage to the store."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
            raise self.create_damage_error(subject) from error

    def translate_error(self, error: Exception) -> StoreError:
        if isinstance(error, UnicodeDecodeError) or str(error).startswith("Could not decode"):
            return self.create_damage_error("some text")  # The error would quote a transcript.
        error_code = _get_error_code(error)
        advice = next(
            (
                text
                for prefix, text in _ADVICE_BY_ERROR_CODE.items()
                if error_code.startswith(prefix)
            ),
            _UNWRITABLE_ADVICE,
        )
        return StoreError(f"Cannot use the store {self.path}: {error}. {advice}")

    def create_damage_error(self, subject: str) -> StoreError:
        return StoreError(f"Cannot read {subject} in {self.path}. {_DAMAGED_ADVICE}")

    @contextmanager
    def _lock_directory(self, *, shared: bool) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            # Opened for each attempt, since the directory may be replaced in the meantime.
            with closing(open_directory_lock(self.directory)) as lock:
                if lock.try_lock(shared=shared):
                    yield
                    return
            time.sleep(_LOCK_POLL_SECONDS)
        raise TimeoutError(errno.ETIMEDOUT, f"no lock after {_LOCK_TIMEOUT_SECONDS} s")

    def _connect(self, query: str) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self._uri}?{query}", uri=True, timeout=_LOCK_TIMEOUT_SECONDS, factory=_Connection
        )

    def _connect_to_read(self, stack: ExitStack) -> sqlite3.Connection:
        """Lock the directory and connect. Closing `stack` undoes both."""
        try:
            if connection := self._connect_to_existing_file(stack):
                return connection
        except (FileNotFoundError, sqlite3.OperationalError) as error:
            # A restored store starts with an empty file, so that too means a concurrent deletion.
            with suppress(FileNotFoundError):
                if not isinstance(error, FileNotFoundError) and self.path.stat().st_size:
                    raise
        connection = stack.enter_context(closing(sqlite3.connect(":memory:")))
        migrate_database(connection, 0)
        return connection

    def _connect_to_existing_file(self, stack: ExitStack) -> sqlite3.Connection | None:
        """Return None if the file has no tables yet."""
        stack.enter_context(self._lock_directory(shared=True))
        # With no write-ahead log the file is complete, and SQLite needs no lock or side file.
        queries = ["immutable=1"]
        if any(map(Path.exists, self._log_paths)):
            # A killed writer left the log. Recovering it writes; the fallback only reads it.
            stack.close()
            stack.enter_context(self._lock_directory(shared=False))
            queries = ["mode=rw", "mode=ro&readonly_shm=1"]
        while True:
            connection = stack.enter_context(closing(self._connect(queries.pop(0))))
            try:
                if 0 < (version := self._read_version(connection)) < FORMAT_VERSION:
                    create_views(connection, version)
                return connection if version else None
            except sqlite3.Error as error:
                if not (queries and _get_error_code(error).startswith(_WRITE_ERROR_CODES)):
                    raise
                connection.close()

    def create_gitignore(self) -> None:
        # The directory may hold the user's own files, which git must still see.
        own_names = (FILE_NAME, ".gitignore")
        is_shared = any(not path.name.startswith(own_names) for path in self.directory.iterdir())
        gitignore = self.directory / ".gitignore"
        if not (gitignore.exists() and gitignore.stat().st_size):  # A full disk leaves it empty.
            gitignore.write_text(f"/{FILE_NAME}*\n/.gitignore\n" if is_shared else "*\n")

    def _read_version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise StoreError(
                f"The store {self.path} has format {version}, and this evalkit reads up to "
                f"{FORMAT_VERSION}. Upgrade evalkit, or give another --store."
            )
        if version == 0 and connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise self.create_damage_error("the format version")
        return version


def _remove_temporary_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child runs its parent's finalizers on exit.
        shutil.rmtree(directory, ignore_errors=True)


def _get_error_code(error: Exception) -> str:
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0, "")
    return getattr(error, "sqlite_errorname", "")
