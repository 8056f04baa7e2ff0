"""The scheduler: it runs jobs through the pipeline concurrently, and decides when to stop."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing, closing, suppress

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason, StoreError
from evalkit._utils.garbage_collection import raise_collection_threshold
from evalkit.core.outcomes import Refusal, Status
from evalkit.core.scope import run_scope, trial_timer
from evalkit.episodes.result import EpisodeResult
from evalkit.results.run import Run
from evalkit.results.run_info import Stop, StopKind
from evalkit.results.trial import Trial
from evalkit.runner.budget import Budget, create_fatal_stop
from evalkit.runner.execution import LocalExecutor
from evalkit.runner.jobs import ExecutionJob, GradingJob, Job
from evalkit.runner.options import (
    DEFAULT_CONCURRENCY,
    DEFAULT_TIMEOUT,
    GradingOptions,
    Observer,
    create_run_scope,
)
from evalkit.runner.overruns import OverrunTracker
from evalkit.runner.pipeline import (
    Executor,
    create_errored_trial,
    create_skipped_result,
    grade_episode,
)
from evalkit.storage.recorder import Recorder
lazy from evalkit.runner.workers.remote import Pool, RemoteExecutor
lazy from evalkit.suites.references import add_reference_states

INTERRUPTED = Stop(StopKind.INTERRUPTED, "interrupted; finished trials are kept")
_UNFINISHED_OPT_IN = Refusal(
    RefusalReason.EPISODE_FAILED,
    "this opt-in case was started and never finished. It may have had side effects, so it is not "
    "executed again unless you name it in a new run",
)


# Agents that never suspend run back to back, until the unrecorded work exceeds either bound.
_MAX_GROUP_SECONDS = 0.002
_MAX_GROUP_FRACTION = 1 / 32  # Of the recorded trials.


class Scheduler:
    """Runs the jobs of one run. Create it on the event loop, and call `aclose` at the end.

    The episodes that end in one iteration of the loop are graded as a group, and then recorded with
    one write, before any of them is reported and before more agent code runs.
    """

    def __init__(
        self,
        recorder: Recorder,
        options: GradingOptions,
        budget: Budget,
        *,
        timeout: float | None = None,
        pool: Pool | None = None,
    ) -> None:
        self._recorder, self._budget = recorder, budget
        self._judge, self._fail_fast = options.get("judge"), options.get("fail_fast")
        self._observer = options.get("observer") or Observer()
        self._concurrency = options.get("concurrency") or DEFAULT_CONCURRENCY
        self._overruns = OverrunTracker(recorder.info.overruns, is_serial=self._concurrency == 1)
        self._scope = create_run_scope(options, recorder.secrets, self._observer.notice)
        # A result that may stop the run is recorded before the next agent starts.
        self._group_seconds = 0 if self._fail_fast or budget.has_limit else _MAX_GROUP_SECONDS
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] | None = None
        self._error: BaseException | None = None
        # A job is in flight from its start until it is recorded, and passes through these.
        self._jobs_in_flight: dict[int, Job] = {}
        self._results: list[tuple[Job, EpisodeResult]] = []
        self._grading_tasks: set[asyncio.Task[None]] = set()
        self._trials: dict[int, Trial] = {}
        self._executor: Executor
        if pool is None:
            self._executor = LocalExecutor(self._scope, timeout or DEFAULT_TIMEOUT)
        else:
            self._executor = RemoteExecutor(self._scope, pool, has_judge=self._judge is not None)

    async def run_jobs(self, jobs: Iterable[Job]) -> None:
        """Run `jobs` until all are recorded or the budget has a `stop`.

        Trials in flight when a limit is reached finish, because they are already paid for. After
        any other stop, or an exception, they are discarded, and their agents run until `aclose`.
        """
        with run_scope.set(self._scope), trial_timer.set(None):
            try:
                await self._run_pipeline(iter(jobs))
            except asyncio.CancelledError, KeyboardInterrupt:
                await self._record_finished_episodes()
                raise asyncio.CancelledError from None
            finally:
                while self._grading_tasks:
                    self._grading_tasks.pop().cancel()
                self._update_overruns()

    async def aclose(self) -> None:
        try:
            await self._executor.aclose()
        finally:
            await self._scope.aclose()

    async def _run_pipeline(self, jobs: Iterator[Job]) -> None:
        while (stop := self._budget.stop) is None or stop.kind is StopKind.BUDGET:
            if stop is None:
                self._start_jobs(jobs)
            if not self._jobs_in_flight:
                return
            if self._results or self._error:
                # A failure may be due to Ctrl-C, which is delivered only in the next iteration.
                await self._grade_results(defer_failures=True)
                await asyncio.sleep(0)  # Timers and Ctrl-C must run, even if no agent suspends.
            else:
                self._wakeup = self._loop.create_future()
                await self._wakeup
            await self._grade_results()
            if self._error is not None:
                raise self._error

    async def _record_finished_episodes(self) -> None:
        """Record what needs no waiting. A failure may be due to the interruption, and is left."""
        with suppress(StoreError):
            for job, result in self._results:
                if result.ledger.failure is None and not self._may_suspend(job):
                    await self._grade_result(job, result)
            self._record_trials()

    def _start_jobs(self, jobs: Iterator[Job]) -> None:
        deadline = time.monotonic() + self._group_seconds
        max_result_count = len(self._recorder.trials) * _MAX_GROUP_FRACTION
        while len(self._jobs_in_flight) < self._concurrency and (job := next(jobs, None)):
            self._jobs_in_flight[job.key.trial_index] = job
            if isinstance(job, GradingJob):
                self._results.append((job, job.result))
            else:
                self._start_episode(job)
            is_late = self._results and time.monotonic() >= deadline
            if is_late or len(self._results) > max_result_count or self._error:
                return

    def _start_episode(self, job: ExecutionJob) -> None:
        if (skipped_result := create_skipped_result(job)) is not None:
            self._results.append((job, skipped_result))
            return
        if job.case.opt_in:  # A placeholder, so that a resume does not repeat the side effects.
            result = EpisodeResult.from_failure(_UNFINISHED_OPT_IN)
            trial = create_errored_trial(job.key, result, _UNFINISHED_OPT_IN)
            self._recorder.add({job.key.trial_index: trial})
        if self._overruns.count_trial_start():
            self._update_overruns()  # Stored immediately, in case the process is killed.
            self._recorder.store.update_run(self._recorder.info)
        self._executor.start_episode(job, self._receive_result)

    def _receive_result(self, job: ExecutionJob, result: EpisodeResult | BaseException) -> None:
        if isinstance(result, BaseException):
            self._error = self._error or result
        else:
            self._results.append((job, result))
            if probe := self._executor.overrun_probes.pop(job.key.trial_index, None):
                self._overruns.watch_agent(job.key, probe)
            self._scope.secrets.rescan_environment()  # The next agent may replace a credential.
        self._wake_pipeline()

    def _wake_pipeline(self) -> None:
        if (wakeup := self._wakeup) is not None and not wakeup.done():
            wakeup.set_result(None)

    async def _grade_results(self, *, defer_failures: bool = False) -> None:
        """Grade `_results` and record the trials. Grading that may suspend gets its own task."""
        results, self._results = self._results, []
        for job, result in results:
            if defer_failures and result.ledger.failure is not None:
                self._results.append((job, result))
                continue
            if not self._may_suspend(job):
                await self._grade_result(job, result)
                continue
            # Not `create_task`, which would use the task factory of the caller's loop.
            task = asyncio.Task(self._grade_in_task(job, result), loop=self._loop, eager_start=True)
            if not task.done():
                self._grading_tasks.add(task)
                task.add_done_callback(self._grading_tasks.discard)
        self._record_trials()

    def _may_suspend(self, job: Job) -> bool:
        """Return whether grading `job` calls a judge, or the user's checks or tools."""
        if self._judge is not None or (job.case is not None and job.case.environment is not None):
            return True
        return not isinstance(grader := job.grader, Refusal) and grader.calls_user_code

    async def _grade_in_task(self, job: Job, result: EpisodeResult) -> None:
        try:
            await self._grade_result(job, result)
            if asyncio.current_task() in self._grading_tasks:  # It has missed its group.
                self._record_trials()
        except BaseException as error:  # KeyboardInterrupt must not escape from the loop.
            self._error = self._error or error
        self._wake_pipeline()

    async def _grade_result(self, job: Job, result: EpisodeResult) -> None:
        grader = job.grader
        if job.case is not None and job.case.environment is not None and not result.unmet:
            try:
                result = result._replace(ledger=await add_reference_states(result.ledger, job.case))
            except GradingRefused as error:
                grader = Refusal.from_error(error, error.reason)
        self._trials[job.key.trial_index] = await grade_episode(
            result, grader, self._judge, key=job.key, cache=self._recorder
        )

    def _record_trials(self) -> None:
        """Redact and store `_trials`, then notify the observer and charge the budget."""
        if not self._trials:
            return
        trials, self._trials = self._trials, {}
        for index, trial in zip(trials, self._recorder.add(trials), strict=True):
            is_regrade = isinstance(self._jobs_in_flight.pop(index), GradingJob)
            self._observer.trial_finished(trial)
            if stop := self._find_stop(trial, is_regrade=is_regrade):
                self._budget.request_stop(stop)
            simulator_usage = self._scope.take_simulator_usage()
            self._budget.charge_trial(trial, simulator_usage, is_regrade=is_regrade)

    def _find_stop(self, trial: Trial, *, is_regrade: bool) -> Stop | None:
        refusal, judgment = trial.refusal, trial.judgment
        if not is_regrade and refusal is not None and refusal.fatal:
            return create_fatal_stop(refusal.detail, refusal.status)
        if judgment is not None and judgment.fatal:
            return create_fatal_stop(f"the judge failed: {judgment.problem}", judgment.status)
        if self._fail_fast and trial.status in (Status.FAILED, Status.ERRORED):
            return Stop(StopKind.FAIL_FAST, f"stopped at {trial.case_id}, which {trial.status}")
        return None

    def _update_overruns(self) -> None:
        if (overruns := self._overruns.overruns) != self._recorder.info.overruns:
            self._recorder.info = attrs.evolve(self._recorder.info, overruns=overruns)


async def complete_run(
    recorder: Recorder,
    jobs: Iterable[Job],
    options: GradingOptions,
    budget: Budget,
    *,
    timeout: float | None = None,
    pool: Pool | None = None,
    done_count: int = 0,
) -> Run:
    """Run `jobs` and finish the recorder's run, of which `done_count` trials need no job."""
    observer = options.get("observer") or Observer()
    with closing(recorder.writer), raise_collection_threshold():
        observer.run_started(recorder.info, done_count)
        scheduler = Scheduler(recorder, options, budget, timeout=timeout, pool=pool)
        try:
            async with aclosing(scheduler):
                await scheduler.run_jobs(jobs)
        except asyncio.CancelledError:
            with suppress(StoreError):
                recorder.finish(INTERRUPTED)
            raise
        is_complete = len(recorder.trials) == len(recorder.plan)
        run = recorder.finish(get_effective_stop(budget.stop, is_complete=is_complete))
    if recorder.writer.was_restored:
        observer.notice(recorder.writer.describe_deletion())
    return run


def get_effective_stop(stop: Stop | None, *, is_complete: bool) -> Stop | None:
    """Return `stop`, or `None` if it is a limit that left no trial unexecuted."""
    is_limit = stop is not None and stop.kind in (StopKind.BUDGET, StopKind.FAIL_FAST)
    return None if is_limit and is_complete else stop
