"""Executing episodes in this process, each against a fresh agent and within its timeout."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import copy_context

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit._utils.threads import running_calls
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Refusal
from evalkit.core.progress import TurnListener
from evalkit.core.scope import RunScope, TrialTimer, run_scope, trial_timer
from evalkit.core.tool_set import NO_TOOLS
from evalkit.core.turns import Answer, Turn
from evalkit.episodes.driver import Driver, generate_conversation_ids, is_interruption
from evalkit.episodes.result import EpisodeResult
from evalkit.runner.jobs import ExecutionJob
from evalkit.runner.pipeline import ResultCallback
from evalkit.targets.target import LiveAgent
lazy from evalkit.environments.observer import Observer
lazy from evalkit.environments.session import Session
lazy from evalkit.environments.tool_set import SessionToolSet

TEARDOWN_SECONDS = 60.0
# The time that a cancelled agent has to stop, before its task is abandoned.
GRACE_SECONDS = 2.0
BLOCKED_LOOP_HINT = (
    "An async agent blocked the event loop: await the call, or make the agent a plain def"
)

_TIMEOUT_POLL_SECONDS = 0.05
_STALL_POLL_SECONDS = 0.25
# Test runners use SIGALRM, and runtimes that Python can embed use SIGURG and SIGUSR2.
_STALL_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)


class LocalExecutor:
    """Executes episodes on the running event loop, and enforces their timeouts.

    Attributes:
        listener: Receives each update of a turn as it happens.
        overrun_probes: By trial index, for an episode that failed, a function that
            returns whether its agent is still running.
    """

    def __init__(self, scope: RunScope, default_timeout: float) -> None:
        self.listener: TurnListener | None = None
        self.overrun_probes: dict[int, Callable[[], bool]] = {}
        self._default_timeout = default_timeout
        self._loop = asyncio.get_running_loop()
        self._conversation_ids = generate_conversation_ids()
        self._context = copy_context()
        self._context.run(run_scope.set, scope)
        self._executions: dict[int, _Execution] = {}
        self.watchdog = StallWatchdog(self._executions.values())
        self._poll_handle = self._loop.call_later(_TIMEOUT_POLL_SECONDS, self._enforce_timeouts)

    def start_episode(self, job: ExecutionJob, on_result: ResultCallback) -> None:
        """Execute `job`, and call `on_result` once, at once if the episode never suspends."""
        timeout = job.case.timeout or self._default_timeout
        execution = _Execution(self, job, timeout, on_result)
        self._executions[job.key.trial_index] = execution
        # A copy of the context, so that no agent sees another's context variables.
        execution.task = asyncio.Task(
            execution.run(), loop=self._loop, context=self._context.copy(), eager_start=True
        )

    def read_ledger(self, job: ExecutionJob) -> Ledger:
        """Return the ledger of the running `job` so far. Any thread may call this."""
        execution = self._executions.get(job.key.trial_index)
        return Ledger() if execution is None else execution.read_ledger()

    async def aclose(self) -> None:
        """Cancel the unfinished episodes, and wait up to `GRACE_SECONDS` for their teardown."""
        self._poll_handle.cancel()
        self.watchdog.close()
        if tasks := [each.task for each in self._executions.values() if each.task.cancel()]:
            await asyncio.wait(tasks, timeout=GRACE_SECONDS)

    def _enforce_timeouts(self) -> None:
        self._poll_handle = self._loop.call_later(_TIMEOUT_POLL_SECONDS, self._enforce_timeouts)
        self.watchdog.record_heartbeat()
        for execution in list(self._executions.values()):
            execution.enforce_timeout()


class _Execution:
    """One episode's setup, turns and teardown, in one task as async context managers require.

    The result does not wait for `task`, so that a task that ignores cancellation can be abandoned.
    """

    task: asyncio.Task[None]

    def __init__(
        self, executor: LocalExecutor, job: ExecutionJob, timeout: float, on_result: ResultCallback
    ) -> None:
        self._executor, self._job, self._on_result = executor, job, on_result
        self._timeout = self._allowed_seconds = timeout
        self._agent, self._timer = LiveAgent(), TrialTimer()
        answer: Callable[[Turn], Awaitable[Answer]] = self._agent.answer
        self._observer: Observer | None = None
        if job.case.environment is not None:
            self._observer = Observer(Session(job.case.environment, job.case.faults), answer)
            answer = self._observer.answer
        self.driver = Driver(
            answer,
            self._timer.get_elapsed_seconds,
            sender=job.case.episode.sender,
            ids=executor._conversation_ids,
            listener=executor.listener,
        )
        self._running_calls: set[object] = set()
        self._started, self._seconds = time.time(), 0.0
        self._abandon_deadline: float | None = None
        self._is_tearing_down = False

    @property
    def is_overdue(self) -> bool:
        if self._abandon_deadline is None:
            return self._timer.get_elapsed_seconds() > self._allowed_seconds
        return time.monotonic() > self._abandon_deadline

    @property
    def is_current(self) -> bool:
        """Whether the caller runs in this execution's task, or in one that its agent started."""
        return trial_timer.get() is self._timer

    def read_ledger(self) -> Ledger:
        ledger = self.driver.ledger
        return ledger if self._observer is None else self._observer.complete_ledger(ledger)

    def is_agent_running(self) -> bool:
        return bool(self._running_calls) or not self.task.done()

    def extend_deadline(self, seconds: float) -> None:
        """Add `seconds` for which another trial blocked the loop. Latencies still include them."""
        self._allowed_seconds += seconds
        if self._abandon_deadline is not None:
            self._abandon_deadline += seconds

    def enforce_timeout(self) -> None:
        """Cancel the task if it is overdue, and abandon it if it is overdue a second time."""
        if not self.is_overdue:
            return
        self.record_timeout()
        self.task.cancel()
        if self._abandon_deadline is None:
            self._seconds, self._abandon_deadline = self._timeout, time.monotonic() + GRACE_SECONDS
        else:
            self._set_result(self._build_result())

    def record_timeout(self, *, is_blocking: bool = False) -> None:
        if self._observer is not None:
            self._observer.session.refuse_calls()
        if self._is_tearing_down:
            detail = f"the tear-down took more than {TEARDOWN_SECONDS:g} s"
        else:
            detail = f"no result within the limit of {self._timeout:g} s; Case(timeout=) raises it"
        if is_blocking:
            detail = f"{detail}. {BLOCKED_LOOP_HINT}"
        self.driver.fail(Refusal(RefusalReason.TIMED_OUT, detail))

    async def run(self) -> None:
        trial_timer.set(self._timer)
        running_calls.set(self._running_calls)
        try:
            await self._execute_phases()
            self._set_result(self._build_result())
        except BaseException as error:  # The scheduler re-raises it, and must not wait forever.
            self._set_result(error)

    async def _execute_phases(self) -> None:
        setup_seconds = 0.0
        try:
            await self._set_up()
            setup_seconds = self._timer.get_elapsed_seconds()
            await self._job.case.episode.execute(self.driver)
        except BaseException as error:
            self._record_error(error)
        finally:
            elapsed_seconds = self._timer.get_elapsed_seconds()
            self._seconds = elapsed_seconds - setup_seconds
            # If the agent blocked the loop, `enforce_timeout` could not run.
            if elapsed_seconds > self._allowed_seconds:
                self.record_timeout()
            self._abandon_deadline = time.monotonic() + TEARDOWN_SECONDS
            self._is_tearing_down = True
            try:
                await self._tear_down()
            except BaseException as error:
                self._record_error(error, "the tear-down failed: ")

    async def _set_up(self) -> None:
        """Create the trial's resources. This counts towards the timeout, but not the latency."""
        job, tools = self._job, NO_TOOLS
        if self._observer is not None:
            session = self._observer.session
            session.get_entry_index = self.driver.get_entry_index
            await session.open(job.case.id.key, job.case.world)
            tools = SessionToolSet(session)
        await self._agent.start(job.target, job.world, tools)
        if not self._agent.is_async and job.case.episode.has_one_turn:
            self._agent.expect_one_turn()

    async def _tear_down(self) -> None:
        """Release the trial's resources, even after a failed setup or a timeout."""
        try:
            await self._agent.close()
        finally:
            if self._observer is not None:
                try:
                    await self._observer.session.close()
                except GradingRefused as error:
                    self._record_error(error)

    def _build_result(self) -> EpisodeResult:
        return EpisodeResult(self.read_ledger(), self._started, self._seconds)

    def _set_result(self, result: EpisodeResult | BaseException) -> None:
        index = self._job.key.trial_index
        if self._executor._executions.pop(index, None) is None:
            return  # The task was abandoned, and has finished after all.
        if isinstance(result, EpisodeResult) and result.ledger.failure is not None:
            self._executor.overrun_probes[index] = self.is_agent_running
        self._on_result(self._job, result)

    def _record_error(self, error: BaseException, prefix: str = "") -> None:
        # The origin of a cancellation is unknown: an agent may cancel its own task, and a
        # TaskGroup can leave the count raised. A run that is stopping discards the trial anyway.
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            while task is not None and task.uncancel():
                pass
        elif is_interruption(error):
            raise error
        refusal = Refusal.from_error(error, RefusalReason.AGENT_FAILED)
        if prefix:
            refusal = Refusal(refusal.reason, prefix + refusal.detail, refusal.traceback)
        self.driver.fail(refusal)


class StallWatchdog:
    """Interrupts an async agent that blocks the event loop past its timeout.

    Cancellation cannot reach such an agent, but a signal can if the loop is on the main thread.
    Create the watchdog on the loop's thread, and call `record_heartbeat` regularly from the loop.
    """

    def __init__(self, executions: Collection[_Execution]) -> None:
        self.executions = executions
        self.record_heartbeat()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll_stalls, args=[_STALL_SIGNAL], daemon=True)
        if (
            _STALL_SIGNAL is not None
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(_STALL_SIGNAL) in (signal.SIG_DFL, _interrupt_blocking_agent)
        ):
            signal.signal(_STALL_SIGNAL, _interrupt_blocking_agent)
            _watchdogs.append(self)
            self._thread.start()

    def record_heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._last_heartbeat

    def close(self) -> None:
        if _STALL_SIGNAL is not None and self in _watchdogs:
            self._closed.set()
            self._thread.join()  # Without its handler, the signal would terminate the process.
            _watchdogs.remove(self)
            if not _watchdogs:
                signal.signal(_STALL_SIGNAL, signal.SIG_DFL)

    def _poll_stalls(self, signal_number: int) -> None:
        while not self._closed.wait(_STALL_POLL_SECONDS):
            is_stalled = self.stalled_seconds > GRACE_SECONDS
            if is_stalled and any(execution.is_overdue for execution in list(self.executions)):
                signal.pthread_kill(threading.main_thread().ident or 0, signal_number)


# A process has one handler for the signal, however many runs share its loop.
_watchdogs: list[StallWatchdog] = []


def _interrupt_blocking_agent(_signal: int, _frame: object) -> None:
    executions = (execution for watchdog in _watchdogs for execution in watchdog.executions)
    blocker = next((each for each in executions if each.is_current and each.is_overdue), None)
    if blocker is None:
        return
    for watchdog in _watchdogs:
        for execution in watchdog.executions:
            if execution is not blocker:
                execution.extend_deadline(watchdog.stalled_seconds)
        watchdog.record_heartbeat()
    blocker.record_timeout(is_blocking=True)
    raise asyncio.CancelledError
