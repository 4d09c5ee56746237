"""The shapes of the recipes' models, as folders without weights."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks.support.workloads import word_tokenizer

Shape = dict[str, Any]
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_WORDS = 256


def decoder(
    architecture: str,
    *,
    layers: int,
    hidden: int,
    inner: int,
    heads: tuple[int, int, int],
    vocabulary: int,
    positions: int = 32768,
    tied: bool = False,
    **more: Any,
) -> Shape:
    """`heads` are the query heads, the KV heads and their size."""
    return {
        "model_type": architecture.partition("For")[0].replace("Moe", "_moe").lower(),
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "tie_word_embeddings": tied,
        **more,
    }


_QWEN2, _LLAMA = "Qwen2ForCausalLM", "LlamaForCausalLM"
_SMOLLM2 = decoder(
    _LLAMA, layers=30, hidden=576, inner=1536, heads=(9, 3, 64), vocabulary=49152, positions=8192, tied=True
)
SHAPES: dict[str, Shape] = {
    "Qwen/Qwen2.5-1.5B-Instruct": decoder(
        _QWEN2, layers=28, hidden=1536, inner=8960, heads=(12, 2, 128), vocabulary=151936, tied=True
    ),
    "Qwen/Qwen2.5-3B-Instruct": decoder(
        _QWEN2, layers=36, hidden=2048, inner=11008, heads=(16, 2, 128), vocabulary=151936, tied=True
    ),
    "Qwen/Qwen2.5-7B-Instruct": decoder(
        _QWEN2, layers=28, hidden=3584, inner=18944, heads=(28, 4, 128), vocabulary=152064
    ),
    "mistralai/Mistral-Nemo-Instruct-2407": decoder(
        "MistralForCausalLM",
        layers=40,
        hidden=5120,
        inner=14336,
        heads=(32, 8, 128),
        vocabulary=131072,
        positions=131072,
        sliding_window=None,
    ),
    # Its config was not at hand. The recipe trains a 14B model, so Qwen3-14B's shape stands in.
    "NewEden/Snwy-SFT-GRPO-base": decoder(
        "Qwen3ForCausalLM", layers=40, hidden=5120, inner=17408, heads=(40, 8, 128), vocabulary=151936
    ),
    "Skywork/Skywork-Reward-Llama-3.1-8B": decoder(
        "LlamaForSequenceClassification",
        layers=32,
        hidden=4096,
        inner=14336,
        heads=(32, 8, 128),
        vocabulary=128256,
        positions=131072,
        num_labels=1,
    ),
    # Its own type is granitemoehybrid, but it has neither experts nor recurrent layers.
    "ibm-granite/granite-4.0-350m": decoder(
        "GraniteForCausalLM",
        layers=28,
        hidden=1024,
        inner=2048,
        heads=(16, 4, 64),
        vocabulary=100352,
        tied=True,
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM2,
    "HuggingFaceTB/SmolLM2-360M-Instruct": decoder(
        _LLAMA,
        layers=32,
        hidden=960,
        inner=2560,
        heads=(15, 5, 64),
        vocabulary=49152,
        positions=8192,
        tied=True,
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": _SMOLLM2 | {"vocab_size": 49280, "tie_word_embeddings": False, "pad_token_id": 2},
        "vision_config": {
            "num_hidden_layers": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "image_token_id": _WORDS,
    },
    # The sizes are those that transformers gives this model type by default.
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": {
        "model_type": "distilbert",
        "architectures": ["DistilBertForSequenceClassification"],
        "id2label": {0: "NEGATIVE", 1: "POSITIVE"},
    },
}


def write_shape(shape: Shape, folder: Path) -> None:
    """Write the config, with a small tokenizer and any image processor, which planning reads too."""
    AutoConfig.for_model(**shape, dtype="bfloat16", eos_token_id=0).save_pretrained(folder)
    tokenizer = word_tokenizer(_WORDS)
    if shape["model_type"] == "idefics3":
        tokenizer.add_tokens(_IMAGE_TOKENS, special_tokens=True)
        pixels = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 512}}
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 64}))
    tokenizer.save_pretrained(folder)
