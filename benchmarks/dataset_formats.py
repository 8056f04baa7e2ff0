"""The CPU time of `load_rows` for each file format, at two sizes."""

import csv
import gzip
import json
import tempfile
import time
from pathlib import Path

import pyarrow
import xlsxwriter
from pyarrow import parquet
from pydantic import BaseModel

import evalkit as ek

ROW_COUNTS = (5_000, 50_000)


class Row(BaseModel):
    id: str
    question: str
    score: float


def write_files(directory: Path, row_count: int) -> list[Path]:
    rows = [
        {"id": f"{n:07}", "question": f"Where is order {n}, please?", "score": n / 4}
        for n in range(row_count)
    ]
    grid = [list(rows[0]), *(list(row.values()) for row in rows)]
    with gzip.open(directory / "rows.csv.gz", "wt", newline="") as stream:
        csv.writer(stream).writerows(grid)
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    template = "- id: {id}\n  question: {question}\n  score: {score}\n"
    (directory / "rows.yaml").write_text("".join(map(template.format_map, rows)))
    parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "rows.parquet")
    with xlsxwriter.Workbook(directory / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, cells in enumerate(grid):
            sheet.write_row(index, 0, cells)
    return sorted(directory.iterdir())


def main() -> None:
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            for path in write_files(Path(directory), row_count):
                start_seconds = time.process_time()
                assert len(ek.load_rows(path, Row)) == row_count
                microseconds = (time.process_time() - start_seconds) / row_count * 1e6
                print(f"{path.name:14}{row_count:8,} rows{microseconds:7.1f} us a row")


if __name__ == "__main__":
    main()
