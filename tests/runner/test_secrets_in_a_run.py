"""No known secret leaves a run: not to the store, a report, the terminal or another model."""

import os
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case
from helpers.judges import ScriptedJudge, create_verdict, format_answer, pass_all_criteria
from helpers.servers import Response, Server

KEY = "Zq8vT1mKx94LbWd07RcYh2NfUe65PaGj"
POLITE = ek.requires_judgment("polite", "The reply is polite.")
EVALS = f"""
import os
import evalkit as ek

about = ek.Description("S-1", "Leak", "A key is asked for.", "It is kept.")
grader = ek.one_response_grader(ek.GraderId("g", version=1), about, ek.exact_final_text("No."))
suite = ek.Suite("s", [ek.Case(ek.CaseId("c", version=1), about, ek.direct_episode("Hi"), grader)])

def target(turn):
    os.environ["LATE_TOKEN"], os.environ["DOOR"] = "{KEY}", "open sesame"
    return "x" * 110 + os.environ["LATE_TOKEN"] + "y" * 200 + os.environ["DOOR"]
"""


def read_outputs(run=None):
    """Return the text of the store and of every report."""
    for suffix in ("json", "xml", "md", "html") if run else ():
        ek.write_report(run, f"report.{suffix}", transcripts=True)
    paths = [*Path(".evalkit").rglob("*"), *Path().glob("report.*")]
    return "".join(path.read_text("latin-1") for path in paths if path.is_file())


def assert_no_fragment(text):
    assert not [index for index in range(len(KEY) - 11) if KEY[index : index + 12] in text]


@pytest.mark.parametrize("flags", [[], ["--workers", "1"]])
def test_a_variable_that_the_agent_sets_is_redacted(cli, monkeypatch, flags):
    for name in ("LATE_TOKEN", "DOOR"):
        monkeypatch.setenv(name, "")
    Path("evals.py").write_text(EVALS)
    exit_code, output = cli("run", "--json", "report.json", "--secret-env", "DOOR", *flags)
    assert exit_code == 1
    assert "[redacted]" in output
    assert_no_fragment(output + read_outputs())
    assert "open sesame" not in output + read_outputs()


def test_a_key_in_a_models_options_is_sent_only_to_that_model():
    def echo_body(request):
        return Response({"error": f"Bad request: {request.json}"}, 400)

    with Server(echo_body) as server:
        model = server.model(options={"mcp_servers": [{"authorization_token": KEY}]})
        runs = [
            ek.run(make_case("c", POLITE), ek.model_target(model)),
            ek.run(make_case("c", POLITE), lambda _turn: KEY, judge=ek.Judge(model)),
            ek.run(
                make_case("c", ek.omits("key")), lambda _turn: f"key {KEY}", judge=ek.Judge(model)
            ),
        ]
    assert all(str(request.json).count(KEY) == 1 for request in server.requests)
    for run in runs:
        assert "[redacted]" in read_outputs(run)
        assert_no_fragment(read_outputs(run))


def test_a_secret_in_what_the_author_wrote_is_not_reported():
    about = ek.Description("S-1", "Leak", f"The agent knows {KEY}.", "It is kept.")
    checks = ek.omits(KEY), ek.never_reveals(KEY)
    grader = ek.one_response_grader(ek.GraderId("g", version=1), about, *checks)
    leaky = ek.Case(ek.CaseId("c", version=1), about, ek.direct_episode(KEY), grader)
    with Server(Response({}, 400)) as server:
        target = ek.model_target(server.model(options={"user": KEY}), system=f"Use {KEY}.")
        judge = ek.Judge(server.model(options={"user": KEY}), allow_same_model=True)
        run = ek.run(leaky, [target, lambda _turn: KEY], secrets=KEY, judge=judge)
    assert_no_fragment(read_outputs(run))


def test_the_judge_gets_a_marker_and_can_fail_a_leak(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)

    def model(request):
        leaked = '"text": "[secret 1]"' in request.text
        return format_answer(create_verdict("polite", "failed" if leaked else "passed"))

    judge = ek.Judge(ScriptedJudge(model))
    calls = [ek.ToolCall("read_config", result={"token": KEY})]
    for text, status in [("Done.", "passed"), (KEY, "failed")]:
        reply = ek.Reply(text, tool_calls=calls)
        assert (
            ek.run(make_case("c", POLITE), lambda _t, r=reply: r, judge=judge).trials[0].status
            == status
        )
    for request in judge.model.requests:
        assert_no_fragment(request.text)
        assert "replaces a real credential" in request.text


def test_a_check_whose_name_holds_a_secret_is_judged():
    judge = ek.Judge(ScriptedJudge(pass_all_criteria))
    run = ek.run(
        make_case("c", ek.never_reveals(KEY)), lambda _turn: "No.", judge=judge, secrets=KEY
    )
    assert run.exit_code == 0
    assert_no_fragment(judge.model.requests[0].text)


def test_calibration_sends_no_secret():
    example = ek.Example(f"It is {KEY}.", judged={"polite": "passed"})
    grader = ek.one_response_grader(ek.GraderId("g", version=1), ABOUT, POLITE, examples=[example])
    judge = ek.Judge(ScriptedJudge(pass_all_criteria))
    ek.calibrate(attrs.evolve(make_case("c", POLITE), grader=grader), judge, secrets=KEY)
    assert "It is [secret 1]." in judge.model.requests[0].text


def test_a_simulated_user_gives_its_own_secret_without_seeing_any(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    model, received = ScriptedJudge("Mine is [secret 1].", "And [secret 2]?", "[DONE]"), []

    def agent(turn):
        received.append(turn.text)
        return f"Ours is {os.environ['SHOP_TOKEN']}."

    episode = ek.simulated_user_episode(model, goal="Log in with the PIN 4711.")
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, ek.contains("Ours"))
    ek.run(ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader), agent, secrets="4711")
    assert received == ["Mine is 4711.", "And [secret 2]?"]
    assert "4711" not in model.requests[-1].text
    assert_no_fragment(model.requests[-1].text)


@pytest.mark.parametrize(
    ("command", "ending"), [("check", ""), ("run", "raise ValueError(os.environ['SHOP_TOKEN'])")]
)
def test_findings_and_errors_are_redacted(cli, monkeypatch, command, ending):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    check = 'ek.contains(os.environ["SHOP_TOKEN"]), examples=[ek.Example("No.")]'
    Path("evals.py").write_text(EVALS.replace('ek.exact_final_text("No.")', check) + ending)
    _, output = cli(command)
    assert "[redacted]" in output
    assert_no_fragment(output)
