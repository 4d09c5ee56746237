"""The actor, the reference and the rollout engine of one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from workers.actor import Actor, Backward
from workers.hardware import reuse_freed_memory
from workers.head import HeadSettings
from workers.loading import end_token_ids, load_tokenizer
from workers.optimizer import Optimizer, OptimizerSettings
from workers.packing import Budget
from workers.policy import Policy
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.rollout.engine import Request, RolloutEngine, Sampling
from workers.rollout.torch_engine import EngineLimits, TorchEngine
from workers.state import fingerprint


@dataclass(frozen=True)
class WorkerSettings:
    model_path: str
    trust_remote_code: bool
    device: torch.device
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    rollout_dtype: torch.dtype
    gradient_checkpointing: bool
    optimizer: OptimizerSettings
    head: HeadSettings
    engine: EngineLimits
    update_budget: Budget
    old_budget: Budget
    # None where there is no reference.
    reference_budget: Budget | None


class HybridWorker:
    """Everything that the loop asks of the policy, in records of plain token ids and CPU tensors."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        if settings.device.type == "cpu":
            reuse_freed_memory()
        path, trusted = settings.model_path, settings.trust_remote_code
        policy = Policy.load(path, settings.master_dtype, settings.device, trusted)
        self.fingerprint = fingerprint(policy)
        optimizer = Optimizer(policy, settings.optimizer, settings.compute_dtype)
        self.end_ids = end_token_ids(policy.model, load_tokenizer(path, trusted))
        self._reference = None
        if settings.reference_budget is not None:
            self._reference = policy.with_weights(weight.detach().clone() for weight in policy.parameters())
        sampler = policy.with_weights(
            weight.detach().to(settings.rollout_dtype) for weight in policy.parameters()
        )
        self._engine: RolloutEngine = TorchEngine(sampler, self.end_ids, settings.engine)
        if settings.gradient_checkpointing:
            policy.enable_gradient_checkpointing()
        self._actor = Actor(policy, optimizer, settings.update_budget, settings.head)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        return self._engine.generate(requests, sampling)

    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        return self._actor.policy.score(groups, self._settings.old_budget, self._settings.head)

    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        assert self._reference is not None and self._settings.reference_budget is not None
        return self._reference.score(groups, self._settings.reference_budget, self._settings.head)

    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]:
        """One optimizer update. Also gives the gradient's norm; if that is not finite, nothing changed."""
        backward = self._actor.backward(batch, loss)
        return backward, self._actor.optimizer.step(lr)

    def sync_weights(self, version: int) -> None:
        self._engine.load_weights(self._actor.weights(), version)

    def save_checkpoint(self, folder: Path) -> None:
        self._actor.save_checkpoint(folder)

    def load_checkpoint(self, folder: Path) -> None:
        """The reference stays the model as it was loaded."""
        self._actor.load_checkpoint(folder)

    def save_pretrained(self, folder: Path) -> None:
        self._actor.save_pretrained(folder)
