"""A step's optimizer updates: mini-batches, passes, and no pass whose result is already known."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from trainer.config.keys import ACTOR
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.seeds import Stream, generator
from trainer.timing import Timings
from workers.placement.interface import Workers
from workers.records import Group, TokenScores, TrainingGroup

_SKIPS_IN_A_ROW_THAT_STOP = 3


@dataclass(frozen=True)
class Updated:
    metrics: dict[str, float]
    # For each response of each group, under the weights that sampled it.
    old_scores: list[list[TokenScores]]


class Updater:
    def __init__(self, config: Config, worker: Workers, skipped_in_a_row: int) -> None:
        self._worker, self._seed = worker, config.trainer.seed
        self._actor = actor = config.actor_rollout_ref.actor
        self._scale_factor = actor.loss_scale_factor or config.data.max_response_length
        low, high = (
            actor.clip_ratio if side is None else side
            for side in (actor.clip_ratio_low, actor.clip_ratio_high)
        )
        self.objective = Objective(
            clipping=Clipping(low, high, actor.clip_ratio_c),
            aggregation=actor.loss_agg_mode,
            entropy_coeff=actor.entropy_coeff,
            kl_coef=actor.kl_loss_coef if actor.use_kl_loss else 0.0,
            kl_estimator=actor.kl_loss_type,
        )
        self.skipped_in_a_row = skipped_in_a_row

    def totals(self, groups: Sequence[Group]) -> Totals:
        responses = [response for group in groups for response in group.responses]
        return Totals(
            sum(sum(response.loss_mask) for response in responses), len(responses), self._scale_factor
        )

    def update(
        self, step: int, groups: Sequence[Group], advantages: Sequence[Tensor], lr: float, timings: Timings
    ) -> Updated:
        """`advantages` has one [responses] tensor for each group."""
        mini_batches = self._mini_batches(step, len(groups))
        # The first update runs on the weights that sampled the batch, so it gives its own old log-probs.
        later = sorted(set(range(len(groups))) - set(mini_batches[0]))
        with timings.of("old_log_prob"):
            old = dict(zip(later, self._worker.score_with_actor([groups[i] for i in later]), strict=True))
        reference: dict[int, list[TokenScores]] = {}
        if self._actor.use_kl_loss:
            with timings.of("ref"):
                reference = dict(enumerate(self._worker.score_with_reference(groups)))

        results = []
        with timings.of("update_actor"):
            for indices in mini_batches:
                batch = [
                    self._for_loss(groups[i], advantages[i], old.get(i), reference.get(i)) for i in indices
                ]
                loss = partial(self.objective, self.totals([item.group for item in batch]))
                backward, norm = self._worker.update(batch, loss, lr)
                old = dict(zip(indices, backward.scores, strict=True)) | old
                self._count_skip(step, norm)
                results.append((backward, norm))

        applied = [
            backward.metrics | {"grad_norm": norm} for backward, norm in results if math.isfinite(norm)
        ]
        names = applied[0] if applied else {}
        metrics = {f"actor/{name}": statistics.fmean(update[name] for update in applied) for name in names}
        metrics |= {
            "actor/lr": lr,
            "actor/skipped_updates": len(results) - len(applied),
            "perf/micro_batches": sum(backward.micro_batches for backward, _ in results),
            "perf/max_rank_tokens": max(
                map(sum, zip(*(backward.fed_tokens for backward, _ in results), strict=True))
            ),
        }
        if self._actor.use_kl_loss:
            metrics["actor/kl_coef"] = self.objective.kl_coef
        return Updated(metrics, [old[index] for index in range(len(groups))])

    def _mini_batches(self, step: int, groups: int) -> list[list[int]]:
        size, mini_batches = self._actor.ppo_mini_batch_size, []
        for epoch in range(self._actor.ppo_epochs):
            order = list(range(groups))
            if self._actor.shuffle:
                generator(self._seed, Stream.MINI_BATCHES, step, epoch).shuffle(order)
            mini_batches += [sorted(order[start : start + size]) for start in range(0, groups, size)]
        return mini_batches

    def _for_loss(
        self,
        group: Group,
        advantages: Tensor,
        old: list[TokenScores] | None,
        reference: list[TokenScores] | None,
    ) -> TrainingGroup:
        return TrainingGroup(
            group=group,
            advantages=[
                torch.full((len(response.token_ids),), advantage)
                for response, advantage in zip(group.responses, advantages.tolist(), strict=True)
            ],
            old_logprobs=None if old is None else [scores.logprobs for scores in old],
            ref_logprobs=None if reference is None else [scores.logprobs for scores in reference],
            needs_gradient=bool(advantages.any()) or not self.objective.has_only_policy_term,
        )

    def _count_skip(self, step: int, norm: float) -> None:
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= _SKIPS_IN_A_ROW_THAT_STOP:
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {self.skipped_in_a_row} "
                f"updates in a row. Lower {ACTOR}.optim.lr, and check the scale of the reward."
            )
