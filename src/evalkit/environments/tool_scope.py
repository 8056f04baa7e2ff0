"""The resources that tools open for one trial."""

from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any
lazy from pathlib import Path


class ToolScope:
    """What a tool shares between its calls in one trial.

    Attributes:
        exit_stack: Callbacks that run when the trial ends.
        directory: The trial's working directory, if it has one.
        connections: The open connections, by their server.
    """

    def __init__(self, exit_stack: AsyncExitStack) -> None:
        self.exit_stack = exit_stack
        self.directory: Path | None = None
        self.connections: dict[object, Any] = {}


tool_scope: ContextVar[ToolScope | None] = ContextVar("tool_scope", default=None)
