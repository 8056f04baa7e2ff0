"""Reading the output items of the OpenAI Agents SDK's model responses."""

from collections.abc import Iterator
from typing import Any

from agents import ApplyPatchTool, ComputerTool, FunctionTool, LocalShellTool, ShellTool

from evalkit.adapters.recorder import CallRequest

# Calls that the SDK executes, unless the response has their output too.
LOCAL_CALLS = frozenset(
    {
        "apply_patch_call",
        "computer_call",
        "custom_tool_call",
        "function_call",
        "local_shell_call",
        "mcp_approval_request",
        "shell_call",
    }
)
HOSTED_CALLS = frozenset(
    {
        "clock_call",
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_call",
        "program",
        "tool_search_call",
        "video_metadata_call",
        "video_read_call",
        "web_search_call",
    }
)
RESULT_ITEMS = frozenset(
    {"tool_search_output", *(f"{item_type}_output" for item_type in LOCAL_CALLS | HOSTED_CALLS)}
)
CONTENT_ITEMS = frozenset(
    {
        "additional_tools",
        "compaction",
        "configuration_update",
        "current_time_reminder",
        "mcp_approval_response",
        "mcp_list_tools",
        "message",
        "reasoning",
        "reasoning_deadline",
    }
)

_TOOL_CLASSES: dict[str, type] = {
    "apply_patch_call": ApplyPatchTool,
    "computer_call": ComputerTool,
    "local_shell_call": LocalShellTool,
    "shell_call": ShellTool,
}
_RESULT_FIELDS = ("error", "output", "outputs", "result", "results", "tools")
_METADATA_FIELDS = ("id", "call_id", "type", "status", "name", "namespace", "caller", "created_by")


def get_fields(item: Any) -> dict[str, Any]:
    return item if isinstance(item, dict) else item.model_dump(exclude_none=True, warnings=False)


def get_call_id(fields: dict[str, Any]) -> str | None:
    return fields.get("approval_request_id") or fields.get("call_id") or fields.get("id")


def get_result(fields: dict[str, Any]) -> object:
    return next((fields[key] for key in _RESULT_FIELDS if fields.get(key)), None)


def parse_call(fields: dict[str, Any]) -> CallRequest:
    """Return a call item's id, name and arguments. A tool with no name takes its type's."""
    rest = {k: v for k, v in fields.items() if k not in (*_METADATA_FIELDS, *_RESULT_FIELDS)}
    name = fields.get("name") or fields["type"].removesuffix("_call")
    return get_call_id(fields), name, fields.get("arguments", rest)


def find_tool(agent: Any, fields: dict[str, Any]) -> Any:
    """Return the agent's own tool that a call item addresses, or `None`."""
    if tool_class := _TOOL_CLASSES.get(fields["type"]):
        return next((tool for tool in agent.tools if isinstance(tool, tool_class)), None)
    names = (_get_qualified_name(fields), fields.get("name"))
    tools = {t.qualified_name: t for t in agent.tools if isinstance(t, FunctionTool)}
    return next((tools[name] for name in names if name in tools), None)


def list_call_names(agent: Any, fields: dict[str, Any]) -> Iterator[str | None]:
    """Yield the other names of the tool that a call item addresses."""
    yield _get_qualified_name(fields)
    name = fields.get("name") or ""
    if agent.mcp_servers and name.startswith("mcp_"):  # `mcp_<server>__<tool>`
        yield name.partition("__")[2]
    if tool := find_tool(agent, fields):
        yield tool.name
        yield getattr(getattr(tool, "__wrapped__", None), "__name__", None)


def _get_qualified_name(fields: dict[str, Any]) -> str | None:
    return f"{fields['namespace']}.{fields['name']}" if fields.get("namespace") else None
