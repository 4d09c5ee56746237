"""All that decides how much memory a run takes."""

import math
from dataclasses import dataclass
from functools import cache

import psutil
import torch
from transformers import AutoModel

from trainer.check.memory.footprint import Footprint, Weights, Widths, count_parameters, footprint_of
from trainer.check.planner import CheckPlanner
from trainer.setup.adapters import adapted_meta_model
from trainer.setup.engines import engine_settings
from trainer.setup.machine import device_memory, reward_pools
from workers.model import lora
from workers.model.files.loading import load_config, reading
from workers.model.vision import tower_of
from workers.packing import TokenBudget
from workers.settings import EngineSettings, ImageSettings

GIB = 2**30
USUAL_GPU = 80 * GIB


@dataclass(frozen=True)
class Learned:
    """The actor or the critic."""

    model: Footprint
    checkpointing: bool
    budget: TokenBudget
    # Prompts in one update, over all workers.
    mini_batch: int
    offloads_weights: bool
    offloads_optimizer: bool
    # With offload_policy.
    on_host: bool


@dataclass(frozen=True)
class Served:
    """The sampler or a reward model."""

    parameters: int
    widths: Widths
    engine: EngineSettings
    # Of one device's memory.
    share: float
    has_own_devices: bool


@dataclass(frozen=True)
class Workload:
    device: torch.device
    # In bytes: one device's memory, and what a worker takes of it before it has any tensor.
    capacity: int
    runtime: int
    master_bytes: int
    compute_bytes: int

    workers: int
    fsdp_size: int
    reshards: bool
    sequence_parallel: int
    expert_parallel: int
    is_sharded: bool

    trains: bool
    actor: Learned
    critic: Learned | None
    old_budget: TokenBudget
    reference_budget: TokenBudget | None
    offloads_reference: bool
    reference_on_host: bool
    head_chunk: int
    bucket_bytes: int
    # None where a server samples.
    sampler: Served | None
    reward_models: list[Served]

    batch: int
    n: int
    prompt: int
    response: int
    # One engine's prompts in a rollout, and the responses to each: in training, and in validation.
    rollouts: list[tuple[int, int]]
    longest_sequence: int

    def weight_bytes(self, weights: Weights) -> int:
        """Of one worker's share of a model under training."""
        weights = weights.padded(self.fsdp_size)
        # FSDP makes its working copies as it gathers.
        has_copies = not self.is_sharded and self.compute_bytes != self.master_bytes
        working = weights.total - (0 if has_copies else weights.trained)
        return (weights.trained * self.master_bytes + working * self.compute_bytes) // self.fsdp_size

    def trained_bytes(self, weights: Weights) -> int:
        """Of one worker's master weights, and so also of their gradients and of each of AdamW's moments."""
        return weights.padded(self.fsdp_size).trained * self.master_bytes // self.fsdp_size

    @property
    def learners(self) -> dict[str, Learned]:
        return {"actor": self.actor} | ({"critic": self.critic} if self.critic else {})

    @property
    def reference_bytes(self) -> int:
        """Of one worker's share. With LoRA, the actor serves as its own reference."""
        if not self.reference_budget or self.actor.model.adapter:
            return 0
        return self.actor.model.weights.padded(self.fsdp_size).total * self.compute_bytes // self.fsdp_size


@cache
def resident_at_start() -> int:
    """This process has imported what a worker imports. Ask before it reads any rows."""
    return psutil.Process().memory_info().rss


class Workloads:
    """Counts each model once, however many settings are tried on it."""

    def __init__(self) -> None:
        self._footprints: dict[tuple[object, ...], Footprint] = {}
        self._classifiers: dict[str, int] = {}

    def of(self, planner: CheckPlanner) -> Workload:
        config, settings, cluster = planner.config, planner.workers, planner.cluster
        actor, reference = config.actor_rollout_ref.actor, settings.roles.get("reference")
        on_gpu, workers = settings.device.type == "cuda", cluster.trainers.count
        stated = planner.requested.trainer.gpu_memory_gib
        policy = self._footprint(
            settings.actor.path,
            settings.actor.trust_remote_code,
            settings.compute_dtype,
            settings.actor.images,
            settings.actor.lora,
        )
        critic = None
        if own := settings.roles.get("critic"):
            model = self._footprint(own.path, own.trust_remote_code, settings.compute_dtype, own.images)
            critic = Learned(
                model.without_head(),
                own.gradient_checkpointing,
                own.update_budget,
                min(
                    config.critic.ppo_mini_batch_size or actor.ppo_mini_batch_size,
                    config.data.train_batch_size,
                ),
                own.offloads_weights,
                own.offloads_optimizer,
                own.sharding.on_host,
            )
        rollout = config.actor_rollout_ref.rollout
        sampler = Served(
            policy.weights.total - policy.adapter,
            policy.widths,
            settings.engine,
            rollout.gpu_memory_utilization,
            has_own_devices=not settings.colocated,
        )
        return Workload(
            device=settings.device,
            capacity=int(stated * GIB) if stated else device_memory(config) or USUAL_GPU,
            # An allowance for CUDA's context and, with several workers, NCCL's buffers.
            runtime=GIB * min(workers, 2) if on_gpu else resident_at_start(),
            master_bytes=settings.master_dtype.itemsize,
            compute_bytes=settings.compute_dtype.itemsize,
            workers=workers,
            fsdp_size=settings.actor.sharding.group_size or workers,
            reshards=settings.actor.sharding.reshard_after_forward,
            sequence_parallel=settings.actor.sharding.sequence_parallel,
            expert_parallel=settings.actor.sharding.expert_parallel,
            is_sharded=settings.is_sharded(workers),
            trains=not config.trainer.val_only,
            actor=Learned(
                policy,
                settings.actor.gradient_checkpointing,
                settings.actor.update_budget,
                actor.ppo_mini_batch_size,
                settings.actor.offloads_weights,
                settings.actor.offloads_optimizer,
                settings.actor.sharding.on_host,
            ),
            critic=critic,
            old_budget=settings.actor.score_budget,
            reference_budget=reference.score_budget if reference else None,
            offloads_reference=bool(reference and reference.offloads_weights),
            reference_on_host=(reference or settings.actor).sharding.on_host,
            head_chunk=settings.head.chunk_size,
            bucket_bytes=settings.bucket_bytes,
            sampler=None if rollout.server_url else sampler,
            reward_models=[self._reward_model(planner, section) for section in config.reward_models],
            batch=config.data.train_batch_size,
            n=rollout.n,
            prompt=planner.longest_prompts[0],
            response=config.data.max_response_length,
            rollouts=_rollouts(planner),
            longest_sequence=planner.longest_sequence,
        )

    def _footprint(
        self,
        path: str,
        trusted: bool,
        dtype: torch.dtype,
        images: ImageSettings | None,
        adapter: lora.Lora | None = None,
    ) -> Footprint:
        key = (path, dtype, images and images.is_frozen, adapter and adapter.config.r)
        if key not in self._footprints:
            outline = adapted_meta_model(path, trusted, adapter)
            for part in tower_of(outline) if images and images.is_frozen else ():
                part.requires_grad_(False)
            self._footprints[key] = footprint_of(outline, dtype)
        return self._footprints[key]

    def _reward_model(self, planner: CheckPlanner, section: str) -> Served:
        config, own = planner.config, planner.config.reward_models[section]
        path, pool = str(own.path), reward_pools(config).get(section)
        shape = load_config(path, own.trust_remote_code)
        if path not in self._classifiers:
            with reading("config", path), torch.device("meta"):
                outline = AutoModel.from_config(shape, trust_remote_code=own.trust_remote_code)
            self._classifiers[path] = count_parameters(outline)
        devices = pool or planner.cluster.trainers
        # vLLM wants room for the longest input that the model may get, by default as many as its positions.
        positions = getattr(shape.get_text_config(), "max_position_embeddings", None)
        longest = None if own.type == "polar" else own.max_length or own.rollout.max_model_len or positions
        engine = engine_settings(config, f"{section}.rollout", own.rollout, devices, shape, longest)
        share = own.rollout.gpu_memory_utilization
        return Served(self._classifiers[path], Widths.of(shape), engine, share, pool is not None)


def _rollouts(planner: CheckPlanner) -> list[tuple[int, int]]:
    config = planner.config
    rollout, rules, validation = (
        config.actor_rollout_ref.rollout,
        planner.buffer,
        planner.sample("validation"),
    )
    engines = (planner.cluster.samplers or planner.cluster.trainers).count // planner.engine.tensor_parallel
    sizes = [
        (
            0 if config.trainer.val_only else rules.started_for(rules.round_size or rules.batch_size),
            rollout.n,
        ),
        (validation.kept if validation else 0, rollout.val_kwargs.n),
    ]
    return [(math.ceil(prompts / engines), n) for prompts, n in sizes if prompts]
