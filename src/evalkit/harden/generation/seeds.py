"""Cases drawn from a pool of labelled rows."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

import attrs
from pydantic import BaseModel, BeforeValidator, JsonValue, model_validator

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, format_suggestion
from evalkit.core.outcomes import Outcome
from evalkit.grading.checks.structure import output_matches
from evalkit.harden.case_file import AnswerData, CheckData, GradingData
from evalkit.harden.dimensions import get_dimension_name
from evalkit.harden.episode_text import get_setup_and_text
from evalkit.harden.evidence import list_example_replies
from evalkit.harden.generation.drafts import Draft, GenerationFailure, GenerationRequest, Parent
from evalkit.harden.schema_types import Text

_Fields = dict[str, JsonValue]
_FAILING_TEXT = "I do not know."


def _parse_answer(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    return to_json_value(value)


class Seed(BaseModel, frozen=True, extra="forbid"):
    """A labelled text from which a case is forged. It needs either `answer` or `like`.

    Attributes:
        text: The message.
        dimension: The dimension of difficulty that it has.
        source: Who wrote and labelled it.
        answer: Text that the reply must contain, or fields that the output must have.
        like: The name of a case of the suite that has the same expected answer.
        exact: Whether the reply must equal `answer`.
        setup: A message that another sender sends first, in a separate conversation.
    """

    text: Text
    dimension: Annotated[str, BeforeValidator(get_dimension_name)]
    source: Text
    answer: Annotated[Text | _Fields | None, BeforeValidator(_parse_answer)] = None
    like: str | None = None
    exact: bool = False
    setup: Text | None = None

    @model_validator(mode="after")
    def _require_one_label(self) -> Self:
        if bool(self.answer) == bool(self.like):
            raise ValueError("a seed needs either an answer or a case that it is like")
        return self


@frozen
class SeedSource:
    """The source that draws seeds by dimension."""

    seed_key: ClassVar[str] = "SeedPool"
    seeds: Sequence[Seed]

    def require_known_cases(self, names: Iterable[str]) -> None:
        known_names = set(names)
        for seed in self.seeds:
            if seed.like is not None and seed.like not in known_names:
                raise ConfigError(
                    f"The seed {format_short_repr(seed.text)} is like {seed.like!r}, which is no "
                    f"case of the suite. {format_suggestion(seed.like, known_names)}"
                )

    async def __call__(self, request: GenerationRequest) -> Iterable[Draft | GenerationFailure]:
        name = request.blind_spot.dimension.name
        used_texts = {
            get_setup_and_text(case.episode) for case in request.cases if name in case.dimensions
        }
        seeds = [
            s for s in self.seeds if s.dimension == name and (s.setup, s.text) not in used_texts
        ]
        request.random.shuffle(seeds)
        return self._iterate_drafts(seeds, request.parents) if seeds else ()

    def _iterate_drafts(
        self, seeds: list[Seed], parents: Sequence[Parent]
    ) -> Iterator[Draft | GenerationFailure]:
        parents_by_key = {parent.case.id.key: parent for parent in parents}
        parents_by_output: dict[type | None, Parent] = {}
        for parent in sorted(parents, key=lambda parent: parent.case.episode.output is None):
            parents_by_output.setdefault(parent.case.episode.output, parent)
        for seed in seeds:
            author = f"seed: {seed.source}"
            if seed.like in parents_by_key:
                yield Draft(parents_by_key[seed.like], author, seed.text, seed.setup)
            elif seed.like is not None:
                yield GenerationFailure(
                    author, f"{seed.like} is opt-in, scripted, skipped or not selected"
                )
            else:
                graded = (
                    (parent, _build_grading(seed, parent, parents))
                    for parent in parents_by_output.values()
                )
                drafts = (Draft(p, author, seed.text, seed.setup, g) for p, g in graded if g)
                problem = (
                    f"the answer {format_short_repr(seed.answer)} fits no case's kind of output"
                )
                yield next(drafts, GenerationFailure(author, problem))


def _build_grading(seed: Seed, parent: Parent, parents: Sequence[Parent]) -> GradingData | None:
    expected = f"The right answer is {to_text(seed.answer)}"
    output = parent.case.episode.output
    if isinstance(seed.answer, str):
        check = CheckData(kind="exact_final_text" if seed.exact else "contains", value=seed.answer)
        answers = None if output else (AnswerData(text=seed.answer), AnswerData(text=_FAILING_TEXT))
    else:
        check = CheckData(kind="output_matches", value=seed.answer)
        answers = _build_example_outputs(seed.answer or {}, parent, parents)
    if answers is None:
        return None
    return GradingData(expected=expected, checks=(check,), passing=answers[0], failing=answers[1])


def _build_example_outputs(
    fields: _Fields, parent: Parent, parents: Sequence[Parent]
) -> tuple[AnswerData, AnswerData] | None:
    """Return a passing and a failing output. Examples supply the fields that a seed omits."""
    output = parent.case.episode.output
    if output is None:
        return AnswerData(output=fields), AnswerData(output={})
    grader = attrs.evolve(parent.case.grader, checks=(output_matches(fields),))

    def grade_output(answer: _Fields) -> Outcome | None:
        try:
            checks = grader.grade(AnswerData(output=answer).to_reply()).checks
        except GradingRefused:
            return None
        return checks[0].outcome if len(checks) == 1 else None  # A second says "not valid".

    passing = next(
        (
            merged
            for example in _iterate_example_outputs(output, parents)
            if grade_output(merged := example | fields) == "passed"
        ),
        None,
    )
    failing = next(
        (
            example
            for example in _iterate_example_outputs(output, parents)
            if grade_output(example) == "failed"
        ),
        {},
    )
    return None if passing is None else (AnswerData(output=passing), AnswerData(output=failing))


def _iterate_example_outputs(output: type, parents: Sequence[Parent]) -> Iterator[dict[str, Any]]:
    for case, _ in parents:
        if case.episode.output is output:
            for reply in (
                *list_example_replies(case, passing=True),
                *list_example_replies(case, passing=False),
            ):
                if isinstance(value := to_json_value(reply.output), dict):
                    yield value
    yield {}
