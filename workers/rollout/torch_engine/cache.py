"""The torch engine's KV cache: one copy for each prompt, and a row for each running response."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from workers.model.attention import PackedAttention
from workers.model.layers.attention_kernels import Layer, additive_mask, cap_scores
from workers.packing import Pack, Segment


@dataclass(frozen=True)
class TokenShape:
    """What the cache holds for one token."""

    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, config: PretrainedConfig, dtype: torch.dtype) -> "TokenShape":
        config = config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_hidden_layers, config.num_key_value_heads, head_size, dtype)

    @property
    def bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    def allocate(self, slots: int, length: int, device: torch.device) -> Tensor:
        """[layers, keys or values, slots, KV heads, length, head size].

        Unused places are zero, since a masked NaN would still spoil a matrix multiplication.
        """
        shape = (self.layers, 2, slots, self.kv_heads, length, self.head_size)
        if device.type != "cpu":
            return torch.zeros(shape, dtype=self.dtype, device=device)
        # numpy's zeros take up memory only once written, and most responses end well before the limit.
        zeros = np.zeros(math.prod(shape) * self.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(zeros).view(self.dtype).view(shape)


class PrefillAttention:
    """Attends over a pack of prompts, and stores each one's keys and values in its slot."""

    def __init__(self, pack: Pack, slots: list[int], prompts: Tensor) -> None:
        self._attention = PackedAttention(pack.segments, prompts.device)
        self._prompts = prompts
        lengths = torch.tensor([len(segment.tokens) for segment in pack.segments])
        self._slots = torch.tensor(slots).repeat_interleave(lengths).to(prompts.device)
        self._positions = torch.tensor(pack.positions, device=prompts.device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._prompts[layer.index]
        keys[self._slots, :, self._positions] = key
        values[self._slots, :, self._positions] = value
        return self._attention(layer, query, key, value)


@dataclass(frozen=True)
class Span:
    """The first tokens of a response, and where its prompt and its own row are in the cache."""

    slot: int
    prompt_length: int
    row: int
    length: int


class ResumeAttention:
    """Attends over spans that follow cached prompts, and stores each one's keys and values in its row."""

    def __init__(self, spans: Sequence[Span], prompts: Tensor, responses: Tensor) -> None:
        self._spans, self._prompts, self._responses = spans, prompts, responses
        segments, end = [], 0
        for span in spans:
            start, end = end + span.prompt_length, end + span.prompt_length + span.length
            segments.append(Segment(range(start, end), range(start - span.prompt_length, start)))
        self._attention = PackedAttention(segments, prompts.device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        joined = []
        for states, prompts, rows in zip(
            (key, value), self._prompts[layer.index], self._responses[layer.index], strict=True
        ):
            parts = []
            for span, new in zip(self._spans, states.split([s.length for s in self._spans]), strict=True):
                rows[span.row, :, : span.length] = new.transpose(0, 1)
                parts += [prompts[span.slot, :, : span.prompt_length].transpose(0, 1), new]
            joined.append(torch.cat(parts))
        return self._attention(layer, query, *joined)


class DecodeAttention:
    """One new token for each running response, which attends to its prompt and to its own row.

    A group's queries sit side by side in query slots, so that one matrix multiplication reads the prompt
    for all of them. `prompts` and `responses` are the parts of the cache in use; the tensors are [rows].
    """

    def __init__(
        self,
        prompts: Tensor,
        responses: Tensor,
        *,
        slot: Tensor,
        query_slot: Tensor,
        query_slots: int,
        prompt_length: Tensor,
        offset: Tensor,
    ) -> None:
        self._prompts, self._responses = prompts, responses
        self._prompt_length, self._offset = prompt_length, offset
        self._masks: dict[int | None, Tensor] = {}
        # A unit is one KV head of one row. Its places are worked out once, for all layers.
        rows, (slots, kv_heads) = torch.arange(len(slot), device=slot.device), prompts.shape[2:4]
        self._new = (rows[:, None], torch.arange(kv_heads, device=slot.device), offset[:, None])
        first_query = (slot[:, None] * kv_heads + self._new[1]) * query_slots
        self._to_query = (first_query + query_slot[:, None]).flatten()
        # A query slot without a row repeats the first unit's work, which nothing reads.
        # Where spare rows share a query slot with a running one, that comes first.
        units = torch.arange(len(self._to_query), device=slot.device)
        self._from_query = slot.new_zeros(slots * kv_heads * query_slots)
        self._from_query.scatter_reduce_(0, self._to_query, units, "amin", include_self=False)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        row_keys, row_values = self._responses[layer.index]
        row_keys.index_put_(self._new, key)
        row_values.index_put_(self._new, value)
        prompt_keys, prompt_values = self._prompts[layer.index].flatten(1, 2)
        row_keys, row_values = row_keys.flatten(0, 1), row_values.flatten(0, 1)

        units = query.reshape(len(row_keys), -1, query.shape[2])
        on_prompt = self._by_prompt(_scores, units, prompt_keys)
        scores = torch.cat([on_prompt, _scores(units, row_keys)], dim=-1)
        if layer.softcap is None:
            scores = torch.add(self._mask(layer.window), scores, alpha=layer.scale)
        else:
            scores = cap_scores(scores * layer.scale, layer.softcap) + self._mask(layer.window)
        weights = scores.softmax(-1).to(value.dtype)
        to_prompt, to_row = weights.split_with_sizes([prompt_keys.shape[1], row_keys.shape[1]], dim=-1)
        output = self._by_prompt(torch.bmm, to_prompt, prompt_values).baddbmm_(to_row, row_values)
        return output.view(query.shape)

    def _by_prompt(
        self, matmul: Callable[[Tensor, Tensor], Tensor], units: Tensor, prompts: Tensor
    ) -> Tensor:
        """Each of [units, queries a KV head, size] times its prompt's matrix."""
        queries = units.index_select(0, self._from_query).view(len(prompts), -1, units.shape[2])
        results = matmul(queries, prompts).view(len(self._from_query), units.shape[1], -1)
        return results.index_select(0, self._to_query)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            prompt_length, offset = self._prompt_length[:, None], self._offset[:, None]
            in_prompt = torch.arange(self._prompts.shape[-2], device=offset.device)
            in_response = torch.arange(self._responses.shape[-2], device=offset.device)
            visible = torch.cat([in_prompt < prompt_length, in_response <= offset], dim=1)
            if window is not None:
                distance = torch.cat([prompt_length + offset - in_prompt, offset - in_response], dim=1)
                visible &= distance < window
            self._masks[window] = additive_mask(visible, torch.float32).repeat_interleave(
                self._prompts.shape[3], 0
            )[:, None]
        return self._masks[window]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[units, queries, size], [units, keys, size] -> float32 [units, queries, keys]."""
    if queries.is_cuda and queries.dtype != torch.float32:
        # Rounding the scores would widen the gap to the actor, whose kernel keeps them in float32.
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries, keys.mT).float()
