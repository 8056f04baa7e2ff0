"""Calling the user's functions from checks, whether they are quick, blocking or async.

Checks are synchronous. In a run, a grader that has such a function is evaluated on a thread, so
that the function cannot delay other trials, and its awaitables are sent to the run's event loop.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any
lazy import asyncio

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.patterns import compile_lazily
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.core.outcomes import CallReference
from evalkit.core.tool_calls import ToolCall
lazy from evalkit._utils.event_loop import run_blocking
lazy from evalkit._utils.threads import call_user_function

type MaybeAwaitable[T] = T | Awaitable[T]
type PredicateReturn = MaybeAwaitable[bool | PredicateResult]
type Citation = int | CallReference | ToolCall

# How sqlite3, signal and greenlet reject another thread. They have no exception type for it.
_WRONG_THREAD = compile_lazily(r"\b(?:same|main|different) thread\b")

# Set only on a grading thread.
_run_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("run_loop", default=None)


def _is_bool(value: object) -> bool:
    value_type = type(value)
    return value_type is bool or (
        value_type.__module__ == "numpy" and value_type.__name__ in ("bool", "bool_")
    )


@frozen(init=False)
class PredicateResult:
    """A predicate's result with its explanation. Any predicate may return one in place of a bool.

    Args:
        passed: The bool that it replaces.
        detail: What the predicate found. It becomes the detail of the check's result.
        cites: What decided it: ledger indexes, tool calls of the evidence, or `CallReference`s.

    Raises:
        ConfigError: If an argument has the wrong type.
    """

    passed: bool
    detail: str
    cites: tuple[Citation, ...]

    def __init__(self, passed: bool, detail: str, *, cites: Iterable[Citation] = ()) -> None:
        if not _is_bool(passed):
            raise ConfigError(f"passed must be a bool, not {format_short_repr(passed)}.")
        if not isinstance(cites, Iterable):
            raise ConfigError(f"cites must be a list, not {format_short_repr(cites)}.")
        self.__attrs_init__(bool(passed), require_type("detail", detail, str), tuple(cites))

    def __bool__(self) -> bool:
        return self.passed


_PLAIN_RESULTS = {value: PredicateResult(value, "") for value in (False, True)}


def parse_predicate_result(result: object) -> PredicateResult:
    """Return a predicate's `result`. A bool has no detail, and another type is `GradingRefused`."""
    if isinstance(result, PredicateResult):
        return result
    if _is_bool(result):
        return _PLAIN_RESULTS[bool(result)]
    raise GradingRefused(
        RefusalReason.CHECK_CRASHED,
        f"the predicate returned {format_short_repr(result)}, not a bool. "
        "Return True or False, as in `bool(...)` or `... is not None`, or an ek.PredicateResult.",
    )


async def call_on_grading_thread[T](function: Callable[..., T], *args: object) -> T:
    """Call a `function` that evaluates checks, without blocking the running loop."""
    loop = asyncio.get_running_loop()

    def call() -> T:
        _run_loop.set(loop)
        return function(*args)

    result: T = await call_user_function(call)
    return result


def call_function[T](function: Callable[..., MaybeAwaitable[T]], *args: object) -> T:
    """Call a function of the user's from a check, and wait for its result if it is async."""
    try:
        result = function(*args)
    except Exception as error:
        if _run_loop.get() is None or not _WRONG_THREAD.search(str(error)):
            raise
        result = _call_async(function, *args)  # On the run's thread, which created the object.
    return _wait_for_result(result) if inspect.isawaitable(result) else result


async def _call_async[T](function: Callable[..., MaybeAwaitable[T]], *args: object) -> T:
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def _wait_for_result[T](awaitable: Awaitable[T]) -> T:
    """Await `awaitable` on an event loop, and block until it has a result."""

    async def capture_result() -> tuple[Any, BaseException | None]:
        _run_loop.set(None)
        try:
            return await awaitable, None
        except BaseException as error:  # `SystemExit` would stop the loop.
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            return None, error

    if (loop := _run_loop.get()) is not None:
        result, error = asyncio.run_coroutine_threadsafe(capture_result(), loop).result()
    else:
        result, error = run_blocking(capture_result())
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]
