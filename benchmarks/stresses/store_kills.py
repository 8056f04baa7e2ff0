"""`kill -9` while the store is migrated, and while it writes blobs or labels."""

import csv
import json
import shutil
import signal
import sqlite3
from collections import Counter
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import evalkit as ek
from helpers.cases import ROOT
from stresses.kills import RUN, kill_runs, read_store_after_kill, start_run
from stresses.project import CASES, wait_for_process

_RELEASED_STORE = ROOT / "tests/formats/1/runs.sqlite"
_COPY_COUNT = 800  # The trials exceed SQLite's page cache, so uncommitted pages reach the disk.
_TABLES_BY_FORMAT = {
    1: {"runs", "trials", "verdicts", "sqlite_sequence"},
    2: {"runs", "trials", "verdicts", "sqlite_sequence", "blobs", "run_blobs", "labels"},
}
_COUNT_RELEASED = f"SELECT count(*) FROM trials WHERE key >> 32 <= {_COPY_COUNT + 1}"
_ATTACHING_RUN = ("run", "--target", "evals:attaching_agent")


def migration_kills(project, generator, quick):
    """The first run on a format-1 store is killed, in each of SQLite's two journal modes."""
    path, formats = project.store / "runs.sqlite", Counter()
    for journal_mode in ("WAL", "DELETE"):
        _create_released_store(path, journal_mode)
        expected_runs, [(trial_count,)] = _load_runs(project), _query(project, _COUNT_RELEASED)
        for _ in _kill_writes(project, generator, 2 if quick else 8, *RUN, CASES=5):
            assert _load_runs(project) == expected_runs, "a run of format 1 changed"
            [(version,)] = _query(project, "PRAGMA user_version")
            tables = _query(project, "SELECT name FROM sqlite_master WHERE type = 'table'")
            assert {name for (name,) in tables} == _TABLES_BY_FORMAT[version], tables
            assert _query(project, _COUNT_RELEASED) == [(trial_count,)], "a trial was lost"
            formats[version] += 1
            project.assert_expected_statuses(project.run_to_completion(CASES=5), 5)
            assert _query(project, "PRAGMA user_version") == [(2,)]
            assert _load_runs(project) == expected_runs, "the migration changed a run"
    assert formats[1], "no kill came before the migration ended"
    return (
        f"{formats.total()} kills on {trial_count:,} trials left {formats[1]} stores in format 1 "
        f"and {formats[2]} in format 2; each opened with its runs unchanged, and took a new run"
    )


def blob_kills(project, generator, quick):
    """Runs with attachments are killed at random and within SQLite, and so is `prune`."""
    summary = kill_runs(project, generator, 2 if quick else 9, _ATTACHING_RUN, CASES, _verify_blobs)
    kill_count = 2 if quick else 8
    shutil.rmtree(project.store)
    for _ in _kill_writes(project, generator, kill_count, *_ATTACHING_RUN, CASES=CASES):
        _, resume = read_store_after_kill(project, {})
        if resume:
            _verify_blobs(project)
        project.evalkit(*_ATTACHING_RUN, *resume, exits=(1,))
        project.assert_expected_statuses()
        _verify_blobs(project)
    # The older runs share some of their blobs with the newest, which is kept.
    for case_count in (CASES // 2, CASES // 4):
        project.evalkit(*_ATTACHING_RUN, CASES=case_count, exits=(1,))
    for _ in _kill_writes(project, generator, kill_count, "prune", "--keep", 1):
        _verify_blobs(project)
        project.evalkit("prune", "--keep", 1)
        project.assert_expected_statuses(cases=CASES // 4)
        _verify_blobs(project)
    return (
        f"{summary}; {2 * kill_count} more within SQLite, in a run or in prune; no attachment "
        "lacked its content, and no blob outlived its runs"
    )


def label_kills(project, generator, quick):
    """An import that reverses every earlier label is killed."""
    flags = "--suite", "evals:judged", "--judge", "evals:lenient_judge"
    project.run_to_completion(*flags)
    project.evalkit("label", "--export", "sample.csv", "--sample", CASES)
    command = "label", "--import", "sample.csv", "--source", "person"
    label_count = fill_labels(project.directory / "sample.csv", "passed")
    project.evalkit(*command).assert_prints(f"Added {label_count} labels")
    fill_labels(project.directory / "sample.csv", "failed")
    outcomes = Counter()
    for result in _kill_writes(project, generator, 2 if quick else 16, *command):
        labels = _count_labels(project)
        assert labels in ({"passed": label_count}, {"failed": label_count}), f"a partial {labels}"
        assert "failed" in labels or "Added" not in result.output, "a reported import was lost"
        outcomes.update(labels.keys())
        project.evalkit(*command)
        assert _count_labels(project) == {"failed": label_count}
        assert _query(project, "SELECT count(*) FROM labels") == [(2 * label_count,)]
    assert outcomes["passed"], "no kill came before the import ended"
    return (
        f"{outcomes.total()} kills of an import of {label_count} labels: {outcomes['failed']} "
        f"added all and {outcomes['passed']} none; no label was lost, and a retry added each once"
    )


def fill_labels(path, label):
    """Set the `label` column of every row in an exported sample, and return the row count."""
    rows = [row | {"label": label} for row in _read_csv(path)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return len(rows)


def _kill_writes(project, generator, kill_count, *command, **variables):
    """Yield the results of `kill_count` killed commands, each started on the current store."""
    shutil.copy(Path(__file__).with_name("sqlite_killer.py"), project.directory)
    project.store.mkdir(exist_ok=True)
    snapshot = project.directory / "snapshot"
    shutil.rmtree(snapshot, ignore_errors=True)
    shutil.copytree(project.store, snapshot)

    def run_command(exit_codes, **kill_options):
        shutil.rmtree(project.store)
        shutil.copytree(snapshot, project.store)
        options = {"program": ["sqlite_killer.py"], **variables, **kill_options}
        return wait_for_process(start_run(project, *command, **options), exit_codes)

    run_command((0, 1))
    counts = json.loads((project.directory / "sqlite-counts").read_text())
    for index in range(kill_count):
        kind = "statement" if index % 2 else "block"
        # The first is halfway through the work, so that the quick form always has such a kill.
        fraction = generator.random() if index else 0.5
        delay = generator.choice([0, generator.uniform(0, 0.02)]) if index else 0
        kill_point = f"{kind} {int(fraction * counts[kind])} {delay}"
        yield run_command((-signal.SIGKILL,), KILL_AT=kill_point)


def _query(project, sql):
    """Query a copy of the database, since opening the original would recover it."""
    copy = project.directory / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(project.store, copy)
    with closing(sqlite3.connect(copy / "runs.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return connection.execute(sql).fetchall()


def _create_released_store(path, journal_mode):
    """Write the released sample of format 1, with `_COPY_COUNT` copies of its run."""
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir()
    shutil.copyfile(_RELEASED_STORE, path)
    with closing(sqlite3.connect(path)) as connection:
        columns = [row[1] for row in connection.execute("PRAGMA table_info(trials)")]
        connection.executescript(f"""
            PRAGMA journal_mode = {journal_mode};
            CREATE TEMP TABLE copies AS WITH RECURSIVE numbers(n) AS
                (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < {_COPY_COUNT})
                SELECT n, printf('copy-%04d', n) AS name FROM numbers;
            INSERT INTO runs SELECT n + 1, name, replace(info, id, name), plan FROM runs, copies;
            INSERT INTO trials SELECT key + (n << 32), {", ".join(columns[1:])} FROM trials, copies;
        """)


def _load_runs(project):
    """Return the content of a sample of the copied runs, which includes the first and the last."""
    numbers = [1, *range(40, _COPY_COUNT + 1, 40)]
    runs = [ek.load_run(f"copy-{number:04}", store=project.store) for number in numbers]
    return [(run.info, run.trials, [trial.ledger for trial in run.trials]) for run in runs]


def _verify_blobs(project):
    """Every attachment has its content. Every blob in SQLite belongs to a run that is stored."""
    runs = [ek.load_run(run_id, store=project.store) for run_id in project.list_run_ids()]
    digests = set()
    for trial in (trial for run in runs for trial in run.trials):
        unique, shared = trial.responses[0].attachments
        for attachment in (unique, shared):
            assert sha256(attachment.read_bytes()).hexdigest() == attachment.sha256
            digests.add(attachment.sha256)
    orphans = _query(
        project,
        "SELECT sha256 FROM blobs EXCEPT SELECT sha256 FROM run_blobs JOIN runs ON id = run_id",
    )
    assert not orphans, f"{len(orphans)} blobs belong to no run"
    # An unfinished run may have the blobs of a trial that it did not get to write.
    if not any(run.missing for run in runs):
        unused = {digest for (digest,) in _query(project, "SELECT sha256 FROM blobs")} - digests
        assert not unused, f"{len(unused)} blobs belong to no trial"


def _count_labels(project):
    path = project.directory / "exported.csv"
    path.unlink(missing_ok=True)
    ek.export_labels("latest", path, store=project.store)
    return Counter(row["label"] for row in _read_csv(path))


def _read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
