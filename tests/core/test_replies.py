import dataclasses
import datetime

import pytest

import evalkit as ek


def summarize_calls(reply):
    return [(c.name, c.arguments, c.status, c.result) for c in reply.tool_calls]


def create_function_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_openai_chat_messages():
    reply = ek.Reply.from_messages(
        [
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": "Looking.",
                "tool_calls": [
                    create_function_call("1", "a", '{"x": 1}'),
                    create_function_call("2", "b", "{oops"),
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": "first"},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [create_function_call("1", "c", "")],
            },
            {"role": "tool", "tool_call_id": "1", "content": "second"},
            {"role": "assistant", "content": [{"type": "text", "text": "Done."}]},
        ]
    )
    assert (reply.text, reply.interim, reply.usage) == ("Done.", ("Looking.",), None)
    assert summarize_calls(reply) == [
        ("a", {"x": 1}, "executed", "first"),
        ("b", {"_unparsed": "{oops"}, "pending", None),
        ("c", {}, "executed", "second"),
    ]
    first, second, third = (call.batch for call in reply.tool_calls)
    assert first == second != third


def test_anthropic_messages():
    use = {"type": "tool_use", "id": "t", "name": "a", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": True}
    reply = ek.Reply.from_messages(
        [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm"}, use]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": "It failed."},
        ]
    )
    assert (reply.text, reply.reasoning) == ("It failed.", "Hmm")
    assert summarize_calls(reply) == [("a", {"x": 1}, "failed", "no")]


def test_openai_responses_items():
    reply = ek.Reply.from_messages(
        [
            {"type": "reasoning", "summary": [{"text": "Hmm"}]},
            {"type": "web_search_call", "id": "w", "action": {"query": "q"}},
            {"type": "function_call", "name": "a", "arguments": "{}", "call_id": "1"},
            {"type": "function_call_output", "call_id": "1", "output": "ok"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        ]
    )
    assert (reply.text, reply.refused) == ("No.", True)
    assert summarize_calls(reply) == [
        ("web_search", {"query": "q"}, "executed", None),
        ("a", {}, "executed", "ok"),
    ]


@pytest.mark.parametrize(
    "content", ["Maybe Oslo? No.</think>Bergen", "<thinking>Maybe Oslo? No.</thinking>Bergen"]
)
def test_inline_reasoning_in_messages_is_not_the_answer(content):
    reply = ek.Reply.from_messages([{"role": "assistant", "content": content}])
    assert (reply.text, reply.interim, reply.reasoning) == ("Bergen", (), "Maybe Oslo? No.")


@pytest.mark.parametrize(
    "message",
    [
        {"type": "novel"},
        {"type": "item_reference", "id": "fc_1"},
        {"role": "assistant", "content": [{"type": "novel"}]},
        {"role": "assistant", "content": "", "toolCalls": [{"name": "cancel"}]},
        {"role": "assistant", "content": '<tool_call>{"name": "cancel"}</tool_call>'},
        {"role": "assistant", "content": '{"name": "cancel", "arguments": {}}'},
    ],
)
def test_a_message_that_cannot_be_read_makes_the_calls_partial(message):
    reply = ek.Reply.from_messages([message, {"role": "assistant", "content": "Done."}])
    assert reply.text == "Done."
    assert "tool_calls" in [gap.kind for gap in reply.gaps]


def test_a_users_attachments_leave_the_evidence_complete():
    user = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    reply = ek.Reply.from_messages([user, {"role": "assistant", "content": "A cat.", "name": "a"}])
    assert reply == ek.Reply("A cat.", tool_calls=[])


@pytest.mark.parametrize(
    "fields",
    [{"stop_reason": "max_tokens"}, {"stop_reason": "pause_turn"}, {"status": "incomplete"}],
)
def test_an_unfinished_last_message_is_truncated(fields):
    assert ek.Reply.from_messages([{"role": "assistant", "content": "It is", **fields}]).cut_off


def test_evidence_is_copied_as_plain_data():
    @dataclasses.dataclass
    class Slot:
        day: datetime.date

    arguments = {"slot": Slot(datetime.date(2027, 1, 4)), 1: {"b", "a"}, "raw": b"\xff"}
    call = ek.ToolCall("book", arguments)
    arguments.clear()
    assert call.arguments == {"slot": {"day": "2027-01-04"}, "1": ["a", "b"], "raw": "\\xff"}


def test_a_total_is_unknown_if_any_part_is():
    assert ek.Usage.total([ek.Usage(1, 2, 0.5), ek.Usage(3, 4)]) == ek.Usage(4, 6, None)


def create_cyclic_value():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("create_value", "message"),
    [
        (lambda: ek.Reply.from_messages("Hi"), "list of messages"),
        (lambda: ek.Reply.from_messages([{"role": "user", "content": "Hi"}]), "no reply"),
        (lambda: ek.Reply.from_messages([{"role": "ai", "content": "Hi"}]), "Message 0"),
        (
            lambda: ek.Reply.from_messages([{"role": "tool", "tool_call_id": "9", "content": ""}]),
            "not among the messages",
        ),
        (lambda: ek.Reply({"a": 1}), "output="),
        (lambda: ek.Reply(tool_calls=["a"]), "ek.ToolCall"),
        (lambda: ek.ToolCall("a", '{"x": 1}'), "Parse JSON"),
        (lambda: ek.ToolCall("a", status="done"), "one of executed"),
        (lambda: ek.ToolCall("a", create_cyclic_value()), "100 levels"),
        (lambda: ek.Usage(cost=float("nan")), "cost must be"),
    ],
)
def test_invalid_values_are_rejected_with_the_fix(create_value, message):
    with pytest.raises(ek.ConfigError, match=message):
        create_value()


def test_none_from_a_model_api_is_no_text():
    assert ek.Reply(None, reasoning=None, tool_calls=[]) == ek.Reply("", tool_calls=[])
