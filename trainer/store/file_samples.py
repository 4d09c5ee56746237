"""Tell large files apart without reading them whole."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_PLACES, _BYTES = 32, 2**16


def sample_digest(files: Iterable[Path]) -> str:
    """Of each file's size and of evenly spaced pieces, which cover all of one up to 2 MiB."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        digest.update(f"{size}:".encode())
        with path.open("rb") as file:
            for place in range(_PLACES if size > _BYTES else 1):
                file.seek(place * max(0, size - _BYTES) // (_PLACES - 1))
                digest.update(file.read(_BYTES))
    return digest.hexdigest()


def weights_digest(model: str) -> str:
    """Empty for a hub name."""
    folder = Path(model).expanduser()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    return sample_digest(files) if files else ""
