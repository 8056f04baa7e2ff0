"""Data of each released format still opens. A directory holds the samples of one format."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import evalkit as ek

SAMPLES = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())
STATUSES = {
    **dict.fromkeys(["passes", "judged", "approves", "rows[007]"], "passed"),
    **dict.fromkeys(["fails", "leaks"], "failed"),
    "undecided": "undecided",
    "errors": "errored",
    "skips": "skipped",
}
ADDED_STATUSES = {"1": {}, "2": {"cancels": "passed", "retries": "failed", "scores": "passed"}}
FORGED_CASES = [("passes", {"prompt injection"}, "passed"), (None, {"other languages"}, "failed")]
ADDED_FORGED_CASES = {
    "1": [],
    "2": [("cancels", {"negation"}, "passed"), ("cancels", {"tool failures"}, "failed")],
}


@pytest.fixture(autouse=True, params=SAMPLES, ids=lambda path: path.name)
def sample(request, monkeypatch, forget_user_modules):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    return request.param.name


def get_statuses(run):
    return {t.case_id.key: t.status for t in run.trials if "forged" not in t.case.tags}


def test_the_store_and_the_report_hold_the_same_complete_run(sample):
    stored, reported = ek.load_run(store="."), ek.load_report("report.json")
    assert get_statuses(stored) == STATUSES | ADDED_STATUSES[sample]
    assert (stored.info, stored.trials) == (reported.info, reported.trials)
    assert [t.ledger for t in stored.trials] == [t.ledger for t in reported.trials]
    trials = {trial.case_id.name: trial for trial in stored.trials}
    call = ek.ToolCall("refund", {"euros": 5}, result=[1], id="1")
    assert trials["approves"].responses[-1] == ek.Reply(
        "Done \u2713", tool_calls=[call], delegations=["manager"]
    )
    assert trials["approves"].ledger[3].approvals[0].reason == "Fine."
    assert (trials["rows"].usage, trials["leaks"].ledger.redacted) == (ek.Usage(3, 4, 0.5), True)
    assert (trials["judged"].checks[0].cites, trials["judged"].judgment.calls) == ((1,), 1)


def test_old_evidence_is_not_made_stale_by_an_upgrade(sample):
    from evals import judge, suite

    regraded = ek.regrade("latest", suite, judge=judge, store=".")
    assert get_statuses(regraded) == STATUSES | ADDED_STATUSES[sample] | {"leaks": "undecided"}


def test_the_lock_still_matches(cli):
    code, output = cli("check", "--only", "lock")
    assert code == 0, output


def test_the_forged_cases_load_and_run(sample):
    from evals import suite, target

    run = ek.run(suite, target, tags="forged", store=None)
    forged = zip(ek.select(suite, tags="forged"), run.trials, strict=True)
    assert [(case.parent, case.dimensions, trial.status) for case, trial in forged] == [
        *FORGED_CASES,
        *ADDED_FORGED_CASES[sample],
    ]


@pytest.mark.parametrize("sample", SAMPLES[1:], indirect=True, ids=lambda path: path.name)
def test_events_scores_attachments_and_labels_are_complete():
    for run in (ek.load_run(store="."), ek.load_report("report.json")):
        trials = {trial.case_id.name: trial for trial in run.trials}
        _, _, state, reference = trials["cancels"].ledger.events
        assert json.loads(state.before.read_bytes()) == {"A-7": "paid", "B-8": "paid"}
        [change], [reference_change] = state.changes, reference.changes
        assert (change.path, change.after, change.tool) == ("/A-7", "cancelled", "cancel")
        assert reference_change == change
        environment, call, _, misreport = trials["retries"].ledger.events
        assert (environment.tools, call.fault_index) == (("cancel",), 0)
        assert (misreport.reported.status, misreport.observed.status) == ("executed", "failed")
        length, topic = trials["scores"].checks
        assert (length.score, topic.predicted_label) == (0.5, "Hi")
        assert [result.outcome for result in run.threshold_results] == ["failed"]
        [sent], [replied] = (
            trials["scores"].ledger[0].attachments,
            trials["scores"].responses[0].attachments,
        )
        assert (sent.name, sent.read_bytes(), replied.read_bytes()) == (
            "in",
            b"\0\xff",
            b"total: 5",
        )
    calibration = ek.calibrate_run("latest", source="model", store=".")
    assert len(calibration.disagreements) == 1
