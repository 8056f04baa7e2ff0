"""Truncation and escaping of untrusted text for display."""

import re
import unicodedata

from evalkit._utils.patterns import compile_lazily

# Controls other than tab and newline, lone surrogates, line separators and direction overrides.
_UNPRINTABLE = compile_lazily(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_CI_COMMAND = compile_lazily(r"^[^\S\n]*::|##(?:vso|teamcity)?\[", re.MULTILINE)
# Characters that display as nothing, although their category is neither Cf nor Cc.
_IGNORABLE = compile_lazily(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0000-\U000e0fff]"
)
_CODE_FENCE = compile_lazily(r"(`{3,}+|~{3,}+)[ \t]*+[a-zA-Z0-9]*+(.*)\1", re.DOTALL)


def strip_code_fence(text: str) -> str:
    """Return the content of `text` if it is one Markdown code block, and otherwise `text`."""
    match = _CODE_FENCE.fullmatch(text.strip())
    return match[2] if match else text


def is_blank(text: str) -> bool:
    """Whether `text` has no visible character."""
    return not "!" <= text[:1] <= "~" and all(c.isspace() or is_invisible(c) for c in text)


def is_invisible(character: str) -> bool:
    """Whether `character` displays as nothing. Whitespace is not invisible."""
    is_control = unicodedata.category(character) in ("Cf", "Cc") and not character.isspace()
    return is_control or _IGNORABLE.match(character) is not None


def escape_unprintable(text: str) -> str:
    """Escape the characters that a terminal would interpret, or that XML or UTF-8 cannot encode."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_text(text: str, limit: int) -> str:
    """Replace the middle of `text` with `[...]`, keeping `limit` characters."""
    if len(text) <= limit:
        return text
    head = limit * 2 // 3
    return f"{text[:head]} [...] {text[len(text) - (limit - head) :]}"


def format_count(number: int, noun: str) -> str:
    """Return `number` and the singular or plural of `noun`, as in `1 case` and `2 cases`."""
    if number != 1:
        noun = f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2] not in "aeo" else f"{noun}s"
    return f"{number:,} {noun}"


def escape_for_terminal(text: str) -> str:
    """Escape unprintable characters, and CI commands such as `::error::`."""
    return _CI_COMMAND.sub(
        lambda match: f"{match[0][:-1]} {match[0][-1]}", escape_unprintable(text)
    )
