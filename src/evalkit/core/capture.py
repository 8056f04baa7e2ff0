"""The completeness of evidence, and detection of a predicate's reads of incomplete evidence."""

from contextvars import ContextVar
from enum import StrEnum
from typing import Literal

import attrs

from evalkit._utils.errors import ConfigError, EvalkitError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, require_text

# Set while a predicate runs. `not reply.tool_calls` is also true if calls were not captured,
# so the read itself has to be recorded.
uncaptured_reads: ContextVar[list[str] | None] = ContextVar("uncaptured_reads", default=None)

TOOL_CALLS = "tool calls were not captured; return ek.Reply(text, tool_calls=[...])"
DELEGATIONS = "delegations were not captured; return ek.Reply(text, delegations=[...])"
TRUNCATED = "the reply was truncated by the model's token limit"
USAGE = "usage was not captured; return ek.Reply(text, usage=ek.Usage(...))"


class EvidenceKind(StrEnum):
    """A part of a reply that can be complete, partial or absent.

    `TOOL_ERRORS` is partial if a call that is reported as executed may have failed.
    """

    TEXT = "text"
    TOOL_CALLS = "tool_calls"
    DELEGATIONS = "delegations"
    USAGE = "usage"
    TOOL_ERRORS = "tool_errors"


def _convert_kind(
    value: EvidenceKind | Literal["text", "tool_calls", "delegations", "usage", "tool_errors"],
) -> EvidenceKind:
    try:
        return EvidenceKind(value)
    except ValueError:
        kinds = ", ".join(EvidenceKind)
        raise ConfigError(
            f"Gap.kind must be one of {kinds}, not {format_short_repr(value)}."
        ) from None


@frozen
class Gap:
    """Marks one part of a reply as partial: a lower bound on what happened.

    Args:
        kind: The part that may be incomplete.
        reason: Why, as it is to appear in the detail of an undecided check.
    """

    kind: EvidenceKind = attrs.field(converter=_convert_kind)
    reason: str

    def __attrs_post_init__(self) -> None:
        require_text("Gap.reason", self.reason)


class NotCaptured(EvalkitError):
    """The requested evidence is partial or absent, so the check that read it is undecided."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        record_uncaptured_read(reason)


def record_uncaptured_read(reason: str) -> None:
    """Add `reason` to `uncaptured_reads`, if a predicate is running."""
    reads = uncaptured_reads.get()
    if reads is not None:
        reads.append(reason)
