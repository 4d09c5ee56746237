"""Start a rollout engine, and the worker that holds nothing else."""

from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.rollout.adapter_sync import FrozenBase
from workers.rollout.engine import RolloutEngine
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import VllmEngine
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.runtime.hardware import reuse_freed_memory, total_memory
from workers.runtime.profiling import ROLLOUT, Profiler
from workers.settings import WorkerSettings


def start_vllm(settings: WorkerSettings) -> RolloutEngine:
    actor = settings.actor
    return VllmEngine(
        actor.path,
        actor.trust_remote_code,
        settings.device,
        settings.engine,
        settings.end_ids,
        actor.images,
        actor.overrides,
    )


def start_torch(policy: Policy, settings: WorkerSettings) -> RolloutEngine:
    engine = settings.engine
    memory = int(engine.memory_share * total_memory(settings.device))
    return TorchEngine(
        policy, settings.end_ids, EngineLimits(engine.max_sequences, engine.max_tokens, memory)
    )


class RolloutWorker:
    """An engine on a device of its own. It gets the actor's weights over a weight-sync group."""

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._device = settings.device
        if settings.engine.name == "vllm":
            self.engine = start_vllm(settings)
        else:
            actor = settings.actor
            policy = Policy.load(
                actor.path, settings.engine.dtype, self._device, actor.trust_remote_code, actor.overrides
            )
            policy.for_sequences_of(settings.engine.longest)
            self.engine = start_torch(policy.read_images(actor.images), settings)
        self._weight_sync: WeightSyncGroup | None = None
        self._profiler = Profiler(settings.profiling, ranks.rank, settings.device)
        self._base = FrozenBase(settings) if settings.actor.lora else None
        if self._device.type == "cpu":
            reuse_freed_memory()

    def join_weight_sync(self, member: WeightSyncMember) -> None:
        if self._weight_sync:
            self._weight_sync.close()
        self._weight_sync = WeightSyncGroup(member, self._device)

    def receive_weights(self, version: int) -> None:
        assert self._weight_sync is not None
        # It does not know the trainer's step, only which one these weights are for.
        self._profiler.begin_step(version + 1)
        self._profiler.enter(ROLLOUT)
        received = self._weight_sync.receive()
        self.engine.load_weights(self._base.merged_with(received) if self._base else received, version)
