"""Ulysses sequence parallelism: ranks cut a pack by tokens, and by heads while they attend."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from workers.model.attention import Attention
from workers.model.layers.attention_kernels import Layer
from workers.ranks import exchange


@dataclass(frozen=True)
class SequenceSplit:
    """All ranks of the group hold the same pack. Each feeds one stretch, and the last is padded."""

    group: dist.ProcessGroup

    def stretch(self, tokens: int) -> range:
        length = math.ceil(tokens / self.group.size())
        return range(self.group.rank() * length, (self.group.rank() + 1) * length)

    def cut(self, rows: Tensor) -> Tensor:
        """This rank's rows. A copy, so that the backward pass does not keep the others."""
        own = self.stretch(len(rows))
        return _padded(rows[own.start : own.stop], len(own))

    def around(self, attention: Attention, tokens: int) -> Attention:
        """The attention of a whole pack, for ranks that each hold a stretch of it."""
        size = self.group.size()

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # Ranks whose queries read the same key head each get a copy of it.
            repeats = size // math.gcd(size, key.shape[1])
            parts = [query, *(states.repeat_interleave(repeats, dim=1) for states in (key, value))]
            by_rank = [part.unflatten(1, (size, -1)).transpose(0, 1) for part in parts]
            whole = exchange(torch.cat(by_rank, dim=2).flatten(0, 1), self.group)
            output = attention(layer, *whole[:tokens].split([part.shape[2] for part in by_rank], dim=1))
            returned = exchange(_padded(output, len(whole)), self.group)
            return returned.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)

        return attend

    def join(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """All ranks' values in their places. Each rank passes on the gradient of its own alone."""
        spread = own.new_zeros(count).index_copy(0, places, own)
        others = spread.detach().clone()
        dist.all_reduce(others, group=self.group)
        return others.index_copy(0, places, own)


def _padded(rows: Tensor, length: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])
