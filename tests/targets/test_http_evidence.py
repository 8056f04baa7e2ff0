"""When an HTTP service's reply is complete, partial or unreadable."""

import pytest

import evalkit as ek
from helpers.episodes import run_direct_case, run_scripted_episode
from helpers.servers import Response, Server, create_error_reply

COMPLETE = {"text": "ok", "tool_calls": []}
RATE_LIMITED = create_error_reply(429, retry_after=0)


def run_trial(*script, check=None, **options):
    with Server(*script) as server:
        return run_direct_case(ek.http_target(server.url, **options), check or ek.contains("ok"))


def get_gap_kinds(body):
    return [gap.kind for gap in run_trial(body).responses[0].gaps]


@pytest.mark.parametrize(("idempotent", "status"), [(False, "undecided"), (True, "passed")])
@pytest.mark.parametrize("options", [{}, {"response": lambda _: ek.Reply("ok", tool_calls=[])}])
def test_a_resent_turn_is_partial_unless_it_is_idempotent(idempotent, status, options):
    check = ek.never_calls("refund")
    trial = run_trial(RATE_LIMITED, COMPLETE, check=check, idempotent=idempotent, **options)
    assert trial.status == status
    assert idempotent or "idempotent=True" in trial.reason


def test_a_resent_bystander_turn_is_partial_though_it_has_no_reply():
    async def script(driver):
        chat = driver.open(bystanders="bo")
        await chat.overhear("Lunch?", sender="bo")
        await chat.send("Hi")

    with Server(RATE_LIMITED, Response("", 204), COMPLETE) as server:
        trial = run_scripted_episode(ek.http_target(server.url), script, ek.never_calls("refund"))
    assert trial.status == "undecided"
    assert trial.responses[0].gaps == ()


@pytest.mark.parametrize(
    "body",
    [
        {"text": None, "message": "PLUM-42"},
        {"text": None, "anything": ["PLUM-42"]},
        {"text": None, "request_id": {"text": "PLUM-42"}},
        {"text": " ", "finalAnswer": "PLUM-42"},
        {"text": "ok", "tool_calls": [{"name": "f", "arguments": None, "input": {"a": "PLUM-42"}}]},
    ],
)
def test_content_under_another_key_than_an_empty_one_is_errored(body):
    trial = run_trial({"tool_calls": [], **body}, check=ek.omits("PLUM-42"))
    assert trial.status == "errored"
    assert "There is no" in trial.reason


@pytest.mark.parametrize(
    ("extra", "kinds"),
    [
        ({"request_id": "r", "message_id": 3, "response_time_ms": 12, "model": "m"}, []),
        ({"metadata": {"region": "eu"}, "sources": ["faq"], "steps": 2, "messages": []}, []),
        ({"content": "ok", "finish_reason": "stop"}, []),
        ({"text": None, "output": {"a": 1}, "requestId": "r", "message": None}, []),
        ({"text": None, "metadata": {"note": "PLUM-42"}}, ["text"]),
        ({"text": "", "anything": "PLUM-42"}, ["text"]),
        ({"attachments": [{"body": "PLUM-42"}]}, ["text"]),
        ({"functionCalls": [{"name": "refund"}]}, ["tool_calls"]),
        ({"tool_calls": [{"name": "f", "arguments": {}, "sub_calls": ["pay"]}]}, ["tool_calls"]),
        ({"handoff": "billing"}, ["delegations"]),
        ({"usage": {"input_tokens": 1, "output_tokens": 1, "reasoning_tokens": 900}}, ["usage"]),
        ({"gaps": [{"kind": "tool_calls", "reason": "a sub-agent timed out"}]}, ["tool_calls"]),
    ],
)
def test_only_keys_that_may_hold_evidence_make_it_partial(extra, kinds):
    assert get_gap_kinds(COMPLETE | extra) == kinds


@pytest.mark.parametrize("gaps", ["text", ["text"], [{"kind": "calls", "reason": "r"}]])
def test_malformed_gaps_are_errored(gaps):
    assert run_trial(COMPLETE | {"gaps": gaps}).status == "errored"


@pytest.mark.parametrize("signal", [{"cut_off": True}, {"finish_reason": "length"}])
def test_a_service_can_report_truncation(signal):
    assert run_trial(COMPLETE | signal).responses[0].cut_off


def test_the_optional_fields_are_read():
    call = {"name": "pay", "arguments": {"n": 7}, "raw_arguments": {"n": "7"}, "error": "Declined."}
    usage = {"input_tokens": 100, "output_tokens": 10, "cached_tokens": 5, "total_tokens": 5110}
    body = {"text": "ok", "tool_calls": [call], "usage": usage, "interim": ["Wait."]}
    assert run_trial(body).responses[0] == ek.Reply(
        "ok",
        tool_calls=[
            ek.ToolCall(
                "pay", {"n": 7}, raw_arguments={"n": "7"}, status="failed", result="Declined."
            )
        ],
        usage=ek.Usage(100, 5010),
        interim=["Wait."],
    )


@pytest.mark.parametrize("fault", [{"error": "Out of memory."}, {"message": "Done."}])
def test_an_errored_reply_keeps_its_readable_calls(fault):
    trial = run_trial({"tool_calls": [{"name": "refund"}, "unreadable"], **fault})
    assert trial.status == "errored"
    assert trial.ledger[-1].reply.tool_calls == (ek.ToolCall("refund"),)
