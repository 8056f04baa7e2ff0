"""Blobs, events, labels and checksums, and the migration from format 1."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from evalkit._utils.redaction import Secrets
from evalkit.core.blobs import Blob
from evalkit.core.events import EVENT_CLASSES, Event
from evalkit.results.labels import Label
from evalkit.storage.label_index import compute_transcript_digest
from evalkit.storage.labels import append_labels, list_labels
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import Store
from helpers.cases import ROOT, make_suite

DATABASE = Path(".evalkit/runs.sqlite")
FORMAT_1 = ROOT / "tests/formats/1"


def execute_sql(statement):
    with closing(sqlite3.connect(DATABASE, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


@pytest.fixture
def record_blobs():
    """Return a function that starts a run in which each trial has an event with a blob."""

    @attrs.frozen
    class FileEvent(Event):
        tag = "test_file"
        content: Blob

    def record(*contents, secrets=()):
        run = ek.run(make_suite(), lambda turn: "ok", repeats=len(contents), store=None)
        recorder = Recorder(Store(), run.info, run.plan, Secrets(secrets))
        for index, (trial, content) in enumerate(zip(run.trials, contents, strict=True)):
            ledger = attrs.evolve(trial.ledger, events=(FileEvent(1, Blob.from_bytes(content)),))
            recorder.add({index: attrs.evolve(trial, ledger=ledger)})
        return recorder

    yield record
    del EVENT_CLASSES[FileEvent.tag]


def read_blobs(run):
    return [trial.ledger.events[0].content.read_bytes() for trial in run.trials]


def test_a_blob_is_stored_once_and_deleted_with_its_last_run(record_blobs):
    recorder = record_blobs(b"first only", b"\xffshared", b"\xffshared")
    assert read_blobs(ek.load_run()) == [b"first only", b"\xffshared", b"\xffshared"]
    recorder.finish()
    second = record_blobs(b"\xffshared").finish()
    assert execute_sql("SELECT count(*) FROM blobs") == [(2,)]
    ek.prune_runs(keep=1)
    assert read_blobs(second) == [b"\xffshared"]
    assert b"first only" not in DATABASE.read_bytes()


def test_blobs_are_carried_by_a_report_a_regrade_and_a_merge(record_blobs):
    ek.write_report(record_blobs(b"a", b"b", b"a").finish(), "run.json")
    shutil.rmtree(".evalkit")
    reported = ek.load_report("run.json")
    ek.regrade(reported, make_suite(), store="regraded")
    ek.merge(
        [attrs.evolve(reported, info=attrs.evolve(reported.info, shard=(1, 1)))], store="merged"
    )
    for run in (reported, ek.load_run(store="regraded"), ek.load_run(store="merged")):
        assert read_blobs(run) == [b"a", b"b", b"a"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda blobs: blobs.clear(), "blobs has no entry"),
        (lambda blobs: blobs[0].update(base64="AA=="), "does not match sha256"),
    ],
)
def test_a_report_with_a_missing_or_changed_blob_is_refused(record_blobs, edit, message):
    ek.write_report(record_blobs(b"a").finish(), "run.json")
    data = json.loads(Path("run.json").read_text())
    edit(data["blobs"])
    Path("run.json").write_text(json.dumps(data))
    with pytest.raises(ek.ConfigError, match=message):
        ek.load_report("run.json")


def test_a_secret_in_a_blob_is_redacted(record_blobs):
    run = record_blobs(*[b"key=hunter2-secret"] * 2, b"safe", secrets=["hunter2-secret"]).finish()
    assert read_blobs(run) == [b"key=[redacted]", b"key=[redacted]", b"safe"]
    assert [trial.ledger.redacted for trial in run.trials] == [True, True, False]
    assert b"hunter2" not in DATABASE.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE trials SET status = 'failed'",
        "UPDATE trials SET seconds = 99",
        """UPDATE trials SET ledger = replace(ledger, '"ok"', '"no"')""",
        "UPDATE blobs SET content = x'00'",
    ],
)
def test_a_changed_value_is_detected(record_blobs, damage):
    record_blobs(b"a").finish()
    execute_sql(damage)
    with pytest.raises(ek.StoreError, match="damaged"):
        read_blobs(ek.load_run())


def test_labels_accumulate_and_survive_a_regrade_and_a_prune():
    digest = compute_transcript_digest(ek.run(make_suite(), lambda turn: "ok").trials[0].ledger)
    labels = [
        Label(digest, "Kind.", True, "person", "\ud800", is_random_sample=True),
        Label(digest, "Kind.", False, "person"),
        Label(digest, "Brief.", True, "model"),
        Label("other", "Kind.", True, "person"),
    ]
    append_labels(Store(), labels)
    assert compute_transcript_digest(ek.regrade("latest", make_suite()).trials[0].ledger) == digest
    assert (
        compute_transcript_digest(ek.run(make_suite(), lambda turn: "no").trials[0].ledger)
        != digest
    )
    ek.prune_runs(keep=0)
    assert list_labels(Store()) == labels
    assert list_labels(Store(), transcript_digest=digest, criterion="Kind.") == labels[:2]


def copy_format_1_store():
    shutil.rmtree(DATABASE.parent, ignore_errors=True)
    DATABASE.parent.mkdir()
    shutil.copyfile(FORMAT_1 / "runs.sqlite", DATABASE)


def assert_sample_is_intact():
    expected = ek.load_report(FORMAT_1 / "report.json")
    run = ek.load_run(expected.id)
    assert run.trials == expected.trials
    assert [t.ledger for t in run.trials] == [t.ledger for t in expected.trials]


def test_reading_a_format_1_store_writes_nothing_and_writing_migrates_it():
    copy_format_1_store()
    assert_sample_is_intact()
    assert list_labels(Store()) == []
    assert list(DATABASE.parent.iterdir()) == [DATABASE]
    assert DATABASE.read_bytes() == (FORMAT_1 / "runs.sqlite").read_bytes()
    ek.run(make_suite(), lambda turn: "ok")
    assert execute_sql("PRAGMA user_version") == [(2,)]
    assert_sample_is_intact()


def test_a_damaged_trial_does_not_prevent_the_migration():
    copy_format_1_store()
    execute_sql("UPDATE trials SET ledger = CAST(x'ff' AS TEXT), started = 'x' WHERE key % 2")
    assert ek.run(make_suite(), lambda turn: "ok") == ek.load_run()


KILL_AT_STATEMENT = """
import os, signal, sqlite3, sys
from evalkit.storage.store import Store

connect = sqlite3.connect

def kill_at_statement(statement):
    if statement.strip().startswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # Uncommitted pages then reach the disk.
    connection.set_trace_callback(kill_at_statement)
    return connection

sqlite3.connect = connect_with_trace
with Store().database.write():
    pass
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("statement", ["INSERT INTO", "DROP TABLE", "COMMIT"])
def test_a_killed_migration_leaves_format_1(statement):
    copy_format_1_store()
    process = subprocess.run([sys.executable, "-c", KILL_AT_STATEMENT, statement])
    assert process.returncode == -signal.SIGKILL
    assert_sample_is_intact()
    assert execute_sql("PRAGMA user_version") == [(1,)]
    ek.run(make_suite(), lambda turn: "ok")
    assert_sample_is_intact()
