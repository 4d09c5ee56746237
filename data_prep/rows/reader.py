"""The one reader of data files. Sheets and Arrow files are known by extension, the rest by content."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError, excerpt
from data_prep.paths import local_path
from data_prep.rows.arrow import BATCH_ROWS, arrow_rows
from data_prep.rows.json_stream import json_values
from data_prep.rows.sheet import sheet_rows

_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_EXTENSION = re.compile(r"\.(\w+)(\.gz)?$")
_SHEET_SEPARATORS = {"csv": ",", "tsv": "\t"}
_WORKBOOKS = ("xlsx", "xlsm", "xls", "ods", "numbers")
_ARROW_ERRORS = (pa.ArrowException, OSError, KeyError, ValueError, OverflowError)


@dataclass(frozen=True)
class Record:
    """One row of a file as plain Python values, and its place for messages."""

    where: str
    fields: dict[str, Any]
    from_parquet: bool = field(default=False, repr=False)
    # Parquet's columns of the JSON type, decoded. `fields` has their text.
    decoded: dict[str, Any] = field(default_factory=dict, repr=False)


def read_records(path: str | Path, columns: Sequence[str] = ()) -> Generator[Record, None, None]:
    """Stream the rows of a parquet, Arrow, JSON Lines, JSON array, CSV or TSV file. Text may be gzipped.

    A sheet's header is the line that names `columns[0]`, and all `columns` are found there in any case.
    """
    empty = True
    for record in _read(path, columns):
        empty = False
        yield record
    if empty:
        raise DataError(f"{path} has no rows. Check the step that wrote it.")


def _read(path: str | Path, columns: Sequence[str]) -> Iterator[Record]:
    extension = match[1] if (match := _EXTENSION.search(str(path).lower())) else None
    try:
        with local_path(path).open("rb") as file:
            if file.peek().startswith(_PARQUET_MAGIC):
                yield from _parquet_records(file, str(path))
            elif extension in _SHEET_SEPARATORS:
                yield from _sheet_records(file, str(path), columns, _SHEET_SEPARATORS[extension])
            elif extension == "arrow":
                yield from arrow_records(_arrow_batches(file), str(path))
            elif extension in _WORKBOOKS:
                raise DataError(f"{path} is a workbook. Save the sheet with the rows as CSV UTF-8.")
            else:
                with _as_text(file, "utf-8", "surrogateescape") as text:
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


def _as_text(file: io.BufferedReader, encoding: str, errors: str) -> io.TextIOWrapper:
    content = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
    # Windows PowerShell's `>` writes UTF-16.
    is_utf16 = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(content, encoding="utf-16" if is_utf16 else encoding, errors=errors)


def _sheet_records(
    file: io.BufferedReader, name: str, columns: Sequence[str], separator: str
) -> Iterator[Record]:
    try:
        with _as_text(file, "utf-8-sig", "strict") as text:
            yield from (Record(*row) for row in sheet_rows(text, name, columns, separator))
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise DataError(f"{name} is not UTF-8, near {near!r}. Save it as CSV UTF-8.") from None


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


def _arrow_batches(file: io.BufferedReader) -> Iterator[pa.RecordBatch]:
    yield from pa.ipc.open_stream(file)


def dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    """The rows of a `datasets.Dataset`. Its images stay bytes or paths."""
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    return arrow_records((batch for table in tables for batch in table.to_batches()), name)


def arrow_records(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Record]:
    """The rows of a table, with the values that `datasets` shows."""
    try:
        for where, fields, decoded in arrow_rows(batches, name):
            # Where objects with differing keys are kept as JSON, no gaps were filled.
            yield Record(where, fields | decoded, from_parquet=not decoded)
    except _ARROW_ERRORS as error:
        raise DataError(f"{name} is damaged ({excerpt(str(error), 120)}). Copy or save it again.") from None
