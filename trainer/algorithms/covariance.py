"""The tokens that the losses `clip_cov` and `kl_cov` restrain (Cui et al. 2025), chosen over a mini-batch.

A token whose log-prob and advantage are both unusually high, or both low, lowers the entropy most.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.policy_losses import Clipping, pessimistic
from workers.records import Batch


@dataclass(frozen=True)
class LargestCovariance:
    """For `kl_cov`: that share of the tokens with the largest covariance."""

    share: float

    def __call__(self, batch: Batch, logprobs: Tensor, random: np.random.Generator) -> Tensor:
        """[tokens] -> [tokens], true for the chosen."""
        order = _covariance(batch, logprobs).argsort(descending=True, stable=True)
        return _marked(batch, order[: _count(batch, self.share)])


@dataclass(frozen=True)
class CovarianceWithin:
    """For `clip_cov`: at most that share, drawn from the unclipped tokens between the bounds."""

    share: float
    lower: float
    upper: float
    clipping: Clipping

    def __call__(self, batch: Batch, logprobs: Tensor, random: np.random.Generator) -> Tensor:
        assert batch.advantages is not None
        old_logprobs = logprobs if batch.old_logprobs is None else batch.old_logprobs
        _, clipped = pessimistic((logprobs - old_logprobs).exp(), batch.advantages, self.clipping)
        covariance = _covariance(batch, logprobs)
        candidates = ((covariance > self.lower) & (covariance < self.upper) & ~clipped).nonzero()[:, 0]
        drawn = random.permutation(len(candidates))[: _count(batch, self.share)]
        return _marked(batch, candidates[torch.from_numpy(drawn)])


def _covariance(batch: Batch, logprobs: Tensor) -> Tensor:
    assert batch.advantages is not None
    advantages, logprobs = (values - batch.in_loss(values).mean() for values in (batch.advantages, logprobs))
    return torch.where(batch.loss_mask, advantages * logprobs, -torch.inf)


def _count(batch: Batch, share: float) -> int:
    return max(1, int(share * sum(batch.lengths_in_loss)))


def _marked(batch: Batch, tokens: Tensor) -> Tensor:
    return torch.zeros_like(batch.loss_mask).index_fill(0, tokens, True) & batch.loss_mask
