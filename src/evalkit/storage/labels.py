"""The store's append-only table of labels."""

from collections.abc import Iterable

from evalkit.results.labels import Label
from evalkit.storage.codec import decode_record, encode_record, to_json
from evalkit.storage.label_index import read_labels
from evalkit.storage.store import Store


def append_labels(store: Store, labels: Iterable[Label]) -> None:
    """Add all of `labels` to `store`, or none. A label is never changed or deleted.

    Raises:
        DecodeError: If a field of a label has the wrong type.
        StoreError: If the store cannot be written.
    """
    rows = []
    for label in labels:
        data = encode_record(label)
        decode_record(Label, data)
        rows.append((label.transcript_digest, to_json(data)))
    with store.database.write() as connection, connection:
        connection.execute("PRAGMA synchronous = FULL")
        connection.executemany("INSERT INTO labels (transcript_digest, label) VALUES (?, ?)", rows)


def list_labels(
    store: Store, *, transcript_digest: str | None = None, criterion: str | None = None
) -> list[Label]:
    """Return the labels that match the arguments that are not `None`, the oldest first."""
    return [
        label
        for label in read_labels(store.database)
        if transcript_digest in (None, label.transcript_digest)
        and criterion in (None, label.criterion)
    ]
