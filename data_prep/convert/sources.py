"""Where a preprocessor's records come from: a file, a folder or a public data set."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.convert.output import is_output
from data_prep.errors import DataError, excerpt
from data_prep.paths import local_path
from data_prep.rows.reader import Record, read_records

_DATA_FILE = re.compile(r"\.(parquet|(json|jsonl|ndjson)(\.gz)?)$", re.IGNORECASE)
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json")
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation")


@dataclass(frozen=True)
class HubDataset:
    name: str
    config: str | None = None


@dataclass(frozen=True)
class Part:
    """A file, or a split of a hub dataset. Its records can be read once."""

    name: str
    records: Iterable[Record]
    path: Path | None = None


@dataclass(frozen=True)
class Source:
    """`test` is empty unless the source is already split."""

    train: list[Part]
    test: list[Part]
    unused: list[Part]


def local_source(path: str, config: str | None = None) -> Source:
    """Open a file, or a folder's data files. `config` picks that subfolder in a copy of a hub dataset."""
    if not path:
        raise DataError("--local_dataset_path is empty. Name the raw data, or omit the flag.")
    folder = local_path(path)
    if not folder.is_dir():
        return Source([Part(path, read_records(path), folder)], [], [])
    if config and (folder / config).is_dir():
        folder /= config
    parts = {
        str(file.relative_to(folder)): Part(str(file), read_records(file), file)
        for file in _data_files(folder)
    }
    if not parts:
        raise DataError(
            f"{path} has no .parquet, .jsonl or .json files to convert. "
            "Point --local_dataset_path at the raw data."
        )
    return _arrange(parts)


def hub_source(hub_dataset: HubDataset) -> Source:
    import datasets

    try:
        splits = datasets.load_dataset(hub_dataset.name, hub_dataset.config)
    except Exception as error:  # Network, hub and file-format libraries each raise their own types.
        raise DataError(
            f"Cannot load {hub_dataset.name} ({type(error).__name__}: {excerpt(str(error), 200)}). "
            "Check the connection, or download the files and pass --local_dataset_path."
        ) from None
    names = {str(split): f"{hub_dataset.name} {split}" for split in splits}
    return _arrange({split: Part(name, _hub_records(name, splits[split])) for split, name in names.items()})


def _hub_records(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    return (Record(f"{name}, row {number}", fields) for number, fields in enumerate(rows, start=1))


def _data_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if _DATA_FILE.search(file.name)
        and file.name not in _HUB_METADATA
        and not any(name.startswith(".") for name in file.relative_to(folder).parts)
        and not file.is_dir()
        and not is_output(file)
    )


def _arrange(parts: dict[str, Part]) -> Source:
    """Sort parts into splits by the words in their names. With nothing named train, all are one pool."""
    by_split: dict[str | None, list[Part]] = {"train": [], "test": [], "validation": [], None: []}
    for name, part in parts.items():
        by_split[_named_split(name)].append(part)
    if not by_split["train"]:
        return Source(list(parts.values()), [], [])
    if not by_split["test"]:
        return Source(by_split["train"], by_split["validation"], by_split[None])
    return Source(by_split["train"], by_split["test"], by_split["validation"] + by_split[None])


def _named_split(name: str) -> str | None:
    # The last word decides, so that train_data/test.jsonl is a test file.
    words = reversed(re.findall(r"[a-z]+", name.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)
