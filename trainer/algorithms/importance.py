"""Importance weights, for responses that the rollout engine drew from a stale or less precise policy."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from workers.records import Batch

Level = Literal["token", "sequence"]


@dataclass(frozen=True)
class Importance:
    level: Level
    upper: float
    # With None, a weight above `upper` is truncated to it. Otherwise a weight outside the two becomes 0.
    lower: float | None = None
    divisor: float = 1.0

    def weights(self, batch: Batch, old_logprobs: Tensor) -> Tensor:
        """[tokens] -> [tokens]: the actor's probability over the engine's. Zero outside the loss mask."""
        assert batch.rollout_logprobs is not None
        log_ratio = torch.where(batch.loss_mask, old_logprobs - batch.rollout_logprobs, 0).detach()
        if self.level == "sequence":
            log_ratio = batch.to_tokens(batch.sum_by_response(log_ratio))
        weights = log_ratio.clamp(-20, 20).exp() * batch.loss_mask
        if self.lower is None:
            return weights.clamp_max(self.upper) / self.divisor
        return torch.where((weights >= self.lower) & (weights <= self.upper), weights, 0) / self.divisor

    def normalized(self, batch: Batch, old_logprobs: Tensor) -> "Importance":
        """Scale the weights to a mean of 1, over the batch's tokens or over its unmasked responses."""
        weights, counts = self.weights(batch, old_logprobs), batch.loss_mask
        if self.level == "sequence":
            weights, counts = batch.mean_by_response(weights), batch.sum_by_response(counts) > 0
        mean = weights[counts].mean().item() if counts.any() else 0.0
        return replace(self, divisor=mean if mean > 1e-8 else 1.0)


def read_threshold(threshold: float | str) -> tuple[float, float | None]:
    """A number is the upper bound, and `L_U` gives both. Raises ValueError for anything else."""
    try:
        *lower, upper = map(float, str(threshold).split("_", 1))
    except ValueError:
        lower, upper = [], 0
    if not min([upper, *lower]) > 0 or not max([upper, *lower]) == upper:
        raise ValueError("it should be a number above 0, or 'L_U' with 0 < L <= U")
    return upper, lower[0] if lower else None
