"""The package as users get it: installed into clean environments, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.cases import ROOT

pytestmark = pytest.mark.install

# Simulates Windows: POSIX-only names are removed, and the store locks through a stand-in `msvcrt`.
WITHOUT_POSIX = """
import asyncio, fcntl, os, pathlib, signal, sys, types
operations = {"LK_NBLCK": fcntl.LOCK_EX | fcntl.LOCK_NB, "LK_UNLCK": fcntl.LOCK_UN}
msvcrt = types.SimpleNamespace(locking=lambda fd, mode, size: fcntl.flock(fd, mode), **operations)
for module in ("fcntl", "termios", "resource", "pwd", "grp", "pty"):
    sys.modules[module] = None
for name in ("fork", "getuid", "killpg", "setsid", "uname", "wait4", "O_NOFOLLOW"):
    delattr(os, name)
for name in ("SIGALRM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGVTALRM", "alarm", "setitimer"):
    delattr(signal, name)
platform, sys.platform, sys.modules["msvcrt"] = sys.platform, "win32", msvcrt
import evalkit.storage.file_lock
sys.platform = platform
del sys.modules["msvcrt"]
from evalkit.cli.app import main
main()
"""


def run(*command, exits=0):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    assert done.returncode == exits, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that both are known to be complete."""
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", directory, ROOT)
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_newcomers_first_commands_work(source, wheel, tmp_path_factory):
    environment = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", environment)
    python, evalkit = environment / "bin/python", environment / "bin/evalkit"
    run(
        python, "-m", "pip", "install", "-q", wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    )

    run(evalkit, "init")
    assert "4 of 4 passed" in run(evalkit, "run")
    run(evalkit, "check")
    run(evalkit, "report", "--html", "report.html")
    assert "basics.greets" in Path("report.html").read_text(encoding="utf-8")
    run(evalkit, "run", "--workers", "1")
    run(evalkit, "new", "another")
    run(python, "-c", WITHOUT_POSIX, "run", "--json", "report.json")
    assert list(environment.glob("lib/*/site-packages/evalkit/py.typed"))

    [message] = run(evalkit, "run", "--dask", "tcp://127.0.0.1:1", exits=2).splitlines()
    assert "typed-evalkit[dask]" in message
    assert "typed-evalkit[hypothesis]" in run(python, "-c", "import evalkit.strategies", exits=1)
