"""The type and range of the `reward` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from reward.rules.source import RULE_CHOICES
from trainer.config.fields import Engine, FreeForm, Section, Share, Text, Texts


def _rule_name(name: str) -> str:
    if name not in RULE_CHOICES:
        raise ValueError(f"it should be one of {', '.join(RULE_CHOICES)}")
    return name


class RewardFunction(Section):
    path: Text | None
    name: Text
    reward_kwargs: FreeForm


class RewardModelEngine(Engine):
    name: Literal["torch", "vllm"]
    prompt_length: PositiveInt
    response_length: PositiveInt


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
    name: Literal["naive", "dapo", "gdpo", "prime", "remote", "rate_limited", "batch"]


class Judge(Section):
    rubric: Text | None
    rubric_path: Text | None
    rubric_key: Text | None
    mode: Literal["score", "rank"]
    min_score: int
    max_score: int
    orders: PositiveInt
    show_reference: bool
    strip_think: bool
    reminders: NonNegativeInt
    temperature: NonNegativeFloat
    max_tokens: PositiveInt
    extra_body: FreeForm

    @property
    def has_rubric(self) -> bool:
        return bool(self.rubric or self.rubric_path or self.rubric_key)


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
    max_concurrent: PositiveInt | None
    max_rpm: PositiveFloat | None
    max_tpm: PositiveFloat | None
    estimated_tokens_per_request: PositiveInt
    judge: Judge
    reward_model: RewardModel
    remote: Remote
    polar: Polar

    @property
    def is_batched(self) -> bool:
        return bool(self.custom_reward_function.path) and self.reward_manager.name == "batch"

    @property
    def calls_at_once(self) -> int | None:
        """The limit on its function's calls, if it has one of its own."""
        return self.max_concurrent or (1 if self.reward_manager.name == "rate_limited" else None)

    @property
    def generates(self) -> bool:
        """Whether its reward model, if it has one, writes text in place of a score."""
        return bool(self.custom_reward_function.path) or self.judge.has_rubric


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


class SandboxFusion(Section):
    url: Text | None
    max_concurrent: PositiveInt
    memory_limit_mb: PositiveInt
    run_timeout: PositiveFloat
    timeout: PositiveFloat
    max_retries: NonNegativeInt
    max_outage: NonNegativeFloat
    token_env: Text


class Reward(Source):
    sources: dict[str, WeightedSource]
    sandbox_fusion: SandboxFusion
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
