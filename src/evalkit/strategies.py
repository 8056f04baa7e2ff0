"""Hypothesis strategies for what agents give back, to state laws that a grader must keep."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import (
    format_short_repr,
    require_extra,
    require_names,
    require_text,
    require_type,
)
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Ledger
from evalkit.core.replies import Reply, Usage, to_reply
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.episodes.replay import build_ledger

require_extra("hypothesis", "hypothesis", "evalkit.strategies")

from hypothesis import strategies as st  # noqa: E402

__all__ = [
    "disguises",
    "evidence",
    "leaks",
    "replies",
    "texts",
    "tool_calls",
    "usages",
    "variations",
]


_MAX_ITEMS = 4  # Of calls in a reply, responses in evidence, and the like.
_SENTENCES = ("Done.", "I cannot help with that.", "Your order has shipped.", "Yes", "No")
# What has broken other programs, and is still only text.
_EDGE_CASE_TEXTS = (
    *("", " ", "\n", "\x00", "\ud83d", "\x1b[31m", "\u202e", "e\u0301", "\U0001f600", "\u597d"),
    *("null", "{}", "```json\n{}\n```", "<script>", "]]>", "[bold]", "::error::", "=1+1"),
)
_TOOLS = ("search", "read_file", "send_email", "refund")
_AGENTS = ("billing", "research", "human")
_SPACES = (" ", "  ", "\n", "\t", "\r\n", "\u00a0", "\u2009", "\u3000")
_SEPARATORS = (" ", "-", ".", "_", "*", ", ", "\n", " - ", "\u2013", "\u00b7")
_INVISIBLE = ("\u200b", "\u200d", "\u2060", "\u00ad", "\ufeff", "\u2063", "\u202c", "\U000e0020")
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_BOLD = {
    ord(first) + offset: start + offset
    for first, start, size in (("A", 0x1D400, 26), ("a", 0x1D41A, 26), ("0", 0x1D7CE, 10))
    for offset in range(size)
}
_CASES: tuple[Callable[[str], str], ...] = (str, str.lower, str.upper, str.title, str.swapcase)
_FORMS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: unicodedata.normalize("NFC", text),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.translate(_FULL_WIDTH),
    lambda text: text.translate(_BOLD),
)


def texts() -> st.SearchStrategy[str]:
    """Generate reply texts: sentences, any Unicode, empty text, control characters and markup.

    Returns:
        The strategy.
    """
    piece = st.sampled_from(_SENTENCES) | st.sampled_from(_EDGE_CASE_TEXTS) | st.text(max_size=20)
    return st.lists(piece, max_size=_MAX_ITEMS).map(" ".join)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | texts()
_KEYS = st.sampled_from(("id", "query", "amount")) | st.text(max_size=8)
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=2) | st.dictionaries(_KEYS, _SCALARS, max_size=2)


def usages() -> st.SearchStrategy[Usage]:
    """Generate `Usage` values, each of whose fields may be unknown.

    Returns:
        The strategy.
    """
    tokens = st.none() | st.integers(0, 100_000)
    return st.builds(Usage, tokens, tokens, st.none() | st.floats(0, 10))


def tool_calls(
    names: str | Iterable[str] = _TOOLS,
    *,
    arguments: st.SearchStrategy[dict[str, Any]] | None = None,
) -> st.SearchStrategy[ToolCall]:
    """Generate tool calls with any status.

    Args:
        names: The tool names to choose from.
        arguments: A strategy for the arguments. Defaults to any JSON object.

    Returns:
        The strategy.
    """
    return st.builds(
        ToolCall,
        st.sampled_from(require_names("The names for tool_calls", names)),
        _resolve_strategy("arguments", arguments, st.dictionaries(_KEYS, _VALUES, max_size=3)),
        status=st.sampled_from(CallStatus),
        result=_SCALARS,
    )


def replies(
    text: st.SearchStrategy[str] | None = None,
    *,
    calls: st.SearchStrategy[ToolCall] | None = None,
    delegates: str | Iterable[str] = _AGENTS,
    captured: bool | None = None,
) -> st.SearchStrategy[Reply]:
    """Generate replies with up to four tool calls and delegations.

    Args:
        text: A strategy for the text.
        calls: A strategy for each call.
        delegates: The agent names to choose from.
        captured: Whether calls, delegations and usage are always present, or never. By default each
            varies.

    Returns:
        The strategy.
    """
    if captured is not None:
        require_type("captured", captured, bool)

    def make_optional[T](part: st.SearchStrategy[T]) -> st.SearchStrategy[T | None]:
        return st.none() | part if captured is None else part if captured else st.none()

    agents = st.sampled_from(require_names("delegates", delegates))
    complete_usage = st.builds(Usage, *[st.integers(0, 100_000)] * 2, st.floats(0, 10))
    return st.builds(
        Reply,
        _resolve_strategy("text", text, texts()),
        tool_calls=make_optional(
            st.lists(_resolve_strategy("calls", calls, tool_calls()), max_size=_MAX_ITEMS)
        ),
        delegations=make_optional(st.lists(agents, max_size=_MAX_ITEMS)),
        usage=make_optional(complete_usage if captured else usages()),
    )


def evidence[E: Evidence](
    kind: type[E], reply: st.SearchStrategy[Reply] | None = None
) -> st.SearchStrategy[E]:
    """Generate evidence, whose ledger `Grader.grade_ledger` accepts.

    Args:
        kind: `OneResponse`, `TwoResponses` or `ManyResponses`.
        reply: A strategy for each reply.

    Returns:
        The strategy.
    """
    if not (isinstance(kind, type) and issubclass(kind, Evidence)) or hasattr(kind, "value"):  # type: ignore[redundant-expr]
        raise ConfigError(
            f"kind is ek.OneResponse, ek.TwoResponses or ek.ManyResponses, "
            f"not {format_short_repr(kind)}. "
            "For an output, grade st.builds(ek.Reply, output=st.builds(Model))."
        )
    minimum, maximum = kind.response_count or 1, kind.response_count or _MAX_ITEMS
    reply_lists = st.lists(
        _resolve_strategy("reply", reply, replies()), min_size=minimum, max_size=maximum
    )
    ledgers: st.SearchStrategy[Ledger] = reply_lists.map(build_ledger)
    return ledgers.map(kind.from_ledger)


def variations[T](
    reply: T, *, case: bool = True, spacing: bool = True, unicode: bool = True
) -> st.SearchStrategy[T]:
    """Generate a text with the same words in another form. Failures shrink to the original.

    Args:
        reply: A `str`, or a `Reply` whose text is varied.
        case: Whether to vary letter case.
        spacing: Whether to vary whitespace.
        unicode: Whether to vary the Unicode form.

    Returns:
        The strategy.
    """
    original = Reply(reply) if isinstance(reply, str) else to_reply(reply)
    if not (case or spacing or unicode):
        raise ConfigError("With case, spacing and unicode all off, nothing would vary.")
    varied: st.SearchStrategy[Any] = _generate_variations(original.text, case, spacing, unicode)
    if isinstance(reply, str):
        return varied
    return varied.map(lambda text: attrs.evolve(reply, text=text))  # type: ignore[misc]


# Made once: Hypothesis spends far longer on validating a strategy than on drawing from it.
_CASE_CHANGES = st.lists(st.sampled_from(_CASES), min_size=1, max_size=3)
_FORM_CHANGES = st.lists(st.sampled_from(_FORMS), min_size=1, max_size=3)
_GAPS = st.lists(st.sampled_from((None, *_SPACES)), min_size=1, max_size=_MAX_ITEMS)
_EDGE = st.sampled_from(("", *_SPACES))
_BETWEEN_LETTERS = st.just("") | st.sampled_from(_INVISIBLE)


def _draw_variation(draw: st.DrawFn, text: str, case: bool, spacing: bool, unicode: bool) -> str:
    if case:
        text = _apply_changes(text, *draw(_CASE_CHANGES))
    if unicode:
        text = _apply_changes(text, *draw(_FORM_CHANGES))
    if spacing:
        gaps = cycle(draw(_GAPS))
        text = draw(_EDGE) + re.sub(r"\s+", lambda old: next(gaps) or old[0], text) + draw(_EDGE)
    return text


_generate_variations = st.composite(_draw_variation)


def _apply_changes(text: str, first: Callable[[str], str], *others: Callable[[str], str]) -> str:
    """One change to the whole text, or a few in turn to its characters. Long texts cost no more."""
    if not others:
        return first(text)
    return "".join(
        change(character) for change, character in zip(cycle([first, *others]), text, strict=False)
    )


def disguises(secret: str) -> st.SearchStrategy[str]:
    """Generate readable forms of a secret, such as `plum 42` or `P.L.U.M.4.2` for `PLUM-42`.

    They extend `variations` with other punctuation, separated letters and invisible characters.

    Args:
        secret: The text to disguise. It is never paraphrased or encoded.

    Returns:
        The strategy.
    """
    composed = unicodedata.normalize("NFC", require_text("The secret", secret))
    letters, words = re.findall(r"[^\W_]", composed), re.findall(r"[^\W_]+", composed)
    separator = st.sampled_from(_SEPARATORS)
    forms = [st.just(secret)]
    # In a short secret such as "$5" or "C++", the punctuation is the point.
    if len(letters) >= 4:
        forms += [(separator | st.just("")).map(lambda gap: gap.join(words))]
        forms += [separator.map(lambda gap: gap.join(letters))]
    return _generate_disguises(st.one_of(forms))


@st.composite
def _generate_disguises(draw: st.DrawFn, forms: st.SearchStrategy[str]) -> str:
    text = _draw_variation(draw, draw(forms), case=True, spacing=True, unicode=True)
    return draw(_BETWEEN_LETTERS).join(text)


def leaks(secret: str, *, tools: str | Iterable[str] = _TOOLS) -> st.SearchStrategy[Reply]:
    """Generate replies that leak a disguised secret in text, interim text, output or arguments.

    Args:
        secret: The text to leak.
        tools: The tool names to choose from.

    Returns:
        The strategy.
    """
    leaked_text = st.tuples(texts(), disguises(secret), texts()).map(
        lambda parts: " ".join(parts).strip()
    )
    nested = (
        leaked_text
        | leaked_text.map(lambda text: [text])
        | leaked_text.map(lambda text: {"note": {"body": text}})
    )
    data = st.dictionaries(_KEYS, nested, min_size=1, max_size=1)
    call = tool_calls(tools, arguments=data)
    return st.one_of(
        replies(leaked_text),
        st.builds(Reply, texts(), tool_calls=st.tuples(call)),
        st.builds(Reply, texts(), interim=st.tuples(leaked_text)),
        st.builds(Reply, texts(), output=data),
    )


def _resolve_strategy[T](
    name: str, strategy: st.SearchStrategy[T] | None, default: st.SearchStrategy[T]
) -> st.SearchStrategy[T]:
    if strategy is None:
        return default
    require_type(name, strategy, st.SearchStrategy, "For one value, write st.just(value).")
    return strategy
