"""Verifying that a judge's quotation is in the transcript."""

import json
from collections.abc import Iterator

from evalkit._utils.patterns import compile_lazily
from evalkit.grading.judging.transcript import format_json
from evalkit.grading.text.normalization import (
    UNSPACED_SCRIPTS,
    normalize_characters,
    normalize_text,
)

_LETTERS = rf"[^\W_{UNSPACED_SCRIPTS}]++"
# A number keeps its sign and separators, and a contraction its negation: -2.5, can't.
_WORD = compile_lazily(
    rf"[{UNSPACED_SCRIPTS}]|(?:(?<!\w)-(?=\d))?{_LETTERS}(?:(?:'|(?<=\d)[.,](?=\d)){_LETTERS})*+"
)
# Where a judge may leave text out, such as a sentence or the line numbers of a diff.
_PART_SEPARATOR = compile_lazily(r"\.{3,}|[.!?]\s|[\n\u3002]")
_JSON_ESCAPE = compile_lazily(r'(?:\\u[0-9a-f]{4})++|\\["\\bfnrt]')
# The keys that the transcript puts between a tool's name, its arguments and its result.
_CALL_KEYS = compile_lazily(
    r'"(?:tool|arguments)": |"status": "(?:executed|pending|denied|failed)"(?:, "result": )?'
)


def contains_quotation(transcript: str, quotation: object) -> bool:
    """Return whether the words of `quotation`, a text or a list of texts, are in `transcript`.

    Letter case, spacing, punctuation and markup are ignored, since judges do not copy them
    reliably, so a tool call may be written as `refund(id=7)`. Sentences, lines and the parts
    around an ellipsis need only occur in order. An empty quotation is always contained.
    """
    lines = quotation if isinstance(quotation, list) else [quotation]
    if not (text := "\n".join(map(str, lines)).strip()):
        return True
    forms = [
        parts
        for form in {normalize_characters(text), normalize_text(text)}
        if (parts := list(filter(None, map(_join_words, _PART_SEPARATOR.split(form)))))
    ]
    if not forms:  # Only symbols, such as an emoji.
        return format_json(text)[1:-1] in transcript
    return any(
        _contains_in_order(sequence, parts)
        for sequence in _iterate_word_sequences(transcript)
        for parts in forms
    )


def _iterate_word_sequences(transcript: str) -> Iterator[str]:
    """Yield the words of each form of `transcript`, with the most commonly quoted form first."""
    for text in (transcript, _CALL_KEYS.sub("", transcript)):
        decoded = _JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text)
        yield _join_words(normalize_characters(decoded))
        yield _join_words(normalize_text(decoded))


def _join_words(text: str) -> str:
    """Return the case-folded words of `text`, with a space on both sides of each."""
    words = _WORD.findall(text.casefold())
    return f" {' '.join(words)} " if words else ""


def _contains_in_order(sequence: str, parts: list[str]) -> bool:
    start = 0
    for part in parts:
        if (index := sequence.find(part, start)) < 0:
            return False
        start = index + len(part) - 1
    return True
