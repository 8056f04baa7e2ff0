"""`--baseline`: comparing the run that a command makes with an earlier one."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit.analysis.comparison import Comparison, ComparisonPolicy, compare_all_targets
from evalkit.analysis.pairing import match_targets
from evalkit.analysis.sources import (
    choose_baseline,
    find_run,
    format_regrade_command,
    list_passed_runs,
)
from evalkit.cli import DEFAULT_BASELINE
from evalkit.results.exit_status import ExitCode
from evalkit.results.run import Run
from evalkit.storage.store import LATEST, Store


class BaselineComparer:
    """Create it before the run, so that a missing baseline or an invalid flag fails early."""

    def __init__(
        self, flags: Mapping[str, Any], store: str, suite_name: str, targets: Sequence[str]
    ) -> None:
        self._store, self._source = store, flags["baseline"]
        names = attrs.fields_dict(ComparisonPolicy)
        self._policy = ComparisonPolicy(**{n: flags[n] for n in names if flags[n] is not None})
        resumed_id = flags.get("resume") and Store(store, create=False).resolve(flags["resume"])
        self._candidates = []
        self._is_default = self._source == DEFAULT_BASELINE
        if self._is_default:
            passed = list_passed_runs(store, suite_name, targets)
            self._candidates = [info for info in passed if info.id != resumed_id]
            if self._candidates:
                return
            self._source = LATEST
        self._named_run = find_run(self._source, store)
        match_targets(self._named_run.info.targets, targets)
        if resumed_id == self._named_run.id:
            raise ConfigError(
                f"Run {resumed_id} is being resumed, so it cannot be its own baseline. "
                "Name another, as in --baseline previous."
            )

    def compare_run(self, new: Run) -> Comparison:
        """Compare, and store the exit code so that a regression never becomes the baseline."""
        selected = choose_baseline(new.info, self._candidates)
        old = self._named_run if selected is None else find_run(selected.id, self._store)
        regrade = format_regrade_command(old if selected else self._source, old, self._store)
        comparison = compare_all_targets(old, new, self._policy, regrade)
        info = attrs.evolve(new.info, baseline_exit_code=comparison.exit_code)
        Store(self._store).update_run(info)
        if self._is_default and selected is None:
            reason = (
                "no earlier complete run of this suite passed, so there is no default baseline: "
                f"to accept the latest run as one, pass --baseline {old.id}"
            )
            exit_code = comparison.exit_code or int(ExitCode.UNDECIDED)
            return attrs.evolve(
                comparison, new=info, exit_code=exit_code, reasons=(*comparison.reasons, reason)
            )
        return attrs.evolve(comparison, new=info)
