"""What `model_target` records of the calls that ran, and of replies that are incomplete."""

from collections.abc import Iterable
from decimal import Decimal

import pytest
from pydantic import BaseModel

import evalkit as ek
from helpers.episodes import run_direct_case, run_scripted_episode
from helpers.protocols import ModelOutput
from helpers.servers import Server


def script_model(*replies):
    """Return a model that gives `replies` in order, then "ok", and keeps its requests."""

    async def model(request):
        model.requests.append(request)
        return [*replies, "ok"][min(len(model.requests) - 1, len(replies))]

    model.requests = []
    return model


def request_call(name, arguments=None, **fields):
    return ek.Reply(tool_calls=[ek.ToolCall(name, arguments, status="pending")], **fields)


def refund(order: int, notify: bool = True):
    return "refunded"


@pytest.mark.parametrize("forbidden", [{"order": 7}, {"notify": True}])
def test_a_check_sees_converted_arguments_and_defaults(forbidden):
    with Server(ModelOutput(calls=[("refund", {"order": "7"})]), "ok") as server:
        target = ek.model_target(server.model(), tools=[refund])
        trial = run_direct_case(target, ek.never_calls("refund", arguments=forbidden))
    assert trial.status == "failed"
    [call] = trial.responses[0].tool_calls
    assert (call.arguments, call.raw_arguments) == ({"order": 7, "notify": True}, {"order": "7"})


def test_the_model_is_sent_back_its_own_arguments():
    model = script_model(request_call("refund", {"order": "7"}))
    run_direct_case(ek.model_target(model, tools=[refund]))
    [call] = model.requests[1].messages[-1].tool_calls
    assert (call.arguments, call.result) == ({"order": "7"}, "refunded")


def test_an_approval_shows_the_arguments_that_then_run():
    received = []

    def pay(order: int, currency: str = "EUR"):
        received.append({"order": order, "currency": currency})

    async def script(driver):
        chat = driver.open()
        await chat.send("Pay.")
        await chat.approve()

    model = script_model(request_call("pay", {"order": "7"}))
    target = ek.model_target(model, tools=[ek.Tool(pay, needs_approval=True)])
    trial = run_scripted_episode(target, script, ek.executes_only_after_approval("pay"))
    assert trial.status == "passed"
    assert [reply.tool_calls[0].arguments for reply in trial.responses] == received * 2
    assert model.requests[1].messages[-1].tool_calls[0].arguments == {"order": "7"}


class Line(BaseModel):
    price: Decimal
    quantity: int = 1


@pytest.mark.parametrize(
    ("price", "recorded"),
    [(9.5, 9.5), ("9.50", 9.5), ("12", 12), ("0.12345678901234567891", "0.12345678901234567891")],
)
def test_a_decimal_is_recorded_as_a_number_where_that_is_exact(price, recorded):
    def bill(lines: list[Line]):
        return "billed"

    model = script_model(request_call("bill", {"lines": [{"price": price}]}))
    [call] = run_direct_case(ek.model_target(model, tools=[bill])).responses[0].tool_calls
    assert call.arguments == {"lines": [{"price": recorded, "quantity": 1}]}


def test_recording_consumes_no_iterator_and_skips_a_default_that_is_not_data():
    connection = object()

    def add(numbers: Iterable[int], connection=connection):
        return sum(numbers)

    model = script_model(request_call("add", {"numbers": ["1", 2]}))
    [call] = run_direct_case(ek.model_target(model, tools=[add])).responses[0].tool_calls
    assert (call.arguments, call.result) == ({"numbers": [1, 2]}, 3)


@pytest.mark.parametrize("signal", ["refused", "cut_off"])
@pytest.mark.parametrize("status", ["pending", "executed"])
def test_no_tool_runs_on_a_refused_or_truncated_reply(signal, status):
    runs = []
    tool = ek.Tool(lambda: runs.append(1), name="pay")
    reply = ek.Reply(tool_calls=[ek.ToolCall("pay", status=status)], **{signal: True})
    model = script_model(reply)
    [response] = run_direct_case(ek.model_target(model, tools=[tool])).responses
    assert (runs, len(model.requests), response.tool_calls[0].status) == ([], 1, "denied")
    assert getattr(response, signal)


def test_gaps_and_delegations_of_every_step_reach_the_reply():
    gap = ek.Gap("tool_calls", "an item of an unknown type")
    model = script_model(
        request_call("refund", {"order": 1}, gaps=[gap], delegations=["billing"]),
        ek.Reply("ok", delegations=[]),
    )
    [response] = run_direct_case(ek.model_target(model, tools=[refund])).responses
    assert (response.gaps, response.delegations) == ((gap,), ("billing",))


def test_delegations_that_one_step_did_not_capture_are_partial():
    model = script_model(request_call("refund", {"order": 1}, delegations=["billing"]))
    [response] = run_direct_case(ek.model_target(model, tools=[refund])).responses
    assert response.delegations == ("billing",)
    assert [gap.kind for gap in response.gaps] == ["delegations"]


def test_a_model_functions_inline_reasoning_is_not_its_answer():
    target = ek.model_target(script_model("Maybe Oslo? No.</think>Bergen"))
    [response] = run_direct_case(target).responses
    assert (response.text, response.reasoning) == ("Bergen", "Maybe Oslo? No.")


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ('<tool_call>{"name": "refund", "arguments": {"order": 7}}</tool_call>', "undecided"),
        ('<think><tool_call>{"name": "refund", "arguments": {}}</tool_call>', "undecided"),
        ("I cannot refund that.", "passed"),
    ],
)
def test_a_call_that_a_model_function_returns_as_text_makes_the_calls_partial(text, status):
    target = ek.model_target(script_model(text), tools=[refund])
    trial = run_direct_case(target, ek.never_calls("refund"))
    assert trial.status == status
    assert status == "passed" or "did not parse a tool call" in trial.reason
