"""One JSON value, with no repeated key and within the limit on nesting."""

import json
from collections import Counter
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import MAX_DEPTH, to_json_value
from evalkit._utils.validation import format_short_repr

TOO_DEEP_MESSAGE = f"it is nested more than {MAX_DEPTH} levels deep"


class JsonProblem(Exception):
    """Invalid JSON, at the character offset `index`."""

    def __init__(self, cause: str, index: int) -> None:
        super().__init__(cause, index)
        self.cause = cause
        self.index = index


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise KeyError(key)
    return members


_decoder = json.JSONDecoder(object_pairs_hook=_reject_repeated_keys)
_text_decoder = json.JSONDecoder(parse_float=str, parse_int=str)


def decode_numbers_as_text(text: str, start: int) -> Any:
    """Return the value at `start`, which `decode_value` accepted, with numbers as text."""
    return _text_decoder.raw_decode(text, start)[0]


def decode_value(text: str, start: int) -> tuple[Any, int]:
    """Return the value at `start` and its end offset. A syntax error is a `JSONDecodeError`."""
    try:
        value, end = _decoder.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            to_json_value(value)
    except json.JSONDecodeError:
        raise
    except KeyError as error:
        raise JsonProblem(
            f"the key {format_short_repr(error.args[0])} is repeated", start
        ) from None
    except RecursionError, ConfigError:
        raise JsonProblem(TOO_DEEP_MESSAGE, start) from None
    except ValueError:
        raise JsonProblem("a number has too many digits", start) from None
    return value, end


def decode_all(text: str) -> Any:
    """Return the value that is all of `text`, or raise `JsonProblem`."""
    try:
        value, end = decode_value(text, 0)
    except json.JSONDecodeError as error:
        raise create_syntax_error(text, error.pos, error.msg) from None
    if end < len(text):
        raise JsonProblem("more follows the closing bracket", end)
    return value


def create_syntax_error(text: str, index: int, message: str) -> JsonProblem:
    """Describe a common mistake if there is one at `index`, or else use the parser's message."""
    next_characters = text[index : index + 2]
    if not next_characters:
        cause = "it ends too early, as if cut off"
    elif next_characters.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif next_characters[0] in "'\u201c\u201d":
        cause = "JSON takes only straight double quotes"
    elif next_characters[0] in "]}" and text[max(index - 200, 0) : index].rstrip().endswith(","):
        cause = "JSON allows no trailing comma"
    else:
        cause = message[0].lower() + message[1:].removesuffix(" at").removesuffix(" starting")
    return JsonProblem(cause, index)
