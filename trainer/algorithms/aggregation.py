"""Reduce token losses to one number that does not depend on how a mini-batch was split."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Mode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]


@dataclass(frozen=True)
class Totals:
    """The denominators, counted over the whole mini-batch."""

    tokens: int
    sequences: int
    scale_factor: float


def aggregate(values: Tensor, mask: Tensor, mode: Mode, totals: Totals) -> Tensor:
    """[responses, tokens] twice -> these responses' share of the mini-batch's value. Shares add up."""
    sums = torch.where(mask, values, 0).sum(-1)
    match mode:
        case "token-mean":
            return sums.sum() / max(totals.tokens, 1)
        case "token-sum":
            return sums.sum()
        case "seq-mean-token-sum":
            return sums.sum() / totals.sequences
        case "seq-mean-token-mean":
            return (sums / mask.sum(-1).clamp_min(1)).sum() / totals.sequences
        case "seq-mean-token-sum-norm":
            return sums.sum() / (totals.sequences * totals.scale_factor)
