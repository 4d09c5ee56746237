"""The files of one split of a folder: in the hub's layout, or from `save_to_disk`."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from data_prep.errors import DataError
from data_prep.paths import local_path
from data_prep.sources.library import laid_out_splits, saved_splits
from data_prep.sources.names import Name, Use, choose_split

_DATA_FILE = re.compile(r"\.(parquet|arrow|json|jsonl|ndjson|csv|tsv)(\.gz)?$", re.IGNORECASE)
# What `save_to_disk` writes for a DatasetDict, and for a Dataset.
_SAVED_MARKS = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


def split_files(name: Name, use: Use) -> tuple[list[Path], str]:
    """Return the files that `name` chooses, and its full form."""
    folder = local_path(name.place)
    subsets = _subsets(folder)
    is_saved = any(all((folder / file).is_file() for file in files) for files in _SAVED_MARKS)
    for subset, split in name.readings():  # noqa: B007
        if (
            subset is None
            or subset in subsets
            or (not subsets and not is_saved and (folder / subset).is_dir())
        ):
            break
    else:
        raise DataError(f"{name.place} has no subset {subset!r}; it has {', '.join(subsets) or 'none'}.")

    source = f"{name.place}:{subset}" if subset else name.place
    if is_saved:
        splits = saved_splits(folder)
    else:
        card = subsets[subset or _default_subset(name, subsets)] if subsets else {"data_dir": subset}
        laid_out = laid_out_splits(folder / str(card.get("data_dir") or ""), card.get("data_files"))
        splits = {
            key: [file for file in files if _DATA_FILE.search(file.name)] for key, files in laid_out.items()
        }
    if not any(splits.values()):
        raise DataError(
            f"{source} is a folder without parquet, Arrow, JSON, CSV or TSV files in the hub's layout. Name "
            "a file, or several with a pattern such as FOLDER/*.jsonl."
        )
    split = choose_split(source, list(splits), split, use)
    _require_whole(splits[split], f"{source}:{split}")
    # Messages name the files as the user named the folder.
    base = folder.resolve()
    files = [folder / file.relative_to(base) if file.is_relative_to(base) else file for file in splits[split]]
    return files, f"{source}:{split}"


def _subsets(folder: Path) -> dict[str, dict[str, Any]]:
    """The entries of `configs` in the folder's data set card, by name."""
    card = folder / "README.md"
    try:
        configs = ((metadata_load(card) if card.is_file() else None) or {}).get("configs") or []
        return {str(config["config_name"]): config for config in configs}
    except (yaml.YAMLError, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"The list of subsets at the top of {card} cannot be read ({type(error).__name__}). Correct it, "
            "or name the files in place of the folder."
        ) from None


def _default_subset(name: Name, subsets: dict[str, dict[str, Any]]) -> str:
    for subset, card in subsets.items():
        if len(subsets) == 1 or subset == "default" or card.get("default"):
            return subset
    raise DataError(
        f"{name.place} has the subsets {', '.join(subsets)}. Name one, as in "
        f"{name.place}:{next(iter(subsets))} or {name.place}:{next(iter(subsets))}:SPLIT."
    )


def _require_whole(files: list[Path], source: str) -> None:
    """Refuse what would silently train on a part of the rows, or on each row twice."""
    if not files:
        raise DataError(f"{source} has no data files. Copy or download the folder again.")
    if len(kinds := sorted({match[0].lower() for f in files if (match := _DATA_FILE.search(f.name))})) > 1:
        raise DataError(
            f"{source} has {' and '.join(kinds)} files, which may hold the same rows. Name those to read, "
            f"with a pattern such as FOLDER/*{kinds[0]}."
        )
    shards = Counter(
        (file.parent, match[1], int(match[2])) for file in files if (match := _SHARD.match(file.name))
    )
    for (_, stem, total), count in shards.items():
        if count < total:
            raise DataError(
                f"{source} has only {count} of the {total} shards of {stem}. Download the others or, to "
                "read these alone, name them with a pattern."
            )
