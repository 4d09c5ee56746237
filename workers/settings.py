"""What the workers are to do, with every choice about the machine already made."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch

from workers.interfaces import Role
from workers.packing import TokenBudget

if TYPE_CHECKING:
    # PEFT is slow to import, and only a run with LoRA needs it.
    from peft import LoraConfig


@dataclass(frozen=True)
class EngineSettings:
    """For a model that only runs forward: the rollout engine's, or a reward model."""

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
class HeadSettings:
    temperature: float
    chunk_size: int
    # Whether the entropy is Rényi's of order 2, -log Σp², and not Shannon's. That one has no gradient.
    collision_entropy: bool = False


@dataclass(frozen=True)
class ImageSettings:
    model_path: str
    # Further arguments for the processor.
    options: Mapping[str, Any]
    is_frozen: bool
    max_per_prompt: int = 1


@dataclass(frozen=True)
class Lora:
    config: "LoraConfig"
    # The adapter to start from. With None, `seed` draws a new one.
    start: str | None
    seed: int


@dataclass(frozen=True)
class OptimizerSettings:
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_grad: float


@dataclass(frozen=True)
class Sharding:
    """How one model is spread and run."""

    # Ranks that hold one copy of the weights between them. With None, all.
    group_size: int | None = None
    reshard_after_forward: bool = True
    # Whether each rank sums whole gradients, and reduces them only in an update's last pass.
    defers_reduce: bool = False
    # Ranks that split each sequence, and each layer's experts.
    sequence_parallel: int = 1
    expert_parallel: int = 1
    # Whether weights, gradients and optimizer live in the host's memory, and only a layer visits the device.
    on_host: bool = False
    compiles: bool = False
    # Seconds that a rank waits for the others in one collective.
    timeout: float = 600


@dataclass(frozen=True)
class RoleSpec:
    """One of a run's models. The roles differ only in this data, and one `Learner` class serves them all."""

    path: str
    trust_remote_code: bool
    sharding: Sharding
    # The micro-batches of a pass without gradients, and of an update.
    score_budget: TokenBudget
    update_budget: TokenBudget
    # None for a frozen role.
    optimizer: OptimizerSettings | None = None
    # Whether a scalar head takes the place of the language model's.
    predicts_values: bool = False
    lora: Lora | None = None
    # None for a model that reads only text.
    images: ImageSettings | None = None
    gradient_checkpointing: bool = False
    # Whether these wait in the host's memory while another role has the device.
    offloads_weights: bool = False
    offloads_optimizer: bool = False
    # Fields of the model's config, in place of those in its file.
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class UpdateSchedule:
    """Picks among a step's updates, as `torch.profiler.schedule` does."""

    active: int
    skip_first: int = 0
    idle: int = 0
    # With 0, there is no limit.
    repeat: int = 1

    def includes(self, update: int) -> bool:
        cycle, place = divmod(update - self.skip_first, self.idle + self.active)
        return cycle >= 0 and place >= self.idle and not 0 < self.repeat <= cycle


@dataclass(frozen=True)
class TraceSettings:
    # With None, all.
    ranks: Collection[int] | None
    contents: Collection[str]
    # Whether each stage has a trace of its own.
    is_discrete: bool = False
    schedule: UpdateSchedule | None = None


@dataclass(frozen=True)
class Profiling:
    steps: Collection[int]
    folder: str
    training: TraceSettings | None
    rollout: TraceSettings | None


@dataclass(frozen=True)
class TeacherSpec:
    # The config section, for messages.
    section: str
    role: RoleSpec
    # Its devices among those of the teachers' pool. With None, it shares the training workers'.
    ranks: range | None


@dataclass(frozen=True)
class TeacherReading:
    """What the loss needs of a teacher: the sampled tokens' log-probs, its `k` likeliest, or an exact KL."""

    kind: Literal["logprobs", "top_k", "forward_kl", "reverse_kl"]
    k: int
    # The rows of the policy's head. Any further ones of a teacher's are padding.
    vocabulary: int
    chunk_size: int

    @property
    def is_exact(self) -> bool:
        return self.kind in ("forward_kl", "reverse_kl")


@dataclass(frozen=True)
class WorkerSettings:
    roles: Mapping[Role, RoleSpec]
    device: torch.device
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    head: HeadSettings
    engine: EngineSettings
    end_ids: frozenset[int]
    # Whether the rollout engine shares the training workers' devices.
    colocated: bool
    # Whole weights are gathered and sent this many bytes at a time.
    bucket_bytes: int
    profiling: Profiling | None = None
    teachers: Sequence[TeacherSpec] = ()
    teacher_reading: TeacherReading | None = None

    @property
    def actor(self) -> RoleSpec:
        return self.roles["actor"]

    def is_sharded(self, workers: int) -> bool:
        """Even a single worker is, if a model lives on the host: FSDP does that offloading."""
        return workers > 1 or any(role.sharding.on_host for role in self.roles.values())
