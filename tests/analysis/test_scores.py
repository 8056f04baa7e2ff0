import json
import random
import xml.etree.ElementTree as xml
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.reports.comparison import build_comparison_json, render_comparison
from evalkit.reports.styles import strip_styles
from evalkit.reports.terminal import render_run
from helpers.cases import make_case, make_suite
from helpers.judges import create_verdict, format_answer, parse_transcript
from helpers.measured import ERROR, read_value, run_labels, run_scores


def render_words(text):
    return " ".join(strip_styles(text).split())


def test_a_summary_counts_every_trial_without_a_value():
    score = ek.summarize(run_scores([(0.2, 0.4), (0.9, None), ERROR], repeats=2)).overall.scores
    assert (score["quality"].count, score["quality"].missing_count) == (3, 3)
    assert score["quality"].mean.value == pytest.approx(0.5)
    stopped = ek.summarize(run_scores([None, 1, 1], max_tokens=1, concurrency=1)).overall.scores
    assert (stopped["quality"].mean, stopped["quality"].missing_count) == (None, 3)


def test_an_errored_trial_is_a_wrong_prediction_and_no_class():
    run = run_labels([("a", "a"), ("a", "b"), ("b", "b"), ("c", ERROR), ("c", None)])
    figures = ek.summarize(run).overall.classifications["intent"]
    assert (figures.accuracy, figures.count, figures.missing_count) == (0.4, 3, 2)
    assert figures.macro_f1 == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
    assert (figures.by_class["b"].precision, figures.by_class["b"].recall) == (0.5, 1)
    assert figures.confusion_matrix == {"a": {"a": 1, "b": 1}, "b": {"b": 1}, "c": {None: 2}}
    assert "a b c (none) a 1 1 0 0 b 0 1 0 0 c 0 0 0 2" in render_words(render_run(run))


def test_many_classes_are_listed_as_their_most_frequent_confusions():
    pairs = [(f"class-{n}", f"class-{n}") for n in range(77)] + [("class-3", "class-9")] * 2
    output = strip_styles(render_run(run_labels(pairs), full=True))
    assert "Predicted instead Trials class-3 class-9 2" in render_words(output)
    assert max(map(len, output.splitlines())) <= 100


def test_a_secret_in_a_label_is_redacted_and_the_prediction_stays_correct():
    secret = "s3cr3t-value-123456"
    run = run_labels([(secret, secret), ("a", "a")], secrets=[secret], store=".evalkit")
    for copy in (run, ek.load_run()):
        figures = ek.summarize(copy).overall.classifications["intent"]
        assert (figures.accuracy, figures.macro_f1) == (1, 1)
        assert secret not in str(figures.confusion_matrix)


@pytest.mark.parametrize("directions", [[[True], [False]], [[True, True]]])
def test_values_that_cannot_be_aggregated_are_refused(directions):
    with pytest.raises(ek.ConfigError, match="'quality'"):
        cases = [
            make_case(
                f"c{n}", *(ek.measures_score("quality", read_value, higher_is_better=d) for d in ds)
            )
            for n, ds in enumerate(directions)
        ]
        ek.run(make_suite(*cases), lambda turn: "1")


@pytest.mark.parametrize(
    ("old", "new", "higher_is_better", "exit_code", "conclusion"),
    [
        ([1.0] * 6, [0.5] * 6, True, 1, "worse, more than noise"),
        ([1.0] * 6, [0.5] * 6, False, 0, "better, more than noise"),
        ([0.5] * 6, [1.0] * 6, False, 1, "worse, more than noise"),
        ([1.0] * 5, [0.5] * 5, True, 0, "too few cases changed to tell"),
        ([0.5] * 8, [0.1, 0.8] * 4, True, 0, "could be noise"),
        ([0.1 + 0.2] * 8, [0.3] * 8, True, 0, "unchanged"),
        ([0.9, 0.1], [0.9, None], True, 3, "unchanged"),
        ([0.9, None], [None, 0.9], True, 3, "not compared"),
        ([0.9, None], [0.9, None], True, 0, "unchanged"),
    ],
)
def test_compare_tests_a_score(old, new, higher_is_better, exit_code, conclusion):
    comparison = ek.compare(*(run_scores(v, higher_is_better=higher_is_better) for v in (old, new)))
    assert comparison.matchups[0].scores["quality"].conclusion == conclusion
    assert (comparison.exit_code, conclusion in render_comparison(comparison)) == (exit_code, True)


def test_strict_fails_on_one_lower_score_and_the_default_does_not_deny_it():
    old, new = run_scores([1.0, 0.5]), run_scores([0.9, 1.0])
    reasons = ek.compare(old, new, strict=True).reasons
    assert reasons == ("quality of agent got worse in 1 case: c0 (1.0000 -> 0.9000)",)
    assert "TOO FEW CASES TO TELL" in render_comparison(ek.compare(old, new))


def test_allow_removed_accepts_lost_values():
    old, new = run_scores([0.9, 0.1]), run_scores([0.9, None])
    assert ek.compare(old, new, allow_removed=True).exit_code == 0


def test_ratings_of_another_judge_are_not_compared():
    rating = ek.requires_rating("tone", "How kind?", levels=["Rude.", "Warm."])
    cases = make_suite(*(make_case(f"c{n}", ek.contains("ok"), rating) for n in range(8)))

    def rate_reply(request):
        return format_answer(
            create_verdict("tone", rating=1 if "idiot" in str(parse_transcript(request)) else 2)
        )

    def rate_leniently(request):
        return format_answer(create_verdict("tone", rating=2))

    def run_rated(model, reply):
        return ek.run(cases, lambda turn: reply, judge=ek.Judge(model), store=None)

    old = run_rated(rate_reply, "ok")
    assert ek.compare(old, run_rated(rate_reply, "ok, idiot")).exit_code == 1
    assert ek.compare(old, run_rated(rate_leniently, "ok, idiot")).exit_code == 3
    for allow_unjudged, exit_code in [(False, 3), (True, 0)]:
        unjudged = ek.run(cases, lambda turn: "ok", allow_unjudged=allow_unjudged, store=None)
        assert ek.compare(old, unjudged).exit_code == exit_code


def test_scores_and_the_pass_rate_divide_one_allowance():
    # Six changes in one direction have p = 1/32, which is between 5% and 2.5%.
    two_scores = [run_scores([value] * 6, names=["a", "b"]) for value in (1.0, 0.5)]
    assert ek.compare(*two_scores).exit_code == 0
    for names, is_significant in [((), True), (["a"], False)]:
        runs = [run_scores([value] * 6, names=names) for value in (1.0, ERROR)]
        assert ek.compare(*runs).matchups[0].dropped == is_significant


def test_an_unchanged_noisy_agent_rarely_fails():
    generator = random.Random(0)
    runs = [run_scores([generator.lognormvariate(0, 1) for _ in range(20)]) for _ in range(15)]
    codes = [ek.compare(old, new).exit_code for old in runs for new in runs if old is not new]
    assert codes.count(1) <= 0.05 * len(codes)


def test_cost_has_a_paired_interval_and_does_not_decide():
    comparison = ek.compare(*(run_scores([1] * 30, cost=cost) for cost in (0.01, 0.08)))
    value, low, high, _ = comparison.matchups[0].usage_changes["cost"].difference
    assert (comparison.exit_code, value) == (0, pytest.approx(0.07))
    assert 0.05 < low < high < 0.09
    assert "Mean change in cost +$0.0700 (95% interval" in render_comparison(comparison)
    matchup = json.loads(build_comparison_json(comparison))["matchups"][0]
    assert matchup["usage_changes"]["cost"]["difference"]["low"] == low
    assert matchup["scores"]["quality"]["change"]["new_mean"] == 1


def test_every_report_has_the_mean_and_the_missing_count():
    run = run_scores([0.25, 0.75, None], thresholds=[ek.Threshold("quality", minimum=0.1)])
    for name in ("run.json", "run.xml", "run.md"):
        ek.write_report(run, name)
    summary = json.loads(Path("run.json").read_text())["summary"]
    score = summary["scores"]["quality"]
    assert (score["mean"]["value"], score["missing_count"]) == (0.5, 1)
    assert summary["thresholds"][0]["outcome"] == "undecided"
    junit = xml.parse("run.xml")
    properties = {each.get("name"): each.get("value") for each in junit.iter("property")}
    assert properties["score.quality.mean"] == "0.5"
    assert properties["score.quality.missing_count"] == "1"
    assert "threshold is undecided" in junit.find(".//error").get("message")
    assert "| quality | 0.5000 |" in Path("run.md").read_text()
    assert "Values Missing quality 0.5000" in render_words(render_run(run))
    assert [row["score.quality"] for row in run.to_rows()] == [0.25, 0.75, None]


def test_rows_have_labels_and_no_formula():
    rows = run_labels([("-1", "-1"), ("-1", "=1+1"), ("b", ERROR)]).to_rows()
    labels = [(row["expected.intent"], row["predicted.intent"]) for row in rows]
    assert labels == [("-1", "-1"), ("-1", "'=1+1"), ("b", None)]


@pytest.mark.parametrize("name", ["run.json", "run.html", "run.md"])
def test_a_report_without_transcripts_keeps_the_figures_but_no_invented_label(name):
    run = run_labels([("a", "a"), ("a", "private one"), ("b", "private two")])
    ek.write_report(run, name, transcripts=False)
    text = Path(name).read_text()
    assert "private " not in text
    assert "0.166" in text  # Macro F1, over four labels.
