"""A step's optimizer updates: mini-batches, passes, and no pass whose result is already known."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.value_loss import value_loss
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.base.timing import Timings
from trainer.config.keys import ACTOR
from trainer.config.schema import Config, Optim
from trainer.loop.experience import Experience
from trainer.setup.algorithm import schedule_of
from trainer.setup.plan import Plan
from workers.placement.launch import ModelWorkers
from workers.records import Group, TokenScores, TrainingGroup, ValueGroup
from workers.training.learner import Backward

_SKIPS_IN_A_ROW_THAT_STOP = 3
_SECTIONS = {"actor": ACTOR, "critic": "critic"}


@dataclass(frozen=True)
class Passes:
    """The groups that a step's updates went over, once for each pass."""

    forward: list[Group] = field(default_factory=list)
    backward: list[Group] = field(default_factory=list)

    def add(self, batch: Sequence[TrainingGroup | ValueGroup]) -> None:
        self.forward.extend(item.group for item in batch)
        self.backward.extend(item.group for item in batch if item.needs_gradient)


@dataclass(frozen=True)
class Updated:
    metrics: dict[str, float]
    passes: Passes
    # By group, under the weights before the step's updates. In bypass mode, only the first update's groups.
    old_scores: dict[int, list[TokenScores]] = field(default_factory=dict)


def totals_of(groups: Sequence[Group], config: Config) -> Totals:
    responses = [response for group in groups for response in group.responses]
    scale_factor = config.actor_rollout_ref.actor.loss_scale_factor or config.data.max_response_length
    return Totals(sum(sum(response.loss_mask) for response in responses), len(responses), scale_factor)


class Updater:
    def __init__(self, plan: Plan, trainers: ModelWorkers, skipped_in_a_row: dict[str, int]) -> None:
        self._config, self._objective, self._steps = (
            plan.config,
            plan.algorithm.objective,
            plan.schedule.total_steps,
        )
        self._trainers = trainers
        # For the actor and for the critic.
        self.skipped_in_a_row = dict(skipped_in_a_row)
        self.applied = 0

    def update_actor(self, step: int, experience: Experience, timings: Timings) -> Updated:
        config, groups = self._config, experience.groups
        actor, bypass = config.actor_rollout_ref.actor, config.algorithm.rollout_correction.bypass_mode
        waits = experience.values is not None and step < config.trainer.critic_warmup
        mini_batches = (
            []
            if waits
            else self._mini_batches(step, len(groups), actor.ppo_mini_batch_size, actor.ppo_epochs)
        )
        old = dict(enumerate(experience.old or ()))
        # The first update runs on the weights as they are now, so it gives its own old log-probs.
        free = set() if waits else set(range(len(groups)) if bypass else mini_batches[0])
        with timings.of("old_log_prob"):
            if later := sorted(set(range(len(groups))) - free - old.keys()):
                old |= zip(later, self._trainers.score_with_actor([groups[i] for i in later]), strict=True)
        objective = replace(self._objective, importance=experience.importance)
        advantages = experience.by_group(experience.advantages)
        # The actor's schedule begins with its first update.
        waited = max(config.trainer.critic_warmup - 1, 0) if experience.values is not None else 0
        lr = 0.0 if waits else self._rate(actor.optim, step - waited)

        def for_loss(index: int) -> TrainingGroup:
            before = [own.logprobs for own in old[index]] if index in old else None
            if bypass:
                before = [torch.tensor(response.logprobs) for response in groups[index].responses]
            reference = (
                [own.logprobs for own in experience.reference[index]] if experience.reference else None
            )
            needs_gradient = not objective.follows_advantages or any(map(torch.any, advantages[index]))
            return TrainingGroup(groups[index], advantages[index], before, reference, needs_gradient)

        results, passes = list[tuple[Backward, float]](), Passes()
        with timings.of("update_actor"):
            for indices in mini_batches:
                loss = partial(objective, totals_of([groups[i] for i in indices], config))
                passes.add(batch := list(map(for_loss, indices)))
                backward, norm = self._trainers.update(batch, loss, lr)
                if not results:
                    old = dict(zip(indices, backward.scores, strict=True)) | old
                self._count_update("actor", step, norm)
                results.append((backward, norm))

        by_rank = zip(*(backward.input_tokens for backward, _ in results), strict=True)
        metrics = _means("actor", results, lr) | {
            "perf/micro_batches": sum(backward.micro_batches for backward, _ in results),
            "perf/max_rank_tokens": max(map(sum, by_rank), default=0),
        }
        if experts := max((backward.experts for backward, _ in results), default=0):
            metrics["perf/experts_per_rank"] = experts
        if objective.kl_coef is not None:
            metrics["actor/kl_coef"] = objective.kl_coef
        return Updated(metrics, passes, dict(sorted(old.items())))

    def update_critic(self, step: int, experience: Experience, timings: Timings) -> Updated:
        if experience.values is None:
            return Updated({}, Passes())
        actor, critic, groups = self._config.actor_rollout_ref.actor, self._config.critic, experience.groups
        items = list(
            map(ValueGroup, groups, *map(experience.by_group, (experience.values, experience.returns)))
        )
        size, epochs = (
            critic.ppo_mini_batch_size or actor.ppo_mini_batch_size,
            critic.ppo_epochs or actor.ppo_epochs,
        )
        mode, lr = critic.loss_agg_mode or actor.loss_agg_mode, self._rate(critic.optim, step)
        results, passes = [], Passes()
        with timings.of("update_critic"):
            for indices in self._mini_batches(step, len(groups), size, epochs):
                loss = partial(
                    value_loss,
                    critic.cliprange_value,
                    mode,
                    totals_of([groups[i] for i in indices], self._config),
                )
                passes.add(batch := [items[i] for i in indices])
                results.append(self._trainers.update_critic(batch, loss, lr))
                self._count_update("critic", step, results[-1][1])
        return Updated(_means("critic", results, lr), passes)

    def _rate(self, optim: Optim, step: int) -> float:
        return optim.lr * schedule_of(optim, self._steps).multiplier(step - 1)

    def _mini_batches(self, step: int, groups: int, size: int, epochs: int) -> list[list[int]]:
        mini_batches = []
        for epoch in range(epochs):
            order = list(range(groups))
            if self._config.actor_rollout_ref.actor.shuffle:
                generator(self._config.trainer.seed, Stream.MINI_BATCHES, step, epoch).shuffle(order)
            mini_batches += [sorted(order[start : start + size]) for start in range(0, groups, size)]
        return mini_batches

    def _count_update(self, role: str, step: int, norm: float) -> None:
        self.applied += math.isfinite(norm)
        skipped = self.skipped_in_a_row[role] = (
            0 if math.isfinite(norm) else self.skipped_in_a_row.get(role, 0) + 1
        )
        if skipped >= _SKIPS_IN_A_ROW_THAT_STOP:
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {skipped} updates of the {role} in "
                f"a row. Lower {_SECTIONS[role]}.optim.lr, and check the scale of the reward."
            )


def _means(role: str, results: Sequence[tuple[Backward, float]], lr: float) -> dict[str, float]:
    """Over the updates that were applied."""
    applied = [backward.metrics | {"grad_norm": norm} for backward, norm in results if math.isfinite(norm)]
    names = dict.fromkeys(name for update in applied for name in update)
    means = {name: statistics.fmean(update[name] for update in applied if name in update) for name in names}
    return {
        f"{role}/{name}": value
        for name, value in (means | {"lr": lr, "skipped_updates": len(results) - len(applied)}).items()
    }
