"""What a worker runs on, how fast that can be, and the most memory that it has used."""

import platform
import re
import resource
import time
from collections.abc import Collection
from functools import cache

import torch

from workers.interfaces import Usage
from workers.native.matmul import linear

# The makers' TFLOP/s without sparsity, in bfloat16 and in float32, which torch computes without TF32.
# The first entry is taken whose words are all in the device's name.
_GPUS = {
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "GH200": (989, 67),
    "H200 NVL": (835, 60),
    "H200": (989, 67),
    "H100 NVL": (835, 60),
    "H100 PCIE": (756, 51),
    "H100": (989, 67),
    "H800 PCIE": (756, 51),
    "H800": (989, 67),
    "H20": (148, 44),
    "A100": (312, 19.5),
    "A800": (312, 19.5),
    "A40": (149.7, 37.4),
    "A10": (125, 31.2),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L20": (119.5, 59.8),
    "L4": (121, 30.3),
    "RTX A6000": (154.8, 38.7),
    "RTX 4090": (165.2, 82.6),
    "RTX 3090": (71, 35.6),
    "MI300X": (1307, 163.4),
}
# A slice of one of those, or another device that is named after it.
_VARIANTS = {"MIG", "LAPTOP", "TI", "D"}
_PRECISIONS = (torch.bfloat16, torch.float32)

_MEASURING_SECONDS = 0.02
_SMALLEST_MATRIX, _LARGEST_MATRIX = 128, 2048


class GpuPeaks:
    """torch's peaks of allocated and reserved memory, less what vLLM has given back behind torch's back."""

    def __init__(self) -> None:
        self._peaks = self._unmapped = (0, 0)

    def read(self) -> tuple[int, int]:
        allocated = torch.cuda.max_memory_allocated() - self._unmapped[0]
        reserved = torch.cuda.max_memory_reserved() - self._unmapped[1]
        return max(self._peaks[0], allocated), max(self._peaks[1], reserved)

    def exclude(self, addresses: Collection[int]) -> None:
        """From now on, torch's segments at these addresses, and no others, take no memory."""
        self._peaks = self.read()
        torch.cuda.reset_peak_memory_stats()
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["address"] in addresses]
        self._unmapped = sum(s["allocated_size"] for s in segments), sum(s["total_size"] for s in segments)


# torch keeps its peaks for the whole process.
gpu_peaks = GpuPeaks()


def usage_of(device: torch.device) -> Usage:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device.type != "cuda":
        return Usage(platform.machine(), 0, 0, resident, {dtype: cpu_rate(dtype) for dtype in _PRECISIONS})
    allocated, reserved = gpu_peaks.read()
    name = torch.cuda.get_device_name(device)
    return Usage(name, allocated, reserved, resident, gpu_rates(name))


def gpu_rates(name: str) -> dict[torch.dtype, float]:
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    for model, rates in _GPUS.items():
        if words >= set(model.split()) and not words & _VARIANTS:
            return {dtype: rate * 1e12 for dtype, rate in zip(_PRECISIONS, rates, strict=True)}
    return {}


@cache
def cpu_rate(dtype: torch.dtype, seconds: float = _MEASURING_SECONDS) -> float:
    """Operations a second in the fastest of some matrix multiplications, on this process's threads.

    The matrices grow while one takes little of `seconds`, so a slow precision takes no longer.
    """
    size, best, spent = _SMALLEST_MATRIX, 0.0, 0.0
    while spent < seconds:
        matrix = torch.ones(size, size, dtype=dtype, device="cpu")
        # The first multiplication of a size sets its kernel up.
        fastest = min(times := [_matmul_seconds(matrix) for _ in range(2)])
        best, spent = max(best, 2 * size**3 / fastest), spent + sum(times)
        if size < _LARGEST_MATRIX and 8 * fastest < seconds / 2:
            size *= 2
    return best


def _matmul_seconds(matrix: torch.Tensor) -> float:
    start = time.perf_counter()
    linear(matrix, matrix)
    return time.perf_counter() - start
