"""Dividing converted rows between train and test without putting a conversation in both splits."""

import hashlib
import json
import pickle
import tempfile
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.convert.output import SplitRow
from data_prep.errors import DataError


@dataclass(frozen=True)
class Conversation:
    """The rows made from one record.

    `opening` is its text up to the first reply. Duplicates, and longer or shorter cuts of one dialogue,
    all share it, so it decides the split.
    """

    opening: list[str]
    rows: list[dict[str, Any]]

    @property
    def key(self) -> int:
        return text_key(self.opening)


def text_key(texts: Iterable[str]) -> int:
    """A 64-bit hash that is the same in every process and version."""
    # Copies that passed through different editors differ in spacing and in how accents are encoded.
    words = [unicodedata.normalize("NFKC", text).split() for text in texts]
    return int.from_bytes(hashlib.blake2b(json.dumps(words).encode(), digest_size=8).digest())


def hold_out(conversations: Iterable[Conversation], fraction: float, folder: Path) -> Iterator[SplitRow]:
    """Assign about `fraction` of the rows to test, and some to each split. Input order plays no part."""
    row_keys = array("Q")
    records = 0
    # The splits are known only after the last record, and the rows may not fit in memory.
    # They wait in the output folder, since the temporary folder is often memory too.
    with tempfile.TemporaryFile(dir=folder) as spool:
        for conversation in conversations:
            key = conversation.key
            row_keys.extend([key] * len(conversation.rows))
            pickle.dump((key, conversation.rows), spool)
            records += 1
        test_keys = held_out_keys(row_keys, fraction)
        spool.seek(0)
        for _ in range(records):
            key, rows = pickle.load(spool)
            for row in rows:
                yield "test" if key in test_keys else "train", row


def keep_split(
    train: Iterable[Conversation], test: Iterable[Conversation], dropped: Counter[str]
) -> Iterator[SplitRow]:
    """Keep a source's splits. A conversation that is in both stays in test only."""
    test_keys = set()
    for conversation in test:
        test_keys.add(conversation.key)
        yield from (("test", row) for row in conversation.rows)
    train_is_empty = True
    for conversation in train:
        if conversation.key in test_keys:
            dropped["train rows whose conversation is also in test"] += len(conversation.rows)
        else:
            train_is_empty = False
            yield from (("train", row) for row in conversation.rows)
    if train_is_empty:
        raise DataError(
            "Every conversation of the train files is also in the test files. "
            "Pass --test_fraction to split the train files afresh."
        )


def held_out_keys(row_keys: "array[int]", fraction: float) -> set[int]:
    """Choose the lowest keys that together have about `fraction` of the rows: at least one, and never all."""
    all_keys, sizes = np.unique(np.frombuffer(row_keys, np.uint64), return_counts=True)
    if len(all_keys) < 2:
        raise DataError(
            "All rows open with the same message, so they count as one conversation and cannot be split. "
            "Add more data, or pass --test_fraction 0."
        )
    remaining = max(1, round(fraction * len(row_keys)))
    keys: set[int] = set()
    for key, size in zip(map(int, all_keys), map(int, sizes), strict=True):
        if remaining == 0 or len(keys) == len(all_keys) - 1:
            break
        # Passing over what does not fit stops a common opening, such as "hi", from swelling the test split.
        if size <= remaining:
            keys.add(key)
            remaining -= size
    return keys or {int(all_keys[sizes.argmin()])}
