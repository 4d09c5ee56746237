"""Spend spare memory on less traffic: shard within a node, and reduce gradients once an update."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch

from trainer.setup.machine import device_memory, visible_gpus
from trainer.setup.memory.estimate import estimate
from trainer.setup.memory.workload import Workload
from workers.errors import WorkerError
from workers.runtime.hardware import total_memory
from workers.settings import Sharding, WorkerSettings

if TYPE_CHECKING:
    from trainer.setup.plan import Planner

# A phase may grow up to this share of a device. The rest is for the estimate's error and for fragmentation.
_DEVICE_SHARE = 0.85
# What is offloaded may grow up to this share of a node's own memory.
_HOST_SHARE = 0.5


class Layout(NamedTuple):
    settings: WorkerSettings
    # What was chosen and why, for the plan.
    notes: list[str]


def choose_layout(planner: "Planner", frugal: WorkerSettings) -> Layout:
    """Decide `fsdp_size` and `defer_gradient_reduce` where they are null. `frugal` needs the least memory."""
    config, pool = planner.config, planner.cluster.training_pool
    keys, shardings = config.actor_rollout_ref.actor.fsdp_config, [r.sharding for r in frugal.roles.values()]
    if pool.count == 1 or config.trainer.val_only or any(s.on_host for s in _trained(frugal)):
        return Layout(frugal, [])
    holds_experts = not any(pool.gpus_per_node % sharding.expert_parallel for sharding in shardings)
    chooses_size = keys.fsdp_size is None and pool.nodes > 1 and holds_experts
    # FSDP cannot defer for a block that never runs, and only a trial that passes finds those.
    is_packed = all(role.update_budget.sequences != 1 for role in frugal.roles.values())
    chooses_reduce = keys.defer_gradient_reduce is None and is_packed
    if not (chooses_size or chooses_reduce):
        return Layout(frugal, [])
    if any(role.optimizer and role.images and not role.images.is_frozen for role in frugal.roles.values()):
        return _for_least_memory(frugal, "the estimate leaves out the activations of a vision tower")
    actual = device_memory(config)
    if planner.runs_here and not (actual or planner.requested.trainer.gpu_memory_gib):
        return _for_least_memory(frugal, "this machine has no GPU to go by; set trainer.gpu_memory_gib")

    def workload(settings: WorkerSettings) -> Workload:
        work = planner.workloads.of(planner, settings)
        return replace(work, capacity=min(work.capacity, actual)) if planner.runs_here and actual else work

    try:
        least, now = workload(frugal), frugal.actor.sharding
    except WorkerError as error:
        # A model with code of its own may load for its role, and yet not as the estimate builds it.
        return _for_least_memory(frugal, f"the memory could not be estimated: {error}")
    sizes = [pool.gpus_per_node] * chooses_size + [now.group_size]
    options = (
        _with(frugal, *values) for values in product(sizes, [True] * chooses_reduce + [now.defers_reduce])
    )
    chosen = next(option for option in options if _has_room(workload(option), least, pool.gpus_per_node))

    notes, sharding = [], chosen.actor.sharding
    if chooses_size:
        notes.append(
            "each node holds a copy of the models, as that is expected to fit (fsdp_size)"
            if sharding.group_size == pool.gpus_per_node
            else "all nodes hold one copy of the models, as one node would have too little room (fsdp_size)"
        )
    if chooses_reduce:
        notes.append(
            "gradients are reduced once an update, as they are expected to fit whole (defer_gradient_reduce)"
            if sharding.defers_reduce
            else "gradients are reduced in every pass, for lack of room (defer_gradient_reduce)"
        )
    return Layout(chosen, notes)


def _for_least_memory(frugal: WorkerSettings, reason: str) -> Layout:
    return Layout(frugal, [f"laid out for the least memory, as {reason}"])


def _trained(settings: WorkerSettings) -> list[Sharding]:
    return [role.sharding for role in settings.roles.values() if role.optimizer]


def _with(settings: WorkerSettings, group_size: int | None, defers_reduce: bool) -> WorkerSettings:
    roles = {
        name: replace(
            role, sharding=replace(role.sharding, group_size=group_size, defers_reduce=defers_reduce)
        )
        for name, role in settings.roles.items()
    }
    teachers = [
        teacher
        if teacher.ranks
        else replace(
            teacher,
            role=replace(teacher.role, sharding=replace(teacher.role.sharding, group_size=group_size)),
        )
        for teacher in settings.teachers
    ]
    return replace(settings, roles=roles, teachers=teachers)


def _has_room(work: Workload, least: Workload, gpus_per_node: int) -> bool:
    """Whether all that takes more memory than under the `least` settings still leaves a margin."""
    before = estimate(least).phases
    for phase, parts in estimate(work).phases.items():
        if parts.total() > max(before[phase].total(), _DEVICE_SHARE * work.capacity):
            return False
    if not work.on_gpu or work.fsdp_size == least.fsdp_size:
        return True
    # A node that cannot be seen is taken to have as much memory as its GPUs.
    host = total_memory(torch.device("cpu")) if visible_gpus() else gpus_per_node * work.capacity
    return gpus_per_node * _offloaded_bytes(work) <= _HOST_SHARE * host


def _offloaded_bytes(work: Workload) -> int:
    """What one worker keeps in the host's memory."""
    reference = work.reference
    size = (
        work.reference_bytes
        if reference and (reference.offloads_weights or reference.sharding.on_host)
        else 0
    )
    size += sum(t.frozen_bytes for t in work.teachers_beside.values() if t.is_offloaded)
    for trained in work.trained.values():
        size += work.weight_bytes(trained.footprint.weights) * trained.spec.offloads_weights
        size += 2 * work.trained_bytes(trained.footprint.weights) * trained.spec.offloads_optimizer
    return size
