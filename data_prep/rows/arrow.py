"""Rows out of Arrow batches, which parquet, `datasets` and pyarrow all yield."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from data_prep.errors import DataError

BATCH_ROWS = 256
MAX_ROW_BYTES = 1 << 26

Fields = dict[str, Any]


def arrow_rows(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[tuple[str, Fields, Fields]]:
    """Yield each row's place, its values as they are stored, and its columns of Arrow's JSON type decoded.

    `datasets` gives that type to values of mixed types, and to objects whose keys differ.
    """
    row = 0
    for whole in batches:
        json_columns = [column for column in whole.schema if _holds_json(column.type)]
        for start in range(0, len(whole), BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            _check_row_sizes(batch, name, row)
            for fields in batch.to_pylist(maps_as_pydicts="strict"):
                row += 1
                decoded = {column.name: _decoded(fields[column.name], column.type) for column in json_columns}
                yield f"{name}, row {row}", fields, decoded


def _holds_json(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(_holds_json, children))


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if value is not None and pa.types.is_struct(kind):
        return {child.name: _decoded(value[child.name], child.type) for child in kind}
    if isinstance(value, list) and kind.num_fields == 1:
        return [_decoded(item, kind.field(0).type) for item in value]
    return value


def _check_row_sizes(batch: pa.RecordBatch, name: str, rows_before: int) -> None:
    if batch.nbytes <= MAX_ROW_BYTES:
        return
    for index in range(len(batch)):
        if batch.slice(index, 1).nbytes > MAX_ROW_BYTES:
            raise DataError(
                f"{name}, row {rows_before + index + 1} is larger than {MAX_ROW_BYTES:,} bytes. "
                "Give each example its own row."
            )
