"""The runner's side of a worker pool: it sends jobs, and receives episode results."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import cloudpickle

from evalkit._utils.errors import ConfigError, RefusalReason
from evalkit._utils.redaction import Secrets, SecretVariable
from evalkit.core.outcomes import Refusal
from evalkit.core.scope import RunScope
from evalkit.episodes.result import EpisodeResult
from evalkit.runner.jobs import ExecutionJob
from evalkit.runner.options import DEFAULT_TIMEOUT, RunOptions
from evalkit.runner.pipeline import ResultCallback
from evalkit.runner.workers.worker import WorkerConfig, WorkerLostError, WorkerResponse
from evalkit.targets.target import Target
lazy from evalkit.runner.workers.cluster import DaskPool
lazy from evalkit.runner.workers.processes import ProcessPool

_logger = logging.getLogger(__name__)

_WORKER_DIED = Refusal(
    RefusalReason.AGENT_FAILED, "the worker process died while it executed this trial"
)


class Pool(Protocol):
    """A set of worker processes."""

    async def open(self) -> int:
        """Start or connect to the workers, and return how many jobs they can execute at once."""

    async def count_processes(self) -> int:
        """Return the current number of worker processes."""

    async def execute_job(self, pickled_job: bytes, rate_limit: float | None) -> WorkerResponse:
        """Call `worker.execute_job` at most once on some worker, or raise `WorkerLostError`."""

    async def aclose(self) -> None:
        """Call `worker.close_worker` on every worker, and release the processes."""


def create_pool(run_id: str, targets: Sequence[Target], options: RunOptions) -> Pool:
    """Return the pool that the option `workers` or `dask` selects."""
    worker_count, address = options.get("workers"), options.get("dask")
    if worker_count is not None and address is not None:
        raise ConfigError("Pass --workers or --dask, not both.")
    pickled_targets = _pickle_value("a target", {target.name: target for target in targets})
    timeout = options.get("timeout") or DEFAULT_TIMEOUT
    config = WorkerConfig(run_id, str(Path.cwd()), timeout, pickled_targets)
    return ProcessPool(config, worker_count or 1) if address is None else DaskPool(config, address)


class RemoteExecutor:
    """Executes episodes on a pool, and adds the workers' secrets, usage and notices to `scope`."""

    def __init__(self, scope: RunScope, pool: Pool, *, has_judge: bool) -> None:
        self.overrun_probes: dict[int, Callable[[], bool]] = {}
        self._scope, self._pool, self._has_judge = scope, pool, has_judge
        self._total_rate_limit = scope.requests_per_minute
        self._tasks: set[asyncio.Task[None]] = set()

    def start_episode(self, job: ExecutionJob, on_result: ResultCallback) -> None:
        async def deliver_result() -> None:
            try:
                on_result(job, await self._execute_episode(job))
            except BaseException as error:
                on_result(job, error)

        task = asyncio.Task(deliver_result())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _execute_episode(self, job: ExecutionJob) -> EpisodeResult:
        rate_limit = None
        if self._total_rate_limit is not None:
            # The limit is divided equally. This process counts if it calls a judge.
            process_count = await self._pool.count_processes() + self._has_judge
            rate_limit = self._scope.requests_per_minute = self._total_rate_limit / process_count
        pickled_job = _pickle_job(job, self._scope.secrets)
        try:
            response = await self._pool.execute_job(pickled_job, rate_limit)
        except WorkerLostError as error:
            _logger.info("A worker died during trial %d", job.key.trial_index)
            self._add_secrets(error.secrets)
            return EpisodeResult(attrs.evolve(error.ledger, failure=_WORKER_DIED), time.time())
        if response.is_agent_running:
            # The worker does not report when the agent stops.
            self.overrun_probes[job.key.trial_index] = lambda: True
        self._add_secrets(response.secrets)
        self._scope.simulator_usage += response.simulator_usage
        for notice in response.notices:
            self._scope.notify(notice)
        return response.decode_result()

    async def aclose(self) -> None:
        """Stop waiting for the unfinished episodes. Closing the pool stops them."""
        for task in self._tasks:
            task.cancel()

    def _add_secrets(self, values: Iterable[str]) -> None:
        for value in values:
            self._scope.secrets.add(value)


def _pickle_job(job: ExecutionJob, secrets: Secrets) -> bytes:
    """Serialize `job` without its checks and target, which the worker finds by name."""
    grader = attrs.evolve(job.case.grader, checks=(), examples=())
    case = attrs.evolve(job.case, grader=grader)
    # Secret values leave this process only to be redacted from a simulated user's prompts.
    needs_values = case.episode.kind == "simulated-user"
    declared: list[Any] = [
        secret for secret in secrets.declared if needs_values or isinstance(secret, SecretVariable)
    ]
    return _pickle_value(f"the episode of {case.id}", (job.key, case, job.world, declared))


def _pickle_value(description: str, value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise ConfigError(
            f"Cannot send {description} to a worker: {error}. Define it at the top level of a "
            "module, and create clients and locks inside the target's factory."
        ) from error
