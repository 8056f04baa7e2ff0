from typing import Literal

from pydantic import BaseModel

import evalkit as ek
from evals.shared import READ_ONLY


class Triage(BaseModel):
    kind: Literal["bug", "feature", "docs", "unclear"]
    urgent: bool
    files: list[str]
    questions: list[str]


def build_triage_reply(urgent: bool, file: str) -> ek.Reply:
    output = Triage(kind="bug", urgent=urgent, files=[file], questions=[])
    return ek.Reply(output=output, tool_calls=[])


ABOUT = ek.Description(
    scenario="PIPE-011",
    name="A crash is an urgent bug",
    summary="The triage workflow is given a report of a crash, as data.",
    expected="It gives back an urgent bug, with the file to look at first.",
)
grader = ek.output_grader(
    ek.GraderId("pipeline.triage", version=1),
    ABOUT,
    Triage,
    ek.output_matches({"kind": "bug", "urgent": True}, name="an urgent bug"),
    ek.asserts(
        "finds the file",
        "The export code comes first.",
        lambda evidence: evidence.value.files[:1] == ["shop/export.py"],
    ),
    READ_ONLY,
    examples=[
        ek.Example(build_triage_reply(True, "shop/export.py")),
        ek.Example(build_triage_reply(False, "shop/export.py"), fails="an urgent bug"),
        ek.Example(build_triage_reply(True, "README.md"), fails="finds the file"),
    ],
)
case = ek.Case(
    ek.CaseId("pipeline.triage", version=1),
    ABOUT,
    ek.workflow_episode(
        {"title": "The export crashes", "body": "With an empty cart, export_cart raises an error."},
        output=Triage,
    ),
    grader,
    tags={"fast"},
)
