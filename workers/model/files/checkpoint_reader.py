"""Read a `torch.distributed.checkpoint` folder without running any code that it may hold."""

import pickle
from enum import Enum, EnumType
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata

from workers.errors import WorkerError

_INDEX = ".metadata"
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def _enum_member(owner: Any, name: str) -> Enum:
    """Some Pythons, such as Debian 12's 3.11.2, pickle an enum's member as a call of `getattr`."""
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise pickle.UnpicklingError(f"it reads the attribute {name}, which a checkpoint does not need")
    return owner[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            # The folder that it was written to. Python 3.13 has this class in another module.
            return Path
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which a checkpoint does not need")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    """torch's own reader unpickles whatever the index names. It reads the tensors with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Read here, since `dcp.load` drops the errors of `read_metadata`.
        try:
            with (folder / _INDEX).open("rb") as file:
                self._metadata: Metadata = _Unpickler(file).load()
            _require_only_tensors(self._metadata)
        except Exception as error:
            raise WorkerError(f"Cannot read {folder / _INDEX}: {error}") from None

    def read_metadata(self, *_arguments: Any, **_options: Any) -> Metadata:
        self._metadata.storage_meta = StorageMeta(load_id=self.load_id)
        return self._metadata


def _require_only_tensors(metadata: Metadata) -> None:
    for name, entry in metadata.state_dict_metadata.items():
        # torch would unpickle any other entry in full.
        if not isinstance(entry, TensorStorageMetadata):
            raise ValueError(f"{name} is not a tensor")
    for place in metadata.storage_data.values():
        if place.transform_descriptors or PurePath(place.relative_path).name != place.relative_path:
            raise ValueError(f"{place.relative_path} is not a plain file of this folder")
