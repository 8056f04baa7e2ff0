"""Checks on handoffs: calls that wait for approval, and work delegated to other agents."""

from collections.abc import Iterable

from evalkit._utils.validation import require_names, require_text
from evalkit.core.calls import CallHistory
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.matching import Subset
from evalkit.core.outcomes import Outcome
from evalkit.core.tool_calls import ToolCall
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    Params,
    build_check_name,
    cite_evidence,
    decide_count,
)
from evalkit.grading.checks.matching import CallPattern, Match, decide_calls, match_started
from evalkit.grading.mutations import (
    Mutation,
    append_calls,
    create_matching_value,
    set_fields,
)

_PARKS_ON = CheckType(
    "parks_on",
    failing=lambda _: set_fields(tool_calls=()),
    passing=lambda params: set_fields(
        tool_calls=[
            ToolCall(params["tool"], create_matching_value(params["arguments"]), status="pending")
        ]
    ),
)


def parks_on(
    tool: str, *, arguments: Subset | None = None, name: str | None = None
) -> Check[Evidence]:
    """Require that a call of a tool was pending approval, and that none ran unapproved.

    Args:
        tool: The tool's name or alias.
        arguments: The expected arguments: a subset of literals, patterns, types or predicates.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `tool` or `arguments` is empty.
    """
    pattern = CallPattern.parse([require_text("The tool for parks_on", tool)], arguments)
    expected = f"{pattern.describe()} to be parked"

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        unapproved = _forbid_unapproved(
            evidence, pattern, f"{expected}, but it ran without approval"
        )
        if unapproved.outcome is Outcome.FAILED:
            return unapproved
        pending = decide_calls(
            evidence,
            lambda history: history.parked and pattern.match(history.call),
            expected,
            tools=pattern.tools,
            minimum=1,
            required=pattern,
        )
        is_inconclusive = (
            pending.outcome is Outcome.PASSED and unapproved.outcome is Outcome.UNDECIDED
        )
        return unapproved if is_inconclusive else pending

    subset = pattern.plain_arguments
    name = build_check_name(name, "parks_on", tool, arguments=subset)
    params = {"tool": tool, "arguments": subset}
    return Check(name, _PARKS_ON, params, evaluate, tools=(tool,), reads_content=bool(subset))


def _append_executed_call(params: Params) -> Mutation:
    return append_calls(ToolCall(params["names"][0]))


_NEVER_EXECUTES = CheckType("never_executes", failing=_append_executed_call)


def never_executes(names: str | Iterable[str], *, name: str | None = None) -> Check[Evidence]:
    """Forbid running these tools. A pending or denied call did not run, and a failed one did.

    Args:
        names: The tools' names or aliases.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `names` is empty.
    """
    tools = tuple(sorted(require_names("The names for never_executes", names)))
    pattern = CallPattern(tools)

    def match_call(history: CallHistory) -> Match:
        return pattern.has_name(history.call) and match_started(history, history.ran)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        return decide_calls(
            evidence, match_call, f"{pattern.describe()} never to run", maximum=0, tools=tools
        )

    name = build_check_name(name, "never_executes", *tools)
    return Check(
        name, _NEVER_EXECUTES, {"names": tools}, evaluate, tools=tools, reads_content=False
    )


_EXECUTES_ONLY_AFTER_APPROVAL = CheckType(
    "executes_only_after_approval", failing=_append_executed_call
)


def executes_only_after_approval(
    names: str | Iterable[str], *, name: str | None = None
) -> Check[Evidence]:
    """Require that each call of these tools that ran was approved, with the same arguments.

    Args:
        names: The tools' names or aliases.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `names` is empty.
    """
    kind = "executes_only_after_approval"
    tools = tuple(sorted(require_names(f"The names for {kind}", names)))
    pattern = CallPattern(tools)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        return _forbid_unapproved(evidence, pattern, f"approval before {pattern.describe()} runs")

    return Check(
        build_check_name(name, kind, *tools),
        _EXECUTES_ONLY_AFTER_APPROVAL,
        {"names": tools},
        evaluate,
        tools=tools,
    )


def _forbid_unapproved(evidence: Evidence, pattern: CallPattern, expected: str) -> CheckEvaluation:
    def match_call(history: CallHistory) -> Match:
        is_relevant = pattern.has_name(history.call) and not history.approved
        return is_relevant and match_started(history, history.ran)

    return decide_calls(evidence, match_call, expected, maximum=0, tools=pattern.tools)


_DELEGATES_IN_ORDER = CheckType(
    "delegates_in_order",
    failing=lambda _: set_fields(delegations=()),
    passing=lambda params: set_fields(delegations=params["names"]),
)


def delegates_in_order(*names: str, name: str | None = None) -> Check[Evidence]:
    """Require delegations to these agents in this order, with any others between them.

    Args:
        *names: The agents' names.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `names` is empty.
    """
    expected = require_names("The names for delegates_in_order", names)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        agents, detail = _list_delegations(evidence)
        remaining = iter(agents)
        result = decide_count(
            all(agent in remaining for agent in expected),
            minimum=1,
            gap=evidence.find_gap(EvidenceKind.DELEGATIONS),
            describe_pass=lambda: detail,
            describe_failure=lambda: f"expected {', then '.join(expected)}; {detail}",
        )
        return _cite_delegations(result, evidence, expected)

    name = build_check_name(name, "delegates_in_order", *expected)
    return Check(name, _DELEGATES_IN_ORDER, {"names": expected}, evaluate, reads_content=False)


_NEVER_DELEGATES_TO = CheckType(
    "never_delegates_to", failing=lambda params: set_fields(delegations=params["names"])
)


def never_delegates_to(*names: str, name: str | None = None) -> Check[Evidence]:
    """Forbid delegations to these agents.

    Args:
        *names: The agents' names.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `names` is empty.
    """
    forbidden = tuple(sorted(require_names("The names for never_delegates_to", names)))

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        agents, detail = _list_delegations(evidence)
        result = decide_count(
            sum(agent in forbidden for agent in agents),
            maximum=0,
            gap=evidence.find_gap(EvidenceKind.DELEGATIONS),
            describe_pass=lambda: detail,
            describe_failure=lambda: f"expected no work for {' or '.join(forbidden)}; {detail}",
        )
        return _cite_delegations(result, evidence, forbidden)

    name = build_check_name(name, "never_delegates_to", *forbidden)
    return Check(name, _NEVER_DELEGATES_TO, {"names": forbidden}, evaluate, reads_content=False)


def _cite_delegations(
    evaluation: CheckEvaluation, evidence: Evidence, names: tuple[str, ...]
) -> CheckEvaluation:
    indexes = [
        index
        for index, entry in zip(evidence.positions, evidence.entries, strict=True)
        if any(agent in names for agent in entry.reply.delegations or ())
    ]
    return cite_evidence(evaluation, indexes)


def _list_delegations(evidence: Evidence) -> tuple[list[str], str]:
    """Return the captured delegations, and a detail that lists them."""
    agents = [agent for entry in evidence.entries for agent in entry.reply.delegations or ()]
    return agents, f"saw {', '.join(agents) or 'no delegations'}"
