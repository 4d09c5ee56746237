"""Advantage estimators. Each returns advantages, or advantages and returns.

`scores` and `baselines` are [responses]. `rewards`, `values` and `mask` are [responses, tokens], and so may
the results be. What they hold outside the mask means nothing.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor


def grpo(scores: Tensor, groups: Sequence[Hashable], *, normalize_by_std: bool, epsilon: float) -> Tensor:
    """Standardise each score within its group (Shao et al. 2024). [responses] -> [responses].

    Without the division, this is Dr. GRPO (Liu et al. 2025).
    `groups` names each response's group. A group of one has no baseline and keeps its score.
    """
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    advantages = torch.empty_like(scores)
    for rows in members.values():
        centred, deviation = scores[rows], scores.new_ones(())
        if len(rows) > 1:
            # The mean of equal scores can be off by a rounding error, which the division would magnify.
            centred = centred - centred[0]
            centred, deviation = centred - centred.mean(), centred.std()
        advantages[rows] = centred / (deviation + epsilon) if normalize_by_std else centred
    return advantages


def rloo(scores: Tensor, groups: Sequence[Hashable]) -> Tensor:
    """Subtract the mean score of the group's other responses (Ahmadian et al. 2024)."""
    sizes = Counter(groups)
    factors = [sizes[group] / max(sizes[group] - 1, 1) for group in groups]
    return _centred(scores, groups) * scores.new_tensor(factors)


def reinforce_plus_plus(rewards: Tensor, mask: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Whiten the discounted returns over the batch (Hu 2025)."""
    returns = _discounted(rewards, mask, gamma)
    return whiten(returns, mask), returns


def reinforce_plus_plus_baseline(scores: Tensor, mask: Tensor, groups: Sequence[Hashable]) -> Tensor:
    """Subtract the group's mean score, then whiten over the batch (Hu 2025)."""
    return whiten(_centred(scores, groups)[:, None].expand(mask.shape), mask)


def remax(rewards: Tensor, mask: Tensor, baselines: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the score of a greedy response from the returns (Li et al. 2023)."""
    returns = _discounted(rewards, mask, 1.0)
    return returns - baselines[:, None], returns


def gae(rewards: Tensor, mask: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation from a critic's values (Schulman et al. 2015), whitened."""
    next_values, following = torch.zeros_like(values), values.new_zeros(len(values))
    for token in reversed(range(mask.shape[1])):
        next_values[:, token] = following
        following = torch.where(mask[:, token], values[:, token], following)
    advantages = _discounted(rewards + gamma * next_values - values, mask, gamma * lam)
    return whiten(advantages, mask), advantages + values


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Scale to mean 0 and variance 1 over all of the batch's tokens."""
    valid = values[mask]
    if len(valid) < 2:
        return torch.zeros_like(values)
    return (values - valid.mean()) / (valid.var() + 1e-8).sqrt()


def _centred(scores: Tensor, groups: Sequence[Hashable]) -> Tensor:
    return grpo(scores, groups, normalize_by_std=False, epsilon=0)


def _discounted(rewards: Tensor, mask: Tensor, factor: float) -> Tensor:
    """Sum the rewards from each token on. A hole in the mask is skipped, with its reward and discount."""
    sums, following = torch.zeros_like(rewards), rewards.new_zeros(len(rewards))
    for token in reversed(range(mask.shape[1])):
        following = torch.where(mask[:, token], rewards[:, token] + factor * following, following)
        sums[:, token] = following
    return sums


# The values of `algorithm.adv_estimator`. One that names `values` gets a critic.
ESTIMATORS: dict[str, Callable[..., Tensor | tuple[Tensor, Tensor]]] = {
    "gae": gae,
    "grpo": grpo,
    "group_norm": grpo,
    "rloo": rloo,
    "remax": remax,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
}
# What an estimator may ask for, by naming it as a parameter.
KEYWORDS = (
    "rewards", "scores", "mask", "groups", "values", "baselines",
    "gamma", "lam", "epsilon", "normalize_by_std",
)  # fmt: skip
