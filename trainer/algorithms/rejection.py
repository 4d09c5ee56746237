"""Rejection sampling: leave tokens or responses out of the loss where actor and rollout engine disagree."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.algorithms.importance import read_threshold
from workers.records import Batch

OPTIONS = tuple(
    option
    for level in ("token", "seq_sum", "seq_mean", "seq_max")
    for statistic in ("k1", "k2", "k3")
    if (option := f"{level}_{statistic}") != "seq_max_k1"
)


@dataclass(frozen=True)
class Criterion:
    option: str
    # Bounds on the statistic itself, so for k1 the logarithms of the user's.
    lower: float
    upper: float

    @classmethod
    def read(cls, option: str, threshold: str) -> "Criterion":
        if option not in OPTIONS:
            raise ValueError(f"{option} is not one of {', '.join(OPTIONS)}")
        upper, lower = read_threshold(threshold)
        if not option.endswith("k1"):
            if lower is not None:
                raise ValueError(f"{option} takes one upper bound, not {threshold}")
            return cls(option, -math.inf, upper)
        if lower is None and upper < 1:
            raise ValueError(f"{option} keeps ratios from 1/U to U, so U={threshold} would keep nothing")
        return cls(option, math.log(lower or 1 / upper), math.log(upper))

    def keeps(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """[tokens] -> [tokens]: the part of the loss mask that passes, given the actor's log-probs."""
        assert batch.rollout_logprobs is not None
        gap = torch.where(batch.loss_mask, logprobs.detach() - batch.rollout_logprobs, 0).clamp(-20, 20)
        level, _, statistic = self.option.rpartition("_")
        values = -gap if statistic == "k1" else gap.square() / 2 if statistic == "k2" else gap.expm1() - gap
        match level:
            case "seq_sum":
                values = batch.to_tokens(batch.sum_by_response(values))
            case "seq_mean":
                values = batch.to_tokens(batch.mean_by_response(values))
            case "seq_max":
                values = batch.to_tokens(torch.stack([part.max() for part in values.split(batch.lengths)]))
        return batch.loss_mask & (values >= self.lower) & (values <= self.upper)


def read_criteria(options: str, thresholds: float | str) -> tuple[Criterion, ...]:
    """Commas join several options, which have one threshold or one each. Raises ValueError."""
    names, bounds = ([part.strip() for part in str(text).split(",")] for text in (options, thresholds))
    if len(bounds) not in (1, len(names)):
        raise ValueError(f"it needs one threshold, or one for each of its {len(names)} options")
    return tuple(map(Criterion.read, names, bounds * len(names)))


def kept_by(criteria: tuple[Criterion, ...], batch: Batch, logprobs: Tensor) -> Tensor:
    """[tokens] -> [tokens]: the part of the loss mask that passes all criteria."""
    mask = batch.loss_mask
    for criterion in criteria:
        mask = mask & criterion.keeps(batch, logprobs)
    return mask
