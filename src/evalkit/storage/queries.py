"""Listing, loading and pruning stored runs."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_suggestion, require_count, require_positive
from evalkit.core.ids import suggest_case
from evalkit.core.outcomes import Status
from evalkit.results.run import Run, format_tally
from evalkit.results.run_info import RunInfo
from evalkit.results.trial import Trial
from evalkit.storage.store import DEFAULT_STORE, LATEST, Store, StorePath
lazy from evalkit.storage.labels import list_labels

_SECONDS_PER_DAY = 86_400


class StoredRun(NamedTuple):
    """A stored run without its trials.

    Attributes:
        info: The run's metadata.
        counts: The number of recorded trials of each status.
    """

    info: RunInfo
    counts: Mapping[Status, int]

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def summary(self) -> str:
        return format_tally(self.counts, self.info.planned - sum(self.counts.values()))


def load_run(run: str = LATEST, *, store: StorePath = DEFAULT_STORE) -> Run:
    """Load a stored run.

    Args:
        run: An id, a unique prefix or suffix of one, `latest`, `previous` or `latest~N`.
        store: The store's directory.

    Returns:
        The run. Its transcripts are read from the store on access.

    Raises:
        ConfigError: If `run` matches no run, or several.
        StoreError: If the store is unreadable or damaged.
    """
    return Store(store, create=False).load(run)


def list_runs(*, store: StorePath = DEFAULT_STORE, limit: int | None = None) -> list[StoredRun]:
    """List the stored runs.

    Args:
        store: The store's directory.
        limit: The maximum number of runs.

    Returns:
        The runs, the newest first.

    Raises:
        ConfigError: If there is no store in `store`.
        StoreError: If the store is unreadable or damaged.
    """
    run_store = Store(store, create=False)
    with run_store.database.read():
        infos = run_store.list_run_infos()[
            : None if limit is None else require_count("limit", limit)
        ]
        return [StoredRun(info, run_store.count_statuses(info.id)) for info in infos]


def prune_runs(
    *,
    keep: int | None = None,
    older_than_days: float | None = None,
    include_labelled: bool = False,
    store: StorePath = DEFAULT_STORE,
) -> list[str]:
    """Delete old runs, the blobs that only they refer to, and all cached verdicts.

    A run must meet both conditions to be deleted. A live run is never deleted.

    Args:
        keep: The number of newest runs to retain.
        older_than_days: The minimum age of a deleted run.
        include_labelled: Whether to delete runs that were labelled too. Their labels remain.
        store: The store's directory.

    Returns:
        The ids of the deleted runs.

    Raises:
        ConfigError: If both `keep` and `older_than_days` are `None`.
        StoreError: If the store cannot be written.
    """
    if keep is None and older_than_days is None:
        raise ConfigError("Specify the runs to delete with --keep N or --older-than DAYS.")
    cutoff_time = time.time()
    if older_than_days is not None:
        cutoff_time -= require_positive("older_than_days", older_than_days) * _SECONDS_PER_DAY
    keep_count = require_count("keep", keep or 0, minimum=0)
    run_store = Store(store, create=False)
    kept_ids = set() if include_labelled else {label.run_id for label in list_labels(run_store)}
    return run_store.delete_runs(
        lambda infos: [
            info
            for info in infos[keep_count:]
            if info.started <= cutoff_time and info.id not in kept_ids
        ]
    )


def find_trials(run: Run, cases: Sequence[str], target: str | None = None) -> list[Trial]:
    """Return the trials of the cases with these names or prefixes. Empty `cases` selects all."""
    if target is not None and target not in run.info.targets:
        raise ConfigError(
            f"The run has no target {target!r}. {format_suggestion(target, run.info.targets)}"
        )
    ids = [case.id for case in run.plan.cases]
    selected_ids = set() if cases else set(ids)
    for name in cases:
        matching_ids = [id for id in ids if name in (id.key, id.name, str(id))] or [
            id for id in ids if id.key.startswith(name.removesuffix("*"))
        ]
        if not matching_ids:
            suggestion = suggest_case(name, ids)
            raise ConfigError(f"Run {run.id} has no case {name!r}. {suggestion}")
        selected_ids.update(matching_ids)
    return [t for t in run.trials if t.case_id in selected_ids and target in (None, t.target)]
