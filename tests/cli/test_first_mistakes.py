"""What a new user gets wrong, and what the command line then says."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite, write_files

AGENTS = """
    def rude(turn): return "Go away."
    def of_text(text: str): return text
    def as_dict(turn): return {"text": "Hello"}
    graph = type("Graph", (), {"__module__": "langgraph.graph.state"})()
"""


@pytest.fixture
def project(cli):
    cli("init")
    write_files(".", {"mine.py": AGENTS})


@pytest.mark.usefixtures("project")
class TestInAProject:
    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["mine:rude"], "Put --target or --suite before it"),
            (["--target", "mine:of_text"], "lambda turn: of_text(turn.text)"),
            (["--target", "mine:graph"], "ek.adapters.langgraph_target(agent)"),
            (["--target", "gpt-5"], "PROVIDER:MODEL"),
        ],
    )
    def test_a_wrong_target_is_told_the_right_one(self, cli, arguments, message):
        code, output = cli("run", *arguments)
        assert (code, message in output) == (2, True)

    def test_nothing_is_said_twice(self, cli):
        output = cli("run", "--target", "mine:rude", "--repeats", 2, "--json", "run.json")[1]
        verdict, run, wrote = output.splitlines()[-3:]
        assert (verdict, wrote) == ("FAILED: 2 of 8 passed, 6 failed", "Wrote run.json")
        assert (run.endswith("of suite agent"), "pass^k" in output) == (True, False)
        output = cli("run", "basics.greets", "--target", "mine:as_dict")[1]
        assert (output.count("must be a str"), "ConfigError" in output) == (1, False)

    def test_show_takes_a_case_or_a_report_in_place_of_a_run(self, cli):
        cli("run", "--target", "mine:rude", "--json", "rude.json")
        cli("run")
        assert "[1] agent: How can I help?" in cli("show", "basics.greets")[1]
        assert "[1] agent: Go away." in cli("show", "rude.json", "basics.greets")[1]
        assert "Did you mean 'basics.greets'" in cli("show", "basics.greats")[1]
        assert "There is no run 'ffffffff'" in cli("show", "ffffffff")[1]
        assert "has no case" not in cli("show", "lost.json")[1]

    def test_runs_compared_backwards_are_pointed_out(self, cli):
        cli("run")
        cli("run", "--target", "mine:rude")
        assert "later of the two" in cli("compare", "latest", "previous")[1]
        assert "later of the two" not in cli("compare", "previous", "latest")[1]

    def test_resuming_a_complete_run_says_that_the_result_is_old(self, cli):
        cli("run")
        assert "no trial is executed" in cli("run", "--resume")[1]

    @pytest.mark.parametrize("command", ["run", "show", "init"])
    def test_a_subfolder_points_to_the_project(self, cli, monkeypatch, command):
        root = Path.cwd()
        assert "from there" not in cli("run", "--tag", "none")[1]
        monkeypatch.chdir("evals")
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(root)])
        code, output = cli(command)
        assert (code, f"in {root}. Run evalkit from there." in output) == (2, True)
        assert not Path("evals").exists()

    def test_new_takes_the_path_of_the_file(self, cli):
        assert "wrote evals/refund.py" in cli("new", "evals/refund.py")[1]

    def test_a_reader_that_leaves_costs_neither_the_report_nor_the_exit_code(self):
        reader, writer = os.pipe()
        os.close(reader)
        command = [sys.executable, "-m", "evalkit", "run", "--json", "run.json"]
        done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
        os.close(writer)
        assert (done.returncode, done.stderr, Path("run.json").exists()) == (0, b"", True)


def test_a_failing_table_does_not_hide_another_failure(cli):
    one = make_case("alone")
    table = ek.CaseTable(
        ek.CaseId("rows", version=1),
        ABOUT,
        [{"id": number} for number in range(12)],
        episode=lambda row: one.episode,
        grader=one.grader,
    )
    ek.run(make_suite(table, one), lambda turn: "no")
    output = cli("show")[1]
    assert (output.count("FAILED rows["), "FAILED alone/v1" in output) == (3, True)
    assert "9 more did not pass" in output


def test_a_waiver_that_covers_only_some_trials_says_how_many_are_left():
    judged = make_case("judged", ek.requires_judgment("kind", "It is kind."))
    both = make_suite(judged, make_case("tools", ek.never_calls("refund")))
    run = ek.run(both, lambda turn: "ok", allow_unjudged=True, store=None)
    assert run.verdict == (3, ("--allow-unjudged does not cover 1 undecided trial",))


def test_a_module_or_a_list_in_the_wrong_place_is_explained():
    with pytest.raises(ek.ConfigError, match=r"as in os\.case"):
        ek.Suite("s", [os])
    with pytest.raises(ek.ConfigError, match="Unpack a list"):
        ek.one_response_grader(ek.GraderId("g", version=1), ABOUT, [ek.contains("a")])
