"""On-policy distillation (Agarwal et al. 2024): a loss for how far the policy is from a frozen teacher."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Mode, Totals, aggregate
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.policy_losses import Clipping, vanilla
from workers.interfaces import MAX, MIN
from workers.records import Batch

LossMode = Literal[
    "reverse_kl", "forward_kl", "forward_kl_topk", "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"
]
EXACT_MODES = ("reverse_kl", "forward_kl")
PREFIX = "distillation/"
_OVERLAPPING, _OVERLAP_ADVANTAGE = f"{PREFIX}overlapping_tokens", f"{PREFIX}overlap_token_advantage"


@dataclass(frozen=True)
class Distillation:
    mode: LossMode
    # Its weight beside the actor's other terms. With None, it is the whole loss.
    coef: float | None = None
    max_clamp: float | None = None
    logprob_floor: float | None = None
    # With None, the terms are minimised directly. Otherwise their negatives are advantages in a PPO loss.
    clipping: Clipping | None = None

    def terms(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each token's term before the clamp, and values to log. All are [tokens]."""
        if self.mode == "forward_kl_topk":
            assert batch.compared is not None and batch.teacher_top_logprobs is not None
            return self._top_k_terms(_in_mask(batch, batch.compared), batch.teacher_top_logprobs)
        if self.mode == "reverse_kl" or self.mode == "forward_kl":
            assert batch.compared is not None
            return _in_mask(batch, batch.compared)[:, 0], {}
        assert batch.teacher_logprobs is not None
        logprobs, teacher = _in_mask(batch, logprobs), _in_mask(batch, batch.teacher_logprobs)
        terms = estimate_kl(logprobs, teacher, self.mode)
        return terms, {"abs_loss": terms.abs()}

    def __call__(
        self, totals: Totals, aggregation: Mode, logprobs: Tensor, batch: Batch, weights: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's share of the loss and of its metrics, without `coef`.

        `weights` [tokens] are importance weights, which only the policy gradient uses.
        """
        terms, logged = self.terms(logprobs, batch)
        ranged = {"loss": terms} | {name: logged[name] for name in logged if name.endswith("_mass")}
        losses = terms if self.max_clamp is None else terms.clamp(-self.max_clamp, self.max_clamp)
        if self.clipping:
            logprobs = _in_mask(batch, logprobs)
            old = logprobs.detach() if batch.old_logprobs is None else _in_mask(batch, batch.old_logprobs)
            losses, of_ppo = vanilla(logprobs, old, -losses.detach(), self.clipping)
            losses, logged = losses if weights is None else losses * weights, logged | of_ppo

        mask = batch.pad(batch.loss_mask)
        metrics = {"loss": aggregate(batch.pad(losses), mask, aggregation, totals)}
        for name, values in logged.items():
            metrics[name] = aggregate(batch.pad(values.to(losses)), mask, "token-mean", totals)
        for name, values in ranged.items():
            metrics[name + MIN] = torch.where(batch.loss_mask, values, math.inf).min()
            metrics[name + MAX] = torch.where(batch.loss_mask, values, -math.inf).max()
        return metrics["loss"], {PREFIX + name: value for name, value in metrics.items()}

    def _top_k_terms(self, compared: Tensor, teacher: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The forward KL's sum over the teacher's likeliest tokens. Neither side is renormalised."""
        student, students_kth = compared[:, :-1], compared[:, -1:]
        is_shared = student >= students_kth
        logged = {"student_mass": student.exp().sum(-1), "teacher_mass": teacher.exp().sum(-1)}
        if self.logprob_floor is not None:
            student, teacher = student.clamp_min(self.logprob_floor), teacher.clamp_min(self.logprob_floor)
        parts, shared = teacher.exp() * (teacher - student), is_shared.sum(-1)
        logged |= {
            "overlap_ratio": shared / teacher.shape[1],
            "overlap_token_advantage": -(parts * is_shared).sum(-1) / shared.clamp_min(1),
            "overlapping_tokens": shared > 0,
        }
        # A partial sum can be negative.
        return parts.sum(-1).clamp_min(0), logged


def no_advantages(scores: Tensor) -> Tensor:
    """The estimator of a run that does not train on its rewards."""
    return torch.zeros_like(scores)


def summarise(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Turn the distillation metrics of a step's updates into the step's: means, and extremes."""
    names = dict.fromkeys(name for update in updates for name in update if name.startswith(PREFIX))
    metrics = {}
    for name in names:
        values = [update[name] for update in updates if name in update]
        if not name.endswith((MIN, MAX)):
            metrics[name] = statistics.fmean(values)
        elif math.isfinite(extreme := (min if name.endswith(MIN) else max)(values)):
            metrics[name.replace(MIN, "_min").replace(MAX, "_max")] = extreme
    # It is a mean over the tokens that have any overlap, which no micro-batch could count alone.
    if share := metrics.pop(_OVERLAPPING, 0):
        metrics[_OVERLAP_ADVANTAGE] /= share
    return metrics


def _in_mask(batch: Batch, values: Tensor) -> Tensor:
    """Zero the rows outside the loss mask before any arithmetic, as a NaN there would reach the gradient."""
    return torch.where(batch.loss_mask if values.ndim == 1 else batch.loss_mask[:, None], values, 0)
