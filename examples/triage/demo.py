"""Harden the starter suite in a temporary copy. Exits 0 only if each step shows what it should."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

NAIVE = ("--target", "evals.targets:naive")


def run_evalkit(directory: Path, *arguments: str) -> int:
    print(f"\n$ evalkit {' '.join(arguments)}\n", flush=True)
    command = [sys.executable, "-m", "evalkit", *arguments]
    return subprocess.run(command, cwd=directory, check=False).returncode


def run_harden(directory: Path, *arguments: str) -> dict:
    report = directory / "result.json"
    report.unlink(missing_ok=True)
    exit_code = run_evalkit(directory, "harden", *arguments, "--json", report.name)
    if not report.exists():
        sys.exit("evalkit harden gave no result.")
    return json.loads(report.read_text(encoding="utf-8")) | {"exit_code": exit_code}


def has_verdict(result: dict, verdict: str, exit_code: int) -> bool:
    return (result["verdict"], result["exit_code"]) == (verdict, exit_code)


def main() -> int:
    with TemporaryDirectory() as temporary_directory:
        source_directory, ignored_patterns = (
            Path(__file__).parent,
            shutil.ignore_patterns(".evalkit", "__pycache__"),
        )
        directory = Path(
            shutil.copytree(
                source_directory, Path(temporary_directory, "triage"), ignore=ignored_patterns
            )
        )
        initial = run_harden(directory, *NAIVE, "--rounds", "0")
        careful = run_harden(directory)
        naive = run_harden(directory, *NAIVE, "--rounds", "0")
        check_exit_code = run_evalkit(directory, "check")
        print("\n$ python catches.py\n", flush=True)
        catches_process = subprocess.run([sys.executable, "catches.py"], cwd=directory, check=False)
    findings = {
        "Both agents pass the whole starter suite": (
            initial["pass_rate"] == careful["rounds"][0]["pass_rate"] == 100
        ),
        "That is not enough: the verdict is HOLD": has_verdict(initial, "HOLD", 3),
        "Hardening lifts the power to 80 or more": initial["power"] < 80 <= careful["power"],
        "The careful agent is then APPROVED": has_verdict(careful, "APPROVED", 0),
        "The naive agent is NOT READY": has_verdict(naive, "NOT READY", 1),
        "The forged cases pass evalkit check": check_exit_code == 0,
        "More of the held-out flawed agents are caught": catches_process.returncode == 0,
    }
    print()
    for finding, is_true in findings.items():
        print(f"{finding}: {'yes' if is_true else 'NO'}")
    return 0 if all(findings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
