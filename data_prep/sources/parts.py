"""What an entry of `data.train_files` or `data.val_files` stands for."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.errors import DataError
from data_prep.paths import local_path
from data_prep.rows.reader import Record, dataset_records, read_records
from data_prep.sources.names import Name, Use

MEMORY = "memory:"
_HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)/\w[\w.-]*", re.ASCII)
# Whoever writes one of these means a path, and must not get a stranger's data set for it.
_FOLDER_NAMES = ("data", "dataset", "datasets", "input", "inputs", "output", "outputs", "tmp")
_FILE_NAME = re.compile(r".*\.(p(ar)?q\w*|arrow|\w*json\w*|[ct]sv|txt|xls\w?|ods|gz|zip|zst)", re.IGNORECASE)
_SLICED_SPLIT = re.compile(r":\w+\[[-\d%]*:[-\d%]*\]$")

_Read = Callable[[], Iterable[Record]]
# A list, since two threads may train on the same rows.
_in_memory: list[tuple[str, _Read]] = []


@dataclass(frozen=True)
class Source:
    """An entry's local files, or else the function that reads its rows."""

    files: list[str] = field(default_factory=list)
    read: _Read | None = None
    # What was chosen, for the plan. A file that is named itself needs none.
    description: str = ""

    def records(self, columns: Sequence[str] = ()) -> Iterator[tuple[str, Record]]:
        """Yield each record with its file. `columns` are those that a sheet's header is searched for."""
        if self.read:
            yield from (("", record) for record in self.read())
        for file in self.files:
            yield from ((file, record) for record in read_records(file, columns))


@contextmanager
def registered(name: str, read: _Read) -> Iterator[str]:
    """Let `name` stand for the records that `read` returns, within the block."""
    _in_memory.append(entry := (name, read))
    try:
        yield name
    finally:
        _in_memory.remove(entry)


def open_source(entry: str, use: Use = "training", say: Callable[[str], None] | None = None) -> Source:
    """Find an entry's rows. `use` chooses a split that it does not name, and `say` hears of a look-up."""
    if read := dict(_in_memory).get(entry):
        return Source(read=read)
    if entry.startswith(MEMORY):
        raise DataError(
            f"{entry} stands for rows that a Python program held in memory. Run that program again, or save "
            "the rows in a file and name it here."
        )
    if source := _local_source(entry, use):
        return source
    place, *words = entry.split(":")
    owner = match[1] if (match := _HUB_NAME.fullmatch(place)) else None
    if not owner or len(words) > 2 or owner.lower() in _FOLDER_NAMES or _FILE_NAME.fullmatch(place):
        raise _missing(entry)
    if Path(owner).is_dir():
        raise _missing(entry, f" The hub is not asked for it, as there is a folder {owner} here.")
    # A slip in the folder's name.
    holders = [path.partition("/")[0] for path in glob.glob(f"*/{place.partition('/')[2]}")]  # noqa: PTH207
    if similar := difflib.get_close_matches(owner, holders, 1, cutoff=0.7):
        raise _missing(entry, f" Did you mean {similar[0]}{entry.removeprefix(owner)}?")
    if say:
        say(f"{place} is not a path in {Path.cwd()}, so it is loaded from the hub.")
    return _hub_source(Name(place, tuple(words)), use)


def local_files(entries: Iterable[str]) -> Iterator[Path]:
    """The files that training would read. An entry that has none, or is wrong, is passed over."""
    for entry in entries:
        with suppress(DataError):
            yield from map(local_path, (_local_source(entry, "training") or Source()).files)


def _local_source(entry: str, use: Use) -> Source | None:
    # These functions take any text, also one that is too long for a path.
    exists, is_folder = os.path.lexists, os.path.isdir
    if exists(local_path(entry)) and not is_folder(local_path(entry)):
        return Source([entry])
    if _SLICED_SPLIT.search(entry) and not exists(local_path(entry)):
        raise DataError(
            f"{entry} slices a split, which is not supported. Name the whole split, and set "
            "data.train_max_samples, data.val_max_samples or data.val_fraction."
        )
    # A folder's own name may hold a colon.
    for place, *words in (entry.rsplit(":", count) for count in range(3)):
        if place and is_folder(local_path(place)):
            from data_prep.sources.folders import split_files

            files, name = split_files(Name(place, tuple(words)), use)
            return Source(list(map(str, files)), description=f"{name} ({_count(files)})")
        if words and exists(local_path(place)):
            raise DataError(
                f"{place} is one file, so it has no subset or split. Leave out :{':'.join(words)}."
            )
    if not glob.has_magic(entry):
        return None
    matches = sorted(glob.glob(str(local_path(entry)), recursive=True))  # noqa: PTH207
    if not (found := [match for match in matches if not is_folder(match)]):
        folders = " but only folders, which must be named one by one" if matches else ""
        raise DataError(f"{entry} matches no file{folders}. The current folder is {Path.cwd()}.")
    return Source(found, description=f"{entry} ({_count(found)})")


def _hub_source(name: Name, use: Use) -> Source:
    # These import `datasets`, which takes seconds that a run on files is spared.
    from data_prep.sources.folders import split_files
    from data_prep.sources.library import hub_split

    split = hub_split(name, use)
    description = f"the hub's {split.name}"
    if not split.sheets:
        return Source(read=lambda: dataset_records(split.rows, split.name), description=description)
    try:
        files, _ = split_files(split.sheets, use)
    except DataError:
        raise DataError(
            f"The hub's cache has no plain CSV files of {split.name}. Get them with `hf download "
            f"{name.place} --repo-type dataset`, or unpack them and name the files."
        ) from None
    return Source(list(map(str, files)), description=description)


def _count(files: Sequence[object]) -> str:
    return f"{len(files):,} file{'s' * (len(files) > 1)}"


def _missing(entry: str, note: str = "") -> DataError:
    return DataError(f"{entry} does not exist. Check the path; the current folder is {Path.cwd()}.{note}")
