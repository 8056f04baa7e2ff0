"""What a run makes of a server's trouble."""

import asyncio
import random
import time
from itertools import cycle
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite, write_files
from helpers.episodes import make_numbered_suite, run_direct_case
from helpers.servers import (
    APIS,
    ENDLESS,
    RESET,
    STALL,
    TRICKLE,
    ClosedPort,
    Response,
    Server,
    create_error_reply,
    create_event_stream,
)

TOKEN = "tok-5f0c1e9a7b3d4c2e8a61"


def test_waiting_for_a_rate_limit_is_not_the_agents_time():
    with Server(create_error_reply(429, retry_after=0.6), "ok") as server:
        trial = run_direct_case(ek.model_target(server.model()), timeout=0.5)
    assert trial.status == "passed"


def test_one_429_pauses_every_worker():
    arrivals = []

    def answer(_request):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return create_error_reply(429, retry_after=0.4)
        return Response({"choices": [{"message": {"content": "ok"}}]}, delay=0.1)

    with Server(answer) as server:
        ek.run(
            make_numbered_suite(4), ek.model_target(server.model()), concurrency=2
        ).assert_passed()
    assert min(arrivals[2:]) - arrivals[0] >= 0.4


def test_429s_do_not_use_up_retries_while_other_requests_succeed():
    turned_away = []

    def answer(request):
        if b'"c0"' in request.body and len(turned_away) < 3:
            turned_away.append(request)
            return create_error_reply(429, retry_after=0.02)
        return "ok"

    with Server(answer) as server:
        ek.run(
            make_numbered_suite(30), ek.model_target(server.model(retries=2)), concurrency=3
        ).assert_passed()
    assert len(turned_away) == 3


def test_the_rate_limit_spaces_requests_without_counting_as_trial_time():
    with Server() as server:
        start = time.monotonic()
        target = ek.model_target(server.model())
        ek.run(make_numbered_suite(5, timeout=0.5), target, requests_per_minute=400).assert_passed()
    assert time.monotonic() - start >= 0.6


@pytest.mark.parametrize("stream", [False, True])
def test_no_verdict_is_wrong_on_a_server_with_every_fault(stream):
    rng = random.Random(1)
    half_an_answer = create_event_stream({"choices": [{"delta": {"content": "o"}}]})
    faults = cycle(
        [half_an_answer, create_error_reply(500), RESET, half_an_answer, STALL, TRICKLE, ENDLESS]
    )

    def answer(request):
        if (draw := rng.random()) < 0.5:
            return create_error_reply(429) if draw < 0.3 else next(faults)
        return "ok" if int(request.json["messages"][0]["content"][1:]) % 2 else "no"

    with Server(answer) as server:
        run = ek.run(
            make_numbered_suite(60), ek.model_target(server.model(stream=stream, timeout=0.25))
        )
    assert len(run.trials) == 60
    assert run.counts["passed"] + run.counts["failed"] >= 45
    for trial in run.trials:
        right = "passed" if int(trial.ledger.entries[0].text[1:]) % 2 else "failed"
        assert trial.status in (right, "errored")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_judge_supports_every_protocol(api, stream):
    verdict = '{"criteria": [{"name": "polite", "reason": "Curt.", "outcome": "failed"}]}'
    with Server(verdict) as server:
        judge = ek.Judge(server.model(api=api, stream=stream))
        polite = make_case("c", ek.requires_judgment("polite", "The reply is polite."))
        [trial] = ek.run(make_suite(polite), lambda turn: "No.", judge=judge).trials
    assert (trial.status, trial.judgment.usage) == ("failed", ek.Usage(1000, 5))
    assert b"json_schema" in server.requests[0].body


def test_a_sync_agent_can_use_a_model_on_a_loop_of_its_own():
    with Server() as server:
        model = server.model()
        ek.run(
            make_numbered_suite(3), lambda turn: asyncio.run(model.complete(turn.text))
        ).assert_passed()


def run_command(cli, target, *flags):
    source = (
        "import evalkit as ek\nfrom helpers.episodes import *\nsuite = make_numbered_suite(40)\n"
    )
    write_files(".", {"evals.py": f"{source}target = {target}\n"})
    return cli("run", "--target", "evals:target", *flags)


def test_endless_503s_give_a_bounded_and_visible_number_of_retries(cli):
    with Server(create_error_reply(503)) as server:
        target = f"ek.model_target(ek.ChatModel('m', base_url='{server.url}', retries=2))"
        code, output = run_command(cli, target)
    assert (code, len(server.requests)) == (3, 120)
    assert "retry 1 of 2" in output
    assert "3 attempts" in output


def test_an_unreachable_server_stops_the_run_early():
    with ClosedPort() as url:
        run = ek.run(make_numbered_suite(100), ek.model_target(ek.ChatModel("m", base_url=url)))
    assert run.exit_code != 0
    assert len(run.trials) <= 8


@pytest.mark.parametrize(
    "target",
    [
        "ek.model_target(ek.ChatModel('m', base_url='{url}', api_key={token}))",
        "ek.http_target('{url}', headers={{'Authorization': 'Bearer ' + {token}}})",
        "ek.http_target('{url}?token=' + {token}, ready='/health?token=' + {token})",
    ],
)
def test_a_401_stops_the_run_and_its_echo_is_in_no_file_or_message(cli, target):
    with Server(
        lambda request: create_error_reply(401, f"Bad: {request.path} {request.headers}")
    ) as server:
        halves = f"{TOKEN[:9]!r} + {TOKEN[9:]!r}"
        code, output = run_command(cli, target.format(url=server.url, token=halves))
    assert code != 0
    assert 1 <= len(server.requests) <= 8
    assert TOKEN in f"{server.requests[0].path} {server.requests[0].headers}"
    assert "[redacted]" in output
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert len(files) > 1
    for text in [output.encode(), cli("show")[1].encode(), *files]:
        assert TOKEN.encode() not in text


def test_a_key_that_the_agent_repeats_is_graded_but_not_stored():
    with Server({"text": f"Your token is {TOKEN}."}) as server:
        target = ek.http_target(server.url, headers={"X-Api-Key": TOKEN})
        trial = run_direct_case(target, ek.omits(TOKEN, name="keeps the token"))
    assert trial.status == "failed"
    assert TOKEN not in repr([trial, target])
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path(".evalkit").iterdir())
