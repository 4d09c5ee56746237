"""Several workers that act as one: work is dealt out by tokens, and results are put back in order."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from workers.errors import WorkerError
from workers.interfaces import Fingerprints, LossFn, Role, UpdateResult, Usage
from workers.records import Batch, Group, Image, ImageEncoding, TokenOutputs
from workers.reward_model.shared_prompt import runs_with_a_prefix
from workers.rollout.engine import Request, SamplingParams
from workers.settings import WorkerSettings

Item = TypeVar("Item")
# After a failure, a worker that takes longer is taken to be stuck.
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Handle:
    """One worker in each process of a team."""

    size: int
    # Starts a method on every rank, each with its own arguments, and gives a future for each.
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

    def spread(
        self, method: str, items: Sequence[Any], costs: Sequence[float], *arguments: Any, together: int = 1
    ) -> tuple[list[list[int]], list[Any]]:
        """Each run of `together` ranks works as one engine: all get the same items, and the first answers."""
        shares = distribute(costs, self.size // together)
        calls = [([items[i] for i in share], *arguments) for share in shares for _ in range(together)]
        return shares, self.call(method, calls)[::together]


def distribute(costs: Sequence[float], ranks: int) -> list[list[int]]:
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


class RewardPool:
    def __init__(self, workers: Handle, tensor_parallel: int) -> None:
        self._workers, self._together = workers, tensor_parallel

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        """Inputs that begin alike stay together, as far as that leaves every engine some."""
        most = max(1, len(inputs) * self._together // self._workers.size)
        runs = [own[i : i + most] for own, _ in runs_with_a_prefix(inputs) for i in range(0, len(own), most)]
        costs = [sum(len(inputs[index]) for index in run) for run in runs]
        dealt = distribute(costs, self._workers.size // self._together)
        shares = [[index for run in own for index in runs[run]] for own in dealt]
        calls = [([inputs[i] for i in share],) for share in shares for _ in range(self._together)]
        return _in_order(shares, self._workers.call("score", calls)[:: self._together])


class EnginePool:
    """All engines advance by equally many tokens, so where a rollout is cut does not depend on timing."""

    def __init__(self, workers: Handle, tensor_parallel: int, sync: Callable[[int], object]) -> None:
        self._workers, self._together, self._sync = workers, tensor_parallel, sync
        self._shares: list[list[int]] = []

    def sync_weights(self, version: int) -> None:
        self._sync(version)

    def begin_rollout(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        costs = [
            len(request.prompt_ids)
            + sampling.max_tokens * (sampling.n - sum(map(sampling.is_complete, request.begun)))
            for request in requests
        ]
        self._shares, _ = self._workers.spread(
            "begin_rollout", requests, costs, sampling, together=self._together
        )

    def advance_rollout(self, tokens: int | None, timeout: float | None = None) -> dict[int, Group]:
        return self._merged(self._workers.everywhere("advance_rollout", tokens, timeout=timeout))

    def end_rollout(self) -> dict[int, Group]:
        return self._merged(self._workers.everywhere("end_rollout"))

    def _merged(self, results: list[dict[int, Group]]) -> dict[int, Group]:
        by_engine = zip(self._shares, results[:: self._together], strict=True)
        return {share[index]: group for share, groups in by_engine for index, group in groups.items()}


class WorkerPool:
    """`ModelWorkers` over several ranks. A group stays on one rank, or on those that split its sequences.

    A rank without work is called all the same, for the collectives.
    """

    def __init__(self, workers: Handle, settings: WorkerSettings) -> None:
        self._workers, self._roles = workers, settings.roles

    def score(self, role: Role, batch: Batch) -> TokenOutputs:
        shares, results = self._split("score", role, batch, [range(len(batch.groups))])
        return _joined(batch, shares, results)

    def update(self, role: Role, batch: Batch, loss: LossFn, lr: float) -> UpdateResult:
        # Ranks run the groups with a gradient together and then the others, so each kind is balanced.
        groups = range(len(batch.groups))
        kinds = [[i for i in groups if batch.needs_gradient(i) == kind] for kind in (True, False)]
        shares, results = self._split("update", role, batch, kinds, loss, lr)
        metrics: Counter[str] = Counter()
        for result in results:
            metrics.update(result.metrics)
        return replace(
            results[0],
            metrics=dict(metrics),
            outputs=_joined(batch, shares, [result.outputs for result in results]),
            micro_batches=max(result.micro_batches for result in results),
            input_tokens=[tokens for result in results for tokens in result.input_tokens],
        )

    def save(self, role: Role, folder: Path) -> None:
        self._workers.everywhere("save", role, folder)

    def load(self, role: Role, folder: Path) -> None:
        self._workers.everywhere("load", role, folder)

    def export(self, folder: Path) -> None:
        self._workers.everywhere("export", folder)

    def write_weights(self, folder: Path) -> None:
        self._workers.everywhere("write_weights", folder)

    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]:
        return _in_order(*self._workers.spread("encode_images", images, [len(i.span) for i in images]))

    def release_memory(self) -> None:
        self._workers.everywhere("release_memory")

    def abandon_step(self) -> int:
        try:
            return max(self._workers.everywhere("abandon_step", timeout=_ANSWER_SECONDS))
        except TimeoutError:
            raise WorkerError(f"The workers did not answer within {_ANSWER_SECONDS} s.") from None

    def require_file(self, file: Path) -> None:
        self._workers.everywhere("require_file", file)

    def fingerprints(self) -> Fingerprints:
        return self._workers.everywhere("fingerprints")[0]

    def usage(self) -> list[Usage]:
        return [usage for (usage,) in self._workers.everywhere("usage")]

    def _split(
        self, method: str, role: Role, batch: Batch, kinds: Sequence[Sequence[int]], *arguments: Any
    ) -> tuple[list[list[int]], list[Any]]:
        """Call every rank with an even share of each kind of groups. Returns their rows and results."""
        together = self._roles[role].sharding.sequence_parallel
        shares: list[list[int]] = [[] for _ in range(self._workers.size // together)]
        for groups in kinds:
            assigned = distribute([_tokens(batch.groups[i]) for i in groups], len(shares))
            for share, places in zip(shares, assigned, strict=True):
                share += batch.rows_of(groups[place] for place in places)
        calls = [(role, part, *arguments) for part in map(batch.select, shares) for _ in range(together)]
        return shares, self._workers.call(method, calls)[::together]


def _joined(batch: Batch, shares: Sequence[Sequence[int]], parts: Sequence[TokenOutputs]) -> TokenOutputs:
    outputs = TokenOutputs.zeros(len(batch.loss_mask))
    for rows, part in zip(shares, parts, strict=True):
        outputs.put(batch.tokens_of(rows), part)
    return outputs
