"""Running an environment's code from any thread, with timeouts."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.threads import DaemonExecutor, is_async

_THREAD_POOL = DaemonExecutor()


class CallTimeoutError(Exception):
    """A function did not return within its timeout. `future` completes when it has stopped."""

    def __init__(self, future: Future[Any]) -> None:
        self.future = future


class Runtime:
    """Runs one session's sync code on one thread, and its async code on the trial's event loop.

    Thread-bound resources such as a `sqlite3.Connection` then stay valid between calls. While a
    call that timed out occupies that thread, other threads are used.
    """

    def __init__(self) -> None:
        self.loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._context = copy_context()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._blocking_future: Future[Any] | None = None
        self._async_futures: set[Future[Any]] = set()
        self._is_closed = False
        # The thread is not one of the agent's running calls while it is idle.
        Context().run(_THREAD_POOL.submit, self._run_jobs)

    def capture_context(self) -> None:
        """Run all later code with the caller's context variables."""
        self._context = copy_context()

    def set_variable[T](self, variable: ContextVar[T], value: T) -> None:
        """Set a context variable for every later call."""
        self._context.run(variable.set, value)

    def require_blockable(self, function: object, name: str) -> None:
        """Raise `ConfigError` if waiting for `function` on this thread would deadlock."""
        if is_async(function) and threading.current_thread() is self._loop_thread:
            raise ConfigError(
                f"{name} is async. In an async agent, write `await tools.acall(...)`."
            )

    def call(
        self, function: Callable[[], Any], timeout: float | None = None, *, is_bound: bool = True
    ) -> Any:
        """Call a sync or async function, and block until it returns.

        Args:
            function: The function to call.
            timeout: The seconds after which `CallTimeoutError` is raised.
            is_bound: Whether a sync function needs the session's thread.
        """
        result = function() if is_async(function) else self._call_sync(function, timeout, is_bound)
        if not inspect.isawaitable(result):
            return result
        if threading.current_thread() is self._loop_thread:
            raise ConfigError("An async function was called on the event loop. Use tools.acall.")
        future = self._context.copy().run(
            asyncio.run_coroutine_threadsafe, _capture_outcome(result), self.loop
        )
        self._async_futures.add(future)
        future.add_done_callback(self._async_futures.discard)
        if not _wait_until_done(future, timeout):
            future.cancel()
            raise CallTimeoutError(future)
        result, error = future.result()
        if error is not None:
            raise error
        return result

    async def acall(self, function: Callable[..., Any], *args: object) -> Any:
        """Call a sync or async function from the trial's task."""
        if is_async(function):
            return await function(*args)
        future = self._submit(partial(function, *args))
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.abandon(future)
            raise
        return await result if inspect.isawaitable(result) else result

    def abandon(self, future: Future[Any]) -> None:
        """Use other threads until `future`, which may occupy the session's thread, is done."""
        if not self._is_thread_blocked:
            self._blocking_future = future

    def cancel_async_calls(self) -> None:
        for future in list(self._async_futures):
            future.cancel()

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)

    @property
    def _is_thread_blocked(self) -> bool:
        return self._blocking_future is not None and not self._blocking_future.done()

    def _call_sync(self, function: Callable[[], Any], timeout: float | None, is_bound: bool) -> Any:
        future = self._submit(function, is_bound)
        if not _wait_until_done(future, timeout):
            if not future.cancel() and is_bound:
                self.abandon(future)
            raise CallTimeoutError(future)
        return future.result()

    def _submit(self, function: Callable[[], Any], is_bound: bool = True) -> Future[Any]:
        context = self._context.copy()

        def run_in_context() -> Any:
            return context.run(function)

        if not is_bound or self._is_thread_blocked or self._is_closed:
            return _THREAD_POOL.submit(run_in_context)
        future: Future[Any] = Future()

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(run_in_context())
                except BaseException as error:
                    future.set_exception(error)

        self._jobs.put(run_job)
        return future

    def _run_jobs(self) -> None:
        for job in iter(self._jobs.get, None):
            job()


def run_in_thread[T](function: Callable[..., T], *args: object) -> Awaitable[T]:
    """Call a blocking function on a daemon thread, whatever the loop's default executor is."""
    return asyncio.wrap_future(_THREAD_POOL.submit(function, *args))


def _wait_until_done(future: Future[Any], timeout: float | None) -> bool:
    # `wait` does not return for a future that is cancelled outside an executor.
    done: Future[None] = Future()
    future.add_done_callback(lambda _: done.set_result(None))
    return bool(wait([done], timeout).done)


async def _capture_outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A task that raised `SystemExit` would stop the event loop."""
    try:
        return await awaitable, None
    except (Exception, SystemExit) as error:
        return None, error
