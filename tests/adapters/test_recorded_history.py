"""Every kind of target receives recorded history and attachments, or its trial is errored."""

import json
import sys
from pathlib import Path

import pytest
from agents import Agent as OpenAIAgent
from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from openai import AsyncOpenAI
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import evalkit as ek
from evalkit.adapters import langgraph_target, openai_agents_target, pydantic_ai_target
from helpers.cases import ABOUT, make_grader
from helpers.episodes import execute_episode
from helpers.media import PDF, PNG
from helpers.protocols import ModelOutput
from helpers.servers import Server

IMAGE, DOCUMENT = ek.Attachment(PNG), ek.Attachment(PDF)
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "refund", "arguments": '{"order": "A7"}'},
}
MESSAGES = [
    {"role": "user", "content": "Refund my kettle."},
    {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "refunded 30 EUR"},
    {
        "role": "assistant",
        "content": "It is refunded.",
        "usage": {"prompt_tokens": 9000, "completion_tokens": 9},
    },
    {"role": "user", "content": "Do it again."},
    {"role": "assistant", "content": "Refunded twice."},
]
EXPECTED_TEXTS = ["Refund my kettle.", "A7", "refunded 30 EUR", "It is refunded.", "Do it again."]


def load_trace(messages=MESSAGES):
    Path("log.json").write_text(json.dumps({"messages": messages}))
    [trace] = ek.load_traces("log.json")
    return trace


def create_graph(received, reply="No."):
    def respond(state):
        received.append([message.model_dump() for message in state["messages"]])
        return {"messages": [AIMessage(reply)]}

    return StateGraph(MessagesState).add_node(respond).add_edge(START, "respond").compile()


def create_target(kind, server):
    client = AsyncOpenAI(base_url=server.url, api_key="unused")
    if kind == "pydantic-ai":
        model = OpenAIChatModel("test-model", provider=OpenAIProvider(openai_client=client))
        return pydantic_ai_target(PydanticAgent(model, system_prompt="Be careful."))
    if kind.startswith("agents"):
        model_class = OpenAIResponsesModel if kind == "agents" else OpenAIChatCompletionsModel
        model = model_class("test-model", client)
        return openai_agents_target(OpenAIAgent("clerk", instructions="Be careful.", model=model))
    return ek.model_target(server.model(api=kind), system="Be careful.")


def assert_delivered(trial, payload):
    assert trial.status == "passed", trial.reason
    [reply] = trial.ledger.responses
    assert (reply.text, reply.interim, reply.tool_calls or ()) == ("No.", (), ())
    assert (trial.usage.total_tokens or 0) < 9000
    text = json.dumps(payload)
    assert [item for item in EXPECTED_TEXTS if item not in text] == []
    assert "Refunded twice." not in text


KINDS = ["openai", "openai-responses", "anthropic", "pydantic-ai", "agents", "agents-chat"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_receives_the_history_and_attachments(kind):
    history = [ek.Message("user", "user", "Look.", attachments=(DOCUMENT,)), ek.Reply("Seen.")]
    with Server(ModelOutput("No.")) as server:
        episode = ek.Episode.from_trace(load_trace())
        trial = execute_episode(create_target(kind, server), episode)
        episode = ek.direct_episode("And this?", attachments=IMAGE, history=history)
        assert execute_episode(create_target(kind, server), episode).status == "passed"
    first, second = (request.json for request in server.requests)
    assert_delivered(trial, first)
    assert "Be careful." in str(first)
    indexes = [json.dumps(first).index(text) for text in EXPECTED_TEXTS]
    assert indexes == sorted(indexes)
    assert 0 < str(second).find(DOCUMENT.to_base64()) < str(second).find(IMAGE.to_base64())


def test_a_graph_receives_the_history_and_exchanges_attachments():
    received = []
    episode = ek.Episode.from_trace(load_trace())
    assert_delivered(execute_episode(langgraph_target(create_graph(received)), episode), received)
    block = {"type": "image", "base64": IMAGE.to_base64(), "mime_type": "image/png"}
    target = langgraph_target(create_graph(received, [block]))
    trial = execute_episode(target, ek.direct_episode("Copy it.", attachments=IMAGE))
    assert received[1][0]["content"][1] == block
    assert trial.ledger.responses[0].attachments == (IMAGE,)


def test_a_graph_input_function_may_pass_the_history():
    def build_input(turn):
        return {"messages": [*((m.role, m.text) for m in turn.history), ("user", turn.text)]}

    target = langgraph_target(create_graph([]), input=build_input)
    [reply] = execute_episode(target, ek.Episode.from_trace(load_trace())).ledger.responses
    assert (reply.text, reply.interim) == ("No.", ())


def test_the_http_contract_has_the_history_and_attachments():
    encoded = {"media_type": "image/png", "data": IMAGE.to_base64()}
    bodies = [
        {"text": "No."},
        {"attachments": [encoded]},
        {"text": "", "attachments": [{"url": "a"}]},
    ]
    with Server(*bodies) as server:
        target = ek.http_target(server.url)
        trial = execute_episode(target, ek.Episode.from_trace(load_trace()))
        copied = execute_episode(target, ek.direct_episode("Copy it.", attachments=IMAGE))
        linked = execute_episode(target, ek.direct_episode("Link it."), ek.omits("4242"))
    assert_delivered(trial, server.requests[0].json)
    assert server.requests[1].json["attachments"] == [encoded]
    assert copied.ledger.responses[0].attachments == (IMAGE,)
    assert linked.status == "undecided"


@pytest.mark.parametrize("kind", ["http", "graph", "command"])
def test_a_target_that_takes_only_text_is_errored(kind):
    with Server({"text": "No."}) as server:
        target = {
            "http": ek.http_target(server.url, request=lambda turn: {"q": turn.text}),
            "graph": langgraph_target(create_graph([]), input=lambda t: {"messages": [t.text]}),
            "command": ek.Target.from_command([sys.executable, "-c", "print('No.')"]),
        }[kind]
        for episode, expected in [
            (ek.Episode.from_trace(load_trace()), "history"),
            (ek.direct_episode("Hi", attachments=IMAGE), "attachment"),
        ]:
            trial = execute_episode(target, episode)
            assert (trial.status, expected in trial.reason) == ("errored", True), trial.reason
        assert server.requests == []
        assert execute_episode(target, ek.multi_turn_episode("a", "b")).status == "passed"


def test_turn_index_selects_the_message_and_its_history():
    turns = []
    trace = load_trace([*MESSAGES, {"role": "user", "content": "Bye."}])
    for index in (0, -1):
        episode = ek.Episode.from_trace(trace, turn_index=index)
        execute_episode(lambda turn: turns.append(turn) or "No.", episode)
    assert [(t.text, len(t.history)) for t in turns] == [
        ("Refund my kettle.", 0),
        ("Do it again.", 2),
    ]
    assert turns[1].history[1].reply.tool_calls[0].result == "refunded 30 EUR"
    with pytest.raises(ek.ConfigError, match="turn_index=2, but the trace has 2 turns"):
        ek.Episode.from_trace(trace, turn_index=2)


def test_a_trace_without_the_content_of_a_message_is_refused():
    link = {"type": "image_url", "image_url": {"url": "photo.png"}}
    with pytest.raises(ek.ConfigError, match="'image_url' whose content was not recorded"):
        ek.Episode.from_trace(load_trace([{"role": "user", "content": [link]}, *MESSAGES]))


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": IMAGE.to_data_url()}},
        {"type": "input_image", "image_url": IMAGE.to_data_url()},
        {"type": "image", "source": {"type": "base64", "data": IMAGE.to_base64()}},
    ],
    ids=lambda block: block["type"],
)
def test_an_inline_file_of_a_log_is_sent_again(block):
    turns = []
    trace = load_trace([{"role": "user", "content": [block]}, MESSAGES[-1]])
    execute_episode(lambda turn: turns.append(turn) or "No.", ek.Episode.from_trace(trace))
    assert [(turn.text, turn.attachments) for turn in turns] == [("", (IMAGE,))]


def test_a_recorded_call_is_not_executed_or_graded_in_an_environment():
    def refund(order: str, world: dict) -> str:
        """Refund an order."""
        world["refund_count"] += 1
        return "refunded"

    case = ek.Case(
        ek.CaseId("again", version=1),
        ABOUT,
        ek.Episode.from_trace(load_trace()),
        make_grader(
            ek.preserves_state(),
            ek.never_calls("refund"),
            ek.contains("No"),
            examples=[ek.Example("No.")],
        ),
        world={"refund_count": 1},
        environment=ek.Environment("shop", tools=[refund]),
    )
    assert ek.run(case, lambda turn: "No.").trials[0].status == "passed"
    [trial] = ek.run(case, lambda turn: turn.tools.call("refund", order="A7") and "No.").trials
    assert [check.outcome for check in trial.checks[:2]] == ["failed", "failed"]
    assert ek.check(ek.Suite("s", [case]), only=["falsify"]).findings == ()
