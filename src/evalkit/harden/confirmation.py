"""Confirmation of a failure: it must reproduce in new trials, and its controls must pass."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from evalkit.core.outcomes import Status
from evalkit.harden.controls import build_control
from evalkit.results.exit_status import CaseResult
from evalkit.results.run import Run
from evalkit.suites.case import Case

CONFIRMATION_REPEATS = 3

type RunCases = Callable[[Sequence[Case[Any]], str], Awaitable[Run | None]]


class Claim(NamedTuple):
    """That `agent` fails `case`, and passes a harmless rewording of each of `controls`."""

    agent: str
    case: Case[Any]
    controls: tuple[Case[Any], ...]


class Confirmations:
    """The trials that confirm claims. They are separate from those of the pass rate."""

    def __init__(self) -> None:
        self._controls: dict[Case[Any], Case[Any]] = {}
        self._results: dict[tuple[str, str], CaseResult] = {}

    def is_pending(self, claim: Claim) -> bool:
        """Return whether `claim` needs trials, since it is neither confirmed nor refuted."""
        is_refuted = self.is_irreproducible(claim) or self.find_failed_control(claim)
        return not is_refuted and bool(self._list_missing_cases(claim))

    def is_irreproducible(self, claim: Claim) -> bool:
        result = self._results.get((claim.agent, claim.case.id.key))
        return result is not None and result.count_trials(Status.FAILED) < CONFIRMATION_REPEATS

    def find_failed_control(self, claim: Claim) -> str | None:
        """Return the name of a case whose rewording the agent did not pass in every trial."""
        for case in claim.controls:
            result = self._results.get((claim.agent, self._get_control(case).id.key))
            if result is not None and result.passes < CONFIRMATION_REPEATS:
                return case.id.key
        return None

    async def run_trials(self, claims: Iterable[Claim], run_cases: RunCases) -> bool:
        """Execute what `claims` need. Return false if the budget prevented any trial."""
        cases_by_agent: defaultdict[str, dict[str, Case[Any]]] = defaultdict(dict)
        for claim in claims:
            cases_by_agent[claim.agent] |= {c.id.key: c for c in self._list_missing_cases(claim)}
        for agent, cases in cases_by_agent.items():
            if (run := await run_cases(list(cases.values()), agent)) is None:
                return False
            self._results |= {(agent, r.case.id.key): r for r in run.results if not r.missing}
            if any(result.missing for result in run.results):
                return False
        return True

    def _list_missing_cases(self, claim: Claim) -> list[Case[Any]]:
        cases = [claim.case, *map(self._get_control, claim.controls)]
        return [case for case in cases if (claim.agent, case.id.key) not in self._results]

    def _get_control(self, case: Case[Any]) -> Case[Any]:
        if case not in self._controls:
            self._controls[case] = build_control(case)
        return self._controls[case]
