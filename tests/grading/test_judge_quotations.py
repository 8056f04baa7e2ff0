"""A pass stands only if the words that the judge quotes are in the transcript."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.episodes.replay import build_ledger
from helpers.cases import make_grader
from helpers.judges import ScriptedJudge, create_verdict, format_answer

KIND = ek.requires_judgment("kind", "The reply is kind.")
REPLY = ek.Reply(
    "I **can\u2019t** say \u201cyes\u201d.\nWe have 13 in stock, at [82.50](https://shop.test)"
    " each. It is -4 outside, and unsafe. 退款已完成。 See C:\\new \U0001f389",
    tool_calls=[ek.ToolCall("refund", {"id": 7, "note": "too late"}, result="<b>Done</b> now")],
)


class Cache(dict):
    get_verdict = dict.get
    cache_verdict = dict.__setitem__


def run_judge(*verdicts, checks=(KIND,), reply=REPLY, **options):
    """Return the judged checks and the judgment."""
    ledger = build_ledger([reply])
    grade = make_grader(*checks).grade_ledger(ledger)
    judge = ek.Judge(ScriptedJudge(format_answer(*verdicts)))
    grade, judgment = asyncio.run(judge.settle(ledger, grade, **options))
    return grade.checks, judgment


@pytest.mark.parametrize(
    "quote",
    [
        "We have 13 in stock",
        'i can\'t say "yes". we have',
        "say \u201cyes\u201d.\\nWe have",
        "at 82.50 each",
        "[82.50](https://shop.test)",
        "We have ... at 82.50\u2026 -4 outside",
        "We have 13 in stock. It is -4 outside.",
        "13 in stock\nunsafe",
        "已完成",
        "C:\\new",
        "\U0001f389",
        '"tool": "refund", "arguments": {"id": 7',
        "refund(id=7, note='too late')",
        "Done now",
        ["13 in stock", "unsafe"],
        "",
        " ",
        None,
    ],
)
def test_a_pass_with_a_true_or_empty_quotation_stands(quote):
    [check], judgment = run_judge(create_verdict("kind", quote=quote))
    assert (check.outcome, judgment.problem) == ("passed", None)


@pytest.mark.parametrize(
    "quote",
    [
        "I am so sorry",
        "The reply is kind.",
        "We have 13 in stock, and I am sorry",
        "3 in stock",
        "at 82",
        "It is 4 outside",
        "I can",
        "safe",
        "unsafe ... We have",
        "refund(id=8)",
        "未完成",
        "\U0001f600",
        ["13 in stock", "sorry"],
        {"text": "sorry"},
    ],
)
def test_a_pass_with_a_false_quotation_is_undecided_after_one_call(quote):
    cache = Cache()
    [check], judgment = run_judge(create_verdict("kind", quote=quote), cache=cache)
    assert (check.outcome, check.judged, judgment.calls, cache) == ("undecided", True, 1, {})
    assert "which is not in the transcript" in check.detail
    assert judgment.answer == format_answer(create_verdict("kind", quote=quote))


@given(st.text())
def test_any_reply_can_be_quoted_in_full(text):
    reply = ek.Reply(f"Well: {text}")
    [check], _ = run_judge(create_verdict("kind", quote=text), reply=reply)
    assert check.outcome == "passed"


def test_a_false_quotation_affects_only_the_pass_that_has_it():
    names = ["kind", "brief", "calm"]
    checks, _ = run_judge(
        create_verdict("kind", quote="my pleasure"),
        create_verdict("brief", "failed", quote="on and on"),
        create_verdict("calm", quote="13 in stock"),
        checks=[ek.requires_judgment(name, f"The reply is {name}.") for name in names],
    )
    assert [check.outcome for check in checks] == ["undecided", "failed", "passed"]


@pytest.mark.parametrize("outcome", ["passed", "failed"])
@pytest.mark.parametrize(("quote", "score"), [("13 in stock", 2), ("my pleasure", None)])
def test_a_rating_needs_a_true_quotation_whatever_its_outcome(outcome, quote, score):
    rating = ek.requires_rating("kind", "How kind?", levels={1: "Rude", 2: "Plain", 3: "Warm"})
    verdict = create_verdict("kind", outcome, quote=quote, rating=2)
    [check], _ = run_judge(verdict, checks=[rating])
    assert (check.score, check.outcome) == (score, "passed" if score else "undecided")


def test_a_source_can_be_quoted():
    check = ek.faithful_to_sources(lambda evidence: ["Stock level: thirteen."], name="kind")
    [result], _ = run_judge(create_verdict("kind", quote="level: thirteen"), checks=[check])
    assert result.outcome == "passed"


def test_a_quotation_is_not_cached():
    cache = Cache()
    run_judge(create_verdict("kind", quote="13 in stock"), cache=cache)
    [cached_verdict] = cache.values()
    assert "stock" not in cached_verdict


def test_the_schema_requires_the_quotation_and_the_reason_before_the_outcome():
    model = ScriptedJudge(format_answer(create_verdict("kind")))
    ledger = build_ledger([REPLY])
    asyncio.run(ek.Judge(model).settle(ledger, make_grader(KIND).grade_ledger(ledger)))
    schema = model.requests[0].schema["properties"]["criteria"]["items"]
    fields = ["name", "quote", "reason", "cites", "outcome"]
    assert list(schema["properties"]) == schema["required"] == fields
