"""All that decides how much memory a run takes."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

import psutil
import torch
from transformers import AutoModel

from trainer.setup.adapters import meta_model_of
from trainer.setup.engines import engine_settings
from trainer.setup.machine import device_memory, reward_pools
from trainer.setup.memory.footprint import Footprint, Weights, Widths, footprint_of
from workers.model.files.loading import load_config, reading
from workers.settings import EngineSettings, RoleSpec, WorkerSettings

if TYPE_CHECKING:
    from trainer.setup.plan import Planner

GIB = 2**30
USUAL_GPU = 80 * GIB


@dataclass(frozen=True)
class TrainedModel:
    """The actor or the critic."""

    footprint: Footprint
    spec: RoleSpec
    # Prompts in one update, over all workers.
    mini_batch: int


@dataclass(frozen=True)
class Engine:
    """The rollout engine or a reward model."""

    parameters: int
    widths: Widths
    settings: EngineSettings
    # Of one device's memory.
    share: float
    is_colocated: bool
    # Whether it is a reward model that writes text, and so has a cache.
    is_judge: bool = False


@dataclass
class Workload:
    """The workers' settings, with the sizes of their models and of a step."""

    settings: WorkerSettings
    workers: int
    # In bytes: one device's memory, and what a worker takes of it before it has any tensor.
    capacity: int
    runtime: int
    # False in a run that only validates.
    trains: bool
    trained: dict[str, TrainedModel]
    # None where a server generates.
    rollout_engine: Engine | None
    reward_models: list[Engine]
    # A step has `batch` prompts with `n` responses each. `prompt` and `response` are the longest, in tokens.
    batch: int
    n: int
    prompt: int
    response: int
    # One engine's prompts in a rollout, and the responses to each: in training, and in validation.
    rollouts: list[tuple[int, int]]
    longest_sequence: int
    # By name, each teacher's passes as a workload of their own, in which it stands in the actor's place.
    teachers: dict[str, "Workload"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = self.settings
        self.actor, self.reference = self.trained["actor"], settings.roles.get("reference")
        self.sharding, self.is_sharded = settings.actor.sharding, settings.is_sharded(self.workers)
        self.fsdp_size, self.on_gpu = self.sharding.group_size or self.workers, settings.device.type == "cuda"
        self.master_bytes, self.compute_bytes = (
            settings.master_dtype.itemsize,
            settings.compute_dtype.itemsize,
        )

    def weight_bytes(self, weights: Weights) -> int:
        """One worker's share of a model under training, with its working copies."""
        weights = weights.padded(self.fsdp_size)
        # FSDP makes its working copies as it gathers.
        has_copies = not self.is_sharded and self.compute_bytes != self.master_bytes
        working = weights.total - (0 if has_copies else weights.trained)
        return (weights.trained * self.master_bytes + working * self.compute_bytes) // self.fsdp_size

    def trained_bytes(self, weights: Weights) -> int:
        """One worker's master weights. Their gradients and each of AdamW's moments take as much."""
        return weights.padded(self.fsdp_size).trained * self.master_bytes // self.fsdp_size

    @property
    def teachers_beside(self) -> dict[str, "Workload"]:
        """The teachers that share the training devices."""
        return {} if any(teacher.ranks for teacher in self.settings.teachers) else self.teachers

    @property
    def frozen_bytes(self) -> int:
        """One worker's share of a frozen model of the actor's shape."""
        weights = self.actor.footprint.weights.padded(self.fsdp_size)
        return weights.total * self.compute_bytes // self.fsdp_size

    @property
    def is_offloaded(self) -> bool:
        return self.actor.spec.offloads_weights or self.sharding.on_host

    @property
    def teacher_width(self) -> int:
        """Of the hidden states that the exact KL reads, or 0 for another loss."""
        reading = self.settings.teacher_reading
        widths = (teacher.actor.footprint.widths.hidden for teacher in self.teachers.values())
        return max(widths, default=0) if reading and reading.is_exact else 0

    @property
    def reference_bytes(self) -> int:
        """One worker's share of the reference. With LoRA, the actor serves as its own reference."""
        return self.frozen_bytes if self.reference and not self.actor.footprint.adapter else 0


@cache
def resident_at_start() -> int:
    """The memory of a process that has imported what a worker imports. Call it before any rows are read."""
    return psutil.Process().memory_info().rss


class Workloads:
    """Counts each model once, however many settings are tried on it."""

    def __init__(self) -> None:
        self._footprints: dict[tuple[object, ...], Footprint] = {}
        self._classifiers: dict[str, int] = {}

    def of(self, planner: "Planner", settings: WorkerSettings | None = None) -> Workload:
        """Describe the planner's run, under other settings of its workers if those are given."""
        config, settings = planner.config, settings or planner.workers
        workers = planner.cluster.training_pool.count
        rollout, batch = config.actor_rollout_ref.rollout, config.data.train_batch_size
        mini_batch = config.actor_rollout_ref.actor.ppo_mini_batch_size
        policy = self._footprint(settings.actor, settings.compute_dtype)
        trained = {"actor": TrainedModel(policy, settings.actor, mini_batch)}
        if critic := settings.roles.get("critic"):
            body = self._footprint(critic, settings.compute_dtype).without_head()
            trained["critic"] = TrainedModel(
                body, critic, min(config.critic.ppo_mini_batch_size or mini_batch, batch)
            )
        merged, share = policy.weights.total - policy.adapter, rollout.gpu_memory_utilization
        engine = Engine(merged, policy.widths, settings.engine, share, settings.colocated)
        stated = planner.requested.trainer.gpu_memory_gib
        work = Workload(
            settings,
            workers,
            capacity=int(stated * GIB) if stated else device_memory(config) or USUAL_GPU,
            # An allowance for CUDA's context and, with several workers, NCCL's buffers.
            runtime=GIB * min(workers, 2) if settings.device.type == "cuda" else resident_at_start(),
            trains=not config.trainer.val_only,
            trained=trained,
            rollout_engine=None if rollout.server_url else engine,
            reward_models=[self._reward_model(planner, section) for section in config.reward_models],
            batch=batch,
            n=rollout.n,
            prompt=config.data.max_prompt_length if planner.has_agents else planner.longest_prompt,
            response=config.data.max_response_length,
            rollouts=_rollouts(planner),
            longest_sequence=planner.longest_sequence,
        )
        for teacher in settings.teachers:
            name = teacher.section.rpartition(".")[2] if len(settings.teachers) > 1 else ""
            model = TrainedModel(self._footprint(teacher.role, settings.compute_dtype), teacher.role, batch)
            work.teachers[f"teacher {name}".strip()] = replace(
                work,
                settings=replace(settings, roles={"actor": teacher.role}, teachers=(), teacher_reading=None),
                workers=len(teacher.ranks or ()) or workers,
                trained={"actor": model},
                teachers={},
            )
        return work

    def _footprint(self, role: RoleSpec, dtype: torch.dtype) -> Footprint:
        has_frozen_tower = role.images and role.images.is_frozen
        key = (role.path, str(role.overrides), dtype, has_frozen_tower, role.lora and role.lora.config.r)
        if key not in self._footprints:
            self._footprints[key] = footprint_of(meta_model_of(role), dtype)
        return self._footprints[key]

    def _reward_model(self, planner: "Planner", section: str) -> Engine:
        config, model = planner.config, planner.config.reward_models[section]
        path, pool = str(model.model_path), reward_pools(config).get(section)
        shape = load_config(path, model.trust_remote_code)
        if path not in self._classifiers:
            with reading("config", path), torch.device("meta"):
                meta_model = AutoModel.from_config(shape, trust_remote_code=model.trust_remote_code)
            self._classifiers[path] = meta_model.num_parameters()
        keys, devices = model.rollout, pool or planner.cluster.training_pool
        # vLLM wants room for the longest input that the model may get, by default as many as its positions.
        positions = getattr(shape.get_text_config(), "max_position_embeddings", None)
        longest = None if model.type == "polar" else model.max_length or keys.max_model_len or positions
        if is_judge := config.reward.by_section[section.removesuffix(".reward_model")].generates:
            longest = keys.prompt_length + keys.response_length
        engine = engine_settings(config, f"{section}.rollout", keys, devices, shape, longest)
        return Engine(
            self._classifiers[path],
            Widths.of(shape),
            engine,
            keys.gpu_memory_utilization,
            pool is None,
            is_judge,
        )


def _rollouts(planner: "Planner") -> list[tuple[int, int]]:
    config, buffer, validation = planner.config, planner.buffer, planner.optional("validation")
    rollout = config.actor_rollout_ref.rollout
    engines = (
        planner.cluster.rollout_pool or planner.cluster.training_pool
    ).count // planner.engine.tensor_parallel
    started = 0 if config.trainer.val_only else buffer.started_for(buffer.round_size or buffer.batch_size)
    sizes = [(started, rollout.n), (validation.kept if validation else 0, rollout.val_kwargs.n)]
    if planner.has_agents:
        # Turns keep arriving, so the engine sizes its cache by its limits.
        return [(rollout.max_num_seqs, n) for prompts, n in sizes if prompts]
    return [(math.ceil(prompts / engines), n) for prompts, n in sizes if prompts]
