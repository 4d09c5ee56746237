"""A training step's metrics, under verl's names where verl has them."""

import statistics
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from reward.records import Score
from trainer.algorithms.aggregation import aggregate
from trainer.config.schema import Config, Data
from trainer.loop.experience import Experience, logprobs_of, matrix, sampler_logprobs
from trainer.loop.updates import totals_of
from trainer.rollout.scoring import ScoredGroup
from workers.records import TokenScores


def numeric_parts(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Each part's values, from the scores that have it as a number or a boolean."""
    values: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                values.setdefault(name, []).append(float(value))
    return dict(sorted(values.items()))


def _spread(name: str, values: Tensor) -> dict[str, float]:
    """Nothing where every token is masked."""
    if not len(values):
        return {}
    found = {"mean": values.double().mean(), "max": values.max(), "min": values.min()}
    return {f"{name}/{statistic}": float(value) for statistic, value in found.items()}


def batch_metrics(batch: Sequence[ScoredGroup], experience: Experience, data: Data) -> dict[str, float]:
    responses = [response for item in batch for response in item.group.responses]
    scores, mask = [score for item in batch for score in item.scores], experience.mask
    metrics = _spread("critic/score", torch.tensor([score.value for score in scores], dtype=torch.float64))
    metrics |= _spread("critic/rewards", experience.rewards.sum(-1)) | experience.metrics
    returns = experience.returns[mask]
    metrics |= _spread("critic/advantages", experience.advantages[mask]) | _spread("critic/returns", returns)
    if experience.values is not None:
        metrics |= _spread("critic/values", values := experience.values[mask])
        if len(values) > 1:
            metrics["critic/vf_explained_var"] = (
                1 - ((returns - values).var() / (returns.var() + 1e-5)).item()
            )
    metrics |= {f"reward/{name}/mean": statistics.fmean(part) for name, part in numeric_parts(scores).items()}
    metrics["training/flat_group_ratio"] = statistics.fmean(
        len(item.scores) > 1 and len({score.value for score in item.scores}) == 1 for item in batch
    )
    metrics["training/trained_tokens"] = int(mask.sum())

    response_lengths = torch.tensor([len(response.token_ids) for response in responses])
    prompt_lengths = torch.tensor(
        [len(item.group.prompt_ids) for item in batch for _ in item.group.responses]
    )
    for name, lengths, limit in (
        ("response_length", response_lengths, data.max_response_length),
        ("prompt_length", prompt_lengths, data.max_prompt_length),
    ):
        metrics |= _spread(name, lengths) | {f"{name}/clip_ratio": (lengths == limit).double().mean().item()}
    metrics["perf/total_num_tokens"] = int(response_lengths.sum() + prompt_lengths.sum())
    return metrics


def policy_metrics(
    experience: Experience, scores: Mapping[int, Sequence[TokenScores]], config: Config
) -> dict[str, float]:
    """The entropy before the step's updates, and how far the sampler's view was from the actor's."""
    groups, old_scores = [experience.groups[index] for index in scores], list(scores.values())
    mask = matrix(torch.tensor(response.loss_mask) for group in groups for response in group.responses)
    entropy, mode = (
        matrix(own.entropy for group in old_scores for own in group),
        config.actor_rollout_ref.actor.loss_agg_mode,
    )
    metrics = {"actor/entropy": aggregate(entropy, mask, mode, totals_of(groups, config)).item()}
    if not mask.any():
        return metrics
    actor, sampler = logprobs_of(old_scores), sampler_logprobs(groups)
    if experience.importance:
        metrics |= _spread("rollout_corr/weight", experience.importance.weights(actor, sampler, mask)[mask])
    gap = (actor.exp() - sampler.exp())[mask].abs()
    return metrics | {
        "training/rollout_probs_diff_mean": gap.mean().item(),
        "training/rollout_probs_diff_max": gap.max().item(),
        "training/rollout_logprobs_diff_mean": (actor - sampler)[mask].abs().mean().item(),
    }
