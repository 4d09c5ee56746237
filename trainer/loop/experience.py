"""From scored groups to a batch that a loss can train on: log-probs, values, rewards and advantages."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reward.records import numeric_parts
from trainer.algorithms.algorithm import Algorithm
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator, seeded_globally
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
    if algorithm.reads_sum_pi_squared:
        with timings.of("old_log_prob"):
            scores["old_logprobs"], collision_entropy = workers.score_collisions("actor", batch)
            scores["sum_pi_squared"] = (-collision_entropy).exp()
    elif algorithm.needs_old_logprobs_first:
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
    built_in_only = _for_built_in_estimator(batch, scored, algorithm)
    with nullcontext() if estimator.is_built_in else seeded_globally(seed, Stream.MINI_BATCHES, step):
        returned = estimator(
            scores=batch.sum_by_response(batch.rewards),
            groups=[index for index, item in enumerate(scored) for _ in item.scores],
            baselines=None if None in baselines else batch.rewards.new_tensor(baselines),
            **matrices,
            **built_in_only,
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


def _for_built_in_estimator(
    batch: Batch, scored: Sequence[ScoredGroup], algorithm: Algorithm
) -> dict[str, Any]:
    if algorithm.estimator.is_given("parts"):
        scores = [score for item in scored for score in item.scores]
        complete = {name: part for name, part in numeric_parts(scores).items() if len(part) == len(scores)}
        if missing := [name for name in algorithm.estimator.settings["weights"] if name not in complete]:
            raise UserError(
                f"algorithm.gdpo_reward_keys names {missing[0]}, but the reward did not record that as a "
                f"number for every response. Choose from: {', '.join(complete) or 'nothing'}."
            )
        return {"parts": {name: torch.tensor(part, dtype=torch.float64) for name, part in complete.items()}}
    if algorithm.reads_sum_pi_squared:
        assert batch.old_logprobs is not None and batch.sum_pi_squared is not None
        importance = algorithm.objective.normalized(batch, batch.old_logprobs).importance
        return {
            "old_logprobs": batch.pad(batch.old_logprobs.double()),
            "sum_pi_squared": batch.pad(batch.sum_pi_squared.double()),
            "importance_weights": importance and batch.pad(importance.weights(batch, batch.old_logprobs)),
        }
    return {}


def resampled_rows(
    scored: Sequence[ScoredGroup], algorithm: Algorithm, seed: int, step: int
) -> list[int] | None:
    """Draw the responses that the updates train on. With None, each is trained on once."""
    if not algorithm.resampling:
        return None
    scores = torch.tensor([score.value for item in scored for score in item.scores], dtype=torch.float64)
    return algorithm.resampling.draw(scores, generator(seed, Stream.RESAMPLING, step))
