"""Start one Ray actor a device, call them together, and leave nothing behind."""

import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from workers.errors import WorkerError
from workers.hardware import usable_cpus
from workers.hybrid import WorkerSettings
from workers.placement.host import Host
from workers.placement.interface import Cluster
from workers.placement.pool import CallAll
from workers.ranks import Ranks
from workers.reward_model import RewardModel

_SIZE_KEYS = "trainer.nnodes and trainer.n_gpus_per_node"
# How long a failure that may only echo another rank's waits for that one to show.
_GRACE_SECONDS = 5


class _RayHost(Host):
    def take_place(self, threads: int | None) -> str:
        """Gives the node's address."""
        gpu = None
        if assigned := ray.get_runtime_context().get_accelerator_ids().get("GPU"):
            # Ray shows an actor only its own GPU, unless it has been told to leave the variable alone.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",").index(assigned[0]) if visible else int(assigned[0])
        self.use_devices(threads, gpu)
        return ray.util.get_node_ip_address()


@contextmanager
def start_actors(
    settings: WorkerSettings, reward_model: RewardModel | None, cluster: Cluster
) -> Iterator[CallAll]:
    on_gpu = settings.device.type == "cuda"
    with ExitStack() as stack:
        own_cluster = stack.enter_context(_connected(cluster))
        bundle = _bundle(cluster, on_gpu, own_cluster)
        # A local Ray may have been given more CPUs than there are, so that every worker has one.
        threads = (
            max(1, min(bundle["CPU"], usable_cpus() // cluster.workers)) if own_cluster else bundle["CPU"]
        )
        actors: list[Any] = []
        for group in _reserve(cluster, bundle, stack):
            for index in range(cluster.workers_a_node):
                actor = ray.remote(_RayHost).options(
                    num_cpus=bundle["CPU"],
                    num_gpus=bundle.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                )
                actors.append(actor.remote())
                stack.callback(ray.kill, actors[-1])

        def on_all(method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
            return _results(
                [getattr(a, method).remote(*own) for a, own in zip(actors, arguments, strict=True)]
            )

        address = on_all("take_place", [(threads,)] * len(actors))[0]
        (port,) = _results([actors[0].open_rendezvous.remote(address)])
        shared = ((address, port), cluster.collective_timeout, settings, reward_model)
        on_all("start", [(Ranks(rank, len(actors)), *shared) for rank in range(len(actors))])
        yield lambda method, arguments: on_all("call", [(method, *own) for own in arguments])


@contextmanager
def _connected(cluster: Cluster) -> Iterator[bool]:
    """Yields whether the cluster is this run's own. Only such a cluster is ended on leaving."""
    if ray.is_initialized():
        yield False
        return
    address = cluster.ray_options.get("address") or os.environ.get("RAY_ADDRESS")
    address = address or ("auto" if cluster.nodes > 1 else "local")
    options: dict[str, Any] = {"logging_level": logging.WARNING}
    if address == "local":
        options |= {"include_dashboard": False, "num_cpus": max(usable_cpus(), cluster.workers)}
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray puts in a handler of its own, which would exit without the checkpoint that ours leads to.
    on_terminate = signal.getsignal(signal.SIGTERM)
    options.update(cluster.ray_options, address=address)
    try:
        ray.init(**options)
    except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"Cannot use Ray at the address {address}: {cause}\nA run on several nodes needs a running "
            "cluster. Check RAY_ADDRESS and ray_kwargs.ray_init."
        ) from error
    signal.signal(signal.SIGTERM, on_terminate or signal.SIG_DFL)
    try:
        yield address == "local"
    finally:
        ray.shutdown()


def _bundle(cluster: Cluster, on_gpu: bool, own_cluster: bool) -> dict[str, int]:
    """What one worker reserves. It waits for nodes that have yet to join."""
    resource, deadline = "GPU" if on_gpu else "CPU", time.monotonic() + cluster.start_timeout
    while True:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        fitting = [node for node in nodes if node.get(resource, 0) >= cluster.workers_a_node]
        if len(fitting) >= cluster.nodes:
            if on_gpu:
                return {"CPU": 1, "GPU": 1}
            return {"CPU": int(min(node["CPU"] for node in fitting)) // cluster.workers_a_node}
        if own_cluster or time.monotonic() > deadline:
            raise WorkerError(
                f"{_SIZE_KEYS} ask for {cluster.nodes} x {cluster.workers_a_node} {resource}s, but the Ray "
                f"cluster's nodes have {[int(node.get(resource, 0)) for node in nodes]}. Ask for less, or "
                "raise trainer.ray_wait_register_center_timeout if nodes are still joining."
            )
        time.sleep(0.5)


def _reserve(cluster: Cluster, bundle: dict[str, int], stack: ExitStack) -> list[PlacementGroup]:
    """One group a node, so that neighbouring ranks share a node."""
    groups = []
    for _ in range(cluster.nodes):
        groups.append(placement_group([dict(bundle)] * cluster.workers_a_node, strategy="STRICT_PACK"))
        stack.callback(remove_placement_group, groups[-1])
    _, waiting = ray.wait([g.ready() for g in groups], num_returns=len(groups), timeout=cluster.start_timeout)
    if waiting:
        raise WorkerError(
            f"The Ray cluster did not free {cluster.workers} workers' resources ({bundle} each) in "
            f"{cluster.start_timeout:g} s. Wait for its other jobs, or lower {_SIZE_KEYS}."
        )
    return groups


def _results(calls: list[Any]) -> list[Any]:
    """The first failure ends the wait, since the other ranks may be waiting for the one that failed."""
    pending = calls
    results = {}
    while pending:
        (done,), pending = ray.wait(pending)
        try:
            results[done] = ray.get(done)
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
