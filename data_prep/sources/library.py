"""What `datasets` does for Cohort: the hub, `save_to_disk`, and the hub's rules for the files of a split."""

import glob
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from huggingface_hub import constants

from data_prep.errors import DataError
from data_prep.paths import local_path
from data_prep.sources.names import Name, Use, choose_split


def saved_splits(folder: Path) -> dict[str, list[Path]]:
    """The Arrow files of each split that `save_to_disk` wrote. A single Dataset counts as `train`."""
    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # Each kind of damage has another type.
        raise DataError(
            f"{folder} is damaged or incomplete ({_cause(error)}). Copy or save it again."
        ) from None
    splits = saved if isinstance(saved, dict) else {"train": saved}
    return {str(name): [Path(file["filename"]) for file in rows.cache_files] for name, rows in splits.items()}


def laid_out_splits(folder: Path, data_files: Any) -> dict[str, list[Path]]:
    """The files of each split, by a card's `data_files`, or else by their names and folders."""
    base = glob.escape(str(folder.resolve()))
    try:
        patterns = sanitize_patterns(data_files) if data_files else get_data_patterns(base)
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise DataError(f"The splits of {folder} cannot be told ({_cause(error)}). Name its files.") from None

    def matches(pattern: str) -> Iterator[Path]:
        local_path(pattern)  # A card must not have anything fetched.
        try:
            yield from sorted(map(Path, resolve_pattern(pattern, base)))
        except FileNotFoundError:
            # Of the usual names, most match nothing.
            if data_files and not glob.has_magic(pattern):
                yield folder.resolve() / pattern

    return {
        str(split): list(dict.fromkeys(file for pattern in some for file in matches(pattern)))
        for split, some in patterns.items()
    }


@dataclass(frozen=True)
class HubSplit:
    rows: datasets.Dataset
    # With its subset and split.
    name: str
    # For CSV, the split among the downloaded files. In `rows` the types are guessed, so that 007 is 7.
    sheets: Name | None


def hub_split(name: Name, use: Use) -> HubSplit:
    """Load a split from the hub, or from the library's cache if the hub cannot be reached."""
    subset, split, splits = _load_any(name)
    source = f"{name.place}:{subset}" if subset else name.place
    split = choose_split(source, list(map(str, splits)), split, use)
    rows, sheets = splits[split], None
    if rows.info.builder_name == "csv":
        # Both libraries name their folders after the commit.
        commit = Path(rows.cache_files[0]["filename"]).parent.name
        repository = Path(constants.HF_HUB_CACHE, f"datasets--{name.place.replace('/', '--')}")
        words = ("" if subset in (None, "default") else str(subset), split)
        sheets = Name(str(repository / "snapshots" / commit), words)
    return HubSplit(rows, f"{source}:{split}", sheets)


def _load_any(name: Name) -> tuple[str | None, str | None, datasets.DatasetDict]:
    errors = []
    for subset, split in name.readings():
        try:
            return subset, split, datasets.load_dataset(name.place, subset)
        except ValueError as error:  # As for an unknown subset.
            errors.append(error)
        except Exception as error:  # Network, hub and file-format libraries each raise their own types.
            raise _unloadable(name, error) from None
    raise _unloadable(name, errors[0])


def _unloadable(name: Name, error: Exception) -> DataError:
    if isinstance(error, ValueError):
        return DataError(
            f"The hub's {name.place} cannot be loaded ({_cause(error)}). A subset and a split are named as "
            f"in {name.place}:SUBSET:SPLIT."
        )
    return DataError(
        f"There is no file or folder {name.place} in {Path.cwd()}, and the hub gives no data set of that "
        f"name ({_cause(error)}). Check the path, or else the name, the connection and HF_TOKEN."
    )


def _cause(error: BaseException) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError):
        error = error.__cause__ or error
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 400)}"
