"""Find the lines at which the host waits for the GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_WARNING = "called a synchronizing CUDA operation"


@contextmanager
def host_syncs(device: torch.device) -> Iterator[tuple[Callable[[bool], None], list[str]]]:
    """Yield a switch for the watch, which begins off, and a list that has the lines once the block ends."""
    lines: list[str] = []

    def watch(on: bool) -> None:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn" if on else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            probe = torch.zeros(1, device=device)
            watch(True)
            probe.item()
            watch(False)
            if device.type == "cuda" and not any(_WARNING in str(warning.message) for warning in caught):
                raise RuntimeError("torch did not report a sync that was made on purpose")
            caught.clear()
            yield watch, lines
        finally:
            watch(False)
    lines += sorted(
        {f"{warning.filename}:{warning.lineno}" for warning in caught if _WARNING in str(warning.message)}
    )
