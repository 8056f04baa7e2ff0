"""A worker pool on an existing Dask cluster."""

import asyncio
import logging
import os
from contextlib import suppress
from itertools import batched
from typing import Any

lazy import distributed

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import require_extra
from evalkit.runner.execution import GRACE_SECONDS
from evalkit.runner.workers import worker
from evalkit.runner.workers.worker import WorkerConfig, WorkerLostError, WorkerResponse

_logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_CLEAR_BATCH_SIZE = 256


class DaskPool:
    """Executes each job at most once, although Dask reschedules the tasks of a worker that dies.

    A second attempt could pass although the first, whose ledger is lost, did something forbidden.
    So a job that starts sets an event on the Dask scheduler, which outlives the worker.
    """

    def __init__(self, config: WorkerConfig, address: str) -> None:
        require_extra("dask", "distributed", "--dask")
        self._config, self._address = config, address
        self._client: Any = None
        self._finished_event_names: list[str] = []

    async def open(self) -> int:
        try:
            self._client = distributed.Client(
                self._address, asynchronous=True, set_as_default=False, timeout=_CONNECT_SECONDS
            )
            await self._client
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot reach a Dask scheduler at {self._address}: {error}. "
                "Pass its address, such as tcp://127.0.0.1:8786."
            ) from error
        if not (thread_count := sum((await self._client.nthreads()).values())):
            raise ConfigError(f"The Dask cluster at {self._address} has no workers. Start some.")
        _logger.info("Connected to a Dask cluster with %d threads", thread_count)
        # A task's result, unlike scattered data, is recomputed if its worker dies.
        self._config_future = self._client.submit(tuple, list(self._config), pure=False)
        return int(thread_count)

    async def count_processes(self) -> int:
        return len(await self._client.nthreads()) or 1

    async def execute_job(self, pickled_job: bytes, rate_limit: float | None) -> WorkerResponse:
        event_name = f"evalkit-{os.urandom(12).hex()}"
        future = self._client.submit(
            _execute_once, self._config_future, pickled_job, rate_limit, event_name, pure=False
        )
        try:
            response: WorkerResponse | None = await future
        except distributed.KilledWorker:
            response = None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConfigError(
                f"The Dask scheduler at {self._address} dropped a trial. Check the cluster, "
                "then add --resume."
            ) from None
        finally:
            future.release()
        self._finished_event_names.append(event_name)
        if response is None:
            raise WorkerLostError
        return response

    async def aclose(self) -> None:
        if self._client is None:
            return
        if self._client.status == "running":
            with suppress(OSError, TimeoutError):
                closing = self._client.run(_close_worker, self._config.run_id, on_error="ignore")
                await asyncio.wait_for(closing, GRACE_SECONDS + 1)
                await self._clear_events()
        await self._client.close()

    async def _clear_events(self) -> None:
        """Free the events, which the Dask scheduler would otherwise keep until it exits."""
        for names in batched(self._finished_event_names, _CLEAR_BATCH_SIZE, strict=False):
            calls = [distributed.Event(name, self._client).clear() for name in names]
            await asyncio.wait_for(asyncio.gather(*calls), _CONNECT_SECONDS)


def _execute_once(
    config: Any, pickled_job: bytes, rate_limit: float | None, event_name: str
) -> WorkerResponse | None:
    """Execute the job, or return `None` if another worker has already started it."""
    started = distributed.Event(event_name)
    if started.is_set():
        return None
    started.set()
    return worker.execute_job(WorkerConfig(*config), pickled_job, rate_limit)


async def _close_worker(run_id: str) -> None:
    await asyncio.to_thread(worker.close_worker, run_id)
