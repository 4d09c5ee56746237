"""Call the workers of a group together, and divide work among them."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Handle:
    """One worker in each process of a worker group."""

    size: int
    # Starts a method on every rank, each with its own arguments, and returns a future for each.
    submit: Callable[[str, Sequence[tuple[Any, ...]]], list[Any]]
    # The results of futures. It raises TimeoutError after so many seconds, and at the cluster's limit a
    # WorkerError.
    wait: Callable[[list[Any], float | None], list[Any]]

    def call(
        self, method: str, arguments: Sequence[tuple[Any, ...]], timeout: float | None = None
    ) -> list[Any]:
        return self.wait(self.submit(method, arguments), timeout)

    def everywhere(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        return self.call(method, [arguments] * self.size, timeout)

    def call_shares(self, method: str, shares: Sequence[Any], *, together: int = 1) -> list[Any]:
        """Give each share to `together` ranks that work as one, and return the first one's result."""
        return self.call(method, [(share,) for share in shares for _ in range(together)])[::together]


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
