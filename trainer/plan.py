"""Everything that can be known and checked before any weights load."""

import math
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from reward.records import Reward
from trainer import engines, model_checks
from trainer.adapters import plan_lora
from trainer.algorithms.schedules import Schedule
from trainer.config.checks import changed_but_idle
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.machine import cluster_of, fit_to_machine, worker_settings
from trainer.prompts import PromptSet, load_prompts
from trainer.rendering import Renderer
from trainer.scoring import ScoreIds, choose_reward
from workers.families import plain_path_reason
from workers.loading import load_config, load_end_ids, load_tokenizer
from workers.placement.interface import PlacedReward
from workers.placement.layout import Cluster
from workers.settings import WorkerSettings

_KEYS_FOR_SEVERAL_WORKERS = (
    f"{ACTOR}.fsdp_config.fsdp_size",
    f"{ACTOR}.fsdp_config.reshard_after_forward",
    "actor_rollout_ref.nccl_timeout",
    "trainer.ray_wait_register_center_timeout",
    "ray_kwargs.ray_init",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
)


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: PreTrainedTokenizerBase
    training: PromptSet
    validation: PromptSet
    reward: Reward
    reward_models: dict[str, PlacedReward]
    # Filled when those models have started.
    reward_scorers: dict[str, ScoreIds]
    end_ids: frozenset[int]
    workers: WorkerSettings
    cluster: Cluster
    schedule: Schedule
    longest_prompt: int
    # Why the model cannot share the prompt, if it cannot.
    plain_path: str | None
    notes: list[str]


def make_plan(requested: Config) -> Plan:
    config = fit_to_machine(requested)
    data, model = config.data, config.actor_rollout_ref.model
    model_config = load_config(model.path, model.trust_remote_code)
    notes = model_checks.check_kind(model.path, model_config)
    if plain_path := plain_path_reason(model_config):
        notes += model_checks.keys_idle_on_the_plain_path(requested, config.actor_rollout_ref.rollout.name)
    tokenizer = load_tokenizer(model.path, model.trust_remote_code)
    if model.custom_chat_template:
        tokenizer.chat_template = model.custom_chat_template
    renderer = Renderer(tokenizer, data.apply_chat_template_kwargs)
    notes += [
        f"No effect, as the chat template does not read it: data.apply_chat_template_kwargs.{name}"
        for name in renderer.unread_variables()
    ]
    reward_scorers: dict[str, ScoreIds] = {}
    reward, reward_models = choose_reward(config, reward_scorers)
    lora = plan_lora(config)

    training, validation = _load_rows(config, renderer)
    prompts = training.prompts + validation.prompts
    reward.check(prompt.question for prompt in prompts)
    notes += model_checks.check_prompts(config, model_config, prompts)
    schedule = _schedule(config, len(training.prompts))
    if 0 < schedule.total_steps <= schedule.warmup_steps:
        notes.append(
            f"The warm-up of {schedule.warmup_steps} steps lasts the whole run, so the rate never reaches "
            f"{ACTOR}.optim.lr."
        )
    cluster, mini_batch = cluster_of(config), config.actor_rollout_ref.actor.ppo_mini_batch_size
    if schedule.total_steps and mini_batch < cluster.trainers.count:
        notes.append(
            f"{ACTOR}.ppo_mini_batch_size={mini_batch} leaves some of the {cluster.trainers.count} workers "
            f"idle, as a group stays on one worker. Set it to {cluster.trainers.count} or more."
        )
    if cluster.address is None:
        notes += changed_but_idle(requested, _KEYS_FOR_SEVERAL_WORKERS, "the one worker runs in this process")
    rollout = config.actor_rollout_ref.rollout
    if rollout.name == "vllm":
        engines.check_vllm_sampling(config)
    else:
        notes += engines.keys_idle_without_vllm(requested)
    tokens = max(len(prompt.token_ids) for prompt in prompts) + data.max_response_length
    engine = engines.engine_settings(config, ROLLOUT, rollout, cluster.trainers, model_config, tokens)
    if (size := config.actor_rollout_ref.actor.fsdp_config.fsdp_size) > cluster.trainers.count > 1:
        notes.append(f"{ACTOR}.fsdp_config.fsdp_size={size} is more than the workers, so it is -1.")
    longest = max((len(prompt.token_ids) for prompt in training.prompts), default=0)
    return Plan(
        config=config,
        tokenizer=tokenizer,
        training=training,
        validation=validation,
        reward=reward,
        reward_models=reward_models,
        reward_scorers=reward_scorers,
        end_ids=load_end_ids(model.path, model.trust_remote_code),
        workers=worker_settings(config, longest, engine, lora),
        cluster=cluster,
        schedule=schedule,
        longest_prompt=longest,
        plain_path=plain_path,
        notes=notes,
    )


def _load_rows(config: Config, renderer: Renderer) -> tuple[PromptSet, PromptSet]:
    """The training and the validation rows. A set that the run will not use is empty."""
    data, trains = config.data, not config.trainer.val_only
    train_files, val_files = data.train_files if trains else [], data.val_files if config.validates else []
    training = load_prompts(train_files, data.train_max_samples, data, config.data_seed, renderer)
    if trains:
        _check_enough_rows(config, training)
    validation = load_prompts(val_files, data.val_max_samples, data, config.data_seed, renderer)
    if val_files and not validation.prompts:
        raise UserError(
            f"data.val_files leaves nothing to validate on: {validation.describe()}. "
            "Give other rows, or raise data.max_prompt_length."
        )
    return training, validation


def _check_enough_rows(config: Config, training: PromptSet) -> None:
    kept, batch = len(training.prompts), config.data.train_batch_size
    if kept < batch:
        ways_out = [f"set data.train_batch_size to {kept} or less"] if kept else []
        if kept < training.rows_chosen:
            ways_out.append("raise data.max_prompt_length")
        raise UserError(
            f"Too few rows for one step of data.train_batch_size={batch} prompts: {training.describe()}. "
            f"{', or '.join(['Give more rows', *ways_out])}."
        )


def _schedule(config: Config, rows: int) -> Schedule:
    trainer, optim = config.trainer, config.actor_rollout_ref.actor.optim
    steps = trainer.total_training_steps or rows // config.data.train_batch_size * trainer.total_epochs
    if trainer.val_only:
        steps = 0
    warmup = optim.lr_warmup_steps or 0
    if warmup < 1:
        warmup = math.floor(optim.lr_warmup_steps_ratio * steps)
    return Schedule(optim.lr_scheduler_type, warmup, steps, optim.min_lr_ratio, optim.num_cycles)
