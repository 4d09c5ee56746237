"""Writing train.parquet and test.parquet so that a failure leaves the earlier pair as it was."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError

Split = Literal["train", "test"]
SplitRow = tuple[Split, dict[str, Any]]
SPLITS: tuple[Split, ...] = ("train", "test")

_ROW_GROUP_BYTES = 1 << 23
# In memory, a short row takes many times its saved size.
_ROW_GROUP_ROWS = 8192
_WRITER_MARK = b"cohort.data_prep"


def output_file(folder: Path, split: Split) -> Path:
    return folder / f"{split}.parquet"


def is_output(path: Path) -> bool:
    """Whether a preprocessor wrote this file."""
    try:
        return _WRITER_MARK in (pq.read_schema(path).metadata or {})
    except (pa.ArrowException, OSError):
        return False


def write_splits(folder: Path, rows: Iterable[SplitRow]) -> Counter[Split]:
    """Replace the folder's pair of files and count the rows of each. A split with no rows gets no file."""
    counts: Counter[Split] = Counter()
    try:
        for split in SPLITS:
            if output_file(folder, split).is_dir():
                raise DataError(f"{output_file(folder, split)} is a folder. Choose another --local_save_dir.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".incomplete-", dir=folder) as name:
            staging = Path(name)
            with ExitStack() as stack:
                writers = {
                    split: stack.enter_context(closing(_RowWriter(output_file(staging, split))))
                    for split in SPLITS
                }
                for split, fields in rows:
                    writers[split].add(fields)
                    counts[split] += 1
                for writer in writers.values():
                    writer.flush()
            _publish(staging, folder)
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder}: {error.strerror or error}. Choose another --local_save_dir."
        ) from None
    return counts


def _publish(staging: Path, folder: Path) -> None:
    # The old test file leaves first: beside a new train file it could hold rows that are trained on.
    test, old_test = output_file(folder, "test"), staging / "old_test"
    if test.exists():
        test.replace(old_test)
    try:
        output_file(staging, "train").replace(output_file(folder, "train"))
    except OSError:
        if old_test.exists():
            old_test.replace(test)
        raise
    if output_file(staging, "test").exists():
        output_file(staging, "test").replace(test)


def _nulls_as_text(kind: pa.DataType) -> pa.DataType:
    """Every optional field that a preprocessor writes is text, which the first rows may not show."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_nulls_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_null(kind) else kind


class _RowWriter:
    """A parquet file written in groups of bounded size. The first group fixes the column types."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: pq.ParquetWriter | None = None
        self._schema: pa.Schema | None = None
        self._pending: list[dict[str, Any]] = []
        self._pending_bytes = 0

    def add(self, fields: dict[str, Any]) -> None:
        self._pending.append(fields)
        # The quickest measure of a nested value: str() would take half of a conversion's time.
        self._pending_bytes += len(pickle.dumps(fields))
        if self._pending_bytes >= _ROW_GROUP_BYTES or len(self._pending) >= _ROW_GROUP_ROWS:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        if self._file is None:
            self._schema = pa.schema(_nulls_as_text(pa.infer_type(self._pending)), {_WRITER_MARK: b"1"})
            self._file = pq.ParquetWriter(self._path, self._schema)
        self._file.write_table(pa.Table.from_pylist(self._pending, self._schema))
        self._pending, self._pending_bytes = [], 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
