"""Types are behaviour: what is inferred, what is rejected, and what we write for users."""

import subprocess
import sys
from pathlib import Path

from evalkit.scaffold.generator import EPISODES
from helpers.cases import ROOT


def test_inference_misuse_and_scaffolding_under_strict_mypy(cli):
    cli("init")
    for kind in EPISODES:
        cli("new", kind, "--episode", kind)
    # One call, sharing the cache of `make typecheck`, since mypy is slow to start.
    files = ["tests/typing_cases", Path.cwd() / "evals", Path.cwd() / "tests"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    case_count = len(list((ROOT / "tests/typing_cases").glob("*.py")))
    assert f"{12 + case_count} source files" in done.stdout
