"""Build a run's reward from its config. No weights are read here."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from data_prep.rows.schema import ReadsTruth
from reward.functions.source import FunctionReward
from reward.mix import Mix
from reward.models.backends import ScoreIds
from reward.models.classifier import ModelReward
from reward.models.polar import PolarReward
from reward.models.polar_input import PolarSettings
from reward.penalties import Overlong
from reward.records import Source
from reward.remote.server import Remote
from reward.rules.sandbox import MAX_REPLY_BYTES, SandboxSettings
from reward.rules.source import RuleSource
from reward.terms import Term
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config import reward_schema
from trainer.config.keys import defaults
from trainer.config.schema import Config
from trainer.judges.model import ChatModel
from trainer.judges.router import GenerativeReward
from trainer.setup import judges, model_checks
from trainer.setup.engines import engine_settings
from trainer.setup.machine import cluster_of, fit_to_machine, from_anywhere, reward_pools
from workers.model.files.loading import load_config, load_tokenizer
from workers.placement.launch import PlacedReward, start_rewards_here
from workers.reward_model.config import RewardModel
from workers.reward_model.worker import RewardSettings
from workers.rollout.generator import GenerativeModel, Generator, GeneratorSettings
from workers.settings import EngineSettings


@dataclass(frozen=True)
class LocalModels:
    """The reward models that run on the workers, by the name of their section."""

    placed: dict[str, PlacedReward] = field(default_factory=dict)
    # To be filled when they have started.
    scorers: dict[str, ScoreIds] = field(default_factory=dict)
    generators: dict[str, Generator] = field(default_factory=dict)

    def load_in_this_process(self) -> None:
        scorers, generators = start_rewards_here(self.placed)
        self.scorers.update(scorers)
        self.generators.update(generators)


def build_reward(config: Config, stack: ExitStack) -> tuple[Mix, LocalModels]:
    """Build all sources and their mix. `stack` ends their processes and connections."""
    models = LocalModels()
    terms = [build_term(config, section, models, stack) for section in config.reward.by_section]
    return mix_of(config, terms), models


def build_term(config: Config, section: str, models: LocalModels, stack: ExitStack) -> Term:
    settings = config.reward.by_section[section]
    source = _source(config, section, models)
    stack.callback(source.close)
    if isinstance(settings, reward_schema.WeightedSource):
        return Term(source, section.removeprefix("reward.sources."), settings.weight, settings.data_sources)
    return Term(source)


def mix_of(config: Config, terms: list[Term]) -> Mix:
    reward = config.reward
    buffer, overlong = reward.reward_kwargs.overlong_buffer_cfg, None
    if buffer.enable:
        overlong = Overlong(config.overlong_limit, buffer.len, buffer.penalty_factor, buffer.log)
    return Mix(
        terms,
        on_failure=reward.on_failure,
        max_failure_ratio=reward.max_failure_ratio,
        overlong=overlong,
        missing_eos_penalty=reward.missing_eos_penalty,
    )


def check_local_model(settings: RewardSettings | GeneratorSettings) -> list[str]:
    """Check a model's weight files by their headers, and return warnings."""
    if isinstance(settings, GeneratorSettings):
        return judges.check_weights(settings)
    return model_checks.check_reward_model(settings)


def truth_readers(config: Config, terms: Iterable[Term] = ()) -> ReadsTruth:
    """Return a test for the data sources whose ground truth a reward or filter reads, or None for all."""
    groups, covered = config.algorithm.filter_groups, set[str]()
    if groups.enable and groups.path:
        return None
    exempt = {f"reward.sources.{t.name}" if t.name else "reward" for t in terms if not t.source.reads_truth}
    sources = (source for section, source in config.reward.by_section.items() if section not in exempt)
    for source in filter(_reads_truth, sources):
        if not isinstance(source, reward_schema.WeightedSource) or source.data_sources is None:
            return None
        covered.update(source.data_sources)
    return covered.__contains__


def _reads_truth(source: reward_schema.Source) -> bool:
    if source.custom_reward_function.path:
        return True
    if source.judge.has_rubric:
        return source.judge.show_reference
    return (
        source.reward_model.type == "polar" if source.reward_model.enable else source.rule != "think_format"
    )


def _source(config: Config, section: str, models: LocalModels) -> Source:
    reward, source = config.reward, config.reward.by_section[section]
    if source.custom_reward_function.path:
        return _function_source(config, section, models)
    if source.judge.has_rubric and source.remote.url:
        return judges.served_judge(source, section)
    if source.judge.has_rubric:
        return judges.local_judge(source, section, _chat_model(config, section, models))
    if source.reward_model.enable:
        return _model_source(config, section, models)
    server = _sandbox(reward.sandbox_fusion)
    return RuleSource.named(source.rule, server, num_workers=reward.num_workers, timeout=reward.timeout)


def _function_source(config: Config, section: str, models: LocalModels) -> Source:
    reward, source = config.reward, config.reward.by_section[section]
    keys = source.custom_reward_function
    function = str(keys.path), keys.name, keys.reward_kwargs
    at_once = source.calls_at_once
    options: dict[str, Any] = {
        "batched": source.is_batched,
        "num_workers": min(reward.num_workers, at_once or reward.num_workers),
        "timeout": reward.timeout,
        "max_concurrency": at_once or reward.max_concurrency,
        "section": section,
        "seconds_between_calls": judges.call_interval(source),
    }
    if source.reward_manager.name == "gdpo":
        # As verl's manager does. Its rlla.py reads the model's family from this name.
        options["extra_info"] = {"experiment_name": config.trainer.experiment_name}
    if not source.reward_model.enable:
        return FunctionReward(*function, **options)
    model = _chat_model(config, section, models)
    return GenerativeReward(*function, model=model, seed=config.trainer.seed, warn=warn_of_wait, **options)


def _sandbox(keys: reward_schema.SandboxFusion) -> SandboxSettings | None:
    if not keys.url:
        return None
    remote = Remote(
        **keys.model_dump(include={"url", "timeout", "max_retries", "max_outage", "token_env"}),
        server_type="",
        model=None,
        batch_size=1,
        max_concurrency=keys.max_concurrent,
        optional_token_env=defaults()["reward.sandbox_fusion.token_env"],
        warn=warn_of_wait,
        max_reply_bytes=MAX_REPLY_BYTES,
    )
    return SandboxSettings(remote, keys.memory_limit_mb, keys.run_timeout)


def _chat_model(config: Config, section: str, models: LocalModels) -> ChatModel:
    """Add a generative model to those that the workers will start. The result works once they have."""
    key = f"{section}.reward_model"
    chat = judges.read_chat_model(config.reward.by_section[section], section, lambda: models.generators[key])
    engine = _engine(config, chat.model, chat.prompt_length + chat.response_length)
    settings = GeneratorSettings(chat.model, torch.device(config.trainer.device), engine)
    models.placed[key] = PlacedReward(settings, reward_pools(config).get(key))
    return chat


def _model_source(config: Config, section: str, models: LocalModels) -> Source:
    """Build a POLAR model or a classifier, which scores on a server if it has a URL, else on the workers."""
    source, key = config.reward.by_section[section], f"{section}.reward_model"
    keys, name = source.reward_model, str(source.reward_model.model_path)
    path, trusted = from_anywhere(name), keys.trust_remote_code
    tokenizer = load_tokenizer(name, trusted)
    backend: Remote | ScoreIds | None = None
    if source.remote.url:
        backend = Remote(**source.remote.model_dump(exclude={"sanity_check"}), warn=warn_of_wait)

    if keys.type == "polar":
        if not backend:
            model = RewardModel.read_polar(path, trusted, len(tokenizer), key)
            _check_length(f"{section}.polar.max_length", source.polar.max_length, model)
            # Cut text is tokenised again, which may add a few tokens.
            room = source.polar.max_length + 64
            backend = _place(config, model, min(room, model.max_length or room), models)
        polar, checks = PolarSettings(**source.polar.model_dump()), source.remote.sanity_check
        return PolarReward(tokenizer, backend, polar, name=name, sanity_check=checks, section=section)

    model = RewardModel.read(path, trusted, keys.label, len(tokenizer), key)
    on_vllm = not backend and keys.rollout.name == "vllm"
    limit = keys.max_length or (keys.rollout.max_model_len if on_vllm else None) or model.max_length
    _check_length(f"{key}.max_length", limit, model)
    return ModelReward(
        tokenizer,
        backend or _place(config, model, limit, models),
        name=name,
        max_length=limit,
        label=model.label,
        up_to_scored_token=model.up_to_scored_token,
        section=section,
    )


def _check_length(key: str, length: int | None, model: RewardModel) -> None:
    if length and model.max_length and length > model.max_length:
        raise UserError(
            f"{key}={length} is more than the {model.max_length} tokens that {model.path} can read. Lower it."
        )


def _place(config: Config, model: RewardModel, longest: int | None, models: LocalModels) -> ScoreIds:
    """Add a model to those that the workers will start. The result works once they have."""
    settings = RewardSettings(model, torch.device(config.trainer.device), _engine(config, model, longest))
    models.placed[model.section] = PlacedReward(settings, reward_pools(config).get(model.section))
    return lambda ids: models.scorers[model.section](ids)


def _engine(config: Config, model: RewardModel | GenerativeModel, longest: int | None) -> EngineSettings:
    keys = config.reward_models[model.section].rollout
    devices = reward_pools(config).get(model.section) or cluster_of(config).training_pool
    shape = load_config(model.path, model.trust_remote_code)
    return engine_settings(config, f"{model.section}.rollout", keys, devices, shape, longest)


def with_reward_models_in_this_process(config: Config) -> Config:
    if not config.reward_models:
        return config
    tree = config.model_dump()
    for source in (tree["reward"], *tree["reward"]["sources"].values()):
        source["reward_model"]["enable_resource_pool"] = False
        source["reward_model"]["rollout"]["name"] = "torch"
    tree["trainer"]["n_gpus_per_node"] = 1
    return fit_to_machine(Config.model_validate(tree))
