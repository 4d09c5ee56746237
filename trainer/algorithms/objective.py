"""The actor's whole loss: the policy term, the entropy bonus and the KL term."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Mode, Totals, aggregate
from trainer.algorithms.kl import Estimator, estimate_kl
from trainer.algorithms.policy_losses import Clipping, clipped_loss
from workers.records import LossInputs


@dataclass(frozen=True)
class Objective:
    clipping: Clipping
    aggregation: Mode
    entropy_coeff: float = 0.0
    kl_coef: float = 0.0
    kl_estimator: Estimator = "low_var_kl"

    @property
    def has_only_policy_term(self) -> bool:
        """If so, a zero advantage means a zero gradient."""
        return self.entropy_coeff == 0 and self.kl_coef == 0

    def __call__(self, totals: Totals, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss and of its metrics."""

        def valid(values: Tensor) -> Tensor:
            # Selected out before any arithmetic: a NaN times a zero mask is still NaN, in gradients too.
            return torch.where(inputs.mask, values, 0)

        def reduce(values: Tensor, mode: Mode = self.aggregation) -> Tensor:
            return aggregate(values, inputs.mask, mode, totals)

        logprobs = valid(inputs.logprobs)
        losses, per_token = clipped_loss(
            logprobs, valid(inputs.old_logprobs), valid(inputs.advantages), self.clipping
        )
        loss = reduce(losses)
        metrics = {"pg_loss": loss} | {name: reduce(value, "token-mean") for name, value in per_token.items()}
        if self.entropy_coeff != 0:
            loss = loss - self.entropy_coeff * reduce(inputs.entropy)
        if inputs.ref_logprobs is not None:
            metrics["kl_loss"] = reduce(estimate_kl(logprobs, valid(inputs.ref_logprobs), self.kl_estimator))
            loss = loss + self.kl_coef * metrics["kl_loss"]
        return loss, metrics | {"loss": loss}
