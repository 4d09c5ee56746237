"""Token ids on disk, so that a restart need not render and tokenise its prompts again."""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np

# Raise it when the layout changes, or the way in which a prompt becomes ids or is checked.
FORMAT_VERSION = 4
_DAYS_KEPT = 30
_ENTRIES = f"{'[0-9a-f]' * 64}.tokens*"


@dataclass(frozen=True)
class Tokens:
    # [prompts], and the ids of all prompts end to end.
    lengths: np.ndarray
    ids: np.ndarray
    # The places of prompts that failed a check, which a run that keeps them must refuse.
    faulty: np.ndarray
    # What the chat template was told when it asked for the date or time, by format.
    clock: dict[str, str]


class Entry:
    """One `numpy.savez` archive, named after a key that holds all that decides the ids."""

    def __init__(self, folder: Path, key: str) -> None:
        self.file = folder / f"{hashlib.sha256(f'{FORMAT_VERSION} {key}'.encode()).hexdigest()}.tokens"

    def read(self) -> Tokens | None:
        """Return None if there is no entry. A damaged one raises whatever zipfile or numpy raises."""
        if not self.file.exists():
            return None
        with self.file.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            # numpy would trust an array's header before it reached the checksum.
            if saved.zip is None or saved.zip.testzip() or str(saved["name"]) != self.file.name:
                raise ValueError("its content does not match its checksum or its name")
            tokens = Tokens(saved["lengths"], saved["ids"], saved["faulty"], json.loads(str(saved["clock"])))
        # Mark it as used. A cache that is only readable still serves.
        with suppress(OSError):
            os.utime(self.file)
        return tokens

    def write(self, tokens: Tokens) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self._remove_unused()
        # Each writer has its own draft, since the jobs of a sweep may build one entry at the same time.
        draft = self.file.with_name(f"{self.file.name}.{uuid4().hex}.partial")
        name, clock, lengths = self.file.name, json.dumps(tokens.clock), tokens.lengths
        try:
            with draft.open("xb") as file:
                np.savez(file, name=name, clock=clock, lengths=lengths, ids=tokens.ids, faulty=tokens.faulty)
            draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)

    def _remove_unused(self) -> None:
        for file in self.file.parent.glob(_ENTRIES):
            # Another job may have removed it first.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _DAYS_KEPT * 24 * 3600:
                    file.unlink()
