"""A run's metadata and its plan of trials."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Literal

import attrs

from evalkit._utils.constraints import Amount, Count, PositiveCount, UnixTime
from evalkit._utils.records import frozen
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.results.judgment import JudgeInfo
from evalkit.results.threshold import Threshold
from evalkit.results.trial import CaseRecord
lazy from evalkit.fingerprints.digest import digest_text

MAX_TRIALS = 10_000_000
GRADING_REVISION = 2
"""Incremented whenever a built-in check may grade the same evidence differently."""

type _TrialCount = Annotated[int, frozendict(ge=1, le=MAX_TRIALS)]

_STRIPPED_PREFIX = "(left out, digest "


@frozen
class TargetInfo:
    """The identity of a target's agent.

    `settings` are its non-secret settings as text. The one named `code` is the fingerprint of the
    user's code. `fingerprint` is a digest of them all.
    """

    name: str
    fingerprint: str
    settings: Mapping[str, str] = attrs.field(hash=False)


def strip_setting(name: str, value: str) -> str:
    """Replace a system prompt, which is as private as a transcript, by its digest."""
    if name != "system" or not value or value.startswith(_STRIPPED_PREFIX):
        return value
    return f"{_STRIPPED_PREFIX}{digest_text(value)[:8]})"


@frozen
class Policy:
    """The conditions under which a run passes. By default, every trial must pass.

    Attributes:
        min_passes: The number of repeats that each case must pass.
        min_pass_rate: The fraction of each target's trials that must pass.
        allow_skipped: Whether skipped trials are accepted.
        allow_unjudged: Whether trials that only lack a judge are accepted.
        thresholds: The bounds on each target's scores, latency and usage.
    """

    min_passes: PositiveCount | None = None
    min_pass_rate: Annotated[float, frozendict(gt=0, le=1)] | None = None
    allow_skipped: bool = False
    allow_unjudged: bool = False
    thresholds: tuple[Threshold, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


class StopKind(StrEnum):
    INTERRUPTED = "interrupted"
    BUDGET = "budget"
    FAIL_FAST = "fail_fast"
    MISCONFIGURED = "misconfigured"
    UNREACHABLE = "unreachable"


@frozen
class Stop:
    """Why a run ended early."""

    kind: StopKind
    message: str


@frozen
class Overrun:
    """An agent that was still running after its trial had ended, usually by timeout.

    Attributes:
        case: The key of the trial's case.
        target: The name of its target.
        repeat: Its repeat, from 0.
        trial_count: How many trials started while the agent was still running.
        is_serial: Whether the run had `concurrency=1`, so that those trials should have run alone.
    """

    case: str
    target: str
    repeat: Count
    trial_count: PositiveCount
    is_serial: bool


@frozen
class HardeningInfo:
    """The state of `harden` after the round that a run belongs to.

    Attributes:
        round: The round's number.
        power: The detection power of all cases so far, from 0 to 100.
        verdict: The ship verdict.
        reason: The verdict's reason.
    """

    round: Count
    power: Amount
    verdict: Literal["HOLD", "NOT READY", "APPROVED"]
    reason: str


@frozen
class RunInfo:
    """A run without its cases and trials.

    Attributes:
        id: The run's unique id.
        suite: The suite's name.
        targets: The targets' names.
        repeats: The number of trials of each case on each target.
        planned: The total number of planned trials.
        started: The Unix time of the start.
        finished: The Unix time of the end. It is `None` for a live or killed run.
        policy: The thresholds and waivers.
        judge: The judge, if there was one.
        stop: Why the run ended early.
        kind: The command that produced the run.
        parents: The ids of the runs from which it was derived.
        shard: `(I, N)` for shard I of N.
        suite_digest: A digest of the names of all the suite's cases.
        transcripts: False if the ledgers were stripped.
        selection: A digest of the options that selected the cases. It is empty for the entire
            suite, and `None` if it was not stored.
        target_infos: The targets' fingerprints and settings, if they were stored.
        grading_revision: The revision of the built-in checks that graded the run.
        baseline_exit_code: The exit code of the comparison under `--baseline`.
        overruns: The agents that outlived their trials.
        hardening: The power and verdict, if the run is a round of `harden`.
    """

    id: str
    suite: str
    targets: Annotated[tuple[str, ...], frozendict(min_length=1)]
    repeats: _TrialCount
    planned: _TrialCount
    started: UnixTime
    finished: UnixTime | None = None
    policy: Policy = Policy()
    judge: JudgeInfo | None = None
    stop: Stop | None = None
    kind: Literal["run", "rerun", "regrade", "merge", "traces"] = "run"
    parents: tuple[str, ...] = ()
    shard: tuple[PositiveCount, PositiveCount] | None = None
    suite_digest: str = ""
    transcripts: bool = True
    selection: str | None = None
    target_infos: tuple[TargetInfo, ...] = ()
    grading_revision: PositiveCount = 1
    baseline_exit_code: int | None = None
    overruns: tuple[Overrun, ...] = ()
    hardening: HardeningInfo | None = None

    def get_target_info(self, name: str) -> TargetInfo | None:
        """Return the target's fingerprint and settings, or `None` if they were not stored."""
        return next((target for target in self.target_infos if target.name == name), None)


@frozen
class Plan:
    """A run's trials, indexed by case, then target, then repeat.

    A *pair* is a case on a target, indexed the same way. A shard or a rerun has `only` some.
    """

    cases: tuple[CaseRecord, ...]
    targets: tuple[str, ...]
    repeats: int
    only: tuple[int, ...] | None = None

    @property
    def pairs(self) -> Sequence[int]:
        return range(len(self.cases) * len(self.targets)) if self.only is None else self.only

    def __len__(self) -> int:
        return len(self.pairs) * self.repeats

    def iterate_indexes(self) -> Iterator[int]:
        repeats = range(self.repeats)
        return (pair * self.repeats + repeat for pair in self.pairs for repeat in repeats)

    def split_index(self, index: int) -> tuple[int, int, int]:
        """Return the case's index, the target's index and the repeat."""
        pair, repeat = divmod(index, self.repeats)
        return (*divmod(pair, len(self.targets)), repeat)

    def get_coordinates(self, index: int) -> tuple[CaseRecord, str, int]:
        case, target, repeat = self.split_index(index)
        return self.cases[case], self.targets[target], repeat
