"""The floating-point operations that a pass needs, whichever way it is computed.

Only matrix multiplications count, at two operations a multiply-add. A group's prompt counts once, a
response's last token is no input, the head runs on response tokens alone, and attention covers the pairs that
its mask allows. A hybrid model's scans are left out.
 Whatever is computed twice to save memory counts once. Sampling costs one forward pass.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from workers.model.lora import is_adapter_weight
from workers.packing import GroupShape

_ATTENDING_LAYERS = ("full_attention", "hybrid", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Costs:
    """A model's multiply-adds."""

    # For each input token: in the model's own layers, and in a LoRA adapter, which alone then trains.
    layers: int
    adapter: int
    # For each response token.
    head: int
    # For a query and a key, in one layer.
    pair: int
    # How many layers attend within each window. With None, to every earlier token.
    windows: dict[int | None, int]


def costs_of(model: PreTrainedModel) -> Costs:
    """Count a model, which may be on the meta device. Of a vision model, only the text part counts."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    text_part = model if config is model.config else model.get_decoder()
    layers = adapter = 0
    for path, module in text_part.named_modules():
        if module is head or isinstance(module, nn.Embedding):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.ndim < 2 or name.endswith("bias"):
                continue
            used = round(weight.numel() * (_active_share(config) if ".experts." in name else 1))
            if is_adapter_weight(name):
                adapter += used
            else:
                layers += used
    pair = _pair(config)
    return Costs(layers, adapter, head.weight.numel(), pair, _windows(config) if pair else {})


def forward(costs: Costs, groups: Iterable[GroupShape]) -> int:
    inputs, predicted, attention = _sizes(costs, groups)
    return 2 * (inputs * (costs.layers + costs.adapter) + predicted * costs.head + attention)


def backward(costs: Costs, groups: Iterable[GroupShape]) -> int:
    """Each multiplication is needed once for its input's gradient, and once more if its weight trains."""
    inputs, predicted, attention = _sizes(costs, groups)
    base = inputs * costs.layers + predicted * costs.head
    return 2 * ((1 if costs.adapter else 2) * base + 2 * inputs * costs.adapter + 2 * attention)


def _sizes(costs: Costs, groups: Iterable[GroupShape]) -> tuple[int, int, int]:
    """Count the input tokens, the predicted tokens and the multiply-adds of attention."""
    inputs = predicted = pairs = 0
    for prompt, responses in groups:
        ends = [prompt + length - 1 for length in responses if length]
        inputs += prompt + sum(end - prompt for end in ends)
        predicted += sum(responses)
        for window, layers in costs.windows.items():
            shared = _pairs(prompt, window)
            pairs += layers * (shared + sum(_pairs(end, window) - shared for end in ends))
    return inputs, predicted, pairs * costs.pair


def _pairs(tokens: int, window: int | None) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen


def _first(config: PretrainedConfig, *names: str) -> int:
    """Families have different names for one size. 0 where it has none of them."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)


def _active_share(config: PretrainedConfig) -> float:
    experts = _first(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    active = _first(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return active / experts if active and experts else 1


def _pair(config: PretrainedConfig) -> int:
    if not (heads := _first(config, "num_attention_heads")):
        return 0
    key = _first(config, "qk_head_dim", "head_dim") or config.hidden_size // heads
    return heads * (key + (_first(config, "v_head_dim") or key))


def _windows(config: PretrainedConfig) -> dict[int | None, int]:
    window = _first(config, "sliding_window") or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attending = (kind for kind in kinds if kind in _ATTENDING_LAYERS)
    return dict(Counter(window if kind == "sliding_attention" else None for kind in attending))
