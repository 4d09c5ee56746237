"""This process's place among those that share a model."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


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


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A sharded tensor, gathered. Every rank must ask, in the same order."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
