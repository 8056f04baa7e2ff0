"""Three-valued results."""

import traceback
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason, ServiceError
from evalkit._utils.records import frozen
from evalkit.core.tool_calls import ADDED_FIELD


class Outcome(StrEnum):
    """The result of a check: passed, failed, or undecided for lack of evidence."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


class Status(StrEnum):
    """A trial's outcome, or why it has none."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    ERRORED = "errored"
    SKIPPED = "skipped"


def get_worst_outcome(outcomes: Iterable[Outcome]) -> Outcome:
    """Return failed if any is, passed if all are and there is one, and otherwise undecided."""
    distinct_outcomes = set(outcomes)
    if Outcome.FAILED in distinct_outcomes:
        return Outcome.FAILED
    return (
        Outcome.PASSED
        if distinct_outcomes and Outcome.UNDECIDED not in distinct_outcomes
        else Outcome.UNDECIDED
    )


@frozen
class Measure:
    """A value that a check records in every trial: a score or a predicted label.

    Attributes:
        name: The check's name.
        higher_is_better: The direction of a score.
        expected_label: The correct class, or `None` for a score.
    """

    name: str
    higher_is_better: bool = True
    expected_label: str | None = None


@attrs.frozen(order=True)
class CallReference:
    """The location of a tool call: `ledger.entries[entry_index].reply.tool_calls[call_index]`.

    Attributes:
        entry_index: The ledger index of the reply that reports the call.
        call_index: The index in that reply's tool calls.
    """

    entry_index: int
    call_index: int


@frozen
class RatingScale:
    """The ratings that a judge may give.

    Attributes:
        ratings: The number of each level, in ascending order.
        minimum: The lowest rating that passes, or `None` if all do.
    """

    ratings: tuple[int, ...]
    minimum: float | None = None


@attrs.frozen(cache_hash=True)
class CheckResult:
    """The result of one check.

    Attributes:
        name: The check's name.
        outcome: Passed, failed or undecided.
        detail: The reason for the outcome.
        advisory: Whether the grade's outcome ignores this result.
        criterion: The question for a judge, if code left the check to one.
        judged: Whether a judge was asked, even if it did not decide.
        cites: The ledger indexes of the supporting entries.
        score: The finite number that the check measured, if any.
        higher_is_better: The direction of the score, or `None` if the check measures none.
        expected_label: The correct class, if the check predicts a label.
        predicted_label: The predicted class, if there was a prediction.
        cited_calls: The tool calls that decided the outcome. Their entries are in `cites`.
        scale: The levels of `criterion`, if the judge is to rate it.
        sources: The texts to which `criterion` refers, if it refers to any.
    """

    name: str
    outcome: Outcome
    detail: str
    advisory: bool = False
    criterion: str | None = None
    judged: bool = False
    cites: tuple[int, ...] = ()
    score: float | None = attrs.field(default=None, metadata=ADDED_FIELD)
    higher_is_better: bool | None = attrs.field(default=None, metadata=ADDED_FIELD)
    expected_label: str | None = attrs.field(default=None, metadata=ADDED_FIELD)
    predicted_label: str | None = attrs.field(default=None, metadata=ADDED_FIELD)
    cited_calls: tuple[CallReference, ...] = attrs.field(default=(), metadata=ADDED_FIELD)
    scale: RatingScale | None = attrs.field(default=None, metadata=ADDED_FIELD)
    sources: tuple[str, ...] | None = attrs.field(default=None, metadata=ADDED_FIELD)

    @property
    def awaits_judge(self) -> bool:
        """Whether the check is undecided only because no judge has been asked."""
        return self.criterion is not None and not self.judged


@frozen
class Grade:
    """The results of a grader's checks.

    Attributes:
        checks: One result for each check.
    """

    checks: tuple[CheckResult, ...]

    @property
    def outcome(self) -> Outcome:
        """The worst outcome among the checks that are not advisory."""
        return get_worst_outcome([check.outcome for check in self.checks if not check.advisory])


@frozen
class Refusal:
    """Why a trial could not be graded.

    Attributes:
        reason: The category of the failure.
        detail: A description of the failure.
        traceback: The traceback of the user's code, if it raised.
        fatal: Whether the error stopped the run. Resuming executes such a trial again.
        status: The HTTP status of a server's error response.
    """

    reason: RefusalReason
    detail: str
    traceback: str | None = None
    fatal: bool = False
    status: int | None = None

    @classmethod
    def from_error(cls, error: BaseException, reason: RefusalReason) -> Refusal:
        """Return the record of `error`. `reason` applies unless it is a `GradingRefused`."""
        cause: BaseException | None = error
        detail = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, GradingRefused):
            reason, detail, cause = error.reason, error.detail, error.__cause__
        if isinstance(error, ConfigError):
            detail = str(error)
        if isinstance(cause, ServiceError):
            # No traceback, since the frames are the HTTP client's.
            detail = str(error) if cause is error else detail
            return cls(reason, detail, fatal=cause.fatal, status=cause.status)
        return cls(reason, detail, None if cause is None else _format_user_traceback(cause))


def _format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error` without evalkit's own frames."""
    report = traceback.TracebackException.from_exception(error)
    package_directory = str(Path(__file__).parents[1])
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(package_directory)
    ]
    return "".join(report.format())
