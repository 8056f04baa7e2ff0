"""Validation of a report's output path."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

from evalkit._utils.atomic_write import open_atomically, require_writable_path
from evalkit._utils.errors import ConfigError
from evalkit.storage.database import FILE_NAME

type FilePath = str | os.PathLike[str]


def require_writable(path: FilePath) -> None:
    """Raise the `ConfigError` that `open_report_file(path)` would, without changing the file."""
    require_writable_path(_validate_report_path(path))


def open_report_file(path: FilePath) -> AbstractContextManager[TextIO]:
    """Open a UTF-8 stream whose text replaces the file at `path` atomically."""
    return open_atomically(_validate_report_path(path))


def _validate_report_path(path: FilePath) -> FilePath:
    file = Path(path).expanduser()
    if os.path.isdir(file) or str(path).endswith(("/", os.sep)):  # noqa: PTH112 - never raises
        raise ConfigError(f"'{path}' is a directory. Pass a file name for the report.")
    # `evalkit run --json evals/cases.py`, with --json mistaken for a switch, must not overwrite it.
    if file.suffix in (".py", ".toml") or file.name == FILE_NAME or str(path).startswith("--"):
        raise ConfigError(f"'{path}' is no name for a report. Pass one such as report.json.")
    return path
