"""Searching for a phrase with regard to the boundaries of words and numbers."""

import re
import unicodedata
from enum import IntEnum

from evalkit._utils.patterns import compile_lazily
from evalkit.grading.text.cache import cache_by_text
from evalkit.grading.text.normalization import (
    UNSPACED_SCRIPTS,
    normalize_characters,
    normalize_text,
)


class Occurrence(IntEnum):
    """How a phrase occurs in a text, from worst to best."""

    ABSENT = 0
    IN_NUMBER = 1
    IN_WORD = 2
    TRUNCATED_NUMBER = 3
    WHOLE = 4


_CURRENCY = "[$\u00a2-\u00a5\u20a0-\u20c0]"
_CJK_NUMERALS = "\u3007零一二三四五六七八九十百千万萬億亿"
_DIGIT = compile_lazily(rf"[\d{_CJK_NUMERALS}]")
_NUMBER = compile_lazily(
    # A hyphen after a word or a number, as in A-100 and 10-12, is not a sign.
    rf"(?:(?<![^\W_{UNSPACED_SCRIPTS}])(?<![-%)])-{_CURRENCY}?)?"
    r"(?:(?<![\w.])\.)?\d++(?:[.,'_]\d++)*+"
    r"(?:(?:[eE]|\^\{?|\*\*)[-+]?\d++| [1-7]/[2-8](?![\d/]))?+"
    rf"[{_CJK_NUMERALS}]*+|[{_CJK_NUMERALS}]++"
)
_GROUPED_DIGITS = compile_lazily(r"-?\D?\d{1,3}(?:,\d{2,3})*,\d{3}(?:\.\d+)?")
_ZERO_FRACTION = compile_lazily(r"[.,]00?\Z")
# Digits that may be one number or several: 1/2, 12:30 and 1 130.
_COMPOUND_NUMBER = compile_lazily(
    r"(?<![\d/])\d++/\d++(?![\d/])|(?<!\d)\d{1,2}:(?!00)\d\d(?!\d)|(?<!\d)\d{1,3}(?: \d{3}(?!\d))++"
)
_CHARACTER_REFERENCE = compile_lazily(r"&#\w++")
_UNIT = compile_lazily(
    r"(?:st|nd|rd|th|[ap]m|h|hrs?|mins?|m?s|[kcm]m|[km]?g|m?l|lbs?|oz|ft|[kmgt]b|px|eur|usd|gbp)\b",
    re.IGNORECASE,
)
_NEGATING_PREFIX = compile_lazily(r"(?<=\bnon-)|(?<=\bun-)", re.IGNORECASE)
_NEGATING_SUFFIX = compile_lazily(r"'t\b", re.IGNORECASE)
_NUMBER_TAIL = compile_lazily(r"[.,]?\Z")
_UNSPACED = compile_lazily(f"[{UNSPACED_SCRIPTS}]")
_SEPARATORS = frozenset(("", *" \n.,:;!?"))


class Phrase:
    """A text to search for.

    Args:
        text: The phrase. Markup in it is required, and one space matches any whitespace.
        case_sensitive: Whether letter case must match.
    """

    __slots__ = ("_case_sensitive", "_has_digit", "_is_literal", "_text")

    def __init__(self, text: str, case_sensitive: bool) -> None:
        self._case_sensitive = case_sensitive
        normalized = normalize_characters(text)
        # In a phrase such as an em dash, the exact character is what is asked for.
        self._is_literal = not any(map(str.isalnum, normalized))
        self._text = self._fold_case(text if self._is_literal else normalized)
        self._has_digit = _DIGIT.search(normalized) is not None

    def find(self, text: str, is_truncated: bool = False) -> Occurrence:
        """Return the best occurrence. If `is_truncated`, a final number may have more digits."""
        if self._is_literal and self._text in self._fold_case(text):
            return Occurrence.WHOLE
        normalized = normalize_text(text)
        if not self._has_digit:  # Fast path: the first occurrence is between two separators.
            before, found, after = self._fold_case(normalized).partition(self._text)
            if found and before[-1:] in _SEPARATORS and after[:1] in _SEPARATORS:
                return Occurrence.WHOLE
        occurrence = _find_phrase(normalized, self, is_truncated)
        if occurrence or normalized is text:
            return occurrence
        # The phrase may be markup itself, or inside it, as the URL of a link is.
        return _find_phrase(normalize_characters(text), self, is_truncated)

    def _fold_case(self, text: str) -> str:
        return text if self._case_sensitive else text.casefold()

    def find_in_normalized(self, text: str, is_truncated: bool) -> Occurrence:
        """Like `find`, without normalizing `text`."""
        text = self._fold_case(text)
        occurrence = self._find_best(text, is_truncated)
        if occurrence is Occurrence.WHOLE or " " not in self._text:
            return occurrence
        collapsed = " ".join(f".{text}.".split())[1:-1]  # The periods keep a space at either end.
        return max(occurrence, self._find_best(collapsed, is_truncated))

    def _find_best(self, text: str, is_truncated: bool) -> Occurrence:
        best = Occurrence.ABSENT
        start = text.find(self._text)
        in_numbers = _index_numbers(text) if start >= 0 and self._has_digit else None
        while start >= 0:
            end = start + len(self._text)
            occurrence = Occurrence.IN_WORD if _splits_word(text, start, end) else Occurrence.WHOLE
            if in_numbers is not None:
                occurrence = min(occurrence, self._classify_number(text, start, end, in_numbers))
                if is_truncated and text[end - 1].isdecimal() and _NUMBER_TAIL.match(text, end):
                    occurrence = min(occurrence, Occurrence.TRUNCATED_NUMBER)
            if occurrence is Occurrence.WHOLE:
                return occurrence
            best = max(best, occurrence)
            start = text.find(self._text, start + 1)
        return best

    def _classify_number(
        self, text: str, start: int, end: int, in_numbers: dict[int, Occurrence]
    ) -> Occurrence:
        occurrence = min(in_numbers.get(index, Occurrence.WHOLE) for index in (start, end))
        has_sign = self._text.startswith("-") and self._text[1:2].isdecimal()
        if has_sign and text[start - 1 : start].isdecimal():  # -12 in the range 10-12.
            return Occurrence.IN_NUMBER
        return occurrence


@cache_by_text
def _find_phrase(text: str, phrase: Phrase, is_truncated: bool) -> Occurrence:
    return phrase.find_in_normalized(text, is_truncated)


def _index_numbers(text: str) -> dict[int, Occurrence]:
    """Map each index inside a number to the occurrence of a phrase that starts or ends there."""
    indexes: dict[int, Occurrence] = {}
    for pattern, occurrence in (
        (_COMPOUND_NUMBER, Occurrence.IN_WORD),
        (_CHARACTER_REFERENCE, Occurrence.IN_NUMBER),
    ):
        for match in pattern.finditer(text):
            indexes |= dict.fromkeys(range(match.start() + 1, match.end()), occurrence)
    for number in _NUMBER.finditer(text):
        start, end = number.span()
        inside = dict.fromkeys(range(start + 1, end), Occurrence.IN_NUMBER)
        if _is_number_list(number):
            for index in range(start, end):
                if text[index] == ",":
                    del inside[index], inside[index + 1]
        elif zeros := _ZERO_FRACTION.search(number[0]):
            inside.pop(start + zeros.start(), None)  # 30.00 is 30.
        elif end - start > 3 and text[end - 3] == "." and text[end - 1] == "0":
            inside[end - 1] = Occurrence.IN_WORD  # 9.50 is 9.5, but version 3.10 is not 3.1.
        indexes |= inside
    return indexes


def _is_number_list(number: re.Match[str]) -> bool:
    """Return whether the commas in `number` separate items, as in 1,2,3 and [1,2]."""
    is_bracketed = number.string[number.start() - 1 : number.start()] == "["
    return number[0].count(",") > (not is_bracketed) and not _GROUPED_DIGITS.fullmatch(number[0])


def _splits_word(text: str, start: int, end: int) -> bool:
    first, last = text[start], text[end - 1]
    before, after = text[start - 1 : start], text[end : end + 1]
    if before != " " and (
        _continues_word(first, before) or (first.isalpha() and _NEGATING_PREFIX.match(text, start))
    ):
        return True
    if after == "'":
        return _NEGATING_SUFFIX.match(text, end) is not None
    return _continues_word(last, after) and not (last.isdecimal() and _UNIT.match(text, end))


def _continues_word(edge: str, neighbor: str) -> bool:
    """Return whether `neighbor` extends the word at whose `edge` it is. A digit does not."""
    if neighbor < "A" or not _is_letter(neighbor) or not (edge.isdecimal() or _is_letter(edge)):
        return False
    return edge != "_" and not _UNSPACED.search(edge + neighbor)


def _is_letter(character: str) -> bool:
    return character == "_" or unicodedata.category(character)[0] in "LM"
