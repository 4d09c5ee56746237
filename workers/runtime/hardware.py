"""The processors and memory that this process may use."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

_MEMBERSHIP, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """Count the CPUs of the allocation and within a container's quota, not those of the whole machine."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    limits = [allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed)]
    return max(1, min(limits + [quota // period for quota, period in quotas]))


def total_memory(device: torch.device) -> int:
    """In bytes. On a CPU, a container's or a scheduler's limit counts, not the whole machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [limit for (limit,) in _limits("memory", ["memory.limit_in_bytes"], ["memory.max"])]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _limits(controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each control group from ours upwards that sets a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group, names = Path(name.lstrip("/")), v1_files if controllers else v2_files
            for folder in (group, *group.parents):
                files = [_CONTROL_GROUPS / controllers / folder / file for file in names]
                words = [word for file in files if file.exists() for word in file.read_text().split()]
                # "max" and -1 mean no limit.
                if words and all(map(str.isdigit, words)):
                    yield list(map(int, words))


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU could still give this process."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def reuse_freed_memory() -> None:
    """Have glibc keep what the process frees.

    It otherwise hands every large tensor back to the kernel, and faulting the pages in again for the
    next one slows a step on a CPU (docs/performance.md). The peak stays about the same.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 256 * 2**20)
        mallopt(trim_threshold, -1)
