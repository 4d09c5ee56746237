"""Which models the shared prompt serves exactly, and what each does to its logits."""

from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PretrainedConfig

# A model type belongs here only if attention is its one way of mixing tokens, every part of its mask
# reaches the attention function as an argument, and the tests compare it with plain transformers.
SHARED_PROMPT_MODEL_TYPES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmoe",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)


@dataclass(frozen=True)
class VisionParts:
    """Names within the base model."""

    language_model: str
    tower: tuple[str, ...]


# The models that read images. Their attention is causal over an image's tokens too.
VISION_PARTS = {
    "idefics3": VisionParts("text_model", ("vision_model", "connector")),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), VisionParts("language_model", ("visual",))
    ),
}


def reads_images(config: PretrainedConfig) -> bool:
    return config.model_type in VISION_PARTS and unpacked_reason_for(config) is None


def model_class(config: PretrainedConfig) -> Any:
    """What loads the model as a policy."""
    return (
        transformers.AutoModelForImageTextToText
        if reads_images(config)
        else transformers.AutoModelForCausalLM
    )


def unpacked_reason_for(config: PretrainedConfig) -> str | None:
    """Why the model has to run one sequence at a time, or None if it can share the prompt."""
    if config.model_type in VISION_PARTS and type(config).__module__.startswith("transformers."):
        config = config.get_text_config()
    if config.model_type not in (*SHARED_PROMPT_MODEL_TYPES, *(f"{name}_text" for name in VISION_PARTS)):
        return f"the shared prompt is not verified for model type {config.model_type}"
    if not type(config).__module__.startswith("transformers."):
        return "the model brings its own code"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    return None


@dataclass(frozen=True)
class LogitTransform:
    """logits = softcap * tanh(scale * output of the head / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


def logit_transform(config: PretrainedConfig) -> LogitTransform:
    match config.model_type:
        case "cohere":
            return LogitTransform(scale=config.logit_scale)
        case "granite":
            return LogitTransform(scale=1 / config.logits_scaling)
        case "gemma2" | "gemma3_text":
            return LogitTransform(softcap=config.final_logit_softcapping)
    return LogitTransform()
