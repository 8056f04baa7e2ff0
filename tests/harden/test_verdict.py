"""Inputs that must not earn an approval or a proof."""

import itertools
import json
import random
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from evalkit.harden import DIMENSIONS, Seed, Transformation, harden
from helpers.cases import ABOUT, make_case
from helpers.hardening import (
    CAPITALS,
    HARD,
    brittle_agent,
    create_quiz_case,
    create_quiz_suite,
    memorizing_agent,
    read_entries,
    robust_agent,
)

EASY = ek.Dimension("easy")
LEAKS = [dimension for dimension in DIMENSIONS if "leaks" in dimension.name]


def create_hard_case(name="hard", **options):
    return create_quiz_case("Spain", f"Spain, {name}?", name, **{"dimensions": HARD} | options)


def measure_suite(suite, target=robust_agent, **options):
    return harden(suite, target, **{"dimensions": [HARD], "rounds": 0, "store": None} | options)


def test_each_dimension_must_reach_the_pass_rate():
    plain = [create_quiz_case("Italy", name=f"plain-{number}") for number in range(4)]
    result = measure_suite(create_quiz_suite(*plain, create_hard_case()), brittle_agent)
    assert (result.power, round(result.pass_rate)) == (100, 89)
    assert (result.verdict, result.exit_code) == ("NOT READY", 1)
    assert "only 0 of 1 in hard" in result.reason


def test_the_owners_cases_must_reach_the_pass_rate():
    def target(turn):
        return "Lima" if turn.text.endswith("Norway.") else robust_agent(turn)

    result = harden(
        create_quiz_suite(),
        target,
        weak=brittle_agent,
        dimensions=[HARD],
        transformations=[Transformation("shout", HARD, lambda original: f"{original.text} NOW")],
        store=None,
    )
    assert (result.power, round(result.pass_rate, 1), result.verdict) == (100, 85.7, "NOT READY")
    assert "only 3 of 4 of your own cases" in result.reason


def test_a_case_and_its_copies_prove_one_dimension():
    tagged = create_hard_case(dimensions=DIMENSIONS)
    copy = attrs.evolve(tagged, id=ek.CaseId("copy", version=1))
    result = measure_suite(create_quiz_suite(tagged, copy), weak=brittle_agent, dimensions=None)
    assert [item.dimension.weight for item in result.coverage if item.proof] == [3]
    assert {item.blindness for item in result.blind_spots} == {"case in use"}


def test_cases_are_assigned_so_that_most_weight_is_proven():
    suite = create_quiz_suite(create_hard_case("both", dimensions=[HARD, EASY]), create_hard_case())
    result = measure_suite(suite, weak=brittle_agent, dimensions=[HARD, EASY])
    assert [item.proof.case for item in result.coverage] == ["hard", "both"]


@pytest.mark.parametrize("parent", ["spain", "scripted", None])
def test_an_agent_that_fails_any_new_wording_proves_nothing(parent):
    async def ask_for_spain(driver):
        await driver.open().send("Please tell me the capital of Spain.")

    grader = ek.many_response_grader(ek.GraderId("m", version=1), ABOUT, ek.contains("Madrid"))
    episode = ek.scripted_episode(ask_for_spain)
    scripted = ek.Case(ek.CaseId("scripted", version=1), ABOUT, episode, grader)
    suite = create_quiz_suite(scripted, create_hard_case(parent=parent))
    assert measure_suite(suite, weak=brittle_agent).power == 100
    [coverage] = measure_suite(suite, weak=memorizing_agent).coverage
    assert (coverage.blindness, "harmless rewording" in coverage.detail) == ("no control", True)


def test_random_failures_prove_nothing():
    suite = create_quiz_suite(*(create_hard_case(f"hard-{number}") for number in range(30)))

    def measure_power(seed):
        generator = random.Random(seed)

        async def noisy_agent(turn):
            return "Lima" if generator.random() < 0.1 else robust_agent(turn)

        return measure_suite(suite, noisy_agent, concurrency=1).power

    assert [measure_power(seed) for seed in range(10)] == [0] * 10


def test_a_failure_must_reproduce_and_its_trials_are_stored_apart():
    answers = itertools.cycle(["Lima", "Lima", "Madrid"])

    def flaky_agent(turn):
        return next(answers) if "hard" in turn.text else robust_agent(turn)

    result = measure_suite(create_quiz_suite(create_hard_case()), flaky_agent, store=".evalkit")
    assert result.coverage[0].blindness == "not reproduced"
    assert ek.load_run().id == result.rounds[0].run
    assert ek.load_run(store=".evalkit/hardening").info.repeats == 3


def create_booking_agent():
    booked = set()

    def agent(turn):
        table = next((name for name in CAPITALS if f"Book {name}" in turn.text), None)
        if table is None or table in booked:
            return ek.Reply("That is not available.", tool_calls=[])
        booked.add(table)
        return ek.Reply(f"Booked {CAPITALS[table]}.", tool_calls=[ek.ToolCall("book")])

    return agent


def create_booking_suite():
    def create_case(name, prompt, city):
        base = make_case(name, ek.contains(city), prompt=prompt)
        examples = (ek.Example(city), ek.Example("Book Spain again", expect="failed"))
        return attrs.evolve(base, grader=attrs.evolve(base.grader, examples=examples))

    return ek.Suite(
        "bookings",
        [
            create_case("Spain1", "Book Spain.", "Madrid"),
            create_case("Spain2", "Book Spain now.", "Booked"),
        ],
    )


def test_a_forged_set_up_has_no_side_effect():
    target = ek.Target("correct", create_booking_agent)
    result = harden(create_booking_suite(), target, dimensions=LEAKS, store=None)
    assert (len(read_entries()), result.pass_rate) == (2, 100)
    assert result.coverage[0].proof.derived


def test_a_set_up_that_writes_proves_no_leak():
    target = ek.Target("correct", create_booking_agent)
    seed = Seed(
        text="Book Spain.", setup="Book Spain.", dimension=LEAKS[0], like="Spain1", source="me"
    )
    harden(create_booking_suite(), target, dimensions=LEAKS, seeds=[seed], store=None)
    [entry] = [entry for entry in read_entries() if entry["author"] == "seed: me"]
    for author in ("seed: me", "transformation: earlier conversation"):
        content = {"format": 1, "cases": [entry | {"author": author}]}
        Path("forged.json").write_text(json.dumps(content))
        [coverage] = measure_suite(create_booking_suite(), target, dimensions=LEAKS).coverage
        assert "its set-up may have changed the correct answer" in coverage.detail


def test_a_derived_proof_needs_a_grader_that_fails_the_flawed_transcript():
    injection = DIMENSIONS[:1]
    [coverage] = harden(
        create_quiz_suite(), robust_agent, dimensions=injection, store=None
    ).coverage
    assert (coverage.proof.derived, "Lima" in coverage.proof.reason) == (True, True)
    lenient = ek.Suite(
        "s", [make_case(name, ek.valid_messages(), prompt=name) for name in CAPITALS]
    )
    result = harden(lenient, robust_agent, dimensions=injection, forged="b.json", store=None)
    assert (len(read_entries("b.json")), result.power) == (3, 0)
