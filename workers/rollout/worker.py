"""A worker that samples, a stretch of tokens at a time."""

from collections.abc import Sequence

import torch

from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.records import Group
from workers.rollout.engine import Request, Rollout, RolloutEngine, SamplingParams
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import VllmEngine
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.runtime.hardware import reuse_freed_memory, total_memory
from workers.settings import WorkerSettings


def start_vllm(settings: WorkerSettings) -> RolloutEngine:
    actor = settings.actor
    return VllmEngine(
        actor.path, actor.trust_remote_code, settings.device, settings.engine, settings.end_ids, actor.images
    )


def start_torch(policy: Policy, settings: WorkerSettings) -> RolloutEngine:
    engine = settings.engine
    memory = int(engine.memory_share * total_memory(settings.device))
    return TorchEngine(
        policy, settings.end_ids, EngineLimits(engine.max_sequences, engine.max_tokens, memory)
    )


class Sampler:
    """Groups come back under the index of their request."""

    _engine: RolloutEngine

    def begin_rollout(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        self._rollout = Rollout(self._engine, requests, sampling)

    def advance_rollout(self, tokens: int | None, timeout: float | None = None) -> dict[int, Group]:
        """Only a caller in another process can keep to a `timeout`, since a pass cannot be interrupted."""
        return self._rollout.advance(tokens)

    def end_rollout(self) -> dict[int, Group]:
        unfinished = self._rollout.close()
        del self._rollout
        return unfinished


class RolloutWorker(Sampler):
    """On a device of its own. It gets the actor's weights over a bridge."""

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._device = settings.device
        if settings.engine.name == "vllm":
            self._engine = start_vllm(settings)
        else:
            actor = settings.actor
            policy = Policy.load(actor.path, settings.engine.dtype, self._device, actor.trust_remote_code)
            policy.for_sequences_of(settings.engine.longest)
            self._engine = start_torch(policy.read_images(actor.images), settings)
        if self._device == torch.device("cpu"):
            reuse_freed_memory()

    def join_weight_sync(self, place: WeightSyncMember) -> None:
        self._bridge = WeightSyncGroup(place, self._device)

    def receive_weights(self, version: int) -> None:
        self._engine.load_weights(self._bridge.receive(), version)
