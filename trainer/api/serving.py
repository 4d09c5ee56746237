"""Serve one call of the Python API. `cohort_rl/driver.py` describes the messages."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from data_prep.errors import DataError
from reward.errors import RewardError
from trainer.api import calls
from trainer.base.console import Console
from trainer.base.errors import UserError
from workers.errors import WorkerError


def serve() -> None:
    channel = Connection(os.dup(0))
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    sys.path[:] = channel.recv()
    name, keywords = channel.recv()
    threading.Thread(target=_stop_without_caller, args=(channel,), daemon=True).start()
    console = Console()
    try:
        reply = "result", getattr(calls, name)(console, **keywords)
    except (UserError, DataError, RewardError, WorkerError, OSError) as error:
        kind = type(error).__name__ if isinstance(error, DataError | RewardError) else "ConfigError"
        reply = "error", (kind, console.printable(str(error)))
    with suppress(OSError):
        channel.send(reply)


def _stop_without_caller(channel: Connection) -> None:
    channel.poll(None)  # The caller sends nothing more, so this is the socket's end.
    os.kill(os.getpid(), signal.SIGTERM)
