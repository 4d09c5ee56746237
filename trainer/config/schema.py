"""The type and range of every key. Defaults and explanations are in `conf/`."""

import os
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from trainer.algorithms import aggregation, kl, schedules
from trainer.config.keys import REF, REWARD_MODEL, ROLLOUT, Flat, flatten, nest

_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16"}


def _full_dtype_name(value: Any) -> Any:
    return _DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


def _count_or_all(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it should be at least 1, or -1 for all")
    return value


def _resumable(contents: list[str]) -> list[str]:
    if not {"model", "optimizer", "extra"} <= set(contents):
        raise ValueError("it should have model, optimizer and extra, which resuming needs")
    return contents


Text = Annotated[str, Field(min_length=1)]
Files = Annotated[list[Text], BeforeValidator(_as_list)]
Dtype = Annotated[Literal["float32", "bfloat16"], BeforeValidator(_full_dtype_name)]
AutoDtype = Annotated[Literal["auto", "float32", "bfloat16"], BeforeValidator(_full_dtype_name)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
TopK = Annotated[int, Field(ge=-1)]
CountOrAll = Annotated[int, AfterValidator(_count_or_all)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("it takes neither true nor false")
        return value


class Data(Section):
    train_files: Files
    val_files: Files
    prompt_key: Text
    image_key: Text
    train_batch_size: PositiveInt
    max_prompt_length: PositiveInt
    max_response_length: PositiveInt
    filter_overlong_prompts: bool
    truncation: Literal["error", "left", "right", "middle"]
    shuffle: bool
    seed: Seed | None
    train_max_samples: CountOrAll
    val_max_samples: CountOrAll
    apply_chat_template_kwargs: FreeForm


class Model(Section):
    path: Text
    trust_remote_code: bool
    custom_chat_template: Text | None
    enable_gradient_checkpointing: bool
    lora_rank: NonNegativeInt
    lora_alpha: PositiveFloat
    target_modules: Text | Annotated[list[Text], Field(min_length=1)]
    exclude_modules: Text | list[Text] | None
    lora_adapter_path: Text | None

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


class Optim(Section):
    lr: NonNegativeFloat
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    clip_grad: Annotated[float, Field(gt=0, allow_inf_nan=True)]
    lr_warmup_steps: int | None
    lr_warmup_steps_ratio: Share
    lr_scheduler_type: schedules.Kind
    min_lr_ratio: Share
    num_cycles: PositiveFloat


class Fsdp(Section):
    dtype: AutoDtype
    model_dtype: Dtype
    fsdp_size: CountOrAll
    reshard_after_forward: bool
    param_offload: bool
    optimizer_offload: bool


class CheckpointContents(Section):
    save_contents: Annotated[
        list[Literal["model", "optimizer", "extra", "hf_model"]], AfterValidator(_resumable)
    ]


class Actor(Section):
    ppo_mini_batch_size: PositiveInt
    ppo_epochs: PositiveInt
    shuffle: bool
    ppo_micro_batch_size_per_gpu: PositiveInt | None
    use_dynamic_bsz: bool
    ppo_max_token_len_per_gpu: PositiveInt | None
    loss_chunk_size: PositiveInt | None
    clip_ratio: NonNegativeFloat
    clip_ratio_low: NonNegativeFloat | None
    clip_ratio_high: NonNegativeFloat | None
    clip_ratio_c: Annotated[float, Field(gt=1, allow_inf_nan=True)]
    loss_agg_mode: aggregation.Mode
    loss_scale_factor: PositiveFloat | None
    entropy_coeff: float
    use_kl_loss: bool
    kl_loss_coef: NonNegativeFloat
    kl_loss_type: kl.Estimator
    optim: Optim
    checkpoint: CheckpointContents
    fsdp_config: Fsdp

    @property
    def responses_a_pass(self) -> int | None:
        """None where the token budget decides."""
        return None if self.use_dynamic_bsz else self.ppo_micro_batch_size_per_gpu


class ScoringPass(Section):
    log_prob_micro_batch_size_per_gpu: PositiveInt | None
    log_prob_use_dynamic_bsz: bool | None
    log_prob_max_token_len_per_gpu: PositiveInt | None

    def responses_a_pass(self, actor: Actor) -> int | None:
        """None where a token budget decides."""
        dynamic = (
            actor.use_dynamic_bsz if self.log_prob_use_dynamic_bsz is None else self.log_prob_use_dynamic_bsz
        )
        return None if dynamic else self.log_prob_micro_batch_size_per_gpu


class ValidationSampling(Section):
    n: PositiveInt
    do_sample: bool
    temperature: NonNegativeFloat
    top_p: PositiveShare
    top_k: TopK


class EngineKwargs(Section):
    vllm: FreeForm


class Engine(Section):
    name: Literal["auto", "torch", "vllm"]
    dtype: AutoDtype
    gpu_memory_utilization: PositiveShare
    max_num_seqs: PositiveInt
    max_num_batched_tokens: PositiveInt
    free_cache_engine: bool
    tensor_model_parallel_size: PositiveInt
    enforce_eager: bool
    enable_chunked_prefill: bool | None
    enable_prefix_caching: bool | None
    max_model_len: PositiveInt | None
    engine_kwargs: EngineKwargs


class WeightSync(Section):
    update_weights_bucket_megabytes: PositiveInt


class Rollout(ScoringPass, Engine):
    n: PositiveInt
    temperature: PositiveFloat
    top_p: PositiveShare
    top_k: TopK
    ignore_eos: bool
    checkpoint_engine: WeightSync
    val_kwargs: ValidationSampling


class ReferenceFsdp(Section):
    param_offload: bool


class Reference(ScoringPass):
    fsdp_config: ReferenceFsdp


class ActorRolloutRef(Section):
    nccl_timeout: PositiveFloat
    model: Model
    actor: Actor
    rollout: Rollout
    ref: Reference


class RewardFunction(Section):
    path: Text | None
    name: Text
    reward_kwargs: FreeForm


class RewardModelEngine(Engine):
    name: Literal["torch", "vllm"]


class RewardModel(Section):
    enable: bool
    model_path: Text | None
    trust_remote_code: bool
    label: int | str | None
    max_length: PositiveInt | None
    enable_resource_pool: bool
    nnodes: NonNegativeInt
    n_gpus_per_node: NonNegativeInt
    rollout: RewardModelEngine


class Reward(Section):
    rule: Literal["gsm8k", "json"] | None
    custom_reward_function: RewardFunction
    reward_model: RewardModel


class Algorithm(Section):
    adv_estimator: Literal["grpo"]
    norm_adv_by_std_in_grpo: bool
    adv_epsilon: PositiveFloat


class Trainer(Section):
    project_name: Text
    experiment_name: Text
    default_local_dir: Text
    logger: Annotated[list[Literal["console", "wandb", "tensorboard", "file"]], BeforeValidator(_as_list)]
    device: Literal["auto", "cpu", "cuda"]
    n_gpus_per_node: PositiveInt | None
    nnodes: PositiveInt
    ray_wait_register_center_timeout: PositiveFloat
    seed: Seed
    total_epochs: PositiveInt
    total_training_steps: PositiveInt | None
    val_before_train: bool
    test_freq: int
    val_only: bool
    log_val_generations: NonNegativeInt
    log_train_generations: NonNegativeInt
    rollout_data_dir: Text | None
    validation_data_dir: Text | None
    save_freq: int
    max_actor_ckpt_to_keep: PositiveInt | None
    resume_mode: Literal["auto", "disable", "resume_path"]
    resume_from_path: Text | None
    save_final_model: bool


class Ray(Section):
    ray_init: FreeForm


class Config(Section):
    data: Data
    actor_rollout_ref: ActorRolloutRef
    reward: Reward
    algorithm: Algorithm
    trainer: Trainer
    ray_kwargs: Ray

    @property
    def data_seed(self) -> int:
        return self.trainer.seed if self.data.seed is None else self.data.seed

    @property
    def validates(self) -> bool:
        trainer = self.trainer
        return bool(self.data.val_files) and (
            trainer.val_before_train or trainer.val_only or trainer.test_freq > 0
        )

    @property
    def ray_address(self) -> str:
        """Where the workers run, if they need Ray. `local` is a Ray of the run's own."""
        nodes = [model.nnodes for model in self.reward_models.values() if model.enable_resource_pool]
        usual = "auto" if max([self.trainer.nnodes, *nodes]) > 1 else "local"
        return str(self.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS") or usual)

    @property
    def reward_models(self) -> dict[str, RewardModel]:
        """Those that run on the workers, by the name of their section."""
        return {REWARD_MODEL: self.reward.reward_model} if self.reward.reward_model.enable else {}

    @property
    def scoring_passes(self) -> dict[str, ScoringPass]:
        """The passes without gradients that a step makes, by the name of their section."""
        workers, passes = self.actor_rollout_ref, dict[str, ScoringPass]()
        if workers.actor.ppo_mini_batch_size < self.data.train_batch_size:
            passes[ROLLOUT] = workers.rollout
        if workers.actor.use_kl_loss:
            passes[REF] = workers.ref
        return passes

    def replace(self, values: Flat) -> "Config":
        """A copy with other values for some dotted keys."""
        return Config.model_validate(nest(flatten(self.model_dump()) | values))
