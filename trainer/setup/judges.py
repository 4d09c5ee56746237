"""Build the built-in judge, and check a generative reward model. No weights are read here."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from reward.judges.chat import connect
from reward.judges.source import JudgeModel, JudgeReward, JudgeSettings
from reward.rate_limit import seconds_between_calls
from reward.remote.server import Remote
from trainer.base.errors import UserError
from trainer.base.progress import warn_of_wait
from trainer.config.reward_schema import Judge, Source
from trainer.data.end_tokens import turn_ends
from trainer.judges.model import BadPrompt, ChatModel
from trainer.setup import model_checks
from trainer.setup.machine import from_anywhere
from workers.model.files.loading import SavedModel, load_config, load_end_ids, load_tokenizer
from workers.model.files.weight_fit import unwrapping
from workers.rollout.generator import GenerativeModel, Generator, GeneratorSettings

_SCORERS = ("Classification", "ForRewardModel")
_NOT_IN_SETTINGS = {"rubric", "rubric_path", "temperature", "max_tokens", "extra_body"}


def call_interval(source: Source) -> float:
    return seconds_between_calls(source.max_rpm, source.max_tpm, source.estimated_tokens_per_request)


def read_chat_model(source: Source, section: str, workers: Callable[[], Generator]) -> ChatModel:
    keys, key = source.reward_model, f"{section}.reward_model"
    path, trusted = from_anywhere(str(keys.model_path)), keys.trust_remote_code
    config = load_config(path, trusted)
    if kind := next((name for name in config.architectures or () if name.endswith(_SCORERS)), None):
        raise UserError(
            f"{key}.model_path={path} is a {kind}, which gives scores and cannot write text for a function "
            "or a judge. To add their scores up, give each a name under reward.sources."
        )
    # Its quantiser decides whether it loads.
    if not getattr(config, "quantization_config", None):
        model_checks.check_kind(path, config, f"{key}.model_path")
    lengths = keys.rollout.prompt_length, keys.rollout.response_length
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < positions < sum(lengths):
        raise UserError(
            f"{key}.rollout.prompt_length={lengths[0]} and response_length={lengths[1]} add up to more "
            f"than the {positions} tokens that {path} can read. Lower them."
        )
    tokenizer = load_tokenizer(path, trusted)
    end_ids = load_end_ids(path, config, tokenizer)
    if tokenizer.chat_template:
        end_ids |= turn_ends(tokenizer, {}, end_ids)
    return ChatModel(GenerativeModel(path, trusted, key, end_ids), tokenizer, *lengths, workers)


def check_weights(settings: GeneratorSettings) -> list[str]:
    model, key = settings.model, f"{settings.model.section}.model_path"
    saved = SavedModel(model.path, model.trust_remote_code)
    warnings = model_checks.check_weights(saved, key)
    if settings.engine.name == "vllm" and unwrapping(saved.stored):
        raise UserError(
            f"{key}={model.path} has names in its files that vLLM does not take. "
            f"Set {settings.engine.section}.name=torch, or load and save the model again."
        )
    return warnings


def local_judge(source: Source, section: str, model: ChatModel) -> JudgeReward:
    keys, path = source.judge, model.model.path
    variables = keys.extra_body.get("chat_template_kwargs") or {}
    try:
        model.encode_chat([{"role": "user", "content": "Hi"}], variables)
    except BadPrompt as problem:
        raise UserError(
            f"{section}.reward_model.model_path={path} cannot judge: {problem}. Give an instruction model."
        ) from problem
    limit, key = min(
        (keys.max_tokens, "judge.max_tokens"), (model.response_length, "reward_model.rollout.response_length")
    )
    ask = partial(model.ask, temperature=keys.temperature, max_tokens=limit, variables=variables)
    judge = JudgeModel(
        path, ask, f"{section}.{key}={limit}", _control_tokens(model.tokenizer), close=model.close
    )
    return JudgeReward(_settings(keys, section), judge, section)


def served_judge(source: Source, section: str) -> JudgeReward:
    keys, model, settings = source.judge, source.reward_model, _settings(source.judge, section)
    tokenizer = load_tokenizer(str(model.model_path), model.trust_remote_code) if model.enable else None
    server = source.remote.model_dump(exclude={"sanity_check"})
    server["max_concurrency"] = source.max_concurrent or source.remote.max_concurrency
    remote = Remote(**server, warn=warn_of_wait, seconds_between_requests=call_interval(source))
    client = connect(remote, keys.temperature, keys.max_tokens, keys.extra_body, section)
    judge = JudgeModel(
        f"{remote.model} at {client.url}" if remote.model else f"at {client.url}",
        client.values,
        f"{section}.judge.max_tokens={keys.max_tokens}",
        None if tokenizer is None else _control_tokens(tokenizer),
        is_remote=True,
        close=client.close,
    )
    return JudgeReward(settings, judge, section)


def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Some, such as <think>, are not marked special. An added run of spaces controls nothing."""
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if token.special or any(map(str.isalpha, token.content))]


def _settings(keys: Judge, section: str) -> JudgeSettings:
    rubric = keys.rubric
    if keys.rubric_path:
        setting = f"{section}.judge.rubric_path={keys.rubric_path}"
        try:
            rubric = Path(keys.rubric_path).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"{setting} cannot be read as UTF-8 text: {error}") from error
    if rubric is not None and not rubric.strip():
        raise UserError(f"The rubric under {section}.judge is blank. Say in it what a good response is.")
    return JudgeSettings(rubric, **keys.model_dump(exclude=_NOT_IN_SETTINGS))
