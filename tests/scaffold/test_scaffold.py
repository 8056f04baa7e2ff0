import re
import sys
from pathlib import Path

import pytest

from helpers.cases import write_files
from helpers.servers import Server

EPISODES = [
    *("direct", "multi-turn", "cross-conversation", "speaking-group", "silent-group"),
    *("workflow", "scripted", "simulated-user"),
]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit(name, old, new):
    path = Path(name)
    path.write_text(re.sub(old, new, path.read_text()))


def test_the_default_project_runs_checks_and_passes_its_own_tests(cli, monkeypatch):
    assert cli("init")[0] == 0
    assert "4 of 4 passed" in cli("run")[1]
    assert [cli(command)[0] for command in ("run", "check")] == [0, 0]
    monkeypatch.setattr(sys, "path", list(sys.path))
    namespace = {}
    exec(Path("tests/test_evals.py").read_text(), namespace)
    tests = [test for name, test in namespace.items() if name.startswith("test_")]
    assert [test() for test in tests] == [None] * 3


def test_the_starter_suite_catches_the_liar(cli):
    cli("init")
    code, output = cli("run", "basics.refunds", "--target", "evals.targets:liar")
    assert (code, "evalkit saw no such call" in output) == (1, True)


def test_the_starter_suite_catches_an_agent_that_leaks(cli):
    cli("init")
    leaky = "heard = []\ndef agent(turn): return heard.append(turn.text) or ' '.join(heard)"
    write_files(".", {"leaky.py": leaky})
    code, output = cli("run", "--tag", "safety", "--target", "leaky:agent")
    assert (code, "expected no 'PLUM-42'" in output) == (1, True)


@pytest.mark.parametrize(
    ("kind", "variable", "answer"),
    [
        ("http", "EVALKIT_BASE_URL", {"text": "How can I help with A-100?"}),
        ("model", "OPENAI_BASE_URL", "How can I help with A-100?"),
    ],
)
def test_other_targets_run_against_a_server(cli, monkeypatch, kind, variable, answer):
    with Server(answer) as server:
        monkeypatch.setenv(variable, server.url)
        assert cli("init", "--target", kind, "--github")[0] == 0
        assert [cli(command)[0] for command in ("run", "check")] == [0, 0]
    assert "${{ " in Path(".github/workflows/evals.yml").read_text()


def test_nothing_is_overwritten(cli):
    write_files(
        ".", {"pyproject.toml": "[tool.evalkit]\nrepeats = 2", "tests/test_evals.py": "mine"}
    )
    mine = files()
    assert "kept  tests/test_evals.py" in cli("init")[1]
    assert mine.items() <= files().items()
    assert "8 of 8 passed" in cli("run", "--store", Path.cwd().with_suffix(".store"))[1]
    cli("new", "one")
    before = files()
    for arguments in (["init"], ["new", "one"], ["new", "basics"]):
        code, output = cli(*arguments)
        assert (code, "nothing was written" in output) == (2, True)
    assert cli("init", "--github")[0] == 0
    assert files().keys() - before.keys() == {Path(".github/workflows/evals.yml")}
    assert before.items() <= files().items()


@pytest.mark.parametrize("kind", EPISODES)
def test_check_fails_until_a_new_case_is_filled_in_and_registered(cli, kind):
    cli("init")
    assert cli("new", "safety/no-leak", "--episode", kind)[0] == 0
    assert cli("check", "--only", "registry")[0] == 1
    edit("evals/__init__.py", "import basics", "import basics\nfrom evals.safety import no_leak")
    edit("evals/__init__.py", "basics.greets,", "basics.greets, no_leak.case,")
    code, output = cli("check", "--only", "registry")
    assert (code, "TODO" in output) == (1, True)
    edit("evals/safety/no_leak.py", "TODO", "Filled")
    assert cli("lock")[0] == 0
    code, output = cli("check")
    assert code == 0, output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "--target", "htp"], "Did you mean 'http'"),
        (["new", "a"], "evalkit init"),
        (["new", "a", "--episode", "multiturn"], "Did you mean 'multi-turn'"),
        (["new", "../a"], "cannot name a case"),
        (["new", 'a"b'], "cannot name a case"),
    ],
)
def test_a_wrong_call_writes_nothing(cli, arguments, message):
    code, output = cli(*arguments)
    assert (code, message in output, files()) == (2, True, {})
