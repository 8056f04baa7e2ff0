"""Deriving a run's exit code from its trials and its policy."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from evalkit._utils.text import format_count
from evalkit.core.outcomes import Status
from evalkit.results.run_info import Policy, RunInfo, StopKind
from evalkit.results.trial import CaseRecord, Trial

_MAX_LISTED = 5
_JUDGE_FIX = "add --judge, or --allow-unjudged"


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    MISCONFIGURED = 2
    UNDECIDED = 3
    INTERRUPTED = 130


class CaseResult(NamedTuple):
    """The repeats of one case on one target. `missing` of them were never reached."""

    case: CaseRecord
    target: str
    trials: tuple[Trial, ...]
    missing: int

    @property
    def passes(self) -> int:
        return self.count_trials(Status.PASSED)

    @property
    def attempts(self) -> int:
        """The denominator of its rate: every planned trial that was not skipped."""
        return len(self.trials) + self.missing - self.count_trials(Status.SKIPPED)

    def count_trials(self, status: Status) -> int:
        return sum([trial.status is status for trial in self.trials])


class Verdict(NamedTuple):
    """An exit code, and the reasons for it that the run's counts do not already give."""

    exit_code: int
    reasons: tuple[str, ...]


type Problem = tuple[ExitCode, str]


def decide_verdict(
    info: RunInfo, results: Sequence[CaseResult], threshold_problems: Iterable[Problem] = ()
) -> Verdict:
    """Return the exit code of `results` under `info.policy`, with its reasons.

    Thresholds apply to a whole run, so the caller decides them and passes `threshold_problems`.
    """
    policy = info.policy
    trials = [trial for result in results for trial in result.trials]
    problems = _check_completeness(policy, trials, sum(result.missing for result in results))
    if policy.min_passes is None and policy.min_pass_rate is None:
        problems[:0] = _check_every_trial(policy, trials)
    else:
        measured = [result for result in results if result.attempts > result.missing]
        problems[:0] = [*_check_pass_counts(info, measured), *_check_pass_rates(info, measured)]
    problems += threshold_problems
    problems += _describe_overruns(info)
    reasons = [reason for _, reason in problems if reason]
    code = min((code for code, _ in problems if code), default=ExitCode.PASSED)
    if info.stop is not None:
        reasons.insert(0, info.stop.message)
        code = STOP_EXIT_CODES.get(info.stop.kind, code or ExitCode.UNDECIDED)
    return Verdict(int(code), tuple(reasons))


STOP_EXIT_CODES = {
    StopKind.INTERRUPTED: ExitCode.INTERRUPTED,
    StopKind.MISCONFIGURED: ExitCode.MISCONFIGURED,
}


def is_accepted(policy: Policy, trial: Trial) -> bool:
    """Return whether the trial passed, or is undecided under the waiver for having no judge."""
    return trial.status is Status.PASSED or (policy.allow_unjudged and trial.awaits_judge)


def _check_completeness(policy: Policy, trials: list[Trial], missing: int) -> list[Problem]:
    reasons = []
    skipped = [trial for trial in trials if trial.status is Status.SKIPPED]
    needs = ", ".join(sorted({need for trial in skipped for need in trial.unmet}))
    if skipped and len(skipped) == len(trials):
        reasons.append(f"every trial was skipped, so nothing was measured: set {needs}")
    elif skipped and not policy.allow_skipped:
        reasons.append(
            f"{format_count(len(skipped), 'trial')} skipped: set {needs}, or --allow-skipped"
        )
    if missing:
        reasons.append(f"the run is incomplete: {format_count(missing, 'trial')} never reached")
    return [(ExitCode.UNDECIDED, reason) for reason in reasons]


def _describe_overruns(info: RunInfo) -> Iterable[Problem]:
    """Concurrent trials overlap anyway, so only a serial run loses an isolation that it had."""
    for overrun in info.overruns[:_MAX_LISTED]:
        repeat = f" (repeat {overrun.repeat})" if info.repeats > 1 else ""
        yield (
            ExitCode.PASSED,
            f"the agent of {overrun.case} on {overrun.target}{repeat} was still running after its "
            "trial ended, and may have acted during "
            f"{format_count(overrun.trial_count, 'later trial')}; --workers stops such an agent",
        )
    if (unnamed_count := len(info.overruns) - _MAX_LISTED) > 0:
        yield ExitCode.PASSED, f"{format_count(unnamed_count, 'more agent')} outlived a trial"
    if any(overrun.is_serial for overrun in info.overruns):
        yield ExitCode.UNDECIDED, "those trials did not run alone, as concurrency=1 requires"


def _check_every_trial(policy: Policy, trials: list[Trial]) -> Iterable[Problem]:
    rejected = [trial for trial in trials if not is_accepted(policy, trial)]
    for status in (Status.FAILED, Status.ERRORED, Status.UNDECIDED):
        if matching := [trial for trial in rejected if trial.status is status]:
            reason = ""
            if unjudged := sum(trial.awaits_judge for trial in matching):
                reason = (
                    f"{format_count(unjudged, 'trial')} undecided for want of a judge: {_JUDGE_FIX}"
                )
            elif len(matching) < sum(trial.status is status for trial in trials):
                trial_count = format_count(len(matching), "undecided trial")
                reason = f"--allow-unjudged does not cover {trial_count}"
            yield ExitCode.FAILED if status is Status.FAILED else ExitCode.UNDECIDED, reason


def get_required_passes(info: RunInfo) -> int:
    """Return how many of its repeats each case must pass."""
    if info.policy.min_pass_rate is None:
        return info.policy.min_passes or info.repeats
    # Under a suite-wide rate alone, a repeated case must still pass once.
    return info.policy.min_passes or (1 if info.repeats > 1 else 0)


def _check_pass_counts(info: RunInfo, results: list[CaseResult]) -> Iterable[Problem]:
    minimum = get_required_passes(info)
    below_minimum = [
        result for result in results if count_accepted(info, result) + result.missing < minimum
    ]
    if below_minimum:
        suffix = " on {}" if len(info.targets) > 1 else ""
        names = [
            f"{r.case.id.key}{suffix.format(r.target)} ({r.passes} of {r.attempts})"
            for r in below_minimum[:_MAX_LISTED]
        ]
        names += [f"{len(below_minimum) - _MAX_LISTED} more"] * (len(below_minimum) > _MAX_LISTED)
        summary = "never passed" if minimum == 1 else f"passed fewer than {minimum} times"
        yield (
            _select_exit_code(below_minimum),
            f"{format_count(len(below_minimum), 'case')} {summary}: {', '.join(names)}",
        )


def _check_pass_rates(info: RunInfo, results: list[CaseResult]) -> Iterable[Problem]:
    minimum = info.policy.min_pass_rate
    for target in info.targets:
        target_results = [result for result in results if result.target == target]
        accepted = sum(count_accepted(info, result) for result in target_results)
        total = sum(result.attempts - result.missing for result in target_results)
        if minimum is not None and total and accepted / total < minimum:
            rate = f"{accepted} of {total} ({accepted / total:.1%})"
            yield (
                _select_exit_code(target_results),
                f"{target} passed {rate}, below the {minimum * 100:g}% required",
            )


def count_accepted(info: RunInfo, result: CaseResult) -> int:
    return sum(is_accepted(info.policy, trial) for trial in result.trials)


def _select_exit_code(results: list[CaseResult]) -> ExitCode:
    failed = any(result.count_trials(Status.FAILED) for result in results)
    return ExitCode.FAILED if failed else ExitCode.UNDECIDED
