"""The critic's loss."""

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Mode, Totals, aggregate
from workers.records import ValueInputs


def value_loss(
    clip: float, mode: Mode, totals: Totals, inputs: ValueInputs
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped squared error: a micro-batch's share of it and of its metrics."""
    values, old, returns = (
        torch.where(inputs.mask, x, 0) for x in (inputs.values, inputs.old_values, inputs.returns)
    )
    free, held = (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()
    clipped = held > free
    loss = aggregate(torch.where(clipped, held, free), inputs.mask, mode, totals) / 2
    per_token = {"vf_clipfrac": clipped.to(values), "vpred_mean": values}
    means = {name: aggregate(value, inputs.mask, "token-mean", totals) for name, value in per_token.items()}
    return loss, {"vf_loss": loss} | means
