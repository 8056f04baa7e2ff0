"""Adding labels to a stored run's judged checks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import Secrets
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_count,
    require_type,
)
from evalkit.analysis.label_sample import JudgedItem, list_judged_items, sample_items
from evalkit.analysis.sources import RunSource, find_run
from evalkit.results.labels import (
    LABEL_SOURCES,
    Label,
    LabelSource,
    format_criterion,
    list_effective_labels,
)
from evalkit.results.run import Run
from evalkit.storage.label_index import LabelIndex
from evalkit.storage.labels import append_labels, list_labels
from evalkit.storage.queries import find_trials
from evalkit.storage.store import DEFAULT_STORE, Store, StorePath


class LabelledRun:
    """A run with its judged checks, as `items`, and the labels in `store`, as `index`."""

    def __init__(self, source: RunSource, store: StorePath, check: str | None = None) -> None:
        self.run: Run = find_run(source, store)
        if not self.run.info.transcripts:
            raise ConfigError(f"Run {self.run.id} has no transcripts, which labels require.")
        self.items = list_judged_items(self.run)
        if not self.items:
            raise ConfigError(
                f"Run {self.run.id} has no judged checks. Labels apply to the checks that a judge "
                "decides, such as requires_judgment."
            )
        self.items = self.select_items(check)
        self.index = LabelIndex(Store(store).database, self.run.trials_by_index)

    def select_items(self, check: str | None) -> list[JudgedItem]:
        """Return the items of the check named `check`, or all items if that is `None`."""
        if items := [item for item in self.items if check in (None, item.check.name)]:
            return items
        suggestion = format_suggestion(check or "", {item.check.name for item in self.items})
        raise ConfigError(f"Run {self.run.id} has no judged check {check!r}. {suggestion}")

    def find_labels(self, item: JudgedItem) -> list[Label]:
        return self.index.find_labels(item.trial_index, item.check.name)

    def compute_item_key(self, item: JudgedItem, seed: int | None) -> str:
        """Return an opaque key, which items with an equal transcript and criterion share."""
        key = self.index.get_digest(item.trial_index), format_criterion(item.check), seed
        return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]

    def draw_sample(self, size: int, seed: int, check: str | None = None) -> dict[str, JudgedItem]:
        """Return the distinct items of `size` random trials of each target, by key."""
        require_count("size", size)
        if require_count("seed", seed, minimum=0) >= 10**18:
            raise ConfigError(f"seed must be less than 10**18, not {seed}.")
        sample: dict[str, JudgedItem] = {}
        for item in sample_items(self.select_items(check), size, seed):
            sample.setdefault(self.compute_item_key(item, seed), item)
        return sample

    def create_label(
        self,
        item: JudgedItem,
        passed: bool,
        source: LabelSource,
        labeller: str,
        note: str,
        seed: int | None = None,
    ) -> Label:
        """Create a label. `seed` is that of the random sample that `item` was drawn in, if any."""
        return Label(
            self.index.get_digest(item.trial_index),
            format_criterion(item.check),
            passed,
            source,
            note,
            is_random_sample=seed is not None,
            seed=seed or 0,
            labeller=labeller,
            check=item.check.name,
            run_id=self.run.id,
        )


def validate_source(source: object) -> None:
    if source not in LABEL_SOURCES:
        raise ConfigError(f"source must be 'person' or 'model', not {format_short_repr(source)}.")


def save_labels(labels: Iterable[Label], store: StorePath) -> list[Label]:
    """Append the labels that are not already in effect, and return those."""
    secrets, label_store = Secrets.from_environment(), Store(store)
    histories: dict[tuple[str, str], list[Label]] = defaultdict(list)
    for label in list_labels(label_store):
        histories[label.transcript_digest, label.criterion].append(label)
    added = []
    for label in map(secrets.scrub, labels):
        history = histories[label.transcript_digest, label.criterion]
        if label not in list_effective_labels(history):
            history.append(label)
            added.append(label)
    append_labels(label_store, added)
    return added


def add_label(
    run: RunSource,
    case: str,
    check: str,
    *,
    passed: bool,
    source: LabelSource,
    labeller: str = "",
    note: str = "",
    target: str | None = None,
    repeat: int | None = None,
    store: StorePath = DEFAULT_STORE,
) -> Label:
    """Label one trial's judged check. The label counts in calibration, not in a corrected rate.

    Args:
        run: A run, the name of a stored one, or the path of a JSON report.
        case: The case's name.
        check: The check's name.
        passed: Whether the transcript meets the check's criterion.
        source: `"person"` or `"model"`.
        labeller: The name of the person or model.
        note: A comment.
        target: The target's name, if the run has several.
        repeat: The index of the repeat, if the run has several.
        store: The store's directory.

    Returns:
        The label.

    Raises:
        ConfigError: An argument is invalid, or the arguments do not select exactly one trial.
        StoreError: The store cannot be written.
    """
    validate_source(source)
    require_type("passed", passed, bool)
    require_type("labeller", labeller, str)
    require_type("note", note, str)
    labelled = LabelledRun(run, store, check)
    trial_ids = {
        id(t) for t in find_trials(labelled.run, [case], target) if repeat in (None, t.repeat)
    }
    items = [item for item in labelled.items if id(item.trial) in trial_ids]
    if len(items) != 1:
        raise ConfigError(
            f"case={case!r}, target={target!r} and repeat={repeat!r} select {len(items):,} trials "
            f"in which {check!r} is judged. They must select exactly one."
        )
    label = labelled.create_label(items[0], passed, source, labeller, note)
    return next(iter(save_labels([label], store)), label)
