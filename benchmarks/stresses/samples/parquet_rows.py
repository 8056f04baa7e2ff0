"""Parquet datasets. They have their own process, since pyarrow maps much of the address space."""

import io
from datetime import date

import pyarrow
from pyarrow import parquet

from stresses.samples import Parser
from stresses.samples.rows import create_row_reader


def list_parsers():
    row = {"text": "Hé", "amount": 1.5, "due": date(2024, 1, 2), "tags": ["a", "b"]}
    table = pyarrow.Table.from_pylist([row | {"id": index} for index in range(3)])
    parsers = {}
    for compression in ("none", "snappy"):
        parquet.write_table(table, content := io.BytesIO(), compression=compression)
        read = create_row_reader("a.parquet")
        parsers[f"Parquet, {compression}"] = Parser(content.getvalue(), read, fixed=True)
    return parsers
