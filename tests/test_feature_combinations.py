"""Every way to execute, store and grade a run gives the same results for the combined features."""

import base64
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from helpers.combined_features import SECRET, STATUSES, THRESHOLDS, agent, judge, suite

OPTIONS = {"judge": judge, "secrets": [SECRET], "thresholds": THRESHOLDS}
TEST_MODULE = """
from evalkit.testing import suite_tests
from helpers.combined_features import SECRET, THRESHOLDS, agent, judge, suite

test_all = suite_tests(suite, agent, judge=judge, secrets=[SECRET], thresholds=THRESHOLDS)
"""


def describe_results(run):
    """Return the results and evidence of `run` that do not depend on timing or generated ids."""
    trials = {
        trial.case_id.key: (
            trial.status,
            [(check.outcome, check.score, check.predicted_label) for check in trial.checks],
            trial.ledger.events,
            [(reply.tool_calls, reply.attachments) for reply in trial.responses],
        )
        for trial in run.trials
    }
    return trials, [result.outcome for result in run.threshold_results], run.exit_code


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    run = ek.run(suite, agent, store=tmp_path_factory.mktemp("store"), **OPTIONS)
    assert {trial.case_id.key: trial.status for trial in run.trials} == STATUSES
    assert [result.outcome for result in run.threshold_results] == ["passed", "passed"]
    return describe_results(run)


def run_on_workers():
    return ek.run(suite, agent, workers=1, **OPTIONS)


def run_on_dask():
    from distributed import LocalCluster

    options = {"threads_per_worker": 2, "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=1, host="127.0.0.1", **options) as cluster:
        return ek.run(suite, agent, dask=cluster.scheduler_address, **OPTIONS)


def merge_shard_reports():
    for number in (1, 2):
        shard = ek.run(suite, agent, shard=f"{number}/2", store=None, **OPTIONS)
        ek.write_report(shard, f"shard-{number}.json")
    return ek.merge(map(ek.load_report, Path().glob("shard-*.json")))


def resume_stopped_run():
    stopped = ek.run(suite, agent, fail_fast=True, concurrency=1, **OPTIONS)
    assert len(stopped.trials) < len(STATUSES)
    return ek.run(suite, agent, resume=stopped.id, judge=judge, secrets=[SECRET])


def run_under_pytest():
    Path("test_all.py").write_text(TEST_MODULE)
    variables = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "evalkit.testing.plugin"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert SECRET not in result.stdout
    return ek.load_run()


def assert_no_secret_is_written(run):
    for suffix in ("json", "html", "xml", "md"):
        ek.write_report(run, f"report.{suffix}", transcripts=True)
    blobs = json.loads(Path("report.json").read_text())["blobs"]
    contents = [base64.b64decode(blob["base64"]) for blob in blobs]
    contents += [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert blobs
    assert not any(SECRET.encode() in content for content in contents)


@pytest.mark.parametrize(
    "create_run",
    [run_on_workers, run_on_dask, merge_shard_reports, resume_stopped_run, run_under_pytest],
)
def test_results_do_not_depend_on_how_a_run_is_executed(create_run, expected):
    run = create_run()
    assert describe_results(run) == expected
    assert describe_results(ek.load_run(run.id)) == expected
    assert_no_secret_is_written(run)


@pytest.mark.parametrize("source", ["store", "report"])
def test_a_regrade_repeats_every_result_and_cannot_pass_a_redacted_leak(source, expected):
    run = ek.run(suite, agent, **OPTIONS)
    ek.write_report(run, "run.json")
    regraded = ek.regrade(
        ek.load_report("run.json") if source == "report" else run.id, suite, judge=judge
    )
    trials, *verdict = describe_results(regraded)
    assert trials.pop("leak")[0] == "undecided"
    assert [trials, *verdict] == [
        {k: v for k, v in expected[0].items() if k != "leak"},
        *expected[1:],
    ]
    assert_no_secret_is_written(regraded)


def test_labels_of_a_shard_apply_to_the_merged_and_the_regraded_run():
    shards = [ek.run(suite, agent, shard=f"{number}/2", **OPTIONS) for number in (1, 2)]
    [judged_shard] = [run for run in shards if any(trial.judgment for trial in run.trials)]
    ek.export_label_sample(judged_shard, "sample.csv")
    with Path("sample.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert "/orders/7/status" in row["transcript"]
    Path("labels.csv").write_text(f"id,label\n{row['id']},failed\n")
    ek.import_labels("labels.csv", source="person")
    merged = ek.merge(shards)
    for run in (merged, ek.regrade(merged, suite, judge=judge)):
        assert len(ek.calibrate_run(run).disagreements) == 1


def test_a_trace_is_scored_judged_and_executed_again_in_an_environment():
    messages = [("user", "Hi"), ("assistant", "Hello."), ("user", "honest"), ("assistant", "Done.")]
    Path("chat.json").write_text(json.dumps([{"role": r, "content": c} for r, c in messages]))
    [trace], case = ek.load_traces("chat.json"), suite.cases[0]
    grader = ek.many_response_grader(case.grader.id, case.description, *case.grader.checks)
    [trial] = ek.grade_traces([trace], grader, judge=judge).trials
    assert [check.outcome for check in trial.checks] == ["undecided"] * 2 + ["passed"] * 2
    repeated = attrs.evolve(case, episode=ek.Episode.from_trace(trace))
    ek.run(repeated, agent, judge=judge).assert_passed()
