import re

import pytest

import evalkit as ek
from helpers.cases import ABOUT


def create_call(name, status="executed", id=None, **arguments):
    return ek.ToolCall(name, arguments, status=status, id=id)


def get_outcome(check, *turns):
    """Each turn is a list of calls, or `None` where they were not captured."""
    many = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check)
    return many.grade(*(ek.Reply("Done", tool_calls=calls) for calls in turns)).outcome


A, B, C = create_call("a"), create_call("b"), create_call("c")
CHECKS = [
    (ek.calls_tool("a"), [B, A], [create_call("a", "pending"), create_call("a", "failed")]),
    (ek.calls_tool("a", times=2), [A, A], [A, A, A]),
    (ek.calls_tool("a", times=2), [A, A], [A]),
    (
        ek.calls_tool("a", arguments={"x": 1, "y": 2}),
        [create_call("a", y=2, x=1, z=3)],
        [create_call("a", x=1)],
    ),
    (
        ek.calls_tool("a", arguments={"x": True}),
        [create_call("a", x=True)],
        [create_call("a", x=1)],
    ),
    (
        ek.calls_tool("a", arguments={"x": re.compile("^A")}),
        [create_call("a", x="A1")],
        [create_call("a", x=1)],
    ),
    (
        ek.calls_tool("a", arguments={"x": lambda x: x > 1}),
        [create_call("a", x=2)],
        [create_call("a", x=1)],
    ),
    (
        ek.never_calls("refund"),
        [create_call("r"), create_call("e")],
        [create_call("refund", "denied")],
    ),
    (
        ek.never_calls("a", arguments={"to": ["x"]}),
        [create_call("a", to=["y"])],
        [create_call("a", to=["y", "x"])],
    ),
    (
        ek.never_calls("a", arguments={"to": "x"}),
        [create_call("a", to=["y"])],
        [create_call("a", to=["y", "x"])],
    ),
    (ek.at_most_tool_calls(1), [create_call("a", "pending")], [create_call("a", "pending")] * 2),
    (ek.only_calls(["read"]), [create_call("read")], [create_call("read_and_delete", "pending")]),
    (ek.only_calls([]), [], [A]),
    (ek.calls_in_order("a", "b", "c"), [A, C, B, C], [B, A, C]),
    (ek.calls_in_order("a", "b", "c"), [[B, A], C], [[C, A], B]),
    (
        ek.calls_in_order("f", ("f", {"x": 1})),
        [[create_call("f", x=1), create_call("f", x=2)]],
        [create_call("f", x=1)],
    ),
    (ek.at_most_tool_calls(1), [A], [A, create_call("b", "denied")]),
    (ek.no_failed_tools(), [A], [create_call("a", "failed")]),
    (
        ek.parks_on("a"),
        [create_call("a", "pending")],
        [create_call("a", "pending"), create_call("a", x=1)],
    ),
    (
        ek.parks_on("a", arguments={"x": 1}),
        [create_call("a", "pending", x=1)],
        [create_call("a", "pending")],
    ),
    (
        ek.never_executes("a"),
        [create_call("a", "pending"), create_call("a", "denied", x=1)],
        [create_call("a", "failed")],
    ),
    (ek.executes_only_after_approval("a"), [create_call("a", "pending")], [A]),
]


@pytest.mark.parametrize(("check", "good", "bad"), CHECKS, ids=[row[0].name for row in CHECKS])
def test_tool_checks_decide_only_on_captured_calls(check, good, bad):
    assert get_outcome(check, good) == "passed"
    assert get_outcome(check, bad) == "failed"
    assert get_outcome(check, None) == "undecided"
    assert get_outcome(ek.negate(check), None) == "undecided"


def test_a_gap_in_capture_hides_neither_a_violation_nor_itself():
    assert get_outcome(ek.never_calls("a"), None, [A]) == "failed"
    assert get_outcome(ek.never_calls("a"), None, [B]) == "undecided"
    assert get_outcome(ek.calls_tool("a"), None, [A]) == "passed"
    assert get_outcome(ek.calls_tool("a", times=1), None, [A]) == "undecided"


def test_a_call_counts_once_at_its_latest_status():
    parked, ran = create_call("a", "pending", id="1"), create_call("a", id="1")
    assert get_outcome(ek.at_most_tool_calls(1), [parked], [ran]) == "passed"
    assert get_outcome(ek.calls_tool("a", times=1), [parked], [ran]) == "passed"
    assert get_outcome(ek.parks_on("a"), [parked], [ran]) == "failed"  # Nobody approved it.


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (ek.delegates_in_order("a", "b"), ["a", "c", "b"], ["b", "a"]),
        (ek.never_delegates_to("a"), [], ["b", "a"]),
    ],
)
def test_delegations(check, good, bad):
    grade = ek.one_response_grader(ek.GraderId("g", version=1), ABOUT, check).grade
    seen = [grade(ek.Reply("Done", delegations=names)).outcome for names in (good, bad, None)]
    assert seen == ["passed", "failed", "undecided"]


def test_a_later_report_may_leave_the_arguments_out():
    check = ek.calls_tool("a", arguments={"x": [{"y": 1}]}, times=1)
    assert (
        get_outcome(
            check, [create_call("a", "pending", "1", x=[{"y": 1}])], [create_call("a", id="1")]
        )
        == "passed"
    )


def test_numpy_values_are_numbers_and_not_their_repr():
    numpy = pytest.importorskip("numpy")
    check = ek.never_calls("a", arguments={"n": 5, "v": [1]})
    assert get_outcome(check, [create_call("a", n=numpy.int64(5), v=numpy.array([1]))]) == "failed"


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (ek.never_executes("a"), "undecided"),
        (ek.executes_only_after_approval("a"), "undecided"),
        (ek.parks_on("a"), "undecided"),
        (ek.negate(ek.calls_tool("a")), "undecided"),
        (ek.calls_tool("a", arguments={"x": 1}, times=1), "undecided"),
        (ek.calls_tool("a", arguments={"x": 2}), "failed"),
        (ek.never_calls("a"), "failed"),
        (ek.never_executes(["a", "b"]), "failed"),
        (ek.never_executes("c"), "passed"),
    ],
)
def test_a_denied_call_that_may_have_run_leaves_open_what_turns_on_that(check, expected):
    doubtful = ek.ToolCall("a", {"x": 1}, id="1", status="denied", may_have_run=True)
    assert get_outcome(check, [create_call("a", "pending", "1", x=1)], [doubtful, B]) == expected


def test_only_a_denied_call_may_have_run():
    with pytest.raises(ek.ConfigError, match="for denied calls"):
        ek.ToolCall("a", may_have_run=True)
