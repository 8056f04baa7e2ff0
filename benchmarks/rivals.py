"""evalkit beside its rivals, on the same work: whole processes, alternating, medians."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import WORKLOADS, Measurement, measure, print_header, print_row

ENVIRONMENTS = Path(__file__).parents[1] / ".bench"
RIVALS = {
    "pydantic-evals": ["pydantic-evals==2.85.*", "openai", "aiohttp"],
    "inspect": ["inspect-ai==0.3.299"],
}


def install_rival(rival):
    directory = ENVIRONMENTS / rival
    python, ready = directory / "bin/python", directory / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *RIVALS[rival]], check=True)
        ready.touch()
    return python


def measure_once(command, variables):
    with tempfile.TemporaryDirectory() as directory:  # So each run of ours makes a new store.
        return measure(command, cwd=directory, PYTHONPATH=WORKLOADS, **variables)


def measure_medians(contenders, rounds):
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (command, variables) in contenders.items():
            results[name].append(measure_once(command, variables))
    return {
        name: Measurement(median(m.seconds for m in runs), median(m.megabytes for m in runs), "")
        for name, runs in results.items()
    }


def format_measurement(results):
    return "" if results is None else f"{results.seconds:.2f} s, {results.megabytes:.0f} MB"


def print_work(work, ours, theirs, inspect=None):
    ratio = f"{theirs.seconds / ours.seconds:.1f}x"
    print_row(
        work,
        format_measurement(ours),
        format_measurement(theirs),
        ratio,
        format_measurement(inspect),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="half as many for 100,000 cases")
    parser.add_argument("--inspect", action="store_true", help="also time Inspect, to 1,000 cases")
    options = parser.parse_args()
    rounds = options.rounds
    library = [sys.executable, WORKLOADS / "evalkit_cases.py"]
    command_line = [Path(sys.executable).with_name("evalkit"), "run"]
    command_line += ["--suite", "evalkit_cases:suite", "--target", "evalkit_cases:agent"]
    pydantic_evals = [install_rival("pydantic-evals"), WORKLOADS / "pydantic_evals_cases.py"]
    inspect = options.inspect and [install_rival("inspect"), WORKLOADS / "inspect_cases.py"]
    for command in filter(None, (library, command_line, pydantic_evals, inspect)):
        measure_once(command, {"CASES": 1})  # Compiles what is not yet compiled.

    print_header("Work", "evalkit", "pydantic-evals", "Ratio", "Inspect")
    for cases in (1, 1_000, 10_000, 100_000):
        commands = {"library": library, "theirs": pydantic_evals, "command line": command_line}
        commands |= {"inspect": inspect} if inspect and cases <= 1_000 else {}
        contenders = {name: (command, {"CASES": cases}) for name, command in commands.items()}
        results = measure_medians(contenders, max(1, rounds // 2) if cases == 100_000 else rounds)
        for interface in ("library", "command line"):
            work = f"{cases:,} case{'s' * (cases > 1)}, {interface}"
            print_work(work, results[interface], results["theirs"], results.get("inspect"))

    server = [sys.executable, WORKLOADS / "slow_model.py"]
    with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as model:
        try:
            work = {"CASES": 5_120, "MODEL_URL": model.stdout.readline().strip()}
            clients = {c: (pydantic_evals, work | {"CLIENT": c}) for c in ("openai", "aiohttp")}
            results = measure_medians({"ours": (library, work), **clients}, rounds)
        finally:
            model.kill()
    for client in clients:
        print_work(f"5,120 cases over HTTP, theirs with {client}", results["ours"], results[client])


if __name__ == "__main__":
    main()
