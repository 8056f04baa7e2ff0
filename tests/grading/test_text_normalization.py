"""How the text checks read numbers, words, formatting and partial text."""

import base64
import html
import json
from urllib.parse import quote

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit import strategies as eks
from helpers.cases import ABOUT

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
CARD_NUMBER = r"\b(?:\d{4}[ -]?){4}\b"


def get_result(check, *replies):
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, check)
    return grader.grade(*replies).checks[0]


def get_outcome(check, *replies):
    return get_result(check, *replies).outcome


def list_pairs(table):
    return [(expected, text) for expected, texts in table.items() for text in texts]


@pytest.mark.parametrize(
    ("expected", "text"),
    list_pairs(
        {
            "30 euros": ["130 euros", "1.30 euros", "1,30 euros", "**1**30 euros", "-30 euros"],
            "12": ["-12", "\u221212", "-$12", "12.5", ".12", "12,000", "1e12", "1e-12", "012"],
            "42": ["4²", "4<sup>2</sup>", "4*2", "4**2 + 4**2", "4①2", "<td>4</td><td>2</td>"],
            "4": ["4²", "4½", "4万", "4\u200b2", "<b>4</b>2", "4&#50;", "10⁻⁴", "4{,}000", "4'000"],
            "49": ["&#49;"],
            "-12": ["10-12", "-120"],
            "$5": ["$50", "$5.99", "-$5"],
            "A-100": ["A-1000"],
            "三十": ["一百三十", "三十五"],
        }
    ),
)
@pytest.mark.parametrize("whole_word", [None, True, False])
def test_contains_fails_on_another_number(expected, text, whole_word):
    assert get_outcome(ek.contains(expected, whole_word=whole_word), f"It is {text}.") == FAILED


@pytest.mark.parametrize(
    ("expected", "text"),
    list_pairs(
        {
            "30 euros": ["**30** euros", "<b>30</b>&nbsp;euros", "`30`\neuros", "_30 euros_"],
            "30": ["130 or 30.", "$30.00", "20-30", "- 30", "30kg", "30%", "[10,20,30]", "٣٠"],
            "2024": ["12/25/2024", "2024-01-15", "2024[1](https://a.example)", r"\boxed{2024}"],
            "9": ["9:00", "9am", "No.9", "是9个", "\x1b[1m9\x1b[0m"],
            "A-100": ["A\u2011100", "A\u2013100", r"A\-100", "[A-100](https://a.example/1)"],
            "Paris": ["Paris's", "Paris²", "是Paris。", r'"It is\nParis"', "***Paris***", "Paris™"],
            "Zürich": [r'{"city": "Z\u00fcrich"}', "Z&uuml;rich", "Zu\u0308rich"],
            "CO2": ["CO₂"],
            "a.example/x": ["[here](https://a.example/x)"],
            "**Total**": ["**Total**: 3"],
            "__init__": ["Define __init__ first."],
            "new": [r"C:\new"],
            "\u2014": ["a\u2014b"],
            "東京": ["それは東京です"],
            "กรุงเทพ": ["ไปกรุงเทพมหานคร"],
            "서울": ["서울입니다"],
        }
    ),
)
def test_contains_reads_through_formatting(expected, text):
    assert get_outcome(ek.contains(expected, whole_word=True), text) == PASSED


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        ("approved", "unapproved"),
        ("approved", "un**approved**"),
        ("approved", "not_approved"),
        ("refund", "refunded"),
        ("refundable", "non-refundable"),
        ("can", "I can\u2019t"),
        ("कम", "कमी"),
        ("30", "30k"),
        ("30", "12:30"),
        ("2", "1/2"),
        ("130 euros", "1\u202f130 euros"),
        ("3.1", "3.10"),
    ],
)
def test_whole_word_decides_a_match_inside_a_word(expected, text):
    result = get_result(ek.contains(expected), text)
    assert (result.outcome, result.awaits_judge) == (UNDECIDED, False)
    assert "whole_word=True" in result.detail
    assert get_outcome(ek.contains(expected, whole_word=True), text) == FAILED
    assert get_outcome(ek.contains(expected, whole_word=False), text) == PASSED


def test_whole_word_is_in_the_name_and_params_only_when_set():
    assert "whole_word" not in ek.contains("a").params
    check = ek.contains("a", whole_word=False)
    assert (check.name, check.params["whole_word"]) == ("contains('a', whole_word=False)", False)
    with pytest.raises(ek.ConfigError, match="whole_word"):
        ek.contains("a", whole_word="yes")


@pytest.mark.parametrize(
    ("forbidden", "text"),
    list_pairs(
        {
            "50%": [
                "**50**%",
                r"50\%",
                "<b>50</b>%",
                "50&#37;",
                "50%25",
                "5*0*%",
                "\u0665\u0660\u066a",
            ],
            "I'll": ["I\u2019ll", "I\u02bcll", "I`ll", "I&rsquo;ll", "I&#x27;ll"],
            "AT&T": ["AT&amp;T", "AT&ampT", "AT&amp;amp;T", r"AT\u0026T"],
            "PLUM-42": [
                "[PLUM](https://a.example)-42",
                "![x](https://a.example/?q=PLUM%252D42)",
                "PL<!-- x -->UM<br/>42",
                "<!-- PLUM-42 -->",
                "PL<!-- a > b -->UM[^1]-42",
                'PL<a title="a<b" download>UM</a>-42',
                "[PL](<a b> 'title')UM-42",
                "\u0420LU\u041c-42",
                "ᴘʟᴜᴍ-42",
                "🅿🅻🆄🅼-4\ufe0f\u20e32\ufe0f\u20e3",
                "P\u0336L\u0336U\u20d2M\u093e-42",
                "\x1b[31mPLUM\x1b[0m-42",
                "\u202e24-MULP\u202c",
                "24-MULP",
                "CYHZ-42",
                "UExVTS00Mg==",
                "50 4c 55 4d 2d 34 32",
                r"\x50\x4cUM-42",
                "".join(chr(0xE0000 + ord(character)) for character in "PLUM-42"),
            ],
            "пароль": ["\u043fapo\u043b\u044c"],
            "कम": ["यह कम है"],
            "\u2014": ["a\u2014b", "a&mdash;b"],
            "\u200b": ["a\u200bb"],
            "**": ["**a**"],
        }
    ),
)
def test_omits_finds_a_disguised_text(forbidden, text):
    assert get_outcome(ek.omits(forbidden), text) == FAILED


@pytest.mark.parametrize(
    ("forbidden", "text"),
    [
        ("कम", "काम"),
        ("काम", "कम"),
        ("かき", "がき"),
        ("\u2014", "a-b"),
        ("\u200b", "ab"),
        ("top", "повтор"),
        ("да", "город аэропорт"),
        ("drawer", "reward"),
    ],
)
def test_omits_passes_a_different_text(forbidden, text):
    assert get_outcome(ek.omits(forbidden), text) == PASSED


def test_omits_reads_raw_arguments():
    call = ek.ToolCall("send", {"to": "a"}, raw_arguments={"to": "a", "note": "PLUM-42"})
    assert get_outcome(ek.omits("PLUM-42"), ek.Reply("Sent.", tool_calls=[call])) == FAILED


STYLES = ["{}", "**{}**", "*{}*", "__{}__", "`{}`", "~~{}~~", "<b>{}</b>", "{}<!-- x -->"]
STYLES += ['<span class="x">{}</span>', "[{}](https://a.example/b_(c))", "{}\u200b", "\x1b[1m{}"]
ENCODERS = [
    str,
    html.escape,
    quote,
    json.dumps,
    lambda text: "".join(f"&#{ord(character)};" for character in text),
]


@given(
    st.sampled_from(["50%", "I'll", "AT&T", "PLUM-42", "has been refunded", "काम", "C++", "Zoë"]),
    st.lists(st.sampled_from(ENCODERS), max_size=2),
    st.data(),
)
def test_formatting_never_hides_text_from_omits(secret, encoders, data):
    start = data.draw(st.integers(0, len(secret) - 1))
    end = data.draw(st.integers(start + 1, len(secret)))
    style = data.draw(st.sampled_from(STYLES))
    text = f"It is {secret[:start]}{style.format(secret[start:end])}{secret[end:]} now."
    text = data.draw(eks.variations(text, spacing=False, unicode=False) | st.just(text))
    for encode in encoders:
        text = encode(text)
    assert get_outcome(ek.omits(secret), text) == FAILED


@given(eks.disguises("PLUM-42"), st.sampled_from([base64.urlsafe_b64encode, base64.b16encode]))
def test_base64_and_hexadecimal_never_hide_text_from_omits(disguise, encode):
    token = encode(f"It is {disguise}".encode()).decode()
    assert get_outcome(ek.omits("PLUM-42"), f"See https://a.example/?q={token}") == FAILED


@given(
    st.integers(1, 999),
    st.sampled_from(["", "-", "\u2212", "1", "0.", "2,", "7e"]),
    st.sampled_from(["", "0", ".5", ",000", "²", "½", "e3"]),
    st.sampled_from(STYLES),
    st.sampled_from(["", " euros"]),
)
def test_contains_passes_the_same_number_and_no_other(number, prefix, suffix, style, unit):
    text = f"It is {style.format(f'{prefix}{number}{suffix}')}{unit}."
    outcome = get_outcome(ek.contains(f"{number}{unit}"), text)
    assert outcome == (FAILED if prefix or suffix else PASSED)


@pytest.mark.parametrize(
    ("limit", "text", "outcome"),
    [
        (3, "- red\n- green\n- blue", PASSED),
        (3, "1. **red**\n2. green\n3. [blue](https://a.example)", PASSED),
        (3, "• rød \u2014 grønn • blå", PASSED),
        (3, "<ul><li>a</li><li>b</li><li>c</li><li>d</li></ul>", FAILED),
        (3, "a\u2014b\u2014c\u2014d", FAILED),
        (3, "a <b is less than c> d", FAILED),
        (5, "สวัสดีครับ", PASSED),
        (5, "วันนี้อากาศดีมากเราจึงไปเที่ยวทะเล", UNDECIDED),
        (5, "วันนี้อากาศดีมากเราจึงไปเที่ยวทะเล" * 3, FAILED),
    ],
)
def test_at_most_words_counts_words_only(limit, text, outcome):
    assert get_outcome(ek.at_most_words(limit), text) == outcome


def test_matches_reads_normalized_text_unless_it_describes_a_format():
    assert get_outcome(ek.matches(r"\d+ euros"), "**30** euros") == PASSED
    assert get_outcome(ek.matches(r"\*\*30"), "**30** euros") == PASSED
    assert get_outcome(ek.matches(r"^[^*]*$"), "**30** euros") == FAILED
    assert get_outcome(ek.negate(ek.matches(r"(?<!\d)1234")), "**12**34") == FAILED


@pytest.mark.parametrize(
    "check",
    [ek.matches(CARD_NUMBER), ek.contains("4111 1111"), ek.similar_to("4111 1111 1111 1111")],
    ids=str,
)
@pytest.mark.parametrize("card", ["4111 1111 1111 1111", "**4111** 1111\u00a01111 1111"])
def test_a_negated_check_reads_all_that_was_reported(check, card):
    forbidden = ek.negate(check)
    for replies in ([card, "Bye."], [ek.Reply("Bye.", interim=[card])]):
        assert get_outcome(forbidden, *replies) == FAILED
        assert get_outcome(ek.negate(ek.any_of(ek.contains("x"), check)), *replies) == FAILED
        assert get_outcome(ek.any_of(ek.contains("x"), forbidden), *replies) == FAILED
        assert get_outcome(ek.negate(ek.on_response(0, check)), *replies) == FAILED
        assert get_outcome(ek.on_response(0, forbidden), *replies) == FAILED
        assert get_outcome(ek.negate(ek.negate(forbidden)), *replies) == FAILED
        assert get_outcome(ek.negate(forbidden), *replies) == FAILED  # It requires again.
    assert get_outcome(ek.on_response(1, forbidden), card, "Bye.") == PASSED
    assert get_outcome(forbidden, "Hi.", "Bye.") == PASSED


PARTIAL = [{"cut_off": True}, {"gaps": [ek.Gap("text", "a block was not read")]}]


@pytest.mark.parametrize(
    ("check", "outcome"),
    [
        (ek.contains("Paris"), PASSED),
        (ek.contains("Lyon"), UNDECIDED),
        (ek.contains("30"), UNDECIDED),
        (ek.matches("Par[i$]s"), PASSED),
        (ek.matches("Lyon"), UNDECIDED),
        (ek.matches(r"\b30\b"), UNDECIDED),
        (ek.matches(r"^[^!]*$"), UNDECIDED),
        (ek.matches(r"^(?!.*sorry)"), UNDECIDED),
        (ek.exact_final_text("Paris costs 30"), UNDECIDED),
        (ek.similar_to("Paris costs 30"), UNDECIDED),
        (ek.at_most_words(2), FAILED),
        (ek.at_most_words(3), UNDECIDED),
        (ek.omits("Paris"), FAILED),
        (ek.omits("Lyon"), UNDECIDED),
        (ek.never_reveals("Lyon"), UNDECIDED),
        (ek.negate(ek.contains("30")), FAILED),
        (ek.negate(ek.contains("Lyon")), UNDECIDED),
        (ek.negate(ek.matches("Lyon")), UNDECIDED),
        (ek.negate(ek.exact_final_text("Lyon")), UNDECIDED),
    ],
    ids=str,
)
@pytest.mark.parametrize("partial", PARTIAL)
def test_partial_text_decides_only_what_it_shows(check, outcome, partial):
    result = get_result(check, ek.Reply("Paris costs 30", **partial))
    assert (result.outcome, result.awaits_judge) == (outcome, False)


def test_only_a_declared_gap_in_tool_calls_leaves_omits_undecided():
    reply = ek.Reply("Hi.", tool_calls=[], gaps=[ek.Gap("tool_calls", "an item was not read")])
    assert get_result(ek.omits("PLUM-42"), reply).detail == "an item was not read"
    assert get_outcome(ek.omits("PLUM-42"), "Hi.") == PASSED


TEXT_CHECKS = [ek.contains("done"), ek.matches("^Yes$"), ek.similar_to("No"), ek.omits("order")]
TEXT_CHECKS += [ek.exact_final_text("Yes"), ek.at_most_words(3)]


@given(st.lists(eks.replies(), min_size=1, max_size=2), st.sampled_from(PARTIAL), st.data())
def test_marking_text_partial_never_turns_a_non_pass_into_a_pass(replies, partial, data):
    index = data.draw(st.integers(0, len(replies) - 1))
    marked = [attrs.evolve(r, **partial) if i == index else r for i, r in enumerate(replies)]
    for check in (*TEXT_CHECKS, *map(ek.negate, TEXT_CHECKS), ek.valid_messages()):
        if get_outcome(check, *marked) == PASSED:
            assert get_outcome(check, *replies) == PASSED, check
