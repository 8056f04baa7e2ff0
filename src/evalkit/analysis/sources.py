"""Resolution of run names and paths, and selection of the default baseline."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr
from evalkit.core.outcomes import Status
from evalkit.results.run import Run
from evalkit.results.run_info import Policy, RunInfo
from evalkit.storage.database import FILE_NAME
from evalkit.storage.queries import StoredRun, list_runs, load_run
from evalkit.storage.store import DEFAULT_STORE, LATEST, Store, StorePath
lazy from evalkit.storage.json_report import load_report

type RunSource = Run | str | os.PathLike[str]


def find_run(source: RunSource, store: StorePath = DEFAULT_STORE) -> Run:
    """Resolve a `Run`, a stored run's name, a JSON report or a store directory (its latest run)."""
    if isinstance(source, Run):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise ConfigError(
            f"Give a run, its id or the path of a JSON report, not {format_short_repr(source)}."
        )
    path = Path(source).expanduser()
    # Run names hold no dot or slash, so a file that happens to be called `latest` shadows none.
    if isinstance(source, str) and not {".", "/", os.sep} & set(source):
        try:
            return load_run(source, store=store)
        except ConfigError:
            if not source or not os.path.exists(path):  # noqa: PTH110 - never raises
                raise
    if os.path.isdir(path):  # noqa: PTH112 - never raises
        nested_store = path / DEFAULT_STORE
        return load_run(LATEST, store=nested_store if (nested_store / FILE_NAME).exists() else path)

    run = load_report(path)
    return Store(store).attach_labels(run) if run.info.transcripts else run


def format_regrade_command(source: RunSource, run: Run, store: StorePath) -> str:
    """Return the shell command that regrades `run`, which was resolved from `source`."""
    is_path = not isinstance(source, Run) and os.path.exists(source)  # noqa: PTH110
    store_arguments = [] if str(store) == DEFAULT_STORE else ["--store", str(store)]
    return shlex.join(["evalkit", "regrade", str(source) if is_path else run.id, *store_arguments])


def choose_baseline(new: RunInfo, candidates: Sequence[RunInfo]) -> RunInfo | None:
    """Return the first candidate of the same selection, else of the whole suite, else any."""
    return (
        next((old for old in candidates if _has_same_selection(old, new)), None)
        or next((old for old in candidates if old.selection == "" and not old.shard), None)
        or next(iter(candidates), None)
    )


def choose_previous_run(new: RunInfo, earlier: Sequence[StoredRun]) -> RunInfo | None:
    """Return the last complete run of the same selection. `earlier` starts with the newest."""
    candidates = [run.info for run in earlier if _is_candidate(run, new.suite, new.targets)]
    return choose_baseline(new, candidates)


def find_previous_run(store: StorePath) -> str:
    """Return the name of the run that a bare `compare` compares the latest with."""
    runs = list_runs(store=store)
    previous_run = choose_previous_run(runs[0].info, runs[1:]) if runs else None
    return "previous" if previous_run is None else previous_run.id


def list_passed_runs(store: StorePath, suite_name: str, targets: Sequence[str]) -> list[RunInfo]:
    """List the last complete run that passed of each selection, the newest first."""
    passed: dict[object, RunInfo] = {}
    for run in list_runs(store=store):
        info = run.info
        selection = (
            info.id if info.selection is None else (info.selection, info.shard, info.targets)
        )
        is_needed = selection not in passed and _is_candidate(run, suite_name, targets)
        if is_needed and _has_passed(run, store):
            passed[selection] = info
    return list(passed.values())


def _is_candidate(run: StoredRun, suite_name: str, targets: Sequence[str]) -> bool:
    info = run.info
    is_complete = info.stop is None and sum(run.counts.values()) == info.planned
    can_pair = len(info.targets) == len(targets) == 1 or not set(targets).isdisjoint(info.targets)
    is_eligible = info.kind != "rerun" and not (info.baseline_exit_code or info.hardening)
    return info.suite == suite_name and is_complete and can_pair and is_eligible


def _has_passed(run: StoredRun, store: StorePath) -> bool:
    if run.info.policy == Policy():  # The counts decide, so no trial has to be loaded.
        return run.counts[Status.PASSED] == run.info.planned
    return load_run(run.id, store=store).exit_code == 0


def _has_same_selection(old: RunInfo, new: RunInfo) -> bool:
    same_targets = len(old.targets) == len(new.targets) == 1 or {*old.targets} == {*new.targets}
    if old.shard != new.shard or not same_targets:
        return False
    if old.selection is None or new.selection is None:
        return old.planned // old.repeats == new.planned // new.repeats
    return old.selection == new.selection
