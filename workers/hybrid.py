"""The actor, the reference and the rollout engine of one device."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from workers import lora
from workers.actor import Actor, Backward
from workers.errors import WorkerError
from workers.hardware import reuse_freed_memory, total_memory
from workers.loading import load_end_ids
from workers.models import load_models
from workers.offload import Parking
from workers.ranks import Ranks
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.rollout.engine import Request, RolloutEngine, Sampling
from workers.rollout.torch_engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import VllmEngine
from workers.settings import WorkerSettings


@dataclass(frozen=True)
class Identity:
    """Fingerprints of what the policy began as."""

    model: str
    adapter: str


class HybridWorker:
    """Everything that the loop asks of the policy, in records of plain token ids and CPU tensors.

    With several ranks, all must be called together, each with its own share of the work.
    """

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._settings, engine = settings, settings.engine
        path, trusted, device = settings.model_path, settings.trust_remote_code, settings.device
        end_ids = load_end_ids(path, trusted)
        self._engine: RolloutEngine
        # vLLM goes first, since it refuses to start unless its whole share of the memory is free.
        if engine.name == "vllm":
            self._engine = VllmEngine(path, trusted, device, engine, end_ids)
        models = load_models(settings, ranks)
        if models.sampler:
            memory = int(engine.memory_share * total_memory(device))
            limits = EngineLimits(engine.max_sequences, engine.max_tokens, memory)
            self._engine = TorchEngine(models.sampler, end_ids, limits)
        if device.type == "cpu":
            reuse_freed_memory()
        if settings.gradient_checkpointing:
            models.actor.enable_gradient_checkpointing()
        self._identity = Identity(models.model, models.adapter)
        self._actor = Actor(
            models.actor, models.optimizer, settings.update_budget, settings.head, settings.bucket_bytes
        )
        self._reference = models.reference
        self._version, self._engine_is_current = 0, False

        self._parkings = {}
        if settings.offload.weights:
            self._parkings["weights"] = Parking(
                lambda: (*models.actor.parameters(), *models.optimizer.masters)
            )
        if settings.offload.optimizer:
            self._parkings["optimizer"] = Parking(models.optimizer.moments)
        if settings.offload.reference and models.reference:
            self._parkings["reference"] = Parking(models.reference.parameters)
        self._use()

    def identity(self) -> Identity:
        return self._identity

    def require_file(self, file: Path) -> None:
        """For a file that the driver has just made: shards written elsewhere would be lost unnoticed."""
        if not file.exists():
            raise WorkerError(
                f"The node {platform.node()} does not see the run folder {file.parent}. "
                "Set trainer.default_local_dir to a folder that all nodes share."
            )

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """A sleeping engine is awake only during this call, and so never together with a reward model."""
        if not self._engine_is_current:
            self._use("weights")
            self._engine.load_weights(self._actor.weights(self._settings.compute_dtype), self._version)
            self._engine_is_current = True
        self._use()
        groups = self._engine.generate(requests, sampling)
        if self._settings.engine.sleeps:
            self._engine.sleep()
            self._engine_is_current = False
        # A reward model in another process cannot use what torch holds in reserve.
        torch.cuda.empty_cache()
        return groups

    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        self._use("weights")
        return self._actor.policy.score(groups, self._settings.old_budget, self._settings.head)

    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        budget, head = self._settings.reference_budget, self._settings.head
        assert budget is not None
        if self._reference:
            self._use("reference")
            return self._reference.score(groups, budget, head)
        self._use("weights")
        with lora.as_it_began(self._actor.policy.model):
            return self._actor.policy.score(groups, budget, head)

    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]:
        """One optimizer update. Also gives the gradient's norm; if that is not finite, nothing changed."""
        self._use("weights", "optimizer")
        backward = self._actor.backward(batch, loss)
        return backward, self._actor.optimizer.step(lr)

    def sync_weights(self, version: int) -> None:
        """The engine gets them when it next wakes."""
        self._version, self._engine_is_current = version, False

    def save_checkpoint(self, folder: Path) -> None:
        self._use("weights", "optimizer")
        self._actor.save_checkpoint(folder)

    def load_checkpoint(self, folder: Path) -> None:
        """The reference stays the model as it was loaded."""
        self._use("weights", "optimizer")
        self._actor.load_checkpoint(folder)

    def save_pretrained(self, folder: Path) -> None:
        self._use("weights")
        self._actor.save_pretrained(folder)

    def _use(self, *parts: str) -> None:
        """Of all that may be offloaded, have only these on the device."""
        for name in self._parkings.keys() - parts:
            self._parkings[name].park()
        for name in self._parkings.keys() & parts:
            self._parkings[name].fetch()
