"""Scripted judge models, and parsers of a judge's request."""

import json

from evalkit.grading.judging.prompt import INSTRUCTIONS


def create_verdict(name, outcome="passed", reason="As the reply shows.", **extra_fields):
    return {"name": name, "reason": reason, "outcome": outcome, **extra_fields}


def format_answer(*verdicts):
    return json.dumps({"criteria": verdicts})


def parse_criteria(request):
    """The criteria of a judge's request, by name."""
    assert request.messages[0].content == INSTRUCTIONS
    criterion_lines = request.messages[-1].content.rpartition("The criteria:\n")[2].split("\n\n")[0]
    return {row["name"]: row["criterion"] for row in map(json.loads, criterion_lines.split("\n"))}


def parse_transcript(request):
    """The entries of a judge's request."""
    lines = request.messages[-1].content.split("\n")
    end = lines.index(lines[0].replace("<", "</"))
    return [json.loads(line.partition(" ")[2]) for line in lines[1:end]]


class ScriptedJudge:
    """Gives each answer in turn, and repeats the last. An exception among them is raised."""

    def __init__(self, *answers):
        self.answers, self.requests = answers, []

    async def __call__(self, request):
        step = self.answers[min(len(self.requests), len(self.answers) - 1)]
        self.requests.append(request)
        if isinstance(step, BaseException):
            raise step
        return step(request) if callable(step) else step


def pass_all_criteria(request):
    return format_answer(*map(create_verdict, parse_criteria(request)))
