"""What the loop asks of its workers, however many there are and wherever they run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from workers.actor import Backward
from workers.errors import WorkerError
from workers.hybrid import HybridWorker, Identity
from workers.placement.layout import Cluster, Devices
from workers.placement.pool import RewardPool, WorkerPool
from workers.ranks import Ranks
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.reward_worker import RewardSettings, RewardWorker
from workers.rollout.engine import Request, Sampling
from workers.settings import WorkerSettings


class Workers(Protocol):
    """Results are in the order of the arguments, and do not depend on the number of workers."""

    def identity(self) -> Identity: ...
    def require_file(self, file: Path) -> None: ...
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]: ...
    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]: ...
    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]: ...
    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]: ...
    def sync_weights(self, version: int) -> None: ...
    def save_checkpoint(self, folder: Path) -> None: ...
    def load_checkpoint(self, folder: Path) -> None: ...
    def save_pretrained(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class PlacedReward:
    settings: RewardSettings
    # With None, the model shares the trainer's devices.
    pool: Devices | None


@dataclass(frozen=True)
class Started:
    policy: Workers
    # Each reward model as a function from token ids to scores, by the name of its source.
    rewards: Mapping[str, Callable[[list[list[int]]], list[float]]]


@contextmanager
def start_workers(
    settings: WorkerSettings, rewards: Mapping[str, PlacedReward], cluster: Cluster
) -> Iterator[Started]:
    """Reward models start first, and are asleep by the time that the policy's engine sizes its cache."""
    if cluster.address is None:
        scorers = {name: RewardWorker(reward.settings, Ranks()).score for name, reward in rewards.items()}
        yield Started(HybridWorker(settings, Ranks()), scorers)
        return
    try:
        from workers.placement.ray_actors import reserve
    except ImportError as error:
        raise WorkerError(
            f"Several workers and vLLM need Ray, which cannot be imported ({error}). Install it."
        ) from error

    pools = [cluster.trainers, *(reward.pool for reward in rewards.values() if reward.pool)]
    with reserve(cluster, pools, on_gpu=settings.device.type == "cuda") as start_team:
        trainers, scorers = start_team(cluster.trainers), {}
        for name, reward in rewards.items():
            engine, devices = reward.settings.engine, reward.pool or cluster.trainers
            # A process holds at most one vLLM.
            team = start_team(devices) if reward.pool or engine.name == "vllm" else trainers
            call_all = team.add(RewardWorker, reward.settings)
            scorers[name] = RewardPool(call_all, devices.count, engine.tensor_parallel).score
        call_all = trainers.add(HybridWorker, settings)
        yield Started(WorkerPool(call_all, cluster.trainers.count, settings.engine.tensor_parallel), scorers)
