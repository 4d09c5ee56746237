"""Everything that can be known and checked before any weights load."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from reward.mix import Mix
from trainer import engines, model_checks
from trainer.adapters import plan_lora
from trainer.algorithm import Algorithm, choose_algorithm, doubts, schedule_of
from trainer.algorithms.schedules import Schedule
from trainer.buffer import Rules
from trainer.config.idle import changed_but_idle
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.machine import cluster_of, fit_to_machine
from trainer.prompts import PromptSet, Questions, load_prompts
from trainer.rendering import Renderer, load_renderer
from trainer.rewards import LocalModels, build_reward
from trainer.worker_settings import critic_model, worker_settings
from workers.families import plain_path_reason
from workers.loading import load_config, load_end_ids, load_tokenizer
from workers.placement.layout import Cluster
from workers.rollout.server import Server, ServerSettings
from workers.settings import EngineSettings, WorkerSettings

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
    end_ids: frozenset[int]
    training: PromptSet
    validation: PromptSet
    reward: Mix
    reward_models: LocalModels
    algorithm: Algorithm
    buffer: Rules
    workers: WorkerSettings
    cluster: Cluster
    server: Server | None
    schedule: Schedule
    longest_prompt: int
    # Why the model cannot share the prompt, if it cannot.
    plain_path: str | None
    notes: list[str]


def make_plan(requested: Config, stack: ExitStack) -> Plan:
    """`stack` ends the reward's processes, and the connections to servers."""
    config = fit_to_machine(requested)
    data, model, rollout = config.data, config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    model_config = load_config(model.path, model.trust_remote_code)
    notes = model_checks.check_kind(model.path, model_config)
    if plain_path := plain_path_reason(model_config):
        notes += model_checks.keys_idle_on_the_plain_path(requested, rollout.name)
    tokenizer = load_tokenizer(model.path, model.trust_remote_code)
    renderer = load_renderer(config, model_config, tokenizer)
    notes += [
        f"No effect, as the chat template does not read it: data.apply_chat_template_kwargs.{name}"
        for name in renderer.unread_variables()
    ]
    algorithm, lora = choose_algorithm(config), plan_lora(config)
    if has_critic := algorithm.has_critic and not config.trainer.val_only:
        model_checks.check_critic(*critic_model(config), tokenizer)
    reward, reward_models = build_reward(config, stack)

    rules = _buffer_rules(config)
    training, validation = _load_rows(config, renderer, rules)
    prompts = training.prompts.extremes + validation.prompts.extremes
    notes += [*training.notes, *validation.notes]
    notes += reward.check(Questions(training.prompts, validation.prompts))
    notes += model_checks.check_prompts(config, model_config, prompts)
    images, idle = model_checks.image_settings(config, model_config, (training, validation), has_critic)
    notes += idle
    cluster, schedule = cluster_of(config), _schedule(config, len(training.prompts))
    if schedule.total_steps:
        notes += doubts(config, algorithm, schedule.total_steps)
        notes += _doubts_about_workers(config, cluster)
    if cluster.address is None:
        notes += changed_but_idle(requested, _KEYS_FOR_SEVERAL_WORKERS, "the one worker runs in this process")
    if rollout.name != "vllm":
        notes += engines.keys_idle_without_vllm(requested)

    longest_sequence = max(len(prompt.token_ids) for prompt in prompts) + data.max_response_length
    engine, server = _sampler(config, cluster, model_config, longest_sequence)
    longest = max((len(prompt.token_ids) for prompt in training.prompts.extremes), default=0)
    end_ids = load_end_ids(model.path, model_config, tokenizer)
    return Plan(
        config=config,
        tokenizer=tokenizer,
        end_ids=end_ids,
        training=training,
        validation=validation,
        reward=reward,
        reward_models=reward_models,
        algorithm=algorithm,
        buffer=rules,
        server=server and stack.enter_context(closing(server)),
        workers=worker_settings(config, longest, engine, lora, end_ids, has_critic, images),
        cluster=cluster,
        schedule=schedule,
        longest_prompt=longest,
        plain_path=plain_path,
        notes=notes,
    )


def _sampler(
    config: Config, cluster: Cluster, model: PretrainedConfig, longest: int
) -> tuple[EngineSettings, Server | None]:
    workers, rollout = config.actor_rollout_ref, config.actor_rollout_ref.rollout
    if rollout.name == "vllm":
        engines.check_vllm_sampling(config)
    devices = None if rollout.server_url else cluster.samplers or cluster.trainers
    engine = engines.engine_settings(config, ROLLOUT, rollout, devices, model, longest)
    if not rollout.server_url:
        return engine, None
    return engine, Server(
        ServerSettings(rollout.server_url, rollout.max_num_seqs, longest, workers.nccl_timeout)
    )


def _buffer_rules(config: Config) -> Rules:
    data, rollout = config.data, config.actor_rollout_ref.rollout
    round_size = (
        (data.gen_batch_size or data.train_batch_size) if config.algorithm.filter_groups.enable else None
    )
    return Rules(
        data.train_batch_size,
        round_size,
        rollout.oversample_ratio,
        rollout.partial_rollout,
        rollout.max_staleness,
    )


def _doubts_about_workers(config: Config, cluster: Cluster) -> Iterator[str]:
    actor, workers = config.actor_rollout_ref.actor, cluster.trainers.count
    if actor.ppo_mini_batch_size < workers:
        yield (
            f"{ACTOR}.ppo_mini_batch_size={actor.ppo_mini_batch_size} leaves some of the {workers} workers "
            f"idle, as a group stays on one worker. Set it to {workers} or more."
        )
    if actor.fsdp_config.fsdp_size > workers > 1:
        yield (
            f"{ACTOR}.fsdp_config.fsdp_size is more than the {workers} workers, so all hold one copy "
            "together."
        )


def _load_rows(config: Config, renderer: Renderer, rules: Rules) -> tuple[PromptSet, PromptSet]:
    """The training and the validation rows. A set that the run will not use is empty."""
    data, trains = config.data, not config.trainer.val_only
    train_files, val_files = data.train_files if trains else [], data.val_files if config.validates else []
    training = load_prompts(train_files, data.train_max_samples, data, config.data_seed, renderer)
    if trains:
        _check_enough_rows(config, training, rules)
    validation = load_prompts(val_files, data.val_max_samples, data, config.data_seed, renderer)
    if val_files and not validation.prompts:
        raise UserError(
            f"data.val_files leaves nothing to validate on: {validation.describe()}. "
            "Give other rows, or raise data.max_prompt_length."
        )
    return training, validation


def _check_enough_rows(config: Config, training: PromptSet, rules: Rules) -> None:
    kept, batch = len(training.prompts), config.data.train_batch_size
    if kept < batch:
        ways_out = [f"set data.train_batch_size to {kept} or less"] if kept else []
        if kept < training.rows_chosen:
            ways_out.append("raise data.max_prompt_length")
        raise UserError(
            f"Too few rows for one step of data.train_batch_size={batch} prompts: {training.describe()}. "
            f"{', or '.join(['Give more rows', *ways_out])}."
        )
    if kept < (started := rules.started_for(rules.round_size or batch)):
        raise UserError(
            f"Too few rows for one round of {started} prompts: {training.describe()}. Give more rows, or "
            f"lower data.gen_batch_size or {ROLLOUT}.oversample_ratio."
        )


def _schedule(config: Config, rows: int) -> Schedule:
    trainer = config.trainer
    steps = trainer.total_training_steps or rows // config.data.train_batch_size * trainer.total_epochs
    return schedule_of(config.actor_rollout_ref.actor.optim, 0 if trainer.val_only else steps)
