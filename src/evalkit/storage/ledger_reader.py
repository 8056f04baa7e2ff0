"""Reading a stored run's ledgers and blobs on demand."""

import json

from evalkit._utils.errors import StoreError
from evalkit.core.blobs import Blob
from evalkit.core.ledger import Ledger
from evalkit.storage import schema
from evalkit.storage.codec import decode_record
from evalkit.storage.database import Database
from evalkit.storage.journal import JournalFile, read_journal_rows
from evalkit.storage.run_writer import RunWriter
from evalkit.storage.schema import Row

_PREFETCH_CHARACTERS = 100_000


class LedgerReader:
    """Reads one run's ledgers and blobs from a journal or, after its import, from SQLite."""

    def __init__(self, database: Database, run_id: str, writer: RunWriter | None) -> None:
        self._database, self._run_id, self._writer = database, run_id, writer
        self.trial_offsets: dict[int, tuple[JournalFile, int]] = {}
        self._blob_offsets: dict[str, tuple[JournalFile, int]] = {}
        self._prefetched_rows: dict[int, Row] = {}

    def read_ledger(self, key: int) -> Ledger:
        with self._database.detect_damage("a transcript"):
            checksum, text = self._read_ledger_columns(key)
            if checksum != schema.compute_ledger_checksum(key, text):
                raise ValueError(f"the checksum of ledger {key} does not match")
            return decode_record(Ledger, json.loads(text), strict=False, open_blob=self.open_blob)

    def open_blob(self, sha256: str, size: int) -> Blob:
        return Blob(sha256, size, self._read_blob)

    def _read_ledger_columns(self, index: int) -> Row:
        row = self._writer and self._writer.read_row(schema.TRIAL, index)
        if not row and (location := self.trial_offsets.get(index)):
            with self._database.translate_errors():
                row = location[0].read_row(location[1])
        if row:
            return tuple(schema.get_ledger_columns(row))
        if columns := self._prefetched_rows.get(index) or self._prefetch_ledgers(index).get(index):
            return columns
        raise self._create_missing_error()

    def _prefetch_ledgers(self, first_index: int) -> dict[int, Row]:
        """Read several ledgers, because a session costs more than decoding a short one."""
        prefetched_rows, size = {}, 0
        with self._database.read() as connection:
            rows = schema.select_trials(
                connection, self._run_id, schema.LEDGER_COLUMNS, first_index
            )
            for index, checksum, text in rows:
                # A row that a journal overrode at load time may not have been replaced yet.
                if index == first_index or index not in self.trial_offsets:
                    prefetched_rows[index] = checksum, text
                if (size := size + len(text)) > _PREFETCH_CHARACTERS:
                    break
        self._prefetched_rows = prefetched_rows
        return prefetched_rows

    def _read_blob(self, sha256: str) -> bytes:
        row = self._writer and self._writer.read_row(schema.BLOB, sha256)
        if not (row := row or self._find_blob_row(sha256)):
            raise self._create_missing_error()
        if not isinstance(content := row[1], bytes) or Blob.from_bytes(content).sha256 != sha256:
            raise self._database.create_damage_error(f"blob {sha256}")
        return content

    def _find_blob_row(self, sha256: str) -> Row | None:
        with self._database.read() as connection:
            query = "SELECT sha256, content FROM blobs WHERE sha256 = ?"
            if row := connection.execute(query, (sha256,)).fetchone():
                return tuple(row)
            if sha256 not in self._blob_offsets:
                rows = read_journal_rows(self._database.directory, self._run_id, schema.BLOB)
                self._blob_offsets = {row[0]: (journal, offset) for journal, offset, row in rows}
            location = self._blob_offsets.get(sha256)
            return location[0].read_row(location[1]) if location else None

    def _create_missing_error(self) -> StoreError:
        return StoreError(f"This trial's run is no longer in {self._database.path}.")
