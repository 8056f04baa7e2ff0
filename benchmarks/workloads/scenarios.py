"""One-line cases, as `features.py` times them. `CASES` is their number, and `KIND` their shape."""

import json
import os
from pathlib import Path

from pydantic import BaseModel

import evalkit as ek

COUNT = int(os.environ["CASES"])
ABOUT = ek.Description("B-1", "Capital", "A capital is asked for.", "The agent names it.")
CHECKS = (ek.contains("Paris"), ek.at_most_words(60), ek.valid_messages())


def build_suite(episode, make_grader, *checks, examples):
    grader = make_grader(ek.GraderId("capital", version=1), ABOUT, *checks, examples=examples)
    cases = [
        ek.Case(ek.CaseId(f"c{n}", version=1), ABOUT, episode(f"Question {n}?"), grader)
        for n in range(COUNT)
    ]
    return ek.Suite("bench", cases)


match os.environ.get("KIND"):
    case "judged":
        polite = ek.requires_judgment("polite", "The reply is polite.")
        suite = build_suite(ek.direct_episode, ek.one_response_grader, *CHECKS, polite, examples=[])
    case "scores":
        length = ek.measures_score("length", lambda evidence: len(evidence.final.text))
        city = ek.predicts_label("city", lambda e: e.final.text.split()[-1], expected="Paris.")
        suite = build_suite(ek.direct_episode, ek.one_response_grader, length, city, examples=[])
    case _:
        good = [ek.Example("Paris")]
        suite = build_suite(ek.direct_episode, ek.one_response_grader, *CHECKS, examples=good)


def sync_agent(turn):
    """One trial in twenty fails, so that reports have something to show."""
    city = "Lyon" if int(turn.text.strip("Question ?")) % 20 == 7 else "Paris"
    return ek.Reply(f"The answer to {turn.text} is {city}.", usage=ek.Usage(1, 1))


async def agent(turn):
    return sync_agent(turn)


def busy_agent(turn):
    sum(n * n for n in range(3_000_000))
    return "Paris"


def count_call(name):
    with Path(name).open("a") as calls:
        calls.write(".")


async def counted_agent(turn):
    count_call("agent-calls")
    return sync_agent(turn)


async def judge_model(request):
    verdict = {"name": "polite", "reason": "It is.", "cites": [], "outcome": "passed"}
    return ek.Reply(json.dumps({"criteria": [verdict]}), usage=ek.Usage(0, 0))


async def counted_judge_model(request):
    count_call("judge-calls")
    return await judge_model(request)


judge = ek.Judge(judge_model)
counted_judge = ek.Judge(counted_judge_model)


class Row(BaseModel):
    id: int
    question: str
    answer: str
    urgent: bool
