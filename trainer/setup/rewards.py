"""Build a run's reward from its config. No weights are read here."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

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
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from reward.terms import Term
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config import reward_schema
from trainer.config.schema import Config
from trainer.setup.engines import engine_settings
from trainer.setup.machine import cluster_of, fit_to_machine, from_anywhere, reward_pools
from workers.model.files.loading import load_config, load_tokenizer
from workers.placement.launch import PlacedReward
from workers.reward_model.config import RewardModel
from workers.reward_model.worker import RewardSettings


@dataclass(frozen=True)
class LocalModels:
    """The reward models that run on the workers, by the name of their section."""

    placed: dict[str, PlacedReward] = field(default_factory=dict)
    # To be filled when they have started.
    scorers: dict[str, ScoreIds] = field(default_factory=dict)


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
    return (
        source.reward_model.type == "polar" if source.reward_model.enable else source.rule != "think_format"
    )


def _source(config: Config, section: str, models: LocalModels) -> Source:
    reward, source = config.reward, config.reward.by_section[section]
    if (function := source.custom_reward_function).path:
        return FunctionReward(
            function.path,
            function.name,
            function.reward_kwargs,
            batched=source.is_batched,
            num_workers=reward.num_workers,
            timeout=reward.timeout,
            max_concurrency=reward.max_concurrency,
            section=section,
        )
    if not source.reward_model.enable:
        return RuleSource(RuleReward(source.rule), num_workers=reward.num_workers, timeout=reward.timeout)
    return _model_source(config, section, models)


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
    keys, pool = config.reward_models[model.section].rollout, reward_pools(config).get(model.section)
    devices, shape = (
        pool or cluster_of(config).training_pool,
        load_config(model.path, model.trust_remote_code),
    )
    engine = engine_settings(config, f"{model.section}.rollout", keys, devices, shape, longest)
    settings = RewardSettings(model, torch.device(config.trainer.device), engine)
    models.placed[model.section] = PlacedReward(settings, pool)
    return lambda ids: models.scorers[model.section](ids)


def with_reward_models_in_this_process(config: Config) -> Config:
    if not config.reward_models:
        return config
    tree = config.model_dump()
    for source in (tree["reward"], *tree["reward"]["sources"].values()):
        source["reward_model"]["enable_resource_pool"] = False
        source["reward_model"]["rollout"]["name"] = "torch"
    tree["trainer"]["n_gpus_per_node"] = 1
    return fit_to_machine(Config.model_validate(tree))
