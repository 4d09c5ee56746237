"""Attention over a pack, in which responses share their prompt's keys and values.

It reaches unmodified transformers models through `AttentionInterface`: each forward pass is handed
an object that does the attending, and transformers builds no mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from workers.packing import Segment

_IMPLEMENTATION = "cohort"


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    index: int
    scale: float
    # A token sees itself and the `window - 1` before it.
    window: int | None
    softcap: float | None


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[tokens, heads, size] and twice [tokens, key heads, size] -> [tokens, heads, size]."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cohort_attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)  # type: ignore[arg-type]
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return cohort_attention(layer, query, key, value).unsqueeze(0), None


def install_attention(model: PreTrainedModel) -> None:
    """From now on, each forward pass of the model needs `cohort_attention=` an `Attention`."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    model.set_attn_implementation(_IMPLEMENTATION)


def cap_scores(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class _Repeat(torch.autograd.Function):
    """`states[index]`, summing gradients in float32: bfloat16 would lose bits with each response added."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None


class PackedAttention:
    """Each segment's queries meet the keys of its prefix and its own, under a causal mask aligned at the end.

    Only keys and values are repeated for each response. No mask ever spans more than one sequence.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._device = device
        self._query_lengths = [len(segment.tokens) for segment in segments]
        self._key_lengths = [len(segment.prefix) + len(segment.tokens) for segment in segments]
        runs = [run for segment in segments for run in (segment.prefix, segment.tokens)]
        self._key_index = torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(device)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self._key_index) > len(key):
            key, value = _Repeat.apply(key, self._key_index), _Repeat.apply(value, self._key_index)
        if _has_varlen_kernel(layer, query):
            return self._in_one_call(layer, query, key, value)
        segments = zip(
            query.split(self._query_lengths),
            key.split(self._key_lengths),
            value.split(self._key_lengths),
            strict=True,
        )
        return torch.cat([self._one_segment(layer, *states) for states in segments])

    @cached_property
    def _boundaries(self) -> Tensor:
        starts = [list(accumulate(sizes, initial=0)) for sizes in (self._query_lengths, self._key_lengths)]
        return torch.tensor(starts, dtype=torch.int32, device=self._device)

    def _in_one_call(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # torch 2.11 takes no flag for grouped queries, and later releases demand one.
        repeats = query.shape[1] // key.shape[1]
        output = varlen_attn(
            query,
            key.repeat_interleave(repeats, dim=1),
            value.repeat_interleave(repeats, dim=1),
            self._boundaries[0],
            self._boundaries[1],
            max(self._query_lengths),
            max(self._key_lengths),
            scale=layer.scale,
            window_size=(-1 if layer.window is None else layer.window - 1, 0),
        )
        assert isinstance(output, Tensor)
        return output

    def _one_segment(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = len(query), len(key)
        window = layer.window if layer.window is not None and layer.window < keys else None
        query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
        if layer.softcap is None:
            causal = queries == keys and window is None
            mask = None if causal else self._mask(queries, keys, window, query.dtype)
            output = scaled_dot_product_attention(
                query, key, value, attn_mask=mask, is_causal=causal, scale=layer.scale, enable_gqa=True
            )
        else:
            # No fused kernel in torch caps the scores.
            query = query.unflatten(1, (key.shape[1], -1))
            scores = (query @ key.unsqueeze(2).transpose(-1, -2)).float() * layer.scale
            scores = cap_scores(scores, layer.softcap) + self._mask(queries, keys, window, query.dtype)
            output = (scores.softmax(-1).to(value.dtype) @ value.unsqueeze(2)).flatten(1, 2)
        return output.squeeze(0).transpose(0, 1)

    def _mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive and kept, so that all layers save the same tensor for their backward pass."""
        if (queries, keys, window) not in self._masks:
            visible = torch.ones(queries, keys, dtype=torch.bool, device=self._device).tril_(keys - queries)
            if window is not None:
                visible.triu_(keys - queries - window + 1)
            self._masks[queries, keys, window] = additive_mask(visible, dtype)
        return self._masks[queries, keys, window]


def _has_varlen_kernel(layer: Layer, query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and layer.softcap is None
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 256
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )
