"""A training step's metrics, under verl's names where verl has them."""

import statistics
import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reward.records import Score
from trainer.algorithms.aggregation import Mode, Totals, aggregate
from trainer.config.schema import Data
from trainer.scoring import ScoredGroup
from workers.records import Group, TokenScores


def numeric_parts(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Each part's values, from the scores that have it as a number or a boolean."""
    values: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                values.setdefault(name, []).append(float(value))
    return dict(sorted(values.items()))


def _spread(name: str, values: Tensor) -> dict[str, float]:
    values = values.double()
    return {
        f"{name}/mean": values.mean().item(),
        f"{name}/max": values.max().item(),
        f"{name}/min": values.min().item(),
    }


def batch_metrics(batch: Sequence[ScoredGroup], advantages: Sequence[Tensor], data: Data) -> dict[str, float]:
    responses = [response for item in batch for response in item.group.responses]
    scores = [score for item in batch for score in item.scores]
    values = torch.tensor([score.value for score in scores], dtype=torch.float64)
    by_token = torch.cat(list(advantages)).repeat_interleave(
        torch.tensor([sum(r.loss_mask) for r in responses])
    )
    metrics = _spread("critic/score", values) | _spread("critic/rewards", values)
    metrics |= _spread("critic/advantages", by_token) | _spread("critic/returns", by_token)
    metrics |= {f"reward/{name}/mean": statistics.fmean(part) for name, part in numeric_parts(scores).items()}
    metrics["training/flat_group_ratio"] = statistics.fmean(not group.any() for group in advantages)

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
    groups: Sequence[Group], old_scores: Sequence[Sequence[TokenScores]], mode: Mode, totals: Totals
) -> dict[str, float]:
    """The entropy before the step's updates, and how far the sampler's view was from the actor's."""
    responses = [response for group in groups for response in group.responses]
    scores = [score for group in old_scores for score in group]
    mask = pad_sequence([torch.tensor(response.loss_mask) for response in responses], batch_first=True)
    entropy = pad_sequence([score.entropy for score in scores], batch_first=True)
    actor = pad_sequence([score.logprobs for score in scores], batch_first=True)[mask]
    sampler = pad_sequence([torch.tensor(response.logprobs) for response in responses], batch_first=True)[
        mask
    ]
    gap = (actor.exp() - sampler.exp()).abs()
    return {
        "actor/entropy": aggregate(entropy, mask, mode, totals).item(),
        "training/rollout_probs_diff_mean": gap.mean().item(),
        "training/rollout_probs_diff_max": gap.max().item(),
        "training/rollout_logprobs_diff_mean": (actor - sampler).abs().mean().item(),
    }
