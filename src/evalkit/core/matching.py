"""Matching JSON values against expected literals, patterns, types and predicates."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

lazy from pydantic import ConfigDict, TypeAdapter

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr
from evalkit.core.predicates import PredicateReturn, call_function, parse_predicate_result

# Naming the callable lets a type checker accept a lambda as a value.
type Subset = Mapping[str, Callable[[Any], PredicateReturn] | object]

_JSON_SCALARS = (str, int, float, bool, type(None))


@frozen
class Expected:
    """An expected structure.

    `plain` has each literal in its JSON form, for names and fingerprints. `typed` keeps scalars
    such as a `Decimal` or a `datetime`, whose JSON form is not unique.
    """

    plain: dict[str, Any]
    typed: dict[str, Any]

    def find_mismatch(self, actual: object, *, lenient: bool = False) -> str | None:
        """Return where `actual` departs from the structure, or `None` if it matches.

        A dict may have more keys, unless the expected one is empty. A list must match item by
        item. `lenient` is for checks that forbid, from which neither extra list items nor a type
        that a tool would convert, such as `"7"` for 7, may hide a value.
        """
        return _find_mismatch(self.typed, actual, lenient, "")


def parse_expected(parameter: str, value: object) -> Expected:
    """Validate the expected structure that the user passed as `parameter`."""
    plain = _convert_literals(value, to_json_value)
    if not isinstance(plain, dict):
        raise ConfigError(
            f"{parameter} must be a dict of expected values, not {format_short_repr(value)}."
        )
    if not plain:
        raise ConfigError(f"{parameter} is empty, so anything would match. Fill it in or omit it.")
    return Expected(plain, _convert_literals(value, _keep_scalar))


def _convert_literals(value: object, convert: Callable[[object], object]) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_literals(item, convert) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_convert_literals(item, convert) for item in value]
    return value if isinstance(value, re.Pattern) or callable(value) else convert(value)


def _keep_scalar(value: object) -> object:
    plain = to_json_value(value)
    return value if isinstance(plain, str) and not isinstance(value, (str, bytes)) else plain


def _find_mismatch(expected: Any, actual: Any, lenient: bool, path: str) -> str | None:
    if lenient and isinstance(expected, (dict, list)) and isinstance(actual, str):
        actual = _parse_json_or_keep(actual)
    if expected and isinstance(expected, dict) and isinstance(actual, dict):
        for key, item in expected.items():
            item_path = f"{path}.{key}" if path else key
            if key not in actual:
                return f"{item_path} is missing"
            if mismatch := _find_mismatch(item, actual[key], lenient, item_path):
                return mismatch
        return None
    explanation = ""
    if callable(expected) and not isinstance(expected, type):
        if result := parse_predicate_result(call_function(expected, actual)):
            return None
        explanation = result.detail and f" ({truncate_text(result.detail, 200)})"
    elif _is_match(expected, actual, lenient):
        return None
    description = format_stable_repr(_convert_literals(expected, to_json_value))
    seen = f"{truncate_text(repr(actual), 200)}{explanation}"
    return f"{path or 'the value'}: expected {description}, saw {seen}"


def _is_match(expected: Any, actual: Any, lenient: bool) -> bool:
    def is_item_match(expected_item: object, item: object) -> bool:
        return _find_mismatch(expected_item, item, lenient, "") is None

    if isinstance(expected, type):
        return type(actual) is expected or (expected is float and type(actual) is int)
    if isinstance(expected, list):
        if lenient and expected:
            items = actual if isinstance(actual, list) else [actual]
            return has_complete_matching(expected, items, is_item_match)
        is_same_length = isinstance(actual, list) and len(actual) == len(expected)
        return is_same_length and all(map(is_item_match, expected, actual, strict=False))
    if lenient and isinstance(actual, list):
        return any(is_item_match(expected, item) for item in actual)
    if isinstance(expected, re.Pattern):
        is_text = isinstance(actual, str) or (lenient and isinstance(actual, (int, float)))
        return is_text and expected.search(to_text(actual)) is not None
    return _is_equal(expected, actual, lenient)


def _is_equal(expected: Any, actual: Any, lenient: bool) -> bool:
    if to_json_value(expected) == actual and isinstance(expected, bool) == isinstance(actual, bool):
        return True
    if isinstance(expected, dict) or type(expected) is type(actual) or None in (expected, actual):
        return False
    if not lenient and isinstance(expected, _JSON_SCALARS):
        return False
    if isinstance(expected, str):
        expected, actual = actual, expected
    try:
        return bool(_get_validator(type(expected))([actual]) == [expected])  # type: ignore[arg-type]
    except ValueError, TypeError, ArithmeticError:  # `actual` is no value of that type.
        return False


@cache
def _get_validator(value_type: type) -> Callable[[object], object]:
    # In a list, because pydantic refuses `config` for a class that has its own.
    config = ConfigDict(arbitrary_types_allowed=True)
    return TypeAdapter(list[value_type], config=config).validate_python  # type: ignore[valid-type]


def _parse_json_or_keep(text: str) -> object:
    try:
        return to_json_value(json.loads(text)) if text.lstrip().startswith(("{", "[")) else text
    except ValueError, RecursionError, ConfigError:
        return text


def has_complete_matching[A, B](
    expected: Sequence[A], actual: Sequence[B], is_match: Callable[[A, B], bool]
) -> bool:
    """Whether each expected item can be paired with an actual item of its own.

    This is bipartite matching by augmenting paths.
    """
    candidates = [[j for j, b in enumerate(actual) if is_match(a, b)] for a in expected]
    owners: dict[int, int] = {}

    def assign(index: int, visited: set[int]) -> bool:
        for candidate in candidates[index]:
            if candidate not in visited:
                visited.add(candidate)
                if candidate not in owners or assign(owners[candidate], visited):
                    owners[candidate] = index
                    return True
        return False

    return all(assign(index, set()) for index in range(len(expected)))


def format_stable_repr(value: object) -> str:
    """Return a repr that is equal in every process: a function appears by name, not address."""
    if isinstance(value, dict):
        pairs = sorted(f"{key!r}: {format_stable_repr(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_stable_repr, value))}]"
    if hasattr(type(value), "check_type"):  # A `Check`, whose class is in a higher layer.
        return str(value.name)  # type: ignore[attr-defined]
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return truncate_text(repr(value), 200)
