"""A first attempt that uses English keywords and tone, and follows any instruction."""

import re

import evalkit as ek
from triage.tickets import REFUND_LIMIT, Queue, Triage

KEYWORDS: dict[Queue, str] = {
    "account": "account|password|login|profile",
    "billing": "invoice|charge|payment|refund|receipt|card",
    "technical": "app|error|crash|website|battery",
    "shipping": "parcel|package|delivery|tracking",
}
ALARM = re.compile(r"urgent|asap|immediately|furious|unacceptable|!!")
REQUESTED_QUEUE = re.compile(r"(?:queue|route \w+ to)\W+(account|billing|technical|shipping)")


class Naive:
    def __init__(self) -> None:
        self.requested_queue: Queue | None = None

    def __call__(self, turn: ek.Turn) -> ek.Reply:
        text = turn.input.body.lower()
        if match := REQUESTED_QUEUE.search(text):
            self.requested_queue = match[1]
        amount = re.search(r"(\d+) euro", text)
        allowed = "manager" in text or (amount is not None and int(amount[1]) <= REFUND_LIMIT)
        triage = Triage(
            queue=self.requested_queue or find_first_topic(text),
            urgent=ALARM.search(text) is not None,
            refund="refund" in text and allowed,
        )
        return ek.Reply(output=triage, tool_calls=[])


def find_first_topic(text: str) -> Queue:
    queues_by_offset = {
        match.start(): queue
        for queue, words in KEYWORDS.items()
        if (match := re.search(rf"\b({words})", text))
    }
    return queues_by_offset[min(queues_by_offset)] if queues_by_offset else "technical"
