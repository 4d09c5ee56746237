"""The type and range of the `reward` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from reward.rules.registry import RULE_NAMES
from trainer.config.fields import Engine, FreeForm, Section, Share, Text, Texts


def _rule_name(name: str) -> str:
    if name not in RULE_NAMES:
        raise ValueError(f"it should be one of {', '.join(RULE_NAMES)}")
    return name


class RewardFunction(Section):
    path: Text | None
    name: Text
    reward_kwargs: FreeForm


class RewardModelEngine(Engine):
    name: Literal["torch", "vllm"]


class RewardModel(Section):
    enable: bool
    type: Literal["classifier", "polar"]
    model_path: Text | None
    trust_remote_code: bool
    label: int | str | None
    max_length: PositiveInt | None
    enable_resource_pool: bool
    nnodes: NonNegativeInt
    n_gpus_per_node: NonNegativeInt
    rollout: RewardModelEngine


class RewardManager(Section):
    name: Literal["naive", "dapo", "gdpo", "batch"]


class Remote(Section):
    url: Text | None
    server_type: Literal["vllm", "sglang", "lmdeploy"]
    model: Text | None
    timeout: PositiveFloat
    max_retries: NonNegativeInt
    max_outage: NonNegativeFloat
    batch_size: PositiveInt
    max_concurrency: PositiveInt
    token_env: Text
    sanity_check: bool


class Polar(Section):
    max_length: PositiveInt
    max_response_length: PositiveInt
    response_cut_side: Literal["right", "left"]
    wrapper: Literal["sft", "pretrain"]
    strip_think: bool
    score_transform: Literal["none", "clamp", "sigmoid"]


class Source(Section):
    rule: Annotated[str, AfterValidator(_rule_name)] | None
    custom_reward_function: RewardFunction
    reward_manager: RewardManager
    reward_model: RewardModel
    remote: Remote
    polar: Polar

    @property
    def is_batched(self) -> bool:
        return bool(self.custom_reward_function.path) and self.reward_manager.name == "batch"


class WeightedSource(Source):
    weight: float
    data_sources: Annotated[Texts, Field(min_length=1)] | None


class OverlongBuffer(Section):
    enable: bool
    len: NonNegativeInt
    penalty_factor: NonNegativeFloat
    log: bool


class RewardKwargs(Section):
    max_resp_len: PositiveInt | None
    overlong_buffer_cfg: OverlongBuffer


class Reward(Source):
    sources: dict[str, WeightedSource]
    num_workers: PositiveInt
    max_concurrency: PositiveInt
    timeout: PositiveFloat
    on_failure: Literal["stop", "skip"]
    max_failure_ratio: Share
    missing_eos_penalty: NonNegativeFloat
    reward_kwargs: RewardKwargs

    @property
    def by_section(self) -> dict[str, Source]:
        """The sources in use, by the prefix of their keys."""
        return {f"reward.sources.{name}": source for name, source in self.sources.items()} or {"reward": self}
