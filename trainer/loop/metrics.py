"""A training step's metrics, under verl's names where verl has them."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reward.records import numeric_parts
from trainer.algorithms import distillation
from trainer.algorithms.aggregation import Totals, aggregate_sums
from trainer.algorithms.objective import Objective
from trainer.algorithms.off_policy import gap_metrics, rejection_metrics
from trainer.loop.settings import LoopSettings
from trainer.rollout.episodes import metrics as episode_metrics
from trainer.rollout.episodes.records import length_of
from trainer.rollout.scoring import ScoredGroup
from workers.interfaces import Role, UpdateResult
from workers.records import Batch
from workers.sequences import Sequences


def _spread(name: str, values: Tensor) -> dict[str, float]:
    """Return the mean, max and min, or nothing if every token is masked."""
    if not len(values):
        return {}
    # numpy sums in float64 without a copy of all values in that precision.
    array = values.numpy()
    spread = {"mean": array.mean(dtype=np.float64), "max": array.max(), "min": array.min()}
    return {f"{name}/{statistic}": float(value) for statistic, value in spread.items()}


def batch_metrics(scored: Sequence[ScoredGroup], batch: Batch, settings: LoopSettings) -> dict[str, float]:
    assert batch.rewards is not None and batch.advantages is not None and batch.returns is not None
    scores = [score for item in scored for score in item.scores]
    metrics = _spread("critic/score", torch.tensor([score.value for score in scores], dtype=torch.float64))
    metrics |= _spread("critic/rewards", batch.sum_by_response(batch.rewards))
    metrics |= _spread("critic/advantages", batch.in_loss(batch.advantages))
    metrics |= _spread("critic/returns", returns := batch.in_loss(batch.returns))
    if batch.values is not None:
        metrics |= _spread("critic/values", values := batch.in_loss(batch.values))
        if len(values) > 1:
            unexplained = (returns.double() - values).var() / (returns.double().var() + 1e-5)
            metrics["critic/vf_explained_var"] = 1 - unexplained.item()
    metrics |= {f"reward/{name}/mean": statistics.fmean(part) for name, part in numeric_parts(scores).items()}
    metrics["training/flat_group_ratio"] = statistics.fmean(
        len(item.scores) > 1 and len({score.value for score in item.scores}) == 1 for item in scored
    )
    metrics["training/trained_tokens"] = len(returns)

    responses = [response for group in batch.groups for response in group.responses]
    episodes = episode_metrics.training_metrics(responses)
    response_lengths = torch.tensor(list(map(length_of, responses)) if episodes else batch.lengths)
    prompt_lengths = torch.tensor([len(group.prompt_ids) for group in batch.groups for _ in group.responses])
    for name, lengths, limit in (
        ("response_length", response_lengths, settings.collector.sampling.max_tokens),
        ("prompt_length", prompt_lengths, settings.max_prompt_length),
    ):
        metrics |= _spread(name, lengths) | {f"{name}/clip_ratio": (lengths == limit).double().mean().item()}
    metrics["perf/total_num_tokens"] = int(response_lengths.sum() + prompt_lengths.sum())
    if episodes:
        # An episode that fills its context may stop short of the limit, and may have several sequences.
        metrics["response_length/clip_ratio"] = statistics.fmean(not response.ended for response in responses)
        sequences = [
            Sequences.of(group.prompt_ids, r).token_ids for group in batch.groups for r in group.responses
        ]
        metrics["episodes/sequences/mean"] = statistics.fmean(map(len, sequences))
        metrics["perf/total_num_tokens"] = sum(len(ids) for of_one in sequences for ids in of_one)
    return metrics | episodes


def update_metrics(role: Role, results: Sequence[UpdateResult], lr: float) -> dict[str, float]:
    """Average the loss's metrics over the updates that were applied."""
    applied = [r.metrics | {"grad_norm": r.grad_norm} for r in results if math.isfinite(r.grad_norm)]
    names = dict.fromkeys(
        name for update in applied for name in update if not name.startswith(distillation.PREFIX)
    )
    means = {name: statistics.fmean(update[name] for update in applied if name in update) for name in names}
    means |= distillation.summarise(applied)
    overflows = sum(result.overflowed for result in results)
    means |= {"lr": lr, "skipped_updates": len(results) - len(applied) - overflows}
    if results and (scale := results[-1].loss_scale):
        means |= {"loss_scale": scale, "overflows": overflows}
    return {f"{role}/{name}": value for name, value in means.items()}


def actor_metrics(
    batch: Batch, results: Sequence[UpdateResult], objective: Objective, scale_factor: float
) -> dict[str, float]:
    """Return the actor's work, its entropy before the updates, and its distance from the rollout engine."""
    assert batch.old_logprobs is not None and batch.old_entropy is not None
    assert batch.rollout_logprobs is not None
    by_rank = zip(*(result.input_tokens for result in results), strict=True)
    metrics: dict[str, float] = {
        "perf/micro_batches": sum(result.micro_batches for result in results),
        "perf/max_rank_tokens": max(map(sum, by_rank), default=0),
    }
    if experts := max((result.experts_per_rank for result in results), default=0):
        metrics["perf/experts_per_rank"] = experts
    if objective.kl_coef is not None:
        metrics["actor/kl_coef"] = objective.kl_coef

    totals, entropy = Totals.of(batch, scale_factor), batch.sum_by_response(batch.masked(batch.old_entropy))
    counts = torch.tensor(batch.lengths_in_loss)
    metrics["actor/entropy"] = aggregate_sums(entropy.double(), counts, objective.aggregation, totals).item()
    if not totals.tokens:
        return metrics
    if objective.importance:
        weights = objective.importance.weights(batch, batch.old_logprobs)
        metrics |= _spread("rollout_corr/weight", batch.in_loss(weights))
    if objective.importance or objective.rejection or objective.bypass_mode:
        metrics |= gap_metrics(batch, batch.old_logprobs)
    if objective.rejection:
        metrics |= rejection_metrics(objective.rejection, batch, batch.old_logprobs)
    actor, rollout = batch.in_loss(batch.old_logprobs), batch.in_loss(batch.rollout_logprobs)
    gap = actor.exp().sub_(rollout.exp()).abs_()
    return metrics | {
        "training/rollout_probs_diff_mean": gap.mean().item(),
        "training/rollout_probs_diff_max": gap.max().item(),
        "training/rollout_logprobs_diff_mean": (actor - rollout).abs_().mean().item(),
    }
