"""A model's advice on blind spots and untagged cases. It never counts towards power."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, create_model

from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit.core.ids import Dimension
from evalkit.harden.coverage import Coverage
from evalkit.harden.episode_text import get_episode_text
from evalkit.harden.model_client import ModelAnswerError, StructuredModelClient, create_literal_type
from evalkit.suites.case import Case

MAX_LABELLED_CASES = 100

_MAX_SAMPLE_CASES = 5
_LABEL_TASK = (
    "You review test cases for an AI agent. For each numbered case, name the one dimension of "
    'difficulty that its text clearly has, or "none". Most cases have none.'
)
_ADVICE_TASK = (
    "You review a test suite for an AI agent. For each of its blind spots, say in one sentence "
    "what a harder test case would look like, in this suite's own domain."
)


@frozen
class Suggestion:
    """A model's suggestion that an untagged case has a dimension.

    Attributes:
        case: The case's name.
        dimension: The suggested dimension's name.
        model: The model's name.
        label: Always "model-labelled".
    """

    case: str
    dimension: str
    model: str
    label: Literal["model-labelled"] = "model-labelled"


class CoverageAdvisor:
    """Collect a model's `advice` by dimension name, and the `errors` of failed requests."""

    def __init__(self, client: StructuredModelClient, taxonomy: Sequence[Dimension]) -> None:
        self._model_client, self._taxonomy = client, taxonomy
        self._advised: set[object] = set()
        self.advice: dict[str, str] = {}
        self.errors: list[str] = []

    async def suggest_dimensions(self, cases: Sequence[Case[Any]]) -> tuple[Suggestion, ...]:
        """Request dimensions for the first `MAX_LABELLED_CASES` untagged cases."""
        untagged = [case for case in cases if not case.dimensions][:MAX_LABELLED_CASES]
        batch_suggestions = await asyncio.gather(
            *map(self._request_labels, _split_batches(untagged, 10))
        )
        return tuple(suggestion for batch in batch_suggestions for suggestion in batch)

    async def update_advice(
        self, blind_spots: Sequence[Coverage], cases: Sequence[Case[Any]]
    ) -> None:
        """Request advice once for each blind spot, and again only when its reason changes."""
        new_spots = [
            blind_spot
            for blind_spot in blind_spots
            if (blind_spot.dimension, blind_spot.blindness) not in self._advised
        ]
        self._advised.update(
            (blind_spot.dimension, blind_spot.blindness) for blind_spot in new_spots
        )
        await asyncio.gather(
            *(self._request_advice(batch, cases) for batch in _split_batches(new_spots, 5))
        )

    async def _request_labels(self, cases: Sequence[Case[Any]]) -> list[Suggestion]:
        names = [dimension.name for dimension in self._taxonomy]
        keys = {f"case_{number}": case for number, case in enumerate(cases, 1)}
        fields: dict[str, Any] = dict.fromkeys(
            keys, (create_literal_type(["none", *names]), "none")
        )
        context = {
            "dimensions": {dimension.name: dimension.summary for dimension in self._taxonomy},
            "cases": {key: summarize_case(case) for key, case in keys.items()},
        }
        answer = await self._request_fields(_LABEL_TASK, context, create_model("Labels", **fields))
        return [
            Suggestion(keys[key].id.key, dimension, self._model_client.name)
            for key, dimension in answer.items()
            if dimension in names
        ]

    async def _request_advice(
        self, blind_spots: Sequence[Coverage], cases: Sequence[Case[Any]]
    ) -> None:
        keys = {
            f"harder_case_{number}": blind_spot for number, blind_spot in enumerate(blind_spots, 1)
        }
        context = {
            "domain": cases[0].description.summary,
            "ordinary_cases": [summarize_case(case) for case in cases[:_MAX_SAMPLE_CASES]],
            "blind_spots": {
                key: describe_blind_spot(blind_spot, cases) for key, blind_spot in keys.items()
            },
        }
        fields: dict[str, Any] = dict.fromkeys(keys, (str, ""))
        answer = await self._request_fields(_ADVICE_TASK, context, create_model("Advice", **fields))
        for key, advice in answer.items():
            if advice.strip():
                self.advice[keys[key].dimension.name] = truncate_text(advice.strip(), 600)

    async def _request_fields(
        self, task: str, context: dict[str, Any], answer_type: type[BaseModel]
    ) -> dict[str, str]:
        try:
            return dict(await self._model_client.request_answer(task, context, answer_type) or ())
        except ModelAnswerError as error:
            self.errors.append(str(error))
            return {}


def _split_batches[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Split `items` into batches that are small enough for a low output token limit."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def summarize_case(case: Case[Any]) -> str:
    """Return the text that represents `case` in a model's prompt."""
    return truncate_text(get_episode_text(case.episode) or case.description.summary, 400)


def describe_blind_spot(blind_spot: Coverage, cases: Sequence[Case[Any]]) -> dict[str, Any]:
    """Return the data that represents `blind_spot` in a model's prompt."""
    name = blind_spot.dimension.name
    tagged_cases = [case for case in cases if name in case.dimensions][-_MAX_SAMPLE_CASES:]
    return {
        "dimension": name,
        "meaning": blind_spot.dimension.summary,
        "why_blind": str(blind_spot.blindness),
        "cases_that_proved_nothing": [*map(summarize_case, tagged_cases)],
    }
