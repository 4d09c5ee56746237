"""Rows that a Python program hands over, under a name that the config can hold in place of a file."""

import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from data_prep.errors import DataError, excerpt
from data_prep.rows.reader import Record, arrow_records, dataset_records
from data_prep.sources.parts import MEMORY, registered

_KINDS = "a list of dicts, a DataFrame, a datasets.Dataset, a pyarrow Table or a path"


@contextmanager
def as_source(data: Any, label: str) -> Iterator[list[str]]:
    """Yield the value for `data.train_files` or `data.val_files` that stands for `data` within the block.

    Rows are named after their content, so that a program that is run again resumes its run, and one with
    other rows does not. `label` is the argument's name, for messages.
    """
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        yield list(map(os.fspath, paths))
        return
    read = _reader(data, label)
    digest, is_empty = hashlib.sha256(), True
    for record in read():
        digest.update(ascii(record.fields).encode())
        is_empty = False
    if is_empty:
        raise DataError(f"{label} has no rows.")
    with registered(f"{MEMORY}{label}-{digest.hexdigest()[:16]}", read) as name:
        yield [name]


def _reader(data: Any, label: str) -> Callable[[], Iterable[Record]]:
    # Whoever holds a Dataset has imported the library. Others are spared the seconds that this takes.
    if datasets := sys.modules.get("datasets"):
        if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
            raise DataError(f"{label} has the splits {', '.join(data)}. Give one, as in dataset['train'].")
        if isinstance(data, datasets.IterableDataset):
            raise DataError(
                f"{label} is an IterableDataset, which may have no end, and all rows are read at start. "
                "Load it without streaming, or give list(dataset.take(N))."
            )
        # A transform, as from `set_transform`, is applied only to rows that are read one by one.
        if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
            return lambda: dataset_records(data, label)
    if isinstance(data, pa.Table):
        return lambda: arrow_records(data.to_batches(), label)
    if isinstance(data, pd.DataFrame):
        data = _frame_rows(data, label)
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise DataError(f"{label} is a {type(data).__name__}, but must be {_KINDS}.")
    # A copy, as a notebook may change its rows while a run reads them.
    records = [_record(row, f"{label}, row {number}") for number, row in enumerate(data, 1)]
    return lambda: records


def _frame_rows(frame: pd.DataFrame, label: str) -> Iterator[dict[str, Any]]:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{label} has two columns named {excerpt(repeated)}. Rename one.")
    # pandas writes a missing value as NaN, NA or NaT, by the column's type.
    for row in frame.to_dict("records"):
        yield {
            str(name): None if pd.api.types.is_scalar(value) and pd.isna(value) else value
            for name, value in row.items()
        }


def _record(row: Any, where: str) -> Record:
    if not isinstance(row, Mapping):
        raise DataError(f'{where} is {excerpt(row)}, but a row must be a dict, like {{"prompt": ...}}.')
    # pandas reads parquet's lists as arrays of objects, whose gaps are filled with null as in the file.
    from_parquet = any(isinstance(value, np.ndarray) and value.dtype == object for value in row.values())
    try:
        return Record(
            where, {str(k): _plain(value, f"{where}: {k}") for k, value in row.items()}, from_parquet
        )
    except RecursionError:
        raise DataError(f"{where} contains itself, or is nested too deeply.") from None


def _plain(value: Any, where: str) -> Any:
    """Copy a value as one that a file could hold: any process can read it, and describes it alike."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, Mapping):
        return {_plain(key, where): _plain(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, where) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item, where) for item in value)
    # NumPy's arrays and scalars, and tensors.
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), where)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        value.save(content := io.BytesIO(), "PNG" if value.mode != "CMYK" else "TIFF")
        return {"bytes": content.getvalue()}
    if type(value).__module__.partition(".")[0] in ("datetime", "decimal", "fractions", "pandas", "uuid"):
        return value
    raise DataError(
        f"{where} holds a {type(value).__name__}. A row can hold text, numbers, dates, images, and lists and "
        "dicts of these. Convert the value, or leave out the column."
    )
