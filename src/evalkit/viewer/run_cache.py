"""The runs that the server can display, and their payloads."""

import os
from collections.abc import Mapping
from pathlib import Path

import attrs

from evalkit._utils.errors import ConfigError
from evalkit.analysis.comparison import compare
from evalkit.analysis.label_sample import compute_judged_rates, list_judged_items
from evalkit.analysis.sources import RunSource, choose_previous_run, find_run
from evalkit.analysis.summary import summarize
from evalkit.core.outcomes import Status
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo
from evalkit.storage.database import FILE_NAME
from evalkit.storage.queries import StoredRun
from evalkit.storage.store import Store, StorePath, resolve_store_directory
from evalkit.viewer.attachments import index_attachments
from evalkit.viewer.labelling import LabelSession
from evalkit.viewer.measure_payloads import encode_score_summary
from evalkit.viewer.payloads import (
    Data,
    encode_comparison_payload,
    encode_counts,
    encode_overview,
    encode_run_info,
    encode_trial_counts,
    encode_trial_payload,
)
lazy from evalkit.viewer.regression_case import format_regression_case

_MAX_BASELINE_CANDIDATES = 200
_MAX_CACHED_RUNS = 3
_MAX_RESPONSE_LENGTH = 1_000_000


class RunCache:
    """Loads and caches the requested run and the stored runs. Not thread-safe.

    A name that comes from a browser is only looked up in the store, and never used as a path.
    """

    def __init__(self, source: RunSource, store: StorePath) -> None:
        first = find_run(source, store)
        self.first_id = first.id
        self._store_directory = resolve_store_directory(store)
        has_store = (Path(store).expanduser() / FILE_NAME).exists()
        self._store = Store(store, create=False) if has_store else None
        # A report overrides the stored run with its id, which may hold transcripts that it omits.
        is_external = isinstance(source, Run) or os.path.exists(source)  # noqa: PTH110 - never raises
        if isinstance(source, Run):  # Its rates must follow the labels that are added to `store`.
            first = attrs.evolve(first, reported_rates=compute_judged_rates(first))
            first = Store(store).attach_labels(first)
        self._external_run = first if is_external else None
        self._label_session: LabelSession | None = None
        self._cached_runs = {first.id: first}
        self._trend_points: dict[str, tuple[object, Data]] = {}

    def list_runs(self) -> list[Data]:
        states = (
            {}
            if self._store is None
            else {i.id: self._read_state(i) for i in self._store.list_run_infos()}
        )
        if self._external_run is not None:
            states[self._external_run.id] = self._external_run.info, self._external_run.counts
        runs = sorted(map(StoredRun._make, states.values()), key=lambda run: -run.info.started)
        payloads = []
        live_ids = self._list_live_run_ids()
        for index, (info, counts) in enumerate(runs):
            previous = choose_previous_run(info, runs[index + 1 : index + _MAX_BASELINE_CANDIDATES])
            encoded_counts = encode_counts(counts, info.planned - sum(counts.values()))
            payloads.append(
                encode_run_info(info)
                | {"counts": encoded_counts, "previous": previous and previous.id}
                | {"live": info.id in live_ids}
            )
        return payloads

    def get_overview(self, run: str) -> Data:
        # Read before loading, so that a run which ends in between is not reported as killed.
        live_ids = self._list_live_run_ids()
        loaded_run = self._load_current_run(run)
        can_label = loaded_run.info.transcripts and bool(list_judged_items(loaded_run))
        return encode_overview(loaded_run) | {
            "live": loaded_run.id in live_ids,
            "canLabel": can_label,
        }

    def get_label_session(self, run: str) -> LabelSession:
        loaded_run = self._load_current_run(run)
        if self._label_session is None or self._label_session.run is not loaded_run:
            self._label_session = LabelSession(loaded_run, self._store_directory)
        return self._label_session

    def get_trials(self, run: str, first: int, count: int) -> Data:
        """Return trials by index, and the `next` index to request: a response's size is limited."""
        trials_by_index = (
            self._cached_runs.get(run) or self._load_current_run(run)
        ).trials_by_index
        trials: dict[int, Data] = {}
        size = 0
        for index in range(first, first + count):
            if size >= _MAX_RESPONSE_LENGTH:
                return {"trials": trials, "next": index}
            if index in trials_by_index:
                trials[index] = encode_trial_payload(trials_by_index[index])
                size += len(str(trials[index]))
        return {"trials": trials, "next": first + count}

    def get_attachment(self, run: str, trial_index: int, digest: str) -> Data:
        """Return the content of a trial's attachment. As JSON, a browser cannot open it."""
        loaded_run = self._cached_runs.get(run) or self._load_current_run(run)
        trial = loaded_run.trials_by_index.get(trial_index)
        if trial is None or not (attachment := index_attachments(trial.ledger).get(digest)):
            raise ConfigError(f"Trial {trial_index} has no such attachment.")
        return {"base64": attachment.to_base64()}

    def get_regression_case(self, run: str, trial_index: int) -> Data:
        return {"source": format_regression_case(self._load_current_run(run), trial_index)}

    def get_trend_point(self, run: str) -> Data:
        """Return each target's pass rate, scores and cost, for the trend charts."""
        state = self._read_current_state(run)
        if run not in self._trend_points or self._trend_points[run][0] != state:
            targets = [
                {
                    "name": name,
                    "cost": statistics.costs.agent.cost_per_trial,
                    "scores": [encode_score_summary(*item) for item in statistics.scores.items()],
                    **encode_trial_counts(statistics.tally),
                }
                for name, statistics in summarize(self._load_current_run(run)).by_target.items()
            ]
            self._trend_points[run] = state, {"targets": targets}
        return self._trend_points[run][1]

    def compare_runs(self, old: str, new: str, targets: tuple[str | None, str | None]) -> Data:
        runs = self._load_current_run(old), self._load_current_run(new)
        comparison = compare(*runs, old_target=targets[0], new_target=targets[1])
        return encode_comparison_payload(comparison, quote_prompts=True)

    def _list_live_run_ids(self) -> set[str]:
        """Return the ids of the live runs, except that of a report, which never changes."""
        if self._store is None:
            return set()
        live_ids = self._store.list_live_run_ids()
        return live_ids if self._external_run is None else live_ids - {self._external_run.id}

    def _load_current_run(self, name: str) -> Run:
        """Return the run, reloading it if it has changed since it was cached."""
        state = self._read_current_state(name)
        if self._external_run is not None and state[0].id == self._external_run.id:
            return self._external_run
        run = self._cached_runs.pop(state[0].id, None)
        if run is None or (run.info, run.counts) != state:
            run = self._require_store(name).load(state[0].id)
        self._cached_runs = dict([*self._cached_runs.items(), (run.id, run)][-_MAX_CACHED_RUNS:])
        return run

    def _read_current_state(self, name: str) -> tuple[RunInfo, Mapping[Status, int]]:
        if self._external_run is not None and name == self._external_run.id:
            return self._external_run.info, self._external_run.counts
        store = self._require_store(name)
        run_id = store.resolve(name)
        return self._read_state(next(info for info in store.list_run_infos() if info.id == run_id))

    def _read_state(self, info: RunInfo) -> tuple[RunInfo, Mapping[Status, int]]:
        return info, self._require_store(info.id).count_statuses(info.id)

    def _require_store(self, name: str) -> Store:
        if self._store is None:
            raise ConfigError(f"There is no run {name!r}: the viewer was started with no store.")
        return self._store
