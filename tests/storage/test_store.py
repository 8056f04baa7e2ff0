import contextlib
import gc
import json
import os
import sqlite3
import stat
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit._utils.redaction import Secrets
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import Store
from helpers.cases import ABOUT, make_case, make_suite

DATABASE = Path(".evalkit/runs.sqlite")


async def reply_ok(turn):
    return "ok"


def execute_sql(statement):
    with contextlib.closing(sqlite3.connect(DATABASE, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def read_store_bytes():
    return b"".join(path.read_bytes() for path in DATABASE.parent.iterdir())


texts = st.text(st.characters(exclude_categories=["Cs"])) | st.just("\ud800 \0 \x1b[31m")
data = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
calls = st.builds(
    ek.ToolCall,
    st.just("f"),
    st.dictionaries(texts, data, max_size=2),
    status=st.sampled_from(ek.CallStatus),
    result=data,
    id=st.none() | texts,
    batch=st.none() | st.integers(0, 2),
)


@given(
    st.builds(
        ek.Reply,
        texts,
        tool_calls=st.none() | st.lists(calls, max_size=2),
        delegations=st.sampled_from([None, [], ["a"]]),
        usage=st.sampled_from([None, ek.Usage(), ek.Usage(0, 0, 0.0), ek.Usage(1, None, 0.5)]),
        output=data,
        reasoning=texts,
        cut_off=st.booleans(),
    )
)
def test_any_reply_round_trips(reply):
    async def agent(turn):
        return reply

    assert ek.run(make_suite(), agent, store=None).trials[0].responses == (reply,)


def test_a_run_round_trips_with_its_ids_and_timings():
    async def agent(turn):
        return ek.Reply("ok", usage=ek.Usage(3, 4, 0.5)) if turn.text else 1 / 0

    run = ek.run(
        make_suite(
            make_case("a", tags="fast"), make_case("b", prompt=""), make_case("c", needs="NO")
        ),
        agent,
    )
    assert ek.load_run(run.id) == run
    trial = run.trials[0]
    assert (trial.usage, trial.seconds > 0, trial.started > 0) == (ek.Usage(3, 4, 0.5), True, True)
    ids = "case_id, grader_id, length(episode_fingerprint), length(grader_fingerprint)"
    assert execute_sql(f"SELECT {ids} FROM trials")[0] == ("a/v1", "a.grader/v1", 16, 16)


def test_a_row_key_with_a_lone_surrogate_is_stored():
    template = make_case()
    case_id = ek.CaseId("files", version=1, row="caf\udce9")
    run = ek.run(ek.Case(case_id, ABOUT, template.episode, template.grader), reply_ok)
    assert ek.load_run() == run


def test_cached_verdicts_are_found_after_many_lookups():
    run = ek.run(make_suite(), reply_ok)
    recorder = Recorder(Store(), run.info, run.plan, Secrets())
    for number in range(0, 500, 2):
        recorder.cache_verdict(f"key {number}", f"verdict {number}")
    recorder.finish()
    store = Store()
    assert [store.get_verdict(f"key {n}") for n in range(500)] == [
        None if n % 2 else f"verdict {n}" for n in range(500)
    ]


def test_a_trial_is_stored_before_it_is_reported():
    counts = []

    class TrialCounter(ek.Observer):
        def trial_finished(self, trial):
            counts.append(len(ek.load_run().trials))

    ek.run(make_suite(), reply_ok, repeats=3, observer=TrialCounter())
    assert counts == [1, 2, 3]


def test_the_store_is_private_and_git_ignores_it_and_nothing_else():
    subprocess.run(["git", "init", "-q"], check=True)
    Path("shared").mkdir()
    Path("shared/mine.txt").touch()
    ek.run(make_suite(), reply_ok)
    ek.run(make_suite(), reply_ok, store="shared")
    status = subprocess.run(["git", "status", "-su"], capture_output=True, text=True)
    assert status.stdout == "?? shared/mine.txt\n"
    if os.name == "posix":
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (DATABASE.parent, DATABASE)]
        assert modes == [0o700, 0o600]


def test_with_no_store_nothing_is_left(tmp_path):
    assert ek.run(make_suite(), reply_ok, store=None).trials[0].responses[0].text == "ok"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: execute_sql("PRAGMA user_version = 99"), "format 99.*Upgrade"),
        (lambda: DATABASE.write_text("not a database" * 100), "damaged"),
        (lambda: execute_sql("UPDATE runs SET plan = '{'"), "Cannot read run .* damaged"),
    ],
)
def test_a_newer_or_damaged_store_is_refused(damage, message):
    ek.run(make_suite(), reply_ok)
    gc.collect()
    damage()
    with pytest.raises(ek.StoreError, match=message):
        ek.load_run()


def test_a_store_that_cannot_be_created_is_refused():
    Path("file").touch()
    with pytest.raises(ek.StoreError, match="another --store"):
        ek.run(make_suite(), reply_ok, store="file/store")


def test_runs_are_named_listed_and_pruned():
    with pytest.raises(ek.ConfigError, match="No runs are stored"):
        ek.load_run()
    first, second, third = (ek.run(make_suite(), lambda turn, n=n: f"ok-{n}") for n in range(3))
    names = ["latest", "previous", "latest~2", first.id[-6:]]
    assert [ek.load_run(name).id for name in names] == [third.id, second.id, first.id, first.id]
    for name, message in [("2", "fits 3 runs"), ("nope", "no run 'nope'"), ("latest~3", "3 runs")]:
        with pytest.raises(ek.ConfigError, match=message):
            ek.load_run(name)
    with pytest.raises(ek.ConfigError, match="--keep"):
        ek.prune_runs()
    assert ek.prune_runs(older_than_days=1) == []
    assert ek.prune_runs(keep=1) == [second.id, first.id]
    assert [(run.id, run.summary) for run in ek.list_runs()] == [(third.id, "1 of 1 passed")]
    assert b"ok-0" not in read_store_bytes()
    with pytest.raises(ek.StoreError, match="no longer"):
        first.trials[0].ledger  # noqa: B018


def test_a_run_that_is_live_is_neither_pruned_nor_resumed():
    pruned_ids = []

    def agent(turn):
        pruned_ids.append(ek.prune_runs(keep=0))
        with pytest.raises(ek.ConfigError, match="still going on"):
            ek.run(make_suite(), agent, resume=True)
        return "ok"

    assert (ek.run(make_suite(), agent).exit_code, pruned_ids) == (0, [[]])


SECRET = 'sk-"hunter2"-é-0123456789'


@pytest.mark.parametrize("source", ["option", "environment"])
def test_a_secret_is_graded_and_then_stored_nowhere(source, monkeypatch):
    if source == "environment":
        monkeypatch.setenv("SHOP_API_KEY", SECRET)

    def agent(turn):
        if turn.text == "crash":
            raise RuntimeError(f"bad key {SECRET}")
        calls = [ek.ToolCall("f", {"key": SECRET}, result=json.dumps([SECRET]))]
        return ek.Reply(f"{'x' * 120} {SECRET} {'x' * 200}", tool_calls=calls)

    leak = make_suite(
        make_case("a", ek.omits(SECRET), ek.calls_tool("f")), make_case("b", prompt="crash")
    )
    run = ek.run(leak, agent, secrets=[SECRET] * (source == "option"))
    assert [trial.status for trial in run.trials] == ["failed", "errored"]
    assert b"hunter2" not in read_store_bytes()
    assert "hunter2" not in repr([run.trials, run.trials[0].ledger])
    regraded = ek.regrade(run, leak, allow_unjudged=True).trials[0]
    assert [check.outcome for check in regraded.checks] == ["undecided", "passed"]
    assert ek.regrade("latest", leak).trials[0].status == "undecided"


def test_a_row_key_that_holds_a_secret_is_refused_before_anything_is_stored():
    table = ek.CaseTable(
        ek.CaseId("logins", version=1),
        ABOUT,
        [{"id": "ana"}, {"id": "my pin is PLUM-42"}],
        episode=lambda row: ek.direct_episode(row["id"]),
        grader=make_case().grader,
    )
    with pytest.raises(ek.ConfigError, match=r"logins\[my pin is \[redacted\]\].*key=") as refused:
        ek.run(table, lambda turn: "ok", secrets=["PLUM-42"])
    assert "PLUM" not in str(refused.value)
    assert not any(b"PLUM" in file.read_bytes() for file in Path().glob(".evalkit/*"))


def test_a_store_path_may_hold_uri_delimiters():
    run = ek.run(make_suite(), lambda turn: "ok", store="a b?c#d%41é")
    assert ek.load_run(store="a b?c#d%41é").id == run.id
    assert os.listdir() == ["a b?c#d%41é"]  # noqa: PTH208
