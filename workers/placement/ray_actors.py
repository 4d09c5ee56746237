"""Start one Ray actor a device, call them together, and leave nothing behind."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from workers.errors import WorkerError
from workers.placement.handle import Handle, unresponsive
from workers.placement.host import Host
from workers.placement.layout import Cluster, Devices, holds
from workers.ranks import Ranks
from workers.runtime.hardware import usable_cpus

# How long a failure that may only echo another rank's waits for that one to show.
_GRACE_SECONDS = 5
# Several processes may share a device. To Ray this is only a count, and limits no memory.
_GPU_SHARE = 1 / 16


class _RayHost(Host):
    def take_place(self, threads: int | None) -> str:
        """Return the node's address. Without `threads`, it takes one GPU's share of the node's CPUs."""
        gpu = None
        if assigned := ray.get_runtime_context().get_accelerator_ids().get("GPU"):
            # Ray shows an actor only its own GPU, unless it has been told to leave the variable alone.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",").index(assigned[0]) if visible else int(assigned[0])
        self.use_devices(threads or _cpus_per_gpu(), gpu)
        self.use_interface_of(address := ray.util.get_node_ip_address())
        return address


def _cpus_per_gpu() -> int:
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(min(resources["CPU"], usable_cpus()) // resources["GPU"]))


class WorkerGroup:
    """Processes that form one process group, one on each device of a pool."""

    def __init__(self, actors: list[Any], threads: int | None, cluster: Cluster, on_gpu: bool) -> None:
        self._actors, self._call_timeout, timeout = actors, cluster.call_timeout, cluster.collective_timeout
        address = self._wait(self._submit("take_place", [(threads,)] * len(actors)))[0]
        (port,) = self._wait([actors[0].open_rendezvous.remote(address)])
        self.rendezvous: tuple[str, int] = (address, port)
        ranks = [Ranks(rank, len(actors)) for rank in range(len(actors))]
        self._wait(self._submit("join", [(rank, self.rendezvous, timeout, on_gpu) for rank in ranks]))

    def add(self, kind: Callable[[Any, Ranks], Any], settings: Any) -> Handle:
        """Build a worker in every process."""
        worker = self._wait(self._submit("add", [(kind, settings)] * len(self._actors)))[0]
        ranks = [partial(actor.call.remote, worker) for actor in self._actors]
        return Handle(ranks, self._wait, _ready, self._call_timeout)

    def _wait(self, calls: list[Any], timeout: float | None = None) -> list[Any]:
        if timeout is not None and timeout <= self._call_timeout:
            return _results(calls, timeout)
        try:
            return _results(calls, self._call_timeout)
        except TimeoutError:
            raise unresponsive(self._call_timeout) from None

    def _submit(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [
            getattr(actor, method).remote(*args) for actor, args in zip(self._actors, arguments, strict=True)
        ]


@contextmanager
def reserve(
    cluster: Cluster, pools: Sequence[Devices], *, on_gpu: bool
) -> Iterator[Callable[[Devices], WorkerGroup]]:
    """Yields a function that starts a worker group on one of the pools."""
    workers = sum(pool.count for pool in pools)
    with ExitStack() as stack:
        started_ray = stack.enter_context(_connected(cluster, workers))
        bundle = _bundle(pools, on_gpu, 0 if started_ray else cluster.start_timeout)
        threads = None if on_gpu else bundle["CPU"]
        if started_ray:
            # It may have been given more CPUs than there are, so that every worker has one.
            threads = max(1, min(*_amounts("CPU"), usable_cpus()) // workers)
        places = {pool: _places(pool, bundle, cluster.start_timeout, stack) for pool in pools}

        def start_group(pool: Devices) -> WorkerGroup:
            actors: list[Any] = []
            for place in places[pool]:
                options = {"num_cpus": 0, "num_gpus": _GPU_SHARE * on_gpu, "scheduling_strategy": place}
                # Ray would keep a record of every call, and grow with the run.
                actors.append(ray.remote(_RayHost).options(**options, enable_task_events=False).remote())
                stack.callback(ray.kill, actors[-1])
            return WorkerGroup(actors, threads, cluster, on_gpu)

        yield start_group


@contextmanager
def _connected(cluster: Cluster, workers: int) -> Iterator[bool]:
    """Yields whether the cluster is this run's own. Only such a cluster is ended on leaving."""
    if ray.is_initialized():
        yield False
        return
    options: dict[str, Any] = {"logging_level": logging.WARNING}
    if cluster.address == "local":
        options |= {"include_dashboard": False, "num_cpus": max(usable_cpus(), workers)}
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray puts in a handler of its own, which would exit without the checkpoint that ours leads to.
    on_terminate = signal.getsignal(signal.SIGTERM)
    options.update(cluster.ray_options, address=cluster.address)
    try:
        with _on_loopback() if cluster.address == "local" else nullcontext():
            ray.init(**options)
    except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"Cannot use Ray at the address {cluster.address}: {cause}\nA run on several nodes needs a "
            "running cluster. Check RAY_ADDRESS and ray_kwargs.ray_init."
        ) from error
    signal.signal(signal.SIGTERM, on_terminate or signal.SIG_DFL)
    try:
        yield cluster.address == "local"
    finally:
        ray.shutdown()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Despite its name, the variable works on any system. This process has read it already."""
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _bundle(pools: Sequence[Devices], on_gpu: bool, timeout: float) -> dict[str, int]:
    """What one worker reserves. It waits for nodes that have yet to join."""
    resource, deadline = "GPU" if on_gpu else "CPU", time.monotonic() + timeout
    while not holds(amounts := _amounts(resource), pools):
        if time.monotonic() >= deadline:
            asked = "; ".join(
                f"{pool.keys} ask for {pool.nodes} x {pool.gpus_per_node} {resource}s" for pool in pools
            )
            raise WorkerError(
                f"{asked}, but the Ray cluster's nodes have {amounts}. Ask for less, or "
                "raise trainer.ray_wait_register_center_timeout if nodes are still joining."
            )
        time.sleep(0.5)
    if on_gpu:
        # Threads need no reservation, and a larger one could wait for other jobs' CPUs.
        return {"CPU": 1, "GPU": 1}
    return {"CPU": next(cpus for cpus in range(max(amounts), 0, -1) if holds(amounts, pools, cpus))}


def _amounts(resource: str) -> list[int]:
    return [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


def _places(
    pool: Devices, bundle: dict[str, int], timeout: float, stack: ExitStack
) -> list[PlacementGroupSchedulingStrategy]:
    """One placement group a node, so that neighbouring ranks share a node."""
    groups = []
    for _ in range(pool.nodes):
        groups.append(placement_group([dict(bundle)] * pool.gpus_per_node, strategy="STRICT_PACK"))
        stack.callback(remove_placement_group, groups[-1])
    _, waiting = ray.wait([group.ready() for group in groups], num_returns=len(groups), timeout=timeout)
    if waiting:
        raise WorkerError(
            f"The Ray cluster did not free {pool.count} workers' resources ({bundle} each) in "
            f"{timeout:g} s. Wait for its other jobs, or lower {pool.keys}."
        )
    return [
        PlacementGroupSchedulingStrategy(group, index)
        for group in groups
        for index in range(pool.gpus_per_node)
    ]


def _ready(calls: list[Any], timeout: float) -> set[Any]:
    ray.wait(calls, timeout=timeout)
    return set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])


def _results(calls: list[Any], timeout: float) -> list[Any]:
    """The first failure ends the wait, since the other ranks may be waiting for the one that failed."""
    pending = calls
    results = {}
    deadline = time.monotonic() + timeout
    while pending:
        done, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
        if not done:
            raise TimeoutError
        try:
            results[done[0]] = ray.get(done[0])
        except RayError:
            raise _root_cause(calls) from None
    return [results[call] for call in calls]


def _root_cause(calls: list[Any]) -> BaseException:
    """A dead or refusing rank makes the others fail in a collective, and their errors may arrive first."""
    finished, _ = ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
    failures = []
    for call in finished:
        try:
            ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, WorkerError | OSError | torch.OutOfMemoryError):
                return error.cause
            failures.append(error)
        except RayError as error:
            cause = " ".join(str(error).split())[:200]
            return WorkerError(
                f"Worker {calls.index(call)} died, most often from a lack of memory or a lost node. The same "
                f"command continues from the last checkpoint, if there is one. Ray says: {cause}"
            )
    return failures[0]
