"""The driver's handle on one pool worker. It never waits for a worker to read or write."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reward.processes.channel import Inbox, pack
from reward.processes.keeper import SIGNAL_STATUS
from reward.processes.worker_main import DRIVER_SIGNALS, Job

# Imports our own packages, whatever the search path would find under their names.
_PROGRAM = """\
import sys
sys.path.insert(0, sys.argv[1])
import data_prep
from reward.processes.worker_main import main
sys.path[:] = sys.argv[5:]
main(*map(int, sys.argv[2:5]))
"""
_KEEPER_SECONDS = 10


@dataclass(frozen=True)
class DriverEnvironment:
    """A snapshot of the driver's environment, so that a worker that starts late is like the first."""

    folder: Path = field(default_factory=Path.cwd)
    search_path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))
    # With one hash seed, every worker goes through a set in the same order.
    variables: dict[str, str] = field(default_factory=lambda: {"PYTHONHASHSEED": "0", **os.environ})


class WorkerProcess:
    def __init__(self, job: Job, async_slots: int, environment: DriverEnvironment) -> None:
        self.started = time.monotonic()
        self.slots = 0  # How many calls it takes at once. 0 until it has loaded the job.
        self.deadlines: dict[int, float] = {}  # For each unfinished call, by index.
        self.running: set[int] = set()  # The unfinished calls that have reached the handler.
        self.overlapped: set[int] = set()  # The unfinished calls that have run beside another.
        self.is_new = True  # Until it has replied to a call, or waited for one between two batches.
        self.unsent = bytearray(pack((job, async_slots)))
        self._connection, channel = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._connection.setblocking(False)
        self._inbox = Inbox(self._connection)
        with channel, lifeline:
            self._keeper = _start(channel.fileno(), lifeline.fileno(), environment)

    def fileno(self) -> int:
        return self._connection.fileno()

    def post(self, message: Any) -> None:
        self.unsent += pack(message)
        self.write()

    def write(self) -> None:
        # The next read reports a worker that has gone.
        with suppress(BlockingIOError, ConnectionError):
            del self.unsent[: self._connection.send(self.unsent)]

    def read(self) -> list[Any]:
        """Return the complete messages so far. Raises EOFError once the worker and its descendants end."""
        return self._inbox.read()

    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def close_input(self) -> None:
        """Let an idle worker exit as a script does, flushing its files."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def end(self, grace: float = 0) -> str:
        """Kill it and its descendants, unless it exits within `grace` seconds. Returns how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(grace)
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        # A process in uninterruptible I/O dies late. Its keeper sees to that without us.
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_KEEPER_SECONDS)
        self._lifeline.close()
        self._connection.close()
        status = self._keeper.returncode or 0
        with suppress(ValueError):
            return f"killed by {signal.Signals(-status if status < 0 else status - SIGNAL_STATUS).name}"
        return f"exit status {status}"


def _start(channel: int, lifeline: int, environment: DriverEnvironment) -> subprocess.Popen[bytes]:
    arguments = [Path(__file__).parents[2], channel, lifeline, os.getpid(), *environment.search_path]
    # The child inherits the mask, which protects it until it has its own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, DRIVER_SIGNALS)
    try:
        return subprocess.Popen(
            # -u: what it printed is not lost if it is killed. -P: the user's folder shadows nothing of ours.
            [sys.executable, "-u", "-P", "-c", _PROGRAM, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=(channel, lifeline),
            cwd=environment.folder,
            env=environment.variables,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
