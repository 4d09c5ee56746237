"""What a model's config tells about whether it can serve a run. Checks raise, or return notes."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trainer.config.idle import changed_but_idle
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.machine import from_anywhere
from trainer.prompts import Prompt
from trainer.worker_settings import critic_model
from workers.critic import scoring_class
from workers.families import VISION_PARTS, reads_images
from workers.images import ImageSettings
from workers.loading import load_config, load_tokenizer

_PASS_KEYS = ("log_prob_micro_batch_size_per_gpu", "log_prob_max_token_len_per_gpu")
_FAST_PATH_KEYS = (
    *(f"{ACTOR}.{name}" for name in ("ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu")),
    *(f"{section}.{name}" for section in (ROLLOUT, REF) for name in _PASS_KEYS),
    f"{ACTOR}.loss_chunk_size",
)
_TORCH_ENGINE_KEYS = (f"{ROLLOUT}.gpu_memory_utilization", f"{ROLLOUT}.max_num_batched_tokens")


def check_kind(path: str, model: PretrainedConfig, key: str = f"{MODEL}.path") -> list[str]:
    if getattr(model, "quantization_config", None):
        raise UserError(f"{key}={path} is quantised, and cannot be trained. Give the model's full weights.")
    if reads_images(model):
        return []
    own_code = "AutoModelForCausalLM" in getattr(model, "auto_map", {})
    known = type(model) in AutoModelForCausalLM._model_mapping
    multimodal = hasattr(model, "vision_config")
    # transformers gives BERT and its kin a causal head, but their attention still sees the future.
    encoder = type(model) in AutoModelForMaskedLM._model_mapping and not getattr(model, "is_decoder", False)
    if multimodal and not (known or own_code):
        raise UserError(
            f"{key}={path} is a {model.model_type} model for text and images, which is not supported. "
            f"Give one of the types {', '.join(VISION_PARTS)}, or its language model, saved by itself."
        )
    if not (known or own_code) or encoder or model.is_encoder_decoder:
        raise UserError(
            f"{key}={path} is a {model.model_type} model and not a causal language model. "
            "Give a model that generates text from left to right."
        )
    if multimodal and known:
        loaded = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.model_type)
        if loaded not in (model.architectures or ()):
            return [f"Only the language model of {path} is trained and saved, as a {loaded}."]
    return []


def check_critic(path: str, trust_remote_code: bool, policy_tokenizer: PreTrainedTokenizerBase) -> None:
    model = load_config(path, trust_remote_code)
    scoring_class(model, path)
    check_kind(path, model, "critic.model.path")
    # Added tokens, such as a reward model's padding, are never in a response.
    if (
        not policy_tokenizer.get_vocab().items()
        <= load_tokenizer(path, trust_remote_code).get_vocab().items()
    ):
        raise UserError(
            f"critic.model.path={path} has another vocabulary than the policy, whose token ids it would "
            "read. Give a model of the policy's family."
        )


def check_prompts(config: Config, model: PretrainedConfig, prompts: Sequence[Prompt]) -> list[str]:
    text = model.get_text_config()
    vocabulary = getattr(text, "vocab_size", None)
    for prompt in prompts:
        if vocabulary and (token := max(prompt.token_ids)) >= vocabulary:
            raise UserError(
                f"{prompt.question.where}: the prompt has token {token}, but the model knows only "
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
    config: Config, model: PretrainedConfig, options: dict[str, Any], most: int, has_critic: bool
) -> ImageSettings:
    """`most` is the most images in a prompt."""
    own = config.actor_rollout_ref.model
    if most and config.actor_rollout_ref.rollout.server_url:
        raise UserError(
            f"Images cannot be sent to {ROLLOUT}.server_url. Remove that key, to sample on the run's devices."
        )
    if most and has_critic:
        path, trusted = critic_model(config)
        if load_config(path, trusted).model_type != model.model_type:
            raise UserError(
                f"The prompts have images, so critic.model.path={path} must be a {model.model_type} model "
                "too."
            )
    return ImageSettings(from_anywhere(own.path), options, own.freeze_vision_tower, most)


def keys_idle_on_the_plain_path(config: Config, engine: str) -> list[str]:
    keys = (*_FAST_PATH_KEYS, *(_TORCH_ENGINE_KEYS if engine == "torch" else ()))
    return changed_but_idle(config, keys, "the model runs one sequence at a time")
