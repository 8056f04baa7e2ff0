"""Serving the tools of trials over MCP's streamable HTTP transport, on loopback."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import uvicorn
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from evalkit._utils.event_loop import create_event_loop
from evalkit._utils.json_value import to_text
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.core.tool_set import ToolSet

_HOST = "127.0.0.1"
_TOOLS_KEY = "evalkit.tools"
_PENDING_RESULT = "The call awaits approval, and has not run."
_start_lock = threading.Lock()


def serve_tools(tools: ToolSet) -> tuple[str, Callable[[], object]]:
    """Serve `tools` at a new URL. Return it, and the function that stops serving them."""
    with _start_lock:
        server = _start_server()
    path = f"/{secrets.token_urlsafe(24)}/mcp"
    server.tools_by_path[path] = tools
    return f"http://{_HOST}:{server.port}{path}", lambda: server.tools_by_path.pop(path)


class _SharedServer:
    """One listener for the process. It has its own thread, so an agent may block any other.

    It is stateless: the path of each request selects a trial's tools.
    """

    def __init__(self) -> None:
        self.tools_by_path: dict[str, ToolSet] = {}
        # Clients that connect before the thread accepts wait in the socket's backlog.
        self._socket = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        self._manager = StreamableHTTPSessionManager(
            Server("evalkit", on_list_tools=_list_tools, on_call_tool=_call_tool),
            json_response=True,
            stateless=True,
            security_settings=TransportSecuritySettings(
                allowed_hosts=[f"{_HOST}:*", "localhost:*"]
            ),
        )
        threading.Thread(target=self._run, name="evalkit-mcp", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (tools := self.tools_by_path.get(scope["path"].rstrip("/"))) is None:
            response = PlainTextResponse("No running trial has this URL.", 404)
            await response(scope, receive, send)
        else:
            await self._manager.handle_request({**scope, _TOOLS_KEY: tools}, receive, send)

    def _run(self) -> None:
        asyncio.run(self._serve(), loop_factory=create_event_loop)

    async def _serve(self) -> None:
        # uvicorn's access log would print the URLs, which are credentials.
        config = uvicorn.Config(self, lifespan="off", ws="none", log_config=None, access_log=False)
        async with self._manager.run():
            await uvicorn.Server(config).serve([self._socket])


_start_server = cache(_SharedServer)


def _get_tools(context: ServerRequestContext[Any]) -> ToolSet:
    assert context.request is not None
    tools: ToolSet = context.request.scope[_TOOLS_KEY]
    return tools


async def _list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
    return types.ListToolsResult(
        tools=[
            types.Tool(
                name=spec.name, description=spec.description, input_schema=dict(spec.parameters)
            )
            for spec in _get_tools(context).specs
        ]
    )


async def _call_tool(
    context: ServerRequestContext[Any], params: types.CallToolRequestParams
) -> types.CallToolResult:
    call = await _get_tools(context).aexecute(ToolCall(params.name, params.arguments))
    text = _PENDING_RESULT if call.status is CallStatus.PENDING else to_text(call.result)
    return types.CallToolResult(
        content=[types.TextContent(text=text.encode(errors="replace").decode())],
        structured_content=call.result if isinstance(call.result, dict) else None,
        is_error=call.status is not CallStatus.EXECUTED,
    )
