"""`kill -9` of a run: at random moments, and at the moments that could lose a trial."""

import os
import shutil
import signal
import time

from stresses.project import get_statuses, wait_for_process

CASES = 300
IN_FLIGHT = 8
RUN = ("run", "--target", "evals:agent")


def kills(project, generator, quick):
    return kill_runs(project, generator, 5 if quick else 50)


def kill_runs(project, generator, kill_target, command=RUN, case_count=CASES, verify=None):
    """Kill each run up to three times, as it starts or resumes, and then finish it.

    `verify` takes the project, after each kill that leaves a run and after each finished run.
    """
    started = time.monotonic()
    project.evalkit("list", CASES=case_count)
    startup_seconds = time.monotonic() - started
    wait_for_process(start_run(project, *command, CASES=case_count), (1,))
    project.assert_expected_statuses(cases=case_count)
    expected_results = _summarize_trials(project.trials())
    killed = worker_kill_count = runs = reported_count = 0
    while killed < kill_target or not reported_count:
        assert runs < 3 * kill_target, "no kill came after a trial was reported"
        shutil.rmtree(project.store)
        workers = ("--workers", 2) if runs % 3 == 1 else ()
        runs += 1
        stored, resume = {}, ()
        for _ in range(min(3, max(1, kill_target - killed))):
            process = start_run(project, *command, *workers, *resume, CASES=case_count)
            _wait_for_random_moment(project, generator, startup_seconds, case_count - len(stored))
            os.kill(process.pid, signal.SIGKILL)  # Its workers must exit by themselves.
            if wait_for_process(process, (-signal.SIGKILL, 1)).code < 0:
                killed, worker_kill_count = killed + 1, worker_kill_count + bool(workers)
            stored, resume = read_store_after_kill(project, stored)
            reported_count += len(read_log(project, "reported"))
            if verify and resume:
                verify(project)
        wait_for_process(start_run(project, *command, *workers, *resume, CASES=case_count), (1,))
        assert read_log(project, "executed") == set(range(case_count)) - stored.keys()
        assert _summarize_trials(project.trials()) == expected_results, (
            "the results differ from an uninterrupted run's"
        )
        if verify:
            verify(project)
    return (
        f"{killed} kills ({worker_kill_count} with --workers 2) in {runs} runs; "
        f"all {reported_count:,} trials reported before a kill were kept, none was replayed, "
        "each run ended as the uninterrupted one"
    )


def commit_kills(project, generator, quick):
    """The run kills itself in the observer or in an agent, where a random kill rarely falls."""
    attempts = [
        (hook, agent, concurrency)
        for concurrency in (IN_FLIGHT, 1)
        for agent in ("immediate_agent", "yielding_agent", "agent")
        for hook in ("report", "start", "resume")
        if (hook, agent) != ("resume", "immediate_agent")
    ]
    attempts = attempts[:5] + attempts[9:10] if quick else attempts * 2
    max_lost_count = 0
    for hook, agent, concurrency in attempts:
        shutil.rmtree(project.store, ignore_errors=True)
        # Groups are small at the start of a run.
        kill_point = f"{hook} {generator.randrange(CASES - 50, CASES)}"
        flags = "--target", f"evals:{agent}", "--concurrency", concurrency
        process = start_run(project, "run", *flags, KILL_AT=kill_point)
        wait_for_process(process, (-signal.SIGKILL,))
        stored, _ = read_store_after_kill(project, {}, concurrency)
        if hook != "report":
            lost = read_log(project, "settled") - stored.keys()
            assert not lost, f"{agent} ran ({kill_point}) before {sorted(lost)} were written"
        max_lost_count = max(max_lost_count, len(read_log(project, "returned") - stored.keys()))
    return (
        f"{len(attempts)} kills from the observer or an agent; no trial that was reported, or that "
        f"ended in an earlier iteration of the event loop, was lost, and at most {max_lost_count} "
        "of the same iteration were"
    )


def kill_midway(project):
    """Leave the store as a crash does, with trials that are only in a journal."""
    process = start_run(project, *RUN, CASES=10_000)
    wait_until(lambda: len(read_log(project, "reported")) >= 20)
    os.kill(process.pid, signal.SIGKILL)
    wait_for_process(process, (-signal.SIGKILL,))
    return read_log(project, "reported")


def start_run(project, *arguments, **options):
    """Empty the logs that evals.py appends to, and start a command."""
    for name in ("executed", "returned", "settled", "reported"):
        (project.directory / name).write_text("")
    return project.start(*arguments, **{"CASES": CASES, "LOGGED": 1} | options)


def read_store_after_kill(project, previous, concurrency=IN_FLIGHT):
    """Verify the store against the logs, and return its statuses and the flags that resume it."""
    stored, resume = _read_store(project)
    executed = read_log(project, "executed")
    assert not executed & previous.keys(), "a stored trial was executed again"
    assert stored.keys() >= previous.keys(), "a stored trial was lost"
    assert stored.keys() >= read_log(project, "reported"), "a reported trial was lost"
    assert len(executed - stored.keys()) <= concurrency, "more was lost than can be in flight"
    return stored, resume


def _wait_for_random_moment(project, generator, startup_seconds, remaining_count):
    """Most moments go by progress, so that they fall within the run on a machine of any speed."""
    kind, fraction = generator.random(), generator.random()
    if kind < 0.1:
        time.sleep(fraction * startup_seconds)
    elif kind < 0.5 and not project.store.exists():
        wait_until(project.store.exists)
        time.sleep(fraction * 0.02)
    else:
        wait_until(
            lambda: len(read_log(project, "reported")) >= min(fraction * 1.05, 1) * remaining_count
        )
        time.sleep(fraction * 1000 % 1 * 0.003)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def read_log(project, name):
    return set(map(int, (project.directory / name).read_text().split("\n")[:-1]))


def _read_store(project):
    """Return the statuses in the store, and the flags that resume its run."""
    if not (project.store / "runs.sqlite").exists():
        return {}, ()
    project.evalkit("runs")
    return (get_statuses(project.trials()), ("--resume",)) if project.list_run_ids() else ({}, ())


def _summarize_trials(trials):
    return [
        (t["case_id"], t["status"], t["checks"], t["ledger"]["entries"][-1]["reply"])
        for t in trials
    ]
