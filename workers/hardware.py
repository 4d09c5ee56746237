"""The processors and memory that this process may use."""

import ctypes
import os
import platform
from pathlib import Path

import torch


def usable_cpus() -> int:
    """Those of the allocation, not of the whole machine."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed))


def total_memory(device: torch.device) -> int:
    """In bytes. On a CPU, a container's or a scheduler's limit counts, not the whole machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_control_group_limits()])


def _control_group_limits() -> list[int]:
    membership, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                limit = root / controllers / folder / file
                if limit.exists() and (text := limit.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU could still give this process."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def reuse_freed_memory() -> None:
    """Have glibc keep what the process frees.

    It otherwise hands every large tensor back to the kernel, and faulting the pages in again for the
    next one takes a quarter of a training pass on a CPU. The peak stays about the same.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 256 * 2**20)
        mallopt(trim_threshold, -1)
