"""Which models the shared prompt serves exactly, and what each does to its logits."""

from dataclasses import dataclass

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
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)


def plain_path_reason(config: PretrainedConfig) -> str | None:
    """Why the model has to run one sequence at a time, or None if it can share the prompt."""
    if config.model_type not in SHARED_PROMPT_MODEL_TYPES:
        return f"the shared prompt is not verified for model type {config.model_type}"
    if not type(config).__module__.startswith("transformers."):
        return "the model brings its own code"
    if getattr(config, "use_bidirectional_attention", False):
        return "the model's attention is not causal"
    rope = config.rope_parameters or {}
    # Models with several kinds of layer hold one set of parameters for each kind.
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = str(parameters.get("rope_type"))
        if "dynamic" in kind or kind == "longrope":
            return f"{kind} position scaling depends on the longest sequence of a batch"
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
