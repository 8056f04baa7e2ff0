"""State changes, faults and misreported calls in the terminal and in reports."""

import json
from pathlib import Path

import pytest

from evalkit.core.state import StateChange
from evalkit.results.observations import format_line_diff
from helpers.observed import run_observed_case

EXPECTED_LINES = [
    "-- environment shop: 2 changes",
    '/orders/8: "paid" -> "refunded" (by refund)',
    "/log: changed (by refund)",
    "-second",
    "fault fired: ToolFault('refund', error='Gateway timeout', executes=True) on refund(",
    "fault never fired: ToolFault('refund', result='unused')",
    'misreported: the agent reported refund({"order": "7"}) executed, but evalkit saw no such call',
    'misreported: evalkit saw refund({"order": "8"}) failed, which the agent did not report',
]


def test_show_prints_the_observations_from_the_store_and_from_a_report(cli):
    run = run_observed_case(store=".evalkit")
    assert cli("report", run.id, "--json", "run.json")[0] in (0, 1)
    for source in (run.id, "run.json"):
        output = cli("show", source, "refund")[1]
        assert [line for line in EXPECTED_LINES if line not in output] == []
        assert "\x1b[2J" not in output
    (trial,) = json.loads(Path("run.json").read_text())["trials"]
    types = [event["type"] for event in trial["ledger"]["events"]]
    assert {"state", "misreport", "call"} <= set(types)


def test_failed_assertion_prints_the_observations():
    with pytest.raises(AssertionError, match="/orders/8"):
        run_observed_case().assert_passed()


def test_reports_without_transcripts_have_no_state(cli):
    run = run_observed_case(store=".evalkit")
    cli("report", run.id, "--json", "run.json", "--html", "run.html", "--no-transcripts")
    for name in ("run.json", "run.html"):
        assert "/orders/8" not in Path(name).read_text()


def test_diff_finds_a_change_deep_in_a_long_file():
    lines = [f"line {index}" for index in range(50_000)]
    after = [*lines[:40_000], "new", *lines[40_001:]]
    diff = format_line_diff(StateChange("/f", "changed", "\n".join(lines), "\n".join(after)))
    assert diff[0] == "@@ line 39999 @@"
    assert [line for line in diff if line[0] in "+-("] == ["-line 40000", "+new"]
