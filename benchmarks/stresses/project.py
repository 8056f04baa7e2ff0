"""A user's project in a temporary directory, and the command line run there in real processes."""

import json
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import NamedTuple

MEMORY_CAP_MIB = 512
CASES = 120

_TIMEOUT_SECONDS = 240
_KEPT_VARIABLES = ("PATH", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH")
# Root ignores file modes. Without its capabilities it is bound by them like any other owner,
# and unlike another user it can still reach a Python that is installed in its home.
_UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")


class ProcessResult(NamedTuple):
    code: int
    output: str
    cpu_seconds: float
    megabytes: float

    def assert_prints(self, *phrases):
        flat = " ".join(self.output.split())
        for phrase in phrases:
            assert phrase in flat, f"{phrase!r} is not in:\n{self.output[-2000:]}"
        return self


def get_expected_status(number):
    """What case `number` of evals.py must come to."""
    return "failed" if number % 7 == 3 else "passed"


def get_statuses(report):
    return {int(t["case_id"].partition("[")[2].partition("]")[0]): t["status"] for t in report}


class Project:
    def __init__(self, directory):
        self.directory = directory
        self.store = directory / ".evalkit"
        self.temporary_directory = directory / "tmp"
        self.temporary_directory.mkdir()
        shutil.copy(Path(__file__).with_name("evals.py"), directory)

    def start(self, *arguments, program=("-m", "evalkit"), under=(), stderr=STDOUT, **variables):
        """`under` is a command that confines it, such as `capped()`."""
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        environment["TMPDIR"] = self.temporary_directory
        # glibc would reserve 64 MiB of addresses, which a cap counts, for each thread.
        environment |= {"HOME": self.directory, "CASES": CASES, "MALLOC_ARENA_MAX": 1} | variables
        return Popen(
            [*under, sys.executable, *map(str, [*program, *arguments])],
            cwd=self.directory,
            env={name: str(value) for name, value in environment.items()},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=stderr,
            start_new_session=True,
        )

    def evalkit(self, *arguments, exits=(0,), **options):
        return wait_for_process(self.start(*arguments, **options), exits)

    def trials(self, run="latest", **options):
        """A stored run's trials, from its JSON report."""
        result = self.evalkit("report", run, "--json", "-", stderr=DEVNULL, **options)
        return json.loads(result.output)["trials"]

    def run_to_completion(self, *arguments, **options):
        """Run the suite to its end, and give the run's id."""
        self.evalkit("run", "--target", "evals:agent", *arguments, exits=(1,), **options)
        return self.list_run_ids()[0]

    def list_run_ids(self):
        from evalkit import list_runs

        return [run.id for run in list_runs(store=self.store)]

    def assert_expected_statuses(self, run="latest", cases=CASES, **options):
        trials = self.trials(run, **options)
        assert len(trials) == cases, f"run {run} has {len(trials)} of {cases} trials"
        assert get_statuses(trials) == {n: get_expected_status(n) for n in range(cases)}, (
            "a wrong verdict"
        )


def wait_for_process(process, exits, timeout=_TIMEOUT_SECONDS):
    """Wait for a process, and for any of its children that still hold its output."""
    hung = threading.Event()

    def kill_group():
        hung.set()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    watchdog = threading.Timer(timeout, kill_group)
    watchdog.start()
    try:
        with process.stdout:
            output = process.stdout.read().decode(errors="replace")
    except BaseException:
        kill_group()
        raise
    finally:
        watchdog.cancel()
    _, status, usage = os.wait4(process.pid, 0)
    code = process.returncode = os.waitstatus_to_exitcode(status)
    told = f"{' '.join(process.args)} exited {code}:\n{output[-3000:]}"
    assert not hung.is_set(), f"It hung. {told}"
    assert code in exits, told
    # The workers of a killed run may have their say, but no command that ends by itself.
    assert code < 0 or not ("Traceback" in output or "MemoryError" in output), told
    return ProcessResult(code, output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def limit_memory():
    return "prlimit", f"--as={MEMORY_CAP_MIB * 2**20}"


def limit_file_size(file_bytes):
    """No file can grow past this size. Python would cache bytecode that is cut short."""
    return "env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", f"--fsize={file_bytes}"


def drop_privileges():
    return _UNPRIVILEGED if os.geteuid() == 0 else ()
