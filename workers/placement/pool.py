"""Several workers that act as one: work is distributed by tokens, and results are put back in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from workers.balancing import Share, share_out
from workers.errors import WorkerError
from workers.interfaces import Fingerprints, LossFn, Role, UpdateResult, Usage, add_shares
from workers.packing import TokenBudget
from workers.placement.handle import Handle, distribute
from workers.records import Batch, Image, ImageEncoding, TokenOutputs
from workers.reward_model.shared_prompt import runs_with_a_prefix
from workers.settings import WorkerSettings

Item = TypeVar("Item")
# After a failure, a worker that takes longer is taken to be stuck.
_ANSWER_SECONDS = 60


def _in_order(shares: Sequence[Sequence[int]], results: Sequence[Sequence[Item]]) -> list[Item]:
    by_index = dict(zip(chain(*shares), chain(*results), strict=True))
    return [by_index[index] for index in range(len(by_index))]


class RewardPool:
    def __init__(self, workers: Handle, tensor_parallel: int) -> None:
        self._workers, self._together = workers, tensor_parallel

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        """Inputs that begin alike stay together, as far as that leaves every engine some."""
        most = max(1, len(inputs) * self._together // self._workers.size)
        runs = [run[i : i + most] for run, _ in runs_with_a_prefix(inputs) for i in range(0, len(run), most)]
        costs = [sum(len(inputs[index]) for index in run) for run in runs]
        assigned = distribute(costs, self._workers.size // self._together)
        shares = [[index for run in indices for index in runs[run]] for indices in assigned]
        parts = [[inputs[index] for index in share] for share in shares]
        return _in_order(shares, self._workers.call_shares("score", parts, together=self._together))


class WorkerPool:
    """`ModelWorkers` over several ranks. It plans the passes of all, and may cut a group between them.

    A rank without work is called all the same, for the collectives.
    """

    def __init__(self, workers: Handle, settings: WorkerSettings, teachers: Sequence[Handle] = ()) -> None:
        """`teachers` has each one's workers, if they have devices of their own."""
        self._workers, self._roles, self._teacher_specs = workers, settings.roles, settings.teachers
        self._profiles = settings.profiling is not None
        self._teachers = teachers or [workers] * len(settings.teachers)
        if teachers and settings.teacher_reading and settings.teacher_reading.is_exact:
            heads = [own.everywhere("head_for_driver", index)[0] for index, own in enumerate(teachers)]
            workers.everywhere("take_teacher_heads", heads)

    def score(self, role: Role, batch: Batch) -> TokenOutputs:
        return self._forward("score", role, batch)

    def score_collisions(self, role: Role, batch: Batch) -> TokenOutputs:
        return self._forward("score_collisions", role, batch)

    def _forward(self, method: str, role: Role, batch: Batch) -> TokenOutputs:
        # A forward pass reads none of the optional tensors.
        batch = Batch(batch.groups, batch.loss_mask)
        shares, results = self._split(method, role, batch, self._roles[role].score_budget)
        return _joined(batch, shares, results)

    def teach(self, batches: Mapping[int, Batch]) -> dict[int, Batch]:
        # All start before any is waited for, so teachers with devices of their own work at the same time.
        started = {}
        for index, batch in batches.items():
            workers = self._teachers[index]
            shares = share_out(batch, self._teacher_specs[index].role.score_budget, workers.size)
            calls = [(index, batch.select(rows), micro_batches) for rows, micro_batches in shares]
            started[index] = shares, workers.submit("read", calls)
        return {
            index: _joined_fields(batches[index], shares, self._teachers[index].wait(futures, None))
            for index, (shares, futures) in started.items()
        }

    def compare(self, role: Role, batch: Batch) -> Batch:
        batch = Batch(batch.groups, batch.loss_mask).with_tensors(batch.teacher_tensors())
        shares, results = self._split("compare", role, batch, self._roles[role].score_budget)
        return _joined_fields(batch, shares, results)

    def update(
        self, role: Role, batch: Batch, loss: LossFn, lr: float, returns_outputs: bool = True
    ) -> UpdateResult:
        budget = self._roles[role].update_budget
        shares, results = self._split("update", role, batch, budget, loss, lr, returns_outputs)
        metrics: dict[str, float] = {}
        for result in results:
            add_shares(metrics, result.metrics)
        return replace(
            results[0],
            metrics=metrics,
            outputs=_joined(batch, shares, [r.outputs for r in results]) if returns_outputs else None,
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
        shares = distribute([len(image.span) for image in images], self._workers.size)
        parts = [[images[index] for index in share] for share in shares]
        return _in_order(shares, self._workers.call_shares("encode_images", parts))

    def profile(self, step: int | None) -> None:
        if self._profiles:
            self._workers.everywhere("profile", step)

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
        self, method: str, role: Role, batch: Batch, budget: TokenBudget, *arguments: Any
    ) -> tuple[list[Share], list[Any]]:
        """Call every rank with its share of the batch. Ranks that split sequences have one between them."""
        together = self._roles[role].sharding.sequence_parallel
        shares = share_out(batch, budget.over(together), self._workers.size // together)
        calls = [(role, batch.select(rows), *arguments, micro_batches) for rows, micro_batches in shares]
        results = self._workers.call(method, [call for call in calls for _ in range(together)])
        return shares, results[::together]


def _joined(batch: Batch, shares: Sequence[Share], parts: Sequence[TokenOutputs]) -> TokenOutputs:
    outputs = TokenOutputs.zeros(len(batch.loss_mask))
    for share, part in zip(shares, parts, strict=True):
        outputs.put(batch.tokens_of(share.rows), part)
    return outputs


def _joined_fields(batch: Batch, shares: Sequence[Share], parts: Sequence[Batch]) -> Batch:
    fields: dict[str, Tensor] = {}
    for share, part in zip(shares, parts, strict=True):
        batch.fill(fields, share.rows, part.tensors())
    return Batch([], batch.loss_mask).with_tensors(fields)
