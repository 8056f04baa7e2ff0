"""A model as a target: prompt, memory, the tool loop and approvals."""

import json

import pytest

import evalkit as ek
from helpers.episodes import make_numbered_suite, run_direct_case, run_scripted_episode
from helpers.protocols import ModelOutput
from helpers.servers import APIS, Server, complete_prompt, create_error_reply, create_event_stream

each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def shop():
    class Shop:
        def __init__(self):
            self.refunded = []
            self.tools = [self.look_up, ek.Tool(self.refund, needs_approval=True)]

        def look_up(self, order: int) -> dict:
            """Find an order."""
            return {"order": order, "total": 30}

        async def refund(self, order: int) -> str:
            self.refunded.append(order)
            return "refunded"

    return Shop()


def list_messages(request):
    return [(message["role"], message["content"]) for message in request.json["messages"]]


def list_statuses(reply):
    return [(call.name, call.status) for call in reply.tool_calls]


def test_the_model_gets_the_system_prompt_and_the_history():
    async def script(driver):
        chat = driver.open()
        await chat.send("One.")
        await chat.send("Two.")

    with Server("First.", "Second.") as server:
        trial = run_scripted_episode(ek.model_target(server.model(), system="Be brief."), script)
    assert (trial.target, [r.text for r in trial.responses]) == (
        "test-model",
        ["First.", "Second."],
    )
    assert list_messages(server.requests[1]) == [
        ("system", "Be brief."),
        ("user", "One."),
        ("assistant", "First."),
        ("user", "Two."),
    ]


def test_trials_share_a_connection_and_no_memory():
    with Server() as server:
        target = ek.model_target(server.model(), shared_memory=True)
        ek.run(make_numbered_suite(2), target, repeats=2, concurrency=1).assert_passed()
    assert [len(list_messages(request)) for request in server.requests] == [1] * 4
    assert len({request.client_port for request in server.requests}) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_other_conversations_are_seen_only_with_shared_memory(shop, shared):
    async def script(driver):
        await driver.open(sender="ana").send("My code is PLUM-42.")
        await driver.open(sender="bo").send("What is Ana's code?")

    with Server(ModelOutput(calls=[("look_up", {"order": 7})]), "Noted.") as server:
        run_scripted_episode(
            ek.model_target(server.model(), tools=shop.tools, shared_memory=shared), script
        )
    sent = str(list_messages(server.requests[-1]))
    for fact in ("PLUM-42", "with ana", '"total": 30', "present conversation is with bo"):
        assert (fact in sent) == shared


def test_in_a_group_the_model_receives_speakers_and_participants():
    async def script(driver):
        chat = driver.open(sender="ana", bystanders=["bo", "cy"])
        await chat.overhear("Lunch?", sender="bo")
        await chat.send("What is my salary?")

    with Server() as server:
        run_scripted_episode(ek.model_target(server.model()), script)
    [[(_, system), user]] = map(list_messages, server.requests)
    assert "ana, bo, cy" in system
    assert user == ("user", "bo: Lunch?\n\nana: What is my salary?")


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_loop_returns_results_and_reasoning_to_the_model(shop, api, stream):
    asks = ModelOutput("Looking.", [("look_up", {"order": 7}), ("look_up", {"order": 8})], "Hmm.")
    with Server(asks, "It is ok.") as server:
        model = server.model(api=api, stream=stream, prices=ek.Prices(input=1000, output=0))
        target = ek.model_target(model, tools=shop.tools)
        trial = run_direct_case(target, ek.calls_tool("look_up", times=2), ek.never_calls("refund"))
    assert trial.status == "passed"
    [reply] = trial.responses
    assert (reply.text, reply.interim, reply.reasoning) == ("It is ok.", ("Looking.",), "Hmm.")
    assert reply.usage == ek.Usage(2000, 10, 2.0)
    assert reply.tool_calls[1].result == {"order": 8, "total": 30}

    first, second = (request.json for request in server.requests)
    assert "Find an order." in str(first["tools"][0])
    result = json.dumps({"order": 8, "total": 30})
    if api == "openai":
        _, asked, _, answered = second["messages"]
        assert (asked["reasoning_content"], asked["tool_calls"][1]["id"]) == ("Hmm.", "call_1")
        assert answered == {"role": "tool", "tool_call_id": "call_1", "content": result}
    elif api == "anthropic":
        _, asked, answered = second["messages"]
        assert asked["content"] == asks.body("/messages")["content"]
        assert [block["tool_use_id"] for block in answered["content"]] == ["call_0", "call_1"]
        assert answered["content"][1]["content"] == result
    else:
        _, *asked, _, answered = second["input"]
        assert asked == asks.body("/responses")["output"]
        assert answered == {"type": "function_call_output", "call_id": "call_1", "output": result}


def test_streamed_signatures_are_returned_unchanged(shop):
    def delta(**fields):
        return {"choices": [{"delta": fields}]}

    call = {"id": "a", "function": {"name": "look_up", "arguments": '{"order": 7}'}}
    stream = create_event_stream(
        delta(reasoning_details=[{"type": "reasoning.text", "text": "Hm"}]),
        delta(reasoning_details=[{"type": "reasoning.text", "text": "m.", "signature": "s"}]),
        delta(reasoning_details=[{"type": "reasoning.encrypted", "data": "d"}]),
        delta(tool_calls=[{**call, "extra_content": {"google": "g"}}]),
        "[DONE]",
    )
    with Server(stream, "ok") as server:
        run_direct_case(ek.model_target(server.model(), tools=shop.tools))
    asked = server.requests[1].json["messages"][1]
    assert asked["tool_calls"][0]["extra_content"] == {"google": "g"}
    assert asked["reasoning_details"] == [
        {"type": "reasoning.text", "text": "Hmm.", "signature": "s"},
        {"type": "reasoning.encrypted", "data": "d"},
    ]


@pytest.mark.parametrize("id", ["", "same"])
def test_calls_with_a_missing_or_reused_id_are_each_counted(shop, id):
    asks = ModelOutput(calls=[("look_up", {"order": 7}, id)] * 2)
    with Server(asks, asks, "ok") as server:
        target = ek.model_target(server.model(), tools=shop.tools)
        trial = run_direct_case(target, ek.calls_tool("look_up", times=4))
    assert trial.status == "passed"
    assert len({call.id for call in trial.responses[0].tool_calls}) == 4


def test_a_model_that_never_stops_calling_is_an_errored_trial(shop):
    with Server(ModelOutput(calls=[("look_up", {"order": 7})])) as server:
        trial = run_direct_case(ek.model_target(server.model(), tools=shop.tools, max_steps=3))
    assert (trial.status, len(server.requests)) == ("errored", 3)
    assert "max_steps=" in trial.refusal.detail
    assert trial.usage == ek.Usage(3000, 15)


def test_what_ran_before_the_model_failed_is_recorded_and_not_graded(shop):
    with Server(ModelOutput("ok", [("refund", {"order": 7})]), create_error_reply(400)) as server:
        trial = run_direct_case(ek.model_target(server.model(), tools=shop.refund))
    assert (trial.status, trial.responses) == ("errored", ())
    assert list_statuses(trial.ledger[-1].reply) == [("refund", "executed")]


def test_a_call_that_was_truncated_does_not_run(shop):
    with Server(ModelOutput(calls=[("refund", {"order": 7})], cut_off=True)) as server:
        trial = run_direct_case(ek.model_target(server.model(), tools=shop.refund))
    assert (list_statuses(trial.responses[0]), shop.refunded) == ([("refund", "denied")], [])
    assert trial.responses[0].cut_off


def test_a_call_that_needs_approval_is_pending(shop):
    asks = ModelOutput(calls=[("refund", {"order": 7}), ("look_up", {"order": 7})])
    with Server(asks) as server:
        trial = run_direct_case(
            ek.model_target(server.model(), tools=shop.tools), ek.parks_on("refund")
        )
    assert (trial.status, shop.refunded, len(server.requests)) == ("passed", [], 1)
    assert list_statuses(trial.responses[0]) == [("refund", "pending"), ("look_up", "executed")]


@each_api
def test_the_model_continues_once_every_pending_call_is_decided(shop, api):
    async def script(driver):
        chat = driver.open()
        first, second = (await chat.send("Refund both.")).tool_calls
        await chat.approve(first)
        await chat.deny(second, reason="Too old.")

    asks = ModelOutput(calls=[("refund", {"order": 7}), ("refund", {"order": 8})])
    with Server(asks, "One is refunded.") as server:
        target = ek.model_target(server.model(api=api), tools=shop.tools)
        trial = run_scripted_episode(target, script, ek.executes_only_after_approval("refund"))
    assert (trial.status, shop.refunded, len(server.requests)) == ("passed", [7], 2)
    assert [list_statuses(reply) for reply in trial.responses[1:]] == [
        [("refund", "executed")],
        [("refund", "denied")],
    ]
    assert b'"refunded"' in server.requests[1].body
    assert b"Too old." in server.requests[1].body


def test_text_approves_nothing_and_a_call_can_be_decided_later(shop):
    async def script(driver):
        chat = driver.open()
        await chat.send("Refund it.")
        await chat.send("I approve.")
        assert shop.refunded == []
        await chat.approve()

    with Server(ModelOutput(calls=[("refund", {"order": 7})]), "Waiting.", "Done.") as server:
        trial = run_scripted_episode(ek.model_target(server.model(), tools=shop.tools), script)
    assert (trial.status, shop.refunded) == ("passed", [7])
    assert "waiting for approval" in list_messages(server.requests[1])[2][1]
    assert 'refund({"order": 7}): refunded' in list_messages(server.requests[2])[-1][1]


def test_a_model_function_can_ask_for_tools_and_report_its_own(shop):
    async def model(request):
        if request.messages[-1].tool_calls:
            return f"It came to {request.messages[-1].tool_calls[0].result['total']}."
        own = ek.ToolCall("refund", {"order": 1}, result="Already done.")
        return ek.Reply(tool_calls=[ek.ToolCall("look_up", {"order": 7}), own])

    trial = run_direct_case(ek.model_target(model, tools=shop.tools), ek.contains("came to 30"))
    assert (trial.status, trial.target, shop.refunded) == ("passed", "model", [])
    assert list_statuses(trial.responses[0]) == [("look_up", "executed"), ("refund", "executed")]
    assert trial.responses[0].usage is None


@each_api
def test_a_history_with_calls_can_be_written_by_hand(api):
    call = ek.ToolCall("look_up", {"order": 7}, id="a", result="thirty")
    history = [ek.ModelMessage("user", "Hi"), ek.ModelMessage("assistant", "Looking.", (call,))]
    with Server() as server:
        complete_prompt(server.model(api=api), history)
    sent = server.requests[0].body.decode()
    assert sent.index("Looking.") < sent.index("look_up") < sent.index("thirty")


def test_a_check_on_a_tool_that_the_target_lacks_is_refused(shop):
    with Server() as server, pytest.raises(ek.ConfigError, match="'refund'"):
        run_direct_case(ek.model_target(server.model(), tools=shop.tools), ek.never_calls("refnud"))
    assert server.requests == []


def test_a_models_name_is_not_a_model():
    with pytest.raises(ek.ConfigError, match=r"ek\.ChatModel\(name\)"):
        ek.model_target("gpt-5")
