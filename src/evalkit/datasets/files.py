"""Typed rows from a file."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_unprintable
from evalkit._utils.validation import format_short_repr, require_extra, require_text
from evalkit.datasets.columns import Columns
from evalkit.datasets.delimited import read_delimited
from evalkit.datasets.json_rows import read_json
from evalkit.datasets.raw_table import (
    MAX_FILE_BYTES,
    MAX_ROW_CHARACTERS,
    ROW_TOO_LONG_MESSAGE,
    RawTable,
    check_size,
)
from evalkit.datasets.validation import build_rows
lazy from evalkit.datasets.parquet_rows import read_parquet
lazy from evalkit.datasets.workbook import read_workbook
lazy from evalkit.datasets.yaml_rows import read_yaml

_DEFAULT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_YAML_SUFFIXES = (".yaml", ".yml")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_TABLE_SUFFIXES = (*_DEFAULT_SEPARATORS, *_WORKBOOK_SUFFIXES)
_BINARY_SUFFIXES = (*_WORKBOOK_SUFFIXES, ".parquet")
_SUFFIXES = (*_TABLE_SUFFIXES, *_JSON_SUFFIXES, *_YAML_SUFFIXES, *_BINARY_SUFFIXES)
_GIT_LFS_POINTER = b"version https://git-lfs"
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
_OPENING_FENCE = re.compile(r"```\w*(?=\n)")


def load_rows[Row: BaseModel](
    path: str | os.PathLike[str],
    model: type[Row],
    *,
    encoding: str | None = None,
    list_separator: str | Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
) -> list[Row]:
    """Read a CSV, TSV, JSON, YAML, Excel or Parquet file into one pydantic `model` for each row.

    Columns match fields whatever their case and spacing. Text stays as typed, and a blank cell
    takes the field's default.

    Args:
        path: The file. Its suffix selects the format, and may be followed by `.gz`.
        model: The class of a row.
        encoding: The encoding of a file that is not in Unicode.
        list_separator: What separates the items in a cell, for all list fields or by field name.
            By default, each column's separator is inferred.
        columns: The column names, in order, of a table that has no header.
        sheet: A workbook's sheet. The default is the only one that has the model's columns.

    Returns:
        Every row, in order.

    Raises:
        ConfigError: The file cannot be read as rows. The message gives the line and column.
        MissingExtra: The file is Parquet, and the `parquet` extra is not installed.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"path must name a file, not {format_short_repr(path)}.")
    model_columns = Columns(model, list_separator)
    file, source = Path(path), escape_unprintable(str(path))
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    _validate_format(suffix, source, columns, sheet)
    with suppress(MemoryError):
        if suffix in _WORKBOOK_SUFFIXES:
            table = read_workbook(_read_bytes(file, source), source, model_columns, columns, sheet)
        elif suffix == ".parquet":
            require_extra("parquet", "pyarrow", f"Reading {source}")
            table = read_parquet(_read_bytes(file, source), source, model_columns)
        else:
            terminators = b"}" if suffix in _JSON_SUFFIXES else b"\r\n"
            text = _decode_text(_read_bytes(file, source, terminators), source, encoding)
            text = _normalize_text(text)
            table = _parse_text(text, suffix, source, model_columns, columns)
            del text
        return build_rows(table, model, model_columns)
    raise ConfigError(f"Cannot read {source}: it does not fit in memory. Split it.")


def _validate_format(suffix: str, source: str, names: object, sheet: object) -> None:
    if suffix not in _SUFFIXES:
        raise ConfigError(
            f"{source} must end in .csv, .tsv, .json, .jsonl, .yaml, .xlsx or .parquet, which .gz "
            "may follow. From another spreadsheet format, save it as CSV UTF-8 or .xlsx."
        )
    if sheet is not None and require_text("sheet", sheet) and suffix not in _WORKBOOK_SUFFIXES:
        raise ConfigError(f"sheet= is for a workbook, and {source} is not one.")
    if names is None:
        return
    if suffix not in _TABLE_SUFFIXES:
        raise ConfigError(f"columns= is for a table with no header, and {source} has its names.")
    if not isinstance(names, (list, tuple)) or not names:
        raise ConfigError(f"columns must be a list of names, not {format_short_repr(names)}.")
    for name in names:
        require_text("Each of columns", name)


def _parse_text(
    text: str, suffix: str, source: str, columns: Columns, names: Sequence[str] | None
) -> RawTable:
    if suffix in _JSON_SUFFIXES:
        return read_json(text, source, columns, allows_wrapper=suffix == ".json")
    if suffix in _YAML_SUFFIXES:
        return read_yaml(text, source, columns)
    return read_delimited(text, source, columns, _DEFAULT_SEPARATORS[suffix], names)


def _read_bytes(file: Path, source: str, row_terminators: bytes = b"") -> bytes:
    """Return the file's content, decompressed if its name ends in `.gz`."""
    is_compressed = file.suffix.lower() == ".gz"
    open_file: Callable[[Path, str], Any] = gzip.open if is_compressed else open
    try:
        if (size := file.stat().st_size) > MAX_FILE_BYTES:
            reason = f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB. Split it"
        elif file.is_file():
            with open_file(file, "rb") as stream:
                if is_compressed or size > _MAX_ROW_BYTES:
                    _check_sizes(stream, source, row_terminators)
                    stream.seek(0)
                content: bytes = stream.read()
            if not content.startswith(_GIT_LFS_POINTER):
                return content
            reason = "it is a Git LFS pointer. Run `git lfs pull`"
        else:
            reason = "it is not a file"
    except ConfigError:
        raise
    except FileNotFoundError:
        reason = "there is no such file"
        if not file.is_absolute():
            reason += f". A relative path starts from the working directory, {Path.cwd()}"
    except (OSError, ValueError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise ConfigError(f"Cannot read {source}: {reason}.")


def _check_sizes(stream: BinaryIO, source: str, row_terminators: bytes) -> None:
    """Reject oversized content, or a row over `_MAX_ROW_BYTES`, without holding it in memory."""
    line, row_size = 1, 0
    while block := stream.read(2**20):
        check_size(stream.tell(), source)
        has_row_end = not row_terminators or any(end in block for end in row_terminators)
        row_size = 0 if has_row_end else row_size + len(block)
        if row_size > _MAX_ROW_BYTES:
            raise RawTable(source).create_error(line, ROW_TOO_LONG_MESSAGE)
        line += 0 if row_size else block.count(b"\n")


def _decode_text(raw: bytes, source: str, encoding: str | None) -> str:
    """Decode `raw`. A code page is never guessed, since detectors silently misread many files."""
    try:
        return raw.decode(encoding or json.detect_encoding(raw))  # UTF-8, UTF-16 or UTF-32.
    except UnicodeDecodeError as error:
        raise RawTable(source).create_error(
            raw.count(b"\n", 0, error.start) + 1,
            f"this is not {error.encoding}, and the bytes do not say which encoding it is. Save it "
            'as CSV UTF-8, or name its encoding: encoding="cp1252" for Excel in Western Europe '
            "and the Americas.",
        ) from None
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot read {source} as {format_short_repr(encoding)}: {error}."
        ) from None


def _normalize_text(text: str) -> str:
    """Remove a BOM and a code fence, and normalize line endings so that checkouts agree."""
    text = text.lstrip("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (fence := _OPENING_FENCE.match(text)) and text.rstrip().endswith("\n```"):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text
