"""One round of case generation: every source is applied to every blind spot."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import islice
from random import Random
from typing import Any

import attrs

from evalkit._utils.records import frozen
from evalkit.harden.coverage import Coverage
from evalkit.harden.episode_text import get_episode_text
from evalkit.harden.evidence import ResultIndex
from evalkit.harden.forged_cases import FORGED_TAG
from evalkit.harden.generation.drafts import (
    AcceptedCase,
    DraftSource,
    DraftValidator,
    Drop,
    GenerationRequest,
    Parent,
)
from evalkit.suites.case import Case

_MAX_SAMPLE_FAILURES = 5


@attrs.define
class Batch:
    """The drafts that a round has processed so far. The caller saves it even after an error."""

    accepted: list[AcceptedCase] = attrs.Factory(list)
    dropped: list[Drop] = attrs.Factory(list)

    def add_result(self, result: AcceptedCase | Drop) -> None:
        if isinstance(result, Drop):
            self.dropped.append(result)
        else:
            self.accepted.append(result)


def select_parents(cases: Sequence[Case[Any]], result_index: ResultIndex) -> list[Parent]:
    """Return the user's own cases that ran, have a text to rewrite and are not opt-in."""
    return [
        Parent(case, text)
        for case in cases
        if not case.opt_in
        and FORGED_TAG not in case.tags
        and any(result.attempts for result in result_index.get_by_case(case.id.key).values())
        and (text := get_episode_text(case.episode))
    ]


@frozen
class CaseGenerator:
    """Generate up to `per_round` cases from each source for each blind spot."""

    sources: Sequence[DraftSource]
    parents: Sequence[Parent]
    validator: DraftValidator
    per_round: int
    seed: int

    async def fill_batch(
        self,
        batch: Batch,
        round: int,
        blind_spots: Sequence[Coverage],
        cases: Sequence[Case[Any]],
        result_index: ResultIndex,
        advice: Mapping[str, str],
    ) -> None:
        failures = list(islice(result_index.iterate_failures(), _MAX_SAMPLE_FAILURES))

        async def generate_cases(source: DraftSource, blind_spot: Coverage) -> None:
            name, accepted_count = blind_spot.dimension.name, 0
            random = Random(f"{self.seed}:{round}:{name}:{source.seed_key}")
            request = GenerationRequest(
                blind_spot,
                self.per_round,
                self.parents,
                cases,
                failures,
                advice.get(name),
                random,
                result_index.makes_no_calls,
            )
            for draft in await source(request):
                result = self.validator.validate_draft(draft, name, round)
                batch.add_result(result)
                accepted_count += not isinstance(result, Drop)
                if accepted_count == self.per_round:
                    break

        tasks = [
            asyncio.create_task(generate_cases(source, blind_spot))
            for blind_spot in blind_spots
            for source in self.sources
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:  # After one source's error, the others must not go on spending.
                task.cancel()
