"""Start one Ray actor a device, call them together, and leave nothing behind."""

import logging
import os
import re
import signal
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from workers.errors import DevicesMissing, WorkerError, WorkerLost
from workers.placement.handle import Handle, StartGroup, unresponsive
from workers.placement.host import Host
from workers.placement.layout import Cluster, Devices, holds
from workers.ranks import Ranks
from workers.runtime.hardware import usable_cpus

# How long a failure that may only echo another rank's waits for that one to show.
_GRACE_SECONDS = 5
# Several processes may share a device. To Ray this is only a count, and limits no memory.
_GPU_SHARE = 1 / 16
# While workers start, how often to check that their node is still there.
_POLL_SECONDS = 1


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
    """A `Group` of Ray actors, one on each of `places`. If one is lost, all are stopped."""

    def __init__(
        self,
        places: dict[str, PlacementGroupSchedulingStrategy],
        threads: int | None,
        cluster: Cluster,
        on_gpu: bool,
    ) -> None:
        self._cluster, self._workers = cluster, 0
        self._placement_groups = {place.placement_group for place in places.values()}
        # Ray would keep a record of every call, and grow with the run.
        host = partial(
            ray.remote(_RayHost).options, num_cpus=0, num_gpus=_GPU_SHARE * on_gpu, enable_task_events=False
        )
        self._actors: list[Any] = [
            host(name=f"{name}:{uuid.uuid4().hex[:8]}", scheduling_strategy=place).remote()
            for name, place in places.items()
        ]
        # Each call waits on its actor for the results that it is given, so none is waited for here.
        addresses = [actor.take_place.remote(threads) for actor in self._actors]
        self._rendezvous = self._actors[0].open_rendezvous.remote(addresses[0])
        self._starting = [*addresses, self._rendezvous]
        for rank, actor in enumerate(self._actors):
            ranks, timeout = Ranks(rank, len(places)), cluster.collective_timeout
            self._starting.append(actor.join.remote(ranks, self._rendezvous, timeout, on_gpu))
        # When it was last given something to start, and when it was last seen to have its devices.
        self._began = self._placed = time.monotonic()

    @property
    def rendezvous(self) -> tuple[str, int]:
        address, port = self._wait([self._rendezvous])[0]
        return address, port

    def add(self, kind: Callable[[Any, Ranks], Any], settings: Any) -> Handle:
        self._starting += [actor.add.remote(kind, settings) for actor in self._actors]
        ranks = [partial(actor.call.remote, self._workers) for actor in self._actors]
        self._began, self._workers = time.monotonic(), self._workers + 1
        return Handle(ranks, self._wait, _ready, self._cluster.call_timeout)

    def is_ready(self, seconds: float = 0) -> bool:
        cluster = self._cluster
        with suppress(TimeoutError):
            self._wait(self._starting, min(seconds, cluster.call_timeout))
            self._starting = []
            return True
        now = time.monotonic()
        # After a node is lost, Ray moves its placement groups to any other that has room.
        if any(placement_group_table(group)["state"] != "CREATED" for group in self._placement_groups):
            self._began = now
            if now - self._placed > cluster.start_timeout:
                raise DevicesMissing(
                    "A node was lost, and no other has had room for its workers within "
                    f"trainer.ray_wait_register_center_timeout={cluster.start_timeout:g} seconds."
                )
        elif now - self._began > cluster.call_timeout:
            self.stop()
            raise unresponsive(cluster.call_timeout)
        else:
            self._placed = now
        return False

    def wait_until_ready(self) -> None:
        while not self.is_ready(_POLL_SECONDS):
            pass

    def stop(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())

    def _wait(self, calls: list[Any], timeout: float | None = None) -> list[Any]:
        limit = self._cluster.call_timeout
        try:
            return _results(calls, limit if timeout is None else min(timeout, limit))
        except TimeoutError:
            if timeout is not None and timeout <= limit:
                raise
            self.stop()
            raise unresponsive(limit) from None
        except WorkerLost:
            # The others may be stuck in a collective, or still be writing their part of a checkpoint.
            self.stop()
            raise


@contextmanager
def reserve(cluster: Cluster, pools: Sequence[Devices], *, on_gpu: bool) -> Iterator[StartGroup]:
    """Hold the pools' devices, and yield a function that starts a group on a pool, or on some of its ranks.

    The devices stay reserved while groups are stopped and started, so no other job can take them.
    """
    workers = sum(pool.count for pool in pools)
    with ExitStack() as stack:
        started_ray = stack.enter_context(_connected(cluster, workers))
        bundle = _bundle(pools, on_gpu, 0 if started_ray else cluster.start_timeout)
        threads = None if on_gpu else bundle["CPU"]
        if started_ray:
            # It may have been given more CPUs than there are, so that every worker has one.
            threads = max(1, min(*_amounts("CPU"), usable_cpus()) // workers)
        places = {pool: _places(pool, bundle, cluster.start_timeout, stack) for pool in pools}

        def start_group(pool: Devices, ranks: range | None = None) -> WorkerGroup:
            named = {f"{pool.section}:{rank}": places[pool][rank] for rank in ranks or range(pool.count)}
            group = WorkerGroup(named, threads, cluster, on_gpu)
            stack.callback(group.stop)
            return group

        yield start_group


@contextmanager
def _connected(cluster: Cluster, workers: int) -> Iterator[bool]:
    """Yields whether the cluster is this run's own. Only such a cluster is ended on leaving."""
    # A failure has one cause, which is raised. Ray would print every other rank's echo of it.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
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
        with _on_this_machine() if cluster.address == "local" else nullcontext():
            ray.init(**options)
    except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"Cannot use Ray at the address {cluster.address}: {cause}\nA run on several nodes needs a "
            "running cluster. Check RAY_ADDRESS and ray_kwargs.ray_init."
        ) from error
    # Outside the main thread, Ray has left it alone, and it cannot be set.
    if signal.getsignal(signal.SIGTERM) is not on_terminate:
        signal.signal(signal.SIGTERM, on_terminate or signal.SIG_DFL)
    try:
        yield cluster.address == "local"
    finally:
        ray.shutdown()


@contextmanager
def _on_this_machine() -> Iterator[None]:
    """Keep Ray on loopback, and its workers on this Python."""
    with (
        # Under `uv run`, Ray would copy the working folder, and install its project again for the workers.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Despite its name, the variable works on any system. This process has read it already.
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
    errors: list[RayTaskError] = []
    pending, deadline = calls, time.monotonic() + _GRACE_SECONDS
    while pending:
        done, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
        if not done:
            break
        try:
            ray.get(done[0])
        except RayTaskError as error:
            errors.append(error)
        except RayError as error:
            return _death(error)
    # A call that was given the result of a dead worker fails with that worker's error.
    causes = [failure.cause for failure in errors]
    for cause in causes:
        if isinstance(cause, RayActorError):
            return _death(cause)
    for cause in causes:
        if isinstance(cause, WorkerError | OSError | torch.OutOfMemoryError):
            return cause
    # Any other error of a worker's code, or of the user's, would only come again.
    if own := [error for error in errors if not _is_hardware_fault(error.cause)]:
        return own[0]
    return WorkerLost(f"A worker's device or its connection to the others failed: {_brief(errors[0].cause)}")


def _is_hardware_fault(error: BaseException) -> bool:
    """gloo's errors are plain RuntimeErrors that name the source file, as for a rank that hangs."""
    is_gloos = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return is_gloos or isinstance(error, torch.distributed.DistError | torch.AcceleratorError)


def _death(error: RayError) -> WorkerError:
    if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
        return WorkerError(
            f"Ray cannot start a worker. Check ray_kwargs.ray_init, and each node's Python. {error}"
        )
    text = str(error)
    name = re.search(r"\tname: (\S+):(\d+):", text)
    node = re.search(r"\tip: (\S+)", text)
    who = (f"Worker {name[2]} of {name[1]}" if name else "A worker") + (f" on {node[1]}" if node else "")
    # What comes before these words is a list of ids.
    cause = re.split("Worker exit detail:|The actor is dead because", text)[-1]
    return WorkerLost(
        f"{who} died, most often from a lack of memory or a lost node. Ray says: {_brief(cause)}"
    )


def _brief(cause: object) -> str:
    return textwrap.shorten(str(cause), 300, placeholder=" ...")
