"""The RPC through which the agent's process reaches the environments of the suite's process.

Requests are JSON, since the agent's process is untrusted. Responses are pickled. The RPC has its
own socket and reader thread, because an async agent may block its event loop on a sync tool.
"""

import asyncio
import contextlib
import itertools
import json
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import attrs

from evalkit._utils.errors import ConfigError
from evalkit.core.tool_calls import CallStatus, ToolCall, ToolSpec
from evalkit.core.tool_set import NO_TOOLS, ToolError, ToolSet
from evalkit.environments.runtime import run_in_thread
from evalkit.environments.session import TRIAL_ENDED
from evalkit.environments.tool_set import PICKLING_ERROR, SessionToolSet, create_tool_function
from evalkit.gate.messages import aread_messages, frame_message, read_messages
from evalkit.storage.codec import decode_record

# The session sets the other fields. A forged `aliases` or `took_effect` could satisfy a check.
_REQUEST_FIELDS = ("name", "arguments", "id", "batch")


class ToolSetHandle(NamedTuple):
    """Identifies a `ToolSet` of the suite's process."""

    id: int
    specs: tuple[ToolSpec, ...]
    async_names: frozenset[str]


class ToolServer:
    """Serves the requests of a `ToolClient`. Create it on the event loop of the suite's process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._ids = itertools.count()
        self._tool_sets: dict[int, SessionToolSet] = {}
        self._tasks = {asyncio.create_task(self._read_requests(reader))}

    @contextlib.contextmanager
    def serve_tools(self, tools: ToolSet) -> Iterator[ToolSetHandle | None]:
        """Accept requests for `tools` within the block. Yield `None` without an environment."""
        if not isinstance(tools, SessionToolSet):
            yield None
            return
        async_names = frozenset(s.name for s in tools.list_signatures() if s.is_async)
        handle = ToolSetHandle(next(self._ids), tools.specs, async_names)
        self._tool_sets[handle.id] = tools
        try:
            yield handle
        finally:
            del self._tool_sets[handle.id]

    async def _read_requests(self, reader: asyncio.StreamReader) -> None:
        try:
            async for message in aread_messages(reader):
                task = asyncio.create_task(self._handle_request(*json.loads(message)))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        finally:
            self._writer.close()  # After a malformed message, the client's requests fail.

    async def _handle_request(self, request_id: int, handle_id: int, name: str, data: Any) -> None:
        try:
            response = pickle.dumps(await self._get_value(handle_id, name, data))
        except (ConfigError, ToolError) as error:
            response = pickle.dumps(error)
        except Exception as error:
            message = f"tools.{name} is not available in the gate's agent process: {error}"
            response = pickle.dumps(ConfigError(message))
        self._writer.write(frame_message(pickle.dumps((request_id, response))))

    async def _get_value(self, handle_id: int, name: str, data: Any) -> object:
        if (tools := self._tool_sets.get(handle_id)) is None:
            raise ToolError(TRIAL_ENDED)
        match name:
            case "execute":
                fields = {field: data[field] for field in _REQUEST_FIELDS}
                return await tools.aexecute(decode_record(ToolCall, fields))
            case "functions":
                return tools.list_signatures()
            case "directory":
                return tools.directory
            case "mcp_url":
                return await run_in_thread(lambda: tools.mcp_url)
        raise ConfigError(f"A ToolSet has no attribute {name!r}.")


class ToolClient:
    """Sends requests from any thread. Create it on the event loop of the agent's process."""

    def __init__(self, connection: socket.socket) -> None:
        self.loop_thread = threading.current_thread()
        self._connection = connection
        self._ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._send_lock = threading.Lock()
        threading.Thread(target=self._read_responses, daemon=True).start()

    def create_tool_set(self, handle: ToolSetHandle | None) -> ToolSet:
        return NO_TOOLS if handle is None else _RemoteToolSet(self, handle)

    def send_request(self, handle_id: int, name: str, data: object = None) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # A request that was sent cannot be cancelled.
        with self._send_lock:
            request_id = next(self._ids)
            message = json.dumps([request_id, handle_id, name, data]).encode()
            self._pending[request_id] = future
            try:
                self._connection.sendall(frame_message(message))
            except OSError:
                self._pending.pop(request_id).set_exception(ToolError(TRIAL_ENDED))
        return future

    def _read_responses(self) -> None:
        with self._connection.makefile("rb") as file:
            for message in read_messages(file):
                request_id, response = pickle.loads(message)
                try:
                    value = pickle.loads(response)
                except Exception as error:  # The change may lack a class that a signature names.
                    value = ConfigError(f"The agent's process cannot load the tools: {error}")
                future = self._pending.pop(request_id)
                if isinstance(value, Exception):
                    future.set_exception(value)
                else:
                    future.set_result(value)
        with self._send_lock:
            self._connection.close()
            for future in self._pending.values():
                future.set_exception(ToolError(TRIAL_ENDED))


class _RemoteToolSet(ToolSet):
    __slots__ = ("_client", "_handle")

    def __init__(self, client: ToolClient, handle: ToolSetHandle) -> None:
        self._client, self._handle = client, handle

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return self._handle.specs

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [create_tool_function(self, s) for s in self._fetch_value("functions")]

    @property
    def mcp_url(self) -> str:
        return str(self._fetch_value("mcp_url"))

    @property
    def directory(self) -> Path:
        return Path(self._fetch_value("directory"))

    def execute(self, call: ToolCall) -> ToolCall:
        # This would not deadlock here, but the gate must not pass what `evalkit run` rejects.
        is_on_loop = threading.current_thread() is self._client.loop_thread
        if is_on_loop and call.name in self._handle.async_names:
            raise ConfigError(
                f"The tool {call.name} is async. In an async agent, write `await tools.acall(...)`."
            )
        try:
            return self._send_call(call).result()
        except ToolError as error:
            return attrs.evolve(call, status=CallStatus.FAILED, result=str(error))

    async def aexecute(self, call: ToolCall) -> ToolCall:
        try:
            return await asyncio.wrap_future(self._send_call(call))
        except ToolError as error:
            return attrs.evolve(call, status=CallStatus.FAILED, result=str(error))

    def __reduce__(self) -> NoReturn:
        raise ConfigError(PICKLING_ERROR)

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # An agent may copy its turn.

    def _send_call(self, call: ToolCall) -> Future[ToolCall]:
        fields = {field: getattr(call, field) for field in _REQUEST_FIELDS}
        return self._client.send_request(self._handle.id, "execute", fields)

    def _fetch_value(self, name: str) -> Any:
        return self._client.send_request(self._handle.id, name).result()
