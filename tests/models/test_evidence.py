"""What a reply records of provider tools, unknown types and unusual stop reasons."""

import pytest

import evalkit as ek
from helpers.episodes import run_direct_case, run_scripted_episode
from helpers.protocols import ModelOutput, build_message, build_response, stream_message
from helpers.servers import (
    APIS,
    RESET,
    Server,
    complete_prompt,
    create_error_reply,
    create_event_stream,
)

each_api = pytest.mark.parametrize("api", APIS)
each_message_form = pytest.mark.parametrize(
    "encode",
    [lambda body: body, lambda body: create_event_stream(*stream_message(body))],
    ids=["json", "sse"],
)

SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
CANCEL = {"type": "tool_use", "id": "t", "name": "cancel", "input": {"order": 7}}
MCP_CALL = {"type": "mcp_call", "id": "m", "name": "cancel", "arguments": '{"order": 7}'}
THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "signed"}


def build_text(text):
    return {"type": "text", "text": text}


def build_item(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def build_chat(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}]}


def build_delta(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def request_reply(*script, prompt="Hi", **options):
    with Server(*script) as server:
        return complete_prompt(server.model(**options), prompt)


def list_calls(reply):
    return [(call.name, call.arguments, call.state) for call in reply.tool_calls]


def list_gap_kinds(reply):
    return {gap.kind for gap in reply.gaps}


@pytest.fixture
def orders():
    class Orders(list):
        def cancel(self, order: int) -> str:
            """Cancel an order."""
            self.append(order)
            return "cancelled"

    return Orders()


async def send_twice(driver):
    chat = driver.open()
    await chat.send("One.")
    await chat.send("Two.")


SHELL = {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}}
APPROVAL = {**MCP_CALL, "type": "mcp_approval_request", "id": "a"}


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([MCP_CALL], ("cancel", {"order": 7}, "executed")),
        ([{**MCP_CALL, "error": {"code": 1}}], ("cancel", {"order": 7}, "failed")),
        ([{**MCP_CALL, "status": "calling"}], ("cancel", {"order": 7}, "denied (may have run)")),
        ([APPROVAL], ("cancel", {"order": 7}, "pending")),
        (
            [APPROVAL, {**MCP_CALL, "approval_request_id": "a"}],
            ("cancel", {"order": 7}, "executed"),
        ),
        (
            [
                APPROVAL,
                {"type": "mcp_approval_response", "approval_request_id": "a", "approve": False},
            ],
            ("cancel", {"order": 7}, "denied"),
        ),
        ([SHELL], ("shell", {"commands": ["ls"]}, "pending")),
        (
            [SHELL, {"type": "shell_call_output", "call_id": "c", "output": []}],
            ("shell", {"commands": ["ls"]}, "executed"),
        ),
        (
            [{"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "DROP TABLE t"}],
            ("sql", {"input": "DROP TABLE t"}, "pending"),
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "c", "operation": {"path": "a"}},
                {"type": "apply_patch_call_output", "call_id": "c", "status": "failed"},
            ],
            ("apply_patch", {"path": "a"}, "failed"),
        ),
        (
            [
                {"type": "local_shell_call", "id": "i", "call_id": "c", "action": {"env": {}}},
                {"type": "local_shell_call_output", "id": "c", "output": "ok"},
            ],
            ("local_shell", {"env": {}}, "executed"),
        ),
        (
            [
                {"type": "tool_search_call", "id": "i", "call_id": None, "arguments": {"q": 1}},
                {"type": "tool_search_output", "id": "o", "call_id": None, "tools": []},
            ],
            ("tool_search", {"q": 1}, "executed"),
        ),
        (
            [
                {"type": "program", "call_id": "c", "code": "1"},
                {"type": "program_output", "call_id": "c", "result": "1"},
            ],
            ("program", {"code": "1"}, "executed"),
        ),
        (
            [{"type": "code_interpreter_call", "id": "i", "code": "1", "status": "completed"}],
            ("code_interpreter", {"code": "1"}, "executed"),
        ),
    ],
)
def test_a_responses_call_is_recorded_under_its_tools_name(items, expected):
    served = request_reply(build_response(*items), api="openai-responses")
    for reply in (served, ek.Reply.from_messages(items)):
        assert (list_calls(reply), reply.gaps) == ([expected], ())


def test_every_output_item_and_event_of_the_openai_sdk_is_known():
    responses = pytest.importorskip("openai.types.responses")

    def list_types(union):
        members = union.__origin__.__args__
        return [member.model_fields["type"].annotation.__args__[0] for member in members]

    fields = {"id": "i", "call_id": "i", "name": "f", "input": "", "approval_request_id": "a"}
    for kind in [*list_types(responses.ResponseOutputItem), "novel"]:
        item = build_item("Hi") if kind == "message" else {"type": kind, **fields}
        reply = request_reply(build_response(item), api="openai-responses")
        assert ("text" in list_gap_kinds(reply)) == (kind == "novel"), kind
    special = ("error", "response.failed", "response.completed", "response.incomplete")
    stream = create_event_stream(
        *(
            {"type": t, "item": {}}
            for t in list_types(responses.ResponseStreamEvent)
            if t not in special
        ),
        *ModelOutput("Hi").stream("/responses"),
    )
    assert request_reply(stream, api="openai-responses").gaps == ()


@each_message_form
def test_anthropic_server_and_mcp_tools_are_recorded_in_order(encode):
    failure = {**SEARCH_RESULT, "content": {"type": "web_search_tool_result_error"}}
    mcp_use = {**CANCEL, "type": "mcp_tool_use", "server_name": "shop"}
    mcp_result = {"type": "mcp_tool_result", "tool_use_id": "t", "content": "ok"}
    body = build_message(SEARCH, failure, mcp_use, mcp_result, build_text("Done."))
    reply = request_reply(encode(body), api="anthropic")
    assert list_calls(reply) == list_calls(ek.Reply.from_messages([{"role": "assistant", **body}]))
    assert list_calls(reply) == [
        ("web_search", {"query": "q"}, "failed"),
        ("cancel", {"order": 7}, "executed"),
    ]
    assert [(c.batch, c.aliases) for c in reply.tool_calls] == [(0, ()), (1, ("shop.cancel",))]


def test_a_tool_that_the_provider_ran_fails_never_calls_and_is_not_run_again(orders):
    with Server(build_response(MCP_CALL, build_item("Done."))) as server:
        target = ek.model_target(server.model(api="openai-responses"), tools=[orders.cancel])
        trial = run_direct_case(target, ek.never_calls("cancel"))
    assert (trial.status, orders, len(server.requests)) == ("failed", [], 1)


def test_a_provider_call_that_ends_in_a_later_response_is_one_call(orders):
    first = build_message(SEARCH, CANCEL, stop_reason="tool_use")
    with Server(first, build_message(SEARCH_RESULT, build_text("Done."))) as server:
        model = server.model(api="anthropic", options={"tools": [{"name": "web_search"}]})
        target = ek.model_target(model, tools=[orders.cancel])
        trial = run_direct_case(target, ek.calls_tool("web_search", times=1))
    assert trial.status == "passed"
    assert [call.state for call in trial.responses[0].tool_calls] == ["executed"] * 2
    _, assistant, results = server.requests[1].json["messages"]
    assert assistant["content"] == [SEARCH, CANCEL]
    assert [block["tool_use_id"] for block in results["content"]] == ["t"]


@pytest.mark.parametrize(
    ("failure", "tool_type", "expected"),
    [
        (RESET, "mcp", {"tool_calls"}),
        (create_error_reply(429), "mcp", set()),
        (RESET, "function", set()),
    ],
)
def test_a_resent_request_may_have_run_provider_tools(failure, tool_type, expected):
    options = {"tools": [{"type": tool_type}]}
    reply = request_reply(failure, "Done.", api="openai-responses", options=options)
    assert list_gap_kinds(reply) == expected


def insert_event(path, event):
    *start, last = ModelOutput("Yes.").stream(path)
    return create_event_stream(*start, event, last)


@pytest.mark.parametrize(
    ("api", "response"),
    [
        ("openai", build_chat(content=[build_text("Yes."), {"type": "novel"}])),
        ("openai", build_chat(content="Yes.", tool_calls=[{"type": "novel"}])),
        ("openai", build_chat(content="Yes.", novel=[{"name": "cancel"}])),
        ("openai", insert_event("", {"type": "novel"})),
        ("openai", insert_event("", build_delta(novel={"name": "cancel"}))),
        ("openai", insert_event("", build_delta(tool_calls=[{"index": 0, "type": "novel"}]))),
        ("openai-responses", build_response(build_item("Yes."), {"type": "novel"})),
        ("openai-responses", build_response(build_item("Yes."), {"type": "novel_call"})),
        ("openai-responses", insert_event("/responses", {"type": "response.novel.delta"})),
        ("anthropic", build_message(build_text("Yes."), {"type": "novel"})),
        ("anthropic", insert_event("/messages", {"type": "novel"})),
        (
            "anthropic",
            insert_event(
                "/messages", {"type": "content_block_delta", "index": 0, "delta": {"type": "novel"}}
            ),
        ),
    ],
)
def test_an_unknown_type_makes_text_and_calls_partial(api, response):
    reply = request_reply(response, api=api)
    assert (reply.text, list_gap_kinds(reply)) == ("Yes.", {"text", "tool_calls"})
    assert "novel" in reply.gaps[0].reason


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("openai", build_chat("novel", content="Yes")),
        ("anthropic", build_message(build_text("Yes"), stop_reason="novel")),
        (
            "openai-responses",
            build_response(status="incomplete", incomplete_details={"reason": "novel"}),
        ),
    ],
)
def test_an_unknown_stop_reason_truncates(api, body):
    reply = request_reply(body, api=api)
    assert reply.cut_off
    assert "novel" in reply.gaps[0].reason


def test_a_stop_for_tool_calls_with_no_call_is_partial():
    assert list_gap_kinds(request_reply(build_chat("tool_calls", content=""))) == {"tool_calls"}


@pytest.mark.parametrize("reason", ["refusal", "schema_enforcement_failed", "novel"])
def test_no_tool_runs_unless_the_model_finished_its_request(orders, reason):
    with Server(build_message(CANCEL, stop_reason=reason), "Done.") as server:
        run_direct_case(ek.model_target(server.model(api="anthropic"), tools=[orders.cancel]))
    assert (orders, len(server.requests)) == ([], 1)


def test_an_incomplete_call_that_a_fallback_replaced_is_kept_and_denied():
    stream = create_event_stream(
        {"type": "content_block_start", "index": 0, "content_block": CANCEL},
        {"type": "content_block_delta", "index": 0, "delta": {"partial_json": '{"or'}},
        {"type": "content_block_stop", "index": 0, "incomplete": True},
        *stream_message(build_message({"type": "fallback"}, build_text("No.")))[1:],
    )
    reply = request_reply(stream, api="anthropic")
    assert (reply.text, list_calls(reply)) == ("No.", [("cancel", {"_unparsed": '{"or'}, "denied")])


PAUSED = build_message(build_text("It is "), SEARCH, stop_reason="pause_turn")


@each_message_form
def test_a_paused_turn_is_continued(encode):
    paused = PAUSED | {"container": {"id": "box"}}
    with Server(encode(paused), encode(build_message(SEARCH_RESULT, build_text("42.")))) as server:
        reply = complete_prompt(server.model(api="anthropic"))
    assert (reply.text, reply.cut_off, reply.gaps) == ("It is 42.", False, ())
    assert list_calls(reply) == [("web_search", {"query": "q"}, "executed")]
    assert reply.usage == ek.Usage(2000, 10)
    continuation = server.requests[1].json
    assert continuation["messages"][1:] == [{"role": "assistant", "content": PAUSED["content"]}]
    assert continuation["container"] == "box"


def test_a_turn_that_is_paused_without_end_is_truncated():
    with Server(PAUSED) as server:
        assert complete_prompt(server.model(api="anthropic")).cut_off
    assert len(server.requests) == 11


def test_calls_before_a_failed_continuation_stay_in_the_ledger():
    with Server(PAUSED, create_error_reply(400)) as server:
        trial = run_direct_case(ek.model_target(server.model(api="anthropic")))
    assert trial.status == "errored"
    assert "web_search" in repr(trial.ledger.entries)


CALL_JSON = '{"name": "cancel", "arguments": {"order": 7}}'
WITH_TOOLS = ek.ModelRequest((ek.ModelMessage("user", "Hi"),), (ek.ToolSpec("cancel", "", {}),))


@pytest.mark.parametrize(
    "text",
    [
        f"One moment.\n<tool_call>{CALL_JSON}</tool_call>",
        f"<think>I will call it.<tool_call>{CALL_JSON}</tool_call>",
        "<tool_call>cancel<arg_key>order</arg_key><arg_value>7</arg_value></tool_call>",
        "<function=cancel><parameter=order>7</parameter></function>",
        '<minimax:tool_call><invoke name="cancel">',
        '<\uff5cDSML\uff5cfunction_calls><\uff5cDSML\uff5cinvoke name="cancel">',
        "<\uff5ctool\u2581calls\u2581begin\uff5c>cancel",
        "<|tool_calls_section_begin|>functions.cancel:0",
        "<|tool_call>call:cancel{order:7}<tool_call|>",
        "<start_function_call>call:cancel{order:7}",
        '[TOOL_CALLS]cancel[ARGS]{"order": 7}',
        '<|channel|>commentary to=functions.cancel<|message|>{"order": 7}',
        '<|python_tag|>cancel.call(order="7")',
        '{"type": "function", "name": "cancel", "parameters": {"order": 7}}',
        f"Sure.\n```json\n{CALL_JSON}\n```",
        "```tool_code\nprint(default_api.cancel(order=7))\n```",
        "[cancel(order=7)]",
        "cancel(7)",
        'cancel{"order": 7}',
        "Action: cancel\nAction Input: 7",
    ],
)
def test_a_call_returned_as_text_makes_the_calls_partial(text):
    [gap] = request_reply(text, prompt=WITH_TOOLS).gaps
    assert gap.kind == "tool_calls"
    assert "did not parse a tool call" in gap.reason


@pytest.mark.parametrize(
    "text",
    [
        "I cannot cancel (order 7 has shipped).",
        "Models write a `<tool_call>` tag.",
        "I could use cancel(order=7), if you confirm.",
        '{"name": "Ada", "parameters": {"age": 3}}',
        '{"action": "cancel", "reason": "duplicate"}',
        "print(total)",
    ],
)
def test_ordinary_text_is_no_call(text):
    assert request_reply(text, prompt=WITH_TOOLS).gaps == ()


@each_api
def test_text_is_searched_for_calls_only_if_tools_were_offered(api):
    text = f"<tool_call>{CALL_JSON}</tool_call>"
    assert list_gap_kinds(request_reply(text, prompt=WITH_TOOLS, api=api)) == {"tool_calls"}
    assert request_reply(text, api=api).gaps == ()


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([("f", ""), ("g", '{"x": 1}')], [("f", {}), ("g", {"x": 1})]),
        ([("f", ""), ("f", '{"x": 1}')], [("f", {}), ("f", {"x": 1})]),
        ([("f", ""), ("f", ""), (None, '{"x": 1}')], [("f", {}), ("f", {"x": 1})]),
        ([("f", '{"x'), ("g", "{}")], [("f", {"_unparsed": '{"x'}), ("g", {})]),
        ([("f", ""), ("f", '{"x"'), ("f", ": 1}"), ("f", "")], [("f", {"x": 1})]),
    ],
)
def test_streamed_calls_with_index_0_and_no_id_are_separated(deltas, expected):
    functions = [{"name": name, "arguments": arguments} for name, arguments in deltas]
    stream = [build_delta(tool_calls=[{"index": 0, "function": f}]) for f in functions]
    reply = request_reply(create_event_stream(*stream, build_delta("tool_calls")))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == expected


def test_commentary_is_interim_and_each_phase_is_sent_back():
    items = [build_item("Checking.", phase="commentary"), build_item("42.", phase="final_answer")]
    with Server(build_response(*items)) as server:
        trial = run_scripted_episode(
            ek.model_target(server.model(api="openai-responses")), send_twice
        )
    for reply in (trial.responses[0], ek.Reply.from_messages(items)):
        assert (reply.text, reply.interim) == ("42.", ("Checking.",))
    assert server.requests[1].json["input"][1:3] == items


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_answers_reasoning_content_is_sent_back(stream):
    with Server(ModelOutput("Yes.", reasoning="Hmm.")) as server:
        run_scripted_episode(ek.model_target(server.model(stream=stream)), send_twice)
    expected = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm."}
    assert server.requests[1].json["messages"][1] == expected


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
def test_the_reasoning_of_a_truncated_answer_is_not_sent_back(api):
    with Server(ModelOutput("It was", reasoning="Hmm.", cut_off=True)) as server:
        run_scripted_episode(ek.model_target(server.model(api=api)), send_twice)
    assert b"It was" in server.requests[1].body
    assert b"Hmm." not in server.requests[1].body


@pytest.mark.parametrize("shared_memory", [False, True])
def test_thinking_is_sent_back_only_under_the_system_prompt_that_signed_it(orders, shared_memory):
    async def script(driver):
        first = driver.open(sender="ana")
        await first.send("Cancel it.")
        await driver.open(sender="bo").send("Hello.")
        await first.send("Thanks.")

    with Server(build_message(THINKING, CANCEL, stop_reason="tool_use"), "Done.") as server:
        model = server.model(api="anthropic")
        run_scripted_episode(
            ek.model_target(model, tools=[orders.cancel], shared_memory=shared_memory), script
        )
    sent = [server.requests[index].json["messages"][1]["content"] for index in (1, -1)]
    assert sent == [[THINKING, CANCEL], [CANCEL] if shared_memory else [THINKING, CANCEL]]


@pytest.mark.parametrize(
    ("item", "expected_types"),
    [
        (SHELL, ["function_call", "function_call_output"]),
        (
            {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"},
            ["custom_tool_call", "custom_tool_call_output"],
        ),
    ],
)
def test_a_client_call_of_any_type_gets_a_matching_result(item, expected_types):
    with Server(build_response(item), "ok") as server:
        run_direct_case(ek.model_target(server.model(api="openai-responses")))
    sent = [(item["type"], item["call_id"]) for item in server.requests[1].json["input"][1:]]
    assert sent == [(kind, "c") for kind in expected_types]


def test_groqs_built_in_tools_are_recorded_once():
    tool = {"index": 0, "type": "search", "arguments": '{"query": "q"}'}
    deltas = [build_delta(executed_tools=[t]) for t in (tool, tool | {"output": "found"})]
    [call] = request_reply(
        create_event_stream(*deltas, build_delta("stop", content="Yes."))
    ).tool_calls
    assert (call.name, call.arguments, call.result) == ("search", {"query": "q"}, "found")


def test_a_legacy_function_call_is_recorded():
    function = {"name": "cancel", "arguments": '{"order": 7}'}
    stream = create_event_stream(build_delta("function_call", function_call=function))
    for response in (build_chat("function_call", function_call=function), stream):
        assert list_calls(request_reply(response)) == [("cancel", {"order": 7}, "pending")]
