"""This process's place among those that share a model, and whole tensors from their shards."""

import math
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor

Weights = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1


def open_store(address: str) -> dist.TCPStore:
    """Open the store where ranks meet, on a free port of this one address and not of all the node's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def exchange(
    rows: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all, with a gradient. The counts are of rows for and from each rank, and by default equal."""
    arriving = collectives.all_to_all_single_autograd(rows.contiguous(), received, sent, group)
    return collectives.wait_tensor(arriving)


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor, gathered. Every rank must ask, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def in_buckets(
    weights: Weights, bucket_bytes: int, item_size: int | None = None
) -> Iterator[dict[str, Tensor]]:
    """Group weights into buckets; a larger one is alone. `item_size` is that of a precision to convert to."""
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, weight in weights:
        size = weight.numel() * (item_size or weight.element_size())
        if bucket and filled + size > bucket_bytes:
            yield bucket
            bucket, filled = {}, 0
        bucket[name] = weight.detach()
        filled += size
    if bucket:
        yield bucket


def gathered(weights: Weights, dtype: torch.dtype, bucket_bytes: int) -> Iterator[tuple[str, Tensor]]:
    """As `whole`, for weights that FSDP may have sharded, with one collective for each bucket of them."""
    for bucket in in_buckets(weights, bucket_bytes, dtype.itemsize):
        if sharded := {name: weight for name, weight in bucket.items() if _is_sharded_once(weight)}:
            yield from _gather(sharded, dtype)
        for name, weight in bucket.items():
            if name not in sharded:
                device = weight.device_mesh.device_type if isinstance(weight, DTensor) else weight.device
                yield name, whole(weight.to(device, dtype))


def _is_sharded_once(weight: Tensor) -> TypeGuard[DTensor]:
    """Whether FSDP alone has sharded it, as opposed to experts that are split among ranks too."""
    return isinstance(weight, DTensor) and "experts" not in (weight.device_mesh.mesh_dim_names or ())


def _gather(bucket: dict[str, DTensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """FSDP shards by rows, over the mesh's last dimension. The last ranks may hold fewer rows, or none."""
    first = next(iter(bucket.values()))
    group = first.device_mesh.get_group(first.device_mesh.ndim - 1)
    sizes = [math.ceil(len(w) / group.size()) * math.prod(w.shape[1:]) for w in bucket.values()]
    local = torch.zeros(sum(sizes), dtype=dtype, device=first.device_mesh.device_type)
    for place, weight in zip(local.split(sizes), bucket.values(), strict=True):
        place[: weight.to_local().numel()] = weight.to_local().flatten()
    shards = local.new_empty(group.size(), len(local))
    dist.all_gather(list(shards), local, group=group)
    for (name, weight), parts in zip(bucket.items(), shards.split(sizes, dim=1), strict=True):
        yield name, parts.flatten()[: weight.numel()].view(weight.shape)
