"""Lookup of the stored labels that apply to a run's trials."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from evalkit.core.ledger import Ledger
from evalkit.results.labels import Label, format_criterion
from evalkit.results.trial import Trial
from evalkit.storage.codec import Encoder, decode_record
from evalkit.storage.database import Database


def compute_transcript_digest(ledger: Ledger) -> str:
    """Return the SHA-256 digest of a stored ledger, without its timings and conversation ids.

    A regrade, a merge and a JSON report preserve it.
    """
    data = Encoder(lambda blob: blob).encode(ledger)
    for conversation in data["conversations"]:
        del conversation["id"]
    for entry in data["entries"]:
        entry.pop("seconds", None)
    data.pop("redacted", None)
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def read_labels(database: Database) -> list[Label]:
    """Return every label in `database`, the oldest first."""
    with database.read() as connection, database.detect_damage("a label"):
        rows = connection.execute("SELECT label FROM labels ORDER BY number")
        return [decode_record(Label, json.loads(text)) for (text,) in rows]


class LabelIndex:
    """A snapshot of a store's labels. It reads a trial's transcript only when that is needed."""

    def __init__(self, database: Database, trials: Mapping[int, Trial]) -> None:
        self._database, self._trials = database, trials
        self._digests: dict[int, str] = {}
        self.reload()

    def reload(self) -> None:
        """Read the labels again. The transcripts' digests stay cached."""
        self._labels_by_digest: dict[str, list[Label]] = defaultdict(list)
        labels = read_labels(self._database)
        for label in labels:
            self._labels_by_digest[label.transcript_digest].append(label)
        self._criteria = {label.criterion for label in labels}
        self.seeds: Sequence[int] = sorted({x.seed for x in labels if x.is_random_sample})

    def get_digest(self, trial_index: int) -> str:
        if trial_index not in self._digests:
            self._digests[trial_index] = compute_transcript_digest(self._trials[trial_index].ledger)
        return self._digests[trial_index]

    def find_labels(
        self, trial_index: int, check_name: str, *, reworded: bool = False
    ) -> list[Label]:
        """Return the labels of a trial's check, the oldest first.

        With `reworded`, the labels of other criteria under the same check name precede them.
        """
        check = next(c for c in self._trials[trial_index].checks if c.name == check_name)
        criterion = format_criterion(check)
        if not reworded and criterion not in self._criteria:
            return []
        labels = self._labels_by_digest.get(self.get_digest(trial_index), [])
        earlier = [label for label in labels if reworded and label.check == check_name]
        return [*earlier, *(label for label in labels if label.criterion == criterion)]
