"""Token ids and log-probs in flat memory.

A step has millions of them. In lists each would be a Python object, which the driver would have to make,
pickle, convert to a tensor and free, while every worker waits.
"""

from array import array
from collections.abc import Iterable
from typing import Any


class FlatList(array):  # type: ignore[type-arg]
    """An array that slices, compares and concatenates like a list. JSON needs `list(it)`."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return FlatList(self.typecode, item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return self.tolist() != other if isinstance(other, list) else super().__ne__(other)

    def __add__(self, other: Any) -> Any:
        """With a list on either side, the sum is a new list."""
        if isinstance(other, list):
            return self.tolist() + other
        return FlatList(self.typecode, super().__add__(other))

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.tolist()

    def __deepcopy__(self, memo: Any) -> "FlatList":
        return FlatList(self.typecode, self)


def int32(values: Iterable[int]) -> FlatList:
    return values if isinstance(values, FlatList) else FlatList("i", values)


def float32(values: Iterable[float]) -> FlatList:
    return values if isinstance(values, FlatList) else FlatList("f", values)
