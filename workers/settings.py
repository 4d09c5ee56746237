"""What the workers are to do, with every choice about the machine already made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from workers.model.images import ImageSettings
from workers.model.layers.head import HeadSettings
from workers.model.lora import Lora
from workers.packing import TokenBudget
from workers.training.optimizer import OptimizerSettings
from workers.training.sharding import Sharding


@dataclass(frozen=True)
class EngineSettings:
    """For a model that only runs forward: the sampler, or a reward model."""

    name: str
    # The config section, for messages.
    section: str
    dtype: torch.dtype
    max_sequences: int
    max_tokens: int
    # The most of the device's memory that the engine takes.
    memory_share: float
    # Whether it gives the device's memory back while it is not in use.
    sleeps: bool
    # Workers that share one engine, and further arguments for it. Both are for vLLM alone.
    tensor_parallel: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    # The most tokens that a sequence can have, if that is known.
    longest: int | None = None


@dataclass(frozen=True)
class Offload:
    """What waits in the host's memory while a phase does not need it."""

    weights: bool = False
    optimizer: bool = False
    reference: bool = False
    critic_weights: bool = False
    critic_optimizer: bool = False


@dataclass(frozen=True)
class CriticSettings:
    """Its precision is the actor's."""

    model_path: str
    trust_remote_code: bool
    gradient_checkpointing: bool
    optimizer: OptimizerSettings
    budget: TokenBudget
    sharding: Sharding
    images: ImageSettings | None


@dataclass(frozen=True)
class WorkerSettings:
    model_path: str
    trust_remote_code: bool
    end_ids: frozenset[int]
    device: torch.device
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    gradient_checkpointing: bool
    lora: Lora | None
    optimizer: OptimizerSettings
    head: HeadSettings
    sharding: Sharding
    reference_sharding: Sharding
    # None for a model that reads only text.
    images: ImageSettings | None
    offload: Offload
    engine: EngineSettings
    # Whether that engine runs on the same devices.
    colocated: bool
    bucket_bytes: int
    update_budget: TokenBudget
    old_budget: TokenBudget
    # None where there is no reference.
    reference_budget: TokenBudget | None
    critic: CriticSettings | None

    def is_sharded(self, workers: int) -> bool:
        """Even a single worker is, if a model lives on the host: FSDP does that offloading."""
        shardings = (self.sharding, self.reference_sharding, self.critic and self.critic.sharding)
        return workers > 1 or any(own.on_host for own in shardings if own)
