"""The type and range of every key. Defaults and explanations are in `conf/`."""

import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.algorithms import importance
from trainer.config.algorithm_schema import Algorithm
from trainer.config.distillation_schema import Distillation
from trainer.config.fields import (
    CountOrAll,
    FreeForm,
    OneOrMore,
    Section,
    Seed,
    Text,
    Texts,
)
from trainer.config.keys import REF, ROLLOUT, Flat, flatten, nest
from trainer.config.model_schema import (
    ActorRolloutRef,
    Critic,
    ScoringPass,
)
from trainer.config.profiler_schema import GlobalProfiler
from trainer.config.reward_schema import Reward, RewardModel

# Not LaTeX, such as \nabla or \nRightarrow, and not one in quotes.
_TYPED_BREAK = re.compile(r"(?<!\\)\\n(?!Rightarrow|Left(right)?arrow|V[dD]ash)(\\n|[A-Z\d\s<#*-]|$)")


def _no_typed_line_break(text: str) -> str:
    """Whoever wrote real line breaks too means the two characters."""
    if "\n" not in text.strip() and _TYPED_BREAK.search(text):
        raise ValueError(
            'it has a backslash and an n, which the model would read as such. For a line break, write "\\n" '
            "in a YAML file, or in bash KEY=$'\"One.\\nTwo.\"'"
        )
    return text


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


class Trainer(Section):
    project_name: Text
    experiment_name: Text
    default_local_dir: Text
    logger: Annotated[
        list[Literal["console", "wandb", "tensorboard", "mlflow", "swanlab", "file"]], OneOrMore
    ]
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

    @property
    def starts_workers_through_uv(self) -> bool:
        """Whether `py_executable` is the command of verl's scripts, which needs a project in its folder."""
        environment = self.ray_init.get("runtime_env")
        command = environment.get("py_executable") if isinstance(environment, dict) else None
        return bool(re.match(r"uv .*run .*--all-packages .*--extra fsdp", str(command)))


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
    distillation: Distillation
    trainer: Trainer
    ray_kwargs: Ray
    global_profiler: GlobalProfiler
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
        nodes += [self.distillation.nnodes] if self.distillation.has_pool else []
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
            or (self.distillation.fsdp_config.offload_policy and self.distillation.enabled)
        )

    @property
    def may_have_critic(self) -> bool:
        """Whether a user's estimator has one is known only once its file is loaded."""
        may_read_values = self.algorithm.adv_estimator == "gae" or bool(self.algorithm.adv_estimator_path)
        return may_read_values and not self.distillation.replaces_rewards

    @property
    def has_reference(self) -> bool:
        has_kl = self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward
        return has_kl and not self.distillation.replaces_rewards

    @property
    def importance_level(self) -> importance.Level | None:
        """Stale responses are corrected for, unless the user has said otherwise."""
        correction = self.algorithm.rollout_correction
        if (correction.bypass_mode and not correction.reinforces) or correction.rollout_is == "none":
            return None
        return correction.rollout_is or ("token" if self.may_be_stale else None)

    @property
    def needs_old_logprobs_first(self) -> bool:
        """Whether more than the loss reads them, so that the first update cannot supply them."""
        correction = self.algorithm.rollout_correction
        normalises = self.importance_level is not None and correction.rollout_is_batch_normalize
        in_advantages = self.algorithm.use_kl_in_reward or self.algorithm.reads_sum_pi_squared
        in_advantages = in_advantages and not self.distillation.replaces_rewards
        return not correction.bypass_mode and (in_advantages or normalises)

    @property
    def ratio_is_always_one(self) -> bool:
        """Whether every update's old log-probs are its own."""
        actor = self.actor_rollout_ref.actor
        one_update = actor.ppo_mini_batch_size == self.data.train_batch_size and actor.ppo_epochs == 1
        return one_update and not self.algorithm.rollout_correction.bypass_mode

    @property
    def loss_mode(self) -> str:
        """In bypass mode, `reinforce` is the plain policy gradient under importance weights."""
        reinforces = self.algorithm.rollout_correction.reinforces
        return "gpg" if reinforces else self.actor_rollout_ref.actor.policy_loss.loss_mode

    @property
    def scores_before_each_update(self) -> bool:
        correction = self.algorithm.rollout_correction
        normalises = correction.reinforces and self.importance_level and correction.rollout_is_batch_normalize
        is_built_in = not self.actor_rollout_ref.actor.policy_loss.path
        return bool(normalises) or (is_built_in and self.loss_mode in ("clip_cov", "kl_cov"))

    @property
    def scoring_passes(self) -> dict[str, ScoringPass]:
        """The passes without gradients that a step may make, by the name of their section."""
        workers, passes = self.actor_rollout_ref, dict[str, ScoringPass]()
        several = workers.actor.ppo_mini_batch_size < self.data.train_batch_size
        bypass = self.algorithm.rollout_correction.bypass_mode
        is_asked = self.needs_old_logprobs_first or self.scores_before_each_update
        if (
            ((several or self.algorithm.use_pf_ppo) and not bypass)
            or is_asked
            or self.trainer.critic_warmup > 1
        ):
            passes[ROLLOUT] = workers.rollout
        if self.has_reference:
            passes[REF] = workers.ref
        return passes

    def replace(self, values: Flat) -> "Config":
        """A copy with other values for some dotted keys."""
        return Config.model_validate(nest(flatten(self.model_dump()) | values))
