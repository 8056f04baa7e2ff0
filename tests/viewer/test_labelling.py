"""Labelling in `evalkit view`: the server's API over real sockets, and the page in browsers."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest

import evalkit as ek
from evalkit.storage.labels import list_labels
from evalkit.storage.store import Store
from helpers.browsers import EVERY_BROWSER, click_button, expect, write_report_page
from helpers.cases import make_case, make_suite
from helpers.judges import create_verdict, format_answer, parse_criteria
from helpers.media import PNG
from helpers.viewed import serve_viewer

MARKUP = '<img src=x onerror="document.title=1"> =1+1'
SAMPLE = {"size": 50, "seed": 0}


def create_run(case_count=4, check_names=("kind",), *, lenient=True, agent=None, **options):
    """Every second reply is rude. A `lenient` judge passes all, and any other fails all."""

    async def decide(request):
        outcome = "passed" if lenient else "failed"
        names = parse_criteria(request)
        return format_answer(
            *(create_verdict(n, outcome, "JUDGE-REASON", cites=[1]) for n in names)
        )

    def reply(turn):
        return ["gentle", "rude"][int(turn.text) % 2]

    checks = [ek.requires_judgment(name, f"The reply is {name}.") for name in check_names]
    cases = [make_case(f"c{n}", *checks, prompt=str(n)) for n in range(case_count)]
    judge = ek.Judge(decide, cache=False)
    return ek.run(make_suite(*cases), agent or reply, **{"judge": judge} | options)


def list_stored_labels():
    return [(x.passed, x.note, x.is_random_sample, x.source) for x in list_labels(Store())]


class Client:
    """Sends the requests that the page sends."""

    def __init__(self, viewer, run="latest"):
        self.http, self.run = httpx.Client(base_url=viewer.url, trust_env=False, timeout=30), run
        token = re.search(r'"token":"(.*?)"', self.http.get("/").text)[1]
        self.headers = {
            "Origin": viewer.url.removesuffix("/"),
            "X-Evalkit-Token": token,
            "Content-Type": "application/json",
        }

    def get(self, path, **query):
        return self.http.get(f"/api/{path}", params={"run": self.run} | query).json()

    def list_keys(self, **query):
        return [item["key"] for item in self.get("label-queue", **SAMPLE | query)["items"]]

    def post(self, *, headers=None, content=None, **fields):
        all_headers = {k: v for k, v in (self.headers | (headers or {})).items() if v is not None}
        content = content or json.dumps({"run": self.run, "passed": True} | fields)
        return self.http.post("/api/labels", headers=all_headers, content=content)


@pytest.fixture
def client():
    create_run()
    with serve_viewer() as viewer:
        yield Client(viewer)


def test_the_queues_payloads_do_not_depend_on_the_verdicts():
    payloads = []
    for lenient in (True, False):
        run = create_run(lenient=lenient)
        assert run.exit_code == (0 if lenient else 1)
        with serve_viewer() as viewer:
            client = Client(viewer)
            items = [client.get("label-item", key=key, **SAMPLE) for key in client.list_keys()]
            text = json.dumps([client.get("label-queue", **SAMPLE), items])
            payloads.append(re.sub(r'"seconds": [^,}]+', "", text).replace(run.id, ""))
    assert payloads[0] == payloads[1]
    assert not re.search(r'JUDGE-REASON|cites|passed|"c\d"|target', payloads[0])


def test_verdicts_appear_once_every_criterion_of_the_transcript_is_labelled():
    create_run(check_names=["kind", "brief"])
    with serve_viewer() as viewer:
        client = Client(viewer)
        first, second, third, *_ = client.list_keys()
        client.post(sample=SAMPLE, key=first)
        assert "verdict" not in client.get("label-item", key=first, **SAMPLE)
        client.post(sample=SAMPLE, key=second)
        assert client.get("label-item", key=first, **SAMPLE)["verdict"]["detail"] == "JUDGE-REASON"
        assert "verdict" not in client.get("label-item", key=third, **SAMPLE)
        assert len(client.list_keys(check="brief")) == 4


def test_the_queue_is_the_exported_sample():
    run = create_run(40)
    ek.export_label_sample(run, "sample.csv", size=10, seed=3)
    exported_keys = re.findall(r":(\w{16}):3", Path("sample.csv").read_text(encoding="utf-8"))
    with serve_viewer() as viewer:
        assert Client(viewer).list_keys(size=10, seed=3) == exported_keys
    assert len(exported_keys) == 10


def test_only_labels_from_the_queue_enter_the_corrected_rate(client):
    def get_rate():
        return client.get("run")["judgedChecks"][0]["corrected_rate"]

    for index in range(4):
        client.post(trial=index, check="kind")
    assert get_rate() is None
    for key in client.list_keys():
        client.post(sample=SAMPLE, key=key, passed=False)
    assert get_rate()["value"] == 0
    client.post(trial=0, check="kind", note="On reflection.")
    assert get_rate()["value"] == 0
    client.post(sample=SAMPLE, key=key)
    assert get_rate()["value"] == 0.25
    assert len(list_stored_labels()) == 10


def test_a_refused_write_stores_nothing(client):
    label = {"trial": 0, "check": "kind"}
    for options, status, message in [
        ({"headers": {"X-Evalkit-Token": None}}, 403, "X-Evalkit-Token header is missing"),
        ({"headers": {"X-Evalkit-Token": b"\xe9"}}, 403, "reload the page"),
        ({"headers": {"X-Evalkit-Token": "stale"}}, 403, "reload the page"),
        ({"headers": {"Origin": None}}, 403, "needs the Origin header"),
        ({"headers": {"Origin": "null"}}, 403, "needs the Origin header"),
        ({"headers": {"Origin": "http://127.0.0.1:1"}}, 403, "needs the Origin header"),
        ({"headers": {"Origin": "http://a.test", "Host": "a.test"}}, 403, "answers only at"),
        ({"headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
        ({"note": "x" * 5_000_000}, 413, "the limit is 200,000"),
        ({"note": "x" * 10_001}, 400, "the limit is 10,000"),
        ({"content": "{"}, 400, "not a label"),
        ({"content": "[" * 150_000}, 400, "not a label"),
        ({"passed": "no"}, 400, "passed"),
        ({"trial": 9}, 400, "Trial 9 has no judged check"),
        ({"run": "nope"}, 400, "There is no run 'nope'"),
        ({"sample": SAMPLE}, 400, "either sample and key, or trial and check"),
        ({"sample": SAMPLE, "key": "k", "trial": None, "check": None}, 400, "has no item 'k'"),
    ]:
        response = client.post(**label | options)
        assert (response.status_code, message in response.json()["error"]) == (status, True), (
            message
        )
    assert list_stored_labels() == []
    assert client.post(**label, note="\ud800").status_code == 200
    assert list_stored_labels() == [(True, "\ud800", False, "person")]


def test_an_invalid_sample_is_refused(client):
    for query, message in [
        ({"size": 0}, "size"),
        ({"size": 2001}, "2,000"),
        ({"check": "k"}, "'k'"),
    ]:
        assert message in client.get("label-queue", **SAMPLE | query)["error"]


@pytest.mark.parametrize("is_report", [True, False])
def test_a_run_from_elsewhere_is_labelled_in_the_viewers_store(is_report):
    run = create_run(1, store=None)
    ek.write_report(run, "run.json")
    with serve_viewer("run.json" if is_report else run, store="labels") as viewer:
        client = Client(viewer, run.id)
        client.post(sample=SAMPLE, key=client.list_keys()[0])
        assert client.get("run")["judgedChecks"][0]["label_count"] == 1
    assert len(list_labels(Store("labels"))) == 1


def label_item(page, key):
    expect(page.locator(".verdict")).to_contain_text("is hidden until")
    page.keyboard.press(key)
    expect(page.locator(".verdict")).to_contain_text("JUDGE-REASON")


@pytest.mark.browser
@EVERY_BROWSER
def test_a_sample_is_labelled_skipped_and_corrected_by_keyboard(page):
    create_run()
    progress, keys = page.locator(".label-progress [role=status]"), page.keyboard
    with serve_viewer() as viewer:
        page.goto(viewer.url)
        expect(page.locator(".judged td")).to_contain_text("uncalibrated0 of 4 labels")
        keys.press("L")
        expect(page.locator(".criterion")).to_have_text("The reply is kind.")
        assert "JUDGE-REASON" not in page.locator("main").inner_html()
        expect(page.locator(".badge, .cited")).to_have_count(0)
        keys.press("m")
        keys.type(MARKUP)
        keys.press("Enter")
        label_item(page, "f")
        expect(page.locator(".verdict h4")).to_have_text("The judge disagrees")
        expect(page.locator(".message.cited")).to_have_attribute("data-at", "1")
        keys.type("jj")
        expect(progress).to_have_text("Item 3 \u00b7 1 of 4 labelled \u00b7 1 skipped")
        label_item(page, "p")
        page.reload()
        expect(page.locator("[data-label=passed]")).to_have_attribute("aria-pressed", "true")
        keys.type("fj")
        label_item(page, "f")
        keys.press("j")
        expect(page.locator("main")).to_contain_text("You skipped 1 item")
        keys.press("n")
        label_item(page, "p")
        keys.press("k")
        expect(page.get_by_label("Note")).to_have_value(MARKUP)
        page.get_by_role("link", name="run 2").click()
        expect(page.locator(".judged td")).to_contain_text(re.compile(r"^25% \(.*\)4 labels"))
    expected = [(False, MARKUP), (True, ""), (False, ""), (False, ""), (True, "")]
    assert list_stored_labels() == [(*label, True, "person") for label in expected]


@pytest.mark.browser
@EVERY_BROWSER
def test_a_label_from_a_trial_is_not_randomly_sampled(page):
    create_run(1, ["kind", "brief"])
    with serve_viewer() as viewer:
        page.goto(viewer.url + "#run=latest&case=c0")
        expect(page.locator(".label-form")).to_have_count(2)
        page.keyboard.type("ffmtoo far")
        page.keyboard.press("Escape")
        expect(page.locator(".label-form").first).to_contain_text("Saved")
        page.reload()
        expect(page.get_by_label("Note").first).to_have_value("too far")
        expect(page.locator(".judged td")).to_contain_text(["uncalibrated"] * 2)
    assert list_stored_labels() == [(False, note, False, "person") for note in ("", "too far")]


@pytest.mark.browser
def test_a_labelled_sample_is_extended_at_its_first_new_item(page):
    create_run(3)
    with serve_viewer() as viewer:
        page.goto(viewer.url + "#view=label&size=1&seed=7")
        label_item(page, "p")
        click_button(page, "Next")
        page.get_by_role("link", name="Extend the sample").click()
        expect(page.locator(".label-progress")).to_contain_text("Item 2 \u00b7 1 of 3 labelled")
        expect(page.locator(".verdict")).to_contain_text("is hidden until")
    assert [label.seed for label in list_labels(Store())] == [7]


@pytest.mark.browser
def test_the_queue_displays_attachments_and_reports_a_label_that_was_not_saved(page):
    create_run(1, agent=lambda turn: ek.Reply("Here.", attachments=ek.Attachment(PNG)), judge=None)
    with serve_viewer() as viewer:
        page.goto(viewer.url)
        page.get_by_role("link", name="Label a sample").click()
        expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 96)
    click_button(page, "passed")
    expect(page.locator(".label-form")).to_contain_text("The label was not saved.")
    expect(page.locator("[data-label=passed]")).to_have_attribute("aria-pressed", "false")


@pytest.mark.browser
def test_a_file_displays_the_corrected_rate_and_offers_no_labelling(page):
    run = create_run()
    with serve_viewer() as viewer:
        client = Client(viewer)
        for key in client.list_keys():
            client.post(sample=SAMPLE, key=key, passed=False)
    ek.write_report(run, "run.json")
    shutil.rmtree(".evalkit")
    page.goto(write_report_page(ek.load_report("run.json")) + "case=c0")
    expect(page.locator(".check")).to_contain_text("JUDGE-REASON")
    expect(page.locator(".judged td")).to_contain_text(re.compile(r"^0% \(.*\)4 labels"))
    expect(page.locator(".label-form, .judged a")).to_have_count(0)
