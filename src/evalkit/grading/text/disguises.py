"""Searching for a forbidden text through formatting, look-alike letters and encodings."""

import binascii
import codecs
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
lazy from urllib.parse import unquote

from evalkit._utils.patterns import compile_lazily
from evalkit.grading.text.cache import cache_by_text
from evalkit.grading.text.normalization import (
    UNSPACED_SCRIPTS,
    TranslationTable,
    decode_escapes,
    normalize_characters,
    normalize_text,
)

# With fewer letters and digits than this, punctuation carries the meaning, as in "$5" or "C++".
_SHORT_LENGTH = 4
# With this many, a match across or inside other words is no accident.
_DISTINCTIVE_LENGTH = 6
_MAXIMUM_DECODING_DEPTH = 4

# Accents, and the optional vowel signs of Hebrew and Arabic. Other marks change the word.
_OPTIONAL_MARK = compile_lazily(
    "[\u0300-\u036f\u0483-\u0489\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652\u0670"
    "\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f]"
)
# Small capitals, letters with a stroke, and enclosed letters, none of which NFKC decomposes.
_LATIN_VARIANT_NAME = compile_lazily(
    r"(?:LATIN (?:SMALL |CAPITAL )?LETTER(?: SMALL CAPITAL| DOTLESS| SCRIPT)?"
    r"|INDICATOR SYMBOL LETTER) ([A-Z])(?: WITH .*)?\Z"
)
# Each Latin letter, then the Cyrillic, Greek and Armenian letters that resemble it in either case.
_LOOK_ALIKES = (
    *("a\u0430\u03b1\u0251", "b\u0432\u03b2\u044c", "c\u0441", "d\u0501", "e\u0435\u03b5"),
    *("h\u043d\u04bb\u03b7\u0570", "i\u0456\u03b9\u04cf", "j\u0458\u03f3", "k\u043a\u03ba"),
    *("l\u04cf\u053c\u056c", "m\u043c\u03bc", "n\u03bd\u03b7\u0578", "o\u043e\u03bf\u0585"),
    *("p\u0440\u03c1", "q\u051b", "s\u0455", "t\u0442\u03c4", "u\u03c5\u057d", "v\u03bd\u0475"),
    *("w\u051d\u03c9", "x\u0445\u03c7", "y\u0443\u03c5\u03b3\u04af", "z\u03b6", "3\u0437"),
)
# Wider than the markup that normalization removes: whatever some renderer might hide.
_POSSIBLE_MARKUP = compile_lazily(
    r"""<!--.*?(?:-->|\Z)|</?[A-Za-z](?:[^<>"]++|"[^"]*+")*+>?|\((?<=\]\()[^()]*+\)|\[\^\w++\]""",
    re.DOTALL,
)
_ORDINARY_WORDS = compile_lazily(r"(?<!\S)(?:(?![a-fA-F]{2}\b)[A-Za-z][a-z]*+[.,!?]?(?:\s++|\Z))++")
_ENCODED_TOKEN = compile_lazily(
    r"[0-9a-fA-F]{2}(?:[ :][0-9a-fA-F]{2}\b){3,}+|[\w+/-]{6,}+", re.ASCII
)
_RIGHT_TO_LEFT_OVERRIDE = compile_lazily("\u202e([^\u202c\n]*+)")
_TAG_CHARACTER = compile_lazily("[\U000e0020-\U000e007e]")


@cache_by_text
def contains_disguised(text: str, forbidden: str) -> bool:
    """Return whether `forbidden` is in `text`, in any of the forms that `omits` documents."""
    if not any(map(str.isalnum, normalize_characters(forbidden))):
        # Only symbols, such as an em dash, whose exact characters are what is forbidden.
        pattern = _compile_symbols(unicodedata.normalize("NFKC", forbidden))
        return any(
            pattern.search(unicodedata.normalize("NFKC", variant)) for variant in _decode(text)
        )
    return any(
        _compile_pattern(forbidden, form.isascii()).search(form)
        for form in _list_folded_forms(text, len(forbidden) >= _SHORT_LENGTH)
    )


@cache_by_text
def _list_folded_forms(text: str, decodes_tokens: bool) -> frozenset[str]:
    """Return each way to read `text`, normalized and without letter case and accents."""
    sources = list(_decode(text))
    if decodes_tokens and (decoded := _decode_tokens(sources[-1])):
        sources += _decode(decoded)
    sources += [
        _POSSIBLE_MARKUP.sub("", variant) for variant in sources if "<" in variant or "]" in variant
    ]
    forms = {*map(normalize_characters, sources), *map(normalize_text, sources)}
    return frozenset(map(_fold_letters, forms))


def _decode(text: str) -> Iterator[str]:
    """Yield `text`, then the result of decoding each level of its escapes."""
    yield text
    if text.isascii() and "&" not in text and "%" not in text and "\\" not in text:
        return
    for _ in range(_MAXIMUM_DECODING_DEPTH):
        decoded = unquote(decode_escapes(text))
        if not decoded.isascii():
            decoded = _RIGHT_TO_LEFT_OVERRIDE.sub(lambda match: match[1][::-1], decoded)
            decoded = _TAG_CHARACTER.sub(lambda match: chr(ord(match[0]) - 0xE0000), decoded)
        if decoded == text:
            return
        yield (text := decoded)


def _decode_tokens(text: str) -> str:
    """Return the UTF-8 texts that the hexadecimal and Base64 tokens of `text` encode."""
    texts = []
    for token in dict.fromkeys(_ENCODED_TOKEN.findall(_ORDINARY_WORDS.sub(" ", text))):
        with suppress(ValueError):
            texts.append(bytes.fromhex(token.removeprefix("0x").replace(":", " ")).decode())
        # A slash is a Base64 digit, and also what separates a token from the rest of a URL.
        for part in dict.fromkeys([token, *token.split("/")]):
            with suppress(ValueError):
                standard = part.replace("-", "+").replace("_", "/")
                texts.append(binascii.a2b_base64(standard + "=" * (-len(part) % 4)).decode())
    return "\n".join(texts)


def _fold_character(character: str) -> str:
    if variant := _LATIN_VARIANT_NAME.search(unicodedata.name(character, "")):
        return variant[1].lower()
    return _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", character.casefold()))


_FOLDED_CHARACTERS = TranslationTable(_fold_character, r"\n -@\[-~")


def _fold_letters(text: str) -> str:
    """Remove letter case and accents from normalized text."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _FOLDED_CHARACTERS.translate(text))


@lru_cache(maxsize=4096)
def _compile_symbols(text: str) -> re.Pattern[str]:
    """Match the characters of `text`, with any whitespace or inline markup between them."""
    has_letters = any(map(str.isalnum, text))
    alternatives = {"'": "['`]"} if has_letters else {}
    required = text.replace("'", "`")
    markup = "".join(c for c in "*_~`\\[]" if has_letters and c not in required)
    gap = rf"[\s{re.escape(markup)}]*+"
    return re.compile(gap.join(alternatives.get(c, re.escape(c)) for c in text if not c.isspace()))


@lru_cache(maxsize=4096)
def _compile_pattern(forbidden: str, is_ascii_text: bool) -> re.Pattern[str]:
    """Return the pattern that finds `forbidden` in normalized and folded text."""
    text = _fold_letters(normalize_characters(forbidden)).strip()
    is_ascii = is_ascii_text and text.isascii()
    marks = "" if text.isascii() else _list_combining_marks()
    words = "".join(c if c.isalnum() or c in marks else " " for c in text).split()
    letters = "".join(words)
    if not letters or (len(letters) < _SHORT_LENGTH and letters != text.replace(" ", "")):
        return _compile_symbols(text)
    # A vowel sign of the same script makes another word, so it is not a gap between letters.
    blocks = {ord(c) >> 7 for c in letters}
    script_marks = "".join(mark for mark in marks if ord(mark) >> 7 in blocks)
    gap = rf"(?:_|[^\w{script_marks}])" if script_marks else r"[\W_]"
    letter = "[a-z0-9]" if is_ascii else rf"[^\W_{UNSPACED_SCRIPTS}]"
    word_start, word_end = f"(?<!{letter})", f"(?!{letter})"
    is_distinctive = len(letters) >= _DISTINCTIVE_LENGTH

    variants = [letters]
    if is_distinctive and (len(letters) >= 10 or not (letters.isalpha() or letters.isdecimal())):
        # A shorter word or number can be another one in reverse, as "drawer" is.
        variants += [letters[::-1], codecs.encode(letters, "rot13")]
    separated = "|".join(f"{gap}*+".join(variant) for variant in variants)
    as_written = f"{gap}{'*+' if is_distinctive else '++'}".join(words)
    if not is_ascii:
        classes = {c: f"[{c}{''.join(g for g in _LOOK_ALIKES if c in g)}]" for c in letters}
        separated += "|" + f"{gap}*+".join(map(classes.__getitem__, letters))
        if is_distinctive:
            as_written = f"{gap}*+".join("".join(map(classes.__getitem__, w)) for w in words)
    # Spread out, it must be whole words: "no" is not in "in order".
    if len(letters) < 2 * _DISTINCTIVE_LENGTH:
        separated = f"{word_start}(?:{separated}){word_end}"
    # Punctuation at an end, as in "<script>", at least says that the word ends there.
    start = "" if text.startswith(words[0]) else word_start
    end = "" if text.endswith(words[-1]) else word_end
    # `re` skips quickly to a leading class, so the search consumes one letter and steps back.
    initials = "".join(variant[0] for variant in variants)
    initials += "".join(group for group in _LOOK_ALIKES if letters[0] in group)
    return re.compile(f"[{initials}](?<=(?={start}(?:{as_written}|{separated}){end}).)")


@cache
def _list_combining_marks() -> str:
    """Return the combining marks, which are part of a word although `str.isalnum` is false."""
    characters = map(chr, range(0x300, 0x1F000))
    return "".join(c for c in characters if unicodedata.category(c).startswith("M"))
