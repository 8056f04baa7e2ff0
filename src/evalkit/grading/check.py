"""`Check`, its evaluation, and the three-valued logic that all checks share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import require_text
from evalkit.core.calls import CallHistory
from evalkit.core.capture import NotCaptured
from evalkit.core.evidence import Evidence
from evalkit.core.ids import Origin, find_caller_origin
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.matching import format_stable_repr
from evalkit.core.outcomes import CallReference, CheckResult, Measure, Outcome, RatingScale
from evalkit.grading.mutations import (
    Mutation,
    minimize_reply,
)

type Params = Mapping[str, Any]
type EvidenceBuilder = Callable[[Ledger], Evidence]

_MAX_MUTATIONS = 500
_REDACTED_DETAIL = (
    "a secret was removed from this ledger when it was stored, or part of an output was lost, "
    "so it cannot show a pass"
)


class CheckEvaluation(NamedTuple):
    """A check's outcome and detail. `criterion` is what a judge may be asked if it is undecided."""

    outcome: Outcome
    detail: str
    criterion: str | None = None
    cites: tuple[int, ...] = ()
    cited_calls: tuple[CallReference, ...] = ()
    score: float | None = None
    predicted_label: str | None = None
    scale: RatingScale | None = None
    sources: tuple[str, ...] | None = None


def create_pass(detail: str) -> CheckEvaluation:
    return CheckEvaluation(Outcome.PASSED, detail)


def create_failure(detail: str) -> CheckEvaluation:
    return CheckEvaluation(Outcome.FAILED, detail)


def create_undecided(detail: str, criterion: str | None = None) -> CheckEvaluation:
    return CheckEvaluation(Outcome.UNDECIDED, detail, criterion)


def cite_evidence(
    evaluation: CheckEvaluation, entry_indexes: Iterable[int], calls: Sequence[CallReference] = ()
) -> CheckEvaluation:
    """Return `evaluation`, citing these ledger entries and calls, and the entries of the calls."""
    if not (cites := {*entry_indexes}) and not calls:
        return evaluation
    cites.update(call.entry_index for call in calls)
    return evaluation._replace(cites=tuple(sorted(cites)), cited_calls=tuple(sorted(set(calls))))


def cite_calls(evaluation: CheckEvaluation, histories: Iterable[CallHistory]) -> CheckEvaluation:
    """Return `evaluation`, citing the latest report of each of these calls."""
    return cite_evidence(evaluation, (), [history.reference for history in histories])


def list_response_indexes(evidence: Evidence) -> Sequence[int]:
    """Return the ledger index of each of `evidence.responses`."""
    if len(evidence.positions) == len(evidence.responses):
        return evidence.positions
    return [index for index in evidence.positions if evidence.ledger[index].addressed]


def add_default_citations(
    check: Check[Any], evaluation: CheckEvaluation, evidence: Evidence
) -> CheckEvaluation:
    """Return `evaluation`, citing the replies that `check` read unless it cites something."""
    cites = _select_citations(check, evaluation, evidence)
    return evaluation if cites is evaluation.cites else evaluation._replace(cites=cites)


def _select_citations(
    check: Check[Any], evaluation: CheckEvaluation, evidence: Evidence
) -> tuple[int, ...]:
    citation = check.check_type.citation
    if citation is None or evaluation.cites or evaluation.criterion:
        return evaluation.cites
    if citation == "final" and len(evidence.positions) > 1:
        return (list_response_indexes(evidence)[-1],)
    return evidence.positions


class CheckType:
    """What all checks from one constructor share. It is a constant, defined beside the constructor.

    A check whose mutations depend on the evidence overrides `list_mutations`, and one that edits
    more than replies overrides `force_outcome`.

    Args:
        kind: The constructor's name.
        failing: Builds, from the check's `params`, a mutation that should make it fail. Without
            one, the check needs a failing example.
        passing: The same, to make it pass. The default suits a check that only forbids.
        code_outcomes: The decided outcomes that the check can have without a judge.
        may_require_blank: Whether a blank reply can be the expected answer.
        citation: What it cites by default: every graded reply, the final one, or nothing.
        fails_on_one_reply: Whether to apply `failing` to the final reply only, which bounds the
            memory of a large mutation.
    """

    is_blocking = False  # Set for a check that must not run on the event loop.

    def __init__(
        self,
        kind: str,
        *,
        failing: Callable[[Params], Mutation] | None = None,
        passing: Callable[[Params], Mutation] = lambda _: minimize_reply,
        code_outcomes: tuple[Outcome, ...] = (Outcome.PASSED, Outcome.FAILED),
        may_require_blank: bool = False,
        citation: Literal["graded", "final"] | None = "graded",
        fails_on_one_reply: bool = False,
    ) -> None:
        self.kind, self.code_outcomes = kind, code_outcomes
        self.may_require_blank, self.citation = may_require_blank, citation
        self._failing, self._passing = failing, passing
        self._fails_on_one_reply = fails_on_one_reply

    @property
    def is_detector(self) -> bool:
        """Whether code can fail the check, and only a judge can pass it."""
        return self.code_outcomes == (Outcome.FAILED,)

    def can_decide(self, check: Check[Any], outcome: Outcome) -> bool:
        """Return whether `check` can have `outcome` without a judge."""
        return outcome in self.code_outcomes

    def needs_example(self, check: Check[Any]) -> bool:
        """Return whether `check` uses a predicate or pattern, for which no mutation is known."""
        return self._failing is None and bool(self.code_outcomes)

    def find_missing_response(self, check: Check[Any], response_count: int) -> int | None:
        """Return a response index that `check` reads and that is out of range, if any."""
        return None

    def list_mutations(
        self, params: Params, outcome: Outcome, evidence: Evidence
    ) -> Iterable[Mutation]:
        """Return the candidate mutations for `outcome`, in the order in which to try them."""
        build_mutation = self._failing if outcome is Outcome.FAILED else self._passing
        return [build_mutation(params)] if build_mutation else []

    def force_outcome(
        self, check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
    ) -> Ledger | None:
        """Return `ledger` mutated so that `check` has `outcome`, or `None` if no mutation does."""
        evidence = build_evidence(ledger)
        mutations = self.list_mutations(check.params, outcome, evidence)
        is_final_only = self._fails_on_one_reply and outcome is Outcome.FAILED
        indexes = set(list_response_indexes(evidence)[-1:] if is_final_only else evidence.positions)
        for mutate in islice(mutations, _MAX_MUTATIONS):
            entries = (
                mutate(entry) if index in indexes and isinstance(entry, Replied) else entry
                for index, entry in enumerate(ledger)
            )
            mutant = Ledger(tuple(entries), events=ledger.events)
            if has_outcome(check, outcome, mutant, build_evidence):
                return mutant
        return None


# A check on any evidence fits every grader. With PEP 695, `__replace__` would make it invariant.
E_contra = TypeVar("E_contra", bound=Evidence, default=Evidence, contravariant=True)


@frozen(eq=False, repr=False)
class Check(Generic[E_contra]):
    """One named test of the evidence, created by a constructor such as `contains` or `asserts`.

    Attributes:
        name: The check's name in reports.
        check_type: Its kind and its mutations.
        params: The constructor's arguments.
        run: Evaluates the check on the evidence.
        parts: The checks that it combines.
        tools: The tool names that it refers to.
        reads_content: False if redacting a secret in the ledger cannot change the outcome.
        advisory: Whether the result is reported without affecting the grade.
        origin: The file and line that created it.
        run_negated: If set, replaces `run` under an odd number of negations.
        measure: The score or label that it records, if any.
    """

    name: str
    check_type: CheckType
    params: Params
    run: Callable[[E_contra], CheckEvaluation]
    parts: tuple[Check[Any], ...] = ()
    tools: tuple[str, ...] = ()
    reads_content: bool = True
    advisory: bool = False
    origin: Origin = attrs.Factory(find_caller_origin)
    run_negated: Callable[[E_contra], CheckEvaluation] | None = attrs.field(
        default=None, kw_only=True
    )
    measure: Measure | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        require_text("A check's name", self.name)

    @property
    def kind(self) -> str:
        """The name of the constructor, such as `contains`."""
        return self.check_type.kind

    @property
    def uses_judge(self) -> bool:
        """Whether the check, or one of its parts, can be left to a judge."""
        is_judged = Outcome.PASSED not in self.check_type.code_outcomes
        return is_judged or any(part.uses_judge for part in self.parts)

    @property
    def calls_user_code(self) -> bool:
        """Whether an argument of the check, or of one of its parts, is or contains a function.

        It is also true for a check that runs a command.
        """
        is_blocking = self.check_type.is_blocking or _contains_function(self.params)
        return is_blocking or any(part.calls_user_code for part in self.parts)

    @property
    def is_unbounded_score(self) -> bool:
        """Whether the check records a score, and passes with any value of it."""
        if self.measure is None or self.measure.expected_label is not None:
            return False
        if self.parts:
            return self.parts[0].is_unbounded_score
        return self.params.get("minimum") is None and self.params.get("maximum") is None

    @property
    def needs_example(self) -> bool:
        """Whether only a failing example, and no mutation, can show that the check can fail."""
        return self.check_type.needs_example(self)

    def __fingerprint__(self) -> object:
        # Alternatives may come from a set, so ignore their order, including in a default name.
        has_default_name = self.parts and self.name.startswith(f"{self.kind}(")
        name = None if has_default_name else self.name
        return (name, self.kind, self.params, frozenset(self.parts) or (), self.advisory)

    def __repr__(self) -> str:
        return f"<Check {self.name}>"


def _contains_function(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_contains_function, value.values() if isinstance(value, dict) else value))
    return callable(value) and not isinstance(value, type)


def evaluate_check(check: Check[Any], evidence: Evidence) -> CheckResult:
    """Evaluate `check` on `evidence`. Raise `GradingRefused` if it raises."""
    evaluation: CheckEvaluation
    try:
        evaluation = check.run(evidence)
        cites = _select_citations(check, evaluation, evidence)
    except NotCaptured as error:
        evaluation, cites = create_undecided(str(error)), ()
    except GradingRefused as error:
        raise GradingRefused(error.reason, f"{check.name}: {error.detail}") from None
    except KeyboardInterrupt, MemoryError:
        raise
    except BaseException as error:  # Also `sys.exit` and `pytest.fail` in a predicate.
        raise create_crash_error(check.name, error) from error
    if evidence.ledger.redacted and check.reads_content:
        if evaluation.outcome is Outcome.FAILED:
            evaluation = evaluation._replace(score=None)
        else:
            evaluation, cites = create_undecided(_REDACTED_DETAIL), ()
    return _create_result(check.name, evaluation, cites, check.advisory, check.measure)


def has_outcome(
    check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
) -> bool:
    """Return whether `check` has `outcome` on a mutated `ledger`."""
    try:
        return evaluate_check(check, build_evidence(ledger)).outcome is outcome
    except GradingRefused:  # An argument's predicate need not accept generated values.
        return False


@lru_cache(maxsize=1024)  # Most trials have equal results, which can share one object.
def _create_result(
    name: str,
    evaluation: CheckEvaluation,
    cites: tuple[int, ...],
    advisory: bool,
    measure: Measure | None,
) -> CheckResult:
    expected_label = measure.expected_label if measure else None
    return CheckResult(
        name,
        advisory=advisory,
        higher_is_better=measure.higher_is_better if measure and expected_label is None else None,
        expected_label=expected_label,
        **evaluation._replace(cites=cites)._asdict(),
    )


def create_crash_error(name: str, error: BaseException) -> GradingRefused:
    detail = f"{name} raised {type(error).__name__}: {error}"
    return GradingRefused(RefusalReason.CHECK_CRASHED, detail)


def build_check_name(name: str | None, kind: str, /, *values: object, **options: object) -> str:
    """Return `name`, or by default the constructor call, such as `contains('Paris')`."""
    if name is not None:
        return name
    arguments = [*map(format_stable_repr, values)]
    arguments += [
        f"{key}={format_stable_repr(value)}" for key, value in options.items() if value is not None
    ]
    return f"{kind}({', '.join(arguments)})"


def quote_text(text: str) -> str:
    """Truncate and quote an agent's text for a detail."""
    return repr(truncate_text(text, 200))


def decide_count(
    count: float,
    *,
    minimum: float = 0,
    maximum: float = math.inf,
    uncertain: Sequence[str] = (),
    gap: str | None,
    describe_pass: Callable[[], str],
    describe_failure: Callable[[], str],
) -> CheckEvaluation:
    """Decide whether the true count of some occurrence is within `minimum` and `maximum`.

    Partial evidence gives only a lower bound on the count, and absent evidence a lower bound of 0.
    The result is decided only if every count that the evidence admits gives the same outcome.

    Args:
        count: The occurrences that are certain.
        minimum: 1 for a check that requires something.
        maximum: 0 for a check that forbids something.
        uncertain: One reason for each item that may or may not be an occurrence.
        gap: Why the evidence is partial or absent, or `None` if it is complete.
        describe_pass: Builds the detail of a pass.
        describe_failure: Builds the detail of a failure.
    """
    upper_bound = math.inf if gap else count + len(uncertain)
    if minimum <= count and upper_bound <= maximum:
        return create_pass(describe_pass())
    if count > maximum or upper_bound < minimum:
        return create_failure(describe_failure())
    return create_undecided(uncertain[0] if uncertain else gap or "")
