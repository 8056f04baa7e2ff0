"""Short ways to build cases and run the command line."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import evalkit as ek

ROOT = Path(__file__).parents[2]
ABOUT = ek.Description("T-1", "A test", "Something is asked.", "It is answered.")


def make_grader(*checks, name="g", version=1, **options):
    return ek.one_response_grader(ek.GraderId(name, version=version), ABOUT, *checks, **options)


def make_case(name="c", *checks, prompt="Hello?", version=1, **options):
    """A direct case. With no checks given, it passes on a reply that contains `ok`."""
    return ek.Case(
        ek.CaseId(name, version=version),
        ABOUT,
        ek.direct_episode(prompt),
        make_grader(*(checks or [ek.contains("ok")]), name=name),
        **options,
    )


def make_suite(*cases):
    return ek.Suite("s", cases or [make_case()])


def write_files(folder, files):
    """Write `{relative path: text}` under a folder."""
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")


def run_evalkit(*args, cwd=None, env=None, timeout=120):
    """Run the command line in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "evalkit", *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )
