"""The steps that turn a job into a stored trial.

    executor.start_episode(job, on_result), which delivers an EpisodeResult
    grade_episode(result, grader, judge) -> Trial
    recorder.add(trials)

The scheduler calls them in this order. A `GradingJob` already has its result, and skips the first.
"""

import os
import time
from collections.abc import Callable
from typing import Any, Protocol

from evalkit._utils.errors import GradingRefused
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import CheckResult, Outcome, Refusal, Status
from evalkit.core.predicates import call_on_grading_thread
from evalkit.episodes.result import EpisodeResult
from evalkit.grading.grader import Grader
from evalkit.results.judgment import Judgment, VerdictCache
from evalkit.results.trial import Trial
from evalkit.runner.jobs import ExecutionJob, TrialKey
lazy from evalkit.grading.judge import Judge

type ResultCallback = Callable[[ExecutionJob, EpisodeResult | BaseException], None]
"""An agent's error or timeout is the result's `ledger.failure`. An exception ends the run."""

_STATUS_BY_OUTCOME = {outcome: Status(outcome.value) for outcome in Outcome}


class Executor(Protocol):
    """Executes episodes, in this process or on workers."""

    overrun_probes: dict[int, Callable[[], bool]]
    """By trial index, whether the agent of a failed episode is still running."""

    def start_episode(self, job: ExecutionJob, on_result: ResultCallback) -> None:
        """Execute `job`, and call `on_result` once, at once if the episode never suspends."""

    async def aclose(self) -> None:
        """Stop the unfinished episodes."""


def create_skipped_result(job: ExecutionJob) -> EpisodeResult | None:
    """Return the result of a job whose `Case.needs` are not all set, or `None` if it can run."""
    if job.case.needs and (unmet := [name for name in job.case.needs if not os.environ.get(name)]):
        return EpisodeResult(Ledger(), time.time(), unmet=tuple(unmet))
    return None


async def grade_episode(
    result: EpisodeResult,
    grader: Grader[Any] | Refusal,
    judge: Judge | None,
    *,
    key: TrialKey,
    cache: VerdictCache | None = None,
) -> Trial:
    """Grade an episode with code checks, and then with the judge.

    Args:
        result: The episode's result.
        grader: The case's grader, or the reason why `result` cannot be graded.
        judge: The judge, or `None` to leave judged checks undecided.
        key: The identity of the trial.
        cache: The judge's earlier verdicts.

    Returns:
        The trial, neither redacted nor stored. It is errored if the episode failed.
    """
    ledger = result.ledger
    if result.unmet:
        return _build_trial(key, result, Status.SKIPPED)
    if isinstance(grader, Refusal):
        return create_errored_trial(key, result, grader)
    if ledger.failure is not None:
        return create_errored_trial(key, result, ledger.failure)
    try:
        if grader.calls_user_code:
            grade = await call_on_grading_thread(grader.grade_ledger, ledger)
        else:
            grade = grader.grade_ledger(ledger)
    except GradingRefused as error:
        return create_errored_trial(key, result, Refusal.from_error(error, error.reason))
    judgment = None
    if judge is not None:
        grade, judgment = await judge.settle(ledger, grade, cache=cache)
    return _build_trial(key, result, _STATUS_BY_OUTCOME[grade.outcome], grade.checks, judgment)


def create_errored_trial(key: TrialKey, result: EpisodeResult, refusal: Refusal) -> Trial:
    return _build_trial(key, result, Status.ERRORED, refusal=refusal)


def _build_trial(
    key: TrialKey,
    result: EpisodeResult,
    status: Status,
    checks: tuple[CheckResult, ...] = (),
    judgment: Judgment | None = None,
    refusal: Refusal | None = None,
) -> Trial:
    return Trial(
        key.case,
        key.target,
        key.repeat,
        status,
        checks,
        result.started,
        result.seconds,
        result.ledger.usage,
        refusal,
        judgment,
        result.unmet,
        result.ledger,
    )
