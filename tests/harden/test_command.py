"""`evalkit harden`, and its reports."""

import json
import re
from pathlib import Path

import pytest

from helpers.cases import write_files
from helpers.hardening import read_entries

PROJECT = """
    import evalkit as ek
    from evalkit.harden import Transformation, with_forged
    from helpers.hardening import *

    suite, target, taxonomy = create_quiz_suite(), robust_agent, [HARD]
    shout = Transformation("shout", HARD, lambda original: f"{original.text} NOW")
    answer = create_case_answer()
    model = ScriptedModel(answer, "No.", answer, labels={"case_1": "hard"})

    def hostile(turn):
        return brittle_agent(turn).replace("Lima", "<script>alert(1)</script>\\x1b[2J\\ud800")

    async def interrupted(turn):
        if "NOW" in turn.text:
            raise KeyboardInterrupt
        return robust_agent(turn)
"""
TABLE = """
    [harden]
    weak = "evals:brittle_agent"
    dimensions = "evals:taxonomy"
"""
SHOUT = ("--transformations", "evals:shout")


@pytest.fixture(autouse=True)
def create_project():
    write_files(".", {"evals.py": PROJECT, "evalkit.toml": TABLE})


def write_config(top="", table=""):
    write_files(".", {"evalkit.toml": f"    {top}{TABLE}    {table}"})


def test_only_approved_exits_0(cli):
    code, output = cli("harden", "--rounds", "0")
    assert (code, "blind: no case" in output, "HOLD: Power is 0" in output) == (3, True, True)
    code, output = cli("harden", *SHOUT)
    assert (code, "APPROVED: Power is 100" in output) == (0, True)
    assert re.search(r"\n1 +7 +100 +100% \(7 of 7 passed\) +3 ", output)
    assert re.search(
        r"\nhard +1 +3 +3/3 +forged\.hard\.\w+ +brittle_agent fails it and passes", output
    )
    code, output = cli("harden", "--target", "evals:brittle_agent")
    assert (code, "NOT READY" in output, "only an example passes" in output) == (1, True, True)


def test_flags_override_the_table_and_the_run_threshold_is_ignored(cli):
    write_config("min_pass_rate = 0.5", "per-round = 2")
    naive = ("harden", "--target", "evals:brittle_agent", *SHOUT)
    assert (cli(*naive)[0], len(read_entries())) == (1, 2)
    write_config("", "min_pass_rate = 0")
    assert cli(*naive)[0] == 0
    assert cli(*naive, "--min-pass-rate", "70")[0] == 1
    assert cli(*naive, "--min-pass-rate", "70%")[0] == 1


@pytest.mark.parametrize(
    ("top", "table", "message"),
    [
        ("", "round = 1", "Did you mean 'rounds'?"),
        ("", 'rounds = "1"', "rounds is not valid: Input should be a valid integer"),
        ("", "per_round = 1\n    per-round = 2", "twice"),
        ("", 'seeds = "evals:robust_agent"', "Name a list of seeds"),
        ("", 'seeds = "missing.csv"', "no such file"),
        ('target = ["evals:robust_agent", "evals:brittle_agent"]', "", "one target"),
    ],
)
def test_bad_settings_exit_2(cli, top, table, message):
    write_config(top, table)
    code, output = cli("harden")
    assert code == 2
    assert message in output


def test_seeds_come_from_a_file_as_a_spreadsheet_saves_it(cli):
    rows = (
        "\ufeffText;Dimension;Answer;Like;Source\r\nSpain?;hard;;spain;me\r\nItaly?;Hard;Rome;;me"
    )
    Path("seeds.csv").write_text(rows, encoding="utf-8", newline="")
    assert cli("harden", "--seeds", "seeds.csv")[0] == 0
    assert {entry["prompt"] for entry in read_entries()} == {"Spain?", "Italy?"}


def test_several_suites_keep_their_registered_file(cli):
    more = """
    kept = with_forged(suite, "kept.json")
    other = ek.Suite("other", [suite.cases[0], create_quiz_case("Spain", "Spain?", "terse")])
    """
    write_files(".", {"evals.py": PROJECT + more, "kept.json": ""})
    write_config('suite = ["evals:other", "evals:kept"]')
    cli("lock")
    assert cli("harden", *SHOUT, "--per-round", "5", "--min-pass-rate", "50")[0] == 0
    assert len(read_entries("kept.json")) == 4
    assert cli("check", "--only", "lock")[0] == 0


def test_ctrl_c_reports_the_finished_rounds(cli):
    code, output = cli("harden", "--target", "evals:interrupted", *SHOUT, "--json", "r.json")
    assert (code, len(read_entries())) == (130, 3)
    assert "Stopped: interrupted" in output
    assert json.loads(Path("r.json").read_text())["verdict"] == "HOLD"


def test_the_reports_show_everything_as_text(cli):
    write_config("", "min_power = 100")
    write_files(".", {"more.py": "from evals import *\ntaxonomy += [ek.Dimension('<i>\\x1b[2J')]"})
    arguments = ["--model", "evals:model", "--weak", "evals:hostile", "--rounds", "1"]
    arguments += ["--dimensions", "more:taxonomy", "--per-round", "1"]
    code, output = cli("harden", *arguments, "--html", "out/r.html", "--json", "r.json")
    assert code == 3
    assert "\x1b" not in output
    page = Path("out/r.html").read_text(encoding="utf-8")
    assert not re.search("<script|<i>|<b>|\x1b", page)
    assert "&lt;script&gt;alert(1)" in page
    for report in (output, page):
        for text in ("HOLD", "Power is 50", "1 invalid", "model-labelled", "backwards"):
            assert text in report
        assert read_entries()[0]["name"] in report
    data = json.loads(Path("r.json").read_text())
    assert (data["format"], data["exit_code"]) == (1, 3)
    assert [round["power"] for round in data["rounds"]] == [0, 50]
    assert data["coverage"][0]["proof"]["agent"] == "hostile"


def test_a_report_that_cannot_be_written_is_an_error(cli):
    code, output = cli("harden", "--rounds", "0", "--html", ".")
    assert (code, "HOLD" in output, "Cannot write" in output) == (2, True, True)
