"""Real runs reproduce the figures of trec_eval and scikit-learn on public data."""

import csv
import json
from collections import defaultdict
from functools import partial

import pytest

import evalkit as ek
from evalkit import metrics
from helpers.cases import ABOUT, make_grader

pytestmark = pytest.mark.corpus

METRICS = {
    "map": metrics.compute_average_precision,
    "map_cut_10": partial(metrics.compute_average_precision, k=10),
    "recip_rank": metrics.compute_reciprocal_rank,
    "ndcg": metrics.compute_ndcg,
    **{f"ndcg_cut_{k}": partial(metrics.compute_ndcg, k=k) for k in (5, 10)},
    **{f"P_{k}": partial(metrics.compute_precision, k=k) for k in (1, 5, 10)},
    **{f"recall_{k}": partial(metrics.compute_recall, k=k) for k in (1, 5, 10, 50)},
}


def read_columns(path):
    return [line.split() for line in path.read_text().splitlines()]


def read_expected(corpus, name):
    return json.loads((corpus / "retrieval/expected.json").read_text())[name]


def run_table(rows, create_grader, agent):
    table = ek.CaseTable(
        ek.CaseId("queries", version=1),
        ABOUT,
        rows,
        episode=lambda row: ek.direct_episode(row["id"]),
        grader=create_grader,
    )
    return ek.load_run(ek.run(table, agent).id)


@pytest.mark.parametrize("order", ["full_precision", "file_order"])
@pytest.mark.parametrize("name", ["banking77", "codesearchnet"])
def test_retrieval_metrics_equal_trec_eval(corpus, name, order):
    grades, hits = defaultdict(dict), defaultdict(list)
    for query, _, document, grade in read_columns(corpus / f"retrieval/{name}.qrels"):
        grades[query][document] = int(grade)
    for query, _, document, _, score, _ in read_columns(corpus / f"retrieval/{name}.run"):
        hits[query].append((float(score), document))

    def retrieve(turn):
        # trec_eval sorts by score, and then by id, both descending.
        ranked = hits[turn.text] if order == "file_order" else sorted(hits[turn.text], reverse=True)
        return ek.Reply(output=[document for _, document in ranked])

    def create_check(name, row):
        return ek.measures_score(name, lambda e: METRICS[name](e.final.output, row["grades"]))

    rows = [{"id": query, "grades": query_grades} for query, query_grades in grades.items()]
    run = run_table(
        rows, lambda row: make_grader(*(create_check(n, row) for n in METRICS)), retrieve
    )

    expected, scores = read_expected(corpus, name), ek.summarize(run).overall.scores
    for metric in METRICS:
        assert (scores[metric].count, scores[metric].missing_count) == (len(rows), 0)
        assert scores[metric].mean.value == pytest.approx(expected[order][metric], abs=5e-5)
    if order == "full_precision":
        for trial in run.trials:
            per_query = expected["per_query"].get(trial.case_id.row, dict.fromkeys(METRICS, 0))
            actual = {check.name: check.score for check in trial.checks}
            assert actual == pytest.approx({metric: per_query[metric] for metric in METRICS})


def test_classification_equals_scikit_learn(corpus):
    text = (corpus / "retrieval/banking77-predictions.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    predictions = {row["id"]: row["predicted"] for row in rows}

    def create_grader(row):
        return make_grader(
            ek.predicts_label("intent", lambda e: e.final.text, expected=row["intent"])
        )

    run = run_table(rows, create_grader, lambda turn: predictions[turn.text])

    expected = read_expected(corpus, "banking77_classification")
    classification = ek.summarize(run).overall.classifications["intent"]
    assert classification.accuracy == pytest.approx(expected["accuracy"], abs=5e-5)
    assert classification.macro_f1 == pytest.approx(expected["macro"]["f1"], abs=5e-5)
