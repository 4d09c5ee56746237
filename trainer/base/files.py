"""Write files so that a kill or a full disk never leaves half of one under its name."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def written_atomically(target: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that takes the target's name only once it is whole and on disk."""
    draft = draft_of(target)
    discard(draft)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        draft.replace(target)
        _flush(target.parent)
    except OSError as error:
        raise OSError(f"Cannot write {target}: {error.strerror or error}") from error
    finally:
        # A worker that is being stopped may still write there, and that must not hide the failure.
        with suppress(OSError):
            discard(draft)


def write_text(target: Path, text: str) -> None:
    with written_atomically(target) as draft:
        draft.write_text(text, encoding="utf-8")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def json_line(fields: Mapping[str, Any]) -> str:
    # A row may hold dates or bytes, which JSON lacks.
    return json.dumps(_finite(fields), ensure_ascii=False, default=str) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {str(name): _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
