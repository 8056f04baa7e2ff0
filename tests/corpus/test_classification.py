"""Real runs of banking77's predictions, against scikit-learn's figures."""

import csv
import json

import pytest

import evalkit as ek
from helpers.measured import run_labels

pytestmark = pytest.mark.corpus


def test_the_figures_of_77_classes_equal_those_of_scikit_learn(corpus):
    directory = corpus / "retrieval"
    expected = json.loads((directory / "expected.json").read_text())["banking77_classification"]
    rows = csv.DictReader((directory / "banking77-predictions.csv").read_text().splitlines())
    run_labels([(row["intent"], row["predicted"]) for row in rows], store=".evalkit")
    figures = ek.summarize(ek.load_run()).overall.classifications["intent"]
    assert (figures.accuracy, figures.macro_f1, figures.weighted_f1) == pytest.approx(
        (expected["accuracy"], expected["macro"]["f1"], expected["weighted"]["f1"])
    )
    supported = {label: each for label, each in figures.by_class.items() if each.support}
    assert (len(figures.by_class), supported.keys()) == (77, expected["per_class"].keys())
    for label, actual in supported.items():
        assert [actual.precision, actual.recall, actual.f1, actual.support] == pytest.approx(
            [
                expected["per_class"][label][k]
                for k in ("precision", "recall", "f1-score", "support")
            ]
        )
