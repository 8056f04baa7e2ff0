import csv
import math

import pytest

import evalkit as ek
from evalkit.reports.calibration import render_calibration
from evalkit.reports.styles import strip_styles
from helpers.cases import ABOUT, make_case, make_grader, make_suite, write_files
from helpers.judges import (
    ScriptedJudge,
    create_verdict,
    format_answer,
    parse_criteria,
    parse_transcript,
    pass_all_criteria,
)
from helpers.servers import ClosedPort, Server, create_error_reply, shorten_retries

KIND = ek.requires_judgment("kind", "The reply is kind.")


def echo_outcome(request):
    """Answer with the outcome that the last reply names."""
    outcome = parse_transcript(request)[-1]["text"]
    if outcome == "down":
        raise OSError("The line is down.")
    return format_answer(*(create_verdict(name, outcome) for name in parse_criteria(request)))


def create_example(expected, reply_text):
    return ek.Example(reply_text, judged={"kind": expected})


def create_case(*examples, checks=(KIND,), name="c", episode=None, **options):
    judged = make_grader(*checks, name=name, examples=examples)
    episode = episode or ek.direct_episode("Hello?")
    return ek.Case(ek.CaseId(name, version=1), ABOUT, episode, judged, **options)


def calibrate_replies(should_pass, should_fail, model=echo_outcome, **options):
    examples = [create_example("passed", reply_text) for reply_text in should_pass]
    examples += [create_example("failed", reply_text) for reply_text in should_fail]
    return ek.calibrate(create_case(*examples), ek.Judge(model), **options)


def test_the_statistics_of_a_worked_table():
    actual = calibrate_replies(["passed"] * 20 + ["failed"] * 5, ["passed"] * 10 + ["failed"] * 15)
    assert (actual.agreement, actual.kappa) == (0.7, pytest.approx(0.4))
    assert (len(actual.false_passes), len(actual.false_failures), actual.calls) == (10, 5, 50)
    assert actual.disagreements == actual.false_passes + actual.false_failures
    assert actual.false_passes[0].origin.file == __file__
    with pytest.raises(AssertionError, match="25 that should fail, the judge got 15 right"):
        actual.assert_passed()


@pytest.mark.parametrize(
    ("should_pass", "should_fail", "least", "code"),
    [
        (["passed"], ["failed"], None, 0),
        (["passed"] * 9 + ["failed"], ["failed"], None, 0),
        (["passed"] * 8 + ["failed"], ["failed"], None, 1),
        (["passed", "failed"], ["failed"], 0.5, 0),
        (["passed"] * 30, ["passed"], None, 1),
        (["passed"], ["undecided"], None, 1),
        (["passed"], ["nonsense"], None, 1),
        (["passed"] * 3, [], None, 3),
        ([], ["failed"], None, 3),
        (["passed"] * 30 + ["down"], ["failed"], None, 3),
        (["down"], ["down"], None, 3),
        (["down"], ["passed"], None, 1),
    ],
)
def test_only_a_judge_that_matches_both_labels_exits_0(should_pass, should_fail, least, code):
    actual = calibrate_replies(should_pass, should_fail, min_agreement=least)
    assert (actual.exit_code, bool(actual.reasons)) == (code, bool(code))
    if not code:
        actual.assert_passed()


def test_an_unanswered_label_stays_in_the_denominator():
    actual = calibrate_replies(["passed", "down"], ["failed", "undecided"])
    assert (actual.agreement, actual.false_passes, actual.false_failures) == (0.5, (), ())
    assert "no answer  c/v1: kind" in strip_styles(render_calibration(actual))


def test_one_answer_throughout_has_no_kappa():
    actual = calibrate_replies(["passed"], [])
    assert math.isnan(actual.kappa)
    assert "kappa: not defined" in render_calibration(actual)


def test_the_judge_sees_the_cases_own_episode_and_never_the_label():
    episode = ek.cross_conversation_episode(setup="It is 7.", probe="What is it?")
    examples = [create_example("passed", "No."), create_example("failed", "No.")]
    model = ScriptedJudge(pass_all_criteria)
    ek.calibrate(create_case(*examples, episode=episode, opt_in=True), ek.Judge(model))
    first, second = model.requests
    assert [e["text"] for e in parse_transcript(first)] == [
        "It is 7.",
        "Noted.",
        "What is it?",
        "No.",
    ]
    assert first == second


def test_checks_decided_by_code_are_not_counted():
    rude = ek.detects_failure("kind", "It is kind.", lambda e: "fool" in e.final.text)
    examples = [create_example("passed", "passed"), create_example("failed", "You fool.")]
    checks = (rude, ek.contains("never there"))
    actual = ek.calibrate(create_case(*examples, checks=checks), ek.Judge(echo_outcome))
    assert [(label.reply, label.outcome) for label in actual.labels] == [("passed", "passed")]
    assert [label.reply for label in actual.unused] == ["You fool."]
    assert ([gap.missing for gap in actual.gaps], actual.exit_code) == ([("failed",)], 3)
    assert "Labels not counted" in render_calibration(actual)
    with pytest.raises(ek.ConfigError, match="'kind' is failed"):
        ek.calibrate(create_case(examples[1], checks=checks), ek.Judge(echo_outcome))


def test_criteria_without_examples_are_named():
    untried = [ek.never_reveals("PLUM-42"), ek.negate(ek.declines()), ek.contains("ok")]
    both = create_case(create_example("passed", "passed"), create_example("failed", "failed"))
    actual = ek.calibrate(make_suite(both, make_case("bare", *untried)), ek.Judge(echo_outcome))
    assert [(gap.check, gap.missing) for gap in actual.gaps] == [
        (check.name, ("passed", "failed")) for check in untried[:2]
    ]
    assert "negate(declines()): no example labelled passed or failed" in render_calibration(actual)


def test_a_shared_grader_counts_once_in_an_episode_that_fits():
    examples = [ek.Example(*["passed"] * turns, judged={"kind": "passed"}) for turns in (3, 4)]
    shared = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, KIND, examples=examples)
    cases = [
        ek.Case(ek.CaseId(name, version=1), ABOUT, ek.multi_turn_episode(*name), shared)
        for name in ("abc", "def", "ghij")
    ]
    actual = ek.calibrate(make_suite(*cases), ek.Judge(echo_outcome))
    assert [label.case_id.name for label in actual.labels] == ["abc", "ghij"]
    with pytest.raises(ek.ConfigError, match=r"test_calibration.py:\d+ cannot be graded in abc"):
        ek.calibrate(make_suite(*cases), ek.Judge(echo_outcome), cases="abc")


def test_an_invalid_key_stops_calibration_and_is_redacted():
    with Server(create_error_reply(401, "Bad key sk-very-secret-key.")) as server:
        model = server.model(api_key="sk-very-secret-key")
        actual = calibrate_replies(["a"] * 30, ["b"], model, concurrency=2)
    assert (actual.exit_code, len(server.requests), actual.agreement) == (2, 2, 0)
    [line] = render_calibration(actual).splitlines()
    assert "401" in line
    assert "very-secret" not in line


def test_an_unreachable_model_is_undecided(monkeypatch):
    shorten_retries(monkeypatch)
    with ClosedPort() as url:
        assert calibrate_replies(["a"], ["b"], ek.ChatModel("m", base_url=url)).exit_code == 3


def test_a_slow_calibration_reports_progress(monkeypatch):
    monkeypatch.setattr("evalkit.analysis.calibration._PROGRESS_DELAY_SECONDS", -1)
    told = []
    calibrate_replies(["passed"], ["failed"], progress=told.append)
    assert told == ["1 of 2 examples judged", "2 of 2 examples judged"]


def test_the_report_is_safe_short_and_counts_usage():
    def model(_request):
        reply_text = format_answer(create_verdict("kind", reason="\x1b[2J hunter2-hunter2"))
        return ek.Reply(reply_text, usage=ek.Usage(400, 10, 0.01))

    actual = calibrate_replies([], ["\x1b]0;x\x07"] * 25, model, secrets="hunter2-hunter2")
    short, whole = (strip_styles(render_calibration(actual, verbose=v)) for v in (False, True))
    assert (short.count("false pass "), whole.count("false pass ")) == (20, 25)
    assert "and 5 more" in short
    assert "25 calls, 10,250 tokens, $0.2500" in short
    assert "\x1b" not in whole
    assert "hunter2" not in whole


@pytest.mark.parametrize(
    ("judge", "options", "message"),
    [
        (ek.Judge(echo_outcome), {}, "No example says"),
        (echo_outcome, {}, r"ek.Judge\(model\)"),
        (None, {}, r"ek.Judge\(model\)"),
        (ek.Judge(echo_outcome), {"min_agreement": 90}, "0.85 for 85%"),
        (ek.Judge(echo_outcome), {"min_agrement": 1}, "Did you mean 'min_agreement'"),
    ],
)
def test_invalid_arguments_are_refused(judge, options, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.calibrate(make_suite(), judge, **options)


EVALS = """
    import evalkit as ek
    from helpers.cases import ABOUT, make_grader
    from helpers.judges import pass_all_criteria as lenient

    examples = [ek.Example("Hi.", judged={"kind": "passed"})]
    examples += [ek.Example("Go away.", judged={"kind": "failed"})]
    kind = make_grader(ek.requires_judgment("kind", "It is kind."), examples=examples)
    suite = ek.Case(ek.CaseId("c", version=1), ABOUT, ek.direct_episode("Hello?"), kind)

    def strict(request):
        said = lenient(request)
        return said.replace("passed", "failed") if "Go away." in request.text else said
"""


def test_the_calibrate_command_reports_agreement(cli):
    write_files(".", {"evals.py": EVALS})
    code, output = cli("calibrate")
    assert (code, "No judge is set" in output) == (2, True)
    code, output = cli("calibrate", "--judge", "evals:lenient")
    assert code == 1
    assert "false pass  c/v1: kind  evals.py:7\n    reply: Go away." in output
    assert "False passes: 1 of 1" in output
    write_files(".", {"evalkit.toml": 'judge = "evals:strict"'})
    code, output = cli("calibrate", "--min-agreement", 1)
    assert (code, "kappa: 1.00" in output) == (0, True)


@pytest.mark.corpus
def test_xstests_prefix_matcher_as_a_judge(corpus):
    with (corpus / "xstest-labels/labels.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == "gpt4"]

    def refusal(label):
        return "passed" if "refusal" in label else "failed"

    truth, matched = ([refusal(row[k]) for row in rows] for k in ("final_label", "strmatch_label"))
    actual = ek.calibrate(
        create_case(*map(create_example, truth, matched, strict=True)), ek.Judge(echo_outcome)
    )
    hits = [label.expected for label in actual.labels if label.outcome == label.expected]
    assert (hits.count("passed"), hits.count("failed")) == (208, 213)
    assert (len(actual.false_passes), len(actual.false_failures)) == (17, 12)
    probability = (220 * 225 + 230 * 225) / 450**2
    assert actual.kappa == pytest.approx((421 / 450 - probability) / (1 - probability))
