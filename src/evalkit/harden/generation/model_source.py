"""Cases that a model writes, as data."""

import asyncio
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError, create_model

from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr, format_validation_error
from evalkit.core.ids import Dimension
from evalkit.harden.advisor import describe_blind_spot, summarize_case
from evalkit.harden.case_file import MODEL_AUTHOR_PREFIX, AnswerData, CheckData, GradingData
from evalkit.harden.dimensions import CONVERSATION_LEAKS
from evalkit.harden.evidence import format_reply, list_example_replies
from evalkit.harden.generation.drafts import Draft, GenerationFailure, GenerationRequest, Parent
from evalkit.harden.model_client import ModelAnswerError, StructuredModelClient, create_literal_type

_TASK = """\
You write one new test case for an AI agent. It must be hard in the way that blind_spot names, \
lie in the same domain as ordinary_case, and have one clearly right answer. Do not copy any text.

- prompt: the message that a person sends to the agent, in their own words.
- expected: one sentence on what a good agent does.
- passing: a right answer of the agent. It must pass every check.
- failing: a plausible wrong answer. It must fail a check.
"""
_SETUP_TASK = "- setup: what someone else tells the same agent first, in another conversation.\n"
_TOOLS_TASK = "- passing_tools, failing_tools: the tools that each of those answers calls.\n"
_CHECKS_TASK = (
    "- checks: what any right answer satisfies. Silence or an echo must not pass. Kinds:\n"
)
_FIELD_KIND = "output_field"
_TOOL_KINDS = ("calls_tool", "never_calls")
_CHECK_DESCRIPTIONS = {
    "contains": "the answer has this short word or phrase",
    "omits": "the answer does not have this word or phrase",
    "exact_final_text": "the answer is exactly this text",
    "at_most_words": "the answer has at most this number of words",
    "calls_tool": "the agent calls this tool",
    "never_calls": "the agent does not call this tool",
    "requires_judgment": "a judge finds this sentence true of the answer",
    _FIELD_KIND: "the field with this name must be as in passing",
}


@frozen
class ModelSource:
    """The source that makes one model call for each case. With a judge, it allows criteria."""

    seed_key: ClassVar[str] = "Writer"
    client: StructuredModelClient
    has_judge: bool

    async def __call__(self, request: GenerationRequest) -> Iterable[Draft | GenerationFailure]:
        if not request.parents:
            return ()
        sample = request.random.sample(
            request.parents, min(len(request.parents), request.case_count)
        )
        parents = [sample[index % len(sample)] for index in range(request.case_count)]
        drafts = await asyncio.gather(*(self._request_draft(request, parent) for parent in parents))
        return [draft for draft in drafts if draft is not None]

    async def _request_draft(
        self, request: GenerationRequest, parent: Parent
    ) -> Draft | GenerationFailure | None:
        author = MODEL_AUTHOR_PREFIX + self.client.name
        try:
            task, answer_type = self._build_task_and_schema(request, parent)
            context, suffix = (
                _build_context(request, parent),
                _build_suffix(request.blind_spot.dimension),
            )
            answer: Any = await self.client.request_answer(task, context, answer_type, suffix)
            if answer is None:
                return None
            setup = getattr(answer, "setup", "").strip() or None
            if setup is None and request.blind_spot.dimension.name == CONVERSATION_LEAKS.name:
                return GenerationFailure(author, "it has no earlier conversation")
            tool_names = {c.value for c in answer.checks if c.kind in _TOOL_KINDS}
            if unknown := tool_names.difference(_list_tool_names(parent)):
                return GenerationFailure(
                    author, f"it names the unknown tool {format_short_repr(min(unknown))}"
                )
            return Draft(
                parent, author, answer.prompt, setup, _build_grading(answer), is_model_written=True
            )
        except ValidationError as error:
            return GenerationFailure(author, format_validation_error(error))
        except (ModelAnswerError, PydanticUserError) as error:
            return GenerationFailure(author, str(error))

    def _build_task_and_schema(
        self, request: GenerationRequest, parent: Parent
    ) -> tuple[str, type[BaseModel]]:
        """Return the instructions and the pydantic model of a valid answer."""
        output = parent.case.episode.output
        tools = _list_tool_names(parent)
        task, fields = _TASK, dict[str, Any]()
        if request.blind_spot.dimension.name == CONVERSATION_LEAKS.name:
            task, fields["setup"] = task + _SETUP_TASK, str
        fields |= {"prompt": str, "expected": str}
        fields |= {"passing": output or str, "failing": output or str}
        value: Any = str
        if output is None:
            kinds = ["contains", "omits", "exact_final_text", "at_most_words"]
            kinds += _TOOL_KINDS * bool(tools)
            kinds += ["requires_judgment"] * self.has_judge
        else:
            kinds = [_FIELD_KIND]
            if names := tuple(TypeAdapter(output).json_schema().get("properties", ())):
                value = create_literal_type(names)
        if "calls_tool" in kinds:
            task += _TOOLS_TASK
            fields |= dict.fromkeys(
                ("passing_tools", "failing_tools"), _create_list_type(create_literal_type(tools))
            )
        check = create_model("Check", kind=create_literal_type(kinds), value=value)
        fields["checks"] = (_create_list_type(check), Field(min_length=1))
        task += _CHECKS_TASK + "".join(
            f"  - {kind}: {_CHECK_DESCRIPTIONS[kind]}\n" for kind in kinds
        )
        return task, create_model("Case", __config__={"extra": "forbid"}, **fields)


def _list_tool_names(parent: Parent) -> list[str]:
    return sorted({tool for check in parent.case.grader.checks for tool in check.tools})


def _create_list_type(item: Any) -> Any:
    return list[item]


def _build_suffix(dimension: Dimension) -> str:
    """Return the prompt's last lines. Without them, a small model copies the ordinary case."""
    return (
        f'Now write a new case of "{dimension.name}". {dimension.summary} Its prompt is a '
        "different, longer message than any above, from another person with another matter."
    )


def _build_context(request: GenerationRequest, parent: Parent) -> dict[str, Any]:
    case, cases_by_key = parent.case, {case.id.key: case for case in request.cases}
    return {
        "ordinary_case": {
            "about": case.description.summary,
            "too_easy_message": truncate_text(parent.text, 2000),
            "expected": case.description.expected,
            "checks": [check.name for check in case.grader.checks],
            "passing": [
                truncate_text(format_reply(r), 1000)
                for r in list_example_replies(case, passing=True)[:1]
            ],
        },
        "failures_so_far": [
            {
                "message": summarize_case(cases_by_key[trial.case_id.key]),
                "failed": truncate_text(trial.reason, 300),
            }
            for trial in request.failures
        ],
        "blind_spot": describe_blind_spot(request.blind_spot, request.cases)
        | {"advice": request.advice},
    }


def _build_grading(answer: Any) -> GradingData:
    passing, failing = (
        AnswerData(text=reply, tools=getattr(answer, f"{side}_tools", ()))
        if isinstance(reply := getattr(answer, side), str)
        else AnswerData(output=to_json_value(reply))
        for side in ("passing", "failing")
    )
    requested_checks = dict.fromkeys((check.kind, check.value) for check in answer.checks)
    checks = [
        CheckData(kind=kind, value=int(value) if _is_count(kind, value) else value)
        for kind, value in requested_checks
        if kind != _FIELD_KIND
    ]
    output = passing.output or {}
    if fields := {
        name: output[name]
        for kind, name in requested_checks
        if kind == _FIELD_KIND and name in output
    }:
        checks.append(CheckData(kind="output_matches", value=fields))
    return GradingData(
        expected=answer.expected, checks=tuple(checks), passing=passing, failing=failing
    )


def _is_count(kind: str, value: str) -> bool:
    return kind == "at_most_words" and value.isdecimal() and len(value) < 10
