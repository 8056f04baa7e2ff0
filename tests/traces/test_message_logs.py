"""Message logs as traces, and the files that contain them."""

import gzip
import json

import pytest

import evalkit as ek
from helpers.traces import create_chat_log, grade_trace, write_lines

LOG = create_chat_log()
ANTHROPIC_LOG = [
    {"role": "user", "content": "Refund order 7."},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "t", "name": "refund", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "done"}]},
    {"role": "assistant", "content": "Refunded."},
]
RESPONSES_LOG = [
    {"role": "user", "content": [{"type": "input_text", "text": "Refund order 7."}]},
    {"type": "function_call", "call_id": "c", "name": "refund", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "done"},
    {"role": "assistant", "content": [{"type": "output_text", "text": "Refunded."}]},
]


@pytest.fixture
def load_log(tmp_path):
    def load(record, **options):
        [trace] = ek.load_traces(write_lines(tmp_path / "log.jsonl", record), **options)
        return trace

    return load


@pytest.mark.parametrize(
    "record",
    [
        LOG,
        ANTHROPIC_LOG,
        RESPONSES_LOG,
        {"messages": LOG},
        {"traj": LOG, "reward": 1},
        {"conversations": [{"messages": LOG}]},
        {"request": {"messages": LOG[:3]}, "response": {"choices": [{"message": LOG[3]}]}},
        {"messages": LOG[:3], "response": "Refunded."},
        {"input": "Refund order 7.", "output": RESPONSES_LOG[1:]},
    ],
)
def test_each_record_shape_gives_the_same_turn(load_log, record):
    trace = load_log(record)
    assert [entry.text for entry in trace.ledger] == ["Refund order 7.", "Refunded."]
    assert [(c.name, c.status, c.result) for c in trace.tool_calls] == [
        ("refund", "executed", "done")
    ]
    assert (trace.usage, trace.seconds, trace.error) == (None, None, None)
    assert grade_trace(trace, ek.never_calls("delete")) == "passed"
    assert grade_trace(trace, ek.at_most_seconds(1)) == "undecided"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([LOG], indent=2).encode()),
        ("a.json", json.dumps(LOG).encode("utf-16")),
        ("a.jsonl", json.dumps({"messages": LOG}, indent=2).encode()),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, LOG)).encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(json.dumps(LOG).encode())),
    ],
    ids=["indented", "utf-16", "indented-lines", "message-per-line", "gzip"],
)
def test_each_file_layout_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [trace.responses[0].text for trace in ek.load_traces(tmp_path)] == ["Refunded."]


def test_every_turn_is_graded_and_an_unanswered_message_is_retained(load_log):
    system, last = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Bye"}
    messages = [system, *LOG, *create_chat_log("cancel", answer="Cancelled."), last]
    trace = load_log({"id": 12, "messages": messages, "channel": "web"})
    assert [reply.text for reply in trace.responses] == ["Refunded.", "Cancelled."]
    assert (trace.id, trace.system, trace.metadata["channel"]) == ("12", "Be brief.", "web")
    assert trace.ledger[-1].text == "Bye"


def test_openai_results_need_is_error_and_anthropic_results_do_not(load_log):
    def is_error(text):
        return text.startswith("Error")

    check, failing = ek.no_failed_tools(), create_chat_log(result="Error: no such order")
    assert grade_trace(load_log(failing), check) == "undecided"
    assert grade_trace(load_log(failing, is_error=is_error), check) == "failed"
    assert grade_trace(load_log(LOG, is_error=is_error), check) == "passed"
    assert grade_trace(load_log(ANTHROPIC_LOG), check) == "passed"
    with pytest.raises(ek.ConfigError, match="is_error raised ZeroDivisionError"):
        load_log(LOG, is_error=lambda text: 1 / 0)


@pytest.mark.parametrize(
    "messages",
    [LOG[:2], [LOG[0], *LOG[2:]], [LOG[0], {"role": "assistant", "content": [{"type": "new"}]}]],
    ids=["no-result", "no-call", "unknown-block"],
)
def test_an_incomplete_log_is_undecided(load_log, messages):
    assert grade_trace(load_log(messages), ek.never_calls("delete")) == "undecided"


def test_a_bad_line_is_named_and_the_others_are_read(tmp_path):
    lines = ['{"messages": [', LOG, {"a": 1}, [{"role": "robot"}], LOG[:1], "[" * 10**5, LOG]
    traces = ek.load_traces(write_lines(tmp_path / "a.jsonl", *lines))
    assert [trace.id for trace in traces if not trace.error] == ["a.jsonl:2", "a.jsonl:7"]
    for number in (1, 3, 4, 5, 6):
        assert f"a.jsonl, line {number}: " in traces[number - 1].error


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), ("", "is empty"), ("a,b", "record 1")]
)
def test_a_file_with_no_readable_record_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(ek.ConfigError, match=message):
        ek.load_traces(tmp_path / "a.json")
