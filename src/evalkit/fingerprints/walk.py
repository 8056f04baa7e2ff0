"""Serialization of a value as text that is the same in every process and Python version."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextvars import ContextVar
from hashlib import blake2b
from itertools import islice
from operator import is_
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

lazy from evalkit.fingerprints.ownership import normalize_path_text

MAX_DEPTH = 100
LOADED_AT = time.time()  # A source file saved after this may not hold the code that runs.

# Longer text is replaced by its digest, so shared parts are not repeated.
_FOLD_ABOVE = 1024
_LARGE_VALUE_CACHE_SIZE = 256
_SAMPLE_SIZE = 128

_ABSOLUTE_PREFIXES = ("/",) if os.sep == "/" else tuple(f"{chr(n)}:\\" for n in range(65, 123))

# While this is set, digests are those of older lock files, which cover less.
legacy_mode = ContextVar("legacy_mode", default=False)

# The texts of `Walk.preload_data`, by the value's id and `is_legacy`, if they are being shared.
shared_texts: ContextVar[dict[tuple[int, bool], tuple[str, object]] | None]
shared_texts = ContextVar("shared_texts", default=None)

type Serializer = Callable[[Walk, Any], str]
type Definition = FunctionType | type


def digest_text(text: str) -> str:
    """Return a digest of `text` as 16 hexadecimal digits."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


class Supplement(NamedTuple):
    """A digest that counts in addition to the text of a walk, if `needs_iteration` allows."""

    digest: str
    needs_iteration: bool = False  # It is a key order, which counts only if some code iterates.


class Fields(dict[str, object]):
    """An object's attributes. They are serialized as a dict whose key order never counts."""


HAS_ITERATION = Supplement("")  # Some function that the walk reached iterates in order.


class Walk:
    """One traversal of a value.

    Args:
        select_serializer: Returns the serializer for a type that is not a scalar or a built-in
            container. Its result is cached for the process.
        is_legacy: Whether to produce the text behind the digests of older lock files.

    Attributes:
        definitions: The user's functions and classes that the value refers to. Their globals and
            bodies are serialized later, once each, so they may refer to each other.
        annotations: Everything that is not part of the text: a `str` for each gap, and each
            `Supplement`, `Dependencies` and `UndeclaredRead`.
    """

    detects_reads: ClassVar[bool] = True  # Whether to annotate `Dependencies` and `UndeclaredRead`.

    __slots__ = (
        "_ancestors",
        "_fold_count",
        "_folded",
        "_has_cycle",
        "_key_orders",
        "_order_depth",
        "_path_prefixes",
        "annotations",
        "definitions",
        "is_legacy",
        "location",
        "select_serializer",
    )

    def __init__(
        self, select_serializer: Callable[[type], Serializer], is_legacy: bool = False
    ) -> None:
        self.select_serializer = select_serializer
        self.is_legacy = is_legacy = is_legacy or legacy_mode.get()
        self.annotations: list[Hashable] = []
        self._path_prefixes = () if is_legacy else _ABSOLUTE_PREFIXES
        self._order_depth: int | None = None  # Key order counts at this depth and deeper.
        self._key_orders: list[str] = []
        self.definitions: dict[Hashable, Definition] = {}
        self.location: tuple[str, str] | None = None  # A variable, and the code that uses it.
        self._ancestors: dict[int, int] = {}
        self._folded: dict[int, tuple[str, object]] = {}
        self._fold_count = 0
        self._has_cycle = False

    def serialize(self, value: Any) -> str:
        """Return self-delimiting text that differs for different values."""
        kind = type(value)
        if kind is str:
            if value.startswith(self._path_prefixes):
                value = normalize_path_text(value)
            return f"{len(value)}'{value}"
        if kind is int:
            return f"#{value:x};"
        if value is None or kind is bool or kind is float:
            return f"={value!r};"

        key, ancestors = id(value), self._ancestors
        if key in ancestors:
            self._has_cycle = True
            return f"^{len(ancestors) - ancestors[key]};"
        if key in self._folded:
            self._fold_count += 1
            return self._folded[key][0]
        if (depth := len(ancestors)) >= MAX_DEPTH:
            return self.record_gap(f"is nested more than {MAX_DEPTH} levels deep")
        ancestors[key] = depth
        text = (serializers.get(kind) or self._load_serializer(kind))(self, value)
        del ancestors[key]
        if len(text) > _FOLD_ABOVE:
            text = self._fold_text(text)
            self._folded[key] = (text, value)  # Holding the value keeps its id from being reused.
        return text

    def preload_data(self, value: object) -> None:
        """Take the text of `value`, an item of the root, from `shared_texts`, or add it there."""
        if (texts := shared_texts.get()) is None:
            return
        if (key := (id(value), self.is_legacy)) not in texts:
            walk = Walk(self.select_serializer, self.is_legacy)
            walk._ancestors[id(walk)] = 0  # Stands in for the root.
            text = walk.serialize(value)
            if walk.definitions or walk.annotations or walk._has_cycle:
                return  # Its text alone does not cover it.
            texts[key] = text, value
        self._folded[id(value)] = texts[key]

    def serialize_all(self, values: Iterable[object]) -> str:
        serialize, prefixes = self.serialize, self._path_prefixes
        return "".join(
            [
                f"{len(v)}'{v}" if type(v) is str and not v.startswith(prefixes) else serialize(v)
                for v in values
            ]
        )

    def serialize_with_order(self, value: object, order_depth: int | None) -> str:
        """Serialize `value`, and record the key order of dicts nested `order_depth` or more deep.

        With `order_depth=None`, no key order is recorded.
        """
        if order_depth is None and self._order_depth is None:
            return self.serialize(value)
        outer = self._order_depth, self._key_orders, self._folded
        self._order_depth = None if order_depth is None else len(self._ancestors) + order_depth
        self._key_orders, self._folded = [], {}
        text = self.serialize(value)
        if self._key_orders:
            # Sorted, because the members of a set are visited in an order that varies.
            orders = digest_text("".join(sorted(self._key_orders)))
            self.annotations.append(Supplement(orders, needs_iteration=True))
        self._order_depth, self._key_orders, self._folded = outer
        return text

    def record_key_order(self, keys: Collection[object], text: str) -> None:
        """Record the order of the value that is being serialized as `text`, if it counts there."""
        if (
            self._order_depth is not None
            and len(self._ancestors) > self._order_depth
            and len(keys) > 1
        ):
            self._key_orders.append(digest_text(text + self.serialize_all(keys)))

    def serialize_variable(
        self, name: str, referrer: str, value: object, order_depth: int | None = None
    ) -> str:
        """Serialize the `value` that the code `referrer` knows as `name`.

        `order_depth` is as for `serialize_with_order`. The rows of a table may all share one large
        value, so its text is cached until its length or its first items change.
        """
        outer, self.location = self.location, (name, referrer)
        key = id(value), order_depth, self.is_legacy
        cached = _large_value_cache.pop(key, None)
        if cached is not None and cached.matches_value(value):
            text = cached.text
            self._fold_count += 1
            self.annotations += cached.annotations
            self.definitions |= cached.definitions
            _large_value_cache[key] = cached
        else:
            text = self._serialize_and_cache(value, key)
        self.location = outer
        return text

    def record_gap(self, reason: str) -> str:
        """Record a gap at the current `location`, and return its placeholder text."""
        subject = "A value" if self.location is None else "{!r} in {}".format(*self.location)
        self.annotations.append(f"{subject} {reason}.")
        return "?"

    def _load_serializer(self, kind: type) -> Serializer:
        is_custom = hasattr(kind, "__fingerprint__")
        serializers[kind] = _serialize_custom if is_custom else self.select_serializer(kind)
        return serializers[kind]

    def _fold_text(self, text: str) -> str:
        self._fold_count += 1
        return f"&{digest_text(text)}"

    def _serialize_and_cache(self, value: object, key: _CacheKey) -> str:
        # With empty tables, the value records all its own definitions and gaps.
        definitions, folded, fold_count, annotation_count = (
            self.definitions,
            self._folded,
            self._fold_count,
            len(self.annotations),
        )
        self.definitions, self._folded = {}, {}
        text = self.serialize_with_order(value, key[1])
        if len(text) > _FOLD_ABOVE:
            text = self._fold_text(text)
        if (
            self._fold_count > fold_count
            and not self._has_cycle
            and type(value) is not FunctionType
        ):
            own_annotations = tuple(self.annotations[annotation_count:])
            _large_value_cache[key] = _CachedValue(
                value, *_sample_items(value), text, own_annotations, self.definitions
            )
            if len(_large_value_cache) > _LARGE_VALUE_CACHE_SIZE:
                _large_value_cache.pop(next(iter(_large_value_cache)), None)
        definitions |= self.definitions
        folded |= self._folded
        self.definitions, self._folded = definitions, folded
        return text


class _CachedValue(NamedTuple):
    value: object
    length: int
    first_items: list[object]
    text: str
    annotations: tuple[Hashable, ...]
    definitions: dict[Hashable, Definition]

    def matches_value(self, value: object) -> bool:
        length, first_items = _sample_items(value)
        return length == self.length and all(map(is_, first_items, self.first_items, strict=False))


def _sample_items(value: object) -> tuple[int, list[object]]:
    container = (
        value if isinstance(value, (dict, list, set, deque)) else getattr(value, "__dict__", ())
    )
    items = container.values() if isinstance(container, dict) else container
    return len(container), list(islice(items, _SAMPLE_SIZE))


def serialize_mapping(walk: Walk, value: Mapping[Any, object]) -> str:
    serialize, prefixes = walk.serialize, walk._path_prefixes
    keys = [
        (f"{len(k)}'{k}" if type(k) is str and not k.startswith(prefixes) else serialize(k), k)
        for k in value
    ]
    if len(dict(keys)) < len(keys):  # Keys with equal text, such as two locks, have no order.
        return _serialize_set(walk, value.items())
    keys.sort()
    return f"{{{''.join([text + serialize(value[key]) for text, key in keys])}}}"


def serialize_dict(walk: Walk, value: Mapping[Any, object]) -> str:
    text = serialize_mapping(walk, value)
    walk.record_key_order(value, text)
    return text


def _serialize_set(walk: Walk, value: Iterable[object]) -> str:
    return f"<{''.join(sorted(map(walk.serialize, value)))}>"


def _serialize_custom(walk: Walk, value: Any) -> str:
    return walk.serialize_with_order(value.__fingerprint__(), None)


type _CacheKey = tuple[int, int | None, bool]  # The value's id, `order_depth` and `is_legacy`.
_large_value_cache: dict[_CacheKey, _CachedValue] = {}  # The least recently used first.
serializers: dict[type, Serializer] = {
    tuple: lambda walk, value: f"({walk.serialize_all(value)})",
    list: lambda walk, value: f"[{walk.serialize_all(value)}]",
    dict: serialize_dict,
    Fields: serialize_mapping,
    set: _serialize_set,
    frozenset: _serialize_set,
}
