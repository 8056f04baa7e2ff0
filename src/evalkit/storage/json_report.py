"""The JSON report: its layout, its writer and its reader. Each case and trial is one line."""

import io
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NotRequired, TextIO

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr
from evalkit.core.blobs import Blob
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Grade, Outcome, Status
from evalkit.core.replies import UNKNOWN_USAGE
from evalkit.results.labels import JudgedCheckRate
from evalkit.results.run import Run
from evalkit.results.run_info import Plan, RunInfo
from evalkit.results.trial import CaseRecord, Trial
from evalkit.storage.codec import (
    CASE_FORM,
    Data,
    Encoder,
    build_json_schema,
    construct_case,
    decode_record,
    encode_record,
)
from evalkit.storage.validation import Form
lazy from evalkit._utils.json_scanner import JsonScanner, ScannedValue

FORMAT = "evalkit-report"
FORMAT_VERSION = 2

_MAX_IN_MEMORY_BYTES = 4_000_000
_IDENTITY_KEYS = ("case_id", "grader_id", "episode_fingerprint", "grader_fingerprint")
# ASCII only, so that a lone surrogate in a reply can be written.
_to_strict_json = json.JSONEncoder(check_circular=False, allow_nan=False).encode


@frozen
class _Header:
    """A run, as `evalkit report --json` writes it.

    `baseline` holds the comparison and the command's exit code, under `--baseline`. `blobs` has
    the content of every blob that a trial refers to. Version 2 only adds keys to version 1.
    """

    format: Literal["evalkit-report"]
    format_version: Literal[1, 2]
    run: RunInfo
    summary: dict[str, Any]
    baseline: dict[str, Any] | None


# A case also has its key, and the targets on which the run planned it.
_CASE: Any = Form(CASE_FORM, dict, "Case", key=str, targets=tuple[str, ...])
# A trial names its case by key, and repeats the case's identity. Its ledger may be omitted.
_TRIAL: Any = Form(
    Trial, case=str, **dict.fromkeys(_IDENTITY_KEYS, str), ledger=Ledger | None, key=None
)


def build_schema(summary_class: type) -> dict[str, Any]:
    """Return the report's JSON Schema, given the record class of its summary."""
    lists = {"cases": list[_CASE], "trials": list[_TRIAL], "blobs": NotRequired[list[Blob]]}
    return build_json_schema(Form(_Header, dict, "Report", summary=summary_class, **lists))


def write_json_report(run: Run, stream: TextIO, summary: object, baseline: Data | None) -> None:
    """Write `run`, with its `summary` record and its comparison with a `baseline`."""
    blobs: dict[str, Blob] = {}
    encoder = Encoder(lambda blob: blobs.setdefault(blob.sha256, blob), include_defaults=True)
    header = _Header("evalkit-report", 2, run.info, encoder.encode(summary), baseline)
    stream.write(json.dumps(encoder.encode(header), indent=2).removesuffix("\n}"))
    _write_list(stream, "cases", _encode_cases(run.plan, encoder))
    _write_list(stream, "trials", _encode_trials(run, encoder))
    _write_list(stream, "blobs", map(encode_record, blobs.values()))
    stream.write("\n}\n")


def _write_list(stream: TextIO, key: str, items: Iterable[Data]) -> None:
    stream.write(f',\n  "{key}": [')
    separator = ""
    for item in items:
        try:
            text = _to_strict_json(item)
        except ValueError:
            # JSON has no NaN or Infinity, so a tool's is written as a string.
            lossy_item = json.loads(json.dumps(item), parse_constant=str)
            if lossy_item.get("ledger"):
                lossy_item["ledger"]["redacted"] = True  # A regrade would not see a number.
            text = _to_strict_json(lossy_item)
        stream.write(f"{separator}\n    {text}")
        separator = ","
    stream.write("\n  ]")


def _encode_cases(plan: Plan, encoder: Encoder) -> Iterator[Data]:
    planned_pairs = plan.pairs if plan.only is None else set(plan.only)
    for index, case in enumerate(plan.cases):
        pairs = enumerate(plan.targets, index * len(plan.targets))
        targets = [target for pair, target in pairs if pair in planned_pairs]
        yield {"key": case.id.key, **encoder.encode(case), "targets": targets}


def _encode_trials(run: Run, encoder: Encoder) -> Iterator[Data]:
    encode_checks = lru_cache(maxsize=256)(encoder.encode)
    for trial in run.trials:
        yield {
            "case": trial.case.id.key,
            **dict(zip(_IDENTITY_KEYS, _get_identity(trial.case), strict=True)),
            **encoder.encode_fields(trial, ("case", "checks", "ledger", "key")),
            "checks": encode_checks(trial.checks),
            "ledger": encoder.encode(trial.ledger) if run.info.transcripts else None,
        }


def _get_identity(case: CaseRecord) -> tuple[str, ...]:
    return str(case.id), str(case.grader_id), case.episode_fingerprint, case.grader_fingerprint


def load_report(path: str | os.PathLike[str]) -> Run:
    """Read a JSON report. Its transcripts stay in a temporary file until they are accessed.

    Args:
        path: A file that `evalkit report --json` or `write_report` wrote.

    Returns:
        The run that the report describes.

    Raises:
        ConfigError: If the file is unreadable, damaged, inconsistent or of a newer format version.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            return _ReportReader().read_run(JsonScanner(io.TextIOWrapper(file, encoding)))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except _NewerVersionError as error:
        raise ConfigError(
            f"{path} has format version {error}, and this evalkit reads up to {FORMAT_VERSION}. "
            "Upgrade evalkit."
        ) from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise ConfigError(
            f"{path} is not a valid evalkit report: {cause.rstrip('.')}. "
            "Write it again with `evalkit report RUN --json FILE`."
        ) from None


class _NewerVersionError(Exception):
    pass


class _Spool:
    """A temporary copy of a report's trials and blobs, since the report may be overwritten."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._offsets = [0]
        self.blob_keys: dict[str, int] = {}
        self.referenced_digests: set[str] = set()
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> int:
        """Store `content`, and return its key."""
        self._offsets.append(self._offsets[-1] + self._file.write(content))
        return len(self._offsets) - 2

    def read_ledger(self, key: int) -> Ledger:
        data = json.loads(self._read(key))["ledger"]
        return decode_record(Ledger, data, open_blob=self.open_blob)

    def open_blob(self, sha256: str, size: int) -> Blob:
        self.referenced_digests.add(sha256)
        return Blob(sha256, size, lambda digest: self._read(self.blob_keys[digest]))

    def _read(self, key: int) -> bytes:
        start, end = self._offsets[key : key + 2]
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)


class _ReportReader:
    """Accepts the keys of a report in any order, since tools such as jq may sort them."""

    def __init__(self) -> None:
        self._cases: list[CaseRecord] = []
        self._planned_targets: list[tuple[str, ...]] = []
        self._trials: list[tuple[str, int, Data]] = []
        self._spool = _Spool()
        # Most cases and trials have equal parts, which then share one object.
        self._intern: Callable[[Any], Any] = lru_cache(maxsize=4096, typed=True)(lambda part: part)
        self._first_error: ValueError | None = None

    def read_run(self, scanner: JsonScanner) -> Run:
        handlers = {"cases": self._add_case, "trials": self._add_trial, "blobs": self._add_blob}
        header_data: Data = {}
        for key in scanner.iterate_keys():
            if add_item := handlers.pop(key, None):
                self._read_list(scanner, key, add_item)
            else:
                header_data[key] = value = scanner.read_value().value
                if key == "format_version" and type(value) is int and value > FORMAT_VERSION:
                    raise _NewerVersionError(value)
        if header_data.get("format") != FORMAT:
            raise ValueError(f'it does not say "format": "{FORMAT}"')
        if self._first_error:
            raise self._first_error
        if missing_keys := [key for key in handlers if key != "blobs"]:
            raise ValueError(f"it has no {' or '.join(missing_keys)}")
        header = decode_record(_Header, header_data)
        if missing_digests := self._spool.referenced_digests - self._spool.blob_keys.keys():
            raise ValueError(f"blobs has no entry for {format_short_repr(min(missing_digests))}")
        plan = self._build_plan(header.run)
        rates = decode_record(
            tuple[JudgedCheckRate, ...],
            header.summary.get("judged_checks", []),
            root="summary.judged_checks",
        )
        run = Run(header.run, plan, self._build_trials(header.run, plan), reported_rates=rates)
        if any(header.summary.get(status) != count for status, count in run.counts.items()):
            raise ValueError(f"its summary does not agree with its trials ({run.summary})")
        return run

    def _read_list(
        self, scanner: JsonScanner, key: str, add_item: Callable[[ScannedValue, str], None]
    ) -> None:
        """Defer the first error: a newer `format_version`, further on, may explain it."""
        for index, item in enumerate(scanner.iterate_items()):
            if self._first_error is None:
                try:
                    add_item(item, f"{key}[{index}]")
                except ValueError as error:
                    self._first_error = error

    def _add_case(self, item: ScannedValue, path: str) -> None:
        fields = decode_record(_CASE, item.value, root=path)
        key, targets = fields.pop("key"), fields.pop("targets")
        try:
            case = construct_case(**{name: self._intern(part) for name, part in fields.items()})
        except ConfigError as error:
            raise ValueError(f"{path}: {error}") from None
        if case.id.key != key:
            raise ValueError(f"{path}: its key should be {case.id.key!r}")
        self._cases.append(case)
        self._planned_targets.append(self._intern(targets))

    def _add_trial(self, item: ScannedValue, path: str) -> None:
        fields = decode_record(_TRIAL, item.value, open_blob=self._spool.open_blob, root=path)
        fields["checks"] = checks = self._intern(fields.get("checks", ()))
        if fields["status"] is Status.PASSED and Grade(checks).outcome is not Outcome.PASSED:
            raise ValueError(f"{path}: it is marked passed, but its checks did not pass")
        if fields.get("usage") == UNKNOWN_USAGE:
            del fields["usage"]
        if fields.pop("ledger") is not None:
            fields |= {"ledger": self._spool, "key": self._spool.append(item.text.encode())}
        identity_hash = hash(tuple([fields.pop(key) for key in _IDENTITY_KEYS]))
        self._trials.append((fields.pop("case"), identity_hash, fields))

    def _add_blob(self, item: ScannedValue, path: str) -> None:
        blob = decode_record(Blob, item.value, root=path)
        self._spool.blob_keys[blob.sha256] = self._spool.append(blob.read_bytes())

    def _build_plan(self, info: RunInfo) -> Plan:
        is_planned = [name in names for names in self._planned_targets for name in info.targets]
        pairs = None if all(is_planned) else tuple(compress(range(len(is_planned)), is_planned))
        plan = Plan(tuple(self._cases), info.targets, info.repeats, pairs)
        if len(plan) != info.planned:
            raise ValueError(
                f"run.planned is {info.planned}, but its cases make {len(plan)} trials"
            )
        return plan

    def _build_trials(self, info: RunInfo, plan: Plan) -> dict[int, Trial]:
        case_indexes = {case.id.key: index for index, case in enumerate(plan.cases)}
        target_indexes = {name: index for index, name in enumerate(info.targets)}
        if (len(case_indexes), len(target_indexes)) != (len(plan.cases), len(info.targets)):
            raise ValueError("it lists a case or a target twice")
        trials: dict[int, Trial] = {}
        for item_index, (key, identity_hash, fields) in enumerate(self._trials):
            case_index, target, repeat = case_indexes.get(key), fields["target"], fields["repeat"]
            path = f"trials[{item_index}]"
            if (
                case_index is None
                or target not in target_indexes
                or target not in self._planned_targets[case_index]
                or repeat >= info.repeats
            ):
                raise ValueError(
                    f"{path}, of {format_short_repr(key)}, is not one that was planned"
                )
            if identity_hash != hash(_get_identity(plan.cases[case_index])):
                raise ValueError(f"{path} and its case differ in an id or a fingerprint")
            if info.transcripts and "ledger" not in fields:
                raise ValueError(f"{path} has no ledger, though run.transcripts is true")
            index = (
                case_index * len(info.targets) + target_indexes[target]
            ) * info.repeats + repeat
            if index in trials:
                raise ValueError(f"{path}, of {format_short_repr(key)}, is listed twice")
            trials[index] = Trial(plan.cases[case_index], **fields)
        return trials
