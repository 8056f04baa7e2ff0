"""The server behind `evalkit view`, over real sockets."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import evalkit as ek
from evalkit.viewer import server
from helpers.cases import make_case, make_suite
from helpers.viewed import run_mixed_suite, serve_viewer


def send_request(viewer, path, *, hosts=None, method="GET"):
    address, port = viewer.server_address
    with closing(http.client.HTTPConnection(address, port, timeout=30)) as connection:
        connection.putrequest(method, path, skip_host=True)
        for host in [f"{address}:{port}"] if hosts is None else hosts:
            connection.putheader("Host", host)
        connection.endheaders()
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def fetch_json(viewer, path, status=200):
    response = send_request(viewer, f"/api/{path}")
    assert response.status == status, response.text
    return json.loads(response.text)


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


def test_the_server_listens_on_loopback_and_starts_at_the_latest_run(viewer, runs):
    assert viewer.socket.getsockname()[0] == "127.0.0.1"
    page = send_request(viewer, "/")
    assert runs[1].id in page.text
    assert "QUOTED" not in page.text
    assert page.getheader("Content-Security-Policy") == "frame-ancestors 'none'"
    assert page.getheader("Access-Control-Allow-Origin") is None


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's socket tables.")
def test_another_users_connection_is_refused(viewer, monkeypatch):
    monkeypatch.setattr(server, "_ROOT_UID", -1)
    assert fetch_json(viewer, "runs")
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    assert "only the user who started it" in fetch_json(viewer, "runs", 403)["error"]


@pytest.mark.parametrize(
    "hosts",
    [[], [""], ["other.test"], ["localhost.other.test"], ["127.0.0.1.test:80"], ["localhost"] * 2],
)
@pytest.mark.parametrize("path", ["/", "/api/runs"])
def test_other_host_headers_are_refused(viewer, runs, path, hosts):
    response = send_request(viewer, path, hosts=hosts)
    assert response.status == 403
    assert runs[1].id not in response.text


def test_a_forwarded_port_is_served(viewer):
    assert send_request(viewer, "/", hosts=["LocalHost:9000"]).status == 200


def test_the_server_lists_runs_and_their_trend(viewer, runs):
    listed = fetch_json(viewer, "runs")
    assert [(run["id"], run["counts"]["failed"]) for run in listed] == [
        (runs[1].id, 5),
        (runs[0].id, 0),
    ]
    good, bad = fetch_json(viewer, f"point?run={runs[1].id}")["targets"]
    assert (good["rate"]["value"], bad["rate"]["value"]) == (1, 5 / 14)
    assert good["cost"] == pytest.approx(0.036 / 14)


def test_the_server_compares_runs_and_targets(viewer, runs):
    result = fetch_json(viewer, "compare?old=previous&new=latest")
    expected = ek.compare(*runs)
    assert (result["summary"], result["exitCode"]) == (expected.summary, 1)
    assert [row["key"] for row in result["regressions"]] == [c.key for c in expected.regressions]
    result = fetch_json(viewer, "compare?old=latest&new=latest&old-target=bad&new-target=good")
    assert {"key": "leak", "old": "bad", "new": "good", "note": ""} in result["fixes"]


def test_many_requests_at_once_each_get_their_own_trial(viewer, runs):
    def checks(position):
        run = runs[position % 2]
        actual = fetch_json(viewer, f"trials?run={run.id}&first={position}&count=1")["trials"]
        displayed = [check["detail"] for check in actual[str(position)].get("checks", ())]
        return displayed == [check.detail for check in run.trials_by_index[position].checks]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(checks, range(32)))


def test_long_transcripts_span_several_responses():
    run = ek.run(make_suite(), lambda turn: "ok " * 100_000, repeats=6, store=None)
    with serve_viewer(run) as viewer:
        answer = fetch_json(viewer, f"trials?run={run.id}&first=0&count=1000")
    assert list(answer["trials"]) == ["0", "1", "2", "3"]
    assert answer["next"] == 4


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("run?run=nope", 400, "There is no run 'nope'"),
        ("run", 400, "There is no run ''"),
        ("trials?run=latest&first=-1&count=1", 400, "first must be a whole number"),
        ("compare?old=latest&new=latest&old-target=god", 400, "no target 'god'"),
        ("elsewhere", 404, "no such page"),
    ],
)
def test_an_invalid_request_returns_an_error(viewer, path, status, message):
    assert message in fetch_json(viewer, path, status)["error"]


def test_a_name_from_the_browser_is_never_a_path(viewer, runs):
    ek.write_report(runs[0], "other.json")
    assert "There is no run" in fetch_json(viewer, "run?run=other.json", 400)["error"]
    assert send_request(viewer, "/other.json").status == 404


def test_a_json_report_needs_no_store_and_makes_none(runs, tmp_path):
    ek.write_report(runs[1], "run.json")
    with serve_viewer("run.json") as viewer:
        [listed] = fetch_json(viewer, "runs")
        assert fetch_json(viewer, f"run?run={listed['id']}")["summary"] == runs[1].summary
        assert "QUOTED-reply" in str(
            fetch_json(viewer, f"trials?run={listed['id']}&first=30&count=1")
        )
        assert len(fetch_json(viewer, f"point?run={listed['id']}")["targets"]) == 2
        assert "no store" in fetch_json(viewer, "run?run=latest", 400)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_stripped_report_is_shown_as_it_is_beside_the_store(store, runs):
    ek.write_report(runs[1], "run.json", transcripts=False)
    with serve_viewer("run.json", store=store) as viewer:
        assert len(fetch_json(viewer, "runs")) == 2
        for name in (runs[1].id, "latest"):
            assert fetch_json(viewer, f"run?run={name}")["transcripts"] is False
            assert "QUOTED" not in str(fetch_json(viewer, f"trials?run={name}&first=0&count=32"))


def test_the_server_reloads_updated_and_pruned_runs():
    def agent(turn):
        return ek.Reply("ok", usage=ek.Usage(5, 5))

    cases = make_suite(*map(make_case, "abc"))
    run = ek.run(cases, agent, max_tokens=1, concurrency=1)
    with serve_viewer() as viewer:
        assert fetch_json(viewer, f"run?run={run.id}")["statuses"] == "pmm"
        assert fetch_json(viewer, f"point?run={run.id}")["targets"][0]["counts"]["missing"] == 2
        ek.run(cases, agent, resume=run.id)
        assert fetch_json(viewer, f"run?run={run.id}")["statuses"] == "ppp"
        assert fetch_json(viewer, f"point?run={run.id}")["targets"][0]["counts"]["missing"] == 0
        ek.prune_runs(keep=0)
        assert fetch_json(viewer, "runs") == []
        assert (
            "no longer" in fetch_json(viewer, f"trials?run={run.id}&first=0&count=1", 400)["error"]
        )


def test_the_command_reports_invalid_arguments(cli, viewer, store, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for arguments, message in [
        ([], "No runs are stored"),
        (["absent.json"], "Cannot read absent.json"),
        (["broken.json"], "not a valid evalkit report"),
        (["nope", "--store", store], "There is no run 'nope'"),
        (["--store", store, "--port", 70_000], "at most 65535"),
        (["--store", store, "--port", viewer.server_address[1]], "Give another --port"),
    ]:
        code, output = cli("view", *arguments)
        assert (code, message in output) == (2, True), output


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_serves_until_ctrl_c(store, runs):
    with subprocess.Popen(
        [sys.executable, "-m", "evalkit", "view", "previous", "--store", store, "--no-open"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test runner in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1]
            process.server_address = "127.0.0.1", int(port)
            assert runs[0].id in send_request(process, "/").text
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("", 0)
