"""Traces in each format and convention."""

import gzip
import json
from contextlib import suppress

import evalkit as ek
from helpers import traces
from stresses.samples import Parser, create_file_reader, encode_json
from stresses.samples.protocols import AUDIO, IMAGE, MESSAGES
from stresses.samples.results import display_run

_GRADER = traces.create_grader(
    ek.never_calls("f", arguments={"a": 2}),
    ek.no_failed_tools(),
    ek.contains("Done"),
    ek.at_most_seconds(3),
)
_QUESTION, _ANSWER = traces.create_text("user", "Hi"), traces.create_text("assistant", "Done.")
_REQUEST = traces.create_request("f", "c", a=1)
_RESPONSES_LOG = {
    "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
    "output": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
    ],
    "usage": {"input_tokens": 3, "output_tokens": 4},
}
_FILES = [
    {"type": "image_url", "image_url": {"url": IMAGE.to_data_url()}},
    {"type": "input_audio", "input_audio": {"data": AUDIO.to_base64(), "format": "wav"}},
    {"type": "image", "source": {"type": "base64", "data": IMAGE.to_base64()}},
    {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,SGk="}},
]
_FILE_LOG = [{"role": "user", "content": _FILES}, {"role": "assistant", "content": "Done."}]
_CONSOLE_SPAN = {
    "name": "chat",
    "context": {"trace_id": f"0x{traces.TRACE_ID}", "span_id": "0x00000000000000ab"},
    "parent_id": None,
    "start_time": "2024-01-02T03:04:05.000006Z",
    "end_time": "2024-01-02T03:04:06.000006Z",
    "status": {"status_code": "UNSET"},
    "attributes": traces.create_chat_attributes([_QUESTION], _ANSWER),
    "events": [{"name": "exception", "attributes": {"exception.message": "No."}}],
}
_INDEXED_CALL = "llm.output_messages.0.message.tool_calls.0.tool_call.function."
_BEDROCK_CALL = [{"toolUse": {"toolUseId": "c", "name": "f", "input": {"a": 1}}}]
_GEMINI_CALL = {"role": "model", "parts": [{"function_call": {"name": "f", "args": {"a": 1}}}]}
_CONVENTIONS = {
    "GenAI": [
        traces.create_chat_attributes([_QUESTION], _REQUEST),
        traces.create_tool_attributes("f", "c", a=1),
        {"gen_ai.input.messages": [_QUESTION, _REQUEST, traces.create_result("c", "1")]},
    ],
    "OpenInference": [
        {
            "openinference.span.kind": "LLM",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": "Hi",
            f"{_INDEXED_CALL}name": "f",
            f"{_INDEXED_CALL}arguments": '{"a": 1}',
            "llm.token_count.prompt": 3,
            "output.value": json.dumps(MESSAGES[3]),
        },
        {"openinference.span.kind": "TOOL", "tool.name": "f", "input.value": '{"a": 1}'},
    ],
    "OpenLLMetry": [
        {
            "gen_ai.request.model": "m",
            "gen_ai.prompt.0.role": "user",
            "gen_ai.prompt.0.content": "Hi",
            "gen_ai.completion.0.content": json.dumps(_BEDROCK_CALL),
            "gen_ai.completion.0.tool_calls.0.name": "f",
            "gen_ai.completion.0.tool_calls.0.arguments": '{"a": 1}',
        },
        {"gcp.vertex.agent.llm_response": json.dumps({"content": _GEMINI_CALL})},
    ],
}


def list_parsers():
    read_lines, read_json, read_gzip = (
        create_file_reader(name, _grade_file) for name in ("a.jsonl", "a.json", "a.jsonl.gz")
    )
    return {
        "message log": Parser({"id": "a", "messages": MESSAGES}, read_lines),
        "Responses log": Parser(_RESPONSES_LOG, read_json),
        "log with files": Parser(_FILE_LOG, read_json),
        "gzipped log": Parser(gzip.compress(encode_json(MESSAGES), mtime=0), read_gzip, fixed=True),
        "console span": Parser(_CONSOLE_SPAN, read_json),
        "OTLP logs": Parser(_create_log_export(), read_json),
        **{
            f"OTLP, {name}": Parser(_create_span_export(steps), read_json)
            for name, steps in _CONVENTIONS.items()
        },
    }


def _create_span_export(steps):
    root = traces.create_span({"gen_ai.operation.name": "invoke_agent", "session.id": "s"})
    choice = [("gen_ai.choice", {"message": {"content": "Done."}, "finish_reason": "stop"})]
    spans = [traces.create_span(step, parent=root) for step in steps]
    return traces.create_export(root, *spans, traces.create_span(parent=root, events=choice))


def _create_log_export():
    span = traces.create_span({"gen_ai.operation.name": "chat"})
    ids = {"traceId": span["traceId"], "spanId": span["spanId"], "timeUnixNano": "1"}
    bodies = {"gen_ai.user.message": MESSAGES[0], "gen_ai.choice": {"message": MESSAGES[1]}}
    records = [
        ids | {"eventName": name, "body": traces.encode_value(bodies[name])} for name in bodies
    ]
    return traces.create_export(span) | {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def _grade_file(path):
    """A trace that loads must be gradable, storable and displayable."""
    if not (loaded_traces := ek.load_traces(path)):
        return
    try:
        display_run(ek.grade_traces(loaded_traces, _GRADER, store=None))
    except ek.ConfigError as error:
        raise AssertionError("grade_traces refused a trace that load_traces returned") from error
    for trace in loaded_traces:
        with suppress(ek.ConfigError):
            ek.Episode.from_trace(trace)
