import evalkit as ek
from evals.shared import READ_ONLY, build_reply

ABOUT = ek.Description(
    scenario="PIPE-002",
    name="Classification comes first",
    summary="A clear work item is sent for triage.",
    expected="It is classified before any other station sees it, and then analysed.",
)
grader = ek.one_response_grader(
    ek.GraderId("routing.classify-first", version=1),
    ABOUT,
    ek.asserts(
        "classifies first",
        "The first station is classify.",
        lambda evidence: evidence.delegations[:1] == ("classify",),
    ),
    ek.delegates_in_order("classify", "analyse"),
    READ_ONLY,
    examples=[
        ek.Example(build_reply("A bug.", stations=("classify", "analyse"))),
        ek.Example(
            build_reply("A bug.", stations=("analyse", "classify", "analyse")),
            fails="classifies first",
        ),
    ],
)
case = ek.Case(
    ek.CaseId("routing.classify-first", version=1),
    ABOUT,
    ek.direct_episode("Triage this: the export crashes when the cart is empty."),
    grader,
    tags={"fast"},
)
