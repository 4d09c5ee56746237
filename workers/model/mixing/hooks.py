"""Make a transformers model mix its tokens through the running pass's `Mixers`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, PreTrainedModel

from workers.errors import WorkerError
from workers.model.layers.attention_kernels import Layer
from workers.model.mixing.context import running
from workers.model.mixing.scans import install_scans

_IMPLEMENTATION = "cohort"


def install_mixers(model: PreTrainedModel) -> None:
    """From now on the language model runs only within `mixing`. A vision tower keeps its own attention."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    has_parts = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": _IMPLEMENTATION} if has_parts else _IMPLEMENTATION)
    if model.config.get_text_config()._attn_implementation != _IMPLEMENTATION:
        raise WorkerError("it does not attend through transformers' attention interface")
    install_scans(model)
    for module in model.modules():
        # Llama 4 scales some layers' queries by their index in the row, which in a pack is no position.
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module).update(attn_temperature_tuning=False, scales_by_position=True)


@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with states of [1, heads, tokens, size]."""
    current = running.get()
    assert current, "The model runs only within `mixing`"
    for name, given in (others | {"mask": attention_mask}).items():
        if isinstance(given, Tensor) and name != "position_ids":
            raise WorkerError(f"its attention takes the tensor `{name}`")
    mixers, positions = current
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(scale, softcap=softcap, sinks=s_aux, **_reach(module, others))
    if hasattr(module, "scales_by_position"):
        growth = torch.log1p(torch.floor((positions + 1.0) / module.floor_scale))
        query = (query * (growth[:, None] * module.attn_scale + 1)).to(query.dtype)
    # Latent attention has values of another size than its keys, which the fast kernels do not take.
    size = max(key.shape[-1], value.shape[-1])
    states = [
        part if part.shape[-1] == size else pad(part, (0, size - part.shape[-1]))
        for part in (query, key, value)
    ]
    output = mixers.attention(layer, *(part.squeeze(0).transpose(0, 1) for part in states))
    return (output if value.shape[-1] == size else output[..., : value.shape[-1]].contiguous()).unsqueeze(
        0
    ), None


def _reach(module: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """A layer's window or chunk. Some models put it only into their mask, which is never built here."""
    if "sliding_window" in arguments:
        return {"window": arguments["sliding_window"]}
    config: Any = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else "sliding_attention"
    if kind == "chunked_attention":
        return {"chunk": config.attention_chunk_size}
    return {"window": getattr(config, "sliding_window", None) or None} if kind == "sliding_attention" else {}
