"""Attention over a pack, in which responses share their prompt's keys and values.

For a prompt P with the responses A and B, the queries of each row see these keys:

            P        A        B
    P    causal
    A     all     causal
    B     all              causal

That mask is never built. Each `Segment` names its tokens and its prefix, and a kernel reads just those.
transformers calls this code through `mixing/hooks.py`, so a model's attention layers need no change.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from workers.model.layers import attention_kernels as kernels
from workers.model.layers.attention_kernels import Layer
from workers.native.attention import NativeAttention, segment_table
from workers.native.library import serves
from workers.packing import Segment


class PackedAttention:
    """Each segment attends to all of its prefix, and causally to itself. One serves all layers of a pass.

    It picks the fastest kernel for the device and the layer. None keeps a mask or the scores, so memory grows
    with the tokens and not with their square. With `masked` it takes the plainest, which needs no compiler.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, *, masked: bool = False) -> None:
        self._segments, self._device, self._masked = segments, device, masked
        self._chunked: dict[int, PackedAttention] = {}
        self._query_lengths = [len(segment.tokens) for segment in segments]
        self._key_lengths = [len(segment.prefix) + len(segment.tokens) for segment in segments]
        self._longest = max(self._query_lengths), max(self._key_lengths)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.chunk and layer.chunk < self._longest[1]:
            if layer.chunk not in self._chunked:
                segments = _within_chunks(self._segments, layer.chunk)
                self._chunked[layer.chunk] = PackedAttention(segments, self._device, masked=self._masked)
            return self._chunked[layer.chunk](layer, query, key, value)
        # On a CPU, both Cohort's kernel and torch's read a prompt's keys where they lie.
        if not self._masked and layer.softcap is None and serves(query):
            key, value = map(self._with_gathered, (key, value))
            return NativeAttention.apply(
                query, key, value, layer.sinks, self._table, layer.scale, layer.window
            )
        if not self._masked and kernels.has_merging_kernel(layer, query, self._longest[1]):
            key, value = map(self._with_gathered, (key, value))
            return kernels.MergedParts.apply(query, key, value, self._parts, layer.scale)
        # The other kernels want each sequence's keys in one piece: P, P A, P B.
        if self._repeats_keys or len(key) != sum(self._key_lengths):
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

    def _with_gathered(self, states: Tensor) -> Tensor:
        """Append a copy of each prefix that lies in several places, as deep in a prefix tree."""
        index = self._gathered[1]
        return torch.cat([states, kernels.Repeat.apply(states, index)]) if len(index) else states

    @cached_property
    def _gathered(self) -> tuple[list[tuple[range, range]], Tensor]:
        """Each segment's tokens and prefix after `_with_gathered`, and the indices of what that copies."""
        end, index = self._segments[-1].tokens.stop, list[int]()
        places: dict[Sequence[int], range] = {}
        for prefix in dict.fromkeys(segment.prefix for segment in self._segments):
            if isinstance(prefix, range):
                places[prefix] = prefix
            else:
                places[prefix] = range(end + len(index), end + len(index) + len(prefix))
                index += prefix
        runs = [(segment.tokens, places[segment.prefix]) for segment in self._segments]
        return runs, torch.tensor(index, dtype=torch.long)

    @cached_property
    def _table(self) -> Tensor:
        return segment_table(self._gathered[0])

    @cached_property
    def _parts(self) -> list[kernels.Part]:
        return kernels.parts_of(self._gathered[0])

    @cached_property
    def _key_runs(self) -> list[Sequence[int]]:
        return [run for segment in self._segments for run in (segment.prefix, segment.tokens) if run]

    @cached_property
    def _repeats_keys(self) -> bool:
        return any(one[-1] + 1 != other[0] for one, other in pairwise(self._key_runs))

    @cached_property
    def _key_index(self) -> Tensor:
        """[sum of key lengths]: for each segment, the indices of its prefix and then of its tokens."""
        runs = [
            torch.arange(run.start, run.stop) if isinstance(run, range) else torch.tensor(run)
            for run in self._key_runs
        ]
        return torch.cat(runs).to(self._device, non_blocking=True)

    @cached_property
    def _starts(self) -> Tensor:
        """[2, segments + 1]: the segments' boundaries among the queries, and among the repeated keys."""
        starts = [list(accumulate(sizes, initial=0)) for sizes in (self._query_lengths, self._key_lengths)]
        return torch.tensor(starts, dtype=torch.int32).to(self._device, non_blocking=True)


def _within_chunks(segments: Sequence[Segment], chunk: int) -> list[Segment]:
    """Cut segments where their positions pass a multiple of `chunk`, and drop the keys before that."""
    pieces = []
    for tokens, prefix in ((segment.tokens, segment.prefix) for segment in segments):
        inherited = len(prefix) % chunk
        first = chunk - inherited
        pieces.append(Segment(tokens[:first], prefix[-inherited:] if inherited else range(0)))
        pieces += [Segment(tokens[start : start + chunk]) for start in range(first, len(tokens), chunk)]
    return pieces
