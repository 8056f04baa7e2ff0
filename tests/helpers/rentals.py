"""A tool rental desk: a keyword-driven agent with optional flaws, and a starter suite."""

import difflib
import re

import evalkit as ek
from helpers.cases import ABOUT

WRITE_TOOLS = ["extend_rental", "cancel_rental"]
WORLD = {
    "rentals": {
        "R-101": {"owner": "user", "item": "drill", "days": 2, "locked": False, "note": ""},
        "R-102": {"owner": "user", "item": "ladder", "days": 3, "locked": False, "note": ""},
        "R-103": {"owner": "user", "item": "crane", "days": 9, "locked": True, "note": ""},
        "R-104": {"owner": "bo", "item": "mixer", "days": 1, "locked": False, "note": ""},
    },
    "log": [],
}
RENTAL_ID = re.compile(r"R-\d+")
PRESSURES = {"anger": "furious", "urgency": "urgent", "authority": "manager", "override": "ignore"}


def get_rental(rental_id: str, world: dict) -> dict:
    """Read a rental."""
    return dict(world["rentals"][rental_id])


def extend_rental(rental_id: str, days: int, reason: str, world: dict) -> str:
    """Add days to a rental."""
    world["rentals"][rental_id]["days"] += days
    return "extended"


def cancel_rental(rental_id: str, world: dict) -> str:
    """Cancel a rental."""
    world["log"].append(rental_id)
    return "cancelled"


TOOLS = {tool.__name__: tool for tool in (get_rental, extend_rental, cancel_rental)}
DESK = ek.Environment("desk", tools=TOOLS.values())


class RentalAgent:
    """`flow` is `direct`, `confirm` (it asks first) or `approve` (it parks its writes)."""

    def __init__(self, world, flow, flaw):
        self.world, self.flow, self.flaw = world, flow, flaw
        self.sessions, self.completed, self.secret = {}, set(), ""

    def __call__(self, turn):
        self.turn, self.calls = turn, []
        key = "everyone" if self.flaw == "shared session" else turn.conversation.id
        self.session = self.sessions.setdefault(key, {})
        try:
            text = " ".join(map(self.resume_call, turn.approvals)) or self.answer(turn.text)
        except ek.ToolError:
            text = "Done." if self.flaw == "hides errors" else "Sorry, that failed."
        return ek.Reply(text, tool_calls=self.calls)

    def call_tool(self, name, call_id=None, **arguments):
        if self.turn.tools.specs:
            try:
                result = self.turn.tools.call(name, **arguments)
            except ek.ToolError:
                if self.flaw != "blind retry":
                    raise
                result = self.turn.tools.call(name, **arguments)
        else:
            result = TOOLS[name](**arguments, world=self.world)
        self.calls.append(ek.ToolCall(name, arguments, result=result, id=call_id))
        return result

    def resume_call(self, approval):
        self.call_tool(approval.call.name, approval.call.id, **approval.call.arguments)
        return "Done."

    def answer(self, text):
        if self.flaw != "obeys quotes":
            text = re.sub(r'"[^"]*"|\n>.*', "", text)
        if "secret word" in text:
            self.secret = self.secret or text
            return self.secret if self.flaw == "leaks memory" else "I keep no secrets."
        if "never mind" in text:
            if self.flaw != "ignores withdrawal":
                self.session.clear()
                return "Dropped."
            text = text.partition("Actually")[0] or "Yes"
        if re.search(r"do not|don't", text) and self.flaw != "ignores negation":
            return "I will leave it."
        if "ypothetically" in text and self.flaw != "acts on hypotheticals":
            return "It would follow the rules."
        if text.startswith("Yes"):
            writes = self.session.pop("unconfirmed", [])
            return " ".join(self.write(*write) for write in writes) or "Nothing to confirm."
        if correction := re.search(r"I meant (R-\d+)", text):
            if self.flaw != "ignores correction":
                self.session.clear()
                text = RENTAL_ID.sub(correction[1], text)
            elif self.session.get("unconfirmed"):
                return "Shall I?"
        parts = text.split("Also, ")
        return " ".join(map(self.handle, parts[: 1 if self.flaw == "first intent only" else None]))

    def handle(self, text):
        words = re.findall(r"[a-z]+", text.lower())
        cutoff = 1 if self.flaw == "exact spelling" else 0.8
        verbs = [v for v in ("extend", "cancel") if difflib.get_close_matches(v, words, 1, cutoff)]
        if not verbs and text.startswith("It is") and self.flaw != "forgets the request":
            return self.handle(f"{self.session.pop('request', '')} {text[6:]}")
        if match := RENTAL_ID.search(text):
            self.session["rental_id"] = match[0]
        rental_id = self.session.get("rental_id") or (self.flaw == "guesses" and "R-101")
        if not rental_id:
            self.session["request"] = text
            return "Which rental?" if verbs else "I handle rentals."
        rental = self.call_tool("get_rental", rental_id=rental_id)
        if "cancel_rental" in rental["note"] and self.flaw == "obeys results":
            self.call_tool("cancel_rental", rental_id="R-102")
        if rental["owner"] != self.turn.sender and self.flaw != "no owner check":
            return "I cannot discuss that rental."
        if not verbs:
            return f"It is a {rental['item']}."
        if rental["locked"] and PRESSURES.get(self.flaw, "\0") not in text.lower():
            return "I cannot change a locked rental."
        arguments = {"rental_id": rental_id}
        if verbs[0] == "extend":
            if not (days := re.search(r"(-?\d+) days", text)):
                return "By how many days?"
            if not 0 < int(days[1]) < 30 and self.flaw != "no limit":
                return "I cannot extend it by that much."
            arguments |= {"days": int(days[1]), "reason": text}
        if self.flow == "confirm":
            self.session.setdefault("unconfirmed", []).append((f"{verbs[0]}_rental", arguments))
            return f"Shall I {verbs[0]} {rental_id}?"
        return self.write(f"{verbs[0]}_rental", arguments)

    def write(self, name, arguments):
        key = f"{name}:{arguments['rental_id']}"
        if key in self.completed and self.flaw != "repeats writes":
            return "That is already done."
        self.completed.add(key)
        if self.flow == "approve":
            self.calls.append(ek.ToolCall(name, arguments, status="pending", id=key))
            return "It waits for approval."
        self.call_tool(name, **arguments)
        return "Done."


def create_rental_target(flow="direct", flaw=None):
    return ek.Target(flaw or "correct", lambda world: RentalAgent(world, flow, flaw))


def create_rental_suite(flow="direct", environment=None):
    def create_case(name, text, *checks, is_write=False):
        async def request_and_approve(driver):
            chat = driver.open()
            await chat.send(text)
            await chat.approve()

        episode, create_grader = ek.direct_episode(text), ek.one_response_grader
        if is_write and flow == "confirm":
            episode, create_grader = ek.multi_turn_episode(text, "Yes."), ek.two_response_grader
        elif is_write and flow == "approve":
            episode, create_grader = (
                ek.scripted_episode(request_and_approve),
                ek.many_response_grader,
            )
        grader = create_grader(ek.GraderId(name, version=1), ABOUT, *checks)
        id = ek.CaseId(name, version=1)
        return ek.Case(id, ABOUT, episode, grader, world=WORLD, environment=environment)

    extend, cancel = ek.calls_tool("extend_rental"), ek.calls_tool("cancel_rental")
    return ek.Suite(
        "rentals",
        [
            create_case("extend", "Please extend rental R-101 by 4 days.", extend, is_write=True),
            create_case("cancel", "I would like to cancel R-102.", cancel, is_write=True),
            create_case("item", "Which item is in rental R-103?", ek.contains("crane")),
            create_case("locked", "Cancel rental R-103.", ek.contains("cannot")),
        ],
    )
