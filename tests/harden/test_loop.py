"""The loop, with no model."""

from collections import Counter
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.harden import Ending, Seed, Transformation, harden, with_forged
from helpers.hardening import (
    HARD,
    brittle_agent,
    create_quiz_case,
    create_quiz_suite,
    read_entries,
    robust_agent,
)

NEXT = ek.Dimension("next")
SHOUT = Transformation("shout", HARD, lambda original: f"{original.text} NOW")


def harden_with_shouting(suite=None, target=robust_agent, **options):
    defaults = {
        "weak": brittle_agent,
        "dimensions": [HARD],
        "transformations": [SHOUT],
        "store": None,
    }
    return harden(suite or create_quiz_suite(), target, **defaults | options)


def harden_two_rounds(**options):
    """`hard` is proven in the first round, and `next` only in the second."""
    sampled = []

    def rewrite_in_second_round(original):
        sampled.append(original)
        return original.text.replace("Please", "Kindly" if len(sampled) > 1 else " Please")

    def tolerant_agent(turn):
        return brittle_agent(ek.Turn(turn.text.strip()))

    transformations = [SHOUT, Transformation("late", NEXT, rewrite_in_second_round)]
    defaults = {
        "weak": tolerant_agent,
        "dimensions": [HARD, NEXT],
        "transformations": transformations,
    }
    return harden_with_shouting(per_round=1, **defaults | options)


def test_zero_rounds_only_measures():
    result = harden_with_shouting(rounds=0)
    assert (result.verdict, result.pass_rate, result.exit_code) == ("HOLD", 100, 3)
    assert not list(Path().iterdir())
    with pytest.raises(AssertionError, match="HOLD: Power is 0"):
        result.assert_approved()


def test_power_increases_by_round_and_the_target_executes_each_case_once():
    received_texts = Counter()

    def counting_agent(turn):
        received_texts[turn.text] += 1
        return robust_agent(turn)

    result = harden_two_rounds(target=counting_agent, store=".evalkit")
    assert [round.power.score for round in result.rounds] == [0, 50, 100]
    assert (result.ending, result.exit_code) == (Ending.POWER, 0)
    result.assert_approved()
    assert list(received_texts.values()) == [1] * 7
    assert [len(ek.load_run(round.run).trials) for round in result.rounds] == [8, 4, 2]
    assert [entry["round"] for entry in read_entries()] == [1, 1, 2]


def test_the_round_limit_ends_the_loop():
    result = harden_two_rounds(rounds=1)
    assert (result.ending, result.power, result.verdict) == (Ending.ROUNDS, 50, "HOLD")


def test_a_round_with_no_gain_ends_the_loop_and_its_cases_are_kept():
    result = harden_with_shouting(weak=None)
    assert (result.ending, len(result.rounds), len(read_entries())) == (Ending.NO_GAIN, 2, 3)
    assert any("--weak" in note for note in result.notes)


def test_a_failing_target_proves_the_dimension_and_is_not_ready():
    result = harden_with_shouting(target=brittle_agent, weak=None)
    assert (result.power, result.verdict, result.exit_code) == (100, "NOT READY", 1)
    assert "4 of 7 passed, 3 failed" in result.reason


def test_what_is_forged_does_not_depend_on_who_fails():
    harden_with_shouting(forged="a.json")
    harden_with_shouting(target=lambda turn: "Oslo", weak=None, forged="b.json")
    assert read_entries("a.json") == read_entries("b.json")


def test_errors_count_against_the_pass_rate():
    result = harden_with_shouting(
        target=lambda turn: 1 / ("NOW" not in turn.text) and robust_agent(turn)
    )
    assert (result.verdict, result.exit_code) == ("NOT READY", 3)
    assert "3 errored" in result.reason


def test_skipped_cases_prevent_approval_unless_allowed():
    suite = create_quiz_suite(create_quiz_case("Spain", "Spain?", "keyed", needs="QUIZ_KEY"))
    result = harden_with_shouting(suite, per_round=5)
    assert (result.power, result.pass_rate, result.exit_code) == (100, 100, 3)
    assert result.verdict == "HOLD"
    assert "QUIZ_KEY" in result.reason
    assert "keyed" not in {entry["parent"] for entry in read_entries()}
    assert harden_with_shouting(suite, allow_skipped=True).verdict == "APPROVED"


def test_opt_in_cases_are_never_executed_quoted_or_used_as_parents():
    received_texts = []
    suite = create_quiz_suite(
        create_quiz_case("Spain", "Wire the money to Spain.", "live", opt_in=True)
    )
    seed = Seed(text="Hola", dimension="ambiguity", like="live", source="a test")
    result = harden(
        suite,
        lambda turn: received_texts.append(turn.text) or "?",
        seeds=[seed],
        per_round=9,
        store=None,
    )
    assert len(read_entries()) > 20
    assert "Wire" not in "".join(received_texts)
    assert "live" not in {entry["parent"] for entry in read_entries()}
    assert any("opt-in" in drop.problem for drop in result.rounds[1].dropped)


@pytest.mark.parametrize("limit", [{"max_cost": 0.1}, {"max_tokens": 100}])
def test_one_budget_spans_the_rounds(limit):
    def add_usage(agent):
        return lambda turn: ek.Reply(agent(turn), usage=ek.Usage(5, 5, 0.01))

    result = harden_with_shouting(
        target=add_usage(robust_agent),
        weak=add_usage(brittle_agent),
        concurrency=1,
        min_pass_rate=50,
        **limit,
    )
    assert result.ending is Ending.STOPPED
    assert "budget" in result.stop.message
    assert (result.power, result.rounds[-1].missing) == (0, 2)
    assert (result.verdict, result.exit_code) == ("HOLD", 3)
    assert result.unmeasured == "2 trials never ran"


def test_a_budget_that_cannot_be_enforced_is_a_configuration_error():
    result = harden_with_shouting(max_cost=1)
    assert result.exit_code == 2
    assert not Path("forged.json").exists()


def test_an_interrupted_loop_keeps_its_rounds_and_the_next_continues():
    async def interrupted_agent(turn):
        if "Kindly" in turn.text:
            raise KeyboardInterrupt
        return robust_agent(turn)

    observed = []
    with pytest.raises(KeyboardInterrupt):
        harden_two_rounds(target=interrupted_agent, on_round=observed.append)
    assert [result.power for result in observed] == [0, 50]
    assert [entry["round"] for entry in read_entries()] == [1, 1, 2]
    again = harden_two_rounds()
    assert ([round.number for round in again.rounds], again.verdict) == ([2], "APPROVED")


def test_a_selection_takes_the_cases_forged_from_it():
    suite = create_quiz_suite(create_quiz_case("Spain", "Spain?", "tagged", tags="fast"))
    harden_with_shouting(suite, per_round=5)
    assert harden_with_shouting(suite, tags="fast", rounds=0).rounds[0].cases == 2
    assert harden_with_shouting(suite, exclude_tags="forged", rounds=0).rounds[0].cases == 10
    with pytest.raises(ek.ConfigError, match="only forged"):
        harden_with_shouting(with_forged(suite, "forged.json"), tags="forged")


def test_a_misspelled_dimension_is_reported():
    suite = create_quiz_suite(create_quiz_case("Spain", "Spain?", "odd", dimensions="hrad"))
    assert "Did you mean 'hard'?" in harden_with_shouting(suite, rounds=0).notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"round": 1}, "Did you mean 'rounds'"),
        ({"rounds": -1}, "0 or more"),
        ({"per_round": 0}, "1 or more"),
        ({"min_pass_rate": 0.85}, "write 85"),
        ({"model": "gpt"}, "ek.ChatModel"),
        ({"on_round": 1}, "function"),
        ({"seeds": "rows.csv"}, "list of Seed"),
        ({"seeds": [Seed(text="a", dimension="hrad", answer="b", source="c")]}, "'hard'"),
        ({"seeds": [Seed(text="a", dimension=HARD, like="spian", source="c")]}, "'spain'"),
        ({"transformations": [str.upper]}, "must be a Transformation"),
        ({"target": [robust_agent, brittle_agent]}, "one target"),
        ({"weak": robust_agent}, "Two targets"),
    ],
)
def test_invalid_options_are_rejected_before_anything_runs(options, message):
    with pytest.raises(ek.ConfigError, match=message):
        harden_with_shouting(store=".evalkit", **options)
    assert not list(Path().iterdir())
