"""The type and range of the `distillation` keys."""

import re
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.algorithms.distillation import LossMode
from trainer.config.fields import Section, Text
from trainer.config.keys import Flat, defaults

TEACHERS, LOSS = "distillation.teacher_models", "distillation.distillation_loss"
LISTED_TEACHER = f"{TEACHERS}.teacher_model"
_TEACHER = re.compile(rf"^{re.escape(TEACHERS)}\.[^.]+")


def as_listed(key: str) -> str:
    """Return a key of any teacher under the one name that conf/ lists. Other keys stay as they are."""
    return _TEACHER.sub(LISTED_TEACHER, key)


def keys_of_teachers(values: Flat) -> Flat:
    """Return all keys of each teacher that `values` names, with defaults for those that it lacks."""
    sections = dict.fromkeys(match[0] for match in map(_TEACHER.match, values) if match)
    listed = {key: default for key, default in defaults().items() if _TEACHER.match(key)}
    return {
        (key := section + name.removeprefix(LISTED_TEACHER)): values.get(key, default)
        for section in sections
        for name, default in listed.items()
    }


class Inference(Section):
    tensor_model_parallel_size: PositiveInt | None
    data_parallel_size: PositiveInt
    pipeline_model_parallel_size: PositiveInt

    @property
    def devices_per_replica(self) -> int | None:
        size = self.tensor_model_parallel_size
        return size and size * self.data_parallel_size * self.pipeline_model_parallel_size


class Teacher(Section):
    model_path: Text | None
    key: Text | None
    trust_remote_code: bool | None
    num_replicas: NonNegativeInt
    inference: Inference


class Teachers(Section):
    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, Teacher]
    teacher_model: Teacher


class TeacherFsdp(Section):
    param_offload: bool
    offload_policy: bool


class DistillationLoss(Section):
    loss_mode: LossMode
    topk: PositiveInt
    use_task_rewards: bool
    distillation_loss_coef: NonNegativeFloat
    loss_max_clamp: PositiveFloat | None
    log_prob_min_clamp: Annotated[float, Field(lt=0)] | None
    use_policy_gradient: bool
    policy_loss_mode: Literal["vanilla"]
    clip_ratio: NonNegativeFloat
    clip_ratio_low: NonNegativeFloat | None
    clip_ratio_high: NonNegativeFloat | None


class Distillation(Section):
    enabled: bool
    teacher_models: Teachers
    teacher_key: Text
    nnodes: NonNegativeInt
    n_gpus_per_node: NonNegativeInt
    max_token_len_per_gpu: PositiveInt | None
    fsdp_config: TeacherFsdp
    distillation_loss: DistillationLoss

    @property
    def teachers(self) -> dict[str, Teacher]:
        """Those in use, by the prefix of their keys."""
        models = self.teacher_models
        named = models.model_extra or {"teacher_model": models.teacher_model}
        return {f"{TEACHERS}.{name}": named[name] for name in sorted(named)} if self.enabled else {}

    @property
    def has_pool(self) -> bool:
        return self.enabled and self.nnodes > 0

    @property
    def replaces_rewards(self) -> bool:
        """Whether the teachers' loss is the whole loss."""
        return self.enabled and not self.distillation_loss.use_task_rewards

    def device_shares(self) -> list[tuple[int, int]] | None:
        """Return each teacher's devices in the pool and those of one copy, or None if they do not add up.

        Teachers that leave a number open divide the other devices, in proportion to their copies.
        """
        asked = [(t.num_replicas, t.inference.devices_per_replica or 0) for t in self.teachers.values()]
        rest = self.nnodes * self.n_gpus_per_node - sum(copies * size for copies, size in asked)
        parts = sum(copies or 1 for copies, size in asked if not (copies and size))
        part, left = divmod(rest, parts) if parts else (1, rest)
        shares = [(copies * size or part * (copies or 1), size or part) for copies, size in asked]
        return None if left or part < 1 or any(devices % size for devices, size in shares) else shares
