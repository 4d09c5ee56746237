"""Start a run's workers: in this process, or on Ray."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from workers.errors import WorkerError, WorkerLost
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.placement.engine_pool import EnginePool
from workers.placement.generators import GeneratorPool, SeparateGenerator
from workers.placement.handle import Group, Handle, RestartKind, Restarts, StartGroup
from workers.placement.layout import Cluster, Devices
from workers.placement.pool import RewardPool, WorkerPool
from workers.placement.separate_engines import Senders, SeparateEngines
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.rollout.generator import Generator, GeneratorSettings, GeneratorWorker
from workers.rollout.worker import RolloutWorker
from workers.runtime.gpu import configure_allocator
from workers.runtime.hardware import usable_cpus
from workers.settings import WorkerSettings
from workers.training.teachers import Teachers


@dataclass(frozen=True)
class PlacedReward:
    settings: RewardSettings | GeneratorSettings
    # With None, the model shares the training workers' devices.
    pool: Devices | None


@dataclass(frozen=True)
class Started:
    workers: ModelWorkers
    # None where a server generates.
    engines: RolloutEngines | None
    # Each reward model as a function from token ids to scores, by the name of its section.
    rewards: Mapping[str, Callable[[list[list[int]]], list[float]]]
    # Those that write text instead.
    generators: Mapping[str, Generator]


class _NoRestarts:
    def allow(self, kind: RestartKind, name: str, loss: WorkerLost) -> None:
        raise loss

    def warn(self, text: str) -> None:
        raise AssertionError("Only a restart leads to a warning.")


@contextmanager
def reserve_devices(
    settings: WorkerSettings, rewards: Mapping[str, PlacedReward], cluster: Cluster
) -> Iterator[StartGroup | None]:
    """Hold the run's devices on Ray. Yields None if its one worker runs in this process."""
    if cluster.address is None:
        yield None
        return
    try:
        from workers.placement.ray_actors import reserve
    except ImportError as error:
        raise WorkerError(
            f"Several workers and vLLM need Ray, which cannot be imported ({error}). Install it."
        ) from error

    pools = [cluster.training_pool, cluster.rollout_pool, *(reward.pool for reward in rewards.values())]
    pools.append(cluster.teacher_pool)
    with reserve(cluster, list(filter(None, pools)), on_gpu=settings.device.type == "cuda") as start_group:
        yield start_group


@contextmanager
def start_workers(
    settings: WorkerSettings,
    rewards: Mapping[str, PlacedReward],
    cluster: Cluster,
    start_group: StartGroup | None,
    restarts: Restarts | None = None,
) -> Iterator[Started]:
    """Start the workers on what `reserve_devices` has yielded, and end them on leaving.

    Reward models start first, and are asleep by the time that the policy's engine sizes its cache. Engines
    and reward models with devices of their own are replaced as `restarts` allows. Any other loss is raised.
    """
    if start_group is None:
        # torch counts the machine's cores, whatever a container's quota.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
        if settings.device.type == "cuda":
            configure_allocator()
        scorers, generators = start_rewards_here(rewards)
        worker = ModelWorker(settings, Ranks())
        yield Started(worker, worker.engine, scorers, generators)
        return
    with closing(_Groups(start_group, restarts or _NoRestarts())) as groups:
        training_group, scorers, generators = groups.start(cluster.training_pool), {}, {}
        for name, reward in rewards.items():
            if reward.pool and isinstance(reward.settings, GeneratorSettings):
                generators[name] = _separate_generator(name, reward.settings, reward.pool, groups)
            elif reward.pool and isinstance(reward.settings, RewardSettings):
                scorers[name] = _SeparateReward(name, reward.settings, reward.pool, groups).score
            else:
                # A process holds at most one vLLM.
                on_vllm = reward.settings.engine.name == "vllm"
                group = groups.start(cluster.training_pool) if on_vllm else training_group
                if isinstance(reward.settings, GeneratorSettings):
                    generators[name] = GeneratorPool(group, reward.settings)
                else:
                    scorers[name] = _reward_pool(group, reward.settings).score
        workers, engines = training_group.add(ModelWorker, settings), None
        teachers = _start_teachers(settings, cluster.teacher_pool, groups) if cluster.teacher_pool else []
        training_group.wait_until_ready()
        size = settings.engine.tensor_parallel
        if settings.colocated:
            engines = EnginePool(workers.split(size))
        elif pool := cluster.rollout_pool:

            def start_engine(number: int) -> tuple[Group, Handle]:
                group = groups.start(pool, range(number * size, (number + 1) * size))
                return group, group.add(RolloutWorker, settings)

            senders = Senders(workers, training_group.rendezvous, cluster.collective_timeout)
            # Only there would a second run give the same results.
            is_torch_on_cpu = settings.device.type == "cpu" and settings.engine.name == "torch"
            exact = is_torch_on_cpu and not cluster.is_continuous
            engines = SeparateEngines(start_engine, pool.count // size, senders, groups, exact=exact)
        yield Started(WorkerPool(workers, settings, teachers), engines, scorers, generators)


def start_rewards_here(
    rewards: Mapping[str, PlacedReward],
) -> tuple[dict[str, Callable[[list[list[int]]], list[float]]], dict[str, Generator]]:
    """Load the reward models in this process. Returns those that score, and those that write."""
    scorers, generators = dict[str, Callable[[list[list[int]]], list[float]]](), dict[str, Generator]()
    for name, reward in rewards.items():
        if isinstance(reward.settings, GeneratorSettings):
            generators[name] = GeneratorWorker(reward.settings, Ranks())
        else:
            scorers[name] = RewardWorker(reward.settings, Ranks()).score
    return scorers, generators


class _Groups:
    """The groups of one start. Once they are closed, a thread that outlives them restarts nothing."""

    def __init__(self, start_group: StartGroup, restarts: Restarts) -> None:
        self._start_group, self._restarts, self.warn = start_group, restarts, restarts.warn
        self._groups: list[Group] = []
        self._lock, self._is_closed = threading.Lock(), False

    def start(self, pool: Devices, ranks: range | None = None) -> Group:
        with self._lock:
            if self._is_closed:
                raise WorkerError("The workers have been stopped.")
            self._groups.append(group := self._start_group(pool, ranks))
        return group

    def allow(self, kind: RestartKind, name: str, loss: WorkerLost) -> None:
        if self._is_closed:
            raise loss
        self._restarts.allow(kind, name, loss)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for group in self._groups:
            group.stop()


class _SeparateReward:
    """A reward model on devices of its own. It has no state, so new workers can take a call again."""

    def __init__(self, name: str, settings: RewardSettings, pool: Devices, groups: _Groups) -> None:
        self._name, self._groups = name, groups
        self._start = lambda: _reward_pool(groups.start(pool), settings)
        self._pool: RewardPool | None = self._start()

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        while True:
            try:
                self._pool = self._pool or self._start()
                return self._pool.score(inputs)
            except WorkerLost as loss:
                self._pool = None
                self._groups.allow("reward_models", f"the workers of {self._name}", loss)


def _separate_generator(name: str, settings: GeneratorSettings, pool: Devices, groups: _Groups) -> Generator:
    return SeparateGenerator(
        lambda: GeneratorPool(groups.start(pool), settings),
        lambda loss: groups.allow("reward_models", f"the workers of {name}", loss),
    )


def _start_teachers(settings: WorkerSettings, pool: Devices, groups: _Groups) -> list[Handle]:
    """Start each teacher on its own part of the pool."""
    started = [groups.start(pool, teacher.ranks) for teacher in settings.teachers]
    handles = [group.add(partial(Teachers, [index]), settings) for index, group in enumerate(started)]
    for group in started:
        group.wait_until_ready()
    return handles


def _reward_pool(group: Group, settings: RewardSettings) -> RewardPool:
    workers = group.add(RewardWorker, settings)
    group.wait_until_ready()
    return RewardPool(workers, settings.engine.tensor_parallel)
