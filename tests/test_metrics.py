"""The metrics have trec_eval's and SQuAD's definitions."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.metrics import (
    compute_average_precision,
    compute_ndcg,
    compute_precision,
    compute_recall,
    compute_reciprocal_rank,
    compute_token_f1,
)

RANKING_METRICS = [
    compute_recall,
    compute_precision,
    compute_reciprocal_rank,
    compute_average_precision,
    compute_ndcg,
]
GRADES = {"a": 3, "b": 1, "c": 2, "x": 0, "y": -1}


@pytest.mark.parametrize(
    ("metric", "k", "expected"),
    [
        (compute_recall, None, 2 / 3),
        (compute_recall, 2, 1 / 3),
        (compute_precision, None, 2 / 4),
        (compute_precision, 10, 2 / 10),
        (compute_reciprocal_rank, None, 1 / 2),
        (compute_reciprocal_rank, 1, 0),
        (compute_average_precision, None, (1 / 2 + 2 / 4) / 3),
        (compute_average_precision, 2, (1 / 2) / 3),
        (compute_ndcg, None, (1 / math.log2(3) + 3 / math.log2(5)) / (3.5 + 2 / math.log2(3))),
        (compute_ndcg, 2, (1 / math.log2(3)) / (3 + 2 / math.log2(3))),
    ],
)
def test_a_worked_example(metric, k, expected):
    assert metric(["x", "b", "y", "a"], GRADES, k=k) == pytest.approx(expected)


@pytest.mark.parametrize("metric", RANKING_METRICS)
def test_an_empty_ranking_or_relevance_scores_zero(metric):
    assert metric([], {"a"}) == metric(["a"], set()) == metric(["a"], {"a": 0}) == 0


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.sampled_from("abcxyz")), st.none() | st.integers(1, 8))
def test_a_repeated_id_counts_as_an_irrelevant_one(ranking, k):
    distinct = [index if id in ranking[:index] else id for index, id in enumerate(ranking)]
    for metric in RANKING_METRICS:
        assert 0 <= metric(ranking, GRADES, k=k) == metric(distinct, GRADES, k=k) <= 1


@pytest.mark.parametrize(
    ("ranking", "relevance", "k", "message"),
    [
        ("abc", {"a"}, None, "ranking must be a list"),
        ({"a", "b"}, {"a"}, None, "ranking must be a list"),
        (["a"], "a", None, "relevance must be a set"),
        (["a"], {"a": "2"}, None, r"relevance\['a'\] must be a finite number"),
        (["a"], {"a"}, 0, "k must be a whole number"),
    ],
)
def test_invalid_arguments(ranking, relevance, k, message):
    with pytest.raises(ek.ConfigError, match=message):
        compute_ndcg(ranking, relevance, k=k)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("tower tower tower", "Eiffel Tower", 2 / 5),
        ("$4,500", "4500", 1),
        ("\u5317\u4eac\u5e02", "\u5317\u4eac", 4 / 5),
        ("", "Paris", 0),
        ("", "", 1),
    ],
)
def test_token_f1(text, reference, expected):
    assert compute_token_f1(text, reference) == pytest.approx(expected)
