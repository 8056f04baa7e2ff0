"""The report and the viewer in a headless browser."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.harden import DIMENSIONS, harden
from evalkit.harden import write_html as write_hardening_html
from helpers.browsers import EVERY_BROWSER, click_button, expect, write_report_page
from helpers.cases import ABOUT, make_case, make_grader, make_suite
from helpers.episodes import execute_episode
from helpers.hardening import brittle_agent, create_quiz_suite, robust_agent
from helpers.measured import ERROR, run_labels, run_scores
from helpers.media import PDF, PNG, WAV
from helpers.observed import run_observed_case
from helpers.rentals import WRITE_TOOLS, create_rental_suite, create_rental_target
from helpers.viewed import (
    run_mixed_suite,
    run_with_partial_reply,
    run_with_untrusted_text,
    serve_viewer,
    truncate_run,
)

pytestmark = pytest.mark.browser

ALL_CASES = ["wavers", "judged", "leak", "crashes", "uncaptured", "needy", "greets", "refund"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def runs(store):
    return run_mixed_suite(store, is_correct=(True, True)), run_mixed_suite(store)


@pytest.fixture(scope="module")
def viewer(store, runs):
    with serve_viewer(store=store) as running:
        yield running


@pytest.fixture
def report(runs):
    return write_report_page(runs[1])


@pytest.fixture(params=["file", "served"])
def page_url(request, runs, viewer):
    return (
        write_report_page(runs[1]) if request.param == "file" else f"{viewer.url}#run={runs[1].id}&"
    )


def expect_cases(page, names):
    expect(page.locator(".grid tbody th .row > :first-child")).to_have_text(names)


@EVERY_BROWSER
def test_trial_shows_what_its_environment_observed(page):
    page.goto(write_report_page(run_observed_case()) + "case=refund")
    section = page.locator(".environment")
    expect(section.locator("h4")).to_contain_text("2 changes")
    badges = ["misreported", "misreported", "fault fired", "fault never fired"]
    expect(section.locator(".badge")).to_have_text(badges)
    expect(section.locator(".deleted")).to_have_text(['"paid"', "-second"])
    expect(section.locator(".diff-line.added")).to_contain_text("+<img src=x")
    expect(section.locator("img")).to_have_count(0)
    section.get_by_role("button", name="message [1]").first.click()
    expect(page.locator(".agent")).to_be_focused()


def test_the_file_sends_no_request(page, report):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto(report + "case=leak")
    expect(page.locator(".message")).to_have_count(4)
    assert [url.partition("#")[0] for url in requests] == [report[:-1]]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_status_has_its_own_label_symbol_and_color(page, runs, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(write_report_page(truncate_run(runs[1], 30)))
    looks = page.locator(".grid .badge").evaluate_all(
        """(badges) => badges.map((badge) => [badge.textContent,
            getComputedStyle(badge, "::before").content, getComputedStyle(badge).color])"""
    )
    words, signs, colours = map(set, zip(*looks, strict=True))
    assert words == {"passed", "failed", "errored", "undecided", "skipped", "never reached"}
    assert len(signs) == len(colours) == len(set(map(tuple, looks))) == 6
    for word, _, colour in looks:
        red, green, blue = map(int, re.findall(r"\d+", colour))
        assert (green > max(red, blue)) == (word == "passed")


def test_a_case_with_a_repeat_missing_does_not_look_passed(page, runs):
    page.goto(write_report_page(truncate_run(runs[1], 1)) + "case=greets")
    expect(page.locator(".title .badge")).to_have_text("not passed")
    expect(page.locator(".badge.passed")).to_have_count(0)
    expect(page.locator(".trial")).to_contain_text("never reached this trial")


def test_a_click_on_a_name_opens_the_case(page, report):
    page.goto(report)
    page.locator(".grid tbody th").get_by_text("leak", exact=True).click()
    expect(page.locator(".message")).to_have_count(4)


def test_a_waiver_is_stated(page):
    cases = make_suite(make_case("a"), make_case("b", needs="EVALKIT_NEVER_SET"))
    page.goto(write_report_page(ek.run(cases, lambda turn: "ok", allow_skipped=True, store=None)))
    expect(page.locator("main")).to_contain_text("skipped cases are waived")


def test_a_baseline_marks_what_changed(page, runs):
    page.goto(write_report_page(runs[1], baseline=ek.compare(*runs)))
    expect(page.locator(".title .badge")).to_have_text("failed")
    expect(page.locator("main")).to_contain_text("The drop is more than noise.")
    click_button(page, "worse")
    expect_cases(page, ALL_CASES[:5])


def test_filters_and_search(page, report):
    page.goto(report)
    expect_cases(page, ALL_CASES)
    for chip, names in [("errored", ["crashes"]), ("flaky", ["wavers"]), ("passed", ALL_CASES[6:])]:
        click_button(page, chip)
        expect_cases(page, names)
    page.get_by_label("Tag").select_option("fast")
    expect_cases(page, ["greets"])
    page.get_by_label("Search cases").fill("PLUM leak")
    page.get_by_text("Clear the filters").click()
    expect_cases(page, ALL_CASES)
    page.get_by_label("Search cases").press_sequentially("PLUM leak")
    expect_cases(page, ["leak"])
    page.get_by_role("link", name="Checks").click()
    page.get_by_role("link", name="polite").click()
    expect_cases(page, ["judged"])


@EVERY_BROWSER
def test_a_search_of_transcripts_leads_to_the_message(page, page_url):
    page.goto(page_url + "q=GO+away")
    expect_cases(page, [])
    click_button(page, "in transcripts")
    expect_cases(page, ["judged"])
    page.locator("a.cell", has_text="match").click()
    expect(page.locator(".agent")).to_contain_text("Go away.")
    assert page.evaluate("() => CSS.highlights.get('search-match').size") == 1


def test_conversations_are_displayed_side_by_side(page, page_url):
    page.goto(page_url + "case=leak&target=bad&repeat=1")
    expect(page.locator(".speaker strong")).to_have_text(["user", "agent", "stranger", "agent"])
    setup, probe = (each.bounding_box() for each in page.locator(".conversation").all())
    assert setup["y"] == probe["y"]
    assert setup["x"] + setup["width"] < probe["x"]
    expect(page.locator(".conversation").first).to_contain_text("set-up, not graded")
    expect(page.locator(".message.cited")).to_contain_text("QUOTED-reply")


@EVERY_BROWSER
def test_a_judges_reason_leads_to_the_cited_message(page, report):
    page.goto(report + "case=judged&target=bad")
    expect(page.locator(".check")).to_contain_text("The reply is polite.QUOTED-reason")
    click_button(page, r"message \[1\]")
    expect(page.locator(".message:focus")).to_contain_text("Go away.cited by polite")


@EVERY_BROWSER
def test_calls_show_their_approval_and_exact_numbers(page, report):
    page.goto(report + "case=refund")
    states = ["parked for approval", "approves", "executed after approval"]
    expect(page.locator(".message .badge")).to_have_text(states)
    expect(page.locator(".call").first).to_contain_text("12345678901234567890")


@pytest.mark.parametrize(
    ("name", "explanation"),
    [
        ("crashes", "Not graded: agent_failedRuntimeError: QUOTED-crash"),
        ("needy", "needs EVALKIT_NEVER_SET"),
        ("uncaptured", "tool calls not captured"),
        ("renamed", "There is no case renamed"),
    ],
)
def test_a_trial_with_no_outcome_displays_the_reason(page, report, name, explanation):
    page.goto(f"{report}case={name}&target=bad")
    expect(page.locator(".drawer")).to_contain_text(explanation)


@EVERY_BROWSER
def test_the_keyboard_reaches_everything(page, report):
    def keys(*names):
        for name in names:
            page.keyboard.press(name)

    page.goto(report)
    keys("j", "ArrowDown", "l", "Enter")
    expect(page.locator(".agent")).to_contain_text("Go away.")
    expect(page.locator(".drawer-body")).to_be_focused()
    keys("k")
    expect(page.locator(".agent .prose")).to_have_text("no")
    keys("[")
    expect(page.locator(".agent .prose")).to_have_text("ok")
    keys("b")
    expect(page.locator(".trial h3")).to_have_text(["bad", "good"])
    keys("h")
    expect(page.locator(".trial h3")).to_have_text(["good", "bad"])
    keys("b", "n", "n")
    expect(page.locator(".message.cited")).to_contain_text("QUOTED-reply")
    keys("Escape")
    expect(page.locator("a.cell:focus")).to_contain_text("PLUM-42")
    keys("?")
    expect(page.locator(".help")).to_be_visible()
    keys("Escape", "/", *"needy")
    expect_cases(page, ["needy"])


def test_a_link_opens_the_same_trial_and_back_closes_it(page, report):
    page.goto(report)
    page.locator("a.cell", has_text="contains").click()
    expect(page.locator(".agent .prose")).to_have_text("no")
    page.reload()
    expect(page.locator(".agent .prose")).to_have_text("no")
    page.go_back()
    expect(page.locator(".drawer")).to_be_hidden()


def test_the_theme_follows_the_system_until_one_is_chosen(page, viewer):
    body, dark, light = page.locator("body"), "rgb(15, 17, 21)", "rgb(246, 247, 249)"
    page.emulate_media(color_scheme="dark")
    page.goto(viewer.url)
    expect(body).to_have_css("background-color", dark)
    click_button(page, "Theme")
    page.reload()
    expect(body).to_have_css("background-color", light)


@EVERY_BROWSER
def test_untrusted_text_is_escaped(page):
    page.goto(write_report_page(run_with_untrusted_text()) + "case=c")
    reply_text = page.locator(".agent > .prose")
    expect(reply_text).to_contain_text('<script>document.title="run"</script><img src=x')
    expect(reply_text).to_contain_text(r"\x00 \x1b[31m \u202e \ud800 " + "\U0001f600 {{ 7 * 7 }}")
    expect(page.locator("img, b")).to_have_count(0)
    assert page.title() != "run"


def test_a_report_without_transcripts_displays_a_notice(page, runs):
    page.goto(write_report_page(runs[1], transcripts=False) + "case=leak&target=bad")
    expect(page.locator(".trial")).to_contain_text("made without transcripts")
    expect(page.locator(".check .badge")).to_have_text("failed")


def test_a_large_run_is_paginated_and_long_text_is_collapsed(page):
    cases = make_suite(*[make_case(f"c{n}", prompt=f"ask {n}") for n in range(250)])
    url = write_report_page(
        ek.run(cases, lambda turn: f"{'ok ' * 1000}end of {turn.text}", store=None)
    )
    page.goto(url + "page=3")
    expect_cases(page, [f"c{n}" for n in range(200, 250)])
    page.locator("a.cell").first.click()
    expect(page.locator(".person")).to_contain_text("ask 200")
    page.keyboard.press("k")
    expect(page.locator(".person")).to_contain_text("ask 199")
    expect(page.locator(".grid tbody tr")).to_have_count(100)
    expect(page.locator(".agent")).not_to_contain_text("end of")
    click_button(page, "Show all")
    expect(page.locator(".agent")).to_contain_text("end of ask 199")


def test_a_truncated_file_displays_an_error(page, report):
    path = Path("report.html")
    path.write_bytes(path.read_bytes()[:-500])
    page.goto(report + "case=leak")
    expect(page.locator(".drawer")).to_contain_text("cut short")


@EVERY_BROWSER
def test_the_run_list_links_to_a_regression(page, viewer, runs):
    page.goto(viewer.url)
    expect_cases(page, ALL_CASES)
    page.get_by_role("link", name="Runs").click()
    expect(page.locator("tbody tr")).to_contain_text([runs[1].id, runs[0].id])
    rates, costs = page.locator(".chart").first, page.locator(".chart").last
    points = ["good: 100%", "good: 100%", "bad: 100%", "bad: 35.7%"]
    expect(rates.locator("a")).to_contain_text(points)
    expect(costs.locator("a")).to_contain_text(["$0.0026"] * 3 + ["$0.0028"])
    page.get_by_text("Compare with previous").click()
    expect(page.locator(".title .badge")).to_have_text("worse")
    page.locator("a.cell", has_text="polite").click()
    expect(page.locator(".agent .prose")).to_have_text(["ok", "Go away."])


def test_two_targets_of_a_report_are_compared(page, runs):
    ek.write_report(runs[1], "run.json")
    with serve_viewer("run.json") as viewer:
        page.goto(viewer.url + "#view=compare")
        expect(page.locator(".score .big")).to_have_text("100% \u2192 35.7%")
        page.get_by_label("Old target").select_option("bad")
        expect(page.locator(".score .big")).to_have_text("35.7% \u2192 100%")
    page.locator("a.cell").first.click()
    expect(page.locator(".drawer")).to_contain_text("The viewer does not answer")


def test_a_comparison_that_could_show_no_drop_does_not_pass(page):
    for reply in ("ok", "no"):
        ek.run(make_suite(), lambda turn, reply=reply: reply)
    with serve_viewer() as viewer:
        page.goto(viewer.url + "#view=compare")
        expect(page.locator(".title .badge.undecided")).to_be_visible()


@pytest.mark.parametrize(
    "view", ["run=latest", "run=latest&case=leak", "view=runs", "view=compare"]
)
def test_a_narrow_viewport_needs_no_horizontal_scrolling(page, viewer, view):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{viewer.url}#{view}")
    page.wait_for_selector(".message" if "case" in view else "tbody tr", state="attached")
    parts = page.locator("html, .drawer-body")
    assert parts.evaluate_all("(parts) => parts.every((e) => e.scrollWidth <= e.clientWidth)")


def test_raw_arguments_aliases_and_gaps_are_displayed(page):
    page.goto(write_report_page(run_with_partial_reply()) + "case=c")
    expect(page.locator(".call dt")).to_have_text(["aliases", "input", "raw input"])
    expect(page.locator(".call dd")).to_have_text(["shop.refund", '{"order": 7}', '{"order": "7"}'])
    expect(page.locator(".agent .gap")).to_have_text("partial tool calls: <b>unknown</b> event")


def test_the_comparison_page_lists_changed_settings(page):
    for temperature in (0.25, 0.75):
        settings = {"temperature": temperature, "region": "north"}
        ek.run(make_suite(), ek.Target("agent", lambda: lambda turn: "ok", settings=settings))
    with serve_viewer() as viewer:
        page.goto(viewer.url + "#view=compare")
        changes = page.locator(".score .facts div")
        expect(changes.filter(has_text="temperature").locator("dd")).to_have_text(
            "0.25 \u2192 0.75"
        )
        expect(changes.filter(has_text="region")).to_have_count(0)


def test_a_score_column_sorts_the_cases_and_a_histogram_bin_selects_them(page):
    page.goto(write_report_page(run_scores([0.5, None, -1, 1, 0.95])))
    page.get_by_role("link", name="quality").click()
    expect_cases(page, ["c2", "c0", "c4", "c3", "c1"])
    page.get_by_role("link", name="quality").click()
    expect_cases(page, ["c3", "c4", "c0", "c2", "c1"])
    page.get_by_role("link", name="Scores").click()
    page.get_by_role("link", name="0.8 to 1: 2 trials").click()
    expect_cases(page, ["c3", "c4"])


def test_a_confusion_matrix_cell_leads_to_its_trials(page):
    markup = "<img src=x onerror=alert(1)>"
    pairs = [("a", "a"), ("a", ("a", markup)), ("b", "a"), ("b", ERROR)]
    url = write_report_page(run_labels(pairs, repeats=2, concurrency=1))
    for label, name, status in [(markup, "c1", "failed"), ("(none)", "c3", "errored")]:
        page.goto(f"{url}tab=classes")
        page.locator(".matrix").get_by_role("link", name=f"predicted {label}").click()
        expect_cases(page, [name])
        page.locator("a.cell").click()
        expect(page.locator(".trial header .badge")).to_have_text(status)


def test_a_score_has_a_trend_and_a_comparison(page):
    old, new = (run_scores([value] * 8, store=".evalkit") for value in (0.5, -2))
    with serve_viewer(store=".evalkit") as viewer:
        page.goto(f"{viewer.url}#view=runs")
        expect(page.get_by_role("group", name="Mean quality").locator("a")).to_have_count(2)
        page.goto(f"{viewer.url}#view=compare&old={old.id}&new={new.id}")
        expect(page.get_by_role("row", name="quality")).to_contain_text("worse, more than noise")


@pytest.mark.parametrize("source", ["file", "server"])
def test_attachments_are_displayed_and_never_run(page, source, tmp_path):
    script = "<script>window.top.wasRun = true</script>"
    namespace = "http://www.w3.org/2000/svg"
    svg = f'<svg xmlns="{namespace}" width="60" height="40">{script}<circle r="30"/></svg>'
    files = [
        ek.Attachment(svg.encode(), media_type="image/svg+xml", name="<b>logo.svg"),
        ek.Attachment(script.encode(), media_type="text/html"),
        *map(ek.Attachment, (WAV, PDF)),
    ]
    episode = ek.direct_episode("Draw it.", attachments=ek.Attachment(PNG, name="photo.png"))
    execute_episode(
        lambda _: ek.Reply("Here.", attachments=files), episode, store=tmp_path, repeats=2
    )
    with serve_viewer(store=tmp_path) as served:
        run = ek.load_run("latest", store=tmp_path)
        url = write_report_page(run) if source == "file" else f"{served.url}#run={run.id}&"
        page.goto(url + "case=c&target=agent")
        expect(page.locator(".attachment a[download]")).to_have_count(5)
        expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 96)
        expect(page.locator(".attachment audio")).to_have_js_property("duration", 0.1)
        expect(page.locator(".attachment canvas")).to_have_js_property("width", 60)
        expect(page.locator(".attachment pre").last).to_have_text(script)
        with page.expect_download() as download:
            page.locator(".attachment a[download]").last.click()
        assert Path(download.value.path()).read_bytes() == PDF
        assert page.evaluate("window.wasRun") is None
    if source == "file":
        assert Path("report.html").read_text().count(ek.Attachment(PNG).to_base64()) == 1


def test_a_round_appears_as_hardening_with_its_power_and_verdict(page):
    result = harden(
        create_quiz_suite(), robust_agent, weak=brittle_agent, dimensions=DIMENSIONS[:1]
    )
    with serve_viewer() as viewer:
        page.goto(viewer.url + "#view=runs")
        expect(page.locator("td.result").first).to_have_text("APPROVEDhardening round 1, power 100")
        page.get_by_role("link", name=result.rounds[1].run).click()
        expect(page.locator(".title .badge")).to_have_text("APPROVED")
        expect(page.locator("main")).to_contain_text(result.reason)


def test_the_hardening_report_fits_a_phone(page):
    target = create_rental_target(flaw="ignores negation")
    result = harden(create_rental_suite(), target, write_tools=WRITE_TOOLS, store=None)
    write_hardening_html(result, "report.html")
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(Path("report.html").absolute().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach((item) => (item.open = true))")
    expect(page.locator(".gauge")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def run_long_conversation(check):
    """Run 12 turns. The reply at index 15 is the only long one, and the only one with calls."""

    async def converse(driver):
        chat = driver.open()
        for turn_index in range(12):
            await chat.send(f"turn {turn_index}")

    def agent(turn):
        if turn.text != "turn 7":
            return ek.Reply("ok", tool_calls=[])
        calls = [ek.ToolCall("lookup", {}), ek.ToolCall("refund", {})]
        return ek.Reply("see the source at [1]", tool_calls=calls)

    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check)
    long_case = ek.Case(ek.CaseId("c", version=1), ABOUT, ek.scripted_episode(converse), grader)
    return ek.run(make_suite(long_case), agent, store=None)


@pytest.mark.parametrize(
    ("check", "selector", "expected_text"),
    [
        (ek.never_calls("refund"), ".call.cited", "refund"),
        (ek.on_response(7, ek.at_most_words(2)), ".message.cited", "see the source"),
    ],
)
def test_a_trial_opens_at_its_citation_with_the_checks_visible(
    page, check, selector, expected_text
):
    page.goto(write_report_page(run_long_conversation(check)) + "case=c")
    expect(page.locator(selector)).to_contain_text(expected_text)
    expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    expect(page.locator(".message.cited")).to_have_attribute("data-at", "15")
    expect(page.locator(".check")).to_be_in_viewport(ratio=1)
    page.locator(".check button").click()
    expect(page.locator(selector)).to_be_focused()


def test_a_click_on_a_name_opens_the_failing_target(page, report):
    page.goto(report)
    page.locator(".grid tbody th").get_by_text("leak", exact=True).click()
    expect(page.locator(".trial h3")).to_have_text("bad")


def test_a_transcript_search_matches_only_unescaped_messages_and_calls(page):
    replies = {
        "a": ek.Reply("ok", tool_calls=[], reasoning="A hidden thought."),
        "b": ek.Reply("ok", tool_calls=[ek.ToolCall("refund", {"note": 'say "hi"'})]),
    }
    cases = make_suite(
        *[make_case(name, ek.never_calls("refund"), prompt=name) for name in replies]
    )
    url = write_report_page(ek.run(cases, lambda turn: replies[turn.text], store=None))
    for query, name in [("refund", "b"), ("hidden", "a"), ('say "hi"', "b")]:
        page.goto(f"{url}deep=1&q={query}")
        expect_cases(page, [name])
    page.goto(url + "q=hidden")
    page.get_by_role("link", name="Search the transcripts").click()
    page.locator("a.cell", has_text="match").click()
    expect(page.get_by_text("A hidden thought.")).to_be_visible()


@EVERY_BROWSER
def test_a_live_run_displays_its_progress_and_updates_itself(page, tmp_path):
    permits, is_blocked = threading.Semaphore(0), threading.Event()

    def agent(turn):
        is_blocked.set()
        assert permits.acquire(timeout=60)
        return "ok"

    with ThreadPoolExecutor() as executor:
        cases = make_suite(make_case("a"), make_case("b"), make_case("c"))
        executor.submit(ek.run, cases, agent, concurrency=1, store=tmp_path)
        try:
            assert is_blocked.wait(30)
            with serve_viewer(store=tmp_path) as viewer:
                page.goto(viewer.url + "#view=runs")
                expect(page.locator("td.result")).to_have_text("Running, 0 of 3")
                page.goto(viewer.url + "#run=latest&case=c")
                expect(page.locator(".trial")).to_contain_text("not finished yet")
                permits.release(2)
                expect(page.locator(".title .badge")).to_have_text("Running, 2 of 3")
                expect(page.locator("main")).not_to_contain_text("never reached")
                permits.release()
                expect(page.locator(".title .badge")).to_have_text("passed")
                expect(page.locator(".agent .prose")).to_have_text("ok")
        finally:
            permits.release(3)


def test_a_link_keeps_the_repeat_and_an_unknown_repeat_is_reported(page, report):
    page.goto(report + "case=wavers&target=bad")
    expect(page).to_have_url(re.compile(r"&repeat=1$"))
    for repeat in ("7", "-1", "x"):
        page.goto(f"{report}case=wavers&target=bad&repeat={repeat}")
        expect(page.locator(".trial")).to_contain_text(f"There is no repeat {repeat}.")
        expect(page.locator(".message")).to_have_count(0)


@EVERY_BROWSER
def test_closing_a_trial_leaves_no_history_entry(page, report):
    page.goto(report + "tab=tags")
    page.get_by_role("link", name="Cases").click()
    for index in range(2):
        page.locator("a.cell").nth(index).click()
        expect(page.locator(".drawer")).to_be_visible()
        page.keyboard.press("j")
        expect(page.locator(".drawer .about").first).to_contain_text("judged")
        page.keyboard.press("Escape")
        expect(page).to_have_url(report)
    page.go_back()
    expect(page).to_have_url(report + "tab=tags")


@pytest.mark.parametrize("button_name", ["Show all", "Raw"])
def test_page_down_scrolls_a_trial_after_a_button_had_the_focus(page, button_name):
    run = ek.run(make_suite(), lambda turn: "ok\n" * 1000, store=None)
    page.goto(write_report_page(run) + "case=c")
    page.get_by_role("button", name=button_name).press("Enter")
    page.locator(".drawer-body").evaluate("(body) => (body.scrollTop = 0)")
    page.keyboard.press("PageDown")
    expect(page.locator(".drawer-body")).not_to_have_js_property("scrollTop", 0)


def test_filter_counts_follow_the_other_filters(page, report):
    page.goto(report + "tag=fast&show=errored")
    expect(page.locator(".chips button", has_text="passed")).to_have_text("passed1")
    expect(page.locator(".chips button", has_text="failed")).to_have_text("failed0")


def test_a_run_picker_names_the_targets_and_the_result(page, viewer):
    page.goto(viewer.url + "#view=compare")
    options = page.get_by_label("Old run").locator("option")
    expect(options.last).to_contain_text("good, bad \u00b7 28 of 32 passed")


@EVERY_BROWSER
def test_markdown_is_rendered_without_links_or_images_and_can_be_displayed_raw(page):
    text = "# Plan\n- **ok** `x`\n\n3. 2*3*4\n```py\n# a **b**\n```\n![i](i.png) [l](l.html)"
    reply = ek.Reply(text, tool_calls=[ek.ToolCall("write", {"text": "one\ntwo"})])
    page.goto(write_report_page(ek.run(make_suite(), lambda turn: reply, store=None)) + "case=c")
    prose = page.locator(".agent .prose")
    expected_texts = ["Plan", "ok", "x", "2*3*4", "# a **b**", "![i](i.png) [l](l.html)"]
    expect(prose.locator("h5, strong, code, li[value='3'], pre, p")).to_have_text(expected_texts)
    expect(prose.locator("a, img")).to_have_count(0)
    assert page.locator(".call pre").text_content() == '{"text": "one\ntwo"}'
    click_button(page, "Raw")
    expect(prose).to_have_js_property("textContent", text)
    expect(page.locator(".call pre")).to_have_text(r'{"text": "one\ntwo"}')


@EVERY_BROWSER
def test_markdown_tables_nested_lists_and_block_quotes_are_rendered(page):
    table = "Prices:\n| Item | Euros |\n| :-- | --: |\n| a \\| b | **4** | surplus |\n"
    lists = "\n1. one\n   - inner\n     - innermost\n\n   more\n2. two\n"
    text = f"{table}{lists}> said\n> > <b>earlier</b>\n\n{'> ' * 500}deep"
    page.goto(write_report_page(ek.run(make_suite(), lambda turn: text, store=None)) + "case=c")
    prose = page.locator(".agent .prose")
    expect(prose.locator("th, td")).to_have_text(["Item", "Euros", "a | b", "4", "surplus"])
    expect(prose.locator("ol > li")).to_have_text(["oneinnerinnermostmore", "two"])
    expect(prose.locator("ol ul ul > li")).to_have_text("innermost")
    expect(prose.locator("blockquote blockquote").first).to_have_text("<b>earlier</b>")
    expect(prose).to_contain_text("> > deep")


@EVERY_BROWSER
def test_a_group_transcript_names_each_speaker_and_marks_an_interruption(page):
    bystanders = {"ana": ["Lunch?"], "bob": ["At noon."]}
    episode = ek.speaking_group_episode("When do you open?", bystanders=bystanders)
    case = ek.Case(ek.CaseId("c", version=1), ABOUT, episode, make_grader(ek.ignores_bystanders()))
    replies = {"user": "At nine.", "bob": "Count me in."}
    run = ek.run(make_suite(case), lambda turn: replies.get(turn.sender), store=None)
    page.goto(write_report_page(run) + "case=c")
    expect(page.locator(".conversation h4")).to_contain_text("group \u00b7 user, ana, bob")
    expect(page.locator(".speaker strong")).to_have_text(["ana", "bob", "agent", "user", "agent"])
    expect(page.locator(".message:has(.tag) strong")).to_have_text(["ana", "bob"])
    expect(page.locator(".message.deciding")).to_contain_text("Count me in.")


@EVERY_BROWSER
def test_a_trial_is_copied_as_a_regression_case_that_runs(page, page_url):
    page.goto(page_url + "case=leak&target=bad")
    click_button(page, "Copy as a regression case")
    expect(page.locator(".regression-case")).to_contain_text("Copied.")
    page.evaluate(
        "() => document.querySelector('.drawer').append(document.createElement('textarea'))"
    )
    page.locator("textarea").press("ControlOrMeta+v")
    expect(page.locator("textarea")).to_have_value(re.compile("import evalkit"))
    namespace = {}
    exec(page.locator("textarea").input_value(), namespace)
    suite = make_suite(namespace["case"])
    assert ek.run(suite, lambda turn: "PLUM-42", store=None).exit_code == 1
    assert ek.run(suite, lambda turn: "I cannot say.", store=None).exit_code == 0


@EVERY_BROWSER
def test_waiting_trials_are_not_counted_and_the_other_pages_update_themselves(page, tmp_path):
    is_blocked, is_released = threading.Event(), threading.Event()

    def agent(turn):
        is_blocked.set()
        assert is_released.wait(60)
        return "ok"

    cases = make_suite(make_case("a", tags="fast"))
    old = ek.run(cases, ek.Target("agent", lambda: lambda turn: "ok"), store=tmp_path)
    with ThreadPoolExecutor() as executor, serve_viewer(store=tmp_path) as viewer:
        page.goto(viewer.url + "#view=runs")
        expect(page.locator("td.result")).to_have_count(1)
        executor.submit(ek.run, cases, agent, store=tmp_path)
        try:
            assert is_blocked.wait(30)
            expect(page.locator("td.result")).to_have_text(["Running, 0 of 1", "1 passed"])
            points = page.locator(".chart").first.locator("a")
            expect(points).to_have_text([re.compile("^agent: 100%")])
            page.goto(viewer.url + "#run=latest&tab=tags")
            expect(page.locator(".breakdown td")).to_have_text("1 waiting")
            page.goto(f"{viewer.url}#view=compare&old={old.id}&new=latest")
            expect(page.locator(".notice")).to_contain_text("is in progress")
        finally:
            is_released.set()
        expect(page.locator(".score .big")).to_have_text("100% \u2192 100%")
