"""The HTML report, as a file. What a browser makes of it is in test_viewer_browser.py."""

import io
import json
import tracemalloc
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.reports.html import write_html
from helpers.cases import ABOUT, make_case, make_suite
from helpers.viewed import UNTRUSTED_TEXT, run_mixed_suite, run_with_untrusted_text, truncate_run


class Report(HTMLParser):
    """The elements, the text that shows without scripts, and the data."""

    def __init__(self, run, **options):
        super().__init__()
        self.elements, self.text, self.trials, self.inside = [], "", {}, None
        stream = io.StringIO()
        write_html(run, stream, **options)
        self.source = stream.getvalue()
        self.source.encode()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.inside = dict(attributes) if tag in ("script", "style") else None

    def handle_endtag(self, tag):
        self.inside = None

    def handle_data(self, data):
        if self.inside is None:
            self.text += data
        elif "data-first" in self.inside:
            batch = json.loads(data, parse_constant=pytest.fail)
            assert min(map(int, batch)) == int(self.inside["data-first"])
            self.trials |= {int(position): trial for position, trial in batch.items()}
        elif "id" in self.inside:
            self.run = json.loads(data, parse_constant=pytest.fail)["run"]

    def entries(self, position):
        return [e for talk in self.trials[position]["conversations"] for e in talk["entries"]]


@pytest.fixture(scope="module")
def mixed_run():
    return run_mixed_suite()


def test_each_status_stays_distinct(mixed_run):
    report = Report(mixed_run)
    assert report.run["statuses"] == "pppp pppf ppee ppuu ssss ppff pppp ppff".replace(" ", "")
    assert report.run["statistics"][1]["counts"] == {
        "passed": 5,
        "failed": 5,
        "errored": 2,
        "undecided": 2,
        "skipped": 2,
        "missing": 0,
    }
    assert report.run["statistics"][1]["rate"]["value"] == 5 / 14
    assert report.run["causes"][report.run["cause"][10]] == ["agent_failed"]
    assert list(report.trials) == list(range(32))


def test_without_scripts_it_still_gives_the_verdict_and_what_did_not_pass(mixed_run):
    text = Report(mixed_run).text
    assert "19 of 28 passed, 5 failed, 2 errored, 2 undecided, 4 skipped" in text
    assert "QUOTED-crash" in text
    assert "greets" not in text


def test_an_incomplete_run_does_not_pass(mixed_run):
    report = Report(truncate_run(mixed_run, 3))
    assert (report.run["headline"], report.run["style"]) == ("not passed", "undecided")
    assert report.run["statuses"] == "ppp" + "m" * 29
    assert "29 trials never reached" in report.text
    assert ("span", {"class": "badge passed"}) not in report.elements


def test_with_a_baseline_the_verdict_is_the_commands():
    cases = make_suite(*map(make_case, "ab"))
    old = ek.run(cases, lambda turn: "ok", store=None)
    replies = iter(["ok", "no"])
    new = ek.run(cases, lambda turn: next(replies), min_pass_rate=0.5, store=None)
    assert Report(new).run["style"] == "passed"
    report = Report(new, baseline=ek.compare(old, new, strict=True))
    assert (report.run["headline"], report.run["style"]) == ("failed", "failed")
    assert "1 case got worse" in report.text


def test_a_run_with_no_trial_is_written(mixed_run):
    assert Report(truncate_run(mixed_run, 0)).run["summary"] == "0 of 32 passed, 32 never reached"


def test_cases_of_other_shards_are_not_missing():
    run = ek.run(make_suite(*map(make_case, "abcd")), lambda turn: "ok", shard="1/2", store=None)
    assert sorted(Report(run).run["statuses"]) == ["-", "-", "p", "p"]


def test_the_report_references_no_external_resource(mixed_run):
    elements = Report(mixed_run).elements
    links = [value for _, a in elements for name, value in a.items() if name in ("src", "href")]
    assert all(link.startswith("data:") for link in links)
    [policy] = [a["content"] for _, a in elements if "http-equiv" in a]
    assert "default-src 'none'" in policy
    assert "connect-src 'none'" in policy
    assert "unsafe" not in policy


def test_without_transcripts_nothing_quotes_the_agent(mixed_run):
    quotes = ["QUOTED-crash", "QUOTED-reply", "QUOTED-reason", "sent back", "My code is"]
    whole, stripped = Report(mixed_run), Report(mixed_run, transcripts=False)
    assert [quote for quote in quotes if quote in whole.source] == quotes
    assert [quote for quote in quotes if quote in stripped.source] == []
    assert stripped.run == whole.run | {"transcripts": False}


def test_untrusted_text_adds_no_element():
    report = Report(run_with_untrusted_text())
    assert not {"img", "b"} & {tag for tag, _ in report.elements}
    assert [tag for tag, _ in report.elements].count("script") == 3
    assert report.entries(0)[1]["text"] == UNTRUSTED_TEXT
    assert r"\x00 \x1b[31m \u202e \ud800" in report.text


@given(
    st.lists(st.sampled_from(["</script>", "<!--", "<script>", "\\", '"']) | st.text(max_size=3))
)
def test_any_reply_round_trips(parts):
    reply = "x" + "".join(parts)
    assert (
        Report(ek.run(make_suite(), lambda turn: reply, store=None)).entries(0)[1]["text"] == reply
    )


@pytest.mark.parametrize(
    ("decision", "ending", "state"),
    [
        ("approve", "executed", "approved"),
        ("deny", "executed", "unapproved"),
        (None, "executed", "unapproved"),
        ("deny", "denied", "denied"),
    ],
)
def test_a_pending_call_shows_whether_it_was_approved(decision, ending, state):
    async def script(driver):
        chat = driver.open()
        await chat.send("Pay.")
        await (getattr(chat, decision)("pay") if decision else chat.send("Well?"))

    def agent(turn):
        pay = ek.ToolCall(
            "pay", {"to": "ana"}, id="1", status=ending if turn.history else "pending"
        )
        return ek.Reply("ok", tool_calls=[pay, ek.ToolCall("look")])

    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, ek.contains("ok"))
    paying = ek.Case(ek.CaseId("c", version=1), ABOUT, ek.scripted_episode(script), grader)
    entries = Report(ek.run(make_suite(paying), agent, store=None)).entries(0)
    states = [call["state"] for entry in entries for call in entry.get("calls", ())]
    assert states == ["pending", "executed", state, "executed"]


def test_transcripts_are_streamed(tmp_path):
    run = ek.run(make_suite(), lambda turn: "ok " * 30_000, repeats=100, store=None)
    assert list(Report(run).trials) == list(range(100))
    with (tmp_path / "report.html").open("w", encoding="utf-8") as stream:
        tracemalloc.start()
        write_html(run, stream)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < (tmp_path / "report.html").stat().st_size / 3
