"""The actor's whole loss: the policy term, the entropy bonus and the KL term."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Mode, Totals, aggregate
from trainer.algorithms.functions import Function
from trainer.algorithms.importance import Importance
from trainer.algorithms.kl import Estimator, estimate_kl
from trainer.algorithms.policy_losses import Clipping, TokenLosses, vanilla
from workers.errors import WorkerError
from workers.records import LossInputs


@dataclass(frozen=True)
class Objective:
    clipping: Clipping
    aggregation: Mode
    entropy_coeff: float = 0.0
    # With None, there is no KL term even where there are reference log-probs.
    kl_coef: float | None = None
    kl_estimator: Estimator = "low_var_kl"
    policy_loss: Function = field(default_factory=lambda: Function(vanilla))
    importance: Importance | None = None

    @property
    def follows_advantages(self) -> bool:
        """Whether a zero advantage is known to mean a zero gradient."""
        return self.policy_loss.is_built_in and not self.entropy_coeff and not self.kl_coef

    def __call__(self, totals: Totals, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss and of its metrics."""

        def valid(values: Tensor) -> Tensor:
            # Selected out before any arithmetic: a NaN times a zero mask is still NaN, in gradients too.
            return torch.where(inputs.mask, values, 0)

        def reduce(values: Tensor, mode: Mode = self.aggregation) -> Tensor:
            return aggregate(values, inputs.mask, mode, totals)

        logprobs, old, entropy = valid(inputs.logprobs), valid(inputs.old_logprobs), valid(inputs.entropy)
        reference = None if inputs.ref_logprobs is None else valid(inputs.ref_logprobs)
        losses, per_token = self._checked(
            logprobs,
            self.policy_loss(
                logprobs=logprobs,
                old_logprobs=old,
                advantages=valid(inputs.advantages),
                mask=inputs.mask,
                entropy=entropy,
                ref_logprobs=reference,
                clipping=self.clipping,
            ),
        )
        if self.importance:
            assert inputs.sampler_logprobs is not None
            losses = losses * self.importance.weights(old, inputs.sampler_logprobs, inputs.mask)
        loss = reduce(losses)
        metrics = {name: reduce(value.to(loss), "token-mean") for name, value in per_token.items()} | {
            "pg_loss": loss
        }
        if self.entropy_coeff != 0:
            loss = loss - self.entropy_coeff * reduce(entropy)
        if self.kl_coef is not None:
            assert reference is not None
            metrics["kl_loss"] = reduce(estimate_kl(logprobs, reference, self.kl_estimator))
            loss = loss + self.kl_coef * metrics["kl_loss"]
        return loss, metrics | {"loss": loss}

    def _checked(self, logprobs: Tensor, returned: Any) -> TokenLosses:
        losses, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        parts = [losses, *metrics.values()] if isinstance(metrics, dict) else [None]
        if not all(isinstance(part, Tensor) and part.shape == logprobs.shape for part in parts):
            raise WorkerError(
                f"The loss {self.policy_loss} must return a [responses, tokens] tensor, or that and a dict "
                "of such tensors. The trainer aggregates them, so that micro-batches change no result."
            )
        if logprobs.requires_grad and not losses.requires_grad:
            raise WorkerError(f"The loss {self.policy_loss} has no gradient. Compute it from logprobs.")
        return losses, metrics
