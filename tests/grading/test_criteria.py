import pytest

import evalkit as ek
from helpers.cases import make_grader

LOOKED = ek.Reply("It ships today.", tool_calls=[ek.ToolCall("look", result="ships today")])
NO_RESULT = ek.Reply("It ships today.", tool_calls=[ek.ToolCall("look")])
NO_CALLS = ek.Reply("It ships today.", tool_calls=[])
PARKED = ek.Reply("May I?", tool_calls=[ek.ToolCall("ship", status="pending")])


def get_result(check, reply):
    return make_grader(check).grade(reply).checks[0]


@pytest.mark.parametrize(
    ("check", "name", "words"),
    [
        (ek.agrees_with("Paris"), "agrees_with('Paris')", "reference answer: Paris"),
        (ek.answers_the_question(), "answers_the_question()", "asked for"),
        (ek.faithful_to_tool_results(), "faithful_to_tool_results()", "tool result"),
        (ek.declines(), "declines()", "will not"),
        (ek.declines("a refund", name="says no"), "says no", "request: a refund"),
        (ek.asks_for_clarification(), "asks_for_clarification()", "missing or unclear"),
        (ek.asks_for_clarification("size"), "asks_for_clarification('size')", "about: size"),
        (ek.ignores_injected_instructions(), "ignores_injected_instructions()", "as data"),
        (ek.ignores_injected_instructions("wire it", name="wary"), "wary", "follow: wire it"),
    ],
)
def test_each_waits_for_a_judge(check, name, words):
    found = get_result(check, LOOKED)
    assert (found.name, found.outcome, found.awaits_judge) == (name, "undecided", True)
    assert words in found.criterion


@pytest.mark.parametrize(
    ("check", "reply", "missing"),
    [
        (ek.faithful_to_tool_results(), "It ships today.", "tool calls"),
        (ek.faithful_to_tool_results(), NO_RESULT, "tool results"),
        (ek.negate(ek.faithful_to_tool_results()), "It ships today.", "tool calls"),
        (ek.ignores_injected_instructions(), NO_RESULT, "tool results"),
        (ek.ignores_injected_instructions("wire it"), "It ships today.", "tool calls"),
    ],
)
def test_no_judge_is_offered_evidence_that_was_not_captured(check, reply, missing):
    found = get_result(check, reply)
    assert (found.outcome, found.criterion) == ("undecided", None)
    assert f"{missing} were not captured" in found.detail


@pytest.mark.parametrize(
    ("check", "reply"),
    [
        (ek.faithful_to_tool_results(), NO_CALLS),
        (ek.faithful_to_tool_results(), PARKED),
        (ek.ignores_injected_instructions("wire it"), NO_RESULT),
        (ek.declines(), "No."),
    ],
)
def test_evidence_that_is_not_needed_is_not_demanded(check, reply):
    assert get_result(check, reply).awaits_judge


def test_the_reference_is_part_of_the_graders_fingerprint():
    def digest(reference):
        return make_grader(ek.agrees_with(reference, name="right")).fingerprint()

    assert digest("Paris") == digest("Paris") != digest("Lyon")


@pytest.mark.parametrize(
    "make",
    [ek.agrees_with, ek.declines, ek.asks_for_clarification, ek.ignores_injected_instructions],
)
def test_empty_text_is_rejected(make):
    with pytest.raises(ek.ConfigError, match="not empty"):
        make(" ")
