"""The sampler's keys and values: one copy for each prompt, and a row for each running response."""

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
    key_heads: int
    head_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, config: PretrainedConfig, dtype: torch.dtype) -> "TokenShape":
        config = config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_hidden_layers, config.num_key_value_heads, head_size, dtype)

    @property
    def bytes(self) -> int:
        return self.layers * 2 * self.key_heads * self.head_size * self.dtype.itemsize

    def allocate(self, slots: int, length: int, device: torch.device) -> Tensor:
        """[layers, keys or values, slots, key heads, length, head size].

        Unused places are zero, since a masked NaN would still spoil a product.
        """
        shape = (self.layers, 2, slots, self.key_heads, length, self.head_size)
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
            for span, own in zip(self._spans, states.split([s.length for s in self._spans]), strict=True):
                rows[span.row, :, : span.length] = own.transpose(0, 1)
                parts += [prompts[span.slot, :, : span.prompt_length].transpose(0, 1), own]
            joined.append(torch.cat(parts))
        return self._attention(layer, query, *joined)


class DecodeAttention:
    """One new token for each running response, which attends to its prompt and to its own row.

    The queries of a group sit side by side in lanes, so that one product reads the prompt for all
    of them. `prompts` and `responses` are the parts of the cache in use; the tensors are [rows].
    """

    def __init__(
        self,
        prompts: Tensor,
        responses: Tensor,
        *,
        slot: Tensor,
        lane: Tensor,
        lanes: int,
        prompt_length: Tensor,
        offset: Tensor,
    ) -> None:
        self._prompts, self._responses = prompts, responses
        self._prompt_length, self._offset = prompt_length, offset
        self._masks: dict[int | None, Tensor] = {}
        # A unit is one key head of one row. Its places are worked out once, for all layers.
        rows, (slots, key_heads) = torch.arange(len(slot), device=slot.device), prompts.shape[2:4]
        self._new = (rows[:, None], torch.arange(key_heads, device=slot.device), offset[:, None])
        self._in_lanes = ((slot[:, None] * key_heads + self._new[1]) * lanes + lane[:, None]).flatten()
        # A lane without a row repeats the first unit's work, which nothing reads.
        # Where spare rows share a lane with a running one, that comes first.
        units = torch.arange(len(self._in_lanes), device=slot.device)
        self._of_lanes = slot.new_zeros(slots * key_heads * lanes)
        self._of_lanes.scatter_reduce_(0, self._in_lanes, units, "amin", include_self=False)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own_keys, own_values = self._responses[layer.index]
        own_keys.index_put_(self._new, key)
        own_values.index_put_(self._new, value)
        prompt_keys, prompt_values = self._prompts[layer.index].flatten(1, 2)
        own_keys, own_values = own_keys.flatten(0, 1), own_values.flatten(0, 1)

        units = query.reshape(len(own_keys), -1, query.shape[2])
        on_prompt = self._through_lanes(_scores, units, prompt_keys)
        scores = torch.cat([on_prompt, _scores(units, own_keys)], dim=-1)
        if layer.softcap is None:
            scores = torch.add(self._mask(layer.window), scores, alpha=layer.scale)
        else:
            scores = cap_scores(scores * layer.scale, layer.softcap) + self._mask(layer.window)
        weights = scores.softmax(-1).to(value.dtype)
        to_prompt, to_own = weights.split_with_sizes([prompt_keys.shape[1], own_keys.shape[1]], dim=-1)
        output = self._through_lanes(torch.bmm, to_prompt, prompt_values).baddbmm_(to_own, own_values)
        return output.view(query.shape)

    def _through_lanes(
        self, product: Callable[[Tensor, Tensor], Tensor], units: Tensor, prompts: Tensor
    ) -> Tensor:
        """Each of [units, queries a key head, size] times its prompt's matrix."""
        lanes = units.index_select(0, self._of_lanes).view(len(prompts), -1, units.shape[2])
        return (
            product(lanes, prompts)
            .view(len(self._of_lanes), units.shape[1], -1)
            .index_select(0, self._in_lanes)
        )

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
