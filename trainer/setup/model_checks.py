"""Check a model for a run, by its config and its files' headers. Each raises or returns warnings."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PretrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.data.prompts import Prompt
from trainer.setup.machine import from_anywhere
from trainer.setup.worker_settings import critic_model
from workers.model.families import is_wrapped
from workers.model.files.loading import SavedModel, load_config, load_meta_model, load_tokenizer, reading
from workers.model.files.model_folder import describe_adapter, has_unmerged_adapter, local_folder
from workers.model.files.overrides import Overrides
from workers.model.files.weight_fit import unwrapping
from workers.model.layers.rotary_scaling import scaled_embeddings, switching_length, uses_longrope
from workers.model.value_model import scoring_class
from workers.reward_model.worker import RewardSettings
from workers.settings import ImageSettings

_SCORERS = ("ForSequenceClassification", "ForTokenClassification", "ForRewardModel")
_PASS_KEYS = ("log_prob_micro_batch_size_per_gpu", "log_prob_max_token_len_per_gpu")
_FAST_PATH_KEYS = (
    *(f"{ACTOR}.{name}" for name in ("ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu")),
    *(f"{section}.{name}" for section in (ROLLOUT, REF) for name in _PASS_KEYS),
    f"{ACTOR}.loss_chunk_size",
)
_TORCH_ENGINE_KEYS = (f"{ROLLOUT}.gpu_memory_utilization", f"{ROLLOUT}.max_num_batched_tokens")


def check_kind(path: str, model: PretrainedConfig, key: str = f"{MODEL}.path") -> None:
    if any(getattr(part, "quantization_config", None) for part in (model, model.get_text_config())):
        raise UserError(
            f"{key}={path} is quantised, and cannot be trained. Give the model's full weights. If these are "
            "full, take quantization_config out of its config.json."
        )
    if is_wrapped(model):
        return
    has_remote_code = "AutoModelForCausalLM" in getattr(model, "auto_map", {})
    known = type(model) in AutoModelForCausalLM._model_mapping
    multimodal = hasattr(model, "vision_config")
    # transformers gives BERT and its kin a causal head, but their attention still sees the future.
    encoder = type(model) in AutoModelForMaskedLM._model_mapping and not getattr(model, "is_decoder", False)
    if multimodal and not (known or has_remote_code):
        raise UserError(
            f"{key}={path} is a {model.model_type} model for text and images, which does not continue "
            "plain text from left to right. Give a model that does."
        )
    if not (known or has_remote_code) or encoder or model.is_encoder_decoder:
        raise UserError(
            f"{key}={path} is a {model.model_type} model and not a causal language model. "
            "Give a model that generates text from left to right."
        )


def check_weights(saved: SavedModel, key: str) -> list[str]:
    if problem := saved.problem():
        raise UserError(f"{key}={saved.path} {problem}")
    if not saved.stored:
        with reading("config", saved.path) as source:
            if adapter := find_adapter_config_file(source):
                raise UserError(f"{key}={saved.path} {describe_adapter(Path(adapter))}")
        return []
    warnings = []
    if saved.changes.get("tie_word_embeddings") is False:
        warnings.append(
            f"{saved.path} has an output head of its own, although its config says tie_word_embeddings. "
            "It is taken as untied."
        )
    if rows := saved.changes.get("vocab_size"):
        warnings.append(f"The embedding of {saved.path} has {rows} rows, which is taken as its vocab_size.")
    if unused := saved.fit.unused():
        warnings.append(
            f"{key}={saved.path} holds {len(unused)} tensors that are no part of the model, such as "
            f"{unused[0]}. They are neither used nor saved."
        )
    return warnings


def check_has_head(saved: SavedModel, key: str) -> None:
    scorers = [name for name in saved.config.architectures or () if name.endswith(_SCORERS)]
    if scorers and not any("lm_head" in name for name in saved.stored):
        raise UserError(
            f"{key}={saved.path} is a {scorers[0]}, which was trained to give scores and not text. "
            "Give a language model."
        )


def check_policy(config: Config, saved: SavedModel) -> list[str]:
    key, path = f"{MODEL}.path", saved.path
    check_has_head(saved, key)
    warnings = check_weights(saved, key)
    folder = local_folder(path)
    if folder and has_unmerged_adapter(folder) and not config.actor_rollout_ref.model.lora_adapter_path:
        raise UserError(
            f"{key}={path} holds a base model, with what was trained still apart in lora_adapter, as verl's "
            f"merger leaves it. Set {MODEL}.lora_adapter_path to that folder, or merge it. For the base "
            "model alone, move lora_adapter away."
        )
    return warnings


def check_end_token(path: str, model: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse an end token that the model lacks. A tokenizer's other surplus tokens may never be needed."""
    vocabulary = _vocabulary(model)
    if vocabulary and (tokenizer.eos_token_id or 0) >= vocabulary:
        raise UserError(
            f"The tokenizer of {path} ends a text with token {tokenizer.eos_token_id}, but the model knows "
            f"only {vocabulary} tokens. Save the model with its own tokenizer, or resize its embeddings."
        )


def check_stop_tokens(token_ids: Sequence[int], model: PretrainedConfig) -> None:
    size = _vocabulary(model)
    if size and (unknown := [token for token in token_ids if token >= size]):
        raise UserError(f"{ROLLOUT}.stop_token_ids has {unknown[0]}, but the model has only {size} tokens.")


def _vocabulary(model: PretrainedConfig) -> int:
    return getattr(model.get_text_config(), "vocab_size", None) or 0


def check_positions(
    path: str, trust_remote_code: bool, longest: int, overrides: Overrides | None = None
) -> list[str]:
    config = load_config(path, trust_remote_code, overrides)
    if not (length := switching_length(config)) or longest <= length:
        return []
    if not scaled_embeddings(load_meta_model(path, trust_remote_code, overrides)):
        raise UserError(
            f"The code that comes with {path} changes its rotary positions after {length} tokens, so rollout "
            f"and training would disagree on sequences of up to {longest}. Lower data.max_response_length, "
            "or turn off trust_remote_code if transformers has this model."
        )
    return [
        f"Sequences can have {longest} tokens, more than the {length} after which {path} changes its rotary "
        "positions. So all of them, even the short ones, get the positions for that length."
    ]


def server_needs_overrides(saved: SavedModel) -> str:
    """A server reads the config for itself, and does not tell which it has."""
    return (
        f"{MODEL}.override_config does not reach {ROLLOUT}.server_url. Unless that server was started with "
        f"--hf-overrides {shlex.quote(json.dumps(saved.overridden))}, it samples from another model."
    )


def check_reward_model(settings: RewardSettings) -> list[str]:
    model, engine = settings.model, settings.engine
    key = f"{model.section}.model_path"
    config = load_config(model.path, model.trust_remote_code)
    if engine.name == "vllm" and uses_longrope(config):
        length = switching_length(config) or 0
        if (engine.options.get("max_model_len") or 0) > length:
            raise UserError(
                f"vLLM would give even short inputs of {model.path} its rotary positions for more than "
                f"{length} tokens, which changes their scores. Set {model.section}.max_length={length}, or "
                f"{engine.section}.name=torch."
            )
    if engine.name == "vllm" and (model.is_polar or not _has_classifier(config)):
        # vLLM has classes that transformers lacks.
        return []
    auto_class = AutoModel if model.is_polar else AutoModelForSequenceClassification
    saved = SavedModel(model.path, model.trust_remote_code, auto_class)
    # On the hub, an adapter with a head is a whole reward model to transformers.
    warnings = check_weights(saved, key) if saved.stored or local_folder(model.path) else []
    if engine.name == "vllm" and (saved.changes or unwrapping(saved.stored)):
        raise UserError(
            f"{key}={model.path} has names or sizes in its files that vLLM does not take. "
            f"Set {engine.section}.name=torch, or load and save the model again."
        )
    return warnings


def _has_classifier(config: PretrainedConfig) -> bool:
    return type(config) in AutoModelForSequenceClassification._model_mapping


def check_critic(
    path: str,
    trust_remote_code: bool,
    policy: PretrainedConfig,
    policy_tokenizer: PreTrainedTokenizerBase,
    overrides: Overrides | None = None,
) -> list[str]:
    model = load_config(path, trust_remote_code, overrides)
    auto_class = scoring_class(model, path)
    check_kind(path, model, "critic.model.path")
    saved = SavedModel(path, trust_remote_code, auto_class, uses_head=False, overrides=overrides)
    warnings = check_weights(saved, "critic.model.path")
    # Added tokens, such as a reward model's padding, are never in a response.
    critic_tokenizer = load_tokenizer(path, trust_remote_code)
    if not policy_tokenizer.get_vocab().items() <= critic_tokenizer.get_vocab().items():
        raise UserError(
            f"critic.model.path={path} has another vocabulary than the policy, whose token ids it would "
            "read. Give a model of the policy's family."
        )
    # Rows past the tokenizer's last token are padding, of which a family's sizes have different amounts.
    known, needed = _vocabulary(saved.config), min(_vocabulary(policy), len(policy_tokenizer))
    if 0 < known < needed:
        raise UserError(
            f"critic.model.path={path} knows only {known} tokens, and the policy has {needed}. "
            "Resize the critic's embeddings."
        )
    return warnings


def check_prompts(config: Config, model: PretrainedConfig, prompts: Sequence[Prompt]) -> list[str]:
    text, vocabulary = model.get_text_config(), _vocabulary(model)
    for prompt in prompts:
        if vocabulary and (token := max(prompt.token_ids)) >= vocabulary:
            raise UserError(
                f"{prompt.data_row.where}: the prompt has token {token}, but the model knows only "
                f"{vocabulary} tokens. Save the model with its own tokenizer, or resize its embeddings."
            )
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    longest, response = max(len(prompt.token_ids) for prompt in prompts), config.data.max_response_length
    if not limit or limit < 0 or longest + response <= limit:
        return []
    problem = (
        f"The longest prompt ({longest} tokens) and data.max_response_length={response} are more than "
        f"the model's {limit} positions. Lower that key or data.max_prompt_length."
    )
    # Rotary positions go on past the length that a model was trained for. A table ends, and so does vLLM.
    if not getattr(text, "rope_parameters", None) or config.actor_rollout_ref.rollout.name == "vllm":
        raise UserError(problem)
    return [problem]


def image_settings(
    config: Config,
    model: PretrainedConfig,
    options: dict[str, Any],
    most: int,
    has_critic: bool,
    trains_tower: bool,
) -> ImageSettings:
    """`most` is the most images in a prompt."""
    policy = config.actor_rollout_ref.model
    if most and config.actor_rollout_ref.rollout.server_url:
        raise UserError(
            f"Images cannot be sent to {ROLLOUT}.server_url. Remove that key, to sample on the run's devices."
        )
    if most and has_critic:
        path, trusted, _ = critic_model(config)
        if load_config(path, trusted).model_type != model.model_type:
            raise UserError(
                f"The prompts have images, so critic.model.path={path} must be a {model.model_type} model "
                "too."
            )
    return ImageSettings(from_anywhere(policy.path), options, not trains_tower, most)


def keys_unused_when_unpacked(config: Config, engine: str) -> list[str]:
    keys = (*_FAST_PATH_KEYS, *(_TORCH_ENGINE_KEYS if engine == "torch" else ()))
    return changed_but_unused(config, keys, "the model runs one sequence at a time")
