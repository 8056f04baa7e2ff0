"""Seeded fuzzing: what was written reads back, and damage gives rows or a ConfigError."""

import csv
import json
import random
from datetime import date
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import evalkit as ek

ROUNDS = 400


class Row(BaseModel):
    id: int
    text: str
    amount: float
    due: date
    tags: list[str]
    level: Literal["low", "high"] = "low"


texts = st.text(
    st.sampled_from(',;\t|"\n [') | st.characters(codec="utf-8", exclude_characters="\r")
)
rows = st.builds(
    Row, text=texts, amount=st.floats(allow_nan=False), tags=st.lists(texts, max_size=2)
)


def write_rows(path, records, separator=",", encoding="utf-8"):
    cells = [dict(record) | {"due": str(record.due)} for record in records]
    with path.open("w", newline="", encoding=encoding) as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(Row.model_fields), delimiter=separator)
            writer.writeheader()
            writer.writerows(row | {"tags": json.dumps(row["tags"])} for row in cells)
        elif path.suffix == ".json":
            json.dump({"data": cells}, file, indent=1, ensure_ascii=False)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in cells)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(rows, min_size=1, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_was_written_reads_back(records, encoding):
    for name, separator in [("a.csv", ","), ("a.csv", "|"), ("a.json", ""), ("a.jsonl", "")]:
        write_rows(Path(name), records, separator, encoding)
        assert ek.load_rows(name, Row) == records


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.csv", "\t"), ("a.json", ""), ("a.jsonl", "")]
)
def test_a_corrupt_file_gives_rows_or_a_config_error(name, separator):
    path, generator = Path(name), random.Random(name + separator)
    sample = Row(id=1, text='Hé, "you"\nthere', amount=1.234, due=date(2024, 1, 2), tags=["a"])
    write_rows(path, [sample] * 3, separator)
    clean = path.read_bytes()
    fragments = [*(bytes([b]) for b in b"\",;\t\n\r[]{}:'\\-./e9 \0\xff"), b"", b"sep=,\n", b"null"]
    loaded = 0
    for _ in range(ROUNDS):
        corrupted = bytearray(clean)
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(corrupted) + 1)
            corrupted[index : index + generator.choice([0, 0, 1, 5, 60])] = generator.choice(
                fragments
            )
        path.write_bytes(corrupted)
        try:
            assert all(isinstance(row, Row) for row in ek.load_rows(path, Row))
            loaded += 1
        except ek.ConfigError as error:
            assert name in str(error)
    assert 0 < loaded < ROUNDS
