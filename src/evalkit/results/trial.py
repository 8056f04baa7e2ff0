"""A trial: one case on one target, once."""

from typing import Protocol

import attrs

from evalkit._utils.constraints import Amount, Count, UnixTime
from evalkit._utils.records import frozen
from evalkit.core.ids import CaseId, Description, GraderId, Origin
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import CheckResult, Measure, Outcome, Refusal, Status
from evalkit.core.replies import UNKNOWN_USAGE, Reply, Usage
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.results.judgment import Judgment


@frozen
class CaseRecord:
    """The stored part of a case, which can be read without the suite's code.

    The origin's file is relative to the run's working directory, if it is inside that directory.
    `measures` declares what its trials record, so that a trial without checks is known to lack it.
    """

    id: CaseId
    grader_id: GraderId
    episode_fingerprint: str
    grader_fingerprint: str
    description: Description
    origin: Origin
    tags: frozenset[str] = frozenset()
    dimensions: frozenset[str] = frozenset()
    measures: tuple[Measure, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


class LedgerSource(Protocol):
    def read_ledger(self, key: int) -> Ledger: ...


_NO_LEDGER = Ledger()


@frozen
class Trial:
    """The result of one case on one target.

    Attributes:
        case: The case's ids, fingerprints, description and tags.
        target: The target's name.
        repeat: The index of the repeat, from 0.
        status: The outcome, or why there is none.
        checks: The result of each check.
        started: The Unix time at which the trial started.
        seconds: The agent's time for the entire episode.
        usage: The agent's usage for the entire episode. The judge's is in `judgment`.
        refusal: Why the trial is errored.
        judgment: The judge's calls, if there was a judge.
        unmet: The needs for which the trial was skipped.
    """

    case: CaseRecord = attrs.field(repr=lambda case: str(case.id))
    target: str
    repeat: Count
    status: Status
    checks: tuple[CheckResult, ...] = ()
    started: UnixTime = 0.0
    seconds: Amount | None = None
    usage: Usage = UNKNOWN_USAGE
    refusal: Refusal | None = None
    judgment: Judgment | None = None
    unmet: tuple[str, ...] = ()
    # Ledgers stay in the store until they are accessed, so that a run of any size fits in memory.
    # These two fields must remain the last, and the others positional: the recorder copies them.
    _ledger: Ledger | LedgerSource = attrs.field(default=_NO_LEDGER, eq=False, repr=False)
    _key: int = attrs.field(default=0, eq=False, repr=False)

    @property
    def case_id(self) -> CaseId:
        return self.case.id

    @property
    def grader_id(self) -> GraderId:
        return self.case.grader_id

    @property
    def ledger(self) -> Ledger:
        """The transcript, with secrets redacted. Each access reads it from the store."""
        source = self._ledger
        return source if isinstance(source, Ledger) else source.read_ledger(self._key)

    @property
    def responses(self) -> tuple[Reply, ...]:
        return self.ledger.responses

    @property
    def blocking_checks(self) -> list[CheckResult]:
        """The deciding checks that did not pass, the failed ones first."""
        checks = [c for c in self.checks if c.outcome is not Outcome.PASSED and not c.advisory]
        return sorted(checks, key=lambda check: check.outcome is not Outcome.FAILED)

    @property
    def awaits_judge(self) -> bool:
        """Whether it is undecided only because no judge is configured."""
        return self.status is Status.UNDECIDED and all(c.awaits_judge for c in self.blocking_checks)

    @property
    def reason(self) -> str:
        """In one line, why it did not pass. It may quote the agent."""
        if self.refusal is not None:
            return f"{self.refusal.reason}: {self.refusal.detail}"
        if self.unmet:
            return f"needs {', '.join(self.unmet)} to be set"
        return "; ".join(f"{check.name}: {check.detail}" for check in self.blocking_checks)
