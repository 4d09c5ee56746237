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
    loss, clipped = pessimistic(log_ratio.exp(), advantages, clipping)
    capped = torch.zeros_like(clipped)
    if math.isfinite(clipping.dual):
        cap = -advantages * clipping.dual
        capped = (advantages < 0) & (loss > cap)
        loss = torch.where(capped, cap, loss)
    return loss, _metrics(log_ratio, clipped, capped)


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clipping: Clipping
) -> TokenLosses:
    """GSPO (Zheng et al. 2025): clip a response's geometric mean ratio, with a gradient for each token."""
    log_ratio = logprobs - old_logprobs
    ratio = (logprobs - logprobs.detach() + _mean(log_ratio, mask).detach()).clamp_max(10).exp()
    loss, clipped = pessimistic(ratio, advantages, clipping)
    return loss, _metrics(log_ratio, clipped)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping) -> TokenLosses:
    """CISPO (MiniMax 2025): the clipped ratio is only a weight, so a clipped token keeps its gradient."""
    log_ratio = (logprobs - old_logprobs).detach().clamp(-20, 20)
    ratio = log_ratio.exp()
    weight = ratio.clamp(1 - clipping.low, 1 + clipping.high)
    return -weight * advantages * logprobs, _metrics(log_ratio, weight != ratio)


def gpg(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """GPG (Chu et al. 2025): the plain policy gradient, with no ratio and no clip."""
    return -advantages * logprobs, _metrics(logprobs - old_logprobs)


def dro(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, beta: float) -> TokenLosses:
    """Direct reward optimisation: the policy gradient, held near the old policy by a quadratic penalty."""
    log_ratio = logprobs - old_logprobs
    return -advantages * logprobs + beta * log_ratio.square() / 2, _metrics(log_ratio)


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, tau_pos: float, tau_neg: float
) -> TokenLosses:
    """SAPO (Gao et al. 2025): a sigmoid of the ratio fades a token's gradient out, in place of a clip."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    tau = torch.full_like(advantages, tau_neg).masked_fill(advantages > 0, tau_pos)
    return -advantages * (4 / tau) * (tau * log_ratio.expm1()).sigmoid(), _metrics(log_ratio)


def geo_mean(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clipping: Clipping,
    weights: Tensor,
) -> TokenLosses:
    """GMPO (Zhao et al. 2025): the geometric mean of clipped ratios. Every token has its response's loss."""
    log_ratio = logprobs - old_logprobs
    above, below = log_ratio.clamp_max(clipping.high), log_ratio.clamp_min(-clipping.low)
    limited = torch.where(advantages > 0, above, below) * (advantages != 0)
    log_weight = _mean(limited, mask).clamp_max(20) + _mean((weights + 1e-10).log(), mask)
    outside = (log_ratio > clipping.high) | (log_ratio < -clipping.low)
    metrics = _metrics(log_ratio, outside & (advantages > 0), outside & (advantages < 0))
    return (-_mean(advantages, mask) * log_weight.exp()).expand_as(logprobs), metrics


def dppo_tv(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping) -> TokenLosses:
    """DPPO (Qi et al. 2026): drop a token by how much its probability has moved, and not by its ratio."""
    return _dppo((logprobs.exp() - old_logprobs.exp()).abs(), logprobs, old_logprobs, advantages, clipping)


def dppo_kl(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping) -> TokenLosses:
    """The same, with the KL divergence between the two choices of this token or any other."""
    rest, old_rest = (1e-8 - values.expm1() for values in (logprobs, old_logprobs))
    divergence = (
        old_logprobs.exp() * (old_logprobs - logprobs) - old_logprobs.expm1() * (old_rest / rest).log()
    )
    return _dppo(divergence, logprobs, old_logprobs, advantages, clipping)


def clip_cov(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping, chosen: Tensor
) -> TokenLosses:
    """PPO's clipped loss, without the tokens that `covariance.py` has chosen."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    loss, _ = pessimistic(log_ratio.exp(), advantages, clipping)
    return loss * ~chosen, _metrics(log_ratio, chosen)


def kl_cov(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, chosen: Tensor, coef: float
) -> TokenLosses:
    """The unclipped loss, with a penalty on moving the tokens that `covariance.py` has chosen."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    return -advantages * log_ratio.exp() + coef * chosen * log_ratio.abs(), {"ppo_kl": log_ratio.abs()}


def _dppo(
    divergence: Tensor, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping
) -> TokenLosses:
    log_ratio = (logprobs - old_logprobs).detach().clamp(-20, 20)
    rose, fell = (log_ratio > 0) & (divergence > clipping.high), (log_ratio < 0) & (divergence > clipping.low)
    dropped, ratio = torch.where(advantages > 0, rose, fell), log_ratio.exp()
    loss = -advantages * ratio.clamp_max(clipping.dual) * logprobs * ~dropped
    return loss, _metrics(log_ratio, dropped, (ratio > clipping.dual) & ~dropped)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    """[responses, tokens] -> [responses, 1]"""
    return torch.where(mask, values, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp_min(1)


def _metrics(
    log_ratio: Tensor, clipped: Tensor | None = None, capped: Tensor | None = None
) -> dict[str, Tensor]:
    none = torch.zeros_like(log_ratio)
    return {
        "pg_clipfrac": none if clipped is None else clipped,
        "pg_clipfrac_lower": none if capped is None else capped,
        "ppo_kl": -log_ratio,
    }


def pessimistic(ratio: Tensor, advantages: Tensor, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Return the larger of the unclipped and the clipped loss, and where that is the clipped one."""
    unclipped_loss = -advantages * ratio
    clipped_loss = -advantages * ratio.clamp(1 - clipping.low, 1 + clipping.high)
    clipped = clipped_loss > unclipped_loss
    # At a tie, `maximum` would split the gradient.
    return torch.where(clipped, clipped_loss, unclipped_loss), clipped


# These have no gradient where the advantage is zero, so an update can leave such a group out.
ZERO_WITHOUT_ADVANTAGE = (vanilla, gspo, cispo, gpg, sapo, geo_mean, dppo_tv, dppo_kl)
# The values of `actor.policy_loss.loss_mode`.
LOSSES: dict[str, Callable[..., TokenLosses]] = {
    loss.__name__: loss for loss in (*ZERO_WITHOUT_ADVANTAGE, dro, clip_cov, kl_cov)
}
# These are defined as a mean over responses, whatever `loss_agg_mode` says.
MEAN_OVER_RESPONSES = (sapo, geo_mean)
# What a loss may ask for, by naming it as a parameter. Users' kwargs cannot have these names.
# A built-in loss may also name `chosen`, or the importance `weights`, which it must then apply itself.
KEYWORDS = ("logprobs", "old_logprobs", "advantages", "mask", "entropy", "ref_logprobs", "clipping")
