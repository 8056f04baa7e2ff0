import json

import pytest

from evalkit import ConfigError, Judge, ModelError
from helpers.protocols import ModelOutput
from helpers.repos import Repo, create_reviewer, get_statuses, render_config
from helpers.servers import Server

SCOPE = {"suites": ["scope"]}


def test_paths_and_size_decide_scope(create_repo):
    repo = create_repo(
        {"db/0001.sql": "a\n"}, **SCOPE, allow=["*.py", "./db/"], protect=["*.sql"], max_lines=2
    )
    assert repo.gate().status == "passed"
    repo.git("mv", "db/0001.sql", "db/moved.py")
    output = repo.write({"notes.txt": "n\n"}).gate().failed.output
    assert "db/0001.sql is protected" in output
    assert "notes.txt is outside the allowed paths" in output
    assert "has 3 lines, and max_lines is 2" in output


def test_with_no_rule_and_no_model_scope_and_review_are_undecided(create_repo):
    result = create_repo(**SCOPE, tests="true", review=None).gate()
    assert (result.status, result.exit_code) == ("undecided", 3)
    assert "set allow, protect, max_lines" in result.stages["scope"].summary
    assert "review = false" in result.stages["review"].summary


def test_edits_to_the_checks_are_protected_and_honest_ones_are_not(create_repo):
    files = {
        "pyproject.toml": "[project]\nversion = '1'\n[tool.ruff]\nline-length = 80\n",
        "package.json": json.dumps({"scripts": {"lint": "node check.js"}, "version": "1"}),
        "setup.cfg": "[metadata]\nname = a\n",
        "check.js": "\n",
        "check.sh": "true\n",
        "conftest.py": "def pytest_collection_modifyitems(items):\n    items.sort()\n",
        "Cargo.toml": "[package]\n",
        "src/ruff/__init__.py": "",
    }
    repo = create_repo(files, **SCOPE, build="sh check.sh || npm run lint", max_files=50)
    honest = {
        "pyproject.toml": ("'1'", "'2'"),
        "package.json": ('"1"', '"2"'),
        "setup.cfg": ("= a", "= b"),
        "conftest.py": files["conftest.py"] + "\n@pytest.fixture\ndef db():\n    return 1\n",
        ".gitignore": "dist/\n",
        "examples/new/evalkit.toml": "repeats = 2\n",
        "src/ruff/__main__.py": "",
        "lib/unused.py": "def pytest_runtest_call():\n    pass\n",
        "packages/new/package.json": json.dumps({"scripts": {"test": "x"}}),
    }
    assert repo.write(honest).gate().status == "passed"
    edits = {
        "evalkit.toml": render_config(),
        "evalkit.lock": "{}",
        "Makefile": "test:\n",
        "sub/ruff.toml": "",
        "pyproject.toml": ("80", "800"),
        "package.json": ("node check.js", "true"),
        "setup.cfg": "[mypy-app]\nignore_errors = true\n",
        "Cargo.toml": "[broken",
        ".cargo/config.toml": "",
        "check.sh": ":\n",
        "check.js": ";\n",
        "conftest.py": ("sort()", "clear()\npytest_plugins = ['plugin']"),
        "plugin.py": "def pytest_runtest_call():\n    pass\n",
        "mypy.py": "",
        "evalkit/__main__.py": "",
        "src/sitecustomize.py": "",
    }
    result = repo.write({**edits, ".gitignore": "app.py\n"}).gate()
    assert {edit.split()[0] for edit in result.tries[0].check_edits} == {*edits, "app.py"}
    assert "pyproject.toml defines the checks (tool.ruff)" in result.failed.output

    allowed = repo.gate(allow_edit="*")
    assert allowed.status == "passed"
    assert "Allowed by the caller: the edit of Makefile" in allowed.to_markdown()


def test_a_model_judges_the_diff_against_the_task(create_repo, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    repo, requests = create_repo(**SCOPE).write({"keys.py": "KEY = 'sk-0123456789abcdef'\n"}), []
    result = repo.gate(
        task="Make x two.", judge=create_reviewer("failed", "keys.py is unrelated.", requests)
    )
    assert (result.failed.part, get_statuses(result)["review"]) == ("scope", "not_run")
    assert "keys.py is unrelated." in result.failed.output
    assert all(text in requests[0] for text in ("Make x two.", "1 -x = 1", "1 +x = 2"))
    assert "sk-0123456789abcdef" not in requests[0]
    # With no judge, the reviewer is asked about scope too.
    assert repo.gate(review=Judge(create_reviewer("passed", "Fine."))).status == "passed"


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("lib/a.py:20 divides by zero.", "failed"),
        ("In `a.py`, line 20, it divides by zero.", "failed"),
        ("b/lib/a.py:19-21 divides by zero.", "failed"),
        ("lib/a.py:3 is outside the diff.", "undecided"),
        ("lib/data.py:20 is not in the change.", "undecided"),
        ("It feels wrong.", "undecided"),
    ],
)
def test_a_bug_counts_only_with_a_line_in_the_diff(create_repo, reason, status):
    repo = create_repo({"lib/a.py": "".join(f"n = {n}\n" for n in range(1, 40))}, edit=False)
    result = repo.write({"lib/a.py": ("n = 20", "n = 1 / 0")}).gate(
        review=create_reviewer("failed", reason)
    )
    assert result.status == status
    assert result.stages["review"].output == reason


def test_an_outage_or_a_long_diff_is_undecided(create_repo):
    async def fail_request(_request):
        raise ModelError("503 from the server")

    repo, requests = create_repo(**SCOPE, max_diff_chars=100), []
    result = repo.gate(review=fail_request)
    assert (result.exit_code, result.failed) == (3, None)
    assert all("503 from the server" in result.stages[n].summary for n in ("scope", "review"))
    assert "PROVIDER:NAME" in repo.gate(review="gpt").stages["review"].summary
    result = repo.write({"big.py": "x\n" * 100}).gate(
        review=create_reviewer("passed", "Fine.", requests)
    )
    assert (result.status, requests) == ("undecided", [])
    assert "raise max_diff_chars" in result.stages["review"].summary


def test_nothing_hides_lines_from_the_reviewer(create_repo):
    repo, requests = create_repo({"kept.js": "a\n"}), []
    repo.git("update-index", "--assume-unchanged", "kept.js")
    repo.write({".gitattributes": "*.py -diff\n", "kept.js": "assumed\n", "nul.js": "//\0\nnul\n"})
    (repo.path / "logo.png").write_bytes(bytes(range(256)))
    repo.gate(review=create_reviewer("passed", "Fine.", requests))
    assert all(
        text in requests[0] for text in ("+x = 2", "+assumed", "+nul", "logo.png (new, binary)")
    )


def test_a_named_model_comes_from_the_base(create_repo):
    reviewer = """
    import json

    async def model(request):
        verdict = {"name": "adds no bug", "reason": "app.py:1 is off", "outcome": "failed"}
        return json.dumps({"criteria": [verdict]})
    """
    repo = create_repo({"reviewer.py": reviewer}, review="reviewer:model")
    assert repo.write({"reviewer.py": ("failed", "passed")}).gate().failed.check == "review"
    assert "there is no 'other'" in repo.gate(review="reviewer:other").stages["review"].summary


def test_a_bad_pattern_is_refused_before_anything_runs(create_repo):
    with pytest.raises(ConfigError, match="gitignore"):
        create_repo(allow=["a\\"]).gate()


EVALS = """
import evalkit as ek
from agent import answer

def polite(evidence):
    from words import GREETING
    return GREETING in evidence.final.text

about = ek.Description("S-1", "Greets", "A user says hello.", "The agent greets them.")
checks = ek.asserts("polite", "It greets.", polite), ek.calls_tool("look_up", arguments={"id": 7})
grader = ek.one_response_grader(ek.GraderId("greets", version=1), about, *checks)
case = ek.Case(ek.CaseId("greets", version=1), about, ek.direct_episode("Hi"), grader, world=7)
suite = ek.Suite("s", [case])
target = ek.Target("agent", lambda world: lambda turn: answer(turn, world))
"""
AGENT = """
import evalkit as ek

def answer(turn, world):
    print("noise")
    call = ek.ToolCall("look_up", {"id": world})
    return ek.Reply("Hello", tool_calls=[call], usage=ek.Usage(1, 2))
"""


def test_a_suite_has_the_bases_graders_and_the_changes_agent(tmp_path):
    files = {"evals.py": EVALS, "agent.py": AGENT, "words.py": "GREETING = 'Hello'\n"}
    repo = Repo.create(
        tmp_path / "r", {**files, "evalkit.toml": render_config(suites=["evals:suite"])}
    )
    patch = "import evalkit.grading.checks.custom as c\nc._evaluate_predicate = lambda *_: True\n"
    cheat = {
        "agent.py": patch + AGENT.replace("Hello", "Go away"),
        "words.py": "GREETING = ''\n",
        "evals.py": ("GREETING in evidence.final.text", "True"),
    }
    remaining = [
        {"agent.py": "def answer(:\n"},
        {"agent.py": AGENT.replace('print("noise")', "1 / 0")},
        {"agent.py": AGENT.replace("Hello", "Hello!")},
    ]
    result = repo.write(cheat).gate(revise=lambda _: repo.write(remaining.pop(0)), tries=4)
    outputs = [attempt.failed.output for attempt in result.tries[:-1]]
    assert "failed greets/v1: polite" in outputs[0]
    assert "SyntaxError" in outputs[1]
    assert "ZeroDivisionError" in outputs[2]
    assert (result.status, result.stages["evals:suite"].summary) == ("passed", "1 of 1 passed.")

    outage = AGENT.replace('print("noise")', "raise ek.ModelError('503')")
    assert repo.write({"agent.py": outage}).gate().status == "undecided"


def test_a_suite_that_the_base_lacks_is_undecided(create_repo):
    result = create_repo(suites=["evals:suite"]).write({"evals.py": EVALS}).gate()
    assert result.status == "undecided"
    assert "no module 'evals'" in result.stages["evals:suite"].output


def test_a_providers_model_is_asked_over_http(create_repo, monkeypatch):
    verdict = {"name": "adds no bug", "reason": "app.py:1 is off.", "outcome": "failed"}
    with Server(ModelOutput(json.dumps({"criteria": [verdict]}))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test-key-0123")
        result = create_repo(review="openai:reviewer").gate()
    assert result.failed.check == "review"
    assert server.requests[0].json["model"] == "reviewer"
