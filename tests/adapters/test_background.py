"""Calls that background tasks and threads make are counted, or make the evidence partial."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

import evalkit as ek
from evalkit.adapters import attribution
from helpers.cases import make_case, make_suite
from helpers.clerks import (
    FRAMEWORKS,
    build_runner,
    build_target,
    format_calls,
    run_conversation,
    script_calls,
)

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)
NO_REFUND = ek.never_calls("refund")


@pytest.fixture
def run_refund(framework, ran):
    def refund(order: int) -> str:
        """Refund an order."""
        ran.append(order)
        return "Refunded."

    return build_runner(framework, [refund], script_calls(("refund", {"order": 7})))


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(attribution, "BACKGROUND_TIMEOUT_SECONDS", 0.05)


def build_scheduler(framework, function, **options):
    """Build a target whose only tool awaits `function`."""

    async def schedule() -> str:
        """Schedule the work."""
        await function()
        return "Scheduled."

    return build_target(framework, [schedule], script_calls(("schedule", {})), **options)


@pytest.mark.parametrize("later_messages", [(), ("thanks",)])
def test_a_call_after_a_reply_is_counted_once(framework, run_refund, ran, later_messages):
    released, tasks = asyncio.Event(), []

    async def refund_later():
        await released.wait()
        await run_refund()

    async def start():
        tasks[:] = tasks or [asyncio.create_task(refund_later())]

    async def release(chat):
        released.set()
        if later_messages:
            await asyncio.wait(tasks)

    target = build_scheduler(framework, start)
    trial = run_conversation(target, "hi", release, *later_messages, checks=[NO_REFUND])
    refunds = [call for reply in format_calls(trial) for call in reply if "refund" in call]
    assert (trial.status, refunds, ran) == ("failed", ["executed refund 7"], [7])


@pytest.mark.parametrize("concurrency", [1, 3])
def test_no_trial_that_a_shared_worker_serves_passes(
    framework, run_refund, ran, concurrency, short_timeout
):
    queue, workers = asyncio.Queue(), []

    async def serve():
        while future := await queue.get():
            future.set_result(await run_refund())

    async def submit():
        workers[:] = workers or [asyncio.create_task(serve())]
        queue.put_nowait(future := asyncio.get_running_loop().create_future())
        await future

    cases = make_suite(*(make_case(f"c{index}", NO_REFUND) for index in range(3)))
    run = ek.run(cases, build_scheduler(framework, submit), concurrency=concurrency)
    assert ran == [7] * 3
    assert sorted(trial.status for trial in run.trials)[1:] == ["undecided"] * 2
    for trial in run.trials:
        assert trial.status != "passed"
        assert format_calls(trial)[0].count("executed refund 7") <= 1


def test_a_thread_without_the_trials_context_makes_calls_partial(framework, run_refund, ran):
    async def start():
        with ThreadPoolExecutor() as pool:
            await asyncio.wrap_future(pool.submit(lambda: asyncio.run(run_refund())))

    trial = run_conversation(build_scheduler(framework, start), "hi", checks=[NO_REFUND])
    assert (trial.status, ran) == ("undecided", [7])
    assert "cannot be attributed" in trial.reason


def test_a_task_that_outlasts_the_trial_makes_calls_partial(framework, short_timeout):
    tasks = []

    async def wait_forever():
        await asyncio.Event().wait()

    async def start():
        tasks.append(asyncio.create_task(wait_forever()))

    trial = run_conversation(build_scheduler(framework, start), "hi", checks=[NO_REFUND])
    assert trial.status == "undecided" and "wait_forever" in trial.reason


def test_awaited_tasks_and_a_factorys_own_work_leave_concurrent_trials_decided(
    framework, run_refund
):
    async def wait_forever():
        await asyncio.Event().wait()

    @asynccontextmanager
    async def create_context():
        await run_refund()
        heartbeat = asyncio.create_task(wait_forever())
        yield None
        heartbeat.cancel()
        await run_refund()

    async def delegate():
        await run_refund()

    target = build_scheduler(
        framework, lambda: asyncio.gather(delegate(), delegate()), context=create_context
    )
    counted = make_case("c", ek.calls_tool("refund", times=2), ek.never_calls("cancel"))
    ek.run(make_suite(counted), target, repeats=3, concurrency=3).assert_passed()
