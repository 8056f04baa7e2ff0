"""Streaming the JSON values of trace files."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_scanner import JsonScanner, JsonSizeError
from evalkit._utils.text import escape_unprintable
from evalkit._utils.validation import format_short_repr

MAX_RECORD_CHARACTERS = 256 * 2**20

_LINE_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES = (".json", *_LINE_SUFFIXES)
_SAMPLE_CHARACTERS = 16 * 2**20
_TOO_LONG = f"it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it"
# `errors="surrogateescape"` decodes each invalid byte to one of these.
_find_invalid_byte = re.compile("[\udc80-\udcff]").search


class Record(NamedTuple):
    """One line of a JSON Lines file, or one top-level value or array item of a JSON file.

    Attributes:
        number: The number of the line or value, from 1.
        unit: "line" or "record".
        value: The parsed value, or the unparsed text if there is an `error`.
        error: Why the text cannot be parsed.
    """

    number: int
    unit: str
    value: Any
    error: str | None = None


def list_files(paths: Iterable[object]) -> dict[Path, bool]:
    """Return each file once, with whether it was found by searching a directory."""
    files: dict[Path, tuple[Path, bool]] = {}
    for argument in paths:
        if not isinstance(argument, (str, os.PathLike)):
            raise ConfigError(
                f"Each path must name a file or a directory, not {format_short_repr(argument)}."
            )
        path = Path(argument).expanduser()
        is_directory = path.is_dir()
        for file in _search_directory(path) if is_directory else [path]:
            files.setdefault(file.resolve(), (file, is_directory))
    if not files:
        raise ConfigError("No path was given. Pass at least one file or directory of traces.")
    return dict(files.values())


def _search_directory(directory: Path) -> list[Path]:
    files = sorted(
        path
        for path in directory.rglob("*")
        if _has_suffix(path, _SUFFIXES)
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and not path.is_dir()
    )
    if not files:
        raise ConfigError(
            f"{escape_unprintable(str(directory))} contains no {', '.join(_SUFFIXES)} file."
        )
    return files


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def iterate_records(path: Path) -> Iterator[Record]:
    """Yield the records of `path`, including those that cannot be parsed.

    Raises:
        ConfigError: The file cannot be opened or decompressed.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as binary:
            encoding = json.detect_encoding(binary.peek(4)[:4])
            stream = io.TextIOWrapper(binary, encoding, errors="surrogateescape")
            sample = stream.read(_SAMPLE_CHARACTERS) if stream.seekable() else None
            if sample is not None:
                stream.seek(0)
            is_lines = sample is None or _is_json_lines(path, sample)
            del sample
            yield from _iterate_lines(stream) if is_lines else _iterate_values(stream)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ConfigError(f"Cannot read {escape_unprintable(str(path))}: {reason}.") from None


def _is_json_lines(path: Path, sample: str) -> bool:
    """The suffix is only a hint: the OpenTelemetry Collector writes lines to a `.json` file."""
    first_line, _, remainder = sample.lstrip().partition("\n")
    if _has_suffix(path, _LINE_SUFFIXES):
        return first_line.strip() not in ("{", "[")
    return bool(remainder.strip()) and _parse_line(1, first_line).error is None


def _iterate_lines(stream: io.TextIOBase) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            while not line.endswith("\n") and (line := stream.readline(2**20)):
                pass
            yield Record(number, "line", "", _TOO_LONG)
        elif line := line.strip().lstrip("\ufeff"):
            yield _parse_line(number, line)


def _parse_line(number: int, line: str) -> Record:
    try:
        _require_unicode(line)
        return Record(number, "line", json.loads(line))
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
    except (ValueError, RecursionError) as error:
        cause = _describe_error(error)
    return Record(number, "line", line, cause)


def _iterate_values(stream: io.TextIOBase) -> Iterator[Record]:
    scanner = JsonScanner(stream, max_value_characters=MAX_RECORD_CHARACTERS, lenient=True)
    number = 1
    try:
        while character := scanner.peek():
            for scanned in scanner.iterate_items() if character == "[" else [scanner.read_value()]:
                _require_unicode(scanned.text)
                yield Record(number, "record", scanned.value)
                number += 1
    except (ValueError, RecursionError) as error:
        yield Record(number, "record", "", _describe_error(error))


def _require_unicode(text: str) -> None:
    if not text.isascii() and _find_invalid_byte(text):
        raise ValueError("it is not valid UTF-8")


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return _TOO_LONG if isinstance(error, JsonSizeError) else str(error)
