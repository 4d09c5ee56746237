"""Importance weights for responses that a sampler drew from other probabilities than the actor's."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Level = Literal["token", "sequence"]


@dataclass(frozen=True)
class Importance:
    level: Level
    upper: float
    # With None, a weight above `upper` is cut to it. Otherwise a weight outside the two becomes 0.
    lower: float | None = None
    divisor: float = 1.0

    def weights(self, old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor) -> Tensor:
        """All are [responses, tokens]. The weights have no gradient, and are zero outside the mask."""
        gap = torch.where(mask, old_logprobs - sampler_logprobs, 0).detach()
        if self.level == "sequence":
            gap = gap.sum(-1, keepdim=True)
        weights = gap.clamp(-20, 20).exp() * mask
        if self.lower is None:
            return weights.clamp_max(self.upper) / self.divisor
        return torch.where((weights >= self.lower) & (weights <= self.upper), weights, 0) / self.divisor

    def mean(self, weights: Tensor, mask: Tensor) -> float:
        """Over tokens, or over the sequences that have any."""
        valid = weights[mask] if self.level == "token" else weights.amax(-1)[mask.any(-1)]
        return valid.mean().item() if len(valid) else 0.0


def read_threshold(threshold: float | str) -> tuple[float, float | None]:
    """A number is the upper bound, and `L_U` gives both. Raises ValueError for anything else."""
    try:
        *lower, upper = map(float, str(threshold).split("_", 1))
    except ValueError:
        lower, upper = [], 0
    if not min([upper, *lower]) > 0 or not max([upper, *lower]) == upper:
        raise ValueError("it should be a number above 0, or 'L_U' with 0 < L <= U")
    return upper, lower[0] if lower else None
