"""Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from evalkit.core.messages import parse_arguments
from evalkit.core.tool_calls import CallStatus
from evalkit.models.content import write_anthropic_content
from evalkit.models.protocol import (
    KEEPALIVE_EVENTS,
    Completion,
    Json,
    create_incomplete_stream_error,
    format_tool_result,
    get_native_items,
    get_prefix,
)
from evalkit.models.request import ModelMessage, ModelRequest
from evalkit.models.usage import read_anthropic_usage

PATH = "/v1/messages"
HEADERS = {"anthropic-version": "2023-06-01"}

# The protocol requires a limit. `options={"max_tokens": ...}` overrides it.
MAX_TOKENS = 8192
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
# The text fields that each type of delta extends.
_DELTA_FIELDS = {
    "text_delta": ("text",),
    "thinking_delta": ("thinking",),
    "signature_delta": ("signature",),
    "input_json_delta": ("partial_json",),
    "compaction_delta": ("content", "encrypted_content"),
    None: ("text", "thinking", "signature", "partial_json"),
}


def build_body(request: ModelRequest) -> Json:
    prefix = get_prefix(request)
    history = [message for message in request.messages if message.role != "system"]
    body: Json = {
        "max_tokens": MAX_TOKENS,
        "messages": [item for message in history for item in _write_message(message, prefix)],
    }
    if system := [message.content for message in request.messages if message.role == "system"]:
        body["system"] = "\n\n".join(system)
    if request.tools:
        body["tools"] = [tool.to_dict("input_schema") for tool in request.tools]
    if request.schema is not None:
        body["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
    if history and (native := history[-1].native) and native.container:
        body["container"] = native.container
    return body


def _write_message(message: ModelMessage, prefix: object) -> Iterator[Json]:
    # The server rejects blank text, and merges consecutive messages of one role.
    calls, items = message.tool_calls, get_native_items(message)
    if items and message.native.prefix != prefix:
        # A thinking block is signed together with the system prompt and tools before it.
        items = [item for item in items if item[0].get("type") not in _THINKING_BLOCKS]
    block_types = {block.get("type") for block, _ in items}
    is_plain = block_types <= {"text"} or (
        block_types <= {"text", *_THINKING_BLOCKS} and not message.content.strip()
    )
    if is_plain and not calls:
        if message.content.strip() or message.role == "user":
            yield {"role": message.role, "content": write_anthropic_content(message)}
        return
    if not items:
        items = [({"type": "text", "text": message.content}, None)]
        items += [({"type": "tool_use"}, call) for call in calls]
    blocks = [
        block | {"id": call.id, "name": call.name, "input": call.arguments} if call else block
        for block, call in items
        if block.get("type") != "text" or block["text"].strip()
    ]
    yield {"role": "assistant", "content": blocks}
    toolsets = {call.id: block.get("toolset_name") for block, call in items if call}
    results = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": format_tool_result(call),
            "is_error": call.status in (CallStatus.FAILED, CallStatus.DENIED),
            **({"toolset_name": toolset} if (toolset := toolsets.get(call.id)) else {}),
        }
        for call in calls
    ]
    if results:
        yield {"role": "user", "content": results}


def parse_body(body: Json) -> Completion:
    blocks = body["content"]
    if not isinstance(blocks, list):
        raise TypeError("content is not a list")
    messages = [{"role": "assistant", "content": blocks}]
    if incomplete := body.get("incomplete_content"):
        # If a fallback model took over, the unfinished blocks are not part of its answer.
        is_replaced = any(block.get("type") == "fallback" for block in blocks)
        phase = "commentary" if is_replaced else "final_answer"
        messages.append({"role": "assistant", "content": incomplete, "phase": phase})
    usage = read_anthropic_usage(body.get("usage"))
    container = (body.get("container") or {}).get("id")
    return Completion(messages, blocks, body.get("stop_reason"), usage, container)


def assemble_stream(events: Iterable[Json], unknown_types: list[object]) -> Json:
    body: Json = {}
    usage: Json = {}
    blocks: list[_StreamedBlock] = []
    blocks_by_index: dict[int, _StreamedBlock] = {}
    for event in events:
        kind = event.get("type")
        if kind == "message_start":
            body.update(event["message"])
            usage.update(body.get("usage") or {})
            blocks += map(_StreamedBlock, body.get("content") or ())
        elif kind == "content_block_start":
            blocks.append(_StreamedBlock(event["content_block"]))
            blocks_by_index[event["index"]] = blocks[-1]
        elif kind == "content_block_delta":
            blocks_by_index[event["index"]].add_delta(event["delta"], unknown_types)
        elif kind == "content_block_stop":
            if event.get("incomplete"):
                blocks_by_index[event["index"]].is_incomplete = True
        elif kind == "message_delta":
            body.update({key: value for key, value in event["delta"].items() if value})
            # These are running totals, not increments.
            usage.update({k: n for k, n in (event.get("usage") or {}).items() if n is not None})
        elif kind == "message_stop":
            return body | {
                "content": [block.build() for block in blocks if not block.is_incomplete],
                "incomplete_content": [block.build() for block in blocks if block.is_incomplete],
                "usage": usage,
            }
        elif kind not in KEEPALIVE_EVENTS:
            unknown_types.append(kind)
    raise create_incomplete_stream_error()


class _StreamedBlock:
    def __init__(self, start: Json) -> None:
        self.is_incomplete = False
        self._block = start
        self._fragments: defaultdict[str, list[str]] = defaultdict(list)

    def add_delta(self, delta: Json, unknown_types: list[object]) -> None:
        kind = delta.get("type")
        if kind == "citations_delta":
            self._block["citations"] = self._block.get("citations") or []
            self._block["citations"].append(delta["citation"])
            return
        fields = [field for field in _DELTA_FIELDS.get(kind, ()) if field in delta]
        if not fields:
            unknown_types.append(kind)
        for field in fields:
            if delta[field] is not None:
                self._fragments[field].append(delta[field])

    def build(self) -> Json:
        block = dict(self._block)
        for field, fragments in self._fragments.items():
            block[field] = (block.get(field) or "") + "".join(fragments)
        partial_json = block.pop("partial_json", "")
        if self.is_incomplete:
            kind = f"incomplete_{block['type']}"
            block.update(type=kind, partial_json=partial_json, tool_use_id=block.get("id"))
        elif partial_json:
            block["input"] = parse_arguments(partial_json)
        return block
