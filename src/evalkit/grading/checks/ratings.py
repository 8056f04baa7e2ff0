"""A judge's rating on described levels."""

from collections.abc import Mapping, Sequence

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_text
from evalkit.core.evidence import Evidence
from evalkit.core.outcomes import Measure, RatingScale
from evalkit.grading.check import Check, CheckType, create_undecided
from evalkit.grading.checks.scores import require_finite

_REQUIRES_RATING = CheckType("requires_rating", code_outcomes=())


def requires_rating(
    name: str,
    criterion: str,
    *,
    levels: Sequence[str] | Mapping[int, str],
    minimum: float | None = None,
) -> Check[Evidence]:
    """Have a judge rate the agent on described levels, and record the rating as a score.

    Without `minimum` the check is advisory, unless its grader has no other deciding check.

    Args:
        name: The name of the check, and of the score in summaries and thresholds.
        criterion: What the judge rates.
        levels: A description of each level, from worst to best. The levels of a list count from 1,
            and a mapping gives each its own number.
        minimum: The lowest rating that passes. The judge is not told it.

    Returns:
        The check.

    Raises:
        ConfigError: If a text is blank, there are fewer than two levels, or `minimum` is outside
            their range.
    """
    descriptions = _parse_levels(levels)
    ratings = tuple(descriptions)
    if minimum is not None and not ratings[0] <= require_finite("minimum", minimum) <= ratings[-1]:
        raise ConfigError(
            f"minimum={minimum} is outside the levels, which are {ratings[0]} to {ratings[-1]}."
        )
    lines = [f"Level {rating}: {description}" for rating, description in descriptions.items()]
    question = "\n".join([require_text("criterion", criterion), *lines])
    evaluation = create_undecided("only a judge can rate this", question)._replace(
        scale=RatingScale(ratings, minimum)
    )
    return Check(
        name,
        _REQUIRES_RATING,
        {"criterion": question, "minimum": minimum},
        lambda _evidence: evaluation,
        advisory=minimum is None,
        measure=Measure(name),
    )


def _parse_levels(levels: object) -> dict[int, str]:
    numbered = dict(enumerate(levels, 1)) if isinstance(levels, (list, tuple)) else levels
    if (
        not isinstance(numbered, Mapping)
        or len(numbered) < 2
        or any(type(rating) is not int for rating in numbered)
    ):
        raise ConfigError(
            "levels must be a list of at least two descriptions, worst first, or a mapping from "
            f"whole numbers to descriptions, not {format_short_repr(levels)}."
        )
    return {
        rating: require_text(f"The description of level {rating}", numbered[rating])
        for rating in sorted(numbered)
    }
