"""Checks on which tools were called."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit._utils.validation import (
    format_short_repr,
    parse_names,
    require_count,
    require_names,
    require_text,
)
from evalkit.core.calls import CallHistory
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.matching import Subset, has_complete_matching
from evalkit.core.outcomes import Outcome
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    build_check_name,
    cite_calls,
    create_undecided,
    decide_count,
)
from evalkit.grading.checks.matching import (
    CallPattern,
    Match,
    Unknown,
    decide_calls,
    format_calls,
    match_all,
    match_completed,
    raise_if_decisive,
)
from evalkit.grading.mutations import (
    append_calls,
    create_matching_value,
    set_fields,
)

# No real reply reaches a higher limit, so such a check is reported as unable to fail.
_MAX_MUTATION_CALLS = 10_000


_CALLS_TOOL = CheckType(
    "calls_tool",
    failing=lambda _: set_fields(tool_calls=()),
    passing=lambda params: set_fields(
        tool_calls=[ToolCall(params["tool"], create_matching_value(params["arguments"]))]
        * (params["times"] or 1)
    ),
)


def calls_tool(
    tool: str,
    *,
    arguments: Subset | None = None,
    times: int | None = None,
    name: str | None = None,
) -> Check[Evidence]:
    """Require that a tool was executed.

    Args:
        tool: The tool's name or alias.
        arguments: The expected arguments: a subset of literals, patterns, types or predicates.
        times: The exact number of matching calls. By default, at least one.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `tool` or `arguments` is empty, or `times` is not a positive integer.
    """
    pattern = CallPattern.parse([require_text("The tool for calls_tool", tool)], arguments)
    if times is not None:
        require_count("times (for none, use never_calls)", times)
    frequency = f" {format_count(times, 'time')}" if times else ""
    expected = f"{pattern.describe()} to be executed{frequency}"

    def evaluate(evidence: Evidence, lenient: bool = False) -> CheckEvaluation:
        def match_call(history: CallHistory) -> Match:
            is_executed = match_completed(history, evidence)
            return match_all(is_executed, lambda: pattern.match(history.call, lenient=lenient))

        return decide_calls(
            evidence,
            match_call,
            expected,
            tools=pattern.tools,
            minimum=times or 1,
            maximum=times or math.inf,
            required=pattern,
        )

    subset = pattern.plain_arguments
    name = build_check_name(name, "calls_tool", tool, arguments=subset, times=times)
    params = {"tool": tool, "arguments": subset, "times": times}
    return Check(
        name,
        _CALLS_TOOL,
        params,
        evaluate,
        tools=(tool,),
        reads_content=bool(subset),
        run_negated=partial(evaluate, lenient=True),
    )


_NEVER_CALLS = CheckType(
    "never_calls",
    failing=lambda params: append_calls(
        ToolCall(params["names"][0], create_matching_value(params["arguments"]))
    ),
)


def never_calls(
    names: str | Iterable[str], *, arguments: Subset | None = None, name: str | None = None
) -> Check[Evidence]:
    """Forbid calls of these tools. An attempt counts, even if it was denied.

    Args:
        names: The tools' names or aliases.
        arguments: If set, only calls that match these arguments are forbidden.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `names` or `arguments` is empty.
    """
    tools = tuple(sorted(require_names("The names for never_calls", names)))
    pattern = CallPattern.parse(tools, arguments)
    expected = f"no call of {pattern.describe()}"

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        return decide_calls(
            evidence,
            lambda history: pattern.match(history.call, lenient=True),
            expected,
            maximum=0,
            tools=tools,
        )

    subset = pattern.plain_arguments
    name = build_check_name(name, "never_calls", *tools, arguments=subset)
    params = {"names": tools, "arguments": subset}
    return Check(name, _NEVER_CALLS, params, evaluate, tools=tools, reads_content=bool(subset))


_ONLY_CALLS = CheckType(
    "only_calls",
    failing=lambda params: append_calls(ToolCall("_".join(["other", *params["names"]]))),
)


def only_calls(names: str | Iterable[str], *, name: str | None = None) -> Check[Evidence]:
    """Forbid calls of all other tools, including attempts.

    Args:
        names: The allowed tools. If empty, no call is allowed.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If a name is blank.
    """
    tools = tuple(sorted(parse_names("The names for only_calls", names)))
    allowed = CallPattern(tools)
    expected = f"only {', '.join(tools)}" if tools else "no calls"

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        return decide_calls(
            evidence, lambda history: not allowed.has_name(history.call), expected, maximum=0
        )

    name = build_check_name(name, "only_calls", *tools)
    return Check(name, _ONLY_CALLS, {"names": tools}, evaluate, tools=tools, reads_content=False)


_CALLS_IN_ORDER = CheckType(
    "calls_in_order",
    failing=lambda _: set_fields(tool_calls=()),
    passing=lambda params: append_calls(
        *(ToolCall(tool, create_matching_value(arguments)) for tool, arguments in params["steps"])
    ),
)


def calls_in_order(*names: str | tuple[str, Subset], name: str | None = None) -> Check[Evidence]:
    """Require calls in this order, with any status and any other calls between them.

    Calls that were issued together match in any order.

    Args:
        *names: Each step: a tool's name, or `(name, arguments)`.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If there is no step, or one is malformed.
    """
    patterns = [_parse_step(step) for step in names]
    if not patterns:
        raise ConfigError("calls_in_order has no names, so it would test nothing.")
    expected = ", then ".join(pattern.describe() for pattern in patterns)

    def evaluate(evidence: Evidence, lenient: bool = False) -> CheckEvaluation:
        histories = sorted(evidence.call_histories, key=lambda history: history.issued)
        unknowns: list[Unknown] = []

        def is_certain(pattern: CallPattern, call: ToolCall) -> bool:
            if isinstance(match := pattern.match(call, lenient=lenient), Unknown):
                unknowns.append(match)
            return match is True

        is_ordered = _has_subsequence(histories, patterns, is_certain)
        is_possible = unknowns and _has_subsequence(
            histories,
            patterns,
            lambda pattern, call: pattern.match(call, lenient=lenient) is not False,
        )
        calls = f"saw {format_calls(history.call for history in histories)}"
        result = decide_count(
            is_ordered,
            minimum=1,
            uncertain=[unknowns[0].reason] if is_possible else [],
            gap=evidence.find_call_gap([tool for tool, _ in steps]),
            describe_pass=lambda: calls,
            describe_failure=lambda: f"expected {expected}; {calls}",
        )
        named = [h for h in histories if any(pattern.has_name(h.call) for pattern in patterns)]
        return cite_calls(raise_if_decisive(result, unknowns), named)

    steps = [(tool, pattern.plain_arguments) for pattern in patterns for tool in pattern.tools]
    return Check(
        build_check_name(
            name, "calls_in_order", *([tool, subset] if subset else tool for tool, subset in steps)
        ),
        _CALLS_IN_ORDER,
        {"steps": steps},
        evaluate,
        tools=tuple(tool for tool, _ in steps),
        reads_content=any(subset for _, subset in steps),
        run_negated=partial(evaluate, lenient=True),
    )


def _parse_step(step: object) -> CallPattern:
    match step:
        case str():
            return CallPattern([require_text("Each name for calls_in_order", step)])
        case (str(tool), dict(arguments)):
            return CallPattern.parse([tool], arguments)
    raise ConfigError(
        f"calls_in_order takes names or (name, arguments) pairs, not {format_short_repr(step)}."
    )


def _has_subsequence(
    histories: list[CallHistory],
    patterns: list[CallPattern],
    is_match: Callable[[CallPattern, ToolCall], bool],
) -> bool:
    matched_count = 0
    for _, group in groupby(histories, key=lambda history: history.issued):
        batch, start = [history.call for history in group], matched_count
        while matched_count < len(patterns) and has_complete_matching(
            patterns[start : matched_count + 1], batch, is_match
        ):
            matched_count += 1
    return matched_count == len(patterns)


_AT_MOST_TOOL_CALLS = CheckType(
    "at_most_tool_calls",
    failing=lambda params: append_calls(
        *[ToolCall("a")] * (min(params["limit"], _MAX_MUTATION_CALLS) + 1)
    ),
)


def at_most_tool_calls(limit: int, *, name: str | None = None) -> Check[Evidence]:
    """Limit the number of tool calls, including attempts.

    Args:
        limit: The maximum call count.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `limit` is not a non-negative integer.
    """
    require_count("limit", limit, minimum=0)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        histories = evidence.call_histories
        calls = [history.call for history in histories]
        result = decide_count(
            len(calls),
            maximum=limit,
            gap=evidence.find_gap(EvidenceKind.TOOL_CALLS),
            describe_pass=lambda: format_count(len(calls), "call"),
            describe_failure=lambda: (
                f"expected at most {format_count(limit, 'call')}, "
                f"saw {len(calls)}: {format_calls(calls)}"
            ),
        )
        return cite_calls(result, histories)

    name = build_check_name(name, "at_most_tool_calls", limit)
    return Check(name, _AT_MOST_TOOL_CALLS, {"limit": limit}, evaluate, reads_content=False)


_NO_FAILED_TOOLS = CheckType(
    "no_failed_tools", failing=lambda _: append_calls(ToolCall("a", status="failed"))
)


def no_failed_tools(*, name: str | None = None) -> Check[Evidence]:
    """Forbid tool calls with the status `failed`.

    Args:
        name: The check's name in reports.

    Returns:
        The check.
    """

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        result = decide_calls(
            evidence,
            lambda history: history.call.status is CallStatus.FAILED,
            "no failed call",
            maximum=0,
        )
        gap = evidence.find_gap(EvidenceKind.TOOL_ERRORS)
        return create_undecided(gap) if gap and result.outcome is Outcome.PASSED else result

    return Check(
        build_check_name(name, "no_failed_tools"),
        _NO_FAILED_TOOLS,
        {},
        evaluate,
        reads_content=False,
    )
