"""Static detection of the files and environment variables that a function reads."""

import ast
import os
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Literal, NamedTuple

from evalkit._utils.patterns import compile_lazily
from evalkit.fingerprints.ownership import get_library_name, is_users_namespace
from evalkit.fingerprints.syntax import Chain, FunctionNode, get_chain

ReadKind = Literal["files", "env"]

_ENV_READERS = compile_lazily(
    r"os\.(environb?|getenvb?|(path\.)?expandvars)(\..*)?|dotenv\.\w+|decouple\.config"
)
_FILE_READERS = compile_lazily(
    r"(builtins|io|os|codecs|gzip|bz2|lzma|tarfile|shelve|dbm|PIL(\.Image)?|aiofiles)\.open"
    r"|os\.(listdir|scandir|walk|stat|(path\.)?(exists|isfile|isdir|getsize))"
    r"|glob\.i?glob|filecmp\.\w+|fileinput\.\w+|linecache\.\w+|zipfile\.ZipFile|runpy\.run_path"
    r"|(sqlite3|duckdb)\.connect|pkgutil\.get_data|importlib\.(resources\.)?(files|read_\w+)"
    r"|(pandas|polars|pyarrow)[.\w]*\.(read|scan)_\w+|numpy\.(load|loadtxt|genfromtxt|fromfile)"
    r"|(joblib|torch)\.load|evalkit\.(Attachment|load_(rows|hub_rows|report|run|traces))"
)
_FILE_METHODS = frozenset(
    [
        "from_file",
        "glob",
        "is_dir",
        "is_file",
        "iterdir",
        "read_bytes",
        "read_text",
        "readlines",
        "rglob",
    ]
)
_WRITE_MODE = compile_lazily(r"[bt]?[wax][bt]?")


class Reference(NamedTuple):
    """A dotted name in a function. `is_file_method` means that its syntax alone shows a read."""

    chain: Chain
    is_file_method: bool


class UndeclaredRead(NamedTuple):
    """A read that no `depends_on` declares. `kind` is the argument that would declare it."""

    kind: ReadKind
    expression: str
    function_name: str
    file: str
    line: int


def find_references(function: FunctionNode) -> tuple[Reference, ...]:
    """List the dotted names in a function's body, except calls that open a file for writing."""
    body = [function.body] if isinstance(function, ast.Lambda) else function.body
    nodes = [node for statement in body for node in ast.walk(statement)]
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    references: dict[Reference, None] = {}
    for node in nodes:
        parent, chain = parents.get(node), get_chain(node)
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if isinstance(parent, ast.Call) and is_called and _opens_for_writing(parent):
            continue
        if isinstance(parent, ast.Call) and is_called and isinstance(node, ast.Attribute):
            is_read = _is_file_method(node, parent, parents.get(parent))
            references[Reference(chain or ("", node.attr), is_read)] = None
        elif chain and not isinstance(parent, ast.Attribute):
            references[Reference(chain, False)] = None
    return tuple(references)


def _opens_for_writing(call: ast.Call) -> bool:
    is_builtin = isinstance(call.func, ast.Name) and call.func.id == "open"
    if not is_builtin and getattr(call.func, "attr", None) != "open":
        return False
    modes = [*call.args[is_builtin:], *(each.value for each in call.keywords if each.arg == "mode")]
    return any(isinstance(m, ast.Constant) and _WRITE_MODE.fullmatch(str(m.value)) for m in modes)


def _is_file_method(method: ast.Attribute, call: ast.Call, consumer: ast.AST | None) -> bool:
    if method.attr == "open":
        # `driver.open()` starts a conversation, which is neither a context manager nor iterable.
        return (
            isinstance(method.value, (ast.BinOp, ast.Call))
            or isinstance(consumer, (ast.withitem, ast.comprehension, ast.For))
            or getattr(consumer, "attr", "").startswith("read")
        )
    if method.attr == "exists":
        return not call.args
    return method.attr in _FILE_METHODS


def detect_reads(
    references: tuple[Reference, ...], resolve: Callable[[str], object]
) -> Iterator[tuple[ReadKind, str]]:
    """Yield the kind and the source text of each reference that reads external state.

    `resolve` gives the value of a name or, for an import inside the function, an `ImportedName`.
    """
    for (root, *attributes), is_file_method in references:
        name = _qualify_name(resolve(root), attributes)
        if name is None:
            continue
        expression = ".".join([root, *attributes])
        if _ENV_READERS.fullmatch(name):
            yield "env", expression
        elif is_file_method or _FILE_READERS.fullmatch(name) or name == "Path.open":
            yield "files", expression


class ImportedName(NamedTuple):
    """What an import inside a function binds, known without loading the module."""

    name: str


def _qualify_name(value: object, attributes: list[str]) -> str | None:
    """Return a library name such as `os.environ.get`, `""` if unknown, or `None` for user code."""
    while attributes and isinstance(value, ModuleType) and is_users_namespace(vars(value)):
        value, attributes = getattr(value, attributes[0], None), attributes[1:]
    kind = type(value)
    if value is os.environ:
        root = "os.environ"
    elif isinstance(value, ImportedName):
        root = value.name
    elif isinstance(value, ModuleType):
        root = "os" if value is os.path else value.__name__
    elif isinstance(value, FunctionType) and is_users_namespace(value.__globals__):
        return None
    elif issubclass(kind, (FunctionType, BuiltinFunctionType, type)):
        root = get_library_name(value)
    elif issubclass(kind, os.PathLike):
        root = "Path"
    else:
        return ""
    return ".".join([root, *attributes])
