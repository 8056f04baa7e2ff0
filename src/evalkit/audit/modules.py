"""Importing every module of a package, and finding its assignments and case factories."""

import ast
import inspect
import linecache
import os
import re
import sys
import typing
import warnings
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import FunctionType, ModuleType, UnionType
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr
from evalkit.audit.result import Finding
from evalkit.audit.subjects import AuditedSuites
from evalkit.core.ids import Origin
from evalkit.suites.case import Case, Member
from evalkit.suites.loading import find_user_frame, import_user_module
from evalkit.suites.table import CaseTable

_IGNORED_DIRECTORIES = ("__pycache__", "node_modules", "site-packages")


def find_packages(audited: AuditedSuites) -> list[ModuleType]:
    """For each suite, the smallest package that holds it and its cases."""
    by_file = {
        vars(module).get("__file__"): module
        for module in reversed(list(sys.modules.values()))
        if type(module) is ModuleType
    }
    packages: dict[str, ModuleType] = {}
    for suite, source_file in zip(audited.suites, audited.source_files, strict=True):
        # A notebook's cells are files of their own, and all run in `__main__`.
        suite_module = by_file.get(source_file) or (
            None if Path(source_file).is_file() else sys.modules["__main__"]
        )
        if suite_module is None:
            raise ConfigError(
                f"Suite {suite.name!r} comes from {source_file}, which is not an imported "
                "module. Name the package that holds its cases, with --package or package=."
            )
        files = {case.module_file or case.origin.file for case in suite.cases}
        paths = [_get_package_path(by_file[file]) for file in files if file in by_file]
        path = _get_package_path(suite_module)
        for other in paths:
            while other[0] == path[0] and other[: len(path)] != path:
                path = path[:-1]
        name = ".".join(path)
        packages[name] = sys.modules.get(name, suite_module)
    return list(packages.values())


def _get_package_path(module: ModuleType) -> list[str]:
    parts = module.__name__.split(".")
    return parts if hasattr(module, "__path__") else parts[:-1] or parts


def to_package(package: object) -> ModuleType:
    if isinstance(package, ModuleType):
        return package
    if not isinstance(package, str):
        raise ConfigError(
            f'Give a package, or its name such as "evals", not {format_short_repr(package)}.'
        )
    return import_user_module(package, f"the package {package}")


def import_packages(packages: Iterable[ModuleType]) -> tuple[list[ModuleType], list[Finding]]:
    """Every module that loads, and a finding for each line that keeps one from loading."""
    invalidate_caches()
    modules: dict[str, ModuleType] = {}
    failures: dict[Origin, Finding] = {}
    for package in packages:
        modules[package.__name__] = package
        for directory in getattr(package, "__path__", ()):
            for name, file in _iterate_source_files(Path(directory), package.__name__):
                loaded = _import_module_file(name, file)
                if isinstance(loaded, Finding):
                    failures.setdefault(loaded.origin, loaded)
                else:
                    modules[name] = loaded
    return list(modules.values()), list(failures.values())


def _iterate_source_files(root: Path, package: str) -> Iterator[tuple[str, Path]]:
    """Yield each module's name and file, including namespace packages but not `__main__.py`."""
    visited: set[Path] = set()
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        directory_path = Path(directory)
        if directory_path.resolve() in visited or "pyvenv.cfg" in files:
            subdirectories.clear()
            continue
        visited.add(directory_path.resolve())
        subdirectories[:] = sorted(
            n for n in subdirectories if not n.startswith(".") and n not in _IGNORED_DIRECTORIES
        )
        for file in sorted(files, key=lambda name: (name != "__init__.py", name)):
            if file.endswith(".py") and not file.startswith(".") and file != "__main__.py":
                parts = [package, *directory_path.relative_to(root).parts, file.removesuffix(".py")]
                yield ".".join(parts).removesuffix(".__init__"), directory_path / file


def _import_module_file(name: str, file: Path) -> ModuleType | Finding:
    origin, fix = Origin(str(file), 1), "Correct it, or move the file out of the package."
    try:
        module = import_module(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Also `sys.exit` and `pytest.skip`.
        error_origin, cause = find_user_frame(error)
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            error_origin, fix = None, "Rename it: a dot, or a module of the same name, hides it."
        origin = error_origin or origin
    else:
        if Path(getattr(module, "__file__", None) or file).resolve() == file.resolve():
            return module
        cause, fix = f"{module.__file__} has the same name", "Rename one of the two."
    problem = f"Module {name} cannot be imported, so its cases are unknown: {cause}"
    return Finding("registry", "import-failed", name, origin, problem, fix)


def read_source_lines(module: ModuleType) -> list[str]:
    file = getattr(module, "__file__", None) or ""
    linecache.checkcache(file)
    return linecache.getlines(file, vars(module))


def parse_statements(module: ModuleType) -> list[ast.stmt] | None:
    """The top-level statements, or `None` where there is no source."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has shown them already.
            return ast.parse("".join(read_source_lines(module))).body or None
    except SyntaxError:  # It was saved again after its import.
        return None


def find_assignments(statements: list[ast.stmt]) -> dict[str, int]:
    """The line on which each variable is last given a value, other than by an import."""
    lines: dict[str, int] = {}
    pending: list[ast.AST] = list(reversed(statements))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            lines[node.id] = node.lineno
        elif isinstance(node, ast.ClassDef):
            lines[node.name] = node.lineno
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Call)):
            pending += reversed(list(ast.iter_child_nodes(node)))
    return lines


_FUNCTIONS = (FunctionType, type(cache(len)))
_MEMBER_ANNOTATION = re.compile(r"([\w.]+\[)?(ek\.|evalkit\.)?(Case|CaseTable|Suite)\b")
_CASE_CONSTRUCTION = re.compile(r"(\w[^=(]*= *)?(\w+\.)?Case(Table)?\(")


def find_factories(module: ModuleType) -> Iterator[tuple[Callable[[], object], str, Origin]]:
    """The module's functions that take no argument and are annotated to return cases."""
    for value in list(vars(module).values()):
        if type(value) not in _FUNCTIONS or value.__module__ != module.__name__:
            continue
        function = inspect.unwrap(value)
        if type(function) is not FunctionType or inspect.iscoroutinefunction(function):
            continue
        code = function.__code__
        is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if not (code.co_argcount or code.co_kwonlyargcount or is_variadic) and _returns_members(
            function
        ):
            yield value, function.__name__, Origin(code.co_filename, code.co_firstlineno)


def list_members(result: object) -> list[Member]:
    items = result if isinstance(result, Iterable) and not isinstance(result, Member) else [result]
    return [item for item in items if isinstance(item, Member)]


def _returns_members(function: FunctionType) -> bool:
    try:
        return _contains_member_type(typing.get_type_hints(function).get("return"))
    except Exception:  # A hint that only a type checker can read.
        hint = get_annotations(function, format=Format.STRING).get("return", "")
        return _MEMBER_ANNOTATION.match(hint) is not None


def _contains_member_type(hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    if isinstance(kind, type) and issubclass(kind, Member):
        return True
    is_collection = kind in (typing.Union, UnionType) or (
        isinstance(kind, type) and issubclass(kind, Iterable)
    )
    return is_collection and any(map(_contains_member_type, typing.get_args(hint)))


def find_dropped_cases(
    module: ModuleType, known_origins: Set[Origin]
) -> Iterator[tuple[Origin, str | None]]:
    """Yield the origin and variable of each top-level case that is not in `known_origins`.

    This happens when a copied case reuses the variable of the original.
    """
    file = getattr(module, "__file__", None) or ""
    candidate_lines = {
        number
        for number, line in enumerate(read_source_lines(module), 1)
        if "Case" in line and _CASE_CONSTRUCTION.match(line) and (file, number) not in known_origins
    }
    for statement in (candidate_lines and parse_statements(module)) or ():
        match statement:
            case (
                ast.Expr(value=ast.Call() as call)
                | ast.Assign(value=ast.Call() as call)
                | ast.AnnAssign(value=ast.Call() as call)
            ) if call.lineno in candidate_lines and _is_constructor(call.func, module):
                variable = re.match(r"(\w+) *[:=]", read_source_lines(module)[call.lineno - 1])
                yield Origin(file, call.lineno), variable and variable[1]


def _is_constructor(node: ast.expr, module: ModuleType) -> bool:
    value: object = module
    for name in ast.unparse(node).split("."):
        value = getattr(value, name, None)
    return value is Case or value is CaseTable
