"""Token ids on disk, so that a restart need not render and tokenise its prompts again.

An entry is one file: a checksum, a line of JSON, each prompt's length, the faulty ones' places, then all ids.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import numpy as np

# Raise it when the layout changes, or the way in which a prompt becomes ids or is checked.
FORMAT_VERSION = 3
_INTEGER = np.dtype("<i4")
_DAYS_KEPT = 30
_ENTRIES = f"{'[0-9a-f]' * 64}.tokens*"


class Damaged(Exception):
    """An entry's content does not match its checksum."""


@dataclass(frozen=True)
class Tokens:
    lengths: np.ndarray
    # Those of all prompts, end to end.
    ids: np.ndarray
    # What the chat template was told when it asked for the date or time, by format.
    clock: dict[str, str]
    # The places of prompts that failed a check, which a run that keeps them must refuse.
    faulty: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))


class Entry:
    def __init__(self, folder: Path, key: str) -> None:
        """`key` holds all that decides the ids."""
        self.file = folder / f"{hashlib.sha256(f'{FORMAT_VERSION} {key}'.encode()).hexdigest()}.tokens"

    def read(self) -> Tokens | None:
        try:
            with self.file.open("rb") as file:
                checksum, header = file.read(hashlib.sha256().digest_size), file.readline(2**20)
                numbers = np.empty(os.fstat(file.fileno()).st_size - file.tell(), np.uint8)
                file.readinto(numbers.data)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if checksum != self._checksum(header, numbers.data):
            raise Damaged("its content does not match its checksum")
        # It counts as used. A cache that is only readable still serves.
        with suppress(OSError):
            os.utime(self.file)
        fields = json.loads(header)
        lengths, faulty, ids = np.split(
            numbers.view(_INTEGER), np.cumsum([fields["prompts"], fields["faulty"]])
        )
        return Tokens(lengths, ids, fields["clock"], faulty)

    def write(self, tokens: Tokens) -> None:
        fields = {"prompts": len(tokens.lengths), "faulty": len(tokens.faulty), "clock": tokens.clock}
        header = json.dumps(fields).encode() + b"\n"
        parts = [
            numbers.astype(_INTEGER, copy=False).data
            for numbers in (tokens.lengths, tokens.faulty, tokens.ids)
        ]
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self._remove_unused()
        # Each writer has its own draft, since the jobs of a sweep may build one entry at the same time.
        draft = self.file.with_name(f"{self.file.name}.{uuid4().hex}.partial")
        try:
            with draft.open("xb") as file:
                file.writelines([self._checksum(header, *parts), header, *parts])
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)

    def _checksum(self, *parts: bytes | memoryview) -> bytes:
        """With the name, so that an entry under another's name is not trusted either."""
        digest = hashlib.sha256(self.file.name.encode())
        for part in parts:
            digest.update(part)
        return digest.digest()

    def _remove_unused(self) -> None:
        for file in self.file.parent.glob(_ENTRIES):
            # Another job may have removed it first.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _DAYS_KEPT * 24 * 3600:
                    file.unlink()
