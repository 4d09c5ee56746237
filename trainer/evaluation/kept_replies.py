"""Keep an endpoint's replies on disk until their evaluation has its results, since each one costs."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trainer.base.console import Console
from trainer.base.json_lines import Line, read_lines

_FIELDS = {"request": str, "text": str, "ended": bool, "tokens": int}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


class KeptReplies:
    """A line for each reply, under the digest of its request. A damaged line costs only its own reply."""

    def __init__(self, file: Path) -> None:
        self._file, self._count = file, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._file.unlink(missing_ok=True)
        elif self._count:
            Console().say(f"{self._count:,} replies are kept in {self._file}. Run again to go on from them.")

    def find(self, requests: Mapping[int, str]) -> dict[int, tuple[str, bool, int]]:
        lines = {line["request"]: line for line in read_lines(self._file, _is_reply, [])}
        kept = {id: lines[request] for id, request in requests.items() if request in lines}
        self._count = len(kept)
        if kept:
            Console().say(f"Continuing from {len(kept):,} replies in {self._file}")
        return {id: (line["text"], line["ended"], line["tokens"]) for id, line in kept.items()}

    def add(self, request: str, text: str, ended: bool, tokens: int) -> None:
        line = json.dumps({"request": request, "text": text, "ended": ended, "tokens": tokens})
        # For its owner alone: a reply must be scored as it came, so no secret is taken out of it.
        with open(self._file, "a", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            # The break comes first, in case a kill has cut the last line off.
            file.write(f"\n{line}")
        self._count += 1


def _is_reply(line: Line) -> bool:
    return all(isinstance(line.get(name), kind) for name, kind in _FIELDS.items())
