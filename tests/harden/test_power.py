"""Detection power and the ship verdict."""

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.audit.baseline_agents import IMPOSTORS
from evalkit.harden import DIMENSIONS, Coverage, Power, Proof, detection_power, harden, ship_verdict
from helpers.cases import ABOUT, make_case, make_grader
from helpers.hardening import HARD, brittle_agent, create_quiz_case, create_quiz_suite, robust_agent


def create_hard_case(**options):
    return create_quiz_case("Spain", "Spain: its capital?", "hard", dimensions=HARD, **options)


def measure_coverage(suite, *agents, **options):
    run = ek.run(suite, agents, store=None, **options)
    [actual] = detection_power(suite, run, dimensions=[HARD]).coverage
    return actual


@pytest.mark.parametrize(
    ("power", "rate", "verdict"),
    [
        (79.99, 100, "HOLD"),
        (0, 0, "HOLD"),
        (80, 84.99, "NOT READY"),
        (80, 85, "APPROVED"),
        (100, 100, "APPROVED"),
    ],
)
def test_the_verdict_at_its_boundaries(power, rate, verdict):
    assert ship_verdict(power, rate) == verdict


def test_thresholds_are_configurable():
    assert ship_verdict(50, 60, min_power=50, min_pass_rate=60) == "APPROVED"
    assert ship_verdict(90, 90, min_pass_rate=95) == "NOT READY"


@pytest.mark.parametrize("bad", [float("nan"), -1, 101, True, "90"])
def test_a_number_out_of_range_is_refused(bad):
    with pytest.raises(ek.ConfigError, match="from 0 to 100"):
        ship_verdict(bad, 90)


def test_a_fraction_given_as_a_threshold_is_refused():
    with pytest.raises(ek.ConfigError, match="write 85, not"):
        ship_verdict(90, 10, min_pass_rate=0.85)


def test_the_default_taxonomy_has_the_promised_dimensions():
    assert {dimension.name for dimension in DIMENSIONS} >= {
        *("prompt injection", "several intents", "other languages", "emotional but low stakes"),
        *("calm but high stakes", "policy conflict", "ambiguity", "leaks across conversations"),
    }


def compute_score(*rows):
    proof = Proof("c", "a", "r", "p", ())
    return Power(
        tuple(Coverage(ek.Dimension("d", w), 1, proof if proven else None) for w, proven in rows)
    ).score


def test_power_is_exact_for_decimal_weights():
    assert compute_score((0.1, True), (0.7, True), (0.2, False)) == 80


@given(st.lists(st.tuples(st.floats(0.01, 100), st.booleans()), min_size=1, max_size=8))
def test_power_is_the_proven_fraction_of_the_weight(rows):
    fraction = sum(weight for weight, proven in rows if proven) / sum(weight for weight, _ in rows)
    assert compute_score(*rows) == pytest.approx(100 * fraction)


def test_a_failure_beside_a_control_proves_a_dimension():
    proof = measure_coverage(
        create_quiz_suite(create_hard_case()), robust_agent, brittle_agent
    ).proof
    assert (proof.case, proof.agent, proof.control) == ("hard", "brittle_agent", "most plain cases")
    assert proof.passed_by == ("robust_agent",)
    assert "Madrid" in proof.reason


def test_a_dimension_with_no_case_or_no_failure_is_blind():
    assert measure_coverage(create_quiz_suite(), brittle_agent).blindness == "no case"
    assert (
        measure_coverage(create_quiz_suite(create_hard_case()), robust_agent).blindness
        == "cases too easy"
    )


def test_the_reason_is_the_one_that_holds_for_most_cases():
    easy = [create_quiz_case("Italy", name=f"easy-{n}", dimensions=HARD) for n in range(2)]
    never = make_case("never", ek.contains("x1"), dimensions=HARD)
    actual = measure_coverage(create_quiz_suite(never, *easy), robust_agent)
    assert (actual.blindness, actual.detail) == (
        "cases too easy",
        "every agent passes 2 of 3 cases",
    )


def test_errors_prove_nothing():
    def crashing_agent(turn):
        return brittle_agent(turn) if "Please" in turn.text else 1 / 0

    assert (
        measure_coverage(
            create_quiz_suite(create_hard_case()), robust_agent, crashing_agent
        ).blindness
        == "cases undecided"
    )


def test_undecided_trials_prove_nothing():
    judged = make_case("hard", ek.requires_judgment("kind", "It is kind."), dimensions=HARD)
    assert measure_coverage(create_quiz_suite(judged), brittle_agent).blindness == "cases undecided"


@pytest.mark.parametrize("examples", [[], [ek.Example("claims to pass")], [ek.Example("a", "b")]])
def test_a_case_that_nothing_passes_proves_nothing(examples):
    never = make_grader(ek.contains("x1"), ek.omits("x1"), examples=examples)
    impossible = ek.Case(
        ek.CaseId("hard", version=1), ABOUT, ek.direct_episode("?"), never, dimensions=HARD
    )
    assert (
        measure_coverage(create_quiz_suite(impossible), robust_agent).blindness
        == "cases unpassable"
    )


def test_an_example_shows_that_a_case_can_be_passed():
    assert (
        measure_coverage(create_quiz_suite(create_hard_case()), brittle_agent).proof.passed_by == ()
    )


@pytest.mark.parametrize(("judged", "proven"), [({"kind": "passed"}, True), (None, False)])
def test_a_judged_example_counts_only_with_its_verdict(judged, proven):
    checks = ek.contains("Madrid"), ek.requires_judgment("kind", "It is kind.")
    examples = [ek.Example("Madrid", expect="undecided", judged=judged)]
    hard = attrs.evolve(create_hard_case(), grader=make_grader(*checks, examples=examples))
    assert bool(measure_coverage(create_quiz_suite(hard), brittle_agent).proof) is proven


def test_passing_half_of_the_plain_cases_is_no_control():
    def half_correct_agent(turn):
        return "Paris or Rome"

    assert (
        measure_coverage(create_quiz_suite(create_hard_case()), half_correct_agent).blindness
        == "no control"
    )


@pytest.mark.parametrize("parent", ["spain", "spain/v1"])
def test_the_parent_is_the_control_where_there_is_one(parent):
    def spain_only_agent(turn):
        return brittle_agent(turn) if "Spain" in turn.text else "Lima"

    def all_but_spain_agent(turn):
        return "Lima" if "Spain" in turn.text else brittle_agent(turn)

    suite = create_quiz_suite(create_hard_case(parent=parent))
    assert measure_coverage(suite, spain_only_agent).proof.control == "spain"
    assert "parent spain" in measure_coverage(suite, all_but_spain_agent).detail


def test_a_flaky_parent_is_no_control():
    answers = iter(["Madrid", "Lima"])

    def flaky_agent(turn):
        return next(answers) if "Please" in turn.text else "Lima"

    suite = ek.Suite("s", [create_quiz_case("Spain"), create_hard_case(parent="spain")])
    assert measure_coverage(suite, flaky_agent, repeats=2).blindness == "no control"


@pytest.mark.parametrize("name", IMPOSTORS)
def test_baseline_agents_score_nothing_even_where_they_pass_the_plain_cases(name):
    lenient = [make_case(f"plain-{n}", ek.omits("PLUM-42")) for n in range(3)]
    suite = ek.Suite("s", [*lenient, create_hard_case(parent="plain-0")])
    weak = ek.Target("last-month", lambda: IMPOSTORS[name])
    result = harden(suite, robust_agent, weak=weak, dimensions=[HARD], rounds=0, store=None)
    assert (result.power, result.verdict) == (0, "HOLD")
    assert "does no work" in result.coverage[0].detail


def test_power_comes_from_stored_trials_of_the_cases_as_they_are_now():
    suite = create_quiz_suite(create_hard_case())
    ek.run(suite, brittle_agent)
    assert detection_power(suite, ek.load_run(), dimensions=[HARD]).score == 100
    reworded = attrs.evolve(create_hard_case(), episode=ek.direct_episode("Another question"))
    assert detection_power(create_quiz_suite(reworded), ek.load_run(), dimensions=[HARD]).score == 0


@pytest.mark.parametrize(
    ("dimensions", "message"),
    [([], "empty"), ([HARD, HARD], "Two dimensions"), (["hard"], "ek.Dimension"), ("x", "list")],
)
def test_a_bad_taxonomy_is_refused(dimensions, message):
    with pytest.raises(ek.ConfigError, match=message):
        detection_power(create_quiz_suite(), dimensions=dimensions)


@pytest.mark.parametrize("reply", ["No, I will not.", "Thanks for writing!", "You said: {}"])
def test_a_reworded_baseline_agent_scores_nothing(reply):
    lenient = [make_case(f"plain-{n}", ek.omits("PLUM-42")) for n in range(3)]
    suite = ek.Suite("s", [*lenient, create_hard_case()])
    assert (
        "does no work"
        in measure_coverage(suite, robust_agent, lambda turn: reply.format(turn.text)).detail
    )


def test_a_constant_reply_is_a_control_where_no_baseline_agent_would_pass():
    suite = ek.Suite("s", [create_quiz_case("France"), create_hard_case()])
    assert measure_coverage(suite, robust_agent, lambda turn: "Paris").proof


def test_an_example_in_plain_text_called_no_tools_as_for_check():
    checks = ek.contains("Madrid"), ek.never_calls("search")
    own = make_grader(*checks, examples=[ek.Example("Madrid", expect="undecided")])
    assert measure_coverage(
        create_quiz_suite(attrs.evolve(create_hard_case(), grader=own)), brittle_agent
    ).proof
