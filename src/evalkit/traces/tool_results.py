"""Classification of tool results whose format has no error flag."""

from collections.abc import Callable

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_text
from evalkit._utils.validation import format_short_repr
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.tool_calls import CallStatus, ToolCall

type ErrorPredicate = Callable[[str], object]

# What a reader raises for a value of an unexpected shape. `ConfigError` is a `ValueError`.
MALFORMED_ERRORS = (
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
    RecursionError,
)

NO_ERROR_FLAG = Gap(
    EvidenceKind.TOOL_ERRORS,
    "the recording does not flag failed tool calls; pass is_error= to load_traces, "
    "or --error-pattern to evalkit grade",
)


class PredicateError(ConfigError):
    """The user's `is_error` raised. Unlike an invalid record, this stops the load."""


def unwrap_text_blocks(content: object) -> object:
    """Return the text of a list of text blocks, and any other value unchanged."""
    if isinstance(content, list) and content and all(map(is_text_block, content)):
        return "".join(block["text"] for block in content)
    return content


def is_text_block(block: object) -> bool:
    return (
        isinstance(block, dict)
        and isinstance(block.get("text"), str)
        and block.keys() <= {"text", "type", "cache_control", "annotations", "citations"}
    )


def classify_result(call: ToolCall, is_error: ErrorPredicate | None) -> ToolCall:
    """Return `call`, with the status `failed` if `is_error` is true for its result's text."""
    if is_error is None or call.status is not CallStatus.EXECUTED:
        return call
    text = "" if call.result is None else to_text(unwrap_text_blocks(call.result))
    try:
        has_failed = is_error(text)
    except Exception as error:
        raise PredicateError(
            f"is_error raised {type(error).__name__}: {error} for {format_short_repr(text)}. "
            "It takes the text of a tool result, and returns a bool."
        ) from error
    return attrs.evolve(call, status=CallStatus.FAILED) if has_failed else call
