"""Context variables through which lower layers reach the current run and trial."""

import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from evalkit._utils.redaction import Secrets
from evalkit.core.replies import Usage


class RunScope:
    """State that lasts for one run, on one event loop. Create it on that loop's thread.

    `notify` receives one-line messages for the progress display, such as for a retry.
    """

    def __init__(
        self,
        *,
        secrets: Secrets | None = None,
        requests_per_minute: float | None = None,
        notify: Callable[[str], None] = lambda _notice: None,
    ) -> None:
        self.secrets = secrets or Secrets.from_environment()
        self.requests_per_minute = requests_per_minute
        self.notify = notify
        # The usage of simulated users, which is in no ledger. It counts against the budget.
        self.simulator_usage: list[Usage] = []
        self.thread_id = threading.get_ident()
        self._resources: dict[Hashable, Any] = {}
        self._close_callbacks: list[Callable[[], Awaitable[object]]] = []

    def get_or_create[T](self, key: Hashable, factory: Callable[[], T]) -> T:
        """Return the run's resource for `key`, such as a client. `factory` creates it once."""
        if key not in self._resources:
            self._resources[key] = factory()
        resource: T = self._resources[key]
        return resource

    def take_simulator_usage(self) -> list[Usage]:
        """Return `simulator_usage`, and clear it."""
        usages, self.simulator_usage = self.simulator_usage, []
        return usages

    def add_close_callback(self, callback: Callable[[], Awaitable[object]]) -> None:
        self._close_callbacks.append(callback)

    async def aclose(self) -> None:
        """Await the close callbacks, in reverse order."""
        while self._close_callbacks:
            await self._close_callbacks.pop()()


class TrialTimer:
    """Measures the agent's time in one trial. It is paused while waiting for a rate limit."""

    __slots__ = ("_pause_count", "_paused_at", "_start")

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._pause_count = 0
        self._paused_at = 0.0

    def get_elapsed_seconds(self) -> float:
        return (self._paused_at if self._pause_count else time.perf_counter()) - self._start

    def pause(self) -> None:
        if not self._pause_count:
            self._paused_at = time.perf_counter()
        self._pause_count += 1

    def resume(self) -> None:
        self._pause_count -= 1
        if not self._pause_count:
            self._start += time.perf_counter() - self._paused_at


run_scope: ContextVar[RunScope | None] = ContextVar("run_scope", default=None)
trial_timer: ContextVar[TrialTimer | None] = ContextVar("trial_timer", default=None)


def get_secrets() -> Secrets:
    """Return the current run's secrets or, outside a run, those of the environment."""
    scope = run_scope.get()
    return Secrets.from_environment() if scope is None else scope.secrets


@contextmanager
def pause_trial_timer() -> Iterator[None]:
    """Pause the current trial's timer, if any, for a wait that is not the agent's."""
    timer = trial_timer.get() or TrialTimer()
    timer.pause()
    try:
        yield
    finally:
        timer.resume()
