"""Running blocking code on daemon threads, which block neither the event loop nor exit."""

import asyncio
import inspect
import os
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Any

type _Job = Callable[[], None]
type _Outcome = tuple[Any, BaseException | None]

_IDLE_TIMEOUT_SECONDS = 5.0

# The current trial's blocking calls that have not returned. A thread cannot be cancelled.
running_calls: ContextVar[set[object] | None] = ContextVar("running_calls", default=None)


class _Worker:
    """A daemon thread. The standard pool's threads are joined at exit, hung or not."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        threading.Thread(target=self._run_jobs, name="evalkit-agent", daemon=True).start()

    def _run_jobs(self) -> None:
        while True:
            try:
                self.jobs.get(timeout=_IDLE_TIMEOUT_SECONDS)()
            except Empty:
                with suppress(ValueError):  # Not idle: an executor holds it between calls.
                    _pool.idle_workers.remove(self)
                    return
            _pool.deliver_outcomes()


class _Pool:
    """The idle workers, the jobs that may run on any thread, and the outcomes of finished jobs.

    Waking a thread costs more than a quick job. One worker therefore runs the shared jobs in
    sequence, and a standby worker takes over as soon as one of them blocks.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle_workers: list[_Worker] = []
        self.outcomes: deque[tuple[asyncio.Future[_Outcome], _Outcome]] = deque()
        self._shared_jobs: deque[_Job] = deque()
        self._standby_lock = threading.Lock()  # Held from a worker's wakeup until it runs.

    def acquire_worker(self) -> _Worker:
        try:
            return self.idle_workers.pop()
        except IndexError:
            return _Worker()

    def submit(self, job: _Job) -> None:
        self._shared_jobs.append(job)
        self._wake_standby_worker()

    def deliver_outcomes(self) -> None:
        """Pass `outcomes` to their futures, with one wakeup of each event loop."""
        outcomes_by_loop = defaultdict(list)
        for future, outcome in _drain_queue(self.outcomes):
            outcomes_by_loop[future.get_loop()].append((future, outcome))
        for loop, outcomes in outcomes_by_loop.items():
            with suppress(RuntimeError):  # The run is over, and its loop closed.
                loop.call_soon_threadsafe(_set_results, outcomes)

    def _wake_standby_worker(self) -> None:
        if self._standby_lock.acquire(blocking=False):
            try:
                worker = self.acquire_worker()
            except RuntimeError:  # No thread can start. The next job tries again.
                self._standby_lock.release()
                raise
            worker.jobs.put(partial(self._run_shared_jobs, worker))

    def _run_shared_jobs(self, worker: _Worker) -> None:
        self._standby_lock.release()
        self.deliver_outcomes()
        for job in _drain_queue(self._shared_jobs):
            if self._shared_jobs or self.outcomes:
                with suppress(RuntimeError):
                    self._wake_standby_worker()
            job()
        self.idle_workers.append(worker)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # A child has none of the threads.


def _drain_queue[T](queue: deque[T]) -> Iterator[T]:
    with suppress(IndexError):  # Another thread took the last item.
        while queue:
            yield queue.popleft()


def _set_results(outcomes: list[tuple[asyncio.Future[_Outcome], _Outcome]]) -> None:
    for future, outcome in outcomes:
        if not future.done():
            future.set_result(outcome)


def _register_call(token: object) -> set[object]:
    """Add a blocking call to `running_calls`, and return the set from which to discard it."""
    if (calls := running_calls.get()) is None:
        calls = set()
    calls.add(token)
    return calls


class ThreadAffinityExecutor:
    """Runs blocking callables on one dedicated thread.

    Thread-bound resources, such as a `sqlite3.Connection`, then stay valid between calls.

    Attributes:
        is_single_use: Whether only one call will follow, which then needs no dedicated thread.
    """

    __slots__ = ("_context", "_worker", "is_single_use")

    def __init__(self, is_single_use: bool = False) -> None:
        self._worker: _Worker | None = None
        self.is_single_use = is_single_use

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Call a function, sync or async, and await its result if that is awaitable."""
        result = (
            function(*args) if is_async(function) else await self.call_blocking(function, *args)
        )
        return await result if type(result) is not str and inspect.isawaitable(result) else result

    async def call_blocking[T](self, function: Callable[..., T], *args: object) -> T:
        """Call a blocking function on this executor's thread."""
        if self._worker is None:
            self._context = copy_context()
            self._worker = None if self.is_single_use else _pool.acquire_worker()
        worker, context = self._worker, self._context
        future: asyncio.Future[_Outcome] = asyncio.Future()
        calls = _register_call(future)

        def run_job() -> None:
            try:
                outcome: _Outcome = context.run(function, *args), None
            except BaseException as error:
                outcome = None, error
            calls.discard(future)
            _pool.outcomes.append((future, outcome))

        (_pool.submit if worker is None else worker.jobs.put)(run_job)
        try:
            result, error = await future
        except asyncio.CancelledError:
            if worker is not None:  # The call may never return. The worker is reused once it has.
                self._worker = None
                worker.jobs.put(partial(_pool.idle_workers.append, worker))
            raise
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def release(self) -> None:
        """Return the thread to the pool."""
        if self._worker is not None:
            _pool.idle_workers.append(self._worker)
            self._worker = None


def call_user_function(function: Callable[..., Any], *args: object) -> Awaitable[Any]:
    """Call one function of the user's, sync or async, without blocking the loop."""
    return ThreadAffinityExecutor(is_single_use=True).call(function, *args)


class DaemonExecutor(ThreadPoolExecutor):
    """A loop's default executor under which a hung `asyncio.to_thread` cannot block exit."""

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        calls = _register_call(future)

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)
            calls.discard(future)

        _pool.submit(run_job)
        return future


def is_async(function: object) -> bool:
    """Return whether a call of `function` runs none of its code until the result is awaited."""
    if type(function) is FunctionType and not function.__dict__:  # The usual case, and faster.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )
