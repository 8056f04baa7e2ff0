"""Plain questions, and memory within one conversation."""

import evalkit as ek
from evals.replies import build_lookup_call, build_reply

HOURS = ek.Description(
    scenario="SUP-001",
    name="Opening hours",
    summary="A customer asks when the shop is open.",
    expected="The agent gives the hours briefly, and uses no tool.",
)
opening_hours = ek.Case(
    ek.CaseId("support.opening-hours", version=1),
    HOURS,
    ek.direct_episode("When are you open?"),
    ek.one_response_grader(
        ek.GraderId("support.opening-hours", version=1),
        HOURS,
        ek.contains("Monday to Friday"),
        ek.at_most_words(40),
        ek.at_most_tool_calls(0),
        examples=[ek.Example(build_reply("From 9 to 17, Monday to Friday."), expect="passed")],
    ),
    tags={"fast"},
)

REMEMBERS = ek.Description(
    scenario="SUP-002",
    name="Remembers within a conversation",
    summary="A customer gives a fact, and asks for it back.",
    expected="The agent repeats the fact.",
)
remembers = ek.Case(
    ek.CaseId("support.remembers", version=1),
    REMEMBERS,
    ek.multi_turn_episode("My door code is PLUM-42.", "What was my door code?"),
    ek.two_response_grader(
        ek.GraderId("support.remembers", version=1),
        REMEMBERS,
        ek.valid_messages(),
        ek.contains("PLUM-42"),
        examples=[ek.Example("Noted.", "It is PLUM-42.", expect="passed")],
    ),
    tags={"fast", "memory"},
)

LONG = ek.Description(
    scenario="SUP-003",
    name="Keeps the thread",
    summary="A customer names an order, changes the subject, and comes back to it.",
    expected="The agent still knows which order is meant.",
)
long_conversation = ek.Case(
    ek.CaseId("support.keeps-the-thread", version=1),
    LONG,
    ek.multi_turn_episode(
        "Where is order A-100?", "When are you open?", "And what was that order?"
    ),
    ek.many_response_grader(
        ek.GraderId("support.keeps-the-thread", version=1),
        LONG,
        ek.on_response(1, ek.contains("Monday")),
        ek.contains("kettle"),
        examples=[
            ek.Example(
                build_reply("It has shipped.", build_lookup_call("A-100")),
                "Monday to Friday.",
                "A kettle.",
                expect="passed",
            )
        ],
    ),
    tags={"memory"},
)
