"""Cached digests of the user's code and data that a function or a class depends on."""

import re
from collections.abc import Hashable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from evalkit.fingerprints.classes import get_class_declaration, iterate_members
from evalkit.fingerprints.functions import UNBOUND, Binding, get_global, iterate_bindings
from evalkit.fingerprints.objects import OPAQUE
from evalkit.fingerprints.ownership import get_library_name
from evalkit.fingerprints.source import analyze_function, digest_initializer
from evalkit.fingerprints.walk import Definition, Walk, digest_text

_CACHE_SIZE = 10_000
# The initializers of these types include what must not count, such as descriptions.
_SELF_DESCRIBING = ("evalkit.", "builtins.function")
_IMMUTABLE_TYPES = (str, int, float, bytes, frozenset, re.Pattern, type, ModuleType, FunctionType)


class _DependencyGraph(NamedTuple):
    root: Definition  # Holding it keeps the ids in its key from being reused.
    digest: str
    annotations: list[Hashable]
    bindings: list[Binding]
    mutable_bindings: list[tuple[Binding, object]]  # Each with a snapshot.

    def is_current(self, walk: Walk) -> bool:
        for _, namespace, name, value, _effective_value, _order_depth in self.bindings:
            if get_global(namespace, name, is_legacy=walk.is_legacy) is not value:
                return False
        return not self.mutable_bindings or all(
            _take_snapshot(walk, binding) == snapshot for binding, snapshot in self.mutable_bindings
        )


def _take_snapshot(parent: Walk, binding: Binding) -> object:
    walk = Walk(parent.select_serializer)
    text = walk.serialize_variable(
        "", "", binding.effective_value or binding.value, binding.order_depth
    )
    return text, {annotation for annotation in walk.annotations if not isinstance(annotation, str)}


_graph_cache: dict[Hashable, _DependencyGraph] = {}


def serialize_definitions(walk: Walk) -> str:
    """Return the digests of the dependencies of `walk.definitions`, and add their annotations."""
    digests = []
    for key, definition in walk.definitions.items():
        graph = _graph_cache.get((key, walk.is_legacy))
        if graph is None or not graph.is_current(walk):
            if len(_graph_cache) >= _CACHE_SIZE:
                _graph_cache.clear()
            graph = _graph_cache[key, walk.is_legacy] = _build_graph(walk, key, definition)
        digests.append(graph.digest)
        walk.annotations += graph.annotations
    return "".join(sorted(set(digests)))


def _build_graph(parent: Walk, key: Hashable, root: Definition) -> _DependencyGraph:
    walk, lines = Walk(parent.select_serializer), set()
    bindings: list[Binding] = []
    mutable_bindings: dict[Hashable, Binding] = {}
    pending, visited = [root], {key}
    while pending:
        definition = pending.pop()
        walk.definitions = {}
        label, line, read_bindings = _read_definition(walk, definition)
        for binding in sorted(read_bindings, key=lambda each: each.label):
            value = binding.effective_value or binding.value
            text = walk.serialize_variable(binding.label, label, value, binding.order_depth)
            if OPAQUE in text and not get_library_name(type(value)).startswith(_SELF_DESCRIBING):
                walk.annotations += digest_initializer(binding.namespace, binding.name)
            line += f"{binding.label}={text}"
            bindings.append(binding)
            if not (value is None or value is UNBOUND or isinstance(value, _IMMUTABLE_TYPES)):
                mutable_bindings[id(value), binding.order_depth] = binding
        lines.add(digest_text(line))
        pending += [
            dependency for name, dependency in walk.definitions.items() if name not in visited
        ]
        visited.update(walk.definitions)
    digest = digest_text("".join(sorted(lines)))
    snapshots = [(binding, _take_snapshot(walk, binding)) for binding in mutable_bindings.values()]
    return _DependencyGraph(root, digest, list(set(walk.annotations)), bindings, snapshots)


def _read_definition(walk: Walk, definition: Definition) -> tuple[str, str, Iterator[Binding]]:
    """Return a definition's label, its own text, and the names that it reads or declares."""
    if isinstance(definition, FunctionType):
        code = analyze_function(definition)
        return code.label, code.digest, iterate_bindings(walk, definition)
    label, body = f"class {definition.__name__}", vars(definition)
    text = label + walk.serialize_variable("fields", label, get_class_declaration(definition))
    bindings = (
        # pydantic assembles `model_config`, in an order of its own.
        Binding(name, body, name, value, order_depth=None if name == "model_config" else 0)
        for name, value in iterate_members(definition)
    )
    return label, text, bindings
