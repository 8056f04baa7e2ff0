import asyncio
import contextlib
import contextvars
import functools
import itertools
import signal
import sqlite3
import sys
import threading
import time

import pytest
from pydantic import BaseModel

import evalkit as ek
from helpers.cases import make_case, make_suite
from helpers.episodes import make_numbered_suite


async def ok(turn):
    return "ok"


def create_cases(number, **options):
    return make_suite(*(make_case(f"c{n}", prompt=str(n), **options) for n in range(number)))


def get_statuses(run):
    return [trial.status for trial in run.trials]


class AsyncCallable:
    async def __call__(self, turn):
        return "ok"


@pytest.mark.parametrize(
    "agent", [ok, AsyncCallable(), functools.partial(ok), lambda turn: ok(turn), lambda turn: "ok"]
)
def test_any_callable_is_an_agent(agent):
    run = ek.run(make_suite(), agent)
    run.assert_passed()
    assert (run.exit_code, run.pass_rate, run.trials[0].responses[0].text) == (0, 1.0, "ok")


@pytest.mark.parametrize(
    "error",
    [ValueError("boom"), SystemExit(0), asyncio.CancelledError(), StopIteration()],
    ids=repr,
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_crash_is_errored_and_the_run_continues(error, is_async):
    def agent(turn):
        if turn.text != "0":
            raise error
        return "fine"

    async def async_agent(turn):
        return agent(turn)

    must_not = make_suite(
        *(make_case(f"c{n}", ek.omits("secret"), prompt=str(n)) for n in range(4))
    )
    run = ek.run(must_not, async_agent if is_async else agent)
    assert (run.summary, run.exit_code, run.pass_rate) == ("1 of 4 passed, 3 errored", 3, 0.25)
    assert "raise error" in ek.load_run().trials[1].refusal.traceback
    with pytest.raises(AssertionError, match="errored c1/v1"):
        run.assert_passed()


def test_inside_a_running_loop_run_works_and_arun_uses_that_loop():
    loops = []

    async def agent(turn):
        loops.append(asyncio.get_running_loop())
        return "ok"

    async def notebook():
        runs = ek.run(make_suite(), agent), await ek.arun(make_suite(), agent)
        return [run.exit_code for run in runs], asyncio.get_running_loop()

    codes, loop = asyncio.run(notebook())
    assert codes == [0, 0]
    assert loops[0] is not loop is loops[1]


def test_no_trial_sees_anything_of_another():
    mark, conversations = contextvars.ContextVar("mark", default=None), set()

    def factory(world):
        async def agent(turn):
            is_fresh = world == {"seen": []} and mark.get() is None
            world["seen"].append(1)
            mark.set(1)
            conversations.add(turn.conversation.id)
            return "ok" if is_fresh else "stale"

        return agent

    run = ek.run(
        create_cases(2, world={"seen": []}), ek.Target("t", factory), repeats=3, concurrency=1
    )
    assert (run.exit_code, len(conversations)) == (0, 6)


def test_repeats_are_real_calls():
    answers = itertools.cycle(["ok", "no"])
    run = ek.run(make_suite(), lambda turn: next(answers), repeats=4, concurrency=1)
    assert [(t.repeat, t.status) for t in run.trials] == list(enumerate(["passed", "failed"] * 2))
    assert (run.pass_hat(2), run.pass_at(2)) == pytest.approx((1 / 6, 5 / 6))


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 8), (20, 20)])
def test_sync_agents_run_concurrently_up_to_the_bound(concurrency, expected):
    barrier, active, peak = threading.Barrier(expected, timeout=30), [], []

    def agent(turn):
        active.append(1)
        peak.append(len(active))
        barrier.wait()
        active.pop()
        return "ok"

    assert ek.run(create_cases(expected * 2), agent, concurrency=concurrency).exit_code == 0
    assert max(peak) == expected


async def sleeps(turn):
    await asyncio.sleep(60)


async def answer_when_cancelled(turn):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(60)
    return "ok"


async def block_event_loop(turn):
    time.sleep(0.1)
    return "ok"


@pytest.mark.parametrize(
    ("agent", "status"),
    [
        (ok, "passed"),
        (lambda turn: 1 / 0, "agent_failed"),
        (lambda turn: time.sleep(60), "timed_out"),
        (sleeps, "timed_out"),
        (answer_when_cancelled, "timed_out"),
        (block_event_loop, "timed_out"),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_the_agent_is_torn_down_whatever_happens(agent, status, is_async):
    events = []

    @contextlib.contextmanager
    def factory():
        yield agent
        events.append("down")

    @contextlib.asynccontextmanager
    async def async_factory():
        with factory() as made:
            yield made

    limited = make_case(timeout=0.05 if status == "timed_out" else None)
    [trial] = ek.run(limited, ek.Target("t", async_factory if is_async else factory)).trials
    assert (trial.refusal.reason if trial.refusal else trial.status, events) == (status, ["down"])


def test_an_agent_that_will_not_be_cancelled_is_abandoned():
    released = []

    async def ignore_cancellation(turn):
        while turn.text == "0" and not released:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        released.append(True)
        return "ok"

    both = make_suite(make_case("a", prompt="0", timeout=0.05), make_case("b"))
    assert get_statuses(ek.run(both, ignore_cancellation, concurrency=1)) == ["errored", "passed"]
    assert get_statuses(ek.load_run()) == ["errored", "passed"]


def test_an_async_agent_that_blocks_is_stopped_and_costs_only_its_own_trial():
    events = []

    async def block():
        for _ in range(2):
            with contextlib.suppress(Exception):
                time.sleep(10)
        events.append("escaped")

    async def agent(turn):
        await (asyncio.create_task(block()) if turn.text == "0" else asyncio.sleep(0.01))
        await asyncio.sleep(0.06)
        return "ok"

    @contextlib.asynccontextmanager
    async def factory():
        yield agent
        await asyncio.sleep(0)
        events.append("down")

    both = make_suite(make_case("a", prompt="0", timeout=0.05), make_case("b", timeout=1.5))
    blocked, other = ek.run(both, ek.Target("t", factory)).trials
    assert (blocked.refusal.reason, other.status, events) == ("timed_out", "passed", ["down"] * 2)
    assert signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL


def test_setup_agent_and_teardown_share_a_thread():
    @contextlib.contextmanager
    def factory():
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            yield lambda turn: database.execute("SELECT 'ok'").fetchone()[0]

    assert ek.run(create_cases(12), ek.Target("t", factory)).exit_code == 0


@contextlib.contextmanager
def fail_teardown():
    yield ok
    raise OSError("stuck")


@pytest.mark.parametrize(
    ("factory", "detail"),
    [
        (fail_teardown, "the tear-down failed: OSError: stuck"),
        (lambda: sys.exit(1), "SystemExit"),
        (lambda: "text", "not an agent"),
    ],
)
def test_a_broken_factory_is_errored(factory, detail):
    [trial] = ek.run(make_suite(), ek.Target("t", factory)).trials
    assert trial.status == "errored"
    assert detail in trial.refusal.detail


class World(BaseModel):
    stock: int


def create_typed_agent(world: World):
    return lambda turn: "ok" * world.stock


def test_a_world_takes_the_factorys_type():
    assert ek.run(make_case(world={"stock": 1}), ek.Target("t", create_typed_agent)).exit_code == 0


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (
            lambda: ek.run(make_case(world={"stock": "x"}), ek.Target("t", create_typed_agent)),
            "stock: Input",
        ),
        (lambda: ek.run(make_case(), ek.Target("t", create_typed_agent)), "has no world"),
        (
            lambda: ek.run(
                make_case("c", ek.negate(ek.never_calls(["refnud"]))),
                ek.Target("t", lambda: ok, tools=["refund"]),
            ),
            "Did you mean 'refund'",
        ),
        (lambda: ek.run(make_suite(), ok, repeat=2), "Did you mean 'repeats'"),
        (lambda: ek.run(make_suite(), ok, concurrency=0), "1 or more"),
        (lambda: ek.run(make_suite(), ok, repeats=10**8), "at most 10,000,000"),
        (lambda: ek.run(make_suite(), ok, min_pass_rate=85), "0.85 for 85%"),
        (lambda: ek.run(make_suite(), ok, min_passes=2), "Raise --repeats"),
        (lambda: ek.run(make_suite(), ok, judge=ok), r"ek.Judge\(model\)"),
        (lambda: ek.run(make_suite(), ok, secrets=[1]), "must be a str"),
        (lambda: ek.run(make_suite(), ok, store=1), "directory's path"),
        (lambda: ek.run(make_suite(), []), "No target"),
        (lambda: ek.run(make_suite(), [ok, ok]), "Two targets"),
        (lambda: ek.run(make_suite(), AsyncCallable), "is a class"),
        (lambda: ek.run([make_case()], ok), "not a suite"),
        (lambda: ek.Target("t", lambda a, b: ok), "partial"),
        (lambda: ek.Target("t", lambda model="m", world=None: ok), "first parameter"),
        (lambda: ek.Target("t", lambda *, world=None: ok), "first parameter"),
        (lambda: ek.run(make_suite(), ok, resume=7), "id of the run"),
        (lambda: ek.run(make_suite(), ok, secrets=7), "must be a str"),
        (lambda: ek.regrade(7, make_suite()), "must be text"),
    ],
)
def test_an_invalid_call_is_refused_before_anything_runs(start, message, tmp_path):
    with pytest.raises(ek.ConfigError, match=message):
        start()
    assert list(tmp_path.iterdir()) == []


def test_targets_run_concurrently():
    run = ek.run(create_cases(2), [ok, ek.Target("bad", lambda: lambda turn: "no")])
    assert [(r["case"], r["target"], r["passed"]) for r in run.to_rows()] == [
        ("c0", "ok", True),
        ("c0", "bad", False),
        ("c1", "ok", True),
        ("c1", "bad", False),
    ]


def test_a_notebook_shows_an_agents_text_as_text():
    page = ek.run(create_cases(30), lambda turn: "<script>$x$")._repr_html_()
    assert "0 of 30 passed, 30 failed" in page
    assert "10 more trials" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


async def exit_in_task():
    async def tool():
        sys.exit(0)

    await asyncio.gather(tool())


async def cancel_own_task():
    asyncio.current_task().cancel()
    await asyncio.sleep(60)


async def hang_after_failed_task_group():
    async def tool():
        raise OSError

    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(tool())
    await asyncio.sleep(60)


@pytest.mark.parametrize("trouble", [exit_in_task, cancel_own_task, hang_after_failed_task_group])
def test_an_agents_own_tasks_cannot_end_the_run(trouble):
    async def agent(turn):
        return await trouble() if turn.text == "bad" else "ok"

    full_suite = make_suite(make_case("a", prompt="bad", timeout=0.1), make_case("b"))
    try:
        run = ek.run(full_suite, agent, concurrency=1)
    except KeyboardInterrupt:
        pytest.fail("It was taken for Ctrl-C.")
    assert get_statuses(run) == ["errored", "passed"]


def test_trials_that_are_cancelled_with_the_callers_loop_are_left_for_a_resume():
    async def exit_early():
        started = asyncio.Event()

        async def agent(turn):
            started.set()
            await asyncio.sleep(60)

        task = asyncio.create_task(ek.arun(create_cases(8), agent))
        await started.wait()
        return task

    asyncio.run(exit_early())
    assert ek.load_run().summary == "0 of 8 passed, 8 never reached"


def test_a_secret_that_a_repr_truncated_is_still_removed():
    key = "sk-" + "hunter2" * 20
    run = ek.run(make_suite(), lambda turn: {"key": key}, secrets=[key])
    assert "[redacted]...[redacted]" in run.trials[0].reason
    assert "hunter2" not in repr([ek.load_run().trials, run.trials[0].ledger])


def test_a_token_count_that_equals_a_secret_is_kept():
    run = ek.run(make_suite(), lambda turn: ek.Reply("ok", usage=ek.Usage(1234, 1)), secrets="1234")
    assert run.trials[0].responses[0].usage.input_tokens == 1234


def test_an_error_that_nothing_may_swallow_ends_the_run_and_does_not_hang_it():
    def agent(turn):
        raise GeneratorExit

    with pytest.raises(GeneratorExit):
        ek.run(make_suite(), agent)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_arun_works_on_a_loop_whose_tasks_start_eagerly():
    async def run_eagerly():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        return await asyncio.wait_for(ek.arun(create_cases(3), ok), 20)

    assert asyncio.run(run_eagerly()).exit_code == 0


def test_a_finished_trial_is_stored_before_an_agent_that_started_after_it_resumes():
    returned, unstored = set(), set()

    async def agent(turn):
        if int(turn.text[1:]) % 20 == 19:
            finished_earlier = set(returned)
            await asyncio.sleep(0)
            unstored.update(finished_earlier - {t.case_id.name for t in ek.load_run().trials})
        returned.add(turn.text)
        return "ok"

    ek.run(make_numbered_suite(200), agent).assert_passed()
    assert not unstored
