"""Resume, rerun and regrade."""

import asyncio
import json
from contextvars import ContextVar

import pytest
from pydantic import BaseModel, Field, computed_field, field_validator

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite

HANGS_ON = ContextVar("hangs_on", default=None)


class Agent:
    """Says its prompt back, and remembers what it was asked."""

    def __init__(self):
        self.asked, self.hanging = [], asyncio.Event()

    async def __call__(self, turn):
        self.asked.append(turn.text)
        if turn.text == HANGS_ON.get():
            self.hanging.set()
            await asyncio.sleep(60)
        return turn.text or 1 / 0


def create_partial_run(full_suite, hangs_on, **options):
    async def cancelled():
        HANGS_ON.set(hangs_on)
        agent = Agent()
        task = asyncio.create_task(ek.arun(full_suite, agent, concurrency=1, **options))
        await agent.hanging.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    return ek.load_run()


A, B = make_case("a", prompt="ok a"), make_case("b", prompt="ok b")


def test_resume_executes_only_what_is_missing():
    stopped = create_partial_run(make_suite(A, B), "ok b")
    assert (stopped.summary, stopped.exit_code) == ("1 of 2 passed, 1 never reached", 130)
    agent = Agent()
    resumed = ek.run(make_suite(B, A), agent, resume=stopped.id)
    assert (agent.asked, resumed.id, resumed.exit_code) == (["ok b"], stopped.id, 0)
    assert ek.load_run() == resumed


@pytest.mark.parametrize(
    ("full_suite", "options", "message"),
    [
        (make_suite(A), {}, "b is no longer"),
        (make_suite(A, B, make_case("new")), {}, "added"),
        (make_suite(make_case("a", prompt="other"), B), {}, "episode or world of a/v1"),
        (make_suite(make_case("a", prompt="ok a", version=2), B), {}, "now a/v2"),
        (make_suite(make_case("a", ek.contains("k"), prompt="ok a"), B), {}, "grader of a"),
        (make_suite(A, B), {"repeats": 2}, "repeats=1"),
        (make_suite(A, B), {"rerun": "failed"}, "not both"),
    ],
)
def test_resume_refuses_when_the_suite_or_options_have_changed(full_suite, options, message):
    create_partial_run(make_suite(A, B), "ok b")
    with pytest.raises(ek.ConfigError, match=message):
        ek.run(full_suite, Agent(), resume=True, **options)


def test_resume_refuses_another_target():
    create_partial_run(make_suite(A, B), "ok b")
    with pytest.raises(ek.ConfigError, match="its targets are Agent"):
        ek.run(make_suite(A, B), lambda turn: "ok", resume=True)


def test_an_opt_in_case_that_was_interrupted_is_not_executed_again():
    full_suite = make_suite(make_case("live", prompt="pay", opt_in=True), B)
    create_partial_run(full_suite, "pay", allow_opt_in=True)
    agent = Agent()
    resumed = ek.run(full_suite, agent, resume=True)
    assert (agent.asked, resumed.exit_code) == (["ok b"], 3)


def test_resume_executes_a_case_whose_need_is_now_met(monkeypatch):
    full_suite = make_suite(A, make_case("b", prompt="ok", needs="LATE"))
    ek.run(full_suite, Agent())
    monkeypatch.setenv("LATE", "1")
    assert ek.run(full_suite, Agent(), resume=True).summary == "2 of 2 passed"


def create_judge(error=None):
    async def model(request):
        if error:
            raise error
        verdict = {"name": "kind", "reason": "It is.", "cites": [], "outcome": "passed"}
        return json.dumps({"criteria": [verdict]})

    return ek.Judge(model)


def test_after_the_judges_key_is_fixed_resume_calls_no_agent_twice():
    kind = ek.requires_judgment("kind", "It is kind.")
    full_suite, agent = (
        make_suite(make_case("a", kind, prompt="a"), make_case("b", kind, prompt="b")),
        Agent(),
    )
    wrong_key = ek.ModelError("wrong key", status=401, fatal=True)
    assert ek.run(full_suite, agent, judge=create_judge(wrong_key), concurrency=1).exit_code == 2
    assert ek.run(full_suite, agent, judge=create_judge(), resume=True).exit_code == 0
    assert agent.asked == ["a", "b"]
    with pytest.raises(ek.ConfigError, match="the judge is not"):
        ek.run(full_suite, agent, resume=True)


MIXED = make_suite(A, make_case("bad", prompt="no"), make_case("crash", prompt=""))


def test_rerun_makes_a_new_run_of_the_selected_statuses():
    agent = Agent()
    targets = [agent, ek.Target("good", lambda: lambda turn: "ok")]
    first = ek.run(MIXED, targets)
    again = ek.run(MIXED, targets, rerun="failed")
    assert [(t.case_id.name, t.target) for t in again.trials] == [("bad", "Agent")]
    assert (again.info.parents, again.missing, agent.asked[3:]) == ((first.id,), 0, ["no"])
    assert len(ek.run(MIXED, targets, rerun="failed,errored", rerun_of=first.id).trials) == 2
    for options, message in [
        ({"rerun": "skipped"}, "Nothing to rerun"),
        ({"rerun": "broken"}, "rerun takes"),
        ({"rerun_of": "latest"}, "--rerun failed"),
    ]:
        with pytest.raises(ek.ConfigError, match=message):
            ek.run(MIXED, targets, **options)


def test_regrade_uses_current_graders_and_keeps_the_old_run():
    old = ek.run(make_suite(*MIXED, make_case("skip", needs="UNSET")), Agent())
    today = make_suite(
        make_case("a", ek.contains("z"), prompt="ok a"),
        make_case("bad", ek.contains("no"), prompt="no"),
        make_case("crash", ek.omits("z"), prompt=""),
        make_case("skip", needs="UNSET"),
    )
    new = ek.regrade(old, today)
    assert [t.status for t in new.trials] == ["failed", "passed", "errored", "skipped"]
    assert (ek.load_run("previous"), new.info.parents) == (old, (old.id,))
    assert new.trials[0].case.grader_fingerprint != old.trials[0].case.grader_fingerprint


def test_a_regrade_is_resumed_only_for_trials_that_were_never_executed():
    ek.regrade(create_partial_run(make_suite(A, B), "ok b"), make_suite(A, B))
    agent = Agent()
    assert (ek.run(make_suite(A, B), agent, resume=True).exit_code, agent.asked) == (0, ["ok b"])
    ek.regrade("latest", make_suite(A, B))
    with pytest.raises(ek.ConfigError, match="regrade again"):
        ek.run(make_suite(A, B), Agent(), resume=True)


@pytest.mark.parametrize(
    "changed",
    [
        make_case("a", prompt="ok, reworded"),
        make_case("a", prompt="ok a", version=2),
        make_case("a", prompt="ok a", world={"stock": 0}),
        make_case("renamed", prompt="ok a"),
    ],
)
def test_a_ledger_of_another_episode_is_stale_however_often_it_is_regraded(changed):
    run = ek.run(make_suite(A, B), Agent())
    for _ in range(2):
        run = ek.regrade(run, make_suite(changed, B))
        assert (run.trials[0].refusal.reason, run.exit_code) == ("stale_evidence", 3)
    assert ek.regrade(run, make_suite(A, B)).exit_code == 0


def test_regrade_with_another_suite_is_refused():
    with pytest.raises(ek.ConfigError, match="No case of run"):
        ek.regrade(ek.run(make_suite(A), Agent()), make_suite(B))


@pytest.mark.parametrize("options", [{"tags": "safety"}, {"cases": ["a", "s"]}, {"shard": "2/2"}])
def test_resume_refuses_cases_that_the_run_never_had(options):
    full_suite = make_suite(A, make_case("s", prompt="bad", tags="safety"))
    ek.run(full_suite, Agent(), cases="a")
    with pytest.raises(ek.ConfigError, match=r"not one of its cases|not shard 2/2"):
        ek.run(full_suite, Agent(), resume=True, **options)
    assert ek.run(full_suite, Agent(), resume=True, cases="a").exit_code == 0


@pytest.mark.parametrize(("had_acted", "plays"), [(True, 1), (False, 2)])
def test_an_opt_in_case_that_acted_before_a_fatal_error_is_not_executed_again(had_acted, plays):
    turns = []

    def fail(request):
        turns.append(request)
        raise ek.ModelError("The credit has run out.", status=402, fatal=True)

    def pay():
        return "paid"

    def model(request):
        if had_acted and not request.messages[-1].tool_calls:
            return ek.Reply(tool_calls=[ek.ToolCall("pay")])
        return fail(request)

    agent = ek.model_target(model, tools=[pay])
    live = make_case("live", opt_in=True)
    ek.run(live, agent, allow_opt_in=True)
    ek.run(live, agent, resume=True)
    assert len(turns) == plays


class Line(BaseModel):
    unit_price: int = Field(default=0, serialization_alias="unitPrice")


class Invoice(BaseModel, extra="forbid"):
    order_id: str = Field(validation_alias="orderId")
    due_date: str = Field(alias="dueDate")
    lines: list[Line]

    @computed_field
    def total(self) -> int:
        return sum(line.unit_price for line in self.lines)


def create_invoice_suite(check, model=Invoice):
    grader = ek.output_grader(ek.GraderId("g", version=1), ABOUT, model, check)
    return ek.Case(ek.CaseId("c", version=1), ABOUT, ek.workflow_episode({}, output=model), grader)


@pytest.mark.parametrize(("total", "status"), [(30, "passed"), (0, "failed")])
def test_an_output_with_aliases_and_computed_fields_regrades_as_it_graded(total, status):
    invoice = Invoice(orderId="7", dueDate="May", lines=[Line(unit_price=30)])
    billing = create_invoice_suite(ek.output_matches({"total": total, "dueDate": "May"}))
    run = ek.run(billing, lambda turn: ek.Reply(output=invoice))
    assert [done.trials[0].status for done in (run, ek.regrade(run, billing))] == [status] * 2


def test_fields_match_by_name_after_a_report_and_hold_no_secret(tmp_path):
    invoice = Invoice(orderId="7", dueDate="PLUM-42", lines=[])
    by_name = make_case("a", ek.negate(ek.output_matches({"due_date": "PLUM-42"})))
    for secrets in ([], ["PLUM-42"]):
        run = ek.run(by_name, lambda turn: ek.Reply(output=invoice), secrets=secrets)
        ek.write_report(run, report := tmp_path / "run.json")
        assert ("PLUM" in report.read_text()) is not bool(secrets)
        regraded = ek.regrade(ek.load_report(report), by_name).trials[0].status
        assert (run.trials[0].status, regraded) == ("failed", "undecided" if secrets else "failed")


class Receipt(BaseModel):
    order_id: str = Field(validation_alias="orderId")


@pytest.mark.parametrize(
    ("output", "status"), [(Receipt(orderId="7"), "passed"), ({"order_id": "7"}, "failed")]
)
def test_only_a_model_is_read_back_by_field_name(output, status):
    billing = create_invoice_suite(ek.output_matches({"order_id": "7"}), Receipt)
    run = ek.run(billing, lambda turn: ek.Reply(output=output))
    assert [done.trials[0].status for done in (run, ek.regrade(run, billing))] == [status] * 2


class Bill(BaseModel, extra="forbid"):
    net: int = Field(alias="netTotal")

    @computed_field(alias="grossTotal")
    def gross(self) -> int:
        return self.net * 2


def test_a_computed_field_matches_by_its_name_as_well_as_its_alias():
    check = ek.output_matches({"gross": 4, "grossTotal": 4})
    for billing in (create_invoice_suite(check, Bill), make_case("a", check)):
        run = ek.run(billing, lambda turn: ek.Reply(output=Bill(netTotal=2)))
        assert [done.exit_code for done in (run, ek.regrade(run, billing))] == [0, 0]


class Hidden(BaseModel):
    cents: int = Field(0, exclude=True)


class Scaled(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


@pytest.mark.parametrize("output", [Hidden(cents=100), Scaled(cents=1)], ids=repr)
def test_an_output_that_json_cannot_round_trip_never_regrades_to_a_pass(output):
    check = ek.asserts("not one euro", "It is no euro.", lambda seen: seen.value.cents != 100)
    billing = create_invoice_suite(check, type(output))
    run = ek.run(billing, lambda turn: ek.Reply(output=output))
    statuses = [done.trials[0].status for done in (run, ek.regrade(run, billing))]
    assert statuses == ["failed", "undecided"]


def test_json_text_must_still_use_the_aliases():
    grader = create_invoice_suite(ek.output_matches({"total": 0})).grader
    assert grader.grade('{"orderId": "7", "dueDate": "May", "lines": []}').outcome == "passed"
    assert grader.grade('{"order_id": "7", "dueDate": "May", "lines": []}').outcome == "failed"
