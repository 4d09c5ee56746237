"""Continuous batching: admit waiting requests to the decoder as running ones finish."""

from collections import deque
from collections.abc import Collection, Sequence

from workers.model.policy import Policy
from workers.packing import GroupShape, TokenBudget, plan_micro_batches
from workers.requests import Request, SamplingParams, TokenPrompt, by_prompt
from workers.rollout.torch_engine.decoder import Capacity, Decoder, Generated, Row


class SharedPromptBatch:
    """A prompt is prefilled once, and keeps its slot in the cache until its last request ends."""

    def __init__(
        self,
        policy: Policy,
        sampling: SamplingParams,
        end_ids: frozenset[int],
        capacity: Capacity,
        prefill_tokens: int,
    ) -> None:
        self._sampling, self._capacity = sampling, capacity
        self._prefill_budget = TokenBudget(tokens=prefill_tokens)
        self._decoder = Decoder(policy, sampling, end_ids, capacity)
        self._waiting = deque[Request]()
        self._slots: dict[TokenPrompt, int] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._decoder.rows)

    def take(self, requests: Sequence[Request]) -> list[Request]:
        """Add the requests that this batch can run, and return the others."""
        others, groups = [], list(by_prompt(requests).items())
        # Prompts that run together are padded to the longest, so similar lengths go together. But where
        # requests keep arriving, a short prompt would never get its turn.
        if not self._sampling.is_continuous:
            groups.sort(key=lambda item: -len(item[0].token_ids))
        for prompt, group in groups:
            for request in group:
                if (
                    len(prompt.token_ids) <= self._capacity.prompt_length
                    and request.sampling == self._sampling
                ):
                    self._waiting.append(request)
                else:
                    others.append(request)
        return others

    def step(self) -> tuple[list[Generated], int]:
        """Prefill, or else decode. Returns what has finished, and the tokens that a step counts for."""
        if not (self._waiting and self._admit()):
            self._decoder.advance()
        return self._decoder.retire(), self._decoder.stride

    def remove(self, ids: Collection[int]) -> list[Generated]:
        self._waiting = deque(request for request in self._waiting if request.id not in ids)
        return self._decoder.remove([i for i, row in enumerate(self._decoder.rows) if row.request.id in ids])

    def _admit(self) -> bool:
        decoder, room = self._decoder, self._capacity.rows - len(self._decoder.rows)
        if not room:
            return False
        # A prompt's requests wait side by side, so only the first in line can still need an idle slot.
        in_use = {row.slot for row in decoder.rows} | {self._slots.get(self._waiting[0].prompt)}
        self._slots = {prompt: slot for prompt, slot in self._slots.items() if slot in in_use}
        free_slots = [slot for slot in reversed(range(self._capacity.prompts)) if slot not in in_use]
        rows, new_prompts = list[Row](), list[TokenPrompt]()
        while self._waiting and len(rows) < room:
            prompt = self._waiting[0].prompt
            if prompt not in self._slots:
                if not free_slots:
                    break
                self._slots[prompt] = free_slots.pop()
                new_prompts.append(prompt)
            rows.append(Row(self._waiting.popleft(), self._slots[prompt], len(prompt.token_ids)))

        for indices in self._micro_batches([len(prompt.token_ids) for prompt in new_prompts]):
            prompts = [new_prompts[index] for index in indices]
            decoder.prefill(prompts, [self._slots[prompt] for prompt in prompts])
        if fresh := [row for row in rows if not row.request.generated_ids]:
            decoder.admit(fresh)
        partial = [row for row in rows if row.request.generated_ids]
        lengths = [row.prompt_length + len(row.request.generated_ids) for row in partial]
        for indices in self._micro_batches(lengths):
            decoder.resume([partial[index] for index in indices])
        return bool(rows)

    def _micro_batches(self, lengths: list[int]) -> list[list[int]]:
        shapes = {index: GroupShape(length, [0]) for index, length in enumerate(lengths)}
        return [[index for index, _ in b.pieces] for b in plan_micro_batches(shapes, self._prefill_budget)]
