"""Finding the numbers and the choices that a normalized text mentions."""

import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import attrs

from evalkit._utils.records import frozen
from evalkit.grading.text.mentions import Candidate
from evalkit.grading.text.normalization import UNSPACED_SCRIPTS, normalize_text

_SMALL_NUMBERS = {
    word: value
    for value, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "  # noqa: SIM905
        "fifteen sixteen seventeen eighteen nineteen".split()
    )
} | {
    "twenty": 20,
    "thirty": 30,
    "forty": 40,
    "fifty": 50,
    "sixty": 60,
    "seventy": 70,
    "eighty": 80,
    "ninety": 90,
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_SCALE = "|".join(_SCALES)
_SMALL_NUMBER = "|".join(sorted(_SMALL_NUMBERS, key=len, reverse=True))
_CURRENCY = "[$\u00a2-\u00a5\u20a0-\u20c0]"
_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPTS}]"

_NUMBER = re.compile(
    # A list's marker or a step's number is no candidate.
    r"(?P<ordinal>^[ \t#]*+\d{1,2}[.)](?= ++\S)(?=[^\n]*+\n)|\bstep \d++|\[\d{1,2}\](?<=\w\[\d\]))"
    rf"|(?P<function>\\sqrt\{{|\u221a ?|\bsqrt\(|\u00b1 ?|\\pm ?|\+/- ?"
    r"|\\d?frac\{(?!-?\d++\}\{\d++\})|\}\{|\b(?:log|ln|sin|cos|tan|exp)[ ({]|\b[b-z] ?[+*/] ?)?"
    rf"(?P<sign>(?<![\w)%])(?<![\d)%] )-|\bnegative |(?<![\d] )\bminus )?"
    rf"(?:{_CURRENCY}(?P<inner_sign>-)?)?"
    r"(?:(?P<whole>\d{1,9} ?(?=\\d?frac)|\d{1,9} (?=\d++/\d))?"
    r"(?:\\d?frac\{(?P<top>-?\d{1,30})\}\{(?P<bottom>\d{1,30})\}"
    r"|(?<![\d./])(?P<numerator>\d{1,30})/(?P<denominator>\d{1,30})(?![./]?\d))"
    rf"|(?<![A-Za-z_\d^])(?<!\^\{{)(?P<digits>\d++(?:[.,:/']\d++)*+|(?<![\w.])\.\d++)"
    r"(?:e(?P<exponent>[-+]?\d{1,3})\b| ?[x*\u00d7] ?10\^[{(]?(?P<power>-?\d{1,3})\b[})]?)?)"
    rf"(?: (?P<scale>{_SCALE})\b)?(?P<percent> ?%| percent\b)?"
    r"(?P<suffix>\^[{(]?-?\w++[})]?| ?(?:\u03c0|\\?pi\b|\u221a|\\sqrt)"
    r"|(?:[kxyni]|(?-i:[MB])|bn)\b|\+(?![ ]?[\w($])"
    r"| ?[-+*/] ?[nxyz]\b| (?:and a half|squared|cubed)\b)?"
    rf"|(?P<words>\b(?:(?:negative|minus) )?(?:{_SMALL_NUMBER})\b"
    rf"(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and )(?:{_SMALL_NUMBER}|{_SCALE})\b){{0,20}})"
    r"(?P<word_suffix>[ -](?:half|halves|thirds?|quarters?|\w+ths?(?<!month)(?<!months)"
    r"|point|and a half)\b)?",
    re.I | re.M,
)
_POINT_DECIMAL = re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:[,']\d{3})+)(?:\.\d+)?")
_COMMA_DECIMAL = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+,\d+")
_PRONOUN = re.compile(r"\b(?:another|any|each|every|no|that|the|this|which) one\Z", re.I)
_MAX_DIGITS = 400


@frozen
class Number:
    """A number in a text. `50%` equals `0.5`, so that a reply may give both."""

    value: Fraction
    is_percentage: bool = attrs.field(default=False, eq=False)


def find_numbers(text: str) -> Iterator[Candidate]:
    """Yield each number in `text`. Those in words are weak, since most are not answers."""
    for match in _NUMBER.finditer(text):
        if match["ordinal"] or _PRONOUN.search(text, max(0, match.start() - 10), match.end()):
            continue
        if match["words"]:
            value = None if match["word_suffix"] else _parse_words(match["words"].lower())
            is_alone = not re.search(
                r"\w", text[max(0, match.start() - 3) : match.start()] + text[match.end() :][:3]
            )
            is_weak = not is_alone and not _is_clause_end(text, match.end())
            if match["words"].lower() == "one":
                is_weak = not is_alone
            yield Candidate(*match.span(), value, is_weak)
        else:
            yield Candidate(*match.span(), _parse_number(match))


def _parse_number(match: re.Match[str]) -> Number | None:
    if match["function"] or match["suffix"]:
        return None
    if digits := match["digits"]:
        if len(digits) > _MAX_DIGITS:
            return None
        if _COMMA_DECIMAL.fullmatch(digits):
            digits = digits.replace(".", "").replace(",", ".")
        elif not _POINT_DECIMAL.fullmatch(digits):
            return None
        value = Fraction(re.sub("[,']", "", digits))
        value *= Fraction(10) ** int(match["exponent"] or match["power"] or 0)
    elif denominator := int(match["bottom"] or match["denominator"]):
        value = int(match["whole"] or 0) + Fraction(
            int(match["top"] or match["numerator"]), denominator
        )
    else:
        return None
    value *= _SCALES.get((match["scale"] or "").lower(), 1)
    if match["sign"] or match["inner_sign"]:
        value = -value
    return Number(value / 100, is_percentage=True) if match["percent"] else Number(value)


def _parse_words(text: str) -> Number | None:
    total = group = 0
    for word in re.split("[ -]", text):
        if word in _SMALL_NUMBERS:
            value = _SMALL_NUMBERS[word]
            if group % 10 or (group % 100 and (value > 9 or group % 100 == 10)):  # "five six"
                return None
            group += value
        elif word in ("dozen", "hundred"):
            group *= _SCALES[word]
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
    return Number(Fraction(total + group) * (-1 if text.startswith(("negative", "minus")) else 1))


_CLAUSE_END = re.compile(
    r"[\"'$\]]*+(?:[.,;:!?\n)]|\Z| - | \(| (?:because|since|as|or|and|is|seems)\b)"
)
_SELECTION = re.compile(
    r"(?:\b(?:option|choice|letter|answer|choose|pick|select|say|with|is|it's|be|so|therefore|thus|hence|leaves)[,:]?"
    r"|\A|[\n.:(\[,=])[ \t\"'$*#-]*+\Z",
    re.I,
)
_NEXT_WORD = re.compile(r" [a-z]")
_OPTION_WORD = re.compile(r"\b(?:option|choice) \(?\Z", re.I)
# Choices that are also common words, which count only where they end a clause.
_COMMON_WORDS = frozenset({"a", "i", "no", "none", "all", "both", "other", "one", "right", "so"})
_CONTEXT_LENGTH = 20


def _is_clause_end(text: str, index: int) -> bool:
    return _CLAUSE_END.match(text, index) is not None


class _Spelling(NamedTuple):
    """A way to write the choice `label`. `is_key` is true for a short label, such as `C` or `2`."""

    label: str
    text: str
    is_key: bool


class ChoiceFinder:
    """Finds the choices that a text mentions, by label or by the choice's own text.

    Args:
        choices: Each choice's text by its label. The text may be empty.
    """

    def __init__(self, choices: Mapping[str, str]) -> None:
        spellings = [
            _Spelling(label, label, len(label) == 1 or label.isdecimal()) for label in choices
        ]
        spellings += [_Spelling(label, text, False) for label, text in choices.items() if text]
        self._spellings: dict[str, list[_Spelling]] = {}
        for spelling in spellings:
            self._spellings.setdefault(fold_choice(spelling.text), []).append(spelling)
        alternatives = "|".join(
            re.escape(text).replace(r"\ ", r"[\s_]++")
            for text in sorted(self._spellings, key=len, reverse=True)
        )
        self._source = (
            rf"(?<!{_WORD_CHARACTER})(?<!\w[-'.])(?<![\u00b0\\])(?<!\d,)(?:{alternatives})"
            rf"(?!{_WORD_CHARACTER}|[-']\w|[.,]\d|\.[A-Za-z]\.|[+#])"
        )

    def __call__(self, text: str) -> Iterator[Candidate]:
        previous: Candidate | None = None
        for match in re.finditer(self._source, text, re.I):
            if (candidate := self._read_match(match)) is None:
                continue
            # "C. Paris" is one mention if Paris is choice C, and contradicts itself otherwise.
            if (
                previous
                and re.fullmatch(r"[.):]\)? ?| \(| - ", text[previous.end : candidate.start])
                and (previous.end - previous.start == 1 and candidate.end - candidate.start > 1)
            ):
                value = candidate.value if candidate.value == previous.value else None
                previous = Candidate(previous.start, candidate.end, value)
                continue
            if previous:
                yield previous
            previous = candidate
        if previous:
            yield previous

    def _read_match(self, match: re.Match[str]) -> Candidate | None:
        text, (start, end) = match.string, match.span()
        folded = fold_choice(match[0])
        spellings = self._spellings.get(folded, [])
        labels = {spelling.label for spelling in spellings}
        label = labels.pop() if len(labels) == 1 else None
        context = max(0, start - _CONTEXT_LENGTH)
        ends_clause = _is_clause_end(text, end)
        if not any(spelling.is_key for spelling in spellings):
            is_common = folded in _COMMON_WORDS
            return None if is_common and not ends_clause else Candidate(start, end, label)
        if _OPTION_WORD.search(text, context, start):
            return Candidate(start, end, label)
        is_other_case = match[0].islower() and not spellings[0].text.islower()
        is_article = folded in _COMMON_WORDS and _NEXT_WORD.match(text, end)
        if not ends_clause and (is_other_case or is_article):
            return None
        is_introduced = _SELECTION.search(text, context, start) is not None
        if text.startswith(" is ", end) or (not ends_clause and _NEXT_WORD.match(text, end)):
            return Candidate(start, end, label, is_weak=True)
        return Candidate(start, end, label, is_weak=not is_introduced)


def fold_choice(text: str) -> str:
    """Return the form in which two spellings of a choice are equal."""
    return " ".join(normalize_text(text).lower().replace("_", " ").split()).rstrip(".") or text
