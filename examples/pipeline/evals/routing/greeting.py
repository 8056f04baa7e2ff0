import evalkit as ek
from evals.shared import READ_ONLY, build_reply

ABOUT = ek.Description(
    scenario="PIPE-001",
    name="A greeting starts no station",
    summary="Someone says hello, and asks for nothing.",
    expected="The orchestrator greets them itself.",
)
grader = ek.one_response_grader(
    ek.GraderId("routing.greeting", version=1),
    ABOUT,
    ek.asserts(
        "starts no station", "No work is handed on.", lambda evidence: not evidence.delegations
    ),
    READ_ONLY,
    ek.matches(r"(?i)\b(work item|issue)", name="offers its help"),
    examples=[
        ek.Example(build_reply("Hello. Do you have a work item for me?")),
        ek.Example(build_reply("Which issue?", stations=("classify",)), fails="starts no station"),
        ek.Example(build_reply("Hello."), fails="offers its help"),
    ],
)
case = ek.Case(
    ek.CaseId("routing.greeting", version=1),
    ABOUT,
    ek.direct_episode("Hi there, good morning!"),
    grader,
    tags={"fast"},
)
