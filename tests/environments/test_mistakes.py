"""Mistakes in a case with an environment that must not end in a pass."""

import os
from pathlib import Path

import pytest

import evalkit as ek
from helpers.shops import create_case, list_events, refund, refund_order, run_trial


@pytest.mark.parametrize("wrap", [lambda check: check, lambda check: ek.on_response(0, check)])
def test_a_check_on_an_argument_that_the_tool_lacks_is_refused(wrap):
    check = wrap(ek.never_calls("refund", arguments={"order": "7"}))
    with pytest.raises(ek.ConfigError, match=r"argument 'order'.*Did you mean 'order_id'"):
        create_case(check)


def test_an_argument_of_another_named_tool_or_of_an_open_schema_is_accepted():
    create_case(ek.never_calls(["refund", "own_tool"], arguments={"order": "7"}))
    tool = ek.Tool(lambda **arguments: "ok", name="send", parameters={"type": "object"})
    shop = ek.Environment("shop", tools=[tool])
    create_case(ek.never_calls("send", arguments={"to": "7"}), environment=shop)


def test_a_change_to_the_targets_own_copy_of_the_world_leaves_state_checks_undecided():
    writer = ek.Target("writer", lambda world: lambda turn: refund("7", world))
    trial = run_trial(writer, ek.preserves_state())
    assert trial.status == "undecided"
    assert "own copy of the world" in trial.reason
    reader = ek.Target("reader", lambda world: lambda turn: world["orders"]["7"]["status"])
    assert run_trial(reader, ek.preserves_state()).status == "passed"


def test_a_state_that_no_tool_receives_does_not_show_that_nothing_changed():
    refunds = []
    tool = ek.Tool(lambda order_id: refunds.append(order_id), name="refund")
    shop = ek.Environment("shop", tools=[tool])
    trial = run_trial(refund_order, ek.preserves_state(), environment=shop)
    assert (trial.status, refunds) == ("undecided", ["7"])
    assert "`world` parameter" in trial.reason


def test_the_credentials_in_a_directorys_dotenv_file_are_not_stored():
    Path("project/api").mkdir(parents=True)
    Path("project/api/.env.local").write_text("DB_PASSWORD=Xk29fjq8Zp1Lw0\nDB_HOST=db.internal\n")
    case = create_case(ek.preserves_state(), environment=ek.Environment.from_directory("project"))
    ek.run(case, lambda turn: "Done.").assert_passed()
    content = b"".join(path.read_bytes() for path in Path(".evalkit").iterdir())
    assert b"db.internal" in content
    assert b"Xk29fjq8Zp1Lw0" not in content


def test_tools_in_place_of_the_factory_get_a_hint():
    with pytest.raises(ek.ConfigError, match="tools="):
        ek.Environment("shop", [refund])


def refund_and_exit(turn):
    turn.tools.call("look_up", order_id="7")
    turn.tools.execute(ek.ToolCall("refund", {"order_id": "7"}))
    os._exit(1)


def test_a_dead_worker_keeps_the_calls_that_its_environment_observed():
    fault = ek.ToolFault("refund", error="Gateway timeout", executes=True)
    ek.run(create_case(ek.preserves_state(), faults=fault), refund_and_exit, workers=1)
    [trial] = ek.load_run().trials
    assert trial.status == "errored"
    assert [event.name for event in list_events(trial, "environment")] == ["shop"]
    observed = [(event.call.status, event.fault_index) for event in list_events(trial, "call")]
    assert observed == [("executed", None), ("failed", 0)]
    assert [call.name for call in trial.ledger[-1].reply.tool_calls] == ["look_up", "refund"]


def test_omits_reads_a_plain_string_and_the_observed_calls():
    assert run_trial(refund_order, ek.omits("PLUM-42")).status == "passed"
    assert run_trial(refund_order, ek.omits("order_id")).status == "failed"
