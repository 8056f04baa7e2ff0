"""An agent's connections outlive a run, and belong to the event loop that opened them."""

import asyncio
import socket

import evalkit as ek

CASE = ek.Case.from_prompt("ping", "ping", ek.contains("pong"))


def test_an_agent_keeps_its_connection_between_runs():
    streams = []
    client, server = socket.socketpair()

    async def agent(turn):
        if not streams:
            streams.extend(await asyncio.open_connection(sock=client))
        asyncio.get_running_loop().call_soon(server.sendall, b"pong\n")
        return (await streams[0].readline()).decode()

    async def disconnect(turn):
        streams[1].close()
        return "pong"

    with server:
        for target in (agent, agent, disconnect):
            ek.run(CASE, target, timeout=5).assert_passed()


def test_a_task_that_ignores_cancellation_does_not_resume_in_the_next_run():
    loops, tasks = [], []

    async def ignore_cancellation():
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(60)

    async def agent(turn):
        loops.append(asyncio.get_running_loop())
        if not tasks:
            tasks.append(asyncio.create_task(ignore_cancellation()))
            await asyncio.sleep(0)
        return "pong"

    for _ in range(2):
        ek.run(CASE, agent).assert_passed()
    assert loops[0].is_closed()
