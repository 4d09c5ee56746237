"""Dividing converted rows between train and test without putting a conversation on both sides."""

import hashlib
import json
import pickle
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from data_prep.errors import DataError
from data_prep.output import Side


@dataclass(frozen=True)
class Conversation:
    """The rows made from one record.

    `opening` is its text up to the first reply. Duplicates, and longer or shorter cuts of one dialogue,
    all share it, so it decides the side.
    """

    opening: list[str]
    rows: list[dict[str, Any]]

    @property
    def key(self) -> bytes:
        # Copies that passed through different editors differ in spacing and in how accents are encoded.
        words = [unicodedata.normalize("NFKC", text).split() for text in self.opening]
        return hashlib.blake2b(json.dumps(words).encode(), digest_size=8).digest()


def hold_out(conversations: Iterable[Conversation], fraction: float) -> Iterator[tuple[Side, dict[str, Any]]]:
    """Give about `fraction` of the rows to test, and some to each side. Input order plays no part."""
    sizes: Counter[bytes] = Counter()
    records = 0
    # The sides are known only after the last record, and the rows may not fit in memory.
    with tempfile.TemporaryFile() as spool:
        for conversation in conversations:
            key = conversation.key
            sizes[key] += len(conversation.rows)
            pickle.dump((key, conversation.rows), spool)
            records += 1
        test_keys = _test_keys(sizes, fraction)
        spool.seek(0)
        for _ in range(records):
            key, rows = pickle.load(spool)
            for row in rows:
                yield "test" if key in test_keys else "train", row


def keep_split(
    train: Iterable[Conversation], test: Iterable[Conversation], dropped: Counter[str]
) -> Iterator[tuple[Side, dict[str, Any]]]:
    """Keep a source's own sides. A conversation that is on both stays in test only."""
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


def _test_keys(sizes: Counter[bytes], fraction: float) -> set[bytes]:
    if len(sizes) < 2:
        raise DataError(
            "All rows open with the same message, so they count as one conversation and cannot be split. "
            "Add more data, or pass --test_fraction 0."
        )
    wanted = max(1, round(fraction * sizes.total()))
    keys: set[bytes] = set()
    taken = 0
    for key in sorted(sizes):
        # Passing over what does not fit stops a common opening, such as "hi", from swelling the test side.
        if taken + sizes[key] <= wanted and len(keys) < len(sizes) - 1:
            keys.add(key)
            taken += sizes[key]
    return keys or {min(sizes, key=lambda key: (sizes[key], key))}
