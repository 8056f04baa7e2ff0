"""Argument checks whose errors name the argument, the value received and the fix."""

import math
import reprlib
from collections.abc import Iterable
from importlib.util import find_spec
lazy import difflib

lazy from pydantic import ValidationError
lazy from pydantic_core import ErrorDetails

from evalkit._utils.errors import ConfigError

_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 80


def format_short_repr(value: object) -> str:
    """Return a truncated `repr` of `value`, for an error message."""
    return _short_repr.repr(value)


def format_validation_error(
    error: ValidationError, *, limit: int = 1, root: str = "", include_input: bool = False
) -> str:
    """Describe a pydantic error on one line, as in `items[0].name: Field required`.

    Args:
        error: The error to describe.
        limit: The maximum number of problems to list. They are separated by semicolons.
        root: The location of a problem that concerns the entire value.
        include_input: Whether to append the rejected value, as in `, got 'x'`.
    """
    details = error.errors(include_url=False)[:limit]
    return "; ".join(_format_error_detail(detail, root, include_input) for detail in details)


def _format_error_detail(detail: ErrorDetails, root: str, include_input: bool) -> str:
    path = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in detail["loc"])
    location = path.removeprefix(".") or root
    message = detail["msg"].removeprefix("Value error, ")
    if include_input and not detail["type"].startswith("missing"):
        message += f", got {format_short_repr(detail['input'])}"
    return f"{location}: {message}" if location else message


def require_type[T](argument: str, value: object, kind: type[T], hint: str = "") -> T:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOUaeiou" else "a"
        message = (
            f"{argument} must be {article} {kind.__name__}, not {format_short_repr(value)}. {hint}"
        )
        raise ConfigError(message.strip())
    return value


def require_text(argument: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(
            f"{argument} must be text that is not empty, not {format_short_repr(value)}."
        )
    return value


def require_callable(argument: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(f"{argument} must be a function, not {format_short_repr(value)}.")


def require_count(argument: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigError(
            f"{argument} must be a whole number of {minimum} or more, "
            f"not {format_short_repr(value)}."
        )
    return value


def require_positive(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ConfigError(f"{argument} must be a number above 0, not {format_short_repr(value)}.")
    return value


def require_fraction(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value <= 1:
        raise ConfigError(
            f"{argument} must be above 0 and at most 1 (0.85 for 85%), "
            f"not {format_short_repr(value)}."
        )
    return value


def parse_names(argument: str, names: str | Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. A string is one name, and a set is sorted."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return (require_text(argument, names),)
    parsed_names = [require_text(f"Each of {argument}", name) for name in names]
    return tuple(sorted(parsed_names) if isinstance(names, (set, frozenset)) else parsed_names)


def require_names(argument: str, names: str | Iterable[str]) -> tuple[str, ...]:
    parsed_names = parse_names(argument, names)
    if not parsed_names:
        raise ConfigError(f"{argument} is empty, so it would test nothing. Give at least one name.")
    return parsed_names


def format_suggestion(unknown: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest `known` name, or else lists some."""
    options = sorted(set(known))
    if matches := difflib.get_close_matches(unknown, options, n=1):
        return f"Did you mean {matches[0]!r}?"
    if not options:
        return "There are none."
    return f"Known: {', '.join(options[:10])}{', ...' if len(options) > 10 else ''}."


class MissingExtra(ConfigError, ImportError):
    """A feature needs a package that is not installed."""


def require_extra(extra: str, module: str, feature: str) -> None:
    """Raise `MissingExtra`, with the fix, unless the top-level `module` can be imported."""
    if find_spec(module) is None:
        raise MissingExtra(f"{feature} needs an extra: pip install 'typed-evalkit[{extra}]'")
