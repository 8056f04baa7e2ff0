"""Validation of the configuration file's tables."""

from typing import Annotated, TypedDict

import pytest

import evalkit as ek
from evalkit._utils.validation import require_count
from evalkit.config import parse_table


class Table(TypedDict, total=False):
    max_lines: Annotated[int, require_count]
    ratio: float


def test_keys_may_have_hyphens():
    assert parse_table(Table, {"max-lines": 3, "ratio": 1}, "[t]") == {"max_lines": 3, "ratio": 1}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"max_line": 1}, "unknown key 'max_line'. Did you mean 'max_lines'"),
        ({"max-lines": 1, "max_lines": 1}, "sets max_lines twice"),
        ({"max-lines": 0}, "max-lines must be"),
        ({"ratio": "1"}, "ratio is not valid: .*number, got '1'"),
        ([], "must be a table"),
    ],
)
def test_an_error_names_the_table_and_the_key(table, message):
    with pytest.raises(ek.ConfigError, match=rf"\[t\].*{message}"):
        parse_table(Table, table, "[t]")
