"""Judges examples with `LLMJudge`: one JSON line in on stdin, and one JSON line out for each."""

import json
import sys

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import LLMJudge

base_url, model_name = sys.argv[1:]
model = OpenAIChatModel(
    model_name,
    provider=OpenAIProvider(base_url=base_url, api_key="none"),
    profile=OpenAIModelProfile(
        supports_json_schema_output=True, default_structured_output_mode="native"
    ),
)


def judge_example(example):
    output = example["reply"]
    if example["calls"]:
        output = {"tool_calls": example["calls"], "reply": output}
    judge = LLMJudge(
        example["criterion"], model=model, include_input=True, model_settings={"temperature": 0}
    )
    dataset = Dataset(name="judge", cases=[Case(inputs=example["prompt"])], evaluators=[judge])
    [case] = dataset.evaluate_sync(lambda _: output, progress=False).cases
    if case.evaluator_failures:
        return {"outcome": "undecided", "reason": case.evaluator_failures[0].error_message}
    [assertion] = case.assertions.values()
    return {"outcome": "passed" if assertion.value else "failed", "reason": assertion.reason}


for line in sys.stdin:
    print(json.dumps(judge_example(json.loads(line))), flush=True)
