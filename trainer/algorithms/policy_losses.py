"""Policy losses. Each returns a loss for every token, and per-token metrics whose means are logged.

Tensors are [responses, tokens], and zero outside the mask. A row's loss depends on that row alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

TokenLosses = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Clipping:
    low: float
    high: float
    # The most that a ratio can count for where the advantage is negative. Infinity turns this off.
    dual: float


def vanilla(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping) -> TokenLosses:
    """PPO (Schulman et al. 2017) with the dual clip (Ye et al. 2020)."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    loss, clipped = _pessimistic(log_ratio.exp(), advantages, clipping)
    capped = torch.zeros_like(clipped)
    if math.isfinite(clipping.dual):
        cap = -advantages * clipping.dual
        capped = (advantages < 0) & (loss > cap)
        loss = torch.where(capped, cap, loss)
    return loss, {"pg_clipfrac": clipped, "pg_clipfrac_lower": capped, "ppo_kl": -log_ratio}


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clipping: Clipping
) -> TokenLosses:
    """GSPO (Zheng et al. 2025): clip a response's geometric mean ratio, with a gradient for each token."""
    log_ratio = logprobs - old_logprobs
    mean_log_ratio = log_ratio.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp_min(1)
    ratio = (logprobs - logprobs.detach() + mean_log_ratio.detach()).clamp_max(10).exp()
    loss, clipped = _pessimistic(ratio, advantages, clipping)
    return loss, {"pg_clipfrac": clipped, "pg_clipfrac_lower": torch.zeros_like(loss), "ppo_kl": -log_ratio}


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping) -> TokenLosses:
    """CISPO (MiniMax 2025): the clipped ratio is only a weight, so a clipped token keeps its gradient."""
    log_ratio = (logprobs - old_logprobs).detach().clamp(-20, 20)
    ratio = log_ratio.exp()
    weight = ratio.clamp(1 - clipping.low, 1 + clipping.high)
    metrics = {
        "pg_clipfrac": weight != ratio,
        "pg_clipfrac_lower": torch.zeros_like(ratio),
        "ppo_kl": -log_ratio,
    }
    return -weight * advantages * logprobs, metrics


def _pessimistic(ratio: Tensor, advantages: Tensor, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Return the larger of the unclipped and the clipped loss, and where that is the clipped one."""
    unclipped_loss = -advantages * ratio
    clipped_loss = -advantages * ratio.clamp(1 - clipping.low, 1 + clipping.high)
    clipped = clipped_loss > unclipped_loss
    # At a tie, `maximum` would split the gradient.
    return torch.where(clipped, clipped_loss, unclipped_loss), clipped


# The values of `actor.policy_loss.loss_mode`.
LOSSES: dict[str, Callable[..., TokenLosses]] = {"vanilla": vanilla, "gspo": gspo, "cispo": cispo}
# These have no gradient where the advantage is zero, so an update can leave such a group out.
ZERO_WITHOUT_ADVANTAGE = (vanilla, gspo, cispo)
# What a loss may ask for, by naming it as a parameter. Users' kwargs cannot have these names.
KEYWORDS = ("logprobs", "old_logprobs", "advantages", "mask", "entropy", "ref_logprobs", "clipping")
