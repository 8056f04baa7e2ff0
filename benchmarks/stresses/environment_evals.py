"""A suite whose agent and check are commands. It is copied into a scenario's directory.

`STALL` names the part that stalls from case 4 on: `agent`, `check` or `mcp`.
"""

import asyncio
import os
import sys
from pathlib import Path

from evals import ABOUT

import evalkit as ek

VARIABLES = {"PROJECT": str(Path.cwd()), "STALL": os.environ.get("STALL", "")}
# The output exceeds a pipe's buffer, so evalkit is waiting for the command when it logs its pids.
STALL_FUNCTION = """stall() {
    [ "$STALL" = "$1" ] && [ "$2" -ge 4 ] || return 0
    head -c 2000000 /dev/zero >&2
    sleep 600 &
    printf '%s\\n%s\\n' $$ $! >> "$PROJECT/children"
    wait
}
"""
AGENT = """read -r _ number
echo "$number" >> "$PROJECT/executed"
echo "$number" >> answers
stall agent "$number"
[ $((number % 7)) = 3 ] && echo wrong || echo right
"""
CHECK = 'stall check "$(cat answers)"; [ "$(wc -l < answers)" = 1 ]'
SERVER = """import os
from mcp.server.mcpserver import MCPServer
server = MCPServer("pids")
server.tool(name="get_pid")(lambda: os.getpid())
server.run()
"""

tools = ek.Tool.from_mcp([sys.executable, "-c", SERVER]) if VARIABLES["STALL"] == "mcp" else ()
suite = ek.CaseTable(
    ek.CaseId("n", version=1),
    ABOUT,
    range(int(os.environ["CASES"])),
    key=str,
    episode=lambda number: ek.direct_episode(f"case {number}"),
    grader=lambda number: ek.one_response_grader(
        ek.GraderId("n", version=1),
        ABOUT,
        ek.contains("right"),
        ek.changes_state({"/answers": f"{number}\n"}),
        ek.passes_command(["sh", "-c", STALL_FUNCTION + CHECK], env=VARIABLES),
    ),
    environment=ek.Environment.from_directory("workspace", tools=tools),
)
command = ek.Target.from_command(["sh", "-c", STALL_FUNCTION + AGENT], env=VARIABLES, name="sh")


async def mcp_agent(turn):
    pid = await turn.tools.acall("get_pid")
    with Path("children").open("a") as file:
        file.write(f"{pid}\n")
    await asyncio.sleep(600)
