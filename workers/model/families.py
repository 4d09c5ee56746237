"""What Cohort knows about families of models, beyond what their configs state, and which class loads each.

A model needs no entry in `MODEL_FAMILIES` to train or to share the prompt. An entry turns on faster code or
images, or works round a quirk.
"""

import inspect
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PretrainedConfig


@dataclass(frozen=True)
class LogitTransform:
    """logits = softcap * tanh(scale * output of the head / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class ModelFamily:
    """The facts about a `model_type` that its config does not state. Tests compare each with transformers."""

    # Whether Cohort gives it images. Its attention must be causal over an image's tokens too.
    reads_images: bool = False
    # It is as often trained on text alone, so only rows with images put its tower to use.
    tower_on_demand: bool = False

    # Faster code that computes exactly what it does.
    # The names of the norm, MLP and attention classes that `layers/fused.py` may replace.
    fused_layers: tuple[str, ...] = ()
    # Its layers are those of `native/src/decode.cpp`.
    native_decode: bool = False
    # That step then reads `config.sliding_window`, where other families keep a window on each layer.
    window_in_config: bool = False

    # Quirks of transformers' code for it.
    # `generate` drops the KV cache at the length where the rotary frequencies would change.
    generate_drops_cache: bool = False
    # `generate` mixes up the rows of a batch.
    generate_mixes_rows: bool = False
    # Its LongRoPE reads `short_mscale` and `long_mscale`, as vLLM's does for every family.
    reads_longrope_mscale: bool = False


def _all_layers(prefix: str) -> tuple[str, ...]:
    return f"{prefix}RMSNorm", f"{prefix}MLP", f"{prefix}Attention"


MODEL_FAMILIES = {
    "cohere": ModelFamily(fused_layers=("CohereMLP",)),
    "deepseek_v3": ModelFamily(fused_layers=("DeepseekV3RMSNorm", "DeepseekV3MLP")),
    "glm4": ModelFamily(fused_layers=("Glm4RMSNorm",)),
    "glm4_moe": ModelFamily(fused_layers=("Glm4MoeRMSNorm", "Glm4MoeMLP")),
    "granite": ModelFamily(fused_layers=_all_layers("Granite")),
    "granitemoehybrid": ModelFamily(fused_layers=("GraniteMoeHybridRMSNorm", "GraniteMoeHybridAttention")),
    "lfm2": ModelFamily(fused_layers=("Lfm2RMSNorm", "Lfm2Attention")),
    "llama": ModelFamily(fused_layers=_all_layers("Llama"), native_decode=True),
    "ministral3": ModelFamily(fused_layers=_all_layers("Ministral3")),
    "mistral": ModelFamily(fused_layers=_all_layers("Mistral"), native_decode=True, window_in_config=True),
    "mixtral": ModelFamily(fused_layers=("MixtralRMSNorm", "MixtralAttention")),
    "olmo2": ModelFamily(fused_layers=("Olmo2MLP",)),
    "olmo3": ModelFamily(fused_layers=("Olmo3MLP",)),
    "olmoe": ModelFamily(fused_layers=_all_layers("Olmoe")),
    "phi3": ModelFamily(fused_layers=("Phi3RMSNorm",), generate_drops_cache=True),
    "qwen2": ModelFamily(fused_layers=_all_layers("Qwen2"), native_decode=True),
    "qwen3": ModelFamily(fused_layers=_all_layers("Qwen3"), native_decode=True),
    "qwen3_5_moe_text": ModelFamily(fused_layers=("Qwen3_5MoeMLP",)),
    "qwen3_5_text": ModelFamily(fused_layers=("Qwen3_5MLP",)),
    "qwen3_moe": ModelFamily(fused_layers=_all_layers("Qwen3Moe")),
    "qwen3_next": ModelFamily(fused_layers=("Qwen3NextMLP",)),
    "seed_oss": ModelFamily(fused_layers=("SeedOssRMSNorm", "SeedOssAttention")),
    "smollm3": ModelFamily(fused_layers=_all_layers("SmolLM3"), native_decode=True),
    "idefics3": ModelFamily(reads_images=True),
    "qwen2_vl": ModelFamily(reads_images=True, fused_layers=("Qwen2VLRMSNorm", "Qwen2MLP")),
    "qwen2_5_vl": ModelFamily(reads_images=True, fused_layers=("Qwen2_5_VLRMSNorm", "Qwen2MLP")),
    "qwen3_vl": ModelFamily(reads_images=True, fused_layers=("Qwen3VLTextRMSNorm", "Qwen3VLTextMLP")),
    "qwen3_vl_moe": ModelFamily(reads_images=True),
    "qwen3_5": ModelFamily(reads_images=True, tower_on_demand=True),
    "qwen3_5_moe": ModelFamily(reads_images=True, tower_on_demand=True),
    "glm4v": ModelFamily(reads_images=True, tower_on_demand=True),
    "phi4_multimodal": ModelFamily(generate_drops_cache=True),
    "phimoe": ModelFamily(generate_drops_cache=True, reads_longrope_mscale=True),
    "rwkv": ModelFamily(generate_mixes_rows=True),
}
IMAGE_TYPES = [name for name, family in MODEL_FAMILIES.items() if family.reads_images]
# Their published layers hold only what transformers loads, and vLLM calls their classes as transformers does.
_WITH_KNOWN_FILES = {
    *("cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "olmoe"),
    *("phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    *("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
}


def family_of(config: PretrainedConfig) -> ModelFamily:
    """Look up a model's family. The text config of a model that reads images has that model's other facts."""
    name = config.model_type
    if name not in MODEL_FAMILIES and name.removesuffix("_text") in IMAGE_TYPES:
        return replace(MODEL_FAMILIES[name.removesuffix("_text")], reads_images=False)
    return MODEL_FAMILIES.get(name, ModelFamily())


def is_builtin(config_or_module: object) -> bool:
    """Whether its class is transformers' own, as opposed to code that came with a model."""
    return type(config_or_module).__module__.startswith("transformers.")


def has_known_files(config: PretrainedConfig) -> bool:
    """Whether the model is transformers' own, of a family whose published files Cohort knows."""
    parts = (config, config.get_text_config())
    return is_builtin(config) and any(part.model_type in _WITH_KNOWN_FILES for part in parts)


def reads_images(config: PretrainedConfig) -> bool:
    return family_of(config).reads_images and is_builtin(config)


def always_reads_images(config: PretrainedConfig) -> bool:
    """Whether a run prepares it for images even if no row has any."""
    return reads_images(config) and not family_of(config).tower_on_demand


def is_wrapped(config: PretrainedConfig) -> bool:
    """Whether the model is a causal language model wrapped in towers for images or audio."""
    if "text_config" not in config.sub_configs or not is_builtin(config) or config.is_encoder_decoder:
        return False
    text = config.get_text_config()
    # PaliGemma reads its prompt in both directions.
    is_causal = getattr(text, "use_bidirectional_attention", None) not in (True, "all")
    kinds: tuple[Any, Any] = type(config), type(text)
    return is_causal and _continues_text(*kinds)


@cache
def _continues_text(kind: Any, text_kind: Any) -> bool:
    """Whether a config has a multimodal class that predicts next tokens, and needs no input but text."""
    if kind not in AutoModelForMultimodalLM._model_mapping:
        return False
    whole: Any = AutoModelForMultimodalLM._model_mapping[kind]
    inputs = inspect.signature(whole.forward).parameters
    required = {n for n, p in inputs.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD}
    predicts = "logits_to_keep" in inputs or text_kind in AutoModelForCausalLM._model_mapping
    return predicts and whole.can_generate() and required <= {"self", "input_ids"}


def has_text_only_class(config: PretrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` loads a wrapped model's language model alone, as it does for Qwen3.5."""
    if not is_wrapped(config) or type(config) not in AutoModelForCausalLM._model_mapping:
        return False
    causal: Any = AutoModelForCausalLM._model_mapping[type(config)]
    return causal.config_class is not type(config)


def model_class(config: PretrainedConfig) -> Any:
    """The transformers auto class that loads the model as a policy. A wrapped model is loaded whole."""
    return AutoModelForMultimodalLM if is_wrapped(config) else AutoModelForCausalLM
