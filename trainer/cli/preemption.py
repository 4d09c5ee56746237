"""Signals that ask a run to stop: a scheduler's warning, Ctrl-C, or a closed terminal."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from trainer.base.errors import UserError

# EX_TEMPFAIL: the work is not done, and the same command goes on with it.
EXIT_STATUS = 75
# Names a folder in which a job script leaves a signal, as a file of that name, and finds the exit status.
_JOB_FOLDER = "COHORT_JOB_DIR"
# Wakes the main thread during start-up. By default it is ignored, so a late one does no harm.
_WAKE = signal.SIGURG
_POLL_SECONDS = 0.2


class Preempted(Exception):
    """The run stopped before its last step, with nothing lost."""


class StopRequest:
    """A signal asks for a checkpoint and an exit after the current step, or before the first for an exit.

    SIGUSR1 always does, and so does submitit's time-out signal, whose handler would requeue the job
    without a checkpoint. SIGTERM, SIGHUP and a first Ctrl-C do if the run `saves`.
    """

    def __init__(self, saves: bool, say: Callable[[str], None]) -> None:
        self._requeue = signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]
        self.under_submitit = "SUBMITIT_EXECUTOR" in os.environ and callable(signal.getsignal(self._requeue))
        self._signals = {signal.SIGUSR1}
        if saves:
            # nohup and a shell's background jobs ignore these on purpose.
            heeded = [n for n in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(n) != signal.SIG_IGN]
            self._signals |= {signal.SIGTERM, *heeded}
        if self.under_submitit:
            self._signals.add(self._requeue)
        self._say = say
        self._received: set[int] = set()
        self._has_started = threading.Event()
        self._has_ended = threading.Event()
        # What a run has done if it is stopped while its workers start.
        self._done = "Trained nothing"
        self.has_stopped = False

    @property
    def signal_name(self) -> str | None:
        arrived = self._received | signal.sigpending()
        if folder := os.environ.get(_JOB_FOLDER):
            arrived |= {number for number in self._signals if Path(folder, number.name).exists()}
        return next((number.name for number in sorted(self._signals) if number in arrived), None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._record) for number in self._signals}
        earlier[_WAKE] = signal.signal(_WAKE, self._interrupt_start)
        # A scheduler may signal every process of the job. Ray's inherit this mask, and live on for the save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals - {signal.SIGTERM, signal.SIGINT})
        arrivals, notices = socket.socketpair()
        notices.setblocking(False)
        arrivals.settimeout(_POLL_SECONDS)
        earlier_notices = signal.set_wakeup_fd(notices.fileno(), warn_on_full_buffer=False)
        main_thread = threading.get_ident()
        watcher = threading.Thread(target=self._watch_start, args=(main_thread, arrivals), daemon=True)
        try:
            watcher.start()
            yield
        except KeyboardInterrupt:
            if self._has_started.is_set() or self.signal_name in (None, "SIGINT"):
                raise
            _tell_job_script("untrained", "")
            self.stop(self._done, "Run again to go on.")
        finally:
            self._has_started.set()
            self._has_ended.set()
            signal.set_wakeup_fd(earlier_notices)
            notices.close()
            watcher.join()
            arrivals.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def begin_step(self) -> None:
        """From the first step on, a signal waits for the step to end."""
        if self._has_started.is_set():
            return
        if self.signal_name:
            self.has_stopped = True
            raise KeyboardInterrupt
        _tell_job_script("trained", "")
        self._has_started.set()

    def begin_restart(self) -> None:
        """While lost workers start again, a signal stops the run at once, as during its first start."""
        self._done = "Lost a worker"
        self._has_started.clear()

    def stop(self, done: str, how_to_continue: str) -> NoReturn:
        self.has_stopped = True
        message = f"{done} and stopped, as {self.signal_name} asked. {how_to_continue}"
        if self.signal_name == "SIGINT":
            self._say(message)
            raise KeyboardInterrupt
        raise Preempted(message) from None

    def hand_back(self) -> None:
        """After the save, let submitit requeue the job and exit. If it will not, it raises a RuntimeError."""
        if self.under_submitit and self._requeue in self._received:
            signal.raise_signal(self._requeue)
        elif self.under_submitit and signal.SIGTERM in self._received:
            # SLURM may be requeueing the job, and any result would tell the launcher that it is over.
            sys.exit(EXIT_STATUS)

    def _record(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if number in self._received or not self._has_started.is_set():
                raise KeyboardInterrupt
            # The console's streams are not safe to use in a handler.
            os.write(2, b"\nSaving and stopping after this step. Press Ctrl-C again to stop now.\n")
        self._received.add(number)

    def _watch_start(self, main_thread: int, arrivals: socket.socket) -> None:
        """A signal that is blocked or that another thread took interrupts nothing, nor does a file."""
        while not self._has_ended.is_set():
            with suppress(TimeoutError):
                # Python writes the number of each signal there, whichever thread takes it.
                self._received |= self._signals.intersection(arrivals.recv(64)) - {signal.SIGINT}
            # Again and again, since one that comes just before a blocking call does not end that call.
            if not self._has_started.is_set() and not self.has_stopped and self.signal_name:
                signal.pthread_kill(main_thread, _WAKE)

    def _interrupt_start(self, _number: int, _frame: object) -> None:
        if self.signal_name and not self._has_started.is_set() and not self.has_stopped:
            self.has_stopped = True
            # Libraries, Ray among them, unwind for this exception and not for others.
            raise KeyboardInterrupt


def report_status(status: int) -> None:
    """For a job script, from which a recipe may hide the trainer's exit status."""
    _tell_job_script("status", str(status))


def _tell_job_script(name: str, text: str) -> None:
    if (folder := os.environ.get(_JOB_FOLDER)) and Path(folder).is_dir():
        Path(folder, name).write_text(text)


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def require_resuming_if_requeued(resume_mode: str) -> None:
    if is_requeued() and resume_mode != "auto":
        raise UserError(
            f"SLURM has requeued this job, and trainer.resume_mode={resume_mode} would repeat its work from "
            "the start. Submit it again with trainer.resume_mode=auto."
        )
