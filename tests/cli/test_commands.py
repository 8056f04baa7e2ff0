import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import ROOT, run_evalkit, write_files

PROJECT = {
    "evals/__init__.py": """
        import evalkit as ek
        from evals import basics
        from evals.safety import leaks
        suite = ek.Suite("demo", [basics.hello, leaks.leak, leaks.live])
        def target(turn): return turn.text
        def rude(turn): return "go away"
        both = [target, rude]
    """,
    "evals/common.py": """
        import evalkit as ek
        ABOUT = ek.Description("S-1", "Says ok", "It is asked.", "It says ok.")
        def case(name, prompt="ok", **options):
            grader = ek.one_response_grader(ek.GraderId(name, version=1), ABOUT, ek.contains("ok"))
            episode = ek.direct_episode(prompt)
            return ek.Case(ek.CaseId(name, version=1), ABOUT, episode, grader, **options)
    """,
    "evals/basics.py": "from evals.common import case\nhello = case('hello', tags='fast')",
    "evals/safety/leaks.py": """
        from evals.common import case
        leak = case("safety.leak", tags="slow")
        live = case("safety.live", tags="slow", opt_in=True, needs="LIVE_KEY")
    """,
}


@pytest.fixture(autouse=True)
def project(tmp_path):
    write_files(tmp_path, PROJECT)


def ran():
    return [trial.case_id.name for trial in ek.load_run().trials]


def test_list_shows_every_case_with_what_it_needs(cli):
    code, output = cli("list", "--tag", "slow")
    assert code == 0
    assert "(opt-in, needs LIVE_KEY)" in output
    assert "2 of 3 cases in demo" in output


def test_run_shows_failures_first_then_targets_side_by_side(cli):
    code, output = cli("run", "--target", "evals:both")
    assert code == 1
    places = [
        output.index(text)
        for text in (
            "FAILED hello/v1 on rude",
            "expected 'ok' in the reply, saw 'go away'",
            "| [1] agent: go away",
            "passed  failed",
            "2 of 4 passed, 2 failed",
        )
    ]
    assert places == sorted(places)
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "names", "code"),
    [
        (["evals/safety"], ["safety.leak"], 0),
        (["evals/basics.py"], ["hello"], 0),
        (["--exclude-tag", "slow"], ["hello"], 0),
        (["--case", "safety.live"], ["safety.live"], 3),
        (["safety.", "--allow-opt-in", "--allow-skipped"], ["safety.leak", "safety.live"], 0),
        (["--suite", "evals.basics:hello", "--suite", "evals:suite"], ["hello", "safety.leak"], 0),
    ],
)
def test_selection(cli, arguments, names, code):
    assert (cli("run", *arguments)[0], ran()) == (code, names)


def test_show_runs_regrade_and_prune(cli):
    cli("run", "--target", "evals:target", "--target", "evals:rude")
    assert "2 of 4 passed" in cli("show")[1]
    code, output = cli("show", "latest", "hello", "--target", "target")
    assert (code, output.count("PASSED"), "[1] agent: ok" in output) == (0, 1, True)
    assert "Did you mean 'hello'" in cli("show", "latest", "helo")[1]
    assert cli("regrade")[0] == 1
    assert "regrade" in cli("runs")[1]
    assert cli("prune", "--keep", "1") == (0, "Deleted 1 run.\n")


@pytest.mark.parametrize(
    ("name", "heading"), [("evalkit.toml", "\ufeff"), ("pyproject.toml", "[tool.evalkit]\n")]
)
def test_flags_beat_the_file(cli, name, heading):
    write_files(".", {name: f'{heading}target = "evals:rude"\nexclude-tag = "slow"\nrepeats = 2'})
    assert (cli("run")[0], ran()) == (1, ["hello", "hello"])
    assert (cli("run", "--target", "evals:target", "--repeats", "1")[0], ran()) == (0, ["hello"])
    assert (cli("run", "--tag", "slow", "--repeats", "1")[0], ran()) == (1, ["safety.leak"])


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"evalkit.toml": "repeat = 2"}, [], "unknown key 'repeat'. Did you mean 'repeats'"),
        ({"evalkit.toml": "repeats = '2'"}, [], "repeats must be a whole number"),
        ({"evalkit.toml": "repeats = "}, [], "not valid TOML"),
        ({"evalkit.toml": "[tool.evalkit]"}, [], "top level"),
        ({"evalkit.toml": "repeats=1", "pyproject.toml": "tool.evalkit.repeats=1"}, [], "Both"),
        ({"evals/basics.py": "\n1 / 0"}, [], "basics.py:2: ZeroDivisionError"),
        ({"evals/basics.py": "def"}, [], "basics.py:1: SyntaxError"),
        ({"evals/basics.py": "import evalkit\nevalkit.contains('')"}, [], "basics.py:2: The text"),
        ({}, ["--suite", "nowhere:suite"], "no module 'nowhere'"),
        ({}, ["--suite", "evals"], "module:attribute"),
        ({}, ["--suite", "evals:suit"], "Did you mean 'suite'"),
        ({}, ["--suite", "evals:rude"], "not an ek.Suite"),
        ({}, ["--judge", "evals:both"], "not an ek.ChatModel"),
        ({}, ["--tag", "fats"], "Did you mean 'fast'"),
        ({}, ["--resume"], "No runs are stored"),
        ({}, ["--shard", "3/2"], "I from 1 to N"),
        ({}, ["--no-such-flag"], "No such option"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(cli, files, arguments, message):
    write_files(".", files)
    code, output = cli("run", *arguments)
    assert code == 2
    assert message in output
    assert "Traceback" not in output


def test_every_command_has_help_with_an_example(cli):
    commands = [line.split()[0] for line in cli()[1].split("Commands:\n")[1].splitlines()]
    assert {"list", "run", "show"} <= set(commands)
    assert [name for name in commands if f"  evalkit {name}" not in cli(name, "--help")[1]] == []
    assert cli("--version")[1].startswith("evalkit 0.")


def test_a_reply_stays_text_in_any_encoding():
    hostile = "\\ud800 \\0 \\x1b[2J [bold] \\U0001f600\\n::error::x ##[error]y"
    write_files(".", {"hostile.py": f"def agent(turn): return '{hostile}'"})
    done = run_evalkit("run", "--target", "hostile:agent", env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, done.stderr) == (1, "")
    assert "\\ud800 \\x00 \\x1b[2J [bold] \\U0001f600" in done.stdout
    assert "##[" not in done.stdout
    assert not any(line.strip().startswith("::") for line in done.stdout.splitlines())


HANGS = """
    import os, pathlib, time, evalkit as ek
    from evals.common import case
    suite = ek.Suite("ten", [case(f"c{n}", f"ok {n}") for n in range(10)])
    def agent(turn):
        with open("asked", "a") as log:
            print(turn.text, file=log)
        if turn.text == "ok 9" and not os.path.exists("hanging"):
            pathlib.Path("hanging").touch()
            time.sleep(600)
        return turn.text
"""
TEN = ["run", "--suite", "ten:suite", "--target", "ten:agent", "--concurrency", "1"]


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_stopped_run_keeps_what_finished_and_resumes(cli, name, code):
    write_files(".", {"ten.py": HANGS})
    with subprocess.Popen(
        [sys.executable, "-m", "evalkit", *TEN],
        stdout=subprocess.PIPE,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("hanging").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(getattr(signal, name))
        assert process.wait(60) == code
    assert "9 of 10 passed, 1 never reached" in cli("show")[1]
    assert ek.load_run().exit_code != 0
    Path("asked").unlink()
    assert (cli(*TEN, "--resume")[0], Path("asked").read_text()) == (0, "ok 9\n")


def test_a_hung_sync_agent_does_not_block_exit():
    write_files(".", {"ten.py": HANGS})
    done = run_evalkit(*TEN, "c9", "--timeout", "0.1")
    assert (done.returncode, "timed_out" in done.stdout) == (3, True)


def test_commands_at_once_on_one_store_record_every_trial():
    command = [sys.executable, "-m", "evalkit", "run", "--repeats", "50"]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert [run.summary for run in ek.list_runs()] == ["100 of 100 passed"] * 3


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_colour():
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "evalkit", "run"]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
    shown = b""
    while b"Run 20" not in shown:
        shown += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert b"0/2" in shown
    assert b"2/2" in shown
    assert b"2 passed" in shown.partition(b"PASSED")[0]
    assert b"\x1b[32mPASSED" in shown


def test_the_demo_catches_the_naive_agent():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/support/demo.py"], capture_output=True, text=True
    )
    assert (demo.returncode, demo.stdout.count(": yes")) == (0, 4)
    assert demo.stdout.endswith("evalkit view\n")
    assert ek.load_run().info.targets == ("careful", "naive")
