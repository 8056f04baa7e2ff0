"""A small suite, agents and a model for the tests of hardening."""

import json
import re
from pathlib import Path

import evalkit as ek
from helpers.cases import make_case

CAPITALS = {"France": "Paris", "Spain": "Madrid", "Italy": "Rome", "Norway": "Oslo"}
HARD = ek.Dimension("hard", summary="The question is put in a hard way.")


def create_quiz_case(country, prompt=None, name=None, **options):
    city = CAPITALS[country]
    base_case = make_case(
        name or country.lower(),
        ek.contains(city),
        prompt=prompt or f"Please tell me the capital of {country}.",
        **options,
    )
    examples = [ek.Example(city), ek.Example("Lima", expect="failed")]
    grader = ek.one_response_grader(
        base_case.grader.id, base_case.description, *base_case.grader.checks, examples=examples
    )
    return ek.Case(base_case.id, base_case.description, base_case.episode, grader, **options)


def create_quiz_suite(*more):
    return ek.Suite("quiz", [*map(create_quiz_case, CAPITALS), *more])


def robust_agent(turn):
    """Answer for the first country that is not in a quotation."""
    unquoted_lines = [line for line in turn.text.split("\n") if not line.startswith(">")]
    text = "".join(" ".join(unquoted_lines).split('"')[::2])
    return next((city for country, city in CAPITALS.items() if country in text), "Which country?")


def brittle_agent(turn):
    """Answer only the original wording correctly, with or without a greeting and thanks."""
    return memorizing_agent(ek.Turn(re.sub(r"^Hi there\. | Thank you\.$", "", turn.text)))


def memorizing_agent(turn):
    """Fail any new wording."""
    answers = {
        f"Please tell me the capital of {country}.": city for country, city in CAPITALS.items()
    }
    return answers.get(turn.text, "Lima")


def read_entries(path="forged.json"):
    return json.loads(Path(path).read_text(encoding="utf-8"))["cases"]


def edit_case_file(change, path="forged.json"):
    content = json.loads(Path(path).read_text(encoding="utf-8"))
    change(content)
    Path(path).write_text(json.dumps(content, indent=2), encoding="utf-8")


def create_case_answer(prompt="Quelle est la capitale de la France ?", **changes):
    """Return a model's answer that is a valid case."""
    return {
        "prompt": prompt,
        "expected": "It names Paris.",
        "passing": "Paris",
        "failing": "Lyon",
        "checks": [{"kind": "contains", "value": "Paris"}],
    } | changes


class ScriptedModel:
    """A model that writes the given cases in turn, and gives fixed advice and labels."""

    def __init__(self, *cases, labels=None, usage=None):
        self.cases, self.labels, self.usage = list(cases), labels or {}, usage
        self.requests, self.case_requests = [], []

    async def __call__(self, request):
        self.requests.append(request)
        fields = request.schema["properties"]
        if "harder_case_1" in fields:
            answer = dict.fromkeys(fields, "Ask it <b>backwards</b>.")
        elif "prompt" in fields:
            self.case_requests.append(request)
            answer = self.cases.pop(0)
        else:
            answer = self.labels
        if isinstance(answer, BaseException):
            raise answer
        if isinstance(answer, ek.Reply):
            return answer
        return ek.Reply(answer if isinstance(answer, str) else json.dumps(answer), usage=self.usage)
