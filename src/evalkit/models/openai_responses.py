"""OpenAI's Responses API."""

import re
from collections.abc import Iterable, Iterator

from evalkit.http.responses import RequestFailure
from evalkit.models.content import write_responses_content
from evalkit.models.protocol import (
    KEEPALIVE_EVENTS,
    Completion,
    Json,
    build_openai_format,
    create_incomplete_stream_error,
    format_tool_result,
    get_native_items,
    raise_for_error,
    serialize_arguments,
)
from evalkit.models.request import ModelMessage, ModelRequest
from evalkit.models.usage import read_responses_usage

PATH = "/responses"
HEADERS: dict[str, str] = {}

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# Events whose content the finished items repeat.
_PROGRESS_EVENT = re.compile(
    r"response\.(created|queued|in_progress|(output_item|content_part|output_text|refusal|audio"
    r"|compaction|reasoning(_text|_summary_part|_summary_text)?|mcp_list_tools"
    r"|(function|custom_tool|mcp|shell|apply_patch|web_search|file_search|code_interpreter"
    r"|image_generation)_call\w*)\.[\w.]+)"
)
_TEXT_RESULT_CALLS = ("function_call", "custom_tool_call")
_TOKEN_LIMIT_OPTIONS = ("max_tokens", "max_completion_tokens")
_NESTED_OPTIONS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_CHAT_ONLY_OPTIONS = (
    "audio",
    "frequency_penalty",
    "function_call",
    "functions",
    "logit_bias",
    "logprobs",
    "modalities",
    "n",
    "prediction",
    "presence_penalty",
    "response_format",
    "seed",
    "stop",
    "stream_options",
    "web_search_options",
)


def build_body(request: ModelRequest) -> Json:
    body: Json = {
        "input": [item for message in request.messages for item in _write_message(message)]
    }
    if request.tools:
        # Strict is the default here, and would make every optional argument a required one.
        body["tools"] = [
            {"type": "function", **tool.to_dict(), "strict": False} for tool in request.tools
        ]
    if request.schema is not None:
        body["text"] = {"format": {"type": "json_schema", **build_openai_format(request.schema)}}
    return body


def _write_message(message: ModelMessage) -> Iterator[Json]:
    calls, items = message.tool_calls, get_native_items(message)
    # The server requires each reasoning item to precede the item that it produced.
    while items and items[-1][0]["type"] == "reasoning":
        items.pop()
    is_plain = all(item["type"] == "message" and not item.get("phase") for item, _ in items)
    # A result is text, which cannot be the output of a shell or computer call.
    if is_plain or any(call and item["type"] not in _TEXT_RESULT_CALLS for item, call in items):
        text = {
            "type": "message",
            "role": message.role,
            "content": write_responses_content(message),
        }
        items = [(text, None)] if message.content or not calls else []
        items += [({"type": "function_call"}, call) for call in calls]
    for item, call in items:
        if call is None:
            yield item
        elif item["type"] == "function_call":
            yield item | {
                "call_id": call.id,
                "name": call.name,
                "arguments": serialize_arguments(call),
            }
        else:
            yield item | {"call_id": call.id}
    for item, call in items:
        if call:
            kind = f"{item['type']}_output"
            yield {"type": kind, "call_id": call.id, "output": format_tool_result(call)}


def translate_chat_options(options: Json) -> Json | None:
    """Return chat completions' `options` for this API, or `None` if one has no equivalent."""
    # Unlike chat completions, this API stores each response unless it is told not to.
    translated: Json = {"store": False}
    for name, value in options.items():
        is_chat_shaped = (
            name == "tool_choice" and isinstance(value, dict) and value.get("type") in value
        ) or (name == "tools" and any(isinstance(t, dict) and t.get("type") in t for t in value))
        if name in _CHAT_ONLY_OPTIONS or is_chat_shaped:
            return None
        if name not in _NESTED_OPTIONS:
            translated["max_output_tokens" if name in _TOKEN_LIMIT_OPTIONS else name] = value
    for name, (parent, key) in _NESTED_OPTIONS.items():
        if name in options:
            translated[parent] = {key: options[name], **translated.get(parent, {})}
    return translated


def parse_body(body: Json) -> Completion:
    status = body.get("status") or "completed"
    if status not in ("completed", "incomplete"):
        raise RequestFailure("returned an unfinished response", f"its status is {status}")
    output = body["output"]
    if not isinstance(output, list):
        raise TypeError("output is not a list")
    reason = (body.get("incomplete_details") or {}).get("reason")
    messages = [{"role": "assistant"} | i if i["type"] == "message" else i for i in output]
    return Completion(messages, output, reason or status, read_responses_usage(body))


def assemble_stream(events: Iterable[Json], unknown_types: list[object]) -> Json:
    items = []
    for event in events:
        kind = event.get("type")
        if kind == "response.output_item.done":
            items.append(event["item"])
        elif kind in _LAST_EVENTS:
            response = raise_for_error(event["response"])
            status = event["type"].removeprefix("response.")
            # The last event repeats the whole output, except on some gateways.
            return {"status": status, **response, "output": response.get("output") or items}
        elif kind not in KEEPALIVE_EVENTS and not _PROGRESS_EVENT.fullmatch(str(kind)):
            unknown_types.append(kind)
    raise create_incomplete_stream_error()
