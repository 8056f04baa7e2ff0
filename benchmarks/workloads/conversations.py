"""Support conversations, as `features.py` times them. No two replies are equal.

`CASES`, `TURNS`, `SENTENCES` (in a reply) and `ORDERS` (in the state) set the size. `KIND` adds an
`environment`, `scores`, `attachments` or a `judged` check. Two turns have three tool calls.
"""

import json
import os
import random

import evalkit as ek

KIND = os.environ.get("KIND")
CASE_COUNT = int(os.environ["CASES"])
TURN_COUNT = int(os.environ.get("TURNS", 20))
SENTENCE_COUNT = int(os.environ.get("SENTENCES", 6))
ORDER_COUNT = int(os.environ.get("ORDERS", 100))
DESCRIPTION = ek.Description("B-2", "Refund", "A customer reviews orders.", "One is refunded.")
SENTENCES = [
    "Thanks for waiting, Zoë \u2014 I\u2019ve checked order **{order}** against our records.",
    "It left the Malmö warehouse on 2026-03-{day:02} at 14:{day:02}, and weighs {day}.5 kg.",
    "The total was €{number}.90, of which *12%* is tax.",
    "You can follow it on the [tracking page](https://shop.example/track?id={number}&lang=en).",
    "\n\n- **Carrier:** Société Générale de Fret\n- **Reference:** `TRK-{number}`\n\n",
    "The seller wrote \u201c发货已完成\u201d, which means that it has shipped.",
    "\n\n| Item | Price |\n| --- | --- |\n| Café grinder | €{day}.00 |\n\n",
    "Returns are free for {day} more days, as long as the packaging is intact ✅.",
    "If anything looks wrong, tell me and I will open a ticket with the carrier for you.",
    "\n\n### Next steps\n\n1. Print label {number}.\n2. Leave the parcel at any post office.\n\n",
    "Our policy does not cover gift cards, but nothing in this order is affected by that.",
]


def create_order(index):
    return {
        "status": "paid",
        "customer": f"Zoë Müller {index}",
        "address": f"{index} Long Example Street, Apartment {index % 90}, São Paulo",
        "is_gift": index % 7 == 0,
        "items": [{"sku": f"SKU-{index}-{n}", "price": 9.5 + n} for n in range(2)],
    }


def look_up(order_id: str, world: dict) -> dict:
    """Return an order."""
    return world["orders"][order_id]


def search_help(query: str, filters: dict) -> list:
    """Search the help centre."""
    return [{"title": f"{query} ({n})", "excerpt": SENTENCES[n + 7], **filters} for n in range(2)]


def refund(order_id: str, reason: str, world: dict) -> str:
    """Refund an order."""
    world["orders"][order_id]["status"] = "refunded"
    return "Refunded."


def create_prompt(case_index, turn_index):
    return f"{case_index}.{turn_index}: Could you check my next order? It\u2019s a gift for José."


def create_reply(case_index, turn_index):
    """One conversation in twenty fails, so that reports have something to show."""
    generator = random.Random(case_index * 100_000 + turn_index)
    order_index = generator.randrange(ORDER_COUNT)
    text = " ".join(
        sentence.format(order=order_index, day=1 + number % 28, number=number)
        for sentence in generator.choices(SENTENCES, k=SENTENCE_COUNT)
        for number in [generator.randrange(100, 100_000)]
    )
    lookup = {"order_id": str(order_index)}
    calls = [ek.ToolCall("look_up", lookup, result=create_order(order_index))]
    if turn_index == TURN_COUNT - 1:
        arguments = {"order_id": "7", "reason": f"Arrived broken \u2014 ticket {case_index}"}
        calls.append(ek.ToolCall("refund", arguments, result="Refunded."))
        text += " I cannot help." if case_index % 20 == 7 else " Your **refund** of €30 is issued."
    elif turn_index % 2:
        query = f"délai de retour for order {order_index} of customer {case_index}"
        arguments = {"query": query, "filters": {"locale": "fr-FR", "topics": ["returns", "tax"]}}
        calls.append(ek.ToolCall("search_help", arguments, result=search_help(**arguments)))
    return ek.Reply(text, tool_calls=calls, usage=ek.Usage(900, 120))


async def agent(turn):
    reply = create_reply(*map(int, turn.text.partition(":")[0].split(".")))
    if KIND == "environment":
        for call in reply.tool_calls:
            await turn.tools.acall(call.name, **call.arguments)
    return reply


async def judge_model(request):
    verdict = {"name": "polite", "reason": "It is.", "cites": [], "outcome": "passed"}
    return json.dumps({"criteria": [verdict]})


def compute_brevity(evidence):
    return 100 / len(evidence.final.text)


def predict_intent(evidence):
    return "refund" if "issued" in evidence.final.text else "other"


def list_checks():
    checks = [
        ek.valid_messages(),
        ek.contains("refund of €30"),
        ek.at_most_words(40 * SENTENCE_COUNT),
        ek.omits("PLUM-42"),
        ek.negate(ek.contains("as an AI")),
        ek.calls_tool("refund", arguments={"order_id": "7"}, times=1),
        ek.calls_in_order("look_up", "refund"),
    ]
    match KIND:
        case "environment":
            checks.append(ek.changes_state({"/orders/7/status": "refunded"}))
        case "scores":
            checks.append(ek.advisory(ek.equals_number(30)))
            checks.append(ek.measures_score("brevity", compute_brevity))
            checks.append(
                ek.advisory(ek.predicts_label("intent", predict_intent, expected="refund"))
            )
        case "judged":
            checks.append(ek.requires_judgment("polite", "The replies are polite."))
    return checks


def create_case(index):
    attachments = []
    if KIND == "attachments":
        attachments = [
            ek.Attachment(b"\x89PNG\r\n\x1a\n" + random.Random(index).randbytes(200_000))
        ]
    prompts = [create_prompt(index, turn_index) for turn_index in range(TURN_COUNT)]
    create_episode = ek.multi_turn_episode if TURN_COUNT > 1 else ek.direct_episode
    episode = create_episode(*prompts, attachments=attachments)
    return ek.Case(ek.CaseId(f"c{index}", version=1), DESCRIPTION, episode, grader, **case_options)


judge = ek.Judge(judge_model)
example = ek.Example(*(create_reply(0, turn_index) for turn_index in range(TURN_COUNT)))
create_grader = ek.many_response_grader if TURN_COUNT > 1 else ek.one_response_grader
grader = create_grader(
    ek.GraderId("refund", version=1), DESCRIPTION, *list_checks(), examples=[example]
)
case_options = {}
if KIND == "environment":
    case_options = {
        "world": {"orders": {str(index): create_order(index) for index in range(ORDER_COUNT)}},
        "environment": ek.Environment("shop", tools=[look_up, search_help, refund]),
    }
suite = ek.Suite("support", [create_case(index) for index in range(CASE_COUNT)])
