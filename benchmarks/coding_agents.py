"""The cost of a trial with a command, a directory or MCP. Usage: python coding_agents.py"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from mcp import Client

import evalkit as ek

REPEATS = 20


def time_trials(label: str, case: ek.Case[ek.OneResponse], target: ek.Target) -> None:
    suite = ek.Suite("benchmark", [case])
    ek.run(suite, target, store=None).assert_passed()
    with TemporaryDirectory() as store:
        started = time.process_time()
        ek.run(suite, target, repeats=REPEATS, concurrency=1, store=store).assert_passed()
        milliseconds = (time.process_time() - started) / REPEATS * 1000
    print(f"{label}: {milliseconds:,.1f} ms of CPU for each trial")


def time_directory(file_count: int) -> None:
    with TemporaryDirectory() as project:
        for index in range(file_count):
            path = Path(project, f"package_{index // 50}", f"module_{index}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"value = {index}\n" * 150)
        case = ek.Case.from_prompt(
            "edit",
            "Create a file.",
            ek.passes_command(["test", "-f", "new"]),
            environment=ek.Environment.from_directory(project),
        )
        target = ek.Target.from_command(["sh", "-c", ": > new; echo Done."])
        time_trials(f"A command and passes_command on {file_count:,} files", case, target)


def append_item(item: str, world: list[str]) -> None:
    world.append(item)


async def call_over_mcp(turn: ek.Turn) -> str:
    async with Client(turn.tools.mcp_url) as client:
        await client.call_tool("append_item", {"item": "a"})
    return "Done."


if __name__ == "__main__":
    time_directory(10)
    time_directory(1_000)
    environment = ek.Environment("list", tools=[append_item])
    check = ek.changes_state({"/0": "a"})
    mcp_case = ek.Case.from_prompt("mcp", "Append.", check, world=[], environment=environment)
    time_trials("One MCP call, client included", mcp_case, ek.Target("mcp", lambda: call_over_mcp))
