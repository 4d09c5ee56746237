"""A process group of one training worker and all rollout workers, which broadcasts weights in buckets."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.ranks import Ranks, Weights, in_buckets

# Every tensor in a bucket starts at a multiple of this, so that it can be viewed in any precision.
_ALIGNMENT = 16


@dataclass(frozen=True)
class WeightSyncMember:
    # The training worker is rank 0.
    ranks: Ranks
    rendezvous: tuple[str, int]
    timeout: float
    # The group is formed anew when an engine is replaced. Each must meet under other names in the store.
    generation: int = 0


class WeightSyncGroup:
    """It stands beside each member's default group, which holds the member's worker group."""

    def __init__(self, member: WeightSyncMember, device: torch.device) -> None:
        self._device, timeout = device, timedelta(seconds=member.timeout)
        prefix = f"weight_sync/{member.generation}"
        store = dist.PrefixStore(prefix, dist.TCPStore(*member.rendezvous, timeout=timeout))
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._group = backend(store, member.ranks.rank, member.ranks.size, timeout)

    def close(self) -> None:
        """Leave the group without waiting for the other members, one of which may be dead."""
        self._group.abort()

    def send(self, weights: Weights, bucket_bytes: int) -> None:
        for bucket in in_buckets(weights, bucket_bytes):
            layout = [
                (name, str(weight.dtype).removeprefix("torch."), weight.shape)
                for name, weight in bucket.items()
            ]
            self._send_bytes(torch.frombuffer(bytearray(json.dumps(layout), "utf-8"), dtype=torch.uint8))
            parts = [weight.reshape(-1).view(torch.uint8) for weight in bucket.values()]
            self._send_bytes(
                torch.cat([p for part in parts for p in (part, part.new_zeros(-len(part) % _ALIGNMENT))])
            )
        self._send_bytes(torch.empty(0, dtype=torch.uint8))

    def receive(self) -> Weights:
        while len(layout := self._receive_bytes()):
            data, start = self._receive_bytes(), 0
            for name, dtype_name, shape in json.loads(layout.cpu().numpy().tobytes()):
                dtype = getattr(torch, dtype_name)
                size = torch.Size(shape).numel() * dtype.itemsize
                yield name, data[start : start + size].view(dtype).view(shape)
                start += size + -size % _ALIGNMENT

    def _send_bytes(self, data: Tensor) -> None:
        self._broadcast(torch.tensor([len(data)]))
        self._broadcast(data)

    def _receive_bytes(self) -> Tensor:
        size = int(self._broadcast(torch.tensor([0])))
        return self._broadcast(torch.empty(size, dtype=torch.uint8, device=self._device))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._device)
        if len(tensor):
            self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor
