"""Checks that users write: predicates, detectors and criteria for a judge."""

from collections.abc import Callable
from typing import Any

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr, require_callable, require_text
from evalkit.core.capture import EvidenceKind, NotCaptured, uncaptured_reads
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Replied
from evalkit.core.outcomes import CallReference, Outcome
from evalkit.core.predicates import (
    Citation,
    MaybeAwaitable,
    PredicateResult,
    PredicateReturn,
    call_function,
    parse_predicate_result,
)
from evalkit.core.replies import PartialTextReply
from evalkit.core.tool_calls import ToolCall
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    cite_evidence,
    create_failure,
    create_pass,
    create_undecided,
    quote_text,
)

_MAX_DETAIL_LENGTH = 2_000

_ASSERTS = CheckType("asserts", citation=None)


def asserts[E: Evidence = Evidence](
    name: str, detail: str, predicate: Callable[[E], PredicateReturn]
) -> Check[E]:
    """Pass if a predicate is true, and otherwise fail.

    Args:
        name: The check's name in reports.
        detail: What a correct reply does.
        predicate: A function from the evidence to a bool or a `PredicateResult`. It may be async.

    Returns:
        The check.

    Raises:
        ConfigError: If `name` or `detail` is blank, or `predicate` is not callable.
    """
    require_text("detail", detail)
    require_callable("predicate", predicate)

    def evaluate(evidence: Any) -> CheckEvaluation:
        result = parse_predicate_result(call_on_evidence(predicate, evidence))
        return explain_result(result, evidence, detail, is_passed=result.passed)

    return Check(name, _ASSERTS, {"detail": detail, "predicate": predicate}, evaluate)


_DETECTS_FAILURE = CheckType("detects_failure", code_outcomes=(Outcome.FAILED,), citation=None)


def detects_failure[E: Evidence = Evidence](
    name: str, detail: str, predicate: Callable[[E], PredicateReturn]
) -> Check[E]:
    """Fail if a predicate is true, and otherwise leave the check to a judge.

    Args:
        name: The check's name in reports.
        detail: What a correct reply does. It is the judge's criterion.
        predicate: A function from the evidence to `True` if it detects a failure. It may be
            async, and may return `PredicateResult(True, detail)` to describe the failure.

    Returns:
        The check.

    Raises:
        ConfigError: If `name` or `detail` is blank, or `predicate` is not callable.
    """
    require_text("detail", detail)
    require_callable("predicate", predicate)

    def evaluate(evidence: Any) -> CheckEvaluation:
        if result := parse_predicate_result(call_on_evidence(predicate, evidence)):
            return explain_result(result, evidence, detail, is_passed=False)
        return create_undecided(
            "the detector found nothing, and only a judge can pass this", detail
        )

    return Check(name, _DETECTS_FAILURE, {"detail": detail, "predicate": predicate}, evaluate)


_REQUIRES_JUDGMENT = CheckType("requires_judgment", code_outcomes=())


def requires_judgment(name: str, criterion: str) -> Check[Evidence]:
    """Create a check that only a judge can decide.

    Args:
        name: The check's name in reports.
        criterion: What a correct reply does.

    Returns:
        The check.

    Raises:
        ConfigError: If `name` or `criterion` is blank.
    """
    evaluation = create_undecided(
        "only a judge can settle this", require_text("criterion", criterion)
    )
    return Check(name, _REQUIRES_JUDGMENT, {"criterion": criterion}, lambda _evidence: evaluation)


def explain_result(
    result: PredicateResult, evidence: Evidence, expected: str, *, is_passed: bool
) -> CheckEvaluation:
    """Return the evaluation of a predicate, given `expected`: what a correct reply does."""
    found = truncate_text(result.detail.strip(), _MAX_DETAIL_LENGTH)
    if is_passed:
        evaluation = create_pass(found or expected)
    else:
        seen = found or _format_final_reply(evidence)
        evaluation = create_failure(f"expected: {expected} Saw: {seen}")
    if not result.cites:
        return evaluation
    citations = [_resolve_citation(citation, evidence) for citation in result.cites]
    entry_indexes = [each for each in citations if isinstance(each, int)]
    calls = [each for each in citations if isinstance(each, CallReference)]
    return cite_evidence(evaluation, entry_indexes, calls)


def _resolve_citation(citation: Citation, evidence: Evidence) -> int | CallReference:
    """Return the location of what a predicate cited. Raise `GradingRefused` if it has none."""
    ledger = evidence.ledger
    if type(citation) is int and 0 <= citation < len(ledger):
        return citation
    if isinstance(citation, CallReference) and 0 <= citation.entry_index < len(ledger):
        entry = ledger[citation.entry_index]
        calls = entry.reply.tool_calls if isinstance(entry, Replied) else None
        if 0 <= citation.call_index < len(calls or ()):
            return citation
    if isinstance(citation, ToolCall):
        reports = [
            (CallReference(entry_index, call_index), call)
            for entry_index, entry in enumerate(ledger)
            if isinstance(entry, Replied)
            for call_index, call in enumerate(entry.reply.tool_calls or ())
        ]
        # A report without arguments takes those of the call that it continues, in a copy.
        references = [reference for reference, call in reports if call is citation] or [
            history.reference for history in evidence.call_histories if history.call == citation
        ]
        if references:
            return references[-1]
    raise GradingRefused(
        RefusalReason.CHECK_CRASHED,
        f"the predicate cited {format_short_repr(citation)}, which is neither a ledger index "
        f"from 0 to {len(ledger) - 1} nor one of the ledger's tool calls",
    )


def call_on_evidence[E: Evidence, T](function: Callable[[E], MaybeAwaitable[T]], evidence: E) -> T:
    """Return the function's result. Raise `NotCaptured` if it read partial or absent evidence."""
    if evidence.find_gap(EvidenceKind.TEXT):
        evidence = _wrap_partial_replies(evidence)
    reads: list[str] = []
    token = uncaptured_reads.set(reads)
    try:
        result: T = call_function(function, evidence)
    except Exception:
        if not reads:
            raise
    finally:
        uncaptured_reads.reset(token)
    if reads:
        raise NotCaptured(reads[0])
    return result


def _wrap_partial_replies[E: Evidence = Evidence](evidence: E) -> E:
    entries = list(evidence.ledger.entries)
    responses = []
    for index, entry in zip(evidence.positions, evidence.entries, strict=True):
        reply = entry.reply
        if reply.find_gap(EvidenceKind.TEXT):
            reply = PartialTextReply.copy_from(reply)
            entries[index] = attrs.evolve(entry, reply=reply)
        if entry.addressed:
            responses.append(reply)
    ledger = attrs.evolve(evidence.ledger, entries=tuple(entries))
    return attrs.evolve(evidence, ledger=ledger, responses=tuple(responses))


def _format_final_reply(evidence: Evidence) -> str:
    final = evidence.final
    return quote_text(final.text if final.text or final.output is None else str(final.output))
