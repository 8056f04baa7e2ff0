"""One process's part of the run that consists of a suite's selected tests."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, StoreError
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.redaction import Secrets
from evalkit._utils.text import escape_for_terminal
from evalkit.fingerprints.digest import digest_text
from evalkit.results.exit_status import CaseResult
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo, Stop
from evalkit.runner.budget import Budget
from evalkit.runner.jobs import ExecutionJob
from evalkit.runner.options import Observer, divide_limits
from evalkit.runner.planning import plan_run
from evalkit.runner.scheduler import Scheduler
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import DEFAULT_STORE, Store, resolve_store_directory
from evalkit.suites.case import Case
from evalkit.suites.selection import Selection
from evalkit.targets.target import Target
from evalkit.testing.declaration import ResolvedDeclaration
from evalkit.testing.verdicts import RunStatusMessage


class _NoticePrinter(Observer):
    def notice(self, text: str) -> None:
        print(escape_for_terminal(text))


class SuiteRun:
    """The run of one `suite_tests`. Create it in the project's directory.

    Call `plan_trials` once the tests are selected, `open_recorder` and `run_case` for each test,
    and finally `aclose` and `close_recorder`.
    """

    info: RunInfo

    def __init__(
        self,
        name: str,
        declaration: ResolvedDeclaration,
        secrets: Secrets,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.name, self.secrets = name, secrets
        self._declaration, self._loop, self._project_directory = declaration, loop, Path.cwd()
        self._store = resolve_store_directory(declaration.options.get("store", DEFAULT_STORE))
        self._recorder: Recorder | None = None
        self._scheduler: Scheduler | None = None
        self._status: RunStatusMessage | None = None

    @property
    def stop(self) -> Stop | None:
        """The reason why no more trials are executed, if there is one."""
        return self._budget.stop

    def plan_trials(
        self, pairs: Sequence[tuple[Case[Any], Target]], seed: tuple[float, str], process_count: int
    ) -> None:
        """Plan exactly `pairs`. Every process that has the same `seed` plans the same run."""
        names = {target.name for _, target in pairs}
        options: Any = {
            **self._declaration.options,
            **dict.fromkeys(Selection.__optional_keys__),
            "cases": list({str(case.id) for case, _ in pairs}),
            "observer": _NoticePrinter(),
        }
        targets = [target for target in self._declaration.targets if target.name in names]
        with chdir(self._project_directory):
            info, self._matrix = plan_run(self._declaration.suite, targets, options)
        self._case_indexes = {case: index for index, case in enumerate(self._matrix.cases)}
        self._target_indexes = {target.name: index for index, target in enumerate(targets)}
        selected = tuple(sorted({self._get_pair_index(*pair) for pair in pairs}))
        if len(selected) < len(pairs):
            raise ConfigError(
                "A case is collected twice for one target, as by a parametrized fixture. "
                "Make each variant a target, or use repeats=."
            )
        self._plan = self._matrix.plan
        if len(selected) < len(self._case_indexes) * len(targets):
            self._plan = attrs.evolve(self._plan, only=selected)
        started, salt = seed
        timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
        run_id = f"{timestamp}-{digest_text(salt + self.name)[:6]}"
        self.info = attrs.evolve(info, id=run_id, planned=len(self._plan))
        # No process knows the others' usage.
        self._options = divide_limits(options | {"cases": None}, process_count)
        self._budget = Budget.from_options(self._options)

    def open_recorder(self) -> Recorder:
        """Add the run to the store if it is new. Call it after fixtures, which may set secrets."""
        if self._recorder is None:
            self._recorder = Recorder(Store(self._store), self.info, self._plan, self.secrets)
            store = str(self._store)
            self._status = {"name": self.name, "store": store, "id": self.info.id, "stop": None}
        return self._recorder

    def build_status(self) -> RunStatusMessage | None:
        """Return the run's state once it is stored. pytest retains it with every report."""
        if self._status is None or self.stop is None:
            return self._status
        return {**self._status, "stop": (self.stop.kind.value, self.stop.message)}

    def run_case(self, case: Case[Any], target: Target) -> CaseResult:
        """Execute and store the repeats. A test that is retried keeps its stored trials."""
        recorder, repeats = self._recorder or self.open_recorder(), self.info.repeats
        first_index = self._get_pair_index(case, target) * repeats
        indexes = range(first_index, first_index + repeats)
        jobs = [self._matrix.create_job(index) for index in indexes if index not in recorder.trials]
        if jobs and self.stop is None:
            self.secrets.rescan_environment()  # The agent may unset what a fixture has set.
            is_complete = False
            try:
                run_blocking(self._run_jobs(jobs, recorder), loop=self._loop, close=False)
                is_complete = self.stop is None
            finally:
                if not is_complete:  # An unfinished agent must not act during the next test.
                    run_blocking(self.aclose(), loop=self._loop, close=False)
        trials = tuple(recorder.trials[index] for index in indexes if index in recorder.trials)
        record = self._plan.get_coordinates(first_index)[0]
        return CaseResult(record, target.name, trials, repeats - len(trials))

    async def aclose(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            await scheduler.aclose()

    def close_recorder(self) -> Run | None:
        """Return the trials of this process as a run, if they are now in the database."""
        if (recorder := self._recorder) is not None:
            # After an error the journal stays, for readers and for the next writer.
            with suppress(StoreError):
                recorder.writer.commit()
                return Run(recorder.info, recorder.plan, recorder.trials)
        return None

    def _get_pair_index(self, case: Case[Any], target: Target) -> int:
        target_indexes = self._target_indexes
        return self._case_indexes[case] * len(target_indexes) + target_indexes[target.name]

    async def _run_jobs(self, jobs: list[ExecutionJob], recorder: Recorder) -> None:
        if self._scheduler is None:
            timeout = self._options.get("timeout")
            self._scheduler = Scheduler(recorder, self._options, self._budget, timeout=timeout)
        await self._scheduler.run_jobs(jobs)
