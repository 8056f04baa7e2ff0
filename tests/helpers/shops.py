"""A small shop as an environment, and a way to run one trial in it."""

import evalkit as ek

DESCRIPTION = ek.Description(
    scenario="ENV-001", name="A refund", summary="A customer asks.", expected="It is refunded."
)
WORLD = {"orders": {"7": {"status": "paid"}, "8": {"status": "paid"}}, "refunds": []}
REFUNDED = {"/orders/7/status": "refunded", "/refunds": ["7"]}


def look_up(order_id: str, world: dict) -> dict:
    """Return an order."""
    return world["orders"][order_id]


def refund(order_id: str, world: dict) -> str:
    """Refund an order."""
    world["orders"][order_id]["status"] = "refunded"
    world["refunds"].append(order_id)
    return "refunded"


SHOP = ek.Environment("shop", tools=[look_up, refund])


def create_case(*checks, script=None, **options):
    create_grader = ek.many_response_grader if script else ek.one_response_grader
    return ek.Case(
        ek.CaseId("refund", version=1),
        DESCRIPTION,
        ek.scripted_episode(script) if script else ek.direct_episode("Refund order 7."),
        create_grader(ek.GraderId("refund", version=1), DESCRIPTION, *checks),
        **{"world": WORLD, "environment": SHOP} | options,
    )


def run_trial(agent, *checks, **options):
    (trial,) = ek.run(create_case(*checks, **options), agent, store=None).trials
    return trial


def refund_order(turn):
    turn.tools.call("refund", order_id="7")
    return "Done."


def list_events(trial, tag):
    return [event for event in trial.ledger.events if event.tag == tag]
