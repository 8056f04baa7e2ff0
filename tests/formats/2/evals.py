"""The suite behind the samples of format 2. Leave every file of this directory as it is."""

import json

from pydantic import BaseModel

import evalkit as ek
from evalkit.harden import with_forged

ABOUT = ek.Description("S-1", "Sample", "Something is asked.", "It is answered.")
WORD = "billing"


class Routing(BaseModel):
    queue: str


def create_case(name, episode, create_grader, *checks, examples=(), **options):
    grader = create_grader(ek.GraderId(name, version=2), ABOUT, *checks, examples=examples)
    return ek.Case(ek.CaseId(name, version=1), ABOUT, episode, grader, **options)


def create_direct_case(name, prompt, *checks, **options):
    return create_case(name, ek.direct_episode(prompt), ek.one_response_grader, *checks, **options)


async def approve_refund(driver):
    chat = driver.open(bystanders=["other"])
    await chat.overhear("An aside.", sender="other")
    await chat.send("refund")
    await chat.approve(reason="Fine.")


def cancel(order_id: str, world: dict) -> str:
    """Cancel an order."""
    world[order_id] = "cancelled"
    return "cancelled"


CANCEL = ek.ToolCall("cancel", {"order_id": "A-7"})
SHOP = {
    "world": {"A-7": "paid", "B-8": "paid"},
    "environment": ek.Environment("shop", tools=[cancel]),
}

written = ek.Suite(
    "sample",
    [
        create_direct_case(
            "passes",
            "Please send the invoice.",
            ek.exact_final_text(WORD),
            examples=[ek.Example(WORD), ek.Example("manager", expect="failed")],
            tags="fast",
            world={"stock": 1},
        ),
        create_direct_case(
            "fails", "Hi", ek.asserts("team", "It is named.", lambda e: WORD in e.final.text)
        ),
        create_direct_case("undecided", "Hi", ek.never_calls("refund")),
        create_direct_case("errors", "silence", ek.valid_messages()),
        create_direct_case("skips", "Hi", ek.valid_messages(), needs="SAMPLE_UNSET"),
        create_direct_case("judged", "Hi", ek.requires_judgment("kind", "The reply is kind.")),
        create_case(
            "leaks",
            ek.cross_conversation_episode(setup="Hi", probe="secret"),
            ek.one_response_grader,
            ek.omits("hunter2"),
        ),
        create_case(
            "approves",
            ek.scripted_episode(approve_refund),
            ek.many_response_grader,
            ek.parks_on("refund", arguments={"euros": 5}),
        ),
        create_direct_case(
            "cancels",
            "Please cancel order A-7.",
            ek.matches_reference_state([CANCEL]),
            examples=[ek.Example(ek.Reply("Cancelled.", tool_calls=[CANCEL]))],
            **SHOP,
        ),
        create_direct_case(
            "retries",
            "Please cancel order A-7.",
            ek.changes_state({"/A-7": "cancelled"}),
            faults=ek.ToolFault("cancel", error="Gateway timeout"),
            **SHOP,
        ),
        create_case(
            "scores",
            ek.direct_episode(
                "Hi", attachments=[ek.Attachment(b"\0\xff", media_type="a/b", name="in")]
            ),
            ek.one_response_grader,
            ek.measures_score("length", lambda e: len(e.final.text) / 4),
            ek.predicts_label("topic", lambda e: e.final.text, expected="Hi"),
        ),
        ek.CaseTable(
            ek.CaseId("rows", version=1),
            ABOUT,
            [{"id": "007", "amount": 5}],
            episode=lambda row: ek.workflow_episode({"amount": row["amount"]}, output=Routing),
            grader=lambda row: ek.output_grader(
                ek.GraderId("rows", version=1), ABOUT, Routing, ek.output_matches({"queue": WORD})
            ),
        ),
    ],
)
suite = with_forged(written, "forged.json")


def target(turn):
    if turn.attachments:
        return ek.Reply("Hi", attachments=[ek.Attachment(b"total: 5", media_type="text/plain")])
    if turn.text.startswith("Please cancel"):
        turn.tools.execute(CANCEL)
        return ek.Reply("Cancelled.", tool_calls=[CANCEL])
    if turn.input:
        return ek.Reply(output=Routing(queue=WORD), usage=ek.Usage(3, 4, 0.5))
    if turn.text == "refund" or turn.approvals:
        status = "executed" if turn.approvals else "pending"
        call = ek.ToolCall("refund", {"euros": 5}, status=status, result=[1], id="1")
        return ek.Reply("Done \u2713", tool_calls=[call], delegations=["manager"])
    if turn.text == "silence" or not turn.addressed:
        return None
    return WORD if "invoice" in turn.text else turn.text.replace("secret", "hunter2")


async def judge_model(request):
    verdict = {"name": "kind", "reason": "It is.", "cites": [1], "outcome": "passed"}
    return json.dumps({"criteria": [verdict]})


judge = ek.Judge(judge_model)
