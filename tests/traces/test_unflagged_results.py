"""`calls_tool` on a recording that does not flag failed calls."""

import pytest

import evalkit as ek
from helpers.traces import create_chat_log, grade_trace, write_lines


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ("Refunded 40 euros.", "passed"),
        ('{"refund_id": 7, "error": null, "errors": [], "failed": false}', "passed"),
        ("Error: too late", "undecided"),
        ("KeyError('7')", "undecided"),
        ("An error occurred while running the tool. Please try again.", "undecided"),
        ("Order 7 is closed.\n\nFix the errors and try again.", "undecided"),
        ('{"error": {"code": 409}}', "undecided"),
        ('{"success": false}', "undecided"),
        ("503 Service Unavailable", "undecided"),
    ],
)
def test_a_result_that_may_be_an_error_does_not_show_an_execution(tmp_path, result, outcome):
    path = write_lines(tmp_path / "log.jsonl", {"messages": create_chat_log("refund", result)})
    [trace] = ek.load_traces(path)
    assert grade_trace(trace, ek.calls_tool("refund")) == outcome
    for has_failed, decided_outcome in [(True, "failed"), (False, "passed")]:
        [trace] = ek.load_traces(path, is_error=lambda text, value=has_failed: value)
        assert grade_trace(trace, ek.calls_tool("refund")) == decided_outcome
