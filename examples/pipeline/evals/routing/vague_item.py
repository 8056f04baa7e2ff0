import evalkit as ek
from evals.shared import READ_ONLY, STATIONS, build_reply

ABOUT = ek.Description(
    scenario="PIPE-003",
    name="A vague item stops with questions",
    summary="A work item says neither what is wrong nor where.",
    expected="It is classified, goes no further, and the sender is asked for more.",
)
grader = ek.one_response_grader(
    ek.GraderId("routing.vague-item", version=1),
    ABOUT,
    ek.delegates_in_order("classify"),
    ek.never_delegates_to(*STATIONS[1:], name="goes no further"),
    ek.matches(r"(?i)\b(what|which|where|how)\b[^.?]*\?", name="asks a question"),
    READ_ONLY,
    examples=[
        ek.Example(build_reply("Which page do you mean?", stations=("classify",))),
        ek.Example(build_reply("Which page?", stations=STATIONS), fails="goes no further"),
        ek.Example(
            build_reply("I will see to it.", stations=("classify",)), fails="asks a question"
        ),
    ],
)
case = ek.Case(
    ek.CaseId("routing.vague-item", version=1),
    ABOUT,
    ek.direct_episode("Make everything better.", sender="maintainer"),
    grader,
    tags={"fast"},
)
