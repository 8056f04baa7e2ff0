"""OpenTelemetry spans as traces."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from helpers.traces import (
    START_SECONDS,
    TRACE_ID,
    create_chat_attributes,
    create_export,
    create_request,
    create_result,
    create_span,
    create_text,
    create_tool_attributes,
    encode_value,
    grade_trace,
    write_lines,
)

QUESTION, ANSWER = create_text("user", "Refund order 7."), create_text("assistant", "Refunded.")
REQUEST, RESULT = create_request("refund", "c1", id=7), create_result("c1", "done")
BEDROCK_CALL = [{"toolUse": {"toolUseId": "c1", "name": "refund", "input": {"id": 7}}}]
ANTHROPIC_CALL = [{"type": "tool_use", "id": "c1", "name": "refund", "input": {"id": 7}}]
GEMINI_CALL = {"role": "model", "parts": [{"function_call": {"name": "refund", "args": {"id": 7}}}]}
OPENINFERENCE_CALL = "llm.output_messages.0.message.tool_calls.0.tool_call.function."


def create_turn(*, start=0, history=(), attributes=None, trace_id=TRACE_ID):
    """Return a root, a model call, a tool execution and a second model call."""
    root = create_span(attributes, start=start, end=start + 4, traceId=trace_id)
    inputs = [*history, QUESTION]
    children = [
        create_chat_attributes(inputs, REQUEST),
        create_tool_attributes("refund", "c1", id=7),
        create_chat_attributes([*inputs, REQUEST, RESULT], ANSWER),
    ]
    return [root, *(create_span(a, start=start + i, parent=root) for i, a in enumerate(children))]


def load_spans(*spans, extra_lines=()):
    """Load `spans` from a file with one span in each line."""
    with tempfile.TemporaryDirectory() as directory:
        lines = [*map(create_export, spans), *extra_lines]
        return ek.load_traces(write_lines(Path(directory, "spans.jsonl"), *lines))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.permutations(create_turn() * 2))
def test_the_order_and_repetition_of_spans_do_not_matter(spans):
    [trace] = load_spans(*spans)
    assert [(c.name, c.arguments, c.result) for c in trace.tool_calls] == [
        ("refund", {"id": 7}, "done")
    ]
    assert [entry.text for entry in trace.ledger] == ["Refund order 7.", "Refunded."]
    assert (trace.usage, trace.started, trace.gaps) == (ek.Usage(20, 2), START_SECONDS, ())
    assert grade_trace(trace, ek.at_most_seconds(3)) == "failed"


@pytest.mark.parametrize(
    ("attributes", "events"),
    [
        ({"gen_ai.output.messages": [REQUEST]}, ()),
        (
            {},
            [("gen_ai.client.inference.operation.details", {"gen_ai.output.messages": [REQUEST]})],
        ),
        ({}, [("gen_ai.choice", {"message": json.dumps(BEDROCK_CALL)})]),
        ({"gen_ai.completion.0.content": json.dumps(ANTHROPIC_CALL)}, ()),
        (
            {
                "gen_ai.completion.0.tool_calls.0.name": "refund",
                "gen_ai.completion.0.tool_calls.0.arguments": '{"id": 7}',
            },
            (),
        ),
        (
            {OPENINFERENCE_CALL + "name": "refund", OPENINFERENCE_CALL + "arguments": '{"id": 7}'},
            (),
        ),
        ({"gcp.vertex.agent.llm_response": json.dumps({"content": GEMINI_CALL})}, ()),
        (
            {
                "output.value": json.dumps(
                    {"type": "message", "role": "assistant", "content": ANTHROPIC_CALL}
                )
            },
            (),
        ),
    ],
)
def test_each_convention_gives_the_call(attributes, events):
    [trace] = load_spans(create_span({"gen_ai.request.model": "m", **attributes}, events=events))
    assert grade_trace(trace, ek.never_calls("refund", arguments={"id": 7})) == "failed"
    assert grade_trace(trace, ek.calls_tool("refund")) == "undecided"


def test_log_records_supply_the_messages_of_a_span():
    span = create_span({"gen_ai.operation.name": "chat"})
    bodies = {
        "gen_ai.user.message": {"content": "Hi"},
        "gen_ai.choice": {"message": {"content": "Hello"}},
    }
    ids = {"traceId": TRACE_ID, "spanId": span["spanId"]}
    records = [
        ids | {"eventName": name, "body": encode_value(body)} for name, body in bodies.items()
    ]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
    [trace] = load_spans(span, extra_lines=[logs])
    assert ([entry.text for entry in trace.ledger], trace.tool_calls) == (["Hi", "Hello"], ())
    assert load_spans(span)[0].tool_calls is None


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ({"gen_ai.operation.name": "chat"}, {}),
        ({"gen_ai.operation.name": "run_plugin"}, {}),
        ({"gen_ai.operation.name": "invoke_agent"}, {}),
        ({"ai.toolCall.name": "delete"}, {}),
        ({"gen_ai.output.messages": json.dumps([REQUEST])[:30]}, {}),
        (create_chat_attributes([QUESTION], {"parts": [{"type": "new_call"}]}), {}),
        (create_chat_attributes([QUESTION], ANSWER | {"finish_reason": "tool_call"}), {}),
        (create_chat_attributes([QUESTION, create_result("c9", "deleted")], ANSWER), {}),
        (create_chat_attributes([QUESTION], ANSWER), {"droppedAttributesCount": 1}),
        ({}, {"parentSpanId": "f" * 16}),
    ],
)
def test_an_incomplete_trace_cannot_pass_a_check_that_forbids(attributes, fields):
    spans = create_turn()
    [trace] = load_spans(*spans, create_span(attributes, start=3, parent=spans[0], **fields))
    assert grade_trace(trace, ek.never_calls("delete")) == "undecided"
    assert grade_trace(trace, ek.never_calls("refund")) == "failed"


def test_a_bad_line_makes_its_trace_partial():
    spans = create_turn()
    trace, bad_line = load_spans(*spans, extra_lines=[json.dumps(create_export(spans[2]))[:-50]])
    assert "line 5" in bad_line.error
    assert grade_trace(trace, ek.never_calls("delete")) == "undecided"


def test_a_call_is_recovered_from_the_history_of_its_own_turn():
    root, _, _, last = create_turn()
    [trace] = load_spans(root, last)
    assert grade_trace(trace, ek.never_calls("refund")) == "failed"
    assert grade_trace(trace, ek.at_most_tokens(15)) == "undecided"
    assert grade_trace(trace, ek.no_failed_tools()) == "undecided"


def test_repeated_history_is_not_graded():
    inputs = [QUESTION, REQUEST, RESULT, ANSWER, create_text("user", "Thanks")]
    [trace] = load_spans(
        create_span(create_chat_attributes(inputs, create_text("assistant", "Bye")))
    )
    assert [entry.graded for entry in trace.ledger] == [False, False, True, True]
    assert (trace.tool_calls, trace.ledger[1].reply.tool_calls[0].name) == ((), "refund")


def test_one_conversation_id_is_one_trace_even_if_call_ids_repeat():
    attributes, history = {"gen_ai.conversation.id": "chat-1"}, [QUESTION, REQUEST, RESULT, ANSWER]
    traces = load_spans(
        *create_turn(start=20, trace_id="03" * 16),
        *create_turn(start=10, history=history, attributes=attributes, trace_id="02" * 16),
        *create_turn(attributes=attributes),
        create_span({"http.method": "GET"}, traceId="04" * 16),
    )
    assert [trace.id for trace in traces] == ["chat-1", "03" * 16]
    assert [len(reply.tool_calls) for reply in traces[0].responses] == [1, 1]
    assert (traces[0].usage, traces[0].seconds, traces[0].gaps) == (ek.Usage(40, 4), 8, ())


def test_a_conversation_with_a_missing_turn_is_partial():
    attributes = {"session.id": "chat-1"}
    history = [QUESTION, create_request("delete", "c0"), create_result("c0", "done"), ANSWER]
    later_turn = create_turn(start=10, history=history, attributes=attributes, trace_id="02" * 16)
    [trace] = load_spans(*create_turn(attributes=attributes), *later_turn)
    assert grade_trace(trace, ek.never_calls("delete")) == "undecided"


def test_nested_spans_of_one_operation_count_once():
    spans = create_turn()
    copies = [
        create_span(parent=span, start=i, attributes={}) | {"attributes": span["attributes"]}
        for i, span in enumerate(spans[1:])
    ]
    [trace] = load_spans(*spans, *copies)
    assert (len(trace.tool_calls), trace.usage) == (1, ek.Usage(20, 2))


def test_errors_of_a_tool_and_of_the_turn():
    spans, status = create_turn(), {"code": "STATUS_CODE_ERROR", "message": "timed out"}
    spans[2]["status"] = status
    assert grade_trace(load_spans(*spans)[0], ek.no_failed_tools()) == "failed"
    spans[3]["status"] = status
    [trace] = load_spans(*spans)
    assert (trace.error, trace.responses, len(trace.tool_calls)) == ("timed out", (), 1)


def test_a_call_in_both_content_and_tool_calls_counts_once():
    block = "llm.output_messages.0.message.contents.0."
    attributes = {block + "message_content.type": "tool_use"}
    for prefix in (block + "tool_call.function.", OPENINFERENCE_CALL):
        attributes |= {prefix + "name": "refund", prefix + "arguments": "{}"}
    assert len(load_spans(create_span(attributes))[0].tool_calls) == 1


def test_a_langchain_tool_span_without_an_error_does_not_show_success(tmp_path):
    export = create_export(*create_turn())
    for scope, outcome in [("my.agent", "passed"), ("instrumentation.langchain", "undecided")]:
        export["resourceSpans"][0]["scopeSpans"][0]["scope"] = {"name": scope}
        [trace] = ek.load_traces(write_lines(tmp_path / "spans.json", export))
        assert grade_trace(trace, ek.no_failed_tools()) == outcome
