"""Detection power: which dimensions stored trials prove, and why the others are blind spots."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from evalkit._utils.text import format_count
from evalkit._utils.validation import require_type
from evalkit.core.ids import Dimension
from evalkit.core.outcomes import Status
from evalkit.harden.confirmation import Claim, Confirmations
from evalkit.harden.coverage import Blindness, Coverage, Power, Proof
from evalkit.harden.dimensions import parse_taxonomy, select_applicable
from evalkit.harden.evidence import (
    ResultIndex,
    find_derived_failure,
    find_first_failure,
    has_passing_example,
    has_setup_effect,
    rejects_baseline_agents,
)
from evalkit.harden.forged_cases import MODEL_TAG, ForgedCase, is_recorded
from evalkit.results.exit_status import CaseResult
from evalkit.results.run import Run
from evalkit.results.trial import CaseRecord, Trial
from evalkit.runner.jobs import build_case_records
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import to_suite

PLAIN_CASES = "most plain cases"

_PLAIN_CONTROL_COUNT = 3

type _Rejections = dict[Blindness, str]


def detection_power(
    suite: Member, *runs: Run, dimensions: Iterable[Dimension] | None = None
) -> Power:
    """Compute the power that stored runs prove, without executing any case.

    It is an upper bound: `harden` also runs each proving failure and its control again.

    Args:
        suite: The suite. Trials of a case that has changed since the run are ignored.
        *runs: The runs. Every target of each run counts.
        dimensions: A taxonomy to use in place of `DIMENSIONS`.

    Returns:
        The coverage of each dimension, and the score.

    Raises:
        ConfigError: A run or a dimension is invalid.
    """
    cases = to_suite(suite).cases
    current_identities = set(map(_get_case_identity, build_case_records(cases)))
    results = (result for run in runs for result in require_type("Each run", run, Run).results)
    result_index = ResultIndex(
        result for result in results if _get_case_identity(result.case) in current_identities
    )
    declared = {name for case in cases for name in case.dimensions}
    taxonomy = select_applicable(parse_taxonomy(dimensions), declared)
    return PowerMeter(cases, result_index, taxonomy).measure_power()


def _get_case_identity(case: CaseRecord) -> object:
    return case.id, case.episode_fingerprint, case.grader_fingerprint


class _Candidate(NamedTuple):
    """A possible proof. `episode` identifies its input, and a derived one has no `claim`."""

    proof: Proof
    episode: str
    claim: Claim | None


def _assign_candidates(candidates: Sequence[Sequence[_Candidate]]) -> dict[int, _Candidate]:
    """Match indexes to candidates with distinct episodes. Earlier indexes take priority."""
    assigned: dict[int, _Candidate] = {}
    owners: dict[str, int] = {}

    def find_augmenting_path(index: int, visited: set[str]) -> bool:
        for candidate in sorted(candidates[index], key=lambda item: item.episode in owners):
            if (episode := candidate.episode) not in visited:
                visited.add(episode)
                if episode not in owners or find_augmenting_path(owners[episode], visited):
                    owners[episode], assigned[index] = index, candidate
                    return True
        return False

    for index in range(len(candidates)):
        find_augmenting_path(index, set())
    return assigned


class PowerMeter:
    """Evaluates the trials of `result_index`.

    Args:
        cases: The suite's cases.
        result_index: Their results.
        taxonomy: The dimensions to measure.
        target: The agent whose passes give derived proofs. By default, any agent's do.
        confirmations: If set, a failure counts only after these trials have confirmed it.
        write_tools: The tools with side effects, if they are known.
    """

    def __init__(
        self,
        cases: Sequence[Case[Any]],
        result_index: ResultIndex,
        taxonomy: Sequence[Dimension],
        target: str | None = None,
        confirmations: Confirmations | None = None,
        write_tools: Collection[str] = (),
    ) -> None:
        cases = [case for case in cases if not is_recorded(case)]
        self._result_index, self._taxonomy, self._target = result_index, taxonomy, target
        self._confirmations, self._write_tools = confirmations, write_tools
        self._cases = {case.id.key: case for case in cases}
        self._cases_by_dimension: dict[str, list[Case[Any]]] = {d.name: [] for d in taxonomy}
        for case in cases:
            for name in case.dimensions.intersection(self._cases_by_dimension):
                self._cases_by_dimension[name].append(case)
        self._agents = result_index.list_non_baseline_agents()
        # A constant reply may be a reworded baseline reply, or the most common correct answer.
        self._responsive_agents = {
            agent
            for agent in self._agents
            if not result_index.has_constant_reply(agent)
            or any(
                result_index.has_passed(c.id.key, agent) and rejects_baseline_agents(c)
                for c in cases
            )
        }
        # A parent may be named with its version.
        self._keys = {name: c.id.key for c in cases for name in (c.id.key, str(c.id))}
        plain_keys = [c.id.key for c in cases if not c.dimensions and self._has_attempts(c.id.key)]
        self._plain_controls: dict[str, tuple[Case[Any], ...]] = {}
        for agent in self._agents:
            passed = [self._cases[key] for key in plain_keys if result_index.has_passed(key, agent)]
            if 2 * len(passed) > len(plain_keys):
                self._plain_controls[agent] = tuple(passed[:_PLAIN_CONTROL_COUNT])
        self._derived = {
            name: list(islice(self._iterate_derived_candidates(dimension_cases), 1))
            for name, dimension_cases in self._cases_by_dimension.items()
        }

    def list_pending_claims(self) -> list[Claim]:
        """Return the failures that would prove a dimension if they were confirmed."""
        candidates, _ = self._select_proofs(include_pending=True)
        claims = [candidate.claim for candidate in candidates.values() if candidate.claim]
        return [claim for claim in claims if self._is_pending(claim)]

    def measure_power(self) -> Power:
        candidates, rejections = self._select_proofs(include_pending=False)
        coverage = []
        for dimension in self._taxonomy:
            cases = self._cases_by_dimension[dimension.name]
            if candidate := candidates.get(dimension):
                coverage.append(Coverage(dimension, len(cases), candidate.proof))
            elif cases:
                diagnosis = self._diagnose_blind_spot(cases, rejections[dimension])
                coverage.append(Coverage(dimension, len(cases), None, *diagnosis))
            else:
                coverage.append(
                    Coverage(dimension, 0, None, Blindness.NO_CASE, "no case declares it")
                )
        return Power(tuple(coverage))

    def _select_proofs(
        self, *, include_pending: bool
    ) -> tuple[dict[Dimension, _Candidate], dict[Dimension, _Rejections]]:
        """Give each case to at most one dimension, so that the proven weight is maximal."""
        ordered = sorted(self._taxonomy, key=lambda dimension: -dimension.weight)
        rejections: dict[Dimension, _Rejections] = {dimension: {} for dimension in ordered}
        candidates = []
        for dimension in ordered:
            failures = self._iterate_failures(dimension, rejections[dimension], include_pending)
            # With as many candidates as there are dimensions, one is always free.
            candidates.append([*islice(failures, len(ordered)), *self._derived[dimension.name]])
        assigned = _assign_candidates(candidates)
        for index, dimension in enumerate(ordered):
            if candidates[index] and index not in assigned:
                detail = f"{candidates[index][0].proof.case} already proves another dimension"
                rejections[dimension] = {Blindness.CASE_IN_USE: detail}
        return {ordered[index]: candidate for index, candidate in assigned.items()}, rejections

    def _iterate_failures(
        self, dimension: Dimension, rejections: _Rejections, include_pending: bool
    ) -> Iterator[_Candidate]:
        """Yield one candidate for each failed case, and add the reasons for ignoring the others."""
        cases = self._cases_by_dimension[dimension.name]
        # The best proof is a case that an agent passes, and not only an example.
        for case in sorted(cases, key=lambda case: not self._list_passing_agents(case)):
            for agent, result in self._result_index.get_by_case(case.id.key).items():
                if (trial := find_first_failure(result)) is None:
                    continue
                control, controls = self._find_controls(case, agent)
                claim = Claim(agent, case, controls)
                rejection = self._find_rejection(claim, result, trial)
                if rejection is None and not include_pending and self._is_pending(claim):
                    rejection = Blindness.NOT_REPRODUCED, "but was not run again to confirm it"
                if rejection is not None:
                    rejections.setdefault(
                        rejection[0], f"{agent} fails {case.id.key}, {rejection[1]}"
                    )
                    continue
                passed_by = self._list_passing_agents(case)
                proof = Proof(case.id.key, agent, trial.reason, control, passed_by)
                yield _Candidate(proof, result.case.episode_fingerprint, claim)
                break

    def _find_rejection(
        self, claim: Claim, result: CaseResult, trial: Trial
    ) -> tuple[Blindness, str] | None:
        agent, case, controls = claim
        if not controls:
            return Blindness.NO_CONTROL, self._describe_missing_control(case, agent)
        if reason := self._describe_unpassable(case):
            return Blindness.UNPASSABLE, reason
        if has_setup_effect(case, trial, self._write_tools):
            return Blindness.NO_CONTROL, "but its set-up may have changed the correct answer"
        if 2 * result.count_trials(Status.FAILED) <= result.attempts:
            return Blindness.NOT_REPRODUCED, "but not in most of its repeats"
        if self._confirmations is None:
            return None
        if self._confirmations.is_irreproducible(claim):
            return Blindness.NOT_REPRODUCED, "but not every time that it is run again"
        if name := self._confirmations.find_failed_control(claim):
            return Blindness.NO_CONTROL, f"but does not pass a harmless rewording of {name} either"
        return None

    def _is_pending(self, claim: Claim) -> bool:
        return self._confirmations is not None and self._confirmations.is_pending(claim)

    def _iterate_derived_candidates(self, cases: list[Case[Any]]) -> Iterator[_Candidate]:
        index = self._result_index
        for case in cases:
            if not isinstance(case, ForgedCase) or not case.entry.derived:
                continue
            key, parent = case.id.key, case.entry.parent
            for agent, result in index.get_by_case(key).items():
                if (
                    self._target in (None, agent)
                    and agent in self._responsive_agents
                    and index.has_passed(key, agent)
                    and index.has_passed(parent, agent)
                    and (reason := find_derived_failure(case, result.trials[0]))
                ):
                    proof = Proof(key, agent, reason, parent, self._list_passing_agents(case), True)
                    yield _Candidate(proof, result.case.episode_fingerprint, None)

    def _has_attempts(self, key: str) -> bool:
        return any(result.attempts for result in self._result_index.get_by_case(key).values())

    def _list_passing_agents(self, case: Case[Any]) -> tuple[str, ...]:
        results = self._result_index.get_by_case(case.id.key)
        return tuple(a for a in self._agents if a in results and results[a].passes)

    def _describe_unpassable(self, case: Case[Any]) -> str | None:
        if self._list_passing_agents(case):
            return None
        if MODEL_TAG in case.tags:  # Its example would only repeat a wrong label.
            return "but a model wrote it and no agent passes it, so its label may be wrong"
        if has_passing_example(case):
            return None
        return "but no agent and none of its examples passes it"

    def _find_parent_key(self, case: Case[Any]) -> str | None:
        key = self._keys.get(case.parent or "")
        return key if key and self._has_attempts(key) else None

    def _find_controls(self, case: Case[Any], agent: str) -> tuple[str, tuple[Case[Any], ...]]:
        """Return the control's name and cases. Without any, the failure may have any cause."""
        if agent not in self._responsive_agents:
            return "", ()
        if parent := self._find_parent_key(case):
            is_passed = self._result_index.has_passed(parent, agent)
            return parent, (self._cases[parent],) if is_passed else ()
        return PLAIN_CASES, self._plain_controls.get(agent, ())

    def _describe_missing_control(self, case: Case[Any], agent: str) -> str:
        if agent not in self._responsive_agents:
            return "but does no work on any case"
        if parent := self._find_parent_key(case):
            return f"but does not pass its parent {parent} either"
        return "but is not seen to pass most plain cases (those with no dimension)"

    def _diagnose_blind_spot(
        self, cases: list[Case[Any]], rejections: dict[Blindness, str]
    ) -> tuple[Blindness, str]:
        """Return the reason that applies to most cases. `rejections` explain ignored failures."""
        results = [list(self._result_index.get_by_case(case.id.key).values()) for case in cases]
        without_failure = [
            case_results
            for case_results in results
            if not any(map(find_first_failure, case_results))
        ]
        undecided_count = sum(
            not case_results or not all(r.passes for r in case_results)
            for case_results in without_failure
        )
        easy_count, of_total = (
            len(without_failure) - undecided_count,
            f"of {format_count(len(cases), 'case')}",
        )
        if len(cases) - len(without_failure) >= max(easy_count, undecided_count):
            return next(iter(rejections.items()))
        if undecided_count >= easy_count:
            return (
                Blindness.UNDECIDED,
                f"{undecided_count} {of_total} undecided, errored or not run",
            )
        return Blindness.TOO_EASY, f"every agent passes {easy_count} {of_total}"
