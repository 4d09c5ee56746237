"""The whole losses of the actor and of the critic. Both are a `LossFn` once they have their `totals`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.aggregation import Mode, Totals, aggregate
from trainer.algorithms.distillation import Distillation
from trainer.algorithms.functions import Function
from trainer.algorithms.importance import Importance
from trainer.algorithms.kl import Estimator, estimate_kl
from trainer.algorithms.policy_losses import (
    MEAN_OVER_RESPONSES,
    ZERO_WITHOUT_ADVANTAGE,
    Clipping,
    TokenLosses,
    vanilla,
)
from trainer.algorithms.rejection import Criterion, kept_by
from workers.errors import WorkerError
from workers.records import Batch, TokenOutputs


@dataclass(frozen=True)
class Objective:
    """The actor's loss: the policy loss, less an entropy bonus, plus a KL term and a teacher's loss."""

    clipping: Clipping
    aggregation: Mode
    entropy_coeff: float = 0.0
    # With None, there is no KL term even where there are reference log-probs.
    kl_coef: float | None = None
    kl_estimator: Estimator = "low_var_kl"
    policy_loss: Function = field(default_factory=lambda: Function(vanilla))
    importance: Importance | None = None
    # A rejected token adds nothing to any term, and still counts in the mini-batch's `totals`.
    rejection: tuple[Criterion, ...] = ()
    # Whether the rollout engine's log-probs serve as the old ones. Weights and rejection then compare
    # them with the current ones.
    bypass_mode: bool = False
    normalizes_importance: bool = False
    # Picks the loss's `chosen` tokens from a mini-batch and its current log-probs.
    choose: Callable[[Batch, Tensor, np.random.Generator], Tensor] | None = None
    distillation: Distillation | None = None

    @property
    def looks_ahead(self) -> bool:
        """Whether a token's loss depends on the current log-probs of its whole mini-batch."""
        return bool(self.choose or (self.bypass_mode and self.importance and self.normalizes_importance))

    def for_mini_batch(
        self, batch: Batch, logprobs: Tensor, random: np.random.Generator
    ) -> tuple["Objective", Batch]:
        """Settle what `looks_ahead` is about, so that each micro-batch's loss needs only its own rows."""
        if self.choose:
            # A rejected token has no loss to restrain, and would take the place of one that has.
            old_logprobs = logprobs if self.bypass_mode or batch.old_logprobs is None else batch.old_logprobs
            kept = replace(batch, loss_mask=kept_by(self.rejection, batch, old_logprobs))
            batch = replace(batch, chosen=self.choose(kept, logprobs, random))
        return self.normalized(batch, logprobs) if self.bypass_mode else self, batch

    def normalized(self, batch: Batch, logprobs: Tensor) -> "Objective":
        """Scale the importance weights to a mean of 1 over this batch, if that is asked for."""
        if self.importance and self.normalizes_importance:
            return replace(self, importance=self.importance.normalized(batch, logprobs))
        return self

    @property
    def follows_advantages(self) -> bool:
        """Whether a zero advantage is known to mean a zero loss and gradient, and no KL term is logged."""
        has_other_terms = self.entropy_coeff or self.kl_coef is not None or self.looks_ahead
        return self.policy_loss.code in ZERO_WITHOUT_ADVANTAGE and not (has_other_terms or self.distillation)

    def __call__(
        self, totals: Totals, outputs: TokenOutputs, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's share of the mini-batch's loss, and of its metrics."""
        old_logprobs = outputs.logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        compared = outputs.logprobs.detach() if self.bypass_mode else old_logprobs
        weights = self.importance.weights(batch, compared) if self.importance else None
        metrics: dict[str, Tensor] = {}
        if self.rejection:
            kept = kept_by(self.rejection, batch, compared)
            metrics["rejected_fraction"] = (batch.loss_mask & ~kept).sum() / max(totals.tokens, 1)
            batch = replace(batch, loss_mask=kept)
        if not (distillation := self.distillation):
            loss, of_task = self._task_loss(totals, outputs, batch, old_logprobs, weights)
            return loss, metrics | of_task | {"loss": loss}
        # In bypass mode, its ratio is to the rollout engine already, and weights would square that.
        beside_ratio = None if self.bypass_mode else weights
        loss, of_teacher = distillation(totals, self.aggregation, outputs.logprobs, batch, beside_ratio)
        if distillation.coef is not None:
            task_loss, of_task = self._task_loss(totals, outputs, batch, old_logprobs, weights)
            loss, metrics = task_loss + distillation.coef * loss, metrics | of_task
        return loss, metrics | of_teacher | {"loss": loss}

    def _task_loss(
        self,
        totals: Totals,
        outputs: TokenOutputs,
        batch: Batch,
        old_logprobs: Tensor,
        weights: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """All terms but the teacher's. `weights` are importance weights."""
        mask, weights = batch.pad(batch.loss_mask), None if weights is None else batch.pad(weights)

        def reduce(values: Tensor, mode: Mode = self.aggregation) -> Tensor:
            return aggregate(values, mask, mode, totals)

        logprobs, entropy = _matrix(batch, outputs.logprobs), _matrix(batch, outputs.entropy)
        ref_logprobs = None if batch.ref_logprobs is None else _matrix(batch, batch.ref_logprobs)
        built_in_only = {
            "weights": torch.ones_like(logprobs) if weights is None else weights,
            "chosen": None if batch.chosen is None else batch.pad(batch.chosen),
        }
        extra = {name: value for name, value in built_in_only.items() if self.policy_loss.is_given(name)}
        returned = self.policy_loss(
            logprobs=logprobs,
            old_logprobs=_matrix(batch, old_logprobs),
            advantages=_matrix(batch, batch.advantages),
            mask=mask,
            entropy=entropy,
            ref_logprobs=ref_logprobs,
            clipping=self.clipping,
            **extra,
        )
        losses, per_token = self._checked(logprobs, returned)
        if weights is not None and "weights" not in extra:
            losses = losses * weights
        by_response = self.policy_loss.code in MEAN_OVER_RESPONSES
        loss = reduce(losses, "seq-mean-token-mean" if by_response else self.aggregation)
        metrics = {name: reduce(value.to(loss), "token-mean") for name, value in per_token.items()}
        metrics["pg_loss"] = loss
        if self.entropy_coeff != 0:
            loss = loss - self.entropy_coeff * reduce(entropy)
        if self.kl_coef is not None:
            assert ref_logprobs is not None
            metrics["kl_loss"] = reduce(estimate_kl(logprobs, ref_logprobs, self.kl_estimator))
            loss = loss + self.kl_coef * metrics["kl_loss"]
        return loss, metrics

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


def value_loss(
    clip: float, mode: Mode, totals: Totals, outputs: TokenOutputs, batch: Batch
) -> tuple[Tensor, dict[str, Tensor]]:
    """The critic's loss, PPO's clipped squared error: a micro-batch's share of it and of its metrics."""
    mask = batch.pad(batch.loss_mask)
    values, old_values, returns = (_matrix(batch, x) for x in (outputs.values, batch.values, batch.returns))
    unclipped_loss = (values - returns).square()
    clipped_loss = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    is_clipped = clipped_loss > unclipped_loss
    loss = aggregate(torch.where(is_clipped, clipped_loss, unclipped_loss), mask, mode, totals) / 2
    per_token = {"vf_clipfrac": is_clipped.to(values), "vpred_mean": values}
    means = {name: aggregate(value, mask, "token-mean", totals) for name, value in per_token.items()}
    return loss, {"vf_loss": loss} | means


def _matrix(batch: Batch, values: Tensor | None) -> Tensor:
    """[tokens] -> [responses, tokens], zero outside the loss mask."""
    assert values is not None
    # Selected out before any arithmetic: a NaN times a zero mask is still NaN, in gradients too.
    return batch.pad(torch.where(batch.loss_mask, values, 0))
