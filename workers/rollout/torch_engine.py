"""The rollout engine that needs only torch, for CPUs and GPUs."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import UntypedStorage

from workers.errors import WorkerError
from workers.hardware import free_memory
from workers.matmul import packed_weights
from workers.offload import storages
from workers.packing import Budget, GroupShape, plan_micro_batches
from workers.policy import Policy
from workers.ranks import Weights
from workers.records import Group, Response
from workers.rollout.cache import TokenShape
from workers.rollout.decoder import Capacity, Decoder, Finished, Row, stored_length
from workers.rollout.engine import Request, Sampling
from workers.rollout.plain import generate_plain
from workers.rollout.sampling import finished_response, random_stream

# Logits, log-probs, their order and their running sum, for one row and one entry of the vocabulary.
_SAMPLING_BYTES = 32
_SCORE_BYTES = 4


@dataclass(frozen=True)
class EngineLimits:
    running_responses: int
    prefill_tokens: int
    memory_bytes: int


class TorchEngine:
    """Holds no cache between rollouts, so training has the memory and nothing stale can be reused."""

    def __init__(self, policy: Policy, end_ids: frozenset[int], limits: EngineLimits) -> None:
        self._policy, self._end_ids, self._limits = policy, end_ids, limits
        self._version = 0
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
        self._version, self._asleep = version, False

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        if self._asleep:
            raise RuntimeError("The engine has no weights")
        if not requests:
            return []
        end_ids = frozenset() if sampling.ignore_eos else self._end_ids
        if not self._policy.shares_prompt:
            return [self._plain_group(request, sampling, end_ids) for request in requests]
        capacity = self._capacity(requests, sampling)
        responses: dict[tuple[int, int], Response] = {}
        with packed_weights(self._policy, capacity.rows):
            for done in self._decode(requests, sampling, end_ids, capacity):
                response = finished_response(done.token_ids, done.logprobs, done.ended, self._version)
                responses[done.row.request, done.row.sample] = response
        return [
            Group(request.prompt_ids, [responses[index, sample] for sample in range(sampling.n)])
            for index, request in enumerate(requests)
        ]

    def _decode(
        self, requests: Sequence[Request], sampling: Sampling, end_ids: frozenset[int], capacity: Capacity
    ) -> Iterator[Finished]:
        decoder = Decoder(self._policy, sampling, end_ids, capacity)
        # Prompts that run together are padded to the longest, so similar lengths go together.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        waiting = deque((index, sample) for index in order for sample in range(sampling.n))
        slots: dict[int, int] = {}
        finished: Counter[int] = Counter()
        while waiting or decoder.rows:
            free_slots = sorted(set(range(capacity.prompts)) - set(slots.values()), reverse=True)
            rows: list[Row] = []
            while waiting and len(decoder.rows) + len(rows) < capacity.rows:
                index, sample = waiting[0]
                if index not in slots:
                    if not free_slots:
                        break
                    slots[index] = free_slots.pop()
                rows.append(Row(index, sample, slots[index], len(requests[index].prompt_ids)))
                waiting.popleft()
            if rows:
                self._start(decoder, rows, requests, sampling)
            else:
                decoder.advance()
            for done in decoder.retire():
                finished[done.row.request] += 1
                if finished[done.row.request] == sampling.n:
                    del slots[done.row.request]
                yield done

    def _start(
        self, decoder: Decoder, rows: list[Row], requests: Sequence[Request], sampling: Sampling
    ) -> None:
        # A group's first row brings its prompt. Later ones find it in the cache.
        shapes = {i: GroupShape(row.prompt_length, [0]) for i, row in enumerate(rows) if row.sample == 0}
        for batch in plan_micro_batches(shapes, Budget(tokens=self._limits.prefill_tokens)):
            firsts = [rows[i] for i, _ in batch.pieces]
            decoder.prefill(
                [requests[row.request].prompt_ids for row in firsts], [row.slot for row in firsts]
            )
        streams = [random_stream(requests[row.request], row.sample, sampling.max_tokens) for row in rows]
        decoder.admit(rows, torch.stack(streams))

    def _capacity(self, requests: Sequence[Request], sampling: Sampling) -> Capacity:
        """As many rows as the memory holds with their prompts; what is left goes to further prompts."""
        model, device = self._policy.model, self._policy.device
        memory = self._limits.memory_bytes
        if device.type == "cuda":
            # The weights and optimizer stay on the GPU, and prefill needs room beside the cache.
            memory = min(memory, int(0.8 * free_memory(device)))
        longest = max(len(request.prompt_ids) for request in requests)
        token_bytes = TokenShape.of(model.config, model.dtype).bytes
        prompt_bytes = stored_length(longest, device) * token_bytes
        row_bytes = stored_length(sampling.max_tokens, device) * token_bytes
        # A decode step also holds attention scores: for each row, and for every lane of every prompt.
        scores = model.config.num_attention_heads * (longest + sampling.max_tokens)
        row_bytes += model.config.vocab_size * _SAMPLING_BYTES + 4 * scores * _SCORE_BYTES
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

    def _plain_group(self, request: Request, sampling: Sampling, end_ids: frozenset[int]) -> Group:
        responses: list[Response] = []
        # transformers' RWKV mixes up the rows of a batch when it decodes.
        at_once = 1 if self._policy.model.config.model_type == "rwkv" else self._limits.running_responses
        for start in range(0, sampling.n, at_once):
            samples = range(start, min(start + at_once, sampling.n))
            responses += generate_plain(
                self._policy.model, request, samples, sampling, end_ids, self._version
            )
        return Group(request.prompt_ids, responses)
