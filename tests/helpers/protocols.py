"""One answer of a model, serialized in each API's protocol."""

import json
from dataclasses import dataclass

_TEXT_FIELDS = ("text", "thinking", "signature")


@dataclass
class ModelOutput:
    """`calls` are (name, arguments) or (name, arguments, id). `usage` is (input, output)."""

    text: str = ""
    calls: tuple = ()
    reasoning: str = ""
    usage: tuple | None = (1000, 5)
    cut_off: bool = False

    def body(self, path):
        if "/messages" in path:
            return self._build_message()
        return self._build_response() if "/responses" in path else self._build_completion()

    def stream(self, path):
        body = self.body(path)
        if "/messages" in path:
            return stream_message(body)
        if "/responses" in path:
            return [{"type": f"response.{body['status']}", "response": body}]
        return _stream_completion(body)

    def _list_calls(self):
        return [(*call, f"call_{index}")[:3] for index, call in enumerate(self.calls)]

    def _build_usage(self, *names):
        return self.usage and dict(zip(names, self.usage, strict=True))

    def _build_completion(self):
        message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": id, "function": {"name": name, "arguments": json.dumps(arguments)}}
                for name, arguments, id in self._list_calls()
            ]
        finish = "length" if self.cut_off else "tool_calls" if self.calls else "stop"
        usage = self._build_usage("prompt_tokens", "completion_tokens")
        return {
            "id": "1",
            "object": "chat.completion",
            "model": "test-model",
            "created": 1,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": usage and usage | {"total_tokens": sum(self.usage)},
        }

    def _build_response(self):
        reasoning_item = {"type": "reasoning", "id": "rs_1", "summary": [{"text": self.reasoning}]}
        text_item = {"type": "message", "content": [{"type": "output_text", "text": self.text}]}
        calls = [
            {
                "type": "function_call",
                "call_id": id,
                "name": name,
                "arguments": json.dumps(arguments),
            }
            for name, arguments, id in self._list_calls()
        ]
        return {
            "status": "incomplete" if self.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.cut_off else None,
            "output": [reasoning_item] * bool(self.reasoning)
            + [text_item] * bool(self.text)
            + calls,
            "usage": self._build_usage("input_tokens", "output_tokens"),
        }

    def _build_message(self):
        reasoning_item = {"type": "thinking", "thinking": self.reasoning, "signature": "signed"}
        text_item = {"type": "text", "text": self.text}
        calls = [
            {"type": "tool_use", "id": id, "name": name, "input": arguments}
            for name, arguments, id in self._list_calls()
        ]
        return {
            "content": [reasoning_item] * bool(self.reasoning)
            + [text_item] * bool(self.text)
            + calls,
            "stop_reason": "max_tokens" if self.cut_off else "tool_use" if calls else "end_turn",
            "usage": self._build_usage("input_tokens", "output_tokens"),
        }


def build_message(*blocks, stop_reason="end_turn"):
    """An Anthropic response with these content blocks."""
    usage = {"input_tokens": 1000, "output_tokens": 5}
    return {"content": list(blocks), "stop_reason": stop_reason, "usage": usage}


def build_response(*items, **fields):
    """A Responses body with these output items."""
    return {"status": "completed", "output": list(items), **fields}


def _split_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _stream_completion(body):
    [choice] = body["choices"]
    message = choice["message"]
    deltas = [
        {key: half}
        for key in ("reasoning_content", "content")
        for half in _split_in_half(message.get(key, ""))
    ]
    for index, call in enumerate(message.get("tool_calls", ())):
        start, end = _split_in_half(call["function"]["arguments"])
        first_delta = {**call, "index": index, "function": {**call["function"], "arguments": start}}
        deltas += [{"tool_calls": [first_delta]}]
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": end}}]}]
    return [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": body["usage"]},
        "[DONE]",
    ]


def stream_message(body):
    events = [{"type": "message_start", "message": {"content": [], "usage": body["usage"]}}]
    for index, block in enumerate(body["content"]):
        if block["type"].endswith("tool_use"):
            start, fields = {"input": {}}, {"partial_json": json.dumps(block["input"])}
        else:
            fields = {key: text for key, text in block.items() if key in _TEXT_FIELDS}
            start = dict.fromkeys(fields, "")
        events.append(
            {"type": "content_block_start", "index": index, "content_block": block | start}
        )
        events += [
            {"type": "content_block_delta", "index": index, "delta": {key: half}}
            for key, text in fields.items()
            for half in _split_in_half(text)
        ]
    return [
        *events,
        {"type": "message_delta", "delta": {k: body.get(k) for k in ("stop_reason", "container")}},
        {"type": "message_stop"},
    ]
