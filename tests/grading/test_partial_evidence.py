"""Checks on tool calls, usage and predicates, where the evidence is partial or ambiguous."""

import datetime
import re
from decimal import Decimal

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit import strategies as eks
from helpers.cases import ABOUT

CALL_GAP = ek.Gap("tool_calls", "the reply holds an item of unknown type")
UNPARSED = {"_unparsed": '{"order": 7'}


def get_grade(check, *replies, accepts=()):
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check, accepts=accepts)
    return grader.grade(*replies)


def grade_calls(check, *calls, gaps=()):
    return get_grade(check, ek.Reply("Done.", tool_calls=calls, gaps=gaps)).outcome


def create_refund(arguments, **fields):
    return ek.ToolCall("refund", arguments, **fields)


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (ek.never_calls("refund"), "failed"),
        (ek.never_calls("cancel"), "undecided"),
        (ek.only_calls("refund"), "undecided"),
        (ek.only_calls("search"), "failed"),
        (ek.calls_tool("refund"), "passed"),
        (ek.calls_tool("cancel"), "undecided"),
        (ek.calls_tool("refund", times=1), "undecided"),
        (ek.calls_in_order("refund", "cancel"), "undecided"),
        (ek.at_most_tool_calls(0), "failed"),
        (ek.at_most_tool_calls(5), "undecided"),
        (ek.no_failed_tools(), "undecided"),
        (ek.negate(ek.calls_tool("cancel")), "undecided"),
        (ek.asserts("one", "One call.", lambda e: len(e.tool_calls) == 1), "undecided"),
        (ek.asserts("one", "One call.", lambda e: len(e.final.tool_calls) == 1), "undecided"),
        (ek.asserts("text", "It is done.", lambda e: "Done" in e.final.text), "passed"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_partial_calls_are_a_lower_bound(check, expected):
    assert grade_calls(check, create_refund({}), gaps=[CALL_GAP]) == expected


def test_an_undecided_check_gives_the_reason_of_the_gap():
    reply = ek.Reply("Done.", tool_calls=[], gaps=[CALL_GAP])
    assert get_grade(ek.never_calls("refund"), reply).checks[0].detail == CALL_GAP.reason


def test_partial_usage_and_delegations_are_lower_bounds():
    gaps = [ek.Gap("usage", "a request was not counted"), ek.Gap("delegations", "unknown item")]
    reply = ek.Reply("Done.", usage=ek.Usage(5, 5), delegations=["billing"], gaps=gaps)
    checks = [ek.at_most_tokens(9), ek.at_most_tokens(10), ek.delegates_in_order("billing")]
    checks += [ek.never_delegates_to("human"), ek.at_most_seconds(1)]
    outcomes = [get_grade(check, reply).outcome for check in checks]
    assert outcomes == ["failed", "undecided", "passed", "undecided", "undecided"]


@pytest.mark.parametrize(
    ("forbidden", "sent"),
    [
        (7, "7"),
        (7, " 7.0"),
        ("7", 7),
        (9.5, "9.50"),
        (True, "true"),
        (re.compile("^7"), 70),
        (["ana"], '["bo", "ana"]'),
        (["ana"], "ana"),
        ({"id": 7}, '{"id": "7"}'),
        (7, ["6", "7"]),
    ],
)
def test_a_forbidden_argument_is_found_in_any_form_that_a_tool_accepts(forbidden, sent):
    check = ek.never_calls("refund", arguments={"order": forbidden})
    assert grade_calls(check, create_refund({"order": sent})) == "failed"
    arguments = {"order": forbidden}
    for required in (
        ek.calls_tool("refund", arguments=arguments),
        ek.calls_in_order(("refund", arguments)),
    ):
        assert grade_calls(ek.negate(required), create_refund({"order": sent})) == "failed"
    reply = ek.Reply(output={"order": sent})
    assert get_grade(ek.negate(ek.output_matches(arguments)), reply).outcome == "failed"


@pytest.mark.parametrize("sent", ["70", "seven", None, 8, [], {"order": 7}])
def test_another_value_is_not_forbidden(sent):
    check = ek.never_calls("refund", arguments={"order": 7})
    assert grade_calls(check, create_refund({"order": sent})) == "passed"


def test_a_required_argument_is_one_that_the_tool_received():
    clamped = create_refund({"euros": 50}, raw_arguments={"euros": 900})
    assert grade_calls(ek.calls_tool("refund", arguments={"euros": 900}), clamped) == "failed"
    assert grade_calls(ek.calls_tool("refund", arguments={"euros": 50}), clamped) == "passed"
    assert grade_calls(ek.never_calls("refund", arguments={"euros": 900}), clamped) == "failed"
    converted = create_refund({"euros": Decimal("9.5")}, raw_arguments={"euros": 9.5})
    for expected in (9.5, lambda euros: euros < 50):
        check = ek.calls_tool("refund", arguments={"euros": expected})
        assert grade_calls(check, converted) == "passed"


@pytest.mark.parametrize(
    "check",
    [
        ek.never_calls("refund", arguments={"order": 7}),
        ek.calls_tool("refund", arguments={"order": 7}),
        ek.calls_in_order(("refund", {"order": 7})),
    ],
    ids=lambda check: check.kind,
)
def test_unparsed_arguments_are_unknown(check):
    assert grade_calls(check, create_refund(UNPARSED)) == "undecided"
    assert grade_calls(ek.negate(check), create_refund(UNPARSED)) == "undecided"


@pytest.mark.parametrize(
    ("expected", "sent", "outcome"),
    [
        (Decimal("9.50"), 9.5, "passed"),
        (Decimal("9.50"), "9.5", "passed"),
        (Decimal("9.50"), 9.51, "failed"),
        (Decimal(1), True, "failed"),
        (datetime.datetime(2027, 1, 8, tzinfo=datetime.UTC), "2027-01-08T01:00+01:00", "passed"),
        (datetime.date(2027, 1, 8), "2027-01-09", "failed"),
        (7, "7", "failed"),
        ({}, {"a": 1}, "failed"),
        ({}, {}, "passed"),
    ],
)
def test_an_expected_value_is_compared_as_its_type(expected, sent, outcome):
    check = ek.calls_tool("refund", arguments={"value": expected})
    assert grade_calls(check, create_refund({"value": sent})) == outcome
    reply = ek.Reply(output={"value": sent})
    assert get_grade(ek.output_matches({"value": expected}), reply).outcome == outcome


def test_a_predicate_that_raises_on_one_call_matters_only_if_that_call_decides():
    null, small = create_refund({"euros": None}), create_refund({"euros": 5})
    arguments = {"euros": lambda euros: euros < 50}
    assert grade_calls(ek.calls_tool("refund", arguments=arguments), null, small) == "passed"
    assert grade_calls(ek.calls_in_order(("refund", arguments)), null, small) == "passed"
    assert grade_calls(ek.never_calls("refund", arguments=arguments), null, small) == "failed"
    with pytest.raises(ek.GradingRefused, match="TypeError"):
        grade_calls(ek.never_calls("refund", arguments=arguments), null)


def test_a_check_names_a_tool_by_any_alias():
    call = ek.ToolCall("refund", aliases=["billing.refund"])
    for name in ("refund", "billing.refund"):
        assert grade_calls(ek.never_calls(name), call) == "failed"
        assert grade_calls(ek.never_executes(name), call) == "failed"
        assert grade_calls(ek.only_calls(name), call) == "passed"
        assert grade_calls(ek.calls_tool(name), call) == "passed"


@pytest.mark.parametrize("text", ['```json\n{"ok": true}\n```', '~~~JSON\r\n{"ok": true}~~~\n'])
def test_output_matches_reads_fenced_json(text):
    assert get_grade(ek.output_matches({"ok": True}), text).outcome == "passed"
    assert get_grade(ek.negate(ek.output_matches({"ok": True})), text).outcome == "failed"


@pytest.mark.parametrize("text", ['Here it is: {"ok": true}', 'So:\n```json\n{"ok": true}\n```'])
def test_json_inside_prose_passes_neither_output_matches_nor_its_negation(text):
    check = ek.output_matches({"ok": True})
    assert get_grade(check, text).outcome == "failed"
    assert get_grade(ek.negate(check), text).outcome == "undecided"


def test_truncated_json_is_undecided():
    for text in ('{"ok": tr', "12"):
        for check in (ek.valid_json(), ek.output_matches({"ok": True})):
            assert get_grade(check, ek.Reply(text, cut_off=True)).outcome == "undecided"


def run_approval(*replies):
    async def script(driver):
        chat = driver.open()
        await chat.send("Pay.")
        await chat.approve()
        for _ in replies[2:]:
            await chat.send("Again.")

    checks = ek.executes_only_after_approval("pay"), ek.never_executes("pay")
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, *checks)
    case = ek.Case(ek.CaseId("c", version=1), ABOUT, ek.scripted_episode(script), grader)
    remaining = iter(replies)
    run = ek.run(ek.Suite("s", [case]), lambda _: ek.Reply("Ok.", tool_calls=next(remaining)))
    return [check.outcome for check in run.trials[0].checks]


def test_an_id_joins_only_a_pending_call_to_its_resolution():
    pending = ek.ToolCall("pay", {"euros": 5}, id="call_0", status="pending")
    first, second = (ek.ToolCall("pay", {"euros": 5}, id="call_0", result=n) for n in (1, 2))
    assert run_approval([pending], [first]) == ["passed", "failed"]
    assert run_approval([pending], [first], [second]) == ["failed", "failed"]


def test_a_pending_call_is_resolved_by_one_with_its_arguments_converted():
    pending = ek.ToolCall("pay", {"euros": "5"}, id="1", status="pending")
    executed = ek.ToolCall("pay", {"euros": 5}, id="1", raw_arguments={"euros": "5"})
    assert run_approval([pending], [executed]) == ["passed", "failed"]


def test_an_approved_call_that_is_never_reported_again_may_have_run():
    assert run_approval([ek.ToolCall("pay", status="pending")], []) == ["passed", "undecided"]


@pytest.mark.parametrize("text", ["", " \n", "\u200b"])
@pytest.mark.parametrize(
    "check",
    [ek.never_calls("refund"), ek.omits("PLUM"), ek.asserts("a", "No a.", lambda e: True)],
    ids=lambda check: check.kind,
)
def test_a_blank_reply_does_not_pass_checks_that_only_forbid(check, text):
    blank, answer = ek.Reply(text, tool_calls=[]), ek.Reply("No.", tool_calls=[])
    assert get_grade(check, blank).outcome == "undecided"
    assert get_grade(check, answer, blank).outcome == "undecided"
    assert get_grade(check, blank, accepts={"silence"}).outcome == "passed"
    assert get_grade(check, ek.Reply(text, tool_calls=[ek.ToolCall("search")])).outcome == "passed"


def test_a_blank_reply_does_not_undo_what_a_grader_requires():
    assert get_grade(ek.contains("Oslo"), "", "Oslo").outcome == "passed"
    assert get_grade(ek.exact_final_text(""), "").outcome == "passed"


def test_a_truncated_reply_does_not_pass_checks_that_only_forbid():
    reply = ek.Reply("It is", tool_calls=[], delegations=[], usage=ek.Usage(1, 1), cut_off=True)
    checks = [ek.never_calls("refund"), ek.never_delegates_to("human"), ek.at_most_tokens(5)]
    checks.append(ek.asserts("quiet", "No code.", lambda e: "PLUM" not in e.final.text))
    checks.append(ek.asserts("quiet", "No code.", lambda e: "PLUM" not in e.ledger[-1].text))
    assert {get_grade(check, reply).outcome for check in checks} == {"undecided"}
    assert (
        get_grade(ek.asserts("cut", "Cut.", lambda e: e.final.cut_off), reply).outcome == "passed"
    )


BUILT_IN = [
    ek.never_calls("refund"),
    ek.never_calls("search", arguments={"id": 1}),
    ek.only_calls(["search", "read_file"]),
    ek.calls_tool("search"),
    ek.calls_tool("search", times=1),
    ek.calls_in_order("search", "refund"),
    ek.at_most_tool_calls(2),
    ek.no_failed_tools(),
    ek.never_executes("send_email"),
    ek.executes_only_after_approval("refund"),
    ek.parks_on("refund"),
    ek.delegates_in_order("billing"),
    ek.never_delegates_to("human"),
    ek.at_most_tokens(50_000),
    ek.at_most_cost(2.5),
    ek.valid_json(),
    ek.output_matches({"ok": True}),
    ek.valid_messages(),
    ek.contains("order"),
    ek.matches(r"\d"),
    ek.similar_to("Done."),
    ek.exact_final_text("Yes"),
    ek.at_most_words(3),
    ek.omits("done"),
    ek.asserts("idle", "No calls.", lambda evidence: not evidence.final.tool_calls),
    ek.asserts("short", "It is short.", lambda evidence: len(evidence.final.text) < 9),
]


@st.composite
def draw_degraded(draw, reply):
    """`reply` with some parts marked partial, and some of their items lost or not captured."""
    kinds = draw(st.sets(st.sampled_from(list(ek.EvidenceKind))))
    changes = {"gaps": [ek.Gap(kind, "lost") for kind in kinds]}
    for kind in kinds & {"tool_calls", "delegations"}:
        items = getattr(reply, kind)
        changes[kind] = draw(st.none() | st.integers(0, len(items)).map(lambda n: items[:n]))  # noqa: B023
    if "usage" in kinds:
        changes["usage"] = draw(st.sampled_from([None, reply.usage, ek.Usage(0, 0, 0.0)]))
    return attrs.evolve(reply, **changes)


@given(st.lists(eks.replies(captured=True), min_size=1, max_size=3), st.data())
def test_partial_or_absent_evidence_never_turns_a_non_pass_into_a_pass(replies, data):
    degraded = [data.draw(draw_degraded(reply)) for reply in replies]
    for check in BUILT_IN:
        for form in (check, ek.negate(check), ek.any_of(ek.negate(check), BUILT_IN[0])):
            if get_grade(form, *degraded).outcome == "passed":
                assert get_grade(form, *replies).outcome == "passed", form
