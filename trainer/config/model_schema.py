"""The type and range of the `actor_rollout_ref` and `critic` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.algorithms import aggregation, kl, schedules
from trainer.config.agent_schema import AgentKeys, MultiTurn
from trainer.config.fields import (
    AutoDtype,
    Beta,
    CountOrAll,
    Dtype,
    Engine,
    FreeForm,
    OneOrMore,
    PositiveShare,
    Section,
    Share,
    Text,
    Texts,
    TopK,
)
from trainer.config.profiler_schema import RolloutProfiler, TrainingProfiler
from trainer.config.verl_keys import config_overrides


def _real_line_breaks(texts: list[str]) -> list[str]:
    """Hydra reads no escapes, so such a stop string would never match."""
    if any("\\n" in text for text in texts):
        raise ValueError(
            'it has a backslash and an n. For a line break, write "\\n" in a YAML file, or in bash '
            "KEY=$'[\"\\n\"]'"
        )
    return texts


def _resumable(contents: list[str]) -> list[str]:
    if not {"model", "optimizer", "extra"} <= set(contents):
        raise ValueError("it should have model, optimizer and extra, which resuming needs")
    return contents


class Model(Section):
    path: Text
    trust_remote_code: bool
    override_config: Annotated[FreeForm, AfterValidator(config_overrides)]
    custom_chat_template: Text | None
    enable_gradient_checkpointing: bool
    lora_rank: NonNegativeInt
    lora_alpha: PositiveFloat
    target_modules: Text | Annotated[list[Text], Field(min_length=1)]
    exclude_modules: Text | list[Text] | None
    lora_adapter_path: Text | None
    freeze_vision_tower: bool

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
    fsdp_size: CountOrAll | None
    defer_gradient_reduce: bool | None
    reshard_after_forward: bool
    ulysses_sequence_parallel_size: PositiveInt
    ep_size: PositiveInt
    param_offload: bool
    optimizer_offload: bool
    offload_policy: bool


class CheckpointContents(Section):
    save_contents: Annotated[
        list[Literal["model", "optimizer", "extra", "hf_model"]], AfterValidator(_resumable)
    ]


class PolicyLoss(Section):
    loss_mode: Text
    path: Text | None
    kwargs: FreeForm
    dro_beta: PositiveFloat | None
    clip_cov_ratio: PositiveShare
    clip_cov_lb: float
    clip_cov_ub: float
    kl_cov_ratio: PositiveShare
    ppo_kl_coef: NonNegativeFloat


class Actor(Section):
    ppo_mini_batch_size: PositiveInt
    ppo_epochs: PositiveInt
    shuffle: bool
    ppo_micro_batch_size_per_gpu: PositiveInt | None
    use_dynamic_bsz: bool
    ppo_max_token_len_per_gpu: PositiveInt | None
    loss_chunk_size: PositiveInt | None
    use_torch_compile: bool
    policy_loss: PolicyLoss
    clip_ratio: NonNegativeFloat
    clip_ratio_low: NonNegativeFloat | None
    clip_ratio_high: NonNegativeFloat | None
    clip_ratio_c: Annotated[float, Field(gt=1, allow_inf_nan=True)]
    tau_pos: PositiveFloat
    tau_neg: PositiveFloat
    loss_agg_mode: aggregation.Mode
    loss_scale_factor: PositiveFloat | None
    entropy_coeff: float
    use_kl_loss: bool
    kl_loss_coef: NonNegativeFloat
    kl_loss_type: kl.Estimator
    optim: Optim
    profiler: TrainingProfiler
    checkpoint: CheckpointContents
    fsdp_config: Fsdp

    @property
    def micro_batch_size(self) -> int | None:
        """None where the token budget decides."""
        return None if self.use_dynamic_bsz else self.ppo_micro_batch_size_per_gpu

    def size_for(self, micro_batch_size: int | None, dynamic: bool | None) -> int | None:
        """Return another role's micro-batch size. Its `use_dynamic_bsz` defaults to the actor's."""
        return None if (self.use_dynamic_bsz if dynamic is None else dynamic) else micro_batch_size


class ScoringPass(Section):
    log_prob_micro_batch_size_per_gpu: PositiveInt | None
    log_prob_use_dynamic_bsz: bool | None
    log_prob_max_token_len_per_gpu: PositiveInt | None

    def micro_batch_size(self, actor: Actor) -> int | None:
        """None where a token budget decides."""
        return actor.size_for(self.log_prob_micro_batch_size_per_gpu, self.log_prob_use_dynamic_bsz)


class ValidationSampling(Section):
    n: PositiveInt
    do_sample: bool
    temperature: NonNegativeFloat
    top_p: PositiveShare
    top_k: TopK
    min_p: Share


class WeightSync(Section):
    update_weights_bucket_megabytes: PositiveInt


class Rollout(ScoringPass, Engine):
    n: PositiveInt
    temperature: PositiveFloat
    top_p: PositiveShare
    top_k: TopK
    min_p: Share
    stop: Annotated[Texts, AfterValidator(_real_line_breaks)]
    stop_token_ids: Annotated[list[NonNegativeInt], OneOrMore]
    ignore_eos: bool
    scheduling: Literal["lock_step", "continuous"]
    oversample_ratio: NonNegativeFloat
    partial_rollout: bool
    max_staleness: NonNegativeInt
    timeout: PositiveFloat | None
    nnodes: NonNegativeInt
    n_gpus_per_node: NonNegativeInt | None
    server_url: Text | None
    max_server_outage: NonNegativeFloat
    checkpoint_engine: WeightSync
    profiler: RolloutProfiler
    val_kwargs: ValidationSampling
    agent: AgentKeys
    multi_turn: MultiTurn


class ReferenceFsdp(Section):
    ulysses_sequence_parallel_size: PositiveInt | None
    param_offload: bool
    offload_policy: bool


class Reference(ScoringPass):
    use_torch_compile: bool | None
    fsdp_config: ReferenceFsdp


class ActorRolloutRef(Section):
    hybrid_engine: bool
    nccl_timeout: PositiveFloat
    model: Model
    actor: Actor
    rollout: Rollout
    ref: Reference


class CriticModel(Section):
    path: Text | None
    trust_remote_code: bool | None
    override_config: Annotated[FreeForm, AfterValidator(config_overrides)]
    enable_gradient_checkpointing: bool


class CriticFsdp(Section):
    ulysses_sequence_parallel_size: PositiveInt | None
    ep_size: PositiveInt | None
    use_torch_compile: bool | None
    param_offload: bool
    optimizer_offload: bool
    offload_policy: bool


class Critic(Section):
    enable: bool | None
    model: CriticModel
    ppo_mini_batch_size: PositiveInt | None
    ppo_epochs: PositiveInt | None
    ppo_micro_batch_size_per_gpu: PositiveInt | None
    use_dynamic_bsz: bool | None
    ppo_max_token_len_per_gpu: PositiveInt | None
    cliprange_value: Annotated[float, Field(gt=0, allow_inf_nan=True)]
    loss_agg_mode: aggregation.Mode | None
    optim: Optim
    fsdp: CriticFsdp

    def micro_batch_size(self, actor: Actor) -> int | None:
        """None where a token budget decides."""
        return actor.size_for(self.ppo_micro_batch_size_per_gpu, self.use_dynamic_bsz)
