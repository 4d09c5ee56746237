"""Start a run's workers: in this process, or on Ray."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from workers.errors import WorkerError
from workers.interfaces import ModelWorkers
from workers.placement.layout import Cluster, Devices
from workers.placement.pool import EnginePool, Handle, RewardPool, WorkerPool
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.records import (
    Group,
)
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.rollout.engine import Request, SamplingParams
from workers.rollout.weight_sync import WeightSyncMember
from workers.rollout.worker import RolloutWorker
from workers.runtime.gpu import configure_allocator
from workers.runtime.hardware import usable_cpus
from workers.settings import WorkerSettings


class RolloutEngines(Protocol):
    """One rollout at a time. Groups come back under the index of their request."""

    def sync_weights(self, version: int) -> None:
        """Later rollouts use the actor's weights as they are now."""

    def begin_rollout(self, requests: Sequence[Request], sampling: SamplingParams) -> None: ...

    def advance_rollout(self, tokens: int | None, timeout: float | None = None) -> dict[int, Group]:
        """Go on for about so many tokens, or to the end. Gives the groups that became complete."""

    def end_rollout(self) -> dict[int, Group]:
        """Gives the other groups, as far as they got."""


@dataclass(frozen=True)
class PlacedReward:
    settings: RewardSettings
    # With None, the model shares the trainer's devices.
    pool: Devices | None


@dataclass(frozen=True)
class Started:
    trainers: ModelWorkers
    # None where a server samples.
    samplers: RolloutEngines | None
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
        yield Started(worker, worker if settings.colocated else None, scorers)
        return
    try:
        from workers.placement.ray_actors import reserve
    except ImportError as error:
        raise WorkerError(
            f"Several workers and vLLM need Ray, which cannot be imported ({error}). Install it."
        ) from error

    pools = [cluster.trainers, cluster.samplers, *(reward.pool for reward in rewards.values())]
    with reserve(cluster, list(filter(None, pools)), on_gpu=settings.device.type == "cuda") as start_group:
        team, scorers = start_group(cluster.trainers), {}
        for name, reward in rewards.items():
            engine = reward.settings.engine
            # A process holds at most one vLLM.
            own = (
                start_group(reward.pool or cluster.trainers) if reward.pool or engine.name == "vllm" else team
            )
            scorers[name] = RewardPool(own.add(RewardWorker, reward.settings), engine.tensor_parallel).score
        trainers, samplers = team.add(ModelWorker, settings), None
        if settings.colocated:
            sync: Callable[[int], object] = partial(trainers.everywhere, "sync_weights")
            samplers = EnginePool(trainers, settings.engine.tensor_parallel, sync)
        elif cluster.samplers:
            workers = start_group(cluster.samplers).add(RolloutWorker, settings)
            sync = _bridge(trainers, workers, team.rendezvous, cluster.collective_timeout)
            samplers = EnginePool(workers, settings.engine.tensor_parallel, sync)
        yield Started(WorkerPool(trainers, settings), samplers, scorers)


def _bridge(
    trainers: Handle, samplers: Handle, rendezvous: tuple[str, int], timeout: float
) -> Callable[[int], object]:
    """Joins the first trainer to all samplers. Gives the function that sends them the weights."""
    first, *others = (
        WeightSyncMember(Ranks(rank, samplers.size + 1), rendezvous, timeout)
        for rank in range(samplers.size + 1)
    )
    joining = trainers.submit("join_weight_sync", [(first,)] + [(None,)] * (trainers.size - 1))
    trainers.wait(joining + samplers.submit("join_weight_sync", [(place,) for place in others]), None)

    def sync(version: int) -> None:
        sending = trainers.submit("send_weights", [()] * trainers.size)
        trainers.wait(sending + samplers.submit("receive_weights", [(version,)] * samplers.size), None)

    return sync
