"""A temporary file of values, so that memory use does not grow with the size of the input."""

import os
import pickle
import tempfile
from typing import Any

from evalkit._utils.errors import StoreError


class Spool:
    """Pickles values to an anonymous file, which the system deletes when it is closed."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=8 * 2**20)  # noqa: SIM115

    def append(self, value: object) -> int:
        """Write `value`, and return its offset."""
        data = pickle.dumps(value)
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
        except OSError as error:
            raise StoreError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with more space."
            ) from error
        return offset

    def read(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
