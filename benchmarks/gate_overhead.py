"""The gate's own time on a change to 1,000 files, with commands that take none.

Run it as `python benchmarks/gate_overhead.py [FILES]`.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evalkit.gate import run_gate

RUNS = 5
FIXES = 20
SETTINGS = """\
[gate]
build = "true"
lint = "true"
types = "true"
tests = "true"
review = false
allow = ["src/", "tests/"]
"""


def run_git(repo: Path, *args: str) -> None:
    who = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run(["git", *who, *args], cwd=repo, check=True, capture_output=True)


def render_module(number: int) -> str:
    return "".join(
        f"def f{n}(x):\n    y = x * {number}\n    return y + {n}\n\n\n" for n in range(8)
    )


def render_tests(number: int) -> str:
    return "".join(f"def test_{n}():\n    assert f{n}(1) == {number + n}\n\n\n" for n in range(8))


def replace_in_file(path: Path, old: str, new: str) -> None:
    path.write_text(path.read_text().replace(old, new))


def create_repository(repo: Path, files: int) -> None:
    """A quarter of the files are tests. Every file is edited, and none of that is committed."""
    sources = [repo / f"src/p{n % 25}/m{n}.py" for n in range(files - files // 4)]
    checks = [repo / f"tests/p{n % 25}/test_m{n}.py" for n in range(files // 4)]
    for paths, text in ((sources, render_module), (checks, render_tests)):
        for number, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text(number))
    (repo / "evalkit.toml").write_text(SETTINGS)
    run_git(repo, "init", "-b", "main")
    run_git(repo, "add", "-A")
    run_git(repo, "commit", "-m", "Start")
    for path in sources[:FIXES]:
        replace_in_file(path, "y + 1", "y + abs(1)")
        run_git(repo, "commit", "-am", f"Fix {path.name}")
    for path in sources:
        replace_in_file(path, "return y + 5", "z = y + 5\n    return z")
    for path in checks:
        replace_in_file(path, "f3(1)", "f3(1.0)")


def get_cpu_seconds() -> float:
    both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(used.ru_utime + used.ru_stime for used in both)


def measure(label: str, passes) -> None:
    walls, cpus = [], []
    for _ in range(RUNS):
        started, used = time.perf_counter(), get_cpu_seconds()
        if not passes():
            sys.exit("The gate did not pass, so not every stage was timed.")
        walls.append(time.perf_counter() - started)
        cpus.append(get_cpu_seconds() - used)
    print(f"{label:<13} {statistics.median(walls):.2f} s ({statistics.median(cpus):.2f} s of CPU)")


def main() -> None:
    files = int(sys.argv[1]) if sys.argv[1:] else 1_000
    command = [sys.executable, "-m", "evalkit", "gate", "--base", "main", "--task", "Tidy."]
    with tempfile.TemporaryDirectory() as directory:
        repo = Path(directory)
        create_repository(repo, files)
        print(f"The gate's overhead on a {files:,}-file diff, median of {RUNS} runs")
        measure("library", lambda: run_gate(base="main", task="Tidy.", repo=repo).exit_code == 0)
        measure(
            "command line",
            lambda: subprocess.run(command, cwd=repo, capture_output=True).returncode == 0,
        )


if __name__ == "__main__":
    main()
