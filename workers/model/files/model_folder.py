"""What a path holds, going by the names of its files, where that is not simply a transformers model."""

import json
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from workers.errors import WorkerError

_GGUF = "is in GGUF, which cannot be trained. Give the transformers model that it was made from."
_OURS = "holds a checkpoint of Cohort's. Make a model of its global_step_N folder with `cohort export`."
_VERL = "is a checkpoint of verl's. Merge it with `python -m verl.model_merger merge`, and give the result."
# The first pattern that a folder without a config or without weights matches tells what it is.
_OTHER_FORMATS = {
    **{f"{place}checkpoint.json": _OURS for place in ("", "../", "../../", "global_step_*/")},
    **{f"{place}model_world_size_*.pt": _VERL for place in ("", "../", "actor/", "global_step_*/actor/")},
    **{f"{place}dist_ckpt": _VERL for place in ("", "../", "actor/")},
    "*.gguf": _GGUF,
    "zero_to_fp32.py": "is a checkpoint of DeepSpeed's. Join its weights with its zero_to_fp32.py.",
    "consolidated*": "is in Meta's or Mistral's own format. Give the model in transformers' format.",
    **dict.fromkeys(
        ("*.distcp", "*/*.distcp"),
        "holds a distributed checkpoint. Convert it with the trainer that wrote it.",
    ),
}


def local_folder(path: str) -> Path | None:
    """None for a hub name. A repository's folder in the hub's cache stands for its current snapshot."""
    local = Path(path).expanduser()
    if not local.exists():
        if path.startswith(("/", ".", "~")) or path.count("/") > 1:
            raise WorkerError(f"There is no model folder {path}. Give a transformers folder or a hub name.")
        return None
    if not local.is_dir():
        problem = _GGUF if local.suffix == ".gguf" else "is a file. Give the folder that holds the model."
        raise WorkerError(f"{path} {problem}")
    snapshots = local if local.name == "snapshots" else local / "snapshots"
    versions = sorted(snapshots.glob("*/"))
    if not versions or any((local / name).exists() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME)):
        return local
    if (main := snapshots.parent / "refs/main").is_file():
        versions = [folder for folder in versions if folder.name == main.read_text().strip()] or versions
    if len(versions) > 1:
        raise WorkerError(
            f"{path} holds {len(versions)} snapshots of a model. Give one, such as {versions[0]}."
        )
    return versions[0]


def describe_without(what: str, folder: Path) -> str:
    """For a folder that has no config or no weights: what it holds instead, and what to do."""
    if (folder / ADAPTER_CONFIG_NAME).is_file():
        return describe_adapter(folder / ADAPTER_CONFIG_NAME)
    if (folder / "final_model" / CONFIG_NAME).is_file():
        return f"is a run folder. Its model is {folder / 'final_model'}."
    for pattern, description in _OTHER_FORMATS.items():
        if any(folder.glob(pattern)):
            return description
    if inner := sorted(folder.glob(f"*/{CONFIG_NAME}")):
        return f"holds no {what}. Give one of the model folders within it, such as {inner[-1].parent}."
    return f"holds no {what}. Copy the model's files there, or give another folder."


def describe_adapter(config: Path) -> str:
    base = _base_of(config) or "the model under it"
    return (
        f"is an adapter, and no whole model. Merge it into {base}. Or, to train it further, give that model "
        "as the path and the adapter as actor_rollout_ref.model.lora_adapter_path."
    )


def is_from_verl(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern, kind in _OTHER_FORMATS.items() if kind == _VERL)


def has_unmerged_adapter(folder: Path) -> bool:
    """verl's merger leaves one beside the base weights, and names no base in it. Ours is merged, and does."""
    config = folder / "lora_adapter" / ADAPTER_CONFIG_NAME
    return config.is_file() and not _base_of(config)


def _base_of(config: Path) -> str | None:
    try:
        return json.loads(config.read_bytes()).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise WorkerError(f"Cannot read {config}: {error}") from None
