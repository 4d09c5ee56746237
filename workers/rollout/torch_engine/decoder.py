"""The running responses of one batch, held on the device and advanced together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workers.model.layers.experts import has_experts
from workers.model.mixing.context import Mixers
from workers.model.policy import Policy
from workers.model.vision import Feed
from workers.packing import Pack
from workers.requests import Request, SamplingParams, StopRule, TokenPrompt
from workers.rollout.sampling import choose_tokens, random_stream
from workers.rollout.torch_engine.attention import (
    DecodeAttention,
    PrefillAttention,
    ResumeAttention,
    Span,
)
from workers.rollout.torch_engine.cache import Cache
from workers.rollout.torch_engine.graphs import Replayer
from workers.rollout.torch_engine.native_step import NativeStep, has_native_step
from workers.rollout.torch_engine.recurrence import DecodeRecurrence, SpanRecurrence

# On a GPU the host polls the rows only this often, since each poll stalls the device.
_GPU_STEPS_BETWEEN_POLLS = 16
# On a GPU lengths are rounded up to this, so that one captured graph serves many steps.
_GPU_LENGTH_STEP = 64


@dataclass(frozen=True)
class Capacity:
    rows: int
    prompts: int
    prompt_length: int


@dataclass
class Row:
    """A running response."""

    request: Request
    slot: int
    prompt_length: int
    # Tokens drawn so far. On a GPU this may run past an end token.
    drawn: int = 1


class Generated(NamedTuple):
    """A request's new tokens, and whether the last one stops it."""

    request: Request
    token_ids: list[int]
    logprobs: list[float]
    stopped: bool


@dataclass(frozen=True)
class _Extent:
    """How much of each store a step touches."""

    rows: int
    slots: int
    query_slots: int
    prompt_length: int
    response_length: int


def stored_length(length: int, device: torch.device) -> int:
    return length + -length % _GPU_LENGTH_STEP if device.type == "cuda" else length


def _rounded_count(count: int, most: int) -> int:
    """Up by less than a quarter, to one of four sizes in each doubling."""
    unit = 1 << max(0, count.bit_length() - 3)
    return min(count + -count % unit, most)


class Decoder:
    """Running rows always fill the first places of every store, so a step works on plain slices."""

    def __init__(
        self, policy: Policy, sampling: SamplingParams, end_ids: frozenset[int], capacity: Capacity
    ) -> None:
        self.rows: list[Row] = []
        self._policy, self._sampling = policy, sampling
        self._device = device = policy.device
        dtype = policy.model.get_output_embeddings().weight.dtype
        self._prompts = Cache.allocate(
            policy.anatomy, dtype, capacity.prompts, stored_length(capacity.prompt_length, device), device
        )
        self._responses = Cache.allocate(
            policy.anatomy, dtype, capacity.rows, stored_length(sampling.max_tokens, device), device
        )
        vocabulary, width = policy.model.get_output_embeddings().weight.shape
        self._last_hidden = torch.zeros(capacity.prompts, width, dtype=dtype, device=device)
        # How far the positions after each prompt are from a plain count of its tokens.
        self._shifts = torch.zeros(capacity.prompts, dtype=torch.long, device=device)
        self._is_end = torch.isin(torch.arange(vocabulary), torch.tensor(sorted(end_ids))).to(device)

        per_token = (capacity.rows, sampling.max_tokens)
        self._tokens = torch.zeros(per_token, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(per_token, device=device)
        self._uniforms = torch.zeros(per_token, dtype=torch.float64, device=device)
        # The length at a row's first end token, or 0 before it has one.
        self._end = torch.zeros(capacity.rows, dtype=torch.long, device=device)
        # Slot, query slot, prompt length and tokens drawn, for each row.
        self._layout = torch.zeros(4, capacity.rows, dtype=torch.long, device=device)
        # On some GPUs the experts' kernel reads its sizes on the host, which a graph cannot hold.
        self._replayer = Replayer[_Extent]() if device.type == "cuda" and not has_experts(policy) else None
        self._native = NativeStep(policy, self._prompts, self._responses) if has_native_step(policy) else None

    @property
    def stride(self) -> int:
        """The most tokens that one `advance` draws."""
        return _GPU_STEPS_BETWEEN_POLLS if self._device.type == "cuda" else 1

    def prefill(self, prompts: Sequence[TokenPrompt], slots: list[int]) -> None:
        pack = Pack()
        spans = [pack.add(prompt.token_ids, images=prompt.images) for prompt in prompts]
        feed = self._policy.feed(pack)
        mixers = Mixers(
            PrefillAttention(pack, slots, self._prompts, self._device),
            SpanRecurrence(self._prompts, slots, list(map(len, spans)), continues=False),
        )
        hidden = self._policy.hidden_states(feed, mixers)
        self._last_hidden[slots] = hidden[[span[-1] for span in spans]]
        self._shifts[slots] = self._shifts.new_tensor([feed.shifts.get(span, 0) for span in spans])

    def admit(self, rows: list[Row]) -> None:
        """Start rows whose prompts are prefilled, by drawing their first token."""
        places = self._append(rows)
        logits = self._policy.logits(self._last_hidden[[row.slot for row in rows]])
        self._draw(logits, places, torch.zeros(len(rows), dtype=torch.long, device=self._device))

    def resume(self, rows: list[Row]) -> None:
        """Start rows from the tokens that their requests have already. Their prompts are prefilled."""
        token_ids, positions, spans = list[int](), list[int](), list[Span]()
        for place, row in enumerate(rows, self._append(rows).start):
            prefix = row.request.generated_ids
            row.drawn = len(prefix)
            self._tokens[place, : row.drawn] = torch.tensor(prefix)
            # The last token is fed by the next step.
            if fed := prefix[:-1]:
                token_ids += fed
                positions += range(row.prompt_length, row.prompt_length + len(fed))
                spans.append(Span(row.slot, row.prompt_length, place, len(fed)))
        if spans:
            slots = [span.slot for span in spans for _ in range(span.length)]
            inputs = torch.tensor([token_ids, positions, slots], device=self._device)
            feed = Feed(inputs[0], inputs[1] + self._shifts[inputs[2]])
            places, lengths = [span.row for span in spans], [span.length for span in spans]
            mixers = Mixers(
                ResumeAttention(spans, self._prompts, self._responses, self._device),
                SpanRecurrence(self._responses, places, lengths, continues=True),
            )
            self._policy.hidden_states(feed, mixers)

    def advance(self) -> None:
        """Draw one more token for every row, or on a GPU several."""
        drawn = max(row.drawn for row in self.rows)
        steps = min(self.stride, self._sampling.max_tokens - drawn)
        query_slots: Counter[int] = Counter()
        layout = []
        for row in self.rows:
            layout.append((row.slot, query_slots[row.slot], row.prompt_length, row.drawn))
            query_slots[row.slot] += 1
            row.drawn += steps
        rows, slots, widest = len(layout), max(query_slots) + 1, max(query_slots.values())
        if self._replayer:
            # Exact counts would need a new graph whenever a row ends. Spare rows copy the first one's slots.
            rows, slots = _rounded_count(rows, len(self._end)), _rounded_count(slots, len(self._shifts))
            widest = _rounded_count(widest, max(widest, self._sampling.n))
            layout += [(*layout[0][:3], 1)] * (rows - len(layout))
        self._layout[:, :rows] = torch.tensor(layout).T.to(self._device)
        extent = _Extent(
            rows=rows,
            slots=slots,
            query_slots=widest,
            prompt_length=stored_length(max(row.prompt_length for row in self.rows), self._device),
            response_length=stored_length(drawn + steps - 1, self._device),
        )
        if self._replayer:
            self._replayer.run(self._step, extent, steps)
        else:
            for _ in range(steps):
                self._step(extent)

    def retire(self) -> list[Generated]:
        """Take out the rows that have ended or reached the limit."""
        ends = self._end[: len(self.rows)].tolist()
        if self._sampling.stop and self.rows:
            ends = self._end_at_stop_strings(self._sampling.stop, ends)
        places = [i for i, row in enumerate(self.rows) if ends[i] or row.drawn >= row.request.limit]
        return self.remove(places)

    def remove(self, places: list[int]) -> list[Generated]:
        """Take out these rows, as far as they have got."""
        if not places:
            return []
        stores = (store[places].cpu() for store in (self._end, self._tokens, self._logprobs))
        generated = []
        for place, end, tokens, logprobs in zip(places, *stores, strict=True):
            row = self.rows[place]
            # On a GPU, a row may have run past its own limit too.
            new = slice(len(row.request.generated_ids), min(int(end) or row.drawn, row.request.limit))
            stopped = int(end) == new.stop
            generated.append(Generated(row.request, tokens[new].tolist(), logprobs[new].tolist(), stopped))
        self._close_gaps(places)
        return generated

    def _append(self, rows: list[Row]) -> slice:
        places = slice(len(self.rows), len(self.rows) + len(rows))
        self.rows += rows
        self._uniforms[places] = torch.stack([random_stream(row.request) for row in rows]).to(self._device)
        self._end[places] = 0
        for of_rows, of_prompts in zip(self._responses.states, self._prompts.states, strict=True):
            of_rows[places] = of_prompts[[row.slot for row in rows]]
        return places

    def _end_at_stop_strings(self, stop: StopRule, ends: list[int]) -> list[int]:
        tokens = self._tokens[: len(self.rows), : max(row.drawn for row in self.rows)].cpu().numpy()
        for place, row in enumerate(self.rows):
            start = row.request.turn_start
            turn = tokens[place, start : ends[place] or row.drawn]
            if end := stop.find(turn, row.drawn - self.stride - start):
                self._end[place] = ends[place] = start + end
        return ends

    def _close_gaps(self, places: list[int]) -> None:
        remaining = len(self.rows) - len(places)
        gaps = [place for place in places if place < remaining]
        movers = sorted(set(range(remaining, len(self.rows))) - set(places))
        if gaps:
            length = max(self.rows[mover].drawn for mover in movers)
            target, source = torch.tensor([gaps, movers], device=self._device)
            # Layer by layer, so that the temporary copy stays small.
            caches = self._responses.first(len(self.rows), length).by_slot()
            for store in (self._tokens, self._logprobs, self._uniforms, self._end, *caches):
                store[target] = store[source]
        for gap, mover in zip(gaps, movers, strict=True):
            self.rows[gap] = self.rows[mover]
        del self.rows[remaining:]

    def _step(self, extent: _Extent) -> None:
        """Reads and writes only tensors that outlive it, and never waits for the device."""
        places = slice(extent.rows)
        slot, query_slot, prompt_length, drawn = self._layout[:, places]
        offset = drawn - 1
        token_ids = self._tokens[places].gather(1, offset[:, None])[:, 0]
        feed = Feed(token_ids, prompt_length + offset + self._shifts[slot])
        if self._native:
            logits = self._native.logits(feed, slot, prompt_length, offset)
        else:
            responses = self._responses.first(extent.rows, extent.response_length)
            attention = DecodeAttention(
                self._prompts.first(extent.slots, extent.prompt_length),
                responses,
                slot=slot,
                query_slot=query_slot,
                query_slots=extent.query_slots,
                prompt_length=prompt_length,
                offset=offset,
            )
            hidden = self._policy.hidden_states(feed, Mixers(attention, DecodeRecurrence(responses)))
            logits = self._policy.logits(hidden)
        self._draw(logits, places, drawn)
        drawn += 1

    def _draw(self, logits: Tensor, places: slice, index: Tensor) -> None:
        column = index[:, None]
        tokens, logprobs = choose_tokens(
            logits, self._uniforms[places].gather(1, column)[:, 0], self._sampling
        )
        self._tokens[places].scatter_(1, column, tokens[:, None])
        self._logprobs[places].scatter_(1, column, logprobs[:, None])
        end = self._end[places]
        end.copy_(torch.where(self._is_end[tokens] & (end == 0), index + 1, end))
