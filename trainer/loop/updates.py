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
_OUT_OF_RANGE = (
    " The model's activations may also exceed float16's range: set "
    "actor_rollout_ref.actor.fsdp_config.dtype=bfloat16."
)
# The actor's metrics to which a group without advantages adds nothing.
_ZERO_WITHOUT_GRADIENT = ("loss", "pg_loss", "pg_clipfrac", "pg_clipfrac_lower")
# Those that are unknown for such a group, and become means over the others' tokens.
_UNKNOWN_WITHOUT_A_PASS = ("ppo_kl", "rejected_fraction")


@dataclass(frozen=True)
class Updates:
    """What a role's updates did in one step."""

    metrics: dict[str, float] = field(default_factory=dict)
    # The groups that had a forward and a backward pass, once for each epoch.
    passes: list[Group] = field(default_factory=list)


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

    def update_critic(
        self, batch: Batch, step: int, timings: Timings, drawn: list[int] | None = None
    ) -> Updates:
        if not (settings := self._roles.get("critic")):
            return Updates()
        loss = partial(value_loss, settings.value_clip, settings.aggregation)
        # The workers are sent only what the loss reads.
        batch = Batch(batch.groups, batch.loss_mask, values=batch.values, returns=batch.returns)
        with timings.of("update_critic"):
            rows_by_update = self._mini_batches("critic", batch, step, drawn)
            results = [
                self._update("critic", part, loss, Totals.of(part, self._algorithm.loss_scale_factor), step)
                for part in map(batch.select, rows_by_update)
            ]
        passes = list(batch.groups) * settings.epochs
        return Updates(update_metrics("critic", results, self._lr("critic", step)), passes)

    def update_actor(
        self, batch: Batch, step: int, timings: Timings, drawn: list[int] | None = None
    ) -> Updates:
        """Update the actor, and skip every forward or backward pass whose result is already known."""
        objective = self._algorithm.objective
        trained_groups = _with_advantages(batch) if objective.follows_advantages else range(len(batch.groups))
        trained_rows = set(batch.rows_of(trained_groups))
        rows_by_update = self._mini_batches("actor", batch, step, drawn)
        first_rows = rows_by_update[0] if rows_by_update else []
        known_old = batch.rollout_logprobs if objective.bypass_mode else batch.old_logprobs
        # The responses that get old log-probs and an entropy. If only metrics need them, a few will do.
        is_for_metrics = known_old is not None and batch.old_entropy is None
        scored_rows = first_rows if is_for_metrics and first_rows else range(len(batch.lengths))

        with timings.of("old_log_prob"):
            if batch.old_logprobs is None or batch.old_entropy is None:
                old, first_supplies_old = TokenOutputs.zeros(len(batch.loss_mask)), True
                # The first update sees unchanged weights, so the responses in it need no pass of their own.
                if rows := sorted(set(scored_rows) - trained_rows.intersection(first_rows)):
                    tokens_only = Batch(batch.groups, batch.loss_mask).select(rows)
                    old.put(batch.tokens_of(rows), self._workers.score("actor", tokens_only))
            else:
                old, first_supplies_old = TokenOutputs(batch.old_logprobs, batch.old_entropy), False
            if batch.old_logprobs is not None:
                objective = objective.normalized(batch, batch.old_logprobs)
        # The workers are sent only what the loss reads.
        for_loss = Batch(
            batch.groups,
            batch.loss_mask,
            rollout_logprobs=batch.rollout_logprobs if objective.importance or objective.rejection else None,
            old_logprobs=old.logprobs if known_old is None else known_old,
            ref_logprobs=batch.ref_logprobs,
            advantages=batch.advantages,
        ).with_tensors(batch.teacher_tensors())

        results: list[UpdateResult] = []
        with timings.of("update_actor"):
            for all_rows in rows_by_update:
                # Groups without a gradient are left out, but count in the loss's denominators.
                totals = Totals.of(batch, self._algorithm.loss_scale_factor, all_rows)
                rows = [row for row in all_rows if row in trained_rows]
                mini_batch, supplies_old = for_loss.select(rows), first_supplies_old and not results
                if not results and not objective.bypass_mode:
                    # Another pass's would differ by rounding, whose sign `kl_cov` turns into a gradient.
                    mini_batch = replace(mini_batch, old_logprobs=None)
                loss = objective
                if objective.looks_ahead:
                    logprobs = self._workers.score("actor", mini_batch).logprobs
                    random = generator(self._seed, Stream.CHOSEN_TOKENS, step, len(results))
                    loss, mini_batch = objective.for_mini_batch(mini_batch, logprobs, random)
                result = self._update("actor", mini_batch, loss, totals, step, supplies_old)
                if result.outputs is not None:
                    old.put(batch.tokens_of(rows), result.outputs)
                if len(rows) < len(all_rows):
                    result = _of_a_part(result, int(mini_batch.loss_mask.sum()), totals)
                results.append(result)
        metrics = update_metrics("actor", results, self._lr("actor", step))
        scored = Batch(batch.groups, batch.loss_mask, batch.rollout_logprobs, old.logprobs, old.entropy)
        scored = scored.select(scored_rows) if is_for_metrics else scored
        metrics |= actor_metrics(scored, results, objective, self._algorithm.loss_scale_factor)
        passes = [batch.groups[index] for index in trained_groups]
        return Updates(metrics, passes * self._roles["actor"].epochs if results else [])

    def _mini_batches(self, role: Role, batch: Batch, step: int, drawn: list[int] | None) -> list[list[int]]:
        """Return the responses of each update. A group stays in one, unless responses are `drawn`."""
        settings, mini_batches = self._roles[role], []
        # Drawn responses take the places of the batch's own, so that the updates keep their sizes.
        rows = drawn or range(len(batch.lengths))
        for epoch in range(settings.epochs if step >= settings.first_step else 0):
            order, size = list(range(len(batch.groups))), settings.mini_batch_size
            if settings.shuffles:
                generator(self._seed, Stream.MINI_BATCHES, step, epoch).shuffle(order)
            places = (batch.rows_of(order[i : i + size]) for i in range(0, len(order), size))
            mini_batches += [sorted(rows[place] for place in of_one) for of_one in places]
        return mini_batches

    def _lr(self, role: Role, step: int) -> float:
        settings = self._roles[role]
        steps_done = step - settings.first_step
        return settings.lr * settings.schedule.multiplier(steps_done) if steps_done >= 0 else 0.0

    def _update(
        self,
        role: Role,
        mini_batch: Batch,
        loss: Callable[..., Any],
        totals: Totals,
        step: int,
        returns_outputs: bool = False,
    ) -> UpdateResult:
        lr = self._lr(role, step)
        result = self._workers.update(role, mini_batch, partial(loss, totals), lr, returns_outputs)
        is_applied = math.isfinite(result.grad_norm)
        self.applied += is_applied
        if result.overflowed:
            return result
        skipped = self.skipped_in_a_row[role] = 0 if is_applied else self.skipped_in_a_row.get(role, 0) + 1
        if skipped >= _SKIPS_IN_A_ROW_THAT_STOP:
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {skipped} updates of the {role} in "
                f"a row. Lower {self._roles[role].section}.optim.lr, and check the scale of the reward."
                + (_OUT_OF_RANGE if result.loss_scale else "")
            )
        return result


def _with_advantages(batch: Batch) -> list[int]:
    """Return the groups that have an advantage other than zero."""
    assert batch.advantages is not None
    parts = batch.advantages.split([sum(batch.lengths[row] for row in rows) for rows in batch.rows])
    return [group for group, advantages in enumerate(parts) if advantages.any()]


def _of_a_part(result: UpdateResult, tokens: int, totals: Totals) -> UpdateResult:
    """Complete the metrics of an update that ran only so many of its mini-batch's `totals.tokens`."""
    metrics = dict.fromkeys(_ZERO_WITHOUT_GRADIENT, 0.0) | result.metrics
    if tokens:
        for name in metrics.keys() & _UNKNOWN_WITHOUT_A_PASS:
            metrics[name] *= totals.tokens / tokens
    return replace(result, metrics=metrics)
