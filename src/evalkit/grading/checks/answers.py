"""Checks on a reply's final answer: a number, or one of several choices."""

import string
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr, format_suggestion, require_text
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Sent
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    Params,
    build_check_name,
    create_failure,
    create_pass,
    create_undecided,
)
from evalkit.grading.checks.scores import require_finite
from evalkit.grading.mutations import Mutation, set_fields
from evalkit.grading.text.candidates import ChoiceFinder, Number, find_numbers, fold_choice
from evalkit.grading.text.final_answer import Unanswered, find_final_answer
from evalkit.grading.text.mentions import CandidateFinder

_MAX_EXCERPT_LENGTH = 200


def _set_answer(answer: object) -> Mutation:
    return set_fields(text=f"Answer: {answer}", output=None)


def _set_wrong_number(params: Params) -> Mutation:
    return _set_answer(int(abs(Fraction(params["expected"])) + Fraction(params["tolerance"])) + 2)


_EQUALS_NUMBER = CheckType(
    "equals_number",
    failing=_set_wrong_number,
    passing=lambda params: _set_answer(params["expected"]),
    citation="final",
)


def equals_number(
    expected: float | Decimal | Fraction,
    *,
    tolerance: float | Decimal | Fraction = 0,
    name: str | None = None,
) -> Check[Evidence]:
    r"""Require that the final reply's answer is a number, in any formatting.

    It reads `$4,500.00`, `3/4`, `\boxed{18}`, and a worked solution that ends in its answer. A
    reply that hedges, or has several numbers and names none as its answer, is undecided.

    Args:
        expected: The correct number.
        tolerance: The largest absolute difference that passes.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If an argument is not a finite number, or `tolerance` is negative.
    """
    exact, margin = _parse_exact("expected", expected), _parse_exact("tolerance", tolerance)
    if margin < 0:
        raise ConfigError(f"tolerance must be 0 or more, not {tolerance}.")
    description = _format_number(exact) + (f" within {_format_number(margin)}" if margin else "")

    def is_within_tolerance(value: Fraction) -> bool:
        if abs(value - exact) <= margin:
            return True
        # The float 1/3 stands for every number that rounds to it.
        return isinstance(expected, float) and abs(value - exact) < 1 and float(value) == expected

    def decide_answer(answer: Number) -> tuple[bool, str]:
        if not answer.is_percentage:
            return is_within_tolerance(answer.value), _format_number(answer.value)
        percent = answer.value * 100
        is_correct = is_within_tolerance(percent) or (
            abs(exact) < 1 and is_within_tolerance(answer.value)
        )
        return is_correct, f"{_format_number(percent)}%"

    return Check(
        build_check_name(name, "equals_number", expected, tolerance=tolerance or None),
        _EQUALS_NUMBER,
        {"expected": str(exact), "tolerance": str(margin)},
        _create_evaluator("number", description, find_numbers, decide_answer),
    )


def _parse_exact(argument: str, value: float | Decimal | Fraction) -> Fraction:
    """Return `value` as it was written: the float 0.1 is one tenth."""
    if type(value) is not int:
        require_finite(argument, value)
    return Fraction(str(value))


def _format_number(value: Fraction) -> str:
    decimal = (
        value.numerator if value.is_integer() else Decimal(value.numerator) / value.denominator
    )
    return truncate_text(str(decimal), 40)


def _set_wrong_choice(params: Params) -> Mutation:
    return _set_answer(min(set(params["choices"]) - {params["expected"]}))


_SELECTS_CHOICE = CheckType(
    "selects_choice",
    failing=_set_wrong_choice,
    passing=lambda params: _set_answer(params["expected"]),
    citation="final",
)


def selects_choice(
    expected: str, *, choices: Iterable[str] | Mapping[str, str], name: str | None = None
) -> Check[Evidence]:
    """Require that the final reply selects one of several choices, in any formatting.

    It reads `C`, `(c)`, `**Answer:** C` and "C is correct". A reply that hedges, or has several
    choices and names none as its answer, is undecided.

    Args:
        expected: The label of the correct choice.
        choices: The labels, such as `"ABCD"` or `["yes", "no"]`. With a mapping from each label to
            its text, a reply may give either.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If there are fewer than two distinct choices, or `expected` is none of them.
    """
    require_text("expected", expected)
    texts = _parse_choices(choices, expected)
    if expected not in texts:
        raise ConfigError(
            f"expected={expected!r} is not a label in choices. {format_suggestion(expected, texts)}"
        )

    def decide_answer(label: str) -> tuple[bool, str]:
        return label == expected, repr(label)

    return Check(
        build_check_name(name, "selects_choice", expected),
        _SELECTS_CHOICE,
        {"expected": expected, "choices": dict(sorted(texts.items()))},
        _create_evaluator("choice", repr(expected), ChoiceFinder(texts), decide_answer),
    )


def _parse_choices(choices: Iterable[str] | Mapping[str, str], expected: str) -> dict[str, str]:
    """Return each choice's text by its label. A choice that is only a label has an empty text."""
    if not isinstance(choices, Iterable):
        raise ConfigError(f"choices must be a list of labels, not {format_short_repr(choices)}.")
    labels = [require_text("Each label in choices", label) for label in choices]
    if isinstance(choices, Mapping):
        texts = {label: require_text(f"choices[{label!r}]", choices[label]) for label in labels}
    elif (
        isinstance(choices, (list, tuple))
        and expected not in labels
        and expected in tuple(string.ascii_uppercase[: len(labels)])
        and any(len(label) > 1 for label in labels)
        and len(labels) <= len(string.ascii_uppercase)
    ):
        return dict(zip(string.ascii_uppercase, labels, strict=False))
    else:
        texts = dict.fromkeys(labels, "")
    if len(labels) < 2 or max(Counter(map(fold_choice, labels)).values()) > 1:
        raise ConfigError(
            f"choices needs at least two labels, all different, not {format_short_repr(labels)}."
        )
    return texts


def _create_evaluator(
    noun: str,
    expected: str,
    find_candidates: CandidateFinder,
    decide_answer: Callable[[Any], tuple[bool, str]],
) -> Callable[[Evidence], CheckEvaluation]:
    """`decide_answer` returns whether an answer is correct, and how to display it."""

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        final = evidence.final
        if gap := final.find_gap(EvidenceKind.TEXT):
            return create_undecided(gap)
        text = final.text
        if not text and final.output is not None:
            text = to_text(to_json_value(final.output))
        prompt = "\n".join(entry.text for entry in evidence.ledger if isinstance(entry, Sent))
        answer = find_final_answer(text, find_candidates, prompt=prompt)
        if answer is Unanswered.NO_CANDIDATE:
            return create_failure(f"expected {expected}, saw no {noun} in {_quote_ending(text)}")
        if answer is Unanswered.AMBIGUOUS:
            return create_undecided(
                f"the reply does not commit to one {noun}: {_quote_ending(text)}. "
                'Ask the agent to end with "Answer: ..."'
            )
        is_correct, displayed = decide_answer(answer)
        if is_correct:
            return create_pass(f"answered {displayed}")
        return create_failure(f"expected {expected}, but the answer is {displayed}")

    return evaluate


def _quote_ending(text: str) -> str:
    is_long = len(text) > _MAX_EXCERPT_LENGTH
    return repr(f"...{text[-_MAX_EXCERPT_LENGTH:]}" if is_long else text)
