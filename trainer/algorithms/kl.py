"""Estimators of the KL divergence from the reference policy (Schulman 2020)."""

from typing import Literal

import torch
from torch import Tensor

Estimator = Literal[
    "kl",
    "k1",
    "abs",
    "mse",
    "k2",
    "low_var_kl",
    "k3",
    "kl+",
    "k1+",
    "abs+",
    "mse+",
    "k2+",
    "low_var_kl+",
    "k3+",
]


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: Estimator) -> Tensor:
    """[tokens], [tokens] -> [tokens]. A name ending in + keeps its value and takes the gradient of k2."""
    gap = logprobs - ref_logprobs
    squared = gap.square() / 2
    match estimator.removesuffix("+"):
        case "kl" | "k1":
            value = gap
        case "abs":
            value = gap.abs()
        case "mse" | "k2":
            value = squared
        case "low_var_kl" | "k3":
            reverse = (-gap).clamp(-20, 20)
            value = (reverse.expm1() - reverse).clamp(-10, 10)
        case _:
            raise ValueError(f"Unknown KL estimator {estimator}")
    return value.detach() + (squared - squared.detach()) if estimator.endswith("+") else value


def reward_penalty(
    old_logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor, estimator: Estimator
) -> tuple[Tensor, float]:
    """[responses, tokens] thrice -> each token's KL, and the mean of each response's mean."""
    kl = torch.where(mask, estimate_kl(old_logprobs, ref_logprobs, estimator), 0)
    return kl, (kl.sum(-1) / mask.sum(-1).clamp_min(1)).mean().item()


def adapted_coefficient(
    coefficient: float, kl: float, target: float, sequences: int, horizon: float
) -> float:
    """Ziegler et al. 2019."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * sequences / horizon)
