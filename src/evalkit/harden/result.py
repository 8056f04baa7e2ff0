"""The result of a hardening loop."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.text import format_count
from evalkit.core.outcomes import Status
from evalkit.harden.advisor import Suggestion
from evalkit.harden.case_summaries import CaseSummary
from evalkit.harden.coverage import Coverage, Power
from evalkit.harden.generation.drafts import Drop
from evalkit.harden.verdict import ShipVerdict, format_score, ship_verdict
from evalkit.results.exit_status import STOP_EXIT_CODES, ExitCode
from evalkit.results.run import format_tally
from evalkit.results.run_info import Stop


class Ending(StrEnum):
    """Why the loop ended."""

    POWER = "the power target is reached"
    ROUNDS = "the round limit is reached"
    NO_GAIN = "a round brought no gain"
    STOPPED = "it was stopped"


@frozen
class PassRate:
    """The target's trials on a group of cases, which must reach the pass rate by itself.

    Attributes:
        dimension: The name of the group's dimension, or `None` for the cases that are not forged.
        passes: The number of trials that passed.
        attempts: The number of trials that ran.
    """

    dimension: str | None
    passes: int
    attempts: int

    @property
    def percent(self) -> float:
        """The pass rate, from 0 to 100."""
        return 100 * self.passes / self.attempts

    def describe(self) -> str:
        """Return the counts and the group, such as `3 of 4 in negation`."""
        group = "of your own cases" if self.dimension is None else f"in {self.dimension}"
        return f"{self.passes} of {self.attempts} {group}"


@frozen
class Round:
    """The state of the suite after a round. The first round measures the suite unchanged.

    Attributes:
        number: The round's number, which continues from the file of forged cases.
        cases: The number of cases so far.
        power: The power of those cases.
        counts: The target's trials on those cases, by status. Recorded cases are excluded.
        missing: The number of the target's trials that did not run.
        run: The id of the run that executed this round's new cases, if there were any.
        forged: The names of the cases that this round added.
        dropped: The drafts that this round rejected.
        groups: The pass rate of the owner's cases, and of each dimension that has trials.
    """

    number: int
    cases: int
    power: Power
    counts: Mapping[Status, int] = attrs.field(hash=False)
    missing: int = 0
    run: str | None = None
    forged: tuple[str, ...] = ()
    dropped: tuple[Drop, ...] = ()
    groups: tuple[PassRate, ...] = ()

    @property
    def pass_rate(self) -> float:
        """The percentage of the target's trials that passed, excluding skipped ones."""
        attempts = sum(self.counts.values()) + self.missing - self.counts[Status.SKIPPED]
        return 100 * self.counts[Status.PASSED] / (attempts or 1)

    @property
    def summary(self) -> str:
        """The target's trial counts as text."""
        return format_tally(self.counts, self.missing)

    @property
    def drops(self) -> str:
        """The rejected drafts by kind, such as `2 invalid, 1 duplicate`."""
        kinds = Counter(drop.kind for drop in self.dropped)
        return ", ".join(f"{number} {kind}" for kind, number in kinds.items())


@frozen
class Hardening:
    """The result of `harden`.

    Attributes:
        suite: The suite's name.
        target: The name of the agent that receives the verdict.
        weak: The names of the weak agents.
        rounds: The finished rounds, in order.
        min_power: The power that APPROVED requires.
        min_pass_rate: The pass rate that APPROVED requires.
        file: The file of forged cases.
        ending: Why the loop ended, or `None` while it is running.
        stop: What stopped the loop early, such as the budget.
        unmeasured: A description of the target's missing or skipped trials. They prevent approval.
        advice: The model's description of a harder case, by dimension name.
        suggestions: The model's dimensions for untagged cases.
        notes: Hints for the user.
        cases: The cases that the loop added, and all others that the target did not pass.
    """

    suite: str
    target: str
    weak: tuple[str, ...]
    rounds: tuple[Round, ...]
    min_power: float
    min_pass_rate: float
    file: Path
    ending: Ending | None = None
    stop: Stop | None = None
    unmeasured: str | None = None
    advice: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    suggestions: tuple[Suggestion, ...] = ()
    notes: tuple[str, ...] = ()
    cases: tuple[CaseSummary, ...] = ()

    @property
    def power(self) -> float:
        """The last round's power, from 0 to 100."""
        return self.rounds[-1].power.score

    @property
    def pass_rate(self) -> float:
        """The last round's pass rate, from 0 to 100."""
        return self.rounds[-1].pass_rate

    @property
    def coverage(self) -> tuple[Coverage, ...]:
        """The state of each dimension after the last round."""
        return self.rounds[-1].power.coverage

    @property
    def blind_spots(self) -> tuple[Coverage, ...]:
        """The dimensions that are still not proven."""
        return self.rounds[-1].power.blind_spots

    @property
    def newly_proven(self) -> tuple[Coverage, ...]:
        """The dimensions that were blind in the first round, and are now proven."""
        blind = {coverage.dimension for coverage in self.rounds[0].power.blind_spots}
        return tuple(item for item in self.coverage if item.proof and item.dimension in blind)

    def get_pass_rate(self, dimension: str | None) -> PassRate | None:
        """Return the target's trials in `dimension` or, for `None`, on the owner's cases."""
        return next((g for g in self.rounds[-1].groups if g.dimension == dimension), None)

    @property
    def failing_groups(self) -> tuple[PassRate, ...]:
        """The owner's cases and the dimensions in which the target is below `min_pass_rate`."""
        return tuple(g for g in self.rounds[-1].groups if g.percent < self.min_pass_rate)

    @property
    def verdict(self) -> ShipVerdict:
        """The ship verdict. An aborted loop or unmeasured trials turn APPROVED into HOLD."""
        lowest_rate = min([self.pass_rate, *(group.percent for group in self.failing_groups)])
        verdict = ship_verdict(
            self.power, lowest_rate, min_power=self.min_power, min_pass_rate=self.min_pass_rate
        )
        is_withheld = self.unmeasured or self._abort_exit_code
        return ShipVerdict.HOLD if is_withheld and verdict is ShipVerdict.APPROVED else verdict

    @property
    def reason(self) -> str:
        """The verdict's reason, in a sentence."""
        power, rate = f"Power is {format_score(self.power)}", f"{format_score(self.pass_rate)}%"
        if self.power < self.min_power:
            spot_count = format_count(len(self.blind_spots), "blind spot")
            return (
                f"{power}, below {self.min_power:g}. With {spot_count}, the suite is too weak for "
                f"{self.target}'s pass rate of {rate} to show that it is ready."
            )
        pass_rate_text = f"{self.target} passes {rate}"
        if self.verdict is ShipVerdict.NOT_READY and self.pass_rate >= self.min_pass_rate:
            groups = ", ".join(group.describe() for group in self.failing_groups)
            return (
                f"{power}, and {pass_rate_text} overall, but only {groups}. Your own cases and "
                f"each dimension must reach {self.min_pass_rate:g}% too. Read the cases that did "
                "not pass: fix the agent, or delete a forged case that expects the wrong behaviour."
            )
        if self.verdict is ShipVerdict.NOT_READY:
            trials = self.rounds[-1].summary
            return (
                f"{power}, and {pass_rate_text}, "
                f"below the {self.min_pass_rate:g}% required: {trials}."
            )
        if self.verdict is ShipVerdict.HOLD:
            return f"{power} and {pass_rate_text}, but {self.unmeasured or 'the loop was aborted'}."
        return (
            f"{power} (at least {self.min_power:g}), and {pass_rate_text} "
            f"(at least {self.min_pass_rate:g}%)."
        )

    @property
    def exit_code(self) -> int:
        """0 for APPROVED, 1 for NOT READY with failures, else 3; or 2 or 130 as for a run."""
        if self._abort_exit_code is not None:
            return int(self._abort_exit_code)
        if self.verdict is ShipVerdict.APPROVED:
            return int(ExitCode.PASSED)
        failed = self.verdict is ShipVerdict.NOT_READY and self.rounds[-1].counts[Status.FAILED]
        return int(ExitCode.FAILED if failed else ExitCode.UNDECIDED)

    @property
    def _abort_exit_code(self) -> ExitCode | None:
        return None if self.stop is None else STOP_EXIT_CODES.get(self.stop.kind)

    def assert_approved(self) -> None:
        """Raise `AssertionError`, with the reason, unless the verdict is APPROVED."""
        __tracebackhide__ = True
        if self.verdict is not ShipVerdict.APPROVED:
            raise AssertionError(f"{self.verdict}: {self.reason}")
