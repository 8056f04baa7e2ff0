import json
import math
import tracemalloc
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit._utils import json_scanner
from evalkit.reports.json_report import build_report_schema
from helpers.cases import ABOUT, ROOT, make_case, make_suite
from helpers.judges import ScriptedJudge, create_verdict, format_answer
from helpers.scripted import run_scripted

SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())


def round_trip(run, **options):
    ek.write_report(run, "run.json", **options)
    return ek.load_report("run.json")


def load_with_ledgers(run):
    return run, [trial.ledger for trial in run.trials]


@pytest.fixture(scope="module")
def varied_run():
    """A run with a table, a group, an approval, a workflow, a judge, a crash and a skip."""

    async def approve(driver):
        chat = driver.open()
        reply = await chat.send("Refund it.")
        await chat.approve(reply.tool_calls[0])

    def agent(turn):
        if turn.text == "crash":
            raise RuntimeError("broken")
        call = ek.ToolCall("refund", {"n": [1, None]}, status="pending", id="1", result={"a": 1.5})
        more = {"delegations": ["boss"], "interim": ["hm"], "reasoning": "So.", "cut_off": True}
        usage = ek.Usage(1, 2, 0)
        return ek.Reply(
            "ok hunter2-secret", tool_calls=[[call]], usage=usage, output={"x": 1}, **more
        )

    def build_case(name, episode, grader):
        graded = grader(ek.GraderId(name, version=3), ABOUT, ek.contains("ok"))
        return ek.Case(ek.CaseId(name, version=2), ABOUT, episode, graded, tags={"b", "a"})

    group = ek.speaking_group_episode("Hi", bystanders={"ana": ["Psst"]})
    cross = ek.cross_conversation_episode(setup="Remember.", probe="Tell.")
    cases = [
        build_case("approve", ek.scripted_episode(approve), ek.many_response_grader),
        build_case("group", group, ek.one_response_grader),
        build_case("cross", cross, ek.one_response_grader),
        make_case(
            "judged", ek.requires_judgment("kind", "It is kind."), ek.advisory(ek.contains("z"))
        ),
        make_case("crash", prompt="crash"),
        make_case("skip", needs="SOME_UNSET_NAME"),
        ek.CaseTable(
            ek.CaseId("table", version=1),
            ABOUT,
            ["one", "two"],
            episode=ek.direct_episode,
            grader=lambda row: make_case("table").grader,
            key=str,
        ),
    ]
    judge = ek.Judge(
        ScriptedJudge("No idea.", "None.", format_answer(create_verdict("kind", cites=[1])))
    )
    options = {"repeats": 2, "min_pass_rate": 0.5, "secrets": "hunter2-secret", "concurrency": 1}
    return ek.run(make_suite(*cases), agent, judge=judge, store=None, **options)


def remove_descriptions(schema):
    """Descriptions are docstrings, which may be reworded without changing the format."""
    return json.loads(
        json.dumps(schema),
        object_pairs_hook=lambda pairs: {
            key: value for key, value in pairs if key != "description" or type(value) is not str
        },
    )


def test_the_published_schema_is_the_one_that_is_enforced():
    derived, published = map(remove_descriptions, (build_report_schema(), SCHEMA))
    assert derived == published, "Run `make api-docs`."
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


def test_a_report_matches_the_schema_and_round_trips(varied_run):
    assert varied_run.summary == "10 of 14 passed, 2 errored, 2 undecided, 2 skipped"
    loaded = round_trip(varied_run)
    assert load_with_ledgers(loaded) == load_with_ledgers(varied_run)
    first = Path("run.json").read_text()
    jsonschema.validate(json.loads(first), SCHEMA)
    ek.write_report(loaded, "run.json")
    assert Path("run.json").read_text() == first


def test_a_script_finds_values_by_key():
    round_trip(run_scripted({"a": "pf", "b": "p-"}))
    data = json.loads(Path("run.json").read_text())
    summary, trial = data["summary"], data["trials"][1]
    assert [summary[key] for key in ("exit_code", "passed", "never_reached")] == [1, 2, 1]
    assert summary["flaky"] == [{"case": "a", "target": "agent", "passed": 1, "attempts": 2}]
    assert (trial["case_id"], trial["status"], trial["repeat"]) == ("a/v1", "failed", 1)
    assert trial["ledger"]["entries"][1]["reply"]["text"] == "no"
    assert ek.load_report("run.json").missing == 1


_TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=6,
)


def test_any_reply_reads_back_wherever_the_file_is_split_into_chunks(monkeypatch):
    @given(_TEXTS, _VALUES, st.integers(16, 200))
    def check(text, value, chunk):
        monkeypatch.setattr(json_scanner, "_CHUNK_CHARACTERS", chunk)
        reply = ek.Reply(text, tool_calls=[ek.ToolCall("f", {"x": value}, result=value)])
        run = ek.run(make_suite(), lambda turn: reply, store=None)
        assert load_with_ledgers(round_trip(run)) == load_with_ledgers(run)

    check()


def test_a_tools_nan_leaves_the_json_valid():
    reply = ek.Reply("ok", tool_calls=[ek.ToolCall("f", result=[math.nan, -math.inf])])
    loaded = round_trip(ek.run(make_suite(), lambda turn: reply, store=None))
    assert loaded.trials[0].responses[0].tool_calls[0].result == ["NaN", "-Infinity"]
    assert loaded.trials[0].ledger.redacted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_that_a_tool_saved_again_reads_the_same(encoding):
    run = round_trip(ek.run(make_suite(), lambda turn: "ok caf\xe9 \U0001f600", store=None))
    data = json.loads(Path("run.json").read_text())
    text = json.dumps(data, sort_keys=True, indent="\t", ensure_ascii=False)
    Path("run.json").write_text(text, encoding=encoding, newline="\r\n")
    assert load_with_ledgers(ek.load_report("run.json")) == load_with_ledgers(run)


def edit_first_trial(**changes):
    return lambda data: data["trials"][0].update(changes)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format_version=3, trials={"new": 1}), "format version 3"),
        (lambda data: data.pop("format"), 'does not say "format"'),
        (lambda data: data.pop("trials"), "it has no trials"),
        (lambda data: data.update(note="mine"), "note is not a known field"),
        (lambda data: data["run"].pop("id"), r"run\.id is missing"),
        (lambda data: data["run"].update(repeats=3), "run.planned is 2, but its cases make 6"),
        (lambda data: data["trials"].pop(0), "summary does not agree"),
        (lambda data: data["trials"].append(data["trials"][0]), r"trials\[2\].*twice"),
        (lambda data: data["cases"].__setitem__(1, data["cases"][0]), "a case or a target twice"),
        (lambda data: data["cases"][0].update(name="b"), "its key should be 'b'"),
        (lambda data: data["cases"][0].update(name="a b"), r"cases\[0\]: 'a b' cannot name"),
        (edit_first_trial(status="passed"), "marked passed, but its checks did not pass"),
        (edit_first_trial(status="green"), r"trials\[0\]\.status is 'green'"),
        (edit_first_trial(repeat="0"), r"trials\[0\]\.repeat is '0'"),
        (edit_first_trial(repeat=1), "not one that was planned"),
        (edit_first_trial(case="z"), "not one that was planned"),
        (edit_first_trial(grader_fingerprint="0"), "differ in an id or a fingerprint"),
        (edit_first_trial(ledger=None), "has no ledger"),
        (edit_first_trial(ledger={"conversations": [], "entries": [{}]}), "do not fit together"),
    ],
)
def test_an_edited_report_is_refused_with_the_cause(edit, message):
    round_trip(run_scripted({"a": "f", "b": "p"}))
    data = json.loads(Path("run.json").read_text())
    edit(data)
    Path("run.json").write_text(json.dumps(data))
    with pytest.raises(ek.ConfigError, match=message):
        ek.load_report("run.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "ends too early"),
        (lambda text: text[:-4], "ends too early"),
        (lambda text: text[:-40], "ends too early"),
        (lambda text: text + text, r"line \d+ is not valid JSON \(Extra data"),
        (lambda text: text.replace('"suite"', "suite"), "line 6 is not valid JSON"),
        (lambda text: text.replace('"run"', "run", 1), "line 4 is not valid JSON"),
        (lambda text: "<testsuites/>", "line 1 is not valid JSON"),
        (lambda text: '{"run": ' + "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_damaged_report_is_refused_with_the_cause(damage, message):
    round_trip(run_scripted({"a": "p"}))
    Path("run.json").write_text(damage(Path("run.json").read_text()))
    with pytest.raises(ek.ConfigError, match=message):
        ek.load_report("run.json")


def test_neither_writing_nor_reading_holds_every_transcript():
    run = ek.run(make_suite(), lambda turn: "ok" + "." * 200_000, repeats=100, store=None)
    round_trip(run_scripted({"a": "p"}))
    tracemalloc.start()
    loaded = round_trip(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000_000 < Path("run.json").stat().st_size
    assert loaded.trials[99].ledger == run.trials[99].ledger
