"""Files and environment variables that a function is declared to read."""

import inspect
import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from hashlib import blake2b, file_digest
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, parse_names

FilePath = str | os.PathLike[str]

# A function's dunder attributes are not serialized with it.
DEPENDENCIES_ATTRIBUTE = "__evalkit_dependencies__"


class Dependencies(NamedTuple):
    """The arguments of `depends_on`. `None` means that the argument was not given."""

    files: tuple[Path, ...] | None = None
    env: tuple[str, ...] | None = None

    def read_contents(self) -> list[object]:
        """Return the digest of each file and the value of each variable, as they are now."""
        contents: list[object] = [_digest_path(path) for path in self.files or ()]
        return contents + [(name, os.environ.get(name)) for name in sorted(self.env or ())]


def depends_on[F: Callable[..., Any]](
    *,
    files: FilePath | Iterable[FilePath] | None = None,
    env: str | Iterable[str] | None = None,
) -> Callable[[F], F]:
    """Declare what a predicate, script or helper reads, so that it counts in the fingerprint.

    Args:
        files: Files or directories whose content counts. A relative path starts at the working
            directory. `()` declares that no file that the function reads can change a result.
        env: Names of environment variables whose values count. `()` declares that no variable
            that the function reads can change a result, as for an API key.

    Returns:
        A decorator that returns the same function.

    Raises:
        ConfigError: Neither argument is given, a path does not exist, or the decorated value is
            not a function.
    """
    if files is None and env is None:
        raise ConfigError("depends_on needs files= or env=. Pass () if nothing there counts.")
    paths = None if files is None else _resolve_paths(files)
    names = None if env is None else parse_names("env", env)

    def decorate(decorated: F) -> F:
        function = inspect.unwrap(decorated)
        if not isinstance(function, FunctionType):
            raise ConfigError(
                f"depends_on decorates a def or a lambda, not {format_short_repr(decorated)}. "
                "Put it directly above the function or method that reads the file or variable."
            )
        previous = getattr(function, DEPENDENCIES_ATTRIBUTE, Dependencies())
        merged = Dependencies(
            previous.files if paths is None else (*(previous.files or ()), *paths),
            previous.env if names is None else (*(previous.env or ()), *names),
        )
        setattr(function, DEPENDENCIES_ATTRIBUTE, merged)
        return decorated

    return decorate


def _resolve_paths(files: Any) -> tuple[Path, ...]:
    try:
        paths = [Path(files)] if isinstance(files, (str, os.PathLike)) else [*map(Path, files)]
    except TypeError:
        raise ConfigError(
            f"files must be a path or a list of paths, not {format_short_repr(files)}."
        ) from None
    for path in paths:
        if not (path.is_file() or path.is_dir()):
            raise ConfigError(
                f"depends_on(files=) names {path.absolute()}, which is not a file or a directory. "
                "Correct the path; Path(__file__).parent works from any working directory."
            )
    # The paths may come from a set or a glob, whose order varies.
    return tuple(sorted(path.absolute() for path in paths))


def _digest_path(path: Path) -> object:
    if not path.is_dir():
        return _digest_file(path)
    children = [child for child in path.iterdir() if not child.name.startswith((".", "__pycache"))]
    return {child.name: _digest_path(child) for child in children}


def _digest_file(path: Path) -> str | None:
    try:
        status = path.stat()
        return _hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}, which depends_on names: {error}.") from error


@lru_cache(maxsize=65_536)
def _hash_file(path: Path, *_version: int) -> str:
    try:
        # Universal newlines make a checkout with CRLF line endings agree with one without.
        with path.open(encoding="utf-8") as text_file:
            digest = blake2b()
            while chunk := text_file.read(1 << 20):
                digest.update(chunk.encode())
    except UnicodeDecodeError:
        with path.open("rb") as binary_file:
            digest = file_digest(binary_file, blake2b)
    return digest.hexdigest()
