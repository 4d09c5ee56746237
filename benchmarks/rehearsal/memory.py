"""Compare `cohort check`'s estimate with the peaks of a worker's real passes, on fake tensors."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.rehearsal.checks import Failure
from benchmarks.rehearsal.fake_gpu import PeakTracker, fake_gpus, gpu_branches
from benchmarks.rehearsal.recipes import planned
from trainer.algorithms.objective import value_loss
from trainer.check.memory.estimate import RUNTIME, estimate
from trainer.check.memory.workload import GIB, Workloads
from trainer.check.planner import CheckPlanner
from trainer.config.keys import ACTOR, REF
from trainer.loop.updates import totals_of
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.records import Group, Response, TrainingGroup, ValueGroup
from workers.training.learner import Learner

TOLERANCE = 0.1
_GPUS_PER_NODE = 8
# A fake tensor cannot leave its device. An update's own weights and AdamW are there in any case.
_NO_OFFLOADING = (
    *(f"{REF}.fsdp_config.{key}=false" for key in ("param_offload", "offload_policy")),
    *(
        f"{section}.{key}=false"
        for section in (f"{ACTOR}.fsdp_config", "critic.fsdp")
        for key in ("param_offload", "optimizer_offload", "offload_policy")
    ),
)
# The tracker sees nothing of CUDA's own memory, and no engine is started.
_UNSEEN = (RUNTIME, "sampler", "reward model")


def compare_memory(recipe: str, ranks: int, overrides: list[str]) -> str:
    per_node = math.gcd(ranks, _GPUS_PER_NODE)
    with planned(
        recipe, [*overrides, *_NO_OFFLOADING], NNODES=ranks // per_node, NGPUS_PER_NODE=per_node
    ) as planner:
        phases = estimate(Workloads().of(planner)).phases
        peaks = dict(_peaks(planner))
    lines, errors = [], []
    for phase, peak in peaks.items():
        expected = sum(size for part, size in phases[phase].items() if part not in _UNSEEN)
        errors.append(expected / peak - 1)
        lines.append(f"{phase.lower()} {expected / GIB:.2f} for {peak / GIB:.2f} GiB ({errors[-1]:+.0%})")
    if max(map(abs, errors)) > TOLERANCE:
        raise Failure(f"an estimate is off by more than {TOLERANCE:.0%}: {', '.join(lines)}")
    return ", ".join(lines)


def _peaks(planner: CheckPlanner) -> Iterator[tuple[str, int]]:
    """By the estimate's name for each phase."""
    config, ranks = planner.config, planner.cluster.trainers.count
    settings = replace(planner.workers, device=torch.device("cpu"), colocated=False)
    actor, length = config.actor_rollout_ref.actor, config.data.max_response_length
    response = Response([1] * length, [0.0] * length, [True] * length, ended=False, policy_version=0)
    group = Group([1] * planner.longest_prompts[0], [response] * config.actor_rollout_ref.rollout.n)

    def largest_pass(policy: Policy, budget: TokenBudget, prompts: int) -> tuple[list[Group], bool]:
        """Of the busiest rank's share of the prompts, and whether other passes go before it."""
        share = math.ceil(prompts * (policy.split.group.size() if policy.split else 1) / ranks)
        batches = policy.micro_batches(dict.fromkeys(range(share), group), budget)
        pieces = max(batches, key=lambda batch: batch.tokens).pieces
        return [replace(group, responses=[response] * len(rows)) for _, rows in pieces], len(batches) > 1

    def zeros(piece: Group) -> list[torch.Tensor]:
        return [torch.zeros(length) for _ in piece.responses]

    def prepare_update(learner: Learner[Any, Any], budget: TokenBudget, prompts: int) -> list[Group]:
        pieces, follows_others = largest_pass(learner.policy, budget, prompts)
        if follows_others:
            learner.optimizer.allocate_gradients()
        return pieces

    with fake_gpus(ranks):
        worker = ModelWorker(settings, Ranks(0, ranks))
        learners: list[Learner[Any, Any]] = [worker._actor, *([worker._critic] if settings.critic else [])]
        tracker = PeakTracker()
        with gpu_branches(), tracker:
            tracker.track_external(*filter(None, [worker._reference]))
            for learner in learners:
                optimizer = learner.optimizer
                tracker.track_external(learner.policy, *optimizer.masters)
                # As from the second update on.
                for master in optimizer.masters:
                    if master.requires_grad:
                        optimizer.state_of(master)
            policy, batch = worker._actor.policy, config.data.train_batch_size
            if settings.reference_budget:
                pieces, _ = largest_pass(worker._reference or policy, settings.reference_budget, batch)
                worker.score_with_reference(pieces)
                yield "Reference", tracker.take_peak()

            pieces = prepare_update(worker._actor, settings.update_budget, actor.ppo_mini_batch_size)
            items = [TrainingGroup(piece, zeros(piece), zeros(piece), zeros(piece)) for piece in pieces]
            worker.update(items, partial(planner.algorithm.objective, totals_of(pieces, config)), lr=1e-6)
            yield "Update", tracker.take_peak()

            if settings.critic:
                prompts = config.critic.ppo_mini_batch_size or actor.ppo_mini_batch_size
                pieces = prepare_update(worker._critic, settings.critic.budget, prompts)
                values = [ValueGroup(piece, zeros(piece), zeros(piece)) for piece in pieces]
                loss = partial(
                    value_loss, config.critic.cliprange_value, "token-mean", totals_of(pieces, config)
                )
                worker.update_critic(values, loss, lr=1e-6)
                yield "Critic", tracker.take_peak()
