"""Checks on the token usage, cost and duration of the graded replies."""

from collections.abc import Callable

import attrs

from evalkit._utils.text import format_count
from evalkit._utils.validation import require_count, require_positive
from evalkit.core import capture
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Replied
from evalkit.core.replies import UNKNOWN_USAGE, Usage
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    build_check_name,
    create_failure,
    create_pass,
    create_undecided,
    decide_count,
)
from evalkit.grading.mutations import (
    set_fields,
)

_REPORTS_USAGE = CheckType("reports_usage", failing=lambda _: set_fields(usage=None))


def reports_usage(*, name: str | None = None) -> Check[Evidence]:
    """Require that every graded reply reports its input and output tokens.

    Args:
        name: The check's name in reports.

    Returns:
        The check.
    """

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        tokens = evidence.usage.total_tokens
        if tokens is None:
            return create_failure(
                "expected input and output tokens on every reply, saw one without"
            )
        if gap := evidence.find_gap(EvidenceKind.USAGE):
            return create_undecided(gap)
        return create_pass(format_count(tokens, "token"))

    return Check(
        build_check_name(name, "reports_usage"), _REPORTS_USAGE, {}, evaluate, reads_content=False
    )


_AT_MOST_TOKENS = CheckType(
    "at_most_tokens", failing=lambda params: set_fields(usage=Usage(params["limit"], 1))
)


def at_most_tokens(limit: int, *, name: str | None = None) -> Check[Evidence]:
    """Limit the input and output tokens of all graded replies together.

    Args:
        limit: The maximum token count.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `limit` is not a positive integer.
    """

    def get_tokens(entry: Replied) -> list[float | None]:
        usage = entry.reply.usage or UNKNOWN_USAGE
        return [usage.input_tokens, usage.output_tokens]

    require_count("limit", limit)
    return _create_limit_check(
        _AT_MOST_TOKENS, limit, name, get_tokens, "{:,.0f} tokens", capture.USAGE
    )


_AT_MOST_COST = CheckType(
    "at_most_cost", failing=lambda params: set_fields(usage=Usage(cost=params["limit"] + 1))
)


def at_most_cost(limit: float, *, name: str | None = None) -> Check[Evidence]:
    """Limit the cost of all graded replies together.

    Args:
        limit: The maximum cost, in US dollars.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `limit` is not positive.
    """

    def get_cost(entry: Replied) -> list[float | None]:
        return [(entry.reply.usage or UNKNOWN_USAGE).cost]

    gap_reason = "cost was not captured; give ek.Usage(cost=...), or the model's prices="
    return _create_limit_check(
        _AT_MOST_COST, require_positive("limit", limit), name, get_cost, "${:g}", gap_reason
    )


_AT_MOST_SECONDS = CheckType(
    "at_most_seconds",
    failing=lambda params: lambda entry: attrs.evolve(entry, seconds=params["limit"] + 1),
)


def at_most_seconds(limit: float, *, name: str | None = None) -> Check[Evidence]:
    """Limit the agent's total time, excluding waits for a rate limit.

    Args:
        limit: The maximum duration, in seconds.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `limit` is not positive.
    """
    require_positive("limit", limit)
    gap_reason = "the replies were not timed"
    return _create_limit_check(
        _AT_MOST_SECONDS, limit, name, lambda entry: [entry.seconds], "{:.3g} s", gap_reason, ()
    )


def _create_limit_check(
    check_type: CheckType,
    limit: float,
    name: str | None,
    get_amounts: Callable[[Replied], list[float | None]],
    amount_format: str,
    gap_reason: str,
    kinds: tuple[EvidenceKind, ...] = (EvidenceKind.USAGE,),
) -> Check[Evidence]:
    def evaluate(evidence: Evidence) -> CheckEvaluation:
        amounts = [amount for entry in evidence.entries for amount in get_amounts(entry)]
        total = round(sum(amount or 0 for amount in amounts), 12)  # 0.1 + 0.2 is within 0.3.
        return decide_count(
            total,
            maximum=limit,
            gap=gap_reason if None in amounts else evidence.find_gap(*kinds),
            describe_pass=lambda: amount_format.format(total),
            describe_failure=lambda: (
                f"expected at most {amount_format.format(limit)}, saw {amount_format.format(total)}"
            ),
        )

    return Check(
        build_check_name(name, check_type.kind, limit),
        check_type,
        {"limit": limit},
        evaluate,
        reads_content=False,
    )
