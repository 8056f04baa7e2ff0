"""Checked by mypy, and never run. Strict mode reports an ignore that has nothing to ignore."""

from typing import assert_type

from pydantic import BaseModel

import evalkit as ek

ABOUT = ek.Description("T-1", "A test", "Something is asked.", "It is answered.")
CASE, GRADER = ek.CaseId("c", version=1), ek.GraderId("g", version=1)


class Routing(BaseModel):
    queue: str


async def script(driver: ek.Driver) -> None:
    assert_type(await driver.open().send("Hi"), ek.Reply)


def agent(turn: ek.Turn) -> str:
    return turn.text


# Inference.
one = ek.one_response_grader(
    GRADER,
    ABOUT,
    ek.valid_messages(),
    ek.asserts("a", "d", lambda e: assert_type(e, ek.OneResponse).final.text == ""),
    ek.negate(ek.detects_failure("b", "d", lambda e: "x" in assert_type(e.final.text, str))),
    ek.calls_tool("f", arguments={"x": 1, "y": lambda y: y > 1}),
)
two = ek.two_response_grader(
    GRADER,
    ABOUT,
    ek.any_of(ek.contains("a"), ek.asserts("a", "d", lambda e: e.first.text == "")),
    ek.on_response(0, ek.contains("a")),
)
many = ek.many_response_grader(GRADER, ABOUT, ek.contains("a"))
output = ek.output_grader(
    GRADER,
    ABOUT,
    Routing,
    ek.asserts("a", "d", lambda e: assert_type(e.value, Routing).queue == "billing"),
    ek.output_matches({"queue": "billing"}),
)
assert_type(ek.contains("a"), ek.Check[ek.Evidence])
assert_type(ek.multi_turn_episode("a", "b", "c"), ek.Episode[ek.ManyResponses])
direct = ek.Case(CASE, ABOUT, ek.direct_episode("Hi"), one)
assert_type(direct, ek.Case[ek.OneResponse])
workflow = ek.Case(CASE, ABOUT, ek.workflow_episode({}, output=Routing), output)
assert_type(workflow, ek.Case[ek.Output[Routing]])
table = ek.CaseTable(
    CASE,
    ABOUT,
    [Routing(queue="a")],
    episode=lambda row: ek.direct_episode(assert_type(row, Routing).queue),
    grader=one,
)
suite = ek.Suite(
    "s", [direct, workflow, table, ek.Case(CASE, ABOUT, ek.scripted_episode(script), many)]
)
run = ek.run(suite, [agent, ek.Target("t", lambda: agent)], repeats=2)
assert_type(run.trials[0].status, ek.Status)


def create_agent(world: object, tools: ek.ToolSet) -> ek.Agent:
    return lambda turn: str(tools.call("a", b=turn.tools.specs))


ek.Target("t", create_agent)
state = ek.one_response_grader(
    GRADER,
    ABOUT,
    ek.changes_state({"/a": ek.DELETED, "/b": lambda value: value > 1}),
    ek.asserts_state(Routing, "a", "d", lambda before, after: before.queue != after.queue),
    ek.asserts("b", "d", lambda e: e.state.changes[0].path == "/a"),
)
shop = ek.Environment("shop", lambda world: world, tools=[agent, ek.Tool(agent, timeout=5)])
fault = ek.ToolFault("agent", error="Busy.", arguments={"a": lambda value: value > 1})
ek.Case(CASE, ABOUT, ek.direct_episode("Hi"), state, environment=shop, faults=[fault])

# Misuse.
ek.asserts_state(Routing, "a", "d", lambda before, after: after.qeue)  # type: ignore[attr-defined]
ek.Case(CASE, ABOUT, ek.multi_turn_episode("a", "b"), one)  # type: ignore[misc]
ek.Case(CASE, ABOUT, ek.multi_turn_episode("a", "b", "c"), two)  # type: ignore[misc]
ek.Case(GRADER, ABOUT, ek.direct_episode("Hi"), one)  # type: ignore[arg-type]
ek.GraderId("g")  # type: ignore[call-arg]
ek.CaseId("c")  # type: ignore[call-arg]
ek.one_response_grader(GRADER, ABOUT)  # type: ignore[call-arg]
ek.one_response_grader(GRADER, ABOUT, ek.asserts("a", "d", lambda e: e.first))  # type: ignore[attr-defined]
ek.output_grader(GRADER, ABOUT, Routing, ek.asserts("a", "d", lambda e: e.value.qeue))  # type: ignore[attr-defined]
ek.asserts("a", "d", lambda e: e.missing)  # type: ignore[attr-defined]
ek.asserts("a", "d", lambda e: e.final.text)  # type: ignore[arg-type, return-value]
ek.Example("a", expect="pass")  # type: ignore[arg-type]
ek.ToolCall("f", status="done")  # type: ignore[arg-type]
ek.run(direct, agent, repeat=2)  # type: ignore[call-arg]
ek.no_such_name  # type: ignore[attr-defined]  # noqa: B018
