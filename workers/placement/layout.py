"""Which devices a run asks for, and whether a cluster's nodes hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Devices:
    """A pool of devices, with one worker process on each."""

    nodes: int
    gpus_per_node: int
    # The config section of `nnodes` and `n_gpus_per_node`, for messages.
    section: str

    @property
    def count(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def keys(self) -> str:
        return f"{self.section}.nnodes and {self.section}.n_gpus_per_node"


@dataclass(frozen=True)
class Cluster:
    training_pool: Devices
    # With None, the rollout engine is colocated, or on a server.
    rollout_pool: Devices | None
    # `local` is a Ray of the run's own. With None, the one worker runs in this process.
    address: str | None
    # Passed to `ray.init`.
    ray_options: Mapping[str, Any]
    # Seconds to wait for nodes and devices, and for the other ranks in a collective.
    start_timeout: float
    collective_timeout: float
    # Seconds to wait for the workers to answer one call.
    call_timeout: float
    # Whether results depend on timing anyway, so that no engine need wait for a lost one.
    is_continuous: bool = False
    # With None, any teachers share the training devices.
    teacher_pool: Devices | None = None

    @property
    def policy_devices(self) -> int:
        return self.training_pool.count + (self.rollout_pool.count if self.rollout_pool else 0)


def holds(nodes: Sequence[float], pools: Sequence[Devices], a_worker: int = 1) -> bool:
    """Whether nodes with these amounts of a resource hold the pools. Pools may share a node."""
    free = list(nodes)
    for pool in sorted(pools, key=lambda pool: -pool.gpus_per_node):
        free.sort(reverse=True)
        if len(free) < pool.nodes or free[pool.nodes - 1] < pool.gpus_per_node * a_worker:
            return False
        free[: pool.nodes] = [amount - pool.gpus_per_node * a_worker for amount in free[: pool.nodes]]
    return True
