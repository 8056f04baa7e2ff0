"""The same work for pydantic-evals, with its progress bar off and no report printed."""

import asyncio
import os
from dataclasses import dataclass

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains, Evaluator

COUNT, URL = int(os.environ["CASES"]), os.environ.get("MODEL_URL")


@dataclass
class AtMostWords(Evaluator):
    def evaluate(self, ctx):
        return len(ctx.output.split()) <= 60


@dataclass
class NotEmpty(Evaluator):
    def evaluate(self, ctx):
        return bool(ctx.output.strip())


dataset = Dataset(
    name="bench",
    cases=[Case(name=f"c{n}", inputs=f"Question {n}?") for n in range(COUNT)],
    evaluators=[Contains("Paris"), AtMostWords(), NotEmpty()],
)


async def agent(question):
    return f"The answer to {question} is Paris."


def build_request(question):
    return {"model": "bench", "messages": [{"role": "user", "content": question}]}


async def evaluate_with_openai():
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=URL, api_key="none") as client:

        async def ask(question):
            answer = await client.chat.completions.create(**build_request(question))
            return answer.choices[0].message.content

        return await dataset.evaluate(ask, max_concurrency=256, progress=False)


async def evaluate_with_aiohttp():
    import aiohttp

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=256)) as session:

        async def ask(question):
            async with session.post(
                f"{URL}/chat/completions", json=build_request(question)
            ) as answer:
                return (await answer.json())["choices"][0]["message"]["content"]

        return await dataset.evaluate(ask, max_concurrency=256, progress=False)


if not URL:
    report = dataset.evaluate_sync(agent, max_concurrency=8, progress=False)
else:
    client = (
        evaluate_with_aiohttp if os.environ.get("CLIENT") == "aiohttp" else evaluate_with_openai
    )
    report = asyncio.run(client())
assert sum(all(a.value for a in case.assertions.values()) for case in report.cases) == COUNT
