"""A training step's metrics, under verl's names where verl has them."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from reward.records import numeric_parts
from trainer.algorithms.aggregation import Totals, aggregate
from trainer.algorithms.objective import Objective
from trainer.loop.settings import LoopSettings
from trainer.rollout.scoring import ScoredGroup
from workers.interfaces import Role, UpdateResult
from workers.records import Batch


def _spread(name: str, values: Tensor) -> dict[str, float]:
    """Return the mean, max and min, or nothing if every token is masked."""
    if not len(values):
        return {}
    spread = {"mean": values.double().mean(), "max": values.max(), "min": values.min()}
    return {f"{name}/{statistic}": float(value) for statistic, value in spread.items()}


def batch_metrics(scored: Sequence[ScoredGroup], batch: Batch, settings: LoopSettings) -> dict[str, float]:
    assert batch.rewards is not None and batch.advantages is not None and batch.returns is not None
    scores, mask = [score for item in scored for score in item.scores], batch.loss_mask
    metrics = _spread("critic/score", torch.tensor([score.value for score in scores], dtype=torch.float64))
    metrics |= _spread("critic/rewards", batch.sum_by_response(batch.rewards))
    returns = batch.returns[mask].double()
    metrics |= _spread("critic/advantages", batch.advantages[mask]) | _spread("critic/returns", returns)
    if batch.values is not None:
        metrics |= _spread("critic/values", values := batch.values[mask])
        if len(values) > 1:
            unexplained = (returns - values).var() / (returns.var() + 1e-5)
            metrics["critic/vf_explained_var"] = 1 - unexplained.item()
    metrics |= {f"reward/{name}/mean": statistics.fmean(part) for name, part in numeric_parts(scores).items()}
    metrics["training/flat_group_ratio"] = statistics.fmean(
        len(item.scores) > 1 and len({score.value for score in item.scores}) == 1 for item in scored
    )
    metrics["training/trained_tokens"] = int(mask.sum())

    response_lengths = torch.tensor(batch.lengths)
    prompt_lengths = torch.tensor([len(group.prompt_ids) for group in batch.groups for _ in group.responses])
    for name, lengths, limit in (
        ("response_length", response_lengths, settings.collector.sampling.max_tokens),
        ("prompt_length", prompt_lengths, settings.max_prompt_length),
    ):
        metrics |= _spread(name, lengths) | {f"{name}/clip_ratio": (lengths == limit).double().mean().item()}
    metrics["perf/total_num_tokens"] = int(response_lengths.sum() + prompt_lengths.sum())
    return metrics


def update_metrics(role: Role, results: Sequence[UpdateResult], lr: float) -> dict[str, float]:
    """Average the loss's metrics over the updates that were applied."""
    applied = [r.metrics | {"grad_norm": r.grad_norm} for r in results if math.isfinite(r.grad_norm)]
    names = dict.fromkeys(name for update in applied for name in update)
    means = {name: statistics.fmean(update[name] for update in applied if name in update) for name in names}
    means |= {"lr": lr, "skipped_updates": len(results) - len(applied)}
    return {f"{role}/{name}": value for name, value in means.items()}


def actor_metrics(
    batch: Batch, results: Sequence[UpdateResult], objective: Objective, scale_factor: float
) -> dict[str, float]:
    """Return the actor's work, its entropy before the updates, and its distance from the rollout engine."""
    assert batch.old_logprobs is not None and batch.old_entropy is not None
    by_rank = zip(*(result.input_tokens for result in results), strict=True)
    metrics: dict[str, float] = {
        "perf/micro_batches": sum(result.micro_batches for result in results),
        "perf/max_rank_tokens": max(map(sum, by_rank), default=0),
    }
    if experts := max((result.experts_per_rank for result in results), default=0):
        metrics["perf/experts_per_rank"] = experts
    if objective.kl_coef is not None:
        metrics["actor/kl_coef"] = objective.kl_coef

    mask, totals = batch.loss_mask, Totals.of(batch, scale_factor)
    # A response at a time, which needs no padding.
    rows = zip(batch.old_entropy.split(batch.lengths), mask.split(batch.lengths), strict=True)
    shares = (
        aggregate(entropy[None], row_mask[None], objective.aggregation, totals) for entropy, row_mask in rows
    )
    metrics["actor/entropy"] = math.fsum(map(float, shares))
    if not mask.any():
        return metrics
    if objective.importance:
        metrics |= _spread(
            "rollout_corr/weight", objective.importance.weights(batch, batch.old_logprobs)[mask]
        )
    actor, rollout = batch.old_logprobs[mask], batch.rollout_logprobs[mask]
    gap = (actor.exp() - rollout.exp()).abs()
    return metrics | {
        "training/rollout_probs_diff_mean": gap.mean().item(),
        "training/rollout_probs_diff_max": gap.max().item(),
        "training/rollout_logprobs_diff_mean": (actor - rollout).abs().mean().item(),
    }
