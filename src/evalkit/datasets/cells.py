"""Parsing of a cell into a value that its field accepts.

A parser raises `ValueError` with a message that follows the cell's value: "'1/2/2024' could ...".
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from typing import Any

import attrs

from evalkit._utils.records import frozen
from evalkit.datasets.columns import Column, FieldKind, FieldType, normalize_name
from evalkit.datasets.json_values import JsonProblem, decode_all, decode_numbers_as_text
from evalkit.datasets.scalars import (
    NOT_A_NUMBER_MESSAGE,
    create_date_parser,
    create_number_parser,
    infer_decimal_marks,
)

ABSENT = sentinel("ABSENT")

_NULL_MARKERS = frozenset({"n/a", "na", "#n/a", "nan", "nat", "<na>", "null", "none", "-"})
_MAX_PYTHON_LITERAL_LENGTH = 100_000


@frozen
class _ColumnContext:
    """The information from other cells that resolves an ambiguous cell."""

    separator: str | None
    cells: Iterable[str]  # Iterated at most once, and only if a cell is ambiguous.
    get_decimal_marks: Callable[[], set[str]]
    list_separator: str | None


def create_cell_parsers(
    columns: list[Column], rows: list[dict[str, Any]], separator: str | None
) -> dict[str, Callable[[Any], Any]]:
    """Return a parser for each column key. It returns `ABSENT` where the default applies."""
    numeric_keys = [
        column.key
        for column in columns
        if column.field_type.kind in (FieldKind.INTEGER, FieldKind.NUMBER)
    ]

    def iterate_text_cells(key: str) -> Iterator[str]:
        return (row[key] for row in rows if type(row.get(key)) is str)

    @cache
    def get_column_marks(key: str) -> set[str]:
        return infer_decimal_marks(iterate_text_cells(key)) if key in numeric_keys else set()

    def get_marks_with_fallback(key: str) -> set[str]:
        return get_column_marks(key) or {
            mark for other in numeric_keys for mark in get_column_marks(other)
        }

    return {
        c.key: _create_cell_parser(
            c,
            _ColumnContext(
                separator,
                iterate_text_cells(c.key),
                cache(partial(get_marks_with_fallback, c.key)),
                c.list_separator,
            ),
        )
        for c in columns
    }


def _create_cell_parser(column: Column, context: _ColumnContext) -> Callable[[Any], Any]:
    field_type, separator = column.field_type, context.separator
    is_text = field_type.kind in (FieldKind.TEXT, FieldKind.RAW)
    parse_text = _create_text_parser(field_type, context)
    # Where "none" or "N/A" may be a valid choice, it is not a null marker.
    null_markers = (
        _NULL_MARKERS if field_type.nullable and field_type.kind is not FieldKind.CHOICE else ()
    )

    def parse(cell: Any) -> Any:
        if type(cell) is not str:
            return _parse_typed_cell(cell, column, parse_text)
        if is_text and (separator is None or (cell and not cell.isspace())):
            return cell
        text = cell.strip()
        if not text:
            return _parse_blank_cell(cell, column)
        return None if null_markers and text.lower() in null_markers else parse_text(text)

    return parse


def _parse_typed_cell(cell: Any, column: Column, parse_text: Callable[[str], Any]) -> Any:
    kind = column.field_type.kind
    if kind is FieldKind.RAW:
        return cell
    if cell is None or cell != cell:  # pandas writes a missing value as null or NaN.
        if column.required and not column.field_type.nullable and cell is not None:
            raise ValueError(NOT_A_NUMBER_MESSAGE)
        return None if column.required or column.field_type.nullable else ABSENT
    if kind is FieldKind.TEXT:
        return _format_scalar(cell)
    if column.field_type.item:
        return _format_items(cell, column.field_type.item)
    if kind is FieldKind.DATE and type(cell) in (int, float):
        return parse_text(str(cell))
    if kind is FieldKind.CHOICE and type(cell) is int:
        return parse_text(str(cell))
    return cell


def _format_scalar(value: Any) -> Any:
    """Return a number or a bool as JSON writes it. A file's own spelling is already text."""
    return json.dumps(value) if type(value) in (int, float, bool) and value == value else value


def _format_items(items: Any, item: FieldType) -> Any:
    if item.kind is FieldKind.TEXT and type(items) is list:
        return [*map(_format_scalar, items)]
    return items


def _parse_blank_cell(cell: str, column: Column) -> object:
    if not column.required:
        return ABSENT
    if column.field_type.nullable:
        return None
    if column.field_type.kind in (FieldKind.TEXT, FieldKind.RAW) or "" in column.field_type.choices:
        return cell
    if column.field_type.kind is FieldKind.LIST:
        return []
    raise ValueError("is blank. Fill it in, or give the field a default")


def _create_text_parser(field_type: FieldType, context: _ColumnContext) -> Callable[[str], Any]:
    match field_type.kind:
        case FieldKind.INTEGER | FieldKind.NUMBER:
            is_integer = field_type.kind is FieldKind.INTEGER
            return create_number_parser(
                context.get_decimal_marks, is_integer=is_integer, separator=context.separator
            )
        case FieldKind.DATE:
            return create_date_parser(context.cells)
        case FieldKind.CHOICE:
            return _create_choice_parser(field_type.choices)
        case FieldKind.LIST if field_type.item:
            return _create_list_parser(field_type.item, context)
        case FieldKind.OBJECT:
            return lambda text: _parse_collection(text) if text[0] in "[{" else text
        case _:
            return str


def _create_choice_parser(choices: tuple[Any, ...]) -> Callable[[str], Any]:
    exact = {str(c.value if isinstance(c, Enum) else c): c for c in choices}
    by_normalized_text: dict[str, list[Any]] = {}
    for choice_text, choice in exact.items():
        by_normalized_text.setdefault(_normalize_choice(choice_text), []).append(choice)

    def parse(text: str) -> Any:
        if text in exact:
            return exact[text]
        matches = by_normalized_text.get(_normalize_choice(text), ())
        return matches[0] if len(matches) == 1 else text

    return parse


def _normalize_choice(choice: str) -> str:
    # Punctuation is significant in "-1", "1.5" and "A-".
    is_words = all(word.isalpha() for word in re.split(r"[ _-]", choice))
    return normalize_name(choice) if is_words else choice.casefold()


def _create_list_parser(item: FieldType, context: _ColumnContext) -> Callable[[str], Any]:
    parse_item = _create_text_parser(item, attrs.evolve(context, cells=[]))
    get_separators = cache(lambda: infer_separators(context.cells))

    def parse(text: str) -> Any:
        if is_literal(text):
            return _format_items(_parse_collection(text, as_text=item.kind is FieldKind.TEXT), item)
        if item.kind in (FieldKind.OBJECT, FieldKind.LIST):
            raise ValueError(f"is not clearly a list. {_JSON_HINT}")
        if context.list_separator is not None:
            parts = split_cell(text, context.list_separator)
        else:
            parts = split_inferred(text, get_separators(), item, is_json=context.separator is None)
        return [parse_item(part) for part in parts]

    return parse


def _parse_collection(text: str, *, as_text: bool = False) -> Any:
    try:
        value = decode_all(text)
        return decode_numbers_as_text(text, 0) if as_text else value
    except JsonProblem as problem:
        cause = problem.cause
    # pandas saves a list or a dict as its repr. Other literals are rejected: numpy's
    # ['a' 'b'] would evaluate to ['ab'].
    if len(text) <= _MAX_PYTHON_LITERAL_LENGTH and "nested" not in cause:
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            value = ast.literal_eval(text)
            if repr(value).replace(" ", "") == text.replace(" ", ""):
                return value
    raise ValueError(f"cannot be read: {cause}. {_JSON_HINT}")


_JSON_HINT = 'Write it as JSON, such as ["a", "b"] or {"a": 1}'

_SEPARATORS = "\n|;,"  # Each is less likely to be part of an item than the next.
_GROUPED_DIGITS = re.compile(r"\d,\d{3}(?!\d)")
_DECIMAL_COMMA = re.compile(r"\d,\d")
_DATE_COMMA = re.compile(r"[^\W\d]{3}\.? \d\d?(?:st|nd|rd|th)?, ?\d{4}\b")
_AMBIGUOUS_LIST_MESSAGE = (
    f"is not clearly a list. Pass list_separator= with the column's separator. Or: {_JSON_HINT}"
)


def is_literal(text: str) -> bool:
    """Return whether a cell is written as JSON or as a Python collection."""
    return text.startswith(("[", "('", "{'", '{"'))


def infer_separators(cells: Iterable[str]) -> list[str]:
    """Return the separators that a column may have. It can be split if there is at most one."""
    texts = (text for text in map(str.strip, cells) if not is_literal(text))
    counts = Counter(next((s for s in _SEPARATORS if s in text), None) for text in texts)
    separators = [separator for separator in _SEPARATORS if counts[separator]]
    # Commas are part of the items where most cells that could be split have another separator.
    if len(separators) == 2 and counts[separators[0]] > counts[","] > 0:
        return separators[:1]
    return separators


def split_inferred(
    text: str, separators: list[str], item: FieldType, *, is_json: bool
) -> list[str]:
    """Split a cell at its column's inferred separator.

    Raises:
        ValueError: The column has several separators, or this one may be part of an item.
    """
    separator = next((s for s in separators if s in text), None)
    if separator is None:
        return [text]
    if len(separators) > 1:
        raise ValueError(
            f"is in a column whose cells have different separators: "
            f"{', '.join(map(repr, separators))}. Pass list_separator= with the one to split at"
        )
    parts = split_cell(text, separator)
    # JSON has lists of its own, so its text is not split unless the caller says so.
    if is_json or any(map(_is_unbalanced, parts)) or _has_ambiguous_comma(text, separator, item):
        raise ValueError(_AMBIGUOUS_LIST_MESSAGE)
    return parts


def split_cell(text: str, separator: str) -> list[str]:
    """Split a cell at `separator`.

    Raises:
        ValueError: A separator is escaped or inside a quoted item.
    """
    parts = [part.strip() for part in text.split(separator)]
    if f"\\{separator}" in text or any(p[:1] == '"' and p.count('"') % 2 for p in parts[:-1]):
        raise ValueError(
            f"is not clearly a list: {separator!r} is escaped or quoted in it. "
            f"Pass another list_separator=. Or: {_JSON_HINT}"
        )
    return [part for part in parts if part]


def _is_unbalanced(part: str) -> bool:
    return part.startswith(('"', "'")) or part.count("(") > part.count(")") + part.count(":(")


def _has_ambiguous_comma(text: str, separator: str, item: FieldType) -> bool:
    """Return whether a comma may be part of a number or a date."""
    number = (
        _DECIMAL_COMMA if item.kind is FieldKind.NUMBER and "." not in text else _GROUPED_DIGITS
    )
    return separator == "," and bool(number.search(text) or _DATE_COMMA.search(text))
