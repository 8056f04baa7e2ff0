"""What the three adapters share."""

import pickle
import subprocess
import sys
import types
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import cloudpickle
import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite
from helpers.clerks import (
    create_langgraph_clerk,
    create_openai_clerk,
    create_pydantic_clerk,
    create_pydantic_model,
    run_conversation,
)
from helpers.protocols import ModelOutput

each_adapter = pytest.mark.parametrize(
    ("adapter", "clerk", "context"),
    [
        (ek.adapters.pydantic_ai_target, create_pydantic_clerk, "deps"),
        (ek.adapters.openai_agents_target, create_openai_clerk, "context"),
        (ek.adapters.langgraph_target, create_langgraph_clerk, "context"),
    ],
    ids=["pydantic-ai", "openai-agents", "langgraph"],
)


@dataclass
class Shop:
    name: str


@each_adapter
def test_factories_get_the_world_and_are_closed_after_each_trial(adapter, clerk, context):
    log = []

    @contextmanager
    def agent(world: Shop):
        yield clerk(log)
        log.append(f"closed {world.name}")

    @asynccontextmanager
    async def value(world):
        log.append(f"opened {world.name}")
        yield None

    target = adapter(agent, **{context: value})
    played = make_suite(make_case("c", ek.contains("30"), prompt="look_up 1", world={"name": "a"}))
    ek.run(played, target, repeats=2, concurrency=1).assert_passed()
    assert log == ["opened a", "look_up 1", "closed a"] * 2
    with pytest.raises(ek.ConfigError, match="does not fit"):
        ek.run(make_suite(make_case(world={"nmae": "a"})), target)


@each_adapter
def test_a_wrong_call_is_refused_with_its_fix(adapter, clerk, context):
    def as_shop(world: Shop): ...
    def as_number(world: int): ...
    def unknown(world: Missing): ...  # noqa: F821

    for agent, options, message in [
        ("clerk", {}, "or a function that makes one"),
        (clerk([]), {context: {"shared": []}}, f"{context}=lambda"),
        (clerk([]), {"options": {context: 1}}, "nothing leaks"),
        (clerk([]), {"options": {"nonsense": 1}}, "has no option 'nonsense'"),
        (as_shop, {context: as_number}, "Use one type"),
        (unknown, {}, "cannot be read"),
    ]:
        with pytest.raises(ek.ConfigError, match=message):
            adapter(agent, **options)
    assert "makes one" in run_conversation(adapter(lambda: "clerk"), "hi").refusal.detail
    with pytest.raises(ek.ConfigError, match="Did you mean 'refund'"):
        ek.run(
            make_suite(make_case("c", ek.never_calls("refnud"))),
            adapter(clerk([]), tools=["refund"]),
        )


@pytest.mark.parametrize(
    ("extra", "module"),
    [("pydantic-ai", "pydantic_ai"), ("openai-agents", "agents"), ("langgraph", "langgraph")],
)
def test_a_missing_extra_is_one_line_with_the_fix(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ek.ConfigError, match=rf"\A.*pip install .*\[{extra}\].*\Z"):
        getattr(ek.adapters, f"{extra.replace('-', '_')}_target")(object())


def test_no_framework_is_imported_before_its_target_is_made():
    code = "import sys, evalkit.adapters; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"agents", "langgraph", "langchain_core", "pydantic_ai"}.isdisjoint(loaded)


def test_a_worker_is_sent_the_name_of_a_top_level_target(monkeypatch):
    module = types.ModuleType("my_targets")
    module.clerk = ek.adapters.pydantic_ai_target(create_pydantic_clerk([]))
    monkeypatch.setitem(sys.modules, "my_targets", module)
    assert pickle.loads(cloudpickle.dumps(module.clerk)).factory is module.clerk.factory


def test_an_agent_that_parks_for_ever_cannot_hold_up_a_message(ran):
    insistent = create_pydantic_model(
        lambda seen: ModelOutput("", [("refund", {"order": "7"}, f"c{len(seen)}")])
    )
    target = ek.adapters.pydantic_ai_target(
        create_pydantic_clerk(ran), options={"model": insistent}
    )
    assert "had a pending call again" in run_conversation(target, "refund 7", "no").refusal.detail
    assert ran == []
