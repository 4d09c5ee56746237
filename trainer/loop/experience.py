"""From a scored batch to what the losses need: reference log-probs, values, rewards and advantages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.algorithms.importance import Importance
from trainer.algorithms.kl import adapted_coefficient, reward_penalty
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, seeded_globally
from trainer.base.timing import Timings
from trainer.config.schema import Config
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scoring import ScoredGroup
from trainer.setup.algorithm import Algorithm
from workers.placement.launch import ModelWorkers
from workers.records import Group, TokenScores


@dataclass(frozen=True)
class Experience:
    """Tensors are [responses, tokens], with all groups' responses in order, and zero outside the mask."""

    groups: list[Group]
    mask: Tensor
    rewards: Tensor
    advantages: Tensor
    returns: Tensor
    values: Tensor | None
    # For each response of each group. The old scores are here only if the advantages needed them.
    old: list[list[TokenScores]] | None
    reference: list[list[TokenScores]] | None
    importance: Importance | None
    metrics: dict[str, float]

    def by_group(self, matrix: Tensor) -> list[list[Tensor]]:
        """Without padding. Copies, since a view that is sent to a worker takes all of its base along."""
        rows = iter(matrix)
        return [
            [
                next(rows)[: len(response.token_ids)].to(torch.float32, copy=True)
                for response in group.responses
            ]
            for group in self.groups
        ]


def matrix(rows: Iterable[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True)


def logprobs_of(scores: Sequence[Sequence[TokenScores]]) -> Tensor:
    return matrix(own.logprobs for group in scores for own in group)


def sampler_logprobs(groups: Sequence[Group]) -> Tensor:
    return matrix(torch.tensor(response.logprobs) for group in groups for response in group.responses)


class AdvantageEstimator:
    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        trainers: ModelWorkers,
        features: ImageFeatures | None,
        kl_coef: float | None,
    ) -> None:
        self._config, self._algorithm, self._trainers = config, algorithm, trainers
        self._features = features
        # The weight of the KL in the reward, which an adaptive controller changes.
        self.kl_coef = config.algorithm.kl_ctrl.kl_coef if kl_coef is None else kl_coef

    def assess(self, step: int, batch: Sequence[ScoredGroup], timings: Timings) -> Experience:
        config, settings, trainers = self._config, self._config.algorithm, self._trainers
        groups = [replace(item.group, images=item.prompt.images()) for item in batch]
        if self._features:
            groups = self._features.for_training(groups, timings)
        if settings.mask_truncated_responses:
            groups = list(map(_without_cut, groups))
        responses = [response for group in groups for response in group.responses]
        mask = matrix(torch.tensor(response.loss_mask) for response in responses)
        old = reference = values = None
        if config.needs_old_logprobs_first:
            with timings.of("old_log_prob"):
                old = trainers.score_with_actor(groups)
        if config.has_reference:
            with timings.of("ref"):
                reference = trainers.score_with_reference(groups)
        if self._algorithm.has_critic:
            with timings.of("values"):
                found = matrix(own for group in trainers.score_with_critic(groups) for own in group)
                values = torch.where(mask, found, 0).double()

        with timings.of("adv"):
            rewards, metrics = torch.zeros(mask.shape, dtype=torch.float64), {}
            scores = [score.value for item in batch for score in item.scores]
            rewards[range(len(scores)), [len(r.token_ids) - 1 for r in responses]] = rewards.new_tensor(
                scores
            )
            if settings.use_kl_in_reward:
                assert reference is not None
                before = logprobs_of(old) if old else sampler_logprobs(groups)
                metrics = self._subtract_kl(rewards, before, logprobs_of(reference), mask)
            with seeded_globally(config.trainer.seed, Stream.MINI_BATCHES, step):
                advantages, returns = self._estimate(batch, rewards, mask, values)
            importance = self._algorithm.objective.importance
            if importance and old and settings.rollout_correction.rollout_is_batch_normalize:
                mean = importance.mean(
                    importance.weights(logprobs_of(old), sampler_logprobs(groups), mask), mask
                )
                importance = replace(importance, divisor=mean if mean > 1e-8 else 1.0)
        return Experience(
            groups, mask, rewards, advantages, returns, values, old, reference, importance, metrics
        )

    def _subtract_kl(self, rewards: Tensor, old: Tensor, reference: Tensor, mask: Tensor) -> dict[str, float]:
        control, used = self._config.algorithm.kl_ctrl, self.kl_coef
        penalty, kl = reward_penalty(
            old.double(), reference.double(), mask, self._config.algorithm.kl_penalty
        )
        rewards -= used * penalty
        if control.type == "adaptive":
            self.kl_coef = adapted_coefficient(used, kl, control.target_kl, len(mask), control.horizon)
        return {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": used}

    def _estimate(
        self, batch: Sequence[ScoredGroup], rewards: Tensor, mask: Tensor, values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        settings, estimator = self._config.algorithm, self._algorithm.estimator
        baselines = [item.baseline for item in batch for _ in item.scores]
        # Copies, which a user's estimator may change as it likes.
        returned: Any = estimator(
            rewards=rewards.clone(),
            scores=rewards.sum(-1),
            mask=mask.clone(),
            groups=[index for index, item in enumerate(batch) for _ in item.scores],
            values=None if values is None else values.clone(),
            baselines=None if None in baselines else rewards.new_tensor(baselines),
            gamma=settings.gamma,
            lam=settings.lam,
            epsilon=settings.adv_epsilon,
            normalize_by_std=settings.norm_adv_by_std_in_grpo,
        )
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        parts = returned if is_pair else (returned, returned)
        shapes = (mask.shape, mask.shape[:1])
        if not all(isinstance(part, Tensor) and part.shape in shapes for part in parts) or not (
            is_pair or values is None
        ):
            raise UserError(
                f"The estimator {estimator} must return advantages as a [responses] or [responses, tokens] "
                "tensor. If it reads values, it must return a pair of such: advantages and returns."
            )
        advantages, returns = (
            torch.where(mask, part.detach().reshape(len(mask), -1), 0).double() for part in parts
        )
        if not estimator.is_built_in and not (advantages.isfinite().all() and returns.isfinite().all()):
            raise UserError(f"The estimator {estimator} returned a value that is not finite.")
        # As the workers will get them.
        return advantages.float().double(), returns.float().double()


def _without_cut(group: Group) -> Group:
    masked = [r if r.ended else replace(r, loss_mask=[False] * len(r.token_ids)) for r in group.responses]
    return replace(group, responses=masked)
