"""Whether torch can use this machine's NVIDIA GPUs, and how its allocator is set up for them."""

import os
from pathlib import Path

import torch

_DEVICE_FILES, _PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def gpu_problem() -> str | None:
    """Why torch cannot use an NVIDIA GPU that is here. None if it can, or if there is none to use."""
    build = f"torch {torch.__version__}"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name[:3] == "sm_"]
        if 10 * major + minor < min(built_for, default=0):
            return (
                f"{build} has no kernels for the {torch.cuda.get_device_name()}, of compute capability "
                f"{major}.{minor}. Install a build of torch for an older CUDA."
            )
        return None
    # Users hide all GPUs with the first two, and SLURM with the last.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not _has_nvidia_device():
        return None
    if not torch.version.cuda:
        return f"{build} was built without CUDA. Install Cohort with its gpu extra, in a new environment."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{build} needs a driver for CUDA {torch.version.cuda}, and a job or container that was given "
            f"the GPU. CUDA says: {' '.join(str(error).split())[:300]}"
        )
    return None


def configure_allocator() -> None:
    """Unless the user has chosen, use expandable segments: packs of varying length fragment fixed ones."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        settings = "expandable_segments:True"
        # For FSDP's offload_policy. torch 2.13 knows the option too, but may then reuse too small a block.
        if torch.__version__ >= "2.14":
            settings += ",pinned_max_round_threshold_mb:1"
        # vLLM reads the variable, and torch may have read it already.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
        torch._C._accelerator_setAllocatorSettings(settings)


def _has_nvidia_device() -> bool:
    """Without a driver there are no device files, and some containers show no PCI bus."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03"
        for device in _PCI_DEVICES.glob("*")
    )
