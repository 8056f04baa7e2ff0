"""Rows as read from a source, before validation."""

from collections.abc import Iterable
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_unprintable, truncate_text
from evalkit._utils.validation import format_short_repr

MAX_FILE_BYTES = 512 * 2**20
MAX_CELLS = 20_000_000
MAX_ROW_CHARACTERS = 10_000_000
ROW_TOO_LONG_MESSAGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
_MAX_LISTED_NAMES = 40


@attrs.define
class RawTable:
    """Rows keyed by the source's column names.

    Attributes:
        source: The file or dataset, for error messages.
        unit: What `line_numbers` counts: "line", or "row" where the source is not text.
        separator: The delimiter of delimited text, or "" for a sheet. In both, text may be a list.
    """

    source: str
    unit: str = "line"
    separator: str | None = None
    rows: list[dict[str, Any]] = attrs.Factory(list)
    line_numbers: list[int] = attrs.Factory(list)

    def add(self, line_number: int, row: dict[str, Any]) -> None:
        self.line_numbers.append(line_number)
        self.rows.append(row)

    def format_location(self, line_number: int) -> str:
        return f"{self.source}, {self.unit} {line_number}"

    def create_error(self, line_number: int, message: str) -> ConfigError:
        return ConfigError(escape_unprintable(f"{self.format_location(line_number)}: {message}"))

    def create_file_error(self, error: Exception, format_name: str) -> ConfigError:
        """Return the error for a file that the library for `format_name` failed to read."""
        if isinstance(error, ConfigError):
            return error
        cause = truncate_text(str(error), 300).strip().removesuffix(".")
        return ConfigError(
            escape_unprintable(f"Cannot read {self.source} as {format_name}: {cause}.")
        )


def check_size(byte_count: int, source: str) -> None:
    """Reject a compressed file whose content is larger than an uncompressed file may be."""
    if byte_count > MAX_FILE_BYTES:
        raise ConfigError(
            f"Cannot read {source}: it decompresses to more than the limit of "
            f"{MAX_FILE_BYTES // 2**20} MiB. Split it."
        )


def check_cell_count(cell_count: int, source: str) -> None:
    if cell_count > MAX_CELLS:
        raise ConfigError(
            f"Cannot read {source}: it spans {cell_count:,} cells, and the limit is "
            f"{MAX_CELLS:,}. Split it, or delete stray cells far from the table."
        )


def format_names(names: Iterable[str]) -> str:
    formatted = [format_short_repr(name) for name in names]
    suffix = (
        f" and {len(formatted) - _MAX_LISTED_NAMES:,} more"
        if len(formatted) > _MAX_LISTED_NAMES
        else ""
    )
    return ", ".join(formatted[:_MAX_LISTED_NAMES]) + suffix or "none"
