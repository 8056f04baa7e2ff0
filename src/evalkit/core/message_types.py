"""The item, block and field types of the OpenAI and Anthropic APIs that evalkit can read."""

from typing import NamedTuple


class CallType(NamedTuple):
    """How a Responses item represents a tool call.

    Attributes:
        argument_fields: The fields that hold the arguments.
        result_field: The field that holds the result, if no separate item does.
        runner: "client", "provider", or "self-contained" if the provider runs the tool and
            reports the outcome in the same item.
    """

    argument_fields: tuple[str, ...]
    runner: str
    result_field: str = "output"


CLIENT, PROVIDER, SELF_CONTAINED = "client", "provider", "self-contained"

CALL_ITEMS = {
    "function_call": CallType(("arguments",), CLIENT),
    "custom_tool_call": CallType(("input",), CLIENT),
    "mcp_approval_request": CallType(("arguments",), CLIENT),
    "apply_patch_call": CallType(("operation",), CLIENT),
    "computer_call": CallType(("action", "actions"), CLIENT),
    "local_shell_call": CallType(("action",), CLIENT),
    "shell_call": CallType(("action",), CLIENT),
    "tool_search_call": CallType(("arguments",), CLIENT),
    "video_metadata_call": CallType(("file_id", "video_id"), CLIENT),
    "video_read_call": CallType(("file_id", "video_id", "start_seconds", "end_seconds"), CLIENT),
    "clock_call": CallType((), PROVIDER),
    "program": CallType(("code",), PROVIDER),
    "mcp_call": CallType(("arguments",), SELF_CONTAINED),
    "code_interpreter_call": CallType(("code",), SELF_CONTAINED, "outputs"),
    "file_search_call": CallType(("queries",), SELF_CONTAINED, "results"),
    # Its `result` is the image itself, which becomes an attachment.
    "image_generation_call": CallType(("revised_prompt",), SELF_CONTAINED),
    "web_search_call": CallType(("action",), SELF_CONTAINED, "results"),
}
UNKNOWN_CALL = CallType(("arguments", "action", "input"), SELF_CONTAINED)

# Responses items that resolve a call, with the field that holds the result.
RESULT_ITEMS = {
    **{f"{name}_output": "output" for name in CALL_ITEMS if name.endswith("_call")},
    "program_output": "result",
    "tool_search_output": "tools",
}

# Items and content blocks that hold neither text for the user nor a call.
METADATA_TYPES = frozenset(
    {
        "additional_tools",
        "compaction",
        "compaction_trigger",
        "configuration_update",
        "container_upload",
        "current_time_reminder",
        "fallback",
        "mcp_list_tools",
        "mcp_tool_listing",
        "reasoning_deadline",
        "redacted_thinking",
        "reference",
        "tool_addition",
        "tool_removal",
    }
)
TEXT_BLOCKS = frozenset({"text", "output_text", "input_text", "incomplete_text"})
CALL_BLOCKS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use"})

# The fields of an assistant's chat message that may hold a list or an object.
MESSAGE_FIELDS = frozenset(
    {
        "annotations",
        "audio",
        "cache_control",
        "citations",
        "container",
        "content",
        "context_management",
        "diagnostics",
        "executed_tools",
        "extra_content",
        "function_call",
        "images",
        "incomplete_content",
        "input_transformations",
        "logprobs",
        "metadata",
        "parsed",
        "parsed_output",
        "provider_data",
        "provider_specific_fields",
        "reasoning",
        "reasoning_details",
        "reasoning_items",
        "stop_details",
        "thinking_blocks",
        "token_ids",
        "tool_calls",
        "usage",
    }
)

REFUSAL_REASONS = frozenset({"refusal", "content_filter"})
TOKEN_LIMIT_REASONS = frozenset(
    {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
)
TOOL_USE_REASONS = frozenset({"tool_calls", "tool_call", "tool_use", "function_call"})
PAUSE_REASONS = frozenset({"pause_turn", "compaction"})
END_REASONS = frozenset(
    {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"}
)
