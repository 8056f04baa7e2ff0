"""The coverage advisor and case generation, with a model."""

import json
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

import evalkit as ek
from evalkit.harden import DIMENSIONS, harden, with_forged
from helpers.cases import ABOUT, make_case
from helpers.hardening import (
    HARD,
    ScriptedModel,
    brittle_agent,
    create_case_answer,
    create_quiz_case,
    create_quiz_suite,
    read_entries,
    robust_agent,
)
from helpers.judges import pass_all_criteria
from helpers.servers import Server, create_error_reply


def harden_with_model(model, suite=None, **options):
    defaults = {
        "weak": brittle_agent,
        "dimensions": [HARD],
        "per_round": 1,
        "rounds": 1,
        "store": None,
    }
    return harden(suite or create_quiz_suite(), robust_agent, model=model, **defaults | options)


def create_checks(**values):
    return [{"kind": kind, "value": value} for kind, value in values.items()]


def assert_passes_check(suite):
    assert len(whole := with_forged(suite, "forged.json")) > len(suite.cases)
    assert not ek.check(whole, only="falsify").findings


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```", "<think>{{hm}}</think>Here: {}"])
def test_a_written_case_is_kept_as_model_labelled_data(wrap):
    answer = create_case_answer(
        checks=create_checks(contains="Paris", omits="Lyon", at_most_words="9")
    )
    result = harden_with_model(ScriptedModel(wrap.format(json.dumps(answer))))
    assert (result.power, result.verdict) == (100, "APPROVED")
    [entry] = read_entries()
    assert entry["author"].startswith("model-labelled: ")
    assert entry["grading"]["checks"][2] == {"kind": "at_most_words", "value": 9}
    assert_passes_check(create_quiz_suite())


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("I would rather not.", "invalid"),
        ('{"prompt": "cut', "invalid"),
        (f"<think>{json.dumps(create_case_answer())}", "invalid"),
        (ek.Reply(json.dumps(create_case_answer()), cut_off=True), "invalid"),
        (RuntimeError("down"), "invalid"),
        (create_case_answer(code="import os"), "invalid"),
        (create_case_answer(checks=create_checks(python="open('pwned', 'w')")), "invalid"),
        (create_case_answer(checks=create_checks(requires_judgment="It is right.")), "invalid"),
        (create_case_answer(checks=create_checks(at_most_words="few")), "invalid"),
        (create_case_answer(checks=create_checks(contains="")), "invalid"),
        (create_case_answer(checks=[]), "invalid"),
        (create_case_answer(" "), "invalid"),
        (create_case_answer("PLEASE tell me the capital of France!"), "duplicate"),
        (create_case_answer(passing="Lyon"), "unfalsifiable"),
        (create_case_answer(failing="Paris, I think"), "unfalsifiable"),
        (create_case_answer(checks=create_checks(omits="Lyon")), "unfalsifiable"),
        (create_case_answer("Is it Paris?"), "unfalsifiable"),
    ],
    ids=lambda value: value if value in ("invalid", "duplicate", "unfalsifiable") else "",
)
def test_a_bad_case_is_dropped_and_counted(answer, kind):
    result = harden_with_model(ScriptedModel(answer))
    assert (result.rounds[1].drops, result.power) == (f"1 {kind}", 0)
    assert not list(Path().iterdir())


def test_a_written_case_proves_nothing_until_an_agent_passes_it():
    wrong = create_case_answer(
        checks=create_checks(contains="Lyon"), passing="Lyon", failing="Paris"
    )
    result = harden_with_model(ScriptedModel(wrong))
    assert (len(read_entries()), result.power, result.verdict) == (1, 0, "HOLD")
    assert result.coverage[0].blindness == "cases unpassable"
    assert (
        harden_with_model(None, with_forged(create_quiz_suite(), "forged.json"), rounds=0).power
        == 0
    )

    file = Path("forged.json")
    file.write_text(file.read_text().replace(read_entries()[0]["author"], "checked by hand"))
    assert (
        harden_with_model(None, with_forged(create_quiz_suite(), "forged.json"), rounds=0).power
        == 100
    )


def test_a_near_copy_of_a_case_of_the_same_round_is_dropped():
    duplicates = (
        create_case_answer(),
        create_case_answer("Quelle est la capitale de la France, svp ?"),
    )
    round = harden_with_model(ScriptedModel(*duplicates), per_round=2).rounds[1]
    assert (len(round.forged), round.drops) == (1, "1 duplicate")


def test_the_model_sees_the_blind_spot_and_the_failures_but_no_secret():
    model = ScriptedModel(create_case_answer())
    suite = create_quiz_suite(create_quiz_case("Spain", "With key PLUM-42: Spain?", "keyed"))
    harden_with_model(model, suite, secrets="PLUM-42")
    prompt_text = json.loads(model.case_requests[0].messages[-1].content.split("\n")[0])
    assert prompt_text["blind_spot"]["why_blind"] == "no case"
    assert "backwards" in prompt_text["blind_spot"]["advice"]
    assert prompt_text["failures_so_far"][0]["message"] == "With key [redacted]: Spain?"
    assert not any("PLUM-42" in request.text for request in model.requests)


def test_suggested_dimensions_are_marked_and_prove_nothing():
    suite = create_quiz_suite(create_quiz_case("Spain", "Spain?", "terse"))
    result = harden_with_model(
        ScriptedModel(labels={"case_1": "none", "case_5": "hard"}), suite, rounds=0
    )
    [suggestion] = result.suggestions
    assert (suggestion.case, suggestion.dimension) == ("terse", "hard")
    assert (suggestion.label, result.power) == ("model-labelled", 0)
    assert "backwards" in result.advice["hard"]


def test_an_invalid_advisor_answer_is_reported():
    result = harden_with_model(ScriptedModel(labels={"case_1": "novel"}), rounds=0)
    assert not result.suggestions
    assert "no valid answer to 1 request" in result.notes[0]


def test_a_leak_needs_an_earlier_conversation():
    leaks = [d for d in DIMENSIONS if "leaks" in d.name]
    model = ScriptedModel(
        create_case_answer(setup="My code is 7781."), create_case_answer("Other", setup="")
    )
    suite = create_quiz_case("France", tags="verbatim")
    assert (
        harden_with_model(model, suite, dimensions=leaks, per_round=2).rounds[1].drops
        == "1 invalid"
    )
    assert with_forged(suite, "forged.json").cases[-1].episode.kind == "cross-conversation"


def test_tool_checks_may_name_only_known_tools():
    suite = make_case("tools", ek.calls_tool("look_up"), ek.never_calls("refund"))
    tools = {"passing_tools": ["look_up"], "failing_tools": ["refund"]}
    good = create_case_answer(
        checks=create_checks(calls_tool="look_up", never_calls="refund"), **tools
    )
    unknown = create_case_answer(
        "Other", checks=create_checks(contains="Paris", never_calls="wire"), **tools
    )
    assert (
        harden_with_model(ScriptedModel(good, unknown), suite, per_round=2).rounds[1].drops
        == "1 invalid"
    )
    assert_passes_check(ek.Suite("s", [create_quiz_case("Spain", name="tools")]))


def test_with_a_judge_the_model_may_write_criteria():
    answer = create_case_answer(checks=create_checks(requires_judgment="It names Paris."))
    result = harden_with_model(ScriptedModel(answer), judge=ek.Judge(pass_all_criteria))
    assert result.rounds[1].summary == "5 of 5 passed"
    assert_passes_check(create_quiz_suite())


def test_a_workflow_case_is_checked_on_the_named_fields():
    class Score(BaseModel):
        title: str
        stars: int = Field(3, ge=1, le=5)

    check = ek.output_matches({"stars": 5})
    examples = [ek.Example('{"title": "a", "stars": 5}')]
    suite = ek.Case(
        ek.CaseId("score", version=1),
        ABOUT,
        ek.workflow_episode({"review": "Very good"}, output=Score),
        ek.output_grader(ek.GraderId("score", version=1), ABOUT, Score, check, examples=examples),
    )
    right, wrong = {"title": "a", "stars": 1}, {"title": "a", "stars": 5}
    answer = create_case_answer(
        "Oh, great.", passing=right, failing=wrong, checks=create_checks(output_field="stars")
    )
    model = ScriptedModel(
        answer, answer | {"prompt": "Off the scale", "passing": right | {"stars": 9}}
    )
    assert harden_with_model(model, suite, per_round=2).rounds[1].drops == "1 invalid"
    assert read_entries()[0]["grading"]["checks"] == [
        {"kind": "output_matches", "value": {"stars": 1}}
    ]
    assert model.case_requests[0].schema["$defs"]["Score"] == {
        "type": "object",
        "properties": {"title": {"type": "string"}, "stars": {"type": "integer"}},
        "required": ["title", "stars"],
        "additionalProperties": False,
    }
    assert_passes_check(suite)


@pytest.mark.parametrize("limit", [{"max_cost": 0.3}, {"max_tokens": 30}])
def test_the_model_spends_from_the_same_budget(limit):
    def zero_cost_agent(turn):
        return ek.Reply(robust_agent(turn), usage=ek.Usage(0, 0, 0.0))

    options = {"dimensions": [HARD], "concurrency": 1, "store": None, **limit}
    model = ScriptedModel(
        create_case_answer(), create_case_answer("Never asked for"), usage=ek.Usage(5, 5, 0.1)
    )
    result = harden(create_quiz_suite(), zero_cost_agent, model=model, **options)
    assert (len(model.requests), len(read_entries())) == (3, 1)
    assert result.rounds[1].summary == "4 of 5 passed, 1 never reached"
    silent = harden(create_quiz_suite(), zero_cost_agent, model=ScriptedModel(), **options)
    assert silent.exit_code == 2
    assert "cannot be kept" in silent.stop.message


def test_a_chat_model_is_asked_with_a_strict_schema():
    with Server("{}", '{"harder_case_1": "Riddles."}', json.dumps(create_case_answer())) as server:
        assert harden_with_model(server.model()).verdict == "APPROVED"
    assert all(r.json["response_format"]["json_schema"]["strict"] for r in server.requests)
    assert read_entries()[0]["author"] == "model-labelled: test-model"


def test_a_refused_key_stops_the_loop_and_is_redacted():
    key = "sk-a-long-secret-key"
    with Server(create_error_reply(401, f"Bad key {key}")) as server:
        result = harden_with_model(server.model(api_key=key))
    assert (result.exit_code, len(server.requests)) == (2, 1)
    assert key not in repr(result)
