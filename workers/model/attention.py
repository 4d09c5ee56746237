"""Attention over a pack, in which responses share their prompt's keys and values.

It reaches unmodified transformers models through `AttentionInterface`: each forward pass is handed
an object that does the attending, and transformers builds no mask.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from workers.model.layers import attention_kernels as kernels
from workers.model.layers.attention_kernels import Layer, Part
from workers.native.attention import NativeAttention, has_native_kernel, segment_table
from workers.packing import Segment

_IMPLEMENTATION = "cohort"


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[tokens, heads, size] and twice [tokens, key heads, size] -> [tokens, heads, size]."""


@torch.compiler.disable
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
    has_parts = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": _IMPLEMENTATION} if has_parts else _IMPLEMENTATION)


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

    The queries are those of the segments' tokens, in order. No kernel keeps a mask or the scores.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._query_lengths = [len(segment.tokens) for segment in segments]
        self._key_lengths = [len(segment.prefix) + len(segment.tokens) for segment in segments]
        self._longest = max(self._query_lengths), max(self._key_lengths)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if has_native_kernel(layer, query):
            return NativeAttention.apply(query, key, value, self._table, layer)
        if kernels.has_merging_kernel(layer, query, self._longest[1]):
            return kernels.MergedParts.apply(query, key, value, self._parts, layer.scale)
        # The other kernels want each sequence's keys in one piece, so a prompt's are repeated.
        if len(self._key_index) > len(key):
            key, value = _Repeat.apply(key, self._key_index), _Repeat.apply(value, self._key_index)
        if kernels.has_varlen_kernel(layer, query):
            return kernels.attend_varlen(layer, query, key, value, self._starts, self._longest)
        segments = zip(
            query.split(self._query_lengths),
            key.split(self._key_lengths),
            value.split(self._key_lengths),
            strict=True,
        )
        return torch.cat([kernels.attend_masked(layer, *states) for states in segments])

    @cached_property
    def _table(self) -> Tensor:
        return segment_table(self._segments)

    @cached_property
    def _parts(self) -> list[Part]:
        """Neighbouring responses read their prompt in one call."""
        own, shared = list[Part](), list[Part]()
        for segment, end in zip(self._segments, accumulate(self._query_lengths), strict=True):
            start, prefix = end - len(segment.tokens), slice(segment.prefix.start, segment.prefix.stop)
            own.append(Part(slice(start, end), slice(segment.tokens.start, segment.tokens.stop), True))
            if segment.prefix:
                if shared and shared[-1].keys == prefix and shared[-1].queries.stop == start:
                    start = shared.pop().queries.start
                shared.append(Part(slice(start, end), prefix, False))
        return own + shared

    @cached_property
    def _key_index(self) -> Tensor:
        runs = [run for segment in self._segments for run in (segment.prefix, segment.tokens)]
        return torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(
            self._device, non_blocking=True
        )

    @cached_property
    def _starts(self) -> Tensor:
        starts = [list(accumulate(sizes, initial=0)) for sizes in (self._query_lengths, self._key_lengths)]
        return torch.tensor(starts, dtype=torch.int32).to(self._device, non_blocking=True)
