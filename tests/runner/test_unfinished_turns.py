"""Turns that end without a reply, and agents that outlive their trial."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.reports.json_report import write_json
from helpers.cases import ABOUT, make_case, make_suite, run_evalkit, write_files
from helpers.episodes import run_scripted_episode


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(autouse=True)
def _shorten_grace_period(monkeypatch):
    monkeypatch.setattr("evalkit.runner.execution.GRACE_SECONDS", 0.05)


def create_target(second_tool, result="refunded"):
    """Return a target that answers "Hi", and otherwise calls refund, `second_tool` and notify."""

    async def model(request):
        if request.messages[-1].content == "Hi":
            return ek.Reply("Hello.", usage=ek.Usage(1, 1))
        calls = [ek.ToolCall(name) for name in ("refund", "second", "notify")]
        return ek.Reply("One moment.", tool_calls=calls, usage=ek.Usage(10, 2))

    async def refund():
        return result() if callable(result) else result

    tools = [refund, ek.Tool(second_tool, name="second"), ek.Tool(lambda: None, name="notify")]
    return ek.model_target(model, tools=tools, max_steps=2)


def run_two_turns(target, timeout=0.2, **options):
    checks = ek.two_response_grader(ek.GraderId("g", version=1), ABOUT, ek.never_calls("refund"))
    episode = ek.multi_turn_episode("Hi", "Refund it.")
    two_turns = ek.Case(ek.CaseId("c", version=1), ABOUT, episode, checks, timeout=timeout)
    return ek.run(two_turns, target, **options).trials[0]


def assert_calls_are_kept(trial, reason):
    assert (trial.status, trial.refusal.reason) == ("errored", reason)
    assert [entry.text for entry in trial.ledger] == ["Hi", "Hello.", "Refund it.", ""]
    reply = trial.ledger[-1].reply
    assert [(call.name, call.status) for call in reply.tool_calls] == [
        ("refund", "executed"),
        ("second", "failed"),
        ("notify", "denied"),
    ]
    assert (reply.interim, trial.usage) == (("One moment.",), ek.Usage(11, 3))
    assert not trial.ledger[-1].graded


def test_a_timeout_keeps_the_calls(release):
    assert_calls_are_kept(run_two_turns(create_target(lambda: release.wait())), "timed_out")


def test_an_abandoned_agent_keeps_its_calls(release):
    async def ignore_cancellation():
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    assert_calls_are_kept(run_two_turns(create_target(ignore_cancellation)), "timed_out")


def test_a_crash_keeps_the_calls():
    def exit_process():
        raise SystemExit(0)

    assert_calls_are_kept(run_two_turns(create_target(exit_process), 30), "agent_failed")


def test_a_turn_that_the_script_cancels_keeps_its_calls():
    started = asyncio.Event()

    async def hang():
        started.set()
        await asyncio.Future()

    async def script(driver):
        chat = driver.open()
        await chat.send("Hi")
        turn = asyncio.create_task(chat.send("Refund it."))
        await started.wait()
        turn.cancel()
        await asyncio.wait([turn])

    assert_calls_are_kept(run_scripted_episode(create_target(hang), script), "response_count")


def test_max_steps_keeps_the_calls():
    trial = run_two_turns(create_target(lambda: None), 30)
    assert "max_steps" in trial.reason
    assert [call.status for call in trial.ledger[-1].reply.tool_calls] == ["executed"] * 6


def test_a_blocked_worker_keeps_the_calls():
    async def block_loop():
        time.sleep(60)

    assert_calls_are_kept(run_two_turns(create_target(block_loop), workers=1), "timed_out")


def test_a_dead_worker_keeps_the_calls_without_its_secrets():
    def load_token():
        os.environ["SHOP_TOKEN"] = "only-the-worker-has-this"
        return os.environ["SHOP_TOKEN"]

    target = create_target(lambda: os.kill(os.getpid(), signal.SIGKILL), load_token)
    trial = run_two_turns(target, 30, workers=1)
    assert_calls_are_kept(trial, "agent_failed")
    assert trial.ledger[-1].reply.tool_calls[0].result == "[redacted]"


def create_cases():
    return make_suite(make_case("slow", prompt="hang", timeout=0.1), make_case("b"), make_case("c"))


@pytest.fixture(params=["sync", "to_thread", "async"])
def hanging_agent(request, release):
    def answer(turn):
        return "ok" if turn.text != "hang" or release.wait() else ""

    async def answer_on_thread(turn):
        return await asyncio.to_thread(answer, turn)

    async def ignore_cancellation(turn):
        while turn.text == "hang" and not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        return "ok"

    agents = {"sync": answer, "to_thread": answer_on_thread, "async": ignore_cancellation}
    return ek.Target("t", lambda: agents[request.param])


def test_an_agent_that_outlives_its_trial_is_named_and_a_serial_run_cannot_pass(hanging_agent):
    run = ek.run(create_cases(), hanging_agent, concurrency=1, min_pass_rate=0.5)
    [overrun] = run.info.overruns
    assert (overrun.case, overrun.target, overrun.trial_count) == ("slow", "t", 2)
    assert run.exit_code == 3
    with pytest.raises(AssertionError, match=r"slow on t .*still running.* 2 later trials"):
        run.assert_passed()
    with Path("run.json").open("w") as file:
        write_json(run, file)
    for copy in (ek.load_run(), ek.load_report("run.json"), ek.regrade(run, create_cases())):
        assert copy.verdict == run.verdict


def test_a_concurrent_run_names_the_agent_and_can_pass(release):
    def agent(turn):
        return "ok" if turn.text != "hang" or release.wait() else ""

    hanging = [make_case(name, prompt="hang", timeout=0.1) for name in "ab"]
    run = ek.run(
        make_suite(*hanging, make_case("c"), make_case("d")),
        agent,
        concurrency=2,
        min_pass_rate=0.5,
    )
    assert run.exit_code == 0
    assert "still running" in run.verdict.reasons[0]


def test_an_agent_that_stops_at_its_timeout_is_not_named():
    async def agent(turn):
        await asyncio.sleep(60 if turn.text == "hang" else 0)
        return "ok"

    run = ek.run(create_cases(), agent, concurrency=1, min_pass_rate=0.5)
    assert (run.info.overruns, run.exit_code) == ((), 0)


def test_a_local_worker_is_replaced_to_stop_its_agent(tmp_path):
    def agent(turn):
        if turn.text == "hang":
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(60)
        return f"ok {os.getpid()}"

    run = ek.run(create_cases(), agent, workers=1, concurrency=1, min_pass_rate=0.5)
    assert (run.info.overruns, run.exit_code) == ((), 0)
    assert run.trials[1].responses[0].text != f"ok {(tmp_path / 'pid').read_text()}"


def test_the_terminal_names_the_agent():
    program = """
        import time
        from helpers.cases import make_case, make_suite
        suite = make_suite(make_case("slow", prompt="hang", timeout=0.1), make_case("b"))
        def target(turn):
            time.sleep(60 if turn.text == "hang" else 0)
            return "ok"
    """
    write_files(".", {"evals.py": program})
    env = {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = run_evalkit("run", "--concurrency", "1", env=env)
    assert "the agent of slow on target" in result.stdout
    assert "still running" in result.stdout
