"""A scheduler's warning that the job is about to be ended."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# EX_TEMPFAIL: the work is not done, and the same command goes on with it.
EXIT_STATUS = 75


class Preempted(Exception):
    """The run saved a checkpoint and stopped before its last step."""


class StopRequest:
    """SIGUSR1 asks for a checkpoint and an exit after the current step. So does SIGTERM, if the run saves."""

    def __init__(self, saves: bool) -> None:
        self._signals = (signal.SIGUSR1, signal.SIGTERM) if saves else (signal.SIGUSR1,)
        self.signal_name: str | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._note) for number in self._signals}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _frame: object) -> None:
        self.signal_name = signal.Signals(number).name
