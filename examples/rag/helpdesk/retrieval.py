"""Okapi BM25 over the help articles."""

import csv
import math
import re
from collections import Counter
from pathlib import Path

K1, B = 1.2, 0.75


def load_articles() -> dict[str, str]:
    with Path(__file__).with_name("articles.csv").open(encoding="utf-8", newline="") as file:
        return {row["id"]: row["text"] for row in csv.DictReader(file)}


def split_terms(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Retriever:
    """Ranks `articles`. Without `use_idf`, a common word weighs as much as a rare one."""

    def __init__(self, articles: dict[str, str], *, use_idf: bool = True) -> None:
        self._term_counts = {id: Counter(split_terms(text)) for id, text in articles.items()}
        all_counts = self._term_counts.values()
        self._mean_length = sum(counts.total() for counts in all_counts) / len(articles)
        frequencies = Counter(term for counts in all_counts for term in counts)
        self._weights = {
            term: math.log(1 + (len(articles) - count + 0.5) / (count + 0.5)) if use_idf else 1
            for term, count in frequencies.items()
        }

    def search(self, query: str, limit: int = 10) -> list[str]:
        """Return the ids of the best articles, best first."""
        terms = split_terms(query)
        return sorted(self._term_counts, key=lambda id: -self._compute_score(id, terms))[:limit]

    def _compute_score(self, id: str, terms: list[str]) -> float:
        counts = self._term_counts[id]
        saturation = K1 * (1 - B + B * counts.total() / self._mean_length)
        return sum(
            self._weights[term] * counts[term] * (K1 + 1) / (counts[term] + saturation)
            for term in terms
            if term in counts
        )
