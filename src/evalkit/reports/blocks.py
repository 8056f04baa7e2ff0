"""The blocks that make up a report, and their rendering for the terminal and Markdown.

Every string in a block is untrusted. The renderers escape it, so callers must not.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from evalkit._utils.text import escape_for_terminal, escape_unprintable, truncate_text
from evalkit.reports.styles import apply_style, format_columns, format_single_line

_MAX_LINE_LENGTH, _MAX_CELL_LENGTH = 1000, 200
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|#~&$!]")
_MARKDOWN_LINE_MARKER = re.compile(r"^(\d*)([-+=.)])(?= |[-=]|$)")


class Styled(NamedTuple):
    """A span of text whose `style` is `bold`, `dim` or a trial status such as `failed`."""

    text: str
    style: str


type Text = str | Styled | list[str | Styled]
"""One line. The spans of a list are concatenated."""


class Heading(NamedTuple):
    text: Text
    level: int = 2


class Paragraph(NamedTuple):
    """Consecutive lines. The terminal indents the `details` below them."""

    lines: Sequence[Text]
    details: Sequence[Text] = ()


class BulletList(NamedTuple):
    """The first `limit` items, then the count of the remaining ones, followed by `hint`."""

    items: Sequence[Text]
    title: str = ""
    limit: int | None = None
    hint: str = ""


class Table(NamedTuple):
    """`rows`, then `omitted_count` (the rows that the caller excluded), followed by `hint`."""

    header: Sequence[str]
    rows: Sequence[Sequence[Text]]
    title: str = ""
    omitted_count: int = 0
    hint: str = ""


class Code(NamedTuple):
    """Preformatted text, such as a command's output. It is not truncated."""

    text: str
    title: str = ""


type Block = Heading | Paragraph | BulletList | Table | Code
"""A block without lines, items, rows or text renders as nothing, and so does its title."""


def build_table[T](
    header: Sequence[str],
    items: Sequence[T],
    build_row: Callable[[T], Sequence[Text]],
    limit: int | None,
    hint: str = "",
) -> Table:
    """Build a table of the first `limit` items, without calling `build_row` for the others."""
    rows = [build_row(item) for item in items[:limit]]
    return Table(header, rows, omitted_count=len(items) - len(rows), hint=hint)


def render_terminal(blocks: Iterable[Block]) -> str:
    """Render `blocks` with ANSI styles and without a trailing newline."""
    return "\n\n".join("\n".join(_render_terminal_block(b)) for b in blocks if _has_content(b))


def render_markdown(blocks: Iterable[Block]) -> str:
    """Render `blocks` as GitHub-flavored Markdown without a trailing newline."""
    return "\n\n".join(_render_markdown_block(b) for b in blocks if _has_content(b))


def _has_content(block: Block) -> bool:
    match block:
        case Paragraph(lines, details):
            return bool(lines or details)
        case BulletList(items):
            return bool(items)
        case Table(_, rows):
            return bool(rows)
        case _:
            return bool(block.text)


def _format_omission(block: BulletList | Table) -> list[str]:
    """Return the line that counts the omitted items or rows of `block`, if it has any."""
    if isinstance(block, Table):
        count = block.omitted_count
    else:
        count = len(block.items) - len(block.items[: block.limit])
    return [f"and {count:,} more{block.hint}"] if count else []


def _split_spans(text: Text, limit: int) -> list[Styled]:
    """Return the non-empty spans of `text`, truncated to `limit`, without line breaks."""
    if isinstance(text, str):
        return [Styled(" ".join(truncate_text(text, limit).split()), "")]
    parts = [text] if isinstance(text, Styled) else text
    spans = [part if isinstance(part, Styled) else Styled(part, "") for part in parts]
    return [
        Styled(re.sub(r"\s+", " ", truncate_text(span.text, limit)), span.style)
        for span in spans
        if span.text
    ]


def render_terminal_line(text: Text, limit: int = _MAX_LINE_LENGTH) -> str:
    """Render one line with ANSI styles, truncating each span to `limit` characters."""
    spans = _split_spans(text, limit)
    unstyled = escape_unprintable("".join([span.text for span in spans]))
    # A CI command such as `::error::` can straddle spans, so the whole line is checked.
    if (escaped := escape_for_terminal(unstyled)) != unstyled:
        return escaped
    return "".join(
        [
            apply_style(escape_unprintable(content), style)
            if style
            else escape_unprintable(content)
            for content, style in spans
        ]
    )


def _render_terminal_block(block: Block) -> list[str]:
    if isinstance(block, Heading):
        spans = _split_spans(block.text, _MAX_LINE_LENGTH)
        return [render_terminal_line([Styled(s.text, s.style or "bold") for s in spans])]
    if isinstance(block, Paragraph):
        details = [f"  {render_terminal_line(detail)}" for detail in block.details]
        return [*map(render_terminal_line, block.lines), *details]
    title = [render_terminal_line(Styled(block.title, "bold"))] if block.title else []
    if isinstance(block, Code):
        return title + quote_lines(block.text)
    omission = [Styled(line, "dim") for line in _format_omission(block)]
    if isinstance(block, BulletList):
        indent = "  " if title else ""
        items = [*block.items[: block.limit], *omission]
        return title + [indent + render_terminal_line(item) for item in items]
    rows = [[render_terminal_line(cell, _MAX_CELL_LENGTH) for cell in row] for row in block.rows]
    lines = format_columns([format_single_line(name) for name in block.header], rows)
    return [*title, *lines, *map(render_terminal_line, omission)]


def quote_lines(text: str) -> list[str]:
    """Escape `text` and prefix its lines, so that they cannot imitate the report's own lines."""
    prefix = apply_style("  | ", "dim")
    return [prefix + line for line in escape_for_terminal(text).split("\n")]


def _render_markdown_line(text: Text, limit: int = _MAX_LINE_LENGTH) -> str:
    parts = []
    for content, style in _split_spans(text, limit):
        escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_for_terminal(content))
        # A zero-width space keeps GitHub from treating `@name` as a mention.
        escaped = re.sub(r"(?<![A-Za-z0-9])@", "@\u200b", escaped)
        parts.append(f"**{escaped}**" if style == "bold" else escaped)
    return "".join(parts).strip()


def _render_markdown_paragraph(text: Text) -> str:
    """Render a line, escaping a leading `-` or `1.` that would begin a list or a rule."""
    return _MARKDOWN_LINE_MARKER.sub(r"\1\\\2", _render_markdown_line(text))


def _render_markdown_block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {_render_markdown_line(block.text)}"
    if isinstance(block, Paragraph):
        lines = [_render_markdown_paragraph(line) for line in block.lines]
        return "\n\n".join(filter(None, [*lines, render_markdown([BulletList(block.details)])]))
    title = [f"### {_render_markdown_line(block.title)}"] if block.title else []
    if isinstance(block, Code):
        return "\n\n".join([*title, format_code_block(block.text)])
    if isinstance(block, BulletList):
        lines = [f"- {_render_markdown_paragraph(item)}" for item in block.items[: block.limit]]
    else:
        lines = [
            f"| {' | '.join(_render_markdown_line(cell, _MAX_CELL_LENGTH) for cell in row)} |"
            for row in [block.header, ["---"] * len(block.header), *block.rows]
        ]
    omission = map(_render_markdown_line, _format_omission(block))
    return "\n\n".join([*title, "\n".join(lines), *omission])


def format_code_block(text: str) -> str:
    """Fence `text` with more backticks than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{escape_unprintable(text)}\n{fence}"
