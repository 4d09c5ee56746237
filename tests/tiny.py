"""Tiny random models of real architectures, and a byte-level tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"]
PAD, BOS, EOS, TURN, END = range(len(SPECIAL_TOKENS))
VOCABULARY = len(SPECIAL_TOKENS) + 256

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Windows are shorter than most test prompts, and caps low enough to bite.
_MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARING_FAMILIES = {
    "llama": {"model_type": "llama"},
    "llama-tied-biased": {"model_type": "llama", "tie_word_embeddings": True, "attention_bias": True},
    "llama-dynamic-rope": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 6},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, **_MIXED_LAYERS},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gemma2": {
        "model_type": "gemma2",
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
        **_MIXED_LAYERS,
    },
    "gemma": {"model_type": "gemma", "tie_word_embeddings": False},
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 4, **_MIXED_LAYERS},
    "granite": {"model_type": "granite", "logits_scaling": 2.0, "attention_multiplier": 0.5},
    "cohere": {"model_type": "cohere", "logit_scale": 0.5},
    "olmo2": {"model_type": "olmo2"},
    "phi3": {"model_type": "phi3", "sliding_window": 6},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 6},
    "olmoe": {"model_type": "olmoe", "num_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"model_type": "qwen3_moe", "mlp_only_layers": [0], **_EXPERTS},
    "gpt2": {"model_type": "gpt2"},
    "opt": {"model_type": "opt", "ffn_dim": 48, "init_std": 0.2, "dropout": 0.5},
    "qwen2_moe": {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 16, **_EXPERTS},
}
PLAIN_FAMILIES = {
    "bloom": {"model_type": "bloom", "hidden_dropout": 0.5},
    "mamba": {"model_type": "mamba", "state_size": 4},
}
FAMILIES = SHARING_FAMILIES | PLAIN_FAMILIES


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, pad_token="<pad>", adds_bos=True):
    """One token a byte. Like Llama's, it puts a start token before plain text unless `adds_bos` is off."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad_token,
        chat_template=chat_template,
    )


def tiny_config(model_type="llama", **settings):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        # Far above the usual 0.02, so that attention is sharp and a wrong mask changes the result.
        "initializer_range": 0.2,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return AutoConfig.for_model(model_type, **{**shape, **settings})


def save_tiny_model(folder, model_type="llama", tokenizer=None, auto_class=AutoModelForCausalLM, **settings):
    """Write a seeded random model and its tokenizer as a transformers folder, and return the path."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto_class.from_config(tiny_config(model_type, **settings)).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)
