"""A store that is full, read-only, damaged or shared."""

import shutil
from collections import Counter
from contextlib import contextmanager

from stresses.kills import kill_midway
from stresses.project import (
    CASES,
    drop_privileges,
    get_expected_status,
    get_statuses,
    limit_file_size,
    wait_for_process,
)

RUN = ("run", "--target", "evals:agent")
_PAGE = 16384


def full_disk(project, generator, quick):
    project.evalkit(*RUN, under=limit_file_size(0), exits=(2,)).assert_prints(
        "Cannot use the store"
    )
    earlier = project.run_to_completion()
    assert (project.store / ".gitignore").read_text(), "git would see the transcripts"
    size = (project.store / "runs.sqlite").stat().st_size
    size_limits = [0, *(generator.randrange(40_000, size // 2) for _ in range(1 if quick else 6))]
    resumed = 0
    for size_limit in size_limits:
        full, before = limit_file_size(size_limit), len(project.list_run_ids())
        project.evalkit(*RUN, under=full, exits=(2,)).assert_prints("Cannot use the store", "full")
        _require_readable(project, earlier, limit_file_size(0))
        if len(project.list_run_ids()) > before:
            project.assert_expected_statuses(project.run_to_completion("--resume"))
            resumed += 1
    # The journal fits, and then its import or the checkpoint after it does not.
    for size_limit in [size * 3 // 4, size + 2 * _PAGE]:
        if (
            result := project.evalkit(*RUN, under=limit_file_size(size_limit), exits=(1, 2))
        ).code == 2:
            result.assert_prints("Cannot use the store", "full")
        project.assert_expected_statuses(under=limit_file_size(0))
        # Importing this journal would otherwise use up the next limit before any trial starts.
        project.assert_expected_statuses(project.run_to_completion("--resume"))
    project.evalkit(
        "report", "--html", "r.html", under=limit_file_size(0), exits=(2,)
    ).assert_prints("Cannot write r.html")
    assert not list(project.directory.glob("*.html")), "half a report was left"
    assert resumed, "the disk never filled in the middle of a run"
    project.assert_expected_statuses(earlier)
    return (
        f"{len(size_limits)} runs stopped with a clear message, and the {resumed} begun were "
        "resumed to the right results; show, runs and report worked with no byte free"
    )


def read_only(project, generator, quick):
    earlier = project.run_to_completion()
    with _make_read_only(project.store):
        _require_readable(project, earlier, drop_privileges())
        for command in [RUN, (*RUN, "--resume"), ("prune", "--keep", 0)][: 1 if quick else 3]:
            project.evalkit(*command, under=drop_privileges(), exits=(2,)).assert_prints(
                "can be written"
            )
        project.evalkit(
            *RUN, "--store", ".evalkit/new", under=drop_privileges(), exits=(2,)
        ).assert_prints("Permission denied", "another --store")
    reported = kill_midway(project)
    with _make_read_only(project.store):
        assert get_statuses(project.trials(under=drop_privileges())).keys() >= reported
    project.assert_expected_statuses(earlier)
    return (
        "writes were refused with a clear message and changed no byte; show, runs and report "
        "worked, also on a store that was left by a crash"
    )


def _require_readable(project, run, under):
    project.evalkit("runs", under=under).assert_prints(run)
    project.evalkit("show", run, "n[3]", under=under).assert_prints("wrong 3")
    project.assert_expected_statuses(run, under=under)


@contextmanager
def _make_read_only(directory):
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    for path in [*contents, directory]:
        path.chmod(0o500)
    try:
        yield
    finally:
        for path in [*contents, directory]:
            path.chmod(0o700)
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def damaged_store(project, generator, quick):
    earlier = project.run_to_completion()
    project.run_to_completion()
    file = project.store / "runs.sqlite"
    original = file.read_bytes()
    corruptions = [_overwrite_header, _truncate, _zero_page, _scramble_page, _change_bytes]
    rounds, codes = 3 if quick else 20, Counter()
    for number in range(rounds):
        shutil.rmtree(project.store)
        project.store.mkdir()
        file.write_bytes(damaged := corruptions[number % len(corruptions)](original, generator))
        reads = [("report", earlier, "--json", "r.json"), ("runs",), ("show", earlier, "n")]
        for command in reads[: 1 if quick else 3]:
            result = project.evalkit(*command, exits=(0, 2))
            codes[result.code] += 1
            if result.code:
                result.assert_prints("damaged")
            elif command[0] == "report":
                stored_statuses = get_statuses(project.trials(earlier))
                assert all(
                    status == get_expected_status(n) for n, status in stored_statuses.items()
                )
        assert file.read_bytes() == damaged, "reading changed what might have been rescued"
        if (result := project.evalkit(*RUN, exits=(1, 2))).code == 2:
            result.assert_prints("damaged")
    assert codes[2], "no damage was noticed"
    return (
        f"{rounds} damaged stores; {codes[2]} reads named the damage and {codes[0]} were not "
        "stopped by it; no traceback, no changed verdict, no byte written by a read"
    )


def _overwrite_header(original, generator):
    return generator.randbytes(_PAGE) + original[_PAGE:]


def _truncate(original, generator):
    return original[: generator.randrange(_PAGE, len(original) - _PAGE)]


def _zero_page(original, generator, fill=bytes):
    start = generator.randrange(1, len(original) // _PAGE) * _PAGE
    return original[:start] + fill(_PAGE) + original[start + _PAGE :]


def _scramble_page(original, generator):
    return _zero_page(original, generator, generator.randbytes)


def _change_bytes(original, generator):
    damaged = bytearray(original)
    for _ in range(10):
        damaged[generator.randrange(len(damaged))] = generator.randrange(256)
    return bytes(damaged)


def shared_store(project, generator, quick):
    rounds, cases = (1, CASES) if quick else (4, 1000)
    for _ in range(rounds):
        shutil.rmtree(project.store, ignore_errors=True)
        for process in [project.start(*RUN, CASES=cases) for _ in range(4)]:
            wait_for_process(process, (1,))
        first = project.list_run_ids()
        assert len(first) == 4
        mixed = [
            (project.start(*RUN, CASES=cases), 1),
            (project.start("regrade", first[0], CASES=cases), 1),
            (project.start("prune", "--keep", 3), 0),
            (project.start("report", first[0], "--html", "r.html"), 0),
        ]
        for process, code in mixed:
            wait_for_process(process, (code,))
        stored = project.list_run_ids()
        assert len(set(stored) - set(first)) == 2 and first[0] in stored and first[-1] not in stored
        for run in stored:
            project.assert_expected_statuses(run, cases)
    _resume_four_times_at_once(project)
    return (
        f"{rounds} x (4 runs of {cases:,} on a new store, then run, regrade, prune and report at "
        "once): every trial recorded; 4 resumes of one run at once executed no trial twice"
    )


def _resume_four_times_at_once(project):
    project.run_to_completion("--fail-fast")
    remaining_count = CASES - len(project.trials())
    # Starting workers takes a while, in which another resume can come and go.
    flags = [("--workers", 2), (), (), ()]
    for process in [project.start(*RUN, "--resume", *more, LOGGED=1) for more in flags]:
        if (result := wait_for_process(process, (1, 2))).code == 2:
            result.assert_prints("still going on")
    executed = (project.directory / "executed").read_text().split()
    assert len(executed) == remaining_count, (
        f"{remaining_count} trials were left, and {len(executed)} were executed"
    )
    project.assert_expected_statuses()
