"""Whether a model can share the prompt."""

from transformers import PretrainedConfig

from workers.model.families import family_of, is_builtin


def unpacked_reason_for(config: PretrainedConfig) -> str | None:
    """Why the model has to run one sequence at a time, or None if it can share the prompt."""
    if family_of(config).vision and is_builtin(config):
        config = config.get_text_config()
    if not family_of(config).shares_prompt:
        return f"the shared prompt is not verified for model type {config.model_type}"
    if not is_builtin(config):
        return "the model brings its own code"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    return None
