"""Construction of forged cases from their stored entries, and their registration in a suite."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_suggestion
from evalkit.core.ids import CaseId, Description, GraderId, Origin
from evalkit.core.outcomes import Outcome
from evalkit.episodes.episode import Episode, direct_episode
from evalkit.fingerprints.digest import digest_text
from evalkit.grading.grader import Example, Grader, one_response_grader, output_grader
from evalkit.harden.case_file import (
    MODEL_AUTHOR_PREFIX,
    CaseEntry,
    CaseFile,
    GradingData,
    read_case_file,
)
from evalkit.harden.episode_text import get_episode_text, replace_episode_text
from evalkit.harden.situations import cases as situation_cases
from evalkit.harden.situations.data import Situation
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import Suite, to_suite

FORGED_TAG = "forged"
MODEL_TAG = "model-written"
RECORDED_TAG = "recorded"


@frozen(eq=False, repr=False)
class ForgedCase(Case[Any]):
    """A case that was built from `entry`."""

    entry: CaseEntry = attrs.field(kw_only=True)


def is_recorded(case: Case[Any]) -> bool:
    """Return whether `case` only pins what the target once did."""
    situation = case.entry.situation if isinstance(case, ForgedCase) else None
    return situation is not None and situation.recorded


class HardenedSuite(Suite):
    """A `base` suite and the `forged` cases that are stored in the file at `path`."""

    __slots__ = ("base", "forged", "path")

    def __init__(self, base: Suite, path: Path) -> None:
        self.base, self.path = base, path
        self.forged = build_forged_cases(read_case_file(path), path, base.cases)
        super().__init__(base.name, [base, *self.forged])


def with_forged(suite: Member, path: str | os.PathLike[str]) -> Suite:
    """Add the cases that `harden` has forged to a suite.

    Args:
        suite: The suite that contains the parents of the forged cases.
        path: The file of forged cases. It may be empty but must exist, so that a wrong path cannot
            silently drop cases.

    Returns:
        A suite of the same name with the original and the forged cases.

    Raises:
        ConfigError: The file is missing or invalid, or a parent was removed or reworded.
    """
    file = Path(path).absolute()
    if not file.exists():
        raise ConfigError(
            f"There is no file of forged cases at {file}. Correct the path or, if nothing is "
            "forged yet, create an empty file there."
        )
    return HardenedSuite(to_suite(suite), file)


def build_forged_cases(
    case_file: CaseFile, path: Path, base_cases: Iterable[Case[Any]]
) -> list[Case[Any]]:
    parents = {case.id.key: case for case in base_cases}
    cases: list[Case[Any]] = []
    for entry in case_file.entries:
        origin = Origin(str(path), case_file.line_numbers.get(entry.name, 1))
        try:
            cases.append(build_case(entry, parents, origin))
        except ConfigError as error:
            raise ConfigError(f"{origin}: forged case {entry.name}: {error}") from error
    return cases


def compute_text_digest(text: str) -> str:
    return digest_text(text)[:8]


def create_case_name(dimension: str, identity: object) -> str:
    slug = "-".join(re.findall(r"\w+", dimension.lower())) or "case"
    return f"forged.{slug}.{compute_text_digest(repr(identity))}"


def build_case(entry: CaseEntry, parents: Mapping[str, Case[Any]], origin: Origin) -> ForgedCase:
    if (parent := parents.get(entry.parent)) is None:
        raise ConfigError(
            f"its parent {entry.parent} is not in the suite. "
            f"{format_suggestion(entry.parent, parents)} "
            "Correct the name, or delete the case."
        )
    if entry.situation is not None:
        fields = _build_situation_fields(entry, entry.situation, parent, origin)
    else:
        fields = _build_rewrite_fields(entry, entry.prompt or "", parent, origin)
    tags = {FORGED_TAG, MODEL_TAG} if entry.author.startswith(MODEL_AUTHOR_PREFIX) else {FORGED_TAG}
    if entry.situation is not None and entry.situation.recorded:
        tags.add(RECORDED_TAG)
    return ForgedCase(
        # The parent's episode or world is part of this case, so its version adds to this version.
        CaseId(entry.name, version=entry.version + parent.id.version - 1),
        fields["grader"].description,
        **fields,
        tags=parent.tags | tags,
        environment=parent.environment,
        timeout=parent.timeout,
        needs=parent.needs,
        opt_in=parent.opt_in,
        dimensions=entry.dimension,
        parent=entry.parent if entry.grading is None else None,
        origin=origin,
        module_file=None,
        entry=entry,
    )


def _build_situation_fields(
    entry: CaseEntry, situation: Situation, parent: Case[Any], origin: Origin
) -> dict[str, Any]:
    summary = f"Derived from {entry.parent}. {situation.change}"
    expected = situation.describe_expectation()
    description = Description(entry.name, f"Forged: {entry.dimension}", summary, expected)
    grader_id = GraderId(entry.name, version=entry.version)
    return {
        "episode": situation_cases.build_episode(situation, parent.episode),
        "grader": situation_cases.build_grader(situation, grader_id, description, origin),
        "world": situation_cases.build_world(situation, parent.world),
        "faults": situation_cases.build_faults(situation),
    }


def _build_rewrite_fields(
    entry: CaseEntry, prompt: str, parent: Case[Any], origin: Origin
) -> dict[str, Any]:
    if (parent_text := get_episode_text(parent.episode)) is None:
        raise ConfigError(f"its parent {entry.parent} has no text to rewrite. Delete the case.")
    episode, grader = parent.episode, parent.grader
    if entry.grading is not None:
        if episode.output is None:
            episode = direct_episode(prompt, sender=episode.sender)
        grader = _build_grader(entry, entry.grading, episode, origin)
    elif entry.parent_digest != compute_text_digest(parent_text):
        raise ConfigError(
            f"its parent {entry.parent} has been reworded, so their right answers may differ. "
            'If they do not, set "parent_digest": '
            f'"{compute_text_digest(parent_text)}". Else delete it.'
        )
    elif parent.id.row is not None:
        # A table's graders share one id and differ by row, which only a table may do.
        version = entry.version + grader.id.version - 1
        grader = attrs.evolve(grader, id=GraderId(entry.name, version=version))
    return {
        "episode": replace_episode_text(episode, prompt, entry.setup),
        "grader": grader,
        "world": parent.world,
        "faults": parent.faults if entry.grading is None else (),
    }


def _build_grader(
    entry: CaseEntry, grading: GradingData, episode: Episode[Any], origin: Origin
) -> Grader[Any]:
    id = GraderId(entry.name, version=entry.version)
    summary = f"A case of {entry.dimension}. Author: {entry.author}."
    description = Description(entry.name, f"Forged: {entry.dimension}", summary, grading.expected)
    checks = [data.to_check() for data in grading.checks]
    grader: Grader[Any]
    if episode.output is None:
        grader = one_response_grader(id, description, *checks)
    else:
        grader = output_grader(id, description, episode.output, *checks)
    return attrs.evolve(grader, examples=_build_examples(grader, grading), origin=origin)


def _build_examples(grader: Grader[Any], grading: GradingData) -> tuple[Example, Example]:
    """Return the entry's passing and failing examples, which `evalkit check` verifies."""
    judged = [check.name for check in grader.checks if check.uses_judge]
    passing = Example(grading.passing.to_reply(), judged=dict.fromkeys(judged, Outcome.PASSED))
    failing_reply = grading.failing.to_reply()
    try:
        failed_names = [
            c.name for c in grader.grade(failing_reply).checks if c.outcome is Outcome.FAILED
        ]
    except GradingRefused as error:
        raise ConfigError(f"its failing example cannot be graded: {error}") from None
    if failed_names or not judged:
        return passing, Example(failing_reply, expect=Outcome.FAILED, fails=failed_names)
    return passing, Example(failing_reply, judged=dict.fromkeys(judged, Outcome.FAILED))
