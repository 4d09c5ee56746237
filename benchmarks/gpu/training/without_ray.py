"""Worker processes on one machine, in place of Ray's actors, so that FSDP2 is checked where Ray is missing.

It offers what `workers.placement.launch` takes from `ray_actors`. The processes run Cohort's own `Host`.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from workers.placement.handle import Handle, StartGroup
from workers.placement.host import Host
from workers.placement.layout import Cluster, Devices
from workers.ranks import Ranks
from workers.runtime.hardware import usable_cpus

_LOOPBACK = "127.0.0.1"
_host = Host()


def _call_host(method: str, *arguments: Any) -> Any:
    return getattr(_host, method)(*arguments)


def _results(calls: list[Future[Any]], timeout: float | None = None) -> list[Any]:
    """The first failure ends the wait, since the other ranks may be waiting for the one that failed."""
    done, pending = wait(calls, timeout, FIRST_EXCEPTION)
    for call in done:
        call.result()
    if pending:
        raise TimeoutError
    return [call.result() for call in calls]


def _ready(calls: list[Future[Any]], timeout: float) -> set[Future[Any]]:
    return wait(calls, timeout, FIRST_COMPLETED).done


class _WorkerGroup:
    def __init__(self, gpus: Sequence[int | None], threads: int, timeout: float) -> None:
        self._timeout, self._workers = timeout, count()
        self._processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in gpus]
        _results(self._submit("use_devices", [(threads, gpu) for gpu in gpus]))
        self.rendezvous = self._processes[0].submit(_call_host, "open_rendezvous", _LOOPBACK).result()
        joining = [
            (Ranks(rank, len(gpus)), self.rendezvous, timeout, gpu is not None)
            for rank, gpu in enumerate(gpus)
        ]
        _results(self._submit("join", joining))

    def add(self, kind: Callable[[Any, Ranks], Any], settings: Any) -> Handle:
        _results(self._submit("add", [(kind, settings)] * len(self._processes)))
        worker = next(self._workers)
        ranks = [partial(process.submit, _call_host, "call", worker) for process in self._processes]
        return Handle(ranks, _results, _ready, self._timeout)

    def is_ready(self) -> bool:
        """`add` has waited."""
        return True

    def wait_until_ready(self) -> None:
        pass

    def stop(self) -> None:
        """`reserve` ends the processes."""

    def _submit(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Future[Any]]:
        return [
            process.submit(_call_host, method, *given)
            for process, given in zip(self._processes, arguments, strict=True)
        ]


@contextmanager
def reserve(cluster: Cluster, pools: Sequence[Devices], *, on_gpu: bool) -> Iterator[StartGroup]:
    numbers = count()
    gpus = {pool: [next(numbers) if on_gpu else None for _ in range(pool.count)] for pool in pools}
    threads = max(1, usable_cpus() // sum(pool.count for pool in pools))
    earlier = set(multiprocessing.active_children())

    def start_group(pool: Devices, ranks: range | None = None) -> _WorkerGroup:
        chosen = [gpus[pool][rank] for rank in ranks or range(pool.count)]
        return _WorkerGroup(chosen, threads, cluster.collective_timeout)

    try:
        yield start_group
    finally:
        # A worker that waits in a collective would never end by itself.
        for process in set(multiprocessing.active_children()) - earlier:
            process.kill()
