"""A step's optimizer updates: one for each mini-batch, in each PPO epoch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.objective import value_loss
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.base.timing import Timings
from trainer.loop.metrics import actor_metrics, update_metrics
from trainer.loop.settings import LoopSettings
from workers.interfaces import ModelWorkers, Role, UpdateResult
from workers.records import Batch, Group, TokenOutputs

_SKIPS_IN_A_ROW_THAT_STOP = 3


@dataclass(frozen=True)
class Updates:
    """What a role's updates did in one step."""

    metrics: dict[str, float] = field(default_factory=dict)
    # Each group of each update, and whether it had a backward pass.
    passes: list[tuple[Group, bool]] = field(default_factory=list)


class Updater:
    def __init__(
        self,
        settings: LoopSettings,
        algorithm: Algorithm,
        workers: ModelWorkers,
        skipped_in_a_row: Mapping[str, int],
    ) -> None:
        self._seed, self._roles = settings.seed, settings.updates
        self._algorithm, self._workers = algorithm, workers
        # By role: how many of the latest updates were skipped, as their gradient was not finite.
        self.skipped_in_a_row = dict(skipped_in_a_row)
        self.applied = 0

    def update_critic(self, batch: Batch, step: int, timings: Timings) -> Updates:
        if not (settings := self._roles.get("critic")):
            return Updates()
        loss = partial(value_loss, settings.value_clip, settings.aggregation)
        # The workers are sent only what the loss reads.
        batch = Batch(batch.groups, batch.loss_mask, values=batch.values, returns=batch.returns)
        with timings.of("update_critic"):
            rows_by_update = self._mini_batches("critic", batch, step)
            results = [self._update("critic", batch.select(rows), loss, step) for rows in rows_by_update]
        passes = [(group, True) for group in batch.groups] * settings.epochs
        return Updates(update_metrics("critic", results, self._lr("critic", step)), passes)

    def update_actor(self, batch: Batch, step: int, timings: Timings) -> Updates:
        """Update the actor, and skip every forward or backward pass whose result is already known."""
        objective, bypass_mode = self._algorithm.objective, self._algorithm.bypass_mode
        if objective.follows_advantages:
            assert batch.advantages is not None
            batch = replace(batch, gradient_mask=batch.advantages != 0)
        rows_by_update = self._mini_batches("actor", batch, step)
        first_rows = rows_by_update[0] if rows_by_update else []
        # The responses that get old log-probs. In bypass mode only the metrics read them, and a few will do.
        scored_rows = first_rows if bypass_mode and first_rows else range(len(batch.lengths))

        with timings.of("old_log_prob"):
            if batch.old_logprobs is None or batch.old_entropy is None:
                old, first_supplies_old = TokenOutputs.zeros(len(batch.loss_mask)), True
                # The first update sees unchanged weights, so its responses need no pass of their own.
                if rows := sorted(set(scored_rows) - set(first_rows)):
                    tokens_only = Batch(batch.groups, batch.loss_mask).select(rows)
                    old.put(batch.tokens_of(rows), self._workers.score("actor", tokens_only))
            else:
                old, first_supplies_old = TokenOutputs(batch.old_logprobs, batch.old_entropy), False
                if objective.importance and self._algorithm.normalizes_importance:
                    importance = objective.importance.normalized(batch, old.logprobs)
                    objective = replace(objective, importance=importance)
        # The workers are sent only what the loss reads.
        for_loss = Batch(
            batch.groups,
            batch.loss_mask,
            rollout_logprobs=batch.rollout_logprobs if objective.importance else None,
            old_logprobs=batch.rollout_logprobs if bypass_mode else old.logprobs,
            ref_logprobs=batch.ref_logprobs,
            advantages=batch.advantages,
            gradient_mask=batch.gradient_mask,
        )

        results: list[UpdateResult] = []
        with timings.of("update_actor"):
            for rows in rows_by_update:
                mini_batch, supplies_old = for_loss.select(rows), first_supplies_old and not results
                if supplies_old and not bypass_mode:
                    mini_batch = replace(mini_batch, old_logprobs=None)
                results.append(self._update("actor", mini_batch, objective, step))
                if supplies_old:
                    old.put(batch.tokens_of(rows), results[0].outputs)
        metrics = update_metrics("actor", results, self._lr("actor", step))
        scored = Batch(batch.groups, batch.loss_mask, batch.rollout_logprobs, old.logprobs, old.entropy)
        scored = scored.select(scored_rows) if bypass_mode else scored
        metrics |= actor_metrics(scored, results, objective, self._algorithm.loss_scale_factor)
        passes = list(zip(batch.groups, batch.needs_gradient, strict=True))
        return Updates(metrics, passes * self._roles["actor"].epochs if results else [])

    def _mini_batches(self, role: Role, batch: Batch, step: int) -> list[list[int]]:
        """Return the responses of each update. A group is never split, as its prompt is computed once."""
        settings, mini_batches = self._roles[role], []
        for epoch in range(settings.epochs if step >= settings.first_step else 0):
            order, size = list(range(len(batch.groups))), settings.mini_batch_size
            if settings.shuffles:
                generator(self._seed, Stream.MINI_BATCHES, step, epoch).shuffle(order)
            mini_batches += [batch.rows_of(sorted(order[i : i + size])) for i in range(0, len(order), size)]
        return mini_batches

    def _lr(self, role: Role, step: int) -> float:
        settings = self._roles[role]
        steps_done = step - settings.first_step
        return settings.lr * settings.schedule.multiplier(steps_done) if steps_done >= 0 else 0.0

    def _update(self, role: Role, mini_batch: Batch, loss: Callable[..., Any], step: int) -> UpdateResult:
        totals = Totals.of(mini_batch, self._algorithm.loss_scale_factor)
        result = self._workers.update(role, mini_batch, partial(loss, totals), self._lr(role, step))
        is_applied = math.isfinite(result.grad_norm)
        self.applied += is_applied
        skipped = self.skipped_in_a_row[role] = 0 if is_applied else self.skipped_in_a_row.get(role, 0) + 1
        if skipped >= _SKIPS_IN_A_ROW_THAT_STOP:
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {skipped} updates of the {role} in "
                f"a row. Lower {self._roles[role].section}.optim.lr, and check the scale of the reward."
            )
        return result
