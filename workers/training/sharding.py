"""Spread a policy over the ranks: its weights with FSDP2, and perhaps its experts and its sequences."""

from datetime import timedelta
from functools import cache, partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from workers.model.files.mapping import read_weights, saved_buffers
from workers.model.files.overrides import Overrides
from workers.model.files.state import blank_model
from workers.model.layers.experts import expert_modules, give_all_experts_gradients, split_experts
from workers.model.layers.sequence_parallel import SequenceSplit
from workers.model.parts import body_of
from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.settings import Sharding

# Public from torch 2.14 on, where the private name warns.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def load_unconverted(
    path: str,
    buffer_dtype: torch.dtype,
    trust_remote_code: bool,
    kind: type[Policy] = Policy,
    overrides: Overrides | None = None,
) -> Policy:
    """Load a policy for `shard`. Its weights stay memory-mapped in their files' precision."""
    policy = kind.load(path, "auto", torch.device("cpu"), trust_remote_code, overrides)
    # Some buffers are computed in the precision of loading, which would make them differ from one process's.
    blank = blank_model(policy.model.config, buffer_dtype, trust_remote_code)
    computed = dict((blank if type(policy.model) is type(blank) else body_of(blank)).named_buffers())
    saved = saved_buffers(policy.model)
    for name, buffer in policy.model.named_buffers():
        buffer.data = buffer.to(computed[name].dtype) if name in saved else computed[name]
    return policy


def shard(
    policy: Policy,
    device: torch.device,
    sharding: Sharding,
    master_dtype: torch.dtype,
    compute_dtype: torch.dtype,
) -> None:
    """Convert and shard one block at a time, so that no rank ever holds the whole model."""
    ranks, mesh = Ranks(dist.get_rank(), dist.get_world_size()), partial(_mesh, device.type, sharding.timeout)
    size = sharding.group_size or ranks.size
    copies = {"replicate": ranks.size // size} if size < ranks.size else {}
    fsdp = partial(
        fully_shard,
        mp_policy=MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(device.type == "cuda") if sharding.on_host else OffloadPolicy(),
        reshard_after_forward=sharding.reshard_after_forward,
    )

    def converted(values: Tensor, is_trained: bool) -> Tensor:
        # In one call, torch would convert on the CPU and send twice the bytes.
        return values.to(device).to(master_dtype if is_trained else compute_dtype)

    give_all_experts_gradients(policy)
    done: set[nn.Module] = set()
    # The root keeps the embedding and the head, since the chunked head reads the head's weight directly.
    # It also keeps a vision tower, which ranks call unequally often.
    for unit in (*reversed(policy.blocks()), policy):
        split = set(expert_modules(unit)) if sharding.expert_parallel > 1 else set()
        for module in (module for module in unit.modules() if module not in done):
            read_weights(module)
            if module in split:
                expert_mesh = mesh(
                    **copies, shard=size // sharding.expert_parallel, experts=sharding.expert_parallel
                )
                split_experts(module, expert_mesh["experts"], converted)
                fsdp(module, mesh=expert_mesh[(*copies, "shard")])
            else:
                for weight in module.parameters(recurse=False):
                    weight.data = converted(weight.data, weight.requires_grad)
        done.update(unit.modules())
        fsdp(unit, mesh=mesh(**copies, shard=size))
    for method in ("encode_images", "compare"):
        register_fsdp_forward_method(policy, method)
    policy.ranks, policy.sharded_on = ranks, device
    if (shards := sharding.sequence_parallel) > 1:
        policy.split = SequenceSplit(mesh(data=ranks.size // shards, sequence=shards).get_group("sequence"))


def choose_reductions(policy: Policy, sharding: Sharding, *, is_last_pass: bool) -> None:
    """Say how far the next backward pass reduces its gradients. An update's last pass completes the sum."""
    if isinstance(policy, FSDPModule):
        policy.set_requires_gradient_sync(is_last_pass or not sharding.defers_reduce)
        for index in policy.anatomy.unused_blocks:
            # FSDP fails to defer for a block that has never run. It has nothing to reduce either.
            cast(FSDPModule, policy.blocks()[index]).set_requires_gradient_sync(True)
        # Between copies of the model, waiting takes no more memory, unless gradients belong on the host.
        policy.set_requires_all_reduce(is_last_pass or sharding.on_host)


@cache
def _mesh(device_type: str, timeout: float, **sizes: int) -> DeviceMesh:
    """Build a mesh once for all models, as each group takes GPU memory. Neighbours form the last axis."""
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        # A mesh's groups do not inherit the limit.
        _set_timeout(timedelta(seconds=timeout), group)
    return mesh
