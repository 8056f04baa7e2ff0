"""Input with which the fuzzer of `make stress` once crashed or stalled a parser."""

import io
import zipfile
from pathlib import Path

import pyarrow
import pydantic
import pytest
from pyarrow import parquet

import evalkit as ek
from evalkit.audit.lockfile import read_lock
from evalkit.config import read_config
from evalkit.gate import junit
from evalkit.gate.test_integrity.source_tests import parse_source_tests


@pytest.mark.parametrize("read", [read_config, lambda: read_lock(Path("evalkit.toml"))])
def test_toml_with_too_long_a_number_is_refused(read):
    Path("evalkit.toml").write_text(f"repeats = {'9' * 5000}")
    with pytest.raises(ek.ConfigError, match="digits"):
        read()


def test_messages_must_be_a_list():
    with pytest.raises(ek.ConfigError, match="list of messages"):
        ek.Reply.from_messages(None)


def test_reasoning_that_is_not_text_is_kept_as_json():
    message = {"role": "assistant", "content": "Hi", "reasoning_content": ["a"]}
    assert ek.Reply.from_messages([message]).reasoning == '["a"]'


def test_a_test_report_in_an_unknown_encoding_is_unreadable():
    Path("a.xml").write_text('<?xml version="1.0" encoding="klingon"?><testsuites/>')
    with pytest.raises(ValueError, match="klingon"):
        list(junit.read_report(Path("a.xml"), Path()))


def test_an_unclosed_title_of_backslashes_is_passed_over():
    text = "it('" + "\\" * 200 + "\nit('b', () => {});\n"
    assert [test.name for test in parse_source_tests("a.test.js", text)] == ["b"]


class Row(pydantic.BaseModel):
    tags: list[str]


@pytest.mark.parametrize(
    ("index", "byte"), [(-5, 4), (-73, zipfile.ZIP_BZIP2)], ids=["offset", "compression"]
)
def test_a_workbook_with_a_damaged_central_directory_is_refused(index, byte):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    content = bytearray(stream.getvalue())
    content[index] = byte
    Path("a.xlsx").write_bytes(content)
    with pytest.raises(ek.ConfigError, match="Excel workbook"):
        ek.load_rows("a.xlsx", Row)


def test_parquet_with_damaged_column_metadata_is_refused_and_does_not_abort():
    parquet.write_table(pyarrow.table({"tags": [["a"]]}), stream := io.BytesIO())
    # In the schema, `optional` becomes `required`, which the column's statistics contradict.
    content = stream.getvalue().replace(b"\x02\x18\x07element", b"\x00\x18\x07element")
    Path("a.parquet").write_bytes(content)
    with pytest.raises(ek.ConfigError, match="histogram size mismatch"):
        ek.load_rows("a.parquet", Row)
