"""The interface through which an agent reaches the tools of its trial's environment."""

from collections.abc import Callable
from typing import Any
lazy from pathlib import Path

from evalkit._utils.errors import ConfigError, EvalkitError
from evalkit.core.capture import Gap
from evalkit.core.tool_calls import ToolCall, ToolSpec

# The gap of a reply that reported no calls, and has those that evalkit observed.
ONLY_OBSERVED_CALLS = Gap(
    "tool_calls",
    "only the calls of the environment's tools were captured; "
    "return ek.Reply(text, tool_calls=[...])",
)


class ToolError(EvalkitError):
    """A call of an environment's tool failed, or did not run. A tool may also raise it.

    Args:
        message: The error that the agent receives.
        call: The record of the call. Its status is `pending` if it awaits approval.
    """

    def __init__(self, message: str, call: ToolCall | None = None) -> None:
        super().__init__(message)
        self.call = call


class ToolSet:
    """The tools of one trial: `turn.tools`, or a target factory's parameter named `tools`.

    It is empty if the case has no environment.
    """

    __slots__ = ()

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        """The name, description and JSON Schema of each tool."""
        return ()

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """A plain function for each tool, with its name, docstring and signature."""
        return []

    @property
    def mcp_url(self) -> str:
        """The URL of an MCP server for these tools. It is valid for this trial only."""
        raise _create_missing_error("tools.mcp_url")

    @property
    def directory(self) -> Path:
        """The trial's copy of the directory of an `Environment.from_directory`."""
        raise _create_missing_error("tools.directory")

    def call(self, name: str, /, **arguments: object) -> Any:
        """Call a tool, and wait for it.

        Args:
            name: The tool's name.
            **arguments: The tool's arguments.

        Returns:
            A copy of the tool's result, as JSON data.

        Raises:
            ToolError: The call failed, awaits approval, or was made after the trial ended.
            ConfigError: The case has no environment, or async code called an async tool.
        """
        return _get_result(self.execute(ToolCall(name, arguments)))

    async def acall(self, name: str, /, **arguments: object) -> Any:
        """Call a tool from async code.

        Args:
            name: The tool's name.
            **arguments: The tool's arguments.

        Returns:
            A copy of the tool's result, as JSON data.

        Raises:
            ToolError: The call failed, awaits approval, or was made after the trial ended.
            ConfigError: The case has no environment.
        """
        return _get_result(await self.aexecute(ToolCall(name, arguments)))

    def execute(self, call: ToolCall) -> ToolCall:
        """Like `call`, but return the call's record, whatever its status.

        Args:
            call: The tool's name and arguments. Its `id` and `batch` are kept.
        """
        raise _create_missing_error(f"The tool {call.name!r}")

    async def aexecute(self, call: ToolCall) -> ToolCall:
        """Like `acall`, but return the call's record, whatever its status.

        Args:
            call: The tool's name and arguments. Its `id` and `batch` are kept.
        """
        return self.execute(call)


NO_TOOLS = ToolSet()


def _get_result(call: ToolCall) -> Any:
    if call.status == "executed":
        return call.result
    raise ToolError(
        call.result or f"The call of {call.name} awaits approval, and has not run.", call
    )


def _create_missing_error(subject: str) -> ConfigError:
    return ConfigError(f"{subject} is not available. Give the case an environment= that has it.")
