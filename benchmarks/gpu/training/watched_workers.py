"""Cohort's workers, which also record where their tensors are and how much of the GPU is in use."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from benchmarks.gpu.training.observations import observe
from workers.interfaces import UpdateResult
from workers.placement.colocated import ColocatedEngine
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.requests import Completion, Request
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.settings import WorkerSettings
from workers.training.roles import Roles


@torch.no_grad()
def _storage_sizes(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """Bytes by address, of the storages on the device. One that maps a file takes no memory of its own."""
    storages = ((t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors)
    return {s.data_ptr(): s.nbytes() for s in storages if s.device.type == device.type and s.resizable()}


def _used_share(device: torch.device) -> float | None:
    """Of a GPU's memory. The driver is asked, since torch's counters miss what vLLM takes and returns."""
    if device.type != "cuda":
        return None
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return 1 - free / total


def _resident_bytes(roles: Roles, device: torch.device) -> dict[str, int]:
    actor, reference = roles.learners["actor"], roles.models.get("reference")
    sizes = {
        "weights": _storage_sizes([*actor.policy.parameters(), *actor.optimizer.masters], device),
        "optimizer": _storage_sizes(actor.optimizer.moments(), device),
        "reference": _storage_sizes(reference.parameters() if reference else (), device),
    }
    if roles.rollout_model:
        # The engine may read the actor's memory, which it has no reason to free.
        read = _storage_sizes(roles.rollout_model.parameters(), device)
        sizes["engine"] = {address: read[address] for address in read.keys() - sizes["weights"].keys()}
    return {part: sum(by_address.values()) for part, by_address in sizes.items()}


class _WatchedEngine(ColocatedEngine):
    def submit(self, requests: Sequence[Request]) -> None:
        if not self.is_awake:
            self._used_before = _used_share(self._settings.device)
        super().submit(requests)

    def sleep(self) -> list[Completion]:
        device = self._settings.device
        awake = _used_share(device)
        observe("sampling", **_resident_bytes(self._roles, device))
        aborted = super().sleep()
        observe("sleep", before=self._used_before, awake=awake, after=_used_share(device))
        observe("asleep", **_resident_bytes(self._roles, device))
        return aborted


class WatchedWorker(ModelWorker):
    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        before = _used_share(settings.device)
        super().__init__(settings, ranks)
        weights = list(self.roles.models["actor"].parameters())
        shards = [weight.to_local() for weight in weights if isinstance(weight, DTensor)]
        observe("worker", sharded_share=sum(map(Tensor.numel, shards)) / sum(map(Tensor.numel, weights)))
        if self.engine:
            self.engine = _WatchedEngine(self.engine._engine, self.roles, settings, self._profiler)
            observe("sleep", before=before, after=_used_share(settings.device))

    def update(self, *arguments: Any) -> UpdateResult:
        result = super().update(*arguments)
        observe("updating", **_resident_bytes(self.roles, self._settings.device))
        return result


class WatchedRewardWorker(RewardWorker):
    def __init__(self, settings: RewardSettings, ranks: Ranks) -> None:
        self._device, before = settings.device, _used_share(settings.device)
        super().__init__(settings, ranks)
        self._observe_sleep(before)

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        before = _used_share(self._device)
        scores = super().score(inputs)
        self._observe_sleep(before)
        return scores

    def _observe_sleep(self, before: float | None) -> None:
        observe("sleep", before=before, after=_used_share(self._device))
        if network := getattr(self._engine, "_network", None):
            observe("asleep", reward_model=sum(_storage_sizes(network.parameters(), self._device).values()))
