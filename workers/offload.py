"""Give a device's memory back between the phases of a step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor


def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Each once. A mapping of a file is left out: it cannot be resized, and the kernel reclaims it anyway."""
    found = ((t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors)
    return list({storage.data_ptr(): storage for storage in found if storage.resizable()}.values())


class Parking:
    """Moves the memory under some tensors to the host and back.

    The tensors stay the same objects, so FSDP's views and the optimizer's references remain valid.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._parked: list[tuple[UntypedStorage, Tensor]] = []

    def park(self) -> None:
        if self._parked:
            return
        for storage in storages(self._tensors()):
            host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
            host.untyped_storage().copy_(storage)
            storage.resize_(0)
            self._parked.append((storage, host))

    def fetch(self) -> None:
        while self._parked:
            storage, host = self._parked.pop()
            storage.resize_(len(host))
            storage.copy_(host.untyped_storage())
