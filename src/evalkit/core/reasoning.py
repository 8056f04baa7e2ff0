"""Separation of a model's inline reasoning from its answer."""

import re
from typing import NamedTuple

from evalkit._utils.patterns import compile_lazily


class _Delimiters(NamedTuple):
    opening: re.Pattern[str]
    closing: re.Pattern[str]


def _build_tag_patterns(name: str) -> tuple[str, str]:
    tag = rf"(?:\w{{1,12}}:)?{name}"
    return rf"<{tag}(?:\s[^<>]*+)?(?<!/)>", rf"</{tag}\s*+>"


_PATTERNS = (
    *map(_build_tag_patterns, ("think(?:ing)?", "thoughts?", "reasoning")),
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (  # gpt-oss
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>",
        r"(?:<\|end\|>\s*+)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    ),
)
_DELIMITERS = [_Delimiters(*(compile_lazily(p, re.IGNORECASE) for p in pair)) for pair in _PATTERNS]
_OPENING = compile_lazily("|".join(opening for opening, _ in _PATTERNS), re.IGNORECASE)
_CLOSING = compile_lazily("|".join(closing for _, closing in _PATTERNS), re.IGNORECASE)
_WHITESPACE = compile_lazily(r"[\s\ufeff]*+")
# What follows an opening tag that is the subject of a sentence.
_PREDICATE = compile_lazily(
    r" +(?:tags?|tokens?|blocks?|elements?|and(?= +[<\[])|is (?:an?|the|used|how|where|what)"
    r"|marks|opens|starts|begins|wraps)\b"
)
# What follows a closing tag in the middle or at the end of a sentence.
_SENTENCE_REST = compile_lazily(r" +[a-z(]|[.,;:!?)]|\s*+\Z| *+\n(?!\n)")
_QUOTE_PAIRS = frozenset(("''", '""', "``", "\u2018\u2019", "\u201c\u201d", "()", "**"))


def split_reasoning(text: str) -> tuple[str, str]:
    """Separate the reasoning at the start of a model's output from the answer after it.

    Reasoning is each leading block, closed or not, or else everything before a closing tag whose
    opening tag was part of the prompt template. A block after the start of the answer, and a tag
    that is quoted, in code or part of a sentence, stay in the answer, where checks read them.

    Args:
        text: The model's output.

    Returns:
        The answer and the reasoning, without the tags. If there is no reasoning, the answer is
        `text` unchanged.
    """
    if "<" not in text and "[" not in text and "◁" not in text:
        return text, ""
    blocks: list[str] = []
    index = 0
    if closing := _find_orphan_closing_tag(text):
        blocks.append(text[: closing.start()])
        index = closing.end()
    while opening := _OPENING.match(text, _skip_whitespace(text, index)):
        if _PREDICATE.match(text, opening.end()):
            break
        delimiters = next(pair for pair in _DELIMITERS if pair.opening.match(opening[0]))
        matching = delimiters.closing.search(text, opening.end())
        # The first closing tag ends the block, so text that a client would display is kept.
        closing = matching or _CLOSING.search(text, opening.end())
        end, index = closing.span() if closing else (len(text), len(text))
        blocks.append(text[opening.end() : end])
        if not matching:
            break
    if not blocks:
        return text, ""
    return text[index:].lstrip(), "\n\n".join(filter(None, map(str.strip, blocks)))


def has_reasoning_tag(text: str) -> bool:
    """Return whether `text` has an opening or closing reasoning tag at any index."""
    return bool(_OPENING.search(text) or _CLOSING.search(text))


def _skip_whitespace(text: str, index: int) -> int:
    whitespace = _WHITESPACE.match(text, index)
    return whitespace.end() if whitespace else index


def _find_orphan_closing_tag(text: str) -> re.Match[str] | None:
    """Return the first closing tag, unless it has an opening tag or is only mentioned."""
    closing = _CLOSING.search(text)
    if closing is None or _OPENING.search(text, 0, closing.start()):
        return None
    before, after = text[: closing.start()], text[closing.end() :]
    line = before.rpartition("\n")[2]
    is_code = before.count("```") % 2 or (line.replace("```", "").count("`") % 2 and "`" in after)
    is_quoted = before[-1:] + after[:1] in _QUOTE_PAIRS or _is_in_string(line, after)
    is_in_sentence = (
        line.endswith(" ") and line.rstrip()[-1:] not in ".!?" and _SENTENCE_REST.match(after)
    )
    return None if is_code or is_quoted or is_in_sentence else closing


def _is_in_string(line_start: str, rest: str) -> bool:
    """Return whether double quotes, as of a JSON string, enclose the tag between the two texts."""
    parts = (line_start, rest.partition("\n")[0])
    return all(part.replace('\\"', "").count('"') % 2 for part in parts)
