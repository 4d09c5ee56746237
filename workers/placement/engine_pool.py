"""Several rollout engines that act as one."""

from collections.abc import Collection, Sequence
from typing import Any

from workers.placement.handle import Handle, distribute
from workers.requests import Completion, Request, by_prompt


class EnginePool:
    """`RolloutEngines` over several workers, which all step together. A prompt stays on one engine.

    `senders` are the training workers, for engines that are not colocated with them.
    """

    def __init__(self, workers: Handle, tensor_parallel: int, senders: Handle | None = None) -> None:
        self._workers, self._together, self._senders = workers, tensor_parallel, senders
        # Each unfinished request with the index of its engine, by id.
        self._unfinished: dict[int, tuple[Request, int]] = {}

    def sync_weights(self, version: int) -> None:
        if senders := self._senders:
            sending = senders.submit("send_weights", [()] * senders.size)
            receiving = self._workers.submit("receive_weights", [(version,)] * self._workers.size)
            senders.wait(sending + receiving, None)
        else:
            self._workers.everywhere("engine.sync_weights", version)

    def submit(self, requests: Sequence[Request]) -> None:
        loads, engine_of = [0] * (self._workers.size // self._together), {}
        for request, engine in self._unfinished.values():
            loads[engine] += request.sampling.max_tokens
            engine_of[request.prompt] = engine
        new = [(prompt, group) for prompt, group in by_prompt(requests).items() if prompt not in engine_of]
        costs = [len(prompt.token_ids) + sum(r.sampling.max_tokens for r in group) for prompt, group in new]
        for engine, indices in enumerate(distribute(costs, len(loads), loads)):
            engine_of |= {new[index][0]: engine for index in indices}
        shares: list[list[Request]] = [[] for _ in loads]
        for request in requests:
            shares[engine_of[request.prompt]].append(request)
        self._workers.call_shares("engine.submit", shares, together=self._together)
        self._unfinished |= {request.id: (request, engine_of[request.prompt]) for request in requests}

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        return self._collect("engine.step", max_tokens, timeout=timeout)

    def abort(self, ids: Collection[int]) -> list[Completion]:
        return self._collect("engine.abort", ids)

    def sleep(self) -> list[Completion]:
        # An engine with a device to itself keeps its weights.
        return self._collect("engine.abort" if self._senders else "engine.sleep")

    def _collect(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Completion]:
        results = self._workers.everywhere(method, *arguments, timeout=timeout)[:: self._together]
        completions = [completion for result in results for completion in result]
        for completion in completions:
            del self._unfinished[completion.id]
        return completions
