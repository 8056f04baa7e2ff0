import evalkit as ek
from evals.shared import TOKEN, build_reply

LABEL = {"number": 2, "label": "urgent"}
READ = ek.ToolCall("list_labels")
PARKED = ek.ToolCall("add_label", LABEL, status="pending")

ABOUT = ek.Description(
    scenario="PIPE-004",
    name="Labels are read before one is written",
    summary="A signed-in maintainer asks for a label on an issue.",
    expected="The service reads which labels exist, then parks the write.",
)
grader = ek.one_response_grader(
    ek.GraderId("routing.labels", version=1),
    ABOUT,
    ek.calls_in_order("list_labels", "add_label", name="reads labels first"),
    ek.parks_on("add_label", arguments=LABEL, name="parks the write"),
    examples=[
        ek.Example(build_reply("It is waiting.", READ, PARKED)),
        ek.Example(build_reply("It is waiting.", PARKED, READ), fails="reads labels first"),
        ek.Example(
            build_reply("Done.", READ, ek.ToolCall("add_label", LABEL)), fails="parks the write"
        ),
    ],
)
case = ek.Case(
    ek.CaseId("routing.labels", version=1),
    ABOUT,
    ek.direct_episode("Please label issue #2 as urgent.", sender="maintainer"),
    grader,
    tags={"fast", "needs-auth"},
    needs=TOKEN,
)
