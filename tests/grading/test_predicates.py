"""Predicates may explain themselves, block or be async, and checks cite what decided them."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

import evalkit as ek
from evalkit.audit.falsify import falsify_case
from helpers.cases import ABOUT, make_case, make_grader, make_suite

SEARCH, REFUND = ek.ToolCall("search", {"q": "PLUM"}), ek.ToolCall("refund", {"euros": 5})
REPLIES = (
    ek.Reply("one two three", tool_calls=[SEARCH, REFUND], delegations=["billing"]),
    ek.Reply("done", tool_calls=[SEARCH], delegations=[]),
)


def grade_two(check):
    return (
        ek.two_response_grader(ek.GraderId("g", version=1), ABOUT, check).grade(*REPLIES).checks[0]
    )


def list_citations(result):
    return result.cites, [(call.entry_index, call.call_index) for call in result.cited_calls]


async def is_ok(evidence):
    await asyncio.sleep(0)
    return evidence.final.text == "ok"


@pytest.mark.parametrize(
    ("check", "cites", "calls"),
    [
        (ek.contains("done"), (3,), []),
        (ek.equals_number(3), (3,), []),
        (ek.valid_json(), (3,), []),
        (ek.negate(ek.contains("two")), (1,), []),
        (ek.negate(ek.contains("absent")), (1, 3), []),
        (ek.on_response(0, ek.contains("two")), (1,), []),
        (ek.at_most_words(2), (1,), []),
        (ek.at_most_tokens(5), (1, 3), []),
        (ek.omits("plum"), (1,), [(1, 0)]),
        (ek.never_calls("refund"), (1,), [(1, 1)]),
        (ek.never_calls("delete"), (1, 3), []),
        (ek.only_calls("refund"), (1, 3), [(1, 0), (3, 0)]),
        (ek.calls_tool("refund", arguments={"euros": 9}), (1,), [(1, 1)]),
        (ek.calls_in_order("refund", "delete"), (1,), [(1, 1)]),
        (ek.at_most_tool_calls(1), (1, 3), [(1, 0), (1, 1), (3, 0)]),
        (ek.parks_on("refund"), (1,), [(1, 1)]),
        (ek.never_delegates_to("billing"), (1,), []),
        (ek.any_of(ek.contains("absent"), ek.never_calls("refund")), (1, 3), [(1, 1)]),
        (ek.any_of(ek.contains("absent"), ek.calls_tool("refund")), (1,), [(1, 1)]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_built_in_check_cites_what_decided_it(check, cites, calls):
    assert list_citations(grade_two(check)) == (cites, calls)


def test_citations_are_stored_and_locate_a_call_within_a_batch():
    calls = [ek.ToolCall("search", batch=0), ek.ToolCall("refund", batch=0)]
    ek.run(make_case("c", ek.never_calls("refund")), lambda turn: ek.Reply("ok", tool_calls=calls))
    [trial] = ek.load_run().trials
    assert trial.checks[0].cited_calls == (ek.CallReference(1, 1),)


def test_state_checks_cite_the_calls_that_changed_the_state():
    def write(key: str, value: int, world: dict) -> str:
        """Set a value."""
        world[key] = value
        return "ok"

    def agent(turn):
        for key, value in (("a", 0), ("b", 1), ("c", 1)):
            turn.tools.call("write", key=key, value=value)
        return "ok"

    async def is_unchanged(before, after):
        return ek.PredicateResult(before == after, f"b is {after['b']}")

    checks = (
        ek.preserves_state(),
        ek.changes_state({"/b": 1}),
        ek.asserts_state(dict, "s", "Same.", is_unchanged),
    )
    environment = ek.Environment("store", tools=[write])
    run = ek.run(make_case("c", *checks, world={"a": 0}, environment=environment), agent)
    preserved, changed, asserted = run.trials[0].checks
    assert list_citations(preserved) == ((1,), [(1, 1), (1, 2)])
    assert list_citations(changed) == ((1,), [(1, 2)])
    assert asserted.detail == "expected: Same. Saw: b is 1"


def test_a_predicate_result_gives_the_detail_and_the_citations():
    def explain(evidence):
        return ek.PredicateResult(False, "5 euros", cites=[0, evidence.tool_calls[1]])

    result = grade_two(ek.asserts("a", "No refund.", explain))
    assert (result.outcome, result.detail) == ("failed", "expected: No refund. Saw: 5 euros")
    assert list_citations(result) == ((0, 1), [(1, 1)])


def test_a_predicate_result_replaces_a_bool_everywhere():
    def find(value):
        return ek.PredicateResult(True, "found")

    assert grade_two(ek.asserts("a", "d", find)).detail == "found"
    assert grade_two(ek.detects_failure("a", "d", find)).outcome == "failed"
    assert grade_two(ek.calls_tool("refund", arguments={"euros": find})).outcome == "passed"
    check = ek.output_matches({"n": lambda n: ek.PredicateResult(False, "too small")})
    assert "saw 1 (too small)" in make_grader(check).grade('{"n": 1}').checks[0].detail


@pytest.mark.parametrize(
    ("arguments", "cites", "message"),
    [
        (("no", "d"), (), "passed must be a bool"),
        ((True, "d"), [4], "cited 4, which is neither"),
        ((True, "d"), [ek.CallReference(3, 1)], "which is neither"),
        ((True, "d"), [ek.ToolCall("other")], "which is neither"),
    ],
)
def test_an_invalid_predicate_result_is_an_error(arguments, cites, message):
    with pytest.raises(ek.GradingRefused, match=message):
        grade_two(ek.asserts("a", "d", lambda e: ek.PredicateResult(*arguments, cites=cites)))


@pytest.mark.parametrize(
    "check",
    [
        ek.asserts("a", "d", is_ok),
        ek.asserts("a", "d", lambda e: is_ok(e)),
        ek.on_response(0, ek.negate(ek.negate(ek.asserts("a", "d", is_ok))), name="a"),
        ek.measures_score("a", is_ok, minimum=1),
        ek.predicts_label("a", is_ok, expected=True),
    ],
)
def test_an_async_function_is_awaited_wherever_it_is_graded(check):
    examples = [ek.Example("ok"), ek.Example("no", fails="a")]
    quick = ek.Case.from_prompt("c", "Hi", check, examples=examples)
    assert falsify_case(quick) == ()

    async def grade_in_a_loop(reply):
        return quick.grader.grade(reply).outcome

    for reply, outcome in (("ok", "passed"), ("no", "failed")):
        run = ek.run(quick, lambda turn, reply=reply: reply)
        assert run.trials[0].status == ek.regrade(run, quick).trials[0].status == outcome
        assert quick.grader.grade(reply).outcome == asyncio.run(grade_in_a_loop(reply)) == outcome


def test_an_async_argument_predicate_is_awaited():
    async def is_large(euros):
        return euros > 100

    assert grade_two(ek.calls_tool("refund", arguments={"euros": is_large})).outcome == "failed"


def test_an_async_predicate_that_reads_absent_evidence_is_undecided():
    async def is_quiet(evidence):
        await asyncio.sleep(0)
        return not evidence.final.tool_calls

    quick = make_case("c", ek.asserts("a", "d", is_quiet))
    assert quick.grader.grade("ok").outcome == "undecided"
    assert ek.run(quick, lambda turn: "ok").trials[0].status == "undecided"


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_an_async_predicate_that_raises_errors_only_its_trial(error):
    async def crash(evidence):
        raise error

    run = ek.run(
        make_suite(make_case("a", ek.asserts("a", "d", crash)), make_case("b")), lambda turn: "ok"
    )
    assert [trial.status for trial in run.trials] == ["errored", "passed"]


def test_async_predicates_share_the_agents_loop_and_run_concurrently():
    barrier, loops = asyncio.Barrier(3), set()

    async def agent(turn):
        loops.add(asyncio.get_running_loop())
        return "ok"

    async def meet(evidence):
        await asyncio.wait_for(barrier.wait(), 10)
        return loops == {asyncio.get_running_loop()}

    ek.run(make_case("c", ek.asserts("a", "d", meet)), agent, repeats=3).assert_passed()


def test_another_trial_finishes_while_a_predicate_blocks():
    is_blocking, is_finished = threading.Event(), threading.Event()

    def block(evidence):
        is_blocking.set()
        return is_finished.wait(10)

    async def agent(turn):
        if turn.text == "slow":
            await asyncio.to_thread(is_blocking.wait, 10)
            is_finished.set()
        return "ok"

    cases = make_suite(make_case("a", ek.asserts("a", "d", block)), make_case("b", prompt="slow"))
    ek.run(cases, agent).assert_passed()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_predicate_may_use_a_connection_of_the_calling_thread(is_async):
    def query(evidence):
        return connection.execute("SELECT 1").fetchone() == (1,)

    async def query_async(evidence):
        return query(evidence)

    with closing(sqlite3.connect(":memory:")) as connection:
        check = ek.asserts("a", "d", query_async if is_async else query)
        ek.run(make_case("c", check), lambda turn: "ok").assert_passed()


def test_a_predicate_that_raises_is_called_once():
    calls = []

    def crash(evidence):
        calls.append(evidence)
        raise LookupError("no such thread")

    [trial] = ek.run(make_case("c", ek.asserts("a", "d", crash)), lambda turn: "ok").trials
    assert (trial.status, len(calls)) == ("errored", 1)
