"""Building blocks for mutations: the edits of a graded reply that make a check fail or pass.

Each check declares its mutations in its `CheckType`. A mutation is only a candidate: it counts
once the check has been evaluated on the edited ledger.
"""

import re
from collections.abc import Callable
from typing import Any

import attrs

from evalkit.core.events import StateCaptured
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.replies import Reply, Usage
from evalkit.core.state import StateChange
from evalkit.core.tool_calls import ToolCall

type Mutation = Callable[[Replied], Replied]


def set_fields(**fields: Any) -> Mutation:
    """Return a mutation that replaces these fields of the reply."""
    return lambda entry: attrs.evolve(entry, reply=attrs.evolve(entry.reply, **fields))


def append_text(text: str) -> Mutation:
    """Return a mutation that appends `text` to the reply's text."""
    return lambda entry: set_fields(text=f"{entry.text} {text}")(entry)


def append_calls(*calls: ToolCall) -> Mutation:
    """Return a mutation that appends `calls` to the reply's tool calls."""
    return lambda entry: set_fields(tool_calls=[*(entry.reply.tool_calls or ()), *calls])(entry)


def minimize_reply(entry: Replied) -> Replied:
    """Replace the reply with a minimal one, which satisfies any check that only forbids."""
    reply = Reply("-", tool_calls=(), delegations=(), usage=Usage(0, 0, 0.0))
    return attrs.evolve(entry, reply=reply, seconds=0.0)


def create_matching_value(expected: Any) -> Any:
    """Return a value that matches `expected`, with `None` for each pattern or predicate."""
    if isinstance(expected, dict):
        return {key: create_matching_value(item) for key, item in expected.items()}
    if isinstance(expected, list):
        return [create_matching_value(item) for item in expected]
    if expected in (str, int, float, bool, list, dict):
        return expected()
    return None if callable(expected) or isinstance(expected, re.Pattern) else expected


def replace_state_changes(ledger: Ledger, changes: tuple[StateChange, ...]) -> Ledger:
    """Return `ledger` with `changes` as the changes of its state, if it has one."""
    events = [
        attrs.evolve(event, changes=changes) if isinstance(event, StateCaptured) else event
        for event in ledger.events
    ]
    return attrs.evolve(ledger, events=tuple(events))
