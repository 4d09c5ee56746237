"""The rollout engine that needs only torch, for CPUs and GPUs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import UntypedStorage

from workers.errors import WorkerError
from workers.model.policy import Policy
from workers.ranks import Weights
from workers.requests import Completion, Request, by_prompt
from workers.rollout.engine import RolloutEngine
from workers.rollout.torch_engine.batching import SharedPromptBatch
from workers.rollout.torch_engine.cache import state_bytes, token_bytes
from workers.rollout.torch_engine.decoder import Capacity, Generated, stored_length
from workers.rollout.torch_engine.unpacked import UnpackedBatch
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
    """Runs one batch at a time, whose KV cache is sized for the requests that start it.

    A later request joins the batch if it fits that cache and has the same sampling parameters, and is
    queued for the next batch otherwise. An idle engine holds no cache, so training has the memory.
    """

    def __init__(self, policy: Policy, end_ids: frozenset[int], limits: EngineLimits) -> None:
        super().__init__()
        self._policy, self._end_ids, self._limits = policy, end_ids, limits
        self._batch: SharedPromptBatch | UnpackedBatch | None = None
        self._queued: list[Request] = []
        self._asleep = False
        # The memory that the engine has copied weights into, with its size.
        self._copies: list[tuple[UntypedStorage, int]] = []

    def sleep(self) -> list[Completion]:
        aborted = self.abort()
        for storage, _ in self._copies:
            storage.resize_(0)
        self._asleep = True
        return aborted

    @torch.no_grad()
    def _load(self, weights: Weights) -> None:
        for storage, size in self._copies if self._asleep else ():
            storage.resize_(size)
        model, copied = self._policy.model, []
        missing = dict(model.named_parameters())
        for name, weight in weights:
            target = missing.pop(name) if name in missing else model.get_buffer(name)
            # Beside the actor and in its precision, the engine reads the actor's memory.
            if target.data_ptr() != weight.data_ptr():
                copied.append(target.copy_(weight))
        if missing:
            raise RuntimeError(f"The weight sync left out {len(missing)} tensors, such as {min(missing)}")
        self._copies = [(storage, storage.nbytes()) for storage in storages(copied)]
        self._asleep = False

    def _add(self, requests: Sequence[Request]) -> None:
        if self._asleep:
            raise RuntimeError("The engine has no weights")
        # Nothing overtakes a queued request, which might otherwise wait for ever.
        self._queued += self._batch.take(requests) if self._batch and not self._queued else requests

    @torch.inference_mode()
    def _advance(self) -> tuple[list[Completion], int]:
        if not self._batch:
            self._batch = self._new_batch()
            self._queued = self._batch.take(self._queued)
        generated, tokens = self._batch.step()
        return self._hand_over(generated), tokens

    @torch.inference_mode()
    def _remove(self, ids: Collection[int]) -> list[Completion]:
        self._queued = [request for request in self._queued if request.id not in ids]
        return self._hand_over(self._batch.remove(ids)) if self._batch else []

    def _hand_over(self, generated: list[Generated]) -> list[Completion]:
        if self._batch and self._batch.is_empty:
            self._batch = None
        return [self._completion(*item) for item in generated]

    def _new_batch(self) -> SharedPromptBatch | UnpackedBatch:
        policy, limits, sampling = self._policy, self._limits, self._queued[0].sampling
        if not policy.shares_prompt:
            return UnpackedBatch(policy.model, self._end_ids, limits.running_responses)
        capacity = self._capacity([request for request in self._queued if request.sampling == sampling])
        end_ids = sampling.end_ids(self._end_ids)
        return SharedPromptBatch(policy, sampling, end_ids, capacity, limits.prefill_tokens)

    def _capacity(self, requests: Sequence[Request]) -> Capacity:
        """Fit as many rows as the memory holds with their prompts. What is left goes to further prompts."""
        groups, sampling = by_prompt(requests), requests[0].sampling
        group_size = max(sampling.n, *map(len, groups.values()))
        model, device = self._policy.model, self._policy.device
        memory = self._limits.memory_bytes
        if device.type == "cuda":
            # The weights and optimizer stay on the GPU, and prefill needs room beside the cache.
            memory = min(memory, int(0.8 * free_memory(device)))
        longest = max(sampling.longest_prompt or 0, *(len(prompt.token_ids) for prompt in groups))
        most_prompts = self._limits.running_responses if sampling.is_continuous else len(groups)
        config = model.config.get_text_config()
        anatomy = self._policy.anatomy
        prompt_bytes, row_bytes = (
            stored_length(length, device) * token_bytes(anatomy, model.dtype) + state_bytes(anatomy)
            for length in (longest, sampling.max_tokens)
        )
        # A scan's step makes a few temporaries of one layer's state.
        row_bytes += 4 * max((shape.numel() for shape in anatomy.states), default=0) * _SCORE_BYTES
        # A decode step also holds attention scores: for each row, and for every query slot of every prompt.
        scores = max((shape.heads for shape in anatomy.attention), default=0) * (
            longest + sampling.max_tokens
        )
        row_bytes += config.vocab_size * _SAMPLING_BYTES + 4 * scores * _SCORE_BYTES
        prompt_bytes += min(group_size, self._limits.running_responses) * scores * _SCORE_BYTES
        for rows in range(min(most_prompts * group_size, self._limits.running_responses), 0, -1):
            prompts = (memory - rows * row_bytes) // prompt_bytes
            if prompts >= math.ceil(rows / group_size):
                return Capacity(rows, min(prompts, rows, most_prompts), longest)
        raise WorkerError(
            f"Sampling one response needs {(prompt_bytes + row_bytes) / 2**20:,.1f} MiB, but the rollout has "
            f"{memory / 2**20:,.1f} MiB. Raise actor_rollout_ref.rollout.gpu_memory_utilization, or lower "
            "data.max_response_length or data.max_prompt_length."
        )
