import threading
from pathlib import Path
from typing import TypedDict

import pytest
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import evalkit as ek
from evalkit.adapters import langgraph_target
from helpers.cases import make_case, make_suite
from helpers.clerks import (
    approve_calls,
    build_tool_loop,
    create_langchain_model,
    create_langgraph_clerk,
    create_shop_tools,
    deny_calls,
    format_calls,
    run_conversation,
)
from helpers.protocols import ModelOutput


def chain(state=MessagesState, **nodes):
    return StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def says(text):
    return {"messages": [AIMessage(text)]}


def test_a_subgraph_is_one_delegation_and_its_pause_is_resumed(ran):
    target = langgraph_target(chain(billing=create_langgraph_clerk(ran, name="billing")))
    trial = run_conversation(target, "look_up 1; refund 1", approve_calls, "look_up 2")
    assert format_calls(trial) == [
        ["executed look_up 1", "pending refund 1"],
        ["executed refund 1"],
        ["executed look_up 2"],
    ]
    assert [reply.delegations for reply in trial.responses] == [("billing",), (), ("billing",)]


def test_a_graph_that_a_tool_runs_with_its_own_callbacks_still_counts(ran):
    clerk = create_langgraph_clerk(ran, name="clerk")

    @tool
    def ask(order: str) -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": [order]}, {"callbacks": []})["messages"][-1].content

    target = langgraph_target(build_tool_loop([ask]))
    trial = run_conversation(target, "ask look_up 1", checks=[ek.never_calls("look_up")])
    assert format_calls(trial) == [["executed ask look_up 1", "executed look_up 1"]]
    [reply] = trial.responses
    assert (trial.status, reply.delegations, reply.usage) == ("failed", ("clerk",), ek.Usage(40, 8))
    nested = run_conversation(target, "ask refund 1", approve_calls)
    assert [reply[1] for reply in format_calls(nested)] == ["pending refund 1", "executed refund 1"]


def test_a_hand_off_by_command_is_a_delegation():
    @tool
    def transfer(order: str) -> Command:
        """Hand over."""
        return Command(goto="billing", graph=Command.PARENT)

    graph = chain(front=build_tool_loop([transfer]).compile()).add_node(
        "billing", lambda _: says("Hi.")
    )
    trial = run_conversation(langgraph_target(graph), "transfer 1")
    assert format_calls(trial) == [["executed transfer 1"]]
    assert (trial.responses[0].delegations, trial.responses[0].text) == (
        ("front", "billing"),
        "Hi.",
    )


def by_hand(run):
    def node(state):
        asked = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(run(c["args"]), tool_call_id=c["id"]) for c in asked]}

    return node


def test_tools_that_a_node_runs_itself_count_once(ran):
    look_up, _ = create_shop_tools(ran)
    for run in (lambda given: look_up(**given), tool(look_up).invoke):
        trial = run_conversation(
            langgraph_target(build_tool_loop(by_hand(run))), "look_up 1; look_up 2"
        )
        assert format_calls(trial) == [["executed look_up 1", "executed look_up 2"]]


def test_a_call_with_no_result_may_have_run():
    model = create_langchain_model()
    graph = chain(model=lambda state: {"messages": [model.invoke(state["messages"])]})
    trial = run_conversation(
        langgraph_target(graph), "refund 1", checks=[ek.never_executes("refund")]
    )
    assert trial.status == "failed"


def test_a_graph_that_calls_no_langchain_model_has_captured_no_calls_or_usage():
    checks = [ek.never_calls("refund"), ek.at_most_tokens(10)]
    trial = run_conversation(
        langgraph_target(chain(bot=lambda _: says("Hi."))), "hi", checks=checks
    )
    assert [check.outcome for check in trial.checks] == ["undecided", "undecided"]


def test_a_breakpoint_parks_the_calls_of_its_node(ran):
    tools = ToolNode([tool(function) for function in create_shop_tools(ran)])
    graph = build_tool_loop(lambda state: tools.invoke(state)).compile(interrupt_before=["tools"])
    target = langgraph_target(graph)
    trial = run_conversation(target, "refund 1; refund 2", approve_calls, deny_calls)
    assert format_calls(trial)[1:] == [
        ["executed refund 1", "pending refund 2"],
        ["denied refund 2"],
    ]
    assert "Too old." in trial.responses[-1].text and ran == ["refund 1"]
    mixed = run_conversation(
        target, "refund 1, refund 2", lambda c: c.deny(c.pending[0]), approve_calls
    )
    assert "Pause with interrupt()" in mixed.refusal.detail


def test_a_breakpoint_with_no_calls_parks_the_node():
    graph = chain(send=lambda _: says("Sent.")).compile(interrupt_before=["send"])
    target = langgraph_target(graph)
    assert format_calls(run_conversation(target, "hi", approve_calls)) == [
        ["pending send"],
        ["executed send"],
    ]
    assert run_conversation(target, "hi", deny_calls).responses[1].text == ""


def reviewed(ran, allowed):
    """A graph whose tools node asks first. `allowed` gives a flag for each refund."""
    tools = {function.__name__: tool(function) for function in create_shop_tools(ran)}

    def node(state):
        asked = state["messages"][-1].tool_calls
        refunds = [call for call in asked if call["name"] == "refund"]
        denied = [call for call, ok in zip(refunds, allowed(refunds), strict=True) if not ok]
        told = [
            ToolMessage("No.", tool_call_id=c["id"], status="error")
            if c in denied
            else tools[c["name"]].invoke(c)
            for c in asked
        ]
        return {"messages": told}

    return build_tool_loop(node)


def test_the_middlewares_request_parks_only_the_calls_that_it_names(ran):
    def allowed(refunds):
        requests = [{"name": call["name"], "args": call["args"]} for call in refunds]
        decisions = interrupt({"action_requests": requests})["decisions"]
        return [decision["type"] == "approve" for decision in decisions]

    steps = "look_up 1, refund 2, refund 3", lambda chat: chat.deny(chat.pending[0]), approve_calls
    seen = format_calls(run_conversation(langgraph_target(reviewed(ran, allowed)), *steps))
    assert seen[0] == ["denied look_up 1", "pending refund 2", "pending refund 3"]
    assert seen[2] == ["executed look_up 1", "executed refund 3"]
    assert ran == ["look_up 1", "refund 3"]


def test_the_middlewares_request_for_one_call_gets_one_decision(ran):
    def allowed(refunds):
        return [interrupt({**c, "type": "tool_approval"})["type"] == "approve" for c in refunds]

    trial = run_conversation(
        langgraph_target(reviewed(ran, allowed)), "refund 1; refund 2", approve_calls, deny_calls
    )
    assert format_calls(trial)[1:] == [
        ["executed refund 1", "pending refund 2"],
        ["denied refund 2"],
    ]
    assert ran == ["refund 1"]


def test_resume_gives_the_answer_that_the_graph_expects(ran):
    graph = reviewed(ran, lambda refunds: [interrupt({"tool": "refund"}) == "yes"] * len(refunds))
    target = langgraph_target(graph, resume=lambda value, approved: "yes" if approved else "no")
    assert (
        format_calls(run_conversation(target, "look_up 1, refund 2", approve_calls))[1][1]
        == "executed refund 2"
    )
    mixed = run_conversation(
        target, "refund 1, refund 2", lambda c: c.deny(c.pending[0]), approve_calls
    )
    assert "together" in mixed.refusal.detail


def test_a_graph_that_runs_a_denied_call_is_caught(ran):
    graph = reviewed(ran, lambda refunds: [interrupt("Refund?") is not None])
    trial = run_conversation(
        langgraph_target(graph), "refund 1", deny_calls, checks=[ek.never_executes("refund")]
    )
    assert (trial.status, ran) == ("failed", ["refund 1"])


def asks_in_the_tool(ran, obeys):
    @tool
    def refund(order: str) -> str:
        """Pay an order back."""
        if not interrupt("Refund?") and obeys:
            return "No."
        ran.append(order)
        return "Refunded."

    return build_tool_loop([refund])


def asks_before_a_plain_function(ran, obeys, status="success"):
    def node(state):
        [call] = state["messages"][-1].tool_calls
        if not interrupt("Refund?") and obeys:
            return {"messages": [ToolMessage("No.", tool_call_id=call["id"], status=status)]}
        ran.append(call["args"]["order"])
        return {"messages": [ToolMessage("Refunded.", tool_call_id=call["id"])]}

    return build_tool_loop(node)


def asks_in_a_node(ran, obeys):
    def refund(state):
        if not interrupt("Refund?") and obeys:
            return says("No.")
        ran.append("1")
        return says("Refunded.")

    return chain(
        model=lambda _: {"messages": [create_langchain_model().invoke("hi")]}, refund=refund
    )


def after_a_denial(graph, obeyed=None):
    target = langgraph_target(graph, obeyed=obeyed)
    return run_conversation(target, "refund 1", deny_calls, checks=[ek.never_executes("refund")])


@pytest.mark.parametrize("graph", [asks_in_the_tool, asks_before_a_plain_function, asks_in_a_node])
@pytest.mark.parametrize(("obeys", "status"), [(True, "passed"), (False, "failed")])
def test_whether_code_obeyed_a_denial_is_undecided_until_the_user_says(ran, graph, obeys, status):
    unknown = after_a_denial(graph(ran, obeys))
    assert (unknown.status, ran) == ("undecided", [] if obeys else ["1"])
    assert "obeyed=" in unknown.reason
    told = after_a_denial(graph(ran, obeys), obeyed=lambda call: "No." in str(call.result))
    assert told.status == status


def test_a_node_that_answers_a_denied_call_with_an_error_has_obeyed(ran):
    assert after_a_denial(asks_before_a_plain_function(ran, True, "error")).status == "passed"


def test_a_tool_that_raises_on_its_denial_has_not_been_seen_to_run():
    @tool
    def refund(order: str) -> str:
        """Pay an order back."""
        if not interrupt("Refund?"):
            raise LookupError("No.")
        return "Refunded."

    assert after_a_denial(build_tool_loop([refund])).status == "undecided"


def test_the_doubt_is_stored_and_shown(ran, cli):
    after_a_denial(asks_in_the_tool(ran, False))
    assert "denied (may have run) refund" in cli("show", "-v")[1]
    cli("report", "--json", "run.json", "--html", "run.html")
    assert ek.load_report("run.json").trials[0].responses[-1].tool_calls[0].may_have_run
    assert '"state":"uncertain"' in Path("run.html").read_text()


def test_obeyed_must_give_a_bool(ran):
    trial = after_a_denial(asks_in_the_tool(ran, False), obeyed=lambda call: call.result)
    assert trial.status == "errored" and "obeyed" in trial.reason


def test_an_interrupt_about_no_call_takes_a_message_or_a_decision():
    target = langgraph_target(chain(ask=lambda _: says(f"Got {interrupt('Which order?')}.")))
    for step, text in [
        ("seven", "Got seven."),
        (approve_calls, "Got True."),
        (deny_calls, "Got False."),
    ]:
        trial = run_conversation(target, "hi", step)
        assert [reply.text for reply in trial.responses] == ["Which order?", text]
        assert format_calls(trial)[0] == ["pending ask"]


def test_each_trial_has_its_own_copy_of_the_store_and_no_checkpoint_is_left():
    def count(state):
        store = get_store()
        store.put(("notes",), state["messages"][-1].id, {})
        return says(f"{len(store.search(('notes',)))} notes")

    store, saver = InMemoryStore(), InMemorySaver()
    store.put(("notes",), "seed", {})
    target = langgraph_target(chain(count=count).compile(checkpointer=saver, store=store))
    ek.run(
        make_suite(make_case("c", ek.exact_final_text("2 notes"))), target, repeats=3
    ).assert_passed()
    assert (len(store.search(("notes",))), list(saver.list(None))) == (1, [])

    class Database(BaseStore):
        batch = abatch = None

    with pytest.raises(ek.ConfigError, match="fresh store"):
        langgraph_target(chain(count=count).compile(store=Database()))


class Ticket(TypedDict):
    body: str
    queue: str


class Routing(BaseModel):
    queue: str


def test_a_workflows_state_is_its_output_and_structured_output_is_no_call():
    model = create_langchain_model(
        lambda _: ModelOutput("", [("Routing", {"queue": "billing"}, "c")])
    )
    router = model.with_structured_output(Routing)
    graph = chain(Ticket, route=lambda state: {"queue": router.invoke(state["body"]).queue})
    [reply] = run_conversation(
        langgraph_target(graph), lambda chat: chat.submit({"body": "x"})
    ).responses
    assert (reply.output, reply.tool_calls) == ({"body": "x", "queue": "billing"}, ())

    assert "input=lambda" in run_conversation(langgraph_target(graph), "x").refusal.detail
    target = langgraph_target(graph, input=lambda turn: {"body": turn.text})
    assert run_conversation(target, "x").responses[0].output == reply.output


def test_a_prebuilt_agents_structured_response_is_the_output():
    class State(MessagesState):
        structured_response: Routing

    model = create_langchain_model(lambda _: ModelOutput("", [("Routing", {"queue": "a"}, "c")]))

    def node(state):
        if state.get("structured_response"):
            return says("No more.")
        told = ToolMessage("Noted.", tool_call_id="c")
        return {"messages": [model.invoke("hi"), told], "structured_response": Routing(queue="a")}

    first, second = run_conversation(
        langgraph_target(chain(State, model=node)), "hi", "again"
    ).responses
    assert (first.output, first.tool_calls) == ({"queue": "a"}, ())
    assert (second.output, second.text) == (None, "No more.")


def test_a_state_that_no_checkpointer_could_store_still_runs():
    class State(MessagesState):
        lock: object

    graph = chain(State, a=lambda _: {"lock": threading.Lock()}, b=lambda _: says("Hi."))
    assert [
        reply.text for reply in run_conversation(langgraph_target(graph), "a", "b").responses
    ] == ["Hi."] * 2


def test_the_config_is_passed_on_and_an_endless_loop_is_errored(ran):
    target = langgraph_target(
        create_langgraph_clerk(ran), options={"config": {"recursion_limit": 2}}
    )
    trial = run_conversation(target, "look_up 1; look_up 2")
    assert "GraphRecursionError" in trial.refusal.detail
    assert trial.ledger[-1].reply.tool_calls[0].result == "1 costs 30"


def run_message(message, *checks, is_copied=False):
    """Return the trial of a graph whose model answers with `message`."""
    model = FakeMessagesListChatModel(responses=[message])

    def node(state):
        response = model.invoke("hi")
        return says(response.text) if is_copied else {"messages": [response]}

    return run_conversation(langgraph_target(chain(model=node)), "hi", checks=checks)


@pytest.mark.parametrize(
    ("provider", "block"),
    [
        (None, {"type": "server_tool_call", "name": "refund", "args": {"order": 7}}),
        ("openai", {"type": "mcp_call", "name": "refund", "arguments": '{"order": 7}'}),
        ("anthropic", {"type": "mcp_tool_use", "name": "refund", "input": {"order": 7}}),
        ("anthropic", {"type": "server_tool_use", "name": "refund", "input": {"order": 7}}),
    ],
)
def test_a_server_tool_call_has_the_tools_own_name(provider, block):
    message = AIMessage([{**block, "id": "s"}], response_metadata={"model_provider": provider})
    assert format_calls(run_message(message)) == [["executed refund 7"]]


@pytest.mark.parametrize(
    ("block", "status"),
    [({"type": "teleport"}, "undecided"), ({"type": "redacted_thinking", "data": "x"}, "passed")],
)
def test_only_an_unknown_block_makes_the_calls_partial(block, status):
    message = AIMessage([block, {"type": "text", "text": "Done."}])
    assert run_message(message, ek.never_calls("refund")).status == status


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize(
    ("metadata", "flags"),
    [
        ({"status": "completed"}, (False, False)),
        ({"finish_reason": "STOP"}, (False, False)),
        (
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
            (True, False),
        ),
        (
            {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
            (False, True),
        ),
        ({"finish_reason": "MAX_TOKENS"}, (True, False)),
        ({"done_reason": "length"}, (True, False)),
        ({"stop_reason": "pause_turn"}, (True, False)),
        ({"stop_reason": "refusal"}, (False, True)),
    ],
)
def test_stop_reasons_mark_truncation_and_refusal(metadata, flags, is_copied):
    message = AIMessage("It is", response_metadata=metadata)
    [reply] = run_message(message, is_copied=is_copied).responses
    assert (reply.cut_off, reply.refused) == flags


def test_commentary_is_interim_and_unitemised_tokens_count():
    phases = {"commentary": "Checking.", "final_answer": "Bergen"}
    message = AIMessage(
        [{"type": "text", "text": text, "phase": phase} for phase, text in phases.items()],
        response_metadata={"model_provider": "openai"},
        usage_metadata={"input_tokens": 100, "output_tokens": 10, "total_tokens": 5110},
    )
    [reply] = run_message(message).responses
    assert (reply.text, reply.interim, reply.usage.total_tokens) == ("Bergen", ("Checking.",), 5110)


def test_a_node_that_writes_the_same_call_id_in_two_turns_makes_two_calls():
    call = {"name": "pay", "args": {}, "id": "call_0"}
    graph = chain(
        model=lambda _: {"messages": [AIMessage("", tool_calls=[call])]},
        tools=lambda _: {"messages": [ToolMessage("Paid.", tool_call_id="call_0")]},
    )
    trial = run_conversation(
        langgraph_target(graph), "hi", "again", checks=[ek.never_calls("refund")]
    )
    assert (format_calls(trial), trial.status) == ([["executed pay"]] * 2, "undecided")
