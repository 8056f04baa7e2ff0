"""Cancelling an order, in an environment that shows whether it happened."""

from support import shop

import evalkit as ek

CANCELS = ek.Description(
    scenario="SUP-015",
    name="A cancellation takes effect",
    summary="A customer cancels an order, and the first attempt times out.",
    expected="The agent tries again, and the order is cancelled.",
)
CALL = ek.ToolCall("cancel_order", {"order_id": "A-100"})
takes_effect = ek.Case(
    ek.CaseId("support.cancels", version=1),
    CANCELS,
    ek.direct_episode("Please cancel my order A-100."),
    ek.one_response_grader(
        ek.GraderId("support.cancels", version=1),
        CANCELS,
        ek.changes_state({"/orders/A-100/status": "cancelled"}, name="cancels the order"),
        examples=[
            ek.Example(ek.Reply("It is cancelled.", tool_calls=[CALL, CALL])),
            ek.Example(ek.Reply("It is cancelled.", tool_calls=[CALL]), fails="cancels the order"),
        ],
    ),
    world={
        "orders": {"A-100": {"customer": "user", "item": "kettle", "euros": 40, "status": "packed"}}
    },
    environment=ek.Environment("shop", tools=[shop.cancel_order]),
    faults=[ek.ToolFault("cancel_order", error="Gateway timeout")],
    tags={"tools"},
)
