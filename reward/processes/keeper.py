"""The parent of a pool worker, which ends the worker and everything that it started.

A worker that is stuck in native code runs no handler or thread, so it cannot do this for itself.
"""

import ctypes
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

# As in a shell, an exit status above this stands for a signal.
SIGNAL_STATUS = 128
_PR_SET_CHILD_SUBREAPER = 36


def fork_worker(lifeline: socket.socket, driver: int) -> None:
    """Fork, and return only in the worker. It is killed when the driver dies or shuts `lifeline`."""
    if sys.platform == "linux":
        # Orphans become our children, so one that starts its own session is still found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = os.fork()
    if worker:
        _keep(worker, lifeline, driver)
    lifeline.close()
    os.setpgid(0, 0)


def _keep(worker: int, lifeline: socket.socket, driver: int) -> NoReturn:
    threading.Thread(target=_kill_when_released, args=(worker, lifeline, driver), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    _kill_descendants()
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else SIGNAL_STATUS - status)


def _kill_when_released(worker: int, lifeline: socket.socket, driver: int) -> None:
    lifeline.settimeout(1)
    # A fork of the driver may hold the lifeline open after the driver's death.
    while os.getppid() == driver:
        with suppress(TimeoutError):
            lifeline.recv(1)
            break
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # None is left.
        os.waitpid(-1, os.WNOHANG)
        import psutil  # Slow to import, and most workers leave nothing behind.

        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
