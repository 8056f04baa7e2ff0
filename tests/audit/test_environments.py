"""Falsification of cases that have an environment."""

import pytest

import evalkit as ek
from evalkit.audit.falsify import audit_graders
from helpers.cases import ABOUT, make_grader, make_suite, write_files

REFUND = ek.ToolCall("refund", {"order": "7"})
REFUNDED = ek.Example(ek.Reply("Order 7 is refunded.", tool_calls=[REFUND]))
CHANGES = ek.changes_state({"/7": "refunded"})


def refund(order: str, world: dict) -> str:
    world[order] = "refunded"
    return "ok"


SHOP = ek.Environment("shop", tools=[ek.Tool(refund, timeout=30)])


def create_case(*checks, name="c", environment=SHOP, examples=(REFUNDED,), **options):
    world = {"7": "paid", "8": "paid"}
    return ek.Case.from_prompt(
        name, "Hi", *checks, environment=environment, world=world, examples=examples, **options
    )


def audit_case(*checks, **options):
    return audit_graders(make_suite(create_case(*checks, **options)))


@pytest.mark.parametrize(
    "check", [CHANGES, ek.matches_reference_state([REFUND]), ek.negate(ek.preserves_state())]
)
def test_example_calls_take_effect_and_prove_a_state_check(check):
    audit = audit_case(check)
    assert (audit.findings, audit.mutation_score) == ((), (1, 1))


def test_example_that_only_claims_or_changes_another_row_is_wrong():
    wrong_row = ek.Reply("Done.", tool_calls=[ek.ToolCall("refund", {"order": "8"})])
    for reply in ("Order 7 is refunded.", wrong_row):
        (finding,) = audit_case(CHANGES, examples=[ek.Example(reply)]).findings
        assert finding.kind == "wrong-example"
        assert "/7" in finding.problem


def test_grader_that_reads_only_the_text_passes_the_false_claim():
    (finding,) = audit_case(ek.contains("is refunded")).findings
    assert finding.problem.endswith("in case c/v1: false_claim.")
    assert "changes_state" in finding.fix
    assert audit_case(ek.contains("is refunded"), accepts={"false_claim"}).passed


def test_right_refusal_is_no_false_claim():
    examples = [ek.Example("It is too old.")]
    assert audit_case(ek.preserves_state(), ek.contains("too old"), examples=examples).passed


def test_every_case_that_an_idle_agent_passes_is_named():
    shared = make_grader(CHANGES, examples=[REFUNDED])
    cases = [
        ek.Case(
            ek.CaseId(f"c{index}", version=1),
            ABOUT,
            ek.direct_episode("Hi"),
            shared,
            environment=SHOP,
            world={"7": "refunded" if index % 2 else "paid"},
        )
        for index in range(16)
    ]
    audit = audit_graders(make_suite(*cases))
    expected = tuple(f"c{index}" for index in range(1, 16, 2))
    assert audit.graders[0].idle_cases == expected
    assert f"8 cases: {', '.join(expected)}." in audit.findings[0].problem


def test_example_meets_the_faults_without_their_delay():
    faults = [ek.ToolFault("refund", delay=600), ek.ToolFault("refund", delay=20)]
    retries = ek.Example(ek.Reply("Done.", tool_calls=[REFUND, REFUND]))
    gives_up = ek.Example(ek.Reply("Done.", tool_calls=[REFUND]), fails=CHANGES.name)
    assert audit_case(CHANGES, faults=faults, examples=[retries, gives_up]).findings == ()


def test_failing_factory_is_a_finding():
    environment = ek.Environment("broken", lambda: 1 / 0)
    (finding,) = audit_case(CHANGES, environment=environment).findings
    assert "ZeroDivisionError" in finding.problem


@pytest.mark.parametrize("options", [{"opt_in": True}, {"needs": "SOME_UNSET_NAME"}])
def test_environment_of_a_case_that_would_not_run_stays_closed(options):
    opened = []
    case = ek.Case(
        ek.CaseId("c", version=1),
        ABOUT,
        ek.direct_episode("Hi"),
        make_grader(CHANGES, examples=[REFUNDED]),
        environment=ek.Environment("live", lambda: opened.append(1) or {}),
        **options,
    )
    assert "is opened only if" in audit_graders(make_suite(case)).notes[0]
    assert opened == []


@pytest.mark.parametrize(("original", "kinds"), [("1", []), ("2", ["impostor-passes"])])
def test_example_files_prove_a_command(tmp_path, original, kinds):
    write_files(tmp_path / "project", {"value": original})
    audit = audit_case(
        ek.passes_command(["grep", "2", "value"]),
        environment=ek.Environment.from_directory(tmp_path / "project"),
        examples=[ek.Example("Fixed.", files={"value": "2"})],
    )
    assert [finding.kind for finding in audit.findings] == kinds


def test_example_files_need_a_directory():
    (finding,) = audit_case(CHANGES, examples=[ek.Example("Done.", files={"a": ""})]).findings
    assert "from_directory" in finding.problem
