"""The bookkeeping of requests, which every rollout engine shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from workers.errors import WorkerError
from workers.ranks import Weights
from workers.records import FinishReason
from workers.requests import Completion, Request


class BaseEngine(ABC):
    """The request methods of `workers.interfaces.RolloutEngines`, which documents them."""

    def __init__(self) -> None:
        # Of the weights last loaded.
        self.version = 0
        self._unfinished: dict[int, Request] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        new = {request.id: request for request in requests}
        if len(new) < len(requests) or not new.keys().isdisjoint(self._unfinished):
            raise ValueError("Two unfinished requests have the same id")
        self._add(requests)
        self._unfinished |= new

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        """A forward pass cannot be interrupted, so an engine in this process ignores `timeout`."""
        completions, generated = list[Completion](), 0
        while self._unfinished and (max_tokens is None or generated < max_tokens):
            finished, tokens = self._advance()
            for completion in finished:
                del self._unfinished[completion.id]
            completions += finished
            generated += tokens
        return completions

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        return self.step(max_tokens, timeout)

    def abort(self, ids: Collection[int] | None = None) -> list[Completion]:
        wanted = set(self._unfinished if ids is None else ids)
        aborted = {id: Completion(id, [], [], None, self.version) for id in self._unfinished if id in wanted}
        try:
            aborted |= {completion.id: completion for completion in self._remove(aborted)}
        finally:
            for id in aborted:
                del self._unfinished[id]
        return list(aborted.values())

    def sleep(self) -> list[Completion]:
        return self.abort()

    @abstractmethod
    def _add(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def _advance(self) -> tuple[list[Completion], int]:
        """Run one pass. Returns what it finished, and the most tokens that a request can have gained."""

    @abstractmethod
    def _remove(self, ids: Collection[int]) -> list[Completion]:
        """Stop these unfinished requests. Returns the tokens of those that have begun."""

    def _completion(
        self, request: Request, token_ids: list[int], logprobs: list[float], stopped: bool
    ) -> Completion:
        if not all(map(math.isfinite, logprobs)):
            raise WorkerError(
                "The model's logits are not finite, so it cannot be sampled from. If training led to this, "
                "lower actor_rollout_ref.actor.optim.lr. Otherwise check the model's weights."
            )
        is_full = len(request.generated_ids) + len(token_ids) >= request.limit
        reason: FinishReason | None = "stop" if stopped else "length" if is_full else None
        return Completion(request.id, token_ids, logprobs, reason, self.version)


class RolloutEngine(BaseEngine):
    """An engine on this process's device. `sleep` frees its weights too, and `load_weights` wakes it."""

    def load_weights(self, weights: Weights, version: int) -> None:
        """Replace every weight. Nothing computed under the earlier ones is used again."""
        if self._unfinished:
            raise RuntimeError("Abort the unfinished requests before loading weights")
        self._load(weights)
        self.version = version

    @abstractmethod
    def _load(self, weights: Weights) -> None: ...
