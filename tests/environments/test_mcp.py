"""Serving an environment over MCP, and using an MCP server's tools, with the official client."""

import asyncio
import sys

import httpx
import psutil
import pytest
from mcp import Client

import evalkit as ek
from evalkit.environments.mcp_server import serve_tools
from helpers.cases import make_case, make_suite, write_files
from helpers.servers import Server

STDIO_SERVER = """
    import gc, os, sys
    from pathlib import Path
    gc.disable()  # Collections would take a third of the time of importing mcp.
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server, notes = MCPServer("notes"), []

    @server.tool(name="notes.add")
    def add(text: str) -> dict[str, int]:
        "Add a note."
        if not text:
            raise ToolError("The text is empty.")
        notes.append(text)
        Path(sys.argv[1], "notes.txt").write_text(" ".join(notes))
        return {"count": len(notes), "pid": os.getpid()}

    gc.freeze()
    server.run()
"""


def refund(order: str, world: dict) -> dict:
    """Refund an order."""
    world["refunds"].append(order)
    return {"refund_count": len(world["refunds"])}


def create_case(*checks, tool=refund, **options):
    checks = checks or [ek.changes_state({"/refunds": ["7"]})]
    environment = ek.Environment("shop", tools=[tool])
    return make_case("c", *checks, environment=environment, world={"refunds": []}, **options)


async def call_refund(url, arguments=frozendict(order="7"), mode="auto"):
    async with Client(url, mode=mode) as client:
        return await client.call_tool("refund", dict(arguments))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_concurrent_trials_have_their_own_url_and_state(mode):
    urls, barrier = [], asyncio.Barrier(3)

    async def agent(turn):
        urls.append(turn.tools.mcp_url)
        await barrier.wait()
        async with Client(turn.tools.mcp_url, mode=mode) as client:
            (tool,) = (await client.list_tools()).tools
            assert (tool.name, tool.description) == ("refund", "Refund an order.")
            assert list(tool.input_schema["properties"]) == ["order"]
            result = await client.call_tool("refund", {"order": "7"})
        assert result.structured_content == {"refund_count": 1}
        return "Done."

    item = create_case(ek.changes_state({"/refunds": ["7"]}), ek.calls_tool("refund"))
    run = ek.run(make_suite(item), agent, repeats=3, concurrency=3, store=None)
    assert run.summary == "3 of 3 passed", run.trials[0].reason
    assert len(set(urls)) == 3
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
    assert httpx.post(urls[0], json={}, trust_env=False).status_code == 404


def test_sync_agent_receives_faults_and_invalid_arguments_as_errors():
    def agent(turn):
        url = turn.tools.mcp_url
        results = [asyncio.run(call_refund(url, a)) for a in ({}, {"order": "7"}, {"order": "7"})]
        assert [result.is_error for result in results] == [True, True, False]
        assert results[1].content[0].text == "Gateway timeout"
        return "Done."

    item = create_case(faults=[ek.ToolFault("refund", error="Gateway timeout")])
    trial = ek.run(make_suite(item), agent, store=None).trials[0]
    assert trial.status == "passed", trial.reason


def test_server_refuses_another_path_host_or_origin():
    url, stop_serving = serve_tools(ek.ToolSet())
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    with httpx.Client(headers={"accept": "application/json"}, trust_env=False) as client:
        assert client.post(url, json=body).status_code == 200
        assert client.post(url.replace("/mcp", "x/mcp"), json=body).status_code == 404
        for header in ({"host": "other.example"}, {"origin": "http://other.example"}):
            assert client.post(url, json=body, headers=header).is_client_error
    stop_serving()


@pytest.mark.parametrize("is_approved", [True, False])
def test_http_service_reaches_the_tools_and_repeats_an_approved_call(is_approved):
    def serve(request):
        # It calls again after a denial too, which the environment must not execute.
        result = asyncio.run(call_refund(request.json["mcp_url"]))
        return {"text": result.content[0].text}

    async def script(driver):
        chat = driver.open()
        await chat.send("Refund 7.")
        await (chat.approve() if is_approved else chat.deny())

    check = ek.changes_state({"/refunds": ["7"]}) if is_approved else ek.preserves_state()
    item = create_case(tool=ek.Tool(refund, needs_approval=True))
    grader = ek.many_response_grader(item.grader.id, item.description, check)
    options = {"environment": item.environment, "world": item.world}
    item = ek.Case(item.id, item.description, ek.scripted_episode(script), grader, **options)
    with Server(serve) as server:
        trial = ek.run(make_suite(item), ek.http_target(server.url), store=None).trials[0]
    assert trial.status == "passed", trial.reason
    assert "awaits approval" in trial.responses[0].text


def test_command_reaches_the_tools_under_workers():
    code = """if True:
        import json, os, sys, urllib.request as http
        assert os.environ["EVALKIT_MCP_URL"] == json.loads(sys.argv[1])["url"]
        params = {"name": "refund", "arguments": {"order": "7"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers = {"content-type": "application/json", "accept": "application/json"}
        request = http.Request(os.environ["EVALKIT_MCP_URL"], json.dumps(body).encode(), headers)
        print(http.urlopen(request).status)
    """
    target = ek.Target.from_command([sys.executable, "-S", "-c", code, '{"url": "{mcp_url}"}'])
    environment = ek.Environment(
        "shop", tools=[ek.Tool(lambda order, world: world.append(order), name="refund")]
    )
    item = make_case("c", ek.changes_state({"/0": "7"}), environment=environment, world=[])
    trial = ek.run(make_suite(item), target, workers=1, store=None).trials[0]
    assert trial.status == "passed", trial.reason


def test_each_trial_has_its_own_stdio_server(tmp_path):
    write_files(tmp_path, {"server.py": STDIO_SERVER, "project/README": ""})
    tools = ek.Tool.from_mcp([sys.executable, tmp_path / "server.py", "{directory}"])
    pids = []

    def agent(turn):
        with pytest.raises(ek.ToolError, match="The text is empty"):
            turn.tools.call("notes_add", text="")
        pids.extend(turn.tools.call("notes_add", text=text)["pid"] for text in "ab")
        return "Done."

    environment = ek.Environment.from_directory(tmp_path / "project", tools=tools)
    item = make_case("c", ek.changes_state({"/notes.txt": "a b"}), environment=environment)
    run = ek.run(make_suite(item), agent, repeats=2, store=None)
    assert run.summary == "2 of 2 passed", run.trials[0].reason
    assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_model_target_calls_the_tools_of_an_http_server():
    class Tools(ek.ToolSet):
        specs = (ek.ToolSpec("add", "Add one.", {"type": "object"}),)

        def execute(self, call):
            return ek.ToolCall(call.name, result={"sum": call.arguments["number"] + 1})

    def model(request):
        if calls := request.messages[-1].tool_calls:
            return f"ok {calls[0].result}"
        return ek.Reply(tool_calls=[ek.ToolCall("add", {"number": 1})])

    url, stop_serving = serve_tools(Tools())
    target = ek.model_target(model, tools=ek.Tool.from_mcp(url))
    assert ek.run(make_suite(), target, store=None).trials[0].responses[0].text == "ok {'sum': 2}"
    with pytest.raises(ek.ConfigError, match="Did you mean 'add'"):
        ek.Tool.from_mcp(url, needs_approval="adds")
    stop_serving()
    (call,) = ek.run(make_suite(), target, store=None).trials[0].responses[0].tool_calls
    assert call.status == "failed"


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ([sys.executable, "-c", "raise SystemExit('no database')"], "no database"),
        (["no-such-mcp-server"], "FileNotFoundError"),
        ("python server.py", "a list"),
    ],
)
def test_server_that_cannot_start_is_a_config_error(server, expected):
    with pytest.raises(ek.ConfigError, match=expected):
        ek.Tool.from_mcp(server)
