"""Estimators of the KL divergence from the reference policy (Schulman 2020)."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from workers.records import Batch

Estimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3",
    "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+",
]  # fmt: skip


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: Estimator) -> Tensor:
    """Estimate each token's KL, in any shape. A name ending in + takes the gradient of k2."""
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


@dataclass(frozen=True)
class KlPenalty:
    """The KL in the reward. With a `target`, its coefficient adapts (Ziegler et al. 2019)."""

    estimator: Estimator
    coef: float
    target: float | None = None
    horizon: float = 1.0

    def apply(self, batch: Batch) -> tuple[Batch, float]:
        """Subtract each token's penalty from its reward. Also returns the mean of the responses' mean KL."""
        # In bypass mode, the rollout engine's log-probs stand for the actor's.
        logprobs = batch.rollout_logprobs if batch.old_logprobs is None else batch.old_logprobs
        assert batch.rewards is not None and batch.ref_logprobs is not None and logprobs is not None
        kl = estimate_kl(logprobs.double(), batch.ref_logprobs.double(), self.estimator)
        rewards = batch.rewards - self.coef * batch.masked(kl)
        return replace(batch, rewards=rewards), batch.mean_by_response(kl).mean().item()

    def adapted(self, kl: float, responses: int) -> "KlPenalty":
        """Return the next step's penalty."""
        if self.target is None:
            return self
        error = min(max(kl / self.target - 1, -0.2), 0.2)
        return replace(self, coef=self.coef * (1 + error * responses / self.horizon))
