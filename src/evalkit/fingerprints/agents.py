"""The fingerprint of an agent's code.

A grader's fingerprint must cover every value. An agent also holds values that differ in each
process, such as clients, keys and session ids, and these must not make it another agent.
"""

import ast
import linecache
import os
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path, PurePath
from types import CellType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any

from evalkit._utils.patterns import compile_lazily
from evalkit._utils.redaction import Secrets
from evalkit.fingerprints.classes import get_class_declaration, iterate_members
from evalkit.fingerprints.digest import select_serializer
from evalkit.fingerprints.objects import create_fields_reader
from evalkit.fingerprints.ownership import is_users_class, is_users_module, is_users_namespace
from evalkit.fingerprints.source import analyze_function
from evalkit.fingerprints.state import exclude_state, is_accumulator
from evalkit.fingerprints.walk import Walk, digest_text

_MAX_VALUES = 50_000
_MAX_ITEMS = 10_000
_MAX_MASKED_LENGTH = 10_000
_MAX_PATH_LENGTH = 500
_DAY_SECONDS = 86_400
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_EMPTY_CELL = CellType()
_FRAMEWORKS = ("pydantic_ai", "agents", "langgraph", "langchain")

_CREDENTIAL_NAME = compile_lazily(r"(?i)(api.?key|token|secret|password|authorization)$")
_SETTING_NAME = compile_lazily(
    r"(?i)model|prompt|instruction|temperature|top_p|max_tokens|effort|approval|base_url"
    r"|^(name|description|content|template|edges|tool_choice)$"
)
_PROMPT_FILE = compile_lazily(r"(?i)(prompt|system|instruction)[^\n]*\.(txt|md|j2|jinja2?|ya?ml)$")
# A UUID, a long hexadecimal token or the name of a temporary file.
_RANDOM_ID = compile_lazily(r"\b(?:[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{16,}|tmp[a-z0-9_]{8})\b")


def fingerprint_agent(value: object) -> str:
    """Digest the user's functions, classes and data that `value` reaches. Never raises."""
    return _AgentWalk().compute_digest(value)


class _AgentWalk(Walk):
    detects_reads = False

    def __init__(self) -> None:
        super().__init__(select_serializer)
        self._value_count = 0
        self._lines: set[tuple[Hashable, str]] = set()  # Each with the variable that it describes.
        self._state_variables: set[Hashable] = set()
        self._source_files: set[str] = set()
        self._imported_modules: set[str] = set()
        self._random_ids: set[str] = set()
        self._framework_objects: dict[int, object] = {}
        self._secrets = Secrets()
        self._secrets.add_variables(os.environ)
        directories: set[str] = set()
        with suppress(OSError):  # An agent may have deleted the working directory.
            directories = {os.path.abspath(path) for path in ("", *sys.path)}  # noqa: PTH100
        self._directories = sorted(directories - {os.sep}, key=len, reverse=True)

    def compute_digest(self, value: object) -> str:
        text, visited = self.serialize(value), set[Hashable]()
        while pending := [item for item in self.definitions.items() if item[0] not in visited]:
            for key, definition in pending:
                visited.add(key)
                with suppress(Exception):  # Such as an imported module with a syntax error.
                    self._lines.add((None, self._read_definition(definition)))
        lines = {line for variable, line in self._lines if variable not in self._state_variables}
        if self._random_ids:
            # An id that the source or the environment states is configuration.
            sources = [line for file in self._source_files for line in linecache.getlines(file)]
            source_text = "".join([*sources, *os.environ.values()])
            lines |= self._random_ids.intersection(_RANDOM_ID.findall(source_text))
        return digest_text(text + "".join(sorted(lines)))

    def serialize(self, value: Any) -> str:
        self._value_count += 1
        depth = len(self._ancestors)
        try:
            return self._serialize_value(value)
        except Exception:  # A property or a proxy of the user's may raise anything.
            while len(self._ancestors) > depth:
                self._ancestors.popitem()
            return "?"

    def serialize_all(self, values: Iterable[object]) -> str:
        return "".join(map(self.serialize, values))

    def serialize_variable(
        self, name: str, referrer: str, value: object, order_depth: int | None = None
    ) -> str:
        return self.serialize(_mask_credential(name, value))

    def _serialize_value(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind is int or kind is bool:
            return super().serialize(value)
        if kind is LazyImportType:
            return self.serialize(value.resolve())
        if kind is str or issubclass(kind, PurePath) or kind.__name__ == "UUID":
            self._read_prompt_file(str(value))
            return super().serialize(self._mask_text(str(value)))
        if kind is float or kind.__name__ == "datetime":
            seconds = value if kind is float else value.timestamp()
            return "now" if 0 <= time.time() - seconds < _DAY_SECONDS else super().serialize(value)
        if kind is ModuleType and is_users_namespace(vars(value)):
            self._read_module(value.__name__)
        if kind.__name__ == "ndarray" and value.size > _MAX_ITEMS:
            return f"array {value.shape}"
        if not hasattr(kind, "__fingerprint__") and _is_framework_class(kind):
            return self._serialize_framework_object(value)
        if issubclass(kind, _CONTAINERS):
            if len(value) > _MAX_ITEMS or self._value_count > _MAX_VALUES:
                return f"{len(value)} items"
            return (
                self._serialize_fields(value, value) if kind is dict else super().serialize(value)
            )
        if (
            callable(value)
            or hasattr(kind, "__fingerprint__")
            or not (read_fields := create_fields_reader(kind))
        ):
            return super().serialize(value)
        return self._serialize_fields(value, read_fields(value))

    def _serialize_fields(self, owner: object, fields: Mapping[Any, object]) -> str:
        if id(owner) in self._ancestors or self._value_count > 2 * _MAX_VALUES:
            return "^"
        self._ancestors[id(owner)] = len(self._ancestors)
        items = sorted(
            self.serialize(key) + self.serialize(_mask_credential(key, item))
            for key, item in fields.items()
        )
        del self._ancestors[id(owner)]
        return f"{self.serialize(type(owner))}{{{digest_text(''.join(items))}}}"

    def _mask_text(self, text: str) -> str:
        if len(text) > _MAX_MASKED_LENGTH:
            return digest_text(text)
        if os.sep in text:
            for directory in self._directories:
                text = text.replace(directory, ".")
        text = self._secrets.redact(text)
        self._random_ids.update(_RANDOM_ID.findall(text))
        return _RANDOM_ID.sub("?", text)

    def _read_definition(self, definition: FunctionType | type) -> str:
        if isinstance(definition, type):
            body = [
                name + self.serialize_variable(name, "", each)
                for name, each in iterate_members(definition)
            ]
            return self.serialize(get_class_declaration(definition)) + "".join(sorted(body))
        code, namespace = analyze_function(definition), definition.__globals__
        self._source_files.add(code.compiled.co_filename)
        for name in code.globals:
            value, variable = namespace.get(name), (id(namespace), name)
            if (name,) in code.assigned or is_accumulator(code, (name,), value):
                self._state_variables.add(variable)
                continue
            for path in code.chains[name] if type(value) is ModuleType else [()]:
                label, member = _resolve_attribute(name, value, path)
                if (chain := tuple(label.split("."))) in code.assigned or is_accumulator(
                    code, chain, member
                ):
                    continue
                text = self.serialize_variable(label, "", exclude_state(self, member, code, label))
                self._lines.add((variable, f"{code.digest} {label}={text}"))
        for each in code.imports:
            module = resolve_name(each.loads, namespace.get("__package__"))
            self._read_module(".".join((module, *each.path)))
        constants = [each for each in code.compiled.co_consts if type(each) is str]
        for constant in constants:
            self._read_prompt_file(constant, Path(code.compiled.co_filename).parent)
        variables = {
            name: os.environ[name]
            for name in constants
            if name.isidentifier() and _SETTING_NAME.search(name) and name in os.environ
        }
        return code.digest + self.serialize(variables)

    def _read_prompt_file(self, text: str, *directories: Path) -> None:
        """Add the content of the file that `text` names, if the name is that of a prompt."""
        if len(text) < _MAX_PATH_LENGTH and _PROMPT_FILE.search("/".join(text.split("/")[-2:])):
            for path in [directory / text for directory in (Path(), *directories)]:
                if os.path.isfile(path):  # noqa: PTH113 - never raises
                    self._lines.add((None, digest_text(path.read_text("utf-8", "replace"))))

    def _read_module(self, name: str) -> None:
        """Add the syntax of a module and of those that it imports, without executing any."""
        parent, _, _ = name.rpartition(".")
        if name in self._imported_modules:
            return
        self._imported_modules.add(name)
        if parent:
            self._read_module(parent)
        if (path := _find_source_file(name)) is None:
            return
        tree = ast.parse(path.read_bytes())
        self._lines.add((None, digest_text(ast.dump(tree))))
        package = name if path.stem == "__init__" else parent
        for imported in _list_imports(tree, package):
            self._read_module(imported)

    def _serialize_framework_object(self, root: object) -> str:
        """Serialize the user's code and the model settings inside a framework's object graph."""
        lines = {self.serialize(type(root))}
        pending = deque[tuple[str, Any]]([("", root)])
        while pending and len(self._framework_objects) < _MAX_VALUES:
            name, value = pending.popleft()
            kind = type(value)
            if value is None or isinstance(value, (str, int, float)):
                if _SETTING_NAME.search(name):
                    lines.add(name + self.serialize_variable(name, "", value))
            elif id(value) not in self._framework_objects:
                self._framework_objects[id(value)] = value
                if _is_users_code(value):
                    lines.add(self.serialize(kind if _is_framework_class(kind) else value))
                pending += _list_children(name, value)
        self._lines.update((None, line) for line in lines)
        return "framework"


def _mask_credential(name: object, value: object) -> object:
    is_credential = type(value) is str and type(name) is str and _CREDENTIAL_NAME.search(name)
    return None if is_credential else value


def _resolve_attribute(label: str, value: object, path: Iterable[str]) -> tuple[str, object]:
    """Follow `path` for as long as it leads through the user's modules."""
    for name in path:
        if type(value) is not ModuleType or not is_users_namespace(vars(value)):
            break
        label, value = f"{label}.{name}", vars(value).get(name)
    return label, value


def _find_source_file(name: str) -> Path | None:
    spec, locations = None, None
    for part in name.split("."):
        if spec is not None and locations is None:
            return None
        if (spec := PathFinder.find_spec(part, locations)) is None:
            return None
        locations = spec.submodule_search_locations and list(spec.submodule_search_locations)
    origin = spec and spec.origin
    is_users = origin and origin.endswith(".py") and is_users_module(name, origin)
    return Path(origin) if origin and is_users else None


def _list_imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _is_framework_class(kind: type) -> bool:
    return any(
        base.__module__.startswith(_FRAMEWORKS) and not is_users_class(base)
        for base in kind.__mro__
    )


def _is_users_code(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_users_namespace(value.__globals__)
    return is_users_class(value if isinstance(value, type) else type(value))


def _list_children(name: str, value: Any) -> Iterable[tuple[str, object]]:
    """Return what `value` holds, by name. The items of a list take the list's `name`."""
    if isinstance(value, dict):
        return [(str(key), item) for key, item in islice(value.items(), _MAX_ITEMS)]
    if isinstance(value, _CONTAINERS):
        return [(name, item) for item in islice(value, _MAX_ITEMS)]
    if isinstance(value, partial):
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if isinstance(value, MethodType):
        return [("", value.__func__), ("", value.__self__)]
    if isinstance(value, FunctionType) and not _is_users_code(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(key, cell.cell_contents) for key, cell in cells if cell != _EMPTY_CELL]
    if _is_framework_class(type(value)):
        return list(getattr(value, "__dict__", {}).items())
    return ()
