"""Classification of code and paths as the user's, which count in full, or a library's."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from types import FunctionType, ModuleType
from typing import Any
lazy from pathlib import Path

_STANDARD_LIBRARY = os.__file__.removesuffix("os.py")
_PLATFORM_MODULES = dict.fromkeys(("posix", "nt", "posixpath", "ntpath", "genericpath"), "os")


def is_project_root(directory: Path) -> bool:
    return any((directory / name).exists() for name in ("pyproject.toml", "evalkit.toml", ".git"))


def is_users_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether `namespace` is the globals of one of the user's modules."""
    location = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return is_users_module(namespace.get("__name__") or "", location)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_users_namespace(vars(module) if module else {"__name__": kind.__module__})


@cache
def is_users_module(name: str, location: str | None) -> bool:
    package = name.partition(".")[0]
    if package == "evalkit":
        return False
    if location is None or location in ("built-in", "frozen"):
        return package not in sys.stdlib_module_names
    if "site-packages" in location or "dist-packages" in location:
        return _uses_evalkit(package)
    return not (package in sys.stdlib_module_names and location.startswith(_STANDARD_LIBRARY))


def get_library_name(value: Any) -> str:
    """Return `package.name`. Submodules are omitted, since a release may move a definition."""
    owner = getattr(value, "__objclass__", value)
    package = (getattr(owner, "__module__", None) or "builtins").partition(".")[0].lstrip("_")
    name = getattr(value, "__qualname__", None) or value.__name__
    return f"{_PLATFORM_MODULES.get(package, package)}.{name}"


@cache
def _uses_evalkit(package: str) -> bool:
    """Return whether `package` refers to evalkit. It is then the user's, even if installed."""
    return any(
        _get_module_name(value).partition(".")[0] == "evalkit"
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
        for value in list(getattr(module, "__dict__", {}).values())
    )


def _get_module_name(value: Any) -> str:
    # Reading only the type does not resolve a lazy proxy.
    kind = type(value)
    if kind is ModuleType:
        return str(value.__name__)
    return str(value.__module__ if kind in (FunctionType, type) else kind.__module__)


def get_project_path(path: Path, *, is_legacy: bool = False) -> str | None:
    """Return `project:` and the path from its project's root, or `None` if it is in no project.

    A directory with no project file counts as a project if modules are imported from it.
    """
    root = _find_project_root(path)
    if not is_legacy and (root is None or root == root.parent):
        roots = [entry for entry in map(Path, sys.path) if path.is_relative_to(entry)]
        root = max((entry for entry in roots if entry != entry.parent), default=None)
    return None if root is None else f"project:{path.relative_to(root).as_posix()}"


def normalize_path_text(text: str) -> str:
    """Return a string that holds an absolute path inside a project as a path from its root."""
    # Most strings that start with a slash are URL paths or JSON Pointers.
    top_directory = text[: text.find(os.sep, 3) + 1] or text
    if "\n" in text or not _is_directory(top_directory):
        return text
    return get_project_path(Path(text)) or text


@lru_cache(maxsize=1024)
def _is_directory(text: str) -> bool:
    with suppress(OSError, ValueError):
        return Path(text).is_dir()
    return False


@lru_cache(maxsize=1024)
def _find_project_root(path: Path) -> Path | None:
    for directory in (path, *path.parents):
        with suppress(OSError):  # The directory may not be readable.
            if is_project_root(directory):
                return directory
    return None
