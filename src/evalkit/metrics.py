"""Metrics on plain values, for use in `measures_score`.

The retrieval metrics have the definitions of trec_eval. A *ranking* lists the retrieved ids, best
first. *Relevance* is a set of the relevant ids, or a mapping from id to grade in which a grade
above 0 is relevant. A repeated id keeps its rank, and is relevant only at its first occurrence. A
query with no relevant id scores 0.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Set
from itertools import islice
from typing import SupportsFloat

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_count, require_type
from evalkit.grading.text.normalization import IDEOGRAPHS

__all__ = [
    "compute_average_precision",
    "compute_ndcg",
    "compute_precision",
    "compute_recall",
    "compute_reciprocal_rank",
    "compute_token_f1",
]

type Relevance[Id] = Collection[Id] | Mapping[Id, float]

_ARTICLES = frozenset({"a", "an", "the"})
_TOKEN = re.compile(rf"[{IDEOGRAPHS}]|[^\s{IDEOGRAPHS}]+")


def compute_recall[Id: Hashable](
    ranking: Iterable[Id], relevance: Relevance[Id], *, k: int | None = None
) -> float:
    """Return the fraction of the relevant ids that were retrieved (trec_eval's `recall_k`).

    Args:
        ranking: The retrieved ids, best first.
        relevance: The relevant ids, or a mapping from id to grade.
        k: The number of ranks to read. By default, all.

    Raises:
        ConfigError: If an argument is invalid.
    """
    gains, grades = _compute_gains(ranking, relevance, k)
    return sum(map(bool, gains)) / len(grades) if grades else 0.0


def compute_precision[Id: Hashable](
    ranking: Iterable[Id], relevance: Relevance[Id], *, k: int | None = None
) -> float:
    """Return the fraction of the ranks that have a relevant id (trec_eval's `P_k`).

    Args:
        ranking: The retrieved ids, best first.
        relevance: The relevant ids, or a mapping from id to grade.
        k: The number of ranks to read, and the divisor even if `ranking` is shorter. By default,
            the length of `ranking`.

    Raises:
        ConfigError: If an argument is invalid.
    """
    gains, _ = _compute_gains(ranking, relevance, k)
    return sum(map(bool, gains)) / (k or len(gains) or 1)


def compute_reciprocal_rank[Id: Hashable](
    ranking: Iterable[Id], relevance: Relevance[Id], *, k: int | None = None
) -> float:
    """Return 1 over the rank of the first relevant id, or 0. Its mean is the MRR.

    Args:
        ranking: The retrieved ids, best first.
        relevance: The relevant ids, or a mapping from id to grade.
        k: The number of ranks to read. By default, all.

    Raises:
        ConfigError: If an argument is invalid.
    """
    gains, _ = _compute_gains(ranking, relevance, k)
    return next((1 / rank for rank, gain in enumerate(gains, 1) if gain), 0.0)


def compute_average_precision[Id: Hashable](
    ranking: Iterable[Id], relevance: Relevance[Id], *, k: int | None = None
) -> float:
    """Return the mean precision at the ranks of the relevant ids. Its mean is the MAP.

    A relevant id that is not in the first `k` ranks counts as 0 (trec_eval's `map_cut_k`).

    Args:
        ranking: The retrieved ids, best first.
        relevance: The relevant ids, or a mapping from id to grade.
        k: The number of ranks to read. By default, all.

    Raises:
        ConfigError: If an argument is invalid.
    """
    gains, grades = _compute_gains(ranking, relevance, k)
    ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
    return sum(count / rank for count, rank in enumerate(ranks, 1)) / (len(grades) or 1)


def compute_ndcg[Id: Hashable](
    ranking: Iterable[Id], relevance: Relevance[Id], *, k: int | None = None
) -> float:
    """Return the normalized discounted cumulative gain (trec_eval's `ndcg_cut_k`).

    The gain is the grade itself, and the discount is `log2(rank + 1)`.

    Args:
        ranking: The retrieved ids, best first.
        relevance: The relevant ids, each of grade 1, or a mapping from id to grade.
        k: The number of ranks to read, in `ranking` and in the ideal ranking. By default, all.

    Raises:
        ConfigError: If an argument is invalid.
    """
    gains, grades = _compute_gains(ranking, relevance, k)
    if not grades:
        return 0.0
    return _compute_dcg(gains) / _compute_dcg(sorted(grades, reverse=True)[:k])


def _compute_dcg(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1) if gain)


def _compute_gains[Id](
    ranking: Iterable[Id], relevance: Relevance[Id], k: int | None
) -> tuple[list[float], list[float]]:
    """Return the gain at each of the first `k` ranks, and the grade of each relevant id."""
    if k is not None:
        require_count("k", k)
    if isinstance(ranking, (str, bytes, Set, Mapping)) or not isinstance(ranking, Iterable):
        raise ConfigError(
            f"ranking must be a list of ids, best first, not {format_short_repr(ranking)}."
        )
    unseen_grades = _parse_relevance(relevance)
    grades = list(unseen_grades.values())
    return [unseen_grades.pop(id, 0.0) for id in islice(ranking, k)], grades


def _parse_relevance[Id](relevance: Relevance[Id]) -> dict[Id, float]:
    if isinstance(relevance, (str, bytes)) or not isinstance(relevance, Iterable):
        raise ConfigError(
            "relevance must be a set of ids or a mapping from id to grade, "
            f"not {format_short_repr(relevance)}."
        )
    if not isinstance(relevance, Mapping):
        return dict.fromkeys(relevance, 1.0)
    for id, grade in relevance.items():
        if not isinstance(grade, SupportsFloat) or not math.isfinite(grade):
            raise ConfigError(
                f"relevance[{id!r}] must be a finite number, not {format_short_repr(grade)}."
            )
    return {id: float(grade) for id, grade in relevance.items() if grade > 0}


def compute_token_f1(text: str, reference: str) -> float:
    """Return the F1 score of the words that `text` shares with `reference`, as in SQuAD.

    Letter case, punctuation and English articles are ignored, and each Chinese or Japanese
    character is a word. Two texts without words score 1.

    Args:
        text: The agent's answer.
        reference: The reference answer.

    Raises:
        ConfigError: If an argument is not a string.
    """
    tokens = _count_tokens(require_type("text", text, str))
    reference_tokens = _count_tokens(require_type("reference", reference, str))
    total = tokens.total() + reference_tokens.total()
    return 2 * (tokens & reference_tokens).total() / total if total else 1.0


def _count_tokens(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    # SQuAD also removes the ASCII symbols, such as "$".
    punctuation = {
        ord(character): None
        for character in set(text)
        if unicodedata.category(character).startswith(("P", "S") if character.isascii() else "P")
    }
    tokens = _TOKEN.findall(text.translate(punctuation))
    return Counter(token for token in tokens if token not in _ARTICLES)
