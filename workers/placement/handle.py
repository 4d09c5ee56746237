"""Call the workers of a group together, and divide work among them."""

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from workers.errors import WorkerLost
from workers.placement.layout import Devices
from workers.ranks import Ranks

RestartKind = Literal["workers", "engines", "reward_models"]


@dataclass(frozen=True)
class Handle:
    """One worker in each process of a worker group."""

    # For each rank, a function that starts a method with some arguments there, and returns a future.
    ranks: Sequence[Callable[..., Any]]
    # The results of futures. It raises TimeoutError after so many seconds, and after `call_timeout` a
    # WorkerLost.
    wait: Callable[[list[Any], float | None], list[Any]]
    # Waits at most so many seconds for any of the futures, and returns all that are done.
    ready: Callable[[list[Any], float], Collection[Any]]
    call_timeout: float

    @property
    def size(self) -> int:
        return len(self.ranks)

    def split(self, size: int) -> list["Handle"]:
        """Return a handle for each run of `size` ranks."""
        return [replace(self, ranks=self.ranks[first : first + size]) for first in range(0, self.size, size)]

    def submit(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Start a method on every rank, each with its own arguments. Returns a future for each."""
        return [start(method, *given) for start, given in zip(self.ranks, arguments, strict=True)]

    def call(
        self, method: str, arguments: Sequence[tuple[Any, ...]], timeout: float | None = None
    ) -> list[Any]:
        return self.wait(self.submit(method, arguments), timeout)

    def everywhere(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        return self.call(method, [arguments] * self.size, timeout)

    def call_shares(self, method: str, shares: Sequence[Any], *, together: int = 1) -> list[Any]:
        """Give each share to `together` ranks that work as one, and return the first one's result."""
        return self.call(method, [(share,) for share in shares for _ in range(together)])[::together]


class Group(Protocol):
    """Processes that form one process group. They start in the background."""

    @property
    def rendezvous(self) -> tuple[str, int]:
        """The address and port of their store, once they are ready."""

    def add(self, kind: Callable[[Any, Ranks], Any], settings: Any) -> Handle:
        """Begin to build a worker in every process."""

    def is_ready(self) -> bool:
        """Whether the processes and their workers have started. It raises what kept them from it."""

    def wait_until_ready(self) -> None: ...

    def stop(self) -> None: ...


class StartGroup(Protocol):
    def __call__(self, pool: Devices, ranks: range | None = None) -> Group:
        """Start a process on each of a pool's devices, or on those with these ranks."""


class Restarts(Protocol):
    """Decides whether what was lost is started again, and tells the user."""

    def allow(self, kind: RestartKind, name: str, loss: WorkerLost) -> None:
        """Count a restart of what has this name, or raise the error that ends the run."""

    def warn(self, text: str) -> None: ...


def unresponsive(call_timeout: float) -> WorkerLost:
    return WorkerLost(
        f"A worker did not answer within trainer.worker_timeout={call_timeout:g} seconds. "
        "Check that it is not stuck, or raise the limit."
    )


def distribute(costs: Sequence[float], ranks: int, busy: Sequence[float] = ()) -> list[list[int]]:
    """Return each rank's item indices. The most expensive item goes first, to the least loaded rank.

    `busy` is the load that each rank has already.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = sorted((load, rank) for rank, load in enumerate(busy or [0.0] * ranks))
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return [sorted(share) for share in shares]
