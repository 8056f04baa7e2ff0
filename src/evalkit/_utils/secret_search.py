"""Finding a known value in text: complete or in part, as it is or escaped."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple
lazy from urllib.parse import unquote

from evalkit._utils.patterns import compile_lazily

# A part of a secret is a fragment from this length on, or from half of a shorter secret.
_FRAGMENT_LENGTH = 12
_MIN_RANDOM_FRAGMENT_LENGTH = 8
_MIN_TRUNCATED_FRAGMENT_LENGTH = 5
# A value of this length is still the secret after a change of case.
_CASE_INSENSITIVE_LENGTH = 16
# A URL in a repr in JSON has three layers of escapes, and storing it adds one.
_MAX_ESCAPE_LAYERS = 4
_KEYWORD_LENGTH = 6

# How `truncate_text`, `reprlib` and pydantic mark truncation.
_TRUNCATION_MARKS = (" [...] ", "...", "\u2026")
_DELIMITERS = ' \n"'
_TOKEN_MASK = bytes(ord(" " if chr(byte) in _DELIMITERS else "x") for byte in range(256))
_ALPHANUMERIC = compile_lazily(r"[A-Za-z0-9]+")
_WORD = compile_lazily(r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})\d{0,4}|\d{1,11}")
_BYTE = "%[89ABab][0-9A-Fa-f]"
_ESCAPE = compile_lazily(
    rf"%[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:{_BYTE}){{1,3}}"
    r"|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9A-Fa-f]{4}|\\x[0-9a-f]{2}"
    r"|\\[bfnrt!-/:-@\[-`{-~]|&(?:#\d{1,5}|#x[0-9A-Fa-f]{1,4}|amp|lt|gt|quot|apos);"
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}


class Occurrence(NamedTuple):
    """`text[start:end]` is the secret `value` or, unless `is_complete`, a fragment of it."""

    start: int
    end: int
    value: str
    is_complete: bool


def is_plain_text(text: str) -> bool:
    """Return whether `text` consists of words and short numbers, unlike a generated key."""
    return all(map(_WORD.fullmatch, _ALPHANUMERIC.findall(text)))


class SecretPattern:
    """The forms of one secret.

    Attributes:
        keywords: Lower-case strings, of which every occurrence contains at least one. They are
            alphanumeric, so escaping does not change them.
        is_long_token: Whether every occurrence is within the result of `extract_long_tokens`.
    """

    def __init__(self, value: str) -> None:
        self.value = value
        forms = {value, *(text for text, _ in _decode_layers(value))}
        if len(value) >= _CASE_INSENSITIVE_LENGTH and not is_plain_text(value):
            forms |= {change(form) for form in forms for change in (str.lower, str.upper)}
        self._forms = sorted(map(_unify_spaces, forms))
        self.keywords = {word for form in self._forms for word in _select_keywords(form.lower())}
        self.is_long_token = all(
            _get_fragment_length(form) == _FRAGMENT_LENGTH and set(form).isdisjoint(_DELIMITERS)
            for form in self._forms
        )

    def find_in(self, text: str) -> Iterator[Occurrence]:
        for form in self._forms:
            for start, end in _find_common_substrings(form, text):
                is_complete = end - start == len(form)
                if is_complete or _is_fragment(text, start, end, len(form)):
                    yield Occurrence(start, end, self.value, is_complete)


def extract_long_tokens(text: str) -> str:
    """Return the parts of `text` between delimiters that are long enough to hold a fragment.

    That is a small part of prose, so searching it for many keywords costs less than one pass each.
    """
    mask = text.encode("ascii", "replace").translate(_TOKEN_MASK) + b" "
    tokens, end = [], 0
    while (start := mask.find(b"x" * _FRAGMENT_LENGTH, end)) >= 0:
        end = mask.find(b" ", start)
        tokens.append(text[start:end])
    return " ".join(tokens)


def find_occurrences(patterns: Sequence[SecretPattern], text: str) -> list[Occurrence]:
    """Return the occurrences in `text`, in order. Those that overlap are merged."""
    occurrences = []
    index_maps: list[_IndexMap] = []
    for layer, index_map in [(text, _IndexMap([], [0])), *_decode_layers(text)]:
        index_maps.insert(0, index_map)
        unified = _unify_spaces(layer)
        for pattern in patterns:
            for start, end, value, is_complete in pattern.find_in(unified):
                for each_map in index_maps:
                    start, end = each_map.translate(start), each_map.translate(end)
                occurrences.append(Occurrence(start, end, value, is_complete))
    merged: list[Occurrence] = []
    for item in sorted(occurrences, key=lambda o: (o.start, -o.end, not o.is_complete)):
        if not merged or item.start >= merged[-1].end:
            merged.append(item)
        elif item.end > merged[-1].end:
            preferred = item if item.is_complete and not merged[-1].is_complete else merged[-1]
            merged[-1] = preferred._replace(start=merged[-1].start, end=item.end)
    return merged


def _unify_spaces(text: str) -> str:
    """Form encoding writes a space as `+`, and its decoders read `+` as a space."""
    return text.replace("+", " ")


def _get_fragment_length(form: str) -> int:
    half = max(len(form) // 2 + 1, _MIN_TRUNCATED_FRAGMENT_LENGTH)
    return min(len(form), half, _FRAGMENT_LENGTH)


def _is_fragment(text: str, start: int, end: int, secret_length: int) -> bool:
    """Plain text that a secret happens to contain, such as `sk-ant-api03-`, is not a fragment."""
    if text.endswith(_TRUNCATION_MARKS, 0, start) or text.startswith(_TRUNCATION_MARKS, end):
        return True
    length = end - start
    if is_plain_text(text[start:end]):
        return length >= _FRAGMENT_LENGTH and 2 * length > secret_length
    return length >= _MIN_RANDOM_FRAGMENT_LENGTH


def _select_keywords(form: str) -> Iterator[str]:
    """Yield a keyword in each window of the fragment length. Windows share one where they can."""
    length, keyword_start = _get_fragment_length(form), -1
    for start in range(len(form) - length + 1):
        if keyword_start < start:
            runs = [run.span() for run in _ALPHANUMERIC.finditer(form, start, start + length)]
            spans = [(max(first, end - _KEYWORD_LENGTH), end) for first, end in reversed(runs)]
            keyword_start, end = max(spans, key=lambda s: s[1] - s[0], default=(start, start))
            yield form[keyword_start:end]


def _find_common_substrings(form: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the span in `text` of each maximal part of `form` that has the fragment length."""
    length = _get_fragment_length(form)
    block_length = (length + 1) // 2  # Every such part contains a complete block.
    ends: dict[int, int] = {}  # By the index in `text` at which `form` would start.
    for offset in range(0, len(form) - block_length + 1, block_length):
        block, index = form[offset : offset + block_length], -1
        while (index := text.find(block, index + 1)) >= 0:
            origin = index - offset
            if index < ends.get(origin, 0):
                continue
            start, end = index, index + block_length
            while start > max(origin, 0) and text[start - 1] == form[start - 1 - origin]:
                start -= 1
            limit = min(len(text), origin + len(form))
            while end < limit and text[end] == form[end - origin]:
                end += 1
            if end - start >= length:
                ends[origin] = end
                yield start, end


class _IndexMap(NamedTuple):
    """From decoded text to its source. `shifts[n]` is what the first `n` escapes removed."""

    escape_indexes: list[int]
    shifts: list[int]

    def translate(self, index: int) -> int:
        return index + self.shifts[bisect_left(self.escape_indexes, index)]


def _decode_layers(text: str) -> Iterator[tuple[str, _IndexMap]]:
    """Yield `text` with one layer of URL, JSON, repr and HTML escapes decoded, then two, ..."""
    for _ in range(_MAX_ESCAPE_LAYERS):
        text, index_map = _decode_layer(text)
        if not index_map.escape_indexes:
            return
        yield text, index_map


def _decode_layer(text: str) -> tuple[str, _IndexMap]:
    indexes, shifts = index_map = _IndexMap([], [0])

    def decode(match: re.Match[str]) -> str:
        indexes.append(match.start() - shifts[-1])
        shifts.append(shifts[-1] + len(match[0]) - 1)
        return _decode_escape(match[0])

    return _ESCAPE.sub(decode, text), index_map


def _decode_escape(escape: str) -> str:
    """Return the one character that `escape` stands for."""
    if escape[0] == "%":
        return unquote(escape)[0]
    if escape[0] == "&":
        name = escape[1:-1]
        return _ENTITIES.get(name) or chr(int(name.lstrip("#x"), 16 if "x" in name else 10))
    if len(escape) == 2:
        return _CONTROLS.get(escape[1], escape[1])
    units = escape.encode().decode("unicode_escape")
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")[0]
