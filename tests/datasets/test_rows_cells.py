"""What a cell means, given its field's type and the cells around it."""

import csv
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

import pytest
from pydantic import BaseModel, BeforeValidator, Json, PositiveInt, create_model, field_validator

import evalkit as ek


class Mood(Enum):
    CALM = "calm"
    VERY_ANGRY = "very_angry"


class Order(BaseModel):
    id: int


@dataclass
class Point:
    x: int


def load_column(kind, cells, separator=",", default=..., **options):
    """Load `cells` as one column: from JSON Lines if there is no separator."""
    model = create_model("Row", n=(str, ...), value=(kind, default))
    path = Path("rows.csv" if separator else "rows.jsonl")
    with path.open("w", newline="", encoding="utf-8") as file:
        if separator:
            rows = [("n", "value"), *enumerate(cells)]
            csv.writer(file, delimiter=separator).writerows(rows)
        else:
            file.writelines(json.dumps({"n": 1, "value": cell}) + "\n" for cell in cells)
    return [row.value for row in ek.load_rows(path, model, **options)]


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        (int, [" 7 ", "007", "12.0", "1e3", "1,000", "1,234,567"], [7, 7, 12, 1000, 1000, 1234567]),
        (int, ["113542617735902113", "12,34,567"], [113542617735902113, 1234567]),
        (
            float,
            ["1.234", "-.5", "1.5E-3", "\u22122", "\uff11\uff0e5"],
            [1.234, -0.5, 0.0015, -2, 1.5],
        ),
        (float, ["1,234", "2.5", "1'234.5"], [1234, 2.5, 1234.5]),
        (float, ["1,234", "2,5", "1.234", "1\xa0234,5"], [1.234, 2.5, 1234, 1234.5]),
        (float, ["0,125", "1.234.567,8"], [0.125, 1234567.8]),
        (Decimal, ["0,10"], [Decimal("0.10")]),
        (int | float, ["2,5"], [2.5]),
        (PositiveInt | None, ["1,000", "", "N/A", "NaN"], [1000, None, None, None]),
        (NewType("Count", int), ["1,000"], [1000]),
        (bool, ["TRUE", " no ", "1"], [True, False, True]),
        (str, ["", " "], ["", " "]),
        (str | None, ["", " ", "None"], [None, None, "None"]),
        (Any, ["007", "[1]"], ["007", "[1]"]),
        (int | str, ["007"], ["007"]),
        (Mood, ["Calm ", "very angry"], [Mood.CALM, Mood.VERY_ANGRY]),
        (Literal["none", "A", "a", None], ["None", "A", "a", ""], ["none", "A", "a", None]),
        (Literal[1, -1] | Literal["x"], ["1", "-1", "X"], [1, -1, "x"]),
        (
            list[str],
            ['["a, b", "007"]', "['a', \"it's\"]", ""],
            [["a, b", "007"], ["a", "it's"], []],
        ),
        (
            list[str],
            ["May 3, 1998", "a, b; c", "d; e", "salt\\,pepper; f", "g"],
            [["May 3, 1998"], ["a, b", "c"], ["d", "e"], ["salt\\,pepper", "f"], ["g"]],
        ),
        *[(list[str], [f"a{mark}b", "c"], [["a", "b"], ["c"]]) for mark in ",;|\n"],
        (list[str], ["[2.50, 1, true]"], [["2.50", "1", "true"]]),
        (list[str], ["refund", "('a', 'b')"], [["refund"], ["a", "b"]]),
        (tuple[int, ...], ["1,2,3"], [(1, 2, 3)]),
        *[(list[float], [cell], [[1.5, 2]]) for cell in ("1,5; 2", "1.5,2")],
        (frozenset[Mood], ["CALM"], [{Mood.CALM}]),
        (dict[str, Any], ['{"a": true}', "{'a': None}"], [{"a": True}, {"a": None}]),
        (Order | list[Order], ['{"id": 1}', '[{"id": 2}]'], [Order(id=1), [Order(id=2)]]),
        (Point, ['{"x": 1}'], [Point(1)]),
        (Json[list[int]], ["[1]"], [[1]]),
        (Annotated[list[str], BeforeValidator(str.split)], ["a,b c"], [["a,b", "c"]]),
    ],
)
def test_a_cell_is_read_for_its_field(kind, cells, expected):
    assert load_column(kind, cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-01"],
        ["31/01/2024", "01/02/2024"],
        ["1/31/2024", "2/1/2024"],
        ["2024/1/31", "20240201"],
        ["31-Jan-2024", "February 1st, 2024"],
        ["2024-01-31 00:00:00", "1.2.2024"],
    ],
)
def test_dates_are_read_in_the_order_that_their_column_shows(cells):
    assert load_column(date, cells) == [date(2024, 1, 31), date(2024, 2, 1)]


def test_a_time_may_follow_a_date():
    cells = ["1/31/2024 12:05 AM", "2/1/2024 1:05:09 pm", "1 Feb 2024, 13:05Z", "1706745600"]
    assert load_column(datetime, cells) == [
        datetime(2024, 1, 31, 0, 5),
        datetime(2024, 2, 1, 13, 5, 9),
        datetime(2024, 2, 1, 13, 5, tzinfo=UTC),
        datetime(2024, 2, 1, tzinfo=UTC),
    ]


@pytest.mark.parametrize(
    ("kind", "cells", "separator", "expected"),
    [
        (float, ["1,234"], ",", "thousands mark or a decimal mark. Write 1234 or 1.2340"),
        (float, ["1.234"], ";", "thousands mark or a decimal mark"),
        (int, ["1.000"], ",", "thousands mark or a decimal mark"),
        (float, ["1.234", "1,5", "1.5"], ",", "thousands mark or a decimal mark"),
        (int, ["1.13543E+14"], ",", "a spreadsheet has rounded"),
        (int, ["1,5"], ",", "valid integer"),
        (float, ["NaN"], ",", "is not a number"),
        (float, [float("nan")], None, "is not a number"),
        (float | None, ["#DIV/0!"], ",", "found '#DIV/0!'"),
        (float, ["50%"], ",", "valid number"),
        (date, ["01/02/2024"], ",", "the day or the month first"),
        (date, ["01/02/2024", "13/01/2024", "01/13/2024"], ",", "the day or the month first"),
        (date, ["31/02/2024"], ",", "not a day of the calendar"),
        (date, ["1/31/24"], ",", "a year of four digits"),
        (date, ["1 Foo 2024"], ",", "is not a date"),
        (datetime, ["45322.5"], ",", "count of days"),
        (datetime, [45322], None, "count of days"),
        (Mood, ["furious"], ",", "'calm' or 'very_angry'; found 'furious'"),
        (Literal["A", "B"], ["A-"], ",", "found 'A-'"),
        (list[str], ["['a' 'b']"], ",", "Write it as JSON"),
        (list[str], ['["a"] ["b"]'], ",", "more follows"),
        (list[str], ['"a, b", c'], ",", "not clearly a list"),
        (list[str], ["a, b", "c; d"], ",", "list_separator="),
        (list[str], ["a|b", "c|d", "e; f"], ",", "list_separator="),
        (list[str], ["May 3, 1998"], ",", "list_separator="),
        (list[str], ["salt\\,pepper"], ",", "list_separator="),
        (list[str], ["spices (salt, pepper), oil"], ",", "list_separator="),
        (list[str], ["1,000 euros"], ",", "not clearly a list"),
        (list[str], ["a, b"], None, "not clearly a list"),
        (list[float], ["1,5"], ",", "not clearly a list"),
        (list[Order], ["1"], ",", "not clearly a list"),
        (list[Order], ['[{"id": 1}, {}]'], ",", "at 1.id: Field required"),
    ],
)
def test_an_ambiguous_cell_is_refused(kind, cells, separator, expected):
    with pytest.raises(ek.ConfigError) as raised:
        load_column(kind, cells, separator)
    first = str(raised.value).splitlines()[0]
    assert f"line {2 if separator else 1}, column 'value': " in first
    assert expected in first


def test_another_column_can_show_the_decimal_mark():
    class Row(BaseModel):
        count: int
        price: float

    Path("a.csv").write_text("count;price\n3.000;12,5\n")
    assert ek.load_rows("a.csv", Row) == [Row(count=3000, price=12.5)]


def test_a_blank_takes_the_default():
    assert load_column(int, ["", "2"], default=5) == [5, 2]
    assert load_column(int, [None, ""], None, default=5) == [5, 5]
    assert load_column(int | None, [None], None, default=5) == [None]


def test_json_values_keep_their_types():
    assert load_column(str | None, ["", 7, None], None) == ["", "7", None]
    assert load_column(Any, [None, {"a": [1]}], None) == [None, {"a": [1]}]
    assert load_column(Literal["1", "2"], [2], None) == ["2"]


@pytest.mark.parametrize("list_separator", [";", {"value": ";"}])
@pytest.mark.parametrize("separator", [",", None])
def test_list_separator_decides_a_column(list_separator, separator):
    cells = ["a, b", '"Go," he said; c|d']
    values = load_column(list[str], cells, separator, list_separator=list_separator)
    assert values == [["a, b"], ['"Go," he said', "c|d"]]


@pytest.mark.parametrize("list_separator", ["", 1, {"n": ";"}])
def test_a_wrong_list_separator_is_refused(list_separator):
    with pytest.raises(ek.ConfigError, match="list_separator"):
        load_column(list[str], ["a"], list_separator=list_separator)


def test_json_scalars_are_text_as_typed():
    cells = ['"Oslo"', "42", "2.5", "2.50", "1e3", "true"]
    lines = [f'{{"Text": {cell}, "texts": [{cell}], "other": 2.50}}' for cell in cells]
    Path("a.jsonl").write_text("\n".join(lines))
    model = create_model("Row", text=str, texts=list[str], other=Any)
    rows = [(row.text, *row.texts, row.other) for row in ek.load_rows("a.jsonl", model)]
    assert rows == [(cell.strip('"'), cell.strip('"'), 2.5) for cell in cells]


def test_a_field_validator_gets_the_cell_as_typed():
    class Row(BaseModel):
        steps: list[str]

        @field_validator("steps", mode="before")
        @classmethod
        def split_text(cls, text):
            return text.split(" > ")

    Path("a.csv").write_text('steps\n"a, b > c"\n')
    assert ek.load_rows("a.csv", Row)[0].steps == ["a, b", "c"]
