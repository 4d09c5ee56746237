"""Run a call of the Python API in a new process, the driver, and show its output here.

A run takes over much of a process: signal handlers, random generators, torch's threads, the GPU, Ray, and
the module names `trainer`, `reward` and `workers`. In a process of its own, it leaves the caller's alone.

The driver's standard input is a socket. It gets the function's name and keywords, and sends back
("progress", (step, steps)) any number of times, then ("result", value) or ("error", (type, message)).
"""

import codecs
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from cohort_rl import errors
from cohort_rl.progress import Progress

_POLL_SECONDS = 0.2
# The first interrupt saves and stops after the step, and the second stops at once.
_SIGNAL_BY_INTERRUPT = (signal.SIGINT, signal.SIGINT, signal.SIGKILL)


def call(name: str, **keywords: Any) -> Any:
    """Return what the function `name` of `trainer/api/calls.py` returns, or raise its error."""
    with closing(_Driver()) as driver:
        driver.send((name, keywords))
        driver.wait()
    if "result" in driver.replies:
        return driver.replies["result"]
    if "error" in driver.replies:
        kind, message = driver.replies["error"]
        raise getattr(errors, kind)(message)
    if (status := driver.process.returncode) < 0:
        advice = " The system does this when it runs out of memory." if -status == signal.SIGKILL else ""
        raise errors.RunError(f"Cohort's process was killed by {signal.Signals(-status).name}.{advice}")
    raise errors.RunError(f"Cohort's process ended with status {status}. Its output says why.")


class _Driver:
    def __init__(self) -> None:
        self.replies: dict[str, Any] = {}
        self._progress = Progress()
        self._channel, far_end = Pipe()
        with far_end:
            self.process = subprocess.Popen(
                # Unlike multiprocessing, this does not run the caller's script again.
                [sys.executable, str(Path(__file__).with_name("driver_main.py")), *map(str, sys.path)],
                stdin=far_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
                # A terminal's Ctrl-C then reaches it only through this process, as a notebook's does.
                start_new_session=True,
            )
        self._readers: dict[Any, Callable[[], None]] = {self._channel: self._read_reply}
        for name in ("stdout", "stderr"):
            self._readers[getattr(self.process, name)] = self._relay(name)

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # It has died, which `wait` finds.
            self._channel.send(message)

    def wait(self) -> None:
        """Show the driver's output until it ends. An interrupt is passed on, and raised after that."""
        interrupts = 0
        while True:
            try:
                self._read_to_end()
                break
            except KeyboardInterrupt:
                self.process.send_signal(_SIGNAL_BY_INTERRUPT[min(interrupts, 2)])
                interrupts += 1
        if interrupts:
            raise KeyboardInterrupt

    def close(self) -> None:
        """A driver that is still running takes the closed socket as a request to save and stop."""
        self._channel.close()
        self._progress.close()
        for pipe in filter(None, (self.process.stdout, self.process.stderr)):
            pipe.close()
        self.process.wait()

    def _read_to_end(self) -> None:
        # Its descendants may hold the pipes open, so their end is no sign of its own.
        while self._readers:
            has_ended = self.process.poll() is not None
            ready = wait(list(self._readers), 0 if has_ended else _POLL_SECONDS)
            if has_ended and not ready:
                break
            for source in ready:
                try:
                    self._readers[source]()
                except (EOFError, ConnectionResetError):
                    del self._readers[source]
        self.process.wait()

    def _read_reply(self) -> None:
        subject, content = self._channel.recv()
        if subject == "progress":
            self._progress.show(*content)
        else:
            self.replies[subject] = content

    def _relay(self, name: str) -> Callable[[], None]:
        """A notebook, like `redirect_stdout`, sees only what is written to the streams in `sys`."""
        pipe, decoder = getattr(self.process, name), codecs.getincrementaldecoder("utf-8")("replace")

        def relay() -> None:
            if not (data := os.read(pipe.fileno(), 2**16)):
                raise EOFError
            self._progress.write(decoder.decode(data), name)

        return relay
