"""What a report shows of a case, so that its owner can judge the label."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets
from evalkit.core.ledger import Sent
from evalkit.core.outcomes import Status
from evalkit.harden.episode_text import SOMEONE_ELSE
from evalkit.harden.evidence import ResultIndex, format_reply
from evalkit.harden.forged_cases import ForgedCase, is_recorded
from evalkit.results.trial import Trial
from evalkit.suites.case import Case


@frozen
class CaseSummary:
    """A case, and how the target did on it.

    Attributes:
        name: The case's name.
        dimensions: The dimensions that it declares.
        messages: Each message, as its sender and its text.
        expected: The expected behaviour.
        status: The status of a trial that did not pass, or else `passed`. `None` if none ran.
        reason: Why that trial did not pass.
        reply: The last reply of that trial.
        is_added: Whether this loop forged it.
        is_recorded: Whether it only pins what the target did. It then has no part in the verdict.
        parent: The name of the case that it was forged from.
        parent_messages: The messages of that case.
        change: What was changed, or who wrote the case.
    """

    name: str
    dimensions: tuple[str, ...]
    messages: tuple[tuple[str, str], ...]
    expected: str
    status: Status | None
    reason: str
    reply: str
    is_added: bool
    is_recorded: bool
    parent: str | None = None
    parent_messages: tuple[tuple[str, str], ...] = ()
    change: str = ""

    @property
    def is_problem(self) -> bool:
        """Whether a trial failed, errored or was undecided."""
        return self.status not in (None, Status.PASSED, Status.SKIPPED)


def summarize_cases(
    cases: Sequence[Case[Any]],
    result_index: ResultIndex,
    target: str,
    added_names: Collection[str],
    secrets: Secrets,
) -> tuple[CaseSummary, ...]:
    """Summarize the cases in `added_names`, and the others that `target` did not pass."""

    def find_trial(key: str) -> Trial | None:
        result = result_index.get_by_case(key).get(target)
        trials = result.trials if result else ()
        return min(trials, key=lambda trial: trial.status is Status.PASSED, default=None)

    summaries = []
    for case in cases:
        trial, is_added = find_trial(case.id.key), case.id.key in added_names
        is_problem = trial is not None and trial.status not in (Status.PASSED, Status.SKIPPED)
        if not (is_added or is_problem):
            continue
        responses = trial.responses if trial and is_problem else ()
        summary = CaseSummary(
            case.id.key,
            tuple(sorted(case.dimensions)),
            _list_messages(trial),
            secrets.redact(case.description.expected),
            trial.status if trial else None,
            trial.reason if trial and is_problem else "",
            format_reply(responses[-1]) if responses else "",
            is_added,
            is_recorded(case),
        )
        if isinstance(case, ForgedCase):
            entry = case.entry
            summary = attrs.evolve(
                summary,
                messages=secrets.scrub(_list_forged_messages(case)),
                parent=entry.parent,
                parent_messages=_list_messages(find_trial(entry.parent)),
                change=entry.situation.change if entry.situation else entry.author,
            )
        summaries.append(summary)
    return tuple(summaries)


def _list_messages(trial: Trial | None) -> tuple[tuple[str, str], ...]:
    entries = trial.ledger if trial else ()
    return tuple((e.sender, e.text) for e in entries if isinstance(e, Sent) and not e.approvals)


def _list_forged_messages(case: ForgedCase) -> tuple[tuple[str, str], ...]:
    """Read the messages from the case, since it may not have run to its end."""
    entry, sender = case.entry, case.episode.sender
    if conversations := case.episode.conversations:
        return tuple((c.sender, text) for c in conversations for text in c.messages)
    if (situation := entry.situation) is not None:
        setup = [(situation.setup_sender, text) for text in situation.setup]
        return (*setup, *((sender, text) for text in situation.messages))
    setup = [(SOMEONE_ELSE, entry.setup)] if entry.setup else []
    return (*setup, (sender, entry.prompt or ""))
