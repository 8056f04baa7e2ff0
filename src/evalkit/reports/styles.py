"""ANSI styles and column layout. The command line strips the styles when output is piped."""

import re
from collections.abc import Iterable, Sequence

from evalkit._utils.text import escape_for_terminal, truncate_text

_SGR_CODES = {
    "passed": "32",
    "failed": "31",
    "undecided": "33",
    "errored": "35",
    "skipped": "36",
    "bold": "1",
    "dim": "2",
}
_SGR_SEQUENCE = re.compile(r"\x1b\[\d+m")
_MAX_COLUMN_WIDTH = 60


def apply_style(text: str, style: str) -> str:
    """Wrap already escaped `text` in `style`: a trial status, `bold` or `dim`."""
    return f"\x1b[{_SGR_CODES[style]}m{text}\x1b[0m"


def strip_styles(text: str) -> str:
    return _SGR_SEQUENCE.sub("", text)


def format_single_line(text: str, limit: int = 400) -> str:
    """Truncate untrusted `text` to `limit`, collapse its whitespace and escape it."""
    return escape_for_terminal(" ".join(truncate_text(text, limit).split()))


def format_columns(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Align already escaped cells, which may contain styles, into lines."""
    table = [[apply_style(title, "bold") for title in header], *rows]
    sizes = [[len(strip_styles(cell) if "\x1b" in cell else cell) for cell in row] for row in table]
    widths = [min(max(column), _MAX_COLUMN_WIDTH) for column in zip(*sizes, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - size)
            for cell, size, width in zip(row, row_sizes, widths, strict=True)
        ).rstrip()
        for row, row_sizes in zip(table, sizes, strict=True)
    ]
