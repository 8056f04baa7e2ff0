"""Analysis of a function's syntax: version-independent text, names, and use of key order."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from evalkit.fingerprints.objects import create_constant_walk

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
type Chain = tuple[str, ...]  # `rules.LIMITS.get` is ("rules", "LIMITS", "get").

_IGNORED_FIELDS = frozenset({"annotation", "ctx", "kind", "returns", "type_comment", "type_params"})
_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
)
_GRADER_BUILDERS = frozenset(
    {"many_response_grader", "one_response_grader", "output_grader", "two_response_grader"}
)

_VIEW_METHODS = frozenset({"items", "keys", "values"})
_UNORDERED_CONSUMERS = frozenset({"all", "any", "bool", "frozenset", "len", "set", "sorted", "sum"})
_ORDERED_CONSUMERS = frozenset(
    [
        "chain",
        "deque",
        "dumps",
        "enumerate",
        "filter",
        "format",
        "islice",
        "iter",
        "join",
        "list",
        "map",
        "max",
        "min",
        "most_common",
        "next",
        "popitem",
        "reduce",
        "repr",
        "reversed",
        "sorted",
        "str",
        "tuple",
        "zip",
    ]
)


class Import(NamedTuple):
    """An import inside a function, which binds `alias` to the attribute `path` of `module`."""

    alias: str
    module: str
    path: Chain
    loads: str


class FunctionSyntax:
    """A function's parameters and body as text, and the names that they use.

    Its name, decorators and default values are read from the function object instead.
    """

    def __init__(self, node: FunctionNode) -> None:
        self.chains: set[Chain] = set()
        self.mutated: set[Chain] = set()
        self.assigned: set[Chain] = set()
        self.imports: list[Import] = []
        self._serialize_constant = create_constant_walk().serialize
        arguments = node.args
        parameters = [
            arguments.posonlyargs,
            arguments.args,
            arguments.vararg,
            arguments.kwonlyargs,
            arguments.kwarg,
        ]
        self.text = self._serialize_tree(
            [isinstance(node, ast.AsyncFunctionDef), parameters, _get_body(node)]
        )

    def _serialize_tree(self, root: object) -> str:
        # A long `elif` or `+` chain nests deeply, so this keeps its own stack.
        parts, pending = [], [root]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                effective_items = [each for each in item if not _is_no_op(each)]
                parts.append(f"[{len(effective_items)}")
                pending += reversed(effective_items)
            elif isinstance(item, ast.AST):
                label, children = self._expand_node(item)
                parts.append(label)
                pending += reversed(children)
            else:
                parts.append(self._serialize_constant(item))
        return " ".join(parts)

    def _expand_node(self, node: ast.AST) -> tuple[str, list[Any]]:
        """Return a label for `node`, and the children to serialize after it."""
        self._record_writes(node)
        if chain := get_chain(node):
            self.chains.add(chain)
            return f"name:{'.'.join(chain)}", []
        match node:
            case ast.Constant():
                return "constant", [node.value]
            case ast.Set():
                return "set", [sorted(map(self._serialize_tree, node.elts))]
            case ast.JoinedStr():
                return "f-string", [list(_iterate_fstring_parts(node))]
            case ast.AnnAssign(value=ast.expr() as value):
                return self._expand_node(ast.Assign(targets=[node.target], value=value))
            case ast.ClassDef():
                # In a class, annotations declare fields.
                fields = [[s.target, s.annotation] for s in node.body if type(s) is ast.AnnAssign]
                parts = [node.decorator_list, node.bases, node.keywords, fields, node.body]
                return f"class:{node.name}", parts
            case ast.Call() if _is_grader_builder_call(node):
                # In a grader that a table's function builds, only the id and checks count.
                return "grader", [node.func, node.args[:1], node.args[2:]]
            case ast.Import() | ast.ImportFrom():
                self.imports += _iterate_imports(node)
        # Omitting empty fields hides those that newer versions of Python add.
        names = sorted(
            name
            for name, value in ast.iter_fields(node)
            if name not in _IGNORED_FIELDS and value is not None and value != []
        )
        return f"{type(node).__name__}:{','.join(names)}", [getattr(node, name) for name in names]

    def _record_writes(self, node: ast.AST) -> None:
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                self.assigned.add(get_chain(node))
            case ast.Subscript(ctx=ast.Store()):
                self.mutated.add(get_chain(node.value))
            case ast.Call(func=ast.Attribute(value=target, attr=name)) if name in _MUTATING_METHODS:
                self.mutated.add(get_chain(target))


def _is_grader_builder_call(call: ast.Call) -> bool:
    """Whether it has the plain form `builder(id, description, *checks, examples=, accepts=)`."""
    return (
        not _GRADER_BUILDERS.isdisjoint(get_chain(call.func)[-1:])
        and not any(isinstance(argument, ast.Starred) for argument in call.args[:2])
        and all(keyword.arg in ("examples", "accepts") for keyword in call.keywords)
    )


def _get_body(node: FunctionNode) -> list[ast.stmt]:
    return [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body


def _is_no_op(node: object) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or (isinstance(node, ast.AnnAssign) and node.value is None)


def get_chain(node: ast.AST) -> Chain:
    """Return the dotted name that `node` is, or `()` if it is another expression."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if isinstance(node, ast.Name) else ()


def _iterate_fstring_parts(node: ast.JoinedStr) -> Iterator[object]:
    """Join adjacent literal parts, which Python versions split at different indexes."""
    text = ""
    for part in node.values:
        if isinstance(part, ast.Constant):
            text += str(part.value)
        else:
            yield from (text, part)
            text = ""
    yield text


def _iterate_imports(node: ast.Import | ast.ImportFrom) -> Iterator[Import]:
    for each in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield Import(each.asname or each.name, module, (each.name,), module)
        else:
            module = each.name if each.asname else each.name.partition(".")[0]
            yield Import(each.asname or module, module, (), each.name)


class OrderUsage(NamedTuple):
    """How a function uses the values that it names.

    `depths` has, for each dotted name, the number of lookups after which the value may be
    iterated: 0 for `RULES.items()`, and 1 for `RULES[key]`. `has_iteration` is whether the
    function iterates anything in order.
    """

    depths: dict[str, int]
    has_iteration: bool

    def get_depth(self, name: str) -> int | None:
        """Return the nesting level from which key order matters in the variable `name`."""
        return self.depths.get(name)


def analyze_order_usage(function: FunctionNode) -> OrderUsage:
    nodes = list(ast.walk(function))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    depths: dict[str, int] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            chain, depth = _trace_lookups(node, parents)
            for size in range(1, len(chain) + 1):
                name, total = ".".join(chain[:size]), len(chain) - size + depth
                depths[name] = min(total, depths.get(name, total))
    return OrderUsage(depths, any(_is_ordered_iteration(node, parents) for node in nodes))


def _trace_lookups(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> tuple[Chain, int]:
    """Follow attributes, subscripts and `get` from a name to the expression that is used."""
    chain, depth = get_chain(node), 0
    while True:
        parent = parents[node]
        if isinstance(parent, ast.Attribute):
            call = parents[parent]
            if not (isinstance(call, ast.Call) and call.func is parent):
                longer = get_chain(parent)
                node, chain, depth = parent, longer or chain, depth + (not longer)
            elif parent.attr == "get" or parent.attr in _VIEW_METHODS:
                node, depth = call, depth + (parent.attr == "get")
            else:
                return chain, depth
        elif isinstance(parent, ast.Subscript) and parent.value is node:
            node, depth = parent, depth + 1
        else:
            return chain, depth + _ignores_order(node, parents)


def _ignores_order(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether the expression around `node` has the same value for any order of its items."""
    match parents[node]:
        case ast.Compare() | ast.keyword(arg=None):
            return True
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            return name in _UNORDERED_CONSUMERS
        case ast.comprehension() as clause:
            return _has_unordered_result(parents[clause], parents)
    return False


def _has_unordered_result(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    is_argument = isinstance(parents[node], ast.Call)
    return isinstance(node, ast.SetComp) or (is_argument and _ignores_order(node, parents))


def _is_ordered_iteration(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    match node:
        case ast.For() | ast.AsyncFor() | ast.Starred() | ast.YieldFrom():
            return True
        case ast.Tuple(ctx=ast.Store()):
            return isinstance(parents[node], ast.Assign)
        case ast.comprehension():
            return not _has_unordered_result(parents[node], parents)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _ORDERED_CONSUMERS
    return False
