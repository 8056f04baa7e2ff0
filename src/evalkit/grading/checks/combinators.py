"""Checks made of other checks, in three-valued logic.

Each combinator tells its parts whether they are under an odd number of negations, where what a
check looks for is forbidden, and `Check.run_negated` searches all of the agent's text.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, override

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.core.capture import NotCaptured
from evalkit.core.evidence import Evidence, OneResponse
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Outcome
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    EvidenceBuilder,
    add_default_citations,
    build_check_name,
    cite_evidence,
    create_failure,
    create_pass,
    create_undecided,
    has_outcome,
)

_OPPOSITE_OUTCOMES = {Outcome.PASSED: Outcome.FAILED, Outcome.FAILED: Outcome.PASSED}


class _CombinatorType(CheckType):
    """The type of a check that passes if any of its parts passes. It uses their mutations."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind, citation=None)

    @override
    def can_decide(self, check: Check[Any], outcome: Outcome) -> bool:
        results = (part.check_type.can_decide(part, outcome) for part in check.parts)
        return all(results) if outcome is Outcome.FAILED else any(results)

    @override
    def needs_example(self, check: Check[Any]) -> bool:
        return any(part.needs_example for part in check.parts)


def advisory[E: Evidence = Evidence](check: Check[E], *, name: str | None = None) -> Check[E]:
    """Copy a check so that its result is reported but does not affect the grade.

    Args:
        check: The check to copy.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `check` is not a check.
    """
    require_type("The argument of advisory", check, Check)
    return _copy_measure(
        check, attrs.evolve(check, name=check.name if name is None else name), advisory=True
    )


def _copy_measure[E: Evidence](source: Check[Any], check: Check[E], *, advisory: bool) -> Check[E]:
    """Return `check` with the measure of `source`, under its own name."""
    measure = source.measure and attrs.evolve(source.measure, name=check.name)
    return attrs.evolve(check, measure=measure, advisory=advisory)


class _NegateType(_CombinatorType):
    @override
    def can_decide(self, check: Check[Any], outcome: Outcome) -> bool:
        return super().can_decide(check, _OPPOSITE_OUTCOMES[outcome])

    @override
    def force_outcome(
        self, check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
    ) -> Ledger | None:
        [part] = check.parts
        return part.check_type.force_outcome(
            part, _OPPOSITE_OUTCOMES[outcome], ledger, build_evidence
        )


_NEGATE = _NegateType("negate")


def negate[E: Evidence = Evidence](check: Check[E], *, name: str | None = None) -> Check[E]:
    """Swap a check's passed and failed outcomes. Undecided stays undecided.

    A negated `contains`, `matches` or `similar_to` forbids a text, so it reads every graded reply
    and its interim text, not only the final reply.

    Args:
        check: The check to negate.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `check` is advisory.
    """

    def evaluate(is_negated: bool, evidence: Any) -> CheckEvaluation:
        part = _evaluate_part(check, evidence, not is_negated)
        if part.outcome is Outcome.PASSED:
            negated = create_failure(
                f"expected {check.name} not to hold, but it does: {part.detail}"
            )
        elif part.outcome is Outcome.FAILED:
            negated = create_pass(f"{check.name} does not hold")
        else:
            criterion = part.criterion and f"The following is false: {part.criterion}"
            negated = create_undecided(part.detail, criterion)
        return _copy_references(negated, [part])

    return _combine_checks(_NEGATE, name, evaluate, (check,))


class _AnyOfType(_CombinatorType):
    @override
    def force_outcome(
        self, check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
    ) -> Ledger | None:
        # Two passes, since the mutation for one part can undo that for another.
        for part in check.parts * 2:
            if not has_outcome(part, outcome, ledger, build_evidence):
                ledger = (
                    part.check_type.force_outcome(part, outcome, ledger, build_evidence) or ledger
                )
            if has_outcome(check, outcome, ledger, build_evidence):
                return ledger
        return None


_ANY_OF = _AnyOfType("any_of")


def any_of[E: Evidence = Evidence](
    check: Check[E], /, *others: Check[E], name: str | None = None
) -> Check[E]:
    """Pass if any of the checks passes, and fail if all of them fail.

    Args:
        check: The first alternative.
        *others: The other alternatives.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If one of them is advisory.
    """
    checks = (check, *others)

    def evaluate(is_negated: bool, evidence: Any) -> CheckEvaluation:
        evaluations = [_evaluate_part(part, evidence, is_negated) for part in checks]
        for part, evaluation in zip(checks, evaluations, strict=True):
            if evaluation.outcome is Outcome.PASSED:
                return _copy_references(
                    create_pass(f"{part.name}: {evaluation.detail}"), [evaluation]
                )
        undecided = [
            evaluation for evaluation in evaluations if evaluation.outcome is Outcome.UNDECIDED
        ]
        if not undecided:
            failure = create_failure("; ".join(evaluation.detail for evaluation in evaluations))
            return _copy_references(failure, evaluations)
        criteria = [evaluation.criterion for evaluation in undecided if evaluation.criterion]
        detail = "; ".join(dict.fromkeys(evaluation.detail for evaluation in undecided))
        if len(criteria) < len(undecided):  # A judge cannot replace missing evidence.
            return _copy_references(create_undecided(detail), undecided)
        disjunction = "At least one of these holds: " + " OR ".join(
            f"({criterion})" for criterion in criteria
        )
        criterion = criteria[0] if len(criteria) == 1 else disjunction
        return _copy_references(create_undecided(detail, criterion), undecided)

    return _combine_checks(_ANY_OF, name, evaluate, checks)


class _OnResponseType(_CombinatorType):
    @override
    def find_missing_response(self, check: Check[Any], response_count: int) -> int | None:
        index: int = check.params["index"]
        return None if -response_count <= index < response_count else index

    @override
    def force_outcome(
        self, check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
    ) -> Ledger | None:
        [part], index = check.parts, check.params["index"]
        return part.check_type.force_outcome(
            part, outcome, ledger, lambda mutant: build_evidence(mutant).select_response(index)
        )


_ON_RESPONSE = _OnResponseType("on_response")


def on_response(
    index: int, check: Check[OneResponse], *, name: str | None = None
) -> Check[Evidence]:
    """Apply a check to one graded response.

    Args:
        index: The response's index, from 0. The last is -1.
        check: The check to apply.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `index` is not an integer, or `check` is advisory.
    """
    if type(index) is not int:
        raise ConfigError(f"index must be a whole number, not {format_short_repr(index)}.")

    def evaluate(is_negated: bool, evidence: Evidence) -> CheckEvaluation:
        response_count = len(evidence.responses)
        if not -response_count <= index < response_count:
            detail = (
                f"there is no response {index} among {format_count(response_count, 'response')}"
            )
            raise GradingRefused(RefusalReason.RESPONSE_COUNT, detail)
        response_evidence = evidence.select_response(index)
        evaluation = _evaluate_part(check, response_evidence, is_negated)
        prefix = f"Of the agent's reply at position {response_evidence.positions[0]} alone"
        criterion = evaluation.criterion
        return evaluation._replace(criterion=criterion and f"{prefix}: {criterion}")

    is_unbounded = require_type("The check for on_response", check, Check).is_unbounded_score
    part = attrs.evolve(check, advisory=False) if is_unbounded else check
    combined: Check[Evidence] = _combine_checks(_ON_RESPONSE, name, evaluate, (part,), index=index)
    return _copy_measure(check, combined, advisory=is_unbounded)


def _evaluate_part[E: Evidence = Evidence](
    check: Check[E], evidence: E, is_negated: bool
) -> CheckEvaluation:
    evaluate = check.run_negated if is_negated and check.run_negated else check.run
    try:
        return add_default_citations(check, evaluate(evidence), evidence)
    except NotCaptured as error:
        return create_undecided(str(error))


def _copy_references(evaluation: CheckEvaluation, parts: list[CheckEvaluation]) -> CheckEvaluation:
    """Return `evaluation` with the citations and the sources of the `parts` that decided it."""
    if source_lists := [part.sources for part in parts if part.sources is not None]:
        evaluation = evaluation._replace(sources=tuple(chain.from_iterable(source_lists)))
    return cite_evidence(
        evaluation,
        [index for part in parts for index in part.cites],
        [call for part in parts for call in part.cited_calls],
    )


def _combine_checks[E: Evidence = Evidence](
    check_type: CheckType,
    name: str | None,
    evaluate: Callable[[bool, E], CheckEvaluation],
    parts: tuple[Check[Any], ...],
    **params: object,
) -> Check[E]:
    kind = check_type.kind
    for part in parts:
        if require_type(f"Each check for {kind}", part, Check).advisory:
            if part.is_unbounded_score:
                raise ConfigError(
                    f"{kind} needs a check that can fail. Give {part.name} a minimum."
                )
            raise ConfigError(f"Put advisory around {kind}, not inside it.")
        if part.measure and part.uses_judge and check_type is not _ON_RESPONSE:
            raise ConfigError(
                f"{kind} cannot combine the rating {part.name}. Use requires_judgment."
            )
    return Check(
        build_check_name(name, kind, *params.values(), *parts),
        check_type,
        params,
        partial(evaluate, False),
        parts,
        tuple(tool for part in parts for tool in part.tools),
        any(part.reads_content for part in parts),
        run_negated=partial(evaluate, True),
    )
