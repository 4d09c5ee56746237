"""The actor, the reference, the rollout engine and the reward model of one device."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from workers.actor import Actor, Backward
from workers.errors import WorkerError
from workers.hardware import reuse_freed_memory, total_memory
from workers.head import HeadSettings
from workers.loading import end_token_ids, load_tokenizer
from workers.optimizer import Optimizer, OptimizerSettings
from workers.packing import Budget
from workers.policy import Policy
from workers.ranks import Ranks
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.reward_model import RewardModel
from workers.rollout.engine import Request, RolloutEngine, Sampling
from workers.rollout.torch_engine import EngineLimits, TorchEngine
from workers.sharding import Sharding, load_unconverted, make_mesh, shard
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
    sharding: Sharding
    running_responses: int
    prefill_tokens: int
    # The most of the device's memory that this worker's sampler takes.
    memory_share: float
    update_budget: Budget
    old_budget: Budget
    # None where there is no reference.
    reference_budget: Budget | None


@dataclass(frozen=True)
class Identity:
    """What is known of the policy only once it is loaded."""

    fingerprint: str
    end_ids: frozenset[int]


@dataclass(frozen=True)
class _Models:
    actor: Policy
    optimizer: Optimizer
    reference: Policy | None
    sampler: Policy
    fingerprint: str


def _whole_models(settings: WorkerSettings) -> _Models:
    actor = Policy.load(
        settings.model_path, settings.master_dtype, settings.device, settings.trust_remote_code
    )
    optimizer = Optimizer(actor, settings.optimizer, settings.compute_dtype)
    reference = None
    if settings.reference_budget is not None:
        reference = actor.with_weights(weight.detach().clone() for weight in actor.parameters())
    sampler = actor.with_weights(weight.detach().to(settings.rollout_dtype) for weight in actor.parameters())
    return _Models(actor, optimizer, reference, sampler, fingerprint(actor))


def _sharded_models(settings: WorkerSettings, ranks: Ranks) -> _Models:
    """The sampler has whole weights of its own, which the first sync fills."""
    actor = load_unconverted(settings.model_path, settings.master_dtype, settings.trust_remote_code)
    mesh, identified = make_mesh(settings.device, ranks, settings.sharding), fingerprint(actor)
    sampler = actor.with_weights(
        torch.empty_like(weight, dtype=settings.rollout_dtype, device=settings.device)
        for weight in actor.parameters()
    )
    reference = None
    if settings.reference_budget is not None:
        reference = actor.with_weights(actor.parameters())
        shard(reference, mesh, settings.sharding, settings.compute_dtype, settings.compute_dtype)
    shard(actor, mesh, settings.sharding, settings.master_dtype, settings.compute_dtype)
    # FSDP makes the working copies, so the optimizer needs none.
    optimizer = Optimizer(actor, settings.optimizer, settings.master_dtype)
    return _Models(actor, optimizer, reference, sampler.to(settings.device), identified)


class HybridWorker:
    """Everything that the loop asks of the models, in records of plain token ids and CPU tensors.

    With several ranks, all must be called together, each with its own share of the work.
    """

    def __init__(
        self, settings: WorkerSettings, reward_model: RewardModel | None, ranks: Ranks | None = None
    ) -> None:
        self._settings, self._reward_model = settings, reward_model
        if reward_model:
            reward_model.load()
        models = _sharded_models(settings, ranks) if ranks and ranks.size > 1 else _whole_models(settings)
        if settings.device.type == "cpu":
            reuse_freed_memory()
        if settings.gradient_checkpointing:
            models.actor.enable_gradient_checkpointing()
        tokenizer = load_tokenizer(settings.model_path, settings.trust_remote_code)
        self._identity = Identity(models.fingerprint, end_token_ids(models.actor.model, tokenizer))
        self._actor = Actor(models.actor, models.optimizer, settings.update_budget, settings.head)
        self._reference = models.reference
        memory = int(settings.memory_share * total_memory(settings.device))
        limits = EngineLimits(settings.running_responses, settings.prefill_tokens, memory)
        self._engine: RolloutEngine = TorchEngine(models.sampler, self._identity.end_ids, limits)
        self.sync_weights(version=0)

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
        return self._engine.generate(requests, sampling)

    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        return self._actor.policy.score(groups, self._settings.old_budget, self._settings.head)

    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        assert self._reference is not None and self._settings.reference_budget is not None
        return self._reference.score(groups, self._settings.reference_budget, self._settings.head)

    def score_with_reward_model(self, inputs: list[list[int]]) -> list[float]:
        assert self._reward_model is not None
        return self._reward_model(inputs)

    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]:
        """One optimizer update. Also gives the gradient's norm; if that is not finite, nothing changed."""
        backward = self._actor.backward(batch, loss)
        return backward, self._actor.optimizer.step(lr)

    def sync_weights(self, version: int) -> None:
        self._engine.load_weights(self._actor.weights(self._settings.compute_dtype), version)

    def save_checkpoint(self, folder: Path) -> None:
        self._actor.save_checkpoint(folder)

    def load_checkpoint(self, folder: Path) -> None:
        """The reference stays the model as it was loaded."""
        self._actor.load_checkpoint(folder)

    def save_pretrained(self, folder: Path) -> None:
        self._actor.save_pretrained(folder)
