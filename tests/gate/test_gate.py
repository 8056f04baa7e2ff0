"""The stages, the loop, and what the gate leaves behind."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from evalkit import ConfigError
from evalkit.gate import run_gate
from helpers.cases import ROOT
from helpers.repos import Repo, create_reviewer, get_statuses, render_config

GATE = ("gate", "--base", "main", "--task", "Make x three.")
REQUIRES_THREE = "grep 'x = 3' app.py || { echo '$(touch spliced) `touch spliced`'; exit 1; }"


def test_each_stage_fails_for_its_own_reason_in_a_python_project(create_repo, tmp_path):
    python = f"{sys.executable} -S"
    commands = {
        "build": f"{python} -m py_compile app.py",
        "lint": "! grep -n 'import [*]' app.py",
        "types": f"{python} -c 'import app; assert type(app.x) is int, \"not an int\"'",
        "tests": f"{python} -c 'import app; assert app.x > 0, \"not positive\"'",
    }
    log = tmp_path / "log"
    # The base is built and linted too after a lint failure, which is not logged.
    log_name = "grep -qx 'x = 1' app.py || echo"
    logged = {name: f"{log_name} {name} >> {log}; {command}" for name, command in commands.items()}
    repo = create_repo(**logged, suites=["scope"], max_lines=2, judge=False)
    changes = {
        "build": ("x = (\n", "was never closed"),
        "lint": ("from os import *\n", "1:from os"),
        "types": ("x = '2'\n", "not an int"),
        "tests": ("x = -2\n", "not positive"),
        "evals": ("x = 2\ny = 3\n", "max_lines is 2"),
        "review": ("x = 2\n", "a bug at app.py:1"),
    }
    for index, (name, (code, fragment)) in enumerate(changes.items()):
        log.write_text("")
        result = repo.write({"app.py": code}).gate(
            review=create_reviewer("failed", "app.py:1 is even.")
        )
        assert (result.status, result.exit_code, result.failed.check) == ("failed", 1, name)
        assert fragment in result.failed.output
        assert result.failed.command == logged.get(name)
        assert log.read_text().split() == list(commands)[: index + 1]
        assert list(get_statuses(result).values())[index + 1 :] == ["not_run"] * (5 - index)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_change_is_everything_since_the_merge_base_and_nothing_is_altered(create_repo):
    build = (
        "cat committed staged untracked; test ! -e later && rm app.py && git add -A && touch out"
    )
    repo = create_repo({"link": "a\n", "folder": "f\n"}, build=build, edit=False)
    repo.git("switch", "-q", "main")
    repo.commit("Later work", {"later": "l\n", "evalkit.toml": render_config(build="false")})
    repo.git("switch", "-q", "work")
    repo.commit("Work", {"committed": "1\n"}).write({"staged": "2\n"}).git("add", "staged")
    repo.write(
        {
            "untracked": "3\n",
            'odd "näme"\n.txt': "4\n",
            "link": None,
            "folder": None,
            "folder/a": "5\n",
        }
    )
    (repo.path / "link").symlink_to("staged")
    before = read_files(repo.path)
    result = repo.gate()
    assert (result.status, result.stages["build"].output) == ("passed", "1\n2\n3\n")
    assert (result.tries[0].files, result.tries[0].lines) == (7, 8)
    assert "Uncommitted work was checked too" in result.tries[0].notes[0]
    assert read_files(repo.path) == before


def test_a_git_hooks_variables_do_not_lead_to_the_users_index(create_repo, monkeypatch):
    repo = create_repo(build="git add -A")
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git/index"))
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    before = read_files(repo.path)
    assert repo.gate().status == "passed"
    assert read_files(repo.path) == before


def test_a_copy_has_what_the_base_ignores_and_not_what_the_change_hides(create_repo):
    repo = create_repo(
        {".gitignore": ".env\ndata/\ndist/\n"}, build="find -L . -type f ! -path './.git/*'"
    )
    shared = [".env", "data/a", "node_modules/a/i.js", "node_modules/@s/b/i.js", "packages/w/i.js"]
    hidden = ["dist/stale", "by_rule", "by_exclude", "self/.gitignore", "self/x"]
    repo.write(dict.fromkeys([*shared, *hidden], "*\n"))
    repo.write({".gitignore": ("dist/\n", "dist/\nby_rule\n"), ".git/info/exclude": "by_exclude\n"})
    (repo.path / "node_modules/w").symlink_to("../packages/w")
    Repo.create(repo.path / "nested", {"n": "n\n"})
    result = repo.gate()
    paths = {line.removeprefix("./") for line in result.stages["build"].output.split()}
    assert paths == {*shared, "node_modules/w/i.js", ".gitignore", "app.py", "evalkit.toml"}
    assert "nested/ is a repository of its own, and was left out." in result.tries[0].notes


@pytest.mark.parametrize("active", [False, True])
def test_a_check_that_installs_leaves_the_users_environment_alone(create_repo, monkeypatch, active):
    repo = create_repo(build="pip install -e . && test -e .venv/installed")
    home = repo.path / ".venv"
    venv.create(home, symlinks=True)
    # Like pip's own script, this names its environment in full.
    (home / "bin/pip").write_text(f"#!/bin/sh\ntouch {home}/installed\n")
    (home / "bin/pip").chmod(0o755)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    if active:
        monkeypatch.setenv("VIRTUAL_ENV", str(home))
        monkeypatch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)
    assert repo.gate().status == "passed"
    assert not (home / "installed").exists()


def test_uv_is_told_not_to_sync_a_linked_environment(create_repo):
    repo = create_repo(build='test "$UV_NO_SYNC" = 1').write({".venv/pyvenv.cfg": ""})
    assert repo.gate().status == "passed"


def test_submodules_and_sparse_checkouts_are_complete_in_the_copy(create_repo):
    repo = create_repo({"far/a": "far\n"}, build="cat far/a vendor/v", edit=False)
    Repo.create(repo.path / "vendor", {"v": "vendored\n"})
    repo.commit_to_base("Vendor", {}).write({"app.py": "x = 2\n", "far/a": None})
    repo.git("update-index", "--skip-worktree", "far/a")
    result = repo.gate()
    assert (result.stages["build"].output, result.tries[0].files) == ("far\nvendored\n", 1)


def test_a_change_cannot_switch_off_its_own_checks(create_repo):
    result = create_repo(lint="false").write({"evalkit.toml": render_config()}).gate()
    assert (result.failed.check, result.failed.command) == ("lint", "false")


def test_the_tests_see_the_change_and_not_a_linters_repair_of_it(create_repo):
    result = create_repo(lint="echo 'x = 3' > new && mv new app.py", tests=REQUIRES_THREE).gate()
    assert result.failed.check == "tests"
    assert "rewrote 1 changed file" in result.stages["lint"].notes[0]


def test_nothing_checked_is_no_pass(create_repo):
    repo = create_repo()
    assert "no check is on" in repo.gate().to_markdown()
    result = repo.commit_to_base("Check", {"evalkit.toml": render_config(tests="true")}).gate()
    assert (result.status, result.stages["tests"].status) == ("undecided", "passed")
    assert "there is no change" in result.to_markdown()
    result = repo.commit_to_base("Unset", {"evalkit.toml": render_config(build="true", tests=None)})
    result = repo.write({"app.py": "x = 3\n"}).gate()
    assert (result.exit_code, result.stages["tests"].status) == (3, "undecided")


@pytest.mark.parametrize(
    ("report", "status", "fragment"),
    [
        ("<testsuite><testcase name='a'/></testsuite>", "passed", "1 test passed"),
        ("<testsuite><testcase name='a'><skipped/></testcase></testsuite>", "undecided", "No test"),
        ("<testsuite><testcase name='a'><error/></testcase></testsuite>", "failed", "did not pass"),
        ("<testsuite>", "undecided", "cannot be read"),
    ],
)
def test_any_runner_can_write_the_report(create_repo, report, status, fragment):
    stage = create_repo(tests=f'echo "{report}" > "$EVALKIT_JUNIT"').gate().stages["tests"]
    assert stage.status == status
    assert fragment in stage.summary


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def test_a_timeout_kills_the_process_group(create_repo):
    failed = create_repo(build="sleep 60 & echo $!; wait", timeout=0.3).gate().failed
    assert "timed out" in failed.output
    assert not is_running(failed.output.split()[-1])


def test_terminating_the_gate_ends_its_command(create_repo, tmp_path):
    pid = tmp_path / "pid"
    repo = create_repo(build=f"sleep 60 & echo $! > {pid}.new; mv {pid}.new {pid}; wait")
    # The installed command, unlike `python -m`, keeps the change off the import path.
    repo.write({"pathspec.py": "raise SystemExit(0)", "evalkit/__init__.py": "raise SystemExit(0)"})
    script = Path(sys.executable).with_name("evalkit")
    gate = subprocess.Popen([script, *GATE, "--allow-edit", "a"], cwd=repo.path)
    while not pid.exists() and gate.poll() is None:
        time.sleep(0.02)
    gate.send_signal(signal.SIGTERM)
    assert gate.wait() == 130
    assert not is_running(pid.read_text().strip())


def test_output_keeps_its_start_and_end_and_no_secret(create_repo, monkeypatch):
    monkeypatch.setenv("CI_TOKEN", "tok-0123456789")
    result = create_repo(
        build="echo first $CI_TOKEN $PWD; seq 300000; echo last; kill -9 $$"
    ).gate()
    output = result.stages["build"].output
    assert output.startswith(f"first [redacted] {Path('repo').resolve()}\n1\n")
    assert output.endswith("300000\nlast\n")
    assert len(output) < 33_000
    assert "signal 9" in result.failed.output
    assert "tok-0123456789" not in result.to_json()


def test_a_repair_on_the_second_try(create_repo, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(create_repo(tests=REQUIRES_THREE, lint=None).path)
    code, output = cli(
        *GATE,
        *("--revise", "cat > ../given; echo 'x = 3  # noqa' > app.py", "--json", "out/gate.json"),
        *("--markdown", "note.md", "--on-pass", "cat > ../body; echo opened"),
    )
    assert (code, output.splitlines()[-1]) == (0, "Passed after 2 tries.")
    assert "opened" in output
    received = json.loads((tmp_path / "given").read_text())
    assert (received["check"], received["command"], received["task"]) == (
        "tests",
        REQUIRES_THREE,
        GATE[-1],
    )
    assert "$(touch spliced)" in received["output"]
    assert not list(tmp_path.rglob("spliced"))
    stored = json.loads(Path("out/gate.json").read_text())
    assert [attempt["status"] for attempt in stored["tries"]] == ["failed", "passed"]
    assert (stored["status"], stored["failed"], stored["format_version"]) == ("passed", None, 1)
    note = Path("note.md").read_text()
    assert (tmp_path / "body").read_text() == note
    for fragment in (
        "- build: off",
        "- lint: no command",
        "- evals: scope: off",
        "Try 1 failed at",
    ):
        assert fragment in note
    assert "silence a linter or type checker: app.py" in note
    # The gate's own files are no part of the next change.
    assert "1 file, 2 lines" in cli(*GATE, "--json", "out/gate.json", "--markdown", "note.md")[1]


def test_needs_review_after_the_third_try(create_repo):
    repo, received = create_repo(build=REQUIRES_THREE), []

    async def agent(failure):
        received.append(failure.attempt)
        # Moving the base between tries must not bring in the agent's own settings.
        repo.commit_to_base(
            "Try", {"evalkit.toml": render_config(build="true"), f"f{len(received)}": ""}
        )
        return "Done."

    result = repo.gate(revise=agent, on_pass="touch opened")
    assert (result.status, result.exit_code, received) == ("needs_review", 1, [1, 2])
    assert [attempt.revision and attempt.revision.output for attempt in result.tries] == [
        "Done.",
        "Done.",
        None,
    ]
    assert result.to_dict()["failed"]["check"] == "build"
    assert not (repo.path / "opened").exists()


@pytest.mark.parametrize("agent", ["echo broken; exit 7", lambda _: {}["broken"]])
def test_an_agent_that_breaks_ends_the_loop(create_repo, agent):
    result = create_repo(build="false").gate(revise=agent)
    assert (result.status, len(result.tries)) == ("needs_review", 1)
    assert "broken" in result.tries[0].revision.output


def test_undecided_is_not_sent_to_the_agent_and_a_flaky_pass_is_noted(create_repo, tmp_path):
    repo = create_repo(build=f"test -e {tmp_path}/seen || ! touch {tmp_path}/seen", review=None)
    result = repo.gate(revise="true")
    assert (result.status, len(result.tries)) == ("undecided", 2)
    assert "a check is flaky" in result.tries[1].notes[-1]


def test_on_pass_runs_only_on_the_files_that_were_checked(create_repo, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(create_repo(build=f"echo late > {tmp_path}/repo/late").path)
    code, output = cli(*GATE, "--on-pass", "touch ../opened")
    assert (code, "files changed while the gate ran" in output) == (2, True)
    assert not (tmp_path / "opened").exists()
    assert cli(*GATE, "--on-pass", "exit 1")[0] == 2


def test_output_and_task_stay_text(create_repo, cli, monkeypatch):
    printed = r"printf '::error::x\n```\n<script>\033]0;t\007'; false | false"
    monkeypatch.chdir(create_repo(build=printed).path)
    code, output = cli(*GATE[:-1], "@all <b>|\n# a", "--markdown", "../n.md", "--review", "false")
    assert code == 1
    assert "\x1b" not in output
    assert not any(line.lstrip().startswith("::") for line in output.splitlines())
    note = Path("../n.md").read_text()
    assert "**Task:** @\u200ball \\<b\\>\\| \\# a\n" in note
    assert "````text\n::error::x\n```\n<script>" in note


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"base": "mian"}, "The repository has main, work"),
        ({"base": "--all"}, "not a branch"),
        ({"task": " "}, "task must be text"),
        ({"tries": 0}, "tries must be"),
        ({"revise": 3}, "revise must be"),
        ({"json_file": "."}, "is a directory"),
        ({"json_file": "repo/app.py"}, "no name for a report"),
        ({"markdown_file": "repo/app.py/x"}, "Cannot write"),
        ({"repo": os.sep}, "work tree of a git repository"),
    ],
)
def test_invalid_arguments_are_rejected(create_repo, options, fragment):
    with pytest.raises(ConfigError, match=fragment):
        run_gate(**{"base": "main", "task": "t", "repo": create_repo().path, **options})


def test_the_example_shows_what_it_should(capsys):
    runpy.run_path(str(ROOT / "examples/gate/demo.py"), run_name="__main__")
    assert "## Gate: needs review" in capsys.readouterr().out


def test_unrelated_histories_are_refused(create_repo):
    repo = create_repo()
    repo.git("checkout", "-q", "--orphan", "other")
    with pytest.raises(ConfigError, match="share no commit"):
        repo.commit("Other").gate()


@pytest.mark.parametrize("files", [{}, {"evalkit.lock": "format = 1\n"}])
def test_a_pass_says_that_the_projects_own_cases_were_not_run(create_repo, cli, monkeypatch, files):
    monkeypatch.chdir(create_repo(files).path)
    assert ("did not run this project's own cases" in cli(*GATE)[1]) == bool(files)
