"""Replaying examples and impostors in a case's episode and, if it has one, its environment."""

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
lazy import asyncio

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit.core.events import StateCaptured
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Refusal
from evalkit.core.replies import Reply
from evalkit.core.scope import RunScope, run_scope
from evalkit.core.state import StateChange
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.turns import Answer, Turn
from evalkit.episodes.replay import Replay, replay_episode
from evalkit.grading.grader import Example
from evalkit.suites.case import Case
lazy from evalkit._utils.event_loop import create_event_loop, run_blocking
lazy from evalkit.environments.directory import edit_files
lazy from evalkit.environments.faults import ToolFault
lazy from evalkit.environments.observer import Observer
lazy from evalkit.environments.replay import areplay_calls
lazy from evalkit.environments.session import Session
lazy from evalkit.environments.tools import format_timeout
lazy from evalkit.suites.references import REFERENCE_TIMEOUT_SECONDS, add_reference_states

type IdleAgent = Callable[[Turn], Answer] | Sequence[Reply]

_SHORTEST_DELAY_SECONDS = 1e-6
_shared_loop: ContextVar[tuple[asyncio.AbstractEventLoop, RunScope] | None]
_shared_loop = ContextVar("shared_loop", default=None)


@contextmanager
def share_replay_scope() -> Iterator[None]:
    """Make the enclosed replays share a loop and a run's caches, such as of initial states."""
    if _shared_loop.get() is not None:
        yield
        return
    loop, scope = create_event_loop(), RunScope()
    token = _shared_loop.set((loop, scope))
    try:
        yield
    finally:
        _shared_loop.reset(token)
        run_blocking(scope.aclose(), loop=loop)


def replay_example_ledger(case: Case[Any], example: Example) -> Ledger:
    """Return the ledger of `example`. Its calls and `files` take effect in a fresh environment."""
    if case.environment is None and not example.files:
        return replay_episode(case.episode, example.replies, seconds=example.seconds)
    return _run_replay(_replay(case, example.replies, example.files or {}, example.seconds))


def create_idle_replayer(case: Case[Any]) -> Callable[[IdleAgent], Ledger]:
    """Return a function that replays an agent which makes no call. The environment opens once."""
    if case.environment is None:
        return lambda agent: replay_episode(case.episode, agent)
    idle = _run_replay(_replay(case, None, {}, 0.0))

    def replay_agent(agent: IdleAgent) -> Ledger:
        ledger = replay_episode(case.episode, agent)
        return attrs.evolve(ledger, failure=idle.failure or ledger.failure, events=idle.events)

    return replay_agent


def replay_state_changes(
    case: Case[Any], calls: Sequence[ToolCall]
) -> tuple[StateChange, ...] | None:
    """Return the changes that `calls` make in a fresh environment, or `None` if unknown."""
    environment = case.environment
    if environment is None:
        return None
    faults = [_remove_delay(case, fault) for fault in case.faults]
    known_calls = [call for call in calls if call.name in environment.compiled_tools]
    replay = areplay_calls(
        environment, case.world, known_calls, faults=faults, case_name=case.id.key
    )
    try:
        events = _run_replay(asyncio.wait_for(replay, case.timeout or REFERENCE_TIMEOUT_SECONDS))
    except GradingRefused, ConfigError, OSError:
        return None
    return next((e.changes for e in events if isinstance(e, StateCaptured) and not e.gap), None)


def _run_replay[T](coroutine: Coroutine[Any, Any, T]) -> T:
    with share_replay_scope():
        shared = _shared_loop.get()
        assert shared is not None
        loop, scope = shared

        async def run_in_scope() -> T:
            run_scope.set(scope)
            return await coroutine

        return run_blocking(run_in_scope(), loop=loop, close=False)


async def _replay(
    case: Case[Any],
    replies: Sequence[Reply] | None,
    files: Mapping[str, str | None],
    seconds: float,
) -> Ledger:
    """Without `replies`, the environment is opened and closed, and no episode is executed."""
    replay = Replay(case.episode, replies or ())
    timeout = case.timeout or REFERENCE_TIMEOUT_SECONDS
    try:
        if case.environment is None:
            raise ConfigError("files= needs a case with an Environment.from_directory")
        session = Session(case.environment, [_remove_delay(case, each) for each in case.faults])
        session.get_entry_index = replay.driver.get_entry_index
        observer = Observer(session, lambda turn: _execute_calls(replay, turn))
        replay.answer = observer.answer
        async with asyncio.timeout(timeout):
            try:
                await session.open(case.id.key, case.world)
                if files:
                    if session.directory is None:
                        raise ConfigError("files= needs a case with an Environment.from_directory")
                    edit_files(session.directory, files)
                if replies is not None:
                    await case.episode.execute(replay.driver)
            finally:
                await session.close()
        return await add_reference_states(observer.complete_ledger(replay.finish(seconds)), case)
    except TimeoutError:
        detail = f"the replay took more than {timeout:g} s; Case(timeout=) raises it"
        return Ledger(failure=Refusal(RefusalReason.TIMED_OUT, detail))
    except (GradingRefused, ConfigError, OSError) as error:
        return Ledger(failure=Refusal.from_error(error, RefusalReason.EPISODE_FAILED))


async def _execute_calls(replay: Replay, turn: Turn) -> Answer:
    reply = await replay.get_recorded_answer(turn)
    names = {spec.name for spec in turn.tools.specs}
    for call in (reply.tool_calls or ()) if isinstance(reply, Reply) else ():
        if call.name in names and call.status in (CallStatus.EXECUTED, CallStatus.FAILED):
            await turn.tools.aexecute(call)
    return reply


def _remove_delay(case: Case[Any], fault: ToolFault) -> ToolFault:
    """Return a fault that has the outcome of `fault`, without its wait."""
    if fault.delay is None or case.environment is None:
        return fault
    timeout = case.environment.compiled_tools[fault.tool_name].tool.timeout
    if timeout is None or fault.delay < timeout:
        return attrs.evolve(fault, delay=_SHORTEST_DELAY_SECONDS)
    return ToolFault(
        fault.tool_name,
        error=format_timeout(timeout),
        executes=fault.executes,
        times=fault.times,
        arguments=fault.arguments,
    )
