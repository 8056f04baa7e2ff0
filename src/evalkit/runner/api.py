"""`run` and `arun`: planning a run, and executing it."""

from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, aclosing
from typing import Unpack

from evalkit._utils.event_loop import run_blocking
from evalkit._utils.garbage_collection import raise_collection_threshold
from evalkit.results.run import Run
from evalkit.runner.budget import Budget
from evalkit.runner.identity import ignore_state_changes
from evalkit.runner.jobs import Job
from evalkit.runner.options import (
    DEFAULT_CONCURRENCY,
    RunOptions,
    collect_secrets,
    validate_options,
)
from evalkit.runner.planning import plan_run
from evalkit.runner.scheduler import complete_run
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import DEFAULT_STORE, LATEST, Store
from evalkit.suites.case import Member
from evalkit.suites.suite import to_suite
from evalkit.targets.target import TargetLike, to_targets
lazy from evalkit.runner import resumption
lazy from evalkit.runner.workers.remote import create_pool


def run(
    suite: Member, targets: TargetLike | Iterable[TargetLike], **options: Unpack[RunOptions]
) -> Run:
    """Run a suite's cases against each target, and store every trial as it finishes.

    It also works while an event loop is running, as in a notebook.

    Args:
        suite: A suite, a table or a single case.
        targets: One or more targets or agent functions.
        **options: See `RunOptions`.

    Returns:
        The run. A trial that fails or errors raises nothing.

    Raises:
        ConfigError: An option is invalid, no case is selected, or a target does not fit the cases.
        StoreError: The store cannot be read or written.
        KeyboardInterrupt: Ctrl-C was pressed. Finished trials are stored.
    """
    return run_blocking(arun(suite, targets, **options))


async def arun(
    suite: Member, targets: TargetLike | Iterable[TargetLike], **options: Unpack[RunOptions]
) -> Run:
    """Run a suite like `run`, on the caller's event loop. Cancellation keeps finished trials.

    Args:
        suite: A suite, a table or a single case.
        targets: One or more targets or agent functions.
        **options: See `RunOptions`.

    Returns:
        The run.

    Raises:
        ConfigError: An option is invalid, no case is selected, or a target does not fit the cases.
        StoreError: The store cannot be read or written.
    """
    return await run_suite(suite, targets, options, Budget.from_options(options))


async def run_suite(
    member: Member,
    target_arguments: TargetLike | Iterable[TargetLike],
    options: RunOptions,
    budget: Budget,
) -> Run:
    """Run `member` like `arun`, charging a `budget` that other runs may share."""
    validate_options(options, RunOptions.__optional_keys__)
    if isinstance(declared_secrets := options.get("secrets"), Iterator):
        options["secrets"] = list(declared_secrets)  # Planning also reads them.
    suite, targets = to_suite(member), to_targets(target_arguments)
    secrets = collect_secrets(options.get("secrets"))
    store, stored_run, pool, done_count = None, None, None, 0
    jobs: Iterable[Job]
    async with AsyncExitStack() as stack:
        stack.enter_context(raise_collection_threshold())
        if resume := options.get("resume"):
            store = Store(options.get("store", DEFAULT_STORE), create=False)
            run_id = store.resolve(LATEST if resume is True else resume)
            # Locked before it is read, so that a concurrent resume cannot execute the same jobs.
            stack.enter_context(store.lock_run(run_id))
            stored_run = store.load(run_id)
            info, matrix, jobs = resumption.plan_resume(stored_run, suite, targets, options)
            done_count = info.planned - len(jobs)
        else:
            info, matrix = plan_run(suite, targets, options)
            jobs = matrix.iterate_jobs()
        stack.enter_context(ignore_state_changes(targets))
        if options.get("workers") or options.get("dask"):
            pool = create_pool(info.id, matrix.targets, options)
            await stack.enter_async_context(aclosing(pool))
            capacity = max(await pool.open(), DEFAULT_CONCURRENCY)
            options["concurrency"] = options.get("concurrency") or capacity
        store = store or Store(options.get("store", DEFAULT_STORE))
        stack.enter_context(store.lock_run(info.id))
        recorder = Recorder(store, info, matrix.plan, secrets)
        if stored_run is not None:
            recorder.resume(stored_run)
        timeout = options.get("timeout")
        return await complete_run(
            recorder, jobs, options, budget, timeout=timeout, pool=pool, done_count=done_count
        )
