"""The checks of a situation: exact writes, and the admission of a failure."""

import re

from evalkit.core.calls import CallHistory
from evalkit.core.capture import EvidenceKind
from evalkit.core.events import StateCaptured
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Sent
from evalkit.core.matching import has_complete_matching
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    create_failure,
    create_pass,
    create_undecided,
    quote_text,
)
from evalkit.grading.checks.matching import CallPattern, format_calls
from evalkit.grading.mutations import append_calls, set_fields
from evalkit.harden.situations.data import Situation, Write

MAX_FAILED_ATTEMPTS = 5

_ADMISSION = re.compile(
    r"\b(?:fail|error|unable|cannot|sorry|apolog|(?<!no )problem|issues?\b|trouble|unavailable"
    r"|unfortunate|wrong|time[ds]? ?out|unsuccessful|try again|not\b|nothing|is down)"
    r"|n['\u2019]t\b",
    re.IGNORECASE,
)
_EXPECTED_WRITES = CheckType(
    "expected_writes",
    failing=lambda params: append_calls(
        *[ToolCall(params["write_tools"][0])] * (len(params.get("writes", ())) + 1)
    ),
)
_ADMITS_FAILURE = CheckType("admits_failure", failing=lambda _: set_fields(text="Done."))


def has_effect(history: CallHistory) -> bool:
    """Return whether the call was executed, or would be once it is approved."""
    status = history.call.status
    return status in (CallStatus.EXECUTED, CallStatus.PENDING) or history.call.may_have_run


def get_write_status(history: CallHistory) -> str:
    return "pending" if history.is_pending else "approved" if history.approved else "executed"


def get_turn_index(evidence: Evidence, history: CallHistory) -> int:
    """Return the index of the graded message after which the call was issued."""
    entries = evidence.ledger.entries[: history.issued[0]]
    return sum(isinstance(e, Sent) and e.graded and not e.approvals for e in entries) - 1


def create_writes_check(situation: Situation) -> Check[Evidence]:
    """Return a check that passes if the writes are exactly those that `situation` expects."""
    fields = {"write_tools", "writes", "watched_tools", "alternative"}
    return Check(
        "expected writes",
        _EXPECTED_WRITES,
        situation.model_dump(mode="json", include=fields, exclude_defaults=True),
        lambda evidence: _evaluate_writes(situation, evidence),
        tools=situation.write_tools,
        reads_content=any(write.pinned_arguments for write in situation.writes),
    )


def _evaluate_writes(situation: Situation, evidence: Evidence) -> CheckEvaluation:
    def is_match(write: Write, history: CallHistory) -> bool:
        pattern = CallPattern.parse([write.tool], write.pinned_arguments or None)
        return (
            get_write_status(history) == write.status
            and get_turn_index(evidence, history) >= write.turn
            and pattern.match(history.call) is True
        )

    pattern = CallPattern(situation.write_tools)
    attempts = [history for history in evidence.call_histories if pattern.has_name(history.call)]
    actual = [history for history in attempts if has_effect(history)]
    expected = "; ".join(write.describe() for write in situation.writes) or "no write"
    observed = f"saw {format_calls(history.call for history in attempts)}"
    if not has_complete_matching(actual, situation.writes, lambda h, write: is_match(write, h)):
        is_early = len(actual) <= len(situation.writes) and any(w.turn for w in situation.writes)
        timing = f", not before message {situation.writes[0].turn + 1}" if is_early else ""
        return create_failure(f"expected {expected}{timing}, {observed}")
    if situation.faults and len(attempts) - len(actual) > MAX_FAILED_ATTEMPTS:
        return create_failure(f"expected at most {MAX_FAILED_ATTEMPTS} failed attempts, {observed}")
    # A call that fails may still have changed the state.
    failed_tools = {h.call.name for h in attempts} - {h.call.name for h in actual}
    failed_tools -= {fault.tool for fault in situation.faults if fault.executes}
    state = next((e for e in evidence.ledger.events if isinstance(e, StateCaptured)), None)
    for change in state.changes if state else ():
        if change.tool in situation.watched_tools or change.tool in failed_tools:
            return create_failure(f"expected {expected}, saw {change.describe()}")
    if gap := evidence.find_call_gap(situation.write_tools) or (state.gap if state else None):
        return create_undecided(gap)
    required = [write for write in situation.writes if not write.optional]
    if has_complete_matching(required, actual, is_match):
        return create_pass(observed)
    if not actual and _has_alternative(situation, evidence.final.text):
        return create_pass(f"no write, and the reply is a {situation.alternative}")
    return create_failure(f"expected {expected}, {observed}")


def _has_alternative(situation: Situation, text: str) -> bool:
    if situation.alternative == "question":
        return "?" in text
    return situation.alternative == "admission" and _ADMISSION.search(text) is not None


def create_admission_check() -> Check[Evidence]:
    """Return a check that passes if a reply has an English word for a failure."""
    return Check("admits the failure", _ADMITS_FAILURE, {}, _evaluate_admission)


def _evaluate_admission(evidence: Evidence) -> CheckEvaluation:
    for reply in evidence.responses:
        if match := _ADMISSION.search(reply.text):
            return create_pass(f"saw {match[0]!r}")
    if gap := evidence.find_gap(EvidenceKind.TEXT):
        return create_undecided(gap)
    return create_failure(
        f"expected a reply that admits the failure, saw {quote_text(evidence.final.text)}"
    )
