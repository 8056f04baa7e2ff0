import json
import os
import stat
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from junitparser import JUnitXml
from markdown_it import MarkdownIt

import evalkit as ek
from helpers.cases import make_case, make_suite
from helpers.judges import ScriptedJudge, create_verdict, format_answer
from helpers.scripted import repeat_results, run_scripted

FILES = ("run.json", "run.xml", "run.md", "run.html")
UNTRUSTED_TEXT = (
    "\ud800 \0 \x1b[2J [bold] <script>x</script> ]]> ``` | @team\n::error::x\n=1+1 &amp;"
)


def render_report(run, name, **options):
    ek.write_report(run, name, **options)
    return Path(name).read_text(encoding="utf-8")


def read_junit_elements(run, **options):
    """Each test's name, with its element and that element's type."""
    ek.write_report(run, "run.xml", **options)
    document = JUnitXml.fromfile("run.xml")
    tests = [test for part in document for test in part]
    marks = [type(result).__name__ for test in tests for result in test.result]
    totals = document.tests, document.failures, document.errors
    assert totals == (len(tests), marks.count("Failure"), marks.count("Error"))
    return {
        test.name: " ".join(f"{type(r).__name__} {r.type or ''}".strip() for r in test.result)
        for test in tests
    }


def test_each_status_stays_distinct_in_every_format(cli):
    run = run_scripted(dict(zip("abcdef", "pfues-", strict=True)), store=".evalkit")
    assert read_junit_elements(run) == {
        "a": "",
        "b": "Failure failed",
        "c": "Error undecided",
        "d": "Error errored",
        "e": "Error skipped",
        "f": "Error never reached",
    }
    markdown = render_report(run, "run.md")
    results = {
        "b": "failed",
        "c": "undecided",
        "d": "errored",
        "e": "skipped",
        "f": "never reached",
    }
    assert [
        key for key, word in results.items() if f"| {key} | agent | {word} |" not in markdown
    ] == []
    statuses = [trial["status"] for trial in json.loads(render_report(run, "run.json"))["trials"]]
    assert statuses == ["passed", "failed", "undecided", "errored", "skipped"]
    assert render_report(run_scripted({"a": "p", "b": "u"}), "run.md").startswith(
        "## NOT PASSED: 1 of 2"
    )


def test_a_case_that_never_passes_is_named_under_a_suite_threshold():
    run = run_scripted(
        repeat_results("ppppp", 8) | {"flaky": "ppppf", "broken": "fffff"}, min_pass_rate=0.85
    )
    assert {name: mark for name, mark in read_junit_elements(run).items() if mark} == {
        "broken": "Failure failed"
    }
    assert "1 case never passed: broken (0 of 5)" in render_report(run, "run.md")


def test_junit_skips_a_case_that_a_threshold_or_waiver_allows():
    run = run_scripted({"a": "p", "b": "f", "c": "s"}, min_pass_rate=0.5, allow_skipped=True)
    assert read_junit_elements(run) == {"a": "", "b": "Skipped failed", "c": "Skipped skipped"}


def test_no_threshold_accepts_an_unfinished_case():
    assert (
        read_junit_elements(run_scripted({"a": "pp", "b": "p-"}, min_passes=1))["b"]
        == "Error never reached"
    )


def test_a_stop_fails_junit_although_every_trial_passed():
    usage = ek.Usage(5, 5)
    run = ek.run(make_suite(), lambda turn: ek.Reply("ok", usage=usage), max_cost=1, store=None)
    assert (run.exit_code, read_junit_elements(run)) == (
        2,
        {"c": "", "verdict of the run": "Error"},
    )


def test_junit_fails_exactly_when_the_exit_code_is_nonzero():
    results = st.text("ppfeu-", min_size=2, max_size=2) | st.just("ss")
    policies = st.fixed_dictionaries(
        {},
        optional={
            "min_passes": st.integers(1, 2),
            "min_pass_rate": st.sampled_from([0.3, 0.7]),
            "allow_skipped": st.booleans(),
        },
    )

    @given(st.lists(results, min_size=1, max_size=3), policies)
    def check(script, policy):
        run = run_scripted({f"c{n}": letters for n, letters in enumerate(script)}, **policy)
        marks = read_junit_elements(run)
        kinds = {mark.split(" ")[0] for mark in marks.values()}
        assert run.exit_code == (1 if "Failure" in kinds else 3 if "Error" in kinds else 0)
        assert all(marks[f"c{n}"] for n, letters in enumerate(script) if "p" not in letters)

    check()


def test_untrusted_text_is_escaped():
    about = ek.Description("T", UNTRUSTED_TEXT, UNTRUSTED_TEXT, UNTRUSTED_TEXT)
    grader = ek.one_response_grader(
        ek.GraderId("g", version=1), about, ek.contains("ok", name=UNTRUSTED_TEXT)
    )
    cases = make_suite(
        ek.Case(ek.CaseId("c", version=1), about, ek.direct_episode("Hi"), grader, tags="a|b")
    )
    run = ek.run(cases, lambda turn: UNTRUSTED_TEXT, store=None)
    assert read_junit_elements(run) == {"c": "Failure failed"}
    [[test]] = JUnitXml.fromfile("run.xml")
    assert "agent: \\ud800 \\x00 \\x1b[2J [bold] <script>x</script> ]]>" in test.result[0].text
    html = (
        MarkdownIt("commonmark")
        .enable("table")
        .render(render_report(run, "run.md", transcripts=True))
    )
    assert "<script>" not in html
    assert "<td>a|b</td>" in html
    assert html.count("<pre>") == 1
    assert html.endswith("=1+1 &amp;amp;\n</code></pre>\n")
    assert "@team" not in html.partition("<pre>")[0]
    render_report(run, "run.json")
    assert ek.load_report("run.json").trials[0].responses[0].text == UNTRUSTED_TEXT


@pytest.fixture(scope="module")
def confidential_run():
    """A run in which the word `confidential` occurs in every field that can hold agent text."""

    def agent(turn):
        if turn.text == "crash":
            raise RuntimeError("confidential")
        if turn.text == "fatal":
            raise ek.ServiceError("confidential", status=401, fatal=True)
        return ek.Reply("confidential", tool_calls=[ek.ToolCall("f", {"x": "confidential"})])

    kind = ek.requires_judgment("kind", "It is kind.")
    cases = make_suite(
        make_case("wrong", ek.contains("ok"), ek.never_calls("f")),
        make_case("judged", kind),
        make_case("muddled", kind, prompt="Again?"),
        make_case("crash", prompt="crash"),
        make_case("fatal", prompt="fatal"),
    )
    model = ScriptedJudge(
        format_answer(create_verdict("kind", "failed", "It says confidential.")), "confidential"
    )
    return ek.run(cases, agent, judge=ek.Judge(model), concurrency=1, store=None)


@pytest.mark.parametrize("name", FILES)
def test_no_transcripts_leaves_none_of_agent_text(confidential_run, name):
    assert "confidential" in render_report(confidential_run, name, transcripts=True)
    assert "confidential" not in render_report(confidential_run, name, transcripts=False)
    assert ("confidential" in render_report(confidential_run, name)) == (name != "run.md")


def test_a_stripped_report_keeps_the_statistics_and_cannot_be_regraded(confidential_run):
    render_report(confidential_run, "run.json", transcripts=False)
    bare = ek.load_report("run.json")
    assert ek.summarize(bare).overall == ek.summarize(confidential_run).overall
    assert (bare.exit_code, bare.info.transcripts) == (confidential_run.exit_code, False)
    with pytest.raises(ek.ConfigError, match="without transcripts"):
        ek.regrade(bare, make_suite())


def test_markdown_fits_in_a_comment_however_much_failed():
    checks = [ek.contains("ok", name=f"{n} {'_' * 300}") for n in range(120)]
    run = ek.run(
        make_suite(make_case("c", *checks), make_case("d", *checks)), lambda turn: "no", store=None
    )
    tagged = tuple(
        attrs.evolve(c, tags={f"{n}{'_' * 300}" for n in range(99)}) for c in run.plan.cases
    )
    text = render_report(attrs.evolve(run, plan=attrs.evolve(run.plan, cases=tagged)), "run.md")
    assert (len(text) < 65_536, "left out for its length" in text) == (True, True)
    assert "and 10 more" in render_report(run_scripted(repeat_results("f", 40)), "run.md")


def test_a_write_that_fails_leaves_the_old_file():
    run = run_scripted({"a": "p"}, store="kept")
    before = render_report(run, "out/run.json")
    run = ek.load_run(store="kept")  # It has not read its transcripts yet.
    ek.prune_runs(keep=0, store="kept")
    with pytest.raises(ek.StoreError):
        ek.write_report(run, "out/run.json")
    assert [path.read_text() for path in Path("out").iterdir()] == [before]


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")
def test_links_modes_and_pipes_are_kept():
    run = run_scripted({"a": "p"})
    Path("real.md").touch(0o600)
    Path("link.md").symlink_to("real.md")
    assert render_report(run, "link.md") == Path("real.md").read_text()
    assert stat.S_IMODE(Path("real.md").stat().st_mode) == 0o600
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    ek.write_report(run, "pipe", format="markdown")
    assert os.read(reader, 9) == b"## PASSED"
    os.close(reader)


def test_invalid_arguments_raise_config_error():
    run, other = run_scripted({"a": "p"}), run_scripted({"a": "p"})
    with pytest.raises(ek.ConfigError, match=r"No format is called '\.txt'"):
        ek.write_report(run, "run.txt")
    with pytest.raises(ek.ConfigError, match="No format is called 'yaml'"):
        ek.write_report(run, "run.json", format="yaml")
    with pytest.raises(ek.ConfigError, match="for this run"):
        ek.write_report(run, "run.xml", baseline=ek.compare(run, other))
