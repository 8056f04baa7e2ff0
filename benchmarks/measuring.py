"""Timing whole processes, for the benchmarks. It needs POSIX."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

WORKLOADS = Path(__file__).parent / "workloads"


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    output: str
    cpu_seconds: float = 0.0


def measure(command, *, cwd, exits=(0,), **variables):
    """Run a command to its end, with bytecode caching on."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)], cwd=cwd, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(max(0, log.tell() - 4000))
        output = log.read().decode(errors="replace")
    if process.returncode not in exits:
        raise SystemExit(f"{command} exited {process.returncode}:\n{output}")
    per_megabyte = 1024**2 if os.uname().sysname == "Darwin" else 1024
    return Measurement(
        seconds, usage.ru_maxrss / per_megabyte, output, usage.ru_utime + usage.ru_stime
    )


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
