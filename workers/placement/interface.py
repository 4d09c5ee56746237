"""What the loop asks of its workers, however many there are and wherever they run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from workers.actor import Backward
from workers.errors import WorkerError
from workers.hybrid import HybridWorker, Identity, WorkerSettings
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.reward_model import RewardModel
from workers.rollout.engine import Request, Sampling


class Workers(Protocol):
    """Results are in the order of the arguments, and do not depend on the number of workers."""

    def identity(self) -> Identity: ...
    def require_file(self, file: Path) -> None: ...
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]: ...
    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]: ...
    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]: ...
    def score_with_reward_model(self, inputs: list[list[int]]) -> list[float]: ...
    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]: ...
    def sync_weights(self, version: int) -> None: ...
    def save_checkpoint(self, folder: Path) -> None: ...
    def load_checkpoint(self, folder: Path) -> None: ...
    def save_pretrained(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Cluster:
    nodes: int
    workers_a_node: int
    # Passed to `ray.init`.
    ray_options: Mapping[str, Any]
    # Seconds to wait for nodes and devices, and for the other ranks in a collective.
    start_timeout: float
    collective_timeout: float

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_a_node

    @property
    def uses_ray(self) -> bool:
        return self.workers > 1 or bool(self.ray_options.get("address"))


@contextmanager
def start_workers(
    settings: WorkerSettings, reward_model: RewardModel | None, cluster: Cluster
) -> Iterator[Workers]:
    if not cluster.uses_ray:
        yield HybridWorker(settings, reward_model)
        return
    try:
        from workers.placement.ray_actors import start_actors
    except ImportError as error:
        raise WorkerError(
            f"Several workers need Ray, which cannot be imported ({error}). Install it."
        ) from error
    from workers.placement.pool import WorkerPool

    with start_actors(settings, reward_model, cluster) as call_all:
        yield WorkerPool(call_all, cluster.workers)
