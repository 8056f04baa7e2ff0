"""Events: what evalkit observed during a trial, other than messages and replies."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import ClassVar

from evalkit._utils.constraints import Count
from evalkit._utils.records import frozen
from evalkit.core.blobs import Blob
from evalkit.core.state import StateChange, format_state_value
from evalkit.core.tool_calls import ToolCall

EVENT_CLASSES: dict[str, type[Event]] = {}
"""Each subclass of `Event`, by its `tag`."""

# Takes a key and an event, which replaces any earlier event with that key.
type EventListener = Callable[[Hashable, Event], None]

event_listener: ContextVar[EventListener | None] = ContextVar("event_listener", default=None)
"""Receives an environment's events as they happen, in a process that may die before the end."""


@frozen
class Event:
    """The base class of the items of `Ledger.events`.

    Define each subclass in this module, so that it is loaded whenever a ledger is decoded.

    Attributes:
        tag: The subclass's unique name, which is serialized under the key `type`.
        entry_index: The index of the ledger entry that was the last when the event occurred.
    """

    tag: ClassVar[str]
    entry_index: Count

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        if EVENT_CLASSES.setdefault(cls.tag, cls) is not cls:
            raise TypeError(f"{cls.__name__} reuses the event tag {cls.tag!r}.")


@frozen
class EnvironmentOpened(Event):
    """The trial had an environment, so evalkit's record of calls to its tools is complete.

    Attributes:
        name: The environment's name.
        tools: The names of its tools.
        faults: A description of each `ToolFault` of the case.
    """

    tag = "environment"
    name: str
    tools: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()


@frozen
class CallObserved(Event):
    """A call of an environment's tool, as evalkit recorded it.

    Attributes:
        call: The call, with the result that the agent received.
        fault_index: The index in `EnvironmentOpened.faults` of the fault that it triggered.
    """

    tag = "call"
    call: ToolCall
    fault_index: Count | None = None


@frozen
class CallMisreported(Event):
    """A difference between the agent's report of a call and evalkit's record of it.

    Attributes:
        reported: The call in the agent's report, or `None` if the agent omitted it.
        observed: The call that evalkit recorded, or `None` if it was never made.
    """

    tag = "misreport"
    reported: ToolCall | None = None
    observed: ToolCall | None = None

    def describe(self) -> str:
        """Return the difference as one sentence."""
        reported, observed = (
            call and f"{call.name}({format_state_value(call.arguments)}) {call.status}"
            for call in (self.reported, self.observed)
        )
        if reported and observed:
            return f"the agent reported {reported}, but evalkit saw {observed}"
        if reported:
            return f"the agent reported {reported}, but evalkit saw no such call"
        return f"evalkit saw {observed}, which the agent did not report"


@frozen
class StateCaptured(Event):
    """The environment's state before the episode, and how it differed after the teardown.

    Attributes:
        before: The initial state, as JSON text.
        changes: The differences of the final state.
        gap: Why the final state may have changed further, or `None`.
    """

    tag = "state"
    before: Blob
    changes: tuple[StateChange, ...] = ()
    gap: str | None = None


@frozen
class ReferenceCaptured(Event):
    """The state that the calls of a `matches_reference_state` check left in a fresh environment.

    Attributes:
        calls_digest: Identifies the calls.
        before: The initial state, as JSON text.
        changes: The differences of the final state.
    """

    tag = "reference_state"
    calls_digest: str
    before: Blob
    changes: tuple[StateChange, ...] = ()
