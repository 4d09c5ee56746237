"""What an entry of `data.train_files` or `data.val_files` stands for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from data_prep.errors import DataError
from data_prep.rows.reader import Record, read_records

MEMORY = "memory:"

_Read = Callable[[], Iterable[Record]]
# A list, since two threads may train on the same rows.
_in_memory: list[tuple[str, _Read]] = []


@contextmanager
def registered(name: str, read: _Read) -> Iterator[str]:
    """Let `name` stand for the records that `read` returns, within the block."""
    _in_memory.append(entry := (name, read))
    try:
        yield name
    finally:
        _in_memory.remove(entry)


def records_of(name: str) -> Iterable[Record]:
    if not name.startswith(MEMORY):
        return read_records(name)
    if read := dict(_in_memory).get(name):
        return read()
    raise DataError(
        f"{name} stands for rows that a Python program held in memory. Run that program again, or save the "
        "rows in a file and name it here."
    )
