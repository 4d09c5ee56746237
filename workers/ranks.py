"""This process's place among those that share a model, and whole tensors from their shards."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

Weights = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def most(self, value: int, device: torch.device) -> int:
        """The largest of all ranks' values. Every rank must ask."""
        if self.size == 1:
            return value
        values = torch.tensor(value, device=device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor, gathered. Every rank must ask, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(weights: Weights, dtype: torch.dtype, bucket_bytes: int) -> Iterator[tuple[str, Tensor]]:
    """As `whole`, for weights that FSDP has cut, with one collective for each bucket of them."""
    bucket: dict[str, DTensor] = {}
    filled = 0
    for name, weight in weights:
        weight = weight.detach()
        if not isinstance(weight, DTensor):
            yield name, weight.to(dtype)
            continue
        if bucket and filled + weight.numel() * dtype.itemsize > bucket_bytes:
            yield from _gather(bucket, dtype)
            bucket, filled = {}, 0
        bucket[name] = weight
        filled += weight.numel() * dtype.itemsize
    if bucket:
        yield from _gather(bucket, dtype)


def _gather(bucket: dict[str, DTensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """FSDP cuts by rows, over the mesh's last dimension. The last ranks may hold fewer rows, or none."""
    first = next(iter(bucket.values()))
    group = first.device_mesh.get_group(first.device_mesh.ndim - 1)
    sizes = [math.ceil(len(w) / group.size()) * math.prod(w.shape[1:]) for w in bucket.values()]
    own = torch.zeros(sum(sizes), dtype=dtype, device=first.device_mesh.device_type)
    for place, weight in zip(own.split(sizes), bucket.values(), strict=True):
        place[: weight.to_local().numel()] = weight.to_local().flatten()
    shards = own.new_empty(group.size(), len(own))
    dist.all_gather(list(shards), own, group=group)
    for (name, weight), parts in zip(bucket.items(), shards.split(sizes, dim=1), strict=True):
        yield name, parts.flatten()[: weight.numel()].view(weight.shape)
