"""Attention over a pack, in which responses share their prompt's keys and values.

For a prompt P with the responses A and B, the queries of each row see these keys:

            P        A        B
    P    causal
    A     all     causal
    B     all              causal

That mask is never built. Each `Segment` names its tokens and its prefix, and a kernel reads just those.
transformers calls this code through its `AttentionInterface`, so a model's attention layers need no change.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from workers.model.layers import attention_kernels as kernels
from workers.model.layers.attention_kernels import Layer
from workers.native.attention import NativeAttention, segment_table
from workers.native.library import serves
from workers.packing import Segment

_IMPLEMENTATION = "cohort"


class Attention(Protocol):
    """How the tokens of one forward pass see each other: as a pack, or through a rollout engine's cache."""

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The query and the result are [tokens, heads, size], and key and value [tokens, KV heads, size]."""


class PackedAttention:
    """Each segment attends to all of its prefix, and causally to itself. One serves all layers of a pass.

    It picks the fastest kernel for the device and the layer. None keeps a mask or the scores, so memory grows
    with the tokens and not with their square.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._query_lengths = [len(segment.tokens) for segment in segments]
        self._key_lengths = [len(segment.prefix) + len(segment.tokens) for segment in segments]
        self._longest = max(self._query_lengths), max(self._key_lengths)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # On a CPU, both Cohort's kernel and torch's read a prompt's keys where they lie.
        if layer.softcap is None and serves(query):
            return NativeAttention.apply(query, key, value, self._table, layer.scale, layer.window)
        if kernels.has_merging_kernel(layer, query, self._longest[1]):
            return kernels.MergedParts.apply(query, key, value, self._parts, layer.scale)
        # The other kernels want each sequence's keys in one piece: P, P A, P B.
        if len(self._key_index) > len(key):
            key, value = (kernels.Repeat.apply(states, self._key_index) for states in (key, value))
        if kernels.has_varlen_kernel(layer, query):
            return kernels.attend_varlen(layer, query, key, value, self._starts, self._longest)
        sequences = zip(
            query.split(self._query_lengths),
            key.split(self._key_lengths),
            value.split(self._key_lengths),
            strict=True,
        )
        return torch.cat([kernels.attend_masked(layer, *states) for states in sequences])

    @cached_property
    def _table(self) -> Tensor:
        return segment_table(self._segments)

    @cached_property
    def _parts(self) -> list[kernels.Part]:
        return kernels.parts_of(self._segments)

    @cached_property
    def _key_index(self) -> Tensor:
        """[sum of key lengths]: for each segment, the indices of its prefix and then of its tokens."""
        runs = [run for segment in self._segments for run in (segment.prefix, segment.tokens)]
        index = torch.cat([torch.arange(run.start, run.stop) for run in runs])
        return index.to(self._device, non_blocking=True)

    @cached_property
    def _starts(self) -> Tensor:
        """[2, segments + 1]: the segments' boundaries among the queries, and among the repeated keys."""
        starts = [list(accumulate(sizes, initial=0)) for sizes in (self._query_lengths, self._key_lengths)]
        return torch.tensor(starts, dtype=torch.int32).to(self._device, non_blocking=True)


def install_attention(model: PreTrainedModel) -> None:
    """Make the model attend through the `Attention` that each forward pass gets as `cohort_attention=`."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    has_parts = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": _IMPLEMENTATION} if has_parts else _IMPLEMENTATION)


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
    """transformers calls this in each layer, with states of [1, heads, tokens, size]."""
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)  # type: ignore[arg-type]
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return cohort_attention(layer, query, key, value).unsqueeze(0), None
