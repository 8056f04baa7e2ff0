"""One trial as terminal text: its checks and its transcript."""

from evalkit._utils.json_value import to_text
from evalkit._utils.text import format_count, truncate_text
from evalkit.core.attachments import describe_attachment
from evalkit.core.ledger import Entry, Ledger, Sent
from evalkit.core.outcomes import CheckResult
from evalkit.core.tool_calls import ToolCall
from evalkit.reports.blocks import Styled, Text, quote_lines, render_terminal_line
from evalkit.reports.observations import format_observations
from evalkit.reports.styles import format_single_line
from evalkit.results.observations import read_observations
from evalkit.results.trial import Trial

_BRIEF_TEXT_LIMIT, _FULL_TEXT_LIMIT = 400, 100_000  # Characters of one text.
_TRAILING_ENTRY_COUNT = 4
_TRACEBACK_LINE_COUNT = 8


def render_trial_lines(trial: Trial, *, verbose: bool, repeats: int = 1) -> list[str]:
    """Render a heading, checks and transcript. Unless `verbose`, only what explains the status."""
    limit, case = _FULL_TEXT_LIMIT if verbose else _BRIEF_TEXT_LIMIT, trial.case
    repeat = f", repeat {trial.repeat}" if repeats > 1 or trial.repeat else ""
    heading: Text = [
        Styled(trial.status.upper(), trial.status),
        " ",
        Styled(str(case.id), "bold"),
        f" on {trial.target}{repeat}",
    ]
    name, expected = map(format_single_line, (case.description.name, case.description.expected))
    lines = [
        f"{render_terminal_line(heading)}  {render_terminal_line(Styled(str(case.origin), 'dim'))}",
        f"  {name}. Expected: {expected}",
    ]
    if trial.refusal is not None or trial.unmet:
        reason: Text = [Styled(trial.status, trial.status), f" {trial.reason}"]
        lines.append(f"  {render_terminal_line(reason, 2 * limit)}")
    checks = trial.checks if verbose else trial.blocking_checks
    lines += [line for check in checks for line in _render_check(check, 2 * limit)]
    if trial.refusal is not None and trial.refusal.traceback:
        frames = trial.refusal.traceback.rstrip().split("\n")
        if len(frames) > 1:  # One line alone only repeats the reason.
            lines += _quote_text(
                "\n".join(frames if verbose else frames[-_TRACEBACK_LINE_COUNT:]), 4 * limit
            )
    if trial.judgment is not None and trial.judgment.problem and trial.judgment.answer:
        lines += _quote_text(f"the judge said: {trial.judgment.answer}", limit)
    ledger = trial.ledger
    indexes = range(len(ledger)) if verbose else _select_relevant_indexes(trial, ledger)
    lines += _render_ledger(ledger, list(indexes), limit)
    return lines + _render_observations(ledger, limit, verbose=verbose)


def render_ledger_lines(ledger: Ledger) -> list[str]:
    """Render a whole transcript, with nothing about its checks or its target."""
    lines = _render_ledger(ledger, list(range(len(ledger))), _FULL_TEXT_LIMIT)
    return lines + _render_observations(ledger, _FULL_TEXT_LIMIT, verbose=True)


def _render_observations(ledger: Ledger, limit: int, *, verbose: bool) -> list[str]:
    observations = read_observations(ledger)
    texts = format_observations(observations, verbose=verbose) if observations else ()
    return [line for text in texts for line in _quote_text(text, limit)]


def _render_check(check: CheckResult, limit: int) -> list[str]:
    summary, _, output = check.detail.partition("\n")
    labels = ["advisory"] * check.advisory + ["judged"] * check.judged
    labels += [f"cites {', '.join(f'[{index}]' for index in check.cites)}"] * bool(
        check.judged and check.cites
    )
    note = f" ({', '.join(labels)})" if labels else ""
    spans: Text = [
        Styled(check.outcome, check.outcome),
        f" {check.name}",
        f"{note}: ",
        summary,
    ]
    line = f"  {render_terminal_line(spans, limit)}"
    return [line, *_quote_text(output, 2 * limit)] if output.strip() else [line]


def _select_relevant_indexes(trial: Trial, ledger: Ledger) -> list[int]:
    """Select the last entries, and each entry that a blocking check cites with its predecessor."""
    cited = {index for check in trial.blocking_checks for index in check.cites}
    selected = {
        *cited,
        *(p - 1 for p in cited),
        *range(len(ledger) - _TRAILING_ENTRY_COUNT, len(ledger)),
    }
    return sorted(index for index in selected if 0 <= index < len(ledger))


def _render_ledger(ledger: Ledger, indexes: list[int], limit: int) -> list[str]:
    conversations = list(dict.fromkeys(entry.conversation.id for entry in ledger))
    lines: list[str] = []
    previous, current = -1, ""
    for index in indexes:
        entry = ledger[index]
        if index > previous + 1:
            lines += _quote_text(f"({format_count(index - previous - 1, 'entry')} left out)", limit)
        if len(conversations) > 1 and entry.conversation.id != current:
            current = entry.conversation.id
            stage = "" if entry.graded else ", set-up"
            lines += _quote_text(
                f"-- conversation {conversations.index(current) + 1}{stage}", limit
            )
        files = [f"    attachment: {describe_attachment(item)}" for item in entry.attachments]
        for text in [*_format_entry(index, entry), *files]:
            lines += _quote_text(text, limit)
        previous = index
    return lines


def _format_entry(index: int, entry: Entry) -> list[str]:
    speaker = f"[{index}] {entry.sender}"
    if isinstance(entry, Sent):
        decisions = [
            f"{speaker} {'approves' if approval.approved else 'denies'} {approval.call.name}"
            for approval in entry.approvals
        ]
        return decisions or [f"{speaker}{'' if entry.addressed else ' (aside)'}: {entry.text}"]
    reply = entry.reply
    return [
        f"{speaker}: {reply.text or '(no text)'}{' (cut off)' if reply.cut_off else ''}",
        *(f"    said on the way: {text}" for text in reply.interim),
        *(f"    {line}" for call in reply.tool_calls or () for line in _format_call(call)),
        *(f"    delegates to {name}" for name in reply.delegations or ()),
        *([] if reply.output is None else [f"    output: {to_text(reply.output)}"]),
        *(f"    partial {gap.kind.replace('_', ' ')}: {gap.reason}" for gap in reply.gaps),
    ]


def _format_call(call: ToolCall) -> list[str]:
    result = "" if call.result is None else f" -> {to_text(call.result)}"
    lines = [f"{call.state} {call.name}({to_text(call.arguments)}){result}"]
    if call.raw_arguments is not None:
        lines.append(f"  raw arguments: {to_text(call.raw_arguments)}")
    if call.aliases:
        lines.append(f"  aliases: {', '.join(call.aliases)}")
    return lines


def _quote_text(text: str, limit: int) -> list[str]:
    return quote_lines(truncate_text(text, limit))
