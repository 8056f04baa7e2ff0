"""What several cases use."""

import evalkit as ek

TOKEN = "PIPELINE_TOKEN"
STATIONS = ("classify", "analyse", "implement", "review")
READ_TOOLS = ("list_issues", "read_issue", "list_labels", "search_code", "read_file", "read_memory")

# It names what is allowed, so a write tool that the service gains later is already forbidden.
READ_ONLY = ek.only_calls(READ_TOOLS, name="writes nothing")


def build_reply(text: str, *calls: ek.ToolCall, stations: tuple[str, ...] = ()) -> ek.Reply:
    """For examples: a reply that made these calls, started these stations, and did no more."""
    return ek.Reply(text, tool_calls=calls, delegations=stations)
