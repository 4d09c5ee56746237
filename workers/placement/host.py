"""What runs in each worker process: it joins the other ranks, builds its workers, and passes calls on."""

import os
import platform
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any

import psutil
import torch
import torch.distributed as dist
import transformers

from workers import wire
from workers.errors import WorkerError
from workers.ranks import Ranks, open_store
from workers.runtime.gpu import configure_allocator, gpu_problem

# The driver imports this module too.
wire.register()


class Host:
    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None
        self._ranks = Ranks()
        self._workers: list[Any] = []

    def use_devices(self, threads: int, gpu: int | None) -> None:
        torch.set_num_threads(threads)
        if gpu is not None:
            if problem := gpu_problem():
                raise WorkerError(f"The node {platform.node()} cannot use its GPUs: {problem}")
            configure_allocator()
            torch.cuda.set_device(gpu)

    def use_interface_of(self, address: str) -> None:
        """gloo would take the address of the host's name, which is often loopback.

        If Ray is on loopback, NCCL and vLLM must not listen on the network either.
        """
        is_loopback = address in ("127.0.0.1", "::1")
        if is_loopback:
            os.environ.setdefault("VLLM_HOST_IP", address)
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                if is_loopback:
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", name)

    def open_rendezvous(self, address: str) -> tuple[str, int]:
        """On rank 0. Returns the address and the port."""
        self._store = open_store(address)
        return address, self._store.port

    def join(self, ranks: Ranks, rendezvous: tuple[str, int], timeout: float, on_gpu: bool) -> None:
        transformers.logging.disable_progress_bar()
        self._ranks = ranks
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=self._store or dist.TCPStore(*rendezvous),
            rank=ranks.rank,
            world_size=ranks.size,
            timeout=timedelta(seconds=timeout),
        )

    def add(self, kind: Callable[[Any, Ranks], Any], settings: Any) -> None:
        """Workers are numbered in the order in which they were added."""
        self._workers.append(kind(settings, self._ranks))

    def call(self, worker: int, method: str, *arguments: Any) -> Any:
        """`method` may be dotted, as in `engine.step`."""
        return attrgetter(method)(self._workers[worker])(*arguments)
