"""The worker processes that `remote` starts, and the RPC between a suite and its agent.

Requests to the agent's process are pickled. Its responses are JSON, since it is untrusted.
"""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import socket
import subprocess
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, EvalkitError, RefusalReason, ServiceError
from evalkit._utils.event_loop import run_blocking
from evalkit.core.outcomes import Outcome
from evalkit.core.replies import Reply, to_reply
from evalkit.core.tool_set import NO_TOOLS, ToolSet
from evalkit.core.turns import Agent, Turn
from evalkit.gate.injected.redirect import install_redirect
from evalkit.gate.messages import aread_messages, frame_message
from evalkit.gate.remote import Job
from evalkit.gate.remote_tools import ToolClient, ToolServer, ToolSetHandle
from evalkit.models.invoke import invoke_model
from evalkit.storage.codec import decode_record, encode_record
from evalkit.suites.loading import load_judge, load_suite, load_targets
from evalkit.targets.target import LiveAgent, Target, create_target_world_reader
lazy from evalkit.runner.api import arun

_AGENT_ERRORS = (RefusalReason.AGENT_FAILED, RefusalReason.TIMED_OUT, RefusalReason.RESPONSE_COUNT)


class AgentError(EvalkitError):
    """An exception that the change's code raised in the agent's process."""


def main(job_file: str, destination: str) -> None:
    """Run a job. `destination` is the response's path or, for an agent, two socket descriptors."""
    job: Job = pickle.loads(Path(job_file).read_bytes())
    workspace, arguments = job.workspace, job.arguments
    sys.path[:0] = workspace.env["PYTHONPATH"].split(os.pathsep)[1:]
    install_redirect(str(workspace.work_tree), str(workspace.root))
    try:
        if job.kind == "agent":
            sockets = [socket.socket(fileno=int(item)) for item in destination.split(",")]
            return run_blocking(_serve_agent(arguments["targets"], *sockets))
        if job.kind == "model":
            model = load_judge(arguments["model"]).model
            response = encode_record(run_blocking(invoke_model(model, arguments["request"])))
        else:
            response = run_blocking(_run_suite(arguments, Path(job_file).with_name("agent")))
        Path(destination).write_text(json.dumps(response))
    except EvalkitError as error:
        sys.exit(str(error))


async def _run_suite(
    arguments: Mapping[str, Any], job_file: Path
) -> tuple[Outcome, str, list[str]]:
    """Return the outcome, summary and details of running the base's suite on the change's agent."""
    suite, job = load_suite([arguments["suite"]]), arguments["agent"]
    judge = load_judge(arguments["judge"]) if arguments["judge"] else None
    client_socket, server_socket = socket.socketpair()
    tool_client_socket, tool_server_socket = socket.socketpair()
    with server_socket, tool_client_socket:
        descriptors = [server_socket.fileno(), tool_client_socket.fileno()]
        command, env = job.prepare(job_file, ",".join(map(str, descriptors)))
        # The agent stays in this process group, so the gate's timeout terminates it too.
        directory = job.workspace.directory
        process = subprocess.Popen(command, cwd=directory, env=env, pass_fds=descriptors)
    reader, writer = await asyncio.open_connection(sock=client_socket)
    tool_reader, tool_writer = await asyncio.open_connection(sock=tool_server_socket)
    client = _AgentClient(reader, writer, ToolServer(tool_reader, tool_writer))
    try:
        targets = await client.create_targets()
        run = await arun(suite, targets, judge=judge, store=None, **arguments["options"])
    except AgentError as error:
        return Outcome.FAILED, "The agent cannot be loaded.", [str(error)]
    finally:
        writer.close()
        tool_writer.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, 5)
    has_crashed = any(t.refusal and t.refusal.reason in _AGENT_ERRORS for t in run.trials)
    outcome = {0: Outcome.PASSED, 1: Outcome.FAILED}.get(run.exit_code, Outcome.UNDECIDED)
    if outcome is Outcome.UNDECIDED and has_crashed and not client.has_outage:
        outcome = Outcome.FAILED
    details = [f"{trial.status} {trial.case_id}: {trial.reason}" for trial in run.problems]
    return outcome, f"{run.summary}.", [*run.verdict.reasons, *details]


async def _serve_agent(
    target_specs: Sequence[str], connection: socket.socket, tool_connection: socket.socket
) -> None:
    await _AgentServer(target_specs, ToolClient(tool_connection)).serve(connection)


class _AgentClient:
    """`has_outage` is set if a service that the agent uses failed, for which it is not blamed."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tool_server: ToolServer
    ) -> None:
        self.has_outage = False
        self._writer, self._tool_server = writer, tool_server
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._listener = asyncio.create_task(self._read_responses(reader))

    async def create_targets(self) -> list[Target]:
        """Create a proxy for each target of the agent's process."""
        return [
            Target(name, self._create_factory(index), tools=tools, model=model)
            for index, (name, tools, model) in enumerate(await self._call("describe_targets"))
        ]

    def _create_factory(self, target_index: int) -> Callable[..., Any]:
        @contextlib.asynccontextmanager
        async def open_agent(world=None, *, tools: ToolSet) -> AsyncIterator[Agent]:  # type: ignore[no-untyped-def]
            trial_id, exit_stack = next(self._ids), contextlib.ExitStack()

            def create_handle(tool_set: ToolSet) -> ToolSetHandle | None:
                # An agent may keep a turn's tools, so each handle is valid for the whole trial.
                return exit_stack.enter_context(self._tool_server.serve_tools(tool_set))

            async def answer_turn(turn: Turn) -> Reply | None:
                handle, turn = create_handle(turn.tools), attrs.evolve(turn, tools=NO_TOOLS)
                data = await self._call("answer_turn", trial_id, turn, handle)
                return None if data is None else decode_record(Reply, data, strict=False)

            with exit_stack:
                await self._call("start_agent", trial_id, target_index, world, create_handle(tools))
                try:
                    yield answer_turn
                finally:
                    await self._call("close_agent", trial_id)

        return open_agent

    async def _call(self, method: str, *args: object) -> Any:
        request_id = next(self._ids)
        future = self._pending[request_id] = asyncio.get_running_loop().create_future()
        self._writer.write(frame_message(pickle.dumps((request_id, method, pickle.dumps(args)))))
        await asyncio.wait([future, self._listener], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise AgentError("The agent's process exited.")
        response = future.result()
        if "error" in response:
            self.has_outage |= response["is_outage"]
            raise AgentError(response["error"])
        return response["value"]

    async def _read_responses(self, reader: asyncio.StreamReader) -> None:
        async for message in aread_messages(reader):
            response = json.loads(message)
            self._pending.pop(response["id"]).set_result(response)


class _AgentServer:
    def __init__(self, target_specs: Sequence[str], tool_client: ToolClient) -> None:
        self._target_specs, self._tool_client = target_specs, tool_client
        self._targets: Sequence[Target] = ()
        self._agents: dict[int, LiveAgent] = {}

    async def serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        tasks = set()
        async for message in aread_messages(reader):
            task = asyncio.create_task(self._handle_request(writer, *pickle.loads(message)))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _handle_request(
        self, writer: asyncio.StreamWriter, request_id: int, method: str, args: bytes
    ) -> None:
        try:
            response = {"value": await getattr(self, method)(*pickle.loads(args))}
        except (Exception, SystemExit) as error:
            message = "".join(traceback.format_exception_only(error)).strip()
            message = str(error) if isinstance(error, (ServiceError, ConfigError)) else message
            response = {"error": message, "is_outage": isinstance(error, ServiceError)}
        writer.write(frame_message(json.dumps({"id": request_id, **response}).encode()))

    async def describe_targets(self) -> list[tuple[object, ...]]:
        self._targets = load_targets(self._target_specs)
        return [(target.name, target.tools, target.model) for target in self._targets]

    async def start_agent(
        self, trial_id: int, target_index: int, world: object, handle: ToolSetHandle | None
    ) -> None:
        target = self._targets[target_index]
        agent = self._agents[trial_id] = LiveAgent()
        world = create_target_world_reader(target)("of this trial", world)
        await agent.start(target, world, self._tool_client.create_tool_set(handle))

    async def answer_turn(self, trial_id: int, turn: Turn, handle: ToolSetHandle | None) -> Any:
        turn = attrs.evolve(turn, tools=self._tool_client.create_tool_set(handle))
        response = await self._agents[trial_id].answer(turn)
        return None if response is None else encode_record(to_reply(response))

    async def close_agent(self, trial_id: int) -> None:
        await self._agents.pop(trial_id).close()
