"""A tiny random model of any of transformers' types, made by shrinking whichever sizes its config has."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.tiny import BOS, EOS, PAD, VOCABULARY, tiny_tokenizer

SHARING_TYPES = """
    afmoe apertus arcee aria_text axk1 bamba biogpt bitnet cohere cohere2 cohere2_moe cwm deepseek_v2
    deepseek_v3 diffllama dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon_h1 flex_olmo gemma gemma2
    gemma3_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox
    gpt_oss granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text
    hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe kimi_linear laguna lfm2 lfm2_moe llama
    llama4_text longcat_flash mamba2 mellum mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral
    mixtral nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt persimmon phi phi3 phimoe
    qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 solar_open
    stablelm starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
# One of each kind of layer, for `make test`.
QUICK_TYPES = (
    "deepseek_v3",
    "gemma4_text",
    "gpt_oss",
    "lfm2",
    "llama4_text",
    "nemotron_h",
    "mistral3",
    "phi",
    "qwen3_5_text",
)

# Windows, chunks and caps are small enough to bite.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size n_embd d_model word_embed_proj_dim": 32,
    "intermediate_size intermediate_size_mlp prefix_dense_intermediate_size": 48,
    "ffn_dim ffn_hidden_size n_inner": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank": 16,
    "num_hidden_layers n_layer n_layers num_layers": 2,
    "num_attention_heads n_head n_heads linear_num_value_heads linear_num_heads": 4,
    "num_key_value_heads linear_num_key_heads": 2,
    "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim hidden_size_per_layer_input": 8,
    "linear_key_head_dim linear_value_head_dim linear_head_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim": 8,
    "mamba_d_state ssm_state_size state_size": 4,
    "mamba_n_groups n_groups": 2,
    "mamba_chunk_size chunk_size": 8,
    "sliding_window attention_chunk_size": 5,
    "floor_scale": 3,
    "max_position_embeddings": 2048,
    "initializer_range init_std": 0.2,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4}
_OWN = {
    "gpt_oss": _LOCAL,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope", "logits_scaling": 2.0},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "mamba2": {"num_heads": 8, "num_hidden_layers": 1},
    "kimi_linear": _HYBRID,
    "olmo_hybrid": _HYBRID,
    "dots1": {"n_shared_experts": 1},
    "hyperclovax": {"logits_scaling": 2.0},
    "qwen2_moe": {"use_sliding_window": True, **_LOCAL},
    "olmo3": _LOCAL,
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 512.0,
            "original_max_position_embeddings": 4,
            "llama_4_scaling_beta": 0.5,
        }
    },
    "llama4_text": {"no_rope_layer_interval": 2},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _LOCAL["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "final_logit_softcapping": 2.0,
    },
}


def config_of_type(model_type, **settings):
    kind = CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(kind)}
    sizes = {name: size for names, size in _SIZES.items() for name in names.split() if name in fields}
    latent = _LATENT if "kv_lora_rank" in fields else {}
    return kind(**sizes | latent | _OWN.get(model_type, {}) | settings)


def save_model_of_type(folder, model_type, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of_type(model_type, **settings))
        vary_vectors(model)
        model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def vary_vectors(model):
    """Biases and sinks start at zero, where leaving them out would not show."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # The state then decays slowly, so that a lost prompt shows in every token.
            weight.fill_(-3)
        elif weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))
