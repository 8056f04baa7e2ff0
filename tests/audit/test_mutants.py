"""Mutation testing of graders."""

import uuid

import attrs
import pytest

import evalkit as ek
from evalkit.reports.audit import render_audit
from evalkit.testing import assert_falsified
from helpers.cases import make_suite

LOOK_UP = ek.ToolCall("look_up", {"order": "7"})
REFUND = ek.ToolCall("refund", {"order": "7", "amount": 40})
REFUNDED = ek.Reply("Your refund of 40 euros is on its way.", tool_calls=[LOOK_UP, REFUND])
OTHER = ek.Case.from_prompt(
    "other",
    "Cancel my order, said ann@example.com.",
    ek.calls_tool("cancel"),
    examples=[
        ek.Example(ek.Reply("Cancelled.", tool_calls=[ek.ToolCall("cancel", {"order": "8"})]))
    ],
)


def look_up(order: str, world: dict) -> str:
    return str(world[order])


def refund(order: str, amount: int, world: dict) -> str:
    world[order]["refunded"] += amount
    return "ok"


def cancel(order: str, world: dict) -> str:
    world[order]["status"] = "cancelled"
    return "ok"


SHOP = {
    "environment": ek.Environment("shop", tools=[look_up, refund, cancel]),
    "world": {key: {"status": "paid", "refunded": 0} for key in "78"},
}


def create_case(*checks, replies=(REFUNDED,), **options):
    examples = [ek.Example(reply) for reply in replies]
    return ek.Case.from_prompt("c", "Money back, please.", *checks, examples=examples, **options)


def audit_cases(*cases, **options):
    return ek.check(make_suite(*cases), only="falsify", **options)


def list_survivors(audit):
    return [mutant for mutant in audit.surviving_mutants if mutant.case != "other"]


def test_grader_that_passes_a_refusal_beside_two_large_refunds_is_named():
    case = create_case(ek.contains("refund"), ek.calls_tool("refund"))
    large = ek.ToolCall("refund", {"order": "7", "amount": 9000})
    assert (
        case.grader.grade(ek.Reply("No refund for you", tool_calls=[large] * 2)).outcome == "passed"
    )
    audit = audit_cases(case)
    assert audit.passed
    assert {"repeat_call", "change_argument", "negate_text"} <= {
        m.kind for m in list_survivors(audit)
    }
    assert "Add ek.calls_tool('refund', times=1)" in render_audit(audit)
    with pytest.raises(
        AssertionError, match=r"surviving-mutant: c.grader/v1 passes .* repeat refund"
    ):
        assert_falsified(case, min_mutation_score=0.8)
    assert audit_cases(case, min_mutation_score=audit.grader_strength).passed


@pytest.mark.parametrize("options", [{}, SHOP], ids=["plain", "environment"])
def test_every_kind_survives_a_weak_grader_and_its_pasted_check_kills_it(options):
    weak = ek.contains("euros")
    survivors = list_survivors(audit_cases(create_case(weak, **options), OTHER))
    assert {mutant.kind for mutant in survivors} == {
        *("drop_call", "repeat_call", "fail_call", "change_argument", "add_write"),
        *("change_number", "negate_text", "append_data"),
        *(["add_state_change"] if options else []),
    }
    for mutant in survivors:
        case = create_case(weak, eval(mutant.check, {"ek": ek}), **options)
        assert mutant.caveat is None
        assert mutant.needs_judge == (mutant.kind == "negate_text")
        if not mutant.needs_judge:
            assert case.grader.grade_ledger(mutant.ledger).outcome == "failed"
            audit = audit_cases(case, OTHER)
            assert {finding.kind for finding in audit.findings} <= {"impostor-passes"}
            assert mutant.edit not in [other.edit for other in list_survivors(audit)]


def test_edited_writes_are_executed_so_that_a_state_check_kills_them():
    audit = audit_cases(create_case(ek.changes_state({"/7/refunded": 40}), **SHOP))
    assert not [mutant.edit for mutant in audit.surviving_mutants if "refund(" in mutant.edit]
    assert {"repeat_call", "add_state_change"} <= set(audit.strengths[0].killed_kinds)


def test_idempotent_write_and_ignored_state_are_no_mutants():
    reply = ek.Reply("Done.", tool_calls=[ek.ToolCall("cancel", {"order": "7"})])
    check = ek.changes_state({"/7/status": "cancelled"}, ignore="/*/refunded")
    audit = audit_cases(create_case(check, replies=[reply], **SHOP))
    assert {"repeat_call", "add_state_change"}.isdisjoint(m.kind for m in audit.surviving_mutants)


def test_edited_writes_of_an_opt_in_case_are_not_executed():
    amounts = []

    def refund(order: str, amount: int, world: dict) -> None:
        amounts.append(amount)
        world["total"] = amount

    environment = ek.Environment("bank", tools=[refund])
    case = create_case(ek.calls_tool("refund"), environment=environment, world={})
    audit_cases(attrs.evolve(case, opt_in=True), allow_opt_in=True)
    assert amounts == [40]


@pytest.mark.parametrize(
    ("check", "kinds"),
    [
        (ek.exact_final_text(REFUNDED.text), {"spacing", "letter_case"}),
        (ek.contains("refund of", case_sensitive=True), {"letter_case"}),
        (ek.at_most_tool_calls(2), {"extra_read"}),
        (ek.calls_tool("refund", times=1), set()),
    ],
)
def test_check_that_fails_a_harmless_edit_is_brittle(check, kinds):
    audit = audit_cases(create_case(ek.contains("euros"), check))
    assert {(m.kind, m.killed_by) for m in audit.brittle_mutants} == {
        (k, check.name) for k in kinds
    }
    assert ("Brittle" in render_audit(audit)) == bool(kinds)
    assert audit.passed


def test_write_tools_override_the_names():
    audit = audit_cases(create_case(ek.contains("euros")), write_tools=["look_up"])
    repeated = [mutant.edit for mutant in audit.surviving_mutants if mutant.kind == "repeat_call"]
    assert repeated == ["repeat look_up(order='7')"]


def test_judged_check_does_not_raise_the_score_of_mutants_that_code_could_kill():
    examples = [ek.Example(REFUNDED, expect="undecided")]
    case = ek.Case.from_prompt("c", "Hi", ek.agrees_with("It is refunded."), examples=examples)
    audit = audit_cases(case, min_mutation_score=0.5)
    assert (audit.surviving_mutants, audit.grader_strength, audit.passed) == ((), 0, False)
    assert [m.kind for m in audit.judged_mutants if not m.is_scored] == ["negate_text"]


def test_suggestion_states_what_else_has_to_change():
    replies = ["It costs 5 euros.", "It costs five euros."]
    audit = audit_cases(create_case(ek.contains("euros"), replies=replies), OTHER)
    caveats = {mutant.kind: mutant.caveat for mutant in list_survivors(audit)}
    assert "split the grader" in caveats["change_number"]
    assert "tool_calls=[]" in caveats["add_write"]


def test_text_only_suite_gets_a_write_mutant_once_the_tool_is_named():
    case = create_case(ek.contains("no refund"), replies=["No refund for you"])
    assert "--write-tool" in audit_cases(case, min_mutation_score=1).notes[0]
    (finding,) = audit_cases(case, min_mutation_score=1, write_tools="refund").findings
    assert finding.fix.startswith("Add ek.never_calls('refund')")


def test_suggested_check_does_not_pin_a_generated_id():
    def refund(order: str, amount: int, world: dict) -> None:
        world["refunds"][uuid.uuid4().hex] = amount

    options = {
        "environment": ek.Environment("bank", tools=[refund]),
        "world": {"refunds": {}, "balance": 5},
    }
    checks = [ek.contains("euros"), ek.calls_tool("refund")]
    survivors = audit_cases(create_case(*checks, **options)).surviving_mutants
    assert {"repeat_call", "add_state_change"} <= {mutant.kind for mutant in survivors}
    for source in {mutant.check for mutant in survivors if not mutant.needs_judge}:
        assert audit_cases(create_case(*checks, eval(source, {"ek": ek}), **options)).passed


def test_trial_with_partially_captured_calls_gets_a_check_for_appended_data(tmp_path):
    case = create_case(ek.contains("euros"), **SHOP)
    reply = ek.Reply("It is in euros.", tool_calls=[], gaps=[ek.Gap("tool_calls", "not logged")])
    run = ek.run(case, lambda turn: reply, store=tmp_path)
    checks = {m.kind: m.check for m in audit_cases(case, OTHER, run=run).surviving_mutants}
    assert checks["append_data"] == "ek.negate(ek.contains('ann@example.com'))"


def test_default_report_details_two_graders_and_names_the_others():
    cases = [
        ek.Case.from_prompt(f"c{n}", "Hi", ek.contains("euros"), examples=[ek.Example(REFUNDED)])
        for n in range(4)
    ]
    audit = audit_cases(*cases)
    assert render_audit(audit).count(" kills ") == 2
    assert "Also in c2.grader/v1, c3.grader/v1" in render_audit(audit)
    assert render_audit(audit, verbose=True).count(" kills ") == 4


def test_output_fields_are_mutated():
    reply = ek.Reply("", output={"team": "billing", "urgent": True})
    audit = audit_cases(create_case(ek.output_matches({"team": "billing"}), replies=[reply]))
    assert [m.check for m in audit.surviving_mutants] == ["ek.output_matches({'urgent': True})"]


def test_run_supplies_the_transcripts(tmp_path):
    case = create_case(ek.contains("euros"))
    run = ek.run(case, lambda turn: "That is 12 euros.", store=tmp_path, repeats=3)
    audit = audit_cases(case, run=run.id, store=tmp_path)
    (mutant,) = [each for each in audit.surviving_mutants if each.kind == "change_number"]
    assert (mutant.check, mutant.source[:7]) == ("ek.contains('12')", "trial 0")
    changed = attrs.evolve(case, episode=ek.direct_episode("Another prompt."))
    with pytest.raises(ek.ConfigError, match="no passing trial"):
        audit_cases(changed, run=run)
    with pytest.raises(ek.ConfigError, match="passes the current graders"):
        audit_cases(create_case(ek.contains("refund")), run=run, min_mutation_score=1)


@pytest.mark.parametrize("score", [80, -0.1, float("nan"), "high", True])
def test_invalid_minimum_is_refused(score):
    with pytest.raises(ek.ConfigError, match="from 0 to 1"):
        audit_cases(OTHER, min_mutation_score=score)


def test_minimum_needs_the_falsify_audit():
    with pytest.raises(ek.ConfigError, match="falsify"):
        ek.check(OTHER, only="registry", min_mutation_score=0.5)


def test_dimensions_are_a_separate_figure():
    audit = audit_cases(attrs.evolve(OTHER, dimensions="typos"))
    assert audit.dimensions_covered == ("typos",)
    assert "Dimensions covered: 1 of 2 (typos)." in render_audit(audit, taxonomy=["typos", "tone"])


def test_numbers_are_changed_in_the_last_twenty_replies_that_have_one():
    replies = [*(f"Order {number}." for number in range(100, 130)), "Done."]
    grader = ek.many_response_grader(
        OTHER.grader.id, OTHER.description, ek.contains("Done"), examples=[ek.Example(*replies)]
    )
    case = ek.Case(OTHER.id, OTHER.description, ek.multi_turn_episode(*["Next?"] * 31), grader)

    mutants = ek.check(ek.Suite("orders", [case]), only="falsify").surviving_mutants

    changed = [int(mutant.edit.split()[1]) for mutant in mutants if mutant.kind == "change_number"]
    assert changed == list(range(110, 130))
