"""Annotations that refer to names which are undefined at run time."""

import pytest

import evalkit as ek
from helpers.episodes import run_direct_case


def test_an_agent_may_have_an_undefined_annotation():
    def agent(turn: Undefined):  # noqa: F821
        return "ok"

    assert run_direct_case(agent).status == "passed"


def test_an_undefined_world_annotation_is_a_config_error():
    def create_agent(world: Undefined):  # noqa: F821
        return lambda turn: "ok"

    with pytest.raises(ek.ConfigError, match="cannot be read: name 'Undefined'"):
        run_direct_case(ek.Target("shop", create_agent), world={})
