"""The `ToolSet` through which an agent reaches a session."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self
lazy from pathlib import Path

from evalkit._utils.errors import ConfigError
from evalkit._utils.threads import is_async
from evalkit._utils.validation import require_extra
from evalkit.core.tool_calls import ToolCall, ToolSpec
from evalkit.core.tool_set import ToolError, ToolSet
from evalkit.environments.session import Session
lazy from evalkit.environments.mcp_server import serve_tools

PICKLING_ERROR = (
    "An environment's tools cannot be copied to another process. Give that process tools.mcp_url."
)

_mcp_lock = threading.Lock()


class ToolSignature(NamedTuple):
    """What `ToolSet.functions` shows of a tool. `has_schema` is set by `Tool(parameters=...)`."""

    name: str
    description: str
    signature: inspect.Signature
    has_schema: bool
    is_async: bool


class SessionToolSet(ToolSet):
    """A session's tools. Calls are attributed to `turn` while it lasts, if it is given."""

    __slots__ = ("_session", "_turn")

    def __init__(self, session: Session, turn: object = None) -> None:
        self._session, self._turn = session, turn

    def track_target_world(self, original: object, copy: object) -> None:
        """Make the state's evidence partial if `copy` differs from `original` at the end."""
        self._session.target_world = original, copy

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self._session.environment.compiled_tools.values())

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [create_tool_function(self, signature) for signature in self.list_signatures()]

    @property
    def mcp_url(self) -> str:
        session = self._session
        with _mcp_lock:
            if session.mcp_url is None:
                if session.is_ended:
                    raise ToolError("The trial has ended, so its tools are not served.")
                require_extra("mcp", "mcp", "Serving an environment's tools over MCP")
                session.mcp_url, stop_serving = serve_tools(SessionToolSet(session))
                session.exit_stack.callback(stop_serving)
            return session.mcp_url

    @property
    def directory(self) -> Path:
        return self._session.directory or super().directory

    def execute(self, call: ToolCall) -> ToolCall:
        return self._session.execute(call, self._turn)

    async def aexecute(self, call: ToolCall) -> ToolCall:
        return await self._session.aexecute(call, self._turn)

    def __reduce__(self) -> NoReturn:
        raise ConfigError(PICKLING_ERROR)

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # An agent may copy its turn.

    def list_signatures(self) -> list[ToolSignature]:
        return [
            ToolSignature(
                name,
                compiled.spec.description,
                compiled.signature,
                has_schema=compiled.tool.parameters is not None,
                is_async=is_async(compiled.tool.function),
            )
            for name, compiled in self._session.environment.compiled_tools.items()
        ]


def create_tool_function(tools: ToolSet, tool: ToolSignature) -> Callable[..., Any]:
    """Return a plain function that calls `tool` through `tools`."""
    name, signature = tool.name, tool.signature

    def name_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        if tool.has_schema:  # A framework passes `None` for an omitted one.
            optional = {p.name for p in signature.parameters.values() if p.default is None}
            kwargs = {k: v for k, v in kwargs.items() if v is not None or k not in optional}
        return signature.bind_partial(*args).arguments | kwargs

    def call_tool(*args: object, **kwargs: object) -> Any:
        return tools.call(name, **name_arguments(args, kwargs))

    async def acall_tool(*args: object, **kwargs: object) -> Any:
        return await tools.acall(name, **name_arguments(args, kwargs))

    function: Any = acall_tool if tool.is_async else call_tool
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__signature__ = tool.description, signature
    function.__annotations__ = {p.name: p.annotation for p in signature.parameters.values()}
    return function  # type: ignore[no-any-return]
