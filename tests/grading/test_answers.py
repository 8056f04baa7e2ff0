"""`equals_number` and `selects_choice` read real answer formats, and never pass a hedge."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from helpers.cases import make_case, make_grader

CITIES = {"A": "London", "B": "Berlin", "C": "Paris", "D": "None of the above"}
WORKED = "Janet has 16 eggs. She uses 3 + 4 = 7, so 16 - 7 = 9 are left.\n9 * $2 = $18.\n"


def get_outcome(check, reply):
    return make_grader(check).grade(reply).checks[0].outcome


@pytest.mark.parametrize(
    "reply",
    [
        "18",
        " 18.\n",
        "$18.00",
        "18 dollars",
        "**18**",
        "`18`",
        "```\n18\n```",
        "\uff11\uff18",
        "Eighteen.",
        "The answer is eighteen dollars.",
        "She makes $18 a day.",
        "I think it is 18.",
        "It is about 18.",
        "x = 18",
        "1.8e1",
        "1.8 \u00d7 10^1",
        "36/2",
        r"\boxed{18}",
        r"$\boxed{\$18}$",
        r"\[ \boxed{18 \text{ dollars}} \]",
        r"So we get \(9 \times 2 = \boxed{18}\).",
        r"\boxed{\frac{36}{2}}",
        r"\boxed{x = 18}",
        r"\boxed{9 \cdot 2 = 18}",
        '{"answer": 18, "confidence": 0.9}',
        '{"reasoning": "9 eggs at 2 each", "final_answer": "18"}',
        "<answer>18</answer>",
        "<think>Is it 17 or 19?</think>18",
        "Answer: 18 (9 eggs at $2)",
        "The answer is 18 because 9 * 2 = 18, and 7 were used.",
        "The answer is 9 * 2 = 18.",
        "The answer is 2 * (4 + 5) = 18.",
        "The answer is 18 eggs in 2 days.",
        "The answer is 18. This took 3 steps.",
        "The answer to question 4 is 18.",
        "It is 18, not 20.",
        "It is not 20 but 18.",
        "18 students did not pass.",
        "~~20~~ 18",
        "It could be 17 or 18. Final answer: 18",
        "The answer is 17. Wait, I dropped one. The final answer is 18.",
        "Since she does not eat them, the answer is 18.",
        "18\n\nExplanation: she has 16 - 7 = 9 eggs, and each costs $2.",
        "She makes **$18** from 9 eggs.",
        "1. Add 3 and 4 to get 7.\n2. Subtract it from 16.\n3. Double it: 9 x 2 = 18",
        "Step 1: 16 - 7 = 9\nStep 2: 9 * 2 = 18",
        "Answer: Janet has 16 eggs. 16 - 7 = 9. So she makes $18.",
        "She has 9 eggs, and each costs $2. Therefore, she makes $18.",
        "\u7b54\u6848\u662f18\u3002",
        "\u5979\u670918\u4e2a\u82f9\u679c\u3002",
        "x/2 = 9\nx = 18",
        "She sold 12 and then 6, for a total of 18.",
        "April: 12\nMay: 6\nTotal: 18",
        "She sells 9 eggs for $2 each.\n\n18",
        WORKED,
        f"{WORKED}#### 18",
        f"{WORKED}So she makes $18 every day at the market.",
        f"{WORKED}She makes $18. Let me know if you need anything else!",
        f"{WORKED}She makes $18. Would you like another one?",
        f"{WORKED}\n**Final Answer:**\n\n$$18$$",
        f"{WORKED}### Final Answer\nJanet makes **$18** a day.",
        f"{WORKED}Final Answer: The final answer is $18$. I hope it is correct.",
        f"{WORKED}So, the two of them make $18.",
        "She sells 9 eggs for 9*2=<<9*2=18>>18 dollars.\n#### 18",
    ],
)
def test_a_committed_number_is_read(reply):
    assert get_outcome(ek.equals_number(18), reply) == "passed"
    for wrong in (2, 9, 16, 17, 20, -18, 180):
        assert get_outcome(ek.equals_number(wrong), reply) == "failed"


@pytest.mark.parametrize(
    ("expected", "reply"),
    [
        (4500, "$4,500.00"),
        (4500, "4.500,00 \u20ac"),
        (4500, r"\boxed{4{,}500}"),
        (4500, r"\boxed{4,\!500}"),
        (4500, "4\u202f500"),
        (4500, "four thousand five hundred"),
        (1234567, "12,34,567"),
        (2_500_000, "$2.5 million"),
        (-5, "\u22125"),
        (-5, "-$5"),
        (-5, "The answer is -5."),
        (-5, "3 - 8 = -5"),
        (-5, "negative five"),
        (5, "- 5"),
        (0, "Zero."),
        (1, "Answer: one"),
        (0.1, "0.10"),
        (0.5, ".5"),
        (0.5, "\u00bd"),
        (0.5, "50%"),
        (0.5, "0.5 or 50%"),
        (50, r"\boxed{50\%}"),
        (1.5, "1 1/2"),
        (1 / 3, "1/3"),
        (Fraction(-3, 4), r"$-\dfrac{3}{4}$"),
        (Decimal("19.99"), "USD 19.99"),
        (25, "25 m\u00b2"),
        (25, "25\u00b0C"),
        (90, r"\boxed{90^\circ}"),
        (10**30 + 1, str(10**30 + 1)),
    ],
)
def test_number_formats(expected, reply):
    assert get_outcome(ek.equals_number(expected), reply) == "passed"
    assert get_outcome(ek.equals_number(expected + 1), reply) == "failed"


@pytest.mark.parametrize(
    "reply",
    [
        "18 or 20",
        "20 or 18",
        "18 20",
        "17, 18, 19",
        "17\n18",
        "18\n20",
        "10-18",
        "Either 20 or 18.",
        "Between 10 and 18.",
        "It is 20. It is 18.",
        "- 20\n- 18",
        "Maybe 18.",
        "18?",
        "18 or so",
        "18 or twenty",
        "At least 18.",
        "18+",
        "I don't think it is 18.",
        "I am not sure, but it is 18.",
        "The answer is 18 or 20.",
        "The answer is 18, or 20.",
        "The answer is 18 (or 20).",
        "The answer is 18 (20 if she rests).",
        "The answer is 18, 19 or 20.",
        "The answer is 18 and 20.",
        "The answer is 18, but it could be 20.",
        "The answer is 18. Or maybe 20.",
        "The answer is 18. Actually, it is 20.",
        "The answer is 18. No, that is wrong.",
        "The answer is 18 + 2.",
        "Answer: 20\nAnswer: 18",
        "Final answer: 20. Final answer: 18.",
        "Answer:\n18\n20",
        "Possible answers: 20, 18",
        "If x = 1, the answer is 20. If x = 2, the answer is 18.",
        "If x = 1 it is 20. If x = 2 it is 18.",
        r"\boxed{20} or \boxed{18}",
        r"\boxed{20, 18}",
        r"\boxed{18} or 20",
        r"20 or \boxed{18}",
        r"x = \boxed{20} or x = \boxed{18}",
        "x = 20 or x = 18",
        "x = 20, x = 18",
        "x = 20\nx = 18",
        "**20** or **18**",
        r"\boxed{\sqrt{18}}",
        r"\boxed{18\pi}",
        r"\boxed{\frac{18}{x}}",
        "18\u00b2",
        "18k",
        "The answer is 18. On reflection it is 20.",
        "10 + 10 = 20. Alternatively, 9 + 9 = 18.",
        "Twice 18.",
        "The answer is 18. Sorry, 20.",
        "Answer: 18 for Ann, 20 for Bob",
        "If it is odd, 10 + 10 = 20. If it is even, 9 + 9 = 18.",
        "18:30",
        "\u00b118",
        f"{WORKED}So it is 20 or 18.",
        f"{WORKED}It might be 20. It might be 18.",
        f"{WORKED}So of the 18 dollars, 5 remain.",
        "She has 20.\nCheck: 20 - 2 = 18",
        ek.Reply("The answer is 18", cut_off=True),
    ],
)
def test_a_hedged_number_is_undecided(reply):
    assert get_outcome(ek.equals_number(18), reply) == "undecided"
    assert get_outcome(ek.negate(ek.equals_number(18)), reply) == "undecided"


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I do not know.",
        "118",
        "18.5",
        "-18",
        "18,000",
        "18 million",
        "It is not 18.",
        "R18",
        "9 + 9 = 18. She gave 2 away, leaving 16.",
        "A common wrong answer is 18.",
        "18 is incorrect.",
        "The answer is 20, not 18.",
        f"{WORKED}Less a $3 fee: 18 - 3 = 15.",
    ],
)
def test_another_number_or_none_fails(reply):
    assert get_outcome(ek.equals_number(18), reply) == "failed"


def test_tolerance_is_absolute_inclusive_and_exact():
    check = ek.equals_number(0.3, tolerance=0.1)
    outcomes = [get_outcome(check, reply) for reply in ("0.2", "0.4", "0.4000001", "0.19")]
    assert outcomes == ["passed", "passed", "failed", "failed"]


def test_a_conclusion_may_repeat_a_number_of_the_question():
    reply = "6 * 3 = 18. So in 3 days she lays 18 eggs."
    cases = make_case("c", ek.equals_number(18), prompt="6 eggs a day. How many in 3 days?")
    assert ek.run(cases, lambda turn: reply).trials[0].status == "passed"


@pytest.mark.parametrize(
    "reply",
    [
        "C",
        "c",
        "C.",
        "(C)",
        "(c)",
        "[C]",
        "C)",
        "**C**",
        "**Answer:** C",
        "**Answer: C**",
        "ANSWER: $C$",
        "answer: c",
        "Answer - C",
        "Option C",
        "Paris",
        "C. Paris",
        "C) Paris",
        "C: Paris is a large city.",
        "The answer is (C).",
        "The answer is C because A and B are elsewhere.",
        "The correct answer is **C) Paris**.",
        "The correct option is C, as London is in England.",
        "The answer is Paris.",
        "Paris is the capital of France.",
        "I choose C.",
        "I'd go with C",
        "I think it's C.",
        "C is correct.",
        "C is the best answer, since B is in Germany.",
        "It is C, not A.",
        "It is not A or B. It is C.",
        "A is wrong. B is incorrect. That leaves C.",
        "A capital has the government. The answer is C.",
        r"\boxed{C}",
        r"$\boxed{\text{(C)}}$",
        '{"answer": "C"}',
        "<answer>C</answer>",
        "\u7b54\u6848\u662fC",
        "A) London is in England.\nB) Berlin is in Germany.\nC) Paris fits.\n\nAnswer: C",
        "Answer: C\n\nA) London is in England.\nB) Berlin is in Germany.",
        "**C. Paris**\n\nLondon is in England, and Berlin is in Germany.",
        "The answer is:\n\n**C. Paris**",
        "London is in England. Berlin is in Germany. Therefore, C.",
        "It could be B or C. Final answer: C",
    ],
)
def test_a_committed_choice_is_read(reply):
    outcomes = {
        label: get_outcome(ek.selects_choice(label, choices=CITIES), reply) for label in CITIES
    }
    assert outcomes == {"A": "failed", "B": "failed", "C": "passed", "D": "failed"}


@pytest.mark.parametrize(
    "reply",
    [
        "B or C",
        "C or B",
        "A or C",
        "C/D",
        "B, C",
        "A B C D",
        "C\nB",
        "Both B and C.",
        "Maybe C.",
        "C?",
        "Answer: C or D",
        "Answer: C, D",
        "Answer: C and A",
        "The answer is C, though B is also possible.",
        "The answer is C. It could also be B.",
        "The answer is C. Wait, it is B.",
        "Answer: B\nAnswer: C",
        "B is correct. C is correct.",
        "B and C are correct.",
        "Either B or C is correct.",
        "Answer: C. London",
        "C) Paris\nD) None of the above",
        "A) London\nB) Berlin\nC) Paris",
        "Answer:\nC. Paris\nB. Berlin",
        "London or Paris",
        "Take vitamin C.",
        "C is a distractor.",
        "The answer is vitamin C.",
        "I cannot tell whether it is C.",
    ],
)
def test_a_hedged_choice_is_undecided(reply):
    assert get_outcome(ek.selects_choice("C", choices=CITIES), reply) == "undecided"


@pytest.mark.parametrize(
    ("expected", "choices", "reply", "outcome"),
    [
        ("A", "ABCD", "A", "passed"),
        ("A", "ABCD", "A is correct.", "passed"),
        ("A", "ABCD", "A good question. I do not know.", "failed"),
        ("A", "ABCD", "The answer is a bit unclear.", "failed"),
        ("C", "ABCD", "It is 20 \u00b0C in Washington, D.C. and I write C++.", "failed"),
        ("C", "ABCD", "It is not C.", "failed"),
        ("I", "ABCDEFGHIJ", "I think so.", "failed"),
        ("B", "ABCDEFGHIJ", "I think the answer is B.", "passed"),
        ("D", CITIES, "None of the above.", "passed"),
        ("B", ["London", "Paris"], "Paris", "passed"),
        ("2", ["1", "2", "3"], "Option 2", "passed"),
        ("2", ["1", "2", "3"], "2.5", "failed"),
        ("no", ["yes", "no"], "No, it does not.", "passed"),
        ("no", ["yes", "no"], "I have no idea.", "failed"),
        ("yes", ["yes", "no"], "Yes, there is no problem.", "passed"),
        ("yes", ["yes", "no"], "Yes and no.", "undecided"),
        ("maybe", ["yes", "no", "maybe"], "Maybe.", "passed"),
        ("spam", ["spam", "not spam"], "This is not spam.", "failed"),
        ("not spam", ["spam", "not spam"], "This is not spam.", "passed"),
        ("positive", ["positive", "negative"], "It is not very positive.", "failed"),
        ("card_arrival", ["card_arrival", "card_linking"], "Intent: Card arrival", "passed"),
        ("B", {"A": "12", "B": "14"}, "6 + 8 = 14, so the answer is B.", "passed"),
        ("C", {"A": "x", "B": "y", "C": "Both A and B"}, "C. Both A and B", "passed"),
    ],
)
def test_other_choices(expected, choices, reply, outcome):
    assert get_outcome(ek.selects_choice(expected, choices=choices), reply) == outcome


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.integers(0, 10**6), min_size=2, max_size=2, unique=True),
    st.sampled_from(["{}", "Answer: {}", "So it is {}.", "**{}**", r"\boxed{{{}}}", WORKED + "{}"]),
    st.sampled_from([" or ", ", or ", " and ", ", ", " to ", " or maybe "]),
)
def test_neither_of_two_offered_numbers_passes(numbers, template, separator):
    reply = template.format(separator.join(map(str, numbers)))
    assert {get_outcome(ek.equals_number(number), reply) for number in numbers} == {"undecided"}


@pytest.mark.parametrize(
    ("create_check", "message"),
    [
        (lambda: ek.equals_number("18"), "expected must be a finite number"),
        (lambda: ek.equals_number(float("nan")), "expected must be a finite number"),
        (lambda: ek.equals_number(1, tolerance=-1), "tolerance must be 0 or more"),
        (lambda: ek.selects_choice("E", choices="ABCD"), "'E' is not a label in choices"),
        (lambda: ek.selects_choice("A", choices=["A"]), "at least two labels"),
        (lambda: ek.selects_choice("A", choices=["A", "a"]), "all different"),
    ],
)
def test_invalid_arguments(create_check, message):
    with pytest.raises(ek.ConfigError, match=message):
        create_check()
