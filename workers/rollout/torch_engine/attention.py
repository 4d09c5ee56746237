"""Attention on the torch engine's cache. Each object serves one pass, and takes the layers in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from workers.model.attention import PackedAttention
from workers.model.layers.attention_kernels import Layer, additive_mask, attention_weights, cap_scores
from workers.packing import Pack, Segment
from workers.rollout.torch_engine.cache import Cache


class PrefillAttention:
    """Attends over a pack of prompts, and stores each one's keys and values in its slot."""

    def __init__(self, pack: Pack, slots: list[int], prompts: Cache, device: torch.device) -> None:
        self._attention = PackedAttention(pack.segments, device)
        self._prompts = iter(prompts.layers)
        lengths = torch.tensor([len(segment.tokens) for segment in pack.segments])
        self._slots = torch.tensor(slots).repeat_interleave(lengths).to(device)
        self._positions = torch.tensor(pack.positions, device=device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = next(self._prompts)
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

    def __init__(self, spans: Sequence[Span], prompts: Cache, responses: Cache, device: torch.device) -> None:
        self._spans, self._prompts, self._responses = spans, iter(prompts.layers), iter(responses.layers)
        segments, end = [], 0
        for span in spans:
            start, end = end + span.prompt_length, end + span.prompt_length + span.length
            segments.append(Segment(range(start, end), range(start - span.prompt_length, start)))
        self._attention = PackedAttention(segments, device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        joined = []
        for states, prompts, rows in zip(
            (key, value), next(self._prompts), next(self._responses), strict=True
        ):
            parts = []
            for span, new in zip(self._spans, states.split([s.length for s in self._spans]), strict=True):
                rows[span.row, :, : span.length] = new.transpose(0, 1)
                parts += [prompts[span.slot, :, : span.prompt_length].transpose(0, 1), new]
            joined.append(torch.cat(parts))
        return self._attention(layer, query, *joined)


class _Units:
    """A unit is one KV head of one row. Its places are worked out once for all layers of so many heads."""

    def __init__(self, slot: Tensor, query_slot: Tensor, slots: int, query_slots: int, kv_heads: int) -> None:
        self.rows = torch.arange(len(slot), device=slot.device)[:, None]
        self.heads = torch.arange(kv_heads, device=slot.device)
        first_query = (slot[:, None] * kv_heads + self.heads) * query_slots
        self._to_query = (first_query + query_slot[:, None]).flatten()
        # A query slot without a row repeats the first unit's work, which nothing reads.
        # Where spare rows share a query slot with a running one, that comes first.
        units = torch.arange(len(self._to_query), device=slot.device)
        self._from_query = slot.new_zeros(slots * kv_heads * query_slots)
        self._from_query.scatter_reduce_(0, self._to_query, units, "amin", include_self=False)

    def by_prompt(self, matmul: Callable[[Tensor, Tensor], Tensor], units: Tensor, prompts: Tensor) -> Tensor:
        """Each of [units, queries a KV head, size] times its prompt's matrix."""
        queries = units.index_select(0, self._from_query).view(len(prompts), -1, units.shape[2])
        results = matmul(queries, prompts).view(len(self._from_query), units.shape[1], -1)
        return results.index_select(0, self._to_query)


class DecodeAttention:
    """One new token for each running response, which attends to its prompt and to its own row.

    A group's queries sit side by side in query slots, so that one matrix multiplication reads the prompt
    for all of them. `prompts` and `responses` are the parts of the cache in use; the tensors are [rows].
    """

    def __init__(
        self,
        prompts: Cache,
        responses: Cache,
        *,
        slot: Tensor,
        query_slot: Tensor,
        query_slots: int,
        prompt_length: Tensor,
        offset: Tensor,
    ) -> None:
        self._layers = zip(prompts.layers, responses.layers, strict=True)
        self._offset = offset[:, None]
        self._units = cache(partial(_Units, slot, query_slot, query_slots=query_slots))
        self._mask = cache(partial(_decode_mask, prompt_length[:, None], self._offset))

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prompts, responses = next(self._layers)
        _, slots, kv_heads, prompt_room, size = prompts.shape
        units = self._units(slots, kv_heads=kv_heads)
        for rows, new in zip(responses, (key, value), strict=True):
            rows.index_put_((units.rows, units.heads, self._offset), new)
        (prompt_keys, prompt_values), (row_keys, row_values) = prompts.flatten(1, 2), responses.flatten(1, 2)
        mask = self._mask(prompt_room, row_keys.shape[1], kv_heads, layer.window, layer.chunk)

        queries = query.reshape(len(row_keys), -1, size)
        scores = torch.cat(
            [units.by_prompt(_scores, queries, prompt_keys), _scores(queries, row_keys)], dim=-1
        )
        if layer.softcap is None:
            scores = torch.add(mask, scores, alpha=layer.scale)
        else:
            scores = cap_scores(scores * layer.scale, layer.softcap) + mask
        sinks = None if layer.sinks is None else layer.sinks.view(kv_heads, -1, 1).repeat(len(query), 1, 1)
        weights = attention_weights(scores, sinks).to(value.dtype)
        to_prompt, to_row = weights.split_with_sizes([prompt_room, row_keys.shape[1]], dim=-1)
        output = units.by_prompt(torch.bmm, to_prompt, prompt_values).baddbmm_(to_row, row_values)
        return output.view(query.shape)


def _decode_mask(
    prompt_length: Tensor,
    offset: Tensor,
    prompt_room: int,
    response_room: int,
    kv_heads: int,
    window: int | None,
    chunk: int | None,
) -> Tensor:
    """Twice [rows, 1] -> [units, 1, keys], with the prompt's keys before the response's."""
    in_prompt, in_response = (
        torch.arange(room, device=offset.device) for room in (prompt_room, response_room)
    )
    position = prompt_length + offset
    visible = torch.cat([in_prompt < prompt_length, in_response <= offset], dim=1)
    if window or chunk:
        distance = torch.cat([position - in_prompt, offset - in_response], dim=1)
        visible &= distance < (position % chunk + 1 if chunk else window or 0)
    return additive_mask(visible, torch.float32).repeat_interleave(kv_heads, 0)[:, None]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[units, queries, size], [units, keys, size] -> float32 [units, queries, keys]."""
    if queries.is_cuda and queries.dtype != torch.float32:
        # Rounding the scores would widen the gap to the actor, whose kernel keeps them in float32.
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries, keys.mT).float()
