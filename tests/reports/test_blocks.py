"""Untrusted text cannot change the structure of rendered blocks."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from evalkit.reports.blocks import (
    BulletList,
    Code,
    Heading,
    Paragraph,
    Styled,
    Table,
    render_markdown,
    render_terminal,
)
from evalkit.reports.styles import strip_styles

RENDERERS = [render_terminal, render_markdown]
FRAGMENTS = [*"\n\r\x00-+=#*_|`[]\\ :x", "1.", "\x1b[2J", "\ud800", "<b>", "```", "::", "##["]
TEXTS = st.lists(st.sampled_from(FRAGMENTS)).map("".join).filter(str.strip)


def build_blocks(text):
    return [
        Heading(text),
        Paragraph([text], [text]),
        Table([text], [[[Styled(text, "failed"), text]]], title=text),
        BulletList([text], title=text),
        Code(text),
    ]


def list_tags(html):
    return re.findall(r"</?\w+", html)


@given(TEXTS)
@example("- x")
@example("1. x")
@example("--")
def test_untrusted_text_adds_no_markdown_element(text):
    parser = MarkdownIt().enable("table")
    actual, expected = (parser.render(render_markdown(build_blocks(t))) for t in (text, "x"))
    assert list_tags(actual) == list_tags(expected)


@given(TEXTS)
@example(":")
def test_terminal_output_has_no_control_character_or_ci_command(text):
    output = strip_styles(render_terminal(build_blocks(text)))
    assert output.replace("\n", "").isprintable()
    assert not re.search(r"^\s*::|##\[", output, re.MULTILINE)


@pytest.mark.parametrize("render", RENDERERS)
def test_empty_blocks_render_as_nothing(render):
    blocks = [Paragraph([]), BulletList([], "title"), Table(["a"], [], "title"), Code("", "title")]
    assert render(blocks) == ""


@pytest.mark.parametrize("render", RENDERERS)
def test_a_truncated_list_counts_the_omitted_items(render):
    output = render([BulletList(["first", "second", "third"], limit=1, hint=" items")])
    assert ("first" in output, "second" in output) == (True, False)
    assert "and 2 more items" in output
