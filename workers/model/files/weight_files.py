"""The tensors in a model's files, from their headers. A folder with two different saves is refused."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)
from transformers.utils.hub import cached_files

# In the order in which transformers looks for them.
_SAVES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_LFS_POINTER = b"version https://git-lfs"
# Values at each end of a tensor, by which two saves are told apart.
_SAMPLE = 1024


class FileProblem(Exception):
    """Its message is about the files, and does not name the model."""


@dataclass(frozen=True)
class Stored:
    file: Path
    # When the file was last changed, so that nothing is remembered of an earlier one.
    changed: int
    name: str
    shape: tuple[int, ...]
    # None for one that torch does not have.
    dtype: torch.dtype | None


def stored_tensors(source: str, named: str | None, *, download: bool) -> dict[str, Stored]:
    """List the tensors that transformers would load. `named` is a weights file that the config names.

    There are none in a folder without weights, or for a hub name whose files are not here yet.
    """
    is_local = Path(source).is_dir()
    find = partial(_find, source, download=download)
    saves = (file for name in ([named] if named else _SAVES) if (file := find(name)))
    if not (first := next(saves, None)):
        if is_local and (loose := sorted(Path(source).glob("*model-*-of-*"))):
            raise FileProblem(f"{loose[0].name} is a shard, but the index of the shards is missing.")
        return {}
    if find(ADAPTER_CONFIG_NAME):
        raise FileProblem(
            f"{ADAPTER_CONFIG_NAME} lies beside whole weights, which may or may not have the adapter merged. "
            "If they have, delete the adapter's files. If not, move them to a folder of their own, and merge "
            "them or give them as actor_rollout_ref.model.lora_adapter_path."
        )
    names = _file_names(first)
    if not is_local and download:
        # Several at a time.
        cached_files(source, names)
    if not is_local and not all(map(find, names)):
        return {}
    tensors = _tensors(first, names)
    for other in saves if is_local else ():
        # What is left of an earlier save, or was never fetched, cannot be the one that is meant.
        theirs: dict[str, Stored] = {}
        with suppress(FileProblem):
            theirs = _tensors(other, _file_names(other))
        if name := _differing(tuple((one, theirs[name]) for name, one in tensors.items() if name in theirs)):
            raise FileProblem(
                f"{first.name} and {other.name} are from different saves, as {name} differs. "
                "Delete the one that you do not mean."
            )
    return tensors


@contextmanager
def values() -> Iterator[Callable[[Stored], Tensor]]:
    """Yield a function that returns a tensor memory-mapped, so that only what is used is read."""
    tensors_of = cache(load_state_dict)
    yield lambda stored: tensors_of(stored.file)[stored.name]
    tensors_of.cache_clear()


@lru_cache(16)
def is_copy(copy: Stored, original: Stored) -> bool:
    """Whether the values are equal, exactly or after rounding to a lower precision."""
    with values() as read:
        one, other = read(copy), read(original)
        is_rounded = one.is_floating_point() and one.itemsize < other.itemsize
        common = one.dtype if is_rounded else torch.promote_types(one.dtype, other.dtype)
        return torch.equal(one.to(common), other.to(common))


def _find(source: str, name: str, *, download: bool) -> Path | None:
    if Path(source).is_dir():
        file = Path(source, name)
        return file if file.exists() or file.is_symlink() else None
    if download:
        cached = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    else:
        cached = try_to_load_from_cache(source, name)
    return Path(cached) if isinstance(cached, str) else None


def _file_names(save: Path) -> list[str]:
    if save.suffix != ".json":
        return [save.name]
    with _naming(save):
        return sorted(set(json.loads(save.read_bytes())["weight_map"].values()))


def _tensors(save: Path, names: list[str]) -> dict[str, Stored]:
    if absent := [name for name in names if not (save.parent / name).exists() and name != save.name]:
        raise FileProblem(
            f"{len(absent)} of the {len(names)} files that {save.name} lists are missing, such as "
            f"{absent[0]}. Copy them there, or if the index is from another save, put the right one in its "
            "place."
        )
    tensors: dict[str, Stored] = {}
    for name in names:
        with _naming(file := save.parent / name):
            headers = _headers(file, file.stat().st_mtime_ns, file.stat().st_size)
        if twice := _differing(tuple((one, tensors[one.name]) for one in headers if one.name in tensors)):
            raise FileProblem(
                f"{name} and {tensors[twice].file.name} hold different values for {twice}. "
                "Save the model again, into an empty folder."
            )
        tensors |= {one.name: one for one in headers}
    return tensors


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    if not file.exists():
        raise FileProblem(f"{file.name} links to a file that is gone. Copy the model with `cp -rL`.")
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise FileProblem(f"{file.name} is only a Git LFS pointer. Run `git lfs pull` in that folder.")
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The libraries raise many kinds for one damaged file.
        cause = str(error).strip().partition("\n")[0]
        raise FileProblem(f"{file.name} is damaged or incomplete ({cause}). Copy it again.") from error


@lru_cache(1024)
def _headers(file: Path, changed: int, _size: int) -> list[Stored]:
    """Start-up asks many times, so a file is read again only if its time or its size has changed."""
    if file.suffix != ".safetensors":
        tensors = load_state_dict(file).items()
        return [
            Stored(file, changed, name, tuple(tensor.shape), tensor.dtype)
            for name, tensor in tensors
            if not name.endswith("_extra_state")
        ]
    # For torch the file would be mapped as writable, which a machine with less memory than that refuses.
    with safe_open(file, "numpy") as opened:
        names = opened.keys()
        parts = {name: opened.get_slice(name) for name in names}
        return [
            Stored(file, changed, name, tuple(tensor.get_shape()), str_to_torch_dtype.get(tensor.get_dtype()))
            for name, tensor in parts.items()
        ]


@lru_cache(4)
def _differing(pairs: tuple[tuple[Stored, Stored], ...]) -> str | None:
    with values() as read:
        for one, other in pairs:
            if one.shape != other.shape or not _alike(_ends(read(one)), _ends(read(other))):
                return one.name
    return None


def _ends(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.flatten()[:_SAMPLE], tensor.flatten()[-_SAMPLE:]])


def _alike(one: Tensor, other: Tensor) -> bool:
    """The same weights may have been saved in two precisions."""
    return torch.equal(one.to(other.dtype), other) or torch.equal(one, other.to(one.dtype))


def require_finite(weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        # One pass that takes no memory. NaN spreads to both ends.
        if weight.numel() and not all(end.isfinite() for end in torch.aminmax(weight.detach())):
            raise FileProblem(
                f"{name} holds NaN or infinity, as after a run that diverged or an overflow in float16. "
                "Give an earlier save."
            )
