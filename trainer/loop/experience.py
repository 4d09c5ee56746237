"""From scored groups to a batch that a loss can train on: log-probs, values, rewards and advantages."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer.algorithms.algorithm import Algorithm
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, seeded_globally
from trainer.base.timing import Timings
from trainer.rollout.scoring import ScoredGroup
from workers.interfaces import ModelWorkers
from workers.records import Batch


def to_batch(scored: Sequence[ScoredGroup], algorithm: Algorithm) -> Batch:
    """Lay the groups' tokens end to end, with each response's score as the reward of its last token."""
    batch = Batch.of([item.group for item in scored])
    rewards = torch.zeros(len(batch.loss_mask), dtype=torch.float64)
    last_tokens = torch.tensor(batch.lengths).cumsum(0) - 1
    rewards[last_tokens] = rewards.new_tensor([score.value for item in scored for score in item.scores])
    if algorithm.masks_truncated_responses:
        ended = torch.tensor([response.ended for item in scored for response in item.group.responses])
        batch = replace(batch, loss_mask=batch.to_tokens(ended))
    return replace(batch, rewards=rewards)


def add_model_outputs(batch: Batch, algorithm: Algorithm, workers: ModelWorkers, timings: Timings) -> Batch:
    """Add what the algorithm needs from the actor, the reference and the critic before any update."""
    scores: dict[str, Any] = {}
    if algorithm.needs_old_logprobs_first:
        with timings.of("old_log_prob"):
            scores["old_logprobs"], scores["old_entropy"] = workers.score("actor", batch)
    if algorithm.has_reference:
        with timings.of("ref"):
            scores["ref_logprobs"] = workers.score("reference", batch).logprobs
    if algorithm.has_critic:
        with timings.of("values"):
            scores["values"] = batch.masked(workers.score("critic", batch).values)
    return replace(batch, **scores)


def add_advantages(
    batch: Batch, scored: Sequence[ScoredGroup], algorithm: Algorithm, seed: int, step: int
) -> Batch:
    """Call the estimator, and store its advantages and returns for each token."""
    assert batch.rewards is not None
    estimator = algorithm.estimator
    baselines = [item.baseline for item in scored for _ in item.scores]
    # A [responses, tokens] matrix is as wide as the longest response, so it is built only on request.
    per_token = {
        "rewards": batch.rewards,
        "mask": batch.loss_mask,
        "values": None if batch.values is None else batch.values.double(),
    }
    matrices = {
        name: None if values is None else batch.pad(values)
        for name, values in per_token.items()
        if estimator.takes(name)
    }
    with nullcontext() if estimator.is_built_in else seeded_globally(seed, Stream.MINI_BATCHES, step):
        returned = estimator(
            scores=batch.sum_by_response(batch.rewards),
            groups=[index for index, item in enumerate(scored) for _ in item.scores],
            baselines=None if None in baselines else batch.rewards.new_tensor(baselines),
            **matrices,
            **algorithm.estimator_options,
        )
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    results = returned if is_pair else (returned,)
    shapes = ((len(batch.lengths),), (len(batch.lengths), max(batch.lengths)))
    has_shapes = all(isinstance(result, Tensor) and result.shape in shapes for result in results)
    if not has_shapes or (algorithm.has_critic and not is_pair):
        raise UserError(
            f"The estimator {estimator} must return advantages as a [responses] or [responses, tokens] "
            "tensor. If it reads values, it must return a pair of such: advantages and returns."
        )
    advantages, *others = (batch.masked(batch.to_tokens(x.detach().float())) for x in results)
    returns = others[0] if is_pair else advantages
    if not estimator.is_built_in and not (advantages.isfinite().all() and returns.isfinite().all()):
        raise UserError(f"The estimator {estimator} returned a value that is not finite.")
    return replace(batch, advantages=advantages, returns=returns)
