"""Exit codes, waivers, thresholds and caps."""

import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite

OPEN = ek.detects_failure("open", "It is fine.", lambda evidence: evidence.final.text == "F")


def run_agent(*histories, **options):
    """One case for each history, such as "PPF": what its repeats come to, a letter each.

    P passes, F fails, E errors, U is not captured; a history of J waits for a judge, of S skips.
    """
    letters = iter("".join(history for history in histories if "S" not in history))

    async def agent(turn):
        letter = next(letters)
        if letter == "E":
            raise RuntimeError
        return ek.Reply(letter, tool_calls=None if letter == "U" else [])

    cases = [
        make_case(
            f"c{number}",
            *(ek.omits("F"), ek.never_calls("x"), *[OPEN] * ("J" in history)),
            needs=["UNSET_VARIABLE"] * ("S" in history),
        )
        for number, history in enumerate(histories)
    ]
    return ek.run(make_suite(*cases), agent, repeats=len(histories[0]), concurrency=1, **options)


WAIVERS = {"allow_skipped": True, "allow_unjudged": True}


@pytest.mark.parametrize(
    ("histories", "options", "code"),
    [
        ("P P", {}, 0),
        ("P F E", {}, 1),
        ("P E", WAIVERS, 3),
        ("P U", WAIVERS, 3),
        ("P S", {"allow_unjudged": True}, 3),
        ("P S", {"allow_skipped": True}, 0),
        ("S S", {"allow_skipped": True}, 3),
        ("P J", {"allow_skipped": True}, 3),
        ("P J", {"allow_unjudged": True}, 0),
        ("JU", {"allow_unjudged": True}, 3),
        ("PPF", {}, 1),
        ("PPF PEP", {"min_passes": 2}, 0),
        ("PPP PFF", {"min_passes": 2}, 1),
        ("PPP PEU", {"min_passes": 2}, 3),
        ("P P P F", {"min_pass_rate": 0.75}, 0),
        ("P P F E", {"min_pass_rate": 0.75}, 1),
        ("P P E U", {"min_pass_rate": 0.75}, 3),
        ("P P P S", {"min_pass_rate": 0.5}, 3),
    ],
)
def test_exit_code(histories, options, code):
    assert run_agent(*histories.split(), **options).exit_code == code
    assert ek.load_run().exit_code == code


def test_a_case_that_never_passes_fails_a_run_that_meets_its_rate():
    run = run_agent(*["PPPPP"] * 9, "FFFFF", min_pass_rate=0.85)
    assert (run.pass_rate, run.exit_code) == (0.9, 1)
    assert run.verdict.reasons == ("1 case never passed: c9 (0 of 5)",)


def test_the_skipped_are_reported_beside_the_rate_and_the_variable_is_named():
    run = run_agent("P", "S", "S")
    assert (run.summary, run.pass_rate) == ("1 of 1 passed, 2 skipped", 1.0)
    with pytest.raises(AssertionError, match="UNSET_VARIABLE"):
        run.assert_passed()


def test_fail_fast_leaves_the_rest_unreached():
    run = run_agent("P", "F", "P", fail_fast=True)
    assert (run.summary, run.exit_code) == ("1 of 3 passed, 1 failed, 1 never reached", 1)


def create_paid_agent(usage, **options):
    async def agent(turn):
        return ek.Reply("ok", usage=usage)

    return ek.run(
        make_suite(*(make_case(f"c{n}") for n in range(5))), agent, concurrency=1, **options
    )


@pytest.mark.parametrize("cap", [{"max_cost": 0.3}, {"max_tokens": 30}])
def test_a_budget_stops_a_run_that_can_be_resumed(cap):
    usage = ek.Usage(4, 6, 0.1)
    stopped = create_paid_agent(usage, min_pass_rate=0.1, **cap)
    assert (len(stopped.trials), stopped.exit_code, stopped.pass_rate) == (3, 3, 0.6)
    resumed = create_paid_agent(usage, resume=True, **cap)
    assert (resumed.id, len(resumed.trials), resumed.exit_code) == (stopped.id, 5, 0)


def test_a_budget_reached_by_the_last_trial_stops_nothing():
    assert create_paid_agent(ek.Usage(cost=0.1), max_cost=0.5).exit_code == 0


@pytest.mark.parametrize("cap", [{"max_cost": 9}, {"max_tokens": 9}])
def test_a_budget_on_what_is_unknown_is_an_error(cap):
    run = create_paid_agent(None, **cap)
    assert (len(run.trials), run.exit_code) == (1, 2)
    assert "cannot be kept" in run.verdict.reasons[0]


def test_a_simulated_users_usage_counts_against_the_budget():
    async def user(request):
        return ek.Reply("Hello", usage=ek.Usage(cost=1))

    talk = ek.Case(
        ek.CaseId("talk", version=1),
        ABOUT,
        ek.simulated_user_episode(user, goal="Say hello.", max_turns=2),
        ek.many_response_grader(ek.GraderId("talk", version=1), ABOUT, ek.valid_messages()),
    )
    free = ek.Reply("Hi", usage=ek.Usage(cost=0))
    run = ek.run(talk, lambda turn: free, repeats=5, concurrency=1, max_cost=4)
    assert (len(run.trials), run.exit_code) == (2, 3)
