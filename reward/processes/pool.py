"""Run calls in worker processes, under a time limit that ends the work."""

import math
import selectors
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reward.errors import RewardError
from reward.processes.worker_main import LOADED, REFUSED, STARTED, Job
from reward.processes.worker_process import DriverEnvironment, WorkerProcess
from reward.rate_limit import Pacer

# Loading may read a model, so it gets at least this long.
_LOAD_SECONDS = 300
_EXIT_SECONDS = 2
# How often deadlines are polled. Work that is done sooner than this starts no further worker.
_POLL_SECONDS = 0.1


class Call(NamedTuple):
    seed: int
    request: Any


class Aborted(NamedTuple):
    """Stands in for the reply to a call that timed out or crashed its process."""

    cause: str
    timed_out: bool = False


@dataclass
class _Backlog:
    calls: Sequence[Call]
    waiting: deque[int]
    # Calls that shared a worker that was killed. Each runs again alone, which shows the one at fault.
    suspects: set[int] = field(default_factory=set)


class Pool:
    """Runs a job's calls in up to `num_workers` processes, started on demand. `name` is for messages.

    An async job runs up to `max_concurrency` calls at once, spread evenly over the processes. The standard
    pools neither kill a call's descendants nor give each async call a deadline.
    """

    def __init__(
        self,
        job: Job,
        *,
        name: str,
        num_workers: int,
        timeout: float,
        max_concurrency: int = 1,
        seconds_between_calls: float = 0,
    ) -> None:
        self._job, self._name, self._num_workers, self._timeout = job, name, num_workers, timeout
        self._max_concurrency, self._async_slots = max_concurrency, math.ceil(max_concurrency / num_workers)
        self._is_async, self._pacer = False, Pacer(seconds_between_calls)
        self._environment = DriverEnvironment()
        self._workers: list[WorkerProcess] = []
        self._in_use = threading.RLock()
        self._closed = False
        self._end_workers = weakref.finalize(self, _end_workers, self._workers)

    def start(self) -> None:
        """Load the job in one worker now. Raises RewardError if it cannot be loaded."""
        with self._in_use:
            try:
                self._start_workers(1)
                while not self._workers[0].slots:
                    list(self._poll(_Backlog([], deque())))
            except BaseException:
                self.close()
                raise

    def run(self, calls: Sequence[Call]) -> Generator[tuple[int, Any], None, None]:
        """Yield each call's index with its reply or `Aborted` as they finish. Closing this kills the rest."""
        backlog = _Backlog(calls, deque(range(len(calls))))
        with self._in_use:
            for worker in list(self._workers):
                worker.is_new = False
                if worker.slots and worker.has_ended():
                    self._drop_idle(worker, backlog)
            grow_after = time.monotonic() + _POLL_SECONDS
            try:
                if self._is_async:
                    self._start_async_workers(backlog)
                while backlog.waiting or any(worker.deadlines for worker in self._workers):
                    for worker in self._workers:
                        self._dispatch(worker, backlog)
                    if backlog.waiting and not self._pacer.delay():
                        self._grow(len(backlog.waiting), time.monotonic() > grow_after)
                    yield from self._poll(backlog)
            finally:
                for worker in [worker for worker in self._workers if worker.deadlines]:
                    self._drop(worker)

    def restart(self) -> None:
        """End the processes, so that later calls get new ones."""
        with self._in_use:
            _end_workers(self._workers)

    def close(self) -> None:
        self._closed = True
        with self._in_use:
            self._end_workers()

    @property
    def _max_calls(self) -> int:
        return self._max_concurrency if self._is_async else self._num_workers

    def _start_async_workers(self, backlog: _Backlog) -> None:
        """Load all needed workers first, or one would take every call with only its share of the limit."""
        needed = math.ceil(min(len(backlog.calls), self._max_concurrency) / self._async_slots)
        self._start_workers(needed - len(self._workers))
        while not all(worker.slots for worker in self._workers):
            list(self._poll(backlog))

    def _grow(self, waiting: int, work_is_slow: bool) -> None:
        slots = max((worker.slots for worker in self._workers), default=0)
        if not self._workers:
            self._start_workers(1)
        elif slots and work_is_slow:
            loading = sum(not worker.slots for worker in self._workers)
            room = math.ceil(self._max_calls / slots) - len(self._workers)
            self._start_workers(min(math.ceil(waiting / slots) - loading, room))

    def _start_workers(self, count: int) -> None:
        self._require_open()
        try:
            for _ in range(count):
                self._workers.append(WorkerProcess(self._job, self._async_slots, self._environment))
        except OSError as error:
            raise RewardError(
                f"Cannot start a process for the {self._name}: {error}. Lower reward.num_workers if the "
                "machine is short of memory, processes or open files."
            ) from error

    def _dispatch(self, worker: WorkerProcess, backlog: _Backlog) -> None:
        others = sum(len(other.deadlines) for other in self._workers if other is not worker)
        while backlog.waiting and len(worker.deadlines) < min(worker.slots, self._max_calls - others):
            if worker.deadlines and not backlog.suspects.isdisjoint([backlog.waiting[0], *worker.deadlines]):
                return
            # Here, so that the wait is no part of a call's time.
            if self._pacer.delay():
                return
            self._pacer.count_call()
            index = backlog.waiting.popleft()
            worker.deadlines[index] = time.monotonic() + self._timeout
            if len(worker.deadlines) > 1:
                worker.overlapped.update(worker.deadlines)
            worker.post((index, *backlog.calls[index]))

    def _poll(self, backlog: _Backlog) -> Iterator[tuple[int, Any]]:
        """Wait briefly for the workers, and yield the calls that have ended."""
        self._require_open()
        with selectors.PollSelector() as selector:
            for worker in self._workers:
                writes = selectors.EVENT_WRITE if worker.unsent else 0
                selector.register(worker, selectors.EVENT_READ | writes, worker)
            ready = {key.data: events for key, events in selector.select(_POLL_SECONDS)}
        # Taken now, because killing one worker takes time in which another may finish.
        now = time.monotonic()
        for worker in list(self._workers):
            if worker.unsent:
                worker.write()
            if ready.get(worker, 0) & selectors.EVENT_READ:
                yield from self._receive(worker, backlog)
            elif min(worker.deadlines.values(), default=math.inf) < now:
                self._drop(worker)
                cause = f"it took longer than reward.timeout={self._timeout:g} seconds, and was ended"
                yield from _fail_or_retry(worker, Aborted(cause, timed_out=True), backlog)
            elif not worker.slots and now - worker.started > (limit := max(self._timeout, _LOAD_SECONDS)):
                self._drop(worker)
                raise RewardError(
                    f"The {self._name} did not load in {limit:g} seconds. Make its file do less when it is "
                    "imported, or set reward.timeout above that."
                )

    def _receive(self, worker: WorkerProcess, backlog: _Backlog) -> Iterator[tuple[int, Any]]:
        try:
            messages = worker.read()
        except EOFError:
            # A new worker's death is not excused, or a call that none survives receiving would loop.
            if worker.slots and not worker.running and not worker.is_new:
                self._drop_idle(worker, backlog)
                return
            cause = f"its process crashed ({self._drop(worker)})"
            if not worker.slots:
                raise RewardError(
                    f"Cannot load the {self._name}: {cause}. Check that a plain script can import it, and "
                    "that there is memory for reward.num_workers copies."
                ) from None
            yield from _fail_or_retry(worker, Aborted(cause), backlog)
            return
        for subject, content in messages:
            if subject == REFUSED:
                self._drop(worker)
                raise RewardError(content)
            if subject == LOADED:
                self._is_async, texts, keywords = content
                worker.slots = self._async_slots if self._is_async else 1
                self._job.keywords.update(keywords)
                self._job.texts.update(texts | self._job.texts)
            elif subject == STARTED:
                # A call's time starts when it does, however long those before it have held the worker.
                for index in worker.deadlines.keys() - worker.running:
                    worker.deadlines[index] = time.monotonic() + self._timeout
                worker.running.add(content)
            else:
                del worker.deadlines[subject]
                worker.running.remove(subject)
                worker.overlapped.discard(subject)
                worker.is_new = False
                yield subject, content

    def _drop(self, worker: WorkerProcess) -> str:
        self._workers.remove(worker)
        return worker.end()

    def _drop_idle(self, worker: WorkerProcess, backlog: _Backlog) -> None:
        """Drop a worker that died between calls, and requeue any calls sent before its death showed."""
        backlog.waiting.extendleft(reversed(worker.deadlines))
        cause = self._drop(worker)
        warnings.warn(f"A process of the {self._name} died between calls ({cause}).", stacklevel=1)

    def _require_open(self) -> None:
        if self._closed:
            raise RewardError(f"The {self._name} has been closed.")


def _fail_or_retry(
    worker: WorkerProcess, aborted: Aborted, backlog: _Backlog
) -> Iterator[tuple[int, Aborted]]:
    # A call that overlapped another may have spent its time waiting for a lock or a connection.
    if len(worker.deadlines) == 1 and not (aborted.timed_out and worker.overlapped):
        yield next(iter(worker.deadlines)), aborted
    else:
        backlog.suspects.update(worker.deadlines)
        backlog.waiting.extendleft(reversed(worker.deadlines))


def _end_workers(workers: list[WorkerProcess]) -> None:
    for worker in workers:
        worker.close_input()
    deadline = time.monotonic() + _EXIT_SECONDS
    while workers:
        worker = workers.pop()
        worker.end(grace=max(0, deadline - time.monotonic()) if worker.slots else 0)
