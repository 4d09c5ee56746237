"""The syntax of a source, `PLACE[:SUBSET][:SPLIT]`, and the choice of a split."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from data_prep.errors import DataError

# With "unseen", validation must not get the rows that training gets from the same source.
Use = Literal["training", "validation", "unseen"]

_TRAINING = ("train",)
_VALIDATION = ("validation", "valid", "val", "dev", "test")


@dataclass(frozen=True)
class Name:
    """A folder or a hub name, and what follows it. A single word is a subset if it can be, else a split."""

    place: str
    words: tuple[str, ...] = ()

    def readings(self) -> list[tuple[str | None, str | None]]:
        """The subsets and splits that the words may mean, in the order in which to try them."""
        if len(self.words) == 1:
            return [(self.words[0], None), (None, self.words[0])]
        subset, split = self.words or ("", "")
        return [(subset or None, split or None)]


def choose_split(source: str, splits: Collection[str], named: str | None, use: Use) -> str:
    """`source` is the place with its subset, as a user would write it."""
    usual = _TRAINING if use == "training" else _VALIDATION
    if found := next((split for split in ([named] if named else usual) if split in splits), None):
        return found
    if not named and use == "validation" and len(splits) == 1:
        return next(iter(splits))
    wanted = (
        f"subset or split {named!r}"
        if named
        else f"split for {'training' if usual == _TRAINING else 'validation'}"
    )
    remedy = f"Name one, as in {source}:{next(iter(splits))}"
    if not named and use == "unseen":
        remedy = "Hold out a share with data.val_fraction in place of data.val_files, or name another source"
    raise DataError(f"{source} has no {wanted}; its splits are {', '.join(splits)}. {remedy}.")
