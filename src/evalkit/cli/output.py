"""Writing text to standard output and standard error."""

import os
import sys
from pathlib import Path
from typing import TextIO

import click

from evalkit._utils.text import escape_for_terminal


def print_stdout(text: str) -> None:
    """Print a report. Its colours are dropped where output is piped or `NO_COLOR` is set."""
    _write_line(text, sys.stdout, color=False if os.environ.get("NO_COLOR") else None)


def print_stderr(text: str) -> None:
    """Print a line beside the report, on standard error."""
    _write_line(escape_for_terminal(text), sys.stderr)


def _write_line(text: str, stream: TextIO, *, color: bool | None = None) -> None:
    try:
        click.echo(text, file=stream, color=color)
    except BrokenPipeError:
        # A reader such as `head` has exited. Reports and the exit code must still be produced.
        with Path(os.devnull).open("w", encoding="utf-8") as null_file:
            os.dup2(null_file.fileno(), stream.fileno())
