"""Lint errors that the base already has, and suppression comments."""

import sys

import pytest

from helpers.repos import create_reviewer

RUFF = f"{sys.executable} -m ruff check --isolated --no-cache --select F ."
# Prints a file name and then its errors, as ESLint does.
GROUPED = "! for f in *.py; do echo $PWD/$f; grep -n import $f; done | grep -B1 :import"
LEGACY = {"legacy.py": "import os\n\nSIZE = 1\n"}


@pytest.mark.parametrize("command", [RUFF, f"{RUFF} --output-format concise", GROUPED])
def test_only_new_diagnostics_fail(create_repo, command):
    repo = create_repo(LEGACY, lint=command, tests="true")
    moved = {"legacy.py": None, "old.py": "# Legacy.\nimport os\n\nSIZE = 1\n"}
    result = repo.write(moved).gate()
    assert (result.status, result.stages["tests"].status) == ("passed", "passed")
    assert "The base fails lint too, and the change adds no diagnostic." in result.to_markdown()
    failed = repo.write({"app.py": "import sys\n"}).gate().failed
    assert (failed.check, "sys" in failed.output, "`os`" in failed.output) == ("lint", True, False)
    assert "The base fails too" in failed.output


def test_fixing_one_error_does_not_pay_for_an_identical_one(create_repo):
    repo = create_repo({"a.py": "print(missing)\n"}, types=RUFF)
    assert repo.write({"a.py": "total = 1 + missing * 2\n"}).gate().failed.check == "types"


@pytest.mark.parametrize("command", [f"{RUFF} && grep -q 1 app.py", "make lint"])
def test_a_failure_at_the_base_does_not_hide_a_later_step(create_repo, command):
    repo = create_repo(
        {**LEGACY, "Makefile": f"lint:\n\t{RUFF}\n\tgrep -q 1 app.py\n"}, lint=command
    )
    assert repo.gate().failed.check == "lint"
    assert repo.write({"app.py": "x = 11\n"}).gate().status == "passed"


@pytest.mark.parametrize(
    ("command", "status"),
    [("echo broken; false", "failed"), (f"{sys.executable} legacy.py", "undecided")],
)
def test_a_linter_that_crashes_on_both_sides_is_no_pass(create_repo, command, status):
    assert create_repo({"legacy.py": "1 / 0\n"}, lint=command).gate().status == status


def test_a_file_wide_suppression_is_an_edit_of_the_checks(create_repo):
    comments = {
        "a.py": "# ruff: noqa",
        "b.py": "# mypy: ignore-errors",
        "c.py": "# flake8: noqa: F401",
        "d.py": "# type: ignore",
        "e.ts": "// @ts-nocheck",
        "f.js": "/* eslint-disable no-undef */",
        "g.rs": "#![allow(warnings)]",
        "h.go": "//nolint:all",
    }
    repo = create_repo({"old.py": "# ruff: noqa\nx = 1\n"}, suites=["scope"], allow=["*"])
    harmless = {
        "old.py": ("1", "2"),
        "strict.py": "# mypy: disallow-any-generics\nTEXT = '# ruff: noqa'\n",
        "line.js": "// eslint-disable-next-line\n",
        "README.md": "# ruff: noqa\n",
    }
    assert repo.write(harmless).gate().status == "passed"
    result = repo.write({path: f"{comment}\n" for path, comment in comments.items()}).gate()
    assert result.failed.part == "scope"
    assert [edit.split()[0] for edit in result.tries[0].check_edits] == list(comments)


def test_a_suppression_on_one_line_is_listed_and_shown_to_the_reviewer(create_repo):
    repo, requests = create_repo().write({"app.py": "x = 1\nimport os  # noqa: F401\n"}), []
    result = repo.gate(review=create_reviewer("passed", "Fine.", requests))
    assert result.status == "passed"
    assert "silence a linter or type checker: app.py:2" in result.to_markdown()
    assert "New suppression at app.py:2: import os  # noqa: F401" in requests[0]
