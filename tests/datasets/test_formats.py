"""gzip, YAML, Excel, Parquet and tables with no header give the same typed rows as CSV."""

import gzip
import zipfile
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import pyarrow
import pytest
import xlsxwriter
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from pydantic import BaseModel

import evalkit as ek


class Order(BaseModel):
    id: str
    price: float
    due: date
    is_paid: bool
    tags: list[str] = []


class Pair(BaseModel):
    prompt: str
    answer: str = "none"


ORDERS = [
    Order(id="007", price=1.234, due=date(2024, 1, 2), is_paid=False, tags=["no", "2.50"]),
    Order(id="8", price=3, due=date(2024, 2, 1), is_paid=True),
]
NAMES = ["id", "price", "due", "is_paid", "tags"]
BODY = "007,1.234,2024-01-02,no,no;2.50\n8,3,2024-02-01,yes,\n"
CELLS = [["007", 1.234, date(2024, 1, 2), False, "no;2.50"], [8, 3, date(2024, 2, 1), True]]
YAML = """\
- {id: 007, price: 1.234, due: 2024-01-02, is_paid: no, tags: [no, 2.50]}
- id: 8
  price: 3
  due: 2024-02-01
  is_paid: true
  tags:
"""


def load_content(name, content, model=Order, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ek.load_rows(name, model, **options)


def write_workbook(customize=None, **sheets):
    with xlsxwriter.Workbook("rows.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        if customize:
            customize(sheet)
    return "rows.xlsx"


def write_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), "rows.parquet", compression="zstd")
    return "rows.parquet"


def test_each_format_loads_with_and_without_gzip():
    table = pyarrow.Table.from_pylist([order.model_dump() for order in ORDERS])
    contents = {
        "rows.csv": f"{','.join(NAMES)}\n{BODY}".encode(),
        "rows.jsonl": "\n".join(order.model_dump_json() for order in ORDERS).encode(),
        "rows.YML": YAML.encode(),
        "rows.xlsx": Path(write_workbook(Orders=[["Report"], [], NAMES, *CELLS])).read_bytes(),
        "rows.parquet": Path(write_parquet(**table.to_pydict())).read_bytes(),
    }
    for name, content in contents.items():
        assert load_content(name, content) == ORDERS, name
        assert load_content(f"{name}.gz", gzip.compress(content)) == ORDERS, name


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv.gz", b"prompt\nHi", "Not a gzipped file"),
        ("a.csv.gz", gzip.compress(b"prompt\nHi\n", mtime=0)[:-6], "ended before"),
        ("a.gz", b"", "must end in"),
        ("a.xlsx", b"prompt\nHi", "as an Excel workbook"),
        ("a.parquet", b"prompt\nHi", "as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.yaml", "- prompt: a\n  prompt: b", "line 2: the key 'prompt' is repeated"),
        ("a.yaml", "- prompt: a\n- prompt: a: b", "line 2: cannot read the YAML"),
        ("a.yaml", "- prompt: a\n- prompt: \x01", "line 2: cannot read the YAML"),
        ("a.yaml", "- prompt: !!python/name:os.getcwd ''", "is not read"),
        ("a.yaml", "- prompt: {{name}}", "Quote a value"),
        ("a.yaml", "&a [*a]", "no earlier value"),
        ("a.yaml", "- Hi", "a row must be a mapping"),
        ("a.yaml", "# Nothing\n", "has no rows"),
        ("a.yaml", "a: [{prompt: x}]\nb: [{prompt: y}]", "lists under each of 'a', 'b'"),
        pytest.param("a.yaml", "[" * 100_000, "nesting depth|100 levels", id="deep"),
        pytest.param("a.yaml", "[" * 102 + "]" * 102, "more than 100 levels", id="limit"),
    ],
)
def test_an_invalid_file_is_explained(name, content, expected):
    with pytest.raises(ek.ConfigError, match=expected):
        load_content(name, content, Pair)


def test_a_table_with_no_header_needs_columns():
    with pytest.raises(ek.ConfigError, match=r"no header, name its columns in order with columns="):
        load_content("rows.csv", BODY)
    assert load_content("rows.csv", BODY, columns=NAMES) == ORDERS
    assert load_content("rows.csv", BODY.replace(",", "\t"), columns=NAMES) == ORDERS
    assert ek.load_rows(write_workbook(Orders=CELLS), Order, columns=NAMES) == ORDERS


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        ("Prompt,Answer\na,b\n", ["prompt", "answer"], "line 1: this is a header"),
        ("a,b\nc,d,e\n", ["prompt", "answer"], "line 2: the row has 3 cells, but columns= has 2"),
        ("a,b\n", ["prompt"], "line 1: the row has 2 cells"),
        ("a\n", "prompt", "must be a list"),
        ("a\n", ["text"], "needs the column 'prompt'"),
    ],
)
def test_columns_must_fit_the_table(content, names, expected):
    with pytest.raises(ek.ConfigError, match=expected):
        load_content("rows.csv", content, Pair, columns=names)


def test_yaml_scalars_follow_the_types_of_nested_fields():
    class Row(BaseModel):
        pairs: list[Pair]
        labels: dict[str, str]
        choice: Literal["true", "1.10"]
        count: int
        data: Any

    text = """
    defaults: &defaults {count: 010, choice: true}
    cases:
      - <<: *defaults
        choice: 1.10
        pairs: [{prompt: 1.10, answer: true}]
        labels: {no: 12:30, 1: 1e3}
        data: [no, 007, 7, true, '7', ~]
    """
    assert load_content("a.yaml", text, Row) == [
        Row(
            pairs=[Pair(prompt="1.10", answer="true")],
            labels={"no": "12:30", "1": "1e3"},
            choice="1.10",
            count=10,
            data=["no", "007", 7, True, "7", None],
        )
    ]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=4), st.booleans())
def test_yaml_text_round_trips(prompts, as_documents):
    rows = [{"prompt": prompt} for prompt in prompts]
    text = yaml.safe_dump_all(rows) if as_documents else yaml.safe_dump(rows)
    assert [row.prompt for row in load_content("a.yaml", text, Pair)] == prompts


def test_a_workbook_with_several_matching_sheets_needs_sheet():
    notes, first, second = [["Notes"]], [["prompt"], ["a"]], [["prompt"], ["b"]]
    assert ek.load_rows(write_workbook(Notes=notes, Train=first), Pair) == [Pair(prompt="a")]
    path = write_workbook(Notes=notes, Train=first, Test=second)
    with pytest.raises(ek.ConfigError, match=r"sheets 'Train', 'Test'\. Pass sheet="):
        ek.load_rows(path, Pair)
    with pytest.raises(ek.ConfigError, match="has no sheet 'Dev'"):
        ek.load_rows(path, Pair, sheet="Dev")
    assert ek.load_rows(path, Pair, sheet="Test") == [Pair(prompt="b")]


def test_merged_cells_apply_to_each_row():
    rows = [["prompt", "answer"], ["a"], [0.1 + 0.2]]
    path = write_workbook(lambda sheet: sheet.merge_range("B2:B3", "x"), Data=rows)
    assert ek.load_rows(path, Pair) == [
        Pair(prompt="a", answer="x"),
        Pair(prompt="0.3", answer="x"),
    ]


@pytest.mark.parametrize(("result", "expected"), [("#N/A", "the error #N/A"), ("", "no saved")])
def test_a_formula_without_a_value_is_rejected(result, expected):
    rows = [["prompt", "answer"], ["a"]]
    path = write_workbook(lambda sheet: sheet.write_formula("B2", "=Z9", None, result), Data=rows)
    with pytest.raises(ek.ConfigError, match=f"sheet 'Data', row 2: 'answer' has .*{expected}"):
        ek.load_rows(path, Pair)


def test_parquet_types_convert_to_the_fields():
    class Row(BaseModel):
        day: str
        amount: str
        score: float
        counts: dict[str, int]

    path = write_parquet(
        Day=[date(2024, 1, 2)],
        amount=[Decimal("2.50")],
        score=pyarrow.array([0.1], pyarrow.float32()),
        counts=pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        image=[b"\xff"],
    )
    assert ek.load_rows(path, Row) == [
        Row(day="2024-01-02", amount="2.50", score=0.1, counts={"a": 1})
    ]
    with pytest.raises(ek.ConfigError, match="row 2, column 'prompt'"):
        ek.load_rows(write_parquet(prompt=["a", None]), Pair)


def test_small_files_that_expand_past_a_limit_are_rejected(monkeypatch):
    monkeypatch.setattr("evalkit.datasets.raw_table.MAX_FILE_BYTES", 2**20)
    Path("rows.csv.gz").write_bytes(gzip.compress(b"prompt\n" + b"a\n" * 2**20))
    with zipfile.ZipFile("padded.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 2**21)
    repeated = ["x" * 30_000] * 100
    workbook = write_workbook(Data=[["prompt"], *([text] for text in repeated)])
    for path in ("rows.csv.gz", "padded.xlsx", workbook, write_parquet(prompt=repeated)):
        with pytest.raises(ek.ConfigError, match="decompresses to more than the limit"):
            ek.load_rows(path, Pair)


def test_a_distant_cell_and_nested_aliases_are_rejected():
    path = write_workbook(lambda sheet: sheet.write("XFD20000", "x"), Data=[["prompt"], ["a"]])
    with pytest.raises(ek.ConfigError, match="the limit is 20,000,000"):
        ek.load_rows(path, Pair)
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(12)]
    with pytest.raises(ek.ConfigError, match="aliases expand to more than"):
        load_content("a.yaml", "\n".join(["a0: &a0 x", *levels]), Pair)
