"""The type and range of every key. Defaults and explanations are in `conf/`."""

import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.algorithms import aggregation, importance, kl, schedules
from trainer.config.agent_schema import AgentKeys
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
    Seed,
    Share,
    Text,
    Texts,
    TopK,
)
from trainer.config.keys import REF, ROLLOUT, Flat, flatten, nest
from trainer.config.reward_schema import Reward, RewardModel
from trainer.config.tool_schema import MultiTurn
from trainer.config.verl_keys import config_overrides

# Not LaTeX, such as \nabla or \nRightarrow, and not one in quotes.
_TYPED_BREAK = re.compile(r"(?<!\\)\\n(?!Rightarrow|Left(right)?arrow|V[dD]ash)(\\n|[A-Z\d\s<#*-]|$)")


def _real_line_breaks(texts: list[str]) -> list[str]:
    """Hydra reads no escapes, so such a stop string would never match."""
    if any("\\n" in text for text in texts):
        raise ValueError(
            'it has a backslash and an n. For a line break, write "\\n" in a YAML file, or in bash '
            "KEY=$'[\"\\n\"]'"
        )
    return texts


def _no_typed_line_break(text: str) -> str:
    """Whoever wrote real line breaks too means the two characters."""
    if "\n" not in text.strip() and _TYPED_BREAK.search(text):
        raise ValueError(
            'it has a backslash and an n, which the model would read as such. For a line break, write "\\n" '
            "in a YAML file, or in bash KEY=$'\"One.\\nTwo.\"'"
        )
    return text


def _resumable(contents: list[str]) -> list[str]:
    if not {"model", "optimizer", "extra"} <= set(contents):
        raise ValueError("it should have model, optimizer and extra, which resuming needs")
    return contents


def _threshold(value: float | str) -> float | str:
    importance.read_threshold(value)
    return value


class Data(Section):
    train_files: Texts
    val_files: Texts
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None
    prompt_key: Text
    image_key: Text
    tools_key: Text | None
    text_as_user_message: bool
    system_prompt: Annotated[Text, AfterValidator(_no_typed_line_break)] | None
    ground_truth_key: Text | None
    extra_keys: Texts
    train_batch_size: PositiveInt
    gen_batch_size: PositiveInt | None
    max_prompt_length: PositiveInt
    max_response_length: PositiveInt
    filter_overlong_prompts: bool
    truncation: Literal["error", "left", "right", "middle"]
    shuffle: bool
    seed: Seed | None
    train_max_samples: CountOrAll
    val_max_samples: CountOrAll
    apply_chat_template_kwargs: FreeForm
    skip_prompt_checks: list[Literal["template", "special_tokens", "tokenizer"]]
    mm_processor_kwargs: FreeForm
    cache_dir: Text | None

    @property
    def has_validation_rows(self) -> bool:
        return bool(self.val_files or self.val_fraction)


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


class KlControl(Section):
    type: Literal["fixed", "adaptive"]
    kl_coef: NonNegativeFloat
    horizon: float
    target_kl: PositiveFloat


class RolloutCorrection(Section):
    rollout_is: Literal[importance.Level, "none"] | None
    rollout_is_threshold: Annotated[float | str, AfterValidator(_threshold)]
    rollout_is_batch_normalize: bool
    bypass_mode: bool


class GroupFilter(Section):
    enable: bool
    metric: Text | None
    max_num_gen_batches: int
    path: Text | None
    name: Text
    kwargs: FreeForm


class Algorithm(Section):
    adv_estimator: Text
    adv_estimator_path: Text | None
    adv_estimator_kwargs: FreeForm
    gamma: Share
    lam: Share
    use_kl_in_reward: bool
    kl_penalty: kl.Estimator
    kl_ctrl: KlControl
    mask_truncated_responses: bool
    rollout_correction: RolloutCorrection
    filter_groups: GroupFilter
    norm_adv_by_std_in_grpo: bool
    adv_epsilon: PositiveFloat


class Trainer(Section):
    project_name: Text
    experiment_name: Text
    default_local_dir: Text
    logger: Annotated[list[Literal["console", "wandb", "tensorboard", "file"]], OneOrMore]
    device: Literal["auto", "cpu", "cuda"]
    n_gpus_per_node: PositiveInt | None
    nnodes: PositiveInt
    gpu_memory_gib: PositiveFloat | None
    peak_tflops: PositiveFloat | None
    ray_wait_register_center_timeout: PositiveFloat
    worker_timeout: PositiveFloat
    max_restarts: NonNegativeInt
    seed: Seed
    total_epochs: PositiveInt
    total_training_steps: PositiveInt | None
    critic_warmup: NonNegativeInt
    overlap_stages: bool
    val_before_train: bool
    test_freq: int
    val_only: bool
    log_val_generations: NonNegativeInt
    log_train_generations: NonNegativeInt
    rollout_data_dir: Text | None
    validation_data_dir: Text | None
    save_freq: int
    save_interval_minutes: PositiveFloat | None
    max_actor_ckpt_to_keep: PositiveInt | None
    resume_mode: Literal["auto", "disable", "resume_path"]
    resume_from_path: Text | None
    save_final_model: bool

    @property
    def saves_checkpoints(self) -> bool:
        return self.save_freq > 0 or self.save_interval_minutes is not None


class Ray(Section):
    ray_init: FreeForm


class Endpoint(Section):
    url: Text | None
    model: Text | None
    token_env: Text
    timeout: PositiveFloat
    max_retries: NonNegativeInt
    max_concurrency: PositiveInt
    extra_body: FreeForm


class Eval(Section):
    output_dir: Text | None
    step: NonNegativeInt | None
    pass_threshold: float
    base_model: Text | None
    endpoint: Endpoint


class Config(Section):
    data: Data
    actor_rollout_ref: ActorRolloutRef
    critic: Critic
    reward: Reward
    algorithm: Algorithm
    trainer: Trainer
    ray_kwargs: Ray
    eval: Eval

    @property
    def data_seed(self) -> int:
        return self.trainer.seed if self.data.seed is None else self.data.seed

    @property
    def validates(self) -> bool:
        is_asked = self.trainer.val_before_train or self.trainer.val_only or self.trainer.test_freq > 0
        return is_asked and self.data.has_validation_rows

    @property
    def ray_address(self) -> str:
        """Where the workers run, if they need Ray. With `local`, the run starts Ray itself."""
        nodes = [model.nnodes for model in self.reward_models.values() if model.enable_resource_pool]
        nodes += [self.trainer.nnodes, self.actor_rollout_ref.rollout.nnodes if self.has_rollout_pool else 0]
        usual = "auto" if max(nodes) > 1 else "local"
        return str(self.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS") or usual)

    @property
    def reward_models(self) -> dict[str, RewardModel]:
        """Those that run on the workers, by the name of their section."""
        return {
            f"{section}.reward_model": source.reward_model
            for section, source in self.reward.by_section.items()
            if source.reward_model.enable and not source.remote.url
        }

    @property
    def is_colocated(self) -> bool:
        """Whether the rollout engine runs on the training workers' devices."""
        return self.actor_rollout_ref.hybrid_engine and not self.actor_rollout_ref.rollout.server_url

    @property
    def has_rollout_pool(self) -> bool:
        return not self.actor_rollout_ref.hybrid_engine and not self.actor_rollout_ref.rollout.server_url

    @property
    def is_continuous(self) -> bool:
        return self.actor_rollout_ref.rollout.scheduling == "continuous"

    @property
    def may_be_stale(self) -> bool:
        """Whether a step may train on tokens from an earlier step's weights."""
        return self.is_continuous or self.prefetches or self.actor_rollout_ref.rollout.partial_rollout

    @property
    def prefetches(self) -> bool:
        """Whether, in lock-step, the next batch is generated during training."""
        rollout = self.actor_rollout_ref.rollout
        # Prefetching costs one step of staleness, and a partial rollout another.
        required_staleness = 2 if rollout.partial_rollout else 1
        return not (self.is_colocated or self.is_continuous) and rollout.max_staleness >= required_staleness

    @property
    def scores_on_training_devices(self) -> bool:
        return any(not model.enable_resource_pool for model in self.reward_models.values())

    @property
    def overlap_obstacle(self) -> str | None:
        if any(source.is_batched for source in self.reward.by_section.values()):
            return "a batched reward function must get the whole batch"
        if self.is_colocated and self.scores_on_training_devices:
            return "a reward model shares the rollout engine's devices"
        if self.is_continuous and self.scores_on_training_devices:
            return "a reward model shares the training devices"
        return None

    @property
    def overlaps_scoring(self) -> bool:
        return self.trainer.overlap_stages and not self.overlap_obstacle

    @property
    def overlong_limit(self) -> int:
        return self.reward.reward_kwargs.max_resp_len or self.data.max_response_length

    @property
    def offloads_in_passes(self) -> bool:
        """Whether a model that the run may have has `offload_policy`."""
        workers = self.actor_rollout_ref
        return (
            workers.actor.fsdp_config.offload_policy
            or (workers.ref.fsdp_config.offload_policy and self.has_reference and not workers.model.uses_lora)
            or (self.critic.fsdp.offload_policy and self.may_have_critic)
        )

    @property
    def may_have_critic(self) -> bool:
        """Whether a user's estimator has one is known only once its file is loaded."""
        return self.algorithm.adv_estimator == "gae" or bool(self.algorithm.adv_estimator_path)

    @property
    def has_reference(self) -> bool:
        return self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward

    @property
    def importance_level(self) -> importance.Level | None:
        """Stale responses are corrected for, unless the user has said otherwise."""
        correction = self.algorithm.rollout_correction
        if correction.bypass_mode or correction.rollout_is == "none":
            return None
        return correction.rollout_is or ("token" if self.may_be_stale else None)

    @property
    def needs_old_logprobs_first(self) -> bool:
        """Whether more than the loss reads them, so that the first update cannot supply them."""
        correction = self.algorithm.rollout_correction
        normalises = self.importance_level is not None and correction.rollout_is_batch_normalize
        return not correction.bypass_mode and (self.algorithm.use_kl_in_reward or normalises)

    @property
    def scoring_passes(self) -> dict[str, ScoringPass]:
        """The passes without gradients that a step may make, by the name of their section."""
        workers, passes = self.actor_rollout_ref, dict[str, ScoringPass]()
        several = workers.actor.ppo_mini_batch_size < self.data.train_batch_size
        bypass = self.algorithm.rollout_correction.bypass_mode
        if (several and not bypass) or self.needs_old_logprobs_first or self.trainer.critic_warmup > 1:
            passes[ROLLOUT] = workers.rollout
        if self.has_reference:
            passes[REF] = workers.ref
        return passes

    def replace(self, values: Flat) -> "Config":
        """A copy with other values for some dotted keys."""
        return Config.model_validate(nest(flatten(self.model_dump()) | values))
