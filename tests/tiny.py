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
