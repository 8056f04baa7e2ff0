"""An environment's tools as an adapter's factories receive them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from evalkit._utils.threads import is_async
from evalkit.core.tool_calls import ToolCall, ToolSpec
from evalkit.core.tool_set import ToolError, ToolSet


class FrameworkToolSet(ToolSet):
    """Its `functions` fail with an exception that the framework passes to the model.

    A `ToolError` would end the run of Pydantic AI or LangGraph, and no fault could be survived.
    """

    def __init__(self, tools: ToolSet, convert_error: Callable[[ToolError], Exception]) -> None:
        self._tools, self._convert_error = tools, convert_error

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return self._tools.specs

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [self._wrap_function(function) for function in self._tools.functions]

    @property
    def mcp_url(self) -> str:
        return self._tools.mcp_url

    @property
    def directory(self) -> Path:
        return self._tools.directory

    def execute(self, call: ToolCall) -> ToolCall:
        return self._tools.execute(call)

    async def aexecute(self, call: ToolCall) -> ToolCall:
        return await self._tools.aexecute(call)

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_tool(*args: object, **kwargs: object) -> Any:
            with self._converting_errors():
                return function(*args, **kwargs)

        async def acall_tool(*args: object, **kwargs: object) -> Any:
            with self._converting_errors():
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = acall_tool if is_async(function) else call_tool
        wrapper = wraps(function)(wrapper)
        wrapper.__annotations__ = function.__annotations__
        return wrapper

    @contextmanager
    def _converting_errors(self) -> Iterator[None]:
        try:
            yield
        except ToolError as error:
            raise self._convert_error(error) from None
