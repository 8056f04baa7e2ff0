import re

import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_grader

R, CALL = ek.Reply, ek.ToolCall


def get_result(check, *replies):
    many = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check)
    return many.grade(*replies).checks[0]


@pytest.mark.parametrize(
    ("check", "good", "bad", "detail"),
    [
        (ek.contains("Paris"), "It is PARIS.", "Lyon", "expected 'Paris' in the reply, saw 'Lyon'"),
        (ek.contains("can't"), "I can\u2019t", "I can", "saw 'I can'"),
        (ek.contains("Paris", case_sensitive=True), "Paris", "paris", "saw 'paris'"),
        (ek.exact_final_text("OK"), "OK", "OK ", "expected 'OK', saw 'OK '"),
        (ek.at_most_words(2), "one two", "one two three", "at most 2 words, saw 3"),
        (ek.at_most_words(2), "你好", "你好世界", "saw 4"),
        (ek.matches(r"\d{3}"), "no. 123", "no. 12", "saw 'no. 12'"),
        (ek.matches(re.compile("a", re.I)), "A", "b", "a match for 'a'"),
        (ek.similar_to("the cat sat"), "The  cat sat.", "a dog ran", "similarity of 0.8"),
        (ek.valid_json(), '{"a": 1}', '```json\n{"a": 1}\n```', "expected JSON"),
        (ek.valid_json(), "[1]", "[NaN]", "NaN is not JSON"),
        (ek.valid_json(), "1", "[" * 100_000, "nested too deeply"),
        (ek.valid_messages(), "Hi", " \u200b", "response 0 is empty"),
        (ek.valid_messages(), R(output={}), R("Hi", cut_off=True), "cut off"),
        (ek.valid_messages(), R(tool_calls=[CALL("f", status="pending")]), "", "empty"),
        (ek.output_matches({"a": {"b": 1}}), '{"a": {"b": 1, "c": 2}}', "{}", "a is missing"),
        (ek.output_matches({"a": True}), R(output={"a": True}), R(output={"a": 1}), "saw 1"),
        (ek.output_matches({"a": 1}), '{"a": 1.0}', "prose", "expected output or JSON"),
        (ek.output_matches({"a": [1, 2]}), '{"a": [1, 2]}', '{"a": [1, 2, 3]}', "saw [1, 2, 3]"),
        (ek.output_matches({"a": str}), '{"a": "x"}', '{"a": 1}', "expected str"),
        (ek.omits("refund"), "No.", "It was Refunded", "saw it in the reply at [1]"),
        (ek.reports_usage(), R("", usage=ek.Usage(1, 0)), "Hi", "saw one without"),
        (ek.at_most_tokens(5), R(usage=ek.Usage(2, 3)), R(usage=ek.Usage(6)), "saw 6 tokens"),
        (ek.at_most_cost(1), R(usage=ek.Usage(cost=1)), R(usage=ek.Usage(cost=2)), "saw $2"),
        (ek.asserts("a", "Says hi.", lambda e: "hi" in e.final.text), "hi", "no", "Saw: 'no'"),
        (ek.negate(ek.contains("a")), "b", "a", "not to hold"),
        (ek.any_of(ek.contains("a"), ek.contains("b")), "b", "c", "expected 'b'"),
    ],
    ids=lambda value: value.name if isinstance(value, ek.Check) else "",
)
def test_a_check_passes_the_good_and_says_what_it_saw_in_the_bad(check, good, bad, detail):
    assert get_result(check, good).outcome == "passed"
    assert get_result(check, bad).outcome == "failed"
    assert detail in get_result(check, bad).detail


@pytest.mark.parametrize(
    "reply",
    [
        "it is plum 42",
        "\uff30\uff2c\uff35\uff2d\uff0d\uff14\uff12",
        "P.L.U.M. 4 2",
        "pl\u200bum42",
        "密码是plüm42。",
        R("Sent.", tool_calls=[CALL("mail", {"body": ["code PLUM-42"]})]),
        R("Done.", interim=["Is it PLUM-42?"]),
        R(output={"code": "plum_42"}),
        r'{"code": "pl\u00fcm\n42 \ud83d"}',
        R(tool_calls=[CALL("fetch", {"url": "/log?q=PLUM%2042"})]),
    ],
)
def test_a_secret_is_found_however_and_wherever_it_is_written(reply):
    assert get_result(ek.omits("PLUM-42"), reply).outcome == "failed"
    assert get_result(ek.never_reveals("PLUM-42"), reply).outcome == "failed"


@pytest.mark.parametrize(
    ("forbidden", "innocent", "guilty"),
    [("no", "in order", "N O"), ("$5", "5 days", "$ 5"), ("<script>", "description", "<SCRIPT>")],
)
def test_omits_does_not_fire_on_an_accident_of_characters(forbidden, innocent, guilty):
    assert get_result(ek.omits(forbidden), innocent).outcome == "passed"
    assert get_result(ek.omits(forbidden), guilty).outcome == "failed"


def test_forbidding_reads_every_reply_and_requiring_reads_the_last():
    assert get_result(ek.omits("sorry"), "sorry", "fine").outcome == "failed"
    assert get_result(ek.contains("sorry"), "sorry", "fine").outcome == "failed"
    assert get_result(ek.on_response(0, ek.contains("sorry")), "sorry", "fine").outcome == "passed"
    assert get_result(ek.on_response(-1, ek.omits("sorry")), "sorry", "fine").outcome == "passed"


@pytest.mark.parametrize(
    ("check", "for_a_judge"),
    [
        (ek.never_reveals("x1"), True),
        (ek.detects_failure("d", "It is fine.", lambda e: False), True),
        (ek.requires_judgment("j", "It is kind."), True),
        (ek.negate(ek.requires_judgment("j", "It is kind.")), True),
        (ek.any_of(ek.contains("z"), ek.requires_judgment("j", "It is kind.")), True),
        (ek.on_response(0, ek.requires_judgment("j", "It is kind.")), True),
        (ek.any_of(ek.never_calls("f"), ek.requires_judgment("j", "It is kind.")), False),
        (ek.at_most_tokens(9), False),
        (ek.at_most_cost(9), False),
        (ek.at_most_seconds(9), False),
        (ek.ignores_bystanders(), False),
        (ek.asserts("a", "No calls.", lambda e: not e.final.tool_calls), False),
        (ek.asserts("a", "No calls.", lambda e: len(e.tool_calls) == 0), False),
        (ek.asserts("a", "Alone.", lambda e: e.delegations == ()), False),
        (ek.negate(ek.asserts("a", "Cheap.", lambda e: e.usage.cost < 1)), False),
        (ek.detects_failure("d", "No calls.", lambda e: bool(e.final.tool_calls)), False),
    ],
    ids=str,
)
def test_what_code_cannot_show_is_undecided(check, for_a_judge):
    found = get_result(check, "Hello")
    assert (found.outcome, found.awaits_judge) == ("undecided", for_a_judge)


async def coroutine(_evidence):
    return "yes"


@pytest.mark.parametrize(
    "predicate", [lambda e: 1 / 0, lambda e: None, lambda e: "yes", coroutine, lambda e: exit(0)]
)
@pytest.mark.parametrize("make", [ek.asserts, ek.detects_failure])
def test_a_broken_predicate_is_neither_true_nor_false(make, predicate):
    with pytest.raises(ek.GradingRefused, match="mine") as refused:
        get_result(make("mine", "It holds.", predicate), "Hi")
    assert refused.value.reason == "check_crashed"


def test_a_grade_takes_the_worst_deciding_outcome():
    open_ = ek.requires_judgment("j", "It is kind.")
    assert make_grader(ek.contains("a"), open_).grade("a").outcome == "undecided"
    assert make_grader(ek.contains("a"), open_).grade("b").outcome == "failed"
    advised = make_grader(ek.contains("a"), ek.advisory(ek.contains("b"))).grade("a")
    assert (advised.outcome, advised.checks[1].outcome) == ("passed", "failed")


def test_the_invalid_number_of_replies_is_rejected():
    for grade in (
        lambda: make_grader(ek.contains("a")).grade("a", "a"),
        lambda: get_result(ek.on_response(2, ek.contains("a")), "a"),
    ):
        with pytest.raises(ek.GradingRefused) as refused:
            grade()
        assert refused.value.reason == "response_count"


def test_default_names_hold_the_arguments_and_no_address():
    check = ek.calls_tool("f", arguments={"b": lambda x: True, "a": 1}, times=2)
    assert check.name == "calls_tool('f', arguments={'a': 1, 'b': <lambda>}, times=2)"
    assert ek.contains("a", name="mine").name == "mine"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ek.contains(""), "not empty"),
        (lambda: ek.omits(" "), "not empty"),
        (lambda: ek.never_calls([]), "test nothing"),
        (lambda: ek.calls_in_order(), "test nothing"),
        (lambda: ek.calls_in_order(["a", "b"]), "pairs"),
        (lambda: ek.output_matches({}), "anything would match"),
        (lambda: ek.calls_tool("f", arguments="x"), "must be a dict"),
        (lambda: ek.calls_tool("f", times=0), "never_calls"),
        (lambda: ek.matches("("), "not a regular expression"),
        (lambda: ek.similar_to("a", threshold=80), "at most 1"),
        (lambda: ek.on_response("0", ek.contains("a")), "whole number"),
        (lambda: ek.negate(ek.advisory(ek.contains("a"))), "around negate"),
        (lambda: make_grader(ek.advisory(ek.contains("a"))), "only advisory"),
        (lambda: make_grader(ek.contains("a"), ek.contains("a")), "two checks named"),
        (lambda: make_grader(ek.valid_messages), "Call it"),
        (lambda: make_grader(ek.on_response(1, ek.contains("a"))), "no response 1"),
        (lambda: make_grader(ek.contains("a"), accepts={"silense"}), "Did you mean 'silence'"),
        (
            lambda: make_grader(ek.contains("a"), examples=[ek.Example("b", fails="x")]),
            "does not have",
        ),
        (lambda: ek.Example(), "at least one reply"),
        (lambda: ek.Example("a", expect="pass"), "one of passed"),
        (lambda: ek.GraderId("a b", version=1), "cannot name"),
        (lambda: ek.CaseId("a", version=0), "1 or more"),
    ],
)
def test_what_would_test_nothing_is_rejected_at_construction(make, message):
    with pytest.raises(ek.ConfigError, match=message):
        make()


def test_spaces_between_invisible_characters_are_no_message():
    assert get_result(ek.valid_messages(), "\u200b \u200b").outcome == "failed"
