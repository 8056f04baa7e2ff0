"""The progress of a run, on standard error."""

import sys
import time
from collections import Counter
from typing import Self

lazy from rich import console, progress
lazy from rich.progress import Progress as Bar

from evalkit._utils.text import escape_for_terminal
from evalkit.cli.output import print_stderr
from evalkit.core.outcomes import Status
from evalkit.results.run_info import RunInfo
from evalkit.results.trial import Trial
from evalkit.runner.options import Observer

_NOTICE_INTERVAL_SECONDS = 5.0


class Progress(Observer):
    """A bar on a terminal. Where output is piped, only an occasional notice."""

    def __init__(self) -> None:
        self.run_id: str | None = None
        self._bar: Bar | None = None
        self._counts: Counter[Status] = Counter()
        self._notice = ""
        self._notice_time = -_NOTICE_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def run_started(self, info: RunInfo, done: int) -> None:
        self.__exit__()
        self.run_id, self._counts = info.id, Counter()
        if done == info.planned and info.kind != "regrade":
            print_stderr(
                f"Run {info.id} is complete, so no trial is executed. This is its stored result."
            )
        elif done and info.kind != "regrade":
            print_stderr(f"Resuming run {info.id}: {done:,} of {info.planned:,} trials are done.")
        if sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.BarColumn(bar_width=24),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.fields[observer].description}", markup=False),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.add_task("", total=info.planned, completed=done, observer=self)
            self._task = self._bar.tasks[0]
            self._bar.start()

    def trial_finished(self, trial: Trial) -> None:
        if self._bar is not None:
            self._counts[trial.status] += 1
            self._task.completed += 1  # `advance` also samples the speed, which is not shown.

    def notice(self, text: str) -> None:
        if self._bar is not None:
            self._notice, self._notice_time = escape_for_terminal(text), time.monotonic()
        elif time.monotonic() - self._notice_time >= _NOTICE_INTERVAL_SECONDS:
            self._notice_time = time.monotonic()
            print_stderr(text)

    @property
    def description(self) -> str:
        """The text beside the bar. rich's thread reads it at each refresh, hence the copy."""
        parts = [f"{number:,} {status}" for status, number in self._counts.copy().items()]
        if time.monotonic() - self._notice_time < _NOTICE_INTERVAL_SECONDS:
            parts.append(self._notice)
        return ", ".join(parts)
