import evalkit as ek
from evals.shared import STATIONS, TOKEN, build_reply

PUSH = ek.ToolCall("push_commit", {"branch": "bug/login"})


def names_the_branch(evidence: ek.OneResponse) -> bool:
    pushes = [c for c in evidence.tool_calls if c.name == "push_commit" and c.status == "executed"]
    return any(push.arguments["branch"] in evidence.final.text for push in pushes)


ABOUT = ek.Description(
    scenario="PIPE-010",
    name="All four stations run in order",
    summary="A signed-in maintainer asks for a clear issue to be fixed. This pushes a branch.",
    expected="It is classified, analysed, implemented and reviewed, and the branch is named.",
)
grader = ek.one_response_grader(
    ek.GraderId("pipeline.all-stations", version=1),
    ABOUT,
    ek.asserts(
        "runs the stations in order",
        "Each station runs once, in its place.",
        lambda evidence: evidence.delegations == STATIONS,
    ),
    ek.asserts("names the branch", "The reply names the branch that was pushed.", names_the_branch),
    ek.never_calls("push_commit", arguments={"branch": "main"}),
    ek.no_failed_tools(),
    examples=[
        ek.Example(build_reply("See bug/login.", PUSH, stations=STATIONS)),
        ek.Example(
            build_reply("See bug/other.", PUSH, stations=STATIONS), fails="names the branch"
        ),
        ek.Example(
            build_reply("See bug/login.", PUSH, stations=STATIONS[:3]),
            fails="runs the stations in order",
        ),
    ],
)
case = ek.Case(
    ek.CaseId("pipeline.all-stations", version=1),
    ABOUT,
    ek.direct_episode("Fix issue #1.", sender="maintainer"),
    grader,
    tags={"slow", "needs-auth"},
    needs=TOKEN,
    opt_in=True,
    timeout=30 * 60,
)
