"""Rollout engines on devices of their own: they get weights by broadcast, and are replaced when lost."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workers.errors import DevicesMissing, WorkerLost
from workers.placement.engine_pool import Engine, EnginePool
from workers.placement.handle import Group, Handle, Restarts, unresponsive
from workers.ranks import Ranks
from workers.requests import Completion
from workers.rollout.weight_sync import WeightSyncMember


@dataclass(frozen=True)
class Senders:
    """The training workers, and where a weight-sync group meets."""

    workers: Handle
    rendezvous: tuple[str, int]
    # Seconds for a broadcast.
    timeout: float


@dataclass(eq=False, kw_only=True)
class _SeparateEngine(Engine):
    number: int
    group: Group
    # The calls that it has answered since it last had no request.
    history: list[tuple[Any, ...]] = field(default_factory=list)
    is_reported_missing: bool = False


class SeparateEngines(EnginePool):
    """An `EnginePool` that outlives its engines. `start(number)` starts one, and does not wait for it.

    The other engines take over a lost one's requests, and its replacement joins at the first weight sync
    after it has started. An `exact` pool instead waits for the replacement, and repeats the lost engine's
    calls on it, so that no result changes. So does any pool that has no other engine.

    Between two syncs, the training workers can send the engines' weights again only if they are idle,
    which they are when the pool is called from the thread that syncs. From any other thread, a loss
    that needs them is raised, as is one during a broadcast.
    """

    def __init__(
        self,
        start: Callable[[int], tuple[Group, Handle]],
        count: int,
        senders: Senders,
        restarts: Restarts,
        *,
        exact: bool,
    ) -> None:
        self._start, self._senders, self._restarts, self._exact = start, senders, restarts, exact
        self._all = [self._new_engine(number) for number in range(count)]
        for engine in self._all:
            engine.group.wait_until_ready()
        super().__init__([engine.workers for engine in self._all])
        # Those that serve. The others are starting.
        self._engines: list[_SeparateEngine] = list(self._all)  # type: ignore[assignment]
        self._version, self._syncing_thread = 0, threading.get_ident()
        self._sync_group: list[_SeparateEngine] = []
        self._generations = itertools.count()
        self._lost_since_sync: set[int] = set()

    def sync_weights(self, version: int) -> None:
        self._version, self._syncing_thread = version, threading.get_ident()
        # A broadcast would wait in vain for an engine that has died since its last call.
        for engine in self._engines:
            engine.start("engine.abort")
        for engine, loss in self._answers(self._engines)[1].items():
            self._replace(engine, loss)
        self._serve(self._started(self._starting))
        if self._exact or not self._engines:
            self._serve(list(map(self._await, self._starting)))
        self._broadcast(self._engines)
        self._lost_since_sync.clear()

    def sleep(self) -> list[Completion]:
        # An engine with a device to itself keeps its weights.
        return self._interrupt("engine.abort")

    @property
    def _starting(self) -> list[_SeparateEngine]:
        return [engine for engine in self._all if engine not in self._engines]

    def _needs_submit(self, engine: Engine) -> bool:
        return bool(engine.unsent)

    def _collect(self, engines: Sequence[Any], timeout: float | None = None) -> list[Completion]:
        completions, lost = self._answers(engines, timeout)
        while lost:
            hands_over = bool(self._engines) and not self._exact
            if not hands_over and threading.get_ident() != self._syncing_thread:
                loss = next(iter(lost.values()))
                loss.rewinds = self._exact
                raise loss
            new = {old: self._replace(old, loss) for old, loss in lost.items()}
            if hands_over:
                self._hand_out([request for old in lost for request in old.requests.values()])
                break
            new = {old: self._await(engine) for old, engine in new.items()}
            self._serve(list(new.values()))
            self._broadcast(list(new.values()))
            for old, engine in new.items():
                self._take_over(old, engine)
            more, lost = self._answers(list(new.values()))
            completions += more
        return completions

    def _answers(
        self, engines: Sequence[_SeparateEngine], timeout: float | None = None
    ) -> tuple[list[Completion], dict[_SeparateEngine, WorkerLost]]:
        """Wait for each engine by itself. Returns the completions, and the lost, which serve no more."""
        calls, end = [engine.call for engine in engines], time.monotonic() + (timeout or 0)
        for engine in engines:
            engine.call = []
        completions, lost = list[Completion](), dict[_SeparateEngine, WorkerLost]()
        for engine, call in zip(engines, calls, strict=True):
            deadline = engine.deadline if timeout is None else min(engine.deadline, end)
            try:
                result, *_ = engine.workers.wait(call, max(0.0, deadline - time.monotonic()))
            except TimeoutError:
                if deadline < engine.deadline:
                    raise
                lost[engine] = unresponsive(engine.workers.call_timeout)
            except WorkerLost as loss:
                lost[engine] = loss
            else:
                completions += engine.finished(result)
                if not engine.requests:
                    engine.history.clear()
                elif self._exact:
                    engine.history.append(engine.last_call)
        self._engines = [engine for engine in self._engines if engine not in lost]
        return completions, lost

    def _new_engine(self, number: int) -> _SeparateEngine:
        group, workers = self._start(number)
        return _SeparateEngine(workers, number=number, group=group)

    def _replace(self, engine: _SeparateEngine, loss: WorkerLost) -> _SeparateEngine:
        """End an engine, and start another in its place if the run may restart."""
        engine.group.stop()
        name = f"rollout engine {engine.number}"
        if self._lost_since_sync and engine.number not in self._lost_since_sync:
            # A lost node takes several engines with it, and counts once.
            self._restarts.warn(f"{loss} Restarting {name} as well.")
        else:
            self._restarts.allow("engines", name, loss)
        self._lost_since_sync.add(engine.number)
        self._all[engine.number] = new = self._new_engine(engine.number)
        return new

    def _await(self, engine: _SeparateEngine) -> _SeparateEngine:
        """Return the engine once it has started, or else its replacement."""
        while True:
            try:
                engine.group.wait_until_ready()
                return engine
            except WorkerLost as loss:
                engine = self._replace(engine, loss)

    def _started(self, engines: Sequence[_SeparateEngine]) -> list[_SeparateEngine]:
        started = []
        for engine in engines:
            try:
                started += [engine] if engine.group.is_ready() else []
            except WorkerLost as loss:
                self._lost_since_sync.add(engine.number)
                self._replace(engine, loss)
            except DevicesMissing as error:
                if not engine.is_reported_missing:
                    self._restarts.warn(f"The run goes on without rollout engine {engine.number}. {error}")
                engine.is_reported_missing = True
        return started

    def _serve(self, engines: Sequence[_SeparateEngine]) -> None:
        self._engines = sorted([*self._engines, *engines], key=lambda engine: engine.number)

    def _take_over(self, old: _SeparateEngine, new: _SeparateEngine) -> None:
        """Bring the new engine to where the old one was, and start the call that was lost with that."""
        new.requests, new.unsent, new.history = old.requests, old.unsent, old.history
        method, *arguments = old.last_call
        to_come = {request.id for request in old.unsent + (arguments[0] if method == "engine.submit" else [])}
        running = [request for request in old.requests.values() if request.id not in to_come]
        # The pool has had the results of these calls. If this engine is lost too, the last call shows it.
        with suppress(WorkerLost):
            for call in old.history if self._exact else [("engine.submit", running)]:
                new.workers.everywhere(*call)
        new.start(*old.last_call)

    def _broadcast(self, engines: Sequence[_SeparateEngine]) -> None:
        """Send the actor's weights to these engines, in a new process group if they are not the last's."""
        senders, first = self._senders.workers, engines[0].workers
        receivers = [start for engine in engines for start in engine.workers.ranks]
        try:
            if list(engines) != self._sync_group:
                place = self._senders.rendezvous, self._senders.timeout, next(self._generations)
                size = len(receivers) + 1
                sender, *members = (WeightSyncMember(Ranks(rank, size), *place) for rank in range(size))
                calls = senders.submit("join_weight_sync", [(sender,)] + [(None,)] * (senders.size - 1))
                calls += [start("join_weight_sync", m) for start, m in zip(receivers, members, strict=True)]
                first.wait(calls, None)
                self._sync_group = list(engines)
            calls = senders.submit("send_weights", [()] * senders.size)
            first.wait(calls + [start("receive_weights", self._version) for start in receivers], None)
        except WorkerLost:
            # That ends the sender's wait for them, so that it can still save the step.
            for engine in self._all:
                engine.group.stop()
            raise
