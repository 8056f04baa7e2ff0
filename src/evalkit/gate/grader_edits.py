"""Detection of edits to evalkit cases and graders. The source is parsed, never imported."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from evalkit.gate.change import Change
from evalkit.gate.git import split_paths
from evalkit.gate.syntax import is_test_file

_CONSTRUCTOR = re.compile(r"(?:\w_grader|\b(?:Grader|Case|CaseTable|Suite)(?:\.\w+|\[.*\])?)\(")


def find_grader_edits(change: Change) -> set[str]:
    """Return the paths whose edits alter a case or grader of the base, or what one refers to."""
    base, index_module = change.base, cache(_index_module)
    options = ("-lzE", "^(import|from) .*evalkit", base.name, "--", "*.py")
    matches = split_paths(base.repository.run("grep", *options, check=False))
    modules = base.read_texts(match.partition(":")[2] for match in matches)
    pending = [
        (path, name, {name})
        for path, text in modules.items()
        for name, nodes in ({} if is_test_file(path) else index_module(text)).items()
        if any(_CONSTRUCTOR.search(ast.unparse(node)) for node in nodes)
    ]
    new_paths = {file.old: file.new or "" for file in change.files}
    data_files = [f.old for f in change.files if f.old and f.removed and not f.old.endswith(".py")]
    visited, edited = set(), set()
    for path, name, siblings in pending:
        old = index_module(base.read_text(path)).get(name, [])
        visited.add((path, name))
        if old and path in new_paths:
            new = index_module(change.tree.read_text(new_paths[path])).get(name, [])
            is_subset = {*_split_definitions(old)} <= {*_split_definitions(new)}
            if not is_subset or (name and len(new) > len(old)):
                edited.add(path)
        for node in old:
            source = ast.unparse(node)
            edited.update(p for p in data_files if f"{p.rpartition('/')[2]}'" in source)
            targets, names = [path], set(re.findall(r"\w+", re.sub(r"'[^'\n]*'", "", source)))
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                # `siblings` has the attributes that the referring statement reads from a module.
                suffixes = tuple(f"/{n}{end}" for n in names for end in (".py", "/__init__.py"))
                targets = [p for p in base.files if f"/{p}".endswith(suffixes)]
                names |= siblings
            references = {(target, name) for target in targets for name in names} - visited
            visited |= references
            pending += [(*reference, names) for reference in references]
    return edited


def _index_module(text: str) -> dict[str, list[ast.stmt]]:
    """Map each name to the imports and top-level statements that bind it. Others are under ""."""
    try:
        module = ast.parse(text)
    except SyntaxError, ValueError, RecursionError:
        return {}
    bindings: dict[str, list[ast.stmt]] = defaultdict(list)
    for node in ast.walk(module):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            parent = ast.ImportFrom(getattr(node, "module", None), [alias], 0)
            bindings[alias.asname or alias.name.partition(".")[0]] = [parent]
    for node in module.body:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            bindings[node.name].append(node)
        elif not isinstance(node, (ast.Import, ast.ImportFrom)):
            variables = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            names = {n.id for n in variables if isinstance(n.ctx, ast.Store)}
            mutated = re.findall(r"^(?!ek\.|evalkit\.)(\w+)[.\[]", ast.unparse(node))
            for name in {*names, *mutated} or {""}:
                bindings[name].append(node)
    return bindings


def _split_definitions(nodes: list[ast.stmt] | list[ast.expr]) -> Iterator[str]:
    """Yield the dump of each node. Lists of cases are split, so that adding a case is no edit."""
    for node in nodes:
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                yield from _split_definitions([value])
            case ast.Call(func=ast.Name("Suite") | ast.Attribute(attr="Suite"), keywords=[]):
                yield from _split_definitions(node.args)
            case ast.List([ast.Call() | ast.Name() | ast.Attribute() | ast.Starred(), *_]):
                yield from _split_definitions(node.elts)
            case _:
                yield ast.dump(node)
