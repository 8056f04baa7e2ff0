"""The source of functions and of module-level values. Each file is parsed once."""

import ast
import dis
import linecache
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

from evalkit.fingerprints.external_reads import Reference, find_references
from evalkit.fingerprints.objects import create_constant_walk
from evalkit.fingerprints.ownership import is_users_namespace
from evalkit.fingerprints.syntax import (
    Chain,
    FunctionNode,
    FunctionSyntax,
    Import,
    OrderUsage,
    analyze_order_usage,
)
from evalkit.fingerprints.walk import LOADED_AT, Supplement, digest_text

_logger = logging.getLogger(__name__)

# Many unrelated pieces of code share these file names.
_ANONYMOUS_FILENAMES = ("<string>", "<stdin>")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")

type Namespace = Mapping[str, Any]


class CodeAnalysis(NamedTuple):
    """The result of analyzing a function's code, independent of any values."""

    compiled: CodeType
    label: str
    digest: str
    chains: dict[str, list[Chain]]  # For each name used, the attribute paths read from it.
    globals: tuple[str, ...]
    order_usage: OrderUsage
    references: tuple[Reference, ...]
    imports: tuple[Import, ...] = ()
    mutated: frozenset[Chain] = frozenset()
    assigned: frozenset[Chain] = frozenset()
    gap: str | None = None


class _SourceFile(NamedTuple):
    lines: list[str]
    statements: list[ast.stmt]
    functions: dict[tuple[int, str], list[FunctionNode]]  # By first line and name.
    recompiled: frozenset[CodeType] | None  # Only for a file saved since this process began.


_analysis_cache: dict[int, CodeAnalysis] = {}
_source_file_cache: dict[str, _SourceFile] = {}


def analyze_function(function: FunctionType) -> CodeAnalysis:
    """Return the cached analysis of `function`'s code."""
    code = _analysis_cache.get(id(function.__code__))
    if code is None:
        code = _analysis_cache[id(function.__code__)] = _analyze_code(function)
    return code


def _analyze_code(function: FunctionType) -> CodeAnalysis:
    compiled = function.__code__
    label = f"{compiled.co_name} ({Path(compiled.co_filename).name}:{compiled.co_firstlineno})"
    instructions = [
        instruction
        for code in _iterate_nested_code(compiled)
        for instruction in dis.get_instructions(code)
    ]
    loaded = {
        instruction.argval
        for instruction in instructions
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    node = _find_function_node(function)
    if node is None:
        chains = _group_by_root(
            [*_iterate_bytecode_chains(instructions), *((name,) for name in compiled.co_freevars)]
        )
        gap = f"{label} has no source that matches it, so only its names and values are covered."
        usage = OrderUsage(dict.fromkeys(chains, 0), any("ITER" in s.opname for s in instructions))
        references = tuple(
            Reference(chain, False) for chain in _iterate_bytecode_chains(instructions)
        )
        return CodeAnalysis(
            compiled,
            label,
            _digest_bytecode(instructions),
            chains,
            _exclude_dunder_names(loaded),
            usage,
            references,
            gap=gap,
        )

    # The syntax decides what counts, since pytest compiles names of its own into an assert.
    syntax = FunctionSyntax(node)
    chains = _group_by_root(syntax.chains)
    return CodeAnalysis(
        compiled,
        label,
        digest_text(syntax.text),
        chains,
        _exclude_dunder_names(loaded & chains.keys()),
        analyze_order_usage(node),
        find_references(node),
        tuple(syntax.imports),
        frozenset(syntax.mutated),
        frozenset(syntax.assigned),
    )


def _exclude_dunder_names(names: set[str]) -> tuple[str, ...]:
    """Sort `names` without `__name__` and `__file__`, which depend on how a module is loaded."""
    return tuple(sorted(name for name in names if not name.startswith("__")))


def _group_by_root(chains: Iterable[Chain]) -> dict[str, list[Chain]]:
    paths: dict[str, list[Chain]] = {}
    for root, *path in sorted(set(chains)):
        paths.setdefault(root, []).append(tuple(path))
    return paths


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_nested_code(constant)


def _find_function_node(function: FunctionType) -> FunctionNode | None:
    code = function.__code__
    if code.co_filename in _ANONYMOUS_FILENAMES:
        return None
    file = _load_file(code.co_filename, function.__globals__)
    is_rewritten = "@pytest_ar" in function.__globals__
    if file.recompiled is not None and code not in file.recompiled and not is_rewritten:
        return None  # The file no longer holds the code that runs.
    candidates = file.functions.get((code.co_firstlineno, code.co_name), [])
    if len(candidates) > 1:
        return _select_lambda(code, candidates)
    return candidates[0] if candidates else None


def read_module_statements(namespace: Mapping[str, Any]) -> list[ast.stmt]:
    """Return the top-level statements of the module with these globals, if it has source."""
    filename = namespace.get("__file__")
    return _load_file(filename, None).statements if filename else []


def _load_file(filename: str, namespace: dict[str, Any] | None) -> _SourceFile:
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, namespace)
    file = _source_file_cache.get(filename)
    if file is None or file.lines is not lines:
        file = _source_file_cache[filename] = _parse_source_file(filename, lines)
    return file


def _parse_source_file(filename: str, lines: list[str]) -> _SourceFile:
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has already emitted them.
            tree = ast.parse("".join(lines))
            recompiled = None
            if _is_modified_since_start(filename):
                module = compile(tree, filename, "exec", dont_inherit=True)
                recompiled = frozenset(_iterate_nested_code(module))
    except (SyntaxError, ValueError, RecursionError) as error:
        _logger.debug("Cannot parse %s, so its functions count by bytecode: %r", filename, error)
        return _SourceFile(lines, [], {}, None)
    functions: dict[tuple[int, str], list[FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            functions[line, node.name] = [node]
    return _SourceFile(lines, tree.body, functions, recompiled)


def _is_modified_since_start(filename: str) -> bool:
    path = Path(filename)
    return path.is_file() and path.stat().st_mtime > LOADED_AT


def _select_lambda(code: CodeType, candidates: list[FunctionNode]) -> FunctionNode | None:
    """Return the innermost of `candidates` whose body contains the instructions of `code`."""
    spans = [
        ((line, column), (last_line, end))
        for line, last_line, column, end in code.co_positions()
        if line and last_line and column is not None and end
    ]

    def compute_match_score(node: FunctionNode) -> tuple[int, int]:
        assert isinstance(node, ast.Lambda)
        first = (node.body.lineno, node.body.col_offset)
        last = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
        return sum(first <= start and end <= last for start, end in spans), node.col_offset

    best = max(candidates, key=compute_match_score)
    return best if compute_match_score(best)[0] else None


def _iterate_bytecode_chains(instructions: list[dis.Instruction]) -> Iterator[Chain]:
    chain: Chain = ()
    for instruction in instructions:
        if chain and instruction.opname == "LOAD_ATTR":
            chain += (instruction.argval,)
            continue
        if chain:
            yield chain
        chain = (instruction.argval,) if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ()


def _digest_bytecode(instructions: list[dis.Instruction]) -> str:
    """Digest names, constants and comparisons, which are the same in every Python version."""
    parts: list[object] = []
    for instruction in instructions:
        if instruction.opcode in dis.hasname or instruction.opname in ("COMPARE_OP", "CONTAINS_OP"):
            parts.append((instruction.argval,))
        elif instruction.opname in _CONSTANT_LOADS and not isinstance(
            instruction.argval, (CodeType, NoneType)
        ):
            parts.append(instruction.argval)
    return digest_text("".join(sorted(set(map(create_constant_walk().serialize, parts)))))


def digest_initializer(namespace: Namespace, name: str) -> list[Supplement]:
    """Digest the statements that bind a global, and those that bind the globals which they use.

    Only syntax counts, so a client made from an API key has the same digest on every machine.
    """
    texts: list[str] = []
    pending: list[tuple[Namespace, str]] = [(namespace, name)]
    visited = set()
    while pending:
        module, variable = pending.pop()
        if (id(module), variable) in visited:
            continue
        visited.add((id(module), variable))
        for statement in _flatten_statements(read_module_statements(module)):
            if isinstance(statement, ast.ImportFrom):
                pending += _find_import_sources(statement, module, variable)
            elif variable in _get_bound_names(statement) and (texts or _has_settings(statement)):
                syntax = _read_syntax([statement])
                texts.append(syntax.text)
                pending += [(module, chain[0]) for chain in syntax.chains]
    return [Supplement(digest_text("".join(sorted(texts))))] if texts else []


def digest_module_source(namespace: Namespace) -> Supplement:
    return Supplement(digest_text(_read_syntax(read_module_statements(namespace)).text))


def _read_syntax(statements: list[ast.stmt]) -> FunctionSyntax:
    function = ast.parse("def _(): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = statements
    return FunctionSyntax(function)


def _flatten_statements(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        match statement:
            case ast.If() | ast.Try() | ast.With():
                yield from _flatten_statements([*statement.body, *getattr(statement, "orelse", ())])
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(
                targets
            ) == len(values):
                yield from (ast.Assign([t], v) for t, v in zip(targets, values, strict=True))
            case _:
                yield statement


def _get_bound_names(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=targets):
            pass
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
            targets = [target]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver))):
            targets = [receiver]  # A method call may configure it, as `config.read(path)` does.
        case _:
            return set()
    return {node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)}


def _has_settings(statement: ast.stmt) -> bool:
    """False for initializers that configure nothing, such as `[]`, `0` and `threading.Lock()`."""
    match getattr(statement, "value", statement):
        case None | ast.List(elts=[]) | ast.Dict(keys=[]):
            return False
        case ast.Constant(value=value):
            return bool(value)
        case ast.Call(func=ast.Attribute(attr="getLogger") | ast.Name(id="getLogger")):
            return False
        case ast.Call(func=ast.Attribute() | ast.Name(id="set" | "Lock"), args=[], keywords=[]):
            return False
    return True


def _find_import_sources(
    statement: ast.ImportFrom, namespace: Namespace, name: str
) -> Iterator[tuple[Namespace, str]]:
    for alias in statement.names:
        if (alias.asname or alias.name) in (name, "*"):
            relative_name = "." * statement.level + (statement.module or "")
            if statement.level and not namespace.get("__package__"):
                continue
            module = sys.modules.get(resolve_name(relative_name, namespace.get("__package__")))
            if module is not None and is_users_namespace(vars(module)):
                yield vars(module), name if alias.name == "*" else alias.name
