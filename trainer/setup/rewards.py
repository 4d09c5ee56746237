"""Build a run's reward from its config. No weights are read here."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedTokenizerBase

from reward.functions.source import FunctionReward
from reward.mix import Mix, Term
from reward.models.backends import ScoreIds
from reward.models.classifier import ModelReward
from reward.models.polar import PolarReward
from reward.models.polar_input import PolarSettings
from reward.penalties import Overlong
from reward.records import Source
from reward.remote.server import Remote
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config import reward_schema
from trainer.config.schema import Config
from trainer.setup.engines import engine_settings
from trainer.setup.machine import cluster_of, from_anywhere, reward_pools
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
    """`stack` ends the processes and connections of the sources."""
    models = LocalModels()
    terms = [build_term(config, section, models, stack) for section in config.reward.by_section]
    return mix_of(config, terms), models


def build_term(config: Config, section: str, models: LocalModels, stack: ExitStack) -> Term:
    settings = config.reward.by_section[section]
    source = _source(config, section, settings, models)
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


def _source(config: Config, section: str, settings: reward_schema.Source, models: LocalModels) -> Source:
    function, workers, timeout = (
        settings.custom_reward_function,
        config.reward.num_workers,
        config.reward.timeout,
    )
    if function.path:
        return FunctionReward(
            function.path,
            function.name,
            function.reward_kwargs,
            batched=settings.is_batched,
            num_workers=workers,
            timeout=timeout,
            max_concurrency=config.reward.max_concurrency,
            section=section,
        )
    if not settings.reward_model.enable:
        return RuleSource(RuleReward(settings.rule), num_workers=workers, timeout=timeout)
    keys = settings.reward_model
    tokenizer = load_tokenizer(str(keys.model_path), keys.trust_remote_code)
    return (_polar if keys.type == "polar" else _classifier)(config, section, settings, tokenizer, models)


def _classifier(
    config: Config,
    section: str,
    settings: reward_schema.Source,
    tokenizer: PreTrainedTokenizerBase,
    models: LocalModels,
) -> Source:
    keys, key = settings.reward_model, f"{section}.reward_model"
    model = RewardModel.read(
        from_anywhere(str(keys.model_path)), keys.trust_remote_code, keys.label, len(tokenizer), key
    )
    on_vllm = not settings.remote.url and keys.rollout.name == "vllm"
    limit = keys.max_length or (keys.rollout.max_model_len if on_vllm else None) or model.max_length
    _check_length(f"{key}.max_length", limit, model)
    backend = _remote(settings.remote) or _local(config, keys, model, limit, models)
    return ModelReward(
        tokenizer,
        backend,
        name=str(keys.model_path),
        max_length=limit,
        label=model.label,
        pad_token_id=model.pad_id,
        section=section,
    )


def _polar(
    config: Config,
    section: str,
    settings: reward_schema.Source,
    tokenizer: PreTrainedTokenizerBase,
    models: LocalModels,
) -> Source:
    keys = settings.reward_model
    backend: Remote | ScoreIds | None = _remote(settings.remote)
    if not backend:
        path = from_anywhere(str(keys.model_path))
        model = RewardModel.read_polar(
            path, keys.trust_remote_code, len(tokenizer), f"{section}.reward_model"
        )
        _check_length(f"{section}.polar.max_length", settings.polar.max_length, model)
        # Cut text is tokenised again, which may add a few tokens.
        room = settings.polar.max_length + 64
        backend = _local(config, keys, model, min(room, model.max_length or room), models)
    return PolarReward(
        tokenizer,
        backend,
        PolarSettings(**settings.polar.model_dump()),
        name=str(keys.model_path),
        sanity_check=settings.remote.sanity_check,
        section=section,
    )


def _check_length(key: str, length: int | None, model: RewardModel) -> None:
    if length and model.max_length and length > model.max_length:
        raise UserError(
            f"{key}={length} is more than the {model.max_length} tokens that {model.path} can read. Lower it."
        )


def _remote(settings: reward_schema.Remote) -> Remote | None:
    return (
        Remote(**settings.model_dump(exclude={"sanity_check"}), warn=warn_of_wait) if settings.url else None
    )


def _local(
    config: Config,
    settings: reward_schema.RewardModel,
    model: RewardModel,
    longest: int | None,
    models: LocalModels,
) -> ScoreIds:
    pool = reward_pools(config).get(model.section)
    devices, shape = pool or cluster_of(config).trainers, load_config(model.path, model.trust_remote_code)
    engine = engine_settings(config, f"{model.section}.rollout", settings.rollout, devices, shape, longest)
    models.placed[model.section] = PlacedReward(
        RewardSettings(model, torch.device(config.trainer.device), engine), pool
    )
    return lambda ids: models.scorers[model.section](ids)
