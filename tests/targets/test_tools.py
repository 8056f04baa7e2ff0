"""Typed functions as a model's tools."""

import pickle
import sqlite3
import time
from datetime import date
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import evalkit as ek
from helpers.cases import make_case, make_suite
from helpers.episodes import run_direct_case


class Order(BaseModel):
    items: list[str]


def create_calling_model(*calls):
    """A model that makes these calls, and then says ok. It keeps its requests."""

    async def model(request):
        model.requests.append(request)
        if len(request.messages) > 1:
            return "ok"
        return ek.Reply(tool_calls=[ek.ToolCall(*call, status="pending") for call in calls])

    model.requests = []
    return model


def run_calls(tools, *calls, **options):
    trial = run_direct_case(ek.model_target(create_calling_model(*calls), tools=tools), **options)
    return trial.responses[0].tool_calls


def ship(
    key: str,
    order: Order,
    day: Annotated[date, Field(description="When it leaves.")],
    by: Literal["air", "sea"] = "sea",
):
    """Send an order."""
    order.items.append("invoice")
    return [key, order, day.year, by]


def test_the_model_sees_names_docs_and_types_but_nothing_bound():
    model = create_calling_model()
    run_direct_case(ek.model_target(model, tools=[partial(ship, key="k")]))
    [spec] = model.requests[0].tools
    assert (spec.name, spec.description) == ("ship", "Send an order.")
    assert list(spec.parameters["properties"]) == ["order", "day", "by"]
    assert spec.parameters["required"] == ["order", "day"]
    assert spec.parameters["properties"]["day"]["description"] == "When it leaves."


def test_arguments_are_converted_and_the_tool_cannot_change_their_record():
    arguments = {"order": {"items": ["pen"]}, "day": "2030-01-02"}
    [call] = run_calls([partial(ship, "k")], ("ship", arguments))
    assert (call.arguments, call.raw_arguments) == ({**arguments, "by": "sea"}, arguments)
    assert call.result == ["k", {"items": ["pen", "invoice"]}, 2030, "sea"]


def test_a_tool_that_changes_an_untyped_argument_does_not_change_the_record():
    def take(items):
        return items.pop()

    [call] = run_calls([take], ("take", {"items": ["pen"]}))
    assert (call.arguments, call.result) == ({"items": ["pen"]}, "pen")


def divide(by: int, key: str = ""):
    return 1 / by


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (("divde", {}), "Did you mean 'divide'?"),
        (("divide", {}), "by: Field required"),
        (("divide", {"by": "x"}), "valid integer"),
        (("divide", {"by": 1, "key": "mine"}), "key: Extra inputs"),
        (("divide", {"_unparsed": '{"by'}), "not a JSON object"),
        (("divide", {"by": 0}), "ZeroDivisionError"),
    ],
)
def test_an_invalid_call_is_failed_and_the_model_receives_the_error(call, expected_text):
    model = create_calling_model(call)
    trial = run_direct_case(
        ek.model_target(model, tools=[partial(divide, key="k")]), ek.no_failed_tools()
    )
    assert trial.status == "failed"
    assert expected_text in model.requests[1].messages[-1].tool_calls[0].result


def test_a_tools_fatal_service_error_is_not_hidden_from_the_run():
    def search():
        raise ek.ServiceError("Wrong key.", fatal=True)

    model = create_calling_model(("search", {}))
    run = ek.run(make_suite(), ek.model_target(model, tools=[search]))
    assert (run.exit_code != 0, len(model.requests)) == (True, 1)


def add(item: str, world: Order):
    world.items.append(item)


async def listing(world: Order):
    return world.items


def test_tools_share_the_trials_own_copy_of_the_world():
    model = create_calling_model(("add", {"item": "ink"}), ("listing", {}))
    target = ek.model_target(model, tools=[add, listing])
    run = ek.run(make_suite(make_case(world={"items": ["pen"]})), target, repeats=2)
    assert [t.responses[0].tool_calls[1].result for t in run.trials] == [["pen", "ink"]] * 2
    assert "world" not in str(model.requests[0].tools)
    with pytest.raises(ek.ConfigError, match="items"):
        run_direct_case(target, world={"item": []})


async def lists(request):
    asked = request.messages[-1].tool_calls
    return str(asked[0].result) if asked else ek.Reply(tool_calls=[ek.ToolCall("listing")])


def test_a_target_with_tools_can_be_sent_to_another_process():
    target = pickle.loads(pickle.dumps(ek.model_target(lists, tools=[listing])))
    assert run_direct_case(target, world={"items": ["ok"]}).status == "passed"


def test_a_default_world_is_copied_too():
    def note(world: list[int] = []):  # noqa: B006
        world.append(1)
        return world

    assert [run_calls([note], ("note", {}))[0].result for _ in range(2)] == [[1], [1]]


def test_sync_tools_share_a_thread_and_cannot_exceed_the_timeout():
    held = {}

    def connect():
        held["db"] = sqlite3.connect(":memory:")

    def close():
        held["db"].close()

    def hang():
        time.sleep(5)

    calls = run_calls([connect, close], ("connect", {}), ("close", {}))
    assert [call.status for call in calls] == ["executed", "executed"]
    trial = run_direct_case(
        ek.model_target(create_calling_model(("hang", {})), tools=[hang]), timeout=0.05
    )
    assert trial.refusal.reason == "timed_out"


def take_connection(db: sqlite3.Connection): ...
def take_any_arguments(**arguments): ...
def take_unknown(x: Missing): ...  # noqa: F821
def take_dict(world: dict): ...


@pytest.mark.parametrize(
    ("tools", "expected_text"),
    [
        ("divide", "must be a function"),
        ([lambda: 1], "name="),
        ([divide, divide], "Two tools"),
        ([take_connection], "cannot give as JSON"),
        ([take_any_arguments], "by name"),
        ([take_unknown], "Missing"),
        ([add, take_dict], "Use one type"),
    ],
)
def test_an_invalid_tool_is_rejected_immediately(tools, expected_text):
    with pytest.raises(ek.ConfigError, match=expected_text):
        ek.model_target(create_calling_model(), tools=tools)
