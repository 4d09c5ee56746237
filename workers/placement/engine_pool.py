"""Several rollout engines that act as one."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from workers.placement.handle import Handle, unresponsive
from workers.placement.spreading import least_loaded, spread_groups
from workers.requests import Completion, Request, TokenPrompt, by_prompt


@dataclass(eq=False)
class Engine:
    """One engine, as the driver knows it. It has at most one call in flight."""

    # Its tensor-parallel ranks, which all get the same calls.
    workers: Handle
    # Its unfinished requests by id, and those of them that it has not been sent yet.
    requests: dict[int, Request] = field(default_factory=dict)
    unsent: list[Request] = field(default_factory=list)
    # The call in flight: a future for each rank, and when it is overdue.
    call: list[Any] = field(default_factory=list)
    deadline: float = math.inf
    # Its method and arguments.
    last_call: tuple[Any, ...] = ()

    def start(self, method: str, *arguments: Any) -> None:
        self.last_call = (method, *arguments)
        self.call = self.workers.submit(method, [arguments] * self.workers.size)
        self.deadline = time.monotonic() + self.workers.call_timeout

    def finished(self, result: list[Completion] | None) -> list[Completion]:
        """Return the completions in a call's result, and forget their requests."""
        for completion in result or ():
            del self.requests[completion.id]
        return result or []


class EnginePool:
    """`RolloutEngines` over several engines, each with a handle of its own.

    These are colocated with the training workers. `SeparateEngines` extends it to the others.
    """

    def __init__(self, engines: Sequence[Handle]) -> None:
        self._engines = list(map(Engine, engines))
        # Any handle can wait for the calls of all.
        self._wait, self._ready = engines[0].wait, engines[0].ready

    def sync_weights(self, version: int) -> None:
        for engine in self._engines:
            engine.start("engine.sync_weights", version)
        self._collect(self._engines)

    def submit(self, requests: Sequence[Request]) -> None:
        ids = {request.id for request in requests}
        if len(ids) < len(requests) or any(not ids.isdisjoint(e.requests) for e in self._engines):
            raise ValueError("Two unfinished requests have the same id")
        self._hand_out(requests)
        self._send([engine for engine in self._engines if not engine.call and self._needs_submit(engine)])

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        self._keep_decoding(max_tokens)
        return self._collect(self._busy, timeout)

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        self._keep_decoding(max_tokens)
        if not (busy := self._busy):
            return []
        # The others may keep answering while one hangs, so each call has a deadline of its own.
        oldest = min(busy, key=lambda engine: engine.deadline)
        patience = max(0.0, oldest.deadline - time.monotonic())
        calls = [future for engine in busy for future in engine.call]
        done = self._ready(calls, patience if timeout is None else min(patience, timeout))
        answered = [engine for engine in busy if any(future in done for future in engine.call)]
        if oldest not in answered and time.monotonic() >= oldest.deadline:
            # `_collect` deals with it.
            answered.append(oldest)
        if not answered and timeout is not None:
            raise TimeoutError
        return self._collect(answered, timeout)

    def abort(self, ids: Collection[int]) -> list[Completion]:
        return self._interrupt("engine.abort", ids)

    def sleep(self) -> list[Completion]:
        return self._interrupt("engine.sleep")

    @property
    def _busy(self) -> list[Engine]:
        return [engine for engine in self._engines if engine.call]

    def _needs_submit(self, engine: Engine) -> bool:
        # Colocated engines wake together, so each is called, with requests or without.
        return True

    def _hand_out(self, requests: Sequence[Request]) -> None:
        engine_of = self._assign(requests)
        for request in requests:
            engine = self._engines[engine_of[request.id]]
            engine.requests[request.id] = request
            engine.unsent.append(request)

    def _assign(self, requests: Sequence[Request]) -> dict[int, int]:
        """Return each request's engine, by id. A prompt that is running stays on the engines that have it."""
        loads, holders = [0.0] * len(self._engines), dict[TokenPrompt, set[int]]()
        new, engine_of = by_prompt(requests), dict[int, int]()
        longest = max((request.sampling.max_tokens for request in requests), default=0)
        for index, engine in enumerate(self._engines):
            for request in engine.requests.values():
                loads[index] += request.sampling.max_tokens
                if request.prompt in new:
                    holders.setdefault(request.prompt, set()).add(index)
        for prompt, indices in holders.items():
            group = new.pop(prompt)
            allowed = [load if index in indices else math.inf for index, load in enumerate(loads)]
            for request, index in zip(group, least_loaded(len(group), longest, allowed), strict=True):
                engine_of[request.id] = index
                loads[index] += longest
        spread = spread_groups([len(p.token_ids) for p in new], list(map(len, new.values())), longest, loads)
        for group, engines in zip(new.values(), spread, strict=True):
            engine_of |= {request.id: index for request, index in zip(group, engines, strict=True)}
        return engine_of

    def _send(self, engines: Sequence[Engine]) -> None:
        """Hand these idle engines their unsent requests. If that fails, the pool forgets the requests."""
        shares = [engine.unsent for engine in engines]
        try:
            for engine in engines:
                share, engine.unsent = engine.unsent, []
                engine.start("engine.submit", share)
            self._collect(engines)
        except Exception:
            ids = {request.id for share in shares for request in share}
            for engine in self._engines:
                engine.unsent = [request for request in engine.unsent if request.id not in ids]
                engine.requests = {id: request for id, request in engine.requests.items() if id not in ids}
            raise

    def _keep_decoding(self, max_tokens: int | None) -> None:
        self._send([engine for engine in self._engines if engine.unsent and not engine.call])
        for engine in self._engines:
            if engine.requests and not engine.call:
                engine.start("engine.step", max_tokens)

    def _interrupt(self, method: str, *arguments: Any) -> list[Completion]:
        completions = self._collect(self._busy)
        while True:
            self._send([engine for engine in self._engines if engine.unsent])
            for engine in self._engines:
                engine.start(method, *arguments)
            completions += self._collect(self._engines)
            # An engine that was lost meanwhile has left its requests to the others.
            if not any(engine.unsent for engine in self._engines):
                return completions

    def _collect(self, engines: Sequence[Engine], timeout: float | None = None) -> list[Completion]:
        """Wait for these engines' calls, and return the completions that they bring."""
        if not engines:
            return []
        calls = [future for engine in engines for future in engine.call]
        for engine in engines:
            engine.call = []
        oldest = min(engines, key=lambda engine: engine.deadline)
        patience = max(0.0, oldest.deadline - time.monotonic())
        try:
            results = iter(self._wait(calls, patience if timeout is None else min(patience, timeout)))
        except TimeoutError:
            if timeout is not None and timeout < patience:
                raise
            raise unresponsive(oldest.workers.call_timeout) from None
        completions = []
        for engine in engines:
            first, *_ = (next(results) for _ in engine.workers.ranks)
            completions += engine.finished(first)
        return completions
