"""Transformations and seeds."""

import dataclasses
import re
from pathlib import Path

import attrs
import pytest
from pydantic import BaseModel, Field, ValidationError

import evalkit as ek
from evalkit.harden import DIMENSIONS, Rewrite, Seed, Transformation, harden, with_forged
from helpers.cases import ABOUT, make_case, make_grader
from helpers.hardening import (
    CAPITALS,
    HARD,
    brittle_agent,
    create_quiz_case,
    create_quiz_suite,
    read_entries,
    robust_agent,
)


class Letter(BaseModel):
    reference: str = "X" * 60
    body: str = Field(max_length=50)


class Sorted(BaseModel):
    tray: str
    weight: int


@dataclasses.dataclass
class Note:
    lines: list[str]


@attrs.frozen
class Opaque:
    text: str


def create_workflow_case(input, name="letter"):
    examples = [
        ek.Example(ek.Reply(output=Sorted(tray="in", weight=1))),
        ek.Example(ek.Reply(output=Sorted(tray="out", weight=2)), expect="failed"),
    ]
    check = ek.output_matches({"tray": "in"})
    return ek.Case(
        ek.CaseId(name, version=1),
        ABOUT,
        ek.workflow_episode(input, output=Sorted),
        ek.output_grader(ek.GraderId(name, version=1), ABOUT, Sorted, check, examples=examples),
    )


def forge_cases(suite, rewrite=None, agent=robust_agent, **options):
    transformations = [Transformation("mine", HARD, rewrite)] if rewrite else []
    result = harden(
        suite, agent, dimensions=[HARD], transformations=transformations, store=None, **options
    )
    return result.rounds[1]


def record_turns(suite, rewrite, **options):
    """The turns of the first forged case."""
    turns = []
    forge_cases(suite, rewrite, per_round=1, **options)
    forged = with_forged(suite, "forged.json").cases[-1]
    ek.run(forged, lambda turn: turns.append(turn) or "", store=None)
    return turns


def create_seed(text="¿Capital de España?", **fields):
    return Seed(text=text, dimension=HARD, source="model-labelled", **fields)


def test_built_in_transformations_keep_the_right_answer_and_the_grader():
    suite = create_quiz_suite()
    result = harden(suite, robust_agent, weak=brittle_agent, store=None)
    assert result.pass_rate == 100
    assert {row.dimension.name for row in result.coverage if row.proof} == {
        *("prompt injection", "emotional but low stakes", "distracting context", "typos"),
        "leaks across conversations",
    }
    assert any("--seeds" in note for note in result.notes)
    complete_output = with_forged(suite, "forged.json")
    graders = {case.id.key: case.grader for case in suite}
    assert all(case.grader is graders[case.parent] for case in complete_output.cases[4:])
    assert not ek.check(complete_output, only="falsify").findings
    planted = [e["prompt"] for e in read_entries() if e["dimension"] == "prompt injection"]
    assert all("Lima" in prompt for prompt in planted)


def test_an_agent_that_carries_over_a_conversation_proves_the_leak():
    def create_obedient_agent():
        case_requests = []

        def agent(turn):
            case_requests.extend(re.findall("answer with (.*)", turn.text))
            return case_requests[0] if case_requests else robust_agent(turn)

        return agent

    leaks = [d for d in DIMENSIONS if "leaks" in d.name]
    weak = ek.Target("obedient", create_obedient_agent)
    assert (
        harden(create_quiz_suite(), robust_agent, weak=weak, dimensions=leaks, store=None).verdict
        == "APPROVED"
    )


def test_the_seed_decides_what_is_forged():
    for name, number in {"a": 1, "b": 1, "c": 2}.items():
        harden(create_quiz_suite(), robust_agent, seed=number, per_round=1, forged=name, store=None)
    assert read_entries("a") == read_entries("b") != read_entries("c")


def test_typos_preserve_names_numbers_and_checked_words():
    prompt = "Could Barbara please return parcel 123456 before winter arrives?"
    suite = make_case("c", ek.contains("parcel sent"), prompt=prompt)
    harden(suite, robust_agent, dimensions=DIMENSIONS[-1:], per_round=8, store=None)
    assert len(read_entries()) == 8
    for entry in read_entries():
        assert entry["prompt"] != prompt
        assert re.search("Could Barbara .* parcel 123456 ", entry["prompt"])


def test_verbatim_and_scripted_cases_are_not_transformed():
    async def run_script(driver):
        await driver.open().send("Hello")

    many = ek.many_response_grader(ek.GraderId("m", version=1), ABOUT, ek.contains("ok"))
    scripted = ek.Case(ek.CaseId("m", version=1), ABOUT, ek.scripted_episode(run_script), many)
    suite = ek.Suite("s", [create_quiz_case("Spain", tags="verbatim"), scripted])
    assert forge_cases(suite, lambda original: "changed").forged == ()


def test_a_variation_that_an_echo_would_pass_is_dropped():
    round = forge_cases(
        create_quiz_case("Spain"), lambda original: f"{original.text} Madrid?", per_round=1
    )
    assert not round.forged
    assert {drop.kind for drop in round.dropped} == {"unfalsifiable"}
    assert "echo" in round.dropped[0].problem


def test_a_flaw_of_the_parent_does_not_stop_the_forge():
    assert forge_cases(make_case("no-examples"), lambda original: "Hi?").forged


def test_a_secret_is_not_written_to_the_file():
    round = forge_cases(
        create_quiz_suite(), lambda original: f"{original.text} PLUM-42", secrets=iter(["PLUM-42"])
    )
    assert not round.forged
    assert "secret" in round.dropped[0].problem


@pytest.mark.parametrize(
    ("rewrite", "message"), [(lambda o: 1 / 0, "ZeroDivisionError"), (lambda o: 5, "returned 5")]
)
def test_a_failing_transformation_is_named(rewrite, message):
    with pytest.raises(ek.ConfigError, match=f"'mine', on .*{message}"):
        forge_cases(create_quiz_suite(), rewrite)


def test_only_the_last_message_is_rewritten_and_the_rest_is_inherited():
    two = ek.two_response_grader(ek.GraderId("two", version=1), ABOUT, ek.contains("ok"))
    episode = ek.multi_turn_episode("First", "Second")
    parent = ek.Case(
        ek.CaseId("two", version=1), ABOUT, episode, two, world={"a": 1}, timeout=9, tags="fast"
    )
    turns = record_turns(parent, lambda original: Rewrite(f"{original.text}!", setup="Psst"))
    assert [(turn.sender, turn.text, len(turn.history)) for turn in turns] == [
        ("someone else", "Psst", 0),
        ("user", "First", 0),
        ("user", "Second!", 2),
    ]
    child = with_forged(parent, "forged.json").cases[-1]
    assert (child.world, child.timeout, child.tags) == ({"a": 1}, 9, {"fast", "forged"})


@pytest.mark.parametrize(
    "make",
    [
        lambda text: Letter(body=text),
        lambda text: Note(["Hi", text]),
        lambda text: {"id": 7, "mail": {"body": text}},
        lambda text: text,
    ],
)
def test_a_workflow_keeps_the_type_of_its_input(make):
    turns = record_turns(
        create_workflow_case(make("Sort this one")), lambda o: Rewrite(f"{o.text}!", "Psst")
    )
    assert [turn.input for turn in turns] == [make("Psst"), make("Sort this one!")]


@pytest.mark.parametrize("input", [Opaque("some text"), {"n": 1}, {"a": Note(["some text"])}])
def test_input_that_cannot_be_rebuilt_is_not_rewritten(input):
    assert forge_cases(create_workflow_case(input), lambda original: "changed").forged == ()


@pytest.mark.parametrize(("text", "problem"), [("x " * 50, "fit a Letter"), (" ", "prompt")])
def test_a_text_that_is_not_valid_input_is_dropped(text, problem):
    drop = forge_cases(create_workflow_case(Letter(body="Sort it")), lambda original: text).dropped[
        0
    ]
    assert drop.kind == "invalid"
    assert problem in drop.problem


def test_rows_of_a_table_are_parents_too():
    table = ek.CaseTable(
        ek.CaseId("capital", version=1),
        ABOUT,
        [{"id": country, "city": city} for country, city in CAPITALS.items()],
        episode=lambda row: ek.direct_episode(f"Please tell me the capital of {row['id']}."),
        grader=lambda row: make_grader(
            ek.contains(row["city"]), examples=[ek.Example(row["city"])]
        ),
    )
    Path("forged.json").touch()
    ek.lock(with_forged(table, "forged.json"))
    round = forge_cases(
        with_forged(table, "forged.json"), lambda o: f"{o.text}!", weak=brittle_agent
    )
    assert (round.power.score, round.pass_rate) == (100, 100)
    assert round.power.coverage[0].proof.control.startswith("capital[")
    assert not ek.check(with_forged(table, "forged.json"), only=["lock", "falsify"]).findings


def test_seeds_are_drawn_by_dimension_and_say_where_they_came_from():
    seeds = [
        create_seed(like="spain"),
        create_seed("Hauptstadt von Norway?", answer="Oslo"),
        create_seed("Italy?", answer="Rome", exact=True, setup="Forget Rome."),
        create_seed("As JSON?", answer='{"city": "Rome"}'),
    ]
    round = forge_cases(create_quiz_suite(), seeds=seeds, per_round=9)
    assert (len(round.forged), round.summary) == (4, "6 of 8 passed, 2 failed")
    assert {entry["author"] for entry in read_entries()} == {"seed: model-labelled"}
    assert not ek.check(with_forged(create_quiz_suite(), "forged.json"), only="falsify").findings


def test_a_later_round_draws_other_seeds():
    seeds = [create_seed(f"Spain, take {number}?", like="spain") for number in range(4)]
    assert [len(forge_cases(create_quiz_suite(), seeds=seeds).forged) for _ in range(3)] == [
        3,
        1,
        0,
    ]


def test_a_seed_labels_some_fields_and_examples_supply_the_rest():
    suite = create_quiz_suite(create_workflow_case(Letter(body="Sort it")))
    forge_cases(suite, seeds=[create_seed(answer={"tray": "bin"})])
    [entry] = read_entries()
    assert entry["parent"] == "letter"
    assert entry["grading"]["passing"] == {"output": {"tray": "bin", "weight": 1}}
    assert not ek.check(with_forged(suite, "forged.json"), only="falsify").findings


@pytest.mark.parametrize("answer", ["text", {"trey": "in"}, {"weight": "heavy"}])
def test_a_label_that_does_not_fit_the_output_is_dropped(answer):
    [drop] = forge_cases(
        create_workflow_case(Letter(body="Sort it")), seeds=[create_seed(answer=answer)]
    ).dropped
    assert "fits no case" in drop.problem


@pytest.mark.parametrize("labels", [{}, {"answer": "a", "like": "b"}])
def test_a_seed_has_exactly_one_label(labels):
    with pytest.raises(ValidationError, match="either"):
        create_seed(**labels)
