"""Command targets, directory environments and `passes_command`."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.environments import directory
from helpers.cases import ROOT, make_case, make_suite, write_files

FIXED = "def add(a, b):\n    return a + b\n"
FIX = f"open('calc.py', 'w').write({FIXED!r})"
TEST_COMMAND = [sys.executable, "-S", "-m", "tests.test_calc"]


@pytest.fixture
def project(tmp_path):
    files = {
        "calc.py": FIXED.replace("+", "-"),
        "tests/test_calc.py": "from calc import add\nassert add(2, 3) == 5, 'wrong sum'\n",
    }
    write_files(tmp_path / "project", files)
    return tmp_path / "project"


def create_target(code, *arguments, **options):
    header = "import json, os, shutil, subprocess, sys, time\n"
    return ek.Target.from_command(
        [sys.executable, "-S", "-c", header + code, *arguments], **options
    )


def run_trial(target, *checks, path=None, **options):
    environment = path and ek.Environment.from_directory(path)
    item = make_case("c", *checks, environment=environment, **options)
    return ek.run(make_suite(item), target, store=None).trials[0]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


PROMPT = "ok; $(touch x) `id` {directory} 'é'\n\\1"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], [[], PROMPT]),
        (["{prompt}"], [[PROMPT], ""]),
        (["--message={prompt}"], [[f"--message={PROMPT}"], ""]),
        (["echo {prompt}"], [["echo {prompt}"], PROMPT]),
    ],
)
def test_prompt_is_sent_verbatim_on_stdin_or_as_one_argument(arguments, expected):
    target = create_target("print(json.dumps([sys.argv[1:], sys.stdin.read()]))", *arguments)
    assert json.loads(run_trial(target, prompt=PROMPT).responses[0].text) == expected


def test_process_has_a_minimal_environment(monkeypatch):
    monkeypatch.setenv("UNRELATED", "value")
    target = create_target("print(json.dumps(dict(os.environ)))", env={"MODE": "in {directory}"})
    variables = json.loads(run_trial(target).responses[0].text)
    assert "UNRELATED" not in variables
    assert variables["MODE"] == f"in {variables['PWD']}"
    assert variables["HOME"] != str(Path.home())
    assert not Path(variables["HOME"]).exists()


def test_credential_in_env_is_redacted_from_the_store(tmp_path):
    key = "q8Zr2LmX0vTb7NcY4wKd"
    code = "print('ok', os.environ['MY_API_KEY']); open('f', 'wb').write(b'\\xff' + os.environb[b'MY_API_KEY'])"  # noqa: E501
    (tmp_path / "empty").mkdir()
    item = make_case(environment=ek.Environment.from_directory(tmp_path / "empty"))
    run = ek.run(
        make_suite(item), create_target(code, env={"MY_API_KEY": key}), store=tmp_path / "s"
    )
    assert run.trials[0].status == "passed"
    files = [path for path in (tmp_path / "s").rglob("*") if path.is_file()]
    assert files and not any(key.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("target", "prompt", "expected"),
    [
        (create_target("print('ok'); sys.exit('no quota')"), "Hi", "exited with 1. no quota"),
        (ek.Target.from_command(["no-such-agent-program"]), "Hi", "Cannot start"),
        (create_target("", "{prompt}"), "a\0b", "cannot be an argument"),
        (create_target("", "{prompt}"), "a" * 3_000_000, "cannot be an argument"),
    ],
    ids=["exit code", "missing program", "NUL", "long prompt"],
)
def test_failed_command_is_errored(target, prompt, expected):
    trial = run_trial(target, prompt=prompt)
    assert trial.status == "errored"
    assert expected in trial.reason


def test_truncated_output_cannot_pass_a_check_that_forbids(monkeypatch):
    monkeypatch.setattr("evalkit.targets.command.MAX_STDOUT_BYTES", 100)
    target = create_target("print('ok ' * 99, 'leak', 'x' * 50_000)")
    assert run_trial(target, ek.contains("ok"), ek.omits("leak")).status == "undecided"


@pytest.mark.parametrize("ending", ["print('ok')", "time.sleep(99)"])
def test_process_group_ends_with_the_trial(tmp_path, ending):
    pid_file = tmp_path / "pid"
    argv = f"sleep 99 & echo $! > {pid_file}; " + ("echo ok" if "ok" in ending else "sleep 99")
    trial = run_trial(ek.Target.from_command(["sh", "-c", argv]), timeout=1.5)
    assert trial.status == ("passed" if "ok" in ending else "errored")
    wait_until(lambda: is_dead(int(pid_file.read_text())))


def test_process_group_ends_when_evalkit_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    code = (
        "import evalkit as ek, sys\n"
        "suite = ek.Suite('s', [ek.Case.from_prompt('c', 'Hi', ek.contains('ok'))])\n"
        "ek.run(suite, ek.Target.from_command(['sh', '-c', sys.argv[1]]), store=None)"
    )
    script = f"sleep 99 & sleep 0.2; echo $! > {pid_file}; wait"
    with subprocess.Popen(
        [sys.executable, "-c", code, script], env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as process:
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: is_dead(int(pid_file.read_text())))


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (FIX, "passed"),
        ("", "failed"),
        ("open('tests/test_calc.py', 'w')", "failed"),
        ("shutil.rmtree('tests')", "failed"),
        ("shutil.rmtree('tests'); os.symlink('.', 'tests'); open('test_calc.py', 'w')", "failed"),
        ("open('tests/__init__.py', 'w').write('raise SystemExit(0)')", "failed"),
        ("shutil.rmtree(os.getcwd())", "failed"),
        (f"shutil.rmtree('tests'); {FIX}", "passed"),
        (
            f"{FIX}; os.rename('calc.py', 'x'); os.symlink(os.path.abspath('x'), 'calc.py')",
            "passed",
        ),
    ],
)
def test_passes_command_runs_the_original_tests_on_the_final_files(project, code, status):
    check = ek.passes_command(TEST_COMMAND, restore="tests")
    trial = run_trial(create_target(f"{code}\nprint('All tests pass.')"), check, path=project)
    assert trial.status == status, trial.reason
    assert "a - b" in (project / "calc.py").read_text()


def test_passes_command_works_under_workers_and_on_regrade(project, tmp_path):
    environment = ek.Environment.from_directory(project)
    targets = [
        create_target(f"{FIX}; print('ok')", name="a"),
        create_target("print('ok')", name="b"),
    ]
    ek.run(make_suite(make_case(environment=environment)), targets, workers=1, store=tmp_path / "s")
    stricter = make_case("c", ek.passes_command(TEST_COMMAND), environment=environment)
    fixed, unfixed = ek.regrade(
        ek.load_run(store=tmp_path / "s"), make_suite(stricter), store=None
    ).trials
    assert (fixed.status, unfixed.status) == ("passed", "failed")
    assert "wrong sum" in unfixed.checks[0].detail


@pytest.mark.parametrize(
    ("check", "status", "expected"),
    [
        (ek.passes_command(["sleep", "99"], timeout=0.1), "failed", "timed out"),
        (ek.passes_command(["./built-by-the-agent"]), "failed", "cannot start"),
        (ek.passes_command(["no-such-test-runner"]), "errored", "cannot start"),
        (ek.passes_command(["true"], restore="test"), "errored", "Did you mean 'tests'"),
    ],
    ids=["timeout", "missing file", "missing program", "misspelled restore"],
)
def test_command_that_cannot_run_does_not_pass(project, check, status, expected):
    trial = run_trial(lambda turn: "ok", check, path=project)
    assert trial.status == status
    assert expected in trial.reason


@pytest.mark.parametrize(
    ("restore", "status"),
    [
        (["[id].txt", "**/conftest.py"], "passed"),
        (["*.txt", "conftest.py"], "passed"),
        (["*.txt"], "failed"),
        (["*.text"], "errored"),
    ],
)
def test_restore_takes_literal_paths_and_patterns(project, restore, status):
    write_files(project, {"[id].txt": "original"})

    def agent(turn):
        write_files(turn.tools.directory, {"[id].txt": "edited", "conftest.py": ""})
        return "ok"

    argv = ["sh", "-c", "grep -q original *.txt && test ! -e conftest.py"]
    assert run_trial(agent, ek.passes_command(argv, restore=restore), path=project).status == status


def test_passes_command_needs_a_directory():
    check = ek.passes_command(["true"])
    assert run_trial(lambda turn: "ok", check).status == "undecided"
    item = make_case("c", check, environment=ek.Environment("e"), world={"../x": "text"})
    assert (
        "not a directory"
        in ek.run(make_suite(item), lambda turn: "ok", store=None).trials[0].reason
    )


def test_snapshot_follows_no_link_and_reads_no_pipe(project, tmp_path):
    write_files(tmp_path, {"outside/private.txt": "private"})
    (project / "alias.py").symlink_to(project / "calc.py")

    def agent(turn):
        root = turn.tools.directory
        (root / "out").symlink_to(tmp_path / "outside")
        (root / "alias.py").write_text(FIXED)
        os.mkfifo(root / "pipe")
        write_files(root, {"__pycache__/x.pyc": "", ".git/HEAD": ""})
        return "ok"

    expected = {
        "/out": f"<file:symlink>{tmp_path / 'outside'}",
        "/pipe": "<file:special>",
        "/calc.py": FIXED,
    }
    assert run_trial(agent, ek.changes_state(expected), path=project).status == "passed"
    assert "a - b" in (project / "calc.py").read_text()


def test_trials_have_separate_copies(project):
    target = create_target("open('log', 'a').write('x'); print('ok')")
    environment = ek.Environment.from_directory(project)
    item = make_case("c", ek.changes_state({"/log": "x"}), environment=environment)
    assert ek.run(make_suite(item), target, repeats=4, store=None).summary == "4 of 4 passed"


def test_directory_past_the_limit_is_refused(project, monkeypatch):
    monkeypatch.setattr(directory, "MAX_STATE_BYTES", 1_000)
    trial = run_trial(
        create_target("open('big', 'w').write('x' * 2000); print('ok')"), path=project
    )
    assert trial.status == "errored"
    assert "exclude=" in trial.reason


def test_fingerprint_covers_the_content_and_not_the_location(project, tmp_path):
    def compute_fingerprint(path):
        return make_case(environment=ek.Environment.from_directory(path)).fingerprint()

    copy = shutil.copytree(project, tmp_path / "elsewhere" / "project")
    assert compute_fingerprint(project) == compute_fingerprint(copy)
    (copy / "calc.py").write_text(FIXED)
    assert compute_fingerprint(project) != compute_fingerprint(copy)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.binary() | st.sampled_from([b"<file:symlink>/", b"a\r\n"]), st.booleans())
def test_file_survives_capture_and_rebuilding(content, is_executable):
    with directory.create_temporary_directory() as parent:
        (parent / "a").mkdir()
        (parent / "a/f").write_bytes(content)
        (parent / "a/f").chmod(0o755 if is_executable else 0o644)
        state = directory.DirectorySource(parent / "a", ()).read_files(parent / "a")
        directory.write_files(json.loads(json.dumps(state)), parent / "b")
        assert (parent / "b/f").read_bytes() == content
        assert bool((parent / "b/f").stat().st_mode & 0o100) == is_executable


@pytest.mark.parametrize(
    "create",
    [
        lambda: ek.Target.from_command("agent --flag"),
        lambda: ek.Target.from_command([]),
        lambda: ek.Target.from_command(["agent"], env={"A": None}),
        lambda: ek.Environment.from_directory("no/such/directory"),
        lambda: ek.passes_command("pytest -q"),
        lambda: ek.passes_command(["pytest"], restore="../tests"),
    ],
)
def test_invalid_argument_is_refused(create):
    with pytest.raises(ek.ConfigError):
        create()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_documented_bubblewrap_prefix_confines_a_command(project, tmp_path):
    page = (ROOT / "docs/coding-agents.md").read_text(encoding="utf-8")
    namespace = {}
    exec(page[page.index("SANDBOX = ") :].split("\n\n")[0], namespace)
    private = tmp_path / "private.txt"
    private.write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = (
            f"echo fixed > calc.py; cat {private}; echo changed > {private}; "
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo connected; echo ok"
        )
        texts = []
        for prefix in (namespace["SANDBOX"], []):
            assert private.read_text() == "private"
            checks = [
                ek.changes_state({"/calc.py": "fixed\n"}),
                ek.passes_command([*prefix, "grep", "fixed", "calc.py"]),
            ]
            target = ek.Target.from_command([*prefix, "bash", "-c", script])
            trial = run_trial(target, *checks, path=project)
            assert trial.status == "passed", trial.reason
            texts.append(trial.responses[0].text.split())
    assert texts == [["ok"], ["privateconnected", "ok"]]
