"""The target's trial counts: overall, on the owner's cases and in each dimension."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from evalkit.core.outcomes import Status
from evalkit.harden.evidence import ResultIndex
from evalkit.harden.forged_cases import ForgedCase, is_recorded
from evalkit.harden.result import PassRate
from evalkit.suites.case import Case


def count_trials(
    cases: Sequence[Case[Any]], result_index: ResultIndex, target: str, repeats: int
) -> tuple[dict[Status, int], int, tuple[PassRate, ...]]:
    """Return the counts by status, the number of trials that did not run, and the groups."""
    counts = dict.fromkeys(Status, 0)
    missing_count = 0
    passes, attempts = Counter[str | None](), Counter[str | None]()
    for case in cases:
        if is_recorded(case):
            continue
        result = result_index.get_by_case(case.id.key).get(target)
        statuses = [trial.status for trial in result.trials] if result else []
        for status in statuses:
            counts[status] += 1
        missing_count += repeats - len(statuses)
        for group in (*([] if isinstance(case, ForgedCase) else [None]), *sorted(case.dimensions)):
            passes[group] += statuses.count(Status.PASSED)
            attempts[group] += len(statuses) - statuses.count(Status.SKIPPED)
    groups = (PassRate(group, passes[group], count) for group, count in attempts.items() if count)
    return counts, missing_count, tuple(groups)
