"""Conversion to JSON data. Evidence is JSON data, so stored and live trials grade alike."""

import json
from collections.abc import Mapping
from typing import Any

lazy import attrs
lazy from pydantic_core import to_jsonable_python

from evalkit._utils.errors import ConfigError

MAX_DEPTH = 100

SCALAR_TYPES: frozenset[type] = frozenset({str, int, float, bool, type(None)})


def to_json_value(value: object, depth: int = 0) -> Any:
    """Return a deep copy of dicts, lists and scalars. Other values take their JSON form.

    Raises:
        ConfigError: `value` is nested more than `MAX_DEPTH` levels deep, or contains itself.
    """
    if type(value) in SCALAR_TYPES:
        return value
    if depth >= MAX_DEPTH:
        raise ConfigError(
            f"A value is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    if isinstance(value, Mapping):
        return {_convert_key(key): to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json_value(item, depth + 1) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((to_json_value(item, depth + 1) for item in value), key=repr)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")

    return to_json_value(
        to_jsonable_python(value, by_alias=True, fallback=_convert_unknown_object), depth + 1
    )


def to_text(value: object) -> str:
    """Return a string unchanged, and any other value as JSON text."""
    return value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False)


def list_strings(value: object) -> list[str]:
    """Return every key and scalar of JSON data as a string."""
    if isinstance(value, dict):
        return [text for pair in value.items() for part in pair for text in list_strings(part)]
    if isinstance(value, list):
        return [text for item in value for text in list_strings(item)]
    return [] if value is None else [str(value)]


def count_characters(value: object) -> int:
    """Estimate the length of the JSON text of `value`, without serializing it."""
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(count_characters, value.values()))
    if isinstance(value, list):
        return sum(map(count_characters, value)) + 1
    return len(value) if isinstance(value, str) else 1


def _convert_key(key: object) -> str:
    return key if type(key) is str else to_text(to_json_value(key))


def _convert_unknown_object(value: object) -> object:
    if type(value).__module__ == "numpy":
        return value.tolist()  # type: ignore[attr-defined]
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else repr(value)  # type: ignore[arg-type]
