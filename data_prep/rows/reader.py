"""The one reader of data files. The format is found from a file's content, not its name."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError, excerpt
from data_prep.paths import local_path
from data_prep.rows.json_stream import json_values

_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_BATCH_ROWS = 256
MAX_PARQUET_ROW_BYTES = 1 << 26


@dataclass(frozen=True)
class Record:
    """One row of a file as plain Python values, and its place for messages."""

    where: str
    fields: dict[str, Any]
    from_parquet: bool = field(default=False, repr=False)


def read_records(path: str | Path) -> Generator[Record, None, None]:
    """Stream the rows of a parquet, JSON Lines or JSON array file; the last two may be gzipped."""
    empty = True
    for where, value, from_parquet in _read_values(path):
        if not isinstance(value, dict):
            raise DataError(
                f'{where} is {excerpt(value)}, but a row must be an object, like {{"prompt": ...}}.'
            )
        empty = False
        yield Record(where, value, from_parquet)
    if empty:
        raise DataError(f"{path} has no rows. Check the step that wrote it.")


def _read_values(path: str | Path) -> Iterator[tuple[str, Any, bool]]:
    try:
        with local_path(path).open("rb") as file:
            if file.peek().startswith(_PARQUET_MAGIC):
                yield from ((*row, True) for row in _parquet_rows(file, str(path)))
            else:
                with _as_text(file) as text:
                    yield from ((*row, False) for row in json_values(text, str(path)))
    except FileNotFoundError:
        raise DataError(
            f"{path} does not exist. Check the path; the current folder is {Path.cwd()}."
        ) from None
    except IsADirectoryError:
        raise DataError(f"{path} is a folder. Name a parquet or JSON file in it.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError, UnicodeError) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    content = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
    # Windows PowerShell's `>` writes UTF-16.
    is_utf16 = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(content, encoding="utf-16" if is_utf16 else "utf-8", errors="surrogateescape")


def _parquet_rows(file: io.BufferedReader, name: str) -> Iterator[tuple[str, Any]]:
    row = 0
    try:
        for batch in pq.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            _check_row_sizes(batch, name, row)
            for fields in batch.to_pylist(maps_as_pydicts="strict"):
                row += 1
                yield f"{name}, row {row}", fields
    except (pa.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
        raise DataError(
            f"{name} is a damaged or incomplete parquet file ({excerpt(str(error), 120)}). "
            "Copy or export it again."
        ) from None


def _check_row_sizes(batch: pa.RecordBatch, name: str, rows_before: int) -> None:
    if batch.nbytes <= MAX_PARQUET_ROW_BYTES:
        return
    for index in range(len(batch)):
        if batch.slice(index, 1).nbytes > MAX_PARQUET_ROW_BYTES:
            raise DataError(
                f"{name}, row {rows_before + index + 1} is larger than {MAX_PARQUET_ROW_BYTES:,} bytes. "
                "Give each example its own row."
            )
