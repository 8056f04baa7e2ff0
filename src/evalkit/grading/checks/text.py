"""Checks on the text of replies.

A check that requires a text reads the final reply. Negated, it forbids the text, and reads every
graded reply and its interim text.
"""

import re
from collections.abc import Callable
from functools import lru_cache

lazy from rapidfuzz.distance import Indel

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit._utils.validation import require_count, require_fraction, require_text, require_type
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence
from evalkit.core.outcomes import Outcome
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    build_check_name,
    cite_evidence,
    create_failure,
    create_pass,
    create_undecided,
    decide_count,
    list_response_indexes,
    quote_text,
)
from evalkit.grading.mutations import (
    append_text,
    set_fields,
)
from evalkit.grading.text.normalization import count_words, normalize_text
from evalkit.grading.text.phrases import Occurrence, Phrase

# Decides on one text, given why that text is partial, or `None` if it is complete.
type _TextSearch = Callable[[str, str | None], CheckEvaluation]

# No real reply reaches a higher limit, so such a check is reported as unable to fail.
_MAX_MUTATION_WORDS = 1_000_000

_LITERAL_SYNTAX = re.compile(r"\\[^AZz]|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_END_ASSERTION = re.compile(r"\$|\\[Zz]|\(\?![^)]*[*+]")
_ASSERTION = re.compile(r"[$^]|\\[AZz]|\(\?<?!")


_EXACT_FINAL_TEXT = CheckType(
    "exact_final_text",
    failing=lambda _: append_text("and more"),
    passing=lambda params: set_fields(text=params["text"]),
    may_require_blank=True,
    citation="final",
)


def exact_final_text(text: str, *, name: str | None = None) -> Check[Evidence]:
    """Require that the final reply equals a text, character for character.

    Args:
        text: The expected text. It is not normalized.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `text` is not a string.
    """
    require_type("text", text, str)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        if gap := evidence.final.find_gap(EvidenceKind.TEXT):
            return create_undecided(gap)
        if evidence.final.text == text:
            return create_pass("the text is the same")
        return create_failure(f"expected {quote_text(text)}, saw {quote_text(evidence.final.text)}")

    return Check(
        build_check_name(name, "exact_final_text", text),
        _EXACT_FINAL_TEXT,
        {"text": text},
        evaluate,
    )


_AT_MOST_WORDS = CheckType(
    "at_most_words",
    failing=lambda params: append_text("a " * (min(params["limit"], _MAX_MUTATION_WORDS) + 1)),
    fails_on_one_reply=True,
)


def at_most_words(limit: int, *, name: str | None = None) -> Check[Evidence]:
    """Limit the word count of each graded response.

    Args:
        limit: The maximum word count. Markup, list markers and symbols are not words.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `limit` is not a positive integer.
    """
    require_count("limit", limit)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        minimum = maximum = 0
        gap = None
        long_indexes = []
        for index, reply in zip(list_response_indexes(evidence), evidence.responses, strict=True):
            lower_bound, upper_bound = count_words(reply.text)
            if upper_bound > limit:
                long_indexes.append(index)
            minimum, maximum = max(minimum, lower_bound), max(maximum, upper_bound)
            gap = gap or reply.find_gap(EvidenceKind.TEXT)
        return cite_evidence(_decide_length(minimum, maximum, limit, gap), long_indexes)

    return Check(
        build_check_name(name, "at_most_words", limit), _AT_MOST_WORDS, {"limit": limit}, evaluate
    )


@lru_cache(maxsize=1024)
def _decide_length(minimum: int, maximum: int, limit: int, gap: str | None) -> CheckEvaluation:
    is_exact = minimum == maximum
    estimate = f"{minimum:,} to {maximum:,} words"
    if maximum > limit and not is_exact:
        gap = gap or f"the reply has {estimate}: its script has no spaces between words"
    return decide_count(
        minimum,
        maximum=limit,
        gap=gap,
        describe_pass=lambda: format_count(minimum, "word") if is_exact else estimate,
        describe_failure=lambda: (
            f"expected at most {format_count(limit, 'word')}, "
            f"saw {'' if is_exact else 'at least '}{minimum:,}"
        ),
    )


_CONTAINS = CheckType(
    "contains",
    failing=lambda _: set_fields(text=""),
    passing=lambda params: append_text(params["text"]),
    citation="final",
)


def contains(
    text: str,
    *,
    case_sensitive: bool = False,
    whole_word: bool | None = None,
    name: str | None = None,
) -> Check[Evidence]:
    """Require that the final reply contains a text, in any formatting. Numbers match in full.

    Args:
        text: The expected text. A single space matches any whitespace.
        case_sensitive: Whether letter case must match.
        whole_word: The outcome if `text` occurs only inside a longer word: failed if `True`, passed
            if `False`, and undecided if `None`.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `text` is blank, or `whole_word` is neither a bool nor `None`.
    """
    phrase = Phrase(require_text("The text for contains", text), case_sensitive)
    params: dict[str, object] = {"text": text, "case_sensitive": case_sensitive}
    if whole_word is not None:  # Released lock files have fingerprints without this key.
        params["whole_word"] = require_type("whole_word", whole_word, bool)
    pass_evaluation = create_pass(f"found {quote_text(text)}")

    def search_text(reply_text: str, gap: str | None) -> CheckEvaluation:
        occurrence = phrase.find(reply_text, gap is not None)
        if occurrence is Occurrence.WHOLE:
            return pass_evaluation
        if occurrence is Occurrence.IN_WORD and whole_word is False:
            return pass_evaluation
        if occurrence is Occurrence.IN_WORD and whole_word is None:
            return create_undecided(
                f"{quote_text(text)} is only part of a longer word in {quote_text(reply_text)}. "
                "Pass whole_word=True to reject such a match, or whole_word=False to accept it"
            )
        note = " (only as part of another number)" if occurrence is Occurrence.IN_NUMBER else ""
        return create_failure(
            f"expected {quote_text(text)} in the reply, saw {quote_text(reply_text)}{note}"
        )

    name = build_check_name(
        name, "contains", text, case_sensitive=case_sensitive or None, whole_word=whole_word
    )
    return _create_check(name, _CONTAINS, params, search_text)


_MATCHES = CheckType("matches", citation="final")


def matches(pattern: str | re.Pattern[str], *, name: str | None = None) -> Check[Evidence]:
    """Require that a regular expression matches somewhere in the final reply.

    Args:
        pattern: It is searched for in the raw text, and then in the normalized text. One with an
            anchor or a negative lookaround describes a format, so it must match the raw text.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `pattern` is not a regular expression.
    """
    source = require_text("pattern", getattr(pattern, "pattern", pattern))
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"{source!r} is not a regular expression: {error}.") from None
    syntax = _LITERAL_SYNTAX.sub("x", source)
    describes_format, reads_to_end = _ASSERTION.search(syntax), _END_ASSERTION.search(syntax)

    def search_text(
        text: str, gap: str | None, normalizes: bool = not describes_format
    ) -> CheckEvaluation:
        match = compiled.search(text)
        if not match and normalizes and (normalized := normalize_text(text)) != text:
            match = compiled.search(normalized)
        if not match:
            return create_failure(f"expected a match for {source!r}, saw {quote_text(text)}")
        if gap and (reads_to_end or not compiled.search(f"{match.string}0")):
            return create_undecided(gap)  # The missing text could undo the match.
        return create_pass(f"found {quote_text(match[0])}")

    return _create_check(
        build_check_name(name, "matches", pattern),
        _MATCHES,
        {"pattern": compiled},
        search_text,
        search_negated=lambda text, gap: search_text(text, gap, normalizes=True),
    )


_SIMILAR_TO = CheckType(
    "similar_to",
    failing=lambda _: set_fields(text=""),
    passing=lambda params: set_fields(text=params["text"]),
    citation="final",
)


def similar_to(text: str, *, threshold: float = 0.8, name: str | None = None) -> Check[Evidence]:
    """Require that the final reply is similar to a text, by characters and not by meaning.

    Args:
        text: The reference text. Letter case, spacing and formatting are ignored.
        threshold: The minimum similarity: the fraction of characters that the two texts have in
            common, in order.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `text` is blank, or `threshold` is not between 0 and 1.
    """
    expected = _fold_text(require_text("The text for similar_to", text))
    require_fraction("threshold", threshold)

    def search_text(reply_text: str, gap: str | None) -> CheckEvaluation:
        if gap:
            return create_undecided(gap)
        score = Indel.normalized_similarity(expected, _fold_text(reply_text))
        if score >= threshold:
            return create_pass(f"similarity {score:.2f}")
        return create_failure(
            f"expected a similarity of {threshold:g} to {quote_text(text)}, "
            f"saw {score:.2f} in {quote_text(reply_text)}"
        )

    name = build_check_name(name, "similar_to", text, threshold=threshold)
    return _create_check(name, _SIMILAR_TO, {"text": text, "threshold": threshold}, search_text)


def _fold_text(text: str) -> str:
    return " ".join(normalize_text(text).casefold().split())


def _create_check(
    name: str,
    check_type: CheckType,
    params: dict[str, object],
    search_text: _TextSearch,
    search_negated: _TextSearch | None = None,
) -> Check[Evidence]:
    """Create a check that searches the final reply or, under a negation, all graded text."""

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        final = evidence.final
        gap = final.find_gap(EvidenceKind.TEXT)
        evaluation = search_text(final.text, gap)
        return _combine_searches([evaluation], gap) if gap else evaluation

    def evaluate_negated(evidence: Evidence) -> CheckEvaluation:
        texts = [
            (index, text)
            for index, entry in zip(evidence.positions, evidence.entries, strict=True)
            for text in (*entry.reply.interim, entry.reply.text)
            if text
        ]
        results = {
            text: (search_negated or search_text)(text, None)
            for text in dict.fromkeys([evidence.final.text, *(text for _, text in texts)])
        }
        evaluation = _combine_searches([*results.values()], evidence.find_search_gap())
        indexes = [index for index, text in texts if results[text].outcome is evaluation.outcome]
        return cite_evidence(evaluation, indexes or evidence.positions)

    return Check(name, check_type, params, evaluate, run_negated=evaluate_negated)


def _combine_searches(results: list[CheckEvaluation], gap: str | None) -> CheckEvaluation:
    """Decide whether the text occurs at least once, given the result for each text searched."""
    occurrences = [
        evaluation.detail for evaluation in results if evaluation.outcome is Outcome.PASSED
    ]
    return decide_count(
        len(occurrences),
        minimum=1,
        uncertain=[
            evaluation.detail for evaluation in results if evaluation.outcome is Outcome.UNDECIDED
        ],
        gap=gap,
        describe_pass=lambda: occurrences[0],
        describe_failure=lambda: results[0].detail,
    )
