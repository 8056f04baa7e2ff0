"""Attributing a framework's events to a trial, including the events of background tasks.

A task inherits the context of the trial that created it. That does not prove whom it works for:
a worker that one trial starts may go on to serve the others.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, override

import attrs

from evalkit._utils.records import frozen
from evalkit.adapters.recorder import CallRecord, CallRequest, ToolCallRecorder
from evalkit.core.capture import EvidenceKind
from evalkit.core.replies import Reply

BACKGROUND_TIMEOUT_SECONDS = 1.0

_ALL_EVENTS = (EvidenceKind.TOOL_CALLS, EvidenceKind.DELEGATIONS, EvidenceKind.USAGE)
_UNATTRIBUTED = "a background task or thread {} that cannot be attributed to one trial"
_STILL_RUNNING = (
    "the background task {} was still running when the trial ended; await it, or start and "
    "cancel it in the target's factory"
)
_RUN_COROUTINES = ("AbstractAgent.run", "Runner.run", ".ainvoke", "BaseTool.arun")
_LIBRARY_PATH = re.compile(r"[\\/](site-packages|dist-packages|asyncio|evalkit[\\/]adapters)[\\/]")

_active_trials: set[TrialMonitor] = set()


@frozen
class _Scope:
    """`recorder` is `None` in a target's factory. `task` runs the factory or the turn."""

    trial: TrialMonitor
    recorder: ToolCallRecorder | None
    task: asyncio.Task[Any] | None
    is_background: bool = False
    may_be_shared: bool = False


_scope: ContextVar[_Scope | None] = ContextVar("evalkit_scope", default=None)


class TrialMonitor:
    """One trial's recorders and background tasks, as an async context manager."""

    def __init__(self) -> None:
        self.latest_recorder: ToolCallRecorder | None = None
        self.has_worker = False
        self.loop = asyncio.get_running_loop()
        self._recorders: set[ToolCallRecorder] = set()

    async def __aenter__(self) -> Self:
        _active_trials.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._wait_for_background_tasks()
        finally:
            _active_trials.discard(self)
            for recorder in self._recorders:
                if recorder.has_events:
                    recorder.progress.amend_reply(recorder.build_report(Reply(), is_final=True))

    @contextmanager
    def enter_scope(self, recorder: ToolCallRecorder | None = None) -> Iterator[None]:
        """Attribute events to `recorder`. Without one, only background tasks are recorded."""
        if recorder is not None:
            self.latest_recorder = recorder
            self._recorders.add(recorder)
        token = _scope.set(_Scope(self, recorder, asyncio.current_task()))
        try:
            yield
        finally:
            _scope.reset(token)

    def add_gap(self, reason: str, *kinds: EvidenceKind) -> None:
        if self.latest_recorder is not None:
            self.latest_recorder.add_gap(reason, *kinds)

    async def _wait_for_background_tasks(self) -> None:
        """Wait for the tasks that may still act for this trial, and mark those that outlast it."""
        tasks = {
            task: scope.trial
            for task in asyncio.all_tasks()
            if (scope := task.get_context().get(_scope)) and self._may_be_served_by(task, scope)
        }
        if running := [task for task, owner in tasks.items() if owner in _active_trials]:
            await asyncio.wait(running, timeout=BACKGROUND_TIMEOUT_SECONDS)
        for task, owner in tasks.items():
            if not task.done() and (owner is self or owner.has_worker):
                self.add_gap(_STILL_RUNNING.format(_get_task_name(task)), *_ALL_EVENTS)

    def _may_be_served_by(self, task: asyncio.Task[Any], scope: _Scope) -> bool:
        if task is scope.task:
            return False
        if scope.trial is self:
            return _is_user_task(task) or _is_run_task(task)
        if scope.recorder is None and scope.trial in _active_trials:
            return False  # The other trial's factory owns it.
        return _is_user_task(task) and list(_find_root_tasks(task, scope.task)) == [task]


class _UnattributedRecorder(ToolCallRecorder):
    """Marks every active trial as partial, since the events may belong to any of them."""

    def __init__(self, *, is_agent_code: bool) -> None:
        super().__init__()
        self._is_agent_code = is_agent_code

    @override
    def add_calls(self, requests: Iterable[CallRequest], **options: bool) -> list[CallRecord]:
        records = super().add_calls(requests, **options)
        for record in records:
            _mark_active_trials(f"made a call of {record.call.name}", *_ALL_EVENTS)
        return records

    @override
    def add_usage(self, *args: Any, **options: Any) -> None:
        if self._is_agent_code:  # A judge or a simulated user may use the same framework.
            _mark_active_trials("made a request", EvidenceKind.USAGE, EvidenceKind.DELEGATIONS)


def _mark_active_trials(event: str, *kinds: EvidenceKind) -> None:
    for trial in tuple(_active_trials):
        trial.add_gap(_UNATTRIBUTED.format(event), *kinds)


def get_recorder() -> ToolCallRecorder | None:
    """Return the recorder for the caller's events, or `None` if they concern no trial."""
    if not _active_trials:
        return None
    scope = _resolve_scope()
    if scope is None:
        return _UnattributedRecorder(is_agent_code=False)
    if scope.trial not in _active_trials:
        return _UnattributedRecorder(is_agent_code=True)
    if scope.recorder is None:
        return scope.trial.latest_recorder if scope.is_background else None
    if scope.may_be_shared and len(_active_trials) > 1:
        return _UnattributedRecorder(is_agent_code=True)
    return scope.recorder


def is_in_background() -> bool:
    """Whether the caller of `get_recorder` runs in a task that the turn does not await."""
    scope = _scope.get()
    return scope is not None and scope.is_background


def _resolve_scope() -> _Scope | None:
    scope = _scope.get()
    if scope is None or scope.may_be_shared:
        return scope
    try:
        task = asyncio.current_task()
    except RuntimeError:  # A thread, which its caller's context has already classified.
        return scope
    if task is None or task.get_loop() is not scope.trial.loop:
        return scope
    roots = list(_find_root_tasks(task, scope.task))
    may_be_shared = any(map(_is_user_task, roots))
    if may_be_shared or any(map(_is_run_task, roots)):
        scope.trial.has_worker |= may_be_shared
        scope = attrs.evolve(scope, is_background=True, may_be_shared=may_be_shared)
        _scope.set(scope)  # Inherited by the framework's subtasks, whose awaiters asyncio loses.
    return scope


def _find_root_tasks(task: Any, turn_task: object) -> Iterator[Any]:
    """Yield the tasks that nothing awaits, among `task` and its awaiters below `turn_task`."""
    graph = asyncio.capture_call_graph(task, limit=0)
    graphs = [graph] if graph else []
    while graphs:
        graph = graphs.pop()
        if graph.future is not turn_task:
            graphs += graph.awaited_by
            if not graph.awaited_by and isinstance(graph.future, asyncio.Task):
                yield graph.future


def _is_user_task(task: asyncio.Task[Any]) -> bool:
    """Libraries keep tasks of their own, such as an MCP session's, that call no tools."""
    code = getattr(task.get_coro(), "cr_code", None)
    return code is not None and not _LIBRARY_PATH.search(code.co_filename)


def _is_run_task(task: asyncio.Task[Any]) -> bool:
    return _get_task_name(task).endswith(_RUN_COROUTINES)


def _get_task_name(task: asyncio.Task[Any]) -> str:
    return getattr(task.get_coro(), "__qualname__", task.get_name())
