"""A trial's state changes, faults and misreported calls as lines of text."""

from collections.abc import Iterator

from evalkit._utils.text import format_count
from evalkit.core.state import StateChange
from evalkit.results.observations import Observations, format_line_diff

_BRIEF_ITEM_LIMIT, _FULL_ITEM_LIMIT = 8, 1_000
_BRIEF_DIFF_LINE_LIMIT = 12


def format_observations(observations: Observations, *, verbose: bool) -> Iterator[str]:
    """Yield unescaped lines. Unless `verbose`, long lists and diffs are truncated."""
    limit = _FULL_ITEM_LIMIT if verbose else _BRIEF_ITEM_LIMIT
    changes, misreports = observations.changes, observations.misreports
    if changes is None:
        summary = "state not captured"
    else:
        summary = format_count(len(changes), "change") if changes else "state unchanged"
    yield f"-- environment {observations.name}: {summary}"
    for change in (changes or ())[:limit]:
        yield from _format_change(change, verbose)
    if changes and changes[limit:]:
        yield f"    ({format_count(len(changes) - limit, 'more change')})"
    if observations.gap:
        yield f"    partial state: {observations.gap}"
    for description, calls in observations.faults:
        if calls:
            suffix = f" and {format_count(len(calls) - 1, 'more call')}" if calls[1:] else ""
            yield f"    fault fired: {description} on {calls[0]}{suffix}"
        else:
            yield f"    fault never fired: {description}"
    for misreport in misreports[:limit]:
        yield f"    misreported: {misreport.describe()}"
    if misreports[limit:]:
        yield f"    ({format_count(len(misreports) - limit, 'more misreported call')})"


def _format_change(change: StateChange, verbose: bool) -> Iterator[str]:
    if not (lines := format_line_diff(change)):
        yield f"    {change.describe()}"
        return
    yield f"    {change.path}: {change.kind}{f' (by {change.tool})' if change.tool else ''}"
    limit = len(lines) if verbose else _BRIEF_DIFF_LINE_LIMIT
    yield from (f"      {line}" for line in lines[:limit])
    if lines[limit:]:
        yield "      (the diff continues)"
