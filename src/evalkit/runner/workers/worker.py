"""The code that runs in a worker process, local or on a cluster, and the messages it exchanges."""

import asyncio
import pickle
import sys
import threading
import time
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from evalkit._utils.errors import ConfigError, RefusalReason
from evalkit._utils.event_loop import create_event_loop, run_ignoring_system_exit
from evalkit.core.events import event_listener
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Refusal
from evalkit.core.replies import Usage
from evalkit.core.scope import RunScope
from evalkit.episodes.result import EpisodeResult
from evalkit.runner.execution import BLOCKED_LOOP_HINT, GRACE_SECONDS, LocalExecutor
from evalkit.runner.jobs import ExecutionJob
from evalkit.runner.workers.checkpoints import CheckpointWriter
from evalkit.storage import codec
from evalkit.targets.target import Target

_POLL_SECONDS = 0.25


class WorkerConfig(NamedTuple):
    """The data that a worker receives once for each run."""

    run_id: str
    project_directory: str
    default_timeout: float
    pickled_targets: bytes


class WorkerResponse(NamedTuple):
    """An `EpisodeResult` with its ledger encoded, and the episode's effects on the run's scope.

    `secrets` are the credentials that the worker has seen, which the runner must redact.
    """

    encoded_ledger: Any
    started: float
    seconds: float | None
    secrets: frozenset[str]
    notices: list[str]
    simulator_usage: list[Usage]
    is_agent_running: bool

    def decode_result(self) -> EpisodeResult:
        return EpisodeResult(codec.decode_ledger(self.encoded_ledger), self.started, self.seconds)


class WorkerLostError(Exception):
    """The process that was executing a job died. The job is not executed again.

    `ledger` is the known part of its ledger, and `secrets` the values to redact from it.
    """

    def __init__(self, ledger: Ledger | None = None, secrets: frozenset[str] = frozenset()) -> None:
        self.ledger, self.secrets = Ledger() if ledger is None else ledger, secrets


class _Worker:
    """One run's event loop in this process. Its trials share connections and a rate limit."""

    def __init__(self, config: WorkerConfig, checkpoints: CheckpointWriter | None) -> None:
        if Path(config.project_directory).is_dir() and config.project_directory not in sys.path:
            sys.path.insert(0, config.project_directory)
        self._targets: dict[str, Target] = _unpickle_value(config.pickled_targets)
        self._notices: list[str] = []
        self._default_timeout, self.is_blocked = config.default_timeout, False
        self._loop = create_event_loop()
        threading.Thread(
            target=run_ignoring_system_exit, args=[self._loop.run_forever], daemon=True
        ).start()
        asyncio.run_coroutine_threadsafe(self._create_executor(checkpoints), self._loop).result()

    def execute_job(self, pickled_job: bytes, rate_limit: float | None) -> WorkerResponse:
        key, case, world, secrets = _unpickle_value(pickled_job)
        job = ExecutionJob(key, case, self._targets[key.target], world)
        self._loop.call_soon_threadsafe(self._scope.secrets.declare, secrets)
        self._scope.requests_per_minute = rate_limit
        started, timeout = time.time(), case.timeout or self._default_timeout
        future = asyncio.run_coroutine_threadsafe(self._execute_episode(job), self._loop)
        while wait([future], _POLL_SECONDS).not_done:
            # Signals do not reach the loop's thread, so a blocked loop is abandoned.
            is_stalled = self._executor.watchdog.stalled_seconds > timeout + GRACE_SECONDS
            if is_stalled and future.cancel():
                self.is_blocked = True
                detail = f"no result within the limit of {timeout:g} s. {BLOCKED_LOOP_HINT}"
                failure = Refusal(RefusalReason.TIMED_OUT, detail)
                ledger = attrs.evolve(self._executor.read_ledger(job), failure=failure)
                result = EpisodeResult(ledger, started, timeout)
                return self._build_response(result, is_agent_running=True)
        return future.result()

    def close(self) -> None:
        if not self.is_blocked:
            asyncio.run_coroutine_threadsafe(self._close_executor(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _create_executor(self, checkpoints: CheckpointWriter | None) -> None:
        self._scope = RunScope(notify=self._notices.append)
        if checkpoints is not None:  # The executor copies the context.
            event_listener.set(partial(checkpoints.write_event, self._scope.secrets))
        self._executor = LocalExecutor(self._scope, self._default_timeout)
        if checkpoints is not None:
            self._executor.listener = partial(checkpoints.write_update, self._scope.secrets)

    async def _close_executor(self) -> None:
        try:
            await self._executor.aclose()
        finally:
            await self._scope.aclose()

    async def _execute_episode(self, job: ExecutionJob) -> WorkerResponse:
        results = asyncio.Queue[EpisodeResult | BaseException]()
        self._executor.start_episode(job, lambda _, result: results.put_nowait(result))
        if isinstance(result := await results.get(), BaseException):
            raise result
        probe = self._executor.overrun_probes.pop(job.key.trial_index, None)
        return self._build_response(result, is_agent_running=probe is not None and probe())

    def _build_response(self, result: EpisodeResult, *, is_agent_running: bool) -> WorkerResponse:
        notices, self._notices[:] = self._notices[-1:], []
        return WorkerResponse(
            codec.encode_record(result.ledger),
            result.started,
            result.seconds,
            self._scope.secrets.values,
            notices,
            self._scope.take_simulator_usage(),
            is_agent_running,
        )


_workers: dict[str, _Worker] = {}
_workers_lock = threading.Lock()


def execute_job(
    config: WorkerConfig,
    pickled_job: bytes,
    rate_limit: float | None,
    checkpoints: CheckpointWriter | None = None,
) -> WorkerResponse:
    """Execute one job, making at most `rate_limit` requests a minute from this process."""
    with _workers_lock:
        worker = _workers.get(config.run_id)
        if worker is None or worker.is_blocked:
            worker = _workers[config.run_id] = _Worker(config, checkpoints)
    return worker.execute_job(pickled_job, rate_limit)


def close_worker(run_id: str) -> None:
    """Cancel and tear down the run's unfinished trials in this process."""
    if worker := _workers.pop(run_id, None):
        worker.close()


def _unpickle_value(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ConfigError(
            f"A worker cannot load the target or the episode: {type(error).__name__}: {error}. "
            "Install your project, and the same versions of its packages, on every worker."
        ) from None
