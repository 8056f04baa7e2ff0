"""Rows from a Parquet file."""

from datetime import date, time
from decimal import Decimal
from io import BytesIO
from typing import Any
from uuid import UUID

import pyarrow
from pyarrow import parquet

from evalkit.datasets.columns import Columns, FieldKind
from evalkit.datasets.raw_table import MAX_FILE_BYTES, RawTable, check_cell_count, check_size

_MAX_BATCH_ROWS = 4096


def read_parquet(content: bytes, source: str, columns: Columns) -> RawTable:
    """Read the columns that the model uses. Others, which may hold images, are not decompressed."""
    table = RawTable(source, unit="row")
    try:
        _read_rows(parquet.ParquetFile(BytesIO(content)), table, columns)
    except (pyarrow.ArrowException, OSError, OverflowError, KeyError, ValueError) as error:
        raise table.create_file_error(error, "Parquet") from None
    return table


def _read_rows(file: Any, table: RawTable, columns: Columns) -> None:
    names: list[str] = file.schema_arrow.names
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name")
    selected = [name for name in names if columns.allows_extra or columns.find(name)]
    empty_row = dict.fromkeys(names)
    check_cell_count(file.metadata.num_rows, table.source)
    # On damaged column metadata this raises, whereas `RowGroupMetaData.column` aborts the process.
    file.scan_contents(selected or names[:1])
    batch_size = _choose_batch_size(file.metadata, selected, table.source)
    text_names = [
        name
        for name in selected
        if (column := columns.find(name)) and column.field_type.kind is FieldKind.TEXT
    ]
    byte_count = 0
    for batch in file.iter_batches(batch_size, columns=selected or names[:1], use_threads=False):
        arrays = [_normalize_array(array) for array in batch.columns]
        byte_count += sum(array.nbytes for array in arrays)
        check_size(byte_count, table.source)
        normalized = pyarrow.RecordBatch.from_arrays(arrays, batch.schema.names)
        for row in normalized.to_pylist(maps_as_pydicts="strict"):
            row.update((name, _format_cell(row[name])) for name in text_names)
            table.add(len(table.rows) + 1, empty_row | row)


def _choose_batch_size(metadata: Any, names: list[str], source: str) -> int:
    """Check the declared sizes, and return a row count whose decoded size is within the limit."""
    prefixes = tuple(f"{name}." for name in names)
    paths = (metadata.schema.column(index).path for index in range(metadata.num_columns))
    indexes = [index for index, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    value_count, group_sizes = 0, [1]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = [group.column(index) for index in indexes]
        value_count += sum(chunk.num_values for chunk in chunks)
        group_sizes.append(sum(chunk.total_uncompressed_size for chunk in chunks))
    check_cell_count(value_count, source)
    check_size(sum(group_sizes), source)
    # With dictionary encoding, each row may repeat a value as large as its whole row group.
    return min(_MAX_BATCH_ROWS, MAX_FILE_BYTES // max(group_sizes))


def _normalize_array(array: Any) -> Any:
    if pyarrow.types.is_dictionary(array.type):
        return array.dictionary_decode()
    if pyarrow.types.is_float32(array.type):  # A direct cast makes 0.1 into 0.10000000149.
        return array.cast(pyarrow.string()).cast(pyarrow.float64())
    return array


def _format_cell(value: object) -> object:
    if isinstance(value, (date, time)):
        return value.isoformat()
    return str(value) if isinstance(value, (Decimal, UUID)) else value
