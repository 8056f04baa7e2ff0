"""What a trial's environment observed, in the form that reports display."""

from itertools import islice
from typing import NamedTuple
lazy import difflib

from evalkit._utils.text import format_count
from evalkit.core.events import CallMisreported, CallObserved, EnvironmentOpened, StateCaptured
from evalkit.core.ledger import Ledger
from evalkit.core.state import StateChange, format_state_value

_MAX_DIFF_LINES = 200
# `difflib` takes quadratic time at worst.
_MAX_COMPARED_LINES = 2_000
_CONTEXT_LINES = 2


class FaultSummary(NamedTuple):
    """A fault of the case, and the calls on which it fired."""

    description: str
    calls: list[str]


class Observations(NamedTuple):
    """A ledger's environment events. `changes` is `None` if the state was not captured."""

    name: str
    changes: tuple[StateChange, ...] | None
    gap: str | None
    faults: list[FaultSummary]
    misreports: list[CallMisreported]


def read_observations(ledger: Ledger) -> Observations | None:
    """Return what the ledger's environment observed, or `None` if the trial had none."""
    opened = next((e for e in ledger.events if isinstance(e, EnvironmentOpened)), None)
    if opened is None:
        return None
    state = next((e for e in ledger.events if isinstance(e, StateCaptured)), None)
    calls = [event for event in ledger.events if isinstance(event, CallObserved)]
    faults = [
        FaultSummary(
            description,
            [
                f"{event.call.name}({format_state_value(event.call.arguments)})"
                for event in calls
                if event.fault_index == index
            ],
        )
        for index, description in enumerate(opened.faults)
    ]
    misreports = [event for event in ledger.events if isinstance(event, CallMisreported)]
    if state is None:
        return Observations(opened.name, None, None, faults, misreports)
    return Observations(opened.name, state.changes, state.gap, faults, misreports)


def format_line_diff(change: StateChange) -> list[str]:
    """Return a unified diff if `change` concerns text of several lines, and otherwise nothing."""
    texts = ["" if value is None else value for value in (change.before, change.after)]
    if not all(isinstance(text, str) for text in texts) or "\n" not in "".join(texts):
        return []
    if any(text.startswith("<file:binary") for text in texts):
        return ["(binary content)"]
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in texts)
    pairs = enumerate(zip(before, after, strict=False))
    first_index = next((i for i, (old, new) in pairs if old != new), min(len(before), len(after)))
    start = max(first_index - _CONTEXT_LINES, 0)
    end = start + _MAX_COMPARED_LINES
    matcher = difflib.SequenceMatcher(None, before[start:end], after[start:end])
    lines: list[str] = []
    for group in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        lines.append(f"@@ line {start + group[0][3] + 1} @@")
        for tag, old_start, old_end, new_start, new_end in group:
            old_lines = before[start + old_start : start + old_end]
            lines += [f"{' ' if tag == 'equal' else '-'}{line}" for line in old_lines]
            if tag != "equal":
                lines += [f"+{line}" for line in after[start + new_start : start + new_end]]
    notes = []
    if len(lines) > _MAX_DIFF_LINES:
        notes.append(f"({format_count(len(lines) - _MAX_DIFF_LINES, 'more line')})")
    if before[end:] != after[end:]:
        notes.append(f"(lines after {end:,} also differ)")
    return [*islice(lines, _MAX_DIFF_LINES), *notes]
