"""Repeat a step as a CUDA graph: launching its thousands of small kernels takes longer than running them."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

Shape = TypeVar("Shape")


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Replayer(Generic[Shape]):
    """Keeps the graph of the latest shape only: during a rollout, a shape that has passed rarely returns."""

    def __init__(self) -> None:
        self._shape: Shape | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[[Shape], None], shape: Shape, times: int) -> None:
        if self._graph is None:
            # Libraries set themselves up on first use, which a capture forbids. This is not on the capture's
            # stream, so that cuBLAS's workspace for that one lies in the graphs' pool: after 2.11, torch
            # frees it along with any graph, though the next one still writes to it.
            step(shape)
            times -= 1
            # A graph has a pool of its own, and cannot use what prefill left in torch's cache.
            torch.cuda.empty_cache()
        if self._graph is None or shape != self._shape:
            self._shape, self._graph = shape, self._capture(step, shape)
        for _ in range(times):
            self._graph.replay()

    def _capture(self, step: Callable[[Shape], None], shape: Shape) -> torch.cuda.CUDAGraph:
        stream, graph = _capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
        # The new graph takes over the memory of the last one.
        pool = self._graph.pool() if self._graph else None
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # NCCL's watchdog thread goes on making CUDA calls, which must not end the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step(shape)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph
