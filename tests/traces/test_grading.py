"""`grade_traces` and `evalkit grade`."""

import json

import pytest

import evalkit as ek
from helpers.traces import create_chat_log, create_grader, write_lines

GRADERS = """
import evalkit as ek
from helpers.traces import create_grader
no_cancel = create_grader(ek.never_calls("cancel_reservation"))
no_errors = create_grader(ek.no_failed_tools())
"""


@pytest.fixture
def log_path(tmp_path):
    (tmp_path / "graders.py").write_text(GRADERS)
    logs = [create_chat_log(), create_chat_log("cancel_reservation", "Error: too late")]
    return write_lines(tmp_path / "a.jsonl", *({"id": "x", "messages": log} for log in logs), "{x")


def get_statuses(run):
    return [trial.status for trial in run.trials]


def test_the_result_is_a_stored_run_that_can_be_regraded(log_path):
    run = ek.grade_traces(ek.iterate_traces(log_path), create_grader(ek.never_calls("refund")))
    assert get_statuses(ek.load_run(run.id)) == ["failed", "passed", "errored"]
    assert [trial.case_id.row for trial in run.trials] == ["x", "x#2", "a.jsonl:3"]
    assert "a.jsonl, line 3" in run.trials[2].reason
    regraded = ek.regrade(run.id, create_grader(ek.calls_tool("refund")))
    assert get_statuses(regraded) == ["passed", "failed", "errored"]


def test_a_secret_is_not_stored(tmp_path):
    secret = "correct-horse-battery"
    path = write_lines(
        tmp_path / "a.jsonl", {"id": secret, "messages": create_chat_log(answer=secret)}
    )
    ek.grade_traces(ek.load_traces(path), create_grader(ek.never_calls("x")), secrets=[secret])
    stored = b"".join(
        each.read_bytes() for each in tmp_path.glob(".evalkit/**/*") if each.is_file()
    )
    assert b"Refund order 7" in stored
    assert secret.encode() not in stored


def test_no_trace_is_an_error():
    with pytest.raises(ek.ConfigError, match="no trace"):
        ek.grade_traces([], create_grader(ek.never_calls("x")))


def test_the_command_grades_reports_and_regrades(cli, log_path):
    arguments = ["grade", "a.jsonl", "--grader", "graders:no_errors"]
    assert cli(*arguments)[0] == 3
    assert cli(*arguments, "--error-pattern", "^Error", "--json", "r.json")[0] == 1
    assert get_statuses(ek.load_run()) == ["passed", "failed", "errored"]
    code, output = cli("regrade", "r.json", "--grader", "graders:no_cancel")
    assert (code, "cancel_reservation" in output) == (1, True)
    assert cli(*arguments, "--error-pattern", "(")[0] == 2


@pytest.mark.corpus
def test_the_tau_bench_conversations_are_graded_in_one_command(cli, log_path, corpus):
    path = corpus / "tau-bench-airline/trajectories.json"
    assert cli("grade", str(path), "--grader", "graders:no_cancel")[0] == 1
    expected = [
        "failed" if any(m.get("name") == "cancel_reservation" for m in record["traj"]) else "passed"
        for record in json.loads(path.read_text())
    ]
    assert (len(expected), get_statuses(ek.load_run())) == (40, expected)
