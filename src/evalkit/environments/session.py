"""One trial's instance of an environment, which executes and records the calls of its tools."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import AsyncExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
lazy from pathlib import Path

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason, ServiceError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.threads import is_async
from evalkit._utils.validation import format_suggestion
from evalkit.core.attachments import reject_attachments
from evalkit.core.events import (
    CallObserved,
    EnvironmentOpened,
    Event,
    EventListener,
    StateCaptured,
    event_listener,
)
from evalkit.core.tool_calls import CallStatus, ToolCall, mark_failed
from evalkit.core.tool_set import ToolError
from evalkit.core.turns import Approval
from evalkit.environments.environment import Environment
from evalkit.environments.faults import ToolFault
from evalkit.environments.live_state import LiveState
from evalkit.environments.runtime import CallTimeoutError, Runtime, run_in_thread
from evalkit.environments.snapshots import Snapshot
from evalkit.environments.tool_scope import ToolScope, tool_scope
from evalkit.environments.tools import BoundCall, CompiledTool, format_timeout, format_tool_error

TRIAL_ENDED = "The trial has ended, so its tools refuse calls."
_UNFINISHED_CALL = "The call was still running when the trial ended. It may have taken effect."
_STILL_RUNNING = "a tool was still running when the state was captured, and may change it further"
_WORLD_COPY_CHANGED = (
    "the target changed its own copy of the world, which is not the environment's state; "
    "give its tools to the Environment, and call them through turn.tools"
)
_STATE_UNREACHABLE = (
    "no tool has a `world` parameter, so the state cannot show what the tools changed; "
    "add that parameter, or give the Environment a snapshot="
)
_SETTLE_SECONDS = 1.0


@attrs.define(eq=False)
class CallRecord:
    """The latest status of one call. `turn` identifies the turn whose `ToolSet` made it."""

    call: ToolCall
    entry_index: int
    turn: object = None
    fault_index: int | None = None

    def to_event(self) -> CallObserved:
        return CallObserved(self.entry_index, self.call, self.fault_index)


class Session:
    """Create it on the trial's event loop, then await `open` and `close` in one task.

    Attributes:
        environment: The definition.
        records: Every call so far, in the order in which they started.
        exit_stack: Callbacks that `close` runs after it has captured the state.
        runtime: Runs code on the session's thread or its event loop.
        state: The live state. `state.value` is what the tools receive as `world`.
        directory: The trial's working directory, if the environment has one.
        mcp_url: The URL at which the tools are served, once an agent has asked for it.
        get_entry_index: Returns the index of the ledger's last entry.
        fatal_error: An error from a tool's service that must stop the run.
        target_world: The case's world and the copy that the target's factory took, if it did.
    """

    def __init__(self, environment: Environment, faults: Sequence[ToolFault] = ()) -> None:
        self.environment, self._faults = environment, faults
        self.records: list[CallRecord] = []
        self.exit_stack, self.runtime = AsyncExitStack(), Runtime()
        self._tool_scope = ToolScope(self.exit_stack)
        self.state = LiveState(environment, self.runtime)
        self.directory: Path | None = None
        self.mcp_url: str | None = None
        self.get_entry_index: Callable[[], int] = lambda: 0
        self.fatal_error: ServiceError | None = None
        self.captured_state: StateCaptured | None = None
        self.target_world: tuple[object, object] | None = None
        self._listener: EventListener | None = None
        self._fault_counts: Counter[int] = Counter()
        self._approved_calls: list[ToolCall] = []
        self._unfinished: set[Future[Any]] = set()  # The calls that may still change the state.
        self._start_count = 0
        self._has_state = False
        self._is_ended = threading.Event()
        self._record_lock, self._sync_tool_lock = threading.RLock(), threading.Lock()
        self._snapshot_lock = threading.Lock()

    async def open(self, case_name: str, world: object) -> None:
        """Create the live state from a copy of `world`, and capture it.

        Raises:
            GradingRefused: The factory or the snapshot failed.
        """
        self._listener = event_listener.get()
        if self._listener is not None:
            self._listener(self, self.list_events()[0])
        self.runtime.capture_context()
        with self._refuse_on_error("factory"):
            await self.state.create(case_name, world, self.exit_stack)
        if isinstance(self.state.value, os.PathLike):
            self.directory = self._tool_scope.directory = Path(self.state.value)
        self.runtime.set_variable(tool_scope, self._tool_scope)
        with self._refuse_on_error("snapshot"):
            self._has_state = await self.state.capture_initial()

    @property
    def is_ended(self) -> bool:
        """Whether calls are refused."""
        return self._is_ended.is_set()

    def refuse_calls(self) -> None:
        """Fail every later call without running or recording it."""
        with self._record_lock:
            self._is_ended.set()

    async def close(self) -> None:
        """Refuse further calls, capture the final state, and release every resource.

        Raises:
            GradingRefused: The snapshot or the teardown failed.
        """
        self.refuse_calls()
        try:
            gap = await self._wait_for_unfinished_calls()
            if self._has_state:
                self._has_state = False
                with self._refuse_on_error("snapshot"):
                    index, gap = self.get_entry_index(), gap or self._find_world_gap()
                    self.captured_state = await self.state.capture_final(index, gap)
        finally:
            try:
                self.runtime.cancel_async_calls()
                with self._refuse_on_error("teardown"):
                    await self.exit_stack.aclose()
            finally:
                self.runtime.close()
                self.state.value = None  # Frees a large state without waiting for the collector.

    def list_events(self) -> list[Event]:
        """Return the environment, its calls so far and, after `close`, its state."""
        faults = tuple(fault.describe() for fault in self._faults)
        names = tuple(self.environment.compiled_tools)
        return [
            EnvironmentOpened(0, self.environment.name, names, faults),
            *(record.to_event() for record in list(self.records)),
            *([self.captured_state] if self.captured_state else []),
        ]

    def apply_approval(self, approval: Approval, turn: object = None) -> None:
        """Allow one call with the approved arguments, or record the denial."""
        if (tool := self.environment.compiled_tools.get(approval.call.name)) is None:
            return
        if approval.approved:
            bound = tool.bind_or_fail(_restore_request(approval.call), None)
            self._approved_calls.append(bound.call if isinstance(bound, BoundCall) else bound)
        else:
            result = f"This call was denied, and did not run. {approval.reason}".strip()
            self._add_record(attrs.evolve(approval.call, status="denied", result=result), turn)

    def execute(self, call: ToolCall, turn: object = None) -> ToolCall:
        """Execute and record `call`, and return a copy of its record. Any thread may call this."""
        if call.aliases or call.took_effect:  # Only the session may state what ran.
            call = attrs.evolve(call, aliases=(), took_effect=False)
        tool = self.environment.compiled_tools.get(call.name)
        if tool is not None:
            self.runtime.require_blockable(tool.tool.function, f"The tool {call.name}")
        bound = self._bind_call(tool, call)
        with self._record_lock:
            if self._is_ended.is_set():
                return mark_failed(call, TRIAL_ENDED)
            if tool is None or not isinstance(bound, BoundCall):
                failed_call = bound.call if isinstance(bound, BoundCall) else bound
                return attrs.evolve(self._add_record(failed_call, turn).call)
            call = bound.call
            if (approved_call := self._take_approval(call)) is not None:
                call = attrs.evolve(call, id=approved_call.id)
            elif tool.tool.needs_approval:
                call = attrs.evolve(call, status=CallStatus.PENDING, result=None)
                return attrs.evolve(self._add_record(call, turn).call)
            call_index = len(self.records)
            record = self._add_record(mark_failed(call, _UNFINISHED_CALL), turn)
            if (fault := self._trigger_fault(record)) is not None:
                self._publish_record(record)
        run_tool = partial(self._run_tool, tool, bound._replace(call=call), call_index)
        record.call = self._run_with_fault(call, run_tool, tool.tool.timeout, fault)
        self._publish_record(record)
        return attrs.evolve(record.call)

    async def aexecute(self, call: ToolCall, turn: object = None) -> ToolCall:
        """Like `execute`, without blocking the event loop."""
        return await run_in_thread(self.execute, call, turn)

    def _bind_call(self, tool: CompiledTool | None, call: ToolCall) -> BoundCall | ToolCall:
        if tool is not None:
            return tool.bind_or_fail(call, self.state.value)
        hint = format_suggestion(call.name, self.environment.compiled_tools)
        return mark_failed(call, f"There is no tool {call.name!r}. {hint}")

    def _add_record(self, call: ToolCall, turn: object) -> CallRecord:
        record = CallRecord(call, self.get_entry_index(), turn)
        self.records.append(record)
        self._publish_record(record)
        return record

    def _publish_record(self, record: CallRecord) -> None:
        if self._listener is not None and not self.is_ended:
            self._listener(record, record.to_event())

    def _find_world_gap(self) -> str | None:
        """Return a gap if the trial's writes may have gone somewhere other than the state."""
        has_run = any(record.call.status is CallStatus.EXECUTED for record in self.records)
        if has_run and self.state.is_unreachable:
            return _STATE_UNREACHABLE
        original, copy = self.target_world or (None, None)
        if original != copy and any(Snapshot(original).iterate_changes(copy)):
            return _WORLD_COPY_CHANGED
        return None

    def _take_approval(self, call: ToolCall) -> ToolCall | None:
        matches = [
            index
            for index, approved in enumerate(self._approved_calls)
            if (approved.name, approved.arguments) == (call.name, call.arguments)
        ]
        return self._approved_calls.pop(matches[0]) if matches else None

    def _trigger_fault(self, record: CallRecord) -> ToolFault | None:
        for index, fault in enumerate(self._faults):
            if self._fault_counts[index] != fault.times and fault.matches(record.call):
                self._fault_counts[index] += 1
                record.fault_index = index
                return fault
        return None

    def _run_with_fault(
        self,
        call: ToolCall,
        run_tool: Callable[[float | None], ToolCall],
        timeout: float | None,
        fault: ToolFault | None,
    ) -> ToolCall:
        if fault is None:
            return run_tool(timeout)
        if fault.executes:
            call = run_tool(timeout)
            call = attrs.evolve(call, took_effect=call.status is CallStatus.EXECUTED)
        if fault.delay is not None:
            if self._is_ended.wait(min(fault.delay, timeout or fault.delay)):
                return mark_failed(call, TRIAL_ENDED)
            if timeout is not None:
                if fault.delay >= timeout:
                    return mark_failed(call, format_timeout(timeout))
                timeout -= fault.delay
        if not fault.executes and not fault.replaces_outcome:
            call = run_tool(timeout)
        return fault.apply(call)

    def _run_tool(
        self, tool: CompiledTool, bound: BoundCall, call_index: int, timeout: float | None
    ) -> ToolCall:
        environment = self.environment
        # A tool with a timeout may hang, so it gets the session's thread only if it needs it.
        is_bound = tool.world is not None or (environment.factory is not None and timeout is None)
        uses_state = is_bound or environment.snapshot is not None
        is_serialized = uses_state and not is_async(tool.tool.function)
        with self._sync_tool_lock if is_serialized else nullcontext():
            try:
                with self._track_changes(call_index, bound.call) if uses_state else nullcontext():
                    result = self.runtime.call(bound.execute, timeout, is_bound=is_bound)
                    reject_attachments("A tool's result", result)
                    result = to_json_value(result)
                return attrs.evolve(bound.call, status=CallStatus.EXECUTED, result=result)
            except CallTimeoutError:
                return mark_failed(bound.call, format_timeout(tool.tool.timeout))
            except CancelledError:
                return mark_failed(bound.call, _UNFINISHED_CALL)
            except (Exception, SystemExit) as error:
                if isinstance(error, ServiceError) and error.fatal:
                    self.fatal_error = error
                return mark_failed(bound.call, format_tool_error(error))

    @contextmanager
    def _track_changes(self, call_index: int, call: ToolCall) -> Iterator[None]:
        """Attribute the changes of the enclosed call to it, unless another call overlapped it."""
        running: Future[Any] = Future()
        with self._record_lock:
            if self._is_ended.is_set():
                raise ToolError(TRIAL_ENDED)
            self._unfinished = {future for future in self._unfinished if not future.done()}
            is_alone = not self._unfinished
            self._unfinished.add(running)
            start_count = self._start_count = self._start_count + 1
        is_finished = True
        try:
            with self._snapshot_lock:
                self.state.start_call()
            yield
        except CallTimeoutError as error:
            is_finished = error.future.done()
            with self._record_lock:
                self._unfinished.add(error.future)
            raise
        finally:
            if is_finished:
                with self._snapshot_lock:
                    is_alone = is_alone and start_count == self._start_count
                    self.state.finish_call((call_index, call.name) if is_alone else None)
            running.set_result(None)

    async def _wait_for_unfinished_calls(self) -> str | None:
        """Return a gap if a call that can change the state does not finish shortly."""
        with self._record_lock:
            futures = [future for future in self._unfinished if not future.done()]
        if futures:
            await run_in_thread(wait, futures, _SETTLE_SECONDS)
        with self._record_lock:
            futures = [future for future in self._unfinished if not future.done()]
        if futures:
            self.runtime.abandon(futures[0])
        return _STILL_RUNNING if futures else None

    @contextmanager
    def _refuse_on_error(self, step: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            is_own = isinstance(error, ConfigError)
            cause = str(error) if is_own else f"{type(error).__name__}: {error}"
            raise GradingRefused(
                RefusalReason.EPISODE_FAILED,
                f"the {step} of environment {self.environment.name!r} failed: {cause}",
            ) from (None if is_own else error)


def _restore_request(call: ToolCall) -> ToolCall:
    arguments = call.arguments if call.raw_arguments is None else call.raw_arguments
    return ToolCall(call.name, arguments, id=call.id)
