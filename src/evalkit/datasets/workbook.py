"""Rows from a sheet of an Excel workbook."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from datetime import date, time
from io import BytesIO
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr
from evalkit.datasets.columns import Columns, FieldKind
from evalkit.datasets.delimited import read_grid
from evalkit.datasets.raw_table import RawTable, check_cell_count, check_size, format_names

# `zipfile` lets the errors of its decompressor, and of invalid offsets and names, propagate.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_NUMBER_KINDS = (FieldKind.INTEGER, FieldKind.NUMBER, FieldKind.RAW)
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Za-z]{1,9})(\d{1,12})[^<>]*(?<!/)>""")
_SHARED_STRING = re.compile(rb"<(?:\w+:)?si[ >/]")
_SHARED_STRING_CELL = re.compile(rb"""\bt=["']s["'][^<>]*>\s*<(?:\w+:)?v>(\d{1,12})""")
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="([A-Z]{1,3})(\d{1,7})"(?![^<>]*t="str")[^<>]*>'
    rb"<f[^<>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>"
)


class _NumberCell(str):
    """A number's text, with its value for the fields that need not parse the text."""

    number: float


class _InvalidCell(str):
    """A cell without a value. Its text says why."""


def read_workbook(
    content: bytes, source: str, columns: Columns, names: Sequence[str] | None, sheet: str | None
) -> RawTable:
    """Read the sheet named `sheet`, or else the only one that has the model's columns."""
    try:
        uncomputed_cells = _inspect_archive(content, source)
        workbook = CalamineWorkbook.from_filelike(BytesIO(content))
        grids = {
            name: _read_cells(
                workbook.get_sheet_by_name(name, load_merged_cells=True), uncomputed_cells
            )
            for name in _list_sheet_names(workbook, source, sheet)
        }
    except (CalamineError, *_ZIP_ERRORS) as error:
        raise RawTable(source).create_file_error(error, "an Excel workbook") from None
    name = _select_sheet(grids, source, columns)
    table = RawTable(f"{source}, sheet {format_short_repr(name)}", unit="row", separator="")
    read_grid(grids[name], table, columns, names)
    _restore_values(table, columns)
    return table


def _inspect_archive(content: bytes, source: str) -> set[tuple[int, int]]:
    """Check the decoded size, and return the positions of formulas that have no saved result.

    calamine allocates every cell up to the last, and a copy of a shared string for each use. A
    failed allocation there aborts the process.
    """
    uncomputed_cells = set()
    with zipfile.ZipFile(BytesIO(content)) as archive:
        members = [item for item in archive.infolist() if "/media/" not in item.filename]
        check_size(sum(member.file_size for member in members), source)
        if any(member.compress_type not in _ZIP_METHODS for member in members):
            raise zipfile.BadZipFile("a part has a compression method other than deflate")
        parts = [archive.read(member) for member in members]
    string_sizes = [len(text) for part in parts for text in _SHARED_STRING.split(part)[1:]]
    cell_count = text_size = 0
    for part in parts:
        if cells := _CELL.findall(part):
            width = max(map(_parse_column_number, {letters for letters, _ in cells}))
            cell_count += width * max(int(row) for _, row in cells)
        indexes = map(int, _SHARED_STRING_CELL.findall(part))
        text_size += sum(string_sizes[index] for index in indexes if index < len(string_sizes))
        for letters, row in _UNCOMPUTED_CELL.findall(part):
            uncomputed_cells.add((int(row) - 1, _parse_column_number(letters) - 1))
    check_cell_count(cell_count, source)
    check_size(text_size, source)
    return uncomputed_cells


def _parse_column_number(letters: bytes) -> int:
    return sum((letter % 32) * 26**power for power, letter in enumerate(reversed(letters)))


def _list_sheet_names(workbook: CalamineWorkbook, source: str, sheet: str | None) -> list[str]:
    sheets = [item for item in workbook.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
    names = [item.name for item in sheets]
    if sheet is None:
        return [item.name for item in sheets if item.visible == SheetVisibleEnum.Visible]
    if sheet not in names:
        raise ConfigError(
            f"{source} has no sheet {format_short_repr(sheet)}. It has {format_names(names)}."
        )
    return [sheet]


def _read_cells(sheet: Any, uncomputed_cells: Iterable[tuple[int, int]]) -> list[list[str]]:
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    grid = [[_format_cell(value) for value in row] for row in values]
    for row, column in uncomputed_cells:
        if row < len(grid) and grid[row][column : column + 1] == [""]:
            grid[row][column] = _InvalidCell(
                "a formula with no saved result. Open and save the file in a spreadsheet program"
            )
    # Cells that are merged down a column display one value, which only the first row stores.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1] if left == right else ():
            if left < len(cells) and any(cells):
                cells[left] = grid[top][left]
    return grid


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (int, float)):
        is_integer = value.is_integer() and abs(value) < 10**15
        cell = _NumberCell(int(value) if is_integer else f"{value:.15g}")  # Excel's precision.
        cell.number = int(value) if is_integer else value
        return cell
    if isinstance(value, CellError):
        return _InvalidCell(f"the error {value.value}. Correct its formula")
    return value.isoformat() if isinstance(value, (date, time)) else str(value)


def _select_sheet(grids: dict[str, list[list[str]]], source: str, columns: Columns) -> str:
    names = [name for name, grid in grids.items() if any(map(any, grid))]
    if not names:
        raise ConfigError(f"{source} has no rows, so it would test nothing.")
    matching_names = (
        [
            name
            for name in names
            if any(columns.describe_missing(row) is None for row in grids[name])
        ]
        if len(names) > 1
        else names
    )
    if len(matching_names) != 1:
        raise ConfigError(
            f"{source} has the sheets {format_names(matching_names or names)}. "
            "Pass sheet= with the one to read."
        )
    return matching_names[0]


def _restore_values(table: RawTable, columns: Columns) -> None:
    """Replace each `_NumberCell` with its value or text, and reject an `_InvalidCell` in use."""
    matched = {name: columns.find(name) for row in table.rows[:1] for name in row}
    for line_number, row in zip(table.line_numbers, table.rows, strict=True):
        for name, column in matched.items():
            cell = row[name]
            if isinstance(cell, _InvalidCell) and (column or columns.allows_extra):
                raise table.create_error(line_number, f"{format_short_repr(name)} has {cell}.")
            if isinstance(cell, _NumberCell):
                is_number = column is None or column.field_type.kind in _NUMBER_KINDS
                row[name] = cell.number if is_number else str(cell)
