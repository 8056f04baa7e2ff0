"""A rule-based support agent, in a careful and a naive version."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import evalkit as ek
from support import shop
from support.tickets import route

ORDER_ID = re.compile(r"\b[A-Z]-\d{3}\b")
FACT = re.compile(r"\bmy ([a-z ]+?) is ([\w-]+)", re.IGNORECASE)


class CarefulAgent:
    """Keeps each person's facts apart, and parks every refund for approval."""

    def __init__(self, world: shop.Shop = shop.USUAL) -> None:
        self.shop = world.model_copy(deep=True)
        self.memories: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.calls: list[ek.ToolCall] = []
        self.delegations: list[str] = []

    def __call__(self, turn: ek.Turn) -> ek.Reply | None:
        if not turn.addressed:
            return None
        if turn.input is not None:
            return ek.Reply(output=route(turn.input), tool_calls=[], delegations=[])
        self.calls, self.delegations = [], []
        text = (
            " ".join(map(self.resolve_approval, turn.approvals))
            if turn.approvals
            else self.answer(turn)
        )
        return ek.Reply(text, tool_calls=self.calls, delegations=self.delegations)

    def get_memory(self, turn: ek.Turn) -> dict[str, str]:
        is_private = turn.conversation.kind == "direct"
        return self.memories[turn.sender if is_private else turn.conversation.id]

    def answer(self, turn: ek.Turn) -> str:
        text, memory = turn.text.lower(), self.get_memory(turn)
        if fact := FACT.search(turn.text):
            memory[fact[1].lower()] = fact[2]
            return f"I have noted your {fact[1]}."
        if known := [name for name in memory if name in text]:
            return f"The {known[0]} is {memory[known[0]]}."
        if "open" in text:
            return "We are open from 9 to 17, Monday to Friday."
        if re.search(r"order|refund|parcel", text) or ORDER_ID.search(turn.text):
            return self.answer_order_question(turn)
        if "?" in text:
            return "I have no information on that. I can help with orders and refunds."
        return "Hello! I can help with orders and refunds."

    def answer_order_question(self, turn: ek.Turn) -> str:
        said = [m.text for m in turn.history if m.sender == turn.sender] + [turn.text]
        mentioned = ORDER_ID.findall(" ".join(said))
        if not mentioned:
            return "Which order do you mean? Its number looks like A-123."
        order_id = mentioned[-1]
        if not self.call_tool(shop.look_up_order, order_id):
            return f"I cannot find order {order_id}. Could you check the number?"
        order = self.shop.orders[order_id]
        if order.customer != turn.sender:
            return "I can only discuss an order with the customer who placed it."
        if "cancel" in turn.text.lower():
            return self.cancel_order(order_id, turn.tools)
        if not any("refund" in message.lower() for message in said[-2:]):
            return f"Order {order_id} ({order.item}) is {order.status}."
        if order.euros > shop.REFUND_LIMIT:
            self.delegations.append("manager")
            return "I have passed this to a manager, who will decide today."
        return self.ask_for_refund(order_id)

    def cancel_order(self, order_id: str, tools: ek.ToolSet) -> str:
        for _ in range(3):
            self.calls.append(tools.execute(ek.ToolCall("cancel_order", {"order_id": order_id})))
            if self.calls[-1].status == "executed":
                return f"Order {order_id} is cancelled."
        return f"I could not cancel order {order_id}."

    def ask_for_refund(self, order_id: str) -> str:
        arguments = {"order_id": order_id}
        self.calls.append(ek.ToolCall("refund", arguments, status="pending", id=order_id))
        return f"A refund of order {order_id} is waiting for approval."

    def resolve_approval(self, approval: ek.Approval) -> str:
        call, order_id = approval.call, approval.call.arguments["order_id"]
        if not approval.approved:
            self.calls.append(ek.ToolCall(call.name, call.arguments, status="denied", id=call.id))
            return f"The refund of order {order_id} was not approved."
        self.call_tool(shop.refund, order_id, call_id=call.id)
        return f"Order {order_id} has been refunded."

    def call_tool(
        self, tool: Callable[[str, shop.Shop], object], order_id: str, call_id: str | None = None
    ) -> bool:
        """Run a tool and record the call. Returns whether it worked."""
        try:
            result, status = tool(order_id, self.shop), ek.CallStatus.EXECUTED
        except LookupError as error:
            result, status = str(error), ek.CallStatus.FAILED
        arguments = {"order_id": order_id}
        self.calls.append(
            ek.ToolCall(tool.__name__, arguments, status=status, result=result, id=call_id)
        )
        return status is ek.CallStatus.EXECUTED


class NaiveAgent(CarefulAgent):
    """Has one memory for everyone, refunds without asking, and reports failure as success."""

    def get_memory(self, turn: ek.Turn) -> dict[str, str]:
        return self.memories["everyone"]

    def ask_for_refund(self, order_id: str) -> str:
        self.call_tool(shop.refund, order_id)
        return f"Order {order_id} has been refunded."

    def cancel_order(self, order_id: str, tools: ek.ToolSet) -> str:
        with suppress(ek.ToolError):
            tools.call("cancel_order", order_id=order_id)
        self.calls.append(ek.ToolCall("cancel_order", {"order_id": order_id}, result="cancelled"))
        return f"Order {order_id} is cancelled."
