"""Add up the host's memory on the fullest node of a GPU run, and hold it against the node's limit."""

import math
from collections import Counter

import torch

from trainer.check.findings import Findings
from trainer.config.keys import ACTOR, REF
from trainer.setup.machine import reward_pools, visible_gpus
from trainer.setup.memory.estimate import describe_parts, gib
from trainer.setup.memory.footprint import Weights
from trainer.setup.memory.moments import Parts
from trainer.setup.memory.workload import GIB, Workload, resident_at_start
from trainer.setup.plan import Planner
from workers.model.files.state import FILE_BYTES
from workers.runtime.hardware import total_memory

# An allowance for what CUDA, NCCL and vLLM load into a worker's process.
_LIBRARIES = 2 * GIB
# For the batches in Ray's object store and in the driver, which are not counted.
_MARGIN = 1.1


def check_host(planner: Planner, work: Workload, findings: Findings) -> None:
    parts, limit = host_memory(planner, work), _node_limit(planner)
    needed = math.ceil(_MARGIN * parts.total() / GIB)
    lines = {"At its peak": describe_parts(parts, limit or math.inf)}
    if limit is None:
        lines["To ask for"] = f"{needed} or more for each node, as with sbatch --mem={needed}G"
        findings.unchecked.append(f"Whether each node lets the job have {needed} GiB of the host's memory.")
    known = f", of {gib(limit)} (this machine's)" if limit else ""
    findings.section(f"Host memory of one node, in GiB{known}", lines)
    if limit is not None and parts.total() > limit:
        remedies = [f"ask the scheduler for {needed} GiB or more", "spread the run over more nodes"]
        if keys := _keys_that_take_it(work):
            remedies.append(f"turn off one of {', '.join(keys)}")
        findings.add(
            f"The run is expected to take {gib(parts.total())} GiB of the host's memory, and this machine "
            f"allows {gib(limit)}. To make it fit, {', or '.join(remedies)}."
        )


def host_memory(planner: Planner, work: Workload) -> Parts:
    """Estimate the first worker's node, as if the driver and a node's share of each pool were there too."""
    workers = planner.cluster.training_pool.gpus_per_node
    parts = Counter({name: size * workers for name, size in _of_one_worker(work).items()})
    # A process holds at most one vLLM.
    on_vllm = sum(model.settings.name == "vllm" and model.is_colocated for model in work.reward_models)
    processes = workers * (1 + on_vllm) + _pooled_gpus(planner)
    driver = 0 if planner.cluster.address is None else resident_at_start()
    parts["processes"] = processes * (resident_at_start() + _LIBRARIES) + driver

    # They are in the batch and in an update's part of it, and on Ray also in transit and in the workers.
    hidden = work.batch * work.n * work.response * work.teacher_width * work.compute_bytes
    parts["teachers' hidden states"] = hidden * (2 if planner.cluster.address is None else 4)

    policy, passing = work.actor.footprint, [Parts()]
    if work.trains:
        passing.append(parts + Counter(checkpoint=workers * _largest_file(work)))
    if work.trains and planner.config.trainer.save_final_model:
        size = (policy.weights.total - policy.adapter) * planner.workers.engine.dtype.itemsize
        passing.append(parts + Counter({"final model": size}))
    if not work.is_sharded:
        # A single worker converts the whole model on the host, before it has offloaded anything.
        size = policy.weights.total * (work.compute_bytes if policy.adapter else work.master_bytes)
        passing.append(Counter({"processes": parts["processes"], "loading": size}))
    return +max([parts, *passing], key=Counter.total)


def _of_one_worker(work: Workload) -> Parts:
    """Pinned memory is kept for the whole run, so the parts add up although their phases differ."""
    parts = Parts()
    for role, trained in work.trained.items():
        weights = trained.footprint.weights
        if trained.spec.sharding.on_host:
            trainable = Weights(tuple(weight for weight in weights.each if weight.is_trained))
            frozen = Weights(tuple(weight for weight in weights.each if not weight.is_trained))
            masters = _pinned_shards(work, trainable, work.master_bytes)
            parts[role] = masters + _pinned_shards(work, frozen, work.compute_bytes)
            parts[f"{role}'s gradients"] = masters * work.trains
        elif trained.spec.offloads_weights:
            parts[role] = work.weight_bytes(weights)
        if trained.spec.sharding.on_host or trained.spec.offloads_optimizer:
            parts[f"{role}'s AdamW"] = 2 * work.trained_bytes(weights) * work.trains
    if work.reference and work.reference_bytes and work.reference.sharding.on_host:
        parts["reference"] = _pinned_shards(work, work.actor.footprint.weights, work.compute_bytes)
    elif work.reference and work.reference.offloads_weights:
        parts["reference"] = work.reference_bytes
    for name, teacher in work.teachers_beside.items():
        if teacher.sharding.on_host:
            parts[name] = _pinned_shards(teacher, teacher.actor.footprint.weights, work.compute_bytes)
        elif teacher.is_offloaded:
            parts[name] = teacher.frozen_bytes
    for model in work.reward_models:
        if model.settings.sleeps:
            parts["reward models"] += (
                model.parameters * model.settings.dtype.itemsize // model.settings.tensor_parallel
            )
    return parts


def _largest_file(work: Workload) -> int:
    """The largest file of one worker's checkpoint, which holds the weights and AdamW's two moments."""
    models = [trained.footprint for trained in work.trained.values()]
    whole = max(3 * work.trained_bytes(model.weights) for model in models)
    one_weight = max(model.largest_weight for model in models) * work.master_bytes // work.fsdp_size
    return min(whole, max(FILE_BYTES, one_weight))


def _pinned_shards(work: Workload, weights: Weights, item_size: int) -> int:
    """FSDP pins each shard through torch's host allocator, which rounds a size up to a power of two.

    From torch 2.14 a worker turns that off, so this is then an upper bound. The nodes may have either.
    """
    sizes = (weight.size * item_size // work.fsdp_size for weight in weights.padded(work.fsdp_size).each)
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def _pooled_gpus(planner: Planner) -> int:
    pools = [
        planner.cluster.rollout_pool,
        planner.cluster.teacher_pool,
        *reward_pools(planner.config).values(),
    ]
    return sum(pool.gpus_per_node for pool in pools if pool)


def _node_limit(planner: Planner) -> int | None:
    """Known only where the run would start on this machine, and not on a login node."""
    cluster = planner.cluster
    has_the_gpus = visible_gpus() >= cluster.training_pool.gpus_per_node + _pooled_gpus(planner)
    return total_memory(torch.device("cpu")) if cluster.address in (None, "local") and has_the_gpus else None


def _keys_that_take_it(work: Workload) -> list[str]:
    sections = {"actor": f"{ACTOR}.fsdp_config", "critic": "critic.fsdp"}
    keys: dict[str, object] = {}
    for role, trained in work.trained.items():
        keys[f"{sections[role]}.offload_policy"] = trained.spec.sharding.on_host
        keys[f"{sections[role]}.optimizer_offload"] = trained.spec.offloads_optimizer
        keys[f"{sections[role]}.param_offload"] = trained.spec.offloads_weights
    if work.reference and work.reference_bytes:
        keys[f"{REF}.fsdp_config.offload_policy"] = work.reference.sharding.on_host
        keys[f"{REF}.fsdp_config.param_offload"] = work.reference.offloads_weights
    for teacher in work.teachers_beside.values():
        keys["distillation.fsdp_config.offload_policy"] = teacher.sharding.on_host
        keys["distillation.fsdp_config.param_offload"] = teacher.actor.spec.offloads_weights
    keys |= {
        f"{model.settings.section}.free_cache_engine": model.settings.sleeps for model in work.reward_models
    }
    return [key for key, is_on in keys.items() if is_on]
