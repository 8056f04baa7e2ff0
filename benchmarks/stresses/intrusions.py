"""In-process agents that read or delete the store that their run is recorded in."""

import signal
import subprocess

from stresses.kills import read_log, wait_until
from stresses.project import CASES, get_statuses, wait_for_process

READING_RUN = ("run", "--target", "evals:reading_agent")


def reading_agent(project, rng, quick):
    round_count, reported_count = 1 if quick else 5, 0
    for _ in range(round_count):
        (project.directory / "reported").write_text("")
        pause_index = rng.randrange(30, CASES - 10)
        process = project.start(*READING_RUN, LOGGED=1, PAUSE_AT=pause_index)
        try:
            wait_until(lambda: read_log(project, "reported"))
            run_id = project.list_run_ids()[0]
            project.evalkit("runs").assert_prints(run_id)
            project.evalkit("prune", "--keep", 0)
            assert project.list_run_ids() == [run_id], "prune deleted a live run"
            project.evalkit(*READING_RUN, "--resume", exits=(2,)).assert_prints("still going on")
            project.evalkit(*READING_RUN, exits=(1,))
            project.assert_expected_statuses()
            project.evalkit("show", run_id, "n[3]").assert_prints("wrong 3")
        finally:
            process.send_signal(signal.SIGKILL)
        wait_for_process(process, (-signal.SIGKILL,))
        reported = read_log(project, "reported")
        assert get_statuses(project.trials(run_id)).keys() >= reported, "a reported trial was lost"
        project.evalkit(*READING_RUN, "--resume", run_id, exits=(1,))
        project.assert_expected_statuses(run_id)
        reported_count += len(reported)
    return (
        f"{round_count} live runs were not pruned or resumed; all {reported_count} trials reported "
        "before the kills were kept, and each run was resumed to the right results"
    )


def deleting_agent(project, rng, quick):
    subprocess.run(["git", "init", "-q"], cwd=project.directory, check=True)
    intervals = [1, *(rng.randrange(2, 40) for _ in range(2 if quick else 20))]
    for interval in intervals:
        command = ("run", "--target", "evals:deleting_agent")
        project.evalkit(*command, DELETE_EVERY=interval, exits=(1,)).assert_prints(
            "was deleted during run"
        )
        project.assert_expected_statuses()
    deletion_count = sum(CASES // interval for interval in intervals)
    return f"{len(intervals)} runs were stored completely through {deletion_count} deletions"
