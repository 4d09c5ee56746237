"""The torch engine's cache. One holds the prompts, each in a slot, and another the running responses."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.model.sharing import Anatomy


def token_bytes(anatomy: Anatomy, dtype: torch.dtype) -> int:
    """What a token's keys and values take."""
    return sum(2 * shape.kv_heads * shape.head_size for shape in anatomy.attention) * dtype.itemsize


def state_bytes(anatomy: Anatomy) -> int:
    """What a hybrid model's states take for one sequence, whatever its length."""
    return sum(shape.numel() for shape in anatomy.states) * torch.float32.itemsize


@dataclass(frozen=True)
class Cache:
    """Both lists are in the order of a forward pass, which is how a layer finds its entry."""

    # Each attention's [keys or values, slots, KV heads, length, head size], end to end in one allocation.
    layers: list[Tensor]
    # Each convolution's and scan's [slots, ...]. In float32, as every token's rounding would add up.
    states: list[Tensor]

    @classmethod
    def allocate(
        cls, anatomy: Anatomy, dtype: torch.dtype, slots: int, length: int, device: torch.device
    ) -> "Cache":
        shapes = [(2, slots, shape.kv_heads, length, shape.head_size) for shape in anatomy.attention]
        sizes = list(map(math.prod, shapes))
        parts = _zeros(sum(sizes), dtype, device).split(sizes) if sizes else ()
        layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return cls(layers, [torch.zeros(slots, *shape, device=device) for shape in anatomy.states])

    def first(self, slots: int, length: int) -> "Cache":
        """Return a view of the first slots and tokens."""
        layers = [layer[:, :slots, :, :length] for layer in self.layers]
        return Cache(layers, [state[:slots] for state in self.states])

    def by_slot(self) -> list[Tensor]:
        """Return every tensor as [slots, ...]."""
        return [*(part for layer in self.layers for part in layer), *self.states]


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unused places must be zero, since a masked NaN would still spoil a matrix multiplication."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # numpy's zeros take up memory only once written, and most responses end well before the limit.
    return torch.from_numpy(np.zeros(size * dtype.itemsize, dtype=np.uint8)).view(dtype)
