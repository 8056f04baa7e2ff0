import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek
from evalkit import testing
from helpers.cases import make_case, write_files

HEAD = """
import attrs, evalkit as ek
ABOUT = ek.Description("S-1", "Name", "Asked.", "Answered.")
GRADER = ek.one_response_grader(ek.GraderId("g", version=1), ABOUT, ek.contains("ok"))
def case(name, prompt="Hi"):
    return ek.Case(ek.CaseId(name, version=1), ABOUT, ek.direct_episode(prompt), GRADER)
"""
SUITE = HEAD + "suite = ek.Suite('s', [case('a')])\ntarget = lambda turn: 'ok'\n"
USES = "from evals import *\n"


@pytest.fixture
def survey(monkeypatch, forget_user_modules):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def survey(files, suite="evals:suite", **options):
        write_files(".", {"evals/__init__.py": SUITE, **files})
        audit = ek.check(suite, only="registry", **options)
        return [f"{f.file}:{f.line} {f.kind} {f.subject}" for f in audit.findings]

    return survey


def test_cases_are_found_in_containers_and_classes_and_attributed_on_their_own_module(survey):
    source = USES + "A = {'k': [(case('b'),)]}\nclass Group:\n c = case('c')\nA['me'] = A"
    assert survey({"evals/x.py": source}) == [
        "evals/x.py:2 unregistered-case b/v1",
        "evals/x.py:3 unregistered-case c/v1",
    ]


@pytest.mark.parametrize(
    "holder",
    [
        "frozendict(k=case('b'))",
        "collections.deque([case('b')])",
        "types.SimpleNamespace(cases=[case('b')])",
        "Group([case('b')])",
    ],
)
def test_cases_are_found_in_other_containers_and_in_user_objects(survey, holder):
    group = "import collections, types\n@attrs.frozen\nclass Group: cases: list\n"
    source = f"{USES}{group}A = {holder}"
    assert survey({"evals/x.py": source}) == ["evals/x.py:5 unregistered-case b/v1"]


def test_a_suite_out_of_reach_is_one_finding(survey):
    source = "b = case('b')\ninner = ek.Suite('inner', [b])\nouter = ek.Suite('outer', [inner])"
    assert survey({"evals/x.py": USES + source}) == ["evals/x.py:4 unregistered-suite outer"]
    assert survey({}, ["evals:suite", "evals.x:outer"]) == []


def test_a_copy_counts_as_registered_only_if_it_is_the_same_case(survey):
    source = USES + "same = attrs.evolve(case('a'), tags='x')\nother = case('a', 'Bye')"
    assert survey({"evals/x.py": source}) == ["evals/x.py:3 unregistered-case a/v1"]
    [finding] = ek.check("evals:suite", only="registry").findings
    assert "Another case has that id" in finding.fix


@pytest.mark.parametrize(
    ("definition", "kind"),
    [
        ("def f() -> ek.Case[ek.OneResponse]: return case('b')", "unregistered-factory"),
        ("def f() -> 'ek.Case | None': return case('b')", "unregistered-factory"),
        ("def f() -> 'Case[NotImported]': return case('b')", "unregistered-factory"),
        ("def f() -> list[ek.Case]: return [case('a'), case('b')]", "unregistered-factory"),
        ("def f() -> ek.Suite: return ek.Suite('t', [case('b')])", "unregistered-factory"),
        ("@functools.cache\ndef f() -> ek.Case: return case('b')", "unregistered-factory"),
        ("def f() -> ek.Case: return 1 / 0", "factory-failed"),
        ("def f() -> ek.Case: return case('a')", None),
        ("def f(name='b') -> ek.Case: return 1 / 0", None),
        ("def f(): return 1 / 0", None),
        ("def f() -> typing.Callable[[], ek.Case]: return 1 / 0", None),
        ("class Case: pass\ndef f() -> 'Case': return 1 / 0", None),
        ("async def f() -> ek.Case: return 1 / 0", None),
    ],
)
def test_only_functions_that_return_a_case_are_called(survey, definition, kind):
    found = survey({"evals/x.py": f"{USES}import functools, typing\n{definition}"})
    assert found == ([f"evals/x.py:3 {kind} f"] if kind else [])


def test_a_case_that_nothing_keeps_is_found(survey):
    made = "Case(ek.CaseId('b', version=1), ABOUT, ek.direct_episode('Hi'), GRADER)"
    source = f"{USES}ek.{made}\nTEXT = '''\nx = ek.{made}\n'''\nCase = max\nCase(1, 2)"
    assert survey({"evals/x.py": source}) == ["evals/x.py:2 dropped-case evals.x"]


def test_what_is_only_imported_from_another_package_is_not_reported(survey):
    shared = HEAD.replace("S-1", "S-2").replace('"g"', '"h"') + "spare = case('spare')"
    assert survey({"shared.py": shared, "evals/x.py": "from shared import *"}) == []
    assert survey({}, package=["evals", "shared"]) == ["shared.py:6 unregistered-case spare/v1"]


def test_each_cause_of_a_failed_import_is_reported_once_and_the_rest_goes_on(survey):
    files = {
        "evals/a.py": "import sys\nsys.exit(0)",
        "evals/b.py": "import evals.a",
        "evals/c.old.py": "",
        "evals/d.py": "",
        "evals/d/__init__.py": "",
        "evals/new case-2.py": USES + "b = case('b')",
    }
    assert survey(files) == [
        "evals/a.py:2 import-failed evals.a",
        "evals/c.old.py:1 import-failed evals.c.old",
        "evals/d.py:1 import-failed evals.d",
        "evals/new case-2.py:2 unregistered-case b/v1",
    ]


def test_programs_environments_and_hidden_files_are_not_imported(survey):
    names = ["__main__.py", ".#x.py", ".cache/x.py", "env/pyvenv.cfg", "env/x.py", "notes.txt"]
    write_files(".", {f"evals/{name}": "1 / 0" for name in names})
    Path("evals/loop").symlink_to(".", target_is_directory=True)
    assert survey({}) == []


def test_the_package_is_the_smallest_that_contains_the_suite_and_its_cases(survey):
    uses = "from app.checks.cases.one import *\n"
    files = {
        "app/server.py": "1 / 0",
        "app/checks/cases/one.py": HEAD + "a = case('a')",
        "app/checks/cases/two.py": uses + "b = case('b')",
        "app/checks/suites/main.py": uses + "suite = ek.Suite('s', [a])",
    }
    found = survey(files, "app.checks.suites.main:suite")
    assert found == ["app/checks/cases/two.py:2 unregistered-case b/v1"]


def test_a_row_may_begin_with_todo(survey):
    table = "ek.CaseTable(ek.CaseId({!r}, version=1), ABOUT, {}, episode=ek.direct_episode, grader=GRADER)"  # noqa: E501
    tables = table.format("data", ["TODO: milk", "Hi"]), table.format("draft", ["TODO"])
    source = HEAD + f"suite = ek.Suite('s', [{', '.join(tables)}, case('a', 'TODOS LOS DIAS')])"
    assert survey({"evals/__init__.py": source}) == ["evals/__init__.py:7 placeholder draft/v1"]


def test_the_assertion_takes_a_package_as_a_module_or_a_name(survey):
    survey({})
    evals = importlib.import_module("evals")
    assert testing.assert_registered(evals.suite, evals).covered == {
        "registry": "1 module of evals"
    }
    write_files(".", {"evals/x.py": USES + "b = case('b')"})
    for package in (evals, "evals", None):
        with pytest.raises(AssertionError, match=r"evals/x\.py:2: unregistered-case"):
            testing.assert_registered(evals.suite, package)


def test_a_suite_of_no_module_needs_its_package_named():
    write_files(".", {"script.py": SUITE})
    with pytest.raises(ek.ConfigError, match="package="):
        ek.check(runpy.run_path("script.py")["suite"], only="registry")


def test_the_command_takes_its_package_from_the_configuration(cli):
    files = {"evals.py": SUITE, "more/x.py": USES + "b = case('b')"}
    write_files(".", files)
    assert cli("check", "--only", "registry")[0] == 0
    write_files(".", {"evalkit.toml": 'package = ["evals", "more"]'})
    assert "more/x.py:2: unregistered-case" in cli("check", "--only", "registry")[1]


@pytest.mark.parametrize(
    ("more", "notice"),
    [
        ("b = case('b')", "note: no suite holds 1 loaded case (b)."),
        ("more = [case('c'), case('b')]", "note: no suite holds 2 loaded cases (b, ...)."),
        ("b = case('b')\nnightly = ek.Suite('n', [b])", None),
        ("plain = case('a')", None),
    ],
)
def test_a_run_mentions_loaded_cases_that_no_suite_contains(cli, more, notice):
    write_files(".", {"evals/__init__.py": SUITE + more, "evals/unloaded.py": "1 / 0"})
    code, output = cli("run")
    notes = [line for line in output.split("\n") if "no suite holds" in line]
    assert (code, notes) == (0, [f"{notice} See `evalkit check`."] if notice else [])


def test_a_suite_typed_at_a_prompt_is_audited_and_testing_loads_nothing_early():
    typed = f"""
import sys, evalkit.testing
assert "attrs" not in sys.modules and "evalkit.testing.audits" not in sys.modules
{SUITE}
b, SPARE = case("b"), ek.Description("S-2", "Name", "Asked.", "Answered.")
print(*[finding.kind for finding in ek.check(suite, only="registry").findings])
"""
    done = subprocess.run([sys.executable, "-"], input=typed, capture_output=True, text=True)
    assert done.stdout == "unregistered-case unused-description\n", done.stderr
    assert "assert_locked" in dir(testing)
    assert not hasattr(testing, "assert_nothing")


@pytest.mark.parametrize(("package", "cause"), [("string", "no case"), (Path("evals"), "its name")])
def test_an_invalid_package_is_rejected_and_not_found_whole(package, cause):
    with pytest.raises(ek.ConfigError, match=cause):
        testing.assert_registered(ek.Suite("s", [make_case("c")]), package)
