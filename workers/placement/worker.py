"""The models of one training device: the actor, its reference, the critic and, if hybrid, the sampler."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from workers.errors import WorkerError
from workers.model import lora
from workers.model.files.state import list_end_ids
from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.records import (
    Group,
    Image,
    ImageEncoding,
    Loss,
    TokenScores,
    TrainingGroup,
    ValueGroup,
    ValueLoss,
)
from workers.rollout.engine import Request, SamplingParams
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.rollout.worker import Sampler, start_torch, start_vllm
from workers.runtime.hardware import reuse_freed_memory
from workers.runtime.offload import Offloader
from workers.runtime.usage import Usage, usage_of
from workers.settings import WorkerSettings
from workers.training.actor import Actor
from workers.training.critic import Critic
from workers.training.learner import Backward
from workers.training.models import load_critic, load_models
from workers.training.optimizer import Optimizer


@dataclass(frozen=True)
class Identity:
    """Fingerprints of what the models began as. Those of absent ones are empty."""

    model: str
    adapter: str
    critic: str


class ModelWorker(Sampler):
    """Everything that the loop asks of the models, in records of plain token ids and CPU tensors.

    With several ranks, all must be called together, each with its own share of the work.
    """

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._settings = settings
        # vLLM goes first, since it refuses to start unless its whole share of the memory is free.
        if settings.colocated and settings.engine.name == "vllm":
            self._engine = start_vllm(settings)
        models = load_models(settings, ranks)
        list_end_ids(models.actor.model, settings.end_ids)
        if models.sampler:
            self._engine = start_torch(models.sampler, settings)
        self._actor = Actor(
            models.actor, models.optimizer, settings.update_budget, settings.head, settings.bucket_bytes
        )
        self._reference = models.reference
        self._version, self._engine_is_current = 0, False
        self._bridge: WeightSyncGroup | None = None

        offload, self._parkings = settings.offload, dict[str, list[Offloader]]()
        if offload.reference and models.reference:
            self._parkings["reference"] = [Offloader(models.reference.parameters, frozen=True)]
        self._add_parkings("actor", models.actor, models.optimizer, offload.weights, offload.optimizer)
        critic = ""
        if settings.critic:
            self._critic, critic = load_critic(settings, ranks)
            model, optimizer = self._critic.policy, self._critic.optimizer
            self._add_parkings("critic", model, optimizer, offload.critic_weights, offload.critic_optimizer)
        self._identity = Identity(models.model, models.adapter, critic)
        if settings.device.type == "cpu":
            reuse_freed_memory()

    def identity(self) -> Identity:
        return self._identity

    def usage(self) -> list[Usage]:
        return [usage_of(self._settings.device)]

    def require_file(self, file: Path) -> None:
        """For a file that the driver has just made: shards written elsewhere would be lost unnoticed."""
        if not file.exists():
            raise WorkerError(
                f"The node {platform.node()} does not see the run folder {file.parent}. "
                "Set trainer.default_local_dir to a folder that all nodes share."
            )

    def begin_rollout(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        """A sleeping engine is awake only until `end_rollout`, and so never together with a reward model."""
        if not self._engine_is_current:
            self._use("actor")
            self._engine.load_weights(self._actor.weights(self._settings.engine.dtype), self._version)
            self._engine_is_current = True
        self._use()
        super().begin_rollout(requests, sampling)

    def end_rollout(self) -> dict[int, Group]:
        unfinished = super().end_rollout()
        if self._settings.engine.sleeps:
            self._engine.sleep()
            self._engine_is_current = False
        self.rest()
        return unfinished

    def rest(self) -> None:
        """Free what can be freed. A model in another process cannot use what torch holds in reserve."""
        self._use()
        torch.cuda.empty_cache()

    def abandon_step(self) -> int:
        """Make room to save after a failure. Returns the number of updates that have touched the weights."""
        # The engine may be what failed, and a checkpoint does not need it.
        with suppress(Exception):
            if hasattr(self, "_rollout"):
                self.end_rollout()
        learners: list[Actor | Critic] = [self._actor, *([self._critic] if self._settings.critic else [])]
        for learner in learners:
            learner.optimizer.drop_gradients()
            learner.policy.release_gathered_weights()
        return sum(learner.optimizer.updates for learner in learners)

    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]:
        self._use("actor")
        encoded = self._actor.policy.encode_images(images)
        self._actor.policy.release_gathered_weights()
        return encoded

    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        self._use("actor")
        return self._actor.policy.score(groups, self._settings.old_budget, self._settings.head)

    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        budget, head = self._settings.reference_budget, self._settings.head
        assert budget is not None
        if self._reference:
            self._use("reference")
            return self._reference.score(groups, budget, head)
        self._use("actor")
        with lora.as_it_began(self._actor.policy.model):
            return self._actor.policy.score(groups, budget, head)

    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]:
        """One optimizer update. Also gives the gradient's norm; if that is not finite, nothing changed."""
        self._use("actor", "actor optimizer")
        backward = self._actor.backward(batch, loss)
        return backward, self._actor.optimizer.step(lr)

    def score_with_critic(self, groups: Sequence[Group]) -> list[list[Tensor]]:
        self._use("critic")
        return self._critic.values(groups)

    def update_critic(
        self, batch: Sequence[ValueGroup], loss: ValueLoss, lr: float
    ) -> tuple[Backward, float]:
        self._use("critic", "critic optimizer")
        backward = self._critic.backward(batch, loss)
        return backward, self._critic.optimizer.step(lr)

    def sync_weights(self, version: int) -> None:
        """The engine gets them when it next wakes."""
        self._version, self._engine_is_current = version, False

    def join_weight_sync(self, place: WeightSyncMember | None) -> None:
        self._bridge = WeightSyncGroup(place, self._settings.device) if place else None

    def send_weights(self) -> None:
        """To samplers on other devices. All ranks gather, and the one on the bridge sends."""
        self._use("actor")
        weights = self._actor.weights(self._settings.engine.dtype)
        if self._bridge:
            self._bridge.send(weights, self._settings.bucket_bytes)
        for _ in weights:
            pass
        self.rest()

    def write_weights(self, folder: Path) -> None:
        """For a server to read."""
        self._use("actor")
        self._actor.write_weights(folder, self._settings.engine.dtype)
        self.rest()

    def save_checkpoint(self, role: str, folder: Path) -> None:
        self._use(role, f"{role} optimizer")
        (self._actor if role == "actor" else self._critic).save_checkpoint(folder)
        self.rest()

    def load_checkpoint(self, role: str, folder: Path) -> None:
        """The reference stays the model as it was loaded."""
        self._use(role, f"{role} optimizer")
        (self._actor if role == "actor" else self._critic).load_checkpoint(folder)
        for parking in self._parkings.get(role, ()):
            parking.mark_changed()
        self.rest()

    def save_pretrained(self, folder: Path) -> None:
        """The very weights that the sampler gets, and so the policy that is validated."""
        self._use("actor")
        self._actor.save_pretrained(folder, self._settings.engine.dtype)
        self.rest()

    def _add_parkings(
        self, role: str, model: Policy, optimizer: Optimizer, weights: bool, moments: bool
    ) -> None:
        if weights:
            tensors = (*model.parameters(), *optimizer.masters)
            trained, frozen = ([t for t in tensors if t.requires_grad == kind] for kind in (True, False))
            self._parkings[role] = [Offloader(lambda: trained), Offloader(lambda: frozen, frozen=True)]
        if moments:
            self._parkings[f"{role} optimizer"] = [Offloader(optimizer.moments)]
        self._use()

    def _use(self, *parts: str) -> None:
        """Of all that may be offloaded, have only these on the device."""
        for name in self._parkings.keys() - parts:
            for parking in self._parkings[name]:
                parking.offload()
        for name in self._parkings.keys() & parts:
            for parking in self._parkings[name]:
                parking.fetch()
