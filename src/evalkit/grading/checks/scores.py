"""Checks that record a value for a run's statistics: a score or a predicted label."""

import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, SupportsFloat, override

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr, require_callable, require_type
from evalkit.core.evidence import Evidence, Output
from evalkit.core.outcomes import Measure, Outcome
from evalkit.core.predicates import MaybeAwaitable
from evalkit.grading.check import Check, CheckEvaluation, CheckType, Params, create_undecided
from evalkit.grading.checks.custom import call_on_evidence
from evalkit.grading.checks.structure import vary_output
from evalkit.grading.mutations import Mutation, append_text, set_fields

type ClassLabel = str | int | Enum

_MAX_LABEL_LENGTH = 200
_PADDING_WORD_COUNT = 10_000


class _MeasureType(CheckType):
    """The function is opaque, so the mutations are a range of wrong replies."""

    @override
    def list_mutations(
        self, params: Params, outcome: Outcome, evidence: Evidence
    ) -> Iterator[Mutation]:
        if not isinstance(evidence, Output):
            yield from (set_fields(text=text) for text in ("", "-", "[]", "0"))
            yield append_text("a " * _PADDING_WORD_COUNT)
        yield set_fields(tool_calls=())
        output = evidence.value if isinstance(evidence, Output) else evidence.final.output
        if output is not None:
            yield from (set_fields(output=variant) for variant in vary_output(output, {}))

    @override
    def can_decide(self, check: Check[Any], outcome: Outcome) -> bool:
        return outcome is Outcome.PASSED or not check.is_unbounded_score


_MEASURES_SCORE = _MeasureType("measures_score")


def measures_score[E: Evidence = Evidence](
    name: str,
    function: Callable[[E], MaybeAwaitable[SupportsFloat | None]],
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    higher_is_better: bool = True,
) -> Check[E]:
    """Record a number as `CheckResult.score`, and pass if it is within the bounds.

    Without a bound the check is advisory, unless its grader has no other deciding check.

    Args:
        name: The name of the check, and of the score in summaries and thresholds.
        function: A function from the evidence to a number. It may be async. If it returns `None`,
            NaN or infinity, the score is missing and the check is undecided.
        minimum: The lowest score that passes.
        maximum: The highest score that passes.
        higher_is_better: The direction in which `compare` counts a change as an improvement.

    Returns:
        The check.

    Raises:
        ConfigError: If `function` is not callable, a bound is not a finite number, or `minimum`
            is above `maximum`.
    """
    require_callable("function", function)
    require_type("higher_is_better", higher_is_better, bool)
    lower = -math.inf if minimum is None else require_finite("minimum", minimum)
    upper = math.inf if maximum is None else require_finite("maximum", maximum)
    if lower > upper:
        raise ConfigError(f"minimum={minimum} is above maximum={maximum}, so no score can pass.")

    def evaluate(evidence: Any) -> CheckEvaluation:
        value: object = call_on_evidence(function, evidence)
        score = math.nan if value is None else _convert_score(value)
        if not math.isfinite(score):
            return create_undecided(f"no score: the function returned {format_short_repr(value)}")
        outcome, detail = decide_score(score, lower, upper)
        return CheckEvaluation(outcome, detail, score=score)

    params = {
        "function": function,
        "minimum": minimum,
        "maximum": maximum,
        "higher_is_better": higher_is_better,
    }
    is_unbounded = minimum is None and maximum is None
    measure = Measure(name, higher_is_better)
    return Check(name, _MEASURES_SCORE, params, evaluate, advisory=is_unbounded, measure=measure)


def require_finite(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise ConfigError(f"{argument} must be a finite number, not {format_short_repr(value)}.")
    return float(value)


def decide_score(score: float, minimum: float, maximum: float) -> tuple[Outcome, str]:
    """Return the outcome and the detail of a finite `score`. The bounds are inclusive."""
    if minimum <= score <= maximum:
        return Outcome.PASSED, f"scored {score:.6g}"
    bound, relation = (
        (minimum, "below the minimum") if score < minimum else (maximum, "above the maximum")
    )
    # Rounding must not make the two numbers look equal.
    spec = ".6g" if f"{score:.6g}" != f"{bound:.6g}" else ""
    return Outcome.FAILED, f"scored {score:{spec}}, {relation} of {bound:{spec}}"


def _convert_score(value: object) -> float:
    # numpy's strings have `__float__`.
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        raise GradingRefused(
            RefusalReason.CHECK_CRASHED,
            f"the function returned {format_short_repr(value)}, not a number or None",
        )
    try:
        return float(value)
    except OverflowError:
        return math.inf


_PREDICTS_LABEL = _MeasureType("predicts_label")


def predicts_label[E: Evidence = Evidence](
    name: str, function: Callable[[E], MaybeAwaitable[ClassLabel | None]], *, expected: ClassLabel
) -> Check[E]:
    """Pass if a function of the evidence returns the expected label, and record both labels.

    Args:
        name: The name of the check, and of the classification in summaries.
        function: A function from the evidence to the predicted label. It may be async. `None`
            means that the agent predicted nothing, which fails.
        expected: The correct label: a string, an integer, a bool or an enum member. An enum
            member is equal to its value.

    Returns:
        The check.

    Raises:
        ConfigError: If `function` is not callable, or `expected` has another type.
    """
    require_callable("function", function)
    if not isinstance(expected, (str, int, Enum)):
        raise ConfigError(
            "expected must be a string, an integer, a bool or an enum member, "
            f"not {format_short_repr(expected)}."
        )
    expected_value = _unwrap_label(expected)
    expected_label, expected_repr = str(expected_value), format_short_repr(expected_value)

    def evaluate(evidence: Any) -> CheckEvaluation:
        value = _unwrap_label(call_on_evidence(function, evidence))
        if value is None:
            return CheckEvaluation(Outcome.FAILED, f"predicted no label, expected {expected_repr}")
        if value == expected_value:
            detail = f"predicted {expected_repr}"
            return CheckEvaluation(Outcome.PASSED, detail, predicted_label=expected_label)
        label = truncate_text(str(value), _MAX_LABEL_LENGTH)
        if label == expected_label:  # Such as "1" for 1, which must stay off the matrix's diagonal.
            label += f" ({type(value).__name__})"
        detail = f"predicted {format_short_repr(value)}, expected {expected_repr}"
        return CheckEvaluation(Outcome.FAILED, detail, predicted_label=label)

    params = {"function": function, "expected": expected}
    measure = Measure(name, expected_label=expected_label)
    return Check(name, _PREDICTS_LABEL, params, evaluate, measure=measure)


def _unwrap_label(label: object) -> object:
    return label.value if isinstance(label, Enum) else label
