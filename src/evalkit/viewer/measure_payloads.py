"""Scores and classifications as JSON payloads. Lists of values are by trial index."""

from typing import Any

import attrs

from evalkit.analysis.measures import ClassificationSummary, ScoreSummary
from evalkit.analysis.score_changes import ScoreComparison
from evalkit.analysis.summary import Summary
from evalkit.core.outcomes import Status
from evalkit.results.measures import create_score_getter, get_predicted_label
from evalkit.results.run import Run
from evalkit.storage.codec import encode_record

Data = dict[str, Any]


def encode_measures(run: Run, summary: Summary) -> Data:
    return {
        "scores": [_encode_score(run, summary, name) for name in summary.overall.scores],
        "classifications": [
            _encode_classification(run, summary, name) for name in summary.overall.classifications
        ],
        "thresholds": [[result.outcome, result.detail] for result in summary.thresholds],
    }


def encode_score_summary(name: str, score: ScoreSummary) -> Data:
    mean = score.mean and score.mean._asdict()
    return attrs.asdict(score, recurse=False) | {"name": name, "mean": mean}


def encode_score_comparison(name: str, score: ScoreComparison) -> Data:
    data: Data = encode_record(attrs.evolve(score, regressions=()))
    return data | {"name": name, "conclusion": score.conclusion, "worse": len(score.regressions)}


def _count_indexes(run: Run) -> int:
    return len(run.plan.cases) * len(run.plan.targets) * run.plan.repeats


def _encode_score(run: Run, summary: Summary, name: str) -> Data:
    values: list[float | None] = [None] * _count_indexes(run)
    get_score = create_score_getter(name)
    for index, trial in run.trials_by_index.items():
        values[index] = get_score(trial)
    summaries = [statistics.scores.get(name) for statistics in summary.by_target.values()]
    return {
        "name": name,
        "values": values,
        "targets": [score and encode_score_summary(name, score) for score in summaries],
    }


def _encode_classification(run: Run, summary: Summary, name: str) -> Data:
    """A label is encoded as its index in `labels`, whose last item, `None`, is no prediction."""
    labels = [*summary.overall.classifications[name].by_class, None]
    label_indexes = {label: index for index, label in enumerate(labels)}
    pairs: list[tuple[int, int] | None] = [None] * _count_indexes(run)
    for index in run.plan.iterate_indexes():
        measures, trial = (
            run.plan.get_coordinates(index)[0].measures,
            run.trials_by_index.get(index),
        )
        expected = next((m.expected_label for m in measures if m.name == name), None)
        if expected is not None and (trial is None or trial.status is not Status.SKIPPED):
            predicted = None if trial is None else get_predicted_label(trial, name)
            pairs[index] = label_indexes[expected], label_indexes[predicted]
    summaries = [statistics.classifications.get(name) for statistics in summary.by_target.values()]
    return {
        "name": name,
        "labels": labels,
        "pairs": pairs,
        "targets": [each and _encode_class_figures(each, label_indexes) for each in summaries],
    }


def _encode_class_figures(
    summary: ClassificationSummary, label_indexes: dict[str | None, int]
) -> Data:
    return {
        "accuracy": summary.accuracy_interval._asdict(),
        "macro_f1": summary.macro_f1,
        "weighted_f1": summary.weighted_f1,
        "missing_count": summary.missing_count,
        "classes": [
            {"index": label_indexes[label], **attrs.asdict(figures)}
            for label, figures in summary.by_class.items()
        ],
        "cells": [
            (label_indexes[expected], label_indexes[predicted], count)
            for expected, predicted, count in summary.list_cells()
        ],
    }
