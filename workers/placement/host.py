"""What runs in each worker process: it joins the other ranks, builds its worker, and passes calls on."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers

from workers.hybrid import HybridWorker, WorkerSettings
from workers.ranks import Ranks
from workers.reward_model import RewardModel


class Host:
    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None
        self._worker: HybridWorker | None = None

    def open_rendezvous(self, address: str) -> int:
        """On rank 0. The port is taken here and kept, on this one address and not on all of the node's."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def start(
        self,
        ranks: Ranks,
        rendezvous: tuple[str, int],
        timeout: float,
        settings: WorkerSettings,
        reward_model: RewardModel | None,
    ) -> None:
        transformers.logging.disable_progress_bar()
        if ranks.size > 1:
            on_gpu = settings.device.type == "cuda"
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
                store=self._store or dist.TCPStore(*rendezvous),
                rank=ranks.rank,
                world_size=ranks.size,
                timeout=timedelta(seconds=timeout),
            )
        self._worker = HybridWorker(settings, reward_model, ranks)

    def use_devices(self, threads: int | None, gpu: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        if gpu is not None:
            torch.cuda.set_device(gpu)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)
