"""`kill -9` of a run whose trials have temporary directories and child processes."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from stresses.kills import IN_FLIGHT, kill_runs, read_log, start_run, wait_until
from stresses.project import wait_for_process

_CASE_COUNT = 40
_RUN = ("run", "--suite", "environment_evals:suite", "--target")
_STALL_CONCURRENCY = 2


def environment_kills(project, generator, quick):
    shutil.copy(Path(__file__).with_name("environment_evals.py"), project.directory)
    (workspace := project.directory / "workspace").mkdir()
    (workspace / "answers").write_text("")
    directory_counts = []

    def verify_directories(_project):
        assert [path.read_text() for path in workspace.iterdir()] == [""], "the original changed"
        directory_counts.append(_remove_temporary_directories(project))

    command = (*_RUN, "environment_evals:command")
    summary = kill_runs(
        project, generator, 2 if quick else 15, command, _CASE_COUNT, verify_directories
    )
    assert not directory_counts[-1], "a finished run left a temporary directory"
    # A trial has one directory for its environment, and one for its command's HOME.
    assert max(directory_counts) <= 2 * IN_FLIGHT, directory_counts
    stalls = [(part, ()) for part in ("agent", "check")]
    if not quick:
        stalls += [("mcp", ()), *((part, ("--workers", 2)) for part in ("agent", "check", "mcp"))]
    child_count = sum(_kill_stalled_run(project, part, flags) for part, flags in stalls)
    return (
        f"{summary}; a kill left at most {max(directory_counts)} temporary directories; all "
        f"{child_count} child processes of {len(stalls)} stalled runs exited"
    )


def _remove_temporary_directories(project):
    """Return their count. Only their owner may have access, since they may hold credentials."""
    directories = list(project.temporary_directory.glob("evalkit-*"))
    for directory in directories:
        assert not directory.stat().st_mode & 0o077, f"others can read {directory}"
        shutil.rmtree(directory, ignore_errors=True)
    return len(directories)


def _kill_stalled_run(project, part, flags):
    """Return the count of the run's child processes, after all of them have exited."""
    (project.directory / "children").write_text("")
    target, pids_per_trial = ("mcp_agent", 1) if part == "mcp" else ("command", 2)
    arguments = *_RUN, f"environment_evals:{target}", "--concurrency", _STALL_CONCURRENCY, *flags
    process = start_run(project, *arguments, CASES=_CASE_COUNT, STALL=part)
    pid_count = _STALL_CONCURRENCY * pids_per_trial
    wait_until(lambda: len(read_log(project, "children")) >= pid_count)
    pids = _list_live_children(project)
    process.kill()
    try:
        wait_for_process(process, (-signal.SIGKILL,))
        assert len(pids) == pid_count, f"{len(pids)} processes stalled in the {part}"
        wait_until(lambda: not _list_live_children(project))
        assert not _list_live_children(project), f"a process of the {part} outlived the run"
    finally:
        for pid in _list_live_children(project):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return pid_count


def _list_live_children(project):
    """A zombie has no working directory, and an unrelated process with a reused pid has another."""
    pids = []
    for pid in read_log(project, "children"):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(project.directory.resolve()):
                pids.append(pid)
    return pids
