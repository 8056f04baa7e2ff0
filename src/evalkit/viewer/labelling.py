"""Labelling in the viewer: a blind queue of a random sample, and the labels of one trial."""

from collections import Counter

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr
from evalkit.analysis.label_sample import JudgedItem
from evalkit.analysis.labelling import LabelledRun, save_labels
from evalkit.results.labels import Label, format_criterion, get_latest_label, get_sampled_label
from evalkit.results.run import Run
from evalkit.storage.codec import encode_record
from evalkit.storage.store import StorePath
from evalkit.viewer.payloads import Data, encode_transcript

MAX_SAMPLE_SIZE = 2_000
MAX_NOTE_LENGTH = 10_000


@frozen
class SampleQuery:
    """Selects `size` random trials of each target, and their `check` or all judged checks."""

    size: int
    seed: int
    check: str | None = None


@frozen
class LabelRequest:
    """A person's label: of the item `key` of `sample`, or of the `check` of `trial`."""

    run: str
    passed: bool
    note: str = ""
    sample: SampleQuery | None = None
    key: str | None = None
    trial: int | None = None
    check: str | None = None


class LabelSession:
    """Reads and writes people's labels of one run. Not thread-safe."""

    def __init__(self, run: Run, store: StorePath) -> None:
        self.run, self._store = run, store
        self._labelled = LabelledRun(run, store)
        self._cached_sample: tuple[SampleQuery, dict[str, JudgedItem]] | None = None

    def get_queue(self, query: SampleQuery) -> Data:
        """Return the keys of a sample, and whether each is labelled. A key reveals no trial."""
        self._labelled.index.reload()
        sample, items = self._draw_sample(query), self._labelled.select_items(query.check)
        trial_counts = Counter({item.trial_index: item.trial.target for item in items}.values())
        return {
            "run": self.run.id,
            "suite": self.run.info.suite,
            "checks": sorted({item.check.name for item in self._labelled.items}),
            "canExtend": query.size < min(max(trial_counts.values()), MAX_SAMPLE_SIZE),
            "items": [
                {"key": key, "isLabelled": self._find_sampled_label(item, query) is not None}
                for key, item in sample.items()
            ],
        }

    def get_queue_item(self, query: SampleQuery, key: str) -> Data:
        """Return an item's transcript and criterion, and its `verdict` only once it is labelled.

        The judge's reason for one criterion may reveal its verdict on another, so every criterion
        of the transcript must be labelled first.
        """
        self._labelled.index.reload()
        item, get_digest = self._find_sampled_item(query, key), self._labelled.index.get_digest
        data = encode_transcript(item.trial.ledger)
        data |= _encode_criterion(item, self._find_sampled_label(item, query))
        if all(
            self._find_sampled_label(other, query)
            for other in self._draw_sample(query).values()
            if get_digest(other.trial_index) == get_digest(item.trial_index)
        ):
            trial = item.trial
            data["verdict"] = encode_record(item.check)
            data["trial"] = {
                "case": trial.case_id.key,
                "target": trial.target,
                "repeat": trial.repeat,
            }
        return data

    def list_trial_labels(self, trial_index: int) -> list[Data]:
        """List the checks of a trial that can be labelled, each with its latest label."""
        self._labelled.index.reload()
        return [
            _encode_criterion(item, get_latest_label(self._labelled.find_labels(item), "person"))
            for item in self._labelled.items
            if item.trial_index == trial_index
        ]

    def add_label(self, request: LabelRequest) -> Data:
        """Store a label, and return it. Only one of a sample's items counts as randomly sampled."""
        if len(request.note) > MAX_NOTE_LENGTH:
            raise ConfigError(
                f"note has {len(request.note):,} characters, and the limit is {MAX_NOTE_LENGTH:,}."
            )
        seed: int | None
        match request:
            case LabelRequest(sample=SampleQuery() as query, key=str(key), trial=None, check=None):
                item, seed = self._find_sampled_item(query, key), query.seed
            case LabelRequest(sample=None, key=None, trial=int(index), check=str(name)):
                item, seed = self._find_trial_item(index, name), None
            case _:
                raise ConfigError("A label needs either sample and key, or trial and check.")
        label = self._labelled.create_label(item, request.passed, "person", "", request.note, seed)
        return _encode_label(next(iter(save_labels([label], self._store)), label))

    def get_trial_index(self, query: SampleQuery, key: str) -> int:
        return self._find_sampled_item(query, key).trial_index

    def _draw_sample(self, query: SampleQuery) -> dict[str, JudgedItem]:
        if query.size > MAX_SAMPLE_SIZE:
            raise ConfigError(
                f"size must be at most {MAX_SAMPLE_SIZE:,}, not {query.size:,}. "
                "For a larger sample, use `evalkit label --export`."
            )
        if self._cached_sample is None or self._cached_sample[0] != query:
            sample = self._labelled.draw_sample(query.size, query.seed, query.check)
            self._cached_sample = query, sample
        return self._cached_sample[1]

    def _find_sampled_item(self, query: SampleQuery, key: str) -> JudgedItem:
        if (item := self._draw_sample(query).get(key)) is None:
            raise ConfigError(f"The sample has no item {format_short_repr(key)}. Reload the page.")
        return item

    def _find_trial_item(self, trial_index: int, check_name: str) -> JudgedItem:
        for item in self._labelled.items:
            if (item.trial_index, item.check.name) == (trial_index, check_name):
                return item
        raise ConfigError(
            f"Trial {trial_index} has no judged check {format_short_repr(check_name)}."
        )

    def _find_sampled_label(self, item: JudgedItem, query: SampleQuery) -> Label | None:
        return get_sampled_label(self._labelled.find_labels(item), "person", query.seed)


def _encode_criterion(item: JudgedItem, label: Label | None) -> Data:
    return {
        "check": item.check.name,
        "criterion": format_criterion(item.check),
        "label": label and _encode_label(label),
    }


def _encode_label(label: Label) -> Data:
    return {"passed": label.passed, "note": label.note, "isRandomSample": label.is_random_sample}
