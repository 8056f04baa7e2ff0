"""An import hook that redirects an editable install of the work tree to the gate's copy."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any


class RedirectFinder:
    def __init__(self, work_tree: str, copy: str) -> None:
        self.work_tree = work_tree + os.sep
        self.copy = copy + os.sep
        self.standard_library = str(Path(os.__file__).resolve().parent) + os.sep

    def map_path(self, path: str) -> str:
        """Return the copy's equivalent of `path`. Installed packages are not redirected."""
        real = os.path.realpath(path) + os.sep
        if not real.startswith(self.work_tree) or self._is_exempt(real):
            return path
        return (self.copy + real[len(self.work_tree) :]).rstrip(os.sep)

    def _is_exempt(self, path: str) -> bool:
        return path.startswith((self.copy, self.standard_library)) or "-packages" + os.sep in path

    def _map_checkout_path(self, origin: str) -> str:
        """Return the copy's equivalent of a file in another checkout, such as a `git worktree`."""
        real = Path(origin).resolve()
        for directory in () if self._is_exempt(str(real)) else real.parents:
            if (directory / ".git").exists():
                copied_path = Path(self.copy) / real.relative_to(directory)
                return str(copied_path) if copied_path.is_file() else origin
        return origin

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Redirect a top-level module from any finder. Submodules follow their package."""
        remaining = [] if path else sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (finder for finder in remaining if hasattr(finder, "find_spec"))
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
            return spec
        origin = self._map_checkout_path(self.map_path(spec.origin))
        if origin == spec.origin:
            return spec
        if not Path(origin).exists():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec_from_file_location(name, origin)


def install_redirect(work_tree: str, copy: str) -> None:
    redirect = RedirectFinder(work_tree, copy)
    sys.path[:] = map(redirect.map_path, sys.path)
    sys.meta_path.insert(0, redirect)


def run_shadowed_sitecustomize() -> None:
    """Run the `sitecustomize` that this file shadows when it is copied under that name."""
    remaining = sys.path[sys.path.index(str(Path(__file__).parent)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", remaining)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))
