"""Give a device's memory back between the phases of a step."""

import mmap
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from workers.errors import WorkerError


def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """List each storage once. A mapping of a file is left out: the kernel reclaims it by itself."""
    local = ((t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors)
    return list({storage.data_ptr(): storage for storage in local if storage.resizable()}.values())


class Offloader:
    """Moves the memory under some tensors to the host and back.

    The tensors stay the same objects, so FSDP's views and the optimizer's references remain valid. A GPU's
    share one pinned buffer, which is kept. If they are `frozen`, it is filled only once.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], *, frozen: bool = False) -> None:
        self._tensors, self._frozen = tensors, frozen
        self._offloaded: list[tuple[UntypedStorage, Tensor]] = []
        self._pinned = torch.empty(0, dtype=torch.uint8)
        self._is_current = False

    def offload(self) -> None:
        if self._offloaded or not (resident := storages(self._tensors())):
            return
        sizes = [storage.nbytes() for storage in resident]
        if _is_on_gpu(resident[0]):
            if len(self._pinned) != sum(sizes):
                self._pinned, self._is_current = _pinned_buffer(sum(sizes)), False
            copies = list(self._pinned.split(sizes))
        else:
            # On a CPU, a kept copy would double the memory.
            copies = [torch.empty(size, dtype=torch.uint8) for size in sizes]
        # Later work on the stream waits for these copies, and the host never reads them.
        for storage, copy in zip(resident, copies, strict=True):
            if not self._is_current:
                copy.copy_(_as_bytes(storage), non_blocking=True)
            storage.resize_(0)
            self._offloaded.append((storage, copy))
        self._is_current = self._frozen and len(self._pinned) > 0

    def onload(self) -> None:
        while self._offloaded:
            storage, copy = self._offloaded[-1]
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy, non_blocking=True)
            # Only now, so that an onload that ran out of memory can be repeated for the last save.
            self._offloaded.pop()

    def mark_changed(self) -> None:
        """Call it after frozen tensors were written to all the same, as by loading a checkpoint."""
        self._is_current = False


def _is_on_gpu(storage: UntypedStorage) -> bool:
    return storage.device.type == "cuda"


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pinned_buffer(size: int) -> Tensor:
    """Pin exactly that many bytes. torch's own allocator would round up to a power of two."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if code := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)):
        raise WorkerError(
            f"CUDA cannot pin {size / 2**30:.1f} GiB of the host's memory for offloading (error {code}). "
            "Give the job more memory, or turn off fsdp_config.param_offload and optimizer_offload."
        )
    weakref.finalize(buffer, _unpin, buffer.data_ptr(), memory).atexit = False
    return buffer


def _unpin(address: int, memory: mmap.mmap) -> None:
    """Holding `memory` keeps it mapped until copies under way are done."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
