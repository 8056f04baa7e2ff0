from contextlib import chdir

from helpers.repos import Repo, render_config

SUITE = '''
from pathlib import Path

import evalkit as ek

def refund(order_id: str, world: dict) -> str:
    """Refund an order."""
    world[order_id] = "refunded"
    return "ok"

async def count_orders(world: dict) -> int:
    return len(world)

def create_case(name, check, **options):
    description = ek.Description(scenario=name, name=name, summary="A task.", expected="Done.")
    grader = ek.one_response_grader(ek.GraderId(name, version=1), description, check)
    episode = ek.direct_episode(name)
    return ek.Case(ek.CaseId(name, version=1), description, episode, grader, **options)

shop = ek.Environment("shop", tools=[refund, count_orders])
files = ek.Environment.from_directory(Path(__file__).with_name("files"))
cases = [
    create_case(name, ek.changes_state({"/A": "refunded"}), world={"A": "paid"}, environment=shop)
    for name in ("call", "acall", "functions", "factory", "mcp")
]
cases.append(create_case("directory", ek.changes_state({"/a.txt": "new"}), environment=files))
suite = ek.Suite("shop", cases)
'''

AGENT = """
import asyncio
import copy
import inspect

import mcp
import pytest

import evalkit as ek

def create_agent(tools):
    async def answer_turn(turn):
        match copy.deepcopy(turn).text:
            case "call":
                assert turn.tools.call("refund", order_id="A") == "ok"
                with pytest.raises(ek.ToolError, match="Invalid arguments"):
                    turn.tools.call("refund")
                with pytest.raises(ek.ConfigError, match="acall"):
                    turn.tools.call("count_orders")
                with pytest.raises(ek.ConfigError, match="not available"):
                    turn.tools.directory
            case "acall":
                counts = await asyncio.gather(*(turn.tools.acall("count_orders") for _ in range(9)))
                assert counts == [1] * 9
                await turn.tools.acall("refund", order_id="A")
            case "functions":
                refund, count_orders = turn.tools.functions
                assert str(inspect.signature(refund)) == "(order_id: str)"
                assert (refund("A"), await count_orders()) == ("ok", 1)
            case "factory":
                assert [spec.name for spec in tools.specs] == ["refund", "count_orders"]
                await asyncio.to_thread(tools.call, "refund", order_id="A")
            case "mcp":
                async with mcp.Client(turn.tools.mcp_url) as client:
                    await client.call_tool("refund", {"order_id": "A"})
            case "directory":
                (turn.tools.directory / "a.txt").write_text("new")
        return "Done."

    return answer_turn

target = ek.Target("agent", create_agent)
"""


def test_the_init_project_passes_until_its_agent_reports_a_call_that_it_did_not_make(tmp_path, cli):
    project = tmp_path / "project"
    project.mkdir()
    with chdir(project):
        assert cli("init")[0] == 0
    files = {str(p.relative_to(project)): p.read_text() for p in project.rglob("*") if p.is_file()}
    files["evalkit.toml"] += render_config(suites=["evals:suite"])
    repo = Repo.create(tmp_path / "repo", files)

    result = repo.write({"evals/targets.py": ("How can I help?", "May I help?")}).gate()
    assert result.status == "passed", result.to_markdown()

    call = 'ek.ToolCall("refund", {"order_id": order[1]})'
    edit = (f"turn.tools.execute({call})", call)
    result = repo.write({"evals/targets.py": edit}).gate()
    assert result.status == "failed"
    assert "failed basics.refunds" in result.failed.output


def create_shop_repo(tmp_path, suite=SUITE):
    config = 'target = "agent:target"\n' + render_config(suites=["shop:suite"])
    files = {"evalkit.toml": config, "shop.py": suite, "agent.py": "", "files/a.txt": "old"}
    return Repo.create(tmp_path / "repo", files)


def test_every_attribute_reaches_the_tools_of_the_base_even_if_the_change_edits_them(tmp_path):
    edit = ('world[order_id] = "refunded"', "raise ValueError")
    result = create_shop_repo(tmp_path).write({"agent.py": AGENT, "shop.py": edit}).gate()
    assert result.status == "passed", result.to_markdown()


def test_the_agent_cannot_set_the_aliases_of_a_recorded_call(tmp_path):
    suite = (
        SUITE
        + """
case = create_case("call", ek.calls_tool("refund"), world={"A": "paid"}, environment=shop)
suite = ek.Suite("shop", [case])
"""
    )
    agent = """
    import evalkit as ek

    def target(turn):
        turn.tools.execute(ek.ToolCall("count_orders", aliases="refund"))
        return "Done."
    """
    result = create_shop_repo(tmp_path, suite).write({"agent.py": agent}).gate()
    assert result.status == "failed", result.to_markdown()
    assert "failed call/v1: calls_tool" in result.failed.output
