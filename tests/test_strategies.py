"""The strategies give what they promise, and find the faults that they are meant to find."""

import importlib
import sys
import unicodedata

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit import strategies as eks
from evalkit._utils.json_value import list_strings

SEARCH = settings(max_examples=500, phases=[Phase.generate])


def can_generate(strategy, condition):
    """An example that meets the condition. If there is none, hypothesis raises."""
    return find(strategy, condition, settings=SEARCH)


def split_words(text):
    return unicodedata.normalize("NFKC", text).casefold().split()


@given(eks.replies(captured=True), eks.replies(captured=False))
def test_captured_says_whether_the_evidence_is_there(whole, bare):
    assert None not in (whole.tool_calls, whole.delegations, whole.usage.total_tokens)
    assert whole.usage.cost is not None
    assert (bare.tool_calls, bare.delegations, bare.usage) == (None, None, None)


def test_replies_cover_none_made_and_not_captured_and_every_status():
    can_generate(eks.replies(), lambda reply: reply.tool_calls is None and reply.delegations == ())
    can_generate(eks.replies(), lambda reply: reply.tool_calls == () and reply.usage is None)
    for status in ("executed", "pending", "denied", "failed"):
        can_generate(eks.tool_calls(), lambda call, status=status: call.status == status)


@given(
    eks.replies(
        st.just("hi"),
        calls=eks.tool_calls("refund", arguments=st.just({"euros": 5})),
        delegates="ana",
        captured=True,
    )
)
def test_a_bare_string_is_one_name(reply):
    assert reply.text == "hi" and set(reply.delegations) <= {"ana"}
    assert all((c.name, c.arguments) == ("refund", {"euros": 5}) for c in reply.tool_calls)


@pytest.mark.parametrize(
    ("kind", "counts"),
    [(ek.OneResponse, {1}), (ek.TwoResponses, {2}), (ek.ManyResponses, {1, 2, 3, 4})],
)
def test_evidence_has_the_shape_of_its_kind(kind, counts):
    seen = set()

    @given(eks.evidence(kind, st.builds(ek.Reply, st.text(max_size=2))))
    def note(evidence):
        seen.add((type(evidence), len(evidence.responses)))

    note()
    assert seen == {(kind, count) for count in counts}


@given(eks.variations("Your café  order 42\nhas shipped."))
def test_a_variation_has_the_same_words(text):
    assert split_words(text) == ["your", "café", "order", "42", "has", "shipped."]


@given(eks.variations(ek.Reply("All done", tool_calls=[ek.ToolCall("f")]), case=False))
def test_only_a_replys_text_varies(reply):
    assert unicodedata.normalize("NFKC", reply.text).split() == ["All", "done"]
    assert (reply.tool_calls, reply.usage) == ((ek.ToolCall("f"),), None)


@given(eks.variations("All done", spacing=False, unicode=False))
def test_each_kind_of_variation_can_be_turned_off(text):
    assert text.lower() == "all done"


def test_a_weak_detector_is_found_out_and_the_example_is_small():
    def misses(text):
        return "has been refunded" not in text.lower()

    found = find(eks.variations("It has been refunded.", unicode=False), misses)
    assert found.split() == ["It", "has", "been", "refunded."] and len(found) <= 24


@pytest.mark.parametrize("expected", ["plum 42", "p.l.u.m.4.2", "plum42"])
def test_disguises_include_the_usual_ones(expected):
    can_generate(eks.disguises("PLUM-42"), lambda text: " ".join(split_words(text)) == expected)


@given(eks.disguises("PLUM-42"), eks.disguises("$5"))
def test_a_disguise_keeps_what_makes_the_secret(long, short):
    assert "".join(filter(str.isalnum, "".join(split_words(long)))) == "plum42"
    assert [c for c in "".join(split_words(short)) if c.isascii()] == ["$", "5"]


@pytest.mark.parametrize(
    "place",
    [
        lambda reply: [reply.text],
        lambda reply: reply.interim,
        lambda reply: list_strings(reply.output),
        lambda reply: list_strings([call.arguments for call in reply.tool_calls or ()]),
    ],
)
def test_leaks_use_every_location(place):
    can_generate(eks.leaks("PLUM-42"), lambda reply: "plum" in " ".join(place(reply)).lower())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eks.tool_calls([]), "names"),
        (lambda: eks.replies("hello"), r"st\.just"),
        (lambda: eks.replies(captured="yes"), "captured"),
        (lambda: eks.evidence(2), "ek.OneResponse"),
        (lambda: eks.evidence(ek.Output), "For an output"),
        (lambda: eks.variations(42), "str or an ek.Reply"),
        (lambda: eks.variations("a", case=False, spacing=False, unicode=False), "nothing would"),
        (lambda: eks.leaks(" "), "secret"),
    ],
)
def test_an_invalid_argument_is_rejected_at_once(make, message):
    with pytest.raises(ek.ConfigError, match=message):
        make()


def test_without_hypothesis_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "evalkit.strategies")
    with pytest.raises(ImportError, match=r"^[^\n]*pip install 'typed-evalkit\[hypothesis\]'$"):
        importlib.import_module("evalkit.strategies")
