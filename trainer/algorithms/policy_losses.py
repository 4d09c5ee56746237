"""Policy losses. Each gives a loss for every token, and per-token metrics whose means are logged."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Clipping:
    low: float
    high: float
    # The most that a ratio can count for where the advantage is negative. Infinity turns this off.
    dual: float


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO (Schulman et al. 2017) with the dual clip (Ye et al. 2020). All tensors are [responses, tokens]."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    ratio = log_ratio.exp()
    free = -advantages * ratio
    held = -advantages * ratio.clamp(1 - clipping.low, 1 + clipping.high)
    clipped = held > free
    loss = torch.where(clipped, held, free)
    capped = torch.zeros_like(clipped)
    if math.isfinite(clipping.dual):
        cap = -advantages * clipping.dual
        capped = (advantages < 0) & (loss > cap)
        loss = torch.where(capped, cap, loss)
    return loss, {"pg_clipfrac": clipped.to(loss), "pg_clipfrac_lower": capped.to(loss), "ppo_kl": -log_ratio}
