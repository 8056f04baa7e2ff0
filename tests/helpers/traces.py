"""Builders of OTLP JSON and message logs."""

import itertools
import json

import evalkit as ek

TRACE_ID = "ab" * 16
START_SECONDS = 1_700_000_000
_span_numbers = itertools.count(1)


def create_grader(*checks, constructor=ek.many_response_grader):
    description = ek.Description("policy", "Policy", "A conversation.", "It follows the policy.")
    grader_id = ek.GraderId("policy", version=1)
    return constructor(grader_id, description, *checks, accepts={"silence"})


def grade_trace(trace, *checks):
    """Return the outcome of `checks` on `trace`, or "errored"."""
    grader = create_grader(*checks)
    return "errored" if trace.error else grader.grade_ledger(trace.ledger).outcome.value


def encode_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": encode_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [encode_value(item) for item in value]}}
    return {"intValue": str(value)} if type(value) is int else {"stringValue": value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items()]


def create_span(attributes=None, *, start=0, end=None, parent=None, events=(), **fields):
    """Return an OTLP span. `start` and `end` are seconds after `START_SECONDS`."""
    end = start + 0.5 if end is None else end
    return {
        "traceId": parent["traceId"] if parent else TRACE_ID,
        "spanId": f"{next(_span_numbers):016x}",
        "parentSpanId": parent["spanId"] if parent else "",
        "name": "span",
        "startTimeUnixNano": str(START_SECONDS * 10**9 + round(start * 1e9)),
        "endTimeUnixNano": str(START_SECONDS * 10**9 + round(end * 1e9)),
        "attributes": encode_attributes(attributes or {}),
        "events": [{"name": name, "attributes": encode_attributes(each)} for name, each in events],
        **fields,
    }


def create_export(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def write_lines(path, *values):
    path.write_text(
        "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in values)
    )
    return path


def create_text(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def create_request(name, call_id=None, **arguments):
    part = {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
    return {"role": "assistant", "parts": [part]}


def create_result(call_id, response):
    part = {"type": "tool_call_response", "id": call_id, "response": response}
    return {"role": "tool", "parts": [part]}


def create_chat_attributes(inputs, *outputs):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(inputs),
        "gen_ai.output.messages": json.dumps(outputs),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 1,
    }


def create_tool_attributes(name, call_id=None, result="done", **arguments):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id or "",
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": result,
    }


def create_chat_log(tool="refund", result="done", answer="Refunded."):
    """Return one turn of OpenAI messages, with one tool call."""
    call = {"id": "c1", "type": "function", "function": {"name": tool, "arguments": '{"id": 7}'}}
    return [
        {"role": "user", "content": "Refund order 7."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
        {"role": "assistant", "content": answer},
    ]
