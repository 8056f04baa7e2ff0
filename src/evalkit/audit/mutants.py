"""Mutation testing of graders: which edits of a passing transcript they still pass."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.text import format_count
from evalkit.audit.edits import (
    Edit,
    Suggestion,
    iterate_harmful_edits,
    iterate_harmless_edits,
    suggest_state_checks,
)
from evalkit.audit.examples import find_blocking_check, try_grade
from evalkit.audit.result import EditKind, Finding, GraderStrength, Mutant
from evalkit.audit.transcripts import Corpus, Transcript
from evalkit.core.ids import GraderId
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Grade, Outcome
from evalkit.core.state import StateChange
from evalkit.grading.check import Check, has_outcome
from evalkit.grading.grader import Grader

_MAX_REFERENCE_TRANSCRIPTS = 100
_SPLIT_CAVEAT = "it fails another example or trial of this grader, so split the grader or relax it"
_CAPTURE_CAVEAT = "the reply must also report its calls, as in ek.Reply(text, tool_calls=[])"


def measure_graders(
    transcripts: Sequence[Transcript],
    examples: Sequence[Transcript],
    write_tools: Collection[str] | None,
) -> tuple[GraderStrength, ...]:
    """Mutate each of `transcripts`. A suggested check should also pass its grader's `examples`."""
    combined = list(dict.fromkeys([*examples, *transcripts]))
    corpus = Corpus(combined, write_tools)
    references: dict[Grader[Any], list[Transcript]] = {}
    for transcript in combined:
        references.setdefault(transcript.case.grader, []).append(transcript)
    tests: dict[GraderId, _StrengthTest] = {}
    for transcript in transcripts:
        grader = transcript.case.grader
        if grader.id not in tests:
            tests[grader.id] = _StrengthTest(grader, corpus)
        tests[grader.id].mutate(transcript, references[grader][:_MAX_REFERENCE_TRANSCRIPTS])
    return tuple(test.summarize() for test in tests.values() if test.transcript_count)


def find_weak_graders(strengths: Sequence[GraderStrength], minimum: float) -> Iterator[Finding]:
    """Yield a finding for each mutant that lowers the score of a grader below `minimum`."""
    for strength in strengths:
        if strength.score is None or strength.score >= minimum:
            continue
        for mutant in strength.scored_mutants:
            verb = "leaves to its judge" if mutant.left_to_judge else "passes"
            problem = (
                f"{strength.grader} {verb} the mutant: {mutant.edit}. It kills "
                f"{len(strength.killed_kinds)} of {format_count(len(strength.kinds), 'kind')} of "
                f"mutant, which is below min_mutation_score={minimum:g}."
            )
            kind = "surviving-mutant"
            yield Finding("falsify", kind, strength.grader, strength.origin, problem, mutant.fix)


class _StrengthTest:
    """Collects the results for one grader, or for the graders of one table's rows."""

    def __init__(self, grader: Grader[Any], corpus: Corpus) -> None:
        self._grader, self._corpus = grader, corpus
        self.transcript_count = self._mutant_count = 0
        self._is_killed: dict[EditKind, bool] = {}
        self._unkilled: dict[str, Mutant] = {}
        self._brittle: dict[tuple[EditKind, str], Mutant] = {}
        self._passes_references: dict[tuple[Grader[Any], str], bool] = {}

    def summarize(self) -> GraderStrength:
        return GraderStrength(
            str(self._grader.id),
            self._grader.origin,
            self._mutant_count,
            tuple(self._is_killed),
            tuple(kind for kind, is_killed in self._is_killed.items() if is_killed),
            tuple(self._unkilled.values()),
            tuple(self._brittle.values()),
        )

    def mutate(self, transcript: Transcript, references: Sequence[Transcript]) -> None:
        grader = quick_grader = transcript.case.grader
        if _find_killer(try_grade(grader, transcript.ledger)):
            return  # A stored trial need not pass the current grader.
        self.transcript_count += 1
        # A command reads only the state, so it need not run again while that is unchanged.
        if any(check.check_type.is_blocking for check in grader.checks):
            checks = tuple(check for check in grader.checks if not check.check_type.is_blocking)
            quick_grader = attrs.evolve(grader, checks=checks)
        for edit in self._iterate_effective_edits(transcript):
            has_same_state = edit.ledger.events is transcript.ledger.events
            grade = try_grade(quick_grader if has_same_state else grader, edit.ledger)
            self._mutant_count += 1
            if _find_killer(grade):
                self._is_killed.setdefault(edit.kind, True)
            else:
                assert isinstance(grade, Grade)
                self._record_unkilled(transcript, references, edit, grade)
        for edit in iterate_harmless_edits(transcript, self._corpus):
            self._mutant_count += 1
            if killer := _find_killer(try_grade(quick_grader, edit.ledger)):
                mutant = _create_mutant(transcript, edit, killed_by=killer)
                self._brittle.setdefault((edit.kind, killer), mutant)

    def _iterate_effective_edits(self, transcript: Transcript) -> Iterator[Edit]:
        """Yield the harmful edits, each with the state that its calls leave."""
        environment = transcript.case.environment
        tools = environment.compiled_tools if environment and transcript.state else {}
        for edit in iterate_harmful_edits(transcript, self._corpus):
            if edit.tool not in tools or not self._corpus.is_write(edit.tool):
                yield edit
                continue
            original = transcript.replayed_changes
            if original is None or (changes := transcript.replay_calls(edit.ledger)) is None:
                continue
            if _list_effects(changes) != _list_effects(original):
                yield edit._replace(
                    ledger=transcript.replace_call_changes(edit.ledger, changes),
                    suggestions=[*suggest_state_checks(transcript)[:1], *edit.suggestions],
                )
            # An idempotent or rejected write is equivalent to the original. A call whose effects
            # are outside the state is not.
            elif edit.tool not in self._corpus.observed_writes:
                yield edit

    def _record_unkilled(
        self, transcript: Transcript, references: Sequence[Transcript], edit: Edit, grade: Grade
    ) -> None:
        if (mutant := self._unkilled.get(edit.description)) is None:
            suggestion, caveat = self._select_suggestion(transcript, references, edit)
            mutant = self._unkilled[edit.description] = _create_mutant(
                transcript,
                edit,
                check=repr(suggestion) if suggestion else None,
                caveat=caveat,
                needs_judge=bool(suggestion and suggestion.needs_judge),
                left_to_judge=any(r.awaits_judge and not r.advisory for r in grade.checks),
            )
        if mutant.is_scored:
            self._is_killed[edit.kind] = False

    def _select_suggestion(
        self, transcript: Transcript, references: Sequence[Transcript], edit: Edit
    ) -> tuple[Suggestion | None, str | None]:
        """Return a check that is verified to pass `transcript` and fail `edit`, and its caveat."""
        grader, fallback = transcript.case.grader, None

        def is_passed(check: Check[Any], ledger: Ledger) -> bool:
            return has_outcome(check, Outcome.PASSED, ledger, grader.build_evidence)

        for suggestion in edit.suggestions:
            if suggestion.needs_judge:
                return suggestion, None
            try:
                check = suggestion.build_check()
            except ConfigError:  # The constructor rejects the transcript's value.
                continue
            is_killed = has_outcome(check, Outcome.FAILED, edit.ledger, grader.build_evidence)
            if not is_killed or not is_passed(check, transcript.ledger):
                continue
            # A check on a generated id or a timestamp would not pass a second execution.
            if (changes := transcript.replayed_changes) is not None and not is_passed(
                check, transcript.replace_call_changes(transcript.ledger, changes)
            ):
                continue
            others = [other for other in references if other is not transcript]
            if (key := (grader, repr(suggestion))) not in self._passes_references:
                self._passes_references[key] = all(is_passed(check, o.ledger) for o in others)
            if self._passes_references[key]:
                recorded = (item.recorded_ledger for item in (transcript, *others))
                is_captured = not edit.tool or all(is_passed(check, each) for each in recorded)
                return suggestion, None if is_captured else _CAPTURE_CAVEAT
            fallback = fallback or suggestion
        return fallback, _SPLIT_CAVEAT if fallback else None


def _find_killer(grade: Grade | GradingRefused) -> str | None:
    """Return what prevents a pass without a judge: a check's name, or a grading error."""
    if isinstance(grade, GradingRefused):
        return grade.detail
    blocker = find_blocking_check(grade)
    return blocker.name if blocker else None


def _create_mutant(transcript: Transcript, edit: Edit, **fields: Any) -> Mutant:
    case = transcript.case
    return Mutant(
        str(case.grader.id),
        case.id.key,
        transcript.source,
        transcript.origin,
        edit.kind,
        edit.description,
        edit.ledger,
        **fields,
    )


def _list_effects(changes: Sequence[StateChange]) -> dict[str, object]:
    return {change.path: (change.kind, change.after) for change in changes}
