"""Recording of the target's writes in a situation whose correct answer is unknown."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit.core.evidence import Evidence
from evalkit.core.ids import Origin
from evalkit.harden.forged_cases import build_case
from evalkit.harden.generation.situation_source import SituationDraft
from evalkit.harden.situations.data import Situation
from evalkit.harden.situations.transcripts import list_writes
from evalkit.results.run import Run
from evalkit.results.trial import Trial
from evalkit.suites.case import Case


async def record_drafts(
    drafts: Sequence[SituationDraft],
    run_target: Callable[[Sequence[Case[Any]]], Awaitable[Run | None]],
) -> list[SituationDraft]:
    """Return `drafts` with the target's writes in the recorded ones, or without those."""
    cases = []
    for parent, entry in drafts:
        if entry.situation is not None and entry.situation.recorded:
            with suppress(ConfigError):  # The varied text is not valid input for the workflow.
                cases.append(build_case(entry, {parent.id.key: parent}, Origin(entry.name, 1)))
    run = await run_target(cases)
    trials = {trial.case_id.key: trial for trial in (run.trials if run else ())}
    completed = []
    for parent, entry in drafts:
        if entry.situation is None or not entry.situation.recorded:
            completed.append(SituationDraft(parent, entry))
        elif entry.name in trials and (
            recorded := _record_writes(entry.situation, trials[entry.name])
        ):
            update = {"situation": recorded}
            completed.append(SituationDraft(parent, entry.model_copy(update=update)))
    return completed


def _record_writes(situation: Situation, trial: Trial) -> Situation | None:
    """Return `situation` with the writes of `trial`, or `None` if they were not all captured."""
    ledger = trial.ledger
    if trial.refusal is not None or ledger.redacted or not ledger.responses:
        return None
    evidence = Evidence.from_ledger(ledger)
    if evidence.find_call_gap(situation.write_tools):
        return None
    writes = list_writes(evidence, situation.write_tools)
    wrong_writes = () if writes else situation.wrong_writes
    update = {"writes": writes, "wrong_writes": wrong_writes, "watched_tools": ()}
    return situation.model_copy(update=update)
