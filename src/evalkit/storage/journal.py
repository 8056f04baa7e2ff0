"""Append-only files of checksummed records, one file for each process that records a run.

A record is a kind and a tuple of SQLite values. This module does not interpret either.
"""

import marshal
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from evalkit.storage.database import FILE_NAME
from evalkit.storage.file_lock import LockableFile
from evalkit.storage.schema import Row

# The prefix puts journals under the pattern for the database in the store's .gitignore.
_PREFIX, _SUFFIX = f"{FILE_NAME}.", ".journal"
# The marker is invalid UTF-8, so no stored text can imitate the start of a record.
_MARKER = b"\xff\xfeEK"
_HEADER = struct.Struct("<4sBII")  # Marker, kind, payload size, CRC-32 of the kind and payload.
# Pinned, so that any Python reads the file. JSON would escape each transcript a second time.
_MARSHAL_VERSION = 4
_CHUNK_BYTES = 1 << 20


class JournalFile(NamedTuple):
    path: Path
    run_id: str

    def is_locked(self) -> bool:
        """Return whether the process that writes this journal still has it open."""
        with suppress(FileNotFoundError), closing(LockableFile(self.path)) as file:
            return not file.try_lock()
        return False

    def read_records(self) -> Iterator[tuple[int, int, Row]]:
        """Yield the offset, kind and row of each intact record; nothing if the file is gone."""
        with suppress(FileNotFoundError), self.path.open("rb", _CHUNK_BYTES) as stream:
            yield from _scan_records(stream)

    def read_row(self, offset: int) -> Row | None:
        """Return the row at `offset`, or None if the file or the record is gone."""
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            return _read_row(stream, offset)
        return None


def list_journals(directory: Path) -> list[JournalFile]:
    """Return the journals in `directory`. Those of one run are ordered oldest first."""
    return [
        JournalFile(path, path.name[len(_PREFIX) : -len(_SUFFIX)].rpartition(".")[0])
        for path in sorted(directory.glob(f"{_PREFIX}*{_SUFFIX}"))
    ]


def read_journal_rows(
    directory: Path, run_id: str, kind: int
) -> Iterator[tuple[JournalFile, int, Row]]:
    """Yield the journal, offset and row of each of the run's records of one `kind`."""
    for journal in list_journals(directory):
        if journal.run_id == run_id:
            for offset, record_kind, row in journal.read_records():
                if record_kind == kind:
                    yield journal, offset, row


class JournalWriter:
    """A new journal, locked until it is closed. Not thread-safe.

    Its descriptor keeps the records readable after the file is deleted. Hold the store's lock to
    create or restore it, or another process could find it unlocked and import it.
    """

    def __init__(self, directory: Path, run_id: str) -> None:
        name = f"{_PREFIX}{run_id}.{time.time_ns():020}-{os.urandom(3).hex()}{_SUFFIX}"
        self.path = directory / name
        self.size = self.record_count = 0
        self._path_text = str(self.path)
        self._use_file(self._create_file())

    def append(self, kind: int, rows: Sequence[Row]) -> list[int]:
        """Write records, which then survive the death of the process, and return their offsets."""
        parts: list[bytes] = []
        offsets, offset = [], self.size
        for row in rows:
            payload = marshal.dumps(row, _MARSHAL_VERSION)
            parts += (_HEADER.pack(_MARKER, kind, len(payload), zlib.crc32(payload, kind)), payload)
            offsets.append(offset)
            offset += _HEADER.size + len(payload)
        data = b"".join(parts)
        while data:  # A full disk first shortens a write, and fails the next one.
            written_bytes = os.write(self._file.descriptor, data)
            self.size += written_bytes
            data = data[written_bytes:]
        self.record_count += len(rows)
        return offsets

    def is_linked(self) -> bool:
        """Return whether `path` still names this file."""
        try:
            stat = os.stat(self._path_text)  # noqa: PTH116 - faster, and it runs for each write
        except FileNotFoundError, NotADirectoryError:
            return False
        return stat.st_ino == self._stat.st_ino and stat.st_dev == self._stat.st_dev

    def restore(self) -> None:
        """Copy the records to a new file at `path`, and append to that file from now on."""
        self.path.unlink(missing_ok=True)
        replacement = self._create_file()
        with (
            self._open_stream() as source,
            open(replacement.descriptor, "ab", closefd=False) as copy,
        ):
            source.seek(0)
            copy.writelines(iter(lambda: source.read(_CHUNK_BYTES), b""))
        self._file.close()
        self._use_file(replacement)

    def read_records(self) -> Iterator[tuple[int, int, Row]]:
        with self._open_stream() as stream:
            yield from _scan_records(stream)

    def read_row(self, offset: int) -> Row | None:
        with self._open_stream() as stream:
            return _read_row(stream, offset)

    def close(self) -> None:
        self._file.close()

    def _create_file(self) -> LockableFile:
        file = LockableFile(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL)
        file.try_lock()
        return file

    def _use_file(self, file: LockableFile) -> None:
        self._file, self._stat = file, os.fstat(file.descriptor)

    def _open_stream(self) -> BinaryIO:
        return os.fdopen(os.dup(self._file.descriptor), "rb")


def _scan_records(stream: BinaryIO) -> Iterator[tuple[int, int, Row]]:
    # The size is read once: a record that is still being appended must not look like damage.
    file_size, offset = stream.seek(0, os.SEEK_END), stream.seek(0)
    while offset < file_size:
        if record := _read_record(stream, file_size - offset):
            kind, row, record_size = record
            yield offset, kind, row
            offset += record_size
        else:
            stream.seek(offset + 1)
            if (distance := stream.read(file_size - offset - 1).find(_MARKER)) < 0:
                return
            offset = stream.seek(offset + 1 + distance)


def _read_row(stream: BinaryIO, offset: int) -> Row | None:
    file_size = stream.seek(0, os.SEEK_END)
    record = _read_record(stream, file_size - stream.seek(offset))
    return None if record is None else record[1]


def _read_record(stream: BinaryIO, available_bytes: int) -> tuple[int, Row, int] | None:
    """Return the next record's kind, row and size, or None if it is truncated or damaged."""
    if len(header := stream.read(_HEADER.size)) < _HEADER.size:
        return None
    marker, kind, payload_size, checksum = _HEADER.unpack(header)
    record_size = _HEADER.size + payload_size
    if marker != _MARKER or record_size > available_bytes:
        return None
    if zlib.crc32(payload := stream.read(payload_size), kind) != checksum:
        return None
    return kind, marshal.loads(payload, allow_code=False), record_size
