"""A pool of local processes, each executing one trial at a time."""

import asyncio
import logging
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from evalkit.runner.execution import GRACE_SECONDS
from evalkit.runner.workers import worker
from evalkit.runner.workers.checkpoints import CheckpointWriter, read_checkpoints
from evalkit.runner.workers.worker import WorkerConfig, WorkerLostError, WorkerResponse

_logger = logging.getLogger(__name__)

_PARENT_POLL_SECONDS = 0.5


class ProcessPool:
    """One executor for each process, since a dead process breaks every job of its executor.

    A trial whose process dies is not executed again, since the agent may have killed it. A process
    whose agent is still running after its trial is replaced, which stops the agent.
    """

    def __init__(self, config: WorkerConfig, process_count: int) -> None:
        self._config, self._process_count = config, process_count
        self._pids: dict[Any, int] = {}
        self._checkpoints: dict[Any, IO[bytes]] = {}
        self._idle_executors: asyncio.Queue[Any] = asyncio.Queue()

    async def open(self) -> int:
        await asyncio.gather(*(self._add_process() for _ in range(self._process_count)))
        return self._process_count

    async def count_processes(self) -> int:
        return self._process_count

    async def execute_job(self, pickled_job: bytes, rate_limit: float | None) -> WorkerResponse:
        executor = await self._idle_executors.get()
        try:
            response: WorkerResponse = await asyncio.wrap_future(
                executor.submit(_execute_job, pickled_job, rate_limit)
            )
        except BrokenProcessPool:
            error = WorkerLostError(*read_checkpoints(self._checkpoints[executor]))
            await self._replace_process(executor)
            raise error from None
        if response.is_agent_running:
            await self._stop_process(executor)
            await self._replace_process(executor)
            return response._replace(is_agent_running=False)
        self._idle_executors.put_nowait(executor)
        return response

    async def aclose(self) -> None:
        await asyncio.gather(*map(self._stop_process, self._pids))
        for file in self._checkpoints.values():
            file.close()

    async def _replace_process(self, executor: Any) -> None:
        del self._pids[executor]
        self._checkpoints.pop(executor).close()
        await self._add_process()

    async def _add_process(self) -> None:
        executor = ProcessPoolExecutor(max_workers=1)
        file = self._checkpoints[executor] = tempfile.NamedTemporaryFile()  # noqa: SIM115
        started = executor.submit(_initialize_process, self._config, os.getpid(), file.name)
        self._pids[executor] = await asyncio.wrap_future(started)
        _logger.debug("Started worker process %d", self._pids[executor])
        self._idle_executors.put_nowait(executor)

    async def _stop_process(self, executor: Any) -> None:
        with suppress(BrokenProcessPool, OSError, TimeoutError):
            # This future fails once the process has finished its teardown and exited.
            exited = asyncio.wrap_future(executor.submit(time.sleep, 60))
            os.kill(self._pids[executor], signal.SIGTERM)
            await asyncio.wait_for(exited, GRACE_SECONDS + 1)
        executor.shutdown(wait=False, kill_workers=True)


_process_state: list[tuple[WorkerConfig, CheckpointWriter]] = []


def _initialize_process(config: WorkerConfig, parent_pid: int, checkpoint_path: str) -> int:
    def exit_process(*_signal: object) -> None:
        worker.close_worker(config.run_id)
        os._exit(0)

    def watch_parent() -> None:
        while os.getppid() == initial_parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        exit_process()

    initial_parent_pid = parent_pid if os.name == "posix" else os.getppid()
    _process_state.append((config, CheckpointWriter(checkpoint_path)))
    # Ctrl-C reaches the whole process group, but only the runner handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, exit_process)
    threading.Thread(target=watch_parent, daemon=True).start()
    return os.getpid()


def _execute_job(pickled_job: bytes, rate_limit: float | None) -> WorkerResponse:
    config, checkpoints = _process_state[0]
    try:
        return worker.execute_job(config, pickled_job, rate_limit, checkpoints)
    finally:
        checkpoints.clear()
