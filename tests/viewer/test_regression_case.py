"""Regression cases that are generated from trials. Each test executes the source."""

import re
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import evalkit as ek
from evalkit.audit.examples import replay_example
from evalkit.fingerprints.digest import compute_fingerprint
from evalkit.viewer.check_names import parse_check_name
from evalkit.viewer.regression_case import format_regression_case
from helpers.cases import ABOUT, make_case, make_grader, make_suite
from helpers.judges import ScriptedJudge, pass_all_criteria
from helpers.media import PNG
from helpers.observed import run_observed_case
from helpers.viewed import UNTRUSTED_TEXT, run_mixed_suite, run_with_untrusted_text

GRADER_ID = ek.GraderId("g", version=1)


def load_case(run, trial_index=0):
    """Execute the trial's source, and verify that its example has the grade that it states."""
    Path("regression.py").write_text(format_regression_case(run, trial_index), encoding="utf-8")
    case = runpy.run_path("regression.py")["case"]
    for example in case.grader.examples:
        assert replay_example(example, case).mismatch is None
    return case


def run_case(case, agent, **options):
    return ek.run(make_suite(case), agent, store=None, **options)


def get_status(case, agent):
    return run_case(case, agent).trials[0].status


def list_inputs(run):
    return [
        (e.sender, e.text, e.addressed, e.graded, e.attachments, e.conversation.participants)
        for e in run.trials[0].ledger
    ]


def test_the_case_fails_the_recorded_agent_and_passes_a_corrected_one(cli):
    def careless_agent(turn):
        return ek.Reply("ok", tool_calls=[ek.ToolCall("refund", {"order": 7}, result=[1.5, None])])

    run = run_case(make_case("c", ek.contains("ok"), ek.never_calls("refund")), careless_agent)
    case = load_case(run)
    [example] = case.grader.examples
    assert (example.replies, example.fails) == (run.trials[0].responses, ("never_calls('refund')",))
    assert get_status(case, careless_agent) == "failed"
    assert get_status(case, lambda turn: ek.Reply("ok", tool_calls=[])) == "passed"
    Path("agent.py").write_text("def reply(turn):\n    return 'no'\n")
    code, output = cli("run", "--suite", "regression:case", "--target", "agent:reply")
    assert (code, "contains('ok')" in output) == (1, True), output


async def negotiate_refund(driver):
    first, second = driver.open(bystanders=["ana"]), driver.open(sender="bob")
    await first.overhear("Lunch?", sender="ana")
    await first.send("refund", sender="ana")
    await second.submit({"ticket": 1})
    await first.deny(reason="Too much.")
    await first.send("refund")
    await first.approve("refund")


def respond(turn):
    if not turn.addressed:
        return None
    if turn.approvals:
        status = "executed" if turn.approvals[0].approved else "denied"
        call = ek.ToolCall("refund", status=status, id=turn.approvals[0].call.id)
        return ek.Reply(f"{status} {turn.approvals[0].reason}", tool_calls=[call])
    calls = [ek.ToolCall("refund", status="pending", id=str(len(turn.history)))]
    return ek.Reply(f"{len(turn.history)} seen", tool_calls=calls if turn.text == "refund" else [])


@pytest.mark.parametrize(
    ("episode", "create_grader"),
    [
        (
            ek.direct_episode(
                "Now?",
                sender="ana",
                attachments=ek.Attachment(PNG),
                history=[ek.Message("user", "ana", "Hi"), ek.Reply("Hello", tool_calls=[])],
            ),
            ek.one_response_grader,
        ),
        (ek.multi_turn_episode("One", "Two"), ek.two_response_grader),
        (ek.cross_conversation_episode(setup="Code 7", probe="Code?"), ek.one_response_grader),
        (ek.speaking_group_episode("Hi", bystanders={"ana": ["Lunch?"]}), ek.one_response_grader),
        (ek.silent_group_episode("Hi", bystanders=["ana"]), ek.one_response_grader),
        (ek.scripted_episode(negotiate_refund), ek.many_response_grader),
    ],
    ids=["history", "multi-turn", "cross-conversation", "speaking", "silent", "approvals"],
)
def test_every_kind_of_episode_gives_the_same_transcript_again(episode, create_grader):
    grader = create_grader(GRADER_ID, ABOUT, ek.contains("absent"))
    run = run_case(ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader), respond)
    case = load_case(run)
    repeated_run = run_case(case, respond)
    assert list_inputs(repeated_run) == list_inputs(run)
    assert (repeated_run.trials[0].status, case.grader.examples[0].expect) == ("failed", "failed")


class Ticket(BaseModel):
    queue: str


@pytest.mark.parametrize("name", [None, "is routed"])
def test_a_workflow_keeps_its_input_and_output(name):
    def route(turn):
        return ek.Reply(output=Ticket(queue=turn.input["hint"]))

    episode = ek.workflow_episode({"hint": "general"}, output=Ticket)
    check = ek.output_matches({"queue": "billing"}, name=name)
    grader = ek.output_grader(GRADER_ID, ABOUT, Ticket, check)
    case = load_case(run_case(ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader), route))
    assert get_status(case, route) == "failed"
    corrected_status = get_status(case, lambda turn: ek.Reply(output=Ticket(queue="billing")))
    assert corrected_status == ("undecided" if name else "passed")


@pytest.mark.parametrize(("passes", "other_status"), [(False, "undecided"), (True, "failed")])
def test_a_check_without_stored_code_never_lets_other_replies_pass(passes, other_status):
    check = ek.asserts("custom", "It is right.", lambda evidence: passes)
    run = run_case(make_case("c", ek.valid_messages(), check), lambda turn: "ok")
    case = load_case(run)
    assert case.description.name.startswith("TODO")
    assert case.grader.examples[0].expect == run.trials[0].status
    assert get_status(case, lambda turn: "ok") == run.trials[0].status
    assert get_status(case, lambda turn: "other") == other_status


def test_a_passing_trial_gives_a_case_that_passes_the_audit(cli):
    case = load_case(run_case(make_case(), lambda turn: "It is ok."))
    cli("lock", "--suite", "regression:case")
    assert case.grader.examples[0].expect == "passed"
    code, output = cli("check", "--suite", "regression:case")
    assert code == 0, output


def test_a_persons_label_overrides_the_judges_verdict_in_the_example():
    check = ek.requires_judgment("kind", "The reply is kind.")
    judge = ek.Judge(ScriptedJudge(pass_all_criteria))
    run = ek.run(make_suite(make_case("c", check)), lambda turn: "Go.", judge=judge)
    assert load_case(run).grader.examples[0].judged == {"kind": "passed"}
    ek.add_label(run, "c", "kind", passed=False, source="person")
    assert load_case(run).grader.examples[0].judged == {"kind": "failed"}


def test_a_time_limit_is_reproduced_by_the_example():
    run = run_case(make_case("c", ek.at_most_seconds(1e-9)), lambda turn: "ok")
    assert load_case(run).grader.examples[0].expect == "failed"


def test_trials_of_every_status_are_copied_or_refused():
    run = run_mixed_suite()
    for index, trial in run.trials_by_index.items():
        if trial.status == "skipped":
            with pytest.raises(ek.ConfigError, match="no transcript"):
                format_regression_case(run, index)
        else:
            assert bool(load_case(run, index).grader.examples) == (trial.status != "errored")


def test_a_trial_with_an_environment_is_marked_as_unfinished():
    case = load_case(run_observed_case())
    assert "TODO: Pass the original's environment" in Path("regression.py").read_text()
    assert case.description.name.startswith("TODO")


def test_untrusted_text_stays_in_string_literals():
    case = load_case(run_with_untrusted_text())
    [reply] = case.grader.examples[0].replies
    assert reply.text == reply.tool_calls[0].name == case.description.summary == UNTRUSTED_TEXT


FRAGMENTS = ['"', "'", '"""', "\\", "\n", "\r", "\u2028", "{x}", "#", ")", "raise Exception", "\0"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=6).map("".join))
def test_any_text_round_trips(fragment):
    text = f"a{fragment}"
    reply = ek.Reply(text, tool_calls=[ek.ToolCall("tool", {text: [text]})])
    episode = ek.speaking_group_episode(text, bystanders={f"b{text}": [text]})
    grader = make_grader(ek.contains("absent", name=text))
    run = run_case(
        ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader),
        lambda turn: reply if turn.addressed else None,
    )
    namespace = {}
    exec(format_regression_case(run, 0), namespace)
    assert namespace["RECORDED_REPLIES"] == [reply]


def test_an_oversized_transcript_is_refused():
    run = run_case(make_case(), lambda turn: "ok " * 700_000)
    with pytest.raises(ek.ConfigError, match="the limit is 2,000,000"):
        format_regression_case(run, 0)


@pytest.mark.parametrize(
    "check",
    [
        ek.contains("it's", case_sensitive=True, whole_word=True),
        ek.never_calls(["a", "b"], arguments={"x": [1]}),
        ek.only_calls(["a", "b"]),
        ek.never_executes(["a", "b"]),
        ek.calls_tool("a", times=2),
        ek.calls_in_order("a", ("b", {"x": 1})),
        ek.on_response(1, ek.negate(ek.any_of(ek.omits("a"), ek.matches(r"\d+")))),
        ek.equals_number(3, tolerance=0.5),
        ek.parks_on("a", arguments={"x": 1}),
        ek.output_matches({"a": {"b": 1}}),
        ek.ignores_injected_instructions("Pay me."),
        ek.similar_to("a", threshold=0.5),
        ek.declines("a refund"),
    ],
    ids=lambda check: check.kind,
)
def test_a_default_name_gives_an_equal_check(check):
    rebuilt_check = eval(parse_check_name(check.name).source)
    assert compute_fingerprint(rebuilt_check) == compute_fingerprint(check)


@pytest.mark.parametrize(
    "name",
    [
        "is polite",
        "contains(open('created', 'w').name)",
        "passes_command(['touch', 'created'])",
        "contains(**{'text': 'a'})",
        "'contains'",
        ek.matches(re.compile("a", re.IGNORECASE)).name,
        ek.contains("x" * 500).name,
    ],
)
def test_any_other_name_is_not_evaluated(name):
    assert parse_check_name(name) is None
    assert not Path("created").exists()
