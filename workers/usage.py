"""What a worker runs on, and the most memory that it has used."""

import platform
import resource
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Usage:
    device_name: str
    # In bytes, since the worker began. The first two are a GPU's, and 0 on a CPU.
    allocated: int
    reserved: int
    resident: int


def usage_of(device: torch.device) -> Usage:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device.type != "cuda":
        return Usage(platform.processor(), 0, 0, resident)
    allocated, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    return Usage(torch.cuda.get_device_name(device), allocated, reserved, resident)
