"""Rows from JSON: a list of objects, objects one after another, or a list under one key."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from evalkit._utils.json_scanner import JsonScanner, JsonSizeError, JsonSyntaxError, ScannedValue
from evalkit._utils.validation import format_short_repr
from evalkit.datasets.columns import Columns, FieldKind
from evalkit.datasets.json_values import (
    JsonProblem,
    create_syntax_error,
    decode_numbers_as_text,
    decode_value,
)
from evalkit.datasets.raw_table import (
    MAX_ROW_CHARACTERS,
    ROW_TOO_LONG_MESSAGE,
    RawTable,
    format_names,
)

_LIST_OF_OBJECTS = re.compile(r"\[[ \t\n]*\{")


def read_json(text: str, source: str, columns: Columns, *, allows_wrapper: bool) -> RawTable:
    """Read JSON rows. With `allows_wrapper`, one object may contain the rows under a key."""
    table = RawTable(source)
    line, counted_offset = 1, 0

    @lru_cache(maxsize=1024)
    def list_text_columns(names: tuple[str, ...]) -> list[str]:
        shapes = {name: column.field_type for name in names if (column := columns.find(name))}
        return [
            name
            for name, field_type in shapes.items()
            if (field_type.item or field_type).kind is FieldKind.TEXT
        ]

    try:
        for row, start, _ in _iterate_rows(text, columns, allows_wrapper):
            line, counted_offset = line + text.count("\n", counted_offset, start), start
            if not isinstance(row, dict):
                raise table.create_error(
                    line,
                    f'a row must be an object, {{"column": ...}}, not {format_short_repr(row)}.',
                )
            # Parsing loses a float's original text, and "2.50" differs from "2.5".
            if names := [name for name in list_text_columns(tuple(row)) if _has_float(row[name])]:
                as_text = decode_numbers_as_text(text, start)
                row.update((name, as_text[name]) for name in names)
            table.add(line, row)
    except JsonProblem as problem:
        line = text.count("\n", 0, problem.index) + 1
        column = problem.index - text.rfind("\n", 0, problem.index)
        cause = problem.cause.removesuffix(".")
        raise table.create_error(
            line, f"cannot read the JSON at column {column}: {cause}."
        ) from None
    return table


def _has_float(cell: object) -> bool:
    return float in map(type, cell) if type(cell) is list else type(cell) is float


def _iterate_rows(text: str, columns: Columns, allows_wrapper: bool) -> Iterator[ScannedValue]:
    if allows_wrapper:
        with _scan_rows(text) as scanner:
            rows = scanner.peek() == "{" and _find_wrapped_rows(text, scanner, columns)
        if rows:
            yield from rows
            return
    with _scan_rows(text) as scanner:
        while character := scanner.peek():
            if character == "[":
                yield from scanner.iterate_items()
            else:
                yield scanner.read_value()
                scanner.consume(",")


def _find_wrapped_rows(
    text: str, scanner: JsonScanner, columns: Columns
) -> list[ScannedValue] | None:
    """Return the rows of a file such as {"data": [...]}, or None if the object is a row."""
    keys: list[str] = []
    lists: dict[str, list[ScannedValue]] = {}
    for _ in scanner.iterate_members("{", "}"):
        key, start, _ = scanner.read_value()
        if not isinstance(key, str) or not scanner.consume(":"):
            return None
        if key in lists:
            raise JsonProblem(f"the key {format_short_repr(key)} is repeated", start)
        keys.append(key)
        if scanner.peek() and _LIST_OF_OBJECTS.match(text, scanner.index):
            lists[key] = list(scanner.iterate_items())
        else:
            scanner.read_value()
    if scanner.peek():
        return None
    try:
        key = select_rows_key(keys, {key: rows[0].value for key, rows in lists.items()}, columns)
    except ValueError as error:
        raise JsonProblem(str(error), 0) from None
    return None if key is None else lists[key]


def select_rows_key(
    keys: Collection[str], first_rows: Mapping[str, Collection[str]], columns: Columns
) -> str | None:
    """Return the key under which an object holds the rows, or `None` if it is a row itself.

    Args:
        keys: The object's keys.
        first_rows: For each key that holds a list of objects, the keys of the first.
        columns: The model's columns.

    Raises:
        ValueError: The object can be read in several ways.
    """
    if any(map(columns.find, first_rows)):
        return None
    matching_keys = [key for key, row in first_rows.items() if columns.find_keys(row)]
    is_row = bool(columns.find_keys(keys)) and columns.describe_missing(keys) is None
    if is_row and any(columns.describe_missing(first_rows[key]) is None for key in matching_keys):
        raise ValueError(
            f"it may be one row, or hold rows under {format_names(matching_keys)}. "
            "Make it a list of rows"
        )
    if is_row or not first_rows:
        return None
    if len(candidates := matching_keys or list(first_rows)) > 1:
        raise ValueError(f"it has lists under each of {format_names(candidates)}. Keep one")
    return candidates[0] if matching_keys or not columns.find_keys(keys) else None


@contextmanager
def _scan_rows(text: str) -> Iterator[JsonScanner]:
    """Yield a scanner of `text`, and raise each of its errors as a `JsonProblem`."""

    def decode_row(buffer: str, start: int) -> tuple[Any, int]:
        try:
            return decode_value(buffer, start)
        except JsonProblem as problem:  # Its index is relative to the scanner's buffer.
            raise JsonProblem(problem.cause, scanner.index) from None

    scanner: JsonScanner = JsonScanner(
        _TextReader(text), decode_row, max_value_characters=MAX_ROW_CHARACTERS, lenient=True
    )
    try:
        yield scanner
    except JsonSizeError:
        raise JsonProblem(ROW_TOO_LONG_MESSAGE, scanner.index) from None
    except JsonSyntaxError as error:
        raise create_syntax_error(text, error.index, error.cause) from None


class _TextReader:
    """Reads a string in chunks. `io.StringIO` would copy it, at four bytes a character."""

    def __init__(self, text: str) -> None:
        self._text, self._offset = text, 0

    def read(self, size: int = sys.maxsize, /) -> str:
        start, self._offset = self._offset, self._offset + size
        return self._text[start : self._offset]
