"""Ulysses sequence parallelism: ranks split a pack by tokens, and by heads while they attend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from workers.model.layers.attention_kernels import Layer
from workers.model.mixing.context import Attention, Mixers
from workers.model.vision import Feed
from workers.ranks import exchange


@dataclass(frozen=True)
class SequenceSplit:
    """All ranks of the group hold the same pack. Each runs one sequence shard, and the last is padded."""

    group: dist.ProcessGroup

    def shard(self, tokens: int) -> range:
        length = math.ceil(tokens / self.group.size())
        return range(self.group.rank() * length, (self.group.rank() + 1) * length)

    def score(
        self,
        score: Callable[[Feed, Mixers, list[int], Sequence[int]], Sequence[Tensor]],
        feed: Feed,
        mixers: Mixers,
        predictors: list[int],
    ) -> list[Tensor]:
        """Call `score` on this rank's shard of the other arguments, and return all ranks' outputs.

        It also gets the places of its predictors among all, and returns tensors with a row for each.
        """
        shard = self.shard(len(feed.tokens))
        places = [place for place, predictor in enumerate(predictors) if predictor in shard]
        # Copies, so that the backward pass does not keep the other ranks' rows.
        whole = (feed.tokens, feed.positions, *feed.additions)
        tokens, positions, *additions = (
            _padded(rows[shard.start : shard.stop], len(shard)) for rows in whole
        )
        outputs = score(
            Feed(tokens, positions, additions),
            replace(mixers, attention=partial(self._attend, mixers.attention, len(feed.tokens))),
            [predictors[place] - shard.start for place in places],
            places,
        )
        index = torch.tensor(places, dtype=torch.long).to(tokens.device, non_blocking=True)
        return [self._join(local, index, len(predictors)) for local in outputs]

    def _attend(
        self, attention: Attention, tokens: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Trade a shard of the tokens for a share of the heads, attend over the pack, and trade back."""
        size = self.group.size()
        # Ranks whose queries read the same KV head each get a copy of it.
        repeats = size // math.gcd(size, key.shape[1])
        parts = [query, *(states.repeat_interleave(repeats, dim=1) for states in (key, value))]
        by_rank = [part.unflatten(1, (size, -1)).transpose(0, 1) for part in parts]
        whole = exchange(torch.cat(by_rank, dim=2).flatten(0, 1), self.group)
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.chunk(size)[self.group.rank()])
        output = attention(layer, *whole[:tokens].split([part.shape[2] for part in by_rank], dim=1))
        returned = exchange(_padded(output, len(whole)), self.group)
        return returned.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)

    def _join(self, local: Tensor, places: Tensor, count: int) -> Tensor:
        """Put all ranks' values in their places. Only the local ones carry a gradient."""
        joined = local.new_zeros(count, *local.shape[1:]).index_copy(0, places, local.detach())
        dist.all_reduce(joined, group=self.group)
        return joined.index_copy(0, places, local)


def _padded(rows: Tensor, length: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])
