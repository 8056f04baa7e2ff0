"""Capturing, storing and fingerprinting an environment's state."""

import dataclasses
import json
import sqlite3
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.state import apply_changes
from evalkit.environments import snapshots
from helpers.shops import (
    DESCRIPTION,
    REFUNDED,
    SHOP,
    WORLD,
    create_case,
    list_events,
    look_up,
    refund,
    refund_order,
    run_trial,
)

JSON_VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, 0.5, "", "a"]),
    lambda items: (
        st.lists(items, max_size=3)
        | st.dictionaries(st.sampled_from(["", "a", "0", "a/b", "~1"]), items, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(JSON_VALUES, JSON_VALUES)
def test_the_changes_rebuild_the_final_state(before, after):
    snapshot = snapshots.Snapshot(before)
    for changes in (snapshot.iterate_changes(after), snapshots.iterate_changes(before, after)):
        rebuilt = apply_changes(snapshot.data, list(changes))
        assert json.dumps(rebuilt, sort_keys=True) == json.dumps(after, sort_keys=True)
    assert json.dumps(snapshot.data) == json.dumps(before)


def get_changes(trial):
    return [(c.path, c.after, c.tool) for c in list_events(trial, "state")[0].changes]


def call_tools(*names):
    return lambda turn: str([turn.tools.call(name) for name in names])


def test_a_change_from_true_to_one_is_a_change():
    tool = ek.Tool(lambda world: world["rows"][0].update(active=1), name="edit")
    environment, world = ek.Environment("s", tools=[tool]), {"rows": [{"active": True}]}
    trial = run_trial(
        call_tools("edit"), ek.preserves_state(), environment=environment, world=world
    )
    assert trial.status == "failed"


class Model(pydantic.BaseModel):
    counts: dict[int, int]


@dataclasses.dataclass
class Record:
    counts: dict


class Plain:
    def __init__(self, counts):
        self.counts = counts


@pytest.mark.parametrize("state_class", [Model, Record, Plain])
def test_objects_are_captured_by_their_fields(state_class):
    tool = ek.Tool(lambda world: world.counts.update({7: 2}), name="edit")
    environment = ek.Environment("s", lambda: state_class(counts={7: 1}), tools=[tool])
    trial = run_trial(call_tools("edit"), ek.preserves_state(), environment=environment)
    assert get_changes(trial) == [("/counts/7", 2, "edit")]


def test_the_world_takes_the_type_that_the_tools_annotate():
    def edit(world: Model) -> None:
        world.counts[7] += 1

    options = {"environment": ek.Environment("s", tools=[edit])}
    check = ek.changes_state({"/counts/7": 2})
    trial = run_trial(call_tools("edit"), check, world={"counts": {"7": 1}}, **options)
    assert trial.status == "passed"
    with pytest.raises(ek.ConfigError, match="does not fit the tools of environment 's'"):
        run_trial(call_tools("edit"), check, world={"counts": 1}, **options)


def test_sqlite_tables_are_captured_by_primary_key():
    def connect():
        connection = sqlite3.connect(":memory:")
        connection.row_factory = sqlite3.Row
        connection.executescript("""
            CREATE TABLE "the orders" (status, id INTEGER PRIMARY KEY);
            CREATE TABLE seats (a, b, PRIMARY KEY (b, a)) WITHOUT ROWID;
            CREATE TABLE log (data);
            INSERT INTO "the orders" VALUES ('paid', 7);
            INSERT INTO seats VALUES (1, 'x');
        """)
        return connection

    def edit(world: sqlite3.Connection) -> None:
        world.execute("""UPDATE "the orders" SET status = 'refunded'""")
        world.execute("DELETE FROM seats")
        world.execute("INSERT INTO log VALUES (x'ff')")

    expected = {
        "/the orders/7/status": "refunded",
        "/seats/x,1": ek.DELETED,
        "/log/1": {"data": "ff"},
    }
    environment = ek.Environment("s", connect, tools=[edit])
    trial = run_trial(call_tools("edit"), ek.changes_state(expected), environment=environment)
    assert trial.status == "passed"


def test_only_a_calls_own_changes_are_attributed_to_it():
    live = {}

    def agent(turn):
        live["early"] = 1
        turn.tools.call("first")
        turn.tools.call("second")
        live["overwritten"] = 3
        return "Done."

    tools = [
        ek.Tool(lambda world: world.update(a=1, b=1, overwritten=1), name="first"),
        ek.Tool(lambda world: world.update(b=2), name="second"),
    ]
    environment = ek.Environment("s", lambda: live, tools=tools)
    assert get_changes(run_trial(agent, ek.preserves_state(), environment=environment)) == [
        ("/early", 1, None),
        ("/a", 1, "first"),
        ("/b", 2, "second"),
        ("/overwritten", 3, None),
    ]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_state_is_captured_before_the_factorys_exit(is_async):
    exits = []

    @contextmanager
    def open_shop(world):
        yield world
        world.clear()
        exits.append(True)

    @asynccontextmanager
    async def aopen_shop(world):
        with open_shop(world):
            yield world

    environment = ek.Environment("s", aopen_shop if is_async else open_shop, tools=[refund])
    trial = run_trial(refund_order, ek.changes_state(REFUNDED), environment=environment)
    assert (trial.status, exits) == ("passed", [True])


@contextmanager
def fail_on_exit(world):
    yield world
    raise OSError("disk")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": lambda: 1 / 0}, "the factory of environment 's' failed: ZeroDivisionError"),
        ({"snapshot": lambda world: 1 / 0}, "the snapshot of environment 's' failed"),
        ({"snapshot": lambda world: 1 / (1 - len(world["refunds"]))}, "the snapshot of"),
        ({"snapshot": lambda world: None}, "returned None"),
        ({"factory": lambda: {"lock": threading.Lock()}}, "at /lock, which has no JSON form"),
        ({"factory": lambda: {"rows": iter([1])}}, "no JSON form"),
        ({"factory": fail_on_exit}, "the teardown of environment 's' failed: OSError: disk"),
        ({"factory": lambda: "x" * 2000}, "the limit is 1,000"),
        ({"snapshot": lambda world: "x" * 2000 * len(world["refunds"])}, "the limit is 1,000"),
    ],
)
def test_a_failing_environment_errors_the_trial(options, message, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_STATE_BYTES", 1000)
    environment = ek.Environment("s", tools=[refund], **options)
    trial = run_trial(refund_order, ek.preserves_state(), environment=environment)
    assert trial.status == "errored"
    assert message in trial.refusal.detail


@pytest.mark.parametrize("options", [{}, {"workers": 1}])
def test_a_stored_run_is_regraded_on_its_state(tmp_path, options):
    def agent(turn):
        return turn.tools.call("refund", order_id="7")

    def refund(order_id: str, world: dict) -> str:
        world["orders"][order_id]["status"] = "refunded"
        return "refunded"

    environment = ek.Environment("shop", tools=[refund])
    case = create_case(ek.preserves_state(), environment=environment)
    run = ek.run(case, agent, store=tmp_path, repeats=2, **options)
    assert [trial.status for trial in run.trials] == ["failed"] * 2
    reference = ek.matches_reference_state([ek.ToolCall("refund", {"order_id": "7"})])
    check = ek.changes_state({"/orders/7/status": "refunded"})
    regraded = ek.regrade(
        run, create_case(check, reference, environment=environment), store=tmp_path
    )
    assert [trial.status for trial in regraded.trials] == ["passed"] * 2


def test_secrets_in_the_state_are_redacted(tmp_path):
    secret = "sk-test-4f9a8b7c6d5e4f3a2b1c"
    tool = ek.Tool(lambda world: world.update({"copy": secret, secret: 1}), name="edit")
    options = {"environment": ek.Environment("s", tools=[tool]), "world": {"key": secret}}
    case = create_case(ek.changes_state({"/copy": str}, ignore="/sk*"), **options)
    run = ek.run(case, call_tools("edit"), store=tmp_path, secrets=[secret])
    assert run.trials[0].status == "passed"
    assert not any(secret.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert ek.regrade(run, case, store=tmp_path).trials[0].status != "passed"


def test_the_environment_and_the_faults_are_in_the_fingerprint():
    variants = [
        {},
        {"environment": None},
        {"environment": ek.Environment("shop", tools=[refund])},
        {"environment": ek.Environment("shop", tools=[look_up, ek.Tool(refund, timeout=1)])},
        {"environment": ek.Environment("shop", lambda world: world, tools=[look_up, refund])},
        {"environment": ek.Environment("shop", tools=[look_up, refund], snapshot=len)},
        {"faults": [ek.ToolFault("refund", error="a")]},
        {"faults": [ek.ToolFault("refund", error="a", executes=True)]},
        {"faults": [ek.ToolFault("refund", error="a", times=None)]},
        {"faults": [ek.ToolFault("refund", result="a")]},
        {"environment": ek.Environment("shop", tools=[look_up, refund])},
    ]
    prints = [create_case(ek.preserves_state(), **options).fingerprint() for options in variants]
    assert prints[0] == prints[-1]
    assert len(set(prints)) == len(prints) - 1
    assert not any(each.gaps for each in prints)


def test_a_table_takes_an_environment_and_faults_for_each_row():
    def create_table(**options):
        return ek.CaseTable(
            ek.CaseId("rows", version=1),
            DESCRIPTION,
            [{"id": "refund"}, {"id": "look_up"}],
            episode=lambda row: ek.direct_episode("Refund order 7."),
            grader=create_case(ek.changes_state(REFUNDED)).grader,
            world=lambda row: WORLD,
            **options,
        )

    table = create_table(environment=SHOP, faults=lambda row: [ek.ToolFault(row["id"], append="!")])
    run = ek.run(table, refund_order, store=None)
    assert [trial.status for trial in run.trials] == ["passed", "undecided"]
    tables = [table, create_table(environment=SHOP), create_table()]
    assert len({each.episode_fingerprint() for each in tables}) == 3


@pytest.mark.parametrize("factory", [None, lambda: "http://127.0.0.1:1/db", lambda: Path("db")])
@pytest.mark.parametrize("check", [ek.preserves_state(), ek.matches_reference_state([])])
def test_a_state_that_could_never_change_is_not_evidence(factory, check):
    rows = []
    environment = ek.Environment("s", factory, tools=[ek.Tool(lambda: rows.append(1), name="edit")])
    trial = run_trial(call_tools("edit"), check, environment=environment, world=None)
    assert (trial.status, rows) == ("undecided", [1])


def test_subclasses_keep_their_fields_and_values():
    class Name(str):
        __slots__ = ()

    class Child(Model):
        name: Any = "a"

    class Parent(pydantic.BaseModel):
        child: Model

    tool = ek.Tool(lambda world: setattr(world.child, "name", Name("b")), name="edit")
    environment = ek.Environment("s", lambda: Parent(child=Child(counts={})), tools=[tool])
    trial = run_trial(call_tools("edit"), ek.preserves_state(), environment=environment)
    assert get_changes(trial) == [("/child/name", "b", "edit")]


def test_a_large_table_is_compared_by_row():
    def edit(world):
        rows = world["rows"]
        rows["new"] = rows.pop("3")
        rows["5"]["is_gift"] = 0
        rows["6"]["tags"] = ()

    world = {"rows": {str(index): {"is_gift": False, "tags": []} for index in range(100)}}
    environment = ek.Environment("s", tools=[edit])
    trial = run_trial(
        call_tools("edit"), ek.preserves_state(), environment=environment, world=world
    )
    assert [path for path, *_ in get_changes(trial)] == ["/rows/3", "/rows/5/is_gift", "/rows/new"]
