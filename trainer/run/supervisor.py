"""Run the loop's steps, and decide when to validate, save and stop.

One rule covers every bad ending: after a failure or a signal, save the last whole step if the workers
answer and their weights are still those of that step. `trainer.run.training` then restarts lost workers.
"""

import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

from trainer.base.console import Console
from trainer.base.metric_names import core_means
from trainer.base.timing import Timings
from trainer.config.schema import Trainer
from trainer.loop.step import Loop
from trainer.loop.validation import Validated
from trainer.monitor.reporting import Reporter
from trainer.run.restarts import RestartLimit
from trainer.store.checkpoints import Best, Progress
from trainer.store.saving import Saver
from workers.errors import WorkerLost
from workers.interfaces import ModelWorkers


class StopRequest(Protocol):
    """How a caller asks a run to stop. The command line's listens for signals."""

    has_stopped: bool

    @property
    def signal_name(self) -> str | None:
        """What has asked for the stop, if anything has."""

    def begin_step(self) -> None: ...

    def begin_restart(self) -> None:
        """Until the next step begins, there is nothing to save."""

    def stop(self, done: str, how_to_continue: str) -> NoReturn: ...


class NeverStop:
    """The stop request of a caller that passes none."""

    has_stopped = False
    signal_name = None

    def begin_step(self) -> None:
        pass

    def begin_restart(self) -> None:
        pass

    def stop(self, done: str, how_to_continue: str) -> NoReturn:
        raise AssertionError("Nothing has asked for a stop.")


def needs_validation(trainer: Trainer, progress: Progress, *, is_last: bool) -> bool:
    """Whether that step is due for a validation and has not had it, as after one that failed."""
    frequency, step = trainer.test_freq, progress.step
    is_due = frequency > 0 and step > 0 and (step % frequency == 0 or is_last)
    return is_due and not trainer.val_only and not core_means(progress.known_metrics)


@dataclass
class Supervisor:
    trainer: Trainer
    loop: Loop
    validate: Callable[[int], Validated]
    workers: ModelWorkers
    saver: Saver
    reporter: Reporter
    console: Console
    restarts: RestartLimit

    def __post_init__(self) -> None:
        self._first_step = self._logged_step = self.progress.step

    def run(self, stop: StopRequest, *, validates_first: bool, logs_again: bool) -> None:
        """Train to the last step. `logs_again` first completes the step that a run resumes from."""
        try:
            self.loop.sync_weights()
            if logs_again:
                if self._validate_if_due():
                    self.saver.update_checkpoint(self.progress)
                self._log()
            elif validates_first:
                self._report(self._first_step, self._validate())
            while not self.loop.is_over:
                stop.begin_step()
                self.loop.train_step()
                self._validate_if_due()
                is_stopping = stop.signal_name is not None and not self.loop.is_over
                if is_stopping or self.saver.is_due(self.progress, is_last=self.loop.is_over):
                    self._save()
                self._log()
                if is_stopping:
                    stop.stop(f"Saved step {self.progress.step}", how_to_continue(self.trainer))
        except BaseException as failure:
            if not stop.has_stopped and not (isinstance(failure, WorkerLost) and failure.rewinds):
                # Its frames may hold a whole pass's activations.
                traceback.clear_frames(failure.__traceback__)
                self._rescue()
            raise

    @property
    def progress(self) -> Progress:
        return self.loop.state.progress

    def _validate(self) -> dict[str, float]:
        timings, step = Timings(), self.progress.step
        with timings.of("testing"):
            validated = self.validate(step)
        self.reporter.failures(step, validated.failures)
        self.reporter.validation_responses(step, validated.batch)
        return validated.metrics | timings.metrics()

    def _validate_if_due(self) -> bool:
        progress = self.progress
        if not needs_validation(self.trainer, progress, is_last=self.loop.is_over):
            return False
        progress.metrics |= (metrics := self._validate())
        # Without save_freq, a best step would have no checkpoint.
        if self.trainer.save_freq > 0 and (means := core_means(metrics).values()):
            score = statistics.fmean(means)  # Over the data sources.
            if not progress.best or score > progress.best.score:
                progress.best = Best(step=progress.step, score=score)
        return True

    def _save(self) -> None:
        timings, state = Timings(), self.loop.state
        with timings.of("save_checkpoint"):
            self.saver.save_checkpoint(state.progress, state.buffer, is_last=self.loop.is_over)
        state.progress.metrics |= timings.metrics()

    def _log(self) -> None:
        self._logged_step = self.progress.step
        self._report(self.progress.step, self.progress.known_metrics)

    def _report(self, step: int, metrics: dict[str, float]) -> None:
        self.restarts.note_step(step)
        self.reporter.metrics(step, metrics | self.restarts.metrics())

    def _rescue(self) -> None:
        """Save and log the last whole step. Nothing that goes wrong here may hide the failure itself."""
        step, trainer = self.progress.step, self.trainer
        is_new = step > max(self._first_step, self.saver.attempted_step)
        try:
            if is_new and (trainer.saves_checkpoints or trainer.save_final_model):
                if self.workers.abandon_step() == self.loop.state.updates:
                    self._save()
                else:
                    self.console.warn(
                        f"Step {step} cannot be saved, as the next one had changed the weights."
                    )
        except WorkerLost:
            self.console.say(f"Step {step} cannot be saved, as a training worker is lost.")
        except Exception as error:
            self.console.warn(f"Step {step} could not be saved: {error}")
        try:
            if step > self._logged_step:
                self._log()
        except OSError as error:
            self.console.warn(f"Step {step} could not be logged: {error}")


def how_to_continue(trainer: Trainer) -> str:
    how = "" if trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
    return f"Run again{how} to go on."
