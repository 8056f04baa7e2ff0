"""The file of forged cases and its schema.

The file belongs to the user: evalkit only appends cases to it, and never executes its content.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from evalkit._utils.atomic_write import write_text_atomically
from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, format_validation_error
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ToolCall
from evalkit.datasets.json_values import JsonProblem, decode_all
from evalkit.grading.check import Check
from evalkit.grading.checks.custom import requires_judgment
from evalkit.grading.checks.messages import omits
from evalkit.grading.checks.structure import output_matches
from evalkit.grading.checks.text import at_most_words, contains, exact_final_text
from evalkit.grading.checks.tools import calls_tool, never_calls
from evalkit.harden.schema_types import FrozenModel, Text
from evalkit.harden.situations.data import Situation

MODEL_AUTHOR_PREFIX = "model-labelled: "  # Starts the `author` of a model-written case.


CheckKind = Literal[
    "contains",
    "omits",
    "exact_final_text",
    "at_most_words",
    "output_matches",
    "calls_tool",
    "never_calls",
    "requires_judgment",
]

_CHECK_BUILDERS: dict[CheckKind, Callable[[Any], Check[Any]]] = {
    "contains": contains,
    "omits": omits,
    "exact_final_text": exact_final_text,
    "at_most_words": at_most_words,
    "output_matches": output_matches,
    "calls_tool": calls_tool,
    "never_calls": never_calls,
    "requires_judgment": lambda criterion: requires_judgment(criterion, criterion),
}


class CheckData(FrozenModel, frozen=True):
    kind: CheckKind
    value: JsonValue

    def to_check(self) -> Check[Any]:
        return _CHECK_BUILDERS[self.kind](self.value)


class AnswerData(FrozenModel, frozen=True):
    """An example reply. `tools` are the names of the tools that it calls."""

    text: str = ""
    output: dict[str, JsonValue] | None = None
    tools: tuple[str, ...] = ()

    def to_reply(self) -> Reply:
        return Reply(self.text, output=self.output, tool_calls=[*map(ToolCall, self.tools)])


class GradingData(FrozenModel, frozen=True):
    """The expected behaviour, checks and examples of a case that has its own grader."""

    expected: Text
    checks: Annotated[tuple[CheckData, ...], Field(min_length=1, max_length=20)]
    passing: AnswerData
    failing: AnswerData


class CaseEntry(FrozenModel, frozen=True):
    """One stored forged case.

    With `grading` or `situation`, it inherits only the parent's input type, world and options.
    Otherwise it shares the parent's grader, and `parent_digest` is the digest of the parent's text
    at the time when the expected answer was known to apply to both.

    `derived` says that a built-in source made it, and so knows what a flawed agent would do: the
    situation's `wrong_writes`, or else the reply `failing`.
    """

    name: Text
    version: Annotated[int, Field(ge=1)] = 1
    dimension: Text
    round: Annotated[int, Field(ge=0)]
    parent: Text
    author: Text
    setup: Text | None = None
    prompt: Text | None = None
    parent_digest: str | None = None
    grading: GradingData | None = None
    derived: bool = False
    failing: AnswerData | None = None
    situation: Situation | None = None

    @model_validator(mode="after")
    def _require_input_and_label(self) -> Self:
        if (self.prompt is None) == (self.situation is None):
            raise ValueError("it needs either a prompt or a situation")
        if self.prompt is not None and self.parent_digest is None and self.grading is None:
            raise ValueError("it needs either grading or parent_digest")
        return self


FORMAT = 2
MAX_FILE_MIB = 64

_NAME_PATTERN = re.compile(r'"name"\s*:\s*"([^"]*)"')


class _FileSchema(FrozenModel, frozen=True):
    format: int
    cases: tuple[dict[str, Any], ...] = ()
    # Every name ever written, so that a case that the user deleted is not forged again.
    forged_so_far: tuple[str, ...] = ()


class CaseFile(NamedTuple):
    """The file's entries, every name that it has ever had, and each entry's line number."""

    entries: tuple[CaseEntry, ...]
    used_names: frozenset[str]
    line_numbers: dict[str, int]


def read_case_file(path: Path) -> CaseFile:
    """Read and validate the file. A missing or empty file has no entries."""
    text = _read_text(path)
    document = _parse_document(path, text)
    entries = []
    for number, raw_entry in enumerate(document.cases, 1):
        try:
            entries.append(CaseEntry.model_validate(raw_entry))
        except ValidationError as error:
            raise ConfigError(
                f"Case {number} ({format_short_repr(raw_entry.get('name'))}) in {path} "
                "is not valid "
                f"({format_validation_error(error)}). Correct it, or delete it."
            ) from None
    numbered_lines = enumerate(text.split("\n"), 1)
    line_numbers = {
        match[1]: number for number, line in numbered_lines if (match := _NAME_PATTERN.search(line))
    }
    used_names = frozenset(document.forged_so_far).union(entry.name for entry in entries)
    return CaseFile(tuple(entries), used_names, line_numbers)


def append_entries(path: Path, entries: Sequence[CaseEntry]) -> None:
    """Append `entries`. The file is read again, since the user may have edited it."""
    document = _parse_document(path, _read_text(path))
    used_names = {
        *document.forged_so_far,
        *(str(raw_entry.get("name")) for raw_entry in document.cases),
    }
    new_entries = [entry for entry in entries if entry.name not in used_names]
    content = {
        "format": FORMAT,
        "cases": [*document.cases, *map(_serialize_entry, new_entries)],
        "forged_so_far": sorted(used_names.union(entry.name for entry in new_entries)),
    }
    write_text_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def _serialize_entry(entry: CaseEntry) -> dict[str, Any]:
    # The version is always written, since the user increments it after an edit.
    return {"name": entry.name, "version": entry.version} | entry.model_dump(
        mode="json", exclude_defaults=True
    )


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_MIB * 2**20:
            raise ConfigError(f"{path} is larger than the limit of {MAX_FILE_MIB} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not in UTF-8, as JSON must be. Convert it.") from None


def _parse_document(path: Path, text: str) -> _FileSchema:
    if not (content := text.strip()):
        return _FileSchema(format=FORMAT)
    try:
        value = decode_all(content)
    except JsonProblem as problem:
        line = text.count("\n", 0, text.index(content[0]) + problem.index) + 1
        raise ConfigError(f"{path}:{line} is not valid JSON: {problem.cause}.") from None
    if (
        isinstance(value, dict)
        and isinstance(value.get("format"), int)
        and value["format"] > FORMAT
    ):
        raise ConfigError(f"{path} has format {value['format']}, which needs a newer evalkit.")
    try:
        return _FileSchema.model_validate(value)
    except ValidationError as error:
        raise ConfigError(
            f"{path} is not a file of forged cases ({format_validation_error(error)}). "
            "Correct it, or name "
            "another file."
        ) from None
