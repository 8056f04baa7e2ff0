"""Executing recorded calls in a fresh environment."""

from collections.abc import Iterable, Sequence

from evalkit.core.events import Event
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import Approval
from evalkit.environments.environment import Environment
from evalkit.environments.faults import ToolFault
from evalkit.environments.session import Session
lazy from evalkit._utils.event_loop import run_blocking


async def areplay_calls(
    environment: Environment,
    world: object,
    calls: Iterable[ToolCall],
    *,
    faults: Sequence[ToolFault] = (),
    case_name: str = "",
) -> list[Event]:
    """Execute `calls` in order, each as approved, and return the session's events.

    The last event is the `StateCaptured`, if the environment has a state.

    Raises:
        GradingRefused: The environment's factory, snapshot or teardown failed.
    """
    session = Session(environment, faults)
    try:
        await session.open(case_name, world)
        for call in calls:
            session.apply_approval(Approval(call, approved=True))
            await session.aexecute(call)
    finally:
        await session.close()
    return session.list_events()


def replay_calls(
    environment: Environment,
    world: object,
    calls: Iterable[ToolCall],
    *,
    faults: Sequence[ToolFault] = (),
    case_name: str = "",
) -> list[Event]:
    """Like `areplay_calls`, from blocking code."""
    return run_blocking(
        areplay_calls(environment, world, calls, faults=faults, case_name=case_name)
    )
