"""Tiny random models with towers for images or audio round a language model, saved as published ones are."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForMultimodalLM
from transformers.core_model_loading import revert_weight_conversion

from tests.tiny import BOS, EOS, PAD, VOCABULARY, tiny_tokenizer

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "head_dim": 16,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT = _TOWER | {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
WRAPPED_FAMILIES = {
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 8},
        "tie_word_embeddings": False,
        # The usual one is a byte here.
        "image_token_index": VOCABULARY,
    },
    "gemma3": {
        "text_config": _TEXT | _WINDOWS | {"query_pre_attn_scalar": 4},
        "vision_config": _VIT | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": _TEXT
        | {"sliding_window": 5, "layer_types": _WINDOWS["layer_types"] * 2, "num_hidden_layers": 4}
        | {"num_kv_shared_layers": 2, "global_head_dim": 16, "final_logit_softcapping": 2.0}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16},
    },
    "qwen3_5": {"text_config": _DELTA_NET, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {
        "text_config": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": _QWEN_TOWER,
    },
    "llama4": {
        "text_config": _TEXT
        | {"intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": 6}
        | {"no_rope_layer_interval": 2, "floor_scale": 4},
        "vision_config": _VIT
        | {"intermediate_size": 64, "vision_output_dim": 16}
        | {"projector_input_dim": 16, "projector_output_dim": 16},
    },
    "mllama": {
        "text_config": {name: size for name, size in _TEXT.items() if name != "head_dim"}
        | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "image_size": 28}
        | {"num_hidden_layers": 1, "num_global_layers": 1}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
    },
    "voxtral": {
        "text_config": _TEXT | {"model_type": "llama"},
        "audio_config": _TOWER | {"num_mel_bins": 8, "max_source_positions": 8},
    },
}


def tiny_wrapped_config(family, **text_settings):
    settings = copy.deepcopy(WRAPPED_FAMILIES[family])
    settings["text_config"] |= text_settings
    return AutoConfig.for_model(family, **settings)


def save_tiny_wrapped_model(folder, family, dtype=torch.float32, tokenizer=None, **text_settings):
    """Write a seeded random model, its tokenizer and a processor's file, and return the path."""
    folder = Path(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = tiny_wrapped_config(family, **text_settings)
        model = AutoModelForMultimodalLM.from_config(config, dtype=dtype)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                # The state then decays slowly, so that a lost prompt shows.
                weight.data.fill_(-3)
        model.save_pretrained(folder)
        save_file(_as_published(model), folder / "model.safetensors", {"format": "pt"})
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return str(folder)


def _as_published(model):
    """Published files differ from those that transformers writes for a new model."""
    family = model.config.model_type
    tensors = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    if family.startswith("qwen3_5"):
        # Experts are stacked, and there is a layer for multi-token prediction.
        return tensors | {"mtp.fc.weight": torch.randn(32, 64).to(model.dtype)}
    tensors = {name: t.contiguous() for name, t in revert_weight_conversion(model, tensors).items()}
    if family == "gemma3":
        return {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): t for name, t in tensors.items()}
    return tensors
