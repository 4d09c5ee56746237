"""Spread a policy's weights over the ranks with FSDP2."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from workers.policy import Policy
from workers.ranks import Ranks
from workers.state import blank_model, saved_buffers


@dataclass(frozen=True)
class Sharding:
    # Ranks that hold one copy of the weights between them. With None, all.
    group_size: int | None = None
    reshard_after_forward: bool = True


def load_unconverted(
    path: str, buffer_dtype: torch.dtype, trust_remote_code: bool, kind: type[Policy] = Policy
) -> Policy:
    """On the CPU and in the file's precision, the weights stay a mapping of the file and take no memory."""
    policy = kind.load(path, "auto", torch.device("cpu"), trust_remote_code)
    # Some buffers are computed in the precision of loading, which would make them differ from one process's.
    blank = blank_model(policy.model.config, buffer_dtype, trust_remote_code)
    computed = dict((blank.base_model if policy.model is policy.model.base_model else blank).named_buffers())
    saved = saved_buffers(policy.model)
    for name, buffer in policy.model.named_buffers():
        buffer.data = buffer.to(computed[name].dtype) if name in saved else computed[name]
    return policy


def make_mesh(device: torch.device, ranks: Ranks, sharding: Sharding) -> DeviceMesh:
    size = sharding.group_size or ranks.size
    if size == ranks.size:
        return init_device_mesh(device.type, (size,))
    return init_device_mesh(device.type, (ranks.size // size, size), mesh_dim_names=("replicate", "shard"))


def shard(
    policy: Policy,
    mesh: DeviceMesh,
    sharding: Sharding,
    master_dtype: torch.dtype,
    compute_dtype: torch.dtype,
) -> None:
    """One block at a time is converted and cut, so no rank ever holds the whole model."""
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    done: set[nn.Module] = set()
    # The root keeps the embedding and the head, since the chunked head reads the head's weight directly.
    for unit in (*reversed(policy.blocks()), policy):
        for module in set(unit.modules()) - done:
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(master_dtype if weight.requires_grad else compute_dtype)
            done.add(module)
        fully_shard(
            unit, mesh=mesh, mp_policy=precision, reshard_after_forward=sharding.reshard_after_forward
        )
    policy.ranks = Ranks(mesh.get_rank(), mesh.size())
