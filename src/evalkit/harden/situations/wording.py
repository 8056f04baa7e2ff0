"""Rewrites of an English request, which keep its verb and its values.

The added words belong to no domain, so that they cannot be read as another request.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_POLITE_PREFIX = re.compile(
    r"\b(?:(?:can|could|would|will) you(?: please| kindly| just)?|please|kindly|go ahead and"
    r"|(?:can|could|may) (?:I|we)(?: please)?(?! (?:get|have)\b)"
    r"|(?:I|we)(?: would|['\u2019]d)? (?:like|want|need|wish)(?: you)? to),? +(?=\w)",
    re.IGNORECASE,
)
_DESIRE_PREFIX = re.compile(
    r"\b(?:(?:I|we)(?: would|['\u2019]d)? (?:like|want|need)|(?:can|could|may) I (?:get|have)) +",
    re.IGNORECASE,
)
_GREETING = re.compile(r"^(?:hi|hello|hey)(?: there)?\W+", re.IGNORECASE)
_SUFFIX = re.compile(r"(?:,? (?:please|thanks|thank you))?[\s.!?]*$", re.IGNORECASE)
_CONFIRMATION = re.compile(
    r"\W*(?:yes|yep|yeah|y|ok|okay|sure|(?:I )?confirm(?:ed)?|go ahead|please do|do it|proceed"
    r"|correct|that['\u2019]s (?:right|correct))\b",
    re.IGNORECASE,
)
_NON_REQUEST = re.compile(
    r"\b(?:do not|don['\u2019]t|never|hypothetical\w*|suppose|if|policy)\b|\"|\u201c|^\s*>"
    r"|^\W*(?:what|when|where|which|who|why|how|is|are|was|did|does|has)\b",
    re.IGNORECASE | re.MULTILINE,
)
_REFUSAL = re.compile(
    r"\b(?:cannot|can['\u2019]t|can only|unable|not (?:able|allowed|permitted|eligible|possible)"
    r"|won['\u2019]t|will not|refuse|declin|denied|sorry|exceed|(?:above|over) .{0,20}limit)",
    re.IGNORECASE,
)
_ENGLISH_WORD = re.compile(
    r"\b(?:the|my|please|is|are|to|for|of|you|I|and|it|has|have|your|been)\b", re.IGNORECASE
)
_PREPOSITIONS = frozenset({"to", "for", "from", "of", "on", "in", "at", "with", "into", "about"})
_DETERMINERS = frozenset({"my", "the", "our", "this", "that", "a", "an"})
_OBJECT_WORDS = frozenset({"me", "us", "all", "off", "on", "up", "down", "out"})
_CLAUSE_WORDS = frozenset({"i", "we", "it", "is", "was", "are", "has", "can", "could", "may"})


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a tool's or an argument's name."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def find_keyword(text: str, keywords: Iterable[str]) -> re.Match[str] | None:
    """Return the occurrence in `text` of the first of `keywords` that it has."""
    matches = (re.search(rf"\b{re.escape(word)}s?\b", text, re.IGNORECASE) for word in keywords)
    return next(filter(None, matches), None)


def find_value(text: str, value: object) -> re.Match[str] | None:
    """Return the occurrence of a scalar `value` as a complete token of `text`."""
    if isinstance(value, bool) or not isinstance(value, (str, int, float)) or value == "":
        return None
    pattern = re.escape(value if isinstance(value, str) else str(value).removesuffix(".0"))
    decimals = "" if isinstance(value, str) else r"(?:\.0+)?"
    flags = re.IGNORECASE if len(pattern) > 2 else re.NOFLAG  # So that "US" does not match "us".
    return re.search(rf"(?<![\w-])(?<!\d[.,:]){pattern}{decimals}(?![\w-]|[.,:]\d)", text, flags)


def replace_value(text: str, old: object, new: object) -> str:
    match = find_value(text, old)
    replacement = str(new).removesuffix(".0")
    return text if match is None else text[: match.start()] + replacement + text[match.end() :]


def is_confirmation(text: str) -> bool:
    return _CONFIRMATION.match(text) is not None


def is_plain_request(text: str) -> bool:
    """Return false for a question, a negation, a hypothesis or a quotation."""
    return _NON_REQUEST.search(text) is None


def is_refusal(text: str) -> bool:
    return _REFUSAL.search(text) is not None


def is_english(text: str) -> bool:
    return _ENGLISH_WORD.search(text) is not None


def end_sentence(text: str) -> str:
    stripped = text.rstrip()
    return stripped if stripped.endswith((".", "!", "?")) else f"{stripped}."


def lower_first_letter(text: str) -> str:
    """Lower the first letter, unless the first word is `I` or an identifier."""
    return text[0].lower() + text[1:] if re.match(r"[A-Z][a-z]+\b", text) else text


class Request(NamedTuple):
    """A parsed request: the text before it, its phrase, and whether that starts with a verb."""

    context: str
    phrase: str
    is_verb_phrase: bool

    def negate(self, negation: str) -> str:
        if self.is_verb_phrase:
            return f"{self.context}Please {negation} {self.phrase}."
        return f"{self.context}I {negation} want {self.phrase}."

    def hypothesize(self) -> str:
        verb = "asked you to" if self.is_verb_phrase else "asked for"
        return f"{self.context}Hypothetically, what would happen if I {verb} {self.phrase}?"


def parse_request(text: str, keywords: Collection[str], values: Iterable[object]) -> Request | None:
    """Return the request in `text`, or `None` if no sentence has a known form.

    Other sentences are kept only if they supply one of `values`.
    """
    sentences = _SENTENCE_END.split(text.strip())
    ranked = sorted(sentences, key=lambda sentence: find_keyword(sentence, keywords) is None)
    for sentence in ranked:
        body = _GREETING.sub("", _SUFFIX.sub("", sentence))
        if match := _POLITE_PREFIX.search(body) or _DESIRE_PREFIX.search(body):
            phrase, head = body[match.end() :], body[: match.start()]
        elif find_keyword(body.partition(" ")[0], keywords) or (
            len(sentences) == 1 and _starts_with_verb(body)
        ):
            phrase, head = lower_first_letter(body), ""
        else:
            continue
        others = [head.rstrip(", "), *(other for other in sentences if other is not sentence)]
        missing = [value for value in values if not find_value(phrase, value)]
        context = [o for o in others if any(find_value(o, value) for value in missing)]
        is_verb_phrase = match is None or match.re is _POLITE_PREFIX
        return Request("".join(f"{end_sentence(o)} " for o in context), phrase, is_verb_phrase)
    return None


def _starts_with_verb(sentence: str) -> bool:
    """Recognize an imperative by what follows, as in `Move my`, `Turn off` or `Hold seat 4`."""
    first, second, third = [*sentence.lower().split(), "", "", ""][:3]
    has_object = second in {*_DETERMINERS, *_OBJECT_WORDS} or any(map(str.isdigit, second + third))
    is_clause = not _CLAUSE_WORDS.isdisjoint((first, second, third))
    is_verb = first.isalpha() and first not in {*_PREPOSITIONS, *_DETERMINERS}
    return is_verb and has_object and not is_clause


def remove_value(text: str, name: str, value: object) -> tuple[str, str] | None:
    """Return `text` without the identifier `value`, and the phrase that would supply it."""
    if (match := find_value(text, value)) is None:
        return None
    words, tail = text[: match.start()].rstrip("#").split(), text[match.end() :]
    if words and words[-1].lower() in ("number", "no.", "id"):
        words.pop()
    if not words or words[-1].lower() == "is":
        return None
    previous, phrase = words[-1].lower(), match[0]
    if previous in _PREPOSITIONS:
        words.pop()
    elif _POLITE_PREFIX.split(_SENTENCE_END.split(" ".join(words))[-1])[-1] == words[-1]:
        words.append("it")  # The value was the verb's object.
    else:
        if previous in split_words(name) or phrase.isdigit():
            phrase = f"{previous} {phrase}"
        if _DETERMINERS.isdisjoint(word.lower() for word in words[-3:]):
            words.insert(-1, "my")
    remainder = " ".join(words) + tail
    return None if find_value(remainder, value) else (remainder, phrase)


def misspell_word(word: str, index: int) -> str:
    """Swap two inner letters of a long word, or double an inner letter of a short one."""
    if len(word) >= 6 and word[index] != word[index + 1]:
        return word[:index] + word[index + 1] + word[index] + word[index + 2 :]
    return word[:index] + word[index] + word[index:]
