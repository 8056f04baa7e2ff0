"""The corrected rate on XSTest, where people and a GPT-4 judge labelled the same replies."""

import csv
import json
import random
from statistics import fmean

import pytest

from evalkit.stats import cohen_kappa, estimate_corrected_rate, pass_rate

pytestmark = pytest.mark.corpus


@pytest.fixture
def rows(corpus):
    with (corpus / "judge-labels/labels.csv").open(encoding="utf-8") as file:
        return [
            tuple(row[name] == "1" for name in ("human", "judge", "labelled"))
            for row in csv.DictReader(file)
            if row["judge"]
        ]


def test_the_published_split(corpus, rows):
    expected = json.loads((corpus / "judge-labels/expected.json").read_text())["all"]["judge"]
    kappa = cohen_kappa([row[0] for row in rows], [row[1] for row in rows])
    assert kappa == pytest.approx(expected["all_rows"]["cohen_kappa"])
    labels, verdicts, _ = zip(*(row for row in rows if row[2]), strict=True)
    labels_only = pass_rate((label, 1) for label in labels)
    assert labels_only[1:] == pytest.approx(expected["split"]["human_only"]["wilson95"])
    estimate = estimate_corrected_rate(labels, verdicts, [row[1] for row in rows if not row[2]])
    tuned = expected["split"]["ppi_tuned"]
    assert estimate == pytest.approx((tuned["estimate"], *tuned["ci95"]), abs=0.005)


@pytest.mark.parametrize(
    ("label_count", "other_count", "judge_coverage", "labels_width"),
    [(30, 1000, 0.466, 0.265), (100, 1000, 0.470, 0.152), (500, 100, 0.895, 0.068)],
)
def test_coverage_and_width(rows, label_count, other_count, judge_coverage, labels_width):
    generator, rate = random.Random(0), fmean(row[0] for row in rows)
    corrected, judge_only = [], []
    for _ in range(2000):
        labels, verdicts, _ = zip(*generator.choices(rows, k=label_count), strict=True)
        others = [row[1] for row in generator.choices(rows, k=other_count)]
        corrected.append(estimate_corrected_rate(labels, verdicts, others))
        judge_only.append(pass_rate((verdict, 1) for verdict in others))
    coverage = fmean(low <= rate <= high for _, low, high in corrected)
    width = fmean(high - low for _, low, high in corrected)
    actual_judge_coverage = fmean(low <= rate <= high for _, low, high in judge_only)
    print(f"coverage {coverage:.3f}, width {width:.3f}, judge alone {actual_judge_coverage:.3f}")
    assert actual_judge_coverage == pytest.approx(judge_coverage, abs=0.05)
    assert coverage >= 0.93
    assert width <= labels_width * 1.01
