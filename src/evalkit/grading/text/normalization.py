"""The normalization of source text to rendered text that all text checks share, and word counts.

Every pattern here scans in linear time, since an agent's text is untrusted. A pattern starts with
a literal or a character class where it can, and looks behind after that, because `re` then skips
to the candidates several times faster.
"""

import math
import re
import unicodedata
from collections.abc import Callable
lazy from html import unescape

from evalkit._utils.patterns import compile_lazily
from evalkit._utils.text import is_invisible
from evalkit.grading.text.cache import cache_by_text

# Scripts in which no space marks the end of a word, as ranges for a character class.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
UNSPACED_ALPHABETS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"
# Korean has spaces, but joins particles to the word before them.
UNSPACED_SCRIPTS = f"{IDEOGRAPHS}{UNSPACED_ALPHABETS}\u3005\u1100-\u11ff\uac00-\ud7af"

_FORMATTING_CHARACTER = compile_lazily(r"[*_`~<>&\[\\{\x00-\x08\x0e-\x1b\x7f]")
_TERMINAL_SEQUENCE = compile_lazily(r"\x1b\[[0-9;?]*+[A-Za-z]")
_ATTRIBUTE = r"""[\w:-]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++)|hidden|open|disabled|checked"""
_HTML_TAG = compile_lazily(
    rf"<!--[^<>]*+>|<(?P<name>/?[A-Za-z][\w:-]*+)(?:\s++(?:{_ATTRIBUTE}))*+\s*+/?>"
)
_INLINE_ELEMENTS = compile_lazily(
    "/?(?:a|abbr|b|bd[io]|big|cite|code|del|em|font|i|ins|kbd|mark|s|samp|small|span|strike"
    "|strong|su[bp]|time|tt|u|var|wbr)",
    re.IGNORECASE,
)
_LINK = compile_lazily(
    r"\[(?P<label>[^\[\]]*+)\]"
    r"""(?:\((?:[^()\s]|\([^()\s]*+\))*+(?: "[^"()]*+")?\)|\[[\w -]*+\])"""
)
_QUOTE_MARKER = compile_lazily(r"> (?<![^\n]> )(?:> )*+")
_LATEX_TEXT = compile_lazily(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|boxed)\{([^{}]*+)\}|\{(,)\}")
_INLINE_STYLES = [
    compile_lazily(r"(`(?<![`\\]`)`?)(?P<content>[^`\n]++)\1(?!`)"),
    compile_lazily(r"(~~)(?P<content>[^~\n]++)\1"),
    # The lookarounds keep arithmetic (2*3*4, 2**3 + 4**2) and identifiers (snake_case_name).
    compile_lazily(
        r"(\*(?<![*\\]\*)(?:(?<!\d\*)|(?!\*++\d[^*]*+(?<=\d)\*++\d))\*{1,2})"
        r"(?!\s)(?P<content>[^*]++)(?<!\s)\1"
    ),
    compile_lazily(r"(\*)(?<![*\\A-Za-z0-9]\*)(?!\s)(?P<content>[^*\n]++)(?<![\s\\])\1(?!\*)"),
    compile_lazily(r"(_(?<![\w\\]_)_{0,2})(?!\s)(?P<content>[^_\n]++)(?<![\s\\])\1(?!\w)"),
]
_ESCAPE = compile_lazily(
    r"&(?P<entity>#\d{1,10}+;?|#[xX][0-9a-fA-F]{1,8}+;?|[A-Za-z][A-Za-z0-9]{1,31}+;|amp)"
    r"|\\(?P<utf16>u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*+)"
    r"|\\(?:x|U00(?=0|10))(?P<code_point>(?<=x)[0-9a-fA-F]{2}|(?<=0)[0-9a-fA-F]{6})"
    r"|\\(?P<character>[nrt !-/:-@\[-`{-~])"
)
_ESCAPED_WHITESPACE = {"n": "\n", "r": "\r", "t": "\t", ",": " ", ";": " "}

_CONTROL = compile_lazily(r"[\x00-\x08\x0e-\x1b\x7f]")
_PUNCTUATION = {
    character: replacement
    for replacement, characters in {
        "'": "\u2018\u2019\u201a\u201b\u2032\u02b9\u02bb\u02bc\u00b4",
        '"': "\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb",
        "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2043\u2212\u2796\ufe58",
        "/": "\u2044\u2215",
        ".": "\u066b",
        ",": "\u066c",
        "%": "\u066a",
        " ": "\u2800",
        "(TM)": "\u2122",
    }.items()
    for character in characters
}
# NFKC alone would turn 4 squared into 42, and one and a half into 11/2.
_EXPONENT = "[\u00b2\u00b3\u00b9\u2070\u2074-\u207b\u2080-\u2089]"
_NUMERAL = "[\u00bc-\u00be\u2150-\u215f\u2460-\u249b]"
_SPECIAL_DIGIT = compile_lazily(f"{_EXPONENT}|{_NUMERAL}")
_EXPONENT_START = compile_lazily(rf"(?<=\d)(?={_EXPONENT})")
_NUMERAL_START = compile_lazily(
    f"(?<=[\\d\u2460-\u249b])(?={_NUMERAL})|(?<=[\u2460-\u249b])(?=\\d)"
)


class TranslationTable(dict[int, str]):
    """Replaces characters, and calls `translate_character` once for each distinct one.

    Args:
        translate_character: Returns a character's replacement.
        unchanged: The contents of a character class that `translate_character` does not change.
    """

    def __init__(self, translate_character: Callable[[str], str], unchanged: str) -> None:
        self._translate_character = translate_character
        # `str.translate` is slow on text that is not ASCII, so it gets only the runs that need it.
        self._run = compile_lazily(f"[^{unchanged}][^a-z]*+")

    def __missing__(self, code_point: int) -> str:
        self[code_point] = replacement = self._translate_character(chr(code_point))
        return replacement

    def translate(self, text: str) -> str:
        return self._run.sub(lambda run: run[0].translate(self), text)


def normalize_text(text: str) -> str:
    """Return `text` without markup, escapes and variant characters. Letter case is kept."""
    if _FORMATTING_CHARACTER.search(text):
        return _normalize_formatted(text)
    return text if text.isascii() else _normalize_unicode(text)


def normalize_characters(text: str) -> str:
    """Apply NFKC, drop invisible characters, and write punctuation and digits in ASCII."""
    return _CONTROL.sub("", text) if text.isascii() else _normalize_unicode(text)


@cache_by_text
def _normalize_formatted(text: str) -> str:
    return normalize_characters(decode_escapes(_strip_markup(text)))


@cache_by_text
def _normalize_unicode(text: str) -> str:
    if _SPECIAL_DIGIT.search(text):
        visible = _VISIBLE_CHARACTERS.translate(text)
        text = _NUMERAL_START.sub(" ", _EXPONENT_START.sub("^", visible))
    return unicodedata.normalize("NFC", _PLAIN_CHARACTERS.translate(text))


def decode_escapes(text: str) -> str:
    """Decode one level of HTML entities and of the backslash escapes of JSON and Markdown."""
    return _ESCAPE.sub(_decode_escape, text)


def _strip_markup(text: str) -> str:
    text = _HTML_TAG.sub(_replace_tag, _TERMINAL_SEQUENCE.sub("", text))
    text = _LINK.sub(_replace_link, _QUOTE_MARKER.sub("", text))
    text = _LATEX_TEXT.sub(r"\1\2", text)
    for _nesting_level in range(3):
        previous = text
        for style in _INLINE_STYLES:
            text = style.sub(r"\g<content>", text)
        if text == previous:
            break
    return text


def _replace_tag(tag: re.Match[str]) -> str:
    name = tag["name"]
    if name and not _INLINE_ELEMENTS.fullmatch(name):
        return "\n"
    follows_digit = tag.string[tag.start() - 1 : tag.start()].isdecimal()
    return "^" if follows_digit and name and name.lower() in ("sup", "sub") else ""


def _replace_link(link: re.Match[str]) -> str:
    follows_word = link.string[link.start() - 1 : link.start()].isalnum()
    is_citation = follows_word and link["label"].isdecimal()
    return f"[{link['label']}]" if is_citation else link["label"]


def _decode_escape(escape: re.Match[str]) -> str:
    if escape["entity"]:
        return unescape(escape[0])
    if escape["utf16"]:
        return bytes.fromhex(escape[0].replace("\\u", "")).decode("utf-16-be", "replace")
    if escape["code_point"]:
        return chr(int(escape["code_point"], 16))
    return _ESCAPED_WHITESPACE.get(escape["character"], escape["character"])


def _convert_to_plain(character: str) -> str:
    if is_invisible(character):
        return ""
    if character.isdecimal():
        return str(int(character))
    decomposed = _PUNCTUATION.get(character) or unicodedata.normalize("NFKD", character)
    # If each replacement is composed, composing the whole text is usually only a quick check.
    return unicodedata.normalize("NFC", "".join(_PUNCTUATION.get(c, c) for c in decomposed))


_VISIBLE_CHARACTERS = TranslationTable(lambda c: "" if is_invisible(c) else c, r"\n -~")
_PLAIN_CHARACTERS = TranslationTable(_convert_to_plain, r"\n -~")


_ASCII_PUNCTUATION = bytes(code for code in range(33, 127) if not chr(code).isalnum())
_LIST_MARKER = compile_lazily(r"^[ \t#]*+(?:\d{1,3}[.)]|[-*+] \[[xX]\])(?=[ \t]++\S)", re.MULTILINE)
_IDEOGRAPH = compile_lazily(f"[{IDEOGRAPHS}]")
_UNSPACED_RUN = compile_lazily(f"[{UNSPACED_ALPHABETS}][{UNSPACED_ALPHABETS}]*+")
_WORD = compile_lazily(r"[^\W_]\S*+")
# Bounds on the mean length of a word, in code points, in Thai and the scripts like it.
_MINIMUM_WORD_LENGTH, _MAXIMUM_WORD_LENGTH = 2, 12


@cache_by_text
def count_words(text: str) -> tuple[int, int]:
    """Return a lower and an upper bound on the number of words in `text`.

    Markup, list markers and symbols are not words, and each Chinese or Japanese character is one.
    The bounds differ only for an alphabet without spaces, whose words only a dictionary can count.
    """
    text = normalize_text(text if text.isascii() else text.replace("\u2014", " "))
    if "\n" in text:
        text = _LIST_MARKER.sub("", text)
    if text.isascii():
        word_count = len(text.encode().translate(None, _ASCII_PUNCTUATION).split())
        return word_count, word_count
    run_lengths = [len(run) for run in _UNSPACED_RUN.findall(text)]
    word_count = len(_WORD.findall(_IDEOGRAPH.sub(" x ", _UNSPACED_RUN.sub(" ", text))))
    return (
        word_count + sum(math.ceil(length / _MAXIMUM_WORD_LENGTH) for length in run_lengths),
        word_count + sum(math.ceil(length / _MINIMUM_WORD_LENGTH) for length in run_lengths),
    )
