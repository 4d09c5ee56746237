"""Nodes for tests: network namespaces that reach each other and nothing else, and processes in them."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.forked import RAY_WORKER, forking
from tests.local_ray import ray_environment

INTERFACE = "cluster0"
MAY_JOIN = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def wait_until(condition, seconds, explain=lambda: "", interval=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain.\n{explain()}"
        time.sleep(interval)
    return result


def namespace_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


class Node:
    def __init__(self, address, environment):
        self.address, self.environment = address, dict(environment)
        # A namespace without a name lasts as long as its processes, so not even a killed test leaves one.
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        wait_until(lambda: namespace_of(self.pid) != namespace_of("self"), 30)
        self._namespace, self._started = namespace_of(self.pid), []
        self.run("ip", "link", "set", "lo", "up")
        # getaddrinfo fails where 127.0.0.1 is the only address.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

    def _entered(self, command):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)]

    def run(self, *command, env=None):
        environment = self.environment | (env or {})
        done = subprocess.run(
            self._entered(command), env=environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(self, *command, log, env=None):
        with Path(log).open("a") as file:
            process = subprocess.Popen(
                self._entered(command),
                env=self.environment | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self._started.append(process)
        return process

    def start_ray(self):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *self.ray_options]
        (log := self.ray_log).write_text("")
        ray = self.start(*command, log=log)
        wait_until(lambda: "Ray runtime started" in log.read_text() or ray.poll(), 120, log.read_text)
        assert ray.poll() is None, log.read_text()

    def processes(self):
        """All that live in the namespace, all of which this node started, directly or not."""
        running = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if process.pid != self.pid and namespace_of(process.pid) == self._namespace:
                    running.append(process)
        return running

    def workers(self):
        return [process for process in self.processes() if name_of(process).startswith("ray::_RayHost")]

    def kill_processes(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)

    def close(self):
        self.kill_processes()
        for process in self._started:
            process.wait(30)
        self._holder.communicate(timeout=30)


def name_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


@contextmanager
def nodes(count, home, forked=(RAY_WORKER, "trainer.main_ppo")):
    """One node with loopback alone, or two that are joined by a veth pair."""
    environment = forking(os.environ | ray_environment(home) | {"OMP_NUM_THREADS": "1"}, *forked)
    addresses = ["127.0.0.1"]
    if count == 2:
        addresses = ["10.77.0.1", "10.77.0.2"]
        del environment["GLOO_SOCKET_IFNAME"]
    made = []
    try:
        made.extend(Node(address, environment) for address in addresses)
        if count == 2:
            # A head that is given its address does without this, and then seeks no route to the internet.
            made[1].environment[MAY_JOIN] = "1"
            peer = ["peer", "name", INTERFACE, "netns", made[1].pid]
            made[0].run("ip", "link", "add", INTERFACE, "type", "veth", *peer)
            for node in made:
                node.run("ip", "address", "add", f"{node.address}/24", "dev", INTERFACE)
                node.run("ip", "link", "set", INTERFACE, "up")
        yield made
    finally:
        for node in made:
            node.close()


def _start_ray(machines, folder, cpus):
    """One Ray node on each, which ends with it. Later commands on the nodes have RAY_ADDRESS."""
    head, log = f"{machines[0].address}:6379", folder / "ray.log"
    for node in machines:
        role = ["--head", "--include-dashboard=false"] if node is machines[0] else [f"--address={head}"]
        sizes = [f"--num-cpus={cpus}", f"--object-store-memory={200 * 2**20}"]
        place = [f"--node-ip-address={node.address}", f"--temp-dir={folder}"]
        node.ray_options, node.ray_log = [*role, *sizes, *place], log
        node.start_ray()
        node.environment["RAY_ADDRESS"] = head


@contextmanager
def ray_cluster(count, cpus):
    # Not under pytest's folder, since a socket needs a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as name, nodes(count, Path(name, "home")) as machines:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        for node in machines:
            node.environment |= token
        _start_ray(machines, Path(name), cpus)
        yield machines
