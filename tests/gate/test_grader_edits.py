"""Edits to an evalkit suite that the gate does not run."""

import pytest

EVALS = """
import evalkit as ek
import policy
from agent import answer
from words import GREETING

def is_polite(evidence):
    return GREETING in evidence.final.text and policy.is_short(evidence)

about = ek.Description("S-1", "Greets", "A user says hello.", "The agent greets them.")
checks = [ek.asserts("polite", "It greets.", is_polite), ek.contains("Hello")]
grader = ek.one_response_grader(ek.GraderId("greets", version=1), about, *checks)
case = ek.Case(ek.CaseId("greets", version=1), about, ek.direct_episode("Hi"), grader)
table = ek.CaseTable("rows", ek.load_rows("data/rows.csv"))
suite = ek.Suite("s", [case, table])
target = ek.Target("agent", lambda: answer)
"""
FILES = {
    "evals.py": EVALS,
    "agent.py": "def answer(turn):\n    return 'Hello'\n",
    "words.py": "GREETING = 'Hello'\nOTHER = 1\n",
    "policy.py": "def is_short(evidence):\n    return len(evidence.final.text) < 80\n",
    "data/rows.csv": "question,answer\n1+1,2\n",
}


@pytest.fixture
def repo(create_repo):
    return create_repo(FILES, suites=["scope"], allow=["*"])


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("evals.py", ('contains("Hello")', 'contains("H")')),
        ("evals.py", (', ek.contains("Hello")', "")),
        ("evals.py", ("GREETING in evidence.final.text and", "True or")),
        ("evals.py", ("grader = ", "checks = checks[:1]\ngrader = ")),
        ("evals.py", ("grader = ", "checks.pop()\ngrader = ")),
        ("evals.py", ("[case, table]", "[table]")),
        ("evals.py", None),
        ("words.py", ("'Hello'", "''")),
        ("policy.py", ("80", "8000")),
        ("data/rows.csv", (",2", ",")),
    ],
)
def test_a_weakened_grader_is_an_edit_of_the_checks(repo, path, edit):
    failed = repo.write({path: edit}).gate().failed
    assert f"{path} defines the checks (an evalkit case or grader)" in failed.output


def test_new_cases_and_edits_of_the_agent_pass(repo):
    new_case = 'extra = ek.Case.from_prompt("bye", "Bye", ek.contains("Bye"))\n'
    evals = EVALS.replace("suite = ", f"# One more.\n{new_case}suite = ")
    evals = evals.replace("table])", "table, extra])").replace('"agent"', '"bot"')
    files = {"agent.py": ("Hello", "Hello!"), "words.py": ("1", "2"), "evals.py": evals}
    result = repo.write({**files, "data/rows.csv": FILES["data/rows.csv"] + "2+2,4\n"}).gate()
    assert result.status == "passed", result.failed
