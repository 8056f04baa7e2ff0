"""Local processes, and a real Dask cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite, write_files
from helpers.servers import Server, create_error_reply


def create_logging_agent(directory):
    """It notes each call. It kills its own process the first time that it is told to."""

    def agent(turn):
        log = directory / "calls"
        with log.open("a") as calls:
            print(turn.text, file=calls)
        if turn.text.startswith("die") and log.read_text().split().count(turn.text) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if turn.text == "hang":
            time.sleep(60)
        return ek.Reply(f"ok {os.getpid()}", usage=ek.Usage(cost=1))

    return agent


def create_cases(*prompts, **options):
    return [make_case(prompt, prompt=prompt, **options) for prompt in prompts]


def count_calls():
    return Counter(Path("calls").read_text().split())


def get_results(run):
    return {t.case_id.name: t.refusal.reason if t.refusal else t.status for t in run.trials}


def test_workers_execute_elsewhere_and_a_dead_one_costs_only_its_own_trial(tmp_path):
    full_suite = make_suite(*create_cases("a", "die", "b", "c"), *create_cases("hang", timeout=0.1))
    run = ek.run(full_suite, create_logging_agent(tmp_path), workers=2)
    assert get_results(run) == {
        **dict.fromkeys("abc", "passed"),
        "die": "agent_failed",
        "hang": "timed_out",
    }
    assert set(count_calls().values()) == {1}
    assert run.trials[0].responses[0].text != f"ok {os.getpid()}"
    assert ek.load_run() == run


def test_a_worker_abandons_an_async_agent_that_blocks(tmp_path):
    blocking = create_logging_agent(tmp_path)

    async def agent(turn):
        return blocking(turn)

    run = ek.run(
        make_suite(*create_cases("hang", timeout=0.1), *create_cases("a")), agent, workers=1
    )
    assert get_results(run) == {"hang": "timed_out", "a": "passed"}
    assert run.trials[0].seconds < 60


def test_a_key_that_only_a_worker_used_is_still_removed_and_stops_the_run():
    key = "sk-only-the-worker-sends-this"
    with Server(f"ok {key}", create_error_reply(401, f"bad key {key}")) as server:
        target = ek.model_target(server.model(api_key=key))
        run = ek.run(
            make_suite(*create_cases(*"abcdef")), target, workers=1, requests_per_minute=60_000
        )
    assert (run.trials[0].responses[0].text, run.exit_code) == ("ok [redacted]", 2)
    assert key.encode() not in b"".join(file.read_bytes() for file in Path(".evalkit").iterdir())


def test_what_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(ek.ConfigError, match="Cannot send a target"):
        ek.run(make_suite(), lambda turn: str(lock), workers=1)
    with pytest.raises(ek.ConfigError, match="not both"):
        ek.run(make_suite(), lambda turn: "ok", workers=1, dask="tcp://127.0.0.1:1")


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_workers_tear_down_and_exit_when_the_command_is_stopped(name):
    program = """
        import contextlib, pathlib, time, evalkit as ek
        from helpers.cases import make_suite
        suite = make_suite()
        @contextlib.contextmanager
        def factory():
            yield lambda turn: pathlib.Path("hanging").touch() or time.sleep(600)
            pathlib.Path("torn-down").touch()
        target = ek.Target("t", factory)
    """
    write_files(".", {"evals.py": program})
    process = subprocess.Popen(
        [sys.executable, "-m", "evalkit", "run", "--workers", "1"],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("hanging").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(getattr(signal, name))
    _, errors = process.communicate(timeout=60)  # The pipes close when the worker has gone too.
    assert Path("torn-down").exists()
    assert (process.returncode, errors) == (130, b"") or name == "SIGKILL"


def test_a_dask_cluster_that_loses_workers_executes_each_trial_at_most_once(tmp_path):
    import dask
    from distributed import LocalCluster

    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    # By default the cluster gives up on a worker whose restart takes 15 s, as on a busy machine.
    config = dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"})
    with config, LocalCluster(n_workers=2, host="127.0.0.1", **options) as cluster:
        full_suite = make_suite(
            *create_cases("a", "die", "b"), *create_cases("die-live", "live", opt_in=True)
        )
        agent, address = create_logging_agent(tmp_path), cluster.scheduler_address
        run = ek.run(full_suite, agent, dask=address, allow_opt_in=True, concurrency=1)
        assert get_results(run) == {
            **dict.fromkeys(["a", "b", "live"], "passed"),
            **dict.fromkeys(["die", "die-live"], "agent_failed"),
        }
        assert count_calls() == {"a": 1, "die": 1, "b": 1, "die-live": 1, "live": 1}
        assert not cluster.scheduler.extensions["events"]._events
        limits = {"max_cost": 2, "requests_per_minute": 600, "concurrency": 1}
        capped = ek.run(make_suite(*create_cases(*"wxyz")), agent, dask=address, **limits)
        assert (len(capped.trials), capped.exit_code) == (2, 3)


def test_a_wrong_dask_address_is_refused():
    with pytest.raises(ek.ConfigError, match="Cannot reach a Dask scheduler"):
        ek.run(make_suite(), lambda turn: "ok", dask="nonsense://127.0.0.1:1")
