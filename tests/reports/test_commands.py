import json
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from junitparser import JUnitXml

import evalkit as ek
from evalkit.reports.terminal import render_run
from helpers.cases import make_case, make_suite, write_files
from helpers.judges import pass_all_criteria
from helpers.scripted import repeat_results, run_scripted
from helpers.viewed import run_with_partial_reply

PROJECT = """\
import json, pathlib
import evalkit as ek
from helpers.cases import ABOUT
from helpers.scripted import create_scripted_case, create_scripted_target
script = json.loads(pathlib.Path("script.json").read_text())
def build(name, like):
    return ek.Case(like.id, ABOUT, like.episode, like.grader, needs=like.needs)
suite = ek.Suite("s", [build(name, create_scripted_case(name, script[name])) for name in script])
target = create_scripted_target("agent", script)
other = create_scripted_target("other", script)
"""


@pytest.fixture
def run(cli):
    def call(script, *arguments):
        write_files(".", {"evals.py": PROJECT, "script.json": json.dumps(script)})
        repeats = len(next(iter(script.values())))
        return cli("run", "--repeats", repeats, "--concurrency", 1, *arguments)

    return call


def list_failing_junit_tests():
    tests = [test for part in JUnitXml.fromfile("run.xml") for test in part]
    return [test.name for test in tests if not (test.is_passed or test.is_skipped)]


def test_a_small_run_prints_no_statistics(run):
    output = run({"a": "p", "b": "p"})[1]
    assert (len(output.splitlines()), "interval" in output) == (6, False)


def test_a_larger_run_shows_its_statistics(cli):
    script = repeat_results("ppp", 6) | {"shaky": "pfp", "broken": "fff"}
    run_scripted(
        targets={"x": script, "y": repeat_results("ppp", 6) | dict.fromkeys(script, "ppp")},
        tags={"shaky": "odd", "c0": "even"},
        store=".evalkit",
    )
    output = " ".join(cli("show")[1].split())
    for part in (
        "x: 20 of 24 passed, 4 failed Pass rate 83.3% (95% interval",
        "pass^k for k = 1, 2, 3: 83.3%, 79.2%, 75.0% pass@k for k = 1, 2, 3: 83.3%, 87.5%, 87.5%",
        "Flaky (1): shaky 2/3 Always failing (1): broken 0/3 y: 24 of 24 passed",
        "Tag x y odd 2/3 66.7%",
        "contains('ok') 4 0 44",
    ):
        assert part in output
    assert [word in output for word in ("even", "never_calls", "Latency")] == [False] * 3
    assert all(word in cli("report")[1] for word in ("even", "never_calls", "Latency"))


def test_a_long_list_of_failures_is_truncated_unless_verbose(cli):
    run = run_scripted(repeat_results("f", 45) | {"fine": "p", "late": "-"}, store=".evalkit")
    output = cli("show")[1]
    assert (output.count("agent: no"), "35 more did not pass" in output) == (10, True)
    assert ("and 5 more cases" in output, "fine" in output) == (True, False)
    output = render_run(run, verbose=True)
    assert "counting what was never reached as not passed" in output
    assert (output.count("agent: no"), output.count("agent: ok")) == (45, 1)
    assert f"--resume {run.id}" in output


def test_usage_marks_unknown_values_and_lists_the_judge_separately(cli):
    usages = iter([ek.Usage(1000, 5, 0.25), ek.Usage(30, 15)])

    async def model(request):
        return pass_all_criteria(request)

    judged = make_suite(make_case("c", ek.requires_judgment("kind", "It is kind.")))
    ek.run(
        judged, lambda turn: ek.Reply("ok", usage=next(usages)), judge=ek.Judge(model), repeats=2
    )
    output = cli("show")[1]
    assert "Agent: 1,030 tokens in, 20 out; $0.2500 (known for 1 of 2 trials)" in output
    assert "Judge: tokens unknown; cost unknown" in output


def test_a_plain_run_loads_no_writer_and_no_template_engine():
    write_files(
        ".",
        {"evals.py": "from helpers.cases import *\nsuite = make_suite()\ntarget = lambda t: 'ok'"},
    )
    program = f"import sys; sys.path[:] = {sys.path!r}; from evalkit.cli.app import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, "run"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    heavy = ("jinja2", " rich", "analysis.exported", "reports.export", "analysis.comparison")
    assert [name for name in heavy if name in imported] == []


def test_run_regrade_and_report_write_the_same_kinds_of_file(run, cli):
    flags = ["--json", "o/run.json", "--junit", "run.xml", "--markdown", "o/md", "--html", "o/html"]
    assert run({"a": "p", "b": "f"}, *flags)[0] == 1
    first = ek.load_report("o/run.json")
    assert (first, list_failing_junit_tests()) == (ek.load_run(), ["b"])
    assert cli("regrade", "o/run.json", *flags)[0] == 1
    assert ek.load_report("o/run.json").info.parents == (first.id,)
    assert cli("report", "previous", *flags)[0] == 0
    assert all(first.id in path.read_text("utf-8") for path in Path("o").iterdir())


def test_a_report_on_standard_output_is_the_only_output(run, capsys, monkeypatch):
    from evalkit.cli.app import main

    run({"a": "f"})
    monkeypatch.setattr(sys, "argv", ["evalkit", "report", "--json", "-"])
    with pytest.raises(SystemExit):
        main()
    assert json.loads(capsys.readouterr().out)["summary"]["failed"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "script.json/run.json"], "Cannot write script.json/run.json"),
        (["--junit", "."], "is a directory"),
        (["--json", "evals.py"], "no name for a report"),
        (["--json", "--fail-fast"], "no name for a report"),
        (["--json", "x", "--html", "./x"], "same path"),
        (["--strict"], "Add --baseline"),
        (["--baseline", "gone.json"], "Cannot read gone.json"),
        (["--baseline", "--target", "evals:other"], "share no name"),
        (["--baseline", "--resume"], "its own baseline"),
    ],
)
def test_bad_flags_are_refused_before_any_trial_executes(run, arguments, message):
    run_scripted(targets={"agent": {"a": "p"}, "x": {"a": "p"}}, store=".evalkit")
    code, output = run({"a": "p"}, *arguments)
    assert (code, message in output, len(ek.list_runs())) == (2, True, 1), output


ALL_PASSING = repeat_results("p", 8)
LENIENT = ["--min-pass-rate", "0.1"]


@pytest.mark.parametrize(
    ("old", "new", "flags", "code", "red"),
    [
        ({"a": "f"}, {"a": "p"}, ["latest"], 0, []),
        ({"a": "f"}, {"a": "p"}, [], 3, []),
        ({"a": "f"}, {"a": "f"}, [], 1, ["a"]),
        ({"a": "p"}, {"a": "f"}, [], 1, ["a"]),
        ({"a": "p"}, {"a": "f"}, LENIENT, 3, ["a"]),
        ({"a": "p"}, {"a": "f"}, [*LENIENT, "--tolerance", "60%"], 0, []),
        ({"a": "p"}, {"a": "f"}, [*LENIENT, "--strict"], 1, ["a"]),
        ({"a": "p"}, repeat_results("f", 8) | {"a": "p"}, LENIENT, 1, list(ALL_PASSING)),
        ({}, {"a": "s"}, [], 3, ["a"]),
        ({}, {"a": "s"}, ["--allow-skipped"], 0, []),
        ({"a": "p"}, {"a": "u"}, [], 3, ["a"]),
    ],
)
def test_the_exit_code_and_reports_under_a_baseline(run, old, new, flags, code, red):
    run(ALL_PASSING | old)
    reports = ["--junit", "run.xml", "--json", "run.json", "--markdown", "run.md"]
    got, output = run(ALL_PASSING | new, "--baseline", *flags, *reports)
    assert (got, list_failing_junit_tests()) == (code, red + ["verdict of the run"] * bool(code))
    assert json.loads(Path("run.json").read_text())["baseline"]["exit_code"] == code
    word = {0: "PASSED", 1: "FAILED", 3: "NOT PASSED"}[code]
    assert f"\n{word}: " in output
    assert Path("run.md").read_text().startswith(f"## {word}: ")


def test_a_baseline_does_not_hide_why_a_run_stopped(run):
    run({"a": "ff"})
    code, output = run({"a": "ff"}, "--baseline", "--fail-fast")
    assert (code, "stopped at a/v1" in output) == (1, True)
    assert run({"a": "ff"}, "--baseline", "previous", "--max-cost", "1")[0] == 2


@pytest.fixture
def github(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    Path("summary").write_text("Earlier.\n")
    return lambda output: [line for line in output.splitlines() if line.startswith("::")]


def test_github_gets_a_summary_and_annotations_without_agent_text(run, github, tmp_path):
    lines = github(run({"a": "e", "b": "f", "c": "p"})[1])
    assert lines[1:] == [
        f"::error file={tmp_path.name}/evals.py,line=7,title={title}%0AExpected: It is answered."
        for title in (
            "b on agent%3A failed::contains('ok') failed",
            "a on agent%3A errored::agent_failed",
        )
    ]
    summary = Path("summary").read_text()
    assert (summary.startswith("Earlier.\n## FAILED"), "broke" in summary) == (True, False)
    assert "the agent broke" in github(run({"a": "e"}, "--transcripts")[1])[1]
    assert "the agent broke" in Path("summary").read_text()
    assert "broke" not in run({"a": "e"}, "--no-transcripts")[1]


def test_annotations_are_limited_to_ten_and_to_blocking_cases(run, cli, github, monkeypatch):
    assert github(run(repeat_results("p", 11) | {"c11": "f"}, "--min-pass-rate", "0.5")[1]) == []
    assert len(github(run(repeat_results("f", 12))[1])) == 10
    assert "title=c0 on agent got worse::Old: passed" in github(cli("compare")[1])[1]
    assert "## WORSE" in Path("summary").read_text()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "not/mounted")
    code, output = run({"a": "p"})
    assert (code, "summary was not written" in output) == (0, True)


SCRIPT = {"d": "pp", "a": "pf", "c": "pp", "b": "eu", "e": "pp"}


def list_outcomes(run):
    return [(t.case_id, t.target, t.repeat, t.status, t.responses) for t in run.trials]


def test_shards_from_files_directories_and_ids_merge_into_one_run(run, cli):
    both = ["--target", "evals:target", "--target", "evals:other"]
    run(SCRIPT, *both, "--store", "whole")
    run(SCRIPT, *both, "--shard", "1/3", "--store", "one", "--json", "one.json")
    run(dict(reversed(SCRIPT.items())), *both, "--shard", "2/3", "--store", "two/.evalkit")
    run(SCRIPT, *both, "--shard", "3/3")
    code, output = cli("merge", "one.json", "two", ek.load_run().id, "--junit", "run.xml")
    assert (code, "14 of 20 passed" in output, list_failing_junit_tests()) == (
        1,
        True,
        ["a", "b"] * 2,
    )
    merged = ek.load_run()
    assert (merged.info.kind, list_outcomes(merged)) == (
        "merge",
        list_outcomes(ek.load_run(store="whole")),
    )
    assert "10 cases compared" in cli("merge", "one", "two", "previous", "--baseline", "whole")[1]


@pytest.mark.parametrize(("rate", "code"), [("57%", 0), ("57.5 %", 1), ("0.57", 0), ("most", 2)])
def test_a_rate_may_be_given_in_percent(run, rate, code):
    script = {f"c{n}": "p" if n < 57 else "f" for n in range(100)}
    assert run(script, "--min-pass-rate", rate)[0] == code


def test_thresholds_apply_to_the_merged_run_and_stripped_shards_strip_it(run, cli):
    script = {"a": "e", "b": "p", "c": "p", "d": "p"}
    for part, more in ((1, []), (2, ["--no-transcripts"])):
        run(script, "--shard", f"{part}/2", "--min-pass-rate", 0.7, "--json", f"{part}.json", *more)
    assert ek.load_report("1.json").exit_code == 3
    assert cli("merge", "1.json", "2.json", "--json", "all.json")[0] == 0
    assert "broke" not in Path("all.json").read_text()


def run_shard(name, script=SCRIPT, **options):
    return run_scripted(script, shard=name, **options)


def drop_first_trial(run):
    return attrs.evolve(run, trials_by_index=dict(list(run.trials_by_index.items())[1:]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (list, "Shard 2/2 is missing"),
        (lambda: [run_shard("1/2"), run_shard("2/2")], "Shard 1/2 is given twice"),
        (lambda: [run_shard("2/3")], "into 2 and 3 parts"),
        (lambda: [run_shard(None)], "is not a shard"),
        (lambda: [drop_first_trial(run_shard("2/2"))], "lacks 1 trial"),
        (lambda: [run_shard("2/2", SCRIPT | {"f": "pp"})], "differ in their suites"),
        (lambda: [run_shard("2/2", limit=4)], "differ in their cases"),
        (lambda: [run_shard("2/2", dict.fromkeys(SCRIPT, "p"))], "differ in their repeats"),
        (lambda: [run_shard("2/2", min_passes=1)], "differ in their thresholds"),
    ],
)
def test_shards_that_do_not_make_one_run_are_refused(second, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.merge([run_shard("1/2"), *second()])
    assert not Path(".evalkit").exists()


def test_show_prints_raw_arguments_aliases_and_gaps(cli):
    run = run_with_partial_reply("store")
    output = cli("show", run.id, "c", "--store", "store")[1]
    assert 'raw arguments: {"order": "7"}' in output
    assert "aliases: shop.refund" in output
    assert "partial tool calls: <b>unknown</b> event" in output
