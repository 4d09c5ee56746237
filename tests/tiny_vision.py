"""Tiny random models that read images, with their real processors, and rows for them."""

import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from reward.records import DataRow
from tests.tiny import BOS, EOS, PAD, VOCABULARY, tiny_tokenizer
from trainer.data.images.tokens import ImageTokens
from trainer.data.rendering import Renderer
from workers.model.families import always_reads_images
from workers.model.files.loading import load_config, load_tokenizer
from workers.model.images import load_processor
from workers.records import Image

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_GLM_TOKENS = ["<|image|>", "<|video|>", "<|begin_of_image|>", "<|end_of_image|>"]
_GLM_TOKENS += ["<|begin_of_video|>", "<|end_of_video|>"]
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEXT = {
    "vocab_size": VOCABULARY + 8,
    "hidden_size": 128,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_ON_A_GRID = _TEXT | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_LATER_TOWER = _TOWER | {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 128}
_DEEP_TOWER = _LATER_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HALF_ROTATED = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_HALF_ON_A_GRID = _TEXT | {"rope_parameters": _HALF_ROTATED | {"mrope_section": [3, 3, 2]}}
# Published configs state what transformers takes for granted, and vLLM reads.
_INTERLEAVED = _TEXT | {"rope_parameters": _ON_A_GRID["rope_parameters"] | {"mrope_interleaved": True}}
_HYBRID = _TEXT | {"rope_parameters": _HALF_ON_A_GRID["rope_parameters"] | {"mrope_interleaved": True}}
_HYBRID |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_HYBRID_TOWER = _LATER_TOWER | {"num_position_embeddings": 16}
_NORMALISED = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
VISION_FAMILIES = {
    "idefics3": (
        _TEXT | {"model_type": "llama"},
        {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 4, "initializer_range": 0.1},
    ),
    "qwen2_vl": (_ON_A_GRID, _TOWER | {"embed_dim": 64, "hidden_size": 128, "mlp_ratio": 1}),
    "qwen2_5_vl": (_ON_A_GRID, _LATER_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_INTERLEAVED | {"head_dim": 32}, _DEEP_TOWER),
    "qwen3_vl_moe": (
        _INTERLEAVED | {"head_dim": 32, "norm_topk_prob": True} | _EXPERTS | {"moe_intermediate_size": 32},
        _DEEP_TOWER,
    ),
    "qwen3_5": (_HYBRID, _HYBRID_TOWER),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _HYBRID_TOWER),
    "glm4v": (_HALF_ON_A_GRID | {"attention_bias": True}, _LATER_TOWER | {"image_size": 16}),
}


def save_tiny_vision_model(folder, family):
    folder, tokenizer, (text, tower) = (
        Path(folder),
        tiny_tokenizer(chat_template=None),
        VISION_FAMILIES[family],
    )
    if family == "idefics3":
        tokens, place, own = _IDEFICS_TOKENS, "<image>", {"scale_factor": 2}
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        processor = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
        folder.mkdir(exist_ok=True)
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    elif family == "glm4v":
        tokens, place = _GLM_TOKENS, "<|begin_of_image|><|image|><|end_of_image|>"
        names = ("video", "image_start", "image_end", "video_start", "video_end")
        own = {f"{name}_token_id": VOCABULARY + 1 + index for index, name in enumerate(names)}
        sizes = {"size": {"shortest_edge": 128, "longest_edge": 4096}, "patch_size": 4}
        processor = {"image_processor_type": "Glm4vImageProcessor", **sizes, **_NORMALISED}
    else:
        tokens, place = _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"
        names = ("video_token_id", "vision_start_token_id", "vision_end_token_id")
        own = {name: VOCABULARY + 1 + index for index, name in enumerate(names)}
        sizes = {"size": {"shortest_edge": 64, "longest_edge": 2048}, "patch_size": 4}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", **sizes, **_NORMALISED}
    tokenizer.add_tokens(tokens, special_tokens=True)
    config = AutoConfig.for_model(
        family,
        text_config=json.loads(json.dumps(text)),
        vision_config=dict(tower),
        image_token_id=VOCABULARY,
        tie_word_embeddings=False,
        **own,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # The state then decays slowly, so that a lost image shows.
            weight.data.fill_(-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    template = _TEMPLATE.replace("PLACE", place)
    if not always_reads_images(config):
        # As their published templates do, it takes plain text too.
        template = template.replace("{% for part", "{{ m.content if m.content is string }}{% for part")
    # Where older published models keep it, and their tokenizers do not look.
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return str(folder)


def picture(width=24, height=16, seed=0, form="PNG"):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), form)
    return file.getvalue()


def our_prompt(folder, text, pictures, options=None):
    """The token ids and images, as a run makes them."""
    tokenizer = load_tokenizer(folder, False)
    tokens = ImageTokens(folder, load_config(folder, False), tokenizer, options or {})
    tokenizer.chat_template = tokens.chat_template
    (ids,) = Renderer(tokenizer, {}, tokens).encode(
        [DataRow("", [{"role": "user", "content": text}], None, {}, "")]
    )
    ids, spans = tokens.expand(ids, [PIL.Image.open(io.BytesIO(data)).size for data in pictures], "")
    return ids, list(map(Image, pictures, spans))


def plain_inputs(folder, text, pictures, **options):
    """What the model's own processor makes of the same."""
    processor, parts = load_processor(folder, load_tokenizer(folder, False)), []
    for piece in text.split("<image>"):
        parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
    rendered = processor.apply_chat_template(
        [{"role": "user", "content": parts[1:]}], add_generation_prompt=True
    )
    images = [[PIL.Image.open(io.BytesIO(data)) for data in pictures]] if pictures else None
    return processor(text=[rendered], images=images, add_special_tokens=False, return_tensors="pt", **options)


def plain_vision_model(folder, device="cpu"):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model.to(device).eval()


def plain_vision_scores(model, inputs, response_ids, temperature=1.0):
    response, inputs = torch.tensor([response_ids]), dict(inputs)
    start = inputs["input_ids"].shape[1]
    for name, more in (
        ("input_ids", response),
        ("attention_mask", response * 0 + 1),
        ("mm_token_type_ids", response * 0),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], more], dim=1)
    model.base_model.rope_deltas = None
    logits = model(**{name: value.to(model.device) for name, value in inputs.items()}).logits[
        0, start - 1 : -1
    ]
    distribution = torch.distributions.Categorical(logits=logits.float() / temperature)
    return distribution.log_prob(response[0].to(model.device)), distribution.entropy()
