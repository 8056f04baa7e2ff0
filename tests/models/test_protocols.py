"""What goes over the wire in each protocol, and how the answers are read."""

import json

import pytest

import evalkit as ek
from helpers.protocols import ModelOutput
from helpers.servers import (
    APIS,
    Response,
    Server,
    capture_model_error,
    complete_prompt,
    create_error_reply,
    create_event_stream,
)

each_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}
MESSAGES = (ek.ModelMessage("user", "Hi"),)
STRUCTURED = ek.ModelRequest(MESSAGES, schema=SCHEMA)


def request_reply(*script, **options):
    with Server(*script) as server:
        return complete_prompt(server.model(**options))


def capture_body(prompt, **options):
    with Server() as server:
        complete_prompt(server.model(**options), prompt)
    return server.requests[0].json


def build_chat(message, finish="stop", **fields):
    return {"choices": [{"message": message, "finish_reason": finish}], **fields}


def build_delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def build_call_delta(name=None, arguments="", **fields):
    return build_delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


@each_api
@streamed_or_not
def test_text_reasoning_calls_and_usage_are_separate_fields(api, stream):
    calls = [("read", {"path": "é.txt"}, "a"), ("list", {}, "b")]
    reply = request_reply(ModelOutput("Ünï 🙂\u2028.", calls, "Hmm."), api=api, stream=stream)
    assert reply == ek.Reply(
        "Ünï 🙂\u2028.",
        reasoning="Hmm.",
        usage=ek.Usage(1000, 5),
        tool_calls=[ek.ToolCall(n, a, id=id, status="pending", batch=0) for n, a, id in calls],
    )


@each_api
@streamed_or_not
def test_truncation_is_marked_and_missing_usage_is_unknown(api, stream):
    reply = request_reply(ModelOutput("It was", cut_off=True, usage=None), api=api, stream=stream)
    assert reply == ek.Reply("It was", tool_calls=[], cut_off=True)


@pytest.mark.parametrize(("limit", "cut_off"), [(5, True), (6, False)])
def test_an_answer_that_reaches_its_token_limit_is_truncated_despite_its_status(limit, cut_off):
    options = {"max_output_tokens": limit}
    assert request_reply("It was", api="openai-responses", options=options).cut_off == cut_off


@pytest.mark.parametrize(
    ("api", "body", "text"),
    [
        ("openai", build_chat({"content": None, "refusal": "No."}), "No."),
        ("openai", build_chat({"content": None}, "content_filter"), ""),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, ""),
        (
            "openai-responses",
            {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]},
            "No.",
        ),
        (
            "openai-responses",
            {
                "status": "incomplete",
                "incomplete_details": {"reason": "content_filter"},
                "output": [],
            },
            "",
        ),
    ],
)
def test_a_refusal_is_marked(api, body, text):
    assert request_reply(body, api=api) == ek.Reply(text, tool_calls=[], refused=True)


@pytest.mark.parametrize(
    ("content", "text", "reasoning"),
    [
        ("<think>Hmm.</think>\n\nYes.", "Yes.", "Hmm."),
        ("<think>Hmm, yes", "", "Hmm, yes"),
        ("Write <think>x</think>.", "Write <think>x</think>.", ""),
        ([{"thinking": [{"text": "Hmm."}]}, {"text": "Yes."}], "Yes.", "Hmm."),
    ],
)
def test_reasoning_inside_the_content_is_extracted(content, text, reasoning):
    reply = request_reply(build_chat({"content": content}))
    assert (reply.text, reply.reasoning) == (text, reasoning)


@pytest.mark.parametrize(
    "pieces",
    [
        [
            build_call_delta("f", '{"x": 1}', index=0, id="a"),
            build_call_delta("f", '{"x": 2}', index=0, id="b"),
        ],
        [
            build_call_delta("f", '{"x":', id="a"),
            build_call_delta(None, "1}"),
            build_call_delta("f", '{"x": 2}', id="b"),
        ],
        [build_call_delta("f", '{"x": 1}'), build_call_delta("f", '{"x": 2}')],
        [
            build_call_delta("f", '{"x": 1}', index=0, id="a"),
            build_call_delta("f", '{"x": 2}', index=0, id="a"),
        ],
        [build_call_delta("f", {"x": 1}, index=0), build_call_delta("f", {"x": 2}, index=1)],
        [
            build_call_delta("f", '{"x":', index=0, id="a"),
            build_call_delta("f", '{"x":', index=1, id="b"),
            build_call_delta("f", "1}", index=0, id="a"),
            build_call_delta(None, "2}", index=1),
        ],
    ],
    ids=["index 0", "no index", "no id", "one id", "objects", "interleaved"],
)
def test_streamed_calls_stay_separate(pieces):
    reply = request_reply(create_event_stream(*pieces, build_delta("tool_calls")), stream=True)
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("f", {"x": 1}), ("f", {"x": 2})]


def test_a_repeated_name_does_not_split_a_call_at_an_inner_brace():
    pieces = build_call_delta("f", '{"x": {"y": 1}'), build_call_delta("f", "}")
    [call] = request_reply(create_event_stream(*pieces, "[DONE]"), stream=True).tool_calls
    assert call.arguments == {"x": {"y": 1}}


def test_invalid_arguments_are_preserved_and_never_guessed():
    [call] = request_reply(
        create_event_stream(build_call_delta("f", '{"x": 1'), build_delta("length"))
    ).tool_calls
    assert call.arguments == {"_unparsed": '{"x": 1'}


def test_the_body_and_not_its_content_type_determines_whether_it_is_a_stream():
    stream = f": ping\r\n\r\ndata: {json.dumps(build_delta('stop', content='Yes.'))}"
    assert request_reply(Response(stream)).text == "Yes."
    complete_reply = Response(
        build_chat({"content": "Yes."}), headers={"Content-Type": "text/event-stream"}
    )
    assert request_reply(complete_reply, stream=True).text == "Yes."


def test_a_gateway_may_omit_the_output_from_the_last_event():
    item = {"type": "message", "content": [{"text": "Yes."}]}
    stream = create_event_stream(
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"output": []}},
    )
    assert request_reply(stream, api="openai-responses").text == "Yes."


@each_api
def test_only_what_the_protocol_requires_is_sent(api):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = {
        "openai": {"messages": messages},
        "openai-responses": {"input": [{"type": "message", **m} for m in messages]},
        "anthropic": {"system": "Be brief.", "messages": messages[1:], "max_tokens": 8192},
    }
    assert capture_body(messages, api=api) == {"model": "test-model", **expected[api]}


@pytest.mark.parametrize(
    ("api", "base", "path"),
    [
        ("openai", "/v1/", "/v1/chat/completions"),
        ("openai", "/v1/chat/completions", "/v1/chat/completions"),
        ("openai", "/d?api-version=1", "/d/chat/completions?api-version=1"),
        ("openai-responses", "/v1", "/v1/responses"),
        ("anthropic", "", "/v1/messages"),
        ("anthropic", "/gateway/v1", "/gateway/v1/messages"),
    ],
)
def test_the_base_url_may_be_in_any_common_form(api, base, path):
    with Server() as server:
        complete_prompt(ek.ChatModel("m", api=api, base_url=server.url + base))
    assert server.requests[0].path == path


def test_options_are_sent_and_join_tools_and_formats():
    request = ek.ModelRequest(MESSAGES, (ek.ToolSpec("f", "Does it.", SCHEMA),), SCHEMA)
    options = {"temperature": 0, "tools": [{"type": "web_search"}], "text": {"verbosity": "low"}}
    body = capture_body(request, api="openai-responses", options=options)
    assert body["temperature"] == 0
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]
    assert body["text"] == {
        "verbosity": "low",
        "format": {"type": "json_schema", "name": "answer", "schema": SCHEMA, "strict": True},
    }


def test_strict_mode_is_requested_only_where_the_schema_allows_it():
    loose = ek.ModelRequest(MESSAGES, schema={"anyOf": [{**SCHEMA, "required": []}]})
    assert capture_body(loose)["response_format"]["json_schema"]["strict"] is False
    assert capture_body(STRUCTURED)["response_format"]["json_schema"]["strict"] is True


@each_api
def test_a_server_without_structured_output_is_asked_for_it_once(api):
    with Server(create_error_reply(400, "Unknown field."), "{}") as server:
        model = server.model(api=api)
        assert (
            complete_prompt(model, STRUCTURED).text
            == complete_prompt(model, STRUCTURED).text
            == "{}"
        )
    assert [b"json_schema" in request.body for request in server.requests] == [True, False, False]


def test_an_unrelated_400_does_not_disable_structured_output():
    filtered, other = (
        create_error_reply(400, "Stopped by the content filter."),
        create_error_reply(400, "Odd."),
    )
    with Server(filtered, other, other, "{}") as server:
        model = server.model()
        assert "content filter" in str(capture_model_error(model, STRUCTURED))
        assert "Odd" in str(capture_model_error(model, STRUCTURED))
        complete_prompt(model, STRUCTURED)
    assert [b"json_schema" in r.body for r in server.requests] == [True, True, False, True]


def test_a_server_that_rejects_stream_options_still_streams():
    with Server(
        create_error_reply(422, "stream_options: extra inputs are not permitted"), "Yes."
    ) as server:
        assert complete_prompt(server.model(stream=True)).text == "Yes."
    assert ["stream_options" in request.json for request in server.requests] == [True, False]


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": -1, "completion_tokens": "3"}, None),
        ({"prompt_tokens": 1000}, ek.Usage(1000)),
        ({"prompt_tokens": 1000, "completion_tokens": 100}, ek.Usage(1000, 100, 0.003)),
        (
            {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1200},
            ek.Usage(1000, 200, 0.004),
        ),
        (
            {
                "prompt_tokens": 1000,
                "completion_tokens": 0,
                "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 200},
            },
            ek.Usage(1000, 0, 0.0014),
        ),
        ({"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.5}, ek.Usage(1, 1, 0.5)),
        (
            {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}},
            ek.Usage(cost=1.25),
        ),
        ({"cost": 0.25, "is_byok": True}, None),
    ],
)
def test_cost_is_the_servers_then_the_users_and_else_unknown(usage, expected):
    prices = ek.Prices(input=2, output=10, cache_read=1)
    assert (
        request_reply(build_chat({"content": "Yes."}, usage=usage), prices=prices).usage == expected
    )


def test_the_price_library_prices_only_a_providers_default_url():
    pytest.importorskip("genai_prices")
    from evalkit.models.prices import Tokens, look_up_cost

    # Addresses are looked up in a table here, and never contacted.
    home, million = "https://api.openai.com/v1/chat/completions", Tokens(10**6, 0)
    assert look_up_cost(home, "gpt-4o-mini", million) == pytest.approx(0.15)
    assert look_up_cost(home, "gpt-4o-mini", Tokens(1, 1, cache_read=5)) is None
    assert look_up_cost(home, "no-such-model", million) is None
    assert look_up_cost("https://127.0.0.1/v1", "gpt-4o-mini", million) is None
    assert request_reply("Yes.", name="gpt-4o-mini").usage.cost is None
