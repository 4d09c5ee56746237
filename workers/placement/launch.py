"""Start a run's workers: in this process, or on Ray."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from workers.errors import WorkerError
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.placement.engine_pool import EnginePool
from workers.placement.handle import Handle
from workers.placement.layout import Cluster, Devices
from workers.placement.pool import RewardPool, WorkerPool
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.rollout.weight_sync import WeightSyncMember
from workers.rollout.worker import RolloutWorker
from workers.runtime.gpu import configure_allocator
from workers.runtime.hardware import usable_cpus
from workers.settings import WorkerSettings


@dataclass(frozen=True)
class PlacedReward:
    settings: RewardSettings
    # With None, the model shares the training workers' devices.
    pool: Devices | None


@dataclass(frozen=True)
class Started:
    workers: ModelWorkers
    # None where a server generates.
    engines: RolloutEngines | None
    # Each reward model as a function from token ids to scores, by the name of its section.
    rewards: Mapping[str, Callable[[list[list[int]]], list[float]]]


@contextmanager
def start_workers(
    settings: WorkerSettings, rewards: Mapping[str, PlacedReward], cluster: Cluster
) -> Iterator[Started]:
    """Reward models start first, and are asleep by the time that the policy's engine sizes its cache."""
    if cluster.address is None:
        # torch counts the machine's cores, whatever a container's quota.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
        if settings.device.type == "cuda":
            configure_allocator()
        scorers = {name: RewardWorker(reward.settings, Ranks()).score for name, reward in rewards.items()}
        worker = ModelWorker(settings, Ranks())
        yield Started(worker, worker.engine, scorers)
        return
    try:
        from workers.placement.ray_actors import reserve
    except ImportError as error:
        raise WorkerError(
            f"Several workers and vLLM need Ray, which cannot be imported ({error}). Install it."
        ) from error

    pools = [cluster.training_pool, cluster.rollout_pool, *(reward.pool for reward in rewards.values())]
    with reserve(cluster, list(filter(None, pools)), on_gpu=settings.device.type == "cuda") as start_group:
        training_group, scorers = start_group(cluster.training_pool), {}
        for name, reward in rewards.items():
            engine = reward.settings.engine
            # A process holds at most one vLLM.
            needs_processes = reward.pool or engine.name == "vllm"
            group = start_group(reward.pool or cluster.training_pool) if needs_processes else training_group
            scorers[name] = RewardPool(group.add(RewardWorker, reward.settings), engine.tensor_parallel).score
        workers, engines = training_group.add(ModelWorker, settings), None
        if settings.colocated:
            engines = EnginePool(workers.split(settings.engine.tensor_parallel))
        elif cluster.rollout_pool:
            receivers = start_group(cluster.rollout_pool).add(RolloutWorker, settings)
            _join_weight_sync(workers, receivers, training_group.rendezvous, cluster.collective_timeout)
            engines = EnginePool(receivers.split(settings.engine.tensor_parallel), senders=workers)
        yield Started(WorkerPool(workers, settings), engines, scorers)


def _join_weight_sync(
    senders: Handle, receivers: Handle, rendezvous: tuple[str, int], timeout: float
) -> None:
    """Put the first training worker and all rollout workers in one process group."""
    size = receivers.size + 1
    first, *others = (WeightSyncMember(Ranks(rank, size), rendezvous, timeout) for rank in range(size))
    joining = senders.submit("join_weight_sync", [(first,)] + [(None,)] * (senders.size - 1))
    senders.wait(joining + receivers.submit("join_weight_sync", [(member,) for member in others]), None)
