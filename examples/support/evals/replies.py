"""Replies for the graders' examples."""

import evalkit as ek


def build_reply(text: str, *calls: ek.ToolCall) -> ek.Reply:
    """A reply that made these calls and no others."""
    return ek.Reply(text, tool_calls=calls)


def build_lookup_call(order_id: str) -> ek.ToolCall:
    return ek.ToolCall("look_up_order", {"order_id": order_id})
