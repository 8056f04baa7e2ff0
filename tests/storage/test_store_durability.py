"""A store that the agent reads, deletes or overwrites, in a process that may be killed."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.storage.journal import JournalWriter, list_journals
from evalkit.storage.recorder import Recorder
from helpers.cases import make_case, make_suite

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and deletion of open files")

STORE = Path(".evalkit")
CASE_COUNT = 6
# The agent performs ACTION in trial 2, and in trial 4 waits for a line on stdin.
PROGRAM = """
import os, shutil, subprocess, sys
from pathlib import Path
import evalkit as ek
from helpers.cases import make_case, make_suite

def read_files():
    for path in Path(".evalkit").iterdir():
        path.read_bytes()

def fork_child(outlives_parent):
    if not (pid := os.fork()):
        read_files()
        if outlives_parent:
            sys.stdin.readline()
        os._exit(0)
    if not outlives_parent:
        os.waitpid(pid, 0)

async def agent(turn):
    if turn.text == "2":
        ACTION
    if turn.text == "4":
        print("waiting", flush=True)
        sys.stdin.readline()
    return f"ok {turn.text}"

ek.run(make_suite(*(make_case(f"c{n}", prompt=str(n)) for n in range(6))), agent, concurrency=1)
"""
ACTIONS = {
    "read": "read_files()",
    "copy": "shutil.copytree('.evalkit', 'copy')",
    "fork": "fork_child(False)",
    "orphan": "fork_child(True)",
    "delete": "shutil.rmtree('.evalkit')",
    "delete-database": "os.remove('.evalkit/runs.sqlite')",
    "rename": "os.rename('.evalkit', 'moved')",
    "replace": "os.rename('.evalkit', 'moved'); shutil.copytree('moved', '.evalkit')",
    "git-clean": "subprocess.run('git init -q && git clean -fdxq', shell=True, check=True)",
}


def create_suite():
    return make_suite(*(make_case(f"c{n}", prompt=str(n)) for n in range(CASE_COUNT)))


async def echo(turn):
    return f"ok {turn.text}"


def get_texts(run):
    return [trial.responses[0].text for trial in run.trials]


def list_expected_texts(trial_count=CASE_COUNT):
    return [f"ok {n}" for n in range(trial_count)]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_live_run_is_protected_and_its_reported_trials_survive_a_kill(action):
    command = [sys.executable, "-c", PROGRAM.replace("ACTION", ACTIONS[action])]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            assert process.stdout.readline() == b"waiting\n"
            live = ek.load_run()
            assert get_texts(live) == list_expected_texts(4)
            assert ek.list_runs()[0].counts[ek.Status.PASSED] == 4
            assert ek.prune_runs(keep=0) == []
            with pytest.raises(ek.ConfigError, match="still going on"):
                ek.run(create_suite(), echo, resume=True)
            ek.run(create_suite(), echo)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
        assert get_texts(ek.load_run(live.id)) == list_expected_texts(4)
        ek.run(create_suite(), echo)
        assert list_journals(STORE) == []
        assert get_texts(ek.load_run(live.id)) == get_texts(live) == list_expected_texts(4)
        assert live.id in ek.prune_runs(keep=0)


@pytest.mark.parametrize("deleting_case", ["0", "3", "5"])
def test_a_run_is_stored_although_the_agent_deletes_the_store(deleting_case):
    notices, observed_texts = [], []

    class Observer(ek.Observer):
        def notice(self, text):
            notices.append(text)

        def trial_finished(self, trial):
            observed_texts.append(trial.responses[0].text)

    async def agent(turn):
        if turn.text == deleting_case:
            shutil.rmtree(STORE)
        return await echo(turn)

    earlier = ek.run(create_suite(), lambda turn: "ok earlier")
    run = ek.run(create_suite(), agent, concurrency=1, observer=Observer())
    assert ek.load_run() == run
    assert get_texts(ek.load_run()) == get_texts(run) == observed_texts == list_expected_texts()
    assert (STORE / ".gitignore").read_text() == "*\n"
    assert len(notices) == 1 and "was deleted during run" in notices[0]
    with pytest.raises(ek.StoreError, match="no longer"):
        get_texts(earlier)


def test_git_ignores_a_store_that_was_restored_in_the_middle_of_its_deletion():
    async def agent(turn):
        if turn.text == "1":
            list_journals(STORE)[0].path.unlink()
        if turn.text == "2":
            (STORE / ".gitignore").unlink()
        return await echo(turn)

    ek.run(create_suite(), agent, concurrency=1)
    assert (STORE / ".gitignore").read_text() == "*\n"


def test_a_resumed_run_keeps_its_earlier_trials_when_the_store_is_deleted():
    async def agent(turn):
        if turn.text == "4":
            shutil.rmtree(STORE)
        return "wrong" if turn.text == "1" else await echo(turn)

    assert ek.run(create_suite(), agent, concurrency=1, fail_fast=True).missing == 4
    ek.run(create_suite(), agent, concurrency=1, resume=True)
    assert get_texts(ek.load_run()) == ["ok 0", "wrong", *list_expected_texts()[2:]]


def test_concurrent_runs_in_one_process_survive_a_thread_that_reads_every_file():
    is_finished = threading.Event()

    def read_files():
        while not is_finished.is_set():
            for path in STORE.glob("*"):
                with suppress(OSError):
                    path.read_bytes()

    reader = threading.Thread(target=read_files)
    writers = [threading.Thread(target=ek.run, args=(create_suite(), echo)) for _ in range(3)]
    for thread in [reader, *writers]:
        thread.start()
    for thread in writers:
        thread.join()
    is_finished.set()
    reader.join()
    assert [get_texts(ek.load_run(run.id)) for run in ek.list_runs()] == [list_expected_texts()] * 3


def test_a_run_whose_journal_is_overwritten_fails_and_says_so():
    async def agent(turn):
        if turn.text == "3":
            list_journals(STORE)[0].path.write_bytes(b"")
        return await echo(turn)

    with pytest.raises(ek.StoreError, match="not stored completely"):
        ek.run(create_suite(), agent, concurrency=1)
    assert ek.load_run().exit_code != 0


def test_an_interrupted_merge_stores_nothing(monkeypatch):
    shards = [ek.run(create_suite(), echo, shard=f"{n}/2") for n in (1, 2)]
    add = Recorder.add

    def add_until_interrupted(recorder, trials):
        assert len(ek.list_runs()) == 2
        if 3 in trials:
            raise KeyboardInterrupt
        return add(recorder, trials)

    monkeypatch.setattr(Recorder, "add", add_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        ek.merge(shards)
    assert (len(ek.list_runs()), list_journals(STORE)) == (2, [])


@given(st.lists(st.tuples(st.text(), st.none() | st.integers()), min_size=1), st.data())
def test_damage_to_a_journal_loses_only_the_records_that_it_touches(rows, data):
    with tempfile.TemporaryDirectory() as directory:
        writer = JournalWriter(Path(directory), "run")
        offsets = [*writer.append(2, rows), writer.size]
        writer.close()
        content = bytearray(writer.path.read_bytes())
        damaged_index = data.draw(st.integers(0, len(content) - 1))
        content[damaged_index] ^= data.draw(st.integers(1, 255))
        size = data.draw(st.just(len(content)) | st.integers(0, len(content)))
        writer.path.write_bytes(content[:size])
        [journal] = list_journals(Path(directory))
        actual = [row for _, _, row in journal.read_records()]
    assert actual == [
        row
        for row, start, end in zip(rows, offsets, offsets[1:], strict=False)
        if end <= size and not start <= damaged_index < end
    ]


def test_a_deletion_during_the_creation_of_the_directory_is_survived(monkeypatch):
    store, create_directory = Path("store").absolute(), os.mkdir
    store.mkdir()

    def delete_after_collision(path, *args, **kwargs):
        try:
            create_directory(path, *args, **kwargs)
        except FileExistsError:
            if Path(path) == store:
                monkeypatch.setattr(os, "mkdir", create_directory)
                store.rmdir()
            raise

    monkeypatch.setattr(os, "mkdir", delete_after_collision)
    run = ek.run(make_suite(), lambda turn: "ok", store=store)
    assert os.mkdir is create_directory
    assert ek.load_run(run.id, store=store).exit_code == 0
