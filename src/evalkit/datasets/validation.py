"""Validation of raw rows against the row model."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_unprintable, truncate_text
from evalkit._utils.validation import format_short_repr
from evalkit.datasets.cells import ABSENT, create_cell_parsers
from evalkit.datasets.columns import Column, Columns
from evalkit.datasets.raw_table import RawTable, format_names

_MAX_REPORTED_ERRORS = 10


def build_rows[Row: BaseModel](table: RawTable, model: type[Row], columns: Columns) -> list[Row]:
    """Return one `model` instance for each row of `table`, in order.

    Raises:
        ConfigError: A row is invalid. The message lists the first errors with their locations.
    """
    if not table.rows:
        raise ConfigError(
            f"{escape_unprintable(table.source)} has no rows, so it would test nothing."
        )
    names = dict.fromkeys(name for row in table.rows for name in row)
    if message := columns.describe_missing(names):
        raise table.create_error(table.line_numbers[0], message)
    instances: list[Row] = []
    messages = list(
        islice(_validate_rows(table, model, columns, instances), _MAX_REPORTED_ERRORS + 1)
    )
    if len(messages) > _MAX_REPORTED_ERRORS:
        messages[-1] = f"There are more. These are the first {_MAX_REPORTED_ERRORS}."
    if messages:
        raise ConfigError(escape_unprintable("\n".join(messages)))
    return instances


def _validate_rows[Row: BaseModel](
    table: RawTable, model: type[Row], columns: Columns, instances: list[Row]
) -> Iterator[str]:
    """Append each valid row to `instances`, and yield an error message for each invalid cell."""
    rows = _rename_columns(table, columns)
    parsers = create_cell_parsers(columns.all, rows, table.separator).items()
    for line_number, source_row, cells in zip(table.line_numbers, table.rows, rows, strict=True):
        row = cells.copy()
        cell_errors: dict[str, str] = {}
        for key, parse in parsers:
            if key in cells:
                try:
                    row[key] = value = parse(cells[key])
                except ValueError as error:
                    cell_errors[key] = f"{format_short_repr(cells[key])} {error}"
                    continue
                if value is ABSENT:
                    del row[key]
        try:
            # Never strict: a file stores dates and enums as text.
            instances.append(model.model_validate(row, strict=False, by_alias=True))
        except ValidationError as error:
            for detail in error.errors(include_url=False):
                key = str(detail["loc"][0]) if detail["loc"] else ""
                cell_errors.setdefault(key, _format_cell_error(detail, source_row))
        for key, message in cell_errors.items():
            source_name = {c.key: name for name, c in columns.match(source_row).items()}.get(
                key, key
            )
            column = f", column {format_short_repr(source_name)}" if key else ""
            yield f"{table.format_location(line_number)}{column}: {message.removesuffix('.')}."


def _rename_columns(table: RawTable, columns: Columns) -> list[dict[str, Any]]:
    @lru_cache(maxsize=1024)
    def get_renamed_columns(names: tuple[str, ...]) -> dict[str, Column]:
        if message := columns.describe_misspelled(names):
            raise ValueError(message)
        return {name: column for name, column in columns.match(names).items() if name != column.key}

    rows = []
    for line_number, row in zip(table.line_numbers, table.rows, strict=True):
        try:
            matched = get_renamed_columns(tuple(row))
        except ValueError as error:
            raise table.create_error(line_number, str(error)) from None
        if matched:
            row = {matched[name].key if name in matched else name: row[name] for name in row}
        rows.append(row)
    return rows


def _format_cell_error(detail: ErrorDetails, source_row: dict[str, Any]) -> str:
    path = detail["loc"][1:]
    if detail["type"] == "missing" and not path:
        return f"it has no value. The columns found are {format_names(source_row)}"
    if detail["type"] == "extra_forbidden" and not path:
        return "the model forbids extra columns. Remove it, or add a field"
    message = truncate_text(detail["msg"].removeprefix("Value error, ").removesuffix("."), 400)
    location = f"at {truncate_text('.'.join(map(str, path)), 80)}: " if path else ""
    if detail["type"] == "missing" or not detail["loc"]:
        return f"{location}{message}"
    return f"{location}{message}; found {format_short_repr(detail['input'])}"
