"""Applying approval decisions for an agent that cannot resume a pending call by itself."""

from collections.abc import Iterable

import attrs

from evalkit._utils.json_value import to_text
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.tool_set import ToolSet
from evalkit.core.turns import Approval


async def execute_decisions(
    tools: ToolSet, approvals: Iterable[Approval]
) -> tuple[str, list[ToolCall]]:
    """Execute the approved calls. Return a message that tells the agent, and the executed calls."""
    lines, calls = [], []
    for approval in approvals:
        call = approval.call
        subject = f"Your call {call.name}({to_text(call.arguments)})"
        if not approval.approved:
            lines.append(f"{subject} was denied, and did not run. {approval.reason}".strip())
            continue
        arguments = call.arguments if call.raw_arguments is None else call.raw_arguments
        calls.append(await tools.aexecute(attrs.evolve(call, arguments=arguments)))
        outcome = "has run. Result" if calls[-1].status is CallStatus.EXECUTED else "failed. Error"
        lines.append(f"{subject} was approved, and {outcome}: {to_text(calls[-1].result)}")
    return "\n".join(lines), calls
