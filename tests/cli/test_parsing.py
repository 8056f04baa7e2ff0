"""Parsing of the command line, and the modules that a command imports."""

import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import write_files

EVALS = """
    import evalkit as ek
    suite = ek.Suite("s", [ek.Case.from_prompt(name, "ok", ek.contains("ok")) for name in "abc"])
    def target(turn): return turn.text
"""


@pytest.fixture(autouse=True)
def project():
    write_files(".", {"evals.py": EVALS})


@pytest.mark.parametrize(
    ("arguments", "expected_names"),
    [
        (["--case", "c", "a"], ["a", "c"]),
        (["a", "--case", "c"], ["a", "c"]),
        (["--case=b"], ["b"]),
        (["--limit", "2.0"], ["a", "b"]),
    ],
)
def test_selection_arguments_are_parsed(cli, arguments, expected_names):
    assert cli("run", *arguments)[0] == 0
    assert [trial.case_id.name for trial in ek.load_run().trials] == expected_names


@pytest.mark.parametrize("arguments", [["--resume"], ["--resume", "-v"], ["--resume", "latest"]])
def test_the_value_of_resume_is_optional(cli, arguments):
    cli("run")
    exit_code, output = cli("run", *arguments)
    assert (exit_code, "is complete, so no trial is executed" in output) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", "--limit", "2.5"], "'--limit': '2.5' is not an integer."),
        (["run", "--timeout", "1m"], "'--timeout': '1m' is not a valid float."),
        (["run", "--tolerance", "low"], "'--tolerance': 'low' is not a rate."),
        (["merge"], "Missing argument 'SHARD"),
        (["compar"], "Did you mean 'compare'?"),
    ],
)
def test_an_invalid_argument_exits_2(cli, arguments, expected_message):
    exit_code, output = cli(*arguments)
    assert (exit_code, expected_message in output) == (2, True), output


def test_an_interrupt_before_the_run_exits_130(cli):
    write_files(".", {"evals.py": "raise KeyboardInterrupt"})
    assert cli("run") == (130, "")


def test_help_truncates_no_command_summary(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in cli("--help")[1].partition("Commands:")[2]


def get_imported_modules(*arguments):
    program = """
import atexit, pathlib, sys
from evalkit.cli.app import main
atexit.register(lambda: pathlib.Path("modules.txt").write_text(" ".join(sys.modules)))
main()
"""
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
    return set(Path("modules.txt").read_text().split())


def test_a_plain_run_imports_neither_pydantic_nor_an_http_client():
    write_files(
        ".", {"evalkit.toml": 'suite = "evals:suite"\ntarget = "evals:target"\nrepeats = 2'}
    )
    modules = get_imported_modules("run")
    assert "evalkit.runner.api" in modules
    assert not modules & {"pydantic", "httpx", "aiohttp", "http.client", "rich", "jinja2"}


@pytest.mark.parametrize("command", ["--help", "show", "runs", "compare"])
def test_reading_results_imports_no_event_loop_or_grader(cli, command):
    assert [cli("run")[0], cli("run")[0]] == [0, 0]
    modules = get_imported_modules(command)
    assert "click" in modules
    assert not modules & {"asyncio", "pydantic", "evalkit.grading"}
