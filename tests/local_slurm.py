"""A real SLURM on the nodes of tests/namespaces.py."""

import re
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.forked import RAY_WORKER
from tests.namespaces import MAY_JOIN, name_of, nodes, wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
KillWait=15
TaskPlugin=task/none
TaskProlog={folder}/prolog
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, machines, folder):
        self.nodes, self.run, self.start = machines, machines[0].run, machines[0].start
        lines = [f"NodeName=n{i} NodeAddr={node.address} CPUs=6" for i, node in enumerate(machines)]
        host = socket.gethostname().partition(".")[0]
        config = _CONFIG.format(host=host, address=machines[0].address, folder=folder, nodes="\n".join(lines))
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # A task has the submitter's environment, and the second node's differs in this.
        (folder / "prolog").write_text(
            f'#!/bin/sh\n[ "$SLURMD_NODENAME" = n0 ] || echo export {MAY_JOIN}=1\n'
        )
        (folder / "prolog").chmod(0o755)
        for node in machines:
            node.environment["SLURM_CONF"] = str(folder / "slurm.conf")

        log = folder / "log"
        self.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        self._daemons = [self.start("munged", "-F", f"--socket={folder}/munge.sock", *files, log=log)]
        wait_until((folder / "munge.sock").exists, 30, log.read_text)
        self._daemons.append(self.start("slurmctld", "-D", "-c", log=log))
        self._daemons += [
            node.start("slurmd", "-D", "-N", f"n{i}", log=log) for i, node in enumerate(machines)
        ]
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%T") == "idle", 60, log.read_text)

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def hurry(self):
        """SLURM holds a requeued job for two minutes."""
        for line in self.run("squeue", "-h", "-r", "-t", "PENDING", "-o", "%i %r").splitlines():
            if line.endswith("BeginTime"):
                # A start in the very second of the requeue would count as revoked with the old one.
                time.sleep(2)
                self.run("scontrol", "update", f"JobId={line.split()[0]}", "StartTime=now")

    def is_idle(self):
        self.hurry()
        return not self.run("squeue", "-h")

    def leftovers(self):
        daemons = {daemon.pid for daemon in self._daemons}
        running = [
            process for node in self.nodes for process in node.processes() if process.pid not in daemons
        ]
        return [name for name in map(name_of, running) if name != "slurmscriptd"]


@contextmanager
def local_slurm(count):
    # Not under pytest's folder: munge wants one that all may enter, and a socket needs a short path.
    with tempfile.TemporaryDirectory(prefix="slurm") as name:
        folder = Path(name)
        folder.chmod(0o755)
        # SLURM finds a job's processes by descent, so a trainer, which starts others, must start cold.
        with nodes(count, folder / "home", forked=[RAY_WORKER]) as machines:
            yield Slurm(machines, folder)
