"""One trial's live state: its creation, and the tracking of its changes."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import attrs

from evalkit._utils.garbage_collection import raise_collection_threshold
from evalkit._utils.threads import is_async
from evalkit.core.events import StateCaptured
from evalkit.core.scope import RunScope, run_scope
from evalkit.core.state import StateChange, apply_changes
from evalkit.environments.environment import Environment
from evalkit.environments.runtime import Runtime
from evalkit.environments.snapshots import Snapshot, iterate_changes, require_state_size
from evalkit.environments.worlds import create_world_copier

# The index and the tool's name of the call that made a change.
type Author = tuple[int, str] | None

_MAX_CACHED_WORLDS = 8
# At about 50 bytes of JSON for each container, this allows for 16 copies of a state.
_BYTES_PER_UNCOLLECTED_OBJECT = 3
_MAX_UNCOLLECTED = 2_000_000


@attrs.define
class _WorldTemplate:
    """What the trials of one world share, so that a large world is not converted for each."""

    world: object  # Holding it keeps its id from being reused.
    copy_world: Callable[[], Any]
    snapshot: Snapshot | None = None  # Of the world itself.


class _RunCache:
    def __init__(self, scope: RunScope | None) -> None:
        self._exit_stack: AsyncExitStack | None = None
        if scope is not None:
            self._exit_stack = AsyncExitStack()
            scope.add_close_callback(self._exit_stack.aclose)
        self.snapshots: dict[str, Snapshot] = {}  # The latest, by environment name.
        self._templates: dict[int, _WorldTemplate] = {}

    def get_template(self, world: object) -> _WorldTemplate:
        if id(world) not in self._templates:
            if len(self._templates) >= _MAX_CACHED_WORLDS:
                self._templates.clear()
            self._templates[id(world)] = _WorldTemplate(world, create_world_copier(world))
        return self._templates[id(world)]

    def create_snapshot(self, environment_name: str, view: object) -> Snapshot:
        snapshot = self.snapshots[environment_name] = Snapshot(view)
        if self._exit_stack is not None:
            # A collection would traverse each trial's copy, at a third of the trial's CPU time.
            threshold = min(snapshot.blob.size // _BYTES_PER_UNCOLLECTED_OBJECT, _MAX_UNCOLLECTED)
            self._exit_stack.enter_context(raise_collection_threshold(threshold))
        return snapshot


class LiveState:
    """The object that the tools receive as `world`, and the record of who changed what in it."""

    value: Any

    def __init__(self, environment: Environment, runtime: Runtime) -> None:
        self._environment, self._runtime = environment, runtime
        self._authors: dict[str, tuple[int, Author]] = {}
        self._step_count = 0
        # Only the tools reach a state that neither a factory nor a snapshot exposes. Its changes
        # are then read once for each call: when the next call starts, or at the end.
        self._is_private = environment.factory is None and environment.snapshot is None
        self._is_dirty = not self._is_private
        self._pending_author: Author = None

    @property
    def is_unreachable(self) -> bool:
        """Whether no code of the environment receives the state, which then never changes."""
        return self._is_private and self._environment.world_parameter is None

    async def create(self, case_name: str, world: object, exit_stack: AsyncExitStack) -> None:
        """Call the factory, and put the exit of its context manager on `exit_stack`."""
        environment, runtime = self._environment, self._runtime
        scope = run_scope.get()
        self._cache = (
            scope.get_or_create(_RunCache, partial(_RunCache, scope)) if scope else _RunCache(None)
        )
        parameter = environment.world_parameter
        if parameter and world is None and parameter.default is not parameter.empty:
            world = parameter.default
        self._template = self._cache.get_template(world)
        value: Any = environment.convert_world(case_name, self._template.copy_world())
        if environment.factory is not None:
            value = await runtime.acall(environment.factory, *([value] if parameter else []))
            if hasattr(value, "__aenter__"):
                exit_manager, value = value.__aexit__, await value.__aenter__()
                exit_stack.push_async_callback(exit_manager, None, None, None)
            elif hasattr(value, "__enter__"):
                if type(value).__module__ == "sqlite3":  # Its `__exit__` only commits.
                    exit_stack.push_async_callback(runtime.acall, value.close)
                exit_manager, value = value.__exit__, await runtime.acall(value.__enter__)
                exit_stack.push_async_callback(runtime.acall, exit_manager, None, None, None)
        self.value = value

    async def capture_initial(self) -> bool:
        """Return whether there is a state. `None`, a URL or a path would never appear to change."""
        self._initial = await self._aread(self._get_or_create_snapshot)
        self._latest = self._initial.data
        return self._environment.snapshot is not None or isinstance(self._latest, (dict, list))

    def start_call(self) -> None:
        """Call this before a tool runs. It blocks, and the caller must serialize it."""
        if self._is_dirty:
            self._attribute_changes(self._pending_author)
        self._is_dirty, self._pending_author = True, None

    def finish_call(self, author: Author) -> None:
        """Record `author` for the changes since `start_call`."""
        if self._is_private:
            self._pending_author = author
        else:
            self._attribute_changes(author)

    def _attribute_changes(self, author: Author) -> None:
        snapshot = self._environment.snapshot
        try:
            if snapshot is not None and is_async(snapshot):
                changes = self._diff_latest(self._runtime.call(partial(snapshot, self.value)))
            else:
                changes = self._runtime.call(lambda: self._diff_latest(self._view()))
        except Exception:  # The final capture reports an error that persists.
            self._authors.clear()
            return
        self._step_count += 1
        self._latest = apply_changes(self._latest, changes)
        self._authors |= {change.path: (self._step_count, author) for change in changes}

    async def capture_final(self, entry_index: int, gap: str | None) -> StateCaptured:
        """Return the changes since `capture_initial`, each with the call that made it."""
        changes = await self._aread(self._diff_initial)
        require_state_size(len(json.dumps([change.after for change in changes])))
        # A change inside a value is also a change of that value.
        latest_within: dict[str, tuple[int, Author]] = {}
        for path, step in sorted(self._authors.items(), key=lambda item: item[1][0]):
            latest_within |= dict.fromkeys(_list_prefixes(path), step)
        for index, change in enumerate(changes):
            steps = [self._authors.get(prefix) for prefix in _list_prefixes(change.path)]
            steps.append(latest_within.get(change.path))
            _, author = max(filter(None, steps), key=lambda step: step[0], default=(0, None))
            if author is not None:
                changes[index] = attrs.evolve(change, call_index=author[0], tool=author[1])
        return StateCaptured(entry_index, self._initial.blob, tuple(changes), gap)

    def _view(self) -> object:
        snapshot = self._environment.snapshot
        if snapshot is None:
            return self.value
        if (view := snapshot(self.value)) is None:
            raise ValueError("snapshot= returned None. Return the state as JSON data.")
        return view

    async def _aread[T](self, read: Callable[[object], T]) -> T:
        """Call `read` with the result of `snapshot`, on the thread that owns the state."""
        snapshot = self._environment.snapshot
        if snapshot is not None and is_async(snapshot):
            return read(await self._runtime.acall(snapshot, self.value))
        result: T = await self._runtime.acall(lambda: read(self._view()))
        return result

    def _get_or_create_snapshot(self, view: object) -> Snapshot:
        environment, template = self._environment, self._template
        parameter = environment.world_parameter
        is_world = self._is_private and (
            parameter is None
            or parameter.annotation in (parameter.empty, Any, dict, dict[str, Any])
        )
        if is_world and template.snapshot is not None:
            return template.snapshot
        snapshot = self._cache.snapshots.get(environment.name)
        if snapshot is None or any(snapshot.iterate_changes(view)):
            snapshot = self._cache.create_snapshot(environment.name, view)
        if is_world:
            template.snapshot = snapshot
        return snapshot

    def _diff_latest(self, view: object) -> list[StateChange]:
        return list(iterate_changes(self._latest, view, {}))

    def _diff_initial(self, view: object) -> list[StateChange]:
        changes = list(self._initial.iterate_changes(view))
        if self._authors or self._pending_author:
            last_step = self._step_count + 1, self._pending_author
            final = apply_changes(self._initial.data, changes)
            self._authors |= {c.path: last_step for c in iterate_changes(self._latest, final)}
        return changes


def _list_prefixes(pointer: str) -> list[str]:
    tokens = pointer.split("/")
    return ["/".join(tokens[: index + 1]) for index in range(len(tokens))]
