"""Read the settings of the training step and of its rollouts from a config."""

from dataclasses import replace

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.schema import Config
from trainer.data.prompts import PromptSet
from trainer.loop.settings import LoopSettings, UpdateSettings, ValidationSettings
from trainer.rollout.buffer import BufferSettings
from trainer.rollout.collector import CollectorSettings
from trainer.rollout.continuous import ContinuousSettings
from trainer.rollout.scheduler import SchedulerSettings
from trainer.setup.algorithm import schedule_of
from trainer.setup.machine import from_anywhere
from trainer.setup.teachers import teacher_choice
from workers.interfaces import Role
from workers.requests import SamplingParams
from workers.rollout.stop_strings import StopStrings


def loop_settings(config: Config, total_steps: int, has_critic: bool) -> LoopSettings:
    trainer, actor, critic = config.trainer, config.actor_rollout_ref.actor, config.critic
    updates: dict[Role, UpdateSettings] = {
        "actor": UpdateSettings(
            ACTOR,
            actor.ppo_mini_batch_size,
            actor.ppo_epochs,
            actor.shuffle,
            actor.optim.lr,
            schedule_of(actor.optim, total_steps),
            actor.loss_agg_mode,
            first_step=max(trainer.critic_warmup, 1) if has_critic else 1,
        )
    }
    if has_critic:
        updates["critic"] = UpdateSettings(
            "critic",
            critic.ppo_mini_batch_size or actor.ppo_mini_batch_size,
            critic.ppo_epochs or actor.ppo_epochs,
            actor.shuffle,
            critic.optim.lr,
            schedule_of(critic.optim, total_steps),
            critic.loss_agg_mode or actor.loss_agg_mode,
            value_clip=critic.cliprange_value,
        )
    filtering = config.algorithm.filter_groups
    collector = CollectorSettings(
        buffer_settings(config),
        training_sampling(config),
        trainer.seed,
        filtering.max_num_gen_batches,
        max_epochs=trainer.total_epochs if filtering.enable and not trainer.total_training_steps else None,
    )
    return LoopSettings(
        trainer.seed,
        total_steps,
        collector,
        updates,
        validation_settings(config),
        config.data.max_prompt_length,
        config.prefetches,
        # A run that saves may be given more steps later, and then goes on as an unbroken one would.
        prefetches_after_last_step=trainer.saves_checkpoints,
        teachers=teacher_choice(config),
    )


def buffer_settings(config: Config) -> BufferSettings:
    data, rollout = config.data, config.actor_rollout_ref.rollout
    return BufferSettings(
        data.train_batch_size,
        (data.gen_batch_size or data.train_batch_size) if config.algorithm.filter_groups.enable else None,
        0.0 if config.is_continuous else rollout.oversample_ratio,
        rollout.partial_rollout or config.is_continuous,
        rollout.max_staleness,
    )


def scheduler_settings(config: Config) -> SchedulerSettings:
    timeout = config.actor_rollout_ref.rollout.timeout
    has_model = any(source.reward_model.enable for source in config.reward.by_section.values())
    return SchedulerSettings(
        timeout, config.overlaps_scoring, config.prefetches, config.scores_on_training_devices, has_model
    )


def continuous_settings(config: Config, total_steps: int) -> ContinuousSettings:
    rollout, engines = config.actor_rollout_ref.rollout, 1
    if config.has_rollout_pool:
        devices_per_engine = rollout.tensor_model_parallel_size if rollout.name == "vllm" else 1
        engines = rollout.nnodes * (rollout.n_gpus_per_node or 0) // devices_per_engine
    return ContinuousSettings(
        engines * rollout.max_num_seqs, total_steps, rollout.timeout, config.overlaps_scoring
    )


def validation_settings(config: Config) -> ValidationSettings:
    return ValidationSettings(
        validation_sampling(config), config.trainer.seed, config.reward.on_failure == "skip"
    )


def stop_strings(config: Config) -> StopStrings:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    return StopStrings(tuple(rollout.stop), from_anywhere(model.path), model.trust_remote_code)


def training_sampling(config: Config) -> SamplingParams:
    rollout = config.actor_rollout_ref.rollout
    return SamplingParams(
        rollout.n,
        config.data.max_response_length,
        rollout.temperature,
        rollout.top_p,
        rollout.top_k,
        rollout.ignore_eos,
        min_p=rollout.min_p,
        stop_token_ids=tuple(rollout.stop_token_ids),
        stop=stop_strings(config) if rollout.stop else None,
    )


def validation_sampling(config: Config) -> SamplingParams:
    """Take the sampling parameters from `val_kwargs`. Responses end as in training."""
    validation = config.actor_rollout_ref.rollout.val_kwargs
    return replace(
        training_sampling(config),
        n=validation.n,
        temperature=validation.temperature if validation.do_sample else 0.0,
        top_p=validation.top_p,
        top_k=validation.top_k,
        min_p=validation.min_p,
    )


def require_enough_rows(training: PromptSet, buffer: BufferSettings) -> None:
    batch, kept = buffer.batch_size, training.kept
    if kept < batch:
        remedies = [f"set data.train_batch_size to {kept} or less"] if kept else []
        if training.dropped:
            remedies.append("raise data.max_prompt_length")
        raise UserError(
            f"Too few rows for one step of data.train_batch_size={batch} prompts: {training.describe()}. "
            f"{', or '.join(['Give more rows', *remedies])}."
        )
    if kept < (started := buffer.started_for(buffer.round_size or batch)):
        raise UserError(
            f"Too few rows for one round of {started} prompts: {training.describe()}. Give more rows, or "
            f"lower data.gen_batch_size or {ROLLOUT}.oversample_ratio."
        )
