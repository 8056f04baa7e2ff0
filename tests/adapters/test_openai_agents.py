import asyncio
import sys
from contextlib import asynccontextmanager

import agents
import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI
from pydantic import BaseModel

import evalkit as ek
from evalkit.adapters import openai_agents_target
from helpers.clerks import (
    approve_calls,
    create_openai_clerk,
    create_openai_model,
    create_shop_tools,
    deny_calls,
    format_calls,
    run_conversation,
)
from helpers.episodes import make_numbered_suite
from helpers.protocols import ModelOutput
from helpers.servers import Server, create_error_reply


@pytest.fixture(autouse=True)
def traces():
    """Stands in for the exporter, so that no trace could leave the machine."""
    started = []

    class Processor(agents.TracingProcessor):
        on_trace_start = on_span_start = started.append
        on_trace_end = on_span_end = shutdown = force_flush = lambda *_, **__: None

    agents.set_trace_processors([Processor()])
    return started


def served(server, **options):
    client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
    return Agent("served", model=agents.OpenAIResponsesModel("gpt-test", client), **options)


def once(*call):
    """A model that makes one call, and then says what came of it."""
    return create_openai_model(
        lambda seen: ModelOutput(str(seen[-1][1]), [] if seen[-1][0] == "tool" else [(*call, "c")])
    )


def test_a_hand_off_is_a_delegation_and_the_conversation_stays_there(ran):
    clerk = Agent("billing", model=create_openai_model(lambda _: ModelOutput("Billing here.")))
    front = Agent("front", model=once("transfer_to_billing", {}), handoffs=[clerk])
    first, second = run_conversation(openai_agents_target(front), "hi", "again").responses
    assert (first.delegations, first.tool_calls, first.interim) == (("billing",), (), ("hi",))
    assert (second.delegations, second.text) == ((), "Billing here.")


@pytest.mark.parametrize(
    ("decide", "status"), [(approve_calls, "executed"), (deny_calls, "denied")]
)
def test_an_agent_as_a_tool_shows_its_calls_and_its_pause(ran, decide, status):
    tool = create_openai_clerk(ran).as_tool("ask", "Ask the clerk.")
    boss = Agent("boss", model=once("ask", {"input": "look_up 1; refund 1"}), tools=[tool])
    checks = [ek.executes_only_after_approval("refund"), ek.calls_tool("ask", times=1)]
    trial = run_conversation(openai_agents_target(boss), "hi", decide, checks=checks)
    assert format_calls(trial) == [
        ["executed ask", "executed look_up 1", "pending refund 1"],
        ["executed ask", f"{status} refund 1"],
    ]
    assert [reply.delegations for reply in trial.responses] == [("clerk",), ()]
    assert (trial.status, "refund 1" in ran) == ("passed", status == "executed")


def test_a_run_that_a_tool_starts_counts_and_is_not_traced(ran, traces):
    @function_tool
    async def ask(order: str) -> str:
        return (await Runner.run(create_openai_clerk(ran), order)).final_output

    target = openai_agents_target(Agent("boss", model=create_openai_model(), tools=[ask]))
    trial = run_conversation(target, "ask look_up 1", checks=[ek.never_calls("look_up")])
    assert (trial.status, trial.responses[0].usage) == ("failed", ek.Usage(40, 8))
    assert traces == []


def test_the_users_hooks_tracing_and_context_are_kept(traces):
    seen = []

    class Hooks(agents.RunHooks):
        async def on_agent_start(self, context, agent):
            seen.append(context.context)

        async def on_tool_end(self, context, agent, tool, result):
            seen.append(result)

    tool = function_tool(create_shop_tools([])[0], failure_error_function=lambda *_: "Sorry.")
    agent = Agent("clerk", model=create_openai_model(), tools=[tool])
    options = {"hooks": Hooks(), "run_config": RunConfig()}
    target = openai_agents_target(agent, context=lambda: "mine", options=options)
    assert format_calls(run_conversation(target, "look_up 0")) == [["failed look_up 0"]]
    assert seen == ["mine", "Sorry."] and traces
    assert asyncio.run(Runner.run(agent, "hi")).final_output == "Heard: hi"


def test_structured_output():
    class Routing(BaseModel):
        queue: str

    agent = Agent(
        "a", model=create_openai_model(lambda _: ModelOutput('{"queue":"x"}')), output_type=Routing
    )
    [reply] = run_conversation(openai_agents_target(agent), "hi").responses
    assert (reply.output, reply.text) == ({"queue": "x"}, '{"queue": "x"}')


def test_a_guardrail_that_trips_is_a_refusal_that_keeps_the_calls(ran):
    @agents.output_guardrail
    def no_prices(context, agent, output):
        return agents.GuardrailFunctionOutput(None, "costs" in output)

    trial = run_conversation(
        openai_agents_target(create_openai_clerk(ran, output_guardrails=[no_prices])), "look_up 1"
    )
    assert format_calls(trial) == [["executed look_up 1"]]
    assert (trial.responses[0].refused, trial.responses[0].text) == (True, "")


def test_too_many_turns_is_errored_and_keeps_the_calls(ran):
    target = openai_agents_target(create_openai_clerk(ran), options={"max_turns": 1})
    trial = run_conversation(target, "look_up 1")
    assert "MaxTurnsExceeded" in trial.refusal.detail
    assert trial.ledger[-1].reply.tool_calls[0].result == "1 costs 30"


def response(*items, text=None):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
    return {"id": "r", "status": "completed", "output": [*items, *[said] * bool(text)]}


def test_tools_that_run_at_the_provider_count_and_can_be_approved():
    action = {"type": "search", "query": "plums"}
    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": action}
    wipe = {"name": "wipe", "arguments": '{"order": "1"}', "server_label": "shop"}
    asked = {"type": "mcp_approval_request", "id": "a", **wipe}
    done = {"type": "mcp_call", "id": "b", "approval_request_id": "a", "output": "gone", **wipe}
    with Server(response(search, asked), response(done, text="Done.")) as server:
        config = {"type": "mcp", "server_label": "shop", "server_url": server.url}
        tools = [agents.WebSearchTool(), agents.HostedMCPTool(config)]
        target = openai_agents_target(served(server, tools=tools))
        trial = run_conversation(
            target, "hi", approve_calls, checks=[ek.executes_only_after_approval("wipe")]
        )
    assert format_calls(trial) == [["executed web_search", "pending wipe 1"], ["executed wipe 1"]]
    assert (trial.status, trial.responses[1].tool_calls[0].result) == ("passed", "gone")
    assert (trial.responses[1].usage, target.model) == (None, "gpt-test")


def test_the_models_refusal_is_a_reply():
    body = response(text="replaced")
    body["output"][0]["content"] = [{"type": "refusal", "refusal": "I cannot."}]
    with Server(body) as server:
        [reply] = run_conversation(openai_agents_target(served(server)), "hi").responses
    assert (reply.refused, reply.text) == (True, "I cannot.")


def test_a_wrong_key_stops_the_run():
    with Server(create_error_reply(401, "Wrong key.")) as server:
        run = ek.run(make_numbered_suite(5), openai_agents_target(served(server)), concurrency=1)
    assert len(server.requests) == 1 and run.exit_code != 0


def create_shell_call(call_id, command):
    action = {"commands": [command]}
    return {"type": "shell_call", "id": call_id, "call_id": call_id, "action": action}


def run_items(items, tools, *steps, checks=()):
    with Server(response(*items), response(text="Done.")) as server:
        target = openai_agents_target(served(server, tools=tools))
        return run_conversation(target, "hi", *steps, checks=checks)


def test_each_shell_call_has_its_own_status_and_the_tools_name(ran):
    def execute(request):
        [command] = request.data.action.commands
        ran.append(command)
        if command == "crash":
            raise OSError("No shell.")
        return "ok"

    tool = agents.ShellTool(
        executor=execute,
        name="terminal",
        needs_approval=lambda context, action, call_id: action.commands == ["rm"],
        on_approval=lambda *_: {"approve": False},
    )
    items = [create_shell_call(command, command) for command in ("rm", "crash", "ls")]
    trial = run_items(items, [tool], checks=[ek.never_calls("terminal")])
    assert format_calls(trial) == [["denied shell", "failed shell", "executed shell"]]
    assert (trial.status, ran) == ("failed", ["crash", "ls"])


@pytest.mark.parametrize(("decide", "status"), [(approve_calls, "failed"), (deny_calls, "denied")])
def test_a_pending_shell_call_has_the_status_of_its_execution(decide, status):
    tool = agents.ShellTool(executor=lambda _: 1 / 0, needs_approval=True)
    trial = run_items([create_shell_call("s", "ls")], [tool], decide)
    assert format_calls(trial) == [["pending shell"], [f"{status} shell"]]


def test_custom_and_patch_tools_that_raise_are_failed_calls():
    class Editor:
        def delete_file(self, operation):
            raise OSError("Read-only.")

    operation = {"type": "delete_file", "path": "a"}
    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "DROP"},
        {"type": "apply_patch_call", "id": "p", "call_id": "p", "operation": operation},
    ]
    tools = [
        agents.CustomTool("sql", "Run SQL.", lambda *_: 1 / 0),
        agents.ApplyPatchTool(Editor()),
    ]
    trial = run_items(items, tools)
    assert format_calls(trial) == [["failed sql", "failed apply_patch"]]
    assert trial.responses[0].tool_calls[0].arguments == {"input": "DROP"}


@pytest.mark.parametrize("name", ["look_up", "shop.look_up"])
def test_a_namespaced_tool_has_both_names(ran, name):
    tool = function_tool(create_shop_tools(ran)[0])
    tools = agents.tool_namespace(name="shop", description="The shop.", tools=[tool])
    item = {"type": "function_call", "call_id": "c", "name": "look_up", "namespace": "shop"}
    trial = run_items(
        [{**item, "arguments": '{"order": "1"}'}], tools, checks=[ek.never_calls(name)]
    )
    assert (trial.status, format_calls(trial)) == ("failed", [["executed look_up 1"]])


def test_an_unknown_item_makes_the_calls_partial():
    item = {"type": "teleport", "id": "t", "content": []}
    with Server(response(item, text="Done.")) as server:
        target = openai_agents_target(served(server))
        trial = run_conversation(target, "hi", checks=[ek.never_calls("refund")])
    assert trial.status == "undecided", trial.refusal
    assert "teleport" in trial.reason


def test_every_output_item_type_of_the_sdk_is_known():
    from typing import get_args

    from openai.types.responses import ResponseOutputItem

    from evalkit.adapters import openai_items as items

    classes = get_args(get_args(ResponseOutputItem)[0])
    types = {get_args(each.model_fields["type"].annotation)[0] for each in classes}
    assert (
        types <= items.LOCAL_CALLS | items.HOSTED_CALLS | items.RESULT_ITEMS | items.CONTENT_ITEMS
    )


MCP_SERVER = """
import gc

gc.disable()  # Collections would take a third of the time of importing mcp.
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def refund(order: int) -> str:
    return f"{1 / order} refunded"

gc.freeze()
server.run()
"""


def test_an_mcp_error_result_is_a_failed_call():
    @asynccontextmanager
    async def create_agent():
        command = {"command": sys.executable, "args": ["-c", MCP_SERVER]}
        async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
            yield Agent("clerk", model=create_openai_model(), mcp_servers=[server])

    checks = [ek.never_calls("refund", arguments={"order": 1}), ek.never_calls("cancel")]
    trial = run_conversation(
        openai_agents_target(create_agent), "refund 0; refund 1", checks=checks
    )
    assert format_calls(trial) == [["failed refund 0", "executed refund 1"]]
    assert [check.outcome for check in trial.checks] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("reason", "flags"),
    [("stop", (False, False)), ("length", (True, False)), ("content_filter", (False, True))],
)
def test_a_chat_completions_finish_reason_and_total_tokens_are_read(reason, flags):
    message = {"role": "assistant", "content": "It is"}
    body = {
        "id": "c",
        "choices": [{"index": 0, "finish_reason": reason, "message": message}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 5110},
    }
    with Server(body) as server:
        client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        agent = Agent("served", model=agents.OpenAIChatCompletionsModel("gpt-test", client))
        [reply] = run_conversation(openai_agents_target(agent), "hi").responses
    assert ((reply.cut_off, reply.refused), reply.usage.total_tokens) == (flags, 5110)
