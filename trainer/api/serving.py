"""Serve one call of the Python API. `cohort_rl/driver.py` describes the messages."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from data_prep.errors import DataError
from reward.errors import RewardError
from trainer.api import calls
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.cli.preemption import Preempted
from workers.errors import DevicesMissing, WorkerError, WorkerLost


class _CallersConsole(Console):
    """Leaves the progress bar to the caller, who knows whether it is in a notebook."""

    def __init__(self, channel: Connection) -> None:
        super().__init__()
        self._channel, self._steps = channel, 0

    def send(self, subject: str, content: Any) -> None:
        with suppress(OSError):  # The caller is gone, and the run is stopping.
            self._channel.send((subject, content))

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        self.has_started, self._steps = True, steps
        self.advance(done)
        yield

    def advance(self, step: int) -> None:
        if self._steps:
            self.send("progress", (step, self._steps))


def serve() -> None:
    channel = Connection(os.dup(0))
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    # Only the caller sends it, whatever the caller's own process inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    console = _CallersConsole(channel)
    try:
        name, keywords = channel.recv()
        threading.Thread(target=_stop_without_caller, args=(channel,), daemon=True).start()
        console.send("result", getattr(calls, name)(console, **keywords))
    except KeyboardInterrupt:
        console.send("error", ("RunError", "The run was interrupted."))
    except Exception as error:
        kind, message = _public(error, console.has_started)
        console.send("error", (kind, console.printable(message)))


def _public(error: Exception, has_started: bool) -> tuple[str, str]:
    """Return the name of the class in `cohort_rl.errors` that the caller raises, and the message."""
    if isinstance(error, DataError):
        return "DataError", str(error)
    if isinstance(error, RewardError):
        return "RewardError", str(error)
    if isinstance(error, Preempted | OSError | WorkerLost | DevicesMissing):
        return "RunError", str(error)
    if isinstance(error, UserError | WorkerError):
        return "RunError" if has_started else "ConfigError", str(error)
    return "RunError", f"The run crashed.\n{''.join(traceback.format_exception(error))}"


def _stop_without_caller(channel: Connection) -> None:
    channel.poll(None)  # The caller sends nothing more, so this is the socket's end.
    # Nothing reads the pipes any more, and a failed print must not keep the run from saving.
    with open(os.devnull, "w") as nothing:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    os.kill(os.getpid(), signal.SIGTERM)
