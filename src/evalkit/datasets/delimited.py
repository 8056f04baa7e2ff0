"""Reading of CSV, TSV and grids. The model's columns identify the header line and the separator."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.text import format_count
from evalkit.datasets.columns import Columns, normalize_name
from evalkit.datasets.raw_table import MAX_ROW_CHARACTERS, ROW_TOO_LONG_MESSAGE, RawTable

MAX_COLUMNS = 16_384  # As many as Excel has.
_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_CHARACTERS = 1_000_000
_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n)', re.I)
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.I)
_NUMERIC_CELL = re.compile(r"[-+\d., ]*")
_QUOTED_TSV = re.compile(r'\A"|(?:^|\t)"[^\t\n"]*""', re.M)
_MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
_NO_HEADER_HINT = "If the table has no header, name its columns in order with columns=[...]."
_limit_lock = threading.Lock()


type _Record = tuple[int, list[str]]


@frozen
class _Header:
    """The column names. `line` is 0 if they come from `columns=`."""

    line: int
    cells: list[str]
    separator: str
    preceding_records: list[_Record]


class _ParseError(Exception):
    """Invalid delimited text. The arguments are the line number and a message."""


class _QuotingError(_ParseError):
    pass


def read_delimited(
    text: str, source: str, columns: Columns, default_separator: str, names: Sequence[str] | None
) -> RawTable:
    """Read delimited text, which has no header if `names` are given."""
    separators = default_separator + _SEPARATORS.replace(default_separator, "")
    if declared := _SEP_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    try:
        with _raise_field_size_limit():
            heads = _read_heads(text, separators)
            header = _find_header(heads, columns) if names is None else _create_header(heads, names)
            if header is None:
                return RawTable(source)
            _check_header(header, columns)
            try:
                return _read_body(text, source, header, csv.QUOTE_MINIMAL)
            except _QuotingError:
                # TSV in its plain form has no quoting: a quote mark there is just text.
                if header.separator != "\t" or _QUOTED_TSV.search(text):
                    raise
                return _read_body(text, source, header, csv.QUOTE_NONE)
    except _ParseError as error:
        raise _create_error(error, RawTable(source)) from None


def read_grid(
    grid: list[list[str]], table: RawTable, columns: Columns, names: Sequence[str] | None
) -> None:
    """Add the rows of a sheet's `grid` to `table`. It has no header if `names` are given."""
    records = [(n, cells) for n, cells in enumerate(grid, 1) if any(map(str.strip, cells))]
    heads = {"": records[:_HEADER_SEARCH_LINES]}
    try:
        header = _find_header(heads, columns) if names is None else _create_header(heads, names)
        if header is None:
            return
        _check_header(header, columns)
        _add_rows((record for record in records if record[0] > header.line), header, table)
    except _ParseError as error:
        raise _create_error(error, table) from None


def _create_error(error: _ParseError, table: RawTable) -> ConfigError:
    line, message = error.args
    return table.create_error(line, message) if line else ConfigError(f"columns=: {message}")


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """Raise the csv module's global limit of 128 kB for a cell, and restore it on exit."""
    with _limit_lock:
        previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS + 1)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def _iterate_records(text: str, line_offset: int = 0, **dialect: Any) -> Iterator[_Record]:
    """Yield the first line number and the cells of each record that is not blank."""
    line, row_start, offset = line_offset + 1, 0, 0

    def iterate_lines() -> Iterator[str]:
        nonlocal offset
        while offset < len(text):
            start, offset = offset, text.find("\n", offset) + 1 or len(text)
            if offset - row_start > MAX_ROW_CHARACTERS + 1:
                raise _ParseError(line, f"{ROW_TOO_LONG_MESSAGE} Is a quote mark left open?")
            yield text[start:offset]

    reader = csv.reader(iterate_lines(), **dialect)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, row_start = line_offset + reader.line_num + 1, offset
    except csv.Error:
        raise _QuotingError(
            line,
            "a cell opens with a quote mark and does not end with one. "
            'Put the whole cell in quotes, and double those inside it: "Say ""hi"" twice".',
        ) from None


def _read_heads(text: str, separators: str) -> dict[str, list[_Record]]:
    """Return the first records of `text` under each separator."""
    head = text.lstrip("\n")
    skipped_line_count = len(text) - len(head)
    head = head[:_HEADER_SEARCH_CHARACTERS]
    heads = {}
    for separator in separators:
        records = _iterate_records(head, delimiter=separator, skipinitialspace=separator != " ")
        heads[separator] = [
            (n + skipped_line_count, cells) for n, cells in islice(records, _HEADER_SEARCH_LINES)
        ]
    return heads


def _create_header(heads: dict[str, list[_Record]], names: Sequence[str]) -> _Header:
    """Return `names` with the first separator that gives the most rows of their width."""
    # One name fits any separator that the text lacks, which would hide a second column.
    candidates = list(heads)[: 1 if len(names) == 1 else None]
    separator = max(candidates, key=lambda s: sum(len(c) == len(names) for _, c in heads[s]))
    for line, cells in heads[separator][:1]:
        if [*map(normalize_name, cells)] == [*map(normalize_name, names)]:
            raise _ParseError(line, "this is a header. Remove it, or do not pass columns=.")
    return _Header(0, list(names), separator, [])


def _find_header(heads: dict[str, list[_Record]], columns: Columns) -> _Header | None:
    """Return the first line with the most known columns or, without any, the first wide line."""
    best, best_score = None, (0, 0, 0)
    for separator, records in heads.items():
        for index, (line, cells) in enumerate(records):
            known_count = len(columns.find_keys(cells[:MAX_COLUMNS]))
            # Without known columns, a later wide row is more likely data than a header.
            width = 0 if known_count else min(sum(map(bool, cells)), 2)
            score = known_count, width, -line
            if best is None or score > best_score:
                best, best_score = _Header(line, cells, separator, records[:index]), score
    return best


def _check_header(header: _Header, columns: Columns) -> None:
    if len(header.cells) > MAX_COLUMNS:
        raise _ParseError(header.line, f"there are more than {MAX_COLUMNS:,} columns.")
    names = [cell.strip() for cell in header.cells if cell.strip()]
    if message := columns.describe_missing(names):
        # A line with a known column is a header.
        hint = _NO_HEADER_HINT if header.line and not columns.find_keys(names) else ""
        raise _ParseError(header.line, f"{message} {hint}".strip())
    if message := columns.describe_misspelled(names):
        raise _ParseError(header.line, message)
    try:
        columns.match(names)
    except ValueError as error:
        raise _ParseError(header.line, str(error)) from None
    if columns.allows_extra and len(set(names)) < len(names):
        raise _ParseError(header.line, "two columns have the same name. Rename one.")
    if line := _find_row_above_header(header, columns):
        raise _ParseError(
            line,
            f"this looks like a row, yet the header is below it, on line {header.line}. "
            "Move the header to the top, or remove what is above it.",
        )


def _find_row_above_header(header: _Header, columns: Columns) -> int | None:
    """Return the line number of a record above the header that may be data, not a title."""
    if not header.preceding_records:
        return None
    last_line, last_cells = header.preceding_records[-1]
    line_break_count = sum(cell.count("\n") for cell in last_cells) if header.separator else 0
    is_separated = last_line + line_break_count + 1 < header.line
    if not is_separated and (
        not columns.find_keys(header.cells)
        or len(header.cells) == 1 < len(header.preceding_records)
    ):
        return header.preceding_records[0][0]
    required_indexes = [
        i for i, name in enumerate(header.cells) if (c := columns.find(name)) and c.required
    ]
    for line, cells in header.preceding_records:
        filled = {i for i, cell in enumerate(cells) if cell.strip()}
        # Export metadata has two cells, such as "Exported by,Ana".
        minimum_cells = 3 if is_separated and not columns.find_keys(cells) else 2
        if (
            len(cells) == len(header.cells)
            and len(filled) >= minimum_cells
            and filled.issuperset(required_indexes)
        ):
            return line
    return None


def _read_body(text: str, source: str, header: _Header, quoting: int) -> RawTable:
    separator, offset = header.separator, max(header.line - 1, 0)
    body = text.split("\n", offset)[-1]
    # Spaces after separators are formatting only if the header has them too.
    has_spaces = header.line > 0 and _is_spaced(body, header)
    records = _iterate_records(
        body, offset, delimiter=separator, skipinitialspace=has_spaces, quoting=quoting, strict=True
    )
    table = RawTable(source, separator=separator)
    _add_rows(islice(records, 1 if header.line else 0, None), header, table)
    return table


def _add_rows(records: Iterable[_Record], header: _Header, table: RawTable) -> None:
    separator, names = header.separator, [cell.strip() for cell in header.cells]
    width_validator = _RowWidthValidator(names, "the header" if header.line else "columns=")
    for line, cells in records:
        if len(cells) != len(names) or not names[-1]:
            width_validator.check(line, cells, separator)
        if cells[0].strip() == names[0] and len(names) > 1 and _is_header(cells, names):
            raise _ParseError(line, "the header is repeated here. Remove this line.")
        if separator == "\t" and _is_ambiguous_record(cells):
            raise _ParseError(
                line,
                "a quote mark here makes one cell of lines that also read as rows. "
                "Save the file as CSV, where this is never in doubt.",
            )
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        table.add(line, row)
    width_validator.check_padding(len(table.rows), separator)
    if table.rows:
        _check_first_and_last_rows(table)


def _check_first_and_last_rows(table: RawTable) -> None:
    """Reject a Markdown rule or a totals line, which a model of text fields would accept."""
    first, last = list(table.rows[0].values()), list(table.rows[-1].values())
    if table.separator == "|" and all(map(_MARKDOWN_RULE.fullmatch, first)):
        raise _ParseError(table.line_numbers[0], "this is a Markdown table. Save it as CSV.")
    if _is_total(last):
        raise _ParseError(table.line_numbers[-1], "this looks like a row of totals. Remove it.")


def _is_ambiguous_record(cells: list[str]) -> bool:
    """Return whether each line of a quoted TSV record has as many tabs as a complete row."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 < len(cells) and all(n.count("\t") == len(cells) - 1 for n in lines)


def _is_spaced(body: str, header: _Header) -> bool:
    _, cells = next(_iterate_records(body, delimiter=header.separator))
    return any(cell.startswith(" ") and cell.strip() for cell in cells[1:])


def _is_header(cells: list[str], names: list[str]) -> bool:
    return [cell.strip() for cell in cells] == names


def _is_total(cells: list[str]) -> bool:
    first, *rest = [cell.strip() for cell in cells]
    is_numeric = all(map(_NUMERIC_CELL.fullmatch, rest)) and any(rest) and not all(rest)
    return is_numeric and _TOTAL.fullmatch(first) is not None


class _RowWidthValidator:
    """Reject rows whose width differs from the header's, since their cells may be misaligned."""

    def __init__(self, names: list[str], origin: str) -> None:
        self._width, self._origin = len(names), origin
        self._named_width = max((i + 1 for i, name in enumerate(names) if name), default=0)
        self._padded_lines: dict[int, list[int]] = {}

    def check(self, line: int, cells: list[str], separator: str) -> None:
        if len(cells) < self._named_width or any(map(str.strip, cells[self._named_width :])):
            raise self._create_error(line, len(cells), separator)
        if len(cells) > self._width:
            self._padded_lines.setdefault(len(cells), []).append(line)

    def check_padding(self, row_count: int, separator: str) -> None:
        """Reject empty cells after the last column, unless every row has the same number."""
        if self._padded_lines:
            width = max(self._padded_lines)
            if len(self._padded_lines[width]) < max(row_count, 2):
                raise self._create_error(self._padded_lines[width][0], width, separator)

    def _create_error(self, line: int, width: int, separator: str) -> _ParseError:
        message = f"the row has {format_count(width, 'cell')}, but {self._origin} has {self._width}"
        hint = f"Put quotes around a cell that holds {separator!r}"
        if width < self._width:
            hint = f"Keep the {separator!r} of empty cells, and quote a cell with a line break"
        elif width == self._width:
            message, hint = "a cell is past the last named column", f"{hint}, or name that column"
        return _ParseError(line, f"{message}. {hint if separator else 'Name each column'}.")
