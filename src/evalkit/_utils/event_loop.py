"""Running a coroutine from blocking code, whether or not an event loop is already running."""

import asyncio
import atexit
import inspect
import os
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from evalkit._utils.threads import DaemonExecutor

type _LoopCallback = Callable[[asyncio.AbstractEventLoop], None]

_SHUTDOWN_TIMEOUT_SECONDS = 0.5

# An async client is bound to the loop that opened its connections, and may outlive one call.
_idle_loops: list[asyncio.AbstractEventLoop] = []
if hasattr(os, "register_at_fork"):  # A child must not share its parent's selector.
    os.register_at_fork(after_in_child=_idle_loops.clear)


def create_event_loop() -> asyncio.AbstractEventLoop:
    """Return a new event loop whose default executor cannot block exit."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonExecutor())
    return loop


def run_blocking[T](
    coroutine: Coroutine[Any, Any, T],
    *,
    loop: asyncio.AbstractEventLoop | None = None,
    close: bool = True,
) -> T:
    """Run `coroutine` on its own event loop, and return its result.

    Ctrl-C cancels it, and a second Ctrl-C raises at once. Unlike `asyncio.run`, this does not wait
    indefinitely for tasks and threads that ignore cancellation.

    Args:
        coroutine: The coroutine to run.
        loop: A loop from `create_event_loop`, to share between calls. The default is the loop
            of the previous call, whose leftover tasks were cancelled.
        close: Whether to close `loop` afterwards, if it is given.

    Raises:
        KeyboardInterrupt: The coroutine was cancelled, and propagated the cancellation.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_nested = False
    else:
        is_nested = True
    release_loop = _recycle_loop if loop is None else _close_loop if close else None
    loop = loop or _acquire_loop()
    task = loop.create_task(coroutine)
    try:
        with _cancel_on_interrupt(loop, task):
            return (_run_task_in_thread if is_nested else _run_task)(loop, task, release_loop)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def _run_task[T](
    loop: asyncio.AbstractEventLoop, task: asyncio.Task[T], release_loop: _LoopCallback | None
) -> T:
    try:
        try:
            run_ignoring_system_exit(loop.run_until_complete, task)
            return task.result()
        except KeyboardInterrupt:
            # It interrupted code that was blocking the loop. Let the task clean up.
            if task.done():
                raise
            task.cancel()
            return loop.run_until_complete(task)
    finally:
        if release_loop is not None:
            release_loop(loop)


def run_ignoring_system_exit(
    run_loop: Callable[..., object], *main_tasks: asyncio.Task[Any]
) -> None:
    """Call `run_loop(*main_tasks)`, and again whenever another task calls `sys.exit`.

    asyncio would end the process, even with code 0. Code that awaits that task gets the error.
    """
    while True:
        try:
            run_loop(*main_tasks)
            return
        except SystemExit as error:
            frames = traceback.walk_tb(error.__traceback__)
            is_in_task = any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame, _ in frames)
            if not is_in_task or any(task.done() for task in main_tasks):
                raise


def _acquire_loop() -> asyncio.AbstractEventLoop:
    try:
        return _idle_loops.pop()
    except IndexError:
        return create_event_loop()


def _recycle_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Keep `loop` for the next call, unless a task that ignored cancellation would resume in it."""
    _cancel_tasks(loop)
    if asyncio.all_tasks(loop):
        _shut_down_loop(loop)
    else:
        _idle_loops.append(loop)


@atexit.register
def _close_idle_loops() -> None:
    while _idle_loops:
        _close_loop(_idle_loops.pop())


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    _cancel_tasks(loop)
    _shut_down_loop(loop)


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> None:
    if pending_tasks := asyncio.all_tasks(loop):
        for task in pending_tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(pending_tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS))


def _shut_down_loop(loop: asyncio.AbstractEventLoop) -> None:
    closing = loop.create_task(loop.shutdown_asyncgens())
    loop.run_until_complete(asyncio.wait([closing], timeout=_SHUTDOWN_TIMEOUT_SECONDS))
    loop.set_exception_handler(lambda _loop, _context: None)  # Abandoned tasks are expected.
    loop.close()


def _run_task_in_thread[T](
    loop: asyncio.AbstractEventLoop, task: asyncio.Task[T], release_loop: _LoopCallback | None
) -> T:
    future: Future[T] = DaemonExecutor().submit(
        copy_context().run, _run_task, loop, task, release_loop
    )
    return future.result()


@contextmanager
def _cancel_on_interrupt(
    loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]
) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.getsignal(signal.SIGINT)
    if not is_main_thread or not callable(previous):
        yield
        return
    interrupt_count = 0

    def handle_interrupt(_signal: int, _frame: object) -> None:
        nonlocal interrupt_count
        interrupt_count += 1
        if interrupt_count > 1:
            raise KeyboardInterrupt
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
