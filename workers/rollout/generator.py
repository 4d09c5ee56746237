"""A frozen model that writes text for the reward, on either rollout engine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from workers.errors import WorkerError
from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.requests import Completion, Request
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import FrozenVllmEngine
from workers.runtime.hardware import total_memory
from workers.runtime.offload import Offloader
from workers.settings import EngineSettings

# New requests wait for so many tokens of the running ones. Each call to a worker has its cost.
_TOKENS_PER_CALL = 16


@dataclass(frozen=True)
class GenerativeModel:
    path: str
    trust_remote_code: bool
    # The config section, for messages.
    section: str
    end_ids: frozenset[int]


@dataclass(frozen=True)
class GeneratorSettings:
    model: GenerativeModel
    device: torch.device
    engine: EngineSettings


class Generator(Protocol):
    """One `GeneratorWorker`, or a pool of them. Use it from one thread at a time."""

    def advance(self, new: Sequence[Request], dropped: Collection[int] = ()) -> list[Completion]:
        """Wake, add and drop these requests, and decode a few tokens. Returns what has finished."""

    def rest(self) -> None:
        """Drop every request. A model on the trainer's devices then gives their memory back."""


class GeneratorWorker:
    """Implements `Generator`."""

    def __init__(self, settings: GeneratorSettings, ranks: Ranks) -> None:
        model, engine = settings.model, settings.engine
        self._model, self._sleeps, self._is_awake = model, engine.sleeps, True
        self._engine = (
            FrozenVllmEngine(model.path, model.trust_remote_code, settings.device, engine, model.end_ids)
            if engine.name == "vllm"
            else _FrozenTorchEngine(settings)
        )
        self.rest()

    def advance(self, new: Sequence[Request], dropped: Collection[int] = ()) -> list[Completion]:
        if not self._is_awake:
            self._engine.onload()
            self._is_awake = True
        try:
            self._engine.abort(dropped)
            self._engine.submit(new)
            return self._engine.step(_TOKENS_PER_CALL)
        except WorkerError as error:
            # An engine's advice is about the policy.
            cause = str(error).partition(". ")[0]
            raise WorkerError(
                f"The reward model {self._model.path} cannot generate: {cause}. Check its weights, and the "
                f"keys under {self._model.section}.rollout."
            ) from error

    def rest(self) -> None:
        self._engine.abort()
        if self._sleeps and self._is_awake:
            self._engine.offload()
            self._is_awake = False


class _FrozenTorchEngine(TorchEngine):
    def __init__(self, settings: GeneratorSettings) -> None:
        model, engine = settings.model, settings.engine
        # Building a model may draw random numbers, which would change the training that follows.
        with torch.random.fork_rng(devices=[]):
            policy = Policy.load(model.path, engine.dtype, settings.device, model.trust_remote_code)
        memory = int(engine.memory_share * total_memory(settings.device))
        limits = EngineLimits(engine.max_sequences, engine.max_tokens, memory)
        super().__init__(policy.for_sequences_of(engine.longest), model.end_ids, limits)
        self._offloader = Offloader(policy.parameters, frozen=True)

    def onload(self) -> None:
        self._offloader.onload()

    def offload(self) -> None:
        self._offloader.offload()
        torch.cuda.empty_cache()
