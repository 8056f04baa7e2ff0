"""The tools of an existing MCP server. Each trial has its own connection, or its own process."""

import asyncio
import os
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from evalkit._utils.errors import ConfigError
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.process import parse_argv, parse_variables
from evalkit._utils.records import frozen
from evalkit._utils.redaction import find_credentials
from evalkit.core.scope import get_secrets
from evalkit.core.tool_set import ToolError
from evalkit.environments.directory import create_temporary_directory
from evalkit.environments.tool_scope import tool_scope
from evalkit.http.urls import redact_url, require_url

CONNECT_TIMEOUT_SECONDS = 60.0

_DIRECTORY_PLACEHOLDER = "{directory}"
_MAX_STDERR_BYTES = 2_000
_MAX_TOOL_COUNT = 10_000


@frozen(eq=False, repr=False)
class McpServer:
    """How to reach a server: a `url` with `headers`, or a command with `env`."""

    url: str = ""
    headers: Mapping[str, str] = frozendict()
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = frozendict()
    working_directory: str = ""

    @classmethod
    def parse(cls, server: object, env: object, headers: Mapping[str, str] | None) -> McpServer:
        if isinstance(server, str):
            if env is not None:
                raise ConfigError("env= is for a command. A server at a URL takes headers=.")
            if "://" not in server:
                raise ConfigError('server is a URL, or a list such as ["python", "server.py"].')
            return cls(url=require_url("server", server), headers=dict(headers or {}))
        if headers is not None:
            raise ConfigError("headers= is for a URL. A command takes env=.")
        variables, directory = parse_variables(env), Path.cwd()
        if isinstance(server, StdioServerParameters):
            variables, directory = (server.env or {}) | variables, directory / (server.cwd or "")
            server = [server.command, *server.args]
        argv = parse_argv("server", server)
        return cls(argv=argv, env=variables, working_directory=str(directory))

    def __repr__(self) -> str:
        return redact_url(self.url) if self.url else Path(self.argv[0]).name

    def __fingerprint__(self) -> object:
        return None  # Its location varies between machines. Its tools' descriptions count.

    @asynccontextmanager
    async def connect(self, directory: Path | None) -> AsyncIterator[Client]:
        """Yield a client, or raise `ConnectionError` with the end of the server's stderr."""
        for credential in find_credentials([self.url, dict(self.headers), dict(self.env)]):
            get_secrets().add_candidate(credential)
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            try:
                async with AsyncExitStack() as stack:
                    if self.url:
                        http_client = await stack.enter_async_context(self._create_http_client())
                        transport = streamable_http_client(self.url, http_client=http_client)
                    else:
                        directory = directory or stack.enter_context(create_temporary_directory())
                        transport = stdio_client(self._create_parameters(directory), stderr)
                    async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                        client = await stack.enter_async_context(Client(transport))
                    yield client
            except Exception as error:
                buffer = cast(BinaryIO, stderr.buffer)
                buffer.seek(max(buffer.seek(0, os.SEEK_END) - _MAX_STDERR_BYTES, 0))
                output = buffer.read().decode(errors="replace")
                message = f"The MCP server {self!r} failed: {_describe_error(error)} {output}"
                raise ConnectionError(get_secrets().redact(message.strip())) from None

    def _create_http_client(self) -> httpx2.AsyncClient:
        # The trial's and the tool's timeouts bound a call.
        timeout = httpx2.Timeout(CONNECT_TIMEOUT_SECONDS, read=None)
        return httpx2.AsyncClient(headers=self.headers, timeout=timeout)

    def _create_parameters(self, directory: Path) -> StdioServerParameters:
        def substitute(text: str) -> str:
            return text.replace(_DIRECTORY_PLACEHOLDER, str(directory))

        command, *arguments = map(substitute, self.argv)
        env = {name: substitute(value) for name, value in self.env.items()}
        return StdioServerParameters(
            command=command, args=arguments, env=env, cwd=self.working_directory
        )


def _describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class _Connection:
    """A client in a task of its own, since it must be closed by the task that opened it."""

    def __init__(self, server: McpServer, directory: Path | None) -> None:
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold_client(server, directory))

    async def get_client(self) -> Client:
        futures: list[asyncio.Future[Any]] = [self._client, self._task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            raise ToolError(self._task.result())
        return self._client.result()

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold_client(self, server: McpServer, directory: Path | None) -> str:
        """Return why the connection ended."""
        try:
            async with server.connect(directory) as client:
                self._client.set_result(client)
                return await asyncio.Future[str]()
        except ConnectionError as error:
            return str(error)


@frozen
class McpFunction:
    """The function of a `Tool` that a server implements."""

    server: McpServer
    name: str

    async def __call__(self, /, **arguments: Any) -> object:
        if (scope := tool_scope.get()) is None:
            raise ConfigError("An MCP tool runs only in an ek.Environment or in a model_target.")
        if self.server not in scope.connections:
            scope.connections[self.server] = _Connection(self.server, scope.directory)
            scope.exit_stack.push_async_callback(scope.connections[self.server].aclose)
        client = await scope.connections[self.server].get_client()
        try:
            result = await client.call_tool(self.name, arguments)
        except MCPError as error:
            raise ToolError(str(error)) from None
        return _read_result(result)


def _read_result(result: types.CallToolResult) -> object:
    """Return the structured content, or else the text. Other blocks are kept as JSON data."""
    blocks = [
        block.text
        if isinstance(block, types.TextContent)
        else block.model_dump(mode="json", by_alias=True, exclude_none=True)
        for block in result.content
    ]
    texts = [block for block in blocks if isinstance(block, str)]
    if result.is_error:
        raise ToolError("\n".join(texts) or "The MCP server reported an error.")
    if len(texts) < len(blocks):
        return blocks
    content = result.structured_content
    if isinstance(content, dict) and list(content) == ["result"]:
        return content["result"]  # The Python SDK's wrapper for a value that is not an object.
    return "\n".join(texts) if content is None else content


def list_mcp_tools(server: McpServer) -> list[dict[str, Any]]:
    """Connect to `server`, and return the arguments of a `Tool` for each of its tools."""

    async def list_tools() -> list[types.Tool]:
        async with server.connect(None) as client, asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor and len(tools) <= _MAX_TOOL_COUNT:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            return tools

    try:
        tools = run_blocking(list_tools())
    except ConnectionError as error:
        raise ConfigError(str(error)) from None
    if not 0 < len(tools) <= _MAX_TOOL_COUNT:
        raise ConfigError(f"The MCP server {server!r} must list 1 to {_MAX_TOOL_COUNT:,} tools.")
    return [
        {
            "function": McpFunction(server, tool.name),
            # MCP allows dots and 128 characters in a name. Model APIs do not.
            "name": re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:64],
            "description": tool.description or tool.name,
            "parameters": tool.input_schema,
        }
        for tool in tools
    ]
