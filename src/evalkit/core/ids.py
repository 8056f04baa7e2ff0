"""Versioned identities of cases and graders."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_count,
    require_positive,
    require_text,
)

_is_name = re.compile(r"\w[\w.\-]*").fullmatch


def _validate_id(kind: str, name: object, version: object) -> None:
    if not isinstance(name, str) or not _is_name(name):
        raise ConfigError(
            f"{format_short_repr(name)} cannot name a {kind}. Use letters, digits, dots, dashes "
            "and underscores, as in 'support.no-promise', and give the version as version=1."
        )
    require_count("version", version)


@frozen
class CaseId:
    """A case's name and version.

    Attributes:
        name: Letters, digits, dots, dashes and underscores.
        version: An integer from 1. Increase it when the episode changes.
        row: The key of the row, in the cases of a `CaseTable`.

    Raises:
        ConfigError: `name` or `version` is invalid.
    """

    name: str
    version: int = attrs.field(kw_only=True)
    row: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _validate_id("case", self.name, self.version)

    @property
    def key(self) -> str:
        """The name and row, which identify the case across its versions."""
        return self.name if self.row is None else f"{self.name}[{self.row}]"

    def __str__(self) -> str:
        return f"{self.key}/v{self.version}"


def suggest_case(name: str, case_ids: Sequence[CaseId]) -> str:
    """Return a sentence that names the case or table row that `name` most likely means."""
    keys = [each.key for each in case_ids if each.row and each.row.casefold() == name.casefold()]
    if keys:
        return f"Did you mean {' or '.join(map(repr, keys[:3]))}?"
    return format_suggestion(name, {each.key if "[" in name else each.name for each in case_ids})


@frozen
class GraderId:
    """A grader's name and version.

    Attributes:
        name: Letters, digits, dots, dashes and underscores.
        version: An integer from 1. Increase it when the checks change.

    Raises:
        ConfigError: `name` or `version` is invalid.
    """

    name: str
    version: int = attrs.field(kw_only=True)

    def __attrs_post_init__(self) -> None:
        _validate_id("grader", self.name, self.version)

    def __str__(self) -> str:
        return f"{self.name}.grader/v{self.version}"


@frozen
class Description:
    """A description of one scenario, for readers. It does not affect grading.

    Attributes:
        scenario: The scenario's id. Cases may share a description, but two different descriptions
            may not share an id.
        name: A short title.
        summary: What happens.
        expected: What the agent should do.

    Raises:
        ConfigError: A field is not a non-empty string.
    """

    scenario: str
    name: str
    summary: str
    expected: str

    def __attrs_post_init__(self) -> None:
        require_text("A description's scenario", self.scenario)
        require_text("A description's name", self.name)
        require_text("A description's summary", self.summary)
        require_text("A description's expected", self.expected)


@frozen
class Dimension:
    """A way in which input can be difficult.

    Attributes:
        name: The dimension's name.
        weight: Its importance relative to other dimensions, above 0.
        summary: A description of it.

    Raises:
        ConfigError: `name` is empty, or `weight` is not above 0.
    """

    name: str
    weight: float = 1.0
    summary: str = ""

    def __attrs_post_init__(self) -> None:
        require_text("A dimension's name", self.name)
        require_positive("A dimension's weight", self.weight)


_INTERNAL_MODULES = ("evalkit.", "attr.")
_MAX_FRAME_COUNT = 5


class Origin(NamedTuple):
    """The source location of a definition."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_intern_origin = lru_cache(maxsize=256)(Origin)  # A loop defines many cases on one line.


def find_caller_origin() -> Origin:
    """Return the innermost location on the stack that is outside evalkit."""
    frame: FrameType = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
        frame = frame.f_back
    return _intern_origin(frame.f_code.co_filename, frame.f_lineno)


def find_calling_module_file() -> str | None:
    """Return the file whose top-level code is running, if it is within `_MAX_FRAME_COUNT`."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MAX_FRAME_COUNT):
        if frame is None or frame.f_code.co_name == "<module>":
            return frame.f_code.co_filename if frame else None
        frame = frame.f_back
    return None
