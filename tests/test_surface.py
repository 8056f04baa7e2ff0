"""The public surface is what the API reference lists, and importing it does nothing."""

import runpy
import subprocess
import sys

import pytest

import evalkit as ek
from helpers.cases import ROOT


def test_the_reference_is_generated_from_the_current_public_names():
    generator = runpy.run_path(str(ROOT / "scripts/generate_api_reference.py"))
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert reference == generator["render_reference"]() + "\n", "Run `make api-docs`."


def test_an_unknown_name_is_an_attribute_error():
    assert ek.stats.cohen_kappa is not None
    with pytest.raises(AttributeError, match="no_such_name"):
        ek.no_such_name  # noqa: B018


def test_importing_does_nothing_and_a_plain_run_loads_nothing_heavy():
    program = """
import os, signal, sys
hooks = lambda: (sys.excepthook, signal.getsignal(signal.SIGINT), list(sys.meta_path))
before = hooks()
import evalkit as ek
assert "attrs" not in sys.modules and not os.listdir()
from helpers.cases import make_suite
ek.run(make_suite(), lambda turn: "ok").assert_passed()
assert hooks() == before
print(*{"pydantic", "aiohttp", "httpx", "rich", "click", "jinja2"}.intersection(sys.modules))
print(*{"evalkit.environments.tools", "evalkit.core.messages"}.intersection(sys.modules), end="")
"""
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r}){program}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "\n", "")
