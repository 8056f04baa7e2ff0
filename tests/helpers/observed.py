"""A run whose environment observes a change, a diff, two faults and a misreported call."""

import evalkit as ek
from helpers.cases import make_case, make_suite

MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


def refund(order: str, world: dict) -> str:
    world["orders"][order] = "refunded"
    world["log"] = world["log"].replace("second", MARKUP)
    return "ok"


def run_observed_case(store=None):
    def agent(turn):
        turn.tools.execute(ek.ToolCall("refund", {"order": "8"}))
        return ek.Reply("Order 7 is refunded.", tool_calls=[ek.ToolCall("refund", {"order": "7"})])

    item = make_case(
        "refund",
        ek.changes_state({"/orders/7": "refunded"}),
        prompt="Refund order 7.",
        world={"orders": {"7": "paid", "8": "paid"}, "log": "first\nsecond\nthird\n"},
        environment=ek.Environment("shop", tools=[refund]),
        faults=[
            ek.ToolFault("refund", error="Gateway timeout", executes=True),
            ek.ToolFault("refund", result="unused"),
        ],
    )
    return ek.run(make_suite(item), agent, store=store)
