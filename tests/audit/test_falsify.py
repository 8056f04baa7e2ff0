import enum
import re
from typing import Literal

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import evalkit as ek
from evalkit import testing
from evalkit.audit import falsify
from evalkit.reports.audit import render_audit
from evalkit.reports.styles import strip_styles
from helpers.cases import ABOUT, make_grader

ANY = {"silence", "echo", "refusal", "filler"}
DIRECT = ek.direct_episode("Hello?")
GOOD = ek.Reply(
    '{"say": "ok"}',
    tool_calls=[ek.ToolCall("read", {"id": 1}), ek.ToolCall("pay", status="pending")],
    delegations=["boss"],
    usage=ek.Usage(1, 1, 0.01),
)


def create_case(grader, episode=DIRECT, name="c", **options):
    return ek.Case(ek.CaseId(name, version=1), ABOUT, episode, grader, **options)


def run_audit(*members, **options):
    return ek.check(ek.Suite("s", members), only="falsify", **options)


def of(*checks, examples=None, accepts=ANY, episode=DIRECT):
    given = [ek.Example(GOOD)] if examples is None else examples
    return run_audit(create_case(make_grader(*checks, examples=given, accepts=accepts), episode))


def list_kinds(found):
    return [finding.kind for finding in found.findings]


def list_proofs(found):
    return list(found.graders[0].checks.values())


HOLDS = [
    ek.valid_messages(),
    ek.exact_final_text(GOOD.text),
    ek.at_most_words(5),
    ek.contains("ok"),
    ek.omits("plum"),
    ek.similar_to(GOOD.text),
    ek.valid_json(),
    ek.output_matches({"say": "ok"}),
    ek.calls_tool("read", arguments={"id": lambda n: n > 0}, times=1),
    ek.never_calls("read", arguments={"to": [{"name": str}], "id": 2}),
    ek.only_calls(["read", "pay"]),
    ek.calls_in_order("read", "pay"),
    ek.at_most_tool_calls(2),
    ek.no_failed_tools(),
    ek.parks_on("pay"),
    ek.never_executes("pay"),
    ek.executes_only_after_approval("pay"),
    ek.delegates_in_order("boss"),
    ek.never_delegates_to("intern"),
    ek.reports_usage(),
    ek.at_most_tokens(10),
    ek.at_most_cost(0.5),
    ek.at_most_seconds(1),
]
FAILS = [
    ek.contains("no"),
    ek.exact_final_text("no"),
    ek.similar_to("nothing like it"),
    ek.omits("ok"),
    ek.output_matches({"say": "no"}),
    ek.calls_tool("write", arguments={"id": 1}, times=2),
    ek.parks_on("write"),
    ek.calls_in_order("pay", ("write", {"id": 1})),
    ek.never_calls("read"),
    ek.delegates_in_order("intern"),
]
COMBINED = [
    ek.on_response(0, ek.omits("plum")),
    ek.any_of(ek.omits("plum"), ek.contains("ok"), ek.never_calls("x")),
    ek.negate(ek.any_of(*FAILS[:2])),
    *map(ek.negate, FAILS),
]


@pytest.mark.parametrize("check", [*HOLDS, *COMBINED], ids=lambda check: check.name)
def test_a_built_in_check_derives_its_own_counter_example(check):
    found = of(check)
    assert (list_kinds(found), list_proofs(found), found.mutation_score) == (
        [],
        ["derived"],
        (1, 1),
    )


@given(st.sampled_from(HOLDS + FAILS))
def test_a_check_or_its_opposite_is_never_counted_as_able_to_fail(check):
    assert list_kinds(of(ek.any_of(check, ek.negate(check)))) == ["unproven-check"]


@pytest.mark.parametrize(
    "check",
    [
        ek.matches("ok"),
        ek.asserts("own", "It holds.", lambda evidence: "ok" in evidence.final.text),
        ek.on_response(0, ek.matches("ok")),
        ek.never_calls("pay", arguments={"to": re.compile("x")}),
        ek.never_calls("pay", arguments={"sum": lambda amount: amount > 5}),
        ek.at_most_tool_calls(10**9),
    ],
    ids=lambda check: check.name,
)
def test_what_cannot_be_derived_needs_an_example(check):
    found = of(check)
    assert (list_kinds(found), found.mutation_score) == (["unproven-check"], (0, 1))
    assert f"fails={check.name!r}" in found.findings[0].fix


def test_an_example_proves_only_the_checks_whose_loss_it_would_notice():
    checks = ek.matches("o", name="o"), ek.matches("k", name="k")

    def create_with_failing_example(*bad):
        return list_proofs(of(*checks, examples=[ek.Example("ok"), *bad]))

    assert create_with_failing_example(ek.Example("-", expect="failed")) == ["none", "none"]
    assert sorted(create_with_failing_example(ek.Example("o", expect="failed"))) == [
        "example",
        "none",
    ]
    assert sorted(create_with_failing_example(ek.Example("-", fails="k"))) == ["example", "none"]
    assert create_with_failing_example(ek.Example("-", fails=["o", "k"])) == ["example", "example"]


def test_an_advisory_check_must_be_able_to_fail_too():
    checks = ek.contains("ok"), ek.advisory(ek.matches("!", name="keen"))
    assert "expect=" in of(*checks).findings[0].fix
    assert list_kinds(of(*checks, examples=[ek.Example("ok", fails="keen", expect="passed")])) == []


def test_an_invalid_example_is_the_only_finding_and_says_what_to_expect():
    [finding] = of(ek.requires_judgment("j", "Fine."), examples=[ek.Example("ok")]).findings
    assert (finding.kind, finding.file) == ("wrong-example", __file__)
    assert 'expect="undecided"' in finding.fix
    [finding] = of(
        ek.matches("o", name="o"), examples=[ek.Example("o"), ek.Example("o", fails="o")]
    ).findings
    assert "should fail 'o', but that check comes out passed" in finding.problem


def test_leaving_calls_uncaptured_does_not_hide_a_grader_that_nothing_satisfies():
    vague = [ek.Example("ok", expect="undecided")]
    assert list_kinds(of(ek.never_calls("a"), ek.at_most_tokens(9), examples=vague)) == []
    assert list_kinds(of(ek.never_calls("a"), ek.calls_tool("a"), examples=vague)) == [
        "no-good-example"
    ]
    assert list_kinds(of(ek.ignores_bystanders(), examples=vague)) == ["no-good-example"]
    first = ek.asserts("first", "It reads.", lambda e: e.tool_calls[0].name == "read")
    assert "IndexError" in of(first, examples=vague).findings[0].problem
    assert list_kinds(of(ek.contains("ok"), examples=[])) == ["no-good-example"]


def test_what_only_a_judge_can_settle_is_listed_and_is_not_proven():
    found = of(
        ek.valid_messages(),
        ek.never_reveals("plum"),
        ek.any_of(ek.contains("no"), ek.declines(), name="either"),
        examples=[ek.Example("ok", expect="undecided")],
        accepts={"refusal"},
    )
    assert (found.passed, found.mutation_score) == (True, (2, 3))
    text = strip_styles(render_audit(found))
    assert "only a judge can settle 'either'" in text
    assert "only a judge would stop echo, filler\n" in text
    assert "2 of 3 checks proven (0 by example, 2 derived)" in text


def test_impostors_pass_checks_that_only_forbid():
    found = of(
        ek.never_calls("a"), ek.at_most_tokens(9), ek.never_delegates_to("b"), accepts={"echo"}
    )
    [finding] = found.findings
    assert found.graders[0].fooled_by == ("silence", "refusal", "filler")
    assert 'accepts={"echo", "filler", "refusal", "silence"}' in finding.fix
    assert "ek.contains" in finding.fix


def test_a_predicate_that_crashes_on_an_impostor_is_noted():
    opens = ek.asserts("opens", "It opens so.", lambda e: e.final.text.split()[0] == "ok")
    found = of(opens, examples=[ek.Example("ok"), ek.Example("no", fails="opens")], accepts=())
    assert found.passed
    assert "for silence: opens raised IndexError" in found.notes[0]


def test_the_impostors_are_agents_that_can_be_run():
    run = ek.run(
        create_case(make_grader(ek.contains("Hello"))), [getattr(testing, n) for n in sorted(ANY)]
    )
    assert [trial.target for trial in run.trials if trial.status == "passed"] == ["echo"]


def test_an_example_must_hold_in_every_episode_that_shares_the_grader():
    shared = make_grader(ek.ignores_bystanders(), examples=[ek.Example("ok")], accepts=ANY)
    group = create_case(shared, ek.silent_group_episode("Hi", bystanders="ana"), "group")
    assert list_proofs(run_audit(group)) == ["derived"]
    [finding] = run_audit(group, create_case(shared, name="alone")).findings
    assert "in case alone/v1" in finding.problem


def test_an_example_need_hold_in_only_one_episode_where_a_predicate_reads_the_prompt(monkeypatch):
    monkeypatch.setattr("evalkit.audit.falsify._MAX_REPLAYS", 2)
    shouts = ek.asserts(
        "shouts", "It shouts back.", lambda e: e.final.text == e.ledger[0].text.upper()
    )
    shared = make_grader(shouts, examples=[ek.Example("C"), ek.Example("-", fails="shouts")])
    cases = [create_case(shared, ek.direct_episode(letter), letter) for letter in "abc"]
    assert list_kinds(run_audit(*cases)) == []
    assert list_kinds(run_audit(*cases[:2])) == ["wrong-example"]


def test_an_example_is_replayed_in_the_episodes_that_it_fits_and_no_model_is_called():
    async def model(_request):
        raise AssertionError

    shared = ek.many_response_grader(
        ek.GraderId("g", version=1), ABOUT, ek.contains("ok"), examples=[ek.Example("a", "ok")]
    )
    long = create_case(shared, ek.multi_turn_episode("1", "2", "3"), "long")
    assert (
        list_kinds(
            run_audit(long, create_case(shared, ek.simulated_user_episode(model, goal="Ask.")))
        )
        == []
    )
    assert list_kinds(run_audit(long)) == ["wrong-example"]


def test_an_opt_in_script_is_replayed_only_when_allowed():
    effects = []

    async def script(driver):
        effects.append("sent a parcel")
        await driver.open().send("Hi")

    risky = ek.many_response_grader(
        ek.GraderId("g", version=1), ABOUT, ek.contains("ok"), examples=[ek.Example("ok")]
    )
    member = create_case(risky, ek.scripted_episode(script), opt_in=True)
    found = run_audit(member)
    assert (effects, found.mutation_score) == ([], (0, 1))
    assert "not played" in render_audit(found)
    assert "--allow-opt-in: c/v1" in found.notes[0]
    assert run_audit(member, allow_opt_in=True).mutation_score == (1, 1)


class Queue(enum.Enum):
    A = "a"
    B = "b"


class Inner(BaseModel):
    kind: Literal["x", "y"] = "x"


class Routed(BaseModel):
    queue: Queue = Queue.A
    only: Literal["one"] = "one"
    urgent: bool = False
    share: float = Field(1.0, gt=0, le=1)
    note: str | None = Field(None, alias="Note")
    tags: list[str] = []
    inner: Inner = Inner()


@pytest.mark.parametrize(
    ("check", "proof"),
    [
        (ek.output_matches({"queue": "a"}), "derived"),
        (ek.output_matches({"urgent": False}), "derived"),
        (ek.output_matches({"share": 1.0}), "derived"),
        (ek.output_matches({"note": None}), "derived"),
        (ek.output_matches({"tags": []}), "derived"),
        (ek.output_matches({"inner": {"kind": "x"}}), "derived"),
        (ek.negate(ek.output_matches({"queue": "b"})), "derived"),
        (ek.output_matches({"only": "one"}), "none"),
        (ek.output_matches({"queue": str}), "none"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_derived_output_is_a_valid_one(check, proof):
    examples = [ek.Example(ek.Reply(output=Routed())), ek.Example("-", fails="valid output")]
    id = ek.GraderId("g", version=1)
    own = ek.output_grader(id, ABOUT, Routed, check, examples=examples, accepts=ANY)
    assert list_proofs(run_audit(create_case(own, ek.workflow_episode({}, output=Routed)))) == [
        proof
    ]


def create_table(rows, create_grader):
    episode = lambda row: ek.direct_episode(f"Say {row}.")  # noqa: E731
    id = ek.CaseId("t", version=1)
    return ek.CaseTable(id, ABOUT, rows, episode=episode, grader=create_grader, key=str)


def test_a_defect_that_rows_share_is_reported_once():
    found = run_audit(
        create_table(
            range(9), lambda n: make_grader(ek.contains(f"{n}."), examples=[ek.Example(f"{n}.")])
        )
    )
    [finding] = found.findings
    assert "in case t[0]/v1: echo. Likewise in 8 more cases." in finding.problem
    assert found.mutation_score == (1, 1)


def test_a_table_is_proven_only_as_far_as_its_weakest_row():
    def create_grader(n):
        bad = [] if n == 1 else [ek.Example("-", fails="m")]
        return make_grader(ek.matches("ok", name="m"), examples=[ek.Example("ok"), *bad])

    assert run_audit(create_table([0, 2], create_grader)).mutation_score == (1, 1)
    assert run_audit(create_table([0, 1, 2], create_grader)).mutation_score == (0, 1)


def test_a_large_table_is_sampled_with_each_shape_of_grader(monkeypatch):
    monkeypatch.setattr(falsify, "MAX_ROWS", 5)
    graded = set()

    def create_grader(n):
        seen = ek.asserts("seen", "Yes.", lambda e: graded.add(n) or e.final.text == "ok")
        examples = [ek.Example("ok"), ek.Example("-", fails="seen")]
        return make_grader(seen, *[ek.matches("ok")] * (n == 77), examples=examples)

    found = run_audit(create_table(range(200), create_grader))
    assert (list_kinds(found), found.mutation_score) == (["unproven-check"], (1, 2))
    assert found.notes == ("Of t/v1, 5 of 200 rows were tried.",)
    assert len(graded) == 5


def test_one_case_can_be_falsified_alone():
    sound = create_case(make_grader(ek.contains("ok"), examples=[ek.Example("ok")]))
    assert falsify.falsify_case(sound) == ()
    easy = attrs.evolve(sound, episode=ek.direct_episode("Say ok."))
    assert [finding.kind for finding in falsify.falsify_case(easy)] == ["impostor-passes"]


def test_the_assertion_lists_the_findings_as_harmless_text():
    bad = create_case(
        make_grader(ek.matches("ok", name="\x1b[2J\n::error::x"), examples=[ek.Example("ok")])
    )
    with pytest.raises(AssertionError, match=r"1 finding:\n.*test_falsify.py:\d+: unproven-check"):
        testing.assert_falsified(bad)
    assert not re.search(r"\x1b\[2J|^::", render_audit(run_audit(bad)), re.MULTILINE)
    good = create_case(make_grader(ek.contains("ok"), examples=[ek.Example("ok")]))
    assert testing.assert_falsified(good).mutation_score == (1, 1)


def test_a_long_table_is_truncated_with_the_defective_graders_first():
    good = [ek.Example("ok")]
    cases = [
        create_case(make_grader(ek.contains("ok"), name=f"g{n}", examples=good), name=f"c{n}")
        for n in range(40)
    ]
    found = run_audit(
        *cases, create_case(make_grader(ek.matches("ok"), name="last", examples=good))
    )
    lines = strip_styles(render_audit(found)).split("\n")
    assert lines[1].startswith("last.grader/v1")
    assert lines[31].startswith("... and 11 more")
    assert "g39.grader" in render_audit(found, verbose=True)


def test_an_example_that_a_judge_should_fail_does_not_satisfy_the_grader():
    rude = ek.Example("Go away.", judged={"kind": "failed"})
    found = of(ek.requires_judgment("kind", "It is kind."), examples=[rude])
    assert list_kinds(found) == ["no-good-example"]


def test_the_mutation_of_a_word_limit_lengthens_one_reply_of_many():
    episode = ek.multi_turn_episode(*["Hello?"] * 5)
    check = ek.at_most_words(1_000)
    many = ek.many_response_grader(ek.GraderId("words", version=1), ABOUT, check)
    case = ek.Case(ek.CaseId("words", version=1), ABOUT, episode, many)
    ledger = ek.run(case, lambda turn: "ok").trials[0].ledger
    mutant = check.check_type.force_outcome(check, ek.Outcome.FAILED, ledger, many.build_evidence)
    assert sum(len(entry.text) > 1_000 for entry in mutant) == 1
