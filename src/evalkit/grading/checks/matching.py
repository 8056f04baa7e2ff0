"""Matching values and tool calls against expected literals, patterns and predicates."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

from evalkit._utils.json_value import to_text
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit.core.calls import CallHistory
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Replied
from evalkit.core.matching import (
    Expected,
    Subset,
    format_stable_repr,
    parse_expected,
)
from evalkit.core.messages import UNPARSED_ARGUMENTS
from evalkit.core.outcomes import Outcome
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import CheckEvaluation, cite_calls, decide_count

_MAX_LISTED_CALLS = 6
# Deliberately broad, since a match only makes a check undecided. `"error": null` is no match.
_ERROR_TERMS = (
    r"(?i)(?:error|exception|fail|traceback|invalid|unable|unavailable|unauthori[sz]ed|denied"
    r"|forbidden|refused|rejected|declined|timed? ?out|cannot|can't|could(?: not|n't)|no such"
    r"|not (?:found|allowed|permitted)|does not exist)(?!\w*\W: ?(?:null|none|false|0\b|\[]|\"\"))"
    r"|\b(?:ok|success)\W: ?false"
)


@frozen
class Unknown:
    """The evidence does not show whether a call matches. `error` is a predicate's exception."""

    reason: str
    error: Exception | None = None


type Match = bool | Unknown


@frozen
class CallPattern:
    """A call of one of `tools`, by name or alias, with the expected `arguments` if any."""

    tools: Collection[str]
    arguments: Expected | None = None

    @classmethod
    def parse(cls, tools: Collection[str], arguments: Subset | None) -> Self:
        return cls(tools, None if arguments is None else parse_expected("arguments", arguments))

    @property
    def plain_arguments(self) -> dict[str, Any] | None:
        return None if self.arguments is None else self.arguments.plain

    def describe(self) -> str:
        tools = " or ".join(self.tools)
        return (
            f"{tools} with {format_stable_repr(self.arguments.plain)}" if self.arguments else tools
        )

    def has_name(self, call: ToolCall) -> bool:
        return call.name in self.tools or any(alias in self.tools for alias in call.aliases)

    def match(self, call: ToolCall, *, lenient: bool = False) -> Match:
        """Match `call`. With `lenient`, for checks that forbid, its raw arguments count too."""
        if not self.has_name(call):
            return False
        match = self._match_arguments(call.name, call.arguments, lenient)
        if match is True or call.raw_arguments is None:
            return match
        raw_match = self._match_arguments(call.name, call.raw_arguments, lenient)
        if lenient:
            return True if raw_match is True else match
        # Validation may have changed only the type, as from 9.5 to a `Decimal`.
        is_converted = raw_match is True and self._match_arguments(call.name, call.arguments, True)
        return True if is_converted else match

    def _match_arguments(self, tool: str, arguments: dict[str, Any], lenient: bool) -> Match:
        if self.arguments is None:
            return True
        if UNPARSED_ARGUMENTS in arguments and UNPARSED_ARGUMENTS not in self.arguments.plain:
            return Unknown(f"the arguments of a call of {tool} could not be parsed")
        try:
            return self.arguments.find_mismatch(arguments, lenient=lenient) is None
        except Exception as error:  # Another call may decide the check.
            return Unknown(str(error), error)


def match_all(first: Match, second: Callable[[], Match]) -> Match:
    """Return the three-valued conjunction of `first` and `second()`."""
    if first is False or (other := second()) is False:
        return False
    return other if first is True else first


def match_started(history: CallHistory, has_run: bool) -> Match:
    """Return `has_run`, or `Unknown` if the call may have run without being reported."""
    if not history.may_have_run:
        return has_run
    call = format_calls([history.call])
    if history.is_pending:
        return Unknown(f"{call} was approved, and its result was never reported")
    return Unknown(
        f"it is not known whether the agent's code obeyed the denial of {call}; "
        "for a graph, give langgraph_target(obeyed=)"
    )


def match_completed(history: CallHistory, evidence: Evidence) -> Match:
    """Return whether the call ran to its end, or `Unknown` if the evidence does not show that.

    In a recording that does not flag failures, the call's result is the only evidence.
    """
    call = history.call
    if call.status is not CallStatus.EXECUTED:
        return match_started(history, call.took_effect)
    entry = evidence.ledger[history.reference.entry_index]
    gaps = entry.reply.gaps if isinstance(entry, Replied) else ()
    for gap in gaps:
        if gap.kind is EvidenceKind.TOOL_ERRORS and _may_be_error(call.result):
            return Unknown(f"{format_calls([call])} may have failed: {gap.reason}")
    return match_started(history, True)


def _may_be_error(result: object) -> bool:
    return result is None or re.search(_ERROR_TERMS, to_text(result)) is not None


def decide_calls(
    evidence: Evidence,
    match: Callable[[CallHistory], Match],
    expected: str,
    *,
    minimum: int = 0,
    maximum: float = math.inf,
    required: CallPattern | None = None,
    tools: Collection[str] = (),
) -> CheckEvaluation:
    """Decide whether the number of calls that `match` is within `minimum` and `maximum`.

    It cites the matches. If there are too few, it cites every call of the `required` tool.
    `tools` are the only tools whose calls can match, if `match` has such a restriction.
    """
    histories = evidence.call_histories
    results = [(history.call, match(history)) for history in histories]
    matches = [call for call, result in results if result is True]
    unknowns = [result for _, result in results if isinstance(result, Unknown)]

    def describe_calls(relevant: list[ToolCall]) -> str:
        return f"saw {format_calls(relevant or [call for call, _ in results])}"

    result = decide_count(
        len(matches),
        minimum=minimum,
        maximum=maximum,
        uncertain=[unknown.reason for unknown in unknowns],
        gap=evidence.find_call_gap(tools),
        describe_pass=lambda: describe_calls(matches),
        describe_failure=lambda: f"expected {expected}, {describe_calls(matches)}",
    )
    is_undecided = result.outcome is Outcome.UNDECIDED
    cited = [
        history
        for history, (call, matched) in zip(histories, results, strict=True)
        if matched is True
        or (is_undecided and matched is not False)
        or (required and len(matches) < minimum and required.has_name(call))
    ]
    return cite_calls(raise_if_decisive(result, unknowns), cited)


def raise_if_decisive(result: CheckEvaluation, unknowns: Iterable[Unknown]) -> CheckEvaluation:
    """Return `result`, or raise the exception of a predicate that left it undecided."""
    if result.outcome is Outcome.UNDECIDED:
        for unknown in unknowns:
            if unknown.error is not None:
                raise unknown.error
    return result


def format_calls(calls: Iterable[ToolCall]) -> str:
    all_calls = list(calls)
    texts = [_format_call(call) for call in all_calls[:_MAX_LISTED_CALLS]]
    if len(all_calls) > _MAX_LISTED_CALLS:
        texts.append(f"{len(all_calls) - _MAX_LISTED_CALLS} more")
    return ", ".join(texts) or "no calls"


def _format_call(call: ToolCall) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
    status = "" if call.status == "executed" else f" {call.status}"
    return f"{call.name}({truncate_text(arguments, 160)}){status}"
