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
class _Engine:
    """One engine, as the driver knows it. It has at most one call in flight."""

    # Its tensor-parallel ranks, which all get the same calls.
    workers: Handle
    # Its unfinished requests by id, and those of them that it has not been sent yet.
    requests: dict[int, Request] = field(default_factory=dict)
    unsent: list[Request] = field(default_factory=list)
    # The call in flight: a future for each rank, and when it is overdue.
    call: list[Any] = field(default_factory=list)
    deadline: float = math.inf

    def start(self, method: str, *arguments: Any) -> None:
        self.call = self.workers.submit(method, [arguments] * self.workers.size)
        self.deadline = time.monotonic() + self.workers.call_timeout


class EnginePool:
    """`RolloutEngines` over several engines, each with a handle of its own.

    `senders` are the training workers, for engines that are not colocated with them.
    """

    def __init__(self, engines: Sequence[Handle], senders: Handle | None = None) -> None:
        self._engines, self._senders = list(map(_Engine, engines)), senders
        # Any handle can wait for the calls of all.
        self._wait, self._ready = engines[0].wait, engines[0].ready

    def sync_weights(self, version: int) -> None:
        calls = self._senders.submit("send_weights", [()] * self._senders.size) if self._senders else []
        method = "receive_weights" if self._senders else "engine.sync_weights"
        for engine in self._engines:
            calls += engine.workers.submit(method, [(version,)] * engine.workers.size)
        self._wait(calls, None)

    def submit(self, requests: Sequence[Request]) -> None:
        ids = {request.id for request in requests}
        if len(ids) < len(requests) or any(not ids.isdisjoint(e.requests) for e in self._engines):
            raise ValueError("Two unfinished requests have the same id")
        engine_of = self._assign(requests)
        for request in requests:
            engine = self._engines[engine_of[request.id]]
            engine.requests[request.id] = request
            engine.unsent.append(request)
        # Colocated engines wake together, so each is called, with requests or without.
        self._send([e for e in self._engines if not e.call and (e.unsent or not self._senders)])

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
            raise unresponsive(oldest.workers.call_timeout)
        if not answered and timeout is not None:
            raise TimeoutError
        return self._collect(answered, timeout)

    def abort(self, ids: Collection[int]) -> list[Completion]:
        return self._interrupt("engine.abort", ids)

    def sleep(self) -> list[Completion]:
        # An engine with a device to itself keeps its weights.
        return self._interrupt("engine.abort" if self._senders else "engine.sleep")

    @property
    def _busy(self) -> list[_Engine]:
        return [engine for engine in self._engines if engine.call]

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

    def _send(self, engines: Sequence[_Engine]) -> None:
        """Hand these idle engines their unsent requests. If that fails, the pool forgets the requests."""
        shares = [engine.unsent for engine in engines]
        try:
            for engine in engines:
                share, engine.unsent = engine.unsent, []
                engine.start("engine.submit", share)
            self._collect(engines)
        except Exception:
            for engine, share in zip(engines, shares, strict=True):
                engine.unsent = []
                for request in share:
                    del engine.requests[request.id]
            raise

    def _keep_decoding(self, max_tokens: int | None) -> None:
        idle = [engine for engine in self._engines if engine.requests and not engine.call]
        self._send([engine for engine in idle if engine.unsent])
        for engine in idle:
            engine.start("engine.step", max_tokens)

    def _interrupt(self, method: str, *arguments: Any) -> list[Completion]:
        completions = self._collect(self._busy)
        self._send([engine for engine in self._engines if engine.unsent])
        for engine in self._engines:
            engine.start(method, *arguments)
        return completions + self._collect(self._engines)

    def _collect(self, engines: Sequence[_Engine], timeout: float | None = None) -> list[Completion]:
        """Wait for these engines' calls, and return the completions that they bring."""
        calls = [future for engine in engines for future in engine.call]
        for engine in engines:
            engine.call = []
        results, completions = iter(self._wait(calls, timeout) if calls else ()), list[Completion]()
        for engine in engines:
            first, *_ = (next(results) for _ in range(engine.workers.size))
            for completion in first or ():
                del engine.requests[completion.id]
                completions.append(completion)
        return completions
