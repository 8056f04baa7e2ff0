"""The pytest plugin, driven as a user would: pytest runs on a small project."""

import asyncio
import gc
import os
import subprocess
import sys
import textwrap
import xml.etree.ElementTree as xml
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import ROOT, write_files

PREAMBLE = """\
import asyncio, os, pathlib, pytest
import evalkit as ek
from evalkit.testing import suite_tests
from helpers.cases import make_case, make_suite

def good(turn): return "ok"
def bad(turn): return "no"
def echo(turn): return turn.text
"""
MIXED = """
CASES = make_case("a", prompt="ok"), make_case("b"), make_case("c", prompt="ok")
test_s = suite_tests(make_suite(*CASES), echo{})
"""
BASE_ARGUMENTS = ("-p", "evalkit", "--strict-markers", "-W", "error", "--assert=plain")


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Write test_it.py if a body is given, and run pytest with no plugin but this one."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    pytester.chdir()

    def unload_test_modules(_snapshot):
        # pytester unloads every new module, but resolved lazy imports would keep the old ones.
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", unload_test_modules)

    def run(body=None, *args):
        if body is not None:
            write_files(pytester.path, {"test_it.py": PREAMBLE + textwrap.dedent(body)})
        return pytester.runpytest_inprocess(*BASE_ARGUMENTS, *args, no_reraise_ctrlc=True)

    return run


def load_statuses():
    """The latest run's trials, as {(case, target): status}."""
    return {(t.case_id.key, t.target): t.status for t in ek.load_run().trials}


def test_each_case_on_each_target_is_a_test_and_all_are_one_run(run_pytest, cli):
    body = 'test_s = suite_tests(make_suite(make_case("a"), make_case("b")), [good, bad])'
    result = run_pytest(body, "-v", "--junitxml=out.xml", "-o", "junit_family=xunit1")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["test_it.py::test_s[[]a-good[]] PASSED*", "NOT PASSED *2 of 4*"])
    assert load_statuses() == {
        (name, target): status
        for name in "ab"
        for target, status in [("good", "passed"), ("bad", "failed")]
    }
    assert ek.load_run().info.finished is not None
    assert "FAILED: 2 of 4 passed, 2 failed" in cli("show")[1]
    locations = {(t.get("file"), t.get("line")) for t in xml.parse("out.xml").iter("testcase")}
    assert locations == {("test_it.py", str(PREAMBLE.count("\n")))}


def test_a_failure_shows_the_transcript_as_text_with_no_traceback(run_pytest):
    result = run_pytest("""
        def rude(turn): return "no\\x1b[2J\\n::error::x \\ud83d"
        test_s = suite_tests(make_case("a", prompt="Is it fine?"), rude)
    """)
    result.stdout.fnmatch_lines(["failed: contains('ok'): *", "*| [[]0[]] user: Is it fine?"])
    output = result.stdout.str()
    assert "agent: no\\x1b[2J" in output
    assert "\x1b" not in output and "\n::error" not in output and "evalkit/" not in output


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["-k", "one and good"], {("one", "good")}),
        (["-m", "fast"], {("one", "good"), ("one", "echo")}),
        (["-m", "evalkit and not fast", "-k", "echo"], {("two", "echo")}),
        (
            ["test_it.py::test_s[one-echo]", "test_it.py::test_s[two-good]"],
            {("one", "echo"), ("two", "good")},
        ),
    ],
)
def test_the_plan_is_the_selected_tests(run_pytest, args, expected):
    body = """
        cases = make_case("one", prompt="ok", tags="fast"), make_case("two", prompt="ok")
        test_s = suite_tests(make_suite(*cases), [good, echo])
    """
    assert run_pytest(body, *args).ret == 0
    run = ek.load_run()
    assert (set(load_statuses()), run.exit_code, run.info.planned) == (expected, 0, len(expected))


def test_no_tag_can_skip_or_excuse_a_test(run_pytest):
    body = """
        tags = ["skip", "xfail", "parametrize", "parametrise", "not", "_x", "owner: ana (ops)"]
        test_s = suite_tests(make_case("a", tags=tags), bad)
    """
    chosen = "tag_skip and tag_xfail and tag_not and tag__x and owner__ana__ops_"
    run_pytest(body, "-m", chosen).assert_outcomes(failed=1)


def test_x_leaves_the_run_incomplete_and_lf_executes_only_what_failed(run_pytest, cli):
    run_pytest(MIXED.format(""), "-x").assert_outcomes(passed=1, failed=1)
    assert ek.load_run().info.stop.kind == "fail_fast"
    assert "1 of 3 passed, 1 failed, 1 never reached" in cli("show")[1]
    run_pytest(None, "--lf").assert_outcomes(failed=1)
    assert (load_statuses(), ek.load_run().missing) == ({("b", "echo"): "failed"}, 0)


@pytest.mark.parametrize("flag", ["--collect-only", "--setup-plan", "-knothing"])
def test_nothing_is_stored_where_nothing_is_executed(run_pytest, flag):
    run_pytest(MIXED.format(""), flag)
    assert not Path(".evalkit").exists()


OPT_IN = (
    'test_s = suite_tests(make_suite(make_case("safe"), make_case("risky", opt_in=True)), good{})'
)


@pytest.mark.parametrize(
    ("options", "args", "played"),
    [
        ("", [], {"safe"}),
        ("", ["-k", "safe or risky"], {"safe"}),
        ("", ["test_it.py::test_s"], {"safe"}),
        (", cases=['safe', 'ris']", [], {"safe"}),
        (", cases='risky'", [], {"risky"}),
        ("", ["test_it.py::test_s[risky-good]"], {"risky"}),
        ("", ["--evalkit-allow-opt-in"], {"safe", "risky"}),
    ],
)
def test_opt_in_cases_run_only_if_named_exactly_or_allowed(run_pytest, options, args, played):
    assert run_pytest(OPT_IN.format(options), *args).ret == 0
    assert {name for name, _ in load_statuses()} == played


def test_a_suite_of_opt_in_cases_alone_runs_nothing(run_pytest):
    result = run_pytest('test_s = suite_tests(make_case("risky", opt_in=True), good)')
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.assert_outcomes(deselected=1)


UNMEASURED = """
    cases = make_suite(
        make_case("fine"),
        make_case("unjudged", ek.requires_judgment("kind", "It is kind.")),
        make_case("uncaptured", ek.never_calls("refund")),
        make_case("crashed", ek.asserts("odd", "It is odd.", lambda evidence: 1 / 0)),
        make_case("needy", needs="NOT_SET_ANYWHERE"),
    )
    test_s = suite_tests(cases, good)
"""
WAIVERS = ("--evalkit-allow-skipped", "--evalkit-allow-unjudged")


def test_what_was_not_measured_fails_and_the_waivers_are_narrow(run_pytest):
    result = run_pytest(UNMEASURED)
    result.assert_outcomes(passed=1, failed=4)
    result.stdout.fnmatch_lines(
        ["*add --evalkit-judge, or --evalkit-allow-unjudged*", "skipped: needs NOT_SET_ANYWHERE*"]
    )
    run_pytest(None, *WAIVERS).assert_outcomes(passed=2, skipped=1, failed=2)
    assert run_pytest(None, *WAIVERS, "-k", "fine or unjudged or needy").ret == 0
    assert ek.load_run().exit_code == 0


def test_skipping_everything_does_not_pass_even_with_the_waiver(run_pytest):
    result = run_pytest(UNMEASURED, *WAIVERS, "-k", "needy")
    assert (result.ret, ek.load_run().exit_code) == (1, 3)
    result.stdout.fnmatch_lines(["*nothing was measured: set NOT_SET_ANYWHERE"])


def test_pytests_own_marks_cannot_make_a_failed_run_pass(run_pytest):
    result = run_pytest("pytestmark = pytest.mark.xfail" + MIXED.format(""))
    result.assert_outcomes(xpassed=2, xfailed=1)
    assert result.ret == 1


@pytest.mark.parametrize(("least", "code"), [(2, 0), (3, 1)])
def test_repeats_are_one_test_and_real_calls(run_pytest, least, code):
    result = run_pytest(f"""
        answers = iter(["ok", "no"] * 2)
        async def flaky(turn): return next(answers)
        test_s = suite_tests(make_case(), flaky, repeats=4, min_passes={least})
    """)
    run = ek.load_run()
    assert (result.ret, run.exit_code, run.summary) == (code, code, "2 of 4 passed, 2 failed")


@pytest.mark.parametrize(("rate", "code"), [(0.6, 0), (0.7, 1)])
def test_a_pass_rate_is_decided_for_the_complete_run(run_pytest, rate, code):
    result = run_pytest(MIXED.format(f", min_pass_rate={rate}"))
    result.assert_outcomes(passed=2, xfailed=1)
    assert (result.ret, ek.load_run().exit_code) == (code, code)


def test_a_pass_rate_does_not_hide_a_case_that_never_passes(run_pytest):
    result = run_pytest(MIXED.format(", min_pass_rate=0.5, repeats=2"))
    result.assert_outcomes(passed=2, failed=1)


def test_a_budget_stops_the_suite_but_not_the_other_tests(run_pytest):
    result = run_pytest("""
        def costly(turn): return ek.Reply("ok", usage=ek.Usage(cost=1.0))
        test_s = suite_tests(make_suite(*map(make_case, "abc")), costly, max_cost=2)
        test_t = suite_tests(make_suite(*map(make_case, "ab")), costly, max_cost=2)
        def test_other(): pass
    """)
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(["never reached: stopped at the budget of $2"])
    capped = ek.load_run("previous")
    assert (capped.info.stop.kind, capped.missing, ek.load_run().exit_code) == ("budget", 1, 0)


def test_a_refused_key_stops_the_suite_after_one_call(run_pytest):
    result = run_pytest("""
        def refused(turn): raise ek.ServiceError("401: check the key", status=401, fatal=True)
        test_s = suite_tests(make_suite(*map(make_case, "abc")), refused)
    """)
    result.assert_outcomes(failed=3)
    assert (load_statuses(), ek.load_run().exit_code) == ({("a", "refused"): "errored"}, 2)


def test_the_command_line_can_resume_what_x_left(run_pytest, cli):
    run_pytest(MIXED.format("") + "all = make_suite(*CASES)", "-x")
    code, output = cli("run", "--suite", "test_it:all", "--target", "test_it:echo", "--resume")
    assert code == 1 and "2 of 3 trials are done" in output
    assert ek.load_run().summary == "2 of 3 passed, 1 failed"


def test_it_works_where_a_fixture_keeps_a_loop_running(run_pytest):
    async def run_inside_loop():
        return run_pytest(MIXED.format(""))

    asyncio.run(run_inside_loop()).assert_outcomes(passed=2, failed=1)


def test_ctrl_c_keeps_finished_trials_and_tears_the_agent_down(run_pytest):
    result = run_pytest("""
        import contextlib, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        async def agent(turn):
            if turn.text == "wait":
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(60)
            return "ok"
        @contextlib.asynccontextmanager
        async def factory():
            yield agent
            with open("closed", "a") as log: log.write("x")
        cases = make_case("a"), make_case("b", prompt="wait", opt_in=True), make_case("c")
        test_s = suite_tests(make_suite(*cases), ek.Target("t", factory), allow_opt_in=True)
    """)
    assert (result.ret, ek.load_run().exit_code) == (pytest.ExitCode.INTERRUPTED, 130)
    assert load_statuses() == {
        ("a", "t"): "passed",
        ("b", "t"): "errored",
    }  # b is not played again.
    assert Path("closed").read_text() == "xx"


def test_tests_share_one_loop_and_scope_which_is_closed_at_the_end(run_pytest):
    result = run_pytest("""
        from evalkit.core.scope import run_scope
        seen = set()
        async def close(): pathlib.Path("closed").touch()
        async def agent(turn):
            seen.add((asyncio.get_running_loop(), run_scope.get()))
            run_scope.get().add_close_callback(close)
            return "ok"
        test_s = suite_tests(make_suite(*map(make_case, "abc")), agent)
        def test_after(): assert len(seen) == 1 and not os.path.exists("closed")
    """)
    result.assert_outcomes(passed=4)
    assert Path("closed").exists()


def test_fixtures_apply_and_their_secrets_are_removed(run_pytest):
    write_files(".", {"evalkit.toml": 'secret_env = "DOOR"'})
    result = run_pytest("""
        @pytest.fixture
        def setting(monkeypatch, tmp_path):
            monkeypatch.chdir(tmp_path)
            monkeypatch.setenv("DOOR", "plum" + "-42")
            monkeypatch.setenv("SHOP_API_KEY", "sk-" + "0123456789")
        def leaky(turn): return f"{os.environ['DOOR']} {os.environ['SHOP_API_KEY']}"
        test_s = pytest.mark.usefixtures("setting")(suite_tests(make_case(needs="DOOR"), leaky))
    """)
    assert ek.load_run().trials[0].responses[0].text == "[redacted] [redacted]"
    assert "plum-42" not in result.stdout.str() and "0123456789" not in result.stdout.str()


def test_running_a_test_again_cannot_replace_its_failure(run_pytest):
    twice = """
        from _pytest.runner import runtestprotocol
        def pytest_runtest_protocol(item):
            runtestprotocol(item, log=False)
    """
    write_files(".", {"conftest.py": twice})
    body = """
        answers = iter(["no", "ok"])
        test_s = suite_tests(make_case(), lambda turn: next(answers))
    """
    run_pytest(body).assert_outcomes(failed=1)


def test_flags_override_arguments_which_override_the_projects_settings(run_pytest, monkeypatch):
    evals = f"{PREAMBLE}\nall = make_suite(make_case('a', tags='x'), make_case('b'))"
    settings = 'suite = "ev:all"\ntarget = "ev:good"\nstore = "runs"\nrepeats = 2\ntags = "x"'
    tests = (
        f"{PREAMBLE}\ntest_s = suite_tests()\ntest_t = suite_tests('ev:all', 'ev:bad', repeats=3)"
    )
    write_files(".", {"ev.py": evals, "evalkit.toml": settings, "tests/test_it.py": tests})
    monkeypatch.chdir("tests")
    run_pytest().assert_outcomes(passed=1, failed=1)
    runs = [ek.load_run(name, store="../runs") for name in ("previous", "latest")]
    assert [run.summary for run in runs] == ["2 of 2 passed", "0 of 3 passed, 3 failed"]
    flags = "--evalkit-target=ev:good", "--evalkit-repeats=1", "--evalkit-store=here"
    run_pytest(None, *flags).assert_outcomes(passed=2)
    assert ek.load_run(store="here").summary == "1 of 1 passed"


def test_a_judge_decides_undecided_checks(run_pytest):
    result = run_pytest("""
        import json
        async def model(request):
            verdict = {"name": "kind", "reason": "It is.", "cites": [1], "outcome": "passed"}
            return json.dumps({"criteria": [verdict]})
        kind = make_case("a", ek.requires_judgment("kind", "It is kind."))
        test_s = suite_tests(kind, good, judge=ek.Judge(model))
        test_t = suite_tests(kind, good, judge="test_it:model")
    """)
    result.assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("test_s = suite_tests(make_case(), good, repeat=2)", "test_it.py:9: *'repeat'*repeats*"),
        ("test_s = suite_tests(make_case(), good, fail_fast=True)", "Run `pytest -x`"),
        ("test_s = suite_tests(make_case(), good, store=None)", "store must be a directory"),
        ("test_s = suite_tests(make_case(), good, store='test_it.py')", "Cannot use the store"),
        ("test_s = suite_tests(make_case(), good, tags='fats')", "No case has the tag 'fats'"),
        ("test_s = suite_tests(make_case(), good, limit=0)", "limit must be"),
        ("test_s = suite_tests(make_case(), [])", "No target was given"),
        ("test_s = suite_tests(make_case())", "No target is set"),
        ("support = suite_tests(make_case(), good)", "Name it test_support"),
        (
            "test_s = suite_tests(make_case('a', ek.never_calls('refnud')),"
            " ek.Target('t', lambda: good, tools='refund'))",
            "test_it.py::test_s: *'refnud'*refund",
        ),
        (
            "@pytest.fixture(autouse=True, params=[1, 2])\ndef variant(): pass\n"
            "test_s = suite_tests(make_case(), good)",
            "collected twice",
        ),
    ],
)
def test_a_configuration_error_is_reported_with_no_traceback(run_pytest, body, message):
    result = run_pytest(body)
    lines = [*result.outlines, *result.errlines]
    pytest.LineMatcher(lines).fnmatch_lines([f"*{message}*"])
    assert result.ret not in (0, pytest.ExitCode.INTERNAL_ERROR)
    assert not any("evalkit/" in line or "Traceback" in line for line in lines)


@pytest.mark.parametrize(
    "body",
    [
        "test_s = suite_tests(make_case(), good, repeats=os.environ['SHOP_API_KEY'])",
        "test_s = suite_tests(make_case(), good, tags=os.environ['DECLARED'])",
        "test_s = suite_tests(make_case(), good, cases='value-' + 'of-mine', "
        "secrets='value-of-mine')",
        "def agent(world: int): return good\n"
        "test_s = suite_tests(make_case(world=os.environ['DECLARED']), "
        "ek.Target('t', agent, tools=[]))",
    ],
)
def test_configuration_errors_are_redacted(run_pytest, pytester, monkeypatch, body):
    monkeypatch.setenv("SHOP_API_KEY", "k3y-0f-th3-sh0p")
    monkeypatch.setenv("DECLARED", "declared-value")
    write_files(pytester.path, {"evalkit.toml": "secret_env = 'DECLARED'"})
    result = run_pytest(body)
    output = "\n".join([*result.outlines, *result.errlines])
    assert "[redacted]" in output
    assert not any(value in output for value in ("k3y-0f", "declared-value", "value-of-mine"))


def test_a_run_is_stored_although_a_later_test_deletes_the_store(run_pytest):
    result = run_pytest("""
        import shutil
        test_s = suite_tests(make_case(), good)
        def test_cleanup(): shutil.rmtree(".evalkit")
    """)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*was deleted during run*"])
    assert (result.ret, ek.load_run().summary) == (0, "1 of 1 passed")


def test_without_the_plugin_the_test_fails(run_pytest, pytester):
    write_files(".", {"test_it.py": PREAMBLE + "test_s = suite_tests(make_case(), good)"})
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*not loaded. Add -p evalkit*"])


def test_30_cases_under_xdist_are_one_complete_run(run_pytest):
    body = """
        def agent(turn): return f"{turn.text} {os.getpid()}"
        cases = [make_case(f"c{n}", prompt="ok" if n else "no", tags="fast") for n in range(30)]
        test_s = suite_tests(make_suite(*cases, make_case("slow")), agent)
        unfit = make_case("unfit", ek.never_calls("refnud"), tags="fast")
        test_t = suite_tests(unfit, ek.Target("t", lambda: good, tools="refund"))
    """
    result = run_pytest(body, "-p", "xdist", "-n", "3", "-m", "fast")
    result.assert_outcomes(passed=29, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*names the tool 'refnud'*"])
    run = ek.load_run()
    assert (run.summary, run.exit_code) == ("29 of 30 passed, 1 failed", 1)
    assert run.info.finished is not None
    assert len({trial.responses[0].text.split()[1] for trial in run.trials}) == 3
    with pytest.raises(ek.ConfigError, match="1 run stored"):
        ek.load_run("previous")


def test_an_xdist_run_is_stored_although_its_agent_deletes_the_store(run_pytest):
    body = """
        import shutil
        def agent(turn):
            shutil.rmtree(".evalkit", ignore_errors=True)
            return "ok"
        test_s = suite_tests(make_suite(*(make_case(f"c{n}") for n in range(4))), agent)
    """
    result = run_pytest(body, "-p", "xdist", "-n", "1")
    run = ek.load_run()
    assert (result.ret, run.summary) == (0, "4 of 4 passed")
    assert run.info.finished is not None


def test_a_project_with_no_suite_loads_only_the_entry_point(tmp_path):
    test = """
        import sys
        def test_modules():
            loaded = {name for name in sys.modules if name.startswith("evalkit")}
            assert loaded == {"evalkit", "evalkit.testing", "evalkit.testing.plugin"}
    """
    write_files(tmp_path, {"test_plain.py": test})
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "evalkit"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "body",
    [
        "suite_tests(make_suite(), bad)",
        "test_s = suite_tests(make_suite(), bad)\ntest_s = suite_tests(make_suite(), good)",
        "test_all = [suite_tests(make_suite(), bad)]",
        "for target in bad, good:\n    test_s = suite_tests(make_suite(), target)",
        "def declare(): suite_tests(make_suite(), bad)\ndeclare()",
        "class Checks:\n    test_s = suite_tests(make_suite(), bad)",
        "import declaring",
    ],
)
def test_a_result_that_pytest_would_not_collect_is_an_error(run_pytest, pytester, body):
    write_files(pytester.path, {"declaring.py": PREAMBLE + "suite_tests(make_suite(), bad)"})
    result = run_pytest(f"{body}\ndef test_other(): pass")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*.py:*: pytest does not collect the result of this suite_tests*"])


def test_a_suite_in_conftest_is_an_error(run_pytest, pytester):
    write_files(
        pytester.path, {"conftest.py": PREAMBLE + "test_s = suite_tests(make_suite(), bad)"}
    )
    run_pytest("def test_other(): pass").stdout.fnmatch_lines(["*conftest.py:*does not collect*"])


@pytest.mark.parametrize(
    "body",
    [
        "def test_s(): suite_tests(make_suite(), bad)",
        "@pytest.fixture\ndef declared(): return suite_tests()\ndef test_s(declared): pass",
    ],
)
def test_a_call_inside_a_test_or_fixture_is_an_error(run_pytest, body):
    result = run_pytest(body)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*called inside a test or fixture*ek.run*"])


def test_a_result_may_be_assigned_indirectly(run_pytest, pytester):
    shared = "TESTS = {name: suite_tests(make_suite(), good) for name in 'ab'}"
    write_files(pytester.path, {"declaring.py": PREAMBLE + shared})
    body = """
        from declaring import TESTS
        test_a = TESTS["a"]
        globals()["test_b"] = pytest.mark.evalkit(suite_tests(make_suite(), good))
        class TestGroup:
            test_c = staticmethod(suite_tests(make_suite(), good))
    """
    run_pytest(body).assert_outcomes(passed=3)
    run_pytest(None, "test_it.py::test_a").assert_outcomes(passed=1)


def test_workers_that_would_overwrite_each_others_trials_are_refused(run_pytest):
    body = "test_s = suite_tests(make_suite(), good)"
    result = run_pytest(body, "-p", "xdist", "-n", "2", "--dist", "each")
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*--dist each, the workers would overwrite*"])


@pytest.mark.parametrize(
    ("options", "exit_code"),
    [("", 1), ("thresholds=[]", 0), ("thresholds=[ek.Threshold('quality', minimum=0.4)]", 0)],
)
def test_a_threshold_applies_to_the_run_and_not_to_each_test(run_pytest, options, exit_code):
    write_files(".", {"evalkit.toml": 'thresholds = [{name = "quality", minimum = 0.5}]'})
    result = run_pytest(f"""
        from helpers.measured import build_scored_suite, create_agent
        test_s = suite_tests(build_scored_suite(2), create_agent([0.2, 0.6]), {options})
    """)
    result.assert_outcomes(passed=2)
    assert (result.ret, "below the minimum" in result.stdout.str()) == (exit_code, bool(exit_code))


def test_each_report_has_its_own_tests_name_and_the_declarations_line(run_pytest):
    body = "class TestIt: test_s = staticmethod(suite_tests(make_case('a'), [good, echo]))"
    reports = run_pytest(body).reprec.getreports("pytest_runtest_logreport")
    assert {report.location for report in reports} == {
        ("test_it.py", PREAMBLE.count("\n"), f"TestIt.test_s[a-{name}]")
        for name in ("good", "echo")
    }


@pytest.mark.parametrize("args", [(), ("-m", "evalkit")])
def test_other_tests_keep_the_garbage_collectors_threshold(run_pytest, args):
    threshold = gc.get_threshold()
    body = f"""
        import gc
        test_s = suite_tests(make_case(), good)
        def test_other(): assert gc.get_threshold() == {threshold}
    """
    assert run_pytest(body, *args).ret == 0
    assert gc.get_threshold() == threshold
