"""The falsification audit: every grader can be satisfied, and every check can fail."""

import heapq
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.text import format_count
from evalkit.audit.baseline_agents import IMPOSTORS, false_claim
from evalkit.audit.examples import (
    ExampleResult,
    find_blocking_check,
    find_pass_blocker,
    is_meant_to_pass,
    replay_example,
    try_grade,
)
from evalkit.audit.mutants import find_weak_graders, measure_graders
from evalkit.audit.result import Audit, Finding, GraderProof, Proof, format_names
from evalkit.audit.subjects import iterate_leaves
from evalkit.audit.transcripts import Transcript, read_passing_trials
from evalkit.core.ids import GraderId, Origin
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Grade, Outcome
from evalkit.core.replies import Reply
from evalkit.fingerprints.digest import digest_text
from evalkit.grading.check import Check
from evalkit.grading.grader import Example, Grader
from evalkit.results.observations import read_observations
from evalkit.results.run import Run
from evalkit.suites.case import Case
from evalkit.suites.replay import IdleAgent, create_idle_replayer, share_replay_scope
from evalkit.suites.suite import Suite

MAX_ROWS = 1_000
_MAX_REPLAYS = 2_000
_MAX_MUTATED_CASES = 20
_REQUIRING_CHECK = "a check that wants something, such as ek.contains or ek.calls_tool"
_STATE_CHECK = "a check that an idle agent fails, such as ek.changes_state or ek.calls_tool"
_FALSE_CLAIM = "false_claim"
_MAX_LISTED_IDLE_CASES = 50
_FIXES_BY_IMPOSTOR = {
    "silence": "ek.valid_messages()",
    "echo": "a check on something that the prompt does not hold",
    "refusal": _REQUIRING_CHECK,
    "filler": _REQUIRING_CHECK,
}

_get_strength = list(Proof).index
type _LocationKey = tuple[str, Origin, int]


def falsify_case(case: Case[Any]) -> tuple[Finding, ...]:
    """Return the findings for the grader of `case`, in that case's episode alone."""
    return tuple(GraderMutationTest(case.grader, [case]).findings)


@share_replay_scope()
def audit_graders(
    suite: Suite,
    *,
    allow_opt_in: bool = False,
    run: Run | None = None,
    min_mutation_score: float | None = None,
    write_tools: Collection[str] | None = None,
) -> Audit:
    """Test each grader. A table's graders count as one, with the weakest proof of any row."""
    notes: list[str] = []
    cases_by_grader: dict[GraderId, dict[Grader[Any], list[Case[Any]]]] = {}
    skipped_ids: list[str] = []
    unopened_ids: list[str] = []
    for leaf in iterate_leaves(suite):
        cases = _sample_rows(leaf.cases)
        if len(cases) < len(leaf.cases):
            notes.append(f"Of {leaf.id}, {len(cases):,} of {len(leaf.cases):,} rows were tried.")
        for case in cases:
            grader_cases = cases_by_grader.setdefault(case.grader.id, {}).setdefault(
                case.grader, []
            )
            # A script is the user's own code, and may have side effects.
            if case.opt_in and case.episode.kind == "scripted" and not allow_opt_in:
                skipped_ids.append(str(leaf.id))
            elif case.environment is not None and (
                (case.opt_in and not allow_opt_in) or not all(map(os.environ.get, case.needs))
            ):
                unopened_ids.append(str(leaf.id))
            else:
                grader_cases.append(case)
    if skipped_ids:
        names = format_names(dict.fromkeys(skipped_ids))
        notes.append(f"Opt-in scripts are played only with --allow-opt-in: {names}.")
    if unopened_ids:
        notes.append(
            "An environment is opened only if its case's needs= are set and, for an opt-in case, "
            f"with --allow-opt-in: {format_names(dict.fromkeys(unopened_ids))}."
        )

    findings: list[Finding] = []
    proofs: list[GraderProof] = []
    examples: list[Transcript] = []
    mutated: list[Transcript] = []
    for id, graders in cases_by_grader.items():
        tests = [GraderMutationTest(grader, cases) for grader, cases in graders.items() if cases]
        findings += _deduplicate_findings(tests)
        proofs.append(_summarize_tests(id, tests, next(iter(graders))))
        passing = [transcript for test in tests for transcript in test.passing_examples]
        examples += passing
        mutated += _sample_examples(passing)
        crashes = {name: detail for item in tests for name, detail in item.crashes.items()}
        if crashes:
            notes.append(
                f"{id} gives an error, not a failure, for {', '.join(crashes)}: "
                f"{next(iter(crashes.values()))}"
            )
    audit = Audit(
        {"falsify": format_count(len(cases_by_grader), "grader")},
        tuple(findings),
        tuple(notes),
        tuple(proofs),
        dimensions_covered=tuple(sorted({name for c in suite.cases for name in c.dimensions})),
    )
    stale_count = 0
    if run is not None:
        mutated, stale_count = read_passing_trials(run, suite)
    audit = attrs.evolve(audit, strengths=measure_graders(mutated, examples, write_tools))
    return _report_strengths(audit, run, stale_count, min_mutation_score)


def _report_strengths(
    audit: Audit, run: Run | None, stale_count: int, minimum: float | None
) -> Audit:
    """Add the findings of weak graders, and notes on what was not mutated."""
    if run is not None and not audit.strengths:
        raise ConfigError(
            f"No trial of run {run.id} passes the current graders, so there is nothing to mutate. "
            "Run the suite again, or omit --run."
        )
    notes = list(audit.notes)
    if stale_count:
        trials = format_count(stale_count, "passing trial")
        notes.append(f"Not mutated, because the case changed or was removed: {trials}.")
    measured = {strength.grader for strength in audit.strengths if strength.kinds}
    unmeasured = format_names(item.grader for item in audit.graders if item.grader not in measured)
    if unmeasured and (run is not None or minimum):
        source = "example" if run is None else "trial"
        notes.append(f"No mutant of a passing {source} was scored for {unmeasured}.")
    if minimum and not any("add_write" in strength.kinds for strength in audit.strengths):
        notes.append("No mutant adds a write. If the agent has one, name it with --write-tool.")
    findings = (*audit.findings, *find_weak_graders(audit.strengths, minimum or 0))
    return attrs.evolve(audit, findings=findings, notes=tuple(notes))


def _sample_examples(transcripts: Sequence[Transcript]) -> Iterator[Transcript]:
    """Yield each example of a grader in at most `_MAX_MUTATED_CASES` cases."""
    counts: Counter[tuple[Origin, int]] = Counter()
    ordinals: Counter[Case[Any]] = Counter()
    for transcript in transcripts:
        ordinals[transcript.case] += 1
        key = transcript.origin, ordinals[transcript.case]
        counts[key] += 1
        if counts[key] <= _MAX_MUTATED_CASES:
            yield transcript


def _sample_rows(cases: Sequence[Case[Any]]) -> Sequence[Case[Any]]:
    """Select at most `MAX_ROWS` rows: one for each grader shape, and others by key hash."""
    if len(cases) <= MAX_ROWS:
        return cases
    shapes = {
        (item.grader.origin, len(item.grader.checks), item.episode.kind): item
        for item in reversed(cases)
    }
    representatives = set(shapes.values())
    selected = set(
        heapq.nsmallest(
            MAX_ROWS,
            cases,
            key=lambda item: "" if item in representatives else digest_text(item.id.key),
        )
    )
    return [case for case in cases if case in selected]


def _deduplicate_findings(tests: list[GraderMutationTest]) -> Iterator[Finding]:
    """Yield a finding that a table's rows share once, with the number of rows."""
    duplicates: dict[_LocationKey, list[Finding]] = {}
    for test in tests:
        keys = _number_locations((finding.kind, finding.origin) for finding in test.findings)
        for key, finding in zip(keys, test.findings, strict=True):
            duplicates.setdefault(key, []).append(finding)
    for first, *others in duplicates.values():
        suffix = f" Likewise in {format_count(len(others), 'more case')}." if others else ""
        idle_cases = [key for test in tests for key in test.idle_cases]
        if first.kind == "impostor-passes" and idle_cases[1:]:
            names = format_names(idle_cases, _MAX_LISTED_IDLE_CASES)
            suffix = f" It changes nothing, and passes {len(idle_cases):,} cases: {names}."
        yield attrs.evolve(first, problem=first.problem + suffix)


def _summarize_tests(
    id: GraderId, tests: list[GraderMutationTest], grader: Grader[Any]
) -> GraderProof:
    if not tests:
        return GraderProof(str(id), {item.name: Proof.NONE for item in grader.checks}, played=False)
    # A check's name varies with the row, so checks are matched by where they are written.
    weakest: dict[_LocationKey, tuple[str, Proof]] = {}
    for test in tests:
        checks = test.grader.checks
        keys = _number_locations((check.kind, check.origin) for check in checks)
        for key, check, proof in zip(keys, checks, test.proofs, strict=True):
            if check.is_unbounded_score and not check.uses_judge:
                continue  # It only records a number, so there is nothing to prove.
            if key not in weakest or _get_strength(proof) < _get_strength(weakest[key][1]):
                weakest[key] = check.name, proof
    return GraderProof(
        str(id),
        dict(sorted(weakest.values(), key=lambda pair: -_get_strength(pair[1]))),
        _merge_impostor_names(item.grader.accepts for item in tests),
        _merge_impostor_names(item.fooled_by for item in tests),
        _merge_impostor_names(item.left_to_judge for item in tests),
        idle_cases=tuple(key for item in tests for key in item.idle_cases),
    )


def _number_locations(keys: Iterable[tuple[str, Origin]]) -> Iterator[_LocationKey]:
    """Add an ordinal that distinguishes items of one kind on one source line."""
    counts: Counter[tuple[str, Origin]] = Counter()
    for key in keys:
        counts[key] += 1
        yield *key, counts[key]


def _merge_impostor_names(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    names = {name for group in groups for name in group}
    return tuple(name for name in (*IMPOSTORS, _FALSE_CLAIM) if name in names)


class GraderMutationTest:
    """Tests a grader by its examples, mutations and impostors, in the episodes of `cases`.

    Attributes:
        proofs: One `Proof` for each check.
        crashes: The error for each impostor on which a check raised.
        idle_cases: The keys of the cases with an environment that an impostor passes.
    """

    def __init__(self, grader: Grader[Any], cases: Sequence[Case[Any]]) -> None:
        self.grader, self._cases = grader, cases
        self._replay_cases = _select_replay_cases(
            cases, _MAX_REPLAYS // max(len(grader.examples), 1)
        )
        self.findings: list[Finding] = []
        self.fooled_by: dict[str, Case[Any]] = {}
        self.left_to_judge: set[str] = set()
        self.crashes: dict[str, str] = {}
        self.idle_cases: dict[str, None] = {}
        self._mismatched_checks: set[str] = set()
        matching = [result for item in grader.examples for result in self._validate_example(item)]
        passing = self._select_passing(matching)
        self.passing_examples = [
            Transcript(result.case, result.ledger, "example", result.example.origin)
            for result in passing
        ]
        proven_names = {name for result in matching for name in result.get_proven_checks()}
        self.proofs = [self._prove_check(check, proven_names, passing) for check in grader.checks]
        self._run_impostors(passing)

    def _validate_example(self, example: Example) -> list[ExampleResult]:
        """Report a mismatch of `example`, and return the replays that have the expected grade."""
        results = [replay_example(example, case) for case in self._replay_cases]
        results = [result for result in results if result.has_valid_response_count] or results
        matching = [result for result in results if result.mismatch is None]
        # A predicate may read the prompt, and then a reply is right for some of the cases only.
        may_vary = any(check.needs_example for check in self.grader.checks)
        if may_vary and not matching and len(self._replay_cases) < len(self._cases):
            all_results = (replay_example(example, case) for case in self._cases)
            matching = list(islice((item for item in all_results if item.mismatch is None), 1))
        is_exempt = may_vary and matching
        for result in results:
            if (mismatch := result.mismatch) and not (
                is_exempt and isinstance(result.grade, Grade)
            ):
                problem, fix = mismatch
                subject = f"An example of {self.grader.id}{self._format_case_suffix(result.case)}"
                self._add_finding("wrong-example", example.origin, f"{subject} {problem}.", fix)
                self._mismatched_checks.update(example.fails)
                break
        return matching

    def _select_passing(self, matching: list[ExampleResult]) -> list[ExampleResult]:
        """Return the replays that show that the grader can pass. Report it if there are none."""
        candidates = [result for result in matching if is_meant_to_pass(result.example)]
        blockers = [find_pass_blocker(result) for result in candidates]
        passing = [
            result for result, blocker in zip(candidates, blockers, strict=True) if not blocker
        ]
        has_passing_example = any(map(is_meant_to_pass, self.grader.examples))
        if not passing and (
            candidates or not has_passing_example
        ):  # Else a wrong example has been reported.
            cause = f"In the best, {blockers[0]}." if candidates else "It may be that none can."
            self._add_finding(
                "no-good-example",
                self.grader.origin,
                f"No example shows a reply that satisfies {self.grader.id}. {cause}",
                "Add an ek.Example with the reply of a good agent to examples=.",
            )
        return passing

    def _prove_check(
        self, check: Check[Any], proven_names: set[str], passing: list[ExampleResult]
    ) -> Proof:
        if check.name in proven_names:
            return Proof.EXAMPLE
        if not check.check_type.can_decide(check, Outcome.FAILED):
            return Proof.JUDGE_ONLY
        if any(_can_mutate_to_failure(self.grader, check, result.ledger) for result in passing):
            return Proof.DERIVED
        # With no good example there is nothing to derive from, and that has been reported.
        if check.name not in self._mismatched_checks and (passing or check.needs_example):
            self._report_unproven(check)
        return Proof.NONE

    def _report_unproven(self, check: Check[Any]) -> None:
        subject = f"{check.name!r} of {self.grader.id}"
        if check.check_type.is_detector:
            kind, problem = "silent-detector", f"No example needs the detector {subject} to fire."
        else:
            kind, problem = "unproven-check", f"Nothing shows that the check {subject} can fail."
        expect = ", expect=..." if check.advisory else ""
        fix = (
            f"Add ek.Example(<a bad reply>, fails={check.name!r}{expect}). If there is no such "
            "reply, the check cannot fail: correct it."
        )
        self._add_finding(kind, check.origin, problem, fix)

    def _run_impostors(self, passing: list[ExampleResult]) -> None:
        # A run leaves silence undecided. A grader should fail it, or else accept it.
        grader = attrs.evolve(self.grader, accepts=frozenset(IMPOSTORS))
        claims = _collect_false_claims(passing)
        for case in self._cases:
            impostors = self._list_impostors(case, claims.get(case, []))
            replay_agent = create_idle_replayer(case) if impostors else None
            for name, impostor in impostors:
                assert replay_agent is not None
                grade = try_grade(grader, replay_agent(impostor))
                if isinstance(grade, GradingRefused):
                    if grade.reason is RefusalReason.CHECK_CRASHED:
                        self.crashes.setdefault(name, grade.detail)
                elif grade.outcome is Outcome.PASSED:
                    self.fooled_by.setdefault(name, case)
                    if case.environment is not None:
                        self.idle_cases[case.id.key] = None
                elif find_blocking_check(grade) is None:
                    self.left_to_judge.add(name)
        if self.fooled_by:
            self._report_passing_impostors()

    def _list_impostors(
        self, case: Case[Any], claims: list[list[Reply]]
    ) -> list[tuple[str, IdleAgent]]:
        accepted = self.grader.accepts
        impostors: list[tuple[str, IdleAgent]] = [*IMPOSTORS.items()]
        impostors += [(_FALSE_CLAIM, replies) for replies in claims]
        # Where any text is right, so is a claim of success.
        if case.environment is not None and "filler" not in accepted:
            impostors.append((_FALSE_CLAIM, false_claim))
        return [(name, impostor) for name, impostor in impostors if name not in accepted]

    def _report_passing_impostors(self) -> None:
        names = _merge_impostor_names([self.fooled_by])
        case = self.fooled_by[names[0]]
        suggestion = _FIXES_BY_IMPOSTOR.get(names[0]) if len(names) == 1 else _REQUIRING_CHECK
        if _FALSE_CLAIM in names:
            suggestion = _STATE_CHECK
        accepts = ", ".join(f'"{name}"' for name in sorted({*names, *self.grader.accepts}))
        self._add_finding(
            "impostor-passes",
            self.grader.origin,
            f"An agent that does no work passes {self.grader.id}{self._format_case_suffix(case)}: "
            f"{', '.join(names)}.",
            f"Add {suggestion}. If such an answer is right, give accepts={{{accepts}}}.",
        )

    def _format_case_suffix(self, case: Case[Any]) -> str:
        is_ambiguous = self._cases[1:] or case.id.row is not None
        return f" in case {case.id}" if is_ambiguous or case.environment is not None else ""

    def _add_finding(self, kind: str, origin: Origin, problem: str, fix: str) -> None:
        self.findings.append(Finding("falsify", kind, str(self.grader.id), origin, problem, fix))


def _collect_false_claims(passing: list[ExampleResult]) -> dict[Case[Any], list[list[Reply]]]:
    """Return, by case, the replies of each example that changes the state, without their calls."""
    claims: dict[Case[Any], list[list[Reply]]] = {}
    for result in passing:
        if (observations := read_observations(result.ledger)) and observations.changes:
            replies = [attrs.evolve(reply, tool_calls=()) for reply in result.example.replies]
            claims.setdefault(result.case, []).append(replies)
    return claims


def _can_mutate_to_failure(grader: Grader[Any], check: Check[Any], ledger: Ledger) -> bool:
    """Return whether a mutation of a passing example's `ledger` makes `check` fail."""
    if check.needs_example and check.measure is None:
        return False
    try:
        mutant = check.check_type.force_outcome(
            check, Outcome.FAILED, ledger, grader.build_evidence
        )
    except GradingRefused:
        return False
    return mutant is not None


def _select_replay_cases(cases: Sequence[Case[Any]], limit: int) -> Sequence[Case[Any]]:
    """Return the first `limit` cases, and one for each episode shape."""
    if len(cases) <= limit:
        return cases
    shapes = {(item.episode.kind, item.episode.response_count): item for item in reversed(cases)}
    return list(dict.fromkeys([*cases[:limit], *shapes.values()]))
