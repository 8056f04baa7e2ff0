"""Splitting a reply into sentences in which each candidate answer is a placeholder character.

The rules that read them are then the same for numbers and for choices, and a choice such as
"not sure" is not read as a hedge.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import attrs

from evalkit.grading.text import answer_cues as cues
from evalkit.grading.text.normalization import normalize_text


class Candidate(NamedTuple):
    """A possible answer in a text.

    Attributes:
        start: The index of its first character.
        end: The index after its last character.
        value: What it denotes, or `None` if it cannot be evaluated, as for `12:30`.
        is_weak: Whether it may be an ordinary word, as in "vitamin C" or "the two of them".
    """

    start: int
    end: int
    value: Hashable
    is_weak: bool = False


type CandidateFinder = Callable[[str], Iterable[Candidate]]

_X = cues.PLACEHOLDER
_BOLD_START, _BOLD_END, _BOX_START, _BOX_END = "\ue001\ue002\ue003\ue004"
_RESERVED = re.compile("[\ue000-\ue004]")

_BOXED = re.compile(r"\\(?:boxed|fbox)\s?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}")
_BOLD = re.compile(r"(?<![*\d])\*\*(?!\s)([^*\n]{1,80}+)(?<!\s)\*\*")
_ANSWER_TAG = re.compile(r"<(?:final[_-]?)?answer>\s*+([^<]*+)</[\w-]++>", re.I)
_DELETED = re.compile(r"~~[^~\n]++~~|<(del|s)>[^<]*+</\1>")
_DIGIT_SPACE = re.compile(r"(?<=\d)(?:,?\\[,!]|[\u2009\u202f])(?=\d{3}(?!\d))")
_LATEX_NOISE = re.compile(r"\\[()\[\]]|\$\$|\\(?:left|right|displaystyle|quad)\b")
_FINAL_HASHES = re.compile(r"^#### *+(?=[^\n]{1,40}\s*+\Z)", re.M)
_CODE_FENCE = re.compile(r"^```\w*+$", re.M)


@attrs.define
class Mention:
    """A candidate at `index` in its sentence."""

    index: int
    value: Hashable
    is_weak: bool
    is_bold: bool
    is_boxed: bool


@attrs.define
class Sentence:
    """A sentence with placeholders. `mentions` omits the candidates that it rules out."""

    text: str
    mentions: list[Mention]

    def select_mentions(self, start: int = 0, end: int | None = None) -> list[Mention]:
        """Return the mentions in a range, without weak ones that only accompany a strong one."""
        mentions = [m for m in self.mentions if start <= m.index < (end or len(self.text))]
        if all(mention.is_weak for mention in mentions):
            return mentions
        listed = {
            mention.index
            for pair in pairwise(mentions)
            if cues.COORDINATED.fullmatch(self.text, pair[0].index + 1, pair[1].index)
            for mention in pair
        }
        return [mention for mention in mentions if not mention.is_weak or mention.index in listed]


def _normalize_reply(text: str) -> str:
    """Normalize `text`, but keep the markup that marks an answer as reserved characters."""
    text = _DELETED.sub("", _RESERVED.sub("", text))
    text = _BOXED.sub(rf"{_BOX_START}\1{_BOX_END}", text)
    text = _ANSWER_TAG.sub(r"\nFinal answer: \1\n", text)
    text = _BOLD.sub(rf"{_BOLD_START}\1{_BOLD_END}", text)
    text = _LATEX_NOISE.sub("", _DIGIT_SPACE.sub(",", _CODE_FENCE.sub("", text)))
    # The normalization would read `\right` and `\times` as escaped whitespace.
    text = re.sub(r"\\(?:times|cdot)\b", "\u00d7", re.sub(r"\\neq?\b", "\u2260", text))
    text = text.replace("\\tfrac", "\\frac").replace("\u2014", " - ")
    return _FINAL_HASHES.sub("Final answer: ", normalize_text(text))


def split_sentences(text: str, find_candidates: CandidateFinder) -> Iterator[Sentence]:
    text = _normalize_reply(text)
    marker_indexes: dict[str, list[int]] = {"bold": [], "box": []}
    for count, marker in enumerate(_RESERVED.finditer(text)):
        kind = "bold" if marker[0] in (_BOLD_START, _BOLD_END) else "box"
        marker_indexes[kind].append(marker.start() - count)
    text = _RESERVED.sub("", text)
    candidates = list(find_candidates(text))
    starts = [0, *(candidate.end for candidate in candidates)]
    ends = [*(candidate.start for candidate in candidates), len(text)]
    masked = _X.join(text[start:end] for start, end in zip(starts, ends, strict=True))
    remaining = iter(candidates)
    for sentence in cues.SENTENCE_END.split(masked):
        mentions, excluded_index = [], None
        for index in (match.start() for match in re.finditer(_X, sentence)):
            start, end, value, is_weak = next(remaining)
            if (
                cues.EXCLUDED_BEFORE.search(sentence, max(0, index - cues.CONTEXT_LENGTH), index)
                or cues.EXCLUDED_AFTER.match(sentence, index + 1)
                or (excluded_index is not None and sentence[excluded_index + 1 : index] == " or ")
            ):
                excluded_index = index
                continue
            # An odd number of markers precedes a character that is between a pair of them.
            is_bold, is_boxed = (
                bisect_left(indexes, (start + end) // 2 + 1) % 2 == 1
                for indexes in marker_indexes.values()
            )
            mentions.append(Mention(index, value, is_weak and not is_boxed, is_bold, is_boxed))
        if re.search(rf"[\w{_X}?]", sentence):
            yield Sentence(sentence.strip("\n"), mentions)
