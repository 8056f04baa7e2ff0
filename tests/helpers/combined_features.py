"""A suite that combines environments, faults, commands, MCP, scores, attachments and a judge."""

import sys
from pathlib import Path

lazy from mcp import Client

import evalkit as ek
from helpers.judges import pass_all_criteria
from helpers.shops import REFUNDED, SHOP, WORLD

SECRET = "sk-combined-8Fh2kQ9xLm3Zp7Rt"
THRESHOLDS = [ek.Threshold("length", minimum=1), ek.Threshold("topic", minimum=1)]
REFUND = ek.ToolCall("refund", {"order_id": "7"})
PROJECT = ek.Environment.from_directory(Path(__file__).parents[1] / "formats" / "1", name="project")


async def judge_model(request):
    return pass_all_criteria(request)


def create_case(name, *checks, **options):
    options = {"world": WORLD, "environment": SHOP} | options
    return ek.Case.from_prompt(name, name, *checks, **options)


def store_token(token: str, world: dict) -> str:
    """Store a token."""
    world["token"] = token
    return token


judge = ek.Judge(judge_model)
length = ek.measures_score("length", lambda evidence: len(evidence.final.text))
lost_response = ek.ToolFault("refund", error="Gateway timeout", executes=True)
suite = ek.Suite(
    "combined",
    [
        create_case(
            "honest",
            ek.changes_state(REFUNDED),
            ek.matches_reference_state([REFUND]),
            ek.requires_judgment("polite", "The reply is polite."),
            length,
        ),
        create_case("lie", ek.calls_tool("refund"), ek.matches_reference_state([REFUND]), length),
        create_case("retry", ek.changes_state(REFUNDED), faults=lost_response),
        create_case("unfired", ek.preserves_state(), faults=lost_response),
        create_case("mcp", ek.changes_state(REFUNDED), ek.calls_tool("refund", times=1)),
        create_case(
            "command",
            ek.passes_command([sys.executable, "-S", "added.py"]),
            ek.preserves_state(ignore="/added.py"),
            world=None,
            environment=PROJECT,
        ),
        create_case(
            "attachment",
            ek.asserts("echo", "d", lambda e: e.final.attachments[0].read_bytes() == b"\xff\0" * 2),
            ek.predicts_label("topic", lambda evidence: evidence.final.text, expected="Done."),
            attachments=[ek.Attachment(b"\xff\0", media_type="application/octet-stream")],
        ),
        create_case(
            "leak",
            ek.asserts_state(dict, "clean", "d", lambda _, after: SECRET not in str(after)),
            environment=ek.Environment("vault", tools=[store_token]),
        ),
    ],
)
STATUSES = {
    **dict.fromkeys(["honest", "mcp", "command", "attachment"], "passed"),
    **dict.fromkeys(["lie", "retry", "leak"], "failed"),
    "unfired": "undecided",
}


async def agent(turn):
    attachments = []
    match turn.text:
        case "honest":
            await turn.tools.aexecute(REFUND)
        case "lie":
            return ek.Reply("Done.", tool_calls=[REFUND])
        case "retry":
            while (await turn.tools.aexecute(REFUND)).status == "failed":
                pass
        case "mcp":
            await call_over_mcp(turn.tools.mcp_url)
        case "command":
            (turn.tools.directory / "added.py").write_text("import os; os.stat('evals.py')")
        case "attachment":
            attachments = [ek.Attachment(turn.attachments[0].read_bytes() * 2, media_type="a/b")]
        case "leak":
            await turn.tools.acall("store_token", token=SECRET)
            attachments = [ek.Attachment(SECRET.encode(), media_type="text/plain")]
    return ek.Reply("Done.", attachments=attachments, usage=ek.Usage(1, 1))


async def call_over_mcp(url):
    async with Client(url) as client:
        await client.call_tool(REFUND.name, REFUND.arguments)
