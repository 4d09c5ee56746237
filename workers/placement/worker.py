"""The worker on one training device. It holds every role's model and, if colocated, the rollout engine."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch

from workers.errors import WorkerError
from workers.interfaces import Fingerprints, LossFn, Role, UpdateResult, Usage
from workers.model import lora
from workers.model.files.mapping import saved_buffers
from workers.model.layers.comparison import ExactKl, TeacherHead
from workers.packing import MicroBatch
from workers.placement.colocated import ColocatedEngine
from workers.ranks import Ranks
from workers.records import Batch, Image, ImageEncoding, TokenOutputs
from workers.rollout.adapter_sync import adapter_update
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.rollout.worker import start_torch, start_vllm
from workers.runtime.hardware import reuse_freed_memory
from workers.runtime.profiling import Profiler
from workers.runtime.usage import usage_of
from workers.settings import HeadSettings, WorkerSettings
from workers.training.roles import Roles
from workers.training.saving import LearnerWeights
from workers.training.teachers import Teachers


class ModelWorker:
    """Implements `ModelWorkers`, which documents the methods.

    With several ranks, all are called together, each with the micro-batches that the pool has `planned`.
    """

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._settings = settings
        # vLLM goes first, since it refuses to start unless its whole share of the memory is free.
        engine = start_vllm(settings) if settings.colocated and settings.engine.name == "vllm" else None
        self.roles = Roles(settings, ranks)
        if self.roles.rollout_model:
            engine = start_torch(self.roles.rollout_model, settings)
        self._profiler = Profiler(settings.profiling, ranks.rank, settings.device)
        self.engine = ColocatedEngine(engine, self.roles, settings, self._profiler) if engine else None
        beside = [index for index, teacher in enumerate(settings.teachers) if teacher.ranks is None]
        self.teachers = Teachers(beside, settings, ranks)
        if beside and settings.teacher_reading and settings.teacher_reading.is_exact:
            self.take_teacher_heads(list(map(self.teachers.head, beside)))
        self._weight_sync: WeightSyncGroup | None = None
        if settings.device.type == "cpu":
            reuse_freed_memory()

    def score(self, role: Role, batch: Batch, planned: list[MicroBatch] | None = None) -> TokenOutputs:
        return self._forward(role, batch, self._settings.head, planned)

    def score_collisions(
        self, role: Role, batch: Batch, planned: list[MicroBatch] | None = None
    ) -> TokenOutputs:
        return self._forward(role, batch, replace(self._settings.head, collision_entropy=True), planned)

    def _forward(
        self, role: Role, batch: Batch, head: HeadSettings, planned: list[MicroBatch] | None
    ) -> TokenOutputs:
        # With LoRA, the reference is the actor with the adapter as it began.
        holder = role if role in self.roles.models else "actor"
        self.roles.use(holder)
        policy = self.roles.models[holder]
        adapter = nullcontext() if holder == role else lora.as_reference(policy.model)
        with self._profiler.stage(f"score_{role}"), adapter:
            return policy.score(batch, self._settings.roles[role].score_budget, head, planned)

    def teach(self, batches: Mapping[int, Batch]) -> dict[int, Batch]:
        return {index: self.read(index, batch) for index, batch in batches.items()}

    def read(self, teacher: int, batch: Batch, planned: list[MicroBatch] | None = None) -> Batch:
        """As `Teachers.read`, with the other roles out of the way."""
        self.roles.use()
        with self._profiler.stage("teacher"):
            return self.teachers.read(teacher, batch, planned)

    def take_teacher_heads(self, heads: Sequence[TeacherHead]) -> None:
        """Keep them on the device, for the exact KL."""
        settings, reading = self._settings, self._settings.teacher_reading
        assert reading is not None
        on_device = [head._replace(weight=head.weight.to(settings.device)) for head in heads]
        self.roles.models["actor"].exact_kl = ExactKl(on_device, is_reverse=reading.kind == "reverse_kl")

    def compare(self, role: Role, batch: Batch, planned: list[MicroBatch] | None = None) -> Batch:
        self.roles.use(role)
        budget, head = self._settings.roles[role].score_budget, self._settings.head
        return self.roles.models[role].score_against_teachers(batch, budget, head, planned)

    def update(
        self,
        role: Role,
        batch: Batch,
        loss: LossFn,
        lr: float,
        returns_outputs: bool = True,
        planned: list[MicroBatch] | None = None,
    ) -> UpdateResult:
        self.roles.use(role, with_optimizer=True)
        with self._profiler.stage(f"update_{role}"):
            return self.roles.learners[role].update(batch, loss, lr, returns_outputs, planned)

    def save(self, role: Role, folder: Path) -> None:
        self._weights(role, with_optimizer=True).save_checkpoint(folder)
        self.release_memory()

    def load(self, role: Role, folder: Path) -> None:
        self._weights(role, with_optimizer=True).load_checkpoint(folder)
        self.roles.mark_changed(role)
        self.release_memory()

    def export(self, folder: Path) -> None:
        self._weights("actor").save_pretrained(folder, self._settings.engine.dtype)
        self.release_memory()

    def write_weights(self, folder: Path) -> None:
        self._weights("actor").write_weights(folder, self._settings.engine.dtype)
        self.release_memory()

    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]:
        self.roles.use("actor")
        encoded = self.roles.models["actor"].encode_images(images)
        self.roles.models["actor"].release_gathered_weights()
        return encoded

    def profile(self, step: int | None) -> None:
        self._profiler.begin_step(step)

    def release_memory(self) -> None:
        self.roles.use()
        # A model in another process cannot use what torch holds in reserve.
        torch.cuda.empty_cache()

    def abandon_step(self) -> int:
        # The engine may be what failed, and a checkpoint does not need it.
        with suppress(Exception):
            if self.engine and self.engine.is_awake:
                self.engine.sleep()
        for learner in self.roles.learners.values():
            learner.optimizer.drop_gradients()
            learner.policy.release_gathered_weights()
        return sum(learner.optimizer.updates for learner in self.roles.learners.values())

    def require_file(self, file: Path) -> None:
        if not file.exists():
            raise WorkerError(
                f"The node {platform.node()} does not see the run folder {file.parent}. "
                "Set trainer.default_local_dir to a folder that all nodes share."
            )

    def fingerprints(self) -> Fingerprints:
        return self.roles.fingerprints

    def usage(self) -> list[Usage]:
        return [usage_of(self._settings.device)]

    def join_weight_sync(self, member: WeightSyncMember | None) -> None:
        if self._weight_sync:
            self._weight_sync.close()
        self._weight_sync = WeightSyncGroup(member, self._settings.device) if member else None

    def send_weights(self) -> None:
        """Send the actor to engines on other devices. All ranks gather, and the one in the group sends."""
        settings, actor = self._settings, self._weights("actor")
        if settings.actor.lora:
            buffers = saved_buffers(self.roles.models["actor"].model)
            weights = adapter_update(actor.adapter(), buffers, self.roles.fingerprints.model, settings)
        else:
            weights = actor.merged(settings.engine.dtype)
        try:
            if self._weight_sync:
                self._weight_sync.send(weights, settings.bucket_bytes)
        finally:
            # Also after an engine has died, or the other ranks would wait for this one, and could not save.
            for _ in weights:
                pass
        self.release_memory()

    def _weights(self, role: Role, *, with_optimizer: bool = False) -> LearnerWeights:
        self.roles.use(role, with_optimizer=with_optimizer)
        return LearnerWeights(self.roles.learners[role], self._settings.bucket_bytes)
