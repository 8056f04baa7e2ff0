"""An environment's state as checks read it: JSON data, and changes addressed by JSON Pointer."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

import attrs

from evalkit._utils.constraints import Count
from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr
from evalkit.core.blobs import Blob
from evalkit.core.capture import NotCaptured

type Path = tuple[str, ...]

DELETED: Any = sentinel("DELETED")
"""In `changes_state`, expects that nothing is at a pointer."""

_POINTER = re.compile(r"(/([^/~]|~[01])*)*")
_MAX_VALUE_CHARACTERS = 120


@frozen
class StateChange:
    """One difference between two states.

    Attributes:
        path: The JSON Pointer of the value, such as `/orders/7/status`.
        kind: `added`, `changed` or `deleted`.
        before: The earlier value, or `None` if it was added.
        after: The later value, or `None` if it was deleted.
        call_index: The index, among the ledger's `CallObserved` events, of the last call that
            changed this path. It is `None` if the change cannot be attributed to a call.
        tool: The name of that call's tool.
    """

    path: str
    kind: Literal["added", "changed", "deleted"]
    before: Any = attrs.field(default=None, hash=False)
    after: Any = attrs.field(default=None, hash=False)
    call_index: Count | None = None
    tool: str | None = None

    def describe(self) -> str:
        """Return the change as one line, with long values truncated."""
        before, after = format_state_value(self.before), format_state_value(self.after)
        if isinstance(self.before, str) and isinstance(self.after, str):
            before, after = _format_differing_texts(self.before, self.after)
        text = {"added": f"added {after}", "deleted": f"deleted {before}"}.get(
            self.kind, f"{before} -> {after}"
        )
        return f"{self.path or '(root)'}: {text}{f' (by {self.tool})' if self.tool else ''}"


class State:
    """The state of a trial's environment, before the episode and after the agent's teardown.

    Attributes:
        changes: The differences between `before` and `after`.
    """

    __slots__ = ("_blob", "changes")

    def __init__(self, before: Blob, changes: tuple[StateChange, ...]) -> None:
        self._blob, self.changes = before, changes

    @property
    def before(self) -> Any:
        """The initial state as JSON data. Each read returns a new copy."""
        return _parse_state(self._blob)

    @property
    def after(self) -> Any:
        """The final state as JSON data. Each read returns a new copy."""
        changes = [attrs.evolve(c, after=json.loads(json.dumps(c.after))) for c in self.changes]
        return apply_changes(self.before, changes)

    def read_shared_states(self) -> tuple[Any, Any]:
        """Return `before` and `after` without copying. The caller must not modify them."""
        before = _parse_shared_state(self._blob)
        return before, apply_changes(before, self.changes)

    def __repr__(self) -> str:
        return f"<State with {len(self.changes)} changes>"


def _parse_state(blob: Blob) -> Any:
    try:
        return json.loads(blob.read_bytes())
    except ValueError:
        raise NotCaptured("the stored state is not valid JSON after redaction") from None


_parse_shared_state = lru_cache(maxsize=4)(_parse_state)


def apply_changes(state: Any, changes: Iterable[StateChange]) -> Any:
    """Return `state` with `changes` applied. It shares the unchanged values with `state`."""
    root = {"": state}
    copies: dict[int, object] = {}  # Holding a copy keeps its id from being reused.
    try:
        for change in changes:
            *parents, last = ("", *parse_pointer(change.path))
            container: Any = root
            for token in parents:
                key = int(token) if isinstance(container, list) else token
                if id(container[key]) not in copies:
                    copied = container[key] = container[key].copy()
                    copies[id(copied)] = copied
                container = container[key]
            if isinstance(container, list) and change.kind == "added":
                container.append(change.after)
            elif change.kind != "deleted":
                container[int(last) if isinstance(container, list) else last] = change.after
            elif isinstance(container, list):
                container.pop()  # Lists are compared by index, so only a tail is deleted.
            else:
                del container[last]
    except LookupError, AttributeError, TypeError, ValueError:
        raise NotCaptured("the stored changes do not fit the state after redaction") from None
    return root[""]


def parse_pointer(pointer: object) -> Path:
    """Return the tokens of a JSON Pointer (RFC 6901), or raise `ConfigError`."""
    if not isinstance(pointer, str) or not _POINTER.fullmatch(pointer):
        raise ConfigError(
            f"{format_short_repr(pointer)} is not a JSON Pointer. Write it as '/orders/7/status', "
            "with ~1 for a / in a key and ~0 for a ~."
        )
    return tuple(token.replace("~1", "/").replace("~0", "~") for token in pointer.split("/")[1:])


def format_pointer(path: Iterable[object]) -> str:
    return "".join(f"/{str(token).replace('~', '~0').replace('/', '~1')}" for token in path)


def resolve_path(state: Any, path: Path) -> Any:
    """Return the value at `path`, or `DELETED` if there is none."""
    for token in path:
        if isinstance(state, dict):
            state = state.get(token, DELETED)
        elif isinstance(state, list) and re.fullmatch("0|[1-9][0-9]*", token):
            state = state[int(token)] if int(token) < len(state) else DELETED
        else:
            return DELETED
    return state


def format_state_value(value: object) -> str:
    return truncate_text(json.dumps(value, ensure_ascii=False), _MAX_VALUE_CHARACTERS)


def _format_differing_texts(before: str, after: str) -> tuple[str, str]:
    """Skip a long common prefix, so that the difference survives truncation."""
    pairs = enumerate(zip(before, after, strict=False))
    index = next((index for index, (a, b) in pairs if a != b), min(len(before), len(after)))
    if index > _MAX_VALUE_CHARACTERS // 2:
        before, after = (f"…{text[index - 20 :]}" for text in (before, after))
    return format_state_value(before), format_state_value(after)
