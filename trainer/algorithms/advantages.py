"""Advantage estimators. Each returns advantages, or advantages and returns.

`scores` and `baselines` are [responses]. `rewards`, `values` and `mask` are [responses, tokens], and so may
the results be. What they hold outside the mask means nothing.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor


def grpo(scores: Tensor, groups: Sequence[Hashable], *, normalize_by_std: bool, epsilon: float) -> Tensor:
    """Standardise each score within its group (Shao et al. 2024). [responses] -> [responses].

    Without the division, this is Dr. GRPO (Liu et al. 2025).
    `groups` names each response's group. A group of one has no baseline and keeps its score.
    """
    advantages = torch.empty_like(scores)
    for rows in _members(groups):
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


def rloo_vectorized(scores: Tensor, groups: Sequence[Hashable]) -> Tensor:
    """As `rloo`, but a group of one gets 0."""
    sizes = Counter(groups)
    return rloo(scores, groups) * scores.new_tensor([sizes[group] > 1 for group in groups])


def opo(scores: Tensor, mask: Tensor, groups: Sequence[Hashable]) -> Tensor:
    """Subtract the group's mean score, weighted by the responses' lengths (Hao et al. 2025)."""
    advantages, lengths = _centred(scores, groups), mask.sum(-1)
    for rows in _members(groups):
        if len(rows) > 1:
            advantages[rows] -= (lengths[rows] * advantages[rows]).sum() / lengths[rows].sum().clamp_min(1)
    return advantages


def gpg(scores: Tensor, groups: Sequence[Hashable]) -> Tensor:
    """Subtract the group's mean, and scale up by the batch's share of zero scores (Chu et al. 2025)."""
    return _centred(scores, groups) * len(scores) / scores.count_nonzero().clamp_min(1)


def grpo_passk(
    scores: Tensor, groups: Sequence[Hashable], *, normalize_by_std: bool, epsilon: float
) -> Tensor:
    """Only a group's best response gains, by its lead over the second best (Tang et al. 2025)."""
    advantages = torch.zeros_like(scores)
    for rows in _members(groups):
        if len(rows) > 1:
            (best, second), places = scores[rows].topk(2)
            divisor = scores[rows].std() + epsilon if normalize_by_std else 1
            advantages[rows[places[0]]] = (best - second) / divisor
    return advantages


def gdpo(
    parts: Mapping[str, Tensor],
    mask: Tensor,
    groups: Sequence[Hashable],
    *,
    weights: Mapping[str, float],
    normalize_by_std: bool,
    epsilon: float,
) -> Tensor:
    """Standardise each reward component by itself, so that none drowns the others (Liu et al. 2026)."""
    terms = [
        weight * grpo(parts[name], groups, normalize_by_std=normalize_by_std, epsilon=epsilon)
        for name, weight in weights.items()
    ]
    return whiten(torch.stack(terms).sum(0)[:, None].expand(mask.shape), mask)


def optimal_token_baseline(
    rewards: Tensor,
    mask: Tensor,
    groups: Sequence[Hashable],
    old_logprobs: Tensor,
    sum_pi_squared: Tensor,
    importance_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Subtract from the k-th token's return the group's mean, weighted by squared gradient norms so far."""
    # The squared norm of a log-prob's gradient in the logits. Rounding can take it below 0.
    norms = (1 - 2 * old_logprobs.exp() + sum_pi_squared).clamp_min(0)
    if importance_weights is not None:
        norms = norms * importance_weights.square()
    returns = _discounted(rewards, mask, 1.0)
    # Each row's valid tokens move to its start, so that a column holds the k-th of each.
    order = mask.argsort(dim=-1, descending=True, stable=True)
    valid, advantages = mask.gather(-1, order), returns.gather(-1, order)
    weights = torch.where(valid, norms.gather(-1, order), 0).cumsum(-1) * valid
    for rows in _members(groups):
        baseline = (weights[rows] * advantages[rows]).sum(0) / (weights[rows].sum(0) + 1e-8)
        advantages[rows] -= baseline * (valid[rows].sum(0) > 1)
    return torch.empty_like(returns).scatter(-1, order, advantages), returns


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


def _members(groups: Sequence[Hashable]) -> list[list[int]]:
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    return list(members.values())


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
    "grpo_vectorized": grpo,
    "grpo_passk": grpo_passk,
    "gdpo": gdpo,
    "gpg": gpg,
    "opo": opo,
    "optimal_token_baseline": optimal_token_baseline,
    "tir_optimal_token_baseline": optimal_token_baseline,
    "rloo": rloo,
    "rloo_vectorized": rloo_vectorized,
    "remax": remax,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
}
# These give a group of one nothing.
NEED_SEVERAL_RESPONSES = ("grpo_passk", "rloo_vectorized")
# What an estimator may ask for, by naming it as a parameter. `trainer/loop/experience.py` has more for
# those that are built in.
KEYWORDS = (
    "rewards", "scores", "mask", "groups", "values", "baselines",
    "gamma", "lam", "epsilon", "normalize_by_std",
)  # fmt: skip
