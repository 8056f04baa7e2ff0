"""Separation of an object's configuration from the state that its code changes at run time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import NamedTuple

from evalkit.fingerprints.objects import create_fields_reader
from evalkit.fingerprints.ownership import is_users_class, is_users_namespace
from evalkit.fingerprints.source import CodeAnalysis, analyze_function
from evalkit.fingerprints.syntax import Chain
from evalkit.fingerprints.walk import Fields, Walk, serializers

_field_write_cache: dict[tuple[type, int, str], list[tuple[Chain, CodeAnalysis]]] = {}


class _StatelessView(NamedTuple):
    value: object
    state: frozenset[str]


def _serialize_stateless_view(walk: Walk, view: _StatelessView) -> str:
    fields = _read_fields(view.value)
    remaining_fields = Fields({name: fields[name] for name in fields.keys() - view.state})
    return walk.serialize((type(view.value), remaining_fields))


serializers[_StatelessView] = _serialize_stateless_view


def is_accumulator(code: CodeAnalysis, chain: Chain, value: object) -> bool:
    """Return whether `value` is a container, such as a log or a cache, that `code` fills."""
    return chain in code.mutated and isinstance(value, (list, dict, set, deque))


def record_state_gap(walk: Walk, name: str, code: CodeAnalysis) -> str:
    walk.annotations.append(f"{name!r} is changed by {code.label}, so its value is not covered.")
    return "?"


def exclude_state(walk: Walk, value: object, code: CodeAnalysis, name: str) -> object:
    """Return `value`, which `code` knows as `name`, without the fields that `code` changes."""
    key = (type(value), id(code), name)
    if key not in _field_write_cache:  # This runs for each row of a table.
        _field_write_cache[key] = list(_find_field_writes(type(value), code, name))
    if not _field_write_cache[key]:
        return value
    fields, state = _read_fields(value), set()
    for chain, writer in _field_write_cache[key]:
        if chain in writer.assigned or is_accumulator(writer, chain, fields.get(chain[1])):
            record_state_gap(walk, chain[1], writer)
            state.add(chain[1])
    return _StatelessView(value, frozenset(state)) if state else value


def _read_fields(value: object) -> Mapping[str, object]:
    read_fields = create_fields_reader(type(value))
    return read_fields(value) if read_fields else {}


def _find_field_writes(
    kind: type, code: CodeAnalysis, name: str
) -> Iterator[tuple[Chain, CodeAnalysis]]:
    """Yield each field that `code` may write, directly or through the object's methods."""
    if (
        hasattr(kind, "__fingerprint__")
        or not is_users_class(kind)
        or not create_fields_reader(kind)
    ):
        return
    pending = [(code, name)]
    visited: set[str] = set()
    while pending:
        code, name = pending.pop()
        used_names = {path[0] if path else "__call__" for path in code.chains.get(name, ())}
        for field in used_names:
            if (name, field) in code.assigned | code.mutated:
                yield (name, field), code
        for method in map(analyze_function, _iterate_methods(kind, sorted(used_names - visited))):
            pending += [
                (method, receiver_name) for receiver_name in method.compiled.co_varnames[:1]
            ]
        visited |= used_names


def _iterate_methods(kind: type, names: Iterable[str]) -> Iterator[FunctionType]:
    for name in names:
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType) and is_users_namespace(function.__globals__):
                yield function
