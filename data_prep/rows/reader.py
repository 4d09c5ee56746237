"""The one reader of data files. The format is found from a file's content, not its name."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError, excerpt
from data_prep.paths import local_path
from data_prep.rows.arrow import BATCH_ROWS, arrow_rows
from data_prep.rows.json_stream import json_values

_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_ARROW_ERRORS = (pa.ArrowException, OSError, KeyError, ValueError, OverflowError)


@dataclass(frozen=True)
class Record:
    """One row of a file as plain Python values, and its place for messages."""

    where: str
    fields: dict[str, Any]
    from_parquet: bool = field(default=False, repr=False)
    # Parquet's columns of the JSON type, decoded. `fields` has their text.
    decoded: dict[str, Any] = field(default_factory=dict, repr=False)


def read_records(path: str | Path) -> Generator[Record, None, None]:
    """Stream the rows of a parquet, JSON Lines or JSON array file; the last two may be gzipped."""
    empty = True
    for record in _read(path):
        empty = False
        yield record
    if empty:
        raise DataError(f"{path} has no rows. Check the step that wrote it.")


def _read(path: str | Path) -> Iterator[Record]:
    try:
        with local_path(path).open("rb") as file:
            if file.peek().startswith(_PARQUET_MAGIC):
                yield from _parquet_records(file, str(path))
            else:
                with _as_text(file) as text:
                    yield from _json_records(text, str(path))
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


def _json_records(text: io.TextIOWrapper, name: str) -> Iterator[Record]:
    for where, value in json_values(text, name):
        if not isinstance(value, dict):
            raise DataError(
                f'{where} is {excerpt(value)}, but a row must be an object, like {{"prompt": ...}}.'
            )
        yield Record(where, value)


def _parquet_records(file: io.BufferedReader, name: str) -> Iterator[Record]:
    try:
        batches = pq.ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False)
        for where, fields, decoded in arrow_rows(batches, name):
            yield Record(where, fields, True, decoded)
    except _ARROW_ERRORS as error:
        raise DataError(
            f"{name} is a damaged or incomplete parquet file ({excerpt(str(error), 120)}). "
            "Copy or export it again."
        ) from None


def arrow_records(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Record]:
    """The rows of a table, with the values that `datasets` shows."""
    try:
        for where, fields, decoded in arrow_rows(batches, name):
            # Where objects with differing keys are kept as JSON, no gaps were filled.
            yield Record(where, fields | decoded, from_parquet=not decoded)
    except _ARROW_ERRORS as error:
        raise DataError(f"{name} is damaged ({excerpt(str(error), 120)}). Copy or save it again.") from None
