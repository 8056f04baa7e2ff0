"""Configuration, and the detection of commands."""

import json
import shutil

import pytest

from evalkit import ConfigError
from helpers.repos import render_config


class StopGate(Exception):
    pass


def collect_initial_notes(repo):
    """Return the messages that the gate emits before it runs anything."""
    notes = []

    def record_event(event):
        if event.startswith("The change"):
            raise StopGate
        notes.append(event)

    with pytest.raises(StopGate):
        repo.gate(on_progress=record_event)
    return notes


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        (
            {"pyproject.toml": "[tool.ruff]\n[tool.mypy]\n", "tests/test_a.py": ""},
            "lint = python -m ruff check .; types = python -m mypy .; tests = python -m pytest",
        ),
        (
            {"setup.cfg": "[flake8]\n", "mypy.ini": "[mypy]\nfiles = src\n"},
            "lint = python -m flake8; types = python -m mypy",
        ),
        (
            {"package.json": json.dumps({"scripts": {"build": "a", "test": "b"}}), "yarn.lock": ""},
            "build = yarn run build; tests = yarn test",
        ),
        (
            {"package.json": '{"scripts": {"test": "no test specified"}}', "tsconfig.json": ""},
            "types = npx --no-install tsc --noEmit",
        ),
        (
            {"Cargo.toml": "", "pytest.ini": "", "package.json": "{"},
            "build = cargo build --workspace; tests = python -m pytest && cargo test --workspace",
        ),
        (
            {"go.mod": "", "Makefile": "lint := x\ntest types: a\n\tb\n"},
            "build = go build ./...; lint = go vet ./...; types = make types; tests = make test",
        ),
    ],
)
def test_commands_are_detected(create_repo, files, commands):
    adopt, detected = collect_initial_notes(create_repo({**files, "evalkit.toml": None}))
    assert "no gate configuration" in adopt
    assert "commit a [tool.evalkit.gate] table" in adopt
    assert detected == f"Detected from the base: {commands}"


def test_detection_reads_the_base_is_remembered_outside_and_loses_to_settings(
    create_repo, tmp_path
):
    repo = create_repo({"go.mod": ""}, build="true", lint=None, tests=None)
    repo.write({"Makefile": "test:\n", "go.mod": None})
    commands = "lint = go vet ./...; tests = go test ./..."
    assert collect_initial_notes(repo) == [f"Detected from the base: {commands}"]
    assert collect_initial_notes(repo) == [f"Remembered from an earlier run: {commands}"]
    assert len(repo.git("status", "--short", "--ignored").splitlines()) == 3
    repo.commit_to_base("Use make", {})
    assert collect_initial_notes(repo) == ["Detected from the base: tests = make test"]


def test_a_detected_tool_that_is_missing_is_undecided(create_repo, tmp_path, monkeypatch):
    repo = create_repo({"pyrightconfig.json": "{}"}, types=None)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    result = repo.gate()
    assert result.status == "undecided"
    assert "not installed" in result.stages["types"].summary


def test_pyproject_with_a_bom_in_a_subdirectory(create_repo):
    text = "\ufeff[tool.evalkit.gate]\r\nbuild = 'ls'\r\nmax-lines = 1\r\n"
    repo = create_repo({"app/pyproject.toml": text, "app/inner/a": ""})
    result = repo.gate(repo=repo.path / "app/inner")
    assert result.stages["build"].output.split() == ["inner", "pyproject.toml"]
    assert "max_lines is 1" in result.failed.output


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        (render_config(test="x"), "unknown key 'test'. Did you mean 'tests'"),
        (render_config(lint=True), "lint must be a command in quotes, or false"),
        (render_config(tests=""), "tests must be a command"),
        (render_config(suites=["scop"]), "Did you mean 'scope'"),
        (render_config(allow=[]), "allow is empty"),
        (render_config(protect=3), "protect must be a list"),
        (render_config(timeout=0), "timeout must be a number above 0"),
        ("[gate\n", "At the base.*not valid TOML"),
    ],
)
def test_bad_settings_are_refused(create_repo, text, fragment):
    with pytest.raises(ConfigError, match=fragment):
        create_repo({"evalkit.toml": text}).gate()


@pytest.mark.parametrize("pattern", ["keys/*", "app/keys/*"])
def test_a_subdirectorys_patterns_count_from_there_or_from_the_top(create_repo, pattern):
    settings = render_config(suites=["scope"], protect=[pattern])
    repo = create_repo({"evalkit.toml": None, "app/evalkit.toml": settings}).write(
        {"app/keys/a": "1"}
    )
    assert "app/keys/a is protected" in repo.gate(repo=repo.path / "app").failed.output


def test_with_no_settings_a_project_in_a_subdirectory_is_detected(create_repo):
    repo = create_repo({"evalkit.toml": None, "app/Makefile": "lint:\n\tfalse\n", "app/src/a": "1"})
    assert repo.gate(repo=repo.path / "app/src").failed.command == "make lint"
