"""A store on a bad disk, or shared with other commands. `make stress` goes further."""

import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.runner import resumption
from evalkit.storage import schema
from evalkit.storage.store import Store
from helpers.cases import make_suite

STORE = Path(".evalkit")
READ_THEN_WRITE = """
import evalkit as ek
print(ek.load_run().trials[0].responses[0].text)
try:
    ek.prune_runs(keep=0)
except ek.StoreError as error:
    print(error)
"""


async def reply_ok(turn):
    return "ok"


def create_store(crashed):
    """After a crash, the store is readable only with its write-ahead log."""
    ek.run(make_suite(), reply_ok, store="live")
    if crashed:
        # An open connection keeps the log from being checkpointed.
        with closing(sqlite3.connect("live/runs.sqlite", isolation_level=None)) as database:
            database.executescript("PRAGMA user_version = 0; PRAGMA wal_checkpoint(TRUNCATE);")
            database.execute("PRAGMA user_version = 2")
            shutil.copytree("live", STORE)
    else:
        shutil.copytree("live", STORE)
    assert (STORE / "runs.sqlite-wal").exists() == crashed


def read_then_write(*wrapper):
    if wrapper and not shutil.which(wrapper[0]):
        pytest.skip(f"needs {wrapper[0]}")
    command = [*wrapper, sys.executable, "-B", "-c", READ_THEN_WRITE]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("COVERAGE")
    }
    return subprocess.check_output(command, text=True, env=environment)


@pytest.mark.parametrize("crashed", [False, True])
def test_a_store_on_a_full_disk_can_be_read(crashed):
    create_store(crashed)
    output = read_then_write("prlimit", "--fsize=0")
    assert output.startswith("ok\n") and "full" in output
    assert ek.load_run().exit_code == 0


def test_a_store_whose_creation_was_interrupted_is_still_ignored_by_git():
    STORE.mkdir()
    (STORE / ".gitignore").touch()
    ek.run(make_suite(), reply_ok)
    assert (STORE / ".gitignore").read_text() == "*\n"


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("crashed", [False, True])
def test_a_read_only_store_can_be_read(crashed):
    create_store(crashed)
    for path in [*STORE.iterdir(), STORE]:
        path.chmod(0o500)
    # Root ignores file modes unless it gives up its capabilities.
    output = read_then_write(*(["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []))
    assert output.startswith("ok\n") and "can be written" in output


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE trials SET checks = CAST(x'ff' AS TEXT) || 'private words'",
        "ALTER TABLE trials RENAME TO trails",
    ],
)
def test_damage_is_not_blamed_on_permissions(damage):
    ek.run(make_suite(), reply_ok)
    with closing(sqlite3.connect(STORE / "runs.sqlite", isolation_level=None)) as database:
        database.execute(damage)
    with pytest.raises(ek.StoreError, match="damaged") as raised:
        ek.load_run()
    assert "private words" not in str(raised.value)


@pytest.mark.parametrize("read", [lambda: ek.load_run(), lambda: ek.list_runs()[0]])
def test_a_run_that_is_pruned_while_it_is_read_is_read_completely(read, monkeypatch):
    ek.run(make_suite(), reply_ok)
    find_key_range = schema.find_key_range
    pruning = threading.Thread(target=ek.prune_runs, kwargs={"keep": 0})

    def start_pruning(*arguments):
        monkeypatch.setattr(schema, "find_key_range", find_key_range)
        pruning.start()
        pruning.join(0.1)
        return find_key_range(*arguments)

    monkeypatch.setattr(schema, "find_key_range", start_pruning)
    assert read().summary == "1 of 1 passed"
    pruning.join()
    assert ek.list_runs() == []


def test_a_resume_locks_the_run_from_the_moment_it_reads_it(monkeypatch):
    ek.run(make_suite(), reply_ok)
    plan_resume, refused = resumption.plan_resume, []

    def attempt_second_lock(run, *rest):
        with pytest.raises(ek.ConfigError, match="still going on"), Store().lock_run(run.id):
            pass
        refused.append(run.id)
        return plan_resume(run, *rest)

    monkeypatch.setattr(resumption, "plan_resume", attempt_second_lock)
    assert [ek.run(make_suite(), reply_ok, resume=True).id] == refused


def test_a_write_that_was_killed_in_a_store_without_a_write_ahead_log_is_rolled_back():
    run = ek.run(make_suite(), lambda turn: "ok" + "." * 100_000, repeats=10)
    with closing(sqlite3.connect(".evalkit/runs.sqlite")) as connection:
        # A store restored from a dump has this mode. The small cache spills uncommitted pages.
        connection.executescript("PRAGMA journal_mode = DELETE; PRAGMA cache_size = 1")
        connection.execute("UPDATE trials SET ledger = replace(ledger, '.', '!')")
        shutil.copytree(".evalkit", "killed")
    recovered = ek.load_run(store="killed")
    assert [trial.ledger for trial in recovered.trials] == [trial.ledger for trial in run.trials]
