"""Tracking the agents that are still running after their trials have finished."""

from collections import Counter
from collections.abc import Callable

from evalkit.results.run_info import Overrun
from evalkit.runner.jobs import TrialKey


class OverrunTracker:
    """Counts the trials that start while the agent of a finished trial is still running."""

    def __init__(self, stored_overruns: tuple[Overrun, ...], *, is_serial: bool) -> None:
        self._stored_overruns, self._is_serial = stored_overruns, is_serial
        self._probes: dict[TrialKey, Callable[[], bool]] = {}
        self._trial_counts: Counter[TrialKey] = Counter()

    def watch_agent(self, key: TrialKey, is_running: Callable[[], bool]) -> None:
        self._probes[key] = is_running

    def count_trial_start(self) -> bool:
        """Count a trial that starts now. Return whether that adds an overrun."""
        if not self._probes:
            return False
        previous_count = len(self._trial_counts)
        self._probes = {key: probe for key, probe in self._probes.items() if probe()}
        self._trial_counts.update(self._probes.keys())
        return len(self._trial_counts) > previous_count

    @property
    def overruns(self) -> tuple[Overrun, ...]:
        return self._stored_overruns + tuple(
            Overrun(key.case.id.key, key.target, key.repeat, trial_count, self._is_serial)
            for key, trial_count in self._trial_counts.items()
        )
