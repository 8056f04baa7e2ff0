"""Datasets in each format except Parquet."""

import gzip
import io
import zipfile
from datetime import date
from functools import partial
from typing import Literal

import xlsxwriter
from pydantic import BaseModel

import evalkit as ek
from stresses.samples import Parser, create_file_reader, encode_json

_ROW = {"id": 1, "text": 'Hé, "you"', "amount": 1.5, "due": "2024-01-02", "tags": ["a"]}
_CSV = (
    'Title\n\nid;text;amount;due;tags\n1;"Hé ""x""\ny";1,5;13.02.2024;["a"]\n2;b;2;2024-01-02;a\n'
)
_YAML = b"""defaults: &row {amount: 1.5, due: 2024-01-02, tags: [a, "b"]}
data:\n- <<: *row\n  id: 1\n  text: |\n    One\n- {<<: *row, id: !!int "2", text: 'No', level: high}
"""
_WORKBOOK_PARTS = ("worksheets/sheet1", "sharedStrings", "styles", "workbook")


class Row(BaseModel):
    id: int
    text: str
    amount: float
    due: date
    tags: list[str]
    level: Literal["low", "high"] = "low"


def create_row_reader(name):
    return create_file_reader(name, partial(ek.load_rows, model=Row))


def list_parsers():
    workbook, csv = _create_workbook(), _CSV.encode()
    parsers = {
        "CSV": Parser(csv, create_row_reader("a.csv")),
        "TSV": Parser(csv.replace(b";", b"\t"), create_row_reader("a.tsv")),
        "gzipped CSV": Parser(
            gzip.compress(csv, mtime=0), create_row_reader("a.csv.gz"), fixed=True
        ),
        "JSON rows": Parser({"data": [_ROW, _ROW]}, create_row_reader("a.json")),
        "JSON Lines": Parser((encode_json(_ROW) + b"\n") * 2, create_row_reader("a.jsonl")),
        "YAML": Parser(_YAML, create_row_reader("a.yaml")),
        "YAML values": Parser([_ROW, _ROW], create_row_reader("a.yaml")),
        "workbook archive": Parser(workbook, create_row_reader("a.xlsx"), fixed=True),
    }
    with zipfile.ZipFile(io.BytesIO(workbook)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name in (f"xl/{part}.xml" for part in _WORKBOOK_PARTS):
        parsers[f"workbook {name}"] = Parser(members[name], partial(_read_workbook, members, name))
    return parsers


def _create_workbook():
    with xlsxwriter.Workbook(content := io.BytesIO(), {"in_memory": True}) as workbook:
        workbook.set_properties({"created": date(2024, 1, 2)})
        sheet, date_format = workbook.add_worksheet(), workbook.add_format({"num_format": 14})
        sheet.write_row(0, 0, list(_ROW))
        sheet.merge_range("B2:B3", "Hé")
        for index in (1, 2):
            sheet.write(index, 0, index)
            sheet.write_formula(index, 2, "=A2/2", value=0.5)
            sheet.write_datetime(index, 3, date(2024, 1, 2), date_format)
            sheet.write(index, 4, "a, b")
    return content.getvalue()


def _read_workbook(members, name, raw):
    """Read a valid archive in which the member `name` has the content `raw`."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for member in (members | {name: raw}).items():
            archive.writestr(*member)
    return create_row_reader("a.xlsx")(content.getvalue())
