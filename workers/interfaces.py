"""What the training loop asks of its workers, however many there are and wherever they run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import torch
from torch import Tensor

from workers.records import Batch, Image, ImageEncoding, TokenOutputs
from workers.requests import Completion, Request

Role = Literal["actor", "reference", "critic"]
# Returns a micro-batch's share of the loss and of each metric. Shares are added, never averaged.
LossFn = Callable[[TokenOutputs, Batch], tuple[Tensor, dict[str, Tensor]]]
# Of a metric whose name has one of these endings, the least or the greatest share is kept instead.
MIN, MAX = ":min", ":max"


def add_shares(totals: dict[str, float], shares: Mapping[str, float]) -> None:
    """Add one micro-batch's or one rank's metrics to `totals`."""
    for name, share in shares.items():
        combine = min if name.endswith(MIN) else max if name.endswith(MAX) else sum
        totals[name] = combine((totals[name], share)) if name in totals else share


@dataclass(frozen=True)
class UpdateResult:
    """The result of one optimizer update."""

    metrics: dict[str, float]
    # Under the weights before the update, if they were asked for.
    outputs: TokenOutputs | None
    # Before clipping. If it is not finite, the update was skipped.
    grad_norm: float
    micro_batches: int
    # One count for each rank.
    input_tokens: list[int]
    experts_per_rank: int
    # In float16: the next update's, and whether this one was skipped because its own was too large.
    loss_scale: float | None = None
    overflowed: bool = False


@dataclass(frozen=True)
class Fingerprints:
    """Of the weights that a run starts from. Those of absent models are empty."""

    model: str
    adapter: str
    critic: str


@dataclass(frozen=True)
class Usage:
    device_name: str
    # In bytes, since the worker began. The first two are a GPU's, and 0 on a CPU.
    allocated: int
    reserved: int
    resident: int
    # Floating-point operations a second, by precision. Empty for a GPU that is not known.
    peak_rates: Mapping[torch.dtype, float]


class ModelWorkers(Protocol):
    """The models of a run: one `ModelWorker` in this process, or a `WorkerPool` of them on Ray.

    Results are on the CPU, in the batch's order, and do not depend on the number of workers.
    """

    def score(self, role: Role, batch: Batch) -> TokenOutputs:
        """Run forward passes, without gradients."""

    def score_collisions(self, role: Role, batch: Batch) -> TokenOutputs:
        """As `score`, with the collision entropy, -log Σp², in place of Shannon's."""

    def teach(self, batches: Mapping[int, Batch]) -> dict[int, Batch]:
        """Run each teacher, by its index, on its batch. A result has no groups, and only teacher fields."""

    def compare(self, role: Role, batch: Batch) -> Batch:
        """As `score`, against a batch's teacher fields. The result has no groups, and only `compared`."""

    def update(
        self, role: Role, batch: Batch, loss: LossFn, lr: float, returns_outputs: bool = True
    ) -> UpdateResult:
        """Accumulate the gradient of `loss` over a mini-batch, even an empty one, and take one AdamW step."""

    def save(self, role: Role, folder: Path) -> None:
        """Write a role's weights and optimizer state, for `load`."""

    def load(self, role: Role, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Write the actor as a transformers folder, with the very weights that the rollout engine gets."""

    def write_weights(self, folder: Path) -> None:
        """Write those weights alone, for a rollout server to read."""

    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]: ...

    def profile(self, step: int | None) -> None:
        """Write any traces, and record what follows as that step, if it is one of those to profile."""

    def release_memory(self) -> None:
        """Offload what may be offloaded, and return torch's cached memory to the device."""

    def abandon_step(self) -> int:
        """Make room to save after a failure. Returns how many updates have changed the weights."""

    def require_file(self, file: Path) -> None:
        """Fail unless every worker sees this file. Shards written to another disk would be lost."""

    def fingerprints(self) -> Fingerprints: ...

    def usage(self) -> list[Usage]: ...


class RolloutEngines(Protocol):
    """What generates a run's responses: a colocated engine, a pool of engines on Ray, or a server.

    Every request comes back as exactly one completion, from `step`, `poll`, `abort` or `sleep`.
    """

    def sync_weights(self, version: int) -> None:
        """Generate with the actor's present weights from now on. No request may be unfinished."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Add requests to those that are running. This wakes a colocated engine."""

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        """Decode about `max_tokens` more tokens, or with None to the end. Returns what has finished.

        Progress is counted in tokens and not in time, so a partial rollout is cut at the same place in
        every run. An engine in another process raises TimeoutError after `timeout` seconds.
        """

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        """Like `step`, but return as soon as any one engine has decoded that much. The others go on.

        No engine waits for another, so the order of the completions depends on timing. Their tokens do not.
        """

    def abort(self, ids: Collection[int]) -> list[Completion]:
        """Stop these requests, and return their tokens so far. The others keep running.

        After a `poll`, it also returns what has finished since.
        """

    def sleep(self) -> list[Completion]:
        """Abort every request that is left. A colocated engine then gives its memory back for training."""
