"""Several workers that act as one: work is dealt out by tokens, and results are put back in order."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from workers.actor import Backward
from workers.hybrid import Identity
from workers.records import Group, Loss, TokenScores, TrainingGroup
from workers.rollout.engine import Request, Sampling

Item = TypeVar("Item")
# Calls a method on every rank at once, each with its own arguments, and gives the results by rank.
CallAll = Callable[[str, Sequence[tuple[Any, ...]]], list[Any]]


def deal(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's item indices. The dearest item goes first, to the rank that has least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return [sorted(share) for share in shares]


def _in_order(shares: Sequence[Sequence[int]], results: Sequence[Sequence[Item]]) -> list[Item]:
    by_index = {
        i: item
        for share, own in zip(shares, results, strict=True)
        for i, item in zip(share, own, strict=True)
    }
    return [by_index[index] for index in range(len(by_index))]


def _tokens(group: Group) -> int:
    return len(group.prompt_ids) + sum(len(response.token_ids) for response in group.responses)


def _spread(
    call_all: CallAll,
    size: int,
    together: int,
    method: str,
    items: Sequence[Any],
    costs: Sequence[float],
    *arguments: Any,
) -> list[Any]:
    """Each run of `together` ranks works as one engine: all get the same items, and the first answers."""
    shares = deal(costs, size // together)
    calls = [([items[i] for i in share], *arguments) for share in shares for _ in range(together)]
    return _in_order(shares, call_all(method, calls)[::together])


class RewardPool:
    def __init__(self, call_all: CallAll, size: int, tensor_parallel: int) -> None:
        self._spread = partial(_spread, call_all, size, tensor_parallel)

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        return self._spread("score", inputs, list(map(len, inputs)))


class WorkerPool:
    """A group stays whole on one rank. A rank without work is called all the same, for the collectives."""

    def __init__(self, call_all: CallAll, size: int, tensor_parallel: int) -> None:
        self._call_all, self._size = call_all, size
        self._over_ranks = partial(_spread, call_all, size, 1)
        self._over_engines = partial(_spread, call_all, size, tensor_parallel)

    def identity(self) -> Identity:
        return self._everywhere("identity")[0]

    def require_file(self, file: Path) -> None:
        self._everywhere("require_file", file)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        costs = [len(request.prompt_ids) + sampling.n * sampling.max_tokens for request in requests]
        return self._over_engines("generate", requests, costs, sampling)

    def score_with_actor(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        return self._over_ranks("score_with_actor", groups, list(map(_tokens, groups)))

    def score_with_reference(self, groups: Sequence[Group]) -> list[list[TokenScores]]:
        return self._over_ranks("score_with_reference", groups, list(map(_tokens, groups)))

    def update(self, batch: Sequence[TrainingGroup], loss: Loss, lr: float) -> tuple[Backward, float]:
        # Ranks run the groups with a gradient together and then the others, so each kind is evened out.
        shares: list[list[int]] = [[] for _ in range(self._size)]
        for gradient in (True, False):
            kind = [index for index, item in enumerate(batch) if item.needs_gradient == gradient]
            for share, dealt in zip(
                shares, deal([_tokens(batch[i].group) for i in kind], self._size), strict=True
            ):
                share += [kind[i] for i in dealt]
        results = self._call_all("update", [([batch[i] for i in share], loss, lr) for share in shares])
        backwards: list[Backward] = [backward for backward, _ in results]
        metrics: Counter[str] = Counter()
        for backward in backwards:
            metrics.update(backward.metrics)
        merged = Backward(
            metrics=dict(metrics),
            scores=_in_order(shares, [backward.scores for backward in backwards]),
            micro_batches=max(backward.micro_batches for backward in backwards),
            fed_tokens=[tokens for backward in backwards for tokens in backward.fed_tokens],
        )
        return merged, results[0][1]

    def sync_weights(self, version: int) -> None:
        self._everywhere("sync_weights", version)

    def save_checkpoint(self, folder: Path) -> None:
        self._everywhere("save_checkpoint", folder)

    def load_checkpoint(self, folder: Path) -> None:
        self._everywhere("load_checkpoint", folder)

    def save_pretrained(self, folder: Path) -> None:
        self._everywhere("save_pretrained", folder)

    def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        return self._call_all(method, [arguments] * self._size)
