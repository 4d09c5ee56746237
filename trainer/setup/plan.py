"""Everything that can be known and checked before any weights load."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from reward.mix import Mix
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.schedules import Schedule
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.data.end_tokens import find_end_ids
from trainer.data.prompts import DataRows, PromptSet, load_prompts
from trainer.data.rendering import Renderer, load_renderer
from trainer.data.rows import truth_readers
from trainer.rollout.buffer import BufferSettings
from trainer.setup import engines, model_checks
from trainer.setup.adapters import plan_lora
from trainer.setup.algorithm import algorithm_warnings, choose_algorithm, schedule_of
from trainer.setup.loop_settings import buffer_settings
from trainer.setup.machine import cluster_of, decide_autos, memory_warnings, require_gpus, torch_dtype
from trainer.setup.rewards import LocalModels, build_reward
from trainer.setup.steps import Steps, step
from trainer.setup.worker_settings import critic_model, worker_settings
from workers.model.families import reads_images, unpacked_reason_for
from workers.model.files.loading import SavedModel, load_config, load_tokenizer
from workers.model.layers.rotary_scaling import switching_length, uses_longrope
from workers.placement.layout import Cluster
from workers.rollout.server import Server, ServerSettings
from workers.settings import EngineSettings, ImageSettings, Lora, WorkerSettings

_KEYS_FOR_SEVERAL_WORKERS = (
    f"{ACTOR}.fsdp_config.fsdp_size",
    f"{ACTOR}.fsdp_config.reshard_after_forward",
    "actor_rollout_ref.nccl_timeout",
    "trainer.ray_wait_register_center_timeout",
    "ray_kwargs.ray_init",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
)
_KEYS_FOR_IMAGES = (f"{MODEL}.freeze_vision_tower", "data.mm_processor_kwargs")


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: PreTrainedTokenizerBase
    end_ids: frozenset[int]
    training: PromptSet
    # How many are kept. `trainer.check` may hold only a sample of them.
    training_rows: int
    validation: PromptSet
    reward: Mix
    reward_models: LocalModels
    algorithm: Algorithm
    buffer: BufferSettings
    workers: WorkerSettings
    cluster: Cluster
    server: Server | None
    schedule: Schedule
    longest_prompt: int
    # Why the model cannot share the prompt, if it cannot.
    unpacked_reason: str | None
    notes: list[str]


def make_plan(requested: Config, stack: ExitStack) -> Plan:
    """`stack` ends the reward's processes, and the connections to servers."""
    planner = Planner(requested, stack)
    for name in planner.step_names():
        getattr(planner, name)
    return planner.plan


class Planner(Steps):
    """A run takes these steps in order, and stops at the first that fails. `trainer.check` goes on."""

    def __init__(self, requested: Config, stack: ExitStack) -> None:
        super().__init__()
        self.requested, self.stack = requested, stack
        self.notes: list[str] = []

    @step
    def config(self) -> Config:
        return decide_autos(self.requested)

    @step
    def machine_check(self) -> None:
        require_gpus(self.requested, self.config)
        engines.require_vllm(self.config)
        self.notes += memory_warnings(self.requested, self.config)

    @step
    def model_config(self) -> PretrainedConfig:
        model = self.config.actor_rollout_ref.model
        found = load_config(model.path, model.trust_remote_code)
        self.notes += model_checks.check_kind(model.path, found)
        return found

    @step
    def saved_model(self) -> SavedModel:
        model, _ = self.config.actor_rollout_ref.model, self.model_config
        return SavedModel(model.path, model.trust_remote_code)

    @step
    def weights_check(self) -> None:
        self.notes += model_checks.check_policy(self.config, self.saved_model)

    @step
    def unpacked_reason(self) -> str | None:
        if reason := unpacked_reason_for(self.model_config):
            engine = self.config.actor_rollout_ref.rollout.name
            self.notes += model_checks.keys_unused_when_unpacked(self.requested, engine)
        return reason

    @step
    def tokenizer(self) -> PreTrainedTokenizerBase:
        model = self.config.actor_rollout_ref.model
        return load_tokenizer(model.path, model.trust_remote_code)

    @step
    def renderer(self) -> Renderer:
        renderer = load_renderer(self.config, self.tokenizer)
        self.notes += [
            f"No effect, as the chat template does not read it: data.apply_chat_template_kwargs.{name}"
            for name in renderer.unread_variables()
        ]
        return renderer

    @step
    def algorithm(self) -> Algorithm:
        return choose_algorithm(self.config)

    @step
    def lora(self) -> Lora | None:
        return plan_lora(self.config)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.has_critic and not self.config.trainer.val_only

    @step
    def critic_check(self) -> None:
        if self.has_critic and self.config.critic.model.path:
            path, trusted = critic_model(self.config)
            self.notes += model_checks.check_critic(path, trusted, self.saved_model.config, self.tokenizer)

    @step
    def rewards(self) -> tuple[Mix, LocalModels]:
        return build_reward(self.config, self.stack)

    @step
    def reward_models_check(self) -> None:
        for placed in self.rewards[1].placed.values():
            self.notes += model_checks.check_reward_model(placed.settings)

    @property
    def buffer(self) -> BufferSettings:
        return buffer_settings(self.config)

    @step
    def training(self) -> PromptSet:
        """A set that the run will not use is empty."""
        data = self.config.data
        return self.load_rows(
            [] if self.config.trainer.val_only else data.train_files, data.train_max_samples
        )

    @step
    def training_rows(self) -> int:
        return len(self.training.prompts)

    @step
    def training_check(self) -> None:
        if not self.config.trainer.val_only:
            _check_enough_rows(self.config, self.training, self.training_rows)

    @step
    def validation(self) -> PromptSet:
        data = self.config.data
        return self.load_rows(data.val_files if self.config.validates else [], data.val_max_samples)

    @step
    def validation_check(self) -> None:
        if self.config.validates and not self.validation.prompts:
            raise UserError(
                f"data.val_files leaves nothing to validate on: {self.validation.describe()}. "
                "Give other rows, or raise data.max_prompt_length."
            )

    def load_rows(self, files: Sequence[str], max_samples: int) -> PromptSet:
        config, readers = self.config, truth_readers(self.config)
        rows = load_prompts(files, max_samples, config.data, config.data_seed, self.renderer, readers)
        self.notes += [note for note in rows.notes if note not in self.notes]
        return rows

    @step
    def reward_check(self) -> None:
        reward, _ = self.rewards
        self.notes += reward.check(DataRows(self.training.prompts, self.validation.prompts))

    @step
    def prompt_check(self) -> None:
        if prompts := self.training.prompts.extremes + self.validation.prompts.extremes:
            self.notes += model_checks.check_prompts(self.config, self.saved_model.config, prompts)
        model_checks.check_end_token(self.saved_model.path, self.saved_model.config, self.tokenizer)

    @step
    def most_images(self) -> int:
        """In one prompt."""
        return max(rows.prompts.most_images for rows in (self.training, self.validation))

    @step
    def images(self) -> ImageSettings | None:
        if not reads_images(self.model_config):
            self.notes += changed_but_unused(self.requested, _KEYS_FOR_IMAGES, "the model reads only text")
            return None
        assert self.renderer.images is not None
        options = self.renderer.images.options
        return model_checks.image_settings(
            self.config, self.model_config, options, self.most_images, self.has_critic
        )

    @step
    def longest_prompts(self) -> tuple[int, int]:
        """In the training rows, and in all."""
        training, validation = (
            max((len(prompt.token_ids) for prompt in rows.prompts.extremes), default=0)
            for rows in (self.training, self.validation)
        )
        return training, max(training, validation)

    @step
    def schedule(self) -> Schedule:
        config = self.config
        schedule = _schedule(config, self.training_rows)
        if schedule.total_steps:
            self.notes += algorithm_warnings(config, self.algorithm, schedule.total_steps)
            self.notes += _worker_warnings(config, cluster_of(config))
            if not (config.trainer.saves_checkpoints or config.trainer.save_final_model):
                self.notes.append(
                    "This run saves no weights, as trainer.save_final_model, trainer.save_interval_minutes "
                    "and trainer.save_freq are all off."
                )
        return schedule

    @step
    def cluster(self) -> Cluster:
        cluster = cluster_of(self.config)
        if cluster.address is None:
            reason = "the one worker runs in this process"
            self.notes += changed_but_unused(self.requested, _KEYS_FOR_SEVERAL_WORKERS, reason)
        if self.config.actor_rollout_ref.rollout.name != "vllm":
            self.notes += engines.keys_unused_without_vllm(self.requested)
        return cluster

    @step
    def sampling_check(self) -> None:
        if self.config.actor_rollout_ref.rollout.name == "vllm":
            engines.check_vllm_sampling(self.config)

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompts[1] + self.config.data.max_response_length

    @step
    def positions_check(self) -> None:
        policy = self.config.actor_rollout_ref.model
        models = [(policy.path, policy.trust_remote_code)]
        models += [critic_model(self.config)] if self.has_critic and self.config.critic.model.path else []
        for path, trusted in models:
            self.notes += model_checks.check_positions(path, trusted, self.longest_sequence)

    @step
    def engine(self) -> EngineSettings:
        rollout = self.config.actor_rollout_ref.rollout
        devices = None if rollout.server_url else self.cluster.samplers or self.cluster.trainers
        return engines.engine_settings(
            self.config, ROLLOUT, rollout, devices, self.model_config, self.longest_sequence
        )

    @step
    def server(self) -> Server | None:
        workers, rollout = self.config.actor_rollout_ref, self.config.actor_rollout_ref.rollout
        if not rollout.server_url:
            return None
        settings = ServerSettings(
            rollout.server_url,
            rollout.max_num_seqs,
            self.longest_sequence,
            torch_dtype(rollout.dtype),
            workers.nccl_timeout,
            self.config.trainer.worker_timeout,
            rollout.max_server_outage,
            switching_length(self.model_config) if uses_longrope(self.model_config) else None,
        )
        return self.stack.enter_context(closing(Server(settings, warn_of_wait)))

    @step
    def end_ids(self) -> frozenset[int]:
        # It leaves the run's chat template in the tokenizer.
        _ = self.renderer
        return find_end_ids(self.config, self.saved_model.config, self.tokenizer)

    @step
    def workers(self) -> WorkerSettings:
        return worker_settings(
            self.config,
            self.longest_prompts[0],
            self.engine,
            self.lora,
            self.end_ids,
            self.has_critic,
            self.images,
        )

    @step
    def plan(self) -> Plan:
        reward, reward_models = self.rewards
        return Plan(
            config=self.config,
            tokenizer=self.tokenizer,
            end_ids=self.end_ids,
            training=self.training,
            training_rows=self.training_rows,
            validation=self.validation,
            reward=reward,
            reward_models=reward_models,
            algorithm=self.algorithm,
            buffer=self.buffer,
            server=self.server,
            workers=self.workers,
            cluster=self.cluster,
            schedule=self.schedule,
            longest_prompt=self.longest_prompts[0],
            unpacked_reason=self.unpacked_reason,
            notes=self.notes,
        )


def _worker_warnings(config: Config, cluster: Cluster) -> Iterator[str]:
    actor, workers = config.actor_rollout_ref.actor, cluster.trainers.count
    if actor.ppo_mini_batch_size < (places := workers // actor.fsdp_config.ulysses_sequence_parallel_size):
        yield (
            f"{ACTOR}.ppo_mini_batch_size={actor.ppo_mini_batch_size} leaves some of the {workers} workers "
            f"idle, as a group is not split among them. Set it to {places} or more."
        )
    if actor.fsdp_config.fsdp_size > workers > 1:
        yield (
            f"{ACTOR}.fsdp_config.fsdp_size is more than the {workers} workers, so all hold one copy "
            "together."
        )


def _check_enough_rows(config: Config, training: PromptSet, kept: int) -> None:
    batch, rules = config.data.train_batch_size, buffer_settings(config)
    if kept < batch:
        remedies = [f"set data.train_batch_size to {kept} or less"] if kept else []
        if kept < training.rows_chosen:
            remedies.append("raise data.max_prompt_length")
        raise UserError(
            f"Too few rows for one step of data.train_batch_size={batch} prompts: {training.describe()}. "
            f"{', or '.join(['Give more rows', *remedies])}."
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
