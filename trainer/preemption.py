"""A scheduler's warning that the job is about to be ended."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import UserError

# EX_TEMPFAIL: the work is not done, and the same command goes on with it.
EXIT_STATUS = 75
# Names a folder in which a job script leaves a signal, as a file of that name, and finds the exit status.
_JOB_FOLDER = "COHORT_JOB_DIR"


class Preempted(Exception):
    """The run saved a checkpoint and stopped before its last step."""


class StopRequest:
    """SIGUSR1 asks for a checkpoint and an exit after the current step. So does SIGTERM, if the run saves.

    So does submitit's time-out signal, whose own handler would requeue the job without a checkpoint.
    """

    def __init__(self, saves: bool) -> None:
        self._requeue = signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]
        self.under_submitit = "SUBMITIT_EXECUTOR" in os.environ and callable(signal.getsignal(self._requeue))
        self._signals = {signal.SIGUSR1, signal.SIGTERM} if saves else {signal.SIGUSR1}
        if self.under_submitit:
            self._signals.add(self._requeue)
        self._received: set[int] = set()

    @property
    def signal_name(self) -> str | None:
        arrived = self._received | signal.sigpending()
        if folder := os.environ.get(_JOB_FOLDER):
            arrived |= {number for number in self._signals if Path(folder, number.name).exists()}
        return next((number.name for number in sorted(self._signals) if number in arrived), None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._note) for number in self._signals}
        # A scheduler may signal every process of the job. Ray's inherit this mask, and live on for the save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals - {signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def hand_back(self) -> None:
        """After the save, let submitit requeue the job and exit. If it will not, it raises a RuntimeError."""
        if self.under_submitit and self._requeue in self._received:
            signal.raise_signal(self._requeue)
        elif self.under_submitit and signal.SIGTERM in self._received:
            # SLURM may be requeueing the job, and any result would tell the launcher that it is over.
            sys.exit(EXIT_STATUS)

    def _note(self, number: int, _frame: object) -> None:
        self._received.add(number)


def report_status(status: int) -> None:
    """For a job script, from which a recipe may hide the trainer's exit status."""
    if (folder := os.environ.get(_JOB_FOLDER)) and Path(folder).is_dir():
        Path(folder, "status").write_text(str(status))


def require_resuming_if_requeued(resume_mode: str) -> None:
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and resume_mode != "auto":
        raise UserError(
            f"SLURM has requeued this job, and trainer.resume_mode={resume_mode} would repeat its work from "
            "the start. Submit it again with trainer.resume_mode=auto."
        )
