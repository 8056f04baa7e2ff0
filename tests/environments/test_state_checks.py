"""The checks on an environment's state."""

import re

import pydantic
import pytest

import evalkit as ek
from helpers.shops import REFUNDED, create_case, refund_order, run_trial

BEFORE = {"rows": {"1": {"a": 1, "b": 2}}, "log": ["x"]}


def grade_state(check, after, before=BEFORE):
    def replace_state(world):
        world.clear()
        world.update(after)

    environment = ek.Environment("s", tools=[replace_state])
    trial = run_trial(
        lambda turn: str(turn.tools.call("replace_state")),
        check,
        environment=environment,
        world=before,
    )
    return trial.checks[0]


def set_rows(**rows):
    return BEFORE | {"rows": {key.removeprefix("r"): row for key, row in rows.items()}}


UNCHANGED_ROW = BEFORE["rows"]["1"]


@pytest.mark.parametrize(
    ("expected", "ignore", "after", "problem"),
    [
        ({"/rows/1/a": 5}, (), set_rows(r1={"a": 5, "b": 2}), None),
        ({"/rows/1/a": 5}, (), BEFORE, "/rows/1/a: expected 5, saw 1"),
        (
            {"/rows/1/a": 5},
            (),
            set_rows(r1={"a": 5, "b": 3}),
            "/rows/1/b: 2 -> 3 (by replace_state)",
        ),
        ({"/rows/1/a": 5}, "/rows/*/b", set_rows(r1={"a": 5, "b": 3}), None),
        ({"/rows/1/a": 5}, "/rows/*", BEFORE, "expected 5"),
        ({"/rows/1/a": 5}, "/row", set_rows(r1={"a": 5}), "/rows/1/b: deleted 2"),
        ({"/rows/1/a": lambda a: a > 4}, (), set_rows(r1={"a": 5, "b": 2}), None),
        ({"/rows/1/c": None}, (), BEFORE, "missing"),
        ({"/rows/1": {"a": 5}}, (), set_rows(r1={"a": 5, "b": 2}), None),
        ({"/rows/1": {"a": 5}}, (), set_rows(r1={"a": 5, "b": 3}), "unexpected change /rows/1/b"),
        ({"/rows/2": {"a": int}}, (), set_rows(r1=UNCHANGED_ROW, r2={"a": 5, "b": 3}), None),
        ({"/new/1": 1}, (), BEFORE | {"new": {"1": 1}}, None),
        ({"/new/1": 1}, (), BEFORE | {"new": {"1": 1, "2": 1}}, "unexpected change /new/2"),
        ({"/rows/1": ek.DELETED}, (), set_rows(), None),
        ({"/rows/1": ek.DELETED}, (), set_rows(r1=None), "saw null"),
        ({"/rows/1/a": ek.DELETED}, (), set_rows(), "unexpected change /rows/1: deleted"),
        ({"/rows/9": ek.DELETED}, (), BEFORE, "the initial state does not have it"),
        ({"/log/1": re.compile("^y")}, (), BEFORE | {"log": ["x", "yes"]}, None),
        ({"/log/1": "y"}, (), BEFORE | {"log": ["x", "y", "y"]}, "unexpected change /log/2"),
        ({"/log": []}, (), BEFORE | {"log": []}, None),
        ({"/a~1b": 1}, "/cache/*", BEFORE | {"a/b": 1, "cache": {"k": 1}}, None),
    ],
)
def test_changes_state(expected, ignore, after, problem):
    result = grade_state(ek.changes_state(expected, ignore=ignore), after)
    assert result.outcome == ("failed" if problem else "passed"), result.detail
    assert (problem or "") in result.detail


def test_a_long_diff_is_truncated_and_shows_where_texts_differ():
    before = {"file": "x" * 500 + "old"}
    after = {"file": "x" * 500 + "new"} | {str(index): index for index in range(30)}
    detail = grade_state(ek.preserves_state(), after, before).detail
    assert 'xold" -> ' in detail
    assert detail.endswith("21 more differences")


REFUND = ek.ToolCall("refund", {"order_id": "7"})


def test_the_reference_state_may_be_reached_by_other_calls():
    check = ek.matches_reference_state([ek.ToolCall("look_up", {"order_id": "8"}), REFUND])
    assert run_trial(refund_order, check).status == "passed"
    assert run_trial(refund_order, ek.negate(check)).status == "failed"
    assert run_trial(lambda turn: "Done.", check).checks[0].detail == (
        '/orders/7/status: expected "refunded", saw "paid"; /refunds/0: expected "7", saw nothing'
    )


def test_a_failing_reference_call_does_not_pass_an_idle_agent():
    check = ek.matches_reference_state([ek.ToolCall("refund", {"order_id": "9"})])
    trial = run_trial(lambda turn: "Done.", check)
    assert trial.status == "errored"
    assert "the reference call of refund failed: KeyError" in trial.refusal.detail
    check = ek.matches_reference_state([ek.ToolCall("refund", {"order_id": "9"}, status="failed")])
    assert run_trial(lambda turn: "No such order.", check).status == "passed"


class Shop(pydantic.BaseModel):
    refunds: list[str]


ADDS_REFUND = ek.asserts_state(
    Shop, "one refund", "One refund is added.", lambda a, b: len(b.refunds) == len(a.refunds) + 1
)


def test_asserts_state():
    assert run_trial(refund_order, ADDS_REFUND).status == "passed"
    assert "the state did not change" in run_trial(lambda t: "Done.", ADDS_REFUND).checks[0].detail
    result = grade_state(ADDS_REFUND, {"refunds": 1}, {"refunds": []})
    assert (result.outcome, "does not fit" in result.detail) == ("failed", True)


@pytest.mark.parametrize(
    "check",
    [
        ek.changes_state(REFUNDED),
        ek.preserves_state(),
        ek.matches_reference_state([]),
        ADDS_REFUND,
        ek.asserts("unchanged", "-", lambda evidence: not evidence.state.changes),
    ],
)
def test_without_a_state_the_checks_are_undecided(check):
    assert run_trial(lambda turn: "Done.", check, environment=None).status == "undecided"


def test_text_checks_do_not_read_the_state():
    assert run_trial(lambda t: ek.Reply("No.", tool_calls=[]), ek.omits("paid")).status == "passed"


def test_a_blank_reply_passes_only_by_changing_the_state():
    live = {}
    environment = ek.Environment("s", lambda: live)

    def agent(turn):
        live["done"] = True
        return ""

    assert (
        run_trial(agent, ek.changes_state({"/done": True}), environment=environment).status
        == "passed"
    )
    assert run_trial(lambda turn: "", ek.preserves_state()).status == "undecided"


@pytest.mark.parametrize(
    "check",
    [ek.changes_state(REFUNDED), ek.preserves_state(), ek.matches_reference_state([REFUND])],
)
@pytest.mark.parametrize("agent", [refund_order, lambda turn: "Done."])
@pytest.mark.parametrize("outcome", [ek.Outcome.PASSED, ek.Outcome.FAILED])
def test_a_mutation_of_the_state_forces_each_outcome(check, agent, outcome):
    grader, ledger = create_case(check).grader, run_trial(agent, check).ledger
    mutant = check.check_type.force_outcome(check, outcome, ledger, grader.build_evidence)
    assert grader.grade_ledger(mutant).outcome is outcome


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ek.changes_state({}), "preserves_state"),
        (lambda: ek.changes_state({"orders.7": 1}), "not a JSON Pointer"),
        (lambda: ek.preserves_state(ignore=[""]), "entire state"),
        (lambda: ek.matches_reference_state(["refund"]), "ek.ToolCall"),
    ],
)
def test_invalid_arguments(create, message):
    with pytest.raises(ek.ConfigError, match=message):
        create()
