"""Everything that can be known and checked before any weights load."""

import math
from dataclasses import dataclass

from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedTokenizerBase

from reward.records import Reward
from trainer.algorithms.schedules import Schedule
from trainer.config.keys import ACTOR, MODEL
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.machine import fit_to_machine, worker_settings
from trainer.prompts import PromptSet, load_prompts
from trainer.rendering import Renderer
from trainer.scoring import choose_reward
from workers.families import plain_path_reason
from workers.hybrid import WorkerSettings
from workers.loading import load_config, load_tokenizer
from workers.reward_model import RewardModel


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: PreTrainedTokenizerBase
    training: PromptSet
    validation: PromptSet | None
    reward: Reward
    reward_model: RewardModel | None
    workers: WorkerSettings
    schedule: Schedule
    longest_prompt: int
    # Why the model cannot share the prompt, if it cannot.
    plain_path: str | None
    notes: list[str]


def make_plan(config: Config) -> Plan:
    config = fit_to_machine(config)
    data, model = config.data, config.actor_rollout_ref.model
    model_config = load_config(model.path, model.trust_remote_code)
    _check_is_causal(model.path, model_config)
    tokenizer = load_tokenizer(model.path, model.trust_remote_code)
    if model.custom_chat_template:
        tokenizer.chat_template = model.custom_chat_template
    renderer = Renderer(tokenizer, data.apply_chat_template_kwargs)
    reward, reward_model = choose_reward(config)

    training = load_prompts(data.train_files, data.train_max_samples, data, config.data_seed, renderer)
    _check_enough_rows(config, training)
    validation = None
    if config.validates:
        validation = load_prompts(data.val_files, data.val_max_samples, data, config.data_seed, renderer)
        if not validation.prompts:
            raise UserError(
                f"data.val_files leaves nothing to validate on: {validation.describe()}. "
                "Give other rows, or raise data.max_prompt_length."
            )
    prompts = training.prompts + (validation.prompts if validation else [])
    reward.check(prompt.question for prompt in prompts)

    notes = [
        f"No effect, as the chat template does not read it: data.apply_chat_template_kwargs.{name}"
        for name in renderer.unread_variables()
    ]
    notes += _check_positions(config, model_config, max(len(prompt.token_ids) for prompt in prompts))
    schedule = _schedule(config, len(training.prompts))
    if schedule.warmup_steps >= schedule.total_steps and not config.trainer.val_only:
        notes.append(
            f"The warm-up of {schedule.warmup_steps} steps lasts the whole run, so the rate never reaches "
            f"{ACTOR}.optim.lr."
        )
    longest = max(len(prompt.token_ids) for prompt in training.prompts)
    return Plan(
        config=config,
        tokenizer=tokenizer,
        training=training,
        validation=validation,
        reward=reward,
        reward_model=reward_model,
        workers=worker_settings(config, longest),
        schedule=schedule,
        longest_prompt=longest,
        plain_path=plain_path_reason(model_config),
        notes=notes,
    )


def _check_is_causal(path: str, model_config: PretrainedConfig) -> None:
    own_code = "AutoModelForCausalLM" in getattr(model_config, "auto_map", {})
    known = type(model_config) in AutoModelForCausalLM._model_mapping
    # transformers gives BERT and its kin a causal head, but their attention still sees the future.
    encoder = any(name.endswith("ForMaskedLM") for name in model_config.architectures or ())
    if not (known or own_code) or encoder or model_config.is_encoder_decoder:
        raise UserError(
            f"{MODEL}.path={path} is a {model_config.model_type} model and not a causal language model. "
            "Give a model that generates text from left to right."
        )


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


def _check_positions(config: Config, model_config: PretrainedConfig, longest_prompt: int) -> list[str]:
    text = model_config.get_text_config()
    limit, response = getattr(text, "max_position_embeddings", None), config.data.max_response_length
    if not limit or limit < 0 or longest_prompt + response <= limit:
        return []
    problem = (
        f"The longest prompt ({longest_prompt} tokens) and data.max_response_length={response} are more than "
        f"the model's {limit} positions. Lower that key or data.max_prompt_length."
    )
    # Rotary positions go on past the length that a model was trained for. A table of positions ends.
    if not getattr(text, "rope_parameters", None):
        raise UserError(problem)
    return [problem]


def _schedule(config: Config, rows: int) -> Schedule:
    trainer, optim = config.trainer, config.actor_rollout_ref.actor.optim
    steps = trainer.total_training_steps or rows // config.data.train_batch_size * trainer.total_epochs
    warmup = optim.lr_warmup_steps or 0
    if warmup < 1:
        warmup = math.floor(optim.lr_warmup_steps_ratio * steps)
    return Schedule(optim.lr_scheduler_type, warmup, steps, optim.min_lr_ratio, optim.num_cycles)
