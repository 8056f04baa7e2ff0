"""Drafts of cases: the interface of their sources, and their validation.

Validation never depends on how an agent performs on a draft.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple, Protocol

from pydantic import ValidationError
from rapidfuzz import fuzz, process

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets
from evalkit._utils.validation import format_validation_error
from evalkit.audit.falsify import falsify_case
from evalkit.core.ids import Origin
from evalkit.harden.case_file import AnswerData, CaseEntry, GradingData
from evalkit.harden.coverage import Coverage
from evalkit.harden.episode_text import get_setup_and_text
from evalkit.harden.forged_cases import build_case, compute_text_digest, create_case_name
from evalkit.results.trial import Trial
from evalkit.suites.case import Case


class Parent(NamedTuple):
    """A case from which others may be derived, and the text that is rewritten."""

    case: Case[Any]
    text: str


@frozen
class GenerationRequest:
    """A request for `case_count` cases for one blind spot."""

    blind_spot: Coverage
    case_count: int
    parents: Sequence[Parent]
    cases: Sequence[Case[Any]]
    failures: Sequence[Trial]
    advice: str | None
    random: Random
    makes_no_calls: Callable[[Case[Any]], bool]


@frozen
class Draft:
    """A candidate case. Without `grading`, it has its parent's expected answer.

    A model-written draft is a duplicate if it is merely similar to another case. Transformed texts
    and seeds may be similar by design. `failing` is the reply of an agent with the flaw, if known.
    """

    parent: Parent
    author: str
    prompt: str
    setup: str | None = None
    grading: GradingData | None = None
    is_model_written: bool = False
    failing: AnswerData | None = None


class GenerationFailure(NamedTuple):
    """An attempt that produced no draft."""

    author: str
    problem: str


class DraftSource(Protocol):
    seed_key: ClassVar[str]
    """Part of the random seed. Changing it changes the cases that a user's `seed` forges."""

    async def __call__(self, request: GenerationRequest) -> Iterable[Draft | GenerationFailure]:
        """Return drafts, which are consumed only until enough of them are accepted."""


MIN_DUPLICATE_SIMILARITY = 90


class DropKind(StrEnum):
    """The reason why a draft was rejected."""

    INVALID = "invalid"
    DUPLICATE = "duplicate"
    UNFALSIFIABLE = "unfalsifiable"


@frozen
class Drop:
    """A rejected draft.

    Attributes:
        kind: The category of the reason.
        dimension: The name of the dimension that it was generated for.
        author: The transformation, seed or model that produced it.
        problem: The reason, in detail.
    """

    kind: DropKind
    dimension: str
    author: str
    problem: str


class AcceptedCase(NamedTuple):
    entry: CaseEntry
    case: Case[Any]


class DraftValidator:
    """Accept or reject drafts. `used_names` are all names that the file has ever had."""

    def __init__(
        self, cases: Sequence[Case[Any]], used_names: Iterable[str], path: Path, secrets: Secrets
    ) -> None:
        self._used_names = {*used_names, *(case.id.key for case in cases)}
        self._origin, self._secrets = Origin(str(path), 1), secrets
        self._names_by_text = {
            _join_texts(*get_setup_and_text(case.episode)): case.id.key for case in cases
        }

    def validate_draft(
        self, draft: Draft | GenerationFailure, dimension: str, round: int
    ) -> AcceptedCase | Drop:
        if isinstance(draft, GenerationFailure):
            problem = draft.problem
        else:
            try:
                entry = _create_entry(draft, dimension, round)
            except ValidationError as error:
                problem = format_validation_error(error)
            else:
                return self.validate_entry(entry, draft.parent.case, draft.is_model_written)
        return Drop(DropKind.INVALID, dimension, draft.author, self._secrets.redact(problem))

    def validate_entry(
        self, entry: CaseEntry, parent: Case[Any], is_model_written: bool = False
    ) -> AcceptedCase | Drop:
        def create_drop(kind: DropKind, problem: str) -> Drop:
            return Drop(kind, entry.dimension, entry.author, self._secrets.redact(problem))

        try:
            case = build_case(entry, {parent.id.key: parent}, self._origin)
        except ConfigError as error:
            return create_drop(DropKind.INVALID, str(error))
        if self._secrets.scrub(serialized := entry.model_dump(mode="json")) != serialized:
            return create_drop(DropKind.INVALID, "it would put a secret into the file")
        # Situations may share their text, and differ in their faults or their world.
        text = _join_texts(entry.setup, entry.prompt) or entry.name
        if duplicate_name := self._find_duplicate(entry.name, text, is_fuzzy=is_model_written):
            return create_drop(DropKind.DUPLICATE, f"it repeats {duplicate_name}")
        if problem := _find_new_audit_problem(case, parent if entry.parent_digest else None):
            return create_drop(DropKind.UNFALSIFIABLE, problem)
        self._used_names.add(entry.name)
        self._names_by_text[text] = entry.name
        return AcceptedCase(entry, case)

    def _find_duplicate(self, name: str, text: str, *, is_fuzzy: bool) -> str | None:
        if name in self._used_names:
            return name
        if not is_fuzzy:
            return self._names_by_text.get(text)
        match = process.extractOne(
            text,
            self._names_by_text.keys(),
            scorer=fuzz.ratio,
            processor=str.casefold,
            score_cutoff=MIN_DUPLICATE_SIMILARITY,
        )
        return None if match is None else self._names_by_text[match[0]]


def _find_new_audit_problem(case: Case[Any], parent: Case[Any] | None) -> str | None:
    """Return a problem that `evalkit check` reports for `case` but not for `parent`."""
    if not (findings := falsify_case(case)):
        return None
    parent_kinds = {finding.kind for finding in falsify_case(parent)} if parent else set()
    problem = next(
        (finding.problem for finding in findings if finding.kind not in parent_kinds), None
    )
    return problem and problem.replace(str(case.grader.id), "its grader")


def _join_texts(setup: str | None, text: str | None) -> str:
    return "\n".join(filter(None, (setup, text)))


def _create_entry(draft: Draft, dimension: str, round: int) -> CaseEntry:
    parent = draft.parent.case.id.key
    return CaseEntry(
        name=create_case_name(dimension, (parent, draft.setup, draft.prompt)),
        dimension=dimension,
        round=round,
        parent=parent,
        author=draft.author,
        setup=draft.setup,
        prompt=draft.prompt,
        parent_digest=compute_text_digest(draft.parent.text) if draft.grading is None else None,
        grading=draft.grading,
        derived=draft.failing is not None,
        failing=draft.failing,
    )
