"""Converting a live state to JSON data, and finding its changes without copying it."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import compress, filterfalse, repeat
from operator import getitem, is_not, ne
from types import FunctionType, MethodType, ModuleType
from typing import Any
lazy import sqlite3

import attrs
lazy from pydantic_core import to_jsonable_python

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import MAX_DEPTH, SCALAR_TYPES, to_text
from evalkit.core.blobs import Blob
from evalkit.core.state import DELETED, StateChange, format_pointer

MAX_STATE_BYTES = 50_000_000

_MAX_TABLE_COUNT = 32
_JSON_TYPES = SCALAR_TYPES | {dict, list}
_SCALAR_CONVERTERS: Any = ((str, str.__str__), (int, int.__int__), (float, float.__float__))
_OPAQUE_TYPES = (Iterator, FunctionType, MethodType, ModuleType, type)

type _Path = tuple[str | int, ...]
# The keys that lead to a 0, a 1 or a bool. `==` cannot tell `True` from 1, so those are compared
# one by one, and every other value in bulk.
type _BoolTrie = dict[Any, _BoolTrie]


class Snapshot:
    """An immutable copy of a live state, which trials with an equal initial state share.

    Raises:
        ConfigError: The state has no JSON form, or is over `MAX_STATE_BYTES`.
    """

    def __init__(self, live_state: object) -> None:
        self.data = convert_state(live_state)
        content = json.dumps(self.data, separators=(",", ":")).encode()
        require_state_size(len(content))
        self.blob = Blob.from_bytes(content)
        self._bool_trie = build_bool_trie(self.data)
        self._bool_levels = list(_flatten_trie(self.data, self._bool_trie))

    def iterate_changes(self, live_state: object) -> Iterator[StateChange]:
        trie = {} if self._has_same_bool_types(live_state) else self._bool_trie
        return iterate_changes(self.data, live_state, trie)

    def _has_same_bool_types(self, live_state: object) -> bool:
        """Check the whole trie in bulk, one level at a time."""
        nodes: list[Any] = [live_state]
        try:
            for types, parent_indexes, keys in self._bool_levels:
                if list(map(type, nodes)) != types:
                    return False
                nodes = list(
                    map(getitem, map(nodes.__getitem__, parent_indexes), keys, strict=True)
                )
        except LookupError:
            return False
        return True


def _flatten_trie(data: Any, trie: _BoolTrie) -> Iterator[tuple[list[type], list[int], list[Any]]]:
    """Yield each level's types, and the parent's index and the key of each node of the next."""
    level = [(data, trie)]
    while level:
        edges = [(index, key) for index, (_, branch) in enumerate(level) for key in branch]
        yield [type(node) for node, _ in level], [i for i, _ in edges], [key for _, key in edges]
        level = [(level[index][0][key], level[index][1][key]) for index, key in edges]


def require_state_size(byte_count: int) -> None:
    if byte_count > MAX_STATE_BYTES:
        raise ConfigError(
            f"The state has {byte_count:,} bytes of JSON, and the limit is {MAX_STATE_BYTES:,}. "
            "Give the environment a snapshot= that returns only what the checks need."
        )


def convert_state(value: object, path: _Path = ()) -> Any:
    """Return a deep copy of `value`, which is at `path` in the state, as JSON data."""
    value = _convert_shallowly(value, path)
    if type(value) is dict:
        return {
            key: item if type(item) in SCALAR_TYPES else convert_state(item, (*path, key))
            for key, item in value.items()
        }
    if type(value) is list:
        return [
            item if type(item) in SCALAR_TYPES else convert_state(item, (*path, index))
            for index, item in enumerate(value)
        ]
    return value


def build_bool_trie(data: Any) -> _BoolTrie:
    trie: _BoolTrie = {}
    if type(data) in (dict, list):
        for key, item in data.items() if type(data) is dict else enumerate(data):
            if type(item) in (dict, list):
                if branch := build_bool_trie(item):
                    trie[key] = branch
            elif item in (0, 1):
                trie[key] = {}
    return trie


def iterate_changes(
    before: Any, live: Any, bool_trie: _BoolTrie | None = None, path: _Path = ()
) -> Iterator[StateChange]:
    """Yield the differences of `live` from the JSON data `before`. Lists are compared by index.

    With the `bool_trie` of `before`, equal parts are skipped in bulk. An empty one may miss a
    change between `True` and 1. Without one, only identical parts are skipped.
    """
    live = _convert_shallowly(live, path)
    if type(before) is not type(live) or type(live) in SCALAR_TYPES:
        if not _is_same_scalar(before, live):
            yield StateChange(format_pointer(path), "changed", before, convert_state(live, path))
        return
    if before is live:
        return
    old, new = (v if type(v) is dict else dict(enumerate(v)) for v in (before, live))
    has_same_keys = len(new) == len(old) and list(new) == list(old)
    for key in _list_suspect_keys(old, new, bool_trie, has_same_keys):
        if key not in new:
            yield StateChange(format_pointer((*path, key)), "deleted", before=old[key])
        else:
            branch = None if bool_trie is None else bool_trie.get(key, {})
            yield from iterate_changes(old[key], new[key], branch, (*path, key))
    if not has_same_keys:
        for key in filterfalse(old.__contains__, new):
            added = convert_state(new[key], (*path, key))
            yield StateChange(format_pointer((*path, key)), "added", after=added)


def _list_suspect_keys(
    old: dict[Any, Any], new: dict[Any, Any], bool_trie: _BoolTrie | None, has_same_keys: bool
) -> list[Any]:
    """Return the keys of `old` whose values may differ in `new`. The comparisons run in C."""
    if len(old) <= _MAX_TABLE_COUNT and any(_is_table(item) for item in old.values()):
        return list(old)  # Comparing a table as a whole would only have to be repeated by row.
    new_items = new.values() if has_same_keys else map(new.get, old, repeat(DELETED))
    try:
        differs = list(
            map(is_not if bool_trie is None else ne, old.values(), new_items, strict=True)
        )
        suspects = list(compress(old, differs))
    except ValueError:  # An array's `!=` is not a bool.
        return list(old)
    if not bool_trie:
        return suspects
    keys = set(suspects)
    for key, branch in bool_trie.items():
        if key not in keys and not _has_same_types(old[key], new[key], branch):
            keys.add(key)
    return list(filter(keys.__contains__, old))


def _is_table(value: object) -> bool:
    return isinstance(value, (dict, list)) and len(value) > _MAX_TABLE_COUNT


def _has_same_types(before: Any, live: Any, trie: _BoolTrie) -> bool:
    if type(before) is not type(live):
        return False
    for key, branch in trie.items():
        if before[key] is not live[key] and not _has_same_types(before[key], live[key], branch):
            return False
    return True


def _is_same_scalar(before: object, after: object) -> bool:
    if isinstance(before, float) and isinstance(after, float) and math.isnan(before):
        return math.isnan(after)
    return before == after and isinstance(before, bool) == isinstance(after, bool)


def _convert_shallowly(value: Any, path: _Path) -> Any:
    """Return `value` as a scalar, a list or a dict with string keys. Items are not converted."""
    if len(path) >= MAX_DEPTH:
        raise ConfigError(
            f"The state is nested more than {MAX_DEPTH} levels deep, or contains itself, under "
            f"{format_pointer(path[:5])}. Give the environment a snapshot=."
        )
    if type(value) not in _JSON_TYPES:
        return _convert_shallowly(_unwrap_object(value, path), path)
    if type(value) is dict and not {str}.issuperset(map(type, value)):
        converted = {to_text(convert_state(key, path)): item for key, item in value.items()}
        if len(converted) < len(value):
            raise ConfigError(
                f"Two keys of the state at {format_pointer(path) or 'its root'} are equal as "
                "strings, such as 7 and '7'. Use one type of key."
            )
        return converted
    return value


def _unwrap_object(value: Any, path: _Path) -> object:
    if isinstance(value, Enum):
        return value.value
    for scalar_type, convert in _SCALAR_CONVERTERS:
        if isinstance(value, scalar_type):
            return convert(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, deque)):
        return list(value)
    if isinstance(value, (set, frozenset)):
        return sorted((convert_state(item, (*path, 0)) for item in value), key=repr)
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="backslashreplace")
    return _read_fields(value, path)


def _read_fields(value: Any, path: _Path) -> object:
    """Never fall back to a `repr`, which can stay the same while the object changes."""
    if not isinstance(value, _OPAQUE_TYPES):
        if hasattr(value, "__pydantic_serializer__"):
            return value.__pydantic_serializer__.to_python(
                value, by_alias=True, warnings=False, serialize_as_any=True
            )
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if attrs.has(type(value)):
            return attrs.asdict(value, recurse=False)
        if isinstance(value, sqlite3.Connection):
            return read_tables(value)
        if type(value).__module__ == "numpy":
            return value.tolist()
        try:
            return to_jsonable_python(value)
        except ValueError:
            if _has_only_attributes(value):
                return vars(value)
    raise ConfigError(
        f"The state has a {type(value).__name__} at {format_pointer(path) or 'its root'}, which "
        "has no JSON form. Give the environment a snapshot= that returns JSON data."
    )


def _has_only_attributes(value: object) -> bool:
    """Return whether `vars(value)` is the entire object: it has no slots and no C fields."""
    return hasattr(value, "__dict__") and (
        type(value).__basicsize__ == object.__basicsize__
        or type(value).__name__ == "SimpleNamespace"
    )


def read_tables(connection: sqlite3.Connection) -> dict[str, dict[str, object]]:
    """Return each table's rows by primary key, or by rowid if it has none.

    The values of a composite key are joined with commas. Blobs are written in hexadecimal.
    """
    cursor = connection.cursor()
    cursor.row_factory = None
    tables = {}
    names = cursor.execute(
        "SELECT name FROM pragma_table_list WHERE schema = 'main' "
        "AND type IN ('table', 'virtual') AND name NOT GLOB 'sqlite_*' ORDER BY name"
    ).fetchall()
    for (name,) in names:
        key_query = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
        keys = [_quote_name(key) for (key,) in cursor.execute(key_query, [name])] or ["_rowid_"]
        cursor.execute(f"SELECT {', '.join(keys)}, * FROM main.{_quote_name(name)}")
        columns = [column[0] for column in cursor.description[len(keys) :]]
        rows: dict[str, object] = {}
        for row in cursor:
            values = [value.hex() if isinstance(value, bytes) else value for value in row]
            key = base_key = ",".join(map(str, values[: len(keys)]))
            duplicate_count = 1
            while key in rows:  # SQLite allows NULL, and both 7 and '7', in a primary key.
                duplicate_count += 1
                key = f"{base_key}#{duplicate_count}"
            rows[key] = dict(zip(columns, values[len(keys) :], strict=True))
        tables[name] = rows
    return tables


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
