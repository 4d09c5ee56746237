"""The rollout engine that needs only torch, for CPUs and GPUs."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import UntypedStorage

from workers.errors import WorkerError
from workers.model.policy import Policy
from workers.packing import GroupShape, TokenBudget, plan_micro_batches
from workers.ranks import Weights
from workers.records import Response
from workers.rollout.engine import Decoding, Place, Request, RolloutEngine, SamplingParams
from workers.rollout.sampling import finished_response, random_stream
from workers.rollout.torch_engine.cache import TokenShape
from workers.rollout.torch_engine.decoder import Capacity, Decoder, Finished, Row, stored_length
from workers.rollout.torch_engine.projections import prepared_for_decoding
from workers.rollout.torch_engine.unpacked import PlainDecoding
from workers.runtime.hardware import free_memory
from workers.runtime.offload import storages

# Logits, log-probs, their order and their running sum, for one row and one entry of the vocabulary.
_SAMPLING_BYTES = 32
_SCORE_BYTES = 4


@dataclass(frozen=True)
class EngineLimits:
    running_responses: int
    prefill_tokens: int
    memory_bytes: int


class TorchEngine(RolloutEngine):
    """Holds no cache between rollouts, so training has the memory and nothing stale can be reused."""

    def __init__(self, policy: Policy, end_ids: frozenset[int], limits: EngineLimits) -> None:
        self._policy, self._end_ids, self._limits = policy, end_ids, limits
        self.version = 0
        self._asleep = False
        # The memory that the engine has copied weights into, with its size.
        self._own: list[tuple[UntypedStorage, int]] = []

    def sleep(self) -> None:
        for storage, _ in self._own:
            storage.resize_(0)
        self._asleep = True

    @torch.no_grad()
    def load_weights(self, weights: Weights, version: int) -> None:
        for storage, size in self._own if self._asleep else ():
            storage.resize_(size)
        model, copied = self._policy.model, []
        waiting = dict(model.named_parameters())
        for name, weight in weights:
            own = waiting.pop(name) if name in waiting else model.get_buffer(name)
            # Beside the actor and in its precision, the engine reads the actor's own memory.
            if own.data_ptr() != weight.data_ptr():
                copied.append(own.copy_(weight))
        if waiting:
            raise RuntimeError(
                f"The weight sync left out {len(waiting)} tensors, such as {next(iter(waiting))}"
            )
        self._own = [(storage, storage.nbytes()) for storage in storages(copied)]
        self.version, self._asleep = version, False

    @torch.inference_mode()
    def decode(
        self, requests: Sequence[Request], places: Sequence[Place], sampling: SamplingParams
    ) -> Decoding:
        if self._asleep:
            raise RuntimeError("The engine has no weights")
        policy, limits = self._policy, self._limits
        end_ids = sampling.end_ids(self._end_ids)
        if not policy.shares_prompt:
            return PlainDecoding(
                policy.model, requests, places, sampling, end_ids, limits.running_responses, self.version
            )
        capacity = self._capacity(requests, sampling)
        return _SharedDecoding(
            policy, requests, places, sampling, end_ids, capacity, limits.prefill_tokens, self.version
        )

    def _capacity(self, requests: Sequence[Request], sampling: SamplingParams) -> Capacity:
        """As many rows as the memory holds with their prompts; what is left goes to further prompts."""
        model, device = self._policy.model, self._policy.device
        memory = self._limits.memory_bytes
        if device.type == "cuda":
            # The weights and optimizer stay on the GPU, and prefill needs room beside the cache.
            memory = min(memory, int(0.8 * free_memory(device)))
        longest = max(len(request.prompt_ids) for request in requests)
        config = model.config.get_text_config()
        token_bytes = TokenShape.of(config, model.dtype).bytes
        prompt_bytes = stored_length(longest, device) * token_bytes
        row_bytes = stored_length(sampling.max_tokens, device) * token_bytes
        # A decode step also holds attention scores: for each row, and for every lane of every prompt.
        scores = config.num_attention_heads * (longest + sampling.max_tokens)
        row_bytes += config.vocab_size * _SAMPLING_BYTES + 4 * scores * _SCORE_BYTES
        prompt_bytes += min(sampling.n, self._limits.running_responses) * scores * _SCORE_BYTES
        for rows in range(min(len(requests) * sampling.n, self._limits.running_responses), 0, -1):
            prompts = (memory - rows * row_bytes) // prompt_bytes
            if prompts >= math.ceil(rows / sampling.n):
                return Capacity(rows, min(prompts, rows, len(requests)), longest)
        raise WorkerError(
            f"Sampling one response needs {(prompt_bytes + row_bytes) / 2**20:,.1f} MiB, but the rollout has "
            f"{memory / 2**20:,.1f} MiB. Raise actor_rollout_ref.rollout.gpu_memory_utilization, or lower "
            "data.max_response_length or data.max_prompt_length."
        )


class _SharedDecoding:
    """Admits waiting responses as running ones retire. A prompt has a slot until its last one ends."""

    def __init__(
        self,
        policy: Policy,
        requests: Sequence[Request],
        places: Sequence[Place],
        sampling: SamplingParams,
        end_ids: frozenset[int],
        capacity: Capacity,
        prefill_tokens: int,
        version: int,
    ) -> None:
        self._requests, self._sampling, self._capacity, self._version = requests, sampling, capacity, version
        self._prefill_budget = TokenBudget(tokens=prefill_tokens)
        self._decoder = Decoder(policy, sampling, end_ids, capacity)
        self.stride = self._decoder.stride
        # Prompts that run together are padded to the longest, so similar lengths go together.
        self._waiting = deque(sorted(places, key=lambda place: -len(requests[place[0]].prompt_ids)))
        self._left = Counter(index for index, _ in places)
        self._slots: dict[int, int] = {}
        self._packing = ExitStack()
        parents = [policy.model, *policy.language_model.modules()]
        self._packing.enter_context(prepared_for_decoding(parents, capacity.rows))

    @torch.inference_mode()
    def step(self) -> dict[Place, Response]:
        if not self._admit():
            self._decoder.advance()
        finished = self._decoder.retire()
        for done in finished:
            self._left[done.row.request] -= 1
            if not self._left[done.row.request]:
                del self._slots[done.row.request]
        return self._responses(finished)

    @torch.inference_mode()
    def close(self) -> dict[Place, Response]:
        self._packing.close()
        running = self._decoder.read(range(len(self._decoder.rows)))
        del self._decoder
        return self._responses(running)

    def _admit(self) -> bool:
        decoder, requests = self._decoder, self._requests
        free_slots = sorted(set(range(self._capacity.prompts)) - set(self._slots.values()), reverse=True)
        rows: list[Row] = []
        new_prompts: dict[int, GroupShape] = {}
        while self._waiting and len(decoder.rows) + len(rows) < self._capacity.rows:
            index, sample = self._waiting[0]
            if index not in self._slots:
                if not free_slots:
                    break
                self._slots[index] = free_slots.pop()
                new_prompts[index] = GroupShape(len(requests[index].prompt_ids), [0])
            rows.append(Row(index, sample, self._slots[index], len(requests[index].prompt_ids)))
            self._waiting.popleft()
        for batch in plan_micro_batches(new_prompts, self._prefill_budget):
            indices = [index for index, _ in batch.pieces]
            decoder.prefill([requests[i] for i in indices], [self._slots[i] for i in indices])

        if fresh := [row for row in rows if not self._prefix(row)]:
            decoder.admit(fresh, self._uniforms(fresh))
        begun = {
            i: GroupShape(row.prompt_length + len(prefix), [0])
            for i, row in enumerate(rows)
            if (prefix := self._prefix(row))
        }
        for batch in plan_micro_batches(begun, self._prefill_budget):
            part = [rows[i] for i, _ in batch.pieces]
            decoder.resume(part, self._uniforms(part), list(map(self._prefix, part)))
        return bool(rows)

    def _prefix(self, row: Row) -> list[int]:
        return self._requests[row.request].prefix(row.sample)

    def _uniforms(self, rows: list[Row]) -> torch.Tensor:
        length = self._sampling.max_tokens
        return torch.stack([random_stream(self._requests[row.request], row.sample, length) for row in rows])

    def _responses(self, found: list[Finished]) -> dict[Place, Response]:
        responses = {}
        for done in found:
            new = slice(len(self._prefix(done.row)), None)
            response = finished_response(done.token_ids[new], done.logprobs[new], done.ended, self._version)
            responses[done.row.request, done.row.sample] = response
        return responses
