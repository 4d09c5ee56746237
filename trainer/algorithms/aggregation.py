"""Reduce token losses to one number that does not depend on how a mini-batch was split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from workers.records import Batch

Mode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]


@dataclass(frozen=True)
class Totals:
    """The denominators, counted over the whole mini-batch."""

    tokens: int
    sequences: int
    scale_factor: float

    @classmethod
    def of(cls, batch: Batch, scale_factor: float, rows: Sequence[int] | None = None) -> "Totals":
        """Count a whole batch, or those of its responses."""
        rows = range(len(batch.lengths)) if rows is None else rows
        tokens = sum(int(batch.loss_mask[run].count_nonzero()) for run in batch.tokens_of(rows))
        return cls(tokens, len(rows), scale_factor)


def aggregate(values: Tensor, mask: Tensor, mode: Mode, totals: Totals) -> Tensor:
    """[responses, tokens] -> a scalar: these responses' share of the mini-batch's value. Shares add up."""
    return aggregate_sums(torch.where(mask, values, 0).sum(-1), mask.sum(-1), mode, totals)


def aggregate_sums(sums: Tensor, counts: Tensor, mode: Mode, totals: Totals) -> Tensor:
    """As `aggregate`, from each response's sum and number of unmasked tokens. Both are [responses]."""
    match mode:
        case "token-mean":
            return sums.sum() / max(totals.tokens, 1)
        case "token-sum":
            return sums.sum()
        case "seq-mean-token-sum":
            return sums.sum() / totals.sequences
        case "seq-mean-token-mean":
            return (sums / counts.clamp_min(1)).sum() / totals.sequences
        case "seq-mean-token-sum-norm":
            return sums.sum() / (totals.sequences * totals.scale_factor)
