"""Turn a config into a `Plan`: everything that can be known and checked before any weights load."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from typing import Self

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from reward.mix import Mix
from reward.rules.registry import default_rule
from reward.rules.source import RuleSource
from reward.terms import Term
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.schedules import Schedule
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, Flat
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.data.diagnostics import AlreadyReported, Diagnostics
from trainer.data.end_tokens import turn_ends
from trainer.data.holding_out import hold_out
from trainer.data.prompts import DataRows, PromptSet, load_prompts, tokenise_prompts
from trainer.data.rendering import Renderer, load_renderer
from trainer.episodes.chat_format import ChatFormat
from trainer.rollout.buffer import BufferSettings
from trainer.rollout.episodes.running import EpisodeSettings
from trainer.setup import engines, model_checks, teachers
from trainer.setup.adapters import plan_lora
from trainer.setup.algorithm import algorithm_warnings, choose_algorithm, schedule_of
from trainer.setup.episodes.agents import Agents
from trainer.setup.episodes.tools import check_tool_keys
from trainer.setup.loop_settings import buffer_settings, require_enough_rows
from trainer.setup.machine import cluster_of, decide_autos, memory_warnings, require_gpus, torch_dtype
from trainer.setup.memory.layout import Layout, choose_layout
from trainer.setup.memory.workload import Workloads
from trainer.setup.rewards import LocalModels, build_term, check_local_model, mix_of, truth_readers
from trainer.setup.steps import Steps, step
from trainer.setup.worker_settings import critic_model, worker_settings, worker_warnings
from workers.model.families import always_reads_images, reads_images
from workers.model.files.loading import SavedModel, load_config, load_end_ids, load_tokenizer
from workers.model.files.overrides import Overrides
from workers.model.layers.rotary_scaling import switching_length, uses_longrope
from workers.model.sharing import Anatomy, anatomy_of
from workers.placement.layout import Cluster
from workers.rollout.server import Server, ServerSettings
from workers.settings import EngineSettings, ImageSettings, Lora, WorkerSettings

_KEYS_FOR_SEVERAL_WORKERS = (
    f"{ACTOR}.fsdp_config.fsdp_size",
    f"{ACTOR}.fsdp_config.defer_gradient_reduce",
    f"{ACTOR}.fsdp_config.reshard_after_forward",
    "actor_rollout_ref.nccl_timeout",
    "trainer.ray_wait_register_center_timeout",
    "trainer.max_restarts",
    "ray_kwargs.ray_init",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
)
_KEYS_FOR_IMAGES = (f"{MODEL}.freeze_vision_tower", "data.mm_processor_kwargs")


@dataclass(frozen=True)
class Plan:
    """A checked run, ready to start its workers. Each field is the `Planner`'s attribute of that name."""

    config: Config
    tokenizer: PreTrainedTokenizerBase
    end_ids: frozenset[int]
    training: PromptSet
    validation: PromptSet
    reward: Mix
    reward_models: LocalModels
    # None if every row is a single turn.
    episodes: EpisodeSettings | None
    algorithm: Algorithm
    buffer: BufferSettings
    workers: WorkerSettings
    # What start-up chose about sharding, and why.
    layout_notes: list[str]
    cluster: Cluster
    server: Server | None
    schedule: Schedule
    # In the training rows.
    longest_prompt: int
    anatomy: Anatomy
    # Why the model cannot share the prompt, if it cannot.
    unpacked_reason: str | None
    warnings: list[str]


def make_plan(requested: Config, stack: ExitStack) -> Plan:
    """Plan a run, and raise at the first error. `stack` ends the reward's processes and connections."""
    planner = Planner(requested, stack, Diagnostics())
    planner.warn(memory_warnings(requested, planner.config))
    planner.take_all_steps()
    plan = planner.plan
    if steps := plan.schedule.total_steps:
        plan.reward.set_run_length(
            steps, len(plan.training.prompts) // plan.config.data.train_batch_size or 1
        )
    return plan


def _has_rule(data_source: str) -> bool:
    return default_rule(data_source) is not None


class Planner(Steps):
    """Start-up, as steps that each compute one value or make one check, in the order in which they stand.

    A step uses another by reading it as an attribute. So when `cohort check` goes on past an error, only
    the steps that need the failed one are lost. The check also passes a `row_limit`, to tokenise only a
    sample, and `runs_here=False`, since a login node need not have the run's GPUs.
    """

    def __init__(
        self,
        requested: Config,
        stack: ExitStack,
        diagnostics: Diagnostics,
        *,
        row_limit: int | None = None,
        runs_here: bool = True,
    ) -> None:
        super().__init__(diagnostics)
        self.requested, self.stack = requested, stack
        self._row_limit, self.runs_here = row_limit, runs_here
        self.workloads = Workloads()

    def varied(self, values: Flat) -> Self:
        """Return a planner for the same rows and model under other settings of the workers."""
        stale = {"cluster", "engine", "layout", "workers"} | {"lora" for key in values if ".lora_" in key}
        other = copy.copy(self)
        other.outcomes = {name: outcome for name, outcome in self.outcomes.items() if name not in stale}
        other.outcomes["config"], other.warnings = self.config.replace(values), []
        return other

    # The machine and the models.

    @step
    def config(self) -> Config:
        """The requested config, with every `auto` decided for this machine."""
        return decide_autos(self.requested)

    @step
    def has_devices(self) -> bool:
        """Whether this machine has the GPUs that the run asks of it. If the run is to start here, it must."""
        try:
            require_gpus(self.requested, self.config)
        except UserError:
            if self.runs_here:
                raise
            return False
        engines.require_vllm(self.config)
        return True

    @step
    def model_config(self) -> PretrainedConfig:
        """The policy's config.json, if that kind of model can be trained."""
        model = self.config.actor_rollout_ref.model
        model_config = load_config(model.path, model.trust_remote_code, model.override_config)
        model_checks.check_kind(model.path, model_config)
        return model_config

    @step
    def saved_model(self) -> SavedModel:
        """The headers of the policy's weight files. They are read only for a model of a trainable kind."""
        model, _ = self.config.actor_rollout_ref.model, self.model_config
        return SavedModel(model.path, model.trust_remote_code, overrides=model.override_config)

    @step
    def weights_check(self) -> None:
        self.warn(model_checks.check_policy(self.config, self.saved_model))

    @step
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.model_config)

    @step
    def unpacked_reason(self) -> str | None:
        """Why the model must run one sequence at a time, or None if a group can share its prompt."""
        if reason := self.anatomy.unpacked_reason:
            engine = self.config.actor_rollout_ref.rollout.name
            self.warn(model_checks.keys_unused_when_unpacked(self.requested, engine))
        return reason

    @step
    def tokenizer(self) -> PreTrainedTokenizerBase:
        model = self.config.actor_rollout_ref.model
        return load_tokenizer(model.path, model.trust_remote_code)

    @step
    def renderer(self) -> Renderer:
        model, tokenizer = self.config.actor_rollout_ref.model, self.tokenizer
        renderer = load_renderer(model, self.config.data, tokenizer, self._has_tower)
        self.warn(
            f"No effect, as the chat template does not read it: data.apply_chat_template_kwargs.{name}"
            for name in renderer.unread_variables()
        )
        return renderer

    @step
    def algorithm(self) -> Algorithm:
        return choose_algorithm(self.config)

    @step
    def lora(self) -> Lora | None:
        return plan_lora(self.config, self._trains_tower)

    @property
    def _has_tower(self) -> bool:
        return self._reads_images_in("training_rows", "validation_rows")

    @property
    def _trains_tower(self) -> bool:
        is_frozen = self.config.actor_rollout_ref.model.freeze_vision_tower
        return not is_frozen and self._reads_images_in("training_rows")

    def _reads_images_in(self, *steps: str) -> bool:
        """Whether the policy uses its vision tower for the rows that those steps load."""
        model = self.config.actor_rollout_ref.model
        model_config = load_config(model.path, model.trust_remote_code)
        if always_reads_images(model_config):
            return True
        sets = filter(None, map(self.optional, steps))
        return reads_images(model_config) and any(loaded.prompts.rows.images for loaded in sets)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.has_critic and not self.config.trainer.val_only

    @step
    def critic_check(self) -> None:
        if self.has_critic and self._critic_differs:
            path, trusted, overrides = critic_model(self.config)
            policy = self.saved_model.config
            self.warn(model_checks.check_critic(path, trusted, policy, self.tokenizer, overrides))

    @property
    def _critic_differs(self) -> bool:
        """Whether the critic is another model than the policy, and so needs checks of its own."""
        critic, policy = self.config.critic.model, self.config.actor_rollout_ref.model
        return bool(critic.path) or critic.override_config != policy.override_config

    @step
    def checked_teachers(self) -> list[teachers.CheckedTeacher]:
        return [
            teachers.check_teacher(self.config, section, self.saved_model.config, self.tokenizer)
            for section in self.config.distillation.teachers
        ]

    # The reward.

    @step
    def reward_models(self) -> LocalModels:
        """The reward models that run on the workers. `reward_terms` fills it."""
        return LocalModels()

    @step
    def reward_terms(self) -> dict[str, Term]:
        """The reward's sources that could be built, by their config section."""
        terms = {}
        for section in self.config.reward.by_section:
            with self.diagnostics.catching():
                terms[section] = build_term(self.config, section, self.reward_models, self.stack)
        is_default = "reward" in terms and isinstance(terms["reward"].source, RuleSource)
        # The built-in filter would drop every row that has no score.
        filtering = self.config.algorithm.filter_groups
        needs_scores = self.config.reward.rule or (filtering.enable and not filtering.path)
        if self.config.distillation.replaces_rewards and is_default and not needs_scores:
            # Nothing trains on it, but where a row has a rule, its score is worth knowing.
            terms["reward"] = replace(terms["reward"], knows=_has_rule)
        return terms

    @step
    def reward(self) -> Mix:
        if len(self.reward_terms) < len(self.config.reward.by_section):
            raise AlreadyReported("A source of the reward cannot be built.")
        return mix_of(self.config, list(self.reward_terms.values()))

    @step
    def reward_models_check(self) -> None:
        for placed in self.reward_models.placed.values():
            self.warn(check_local_model(placed.settings))

    # The prompts. Rows are read in a step of their own, so that a check has them even without a tokenizer.

    @step
    def agents(self) -> Agents:
        agents = Agents(self.config)
        agents.offer_tasks(self.stack)
        return agents

    @step
    def split_rows(self) -> tuple[PromptSet, PromptSet] | None:
        """The two sides of the training files, if a share of them is held out."""
        data = self.config.data
        whole = self._load(data.train_files, -1) if data.val_fraction else None
        return hold_out(whole.prompts.rows, data, self.config.data_seed) if whole else None

    @step
    def training_rows(self) -> PromptSet:
        """The training prompts without tokens. A set that the run will not use is empty."""
        data = self.config.data
        if self.config.trainer.val_only:
            return self._load([], -1)
        return self.split_rows[0] if self.split_rows else self._load(data.train_files, data.train_max_samples)

    @step
    def training(self) -> PromptSet:
        return self._tokenise(self.training_rows)

    @step
    def training_check(self) -> None:
        if not self.config.trainer.val_only:
            require_enough_rows(self.training, self.buffer)

    @step
    def validation_rows(self) -> PromptSet:
        data = self.config.data
        if not self.config.validates:
            return self._load([], -1)
        if self.split_rows:
            return self.split_rows[1]
        return self._load(data.val_files, data.val_max_samples, for_validation=True)

    @step
    def validation(self) -> PromptSet:
        return self._tokenise(self.validation_rows)

    @step
    def validation_check(self) -> None:
        if self.config.validates and not self.validation.prompts:
            key = "val_fraction" if self.config.data.val_fraction else "val_files"
            raise UserError(
                f"data.{key} leaves nothing to validate on: {self.validation.describe()}. "
                "Give other rows, or raise data.max_prompt_length."
            )

    def _load(self, files: Sequence[str], max_samples: int, for_validation: bool = False) -> PromptSet:
        config, terms = self.config, self.reward_terms.values()
        choice = teachers.teacher_choice(config)
        reads = (
            _has_rule if any(term.knows for term in terms) else truth_readers(config, terms),
            any(term.source.reads_columns for term in terms) or bool(choice and choice.reads_columns),
        )
        return load_prompts(
            files,
            max_samples,
            config.data,
            config.data_seed,
            self.diagnostics,
            *reads,
            for_validation,
            self.agents,
        )

    def _tokenise(self, loaded: PromptSet) -> PromptSet:
        prompts = tokenise_prompts(loaded, self.config.data, self.renderer, self.diagnostics, self._row_limit)
        self.warn(prompts.warnings)
        return prompts

    @step
    def reward_check(self) -> None:
        """Check that the reward can score every row. `cohort check` does this itself, under a time limit."""
        if not self._row_limit:
            rows = DataRows(self.training.prompts, self.validation.prompts)
            self.warn(self.reward.check(self.agents.for_reward(rows)))

    @step
    def prompt_check(self) -> None:
        """Check that the model has every token and position that the prompts need."""
        if prompts := self.training.prompts.extremes + self.validation.prompts.extremes:
            self.warn(model_checks.check_prompts(self.config, self.saved_model.config, prompts))
        model_checks.check_end_token(self.saved_model.path, self.saved_model.config, self.tokenizer)

    @step
    def images(self) -> ImageSettings | None:
        """How the workers process images, or None for a model that reads only text."""
        if not self._has_tower:
            reason = "no row has an image" if reads_images(self.model_config) else "the model reads only text"
            self.warn(changed_but_unused(self.requested, _KEYS_FOR_IMAGES, reason))
            return None
        assert self.renderer.images is not None
        sets = filter(None, map(self.optional, ("training", "validation")))
        most = max((rows.prompts.most_images for rows in sets), default=0)
        options = self.renderer.images.options
        return model_checks.image_settings(
            self.config, self.model_config, options, most, self.has_critic, self._trains_tower
        )

    @step
    def longest_prompt(self) -> int:
        """In the training rows."""
        return self._longest_in("training")

    @step
    def longest_sequence(self) -> int:
        """The most tokens that a prompt and its response can have, in training or validation."""
        data, longest = self.config.data, max(self.longest_prompt, self._longest_in("validation"))
        # An agent may begin with other messages than its row's.
        return (data.max_prompt_length if self.has_agents else longest) + data.max_response_length

    @property
    def has_agents(self) -> bool:
        """It is known once the rows are read."""
        return bool((agents := self.optional("agents")) and agents.used)

    def _longest_in(self, name: str) -> int:
        """Where a check's rows do not tell, the length limit stands in."""
        rows, limit = self.optional(name), self.config.data.max_prompt_length
        if rows is None or (rows.is_sample and rows.max_length > limit):
            return limit
        return max((len(prompt.token_ids) for prompt in rows.prompts.extremes), default=0)

    # The steps and the workers.

    @property
    def buffer(self) -> BufferSettings:
        return buffer_settings(self.config)

    @step
    def schedule(self) -> Schedule:
        """The number of steps and the actor's learning-rate schedule."""
        config, trainer = self.config, self.config.trainer
        steps_per_epoch = self.training.kept // config.data.train_batch_size
        steps = (
            0 if trainer.val_only else trainer.total_training_steps or steps_per_epoch * trainer.total_epochs
        )
        if steps:
            self.warn(algorithm_warnings(config, self.algorithm, steps))
            self.warn(worker_warnings(config))
        return schedule_of(config.actor_rollout_ref.actor.optim, steps)

    @step
    def cluster(self) -> Cluster:
        """The devices of the training workers and of the rollout engines."""
        cluster = cluster_of(self.config)
        if cluster.address is None:
            reason = "the one worker runs in this process"
            self.warn(changed_but_unused(self.requested, _KEYS_FOR_SEVERAL_WORKERS, reason))
        return cluster

    @step
    def vllm_check(self) -> None:
        if self.config.actor_rollout_ref.rollout.name == "vllm":
            engines.check_vllm_sampling(self.config)
        else:
            self.warn(engines.keys_unused_without_vllm(self.requested))

    @step
    def positions_check(self) -> None:
        """Check for models whose rotary positions change within the longest sequence."""
        policy = self.config.actor_rollout_ref.model
        models: list[tuple[str, bool, Overrides]]
        models = [(policy.path, policy.trust_remote_code, policy.override_config)]
        models += [critic_model(self.config)] if self.has_critic and self._critic_differs else []
        for path, trusted, overrides in models:
            self.warn(model_checks.check_positions(path, trusted, self.longest_sequence, overrides))

    @step
    def teachers_check(self) -> None:
        """Check the teachers' weights, and that every row has a teacher, which can read it."""
        if not (choice := teachers.teacher_choice(self.config)):
            return
        for teacher in self.checked_teachers:
            self.warn(teachers.check_weights(teacher))
        examples = teachers.assign_rows(choice, [self.training_rows.prompts, self.validation_rows.prompts])
        extremes = self.training.prompts.extremes + self.validation.prompts.extremes
        for index, teacher in enumerate(self.checked_teachers):
            if index not in examples:
                self.warn(
                    [f"No row has {choice.column}={choice.keys[index]}, so {teacher} is loaded in vain."]
                )
            elif (example := examples[index]) and self.images:
                teachers.check_images(teacher, self.model_config, self.images, example)
            self.warn(teachers.check_lengths(self.config, teacher, extremes, self.longest_sequence))

    @step
    def engine(self) -> EngineSettings:
        """The rollout engine's settings."""
        rollout = self.config.actor_rollout_ref.rollout
        devices = None if rollout.server_url else self.cluster.rollout_pool or self.cluster.training_pool
        return engines.engine_settings(
            self.config, ROLLOUT, rollout, devices, self.model_config, self.longest_sequence
        )

    @step
    def server(self) -> Server | None:
        """A connection to the rollout server, if the run has one."""
        workers, rollout = self.config.actor_rollout_ref, self.config.actor_rollout_ref.rollout
        if not rollout.server_url:
            return None
        if workers.model.override_config:
            self.warn([model_checks.server_needs_overrides(self.saved_model)])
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
        """The tokens that end a response: those in the model's configs, and the template's end of turn."""
        # The renderer leaves the run's chat template in the tokenizer.
        config, model, _ = self.config, self.saved_model.config, self.renderer
        model_checks.check_stop_tokens(config.actor_rollout_ref.rollout.stop_token_ids, model)
        listed = load_end_ids(config.actor_rollout_ref.model.path, model, self.tokenizer)
        return listed | turn_ends(self.tokenizer, config.data.apply_chat_template_kwargs, listed)

    @step
    def episodes(self) -> EpisodeSettings | None:
        _ = self.training_rows, self.validation_rows
        self.warn(check_tool_keys(self.config, self.agents.used))
        self.warn(self.agents.warnings())
        if not self.has_agents:
            return None
        call_format = self.config.actor_rollout_ref.rollout.multi_turn.format
        return self.agents.settings(ChatFormat(self.renderer, self.end_ids, call_format))

    @step
    def layout(self) -> Layout:
        settings = worker_settings(
            self.config,
            self.longest_prompt,
            self.engine,
            self.lora,
            self.end_ids,
            self.has_critic,
            self.images,
            shares_prompt=not self.unpacked_reason,
        )
        settings = teachers.with_teachers(
            settings, self.config, self.saved_model.config, self.checked_teachers
        )
        return choose_layout(self, settings)

    @step
    def workers(self) -> WorkerSettings:
        return self.layout.settings

    @property
    def layout_notes(self) -> list[str]:
        return self.layout.notes

    @step
    def plan(self) -> Plan:
        return Plan(**{field.name: getattr(self, field.name) for field in fields(Plan)})
