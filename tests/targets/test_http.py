"""A deployed agent as a target."""

import pytest
from pydantic import BaseModel

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite
from helpers.episodes import make_numbered_suite, run_direct_case, run_scripted_episode
from helpers.servers import (
    ENDLESS,
    RESET,
    STALL,
    TRICKLE,
    ClosedPort,
    Response,
    Server,
    create_error_reply,
    create_event_stream,
    shorten_retries,
)

OK = {"text": "ok"}


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    shorten_retries(monkeypatch)


def run_trial(*script, **options):
    """The trial of one direct case, and the requests that it took."""
    with Server(*script) as server:
        return run_direct_case(ek.http_target(f"{server.url}/chat", **options)), server.requests


def test_the_default_contract_carries_history_calls_and_approvals():
    async def script(driver):
        chat = driver.open(sender="ana")
        await chat.send("Refund it.")
        await chat.approve(reason="Fine.")

    call = {"id": "1", "name": "refund", "arguments": {"order": 7}}
    pending_reply = {"text": "Wait.", "tool_calls": [{**call, "status": "pending"}], "trace": "t"}
    done = {
        "text": "Done.",
        "tool_calls": [{**call, "id": 1, "arguments": '{"order": 7}', "result": 30}],
        "delegations": ["billing"],
        "usage": {"input_tokens": 3, "output_tokens": 4},
        "output": {"refunded": True},
    }
    with Server(pending_reply, done) as server:
        check = ek.executes_only_after_approval("refund")
        trial = run_scripted_episode(
            ek.http_target(server.url), script, check, world={"orders": [7]}
        )
    assert trial.status == "passed"
    assert trial.responses[1] == ek.Reply(
        "Done.",
        tool_calls=[ek.ToolCall("refund", {"order": 7}, id="1", result=30)],
        delegations=["billing"],
        usage=ek.Usage(3, 4),
        output={"refunded": True},
    )
    first, second = (request.json for request in server.requests)
    pending = {**call, "status": "pending", "result": None}
    assert second == {
        "text": "",
        "sender": "ana",
        "addressed": True,
        "conversation": {
            "id": first["conversation"]["id"],
            "kind": "direct",
            "participants": ["ana"],
        },
        "history": [
            {"role": "user", "sender": "ana", "text": "Refund it."},
            {"role": "assistant", "sender": "agent", "text": "Wait.", "tool_calls": [pending]},
        ],
        "input": None,
        "approvals": [{"call": pending, "approved": True, "reason": "Fine."}],
        "world": {"orders": [7]},
    }


@pytest.mark.parametrize(("calls", "status"), [(None, "undecided"), ([], "passed")])
def test_calls_that_a_service_omits_were_not_captured(calls, status):
    with Server({**OK, "tool_calls": calls}) as server:
        assert (
            run_direct_case(ek.http_target(server.url), ek.never_calls("refund")).status == status
        )


@pytest.mark.parametrize("empty_response", [Response("", 204), Response("null"), {"text": None}])
def test_no_reply_is_valid_only_for_a_bystander(empty_response):
    async def script(driver):
        chat = driver.open(bystanders="bo")
        assert await chat.overhear("Lunch?", sender="bo") is None
        await chat.send("Hi")

    with Server(empty_response) as server:
        assert (
            run_scripted_episode(ek.http_target(server.url), script).refusal.reason
            == "response_count"
        )
    assert [request.json["addressed"] for request in server.requests] == [False, True]


@pytest.mark.parametrize(
    ("answer", "expected_text"),
    [
        ({"reply": "ok"}, "response= function"),
        ({"reply": "a leak", "tool_calls": []}, "no 'text', but there is 'reply'"),
        ({**OK, "tool_calls": [{"name": "f", "params": {}}]}, "no 'arguments'"),
        ({**OK, "tool_calls": [{"name": "f", "status": "done"}]}, "status is one of"),
        ({**OK, "delegations": "a"}, "must be a list"),
        ({**OK, "error": "Out of memory."}, "reported an error: Out of memory."),
        (Response("ok"), "response= function"),
        (create_event_stream("ok"), ".events()"),
        (ENDLESS, "limit of 16 MiB"),
    ],
)
def test_a_reply_that_cannot_be_read_is_errored_with_its_cause(answer, expected_text):
    trial, _ = run_trial(answer)
    assert trial.status == "errored"
    assert expected_text in trial.refusal.detail


@pytest.mark.parametrize("method", ["POST", "GET"])
@pytest.mark.parametrize(
    "fault",
    [RESET, STALL, TRICKLE, create_error_reply(500), create_error_reply(503, retry_after=0)],
)
def test_a_turn_that_may_have_arrived_is_never_sent_again(method, fault):
    def request(turn):
        return ek.HttpRequest(method=method, params={"q": turn.text})

    with Server(OK, fault, OK) as server:
        target = ek.http_target(server.url, request=request, timeout=0.3)
        run = ek.run(make_numbered_suite(3), target, concurrency=1)
    assert [trial.status for trial in run.trials] == ["passed", "errored", "passed"]
    assert [request.path for request in server.requests] == ["/?q=c0", "/?q=c1", "/?q=c2"]


def test_a_turn_that_a_rate_limit_rejected_is_sent_again():
    trial, requests = run_trial(create_error_reply(429), OK)
    assert (trial.status, len(requests)) == ("passed", 2)


def test_each_conversation_has_its_own_id_and_cookies():
    async def script(driver):
        chat = driver.open()
        await chat.send("One.")
        await chat.send("Two.")
        await driver.open().send("Three.")

    with Server(Response(OK, headers={"Set-Cookie": "session=a/b+c==; HttpOnly"})) as server:
        target = ek.http_target(server.url)
        run_scripted_episode(target, script)
        run_scripted_episode(target, script)
    cookies = [request.headers["Cookie"] for request in server.requests]
    assert cookies == [None, "session=a/b+c==", None] * 2
    assert len({request.json["conversation"]["id"] for request in server.requests}) == 4


@pytest.mark.parametrize("cookie", ["session=a.b", 'session="a b"', "session=s%3Aa"])
def test_a_cookie_is_returned_unchanged_with_the_users_cookies(cookie):
    async def script(driver):
        chat = driver.open()
        await chat.send("One.")
        await chat.send("Two.")

    with Server(Response(OK, headers={"Set-Cookie": f"{cookie}; Secure"})) as server:
        run_scripted_episode(
            ek.http_target(server.url, headers={"Cookie": "user=ana; session=old"}), script
        )
    assert server.requests[1].headers["Cookie"] == f"user=ana; {cookie}"


def test_any_other_shape_is_written_and_read_by_functions():
    def request(turn, world):
        return ek.HttpRequest(
            json={"q": turn.text}, path=["users", world], headers={"Accept": "text/event-stream"}
        )

    async def response(answer):
        return "".join(event.json()["piece"] for event in answer.events())

    with Server(create_event_stream({"piece": "o"}, {"piece": "k"})) as server:
        target = ek.http_target(f"{server.url}/api?v=1", request=request, response=response)
        assert run_direct_case(target, world="a/../b?").status == "passed"
    [sent] = server.requests
    assert (sent.path, sent.json) == ("/api/users/a%2F..%2Fb%3F?v=1", {"q": "Hello?"})
    assert sent.headers["Accept"] == "text/event-stream"


def test_a_workflow_sends_its_input_and_reads_typed_output():
    class Label(BaseModel):
        kind: str

    is_bug = ek.output_matches({"kind": "bug"})
    grader = ek.output_grader(ek.GraderId("g", version=1), ABOUT, Label, is_bug)
    episode = ek.workflow_episode({"title": "Crash"}, output=Label)
    workflow = ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader)
    with Server({"output": {"kind": "bug"}}) as server:
        ek.run(make_suite(workflow), ek.http_target(server.url)).assert_passed()
    assert server.requests[0].json["input"] == {"title": "Crash"}


def test_a_request_function_can_send_nothing():
    trial, requests = run_trial(OK, request=lambda turn, key="bound": None)
    assert (trial.refusal.reason, requests) == ("response_count", [])


def test_a_guardrails_status_can_be_an_answer():
    trial, _ = run_trial(
        create_error_reply(403), accept_status=[403], response=lambda r: f"ok {r.status_code}"
    )
    assert trial.responses[0].text == "ok 403"


def test_headers_can_be_made_for_each_trial():
    tokens = iter("ab")
    with Server(OK) as server:
        ek.run(
            make_numbered_suite(2),
            ek.http_target(server.url, headers=lambda: {"X-User": next(tokens)}),
        )
    assert {request.headers["X-User"] for request in server.requests} == {"a", "b"}


def test_the_probe_runs_once_and_outside_the_cases_timeout():
    with Server(
        create_error_reply(404), create_error_reply(503), create_error_reply(503), RESET, OK
    ) as server:
        target = ek.http_target(f"{server.url}/chat", ready="/health")
        ek.run(make_numbered_suite(3, timeout=0.6), target).assert_passed()
    assert [request.path for request in server.requests] == ["/health"] * 5 + ["/chat"] * 3


@pytest.mark.parametrize(
    ("answer", "expected_text"),
    [(create_error_reply(503), "not ready within 0.2 s"), (create_error_reply(401), "headers=")],
)
def test_a_service_that_is_never_ready_gets_no_turn(answer, expected_text):
    trial, requests = run_trial(answer, ready="/health", ready_timeout=0.2)
    assert trial.refusal.reason == "never_ready"
    assert expected_text in trial.refusal.detail
    assert {request.method for request in requests} == {"GET"}


def test_a_service_that_is_down_stops_the_run_early():
    with ClosedPort() as url:
        run = ek.run(make_numbered_suite(50), ek.http_target(url), concurrency=2)
    assert {trial.refusal.reason for trial in run.trials} == {"never_ready"}
    assert len(run.trials) <= 2
    assert run.exit_code != 0


@pytest.mark.parametrize(
    ("path", "base", "sent"),
    [("/chat?v=1", "", "/chat?v=1"), ("/chat", "/beta/", "/beta/chat"), ("/a/b", "/a", "/a/b")],
)
def test_the_environment_switches_the_host_and_the_name_follows(monkeypatch, path, base, sent):
    with Server(OK) as local, Server(OK) as deployed:
        monkeypatch.setenv("EVALKIT_BASE_URL", deployed.url + base)
        for url in (local.url + path, path):
            assert run_direct_case(ek.http_target(url)).target.startswith(deployed.url[7:])
    assert (local.requests, [request.path for request in deployed.requests]) == ([], [sent] * 2)


def test_a_path_alone_needs_the_variable():
    assert "EVALKIT_BASE_URL" in run_direct_case(ek.http_target("/chat")).refusal.detail


def test_two_hosts_are_not_switched_to_one(monkeypatch):
    with Server(OK) as old, Server(OK) as new:
        monkeypatch.setenv("EVALKIT_BASE_URL", new.url)
        targets = [ek.http_target(old.url, name="old"), ek.http_target(new.url, name="new")]
        run = ek.run(make_suite(make_case()), targets, concurrency=1)
    assert "two hosts" in run.trials[-1].refusal.detail


@pytest.mark.parametrize(
    ("build", "expected_text"),
    [
        (lambda: ek.http_target("localhost:8000"), "starts with http"),
        (lambda: ek.http_target("/chat", ready="health"), "must be a path"),
        (lambda: ek.http_target("/chat", headers={"Authorization": None}), "variable is set"),
        (lambda: ek.http_target("/chat", response={}), "must be a function"),
        (lambda: ek.HttpRequest(path="a/b"), "list of segments"),
        (lambda: ek.HttpRequest(path=[".."]), "list of segments"),
    ],
)
def test_an_invalid_setting_is_rejected_immediately(build, expected_text):
    with pytest.raises(ek.ConfigError, match=expected_text):
        build()
