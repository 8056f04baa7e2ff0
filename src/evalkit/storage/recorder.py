"""Writing one run to the store, with its secrets redacted."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, RefusalReason
from evalkit._utils.redaction import Secrets
from evalkit.core.blobs import Blob
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import CheckResult, Refusal, Status
from evalkit.results.run import Run
from evalkit.results.run_info import Plan, RunInfo, Stop
from evalkit.results.trial import Trial
from evalkit.storage import schema
from evalkit.storage.codec import (
    DETAILS_FORM,
    Encoder,
    decode_plan,
    decode_record,
    encode_plan,
    to_json,
)
from evalkit.storage.ledger_reader import LedgerReader
from evalkit.storage.run_writer import RunWriter
from evalkit.storage.store import Store

_MIN_BINARY_SECRET_LENGTH = 6  # A shorter one occurs in compressed data by chance.

type _Checks = tuple[CheckResult, ...]
# A trial, its shared checks, and the JSON of its checks, details and ledger.
type _EncodedTrial = tuple[Trial, _Checks, tuple[str, str, str]]

_MAX_VALUE_BYTES = 900_000_000  # SQLite rejects a row of a billion bytes.
# `attrs.evolve` is several times slower. These are the fields between `checks` and the ledger.
_get_trailing_fields = attrgetter(*[field.name for field in attrs.fields(Trial)[5:-2]])


class Recorder:
    """Adds the run to the store if it is new. Several processes may record one run.

    With `atomic=True`, the store has no part of the run until `finish`.
    """

    def __init__(
        self, store: Store, info: RunInfo, plan: Plan, secrets: Secrets, *, atomic: bool = False
    ) -> None:
        info = attrs.evolve(info, judge=secrets.scrub(info.judge))
        self.store, self.info, self.plan, self.secrets = store, info, plan, secrets
        self.trials: dict[int, Trial] = {}
        _reject_secrets_in_keys(plan, secrets)
        data = encode_plan(plan)
        shared, data["shared"] = data["shared"], secrets.scrub(data["shared"])
        self._is_plan_redacted = shared != data["shared"]
        if self._is_plan_redacted:  # Reports and observers read the plan from memory.
            self.plan = decode_plan(data, info)
        self.writer = store.open_writer(info.id)
        self._ledgers = LedgerReader(store.database, info.id, self.writer)
        self._blobs = _BlobRecorder(self.writer, self._ledgers, secrets)
        self._encoder = encoder = Encoder(self._blobs.store)
        self._verdicts: dict[str, str] = {}
        self._pending_plan_json = to_json(data) if atomic else None
        if not atomic:
            self.writer.add_run((info.id, schema.encode_info(info), to_json(data)))

        # Most trials have equal checks, and then share one tuple and one encoding.
        @lru_cache(maxsize=1024)
        def encode_checks(checks: _Checks) -> tuple[_Checks, str]:
            return checks, to_json(encoder.encode(checks))

        self._encode_checks, self._last_checks = encode_checks, encode_checks(())

    def resume(self, stored_run: Run) -> None:
        """Continue `stored_run`, which is this run as it was loaded."""
        self.trials.update(stored_run.trials_by_index)
        self.writer.copy_stored_rows()
        self.store.update_run(self.info)

    def add(self, trials: Mapping[int, Trial]) -> list[Trial]:
        """Store trials, keyed by index, with one write.

        Returns:
            The trials as stored: redacted, and with their ledgers on disk.
        """
        encoded_trials = [self._encode_redacted_trial(trial) for trial in trials.values()]
        rows, stored_trials = [], []
        for index, (trial, checks, texts) in zip(trials, encoded_trials, strict=True):
            rows.append(schema.encode_trial_row(index, trial, *texts))
            case = self.plan.get_coordinates(index)[0] if self._is_plan_redacted else trial.case
            fields: tuple[Any, ...] = (
                case,
                trial.target,
                trial.repeat,
                trial.status,
                checks,
                *_get_trailing_fields(trial),
                self._ledgers,
                index,
            )
            stored_trials.append(Trial(*fields))
        self.writer.add_rows(schema.TRIAL, rows)
        self.trials.update(zip(trials, stored_trials, strict=True))
        return stored_trials

    def finish(self, stop: Stop | None = None) -> Run:
        """Move the run from its journal into the database, and return it."""
        # A target's settings may hold a secret that became known during the run.
        stop, target_infos = self.secrets.scrub((stop, self.info.target_infos))
        self.info = attrs.evolve(
            self.info, finished=time.time(), stop=stop, target_infos=target_infos
        )
        if (plan_json := self._pending_plan_json) is not None:
            self.writer.add_run((self.info.id, schema.encode_info(self.info), plan_json))
        self.writer.commit(self.info)
        return self.store.attach_labels(Run(self.info, self.plan, self.trials))

    def get_verdict(self, key: str) -> str | None:
        return self._verdicts.get(key) or self.store.get_verdict(key)

    def cache_verdict(self, key: str, verdict: str) -> None:
        self._verdicts[key] = self.secrets.redact(verdict)
        self.writer.add_rows(schema.VERDICT, [(key, to_json(self._verdicts[key]))])

    def _encode_trial(self, trial: Trial) -> _EncodedTrial:
        try:
            ledger_json = to_json(self._encoder.encode(trial.ledger))
            _validate_size("its JSON", len(ledger_json))
        except (ValueError, TypeError) as error:
            return self._encode_trial(_create_unstorable_trial(trial, error))
        if trial.checks != self._last_checks[0]:  # Comparing is faster than hashing.
            self._last_checks = self._encode_checks(trial.checks)
        checks, checks_json = self._last_checks
        details = self._encoder.encode_details(trial)
        return trial, checks, (checks_json, to_json(details) if details else "", ledger_json)

    def _encode_redacted_trial(self, trial: Trial) -> _EncodedTrial:
        redaction_count = self._blobs.redaction_count
        trial, checks, texts = self._encode_trial(trial)
        is_blob_redacted = self._blobs.redaction_count != redaction_count
        if is_blob_redacted or self.secrets.is_present_in("".join(texts)):
            return self._encode_trial(self._redact_trial(trial, is_blob_redacted))
        return trial, checks, texts

    def _redact_trial(self, trial: Trial, is_blob_redacted: bool) -> Trial:
        """Decoding first converts the user's objects to JSON data, which `scrub` can walk."""
        decode = partial(decode_record, strict=False, open_blob=self._ledgers.open_blob)
        original = decode(Ledger, self._encoder.encode(trial.ledger))
        ledger = self.secrets.scrub(original)
        if is_blob_redacted or (ledger.entries, ledger.events) != (
            original.entries,
            original.events,
        ):
            ledger = attrs.evolve(ledger, redacted=True)
        details = self.secrets.scrub(decode(DETAILS_FORM, self._encoder.encode_details(trial)))
        return attrs.evolve(
            trial, checks=self.secrets.scrub(trial.checks), ledger=ledger, **details
        )


class _BlobRecorder:
    """Writes each blob to the journal once, before the first trial that refers to it."""

    def __init__(self, writer: RunWriter, reader: LedgerReader, secrets: Secrets) -> None:
        self._writer, self._reader, self._secrets = writer, reader, secrets
        self._stored_blobs: dict[str, Blob] = {}
        self._secret_values = secrets.values
        self.redaction_count = 0

    def store(self, blob: Blob) -> Blob:
        """Return `blob` as stored, which has another digest if its text held a secret."""
        if self._secret_values != self._secrets.values:  # Earlier blobs may hold the new secret.
            self._secret_values, self._stored_blobs = self._secrets.values, {}
        if (stored_blob := self._stored_blobs.get(blob.sha256)) is None:
            _validate_size("a blob", blob.size)
            content = self._redact_content(blob.read_bytes())
            sha256 = Blob.from_bytes(content).sha256
            if sha256 not in self._stored_blobs:
                self._writer.add_rows(schema.BLOB, [(sha256, content)])
            stored_blob = self._reader.open_blob(sha256, len(content))
            self._stored_blobs[blob.sha256] = self._stored_blobs[sha256] = stored_blob
        self.redaction_count += stored_blob != blob
        return stored_blob

    def _redact_content(self, content: bytes) -> bytes:
        with suppress(UnicodeDecodeError):
            return self._secrets.redact(content.decode()).encode()
        # Other content keeps its length, since binary formats contain offsets.
        redacted = bytearray(content)
        for occurrence in self._secrets.find(content.decode("latin-1")):
            if (length := occurrence.end - occurrence.start) >= _MIN_BINARY_SECRET_LENGTH:
                redacted[occurrence.start : occurrence.end] = b"*" * length
        return bytes(redacted)


def record_complete_run(
    store: Store, info: RunInfo, plan: Plan, trials: Mapping[int, Trial], stop: Stop | None
) -> Run:
    """Store a run atomically. `trials` are keyed by index, and are already redacted."""
    recorder = Recorder(store, info, plan, Secrets(), atomic=True)
    try:
        for index in sorted(trials):
            recorder.add({index: trials[index]})
    except BaseException:
        recorder.writer.discard()
        raise
    return recorder.finish(stop)


def _reject_secrets_in_keys(plan: Plan, secrets: Secrets) -> None:
    """A redacted key would no longer match the row's trials in earlier runs."""
    for case in plan.cases:
        if (row := case.id.row) and (key := secrets.redact(row)) != row:
            raise ConfigError(
                f"The key of {case.id.name}[{key}] contains a secret, and keys are stored and "
                "displayed unredacted. Pass the table a key= that contains none."
            )


def _validate_size(subject: str, byte_count: int) -> None:
    if byte_count > _MAX_VALUE_BYTES:
        raise ValueError(f"{subject} is over {_MAX_VALUE_BYTES:,} bytes")


def _create_unstorable_trial(trial: Trial, error: Exception) -> Trial:
    refusal = Refusal(RefusalReason.AGENT_FAILED, f"the transcript cannot be stored: {error}")
    return attrs.evolve(
        trial, status=Status.ERRORED, checks=(), refusal=refusal, ledger=Ledger(failure=refusal)
    )
