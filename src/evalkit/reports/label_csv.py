"""Labels as CSV: a random sample to fill in, the labels given so far, and their import."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.analysis.label_sample import JudgedItem
from evalkit.analysis.labelling import LabelledRun, save_labels, validate_source
from evalkit.analysis.sources import RunSource
from evalkit.datasets.files import load_rows
from evalkit.reports.files import FilePath, open_report_file
from evalkit.reports.styles import strip_styles
from evalkit.reports.transcript import render_ledger_lines
from evalkit.results.labels import (
    Label,
    LabelSource,
    format_criterion,
    get_sampled_label,
    list_effective_labels,
)
from evalkit.storage.store import DEFAULT_STORE, Store, StorePath

DEFAULT_SAMPLE_SIZE = 50

_MAX_CELL_LENGTH = 16_000  # Excel's limit is 32,767 UTF-16 code units.
_ROW_ID = re.compile(r"run:(.+):([0-9a-f]{16}):(\d{1,18}|none)")
# Where a spreadsheet would start a formula or a number. Some locales split a cell at a semicolon.
_CELL_START = r"""(?:^|(?<=[;\t\r\n]))"""
_NON_TEXT_PREFIX = r"""(?=[ "]*[-=+@'\uff1d\uff0b\uff0d\uff20])"""
_ESCAPE_POSITION = re.compile(rf"{_CELL_START}{_NON_TEXT_PREFIX}|^(?=\d)")
_ESCAPE = re.compile(rf"{_CELL_START}'{_NON_TEXT_PREFIX}|^'(?=\d)")
_LABEL_VALUES = frozendict(
    dict.fromkeys(["passed", "pass", "p", "yes", "y", "true", "1"], "passed")
    | dict.fromkeys(["failed", "fail", "f", "no", "n", "false", "0"], "failed")
)


def _normalize_label(value: object) -> str | None:
    text = "" if value is None else str(value).strip().lower()
    return _LABEL_VALUES.get(text, text) or None


class _LabelRow(BaseModel):
    id: str
    label: Annotated[Literal["passed", "failed"] | None, BeforeValidator(_normalize_label)] = None
    note: str = ""
    source: Literal["person", "model"] | None = None
    labeller: str = ""


class _ExportedRow(NamedTuple):
    item: JudgedItem
    seed: int | None
    label: Label | None


def export_label_sample(
    run: RunSource,
    path: FilePath,
    *,
    size: int = DEFAULT_SAMPLE_SIZE,
    seed: int = 0,
    check: str | None = None,
    store: StorePath = DEFAULT_STORE,
) -> int:
    """Write a random sample of a run's judged checks to a CSV file, without the judge's verdicts.

    Rows that a person has labelled in this sample are omitted, so a larger `size` extends it.

    Args:
        run: A run, the name of a stored one, or the path of a JSON report.
        path: The file to create.
        size: The number of trials of each target.
        seed: The seed of the sample.
        check: The name of the only check to include.
        store: The store's directory.

    Returns:
        The number of rows.

    Raises:
        ConfigError: An argument is invalid, `path` exists, or the run has no judged checks.
    """
    labelled = LabelledRun(run, store, check)
    rows = [
        _ExportedRow(item, seed, None)
        for item in labelled.draw_sample(size, seed).values()
        if get_sampled_label(labelled.find_labels(item), "person", seed) is None
    ]
    return _write_rows(labelled, rows, path)


def export_labels(
    run: RunSource, path: FilePath, *, check: str | None = None, store: StorePath = DEFAULT_STORE
) -> int:
    """Write a run's labels, except superseded ones, to a CSV file that `import_labels` reads.

    Args:
        run: A run, the name of a stored one, or the path of a JSON report.
        path: The file to create.
        check: The name of the only check to include.
        store: The store's directory.

    Returns:
        The number of rows.

    Raises:
        ConfigError: `path` exists, or the run has no judged checks.
    """
    labelled = LabelledRun(run, store, check)
    rows: dict[object, _ExportedRow] = {}
    for item in labelled.items:
        for label in list_effective_labels(labelled.find_labels(item)):
            seed = label.seed if label.is_random_sample else None
            key = labelled.compute_item_key(item, seed), label.source
            rows.setdefault(key, _ExportedRow(item, seed, label))
    return _write_rows(labelled, list(rows.values()), path)


def import_labels(
    path: FilePath,
    *,
    source: LabelSource | None = None,
    labeller: str = "",
    run: RunSource | None = None,
    encoding: str | None = None,
    store: StorePath = DEFAULT_STORE,
) -> list[Label]:
    """Add all the labels in an exported file, or none. Rows with a blank `label` are skipped.

    Args:
        path: The file, as CSV or in another format of `load_rows`, such as `.xlsx`.
        source: `"person"` or `"model"`. It is required unless each row has a source. A label is a
            model's if either this argument or its row says so.
        labeller: The name of the person or model, for the rows that have none.
        run: The run that the rows belong to. By default, the stored run named in each row.
        encoding: The encoding of a file that is not in Unicode.
        store: The store's directory.

    Returns:
        The labels that were added. One that equals the stored label is not added again.

    Raises:
        ConfigError: The file has no labels, or a row is invalid or matches no transcript.
        StoreError: The store cannot be written.
    """
    if source is not None:
        validate_source(source)
    require_type("labeller", labeller, str)
    finder = _ItemFinder(run, store)
    labels: dict[object, Label] = {}
    for row in load_rows(path, _LabelRow, encoding=encoding):
        if row.label is None:
            continue
        row_source = "model" if source == "model" else row.source or source
        if row_source is None:
            raise ConfigError(
                f"{path} does not say who gave its labels. Pass --source person or --source model."
            )
        labelled, item, seed = finder.find_item(row.id)
        name, note = (_ESCAPE.sub("", text) for text in (row.labeller, row.note))
        passed = row.label == "passed"
        label = labelled.create_label(item, passed, row_source, name or labeller, note, seed)
        if labels.setdefault((row.id, row_source), label).passed != passed:
            raise ConfigError(f"{path} labels {row.id} both passed and failed. Delete one row.")
    if not labels:
        raise ConfigError(f"{path} has no labels. Write passed or failed in its `label` column.")
    return save_labels(labels.values(), store)


class _ItemFinder:
    """Resolves row ids, and loads each run once."""

    def __init__(self, run: RunSource | None, store: StorePath) -> None:
        self._run, self._store = run, store
        self._samples: dict[object, tuple[LabelledRun, dict[str, JudgedItem]]] = {}

    def find_item(self, row_id: str) -> tuple[LabelledRun, JudgedItem, int | None]:
        if (match := _ROW_ID.fullmatch(row_id.strip())) is None:
            raise ConfigError(
                f"{format_short_repr(row_id)} is not a row id. Keep the `id` column as exported."
            )
        run_id, key, seed = match[1], match[2], None if match[3] == "none" else int(match[3])
        if (run_id, seed) not in self._samples:
            source = Store(self._store).load(run_id) if self._run is None else self._run
            labelled = LabelledRun(source, self._store)
            items = {labelled.compute_item_key(item, seed): item for item in labelled.items}
            self._samples[run_id, seed] = labelled, items
        labelled, items = self._samples[run_id, seed]
        if key not in items:
            raise ConfigError(
                f"Row {format_short_repr(row_id)} matches no transcript and criterion of run "
                f"{labelled.run.id}. Keep the `id` column as exported, and use the same run."
            )
        return labelled, items[key], seed


def _write_rows(labelled: LabelledRun, rows: Sequence[_ExportedRow], path: FilePath) -> int:
    if os.path.isfile(Path(path).expanduser()):  # noqa: PTH113 - never raises
        raise ConfigError(f"{path} exists, and may hold labels. Delete it, or pass another path.")
    table = [_build_cells(labelled, row) for row in rows]
    header = ["id", "check", "criterion", "label", "note", "source", "labeller", "transcript"]
    width = max(map(len, [header, *table]))
    header += [f"transcript {number}" for number in range(2, width - len(header) + 2)]
    with open_report_file(path) as stream:
        stream.write("\ufeff")  # Without a byte order mark, Excel does not assume UTF-8.
        writer = csv.writer(stream, quoting=csv.QUOTE_ALL)
        for cells in [header, *table]:
            padded = cells + [""] * (width - len(cells))
            writer.writerow([_ESCAPE_POSITION.sub("'", cell) for cell in padded])
    return len(table)


def _build_cells(labelled: LabelledRun, row: _ExportedRow) -> list[str]:
    item, seed, label = row
    key = labelled.compute_item_key(item, seed)
    text = strip_styles("\n".join(render_ledger_lines(item.trial.ledger)))
    answer = [""] * 4
    if label is not None:
        answer = ["passed" if label.passed else "failed", label.note, label.source, label.labeller]
    return [
        f"run:{labelled.run.id}:{key}:{'none' if seed is None else seed}",
        item.check.name,
        format_criterion(item.check),
        *answer,
        *(text[i : i + _MAX_CELL_LENGTH] for i in range(0, len(text), _MAX_CELL_LENGTH)),
    ]
