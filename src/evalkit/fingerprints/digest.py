"""Fingerprints of values, and of a table's functions."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import NamedTuple

from evalkit.fingerprints.walk import (
    HAS_ITERATION,
    Serializer,
    Supplement,
    Walk,
    digest_text,
    legacy_mode,
    shared_texts,
)
lazy from evalkit.fingerprints.classes import iterate_members
lazy from evalkit.fingerprints.declarations import Dependencies
lazy from evalkit.fingerprints.dependencies import serialize_definitions
lazy from evalkit.fingerprints.external_reads import UndeclaredRead
lazy from evalkit.fingerprints.functions import iterate_bindings, select_code_serializer
lazy from evalkit.fingerprints.objects import create_fields_reader, select_data_serializer
lazy from evalkit.fingerprints.ownership import is_users_class, is_users_namespace
lazy from evalkit.fingerprints.source import analyze_function

__all__ = [
    "Fingerprint",
    "compute_fingerprint",
    "digest_text",
    "fingerprint_row_functions",
    "select_serializer",
    "share_serialized_data",
    "use_legacy_digests",
]


class Fingerprint(NamedTuple):
    """A digest, and what it could not cover.

    `gaps` has a sentence for each value that is covered only in part. `undeclared_reads` are the
    reads of files and environment variables that lack a `depends_on`, and `code_digest` is the
    digest without the declared dependencies, or `None` if no function has a `depends_on`.
    """

    digest: str
    gaps: tuple[str, ...] = ()
    undeclared_reads: tuple[UndeclaredRead, ...] = ()
    code_digest: str | None = None


def compute_fingerprint(value: object, shared_item: object = None) -> Fingerprint:
    """Digest the data and the code in `value`.

    Data counts by content, whatever the order of a set or, unless code iterates it, of a dict's
    keys. The user's functions count by their syntax, defaults and captured values, and by the
    constants, helpers and classes that they depend on. Library code counts by name. An object with
    a `__fingerprint__()` method counts as that method's result.

    Comments, docstrings, type hints, formatting, file positions, module names, the hash seed and
    the Python version do not count. Nor does anything listed in `gaps`.

    `shared_item` is an item of the tuple `value` that `share_serialized_data` applies to.
    """
    walk = Walk(select_serializer)
    if shared_item is not None:
        walk.preload_data(shared_item)
    text = walk.serialize(value)
    if walk.definitions:
        text += serialize_definitions(walk)
    if not walk.annotations:
        return Fingerprint(digest_text(text))
    if walk.is_legacy:
        return Fingerprint(digest_text(text), _get_gaps(set(walk.annotations)))
    return _apply_annotations(text, set(walk.annotations))


@contextmanager
def share_serialized_data() -> Iterator[None]:
    """Serialize each `shared_item` of the enclosed fingerprints once. It must not change."""
    with shared_texts.set({}):
        yield


@contextmanager
def use_legacy_digests() -> Iterator[None]:
    """Compute the digests that older lock files hold, which cover less.

    They differ from the current ones only for values with lazy imports, `frozendict` and other
    containers, iterated dicts, declared dependencies, opaque globals or absolute paths.
    """
    token = legacy_mode.set(True)
    try:
        yield
    finally:
        legacy_mode.reset(token)


def select_serializer(kind: type) -> Serializer:
    """Return the serializer for any type that `Walk` does not handle itself."""
    return select_data_serializer(kind) or select_code_serializer(kind)


def _get_gaps(annotations: set[Hashable]) -> tuple[str, ...]:
    return tuple(sorted(annotation for annotation in annotations if isinstance(annotation, str)))


def _apply_annotations(text: str, annotations: set[Hashable]) -> Fingerprint:
    digests, content_digests, undeclared_reads = set(), set(), []
    for annotation in annotations:
        if isinstance(annotation, Supplement):
            if not annotation.needs_iteration or HAS_ITERATION in annotations:
                digests.add(annotation.digest)
        elif isinstance(annotation, Dependencies):
            contents = annotation.read_contents()
            content_digests.add(
                digest_text(Walk(select_serializer).serialize(contents)) if contents else ""
            )
        elif isinstance(annotation, UndeclaredRead):
            undeclared_reads.append(annotation)
    text += "".join(sorted(digests))
    return Fingerprint(
        digest_text(text + "".join(sorted(content_digests))),
        _get_gaps(annotations),
        tuple(sorted(undeclared_reads)),
        digest_text(text) if content_digests else None,
    )


def fingerprint_row_functions(functions: object, rows: Iterable[object]) -> Fingerprint:
    """Digest a function or a tuple of them, with the methods and constants of rows that it uses."""
    row_members = _collect_row_members(rows)
    used_members: dict[str, list[object]] = {}
    pending, visited = [functions] if row_members else [], set()
    while pending:
        for function in _unwrap_functions(pending.pop()):
            if function not in visited and is_users_namespace(function.__globals__):
                visited.add(function)
                paths = analyze_function(function).chains.values()
                names = {name for each in paths for path in each for name in path}
                named_members = {name: row_members[name] for name in names if name in row_members}
                used_members |= named_members
                pending += named_members.values()
                pending += [
                    binding.value for binding in iterate_bindings(Walk(select_serializer), function)
                ]
    return compute_fingerprint((functions, used_members) if used_members else functions)


def _collect_row_members(rows: Iterable[object]) -> dict[str, list[object]]:
    """Return the members of the rows' classes by name, except the defaults of fields."""
    samples = {type(row): row for row in rows}
    readers = {kind: reader for kind in samples if (reader := create_fields_reader(kind))}
    fields = {name for kind, reader in readers.items() for name in reader(samples[kind])}
    bases = {base for kind in samples for base in kind.__mro__ if is_users_class(base)}
    row_members: dict[str, list[object]] = {}
    for base in sorted(bases, key=lambda base: (base.__qualname__, base.__module__)):
        for name, member in iterate_members(base):
            if name not in fields:
                row_members.setdefault(name, []).append(member)
    return row_members


def _unwrap_functions(value: object) -> Iterator[FunctionType]:
    """Yield the plain functions behind properties, partials and decorated methods."""
    for each in value if isinstance(value, (tuple, list)) else [value]:
        inner = (getattr(each, name, None) for name in ("fget", "func", "__func__", "__wrapped__"))
        candidates = [each, *inner] if callable(each) or hasattr(type(each), "__get__") else []
        yield from (function for function in candidates if isinstance(function, FunctionType))
