"""Atomic file replacement: a reader sees the old content or the new, never a part."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from evalkit._utils.errors import ConfigError


def get_temporary_path(target: Path) -> Path:
    """Return an unused path in the directory of `target`, so that a rename is atomic."""
    return target.with_name(f".evalkit-{os.urandom(6).hex()}.tmp")


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` unless the block raises.

    A symbolic link is followed. An existing file keeps its permissions, and a new one gets `mode`.
    """
    target = path.resolve()
    temporary_path = get_temporary_path(target)
    temporary_path.touch(mode, exist_ok=False)
    try:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Yield a UTF-8 stream whose text replaces the file at `path` unless the block raises.

    `~` is expanded and missing directories are created. Newlines are not translated, and lone
    surrogates are written as escapes. A pipe or a device cannot be replaced, so it is written to.

    Raises:
        ConfigError: The file cannot be written.
    """
    with _convert_write_errors(path):
        file = _prepare_path(path)
        with (
            nullcontext(file) if _is_special_file(file) else write_atomically(file) as destination,
            destination.open(
                "w", encoding="utf-8", errors="backslashreplace", newline=""
            ) as stream,
        ):
            yield stream


def write_text_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file at `path` with `text`, as `open_atomically` does."""
    with open_atomically(path) as stream:
        stream.write(text)


def require_writable_path(path: str | os.PathLike[str]) -> None:
    """Raise the `ConfigError` that `open_atomically(path)` would, without changing the file."""
    with _convert_write_errors(path):
        if not _is_special_file(file := _prepare_path(path)):
            temporary_path = get_temporary_path(file.resolve())
            temporary_path.touch()
            temporary_path.unlink()


def _prepare_path(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not file.exists():
        if not (directory := file.resolve().parent).exists():
            directory.mkdir(parents=True, exist_ok=True)
    elif not os.access(file, os.W_OK):  # A rename would ignore the file's own permissions.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return file


def _is_special_file(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def _convert_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
