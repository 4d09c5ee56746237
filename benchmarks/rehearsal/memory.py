"""Compare `cohort check`'s estimate with the peaks of a worker's real passes, on fake tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.rehearsal.checks import Failure
from benchmarks.rehearsal.fake_gpu import PeakTracker, fake_gpus, gpu_branches
from benchmarks.rehearsal.recipes import planned
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import value_loss
from trainer.config.keys import ACTOR, REF
from trainer.setup.memory.estimate import RUNTIME, estimate
from trainer.setup.memory.passes import fullest_micro_batch
from trainer.setup.memory.workload import GIB
from trainer.setup.plan import Planner
from workers.interfaces import Role
from workers.packing import MicroBatch, Pack, TokenBudget, plan_micro_batches
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.records import Batch, Group, Response

TOLERANCE = 0.1
_GPUS_PER_NODE = 8
# A fake tensor cannot leave its device. An update's own weights and AdamW are there in any case.
_NO_OFFLOADING = (
    *(
        f"{section}.fsdp_config.{key}=false"
        for section in (REF, "distillation")
        for key in ("param_offload", "offload_policy")
    ),
    *(
        f"{section}.{key}=false"
        for section in (f"{ACTOR}.fsdp_config", "critic.fsdp")
        for key in ("param_offload", "optimizer_offload", "offload_policy")
    ),
)
# The tracker sees nothing of CUDA's own memory, and no engine is started.
_UNSEEN = (RUNTIME, "rollout engine", "reward model")
_LOSS_INPUTS = ("old_logprobs", "ref_logprobs", "advantages", "values", "returns")


def compare_memory(recipe: str, ranks: int, overrides: list[str]) -> str:
    per_node = math.gcd(ranks, _GPUS_PER_NODE)
    with planned(
        recipe, [*overrides, *_NO_OFFLOADING], NNODES=ranks // per_node, NGPUS_PER_NODE=per_node
    ) as planner:
        phases = estimate(planner.workloads.of(planner)).phases
        peaks = dict(_peaks(planner))
    lines, errors = [], []
    for phase, peak in peaks.items():
        expected = sum(size for part, size in phases[phase].items() if part not in _UNSEEN)
        errors.append(expected / peak - 1)
        lines.append(f"{phase.lower()} {expected / GIB:.2f} for {peak / GIB:.2f} GiB ({errors[-1]:+.0%})")
    if max(map(abs, errors)) > TOLERANCE:
        raise Failure(f"an estimate is off by more than {TOLERANCE:.0%}: {', '.join(lines)}")
    return ", ".join(lines)


def _peaks(planner: Planner) -> Iterator[tuple[str, int]]:
    """By the estimate's name for each phase."""
    config, ranks = planner.config, planner.cluster.training_pool.count
    settings = replace(planner.workers, device=torch.device("cpu"), colocated=False)
    actor, length = config.actor_rollout_ref.actor, config.data.max_response_length
    critic_loss = partial(value_loss, config.critic.cliprange_value, "token-mean")
    # Each trained role's phase, loss and prompts in a mini-batch.
    updates: dict[Role, tuple[str, Callable[..., Any], int]] = {
        "actor": ("Update", planner.algorithm.objective, actor.ppo_mini_batch_size),
        "critic": ("Critic", critic_loss, config.critic.ppo_mini_batch_size or actor.ppo_mini_batch_size),
    }

    def largest_pass(budget: TokenBudget, prompts: int) -> tuple[Batch, MicroBatch, bool]:
        """Return the fullest micro-batch that a rank can have, and whether it has others."""
        pieces, is_the_only_one = fullest_micro_batch(planner.workloads.of(planner), budget, prompts)
        batch = Batch.of(
            [Group([1] * prompt, [Response.of([1] * size) for size in sizes]) for prompt, sizes in pieces]
        )
        (micro_batch,) = plan_micro_batches(dict(enumerate(pieces)), TokenBudget())
        inputs: dict[str, Any] = dict.fromkeys(_LOSS_INPUTS, batch.rollout_logprobs)
        return replace(batch, **inputs), micro_batch, not is_the_only_one

    with fake_gpus(ranks):
        worker, tracker = ModelWorker(settings, Ranks(0, ranks)), PeakTracker()
        models, learners = worker.roles.models, worker.roles.learners
        with gpu_branches(), tracker:
            tracker.track_external(*models.values())
            for learner in learners.values():
                tracker.track_external(*learner.optimizer.masters)
                # As from the second update on.
                for master in learner.optimizer.masters:
                    if master.requires_grad:
                        learner.optimizer.state_of(master)
            taught: dict[str, torch.Tensor] = {}
            if exact_kl := models["actor"].exact_kl:
                tracker.track_external(*(head.weight for head in exact_kl.heads))
            for index, teacher in worker.teachers.models.items():
                tracker.track_external(teacher)
                budget = settings.teachers[index].role.score_budget
                batch, micro_batch, _ = largest_pass(budget, config.data.train_batch_size)
                assert settings.teacher_reading is not None
                read = teacher.read(Pack.of(batch.groups, micro_batch), settings.teacher_reading)
                # One token's, since a step keeps them on the host.
                taught = {name: values[:1].clone() for name, values in read.items()}
                del read
                teacher.release_gathered_weights()
                yield "Teacher", tracker.take_peak()
            if reference := settings.roles.get("reference"):
                batch, micro_batch, _ = largest_pass(reference.score_budget, config.data.train_batch_size)
                worker.score("reference", batch, [micro_batch])
                yield "Reference", tracker.take_peak()
            for role, learner in learners.items():
                phase, loss, prompts = updates[role]
                batch, micro_batch, follows_others = largest_pass(learner.budget, prompts)
                passes, tokens = [micro_batch], len(batch.loss_mask)
                if role == "actor":
                    batch = batch.with_tensors({n: t.expand(tokens, *t.shape[1:]) for n, t in taught.items()})
                if follows_others and learner.sharding.defers_reduce:
                    # Only a real pass leaves whole gradients behind.
                    passes *= 2
                elif follows_others:
                    learner.optimizer.allocate_gradients()
                # `Totals.of` would read the mask, which has no values here.
                totals = Totals(sum(batch.lengths), len(batch.lengths), length)
                worker.update(role, batch, partial(loss, totals), lr=1e-6, planned=passes)
                yield phase, tracker.take_peak()
