"""Advantage estimators."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def grpo(scores: Tensor, groups: Sequence[Hashable], *, normalize_by_std: bool, epsilon: float) -> Tensor:
    """Shao et al. 2024; without the division, Dr. GRPO (Liu et al. 2025). [responses] -> [responses].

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
